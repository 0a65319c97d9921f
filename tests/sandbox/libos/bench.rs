//! `limen bench libos` gives every figure. What the figures are is no test's business.

use std::path::Path;

use limen_bench::libos::unpacked;
use limen_test::compile::scratch;
use limen_test::place::Place;
use limen_test::running::run;
use serde_json::Value;

use crate::LIMEN;

fn bench(path: &str, cache: &Path, args: &[&str]) -> Value {
    let dir = scratch();
    let brief = ["bench", "libos", "--json", "--rounds", "1", "--slice", "1"];
    let mut command = Place::Linux.command(dir.path(), LIMEN, &brief);
    command
        .args(args)
        .env("PATH", path)
        .env("TMPDIR", dir.path())
        .env("XDG_CACHE_HOME", cache);
    serde_json::from_slice(&run(&mut command).exits(0).stdout).unwrap()
}

#[test]
fn every_experiment_gives_its_figures() {
    let unpacked = unpacked();
    let cache = unpacked.ancestors().nth(2).unwrap();
    // In one run, they can outlast a test's time limit on a busy machine.
    let groups = [
        "everyday,deep,wake,start,fork",
        "busy",
        "mutex,calls,write,read,switch",
        "redis,redis-saturated,idle",
        "nginx,nginx-wrk,memcached",
        "enclave,encrypted",
    ];
    let figures = |only| {
        let args = ["--only", only, "--variants", "native,limen"];
        let report = bench("/usr/bin:/bin", cache, &args);
        report["results"].as_array().unwrap().clone()
    };
    let results: Vec<_> = groups.into_iter().flat_map(figures).collect();
    for (name, variant) in [
        ("build", "limen/native"),
        ("sqlite-cpu", "limen/native"),
        ("everyday-geomean", "limen/native"),
        ("busy-shell-growth", "limen/native"),
        ("deep", "limen/native"),
        ("wake", "limen/native"),
        ("saturated-cpu-get", "limen/native"),
        ("nginx-wrk-1k", "limen/native"),
        ("mutex-8t", "native/limen"),
        ("getppid-1t", "native/limen"),
        ("fstat-added", "limen"),
        ("open-close-8t", "native/limen"),
        ("write-64", "limen/native"),
        ("read-65536", "limen/native"),
        ("switch", "native/limen"),
        ("start", "limen"),
        ("redis-lrange", "limen/native"),
        ("redis-geomean", "limen/native"),
        ("redis-cpu-geomean", "limen/native"),
        ("redis-idle", "limen"),
        ("enclave-exits", "sgx-emu"),
        ("enclave-transition", "sgx-emu"),
        ("enclave-write-64", "exit-per-call/sgx-emu"),
        ("enclave-redis-get", "sgx-emu/exit-per-call"),
        ("enclave-redis-get-exits", "sgx-emu"),
        ("encrypted-sqlite-commits", "encrypted/plain"),
        ("fork-exec", "native/limen"),
        ("nginx-geomean", "limen/native"),
        ("memcached-cpu-get", "limen/native"),
    ] {
        let is_it = |result: &&Value| result["name"] == name && result["variant"] == variant;
        assert_eq!(results.iter().filter(is_it).count(), 1, "{name}, {variant}");
    }
    // JSON has null for what is not finite.
    assert!(results.iter().all(|result| result["median"].is_f64()));
}

#[test]
fn it_goes_on_without_gvisor() {
    let report = bench(
        "/nowhere",
        Path::new("/nowhere"),
        &["--only", "start", "--variants", "native,gvisor"],
    );
    assert_eq!(report["results"].as_array().unwrap().len(), 1);
    let why = report["machine"]["without gvisor"].as_str().unwrap();
    assert!(why.contains("cannot run runsc"), "{why}");
}
