//! The enclave's own runner misbehaves. The program must either not notice, or be stopped
//! with a reason. No handler of its may run.

use limen_test::compile::scratch;
use limen_test::place::Place;
use limen_test::role::Role;
use limen_test::running::run;

use super::app::App;
use crate::{inside, play};

const REGISTERS: &[&str] = &[
    "across_calls",
    "across_preemption",
    "across_signals_anywhere",
    "sites_rewritten_under_other_threads",
];

#[track_caller]
fn is_stopped(options: &[&str], why: &str) {
    let outcome = play(&inside(options), "wary").exits(125).complains(&[why]);
    assert!(!outcome.text().contains("handler"), "{outcome}");
}

/// The cases of a topic that the process back end has too, under an injected fault.
fn is_unharmed(fault: &str, topic: &str, cases: &[&str]) {
    let place = inside(&[
        "--inject-fault",
        fault,
        "--vprocs",
        "2",
        "--enclave-size",
        "64M",
    ]);
    for case in cases {
        let outcome = |place| run(&mut Role::new(place, topic, case).command);
        let native = outcome(&Place::Linux).exits(0);
        assert_eq!(outcome(&place).differs_from(&native), None);
    }
}

#[test]
fn dirty_flags_registers_and_memory_do_not_get_in_and_no_register_gets_out() {
    is_unharmed("dirty-state", "enclave", &["clean", "reshapes_memory"]);
    is_unharmed("dirty-state", "registers", REGISTERS);
}

#[test]
fn nested_entries_at_any_instruction_change_nothing() {
    is_unharmed(
        "storm",
        "enclave",
        &["clean", "reshapes_memory", "talks_to_itself"],
    );
    is_unharmed("storm", "registers", REGISTERS);
}

#[test]
fn time_never_goes_back() {
    is_unharmed("clock-back", "enclave", &["time_goes_forward"]);
}

#[test]
fn an_exception_on_the_hosts_word_is_refused() {
    is_stopped(
        &["--inject-fault", "forged-fault"],
        "an exception that the CPU does not",
    );
}

#[test]
fn a_stolen_page_is_no_fault_of_the_programs() {
    is_stopped(&["--inject-fault", "stolen-pages"], "taken a page away");
}

#[test]
fn a_false_reply_ends_the_run() {
    is_stopped(
        &["--inject-fault", "false-reply", "--exit-per-call"],
        "broke the protocol",
    );
}

#[test]
fn shared_memory_inside_the_enclave_is_refused() {
    is_stopped(
        &["--inject-fault", "region-inside"],
        "refused to be entered",
    );
}

#[test]
fn an_entry_after_the_end_is_refused() {
    let outcome = play(&inside(&["--inject-fault", "late-entry"]), "clean");
    outcome.exits(125).complains(&["refused to be entered"]);
}

/// Which check it meets first depends on where the other thread is.
#[test]
fn two_threads_cannot_share_a_tcs() {
    let outcome = play(
        &inside(&["--inject-fault", "shared-tcs", "--vprocs", "2"]),
        "wary",
    );
    assert!(matches!(outcome.status, Some(125..=127)), "{outcome}");
    assert!(
        !outcome.stderr.is_empty() && !outcome.text().contains("handler"),
        "{outcome}"
    );
}

/// glibc removes `TMPDIR` from the environment of a program that seems to be set-user-ID.
#[test]
fn two_users_do_not_make_a_signed_variable_vanish() {
    let fault = ["--inject-fault", "two-users"];
    let unsigned = inside(&fault).with(&["--env", "TMPDIR=/signed"]);
    let outcome = run(&mut unsigned.command(scratch().path(), "env", &[])).exits(0);
    assert!(!outcome.text().contains("/signed"), "{outcome}");
    let app = App::new("/usr/bin/env", "[environment]\nset.TMPDIR = '/signed'").signed();
    let outcome = app.run(&[fault[0], fault[1], "env"]).exits(0);
    assert_eq!(outcome.text(), "TMPDIR=/signed\n");
}
