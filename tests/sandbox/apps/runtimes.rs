//! HTTP servers in Go and Node, whose runtimes make their own calls, threads and code.

use std::net::SocketAddr;
use std::path::Path;
use std::{fs, thread};

use limen_bench::libos::family;
use limen_test::place::Place;
use limen_test::running::{Running, run};
use rustix::process::Signal;
use serde_json::Value;

use crate::site::{Site, free_address, serving, start_server};
use crate::wire::{Wire, pattern};

const CLIENTS: usize = 20;
const WARM_UP: usize = 20_000;
const REQUESTS: usize = 100_000;
/// A connection's share of them.
const KEEP_ALIVE: usize = 100;
/// What two runs' heaps differ by anyway. A leak of 100 bytes in each request exceeds it.
const MEMORY_NOISE_KIB: i64 = 8 << 10;
/// Each call site traps a few times before it is rewritten, and rare paths are reached late.
/// The return from each signal handler traps too, and Go preempts its goroutines by signal.
const TRAP_NOISE: i64 = 1000;

fn load(address: SocketAddr, page: &str, requests: usize) {
    let client = |index| {
        for _ in 0..requests / CLIENTS / KEEP_ALIVE {
            let mut wire = Wire::connect(address);
            for n in 0..KEEP_ALIVE {
                let path = format!("/{index}/{n}");
                assert_eq!(wire.get(&path), (200, format!("{page}{path}")));
            }
        }
    };
    thread::scope(|scope| (0..CLIENTS).for_each(|index| _ = scope.spawn(move || client(index))));
}

/// The resident memory of all the run's processes, without what files back.
fn memory_kib(server: &Running) -> i64 {
    let pids = family(server.pid().as_raw_nonzero().get()).into_iter();
    let status: String = pids
        .map(|pid| fs::read_to_string(format!("/proc/{pid}/status")).unwrap())
        .collect();
    let sizes = status.lines().filter_map(|line| {
        let size = line
            .strip_prefix("RssAnon:")
            .or(line.strip_prefix("RssShmem:"))?;
        size.trim_end_matches("kB").trim().parse::<i64>().ok()
    });
    sizes.sum()
}

/// Gives the growth in memory after the warm-up, and inside the traps of the whole run.
fn serve(place: &Place, site: &Site, words: &[&str], requests: usize) -> (i64, Option<i64>) {
    let (address, page) = (free_address(), pattern(1, 1000));
    site.write("page", &page);
    let place = serving(place, address).with(&["--stats"]);
    let mut command = place.command(site.dir(), words[0], &words[1..]);
    let mut server = start_server(command.arg(address.to_string()), address);
    load(address, &page, WARM_UP);
    let warm = memory_kib(&server);
    load(address, &page, requests);
    let growth = memory_kib(&server) - warm;
    server.signal(Signal::TERM);
    let stderr = server.finish().exits(0).stderr;
    eprintln!("{place:?}, {requests} requests: {warm} KiB, then {growth:+}\n{stderr}");
    let stats = stderr.lines().last().map(serde_json::from_str::<Value>);
    (
        growth,
        stats.and_then(|stats| stats.unwrap()["traps"].as_i64()),
    )
}

fn stays_level(site: &Site, words: &[&str]) {
    let (native, _) = serve(&Place::Linux, site, words, REQUESTS);
    let place = Place::Inside(Vec::new());
    let (_, warm_traps) = serve(&place, site, words, 0);
    let (growth, traps) = serve(&place, site, words, REQUESTS);
    assert!(growth <= native.max(0) + MEMORY_NOISE_KIB);
    assert!(traps.unwrap() <= warm_traps.unwrap() + TRAP_NOISE);
}

#[test]
#[ignore = "takes a minute, and needs Go"]
fn full_go_serves_100_000_requests() {
    let site = Site::new();
    site.write("server.go", include_str!("programs/server.go"));
    let mut go = Place::Linux.command(site.dir(), "go", &["build", "server.go"]);
    go.env("HOME", site.dir()).env("GOPROXY", "off");
    go.env("GOCACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("go"));
    run(&mut go).exits(0);
    stays_level(&site, &["./server"]);
}

#[test]
#[ignore = "takes a minute, and needs Node"]
fn full_node_serves_100_000_requests() {
    let site = Site::new();
    site.write("server.js", include_str!("programs/server.js"));
    // Left alone, V8 goes on enlarging its heap for longer than the test runs.
    let heap = ["--max-semi-space-size=4", "--max-old-space-size=24"];
    stays_level(&site, &["node", heap[0], heap[1], "server.js"]);
}
