//! The examples in both languages, with GNU tools as the oracles, and the rest of the C library.

use limen_sbpf::{Kind, Protections};
use limen_test::shell::{bash, stdout};
use limen_test::{built, scratch, skip};

/// Runs a script in this package with the examples on `PATH`, and returns its lines. `$OUT` is
/// a scratch folder, and `build FILE` compiles C to there.
fn sh(script: &str) -> Vec<String> {
    let out = scratch();
    let prelude = r#"
        build() {
            cc -Wall -Wextra -Werror -I../../include "$1" "$LIBS/liblimen.so" -o "$OUT/$(basename "$1" .c)"
        }
    "#;
    let mut bash = bash(env!("CARGO_MANIFEST_DIR"), &format!("{prelude}{script}"));
    // Cargo builds the libraries beside this test.
    bash.env("LIBS", built("deps"))
        .env("COUNT", concat!(env!("OUT_DIR"), "/count.bpf.o"))
        .env("OUT", out.path())
        .env_remove("RUST_BACKTRACE");
    stdout(&mut bash).lines().map(Into::into).collect()
}

fn lacks_cap_bpf() -> bool {
    Protections::here().is_err_and(|why| why.kind() == Kind::MissingCapability)
}

#[test]
fn the_ring_counts_as_wc_does() {
    if lacks_cap_bpf() {
        skip!("this needs CAP_BPF");
    }
    let lines = sh(r#"
        build c/ring.c
        { seq 50000; echo; cat c/ring.c; } >"$OUT/text"
        echo "$(wc -l <"$OUT/text") lines, $(tr -d '\n' <"$OUT/text" | wc -c) bytes"
        sbpf-ring <"$OUT/text"
        "$OUT/ring" "$COUNT" <"$OUT/text"
    "#);
    assert_eq!([&lines[1], &lines[2]], [&lines[0]; 2]);
}

#[test]
fn each_language_reads_the_others_model() {
    if lacks_cap_bpf() {
        skip!("this needs CAP_BPF");
    }
    let lines = sh(r#"
        build c/predictor.c
        sbpf-predictor "$OUT/a"; "$OUT/predictor" "$OUT/a"
        "$OUT/predictor" "$OUT/b"; sbpf-predictor "$OUT/b"
        cmp "$OUT/a" "$OUT/b"
    "#);
    assert_eq!(lines[..2], lines[2..]);
    assert_ne!(lines[0], "0 wrong of 1000");
    assert_eq!(lines[1], "0 wrong of 1000");
}

#[test]
fn each_c_function_has_its_results_and_errors() {
    if !lacks_cap_bpf() {
        assert_eq!(
            sh(r#"build tests/calls.c; "$OUT/calls" <"$COUNT""#),
            ["done"]
        );
    }
}

#[test]
fn statfs_agrees_with_stat_once_the_key_is_trusted() {
    let lines = sh(r#"
        build c/statfs.c
        cd "$OUT"
        cp "$LIBS/liblimen_sbpf_vm.so" vm.so
        limen sbpf keygen key.pem
        limen sbpf sign vm.so --key key.pem
        limen vm --timeout 300 -- sh -ec '
            ./statfs vm.so / 2>&1 || limen sbpf trust key.pem
            stat -fc "%t %b" /proc /dev/shm
            sbpf-statfs vm.so /proc /dev/shm
            ./statfs vm.so /proc /dev/shm
            PATH=/nowhere "$BUILT/limen" doctor | grep ^sbpf'
    "#);
    assert!(
        lines[0].contains("is not in the kernel's keyring"),
        "{lines:?}"
    );
    assert_eq!([&lines[3..5], &lines[5..7]], [&lines[1..3]; 2]);
    let findings: Vec<_> = lines[7..]
        .iter()
        .map(|line| line.split_whitespace().nth(2))
        .collect();
    assert_eq!([findings[0], findings[3]], [Some("yes"); 2], "{lines:?}");
}

#[test]
fn the_plugin_speaks_the_protocol() {
    let lines = sh(r#"
        exit='95 00 00 00 00 00 00 00'
        echo "b4 00 00 00 fe ff ff ff  $exit " | sbpf-conformance
        printf '\xef\xbb\xbf69 10 01 00 00 00 00 00 %s\r\n' "$exit" | sbpf-conformance 'aa bb cc '
        sbpf-conformance 'aa bb cc' --program "bf 20 00 00 00 00 00 00 $exit"
        ! echo "85 00 00 00 05 00 00 00 $exit" | sbpf-conformance 2>&1
        ! echo "95 0g" | sbpf-conformance 2>&1
    "#);
    let errors = [
        "Error: instruction 0: the VM lacks helper 5",
        r#"Error: "0g" is not hex bytes"#,
    ];
    assert_eq!(lines[..3], ["fffffffe", "ccbb", "3"]);
    assert_eq!(lines[3..], errors);
}

/// The benchmark checks its own results. This checks that every experiment ran.
#[test]
#[ignore = "takes four minutes"]
fn full_bench_has_every_experiment() {
    if lacks_cap_bpf() {
        skip!("this needs CAP_BPF");
    }
    let lines = sh("limen bench sbpf");
    for (name, variant, unit) in [
        ("ring-32", "limen", "ns a batch"),
        ("ring-256", "user-ringbuf", "ns a batch"),
        ("update-4", "syscall/limen", "ratio of ns"),
        ("tuning-wrong", "batched-32", "% of choices"),
        ("pypy-geometric-mean", "fresh/batched", "ratio of ms"),
        ("statfs-243", "limen", "guest instructions a call"),
    ] {
        let is_it = |line: &&String| line.split_whitespace().take(2).eq([name, variant]);
        assert!(lines.iter().find(is_it).unwrap().ends_with(unit), "{name}");
    }
}
