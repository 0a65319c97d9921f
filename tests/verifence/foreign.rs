//! Objects that were made for other loaders, and what the audit says that it assumed.

use crate::{Objects, objects, says, verdicts};

const CASES: [&str; 6] = ["legacy", "text", "untyped", "cilium", "sections", "unknown"];

#[test]
fn other_loaders_objects_are_audited_and_each_choice_is_shown() {
    let dir = Objects::new();
    dir.write("foreign.c", include_str!("foreign.bpf.c"));
    for case in CASES {
        dir.compile("foreign.c", case);
    }
    let [all, misspelt, listing] = dir.in_guest(
        "",
        [
            "legacy.o text.o untyped.o cilium.o sections.o unknown.o --json \
             --type connect=cgroup/connect4",
            "text.o --type conect=xdp",
            "filter.o unsafe.o --listing",
        ],
    );

    assert_eq!(all.0, 0, "{}", all.1);
    let found = objects(all.1);
    let assumed: [&[&str]; 6] = [
        &[
            "legacy maps",
            "tables holds maps like counts",
            "static functions",
            "type socket",
        ],
        &["in_text in .text is a program", "type xdp, by its context"],
        &["without a type or a size"],
        &[
            "sizeless has no size",
            "events has keys of 0 bytes",
            "not pinned",
            "field colour",
            "type tc",
        ],
        &[],
        &["type cgroup/connect4, by --type"],
    ];
    for (object, assumed) in found.iter().zip(assumed) {
        assert_eq!(verdicts(object), ["ok"; 2]);
        assumed
            .iter()
            .for_each(|words| says(&object["assumed"], words));
    }
    assert_eq!(found[4]["assumed"], serde_json::json!([]));
    assert_eq!(found[1]["programs"].as_array().unwrap().len(), 1);

    assert_eq!(misspelt.0, 1);
    says(misspelt.1, "no program is in a section conect");

    let text = listing.1;
    says(&text, "assumed: reckless keeps its default");
    says(&text, "BARRIER (branch, packet)");
    says(&text, ": if (data[17])");
    says(&text, ": exit");
    says(&text, "invalid access to packet");
    says(&text, ": return *(unsigned char *)(long)ctx->data;");
    assert!(
        !text.contains("processed") && !text.contains('\x1b'),
        "{text}"
    );
}
