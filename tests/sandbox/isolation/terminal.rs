//! Runs whose controlling terminal is one that the test made.

use limen_test::running::{Outcome, run};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::site::{LIMEN, Site};

/// Runs a script under job control, with `$0` for `limen`, after typing `keys`.
fn session(keys: &str, script: &str) -> Outcome {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
    rustix::io::write(&master, keys.as_bytes()).unwrap();
    let site = Site::new();
    let mut setsid = site.command("setsid");
    run(setsid
        .args(["--wait", "--ctty", "sh", "-mc", script, LIMEN])
        .stdin(terminal))
}

#[test]
fn the_terminal_has_its_name_and_is_dev_tty() {
    let script = r#"[ "$("$0" run -- tty)" = "$(tty)" ] && "$0" run -- head -n 1 /dev/tty"#;
    let outcome = session("typed\n", script).exits(0);
    assert_eq!((&*outcome.text(), &*outcome.stderr), ("typed\n", ""));
}

#[test]
fn a_read_that_times_out_ends() {
    session("", r#"stty -icanon min 0 time 1 && "$0" run -- cat"#).exits(0);
}

#[test]
fn a_reader_in_the_background_stops_until_it_is_brought_forward() {
    let script = r#""$0" run -- head -n 1 &
        until grep -q '^State:.T' /proc/$!/status; do sleep 0.01; kill -0 $! || exit 9; done
        fg >/dev/null"#;
    assert_eq!(session("typed\n", script).exits(0).text(), "typed\n");
}

#[test]
fn a_shell_inside_controls_its_jobs() {
    let script =
        r#""$0" run -- bash -mc 'sh -c "kill -TSTP \$\$; head -n 1"; fg >/dev/null' 2>/dev/tty"#;
    assert_eq!(session("typed\n", script).exits(0).text(), "typed\n");
}

#[test]
fn a_job_in_the_background_cannot_take_the_terminal() {
    let take = "import os, signal; signal.signal(signal.SIGTTOU, signal.SIG_IGN); os.tcsetpgrp(0, os.getpgrp())";
    let script = format!(r#""$0" run -- python3 -c '{take}' & wait $!"#);
    session("", &script)
        .exits(1)
        .complains(&["PermissionError"]);
}
