//! `limen audit`, from the outside. It also shows what the kernel does to an object.

mod foreign;

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");
const SOURCE: &str = include_str!("programs.bpf.c");

/// A folder with `filter.o`, `sockets.o`, `unsafe.o` and `tracer.o`.
struct Objects(TempDir);

impl Objects {
    fn new() -> Self {
        let objects = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        // A line of source is shown to the user, and this one would clear the terminal.
        objects.write("programs.c", SOURCE.replace("/* header", "/* \x1b[2J"));
        for case in ["filter", "sockets", "unsafe", "tracer"] {
            objects.compile("programs.c", case);
        }
        objects
    }

    fn compile(&self, source: &str, case: &str) {
        self.run(&format!(
            "${{LIMEN_CLANG:-clang-19}} --target=bpfel -O2 -g -I/usr/include/x86_64-linux-gnu \
             -DCASE_{case} -c {source} -o {case}.o"
        ));
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path().join(name)).unwrap()
    }

    fn output(&self, program: &str, args: &[&str]) -> Output {
        let mut command = Command::new(program);
        command.args(args).env("LIMEN", LIMEN).stdin(Stdio::null());
        command.current_dir(self.path()).output().unwrap()
    }

    fn run(&self, script: &str) {
        let output = self.output("sh", &["-ec", script]);
        assert!(output.status.success(), "{output:?}");
    }

    /// Runs `limen audit` in one guest with each line as its arguments. Gives each status and output.
    fn in_guest<const N: usize>(&self, boot: &str, lines: [&str; N]) -> [(i32, String); N] {
        let each = (0..).zip(lines).map(|(n, line)| {
            format!(
                "{LIMEN} audit {line} >out{n} 2>&1 && echo 0 >status{n} || echo $? >status{n}\n"
            )
        });
        let script = each.collect::<String>() + "test -z \"$(find /sys/fs/bpf -name pinned)\"";
        self.write("script", script);
        self.run(&format!(
            "\"$LIMEN\" vm --timeout 600 --rw . --append '{boot}' -- sh script"
        ));
        let text = |name: String| String::from_utf8(self.read(&name)).unwrap();
        std::array::from_fn(|n| {
            let status = text(format!("status{n}")).trim().parse().unwrap();
            (status, text(format!("out{n}")))
        })
    }
}

fn objects(json: impl AsRef<[u8]>) -> Vec<Value> {
    let text = String::from_utf8_lossy(json.as_ref());
    let report: Value = serde_json::from_str(&text).unwrap_or_else(|_| panic!("{text}"));
    report["objects"].as_array().unwrap().clone()
}

fn verdicts(object: &Value) -> [&str; 2] {
    ["undefended", "defended"].map(|way| object[way].as_str().unwrap())
}

#[track_caller]
fn says(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "no {words:?} in {text}");
}

#[test]
fn what_cannot_be_checked_is_an_error_and_the_rest_go_on() {
    let dir = Objects::new();
    let filter = dir.read("filter.o");
    dir.write("truncated.o", &filter[..filter.len() / 2]);
    dir.write("empty.o", "");
    dir.write(
        "tool.c",
        r#"asm(".section .rodata; .byte 1; .incbin \"filter.o\"; .incbin \"unsafe.o\"; .text");
           int main(void) { return 0; }"#,
    );
    dir.run("cc -s tool.c -o tool");
    let errors = [
        ("truncated.o", "truncated"),
        ("empty.o", "empty"),
        ("missing.o", "No such file"),
        ("programs.c", "not an ELF file"),
        ("/bin/true", "embeds no BPF object"),
        ("tracer.o", "no_such_function"),
    ];
    let files = errors.map(|(file, _)| file);
    let args = [&["audit", "--json"], &files[..], &["filter.o", "tool"]].concat();
    let output = dir.output(LIMEN, &args);
    assert_eq!(output.status.code(), Some(1), "{output:?}");

    let found = objects(output.stdout);
    for ((file, cause), object) in errors.into_iter().zip(&found) {
        assert_eq!(object["file"], file);
        assert_eq!(verdicts(object), ["error"; 2]);
        says(&object["error"], cause);
    }
    let [.., tracer, filter, first, second] = &found[..] else {
        panic!("{found:?}");
    };
    assert_eq!(tracer["programs"][1]["defended"]["verdict"], "ok");
    assert_eq!(verdicts(filter), ["ok"; 2]);
    assert_eq!(first["programs"], filter["programs"]);
    assert_eq!(verdicts(second), ["rejected"; 2]);
    says(
        &second["programs"][0]["defended"]["reason"],
        "invalid access to packet",
    );

    let program = &filter["programs"][0];
    assert_eq!(program["undefended"]["barriers"], serde_json::json!([]));
    let barriers = program["defended"]["barriers"].as_array().unwrap();
    assert_eq!(filter["barriers"], barriers.len());
    assert_eq!(filter["branch_barriers"], barriers.len());
    let source = |barrier: &Value| {
        assert_eq!(barrier["reason"], "packet");
        let line = barrier["source"]["line"].as_u64().unwrap();
        SOURCE.lines().nth(usize::try_from(line - 1).unwrap())
    };
    let lines: Vec<_> = barriers.iter().filter_map(source).collect();
    assert!(
        lines.len() == 2 && lines[0].contains("data[14]") && lines[1].contains("data[17]"),
        "{lines:?}"
    );
}

