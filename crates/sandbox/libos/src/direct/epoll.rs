//! The kernel's part of `poll` and of the program's epoll sets: that for local files.

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::fd::{Fd, Local};
use super::poller::{self, Event};
use crate::task::{time, timer, wait};
use crate::{Errno, Result, platform};

/// A `struct pollfd`: a descriptor, then the events asked for below those found.
pub type PollFd = [u32; 2];

/// Finds the events that the descriptors have now.
pub fn poll(entries: &mut [PollFd]) -> Result {
    let now = [0u64; 2];
    // SAFETY: it changes the entries and the timeout, both of which are borrowed here.
    unsafe {
        super::call(
            Sysno::ppoll,
            [
                entries.as_mut_ptr() as usize,
                entries.len(),
                now.as_ptr() as usize,
            ],
        )
    }
}

/// Repeats a wait in the kernel until it finds something or the deadline passes. Gives `None` once
/// the thread is no longer alone. `wait` takes the address of a timeout.
#[inline]
fn while_alone(deadline: u64, mut wait: impl FnMut(usize) -> Result) -> Option<Result> {
    while poller::is_alone() {
        let mut timeout = poller::timeout(deadline.min(timer::next_deadline()));
        match wait(timeout.as_mut().map_or(0, |it| it.as_mut_ptr() as usize)) {
            Ok(0) if time::has_passed(deadline) => return Some(Ok(0)),
            Ok(0) | Err(Errno::EINTR) => timer::expire(),
            result => return Some(result.map_err(wait::never_restart)),
        }
    }
    None
}

/// Waits in the kernel for one of the descriptors, if the thread is alone.
pub fn poll_alone(entries: &mut [PollFd], deadline: u64) -> Option<Result> {
    let (start, count) = (entries.as_mut_ptr() as usize, entries.len());
    // SAFETY: it changes the entries, which are borrowed here, and the timeout.
    while_alone(deadline, |timeout| unsafe {
        super::wait_once(Sysno::ppoll, [start, count, timeout])
    })
}

/// Waits in the kernel until a file can be read, or for any signal, whose handler does not run yet.
pub fn await_input(file: &Local) {
    let mut entry: PollFd = [file.fd.raw() as u32, POLLIN];
    // SAFETY: it changes the entry, which is borrowed here.
    let _ = unsafe { super::wait_once(Sysno::ppoll, [entry.as_mut_ptr() as usize, 1]) };
}

impl Local {
    /// The descriptor that stands for the program's `number`. Linux tells a set's members apart by
    /// their numbers too, so each of the program's needs its own.
    fn alias(&self, number: i32) -> Result {
        let mut aliases = self.aliases.borrow_mut();
        let known = aliases.iter().position(|it| it.0 == number);
        if known.is_none() {
            let copy = (!aliases.is_empty()).then(|| self.fd.control(F_DUPFD, 0).map(Fd::own));
            aliases.push((number, copy.transpose()?));
        }
        let copy = &aliases[known.unwrap_or(aliases.len() - 1)].1;
        Ok(copy.as_ref().unwrap_or(&self.fd).raw())
    }

    /// `epoll_ctl` on this set.
    pub fn control_set(&self, operation: u32, number: i32, member: &Self, event: Event) -> Result {
        let (operation, event) = (operation as usize, event.as_ptr() as usize);
        // SAFETY: it reads the event.
        unsafe {
            platform::host_call(
                Sysno::epoll_ctl,
                [self.fd.raw(), operation, member.alias(number)?, event],
            )
        }
    }

    /// Gives the program the events that this set has now.
    #[inline]
    pub fn scan_set(&self, to: usize, most: usize) -> Result {
        let now = [0u64; 2];
        // SAFETY: it reads the timeout, and writes to the program's memory.
        unsafe {
            super::call(
                Sysno::epoll_pwait2,
                [self.fd.raw(), to, most, now.as_ptr() as usize],
            )
        }
    }

    /// Waits in the kernel for this set's events, if the thread is alone.
    #[inline]
    pub fn wait_for_set(&self, to: usize, most: usize, deadline: u64) -> Option<Result> {
        while_alone(deadline, |timeout| {
            // SAFETY: it reads the timeout, and writes to the program's memory.
            unsafe { super::wait_once(Sysno::epoll_pwait2, [self.fd.raw(), to, most, timeout]) }
        })
    }
}
