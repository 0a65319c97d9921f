//! Saying that a test, or a part of one, cannot run on this machine.
//!
//! `tools/scripts/test-runner.sh` shows and counts these. Without that runner nothing would
//! report a skip, so it is a failure.

use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::Write;
use std::{env, thread};

/// Ends the test as skipped, with a reason that is written as for `format!`.
#[macro_export]
macro_rules! skip {
    ($($why:tt)+) => {
        return $crate::skip::whole(format_args!($($why)+))
    };
}

/// Reports the calling test as skipped. It must return next, as [`skip!`] does.
#[track_caller]
pub fn whole(why: impl Display) {
    record(&test_name(), why);
}

/// Reports that the calling test goes on without one of its parts.
#[track_caller]
pub fn part(part: impl Display, why: impl Display) {
    part_of(&test_name(), part, why);
}

/// The same, for work that one test does on behalf of another.
#[track_caller]
pub fn part_of(test: &str, part: impl Display, why: impl Display) {
    record(&format!("{test} ({part})"), why);
}

/// The harness gives each test's thread the test's name.
fn test_name() -> String {
    thread::current().name().unwrap_or("a thread").into()
}

#[track_caller]
fn record(what: &str, why: impl Display) {
    let line = format!("{what}: {why}").trim_end().replace('\n', " ");
    let Some(path) = env::var_os("LIMEN_TEST_SKIPS") else {
        panic!("cannot run {line}");
    };
    let mut records = OpenOptions::new().append(true).open(path).unwrap();
    // One write, so that the lines of several threads do not mix.
    records.write_all((line + "\n").as_bytes()).unwrap();
}
