//! Running tools in a checkout: nested rules, the private folders, and overlays with their review.
//!
//! Each test is a script that runs as an ordinary user, for whom modes count.

mod changes;
mod overlay;
mod private;
mod rules;
mod tools;

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use limen_test::running::run;

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");
const NOBODY: u32 = 65534;
const PRELUDE: &str = include_str!("prelude.sh");

/// Runs a script that must succeed in `$TOP/work`, with `$TOP/home` as its home.
#[track_caller]
fn script(text: &str) {
    script_with(&[], text);
}

/// As [`script`], with some more files in `$TOP`.
#[track_caller]
fn script_with(files: &[(&str, &str)], text: &str) {
    // That user may not be let into the checkout, so the test has a `limen` of its own.
    let top = tempfile::tempdir_in("/tmp").unwrap();
    let path = |name| top.path().join(name);
    fs::hard_link(LIMEN, path("limen"))
        .or_else(|_| fs::copy(LIMEN, path("limen")).map(drop))
        .unwrap();
    for (name, text) in files {
        fs::write(path(name), text).unwrap();
    }
    let mut bash = Command::new("/bin/bash");
    bash.args(["-c", &format!("{PRELUDE}{text}")])
        .current_dir(&top)
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    if rustix::process::geteuid().is_root() {
        chown(&top, Some(NOBODY), Some(NOBODY)).unwrap();
        bash.uid(NOBODY).gid(NOBODY);
    }
    let outcome = run(&mut bash);
    assert!(
        outcome.status == Some(0),
        "{}{}",
        outcome.text(),
        outcome.stderr
    );
}
