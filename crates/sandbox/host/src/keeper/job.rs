//! Making the supervisor and the first sandbox seem one process: a signal to the one reaches the
//! other, and they stop and go on together.

use std::fs;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use libc::{
    SIGABRT, SIGBUS, SIGCONT, SIGFPE, SIGILL, SIGINT, SIGKILL, SIGSEGV, SIGSTOP, SIGSYS, SIGTRAP,
};
use limen_policy::ids::{Ids, Status};
use rustix::net::{SendFlags, send};

use super::stragglers;
use crate::say::{say, signal_name};
use crate::sys::{self, word};
use crate::{OWN_FAILURE, rpc};

/// The keeper has passed a `SIGCONT` on.
pub const CONTINUED: u8 = 0;
/// `SIGINT` has ended the program.
pub const INTERRUPTED: u8 = u8::MAX;

/// How often to look whether the supervisor has been stopped, which only its parent is told.
pub const LOOK_EVERY: Duration = Duration::from_millis(50);

/// A shell would name these, but it sees only our exit status.
const CRASHES: [i32; 8] = [
    SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGABRT, SIGKILL,
];

pub struct Job {
    ids: Ids,
    pub supervisor: OwnedFd,
    /// The zygote's pid until it has ended, and the socket on which it is told to drop a signal.
    zygote: Option<i32>,
    zygote_socket: OwnedFd,
    /// The first process's wait status, once it has ended.
    status: Option<i32>,
    /// When it ended, until the processes that it left have been reported.
    ended: Option<Instant>,
    /// The signal that has ended the program in an enclave.
    pub fatal: Option<i32>,
    /// Whoever stands for the program is known to be stopped.
    is_stopped: bool,
    /// We have sent it a stop, which it may have yet to take.
    is_stopping: bool,
    looked: Instant,
}

impl Job {
    pub fn new(ids: Ids, supervisor: OwnedFd, zygote: i32, zygote_socket: OwnedFd) -> Self {
        Self {
            ids,
            supervisor,
            zygote: Some(zygote),
            zygote_socket,
            status: None,
            ended: None,
            fatal: None,
            is_stopped: false,
            is_stopping: false,
            looked: Instant::now(),
        }
    }

    fn tell_supervisor(&self, byte: u8) {
        // If it is gone, the run is about to end.
        _ = send(&self.supervisor, &[byte], SendFlags::NOSIGNAL);
    }

    fn continue_supervisor(&self) {
        if rustix::process::getppid().is_some_and(|it| it.as_raw_nonzero().get() == self.ids.pid) {
            sys::kill(self.ids.pid, SIGCONT);
        }
    }

    /// The first process, or after its end those that it has left without a parent, each with its
    /// group. They are our children, so their pids are no other's.
    fn heads(&self) -> Vec<(i32, i32)> {
        if self.status.is_none() {
            return vec![(self.ids.first, sys::group_of(self.ids.first).unwrap_or(0))];
        }
        let orphans = self
            .ids
            .members()
            .into_iter()
            .filter(|it| it.1.parent == self.ids.keeper);
        orphans.map(|(pid, status)| (pid, status.group)).collect()
    }

    /// Whether the whole job has got a signal. The zygote is in that group and blocks all signals,
    /// and Linux signals a group's younger members first. So it has the signal pending by now.
    fn was_for_group(&self, signal: i32) -> bool {
        let pending = || {
            let status = fs::read_to_string(format!("/proc/{}/status", self.zygote?)).ok()?;
            let set = status
                .lines()
                .find_map(|line| line.strip_prefix("ShdPnd:"))?;
            u64::from_str_radix(set.trim(), 16).ok()
        };
        let was = pending().is_some_and(|set| (set >> (signal - 1)) & 1 == 1);
        was && rpc::send(&self.zygote_socket, &[word(signal)], &[], &[]).is_ok()
    }

