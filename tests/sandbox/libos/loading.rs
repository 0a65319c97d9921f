//! Starting a program: arguments, scripts, and files that are no program.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use limen_test::compile::scratch;
use limen_test::place::Place;
use limen_test::running::{Outcome, run};

fn inside() -> Place {
    Place::Inside(Vec::new())
}

fn install(dir: &Path, name: &str, bytes: &[u8]) {
    fs::write(dir.join(name), bytes).unwrap();
    fs::set_permissions(dir.join(name), fs::Permissions::from_mode(0o755)).unwrap();
}

fn execute(place: &Place, bytes: &[u8]) -> Outcome {
    let dir = scratch();
    install(dir.path(), "program", bytes);
    run(&mut place.command(dir.path(), "./program", &[]))
}

#[test]
fn arguments_arrive_as_they_are() {
    let long = "x".repeat(100_000);
    let mut args = vec!["[%s]", "", "two words", "--stats", "--", "\u{e9}", &long];
    args.extend(["many"; 5000]);
    let [native, ours] = [Place::Linux, inside()]
        .map(|place| run(&mut place.command(scratch().path(), "printf", &args)).exits(0));
    assert_eq!(ours.differs_from(&native), None);
}

#[test]
fn scripts_go_to_their_interpreters() {
    let dir = scratch();
    install(dir.path(), "inner", b"#!/bin/echo inner\n");
    for script in [
        "#!/bin/sh\necho \"$0\" $# \"$2\"; exit 5\n",
        "#!/bin/cat\n",
        "#! \t/usr/bin/printf  <%s> and \t\n",
        "#!/bin/echo",
        "#!./inner outer\n",
    ] {
        install(dir.path(), "script", script.as_bytes());
        let [native, ours] = [Place::Linux, inside()]
            .map(|place| run(&mut place.command(dir.path(), "./script", &["a", "b c"])));
        assert!(native.text().len() > 5, "{native}");
        assert_eq!(ours.differs_from(&native), None, "{script}");
    }
}

#[test]
fn a_missing_program_is_127() {
    for program in ["no-such-program", "./missing", "/usr/missing/program"] {
        let outcome = run(&mut inside().command(scratch().path(), program, &[]));
        outcome.exits(127).complains(&[program]);
    }
}

#[test]
fn a_missing_interpreter_is_named() {
    let mut dynamic = fs::read("/bin/true").unwrap();
    let at = dynamic.windows(8).position(|name| name == b"ld-linux");
    dynamic[at.unwrap()..][..8].copy_from_slice(b"ld-other");
    for (bytes, name) in [
        (&b"#!/usr/bin/missing\n"[..], "/usr/bin/missing"),
        (&dynamic, "ld-other"),
    ] {
        let outcome = execute(&inside(), bytes).complains(&[name]);
        // Shells differ on this one.
        assert!(matches!(outcome.status, Some(126 | 127)), "{outcome}");
    }
}

/// A program that exits with 7, and has one segment: the whole file, at 0x400000.
fn smallest_program() -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    // mov $60, %eax; mov $7, %edi; syscall
    const CODE: &[u8] = b"\xb8\x3c\0\0\0\xbf\x07\0\0\0\x0f\x05";
    let size = 120 + CODE.len() as u64;
    let mut elf = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    elf.extend([2, 62, 1, 0].map(u16::to_le_bytes).as_flattened());
    elf.extend([BASE + 120, 64, 0].map(u64::to_le_bytes).as_flattened());
    elf.extend(
        [0, 0, 64, 56, 1, 0, 0, 0]
            .map(u16::to_le_bytes)
            .as_flattened(),
    );
    elf.extend([1, 5].map(u32::to_le_bytes).as_flattened());
    elf.extend(
        [0, BASE, BASE, size, size, 4096]
            .map(u64::to_le_bytes)
            .as_flattened(),
    );
    elf.extend(CODE);
    elf
}

#[test]
fn a_file_that_is_no_program_is_126() {
    let good = smallest_program();
    execute(&Place::Linux, &good).exits(7);
    execute(&inside(), &good).exits(7);
    let with = |offset: usize, bytes: &[u8]| {
        let mut elf = good.clone();
        elf[offset..][..bytes.len()].copy_from_slice(bytes);
        elf
    };
    for (what, bytes) in [
        ("empty", Vec::new()),
        ("text", b"echo hello\n".to_vec()),
        ("no interpreter", b"#!\n".to_vec()),
        ("its own interpreter", b"#!./program\n".to_vec()),
        ("half a header", good[..40].to_vec()),
        ("half a segment header", good[..100].to_vec()),
        ("32-bit", with(4, &[1])),
        ("object file", with(16, &[1])),
        ("for ARM", with(18, &[183])),
        ("segment headers beyond the end", with(32, &[0xff; 8])),
        ("segment headers of no size", with(54, &[0])),
        ("no segments", with(56, &[0])),
        ("segment in the kernel", with(86, &[0xff; 2])),
        (
            "segment larger than the address space",
            with(104, &[0xff; 8]),
        ),
    ] {
        eprintln!("{what}");
        execute(&inside(), &bytes)
            .exits(126)
            .complains(&["program"]);
    }

    let dir = scratch();
    fs::write(dir.path().join("not-executable"), &good).unwrap();
    fs::create_dir(dir.path().join("folder")).unwrap();
    for name in ["./not-executable", "./folder"] {
        run(&mut inside().command(dir.path(), name, &[]))
            .exits(126)
            .complains(&[name]);
    }
}

#[test]
fn damaged_headers_are_refused_or_fault() {
    let mut rng = fastrand::Rng::with_seed(1);
    // In the second, the entry point is spared, as it could lead to any of the program's code.
    let samples = [
        (smallest_program(), 0..120),
        (fs::read("/bin/true").unwrap(), 32..700),
    ];
    for (good, headers) in samples {
        for round in 0..100 {
            let mut elf = good.clone();
            let at = rng.usize(headers.clone());
            match round % 4 {
                0 => elf.truncate(rng.usize(..good.len()) >> rng.u32(..4)),
                1 => elf[at] ^= 1 << rng.u32(..8),
                2 => elf[at] = rng.u8(..),
                _ => {
                    let edge = rng.choice([0, 1 << 47, 1 << 63, !0xfff, u64::MAX]).unwrap();
                    elf[at & !7..][..8].copy_from_slice(&edge.to_le_bytes());
                }
            }
            let outcome = execute(&inside(), &elf);
            let orderly = outcome.status.is_some_and(|status| status != 125);
            let panicked = outcome.stderr.contains("panic");
            assert!(orderly && !panicked, "round {round}, at {at}: {outcome}");
        }
    }
}
