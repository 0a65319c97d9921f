//! Copying the sandbox.

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::{channel, gate, start};
use crate::direct::fd::Fd;
use crate::platform::Forked;
use crate::runtime::OWN_FAILURE;
use crate::{Errno, Result};

/// The child learns its pid from the kernel.
pub const FLAGS: u32 = CLONE_CHILD_SETTID | SIGCHLD;

/// The child has this virtual processor alone. Its delegate is at the other end of `channel`,
/// and without one it has none yet.
pub fn fork(channel: Option<Fd>) -> Result<Forked> {
    let mut pid = 0u32;
    let child = loop {
        // SAFETY: the copy shares no private memory, and the kernel writes its own `pid`. It must
        // count no exit in our region.
        match unsafe { gate::call(Sysno::clone, [FLAGS as usize, 0, 0, &raw mut pid as usize]) } {
            Err(Errno::EINTR) => {}
            outcome => break outcome?,
        }
    };
    if child != 0 {
        return Ok(Forked::Parent(child as u32));
    }
    let started = channel::disconnect()
        .and_then(|()| start::start_ticking(pid))
        .and_then(|()| channel.map_or(Ok(()), |it| channel::connect(Some(it))));
    if started.is_err() {
        // There is nowhere to say why.
        super::exit(OWN_FAILURE);
    }
    Ok(Forked::Child(pid))
}
