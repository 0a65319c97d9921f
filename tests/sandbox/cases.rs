//! The cases that need nobody outside: the same stdout and status in every place.

use std::collections::BTreeSet;
use std::env;
use std::sync::LazyLock;

use limen_test::compile::{self, Build, GLIBC, home, scratch};
use limen_test::place::{Place, enclave};
use limen_test::running::{Outcome, run};
use limen_test::skip;

/// Why a case cannot pass in an enclave: the run has said so itself, or it is listed.
fn beyond_enclave<'a>(topic: &str, case: &str, outcome: &'a Outcome) -> Option<&'a str> {
    enclave()?;
    let said = |line: &'a str| line.split_once("an enclave cannot ").map(|_| line);
    let listed = |line: &'a str| line.strip_prefix(&format!("{topic} {case}: "));
    let why = outcome.stderr.lines().find_map(said);
    let why = why.or_else(|| include_str!("sgx/beyond.txt").lines().find_map(listed));
    // Even then it may neither hang nor crash.
    why.filter(|_| matches!(outcome.status, Some(0..125)))
}

/// Gives the system calls that the cases have made inside.
fn compare(
    test: &str,
    topic: &str,
    build: Build,
    places: impl Fn(&str) -> Vec<Place>,
) -> BTreeSet<String> {
    let program = build.of(topic);
    let run_case =
        |place: &Place, case: &str| run(&mut place.command(scratch().path(), &program, &[case]));
    let list = run_case(&Place::Linux, "--list").exits(0).text();
    assert!(!list.is_empty());
    let filter = env::var("LIMEN_TEST_CASE").unwrap_or_default();
    // An emulated guest has no time for every place. The first one makes direct calls.
    let most = env::var("LIMEN_TEST_PLACES").map_or(usize::MAX, |it| it.parse().unwrap());
    let (mut failures, mut calls) = (Vec::new(), BTreeSet::new());
    for line in list.lines().filter(|line| line.contains(&filter)) {
        let (case, status) = line.split_once(' ').unwrap();
        let native = run_case(&Place::Linux, case);
        if native.status != status.parse().ok() {
            failures.push(format!("wrong on Linux itself: {native}"));
            continue;
        }
        let name = format!("{topic} {case}");
        if let Some(why) = native.text().strip_prefix("skipped: ") {
            skip::part_of(test, &name, why);
            continue;
        }
        for place in places(case).into_iter().take(most) {
            let outcome = run_case(&place.with(&["--stats"]), case);
            match beyond_enclave(topic, case, &outcome) {
                Some(why) => skip::part_of(test, &name, why),
                None => failures.extend(outcome.differs_from(&native)),
            }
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

fn with_direct_calls(_: &str) -> Vec<Place> {
    vec![Place::Inside(Vec::new())]
}

fn every_tuning(_: &str) -> Vec<Place> {
    let places = Place::all().skip(1);
    // An enclave takes longer to start, so it gets the default and the unbuffered one.
    places
        .step_by(if enclave().is_some() { 4 } else { 1 })
        .collect()
}

macro_rules! topics {
    ($($test:ident: $topic:literal, $build:expr, $places:expr;)+) => {
        /// Each topic runs once, for whichever test is first to need it.
        pub static TOPICS: [(&str, LazyLock<BTreeSet<String>>); [$($topic),+].len()] =
            [$((stringify!($test), LazyLock::new(|| compare(concat!("cases::", stringify!($test)), $topic, $build, $places)))),+];
        $(
            #[test]
            fn $test() {
                let topic = TOPICS.iter().find(|topic| topic.0 == stringify!($test));
                LazyLock::force(&topic.unwrap().1);
            }
        )+
    };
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
    scheduling: "scheduling", GLIBC, one_and_many_processors;
    limits: "limits", GLIBC, Place::spread;
    attributes: "attributes", GLIBC, Place::spread;
    filesystems: "filesystems", GLIBC, Place::spread;
    locks: "locks", GLIBC, one_and_many_processors;
    ipc: "ipc", GLIBC, Place::spread;
    procfs: "procfs", GLIBC, one_and_many_processors;
    xattrs: "xattrs", GLIBC, Place::spread;
    interfaces: "interfaces", GLIBC, networked;
    family: "family", GLIBC, Place::spread;
    leases: "leases", GLIBC, with_direct_calls;
    pidfds: "pidfds", GLIBC, Place::spread;
    raw: "raw", GLIBC, Place::spread;
    libc_dynamic: "libc", GLIBC, networked;
    libc_no_pie: "libc", compile::NO_PIE, networked;
    libc_static: "libc", compile::STATIC, networked;
    libc_static_pie: "libc", compile::STATIC_PIE, networked;
    libc_musl: "libc", compile::MUSL, networked;
    libc_musl_static: "libc", compile::MUSL_STATIC, networked;
}
