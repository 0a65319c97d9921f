//! The pseudo-terminals that the program has made, which are the only ones that it may open.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::io::Result;

use super::file::Meta;
use crate::fault::checked;
use crate::registry::{Table, key_of};

/// Takes hold of the other end of a master, without opening it.
pub fn peer_of(master: impl AsFd) -> Result<(OwnedFd, Meta)> {
    let (master, flags) = (master.as_fd().as_raw_fd(), libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: TIOCGPTPEER takes a number, so the kernel touches no memory of ours.
    let peer = checked(unsafe { libc::ioctl(master, libc::TIOCGPTPEER, flags) })?;
    // SAFETY: `checked` has seen the call succeed, so this is a new descriptor with no other owner.
    let peer = unsafe { OwnedFd::from_raw_fd(peer) };
    Meta::of(&peer).map(|meta| (peer, meta))
}

/// Call on a device that has just been opened, in case it is a new master.
pub fn register(device: impl AsFd, meta: &Meta) {
    /// The major number of /dev/ptmx.
    const AUXILIARY: u32 = 5;
    if let Some(Ok((peer, meta))) = (meta.major == AUXILIARY).then(|| peer_of(device)) {
        // Without a keeper the run is about to end.
        _ = Table::Terminals.put(&key_of(&meta), &[], Some(peer.as_fd()));
    }
}

/// A number is used again once its master is closed, but the old file has no link by then.
pub fn is_own(file: &Meta) -> bool {
    let is_linked = |peer: OwnedFd| rustix::fs::fstat(peer).is_ok_and(|stat| stat.st_nlink > 0);
    let held = || Table::Terminals.get(&key_of(file))?.1;
    (136..=143).contains(&file.major) && held().is_some_and(is_linked)
}