    /// Passes on a signal that the supervisor has got. `later` are those that it has got since.
    pub fn forward(&mut self, signal: i32, later: &[u8]) {
        let was_for_group = self.was_for_group(signal);
        // Linux discards a stop at the next `SIGCONT`. Passed on late, it would outlast that one.
        let is_continued = || later.iter().any(|&it| i32::from(it) == SIGCONT);
        let is_stop = sys::is_stop_signal(signal);
        if is_stop && ((self.is_stopped && self.status.is_none()) || is_continued()) {
            return;
        }
        for (pid, group) in self.heads() {
            let has_it = was_for_group && group == self.ids.group;
            // It may have been stopped since, for the supervisor's sake.
            let is_held = || self.is_stopping || Status::of(pid).is_some_and(|it| it.state == b'T');
            if !has_it || (signal == SIGCONT && is_held()) {
                sys::kill(pid, signal);
                self.is_stopping |= is_stop;
            }
        }
        if signal == SIGCONT {
            (self.is_stopped, self.is_stopping) = (false, false);
            // A stop of the whole job has reached it, and the program cannot go on without it.
            self.zygote
                .filter(|&it| Status::of(it).is_some_and(|it| it.state == b'T'))
                .inspect(|&it| sys::kill(it, SIGCONT));
            self.tell_supervisor(CONTINUED);
        } else if self.status.is_some() && is_stop {
            self.tell_supervisor(signal.to_le_bytes()[0]);
        }
    }

    /// Stops the program if the supervisor has been stopped. Call at least every [`LOOK_EVERY`].
    pub fn look_at_supervisor(&mut self) {
        if self.is_stopped || self.looked.elapsed() < LOOK_EVERY {
            return;
        }
        self.looked = Instant::now();
        if Status::of(self.ids.pid).is_some_and(|it| it.state == b'T') {
            (self.is_stopped, self.is_stopping) = (true, true);
            self.heads()
                .into_iter()
                .for_each(|(pid, _)| sys::kill(pid, SIGSTOP));
        }
    }

    /// Whether a child's wait status says that the zygote has given up, and has said why.
    pub fn is_zygotes_failure(&self, pid: i32, status: i32) -> bool {
        let has_failed = libc::WIFEXITED(status) && libc::WEXITSTATUS(status) != 0;
        self.zygote == Some(pid) && has_failed
    }

    /// Takes a change of one of the keeper's children.
    pub fn note_change(&mut self, pid: i32, status: i32) {
        let has_ended = !libc::WIFSTOPPED(status) && !libc::WIFCONTINUED(status);
        if has_ended && self.zygote == Some(pid) {
            self.zygote = None;
        }
        if pid != self.ids.first || self.status.is_some() {
            return;
        }
        if libc::WIFSTOPPED(status) {
            self.is_stopping = false;
            self.tell_supervisor(libc::WSTOPSIG(status).to_le_bytes()[0]);
        } else if self.is_stopped {
            self.continue_supervisor();
        }
        self.is_stopped = libc::WIFSTOPPED(status);
        self.status = has_ended.then_some(status);
        self.ended = has_ended.then(Instant::now);
    }

    /// Says once whom the run is waiting for, some time after the first process has ended.
    pub fn look_for_stragglers(&mut self) {
        let is_due = |ended: &mut Instant| ended.elapsed() >= stragglers::GRACE;
        if self.ended.take_if(is_due).is_some() {
            stragglers::report(&self.ids);
        }
    }

    /// The run's exit status, if nothing has failed.
    pub fn finish(&self) -> u8 {
        let Some(status) = self.status else {
            return OWN_FAILURE;
        };
        let signal = libc::WIFSIGNALED(status)
            .then_some(libc::WTERMSIG(status))
            .or(self.fatal);
        match signal {
            Some(SIGINT) => self.tell_supervisor(INTERRUPTED),
            Some(signal) if CRASHES.contains(&signal) => {
                say(format_args!(
                    "the program was killed by {}",
                    signal_name(signal)
                ));
            }
            _ => {}
        }
        signal
            .map_or(libc::WEXITSTATUS(status), |it| 128 + it)
            .to_le_bytes()[0]
    }
}
