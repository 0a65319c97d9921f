//! The cases leave no system call out.

use limen_test::compile::{GLIBC, scratch};
use limen_test::place::Place;
use limen_test::running::run;

use crate::cases::TOPICS;

/// A call that the table answers with a fixed error does not count as implemented.
/// `sync` has the test below.
#[test]
fn each_system_call_is_made_by_a_case() {
    let table = include_str!("../../../crates/sandbox/libos/src/sys/calls.rs");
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
