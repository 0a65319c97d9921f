//! The pseudo-terminals that the program has made, which are the only ones that it may open.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Result;

use super::place::Meta;
use crate::keeper::shelf::{Shelf, key_of};
use crate::sys::{self, fd, word};

/// Takes hold of the other end of a master, without opening it.
pub fn peer_of(master: impl AsFd) -> Result<(OwnedFd, Meta)> {
    let flags = word(libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: the request takes a number and gives a descriptor.
    let peer = unsafe { sys::open(libc::SYS_ioctl, [fd(master), libc::TIOCGPTPEER, flags]) }?;
    Meta::of(&peer).map(|meta| (peer, meta))
}

/// Call on a device that has just been opened, in case it is a new master.
pub fn adopt(device: impl AsFd, meta: &Meta) {
    /// The major number of /dev/ptmx.
    const AUXILIARY: u32 = 5;
    if let Some(Ok((peer, meta))) = (meta.major == AUXILIARY).then(|| peer_of(device)) {
        // Without a keeper the run is about to end.
        _ = Shelf::Terminals.put(&key_of(&meta), &[], Some(peer.as_fd()));
    }
}

/// A number is used again once its master is closed, but the old file has no link by then.
pub fn is_own(file: &Meta) -> bool {
    let is_linked = |peer: OwnedFd| rustix::fs::fstat(peer).is_ok_and(|stat| stat.st_nlink > 0);
    let held = || Shelf::Terminals.get(&key_of(file))?.1;
    (136..=143).contains(&file.major) && held().is_some_and(is_linked)
}
