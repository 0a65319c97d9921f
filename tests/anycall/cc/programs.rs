//! C programs that call routines and check the results themselves.
//!
//! Each runs on the host with the twin, and in a guest with the kernel as well.

use std::fs;

use super::{INCLUDE, Workshop, fixture};
use crate::command::{Run, text};

fn run_everywhere(shop: &Workshop, programs: &[&str]) {
    let mut script = String::new();
    for program in programs {
        let scratch = tempfile::tempdir().unwrap();
        shop.command(program, &["native"])
            .arg(scratch.path())
            .exits(0);
        script += &format!("mkdir /tmp/{program}; {program} kernel /tmp/{program}\n");
    }
    shop.in_guest(&script);
}

#[test]
fn every_wrapper_does_what_libc_does() {
    let (shop, source) = (Workshop::new(), fixture("calls.c"));
    let header = fs::read_to_string(format!("{INCLUDE}/limen/routine/calls.h")).unwrap();
    let tested = fs::read_to_string(&source).unwrap();
    for line in header
        .lines()
        .filter_map(|line| line.strip_prefix("#define "))
    {
        if line.starts_with(char::is_lowercase) {
            let name = line.split('(').next().unwrap();
            assert!(
                tested.contains(&format!("({name}(")),
                "calls.c never calls {name}()"
            );
        }
    }

    shop.routine(&[
        &source,
        "-DROUTINE=with_locals",
        "-DLOCALS",
        "-o",
        "locals.o",
    ]);
    shop.routine(&[&source, "-DROUTINE=with_addresses", "-o", "addresses.o"]);
    shop.gcc(&[
        &source,
        "-DROUTINE=with_libc",
        "-DLIBC",
        "-w",
        "-c",
        "-o",
        "libc.o",
    ]);
    shop.gcc(&[
        &fixture("calls_main.c"),
        "locals.o",
        "addresses.o",
        "libc.o",
        "-o",
        "calls",
    ]);
    run_everywhere(&shop, &["./calls"]);
}

#[test]
fn random_calls_end_as_plain_ones_do() {
    let shop = Workshop::new();
    shop.routine(&[&fixture("script.c"), "-o", "script.o"]);
    shop.gcc(&[&fixture("script_main.c"), "script.o", "-o", "script"]);
    run_everywhere(&shop, &["./script"]);
}

#[test]
fn the_function_works_however_it_is_linked() {
    let (shop, main) = (Workshop::new(), fixture("function_main.c"));
    shop.routine(&[&fixture("emit.c"), "-o", "emit.o"]);
    shop.routine(&[&fixture("narrow.c"), "-o", "narrow.o"]);
    shop.routine(&[&fixture("keep.c"), "-o", "keep.o"]);
    shop.routine(&[&fixture("steps.c"), "-o", "steps.o"]);
    shop.gcc(&[&main, "-fPIE", "-c", "-o", "main.o"]);
    shop.gcc(&[
        "main.o", "emit.o", "narrow.o", "keep.o", "steps.o", "-pie", "-o", "pie",
    ]);
    shop.gcc(&[
        "main.o", "emit.o", "narrow.o", "keep.o", "steps.o", "-static", "-o", "static",
    ]);
    shop.gcc(&[
        "emit.o",
        "narrow.o",
        "keep.o",
        "steps.o",
        "-shared",
        "-Wl,-z,defs,-z,text",
        "-o",
        "libboth.so",
    ]);
    shop.gcc(&[
        "main.o",
        "-L.",
        "-lboth",
        "-Wl,-rpath,$ORIGIN",
        "-o",
        "shared",
    ]);

    for file in ["./pie", "./libboth.so"] {
        let needs = text(&shop.command("ldd", &[file]).exits(0).stdout);
        let is_libc = |line: &str| {
            ["linux-vdso", "libc.so", "ld-linux"]
                .iter()
                .any(|name| line.contains(name))
        };
        assert!(
            needs.contains("libc.so") && needs.lines().all(is_libc),
            "{needs}"
        );
    }
    run_everywhere(&shop, &["./pie", "./static", "./shared"]);
}
