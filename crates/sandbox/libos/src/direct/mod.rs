//! The calls that the sandbox makes on the host's kernel by itself, without its delegate.
//!
//! The seccomp filter and Landlock hold each of them to a part of the policy. They may refuse what
//! the policy allows, so a path that fails here is tried again by the delegate. An enclave and a run
//! with `--delegate-all` have no local files and an empty map, and so never come here.

#![cfg_attr(
    feature = "enclave",
    allow(dead_code, reason = "an enclave sets none of it up")
)]

pub mod cwd;
pub mod epoll;
pub mod fd;
pub mod how;
pub mod io;
mod layers;
pub mod lookup;
pub mod opening;
pub mod paths;
pub mod poller;
pub mod shortcut;
pub mod startup;

use syscalls::Sysno;

use crate::task::{signal, wait};
use crate::{Errno, Result, link, lock, platform};

/// Makes a call that waits for a disk at most, while other processors go on.
///
/// # Safety
/// Whatever memory it reads or writes must be valid for that, or be the program's.
#[inline(always)]
pub unsafe fn call<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    loop {
        // SAFETY: the contract is the same.
        match lock::unlocked(|| unsafe { platform::host_call(number, arguments) }) {
            // The signal may be a tick, and Linux lets none end a wait for a disk.
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

/// Makes a call that may wait until something happens, for a thread that [`poller::is_alone`].
/// It fails with `ERESTARTSYS` if a handler must run, and with `EINTR` after any other signal.
///
/// # Safety
/// As for [`call`].
#[inline]
pub unsafe fn wait_once<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    // SAFETY: the contract is the same.
    let result = lock::unlocked(|| unsafe { platform::host_wait(number, arguments) });
    if result == Err(Errno::EINTR) {
        link::poll();
        if signal::is_due() {
            wait::pause(0)?;
        }
    }
    result
}

/// As [`wait_once`], but goes on after a signal that has no handler.
///
/// # Safety
/// As for [`call`].
#[inline]
pub unsafe fn wait<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    loop {
        // SAFETY: the contract is the same.
        match unsafe { wait_once(number, arguments) } {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}
