//! `examples/backup` and `examples/event_loop`, as twins and in the kernel.

use limen_test::root;
use limen_test::shell::{bash, stdout};

/// Builds both examples in `$OUT` as the manual does.
const BUILD: &str = r#"
    for routine in backup/copy_files event_loop/echo; do
        limen cc examples/$routine.c -o "$OUT/routine.o" --verify never
        example=${routine%/*}
        cc -Wall -Wextra -Werror -Iinclude examples/$example/main.c "$OUT/routine.o" -o "$OUT/$example"
    done
"#;

/// Errors, signals, and clients that do not read.
const THOROUGH: &str = r#"
    python3 tests/anycall/examples/check.py backup "$1/backup"
    python3 tests/anycall/examples/check.py echo "$1/event_loop"
"#;

/// Python starts slowly in a guest, so this goes without.
const QUICK: &str = r#"
    "$1/backup" tests/sandbox/c /tmp/copy
    diff -r tests/sandbox/c /tmp/copy >&2
    exec 4< <(exec "$1/event_loop" 0)
    read -r _ port <&4
    exec 3<>"/dev/tcp/127.0.0.1/$port"
    for word in one two three; do
        echo $word >&3
        read -r answer <&3
        [ "$answer" = $word ]
    done
    kill $!
    cat <&4
"#;

/// Runs `check` behind `launcher`, and gives the system calls and crossings of both examples.
fn counts(launcher: &str, check: &str) -> [[u64; 2]; 2] {
    let out = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let script = format!(r#"{BUILD} {launcher} bash -euc "$CHECK" check "$OUT""#);
    let output = stdout(
        bash(root(), &script)
            .env("OUT", out.path())
            .env("CHECK", check),
    );
    let parse = |line: &str| {
        let (_, counts) = line.split_once("system calls: ").unwrap();
        let (calls, crossings) = counts.split_once(", crossings: ").unwrap();
        [calls, crossings].map(|count| count.parse().unwrap())
    };
    let counts: Vec<_> = output.lines().map(parse).collect();
    counts.try_into().unwrap()
}

#[track_caller]
fn passes_in_the_kernel(check: &str) {
    for [calls, crossings] in counts("limen vm --timeout 600 -- env LIMEN_ENGINE=kernel", check) {
        assert!(
            0 < crossings && 4 * crossings < calls,
            "{calls} {crossings}"
        );
    }
}

#[test]
fn the_twins_lose_no_byte() {
    for [calls, crossings] in counts("LIMEN_ENGINE=native", THOROUGH) {
        assert_eq!(calls, crossings);
    }
}

#[test]
fn the_routines_run_in_the_kernel() {
    passes_in_the_kernel(QUICK);
}

#[test]
#[ignore = "takes a minute"]
fn full_the_routines_lose_no_byte() {
    passes_in_the_kernel(THOROUGH);
}

/// The benchmarks check their own results. This checks that every job ran.
#[test]
#[ignore = "takes two minutes"]
fn full_the_benchmarks_have_every_job() {
    let output = stdout(&mut bash(
        root(),
        "limen bench uses; limen bench projection",
    ));
    for (name, variant, unit) in [
        ("backup", "anycall/plain", "ratio of guest instructions"),
        ("echo-32", "io_uring", "guest instructions a message"),
        ("price", "lfence", "ns"),
        ("time-find", "anycall-model", "modelled ns a file"),
        (
            "time-echo-1",
            "io_uring-model-error",
            "of the measured time",
        ),
    ] {
        let is_it = |line: &&str| line.split_whitespace().take(2).eq([name, variant]);
        assert!(
            output.lines().find(is_it).unwrap().ends_with(unit),
            "{name}"
        );
    }
}
