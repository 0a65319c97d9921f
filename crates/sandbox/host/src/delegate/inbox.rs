//! What a delegate hears beside requests: of its sandbox's end, and the keeper's `SIGTERM`.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Process;
use crate::sys;

pub struct Inbox {
    /// A signalfd, and a pidfd.
    pub signals: OwnedFd,
    pub sandbox: OwnedFd,
    /// Since the sandbox ended, a signal has asked for the end.
    pub was_terminated: AtomicBool,
}

impl Inbox {
    pub fn new(sandbox: i32) -> Result<Self> {
        Ok(Self {
            signals: sys::signalfd(1 << (libc::SIGTERM - 1))?,
            sandbox: pidfd_open(
                Pid::from_raw(sandbox).ok_or(Errno::SRCH)?,
                PidfdFlags::empty(),
            )?,
            was_terminated: AtomicBool::new(false),
        })
    }
}

impl Process {
    pub fn read_inbox(&self) {
        if !self.is_ending() && sys::has_ended(&self.inbox.sandbox) {
            self.end();
        }
        if self.is_ending() && sys::next_signal(&self.inbox.signals).is_ok() {
            self.inbox.was_terminated.store(true, Relaxed);
        }
    }
}
