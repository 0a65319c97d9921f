//! The cases that need nobody outside: the same stdout and status in every place.

use std::env;

use crate::compile::{self, Build, GLIBC, home, scratch};
use crate::place::Place;
use crate::running::run;

fn compare(topic: &str, build: Build, places: impl Fn(&str) -> Vec<Place>) {
    let program = build.of(topic);
    let run_case =
        |place: &Place, case: &str| run(&mut place.command(scratch().path(), &program, &[case]));
    let list = run_case(&Place::Linux, "--list").exits(0).text();
    assert!(!list.is_empty());
    let filter = env::var("LIMEN_TEST_CASE").unwrap_or_default();
    let mut failures = Vec::new();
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
        let outcomes = places(case).into_iter().map(|place| run_case(&place, case));
        failures.extend(outcomes.filter_map(|outcome| outcome.differs_from(&native)));
    }
    assert!(
        failures.is_empty(),
        "{} runs failed. Repeat one after `cd $(mktemp -dp {})`.\n\n{}",
        failures.len(),
        home().display(),
        failures.join("\n")
    );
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
    ($($test:ident: $topic:literal, $build:expr, $places:expr;)+) => {$(
        #[test]
        fn $test() {
            compare($topic, $build, $places);
        }
    )+};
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
    libc_dynamic: "libc", GLIBC, networked;
    libc_no_pie: "libc", compile::NO_PIE, networked;
    libc_static: "libc", compile::STATIC, networked;
    libc_static_pie: "libc", compile::STATIC_PIE, networked;
    libc_musl: "libc", compile::MUSL, networked;
    libc_musl_static: "libc", compile::MUSL_STATIC, networked;
}
