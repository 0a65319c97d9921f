//! Python's prompt, at a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;

use limen_test::running::{Running, timeout};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{getpgrp, ioctl_tiocsctty, setpgid, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::site::{Site, same_everywhere};

/// What is typed, and how the screen ends when Python has answered.
const DIALOGUE: &[(&str, &str)] = &[
    ("", ">>> "),
    ("6 * 7\r", "42\r\n>>> "),
    // The up arrow, then a backspace.
    ("\x1b[A\x7f9\r", "54\r\n>>> "),
    ("import os, subprocess, time\r", "\n>>> "),
    // The tab completes a name.
    (
        "os.isat\t0), os.tcgetpgrp(0) == os.getpgrp()\r",
        "(True, True)\r\n>>> ",
    ),
    (
        "subprocess.call('echo child; exit 3', shell=True)\r",
        "child\r\n3\r\n>>> ",
    ),
    ("input('na' + 'me? ')\r", "name? "),
    ("Ada\r", "'Ada'\r\n>>> "),
    (
        "for n in range(9999): _ = n or print('wai' + 'ting'); time.sleep(0.01)\r",
        "... ",
    ),
    ("\r", "waiting\r\n"),
    ("\x03", "KeyboardInterrupt\r\n>>> "),
    ("n < 9998\r", "True\r\n>>> "),
    ("\x04", "\r\n"),
];

fn read_until(terminal: &mut File, end: &str) -> String {
    let (mut screen, patience) = (String::new(), timeout().try_into().unwrap());
    while !screen.ends_with(end) {
        let ready = poll(&mut [PollFd::new(terminal, PollFlags::IN)], Some(&patience));
        let mut byte = [0];
        let came = ready == Ok(1) && terminal.read_exact(&mut byte).is_ok();
        assert!(came, "no {end:?} after {screen:?}");
        screen.push(byte[0].into());
    }
    screen
}

#[test]
fn python_edits_lines_and_is_interrupted() {
    same_everywhere(|place| {
        let site = Site::new();
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut terminal = File::from(openpt(flags).unwrap());
        unlockpt(&terminal).unwrap();
        let peer = || ioctl_tiocgptpeer(&terminal, flags).unwrap();
        let mut command = place.command(site.dir(), "python3", &["-q"]);
        command.stdin(peer()).stdout(peer()).stderr(peer());
        command.env("HOME", site.dir()).env("TERM", "dumb");
        let ours = getpgrp();
        // SAFETY: the closure makes three system calls and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                // The leader of a group cannot start a session.
                setpgid(None, Some(ours))?;
                setsid()?;
                Ok(ioctl_tiocsctty(rustix::stdio::stdin())?)
            })
        };
        let mut python = Running::start(&mut command);
        let mut screen = String::new();
        for (keys, end) in DIALOGUE {
            terminal.write_all(keys.as_bytes()).unwrap();
            screen += &read_until(&mut terminal, end);
        }
        python.finish().exits(0);
        assert!(site.read(".python_history").contains("6 * 9\n"));
        // The terminal's echo of it races with Python's answer.
        let screen = screen.replace("^C", "");
        // Python 3.13 underlines the expression that happened to run then.
        let underlines = |line: &str| line.trim_start().starts_with(['~', '^']);
        Vec::from_iter(screen.split('\n').filter(|line| !underlines(line))).join("\n")
    });
}
