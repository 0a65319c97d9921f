//! Copying the sandbox.

use limen_protocol::layout::{PASS_FD, SIZE, WAKE_FD};
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::{LENT_FD, REGION, borrow, gate, give_back, start};
use crate::runtime::OWN_FAILURE;
use crate::{Errno, Result};

/// A sandbox is the keeper's child, whichever sandbox it is a copy of.
pub const FLAGS: u32 = CLONE_PARENT | SIGCHLD;
/// Where the child's region, eventfd and socket arrive.
pub const CHANNELS: [usize; 3] = [LENT_FD, 3, 4];

/// Call after `PrepareFork`. Gives the copy's id for `Fork`, and in the copy `None`.
/// That has this virtual processor alone, and a new region at the old one's address.
pub fn fork() -> Result<Option<usize>> {
    let cloned = borrow(&CHANNELS).and_then(|()| {
        loop {
            // SAFETY: the copy shares no private memory. It must count no exit in our region.
            match unsafe { gate::call(Sysno::clone, [FLAGS as usize]) } {
                Err(Errno::EINTR) => {}
                outcome => break outcome,
            }
        }
    });
    if cloned == Ok(0) && move_in().is_err() {
        // There is nowhere to say why.
        super::exit(OWN_FAILURE);
    }
    CHANNELS.into_iter().for_each(give_back);
    cloned.map(|id| (id != 0).then_some(id))
}

/// In place of [`fork`]: drops what `PrepareFork` has sent.
pub fn cancel_fork() {
    let _ = borrow(&CHANNELS);
    CHANNELS.into_iter().for_each(give_back);
}

fn move_in() -> Result<()> {
    let [file, wake, lend] = CHANNELS;
    let region = REGION.load(core::sync::atomic::Ordering::Relaxed) as usize;
    let (access, flags) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED);
    // SAFETY: the region holds only atomics, whose every value is allowed for.
    unsafe {
        gate::call(
            Sysno::mmap,
            [region, SIZE, access as usize, flags as usize, file],
        )?;
        gate::call(Sysno::dup2, [wake, WAKE_FD as usize])?;
        gate::call(Sysno::dup2, [lend, PASS_FD as usize])?;
    }
    start::start_ticking()
}