#[test]
fn variables_capabilities_and_earlier_reports_decide_the_status() {
    let dir = Objects::new();
    let typed = "\u{feff}# as typed\r\n rules [1] . mode = OPTIONS \r\n\r\nrules[0].small=7";
    dir.write("settings", typed);
    let [
        before,
        text,
        same,
        more,
        reckless,
        skipped,
        misspelt,
        too_large,
        network,
        classic,
        powerless,
    ] = dir.in_guest(
        "",
        [
            "filter.o --json",
            "filter.o sockets.o",
            "filter.o --compare out0",
            "filter.o --compare out0 --set @settings",
            "filter.o --set reckless=true --json",
            "filter.o --set reckless=true --skip filter",
            "filter.o --set wreckless=true",
            "filter.o --set 'rules[0].small=8'",
            "filter.o --caps bpf,net_admin --json",
            "filter.o --caps bpf,net_admin --classic --json",
            "filter.o --caps bpf --json",
        ],
    );
    for (status, output) in [&before, &text, &same, &skipped, &network] {
        assert_eq!(*status, 0, "{output}");
    }
    for (status, output) in [&more, &reckless, &misspelt, &too_large, &classic] {
        assert_eq!(*status, 1, "{output}");
    }
    says(&text.1, "the check of the packet's length");
    says(&text.1, "[2J");
    assert!(!text.1.contains('\x1b'));
    says(same.1, "0 changes");
    says(more.1, "filter: barriers 2 -> 3  REGRESSION");
    says(misspelt.1, "no global variable wreckless");
    says(too_large.1, "it holds 0 to 7");
    assert_eq!(verdicts(&objects(reckless.1)[0]), ["rejected"; 2]);
    assert_eq!(verdicts(&objects(network.1)[0]), ["ok"; 2]);
    assert_eq!(verdicts(&objects(classic.1)[0]), ["ok", "rejected"]);
    assert_eq!(powerless.0, 1);
    says(&objects(powerless.1)[0]["error"], "these capabilities");
}

#[test]
fn a_kernel_without_mitigations_passes_nothing() {
    let [(status, json)] = Objects::new().in_guest("mitigations=off", ["filter.o --json"]);
    let object = &objects(json)[0];
    assert_eq!((status, verdicts(object)), (1, ["ok", "error"]));
    says(&object["error"], "mitigations=off");
}

#[test]
fn store_bypass_barriers_are_left_out_only_while_no_task_can_bypass() {
    let dir = Objects::new();
    let barriers = |mode| {
        // An emulated CPU has neither the flaw nor the switch, so the kernel is told of both.
        let boot = format!("setcpuid=ssbd,spec_store_bypass spec_store_bypass_disable={mode}");
        let [(status, json)] = dir.in_guest(&boot, ["sockets.o filter.o --json"]);
        assert_eq!(status, 0, "{json}");
        let found = objects(json);
        assert_eq!(found[1]["branch_barriers"], 2);
        found[0]["store_bypass_barriers"].as_u64().unwrap()
    };
    assert_eq!(barriers("on"), 0);
    assert_ne!(barriers("prctl"), 0);
}

/// The benchmark fails if a routine does not pass the checker, or if the JIT's code gives a wrong
/// result here.
#[test]
fn the_routines_pass_the_checker_and_the_jits_code_runs_natively() {
    let args = ["bench", "verifence", "--only", "routines,native", "--json"];
    let output = Command::new(LIMEN).args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let figure = |name: &str, variant: &str| {
        let mut all = report["results"].as_array().unwrap().iter();
        let found = all.find(|it| it["name"] == name && it["variant"] == variant);
        found.unwrap()["median"].as_f64().unwrap()
    };
    assert!(figure("checker/routines", "pass") >= 6.0);
    assert!(figure("checker/routines", "hazardous") >= 2.0);
    for name in ["native-filter", "native-balancer", "native-tracer"] {
        assert!(figure(name, "verifence-barriers") > 0.0);
    }
}

#[test]
fn each_damaged_object_gets_its_own_answer() {
    let (dir, mut rng) = (Objects::new(), fastrand::Rng::with_seed(4));
    dir.run("${LIMEN_CLANG:-clang-19} --target=bpfel -O2 -I/usr/include/x86_64-linux-gnu -DCASE_unsafe -c programs.c -o small.o");
    for n in 0..24 {
        let mut bytes = dir.read(["small.o", "filter.o"][n % 2]);
        for _ in 0..8 {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        dir.write(&format!("damaged{n}.o"), bytes);
    }
    let [(status, json)] = dir.in_guest("", ["damaged*.o filter.o --json"]);
    let found = objects(json);
    assert_eq!((status, found.len()), (1, 25));
    for object in &found {
        let failed = verdicts(object).contains(&"error");
        assert_eq!(object["error"].is_string(), failed, "{object}");
    }
    assert_eq!(verdicts(&found[24]), ["ok"; 2]);
}

#[test]
fn wrong_usage_is_status_2() {
    for (args, words) in [
        (&[][..], "OBJECT"),
        (&["a.o", "--caps", "root"], "no capability"),
        (&["a.o", "--set", "debug"], "NAME=VALUE"),
        (&["a.o", "--type", "xdp"], "SECTION=TYPE"),
        (&["a.o", "--type", "a=xpd"], "is no type"),
        (&["a.o", "--compare", "/dev/null"], "not a report"),
    ] {
        let output = Command::new(LIMEN).arg("audit").args(args).output();
        let output = output.unwrap();
        assert_eq!(output.status.code(), Some(2), "{args:?}");
        says(String::from_utf8_lossy(&output.stderr), words);
    }
}
