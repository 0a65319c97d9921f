//! SafeFetch from the host: its parameter, and its benchmark. No figure is asserted.

use std::process::{Command, Output, Stdio};

use serde_json::Value;

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");

fn limen(args: &[&str]) -> Output {
    let mut command = Command::new(LIMEN);
    command.args(args).stdin(Stdio::null()).output().unwrap()
}

fn bench(case: &str) -> Vec<Value> {
    results_of(&limen(&["bench", "safefetch", "--json", "--case", case]))
}

fn results_of(output: &Output) -> Vec<Value> {
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{messages}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    report["results"].as_array().unwrap().clone()
}

fn figure<'a>(results: &'a [Value], name: &str, variant: &str) -> &'a Value {
    let is_it = |r: &&Value| r["name"] == name && r["variant"] == variant;
    let found = results.iter().find(is_it);
    found.unwrap_or_else(|| panic!("no {name} {variant}"))
}

#[test]
fn a_bad_mode_leaves_the_last_good_one_and_fetches_says_that_it_is_off() {
    let modes = "safefetch=off safefetch=maybe";
    let script = r#"dmesg | grep safefetch:; "$0" fetches -- true"#;
    let vm = ["vm", "--timeout", "300", "--append", modes, "--"];
    let output = limen(&[&vm[..], &["sh", "-c", script, LIMEN]].concat());
    let (log, error) = (output.stdout.escape_ascii(), output.stderr.escape_ascii());
    assert!(
        log.to_string()
            .contains("is not on, off or detect; staying off"),
        "{log}"
    );
    assert!(
        error.to_string().contains("booted with safefetch=off"),
        "{error}"
    );
    assert_eq!(output.status.code(), Some(1));
}

fn assert_copies_nothing(results: &[Value], name: &str) {
    let mib = f64::from(1 << 20);
    for (variant, bytes) in [
        ("on-fetched", mib),
        ("on-copied", 0.0),
        ("twice-copied", mib),
    ] {
        assert_eq!(figure(results, name, variant)["median"], bytes, "{variant}");
    }
}

#[test]
fn bench_counts_the_bytes_that_zero_copy_saves() {
    let name = "bandwidth/pipe";
    let results = bench(name);
    assert_eq!(figure(&results, name, "off")["unit"], "guest instructions");
    assert_eq!(
        figure(&results, name, "on-overhead")["unit"],
        "% more guest instructions"
    );
    assert_copies_nothing(&results, name);
}

#[test]
fn bench_leaves_out_what_other_processes_fetch() {
    let script = r#"while :; do echo noise >/dev/shm/noise; done &
        "$0" bench safefetch --json --here --case bandwidth/pipe && kill $!"#;
    let vm = ["vm", "--timeout", "300", "--icount", "--"];
    let output = limen(&[&vm[..], &["sh", "-c", script, LIMEN]].concat());
    assert_copies_nothing(&results_of(&output), "bandwidth/pipe");
}

#[test]
fn bench_refuses_to_count_in_a_pid_namespace() {
    let vm = ["vm", "--timeout", "300", "--icount", "--"];
    let here = ["bench", "safefetch", "--here", "--case", "bandwidth/pipe"];
    let output = limen(&[&vm[..], &["unshare", "--pid", "--fork", LIMEN], &here].concat());
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(error.contains("the first PID namespace"), "{error}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
#[ignore = "takes minutes"]
fn full_bench_has_every_experiment() {
    let results = bench("");
    let is_latency = |r: &&Value| r["name"].as_str().unwrap().starts_with("latency/");
    let latencies = results.iter().filter(is_latency);
    assert_eq!(
        latencies.filter(|r| r["variant"] == "on-overhead").count(),
        25
    );
    for (name, variant) in [
        ("fetching", "geometric-mean"),
        ("bandwidth", "geometric-mean"),
        ("osbench", "worst"),
        ("memory/application", "cache-p99"),
        ("application/redis-set", "twice-overhead"),
        ("scaling/threads-8", "on-overhead"),
        ("scaling/by-page-512", "on-overhead"),
        ("scaling/random-100", "list"),
    ] {
        assert!(figure(&results, name, variant)["median"].is_number());
    }
}
