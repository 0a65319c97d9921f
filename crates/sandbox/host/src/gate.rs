//! The calls of a sandbox that wait for the keeper's consent, because no filter can judge them:
//! `clone` if processes are limited, and job control if the caller has a terminal.
//!
//! Each verdict rests on registers and on facts that the sandbox cannot undo, never on its memory.

use std::fs;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use limen_policy::ids::{Ids, Status};
use limen_protocol::layout::{MAX_VPROCS, MAX_WATCHERS};
use limen_protocol::seccomp::Condition::{AtLeast, Equal};
use limen_protocol::seccomp::Operand::Low;
use limen_protocol::seccomp::{Action, Filter, Instruction, Rule};
use rustix::io::{Errno, Result};
use syscalls::Sysno;

use crate::say::say;
use crate::sys::{self, fd, input, int, output, word};

/// As a filter gives it.
const EPERM: u16 = 1;

/// Has those calls of this process and its offspring wait for a [`Gate`], and gives its listener.
/// It takes no lock.
pub fn install(counts_processes: bool, guards_terminal: bool) -> Result<Option<OwnedFd>> {
    if !counts_processes && !guards_terminal {
        return Ok(None);
    }
    let with = |action, flags| {
        let rule = |call: Sysno, conditions, is_on: bool| Rule {
            call: call as u32,
            conditions,
            action: if is_on { action } else { Action::Allow },
        };
        let filter = Filter {
            required: &[],
            rules: &[
                rule(Sysno::clone, &[], counts_processes),
                rule(Sysno::setpgid, &[AtLeast(Low(1), 1)], guards_terminal),
                rule(
                    Sysno::ioctl,
                    &[Equal(Low(1), libc::TIOCSPGRP)],
                    guards_terminal,
                ),
            ],
            otherwise: Action::Allow,
        };
        let mut buffer = [Instruction::default(); 32];
        let (program, mode) = (filter.assemble(&mut buffer), libc::SECCOMP_SET_MODE_FILTER);
        // SAFETY: it reads the program.
        unsafe { sys::call(libc::SYS_seccomp, [mode.into(), flags, input(&program)]) }
    };
    match with(Action::Notify, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER) {
        // A process can have one listener, and ours has one already. The run does without job control.
        Err(Errno::BUSY) if !counts_processes => with(Action::Errno(EPERM), 0).map(|_| None),
        // SAFETY: with that flag, the call gives a new descriptor.
        listener => Ok(Some(unsafe { OwnedFd::from_raw_fd(int(listener?)) })),
    }
}

/// The keeper's side.
pub struct Gate {
    pub listener: OwnedFd,
    ids: Ids,
    /// No fewer than there are.
    sandboxes: u32,
    has_named_limit: bool,
}

impl Gate {
    pub fn new(listener: OwnedFd, ids: Ids) -> Self {
        Self {
            listener,
            ids,
            sandboxes: 1,
            has_named_limit: false,
        }
    }

    /// Keeps the sandboxes, and the threads of each, within the limit on processes.
    fn allows_clone(&mut self, thread: u32, flags: u64, limit: u32) -> bool {
        if flags & word(libc::CLONE_THREAD) != 0 {
            let most = 2 + MAX_VPROCS + MAX_WATCHERS;
            let threads = fs::metadata(format!("/proc/{thread}/task"));
            return threads.is_ok_and(|threads| threads.nlink() < most as u64);
        }
        if self.sandboxes >= limit {
            // Like Linux, it counts zombies.
            self.sandboxes = self.ids.members().len().try_into().unwrap_or(limit);
        }
        let has_room = self.sandboxes < limit;
        self.sandboxes += u32::from(has_room);
        if !has_room && !std::mem::replace(&mut self.has_named_limit, true) {
            say(format_args!(
                "refused a process beyond {limit}; raise --max-processes (limits.processes in a manifest)"
            ));
        }
        has_room
    }

    fn judge(&mut self, asked: &libc::seccomp_notif, limit: Option<u32>) -> Result<()> {
        let (thread, [first, second, ..]) = (asked.pid, asked.data.args);
        let (is_allowed, errno) = match i64::from(asked.data.nr) {
            libc::SYS_clone => (
                limit.is_none_or(|it| self.allows_clone(thread, first, it)),
                Errno::AGAIN,
            ),
            // From within another group, it could have the terminal stop that group.
            libc::SYS_setpgid => (self.ids.has_group(int(second)), Errno::PERM),
            // The zygote hands the caller's terminal over. Whoever has left that session cannot return.
            _ => {
                let status = Status::of(int(thread.into()));
                (
                    status.is_some_and(|it| it.session != self.ids.session),
                    Errno::PERM,
                )
            }
        };
        is_allowed.then_some(()).ok_or(errno)
    }

    /// Answers the call that waits.
    pub fn answer(&mut self, limit: Option<u32>) {
        const RECEIVE: u64 = 0xc050_2100;
        const SEND: u64 = 0xc018_2101;
        let listener = fd(self.listener.as_fd());
        // SAFETY: zeroes are a value of it, and the request fills it.
        let asked = unsafe {
            let mut asked: libc::seccomp_notif = std::mem::zeroed();
            sys::call(libc::SYS_ioctl, [listener, RECEIVE, output(&mut asked)]).map(|_| asked)
        };
        let Ok(asked) = asked else { return };
        let verdict = self.judge(&asked, limit);
        let mut answer = libc::seccomp_notif_resp {
            id: asked.id,
            val: 0,
            error: verdict.err().map_or(0, |it| -it.raw_os_error()),
            flags: verdict.is_ok().into(),
        };
        // SAFETY: the request reads that structure. It fails if the caller has gone.
        _ = unsafe { sys::call(libc::SYS_ioctl, [listener, SEND, output(&mut answer)]) };
    }
}
