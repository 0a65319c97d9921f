//! What `data.rs` cannot try in an enclave, which has no `fork` and no shared mappings: children,
//! and killing or stopping a program whose progress shows with no system call.

use std::time::Duration;
use std::{fs, thread};

use limen_test::role::Role;
use limen_test::running::{Running, eventually};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::data::{demand_records, places, role};

/// The pid that the program has printed.
fn said_pid(running: &mut Running) -> Pid {
    let line = running.line();
    Pid::from_raw(line.rsplit(' ').next().unwrap().parse().unwrap()).unwrap()
}

fn count(role: &Role) -> u64 {
    u64::from_ne_bytes(fs::read(role.path("count")).unwrap().try_into().unwrap())
}

fn await_count_above(role: &Role, number: u64) {
    eventually(|| (count(role) > number).then_some(())).expect("the program does not run");
}

#[test]
fn a_read_has_what_a_child_said_it_wrote() {
    for place in places() {
        let mut role = role(&place, "read_what_a_child_wrote");
        role.start().finish().exits(0);
    }
}

#[test]
fn killing_a_child_or_the_job_loses_no_write() {
    for place in places() {
        for trial in 0..16 {
            let mut role = role(&place, "child_appends");
            let mut running = role.start();
            let child = said_pid(&mut running);
            await_count_above(&role, 1000 + 700 * trial);
            match trial % 2 {
                0 => kill_process(child, Signal::KILL).unwrap(),
                _ => kill_process_group(running.pid(), Signal::KILL).unwrap(),
            }
            assert!(running.finish().status.is_some());
            demand_records(&role, count(&role));
        }
    }
}

/// Stops `pid`, sees the count stand still, and lets it go on.
fn stop_and_continue(role: &Role, pid: Pid) {
    await_count_above(role, 0);
    kill_process(pid, Signal::STOP).unwrap();
    let stopped_at = eventually(|| {
        let before = count(role);
        thread::sleep(Duration::from_millis(250));
        (count(role) == before).then_some(before)
    });
    kill_process(pid, Signal::CONT).unwrap();
    await_count_above(role, stopped_at.expect("SIGSTOP has stopped nothing"));
}

#[test]
fn sigstop_to_a_child_stops_it() {
    for place in places() {
        let mut role = role(&place, "child_counts");
        let mut running = role.start();
        stop_and_continue(&role, said_pid(&mut running));
    }
}

#[test]
fn sigstop_to_the_command_stops_the_program() {
    for place in places() {
        let mut role = role(&place, "counts");
        let mut running = role.start();
        assert_eq!(said_pid(&mut running), running.pid());
        stop_and_continue(&role, running.pid());
    }
}
