//! The cases that need nobody outside: the same stdout and status in every place.

use std::collections::BTreeSet;
use std::env;
use std::sync::LazyLock;

use crate::compile::{self, Build, GLIBC, home, scratch};
use crate::place::Place;
use crate::running::run;

/// Gives the system calls that the cases have made inside.
fn compare(topic: &str, build: Build, places: impl Fn(&str) -> Vec<Place>) -> BTreeSet<String> {
    let program = build.of(topic);
    let run_case =
        |place: &Place, case: &str| run(&mut place.command(scratch().path(), &program, &[case]));
    let list = run_case(&Place::Linux, "--list").exits(0).text();
    assert!(!list.is_empty());
    let filter = env::var("LIMEN_TEST_CASE").unwrap_or_default();
    let (mut failures, mut calls) = (Vec::new(), BTreeSet::new());
    for line in list.lines().filter(|line| line.contains(&filter)) {
        let (case, status) = line.split_once(' ').unwrap();
        let native = run_case(&Place::Linux, case);
        if native.status != status.parse().ok() {
            failures.push(format!("wrong on Linux itself: {native}"));
            continue;
        }
        if native.stdout.starts_with(b"skipped") {
            eprint!("{topic} {case}: {}", native.text());
        }
        for place in places(case) {
            let outcome = run_case(&place.with(&["--stats"]), case);
            failures.extend(outcome.differs_from(&native));
            let last = outcome.stderr.lines().last().unwrap_or_default();
            let stats: serde_json::Value = serde_json::from_str(last).unwrap_or_default();
            let names = stats["calls"].as_array().into_iter().flatten();
            calls.extend(names.filter_map(|name| Some(name.as_str()?.to_owned())));
        }
    }
    assert!(
        failures.is_empty(),
        "{} runs failed. Repeat one after `cd $(mktemp -dp {})`.\n\n{}",
        failures.len(),
        home().display(),
        failures.join("\n")
    );
    calls
}

fn networked(case: &str) -> Vec<Place> {
    let allow = |place: &Place| place.with(&["--net", "--unix", "socket"]);
    Place::spread(case).iter().map(allow).collect()
}

fn one_and_many_processors(case: &str) -> Vec<Place> {
    let mut counts = ["1", "4"];
    counts.rotate_left(case.len() % 2);
    let places = Place::delegates(&[]).into_iter().cycle().zip(counts);
    let places = places.map(|(place, count)| place.with(&["--vprocs", count]));
    places.collect()
}

fn every_tuning(_: &str) -> Vec<Place> {
    Place::all().skip(1).collect()
}

macro_rules! topics {
    ($($test:ident: $topic:literal, $build:expr, $places:expr;)+) => {
        /// Each topic runs once, for whichever test is first to need it.
        static TOPICS: [(&str, LazyLock<BTreeSet<String>>); [$($topic),+].len()] =
            [$((stringify!($test), LazyLock::new(|| compare($topic, $build, $places)))),+];
        $(
            #[test]
            fn $test() {
                let topic = TOPICS.iter().find(|topic| topic.0 == stringify!($test));
                LazyLock::force(&topic.unwrap().1);
            }
        )+
    };
}

/// A call that the table answers with a fixed error does not count as implemented.
/// `sync` has the test below.
#[test]
fn with_them_each_system_call_is_made() {
    let table = include_str!("../../../trusted/src/sys/calls.rs");
    let rows = table
        .lines()
        .skip_while(|line| !line.starts_with("calls! {"));
    let rows = rows.filter(|row| row.contains("=> ") && !row.contains("=> Err("));
    let implemented: Vec<_> = rows
        .flat_map(|row| row.split('"').next().unwrap().split('|').map(str::trim))
        .filter(|&name| name != "sync")
        .collect();
    eprintln!("{} system calls are implemented", implemented.len());
    assert!(implemented.len() >= 200);
    let is_missed = |name: &&str| TOPICS.iter().rev().all(|topic| !topic.1.contains(*name));
    let missed: Vec<_> = implemented.into_iter().filter(is_missed).collect();
    assert!(missed.is_empty(), "no case calls {missed:?}");
}

#[test]
#[ignore = "natively it flushes all the machine's disks"]
fn full_sync_is_made_too() {
    for place in Place::each() {
        let dir = scratch();
        run(&mut place.command(dir.path(), GLIBC.of("raw"), &["flushing_all"])).exits(0);
    }
}

topics! {
    files: "files", GLIBC, Place::spread;
    paths: "paths", GLIBC, Place::spread;
    memory: "memory", GLIBC, Place::spread;
    buffering: "buffering", GLIBC, every_tuning;
    tcp: "tcp", GLIBC, networked;
    sockets: "sockets", GLIBC, networked;
    readiness: "readiness", GLIBC, Place::spread;
    races: "races", GLIBC, networked;
    signals: "signals", GLIBC, one_and_many_processors;
    threads: "threads", GLIBC, one_and_many_processors;
    futexes: "futexes", GLIBC, one_and_many_processors;
    registers: "registers", GLIBC, one_and_many_processors;
    time: "time", GLIBC, Place::spread;
    process: "process", GLIBC, Place::spread;
    children: "children", GLIBC, Place::spread;
    sharing: "sharing", GLIBC, networked;
    events: "events", GLIBC, networked;
    raw: "raw", GLIBC, Place::spread;
    libc_dynamic: "libc", GLIBC, networked;
    libc_no_pie: "libc", compile::NO_PIE, networked;
    libc_static: "libc", compile::STATIC, networked;
    libc_static_pie: "libc", compile::STATIC_PIE, networked;
    libc_musl: "libc", compile::MUSL, networked;
    libc_musl_static: "libc", compile::MUSL_STATIC, networked;
}
