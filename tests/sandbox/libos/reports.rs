//! What `limen run` tells about a run: `--stats`, `--trace` and unsupported calls.

use std::process::Stdio;

use limen_test::compile::{self, Build, scratch};
use limen_test::place::Place;
use limen_test::role::Role;
use limen_test::running::{Running, run};
use serde_json::Value;

fn stats(place: &Place, build: Build, rounds: u64) -> impl Fn(&str) -> u64 + use<> {
    let (dir, place) = (scratch(), place.with(&["--stats"]));
    let mut command = place.command(dir.path(), build.of("busy"), &["rounds"]);
    let mut running = Running::start(command.stdin(Stdio::piped()));
    running.tell(&format!("{rounds}\n"));
    let stderr = running.finish().exits(0).stderr;
    let json: Value = serde_json::from_str(stderr.lines().last().unwrap()).expect(&stderr);
    eprintln!("{rounds} rounds: {json}");
    move |key| json[key].as_u64().expect(key)
}

#[test]
fn traps_stop_after_warm_up() {
    let builds = [
        compile::GLIBC,
        compile::STATIC,
        compile::MUSL,
        compile::MUSL_STATIC,
    ];
    for (build, place) in builds.into_iter().zip(Place::delegates(&[]).iter().cycle()) {
        let (short, long) = (stats(place, build, 500), stats(place, build, 1500));
        assert_eq!(long("syscalls") - short("syscalls"), 8 * 1000);
        assert_eq!(long("traps"), short("traps"));
        assert_eq!(long("rewritten"), short("rewritten"));
        assert!(long("rewritten") > 0);
        assert_eq!(
            long("delegated") >= short("delegated") + 1000,
            place.buffers()
        );
        let least = long("traps") + long("exits");
        assert!((least..=least + long("ticks")).contains(&long("crossings")));
    }
}

#[test]
fn serving_a_file_takes_no_delegated_call() {
    let (dir, place) = (
        scratch(),
        Place::Inside(Vec::new()).with(&["--net", "--stats"]),
    );
    let mut command = place.command(
        dir.path(),
        compile::GLIBC.of("tcp"),
        &["serving_a_file_often"],
    );
    let stderr = run(&mut command).exits(0).stderr;
    let stats: Value = serde_json::from_str(&stderr).unwrap();
    assert!(stats["delegated"].as_u64().unwrap() < 50, "{stats}");
}

#[test]
fn trace_shows_calls_as_strace_does() {
    let expected = [
        r#"openat(AT_FDCWD, "missing", O_RDONLY) = -1 ENOENT (No such file or directory)"#,
        r#"write(1, "out\n", 4) = 4"#,
        "close(0) = 0",
        "exit_group(0) = ?",
    ];
    for place in Place::delegates(&["--trace"]) {
        let outcome = Role::new(&place, "process", "traced").start().finish();
        let outcome = outcome.exits(0);
        assert_eq!(outcome.text(), "out\n");
        let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let lines: Vec<_> = outcome.stderr.lines().map(squeeze).collect();
        assert_eq!(lines[lines.len().saturating_sub(4)..], expected);
    }
}

#[test]
fn an_unsupported_call_is_named_once() {
    let names = ["reboot", "mount", "swapon", "1000"];
    for place in Place::delegates(&[]) {
        let outcome = Role::new(&place, "process", "unsupported").start().finish();
        let stderr = outcome.exits(0).stderr;
        for name in names {
            let has_name = |line: &&str| {
                let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
                words.any(|word| word.trim_start_matches("syscall_") == name)
            };
            let count = stderr.lines().filter(has_name).count();
            assert_eq!(count, 1, "{name} in:\n{stderr}");
        }
    }
}
