//! Under default settings no write that has returned is lost and no read is stale, on
//! either back end. A limit on the size of files stands in for a full disk.

use std::fs;

use limen_test::place::{Place, enclave};
use limen_test::role::Role;
use limen_test::running::eventually;
use rustix::process::{Resource, Signal, kill_process_group};

/// The size of each of `c/data.c`'s records.
const RECORD: u64 = 16;

pub fn role(place: &Place, name: &str) -> Role {
    Role::new(place, "data", name)
}

pub fn places() -> Vec<Place> {
    vec![Place::Linux, Place::Inside(Vec::new())]
}

#[test]
fn a_failed_write_stops_the_rename_that_depends_on_it() {
    for place in places() {
        let mut role = role(&place, "replace_file");
        fs::write(role.path("f"), "good").unwrap();
        role.soft_limit(Resource::Fsize, 8192);
        role.start().finish().exits(0);
        assert!(
            fs::read(role.path("f")).unwrap() == b"good",
            "f was replaced"
        );
    }
}

#[test]
fn a_descriptor_works_again_after_a_failed_write() {
    for place in places() {
        let mut role = role(&place, "write_after_error");
        role.soft_limit(Resource::Fsize, 8192);
        role.start().finish().exits(0);
        assert_eq!(fs::read(role.path("log")).unwrap(), b"again");
    }
}

#[test]
fn a_read_has_what_the_host_said_it_wrote() {
    for place in places() {
        let mut role = role(&place, "read_what_the_host_wrote");
        let mut running = role.start();
        running.says("change");
        fs::write(role.path("f"), vec![b'B'; 1 << 20]).unwrap();
        running.tell("\n");
        running.finish().exits(0);
    }
}

/// Waits until the log has that many records. What was buffered may arrive after the end.
pub fn demand_records(role: &Role, acknowledged: u64) {
    let records = || fs::metadata(role.path("log")).unwrap().len() / RECORD;
    let arrived = eventually(|| (records() >= acknowledged).then_some(()));
    assert!(arrived.is_some(), "{} of {acknowledged} writes", records());
}

#[test]
fn killing_the_job_loses_no_write_that_the_program_has_reported() {
    for place in places() {
        for lines in 1..=4 {
            let mut role = role(&place, "append_and_say");
            let mut running = role.start();
            let mut last = (0..lines).map(|_| running.line()).last().unwrap();
            kill_process_group(running.pid(), Signal::KILL).unwrap();
            last += &format!("\n{}", running.finish().exits(137).text());
            demand_records(&role, last.lines().last().unwrap().parse().unwrap());
        }
    }
}

/// The transcript of `c/random_io.c` must be Linux's.
#[test]
fn random_operations_give_what_they_give_on_linux() {
    let actors: &[&str] = match enclave() {
        Some(_) => &["threads"],
        None => &["processes", "threads"],
    };
    for actors in actors {
        let run = |place: &Place| {
            let mut role = Role::new(place, "random_io", actors);
            role.soft_limit(Resource::Fsize, 50_000).start().finish()
        };
        let native = run(&Place::Linux).exits(0);
        for errno in [libc::EFBIG, libc::ENOSPC, libc::EPIPE, libc::EBADF] {
            assert!(native.text().contains(&format!("write -{errno}\n")));
        }
        for place in &places()[1..] {
            if let Some(difference) = run(place).differs_from(&native) {
                panic!("{difference}");
            }
        }
    }
}
