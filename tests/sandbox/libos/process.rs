//! What a run takes from whoever starts it: signals, limits, a terminal, stdin.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::{mem, ptr};

use limen_test::compile::scratch;
use limen_test::place::Place;
use limen_test::role::Role;
use limen_test::running::{Running, eventually};
use rustix::process::{
    Resource, Signal, WaitId, WaitIdOptions, getrlimit, kill_process_group, waitid,
};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

#[test]
fn sigint_and_sigterm_reach_the_handlers() {
    for place in Place::all() {
        for waiting in ["poll", "spin"] {
            let mut role = Role::new(&place, "signals", "catcher");
            let mut running = role.start();
            running.tell(waiting);
            running.says("ready");
            // As a terminal does for Ctrl-C. Both halves get it, and the program only once.
            kill_process_group(running.pid(), Signal::INT).unwrap();
            running.says("Interrupt");
            running.signal(Signal::TERM);
            running.says("Terminated");
            running.finish().exits(7);
        }
    }
}

#[test]
fn the_signals_of_services_reach_the_handlers() {
    let script = "for name in HUP QUIT USR1 USR2; do trap \"echo $name\" $name; done
        trap 'exit 7' TERM; echo ready; while :; do sleep 0.02; done";
    for place in Place::each() {
        let dir = scratch();
        let mut running = Running::start(&mut place.command(dir.path(), "sh", &["-c", script]));
        running.says("ready");
        for (signal, name) in [
            (Signal::HUP, "HUP"),
            (Signal::QUIT, "QUIT"),
            (Signal::USR1, "USR1"),
            (Signal::USR2, "USR2"),
        ] {
            running.signal(signal);
            running.says(name);
        }
        running.signal(Signal::TERM);
        running.finish().exits(7);
    }
}

#[test]
fn an_unhandled_signal_ends_the_run() {
    for place in Place::each() {
        for signal in [Signal::TERM, Signal::USR1] {
            let mut role = Role::new(&place, "signals", "sleeper");
            // With the other end of stdin held here, nothing else can end it.
            let (stdin, _writer) = UnixStream::pair().unwrap();
            role.command.stdin(OwnedFd::from(stdin));
            let mut running = role.start();
            running.says("ready");
            running.signal(signal);
            running.finish().exits(128 + signal.as_raw());
        }
    }
}

#[test]
fn ignored_and_blocked_signals_are_inherited() {
    for place in Place::each() {
        let mut role = Role::new(&place, "signals", "inherited");
        // SAFETY: the closure allocates nothing, and zeroes are an empty set of signals.
        unsafe {
            role.command.pre_exec(|| {
                let mut set = mem::zeroed();
                libc::sigaddset(&mut set, libc::SIGUSR2);
                libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
                libc::signal(libc::SIGHUP, libc::SIG_IGN);
                Ok(())
            })
        };
        role.start().finish().exits(0);
    }
}

#[test]
fn a_program_can_raise_its_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if limit.maximum.is_some_and(|hard| hard < 4096) {
        limen_test::skip!("the hard limit on descriptors is below 4096");
    }
    for place in Place::each() {
        let mut role = Role::new(&place, "process", "raising_the_descriptor_limit");
        role.soft_limit(Resource::Nofile, 256);
        role.start().finish().exits(0);
    }
}

#[test]
fn waiting_for_stdin_holds_up_no_other_thread() {
    for place in Place::each() {
        let place = place.with(&["--vprocs", "1"]);
        let mut role = Role::new(&place, "threads", "read_stdin_beside_a_thread");
        let mut running = role.start();
        running.says("still running");
        running.tell("input");
        running.finish().exits(0);
    }
}

#[test]
fn a_terminal_is_read_by_lines() {
    for place in Place::each() {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let mut role = Role::new(&place, "process", "terminal");
        role.command
            .stdin(ioctl_tiocgptpeer(&keyboard, flags).unwrap());
        let mut running = role.start();
        running.says("ready");
        keyboard.write_all(b"one\nthree\n\x04").unwrap();
        running.says("raw");
        keyboard.write_all(b"x").unwrap();
        running.finish().exits(0);
    }
}

#[test]
fn a_run_can_be_stopped_and_continued() {
    for place in Place::each() {
        let mut role = Role::new(&place, "signals", "sleeper");
        let mut running = role.start();
        running.says("ready");
        // As a terminal does for Ctrl-Z, and a shell for `fg`.
        kill_process_group(running.pid(), Signal::TSTP).unwrap();
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
        eventually(|| waitid(WaitId::Pid(running.pid()), options).unwrap()).unwrap();
        kill_process_group(running.pid(), Signal::CONT).unwrap();
        running.tell("A");
        assert_eq!(running.finish().exits(0).text(), "getchar() = 65\n");
    }
}
