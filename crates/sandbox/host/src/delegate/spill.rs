//! What is left of a socket's buffers when several processes have it.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Result, ioctl_fionread};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};

/// One end of a socket pair, which goes wherever the TCP socket goes. It holds the bytes that
/// were read ahead, for whoever reads first. Its other end closes when the backlog is sent.
pub struct Spill(pub OwnedFd);

impl Spill {
    /// Also gives the other end.
    pub fn new(unread: &[u8]) -> Result<(Self, OwnedFd)> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let (spill, fence) = socketpair(family, SocketType::STREAM, flags, None)?;
        match send(&fence, unread, SendFlags::DONTWAIT)? {
            len if len == unread.len() => Ok((Self(spill), fence)),
            _ => Err(rustix::io::Errno::NOMEM),
        }
    }

    pub fn unread(&self) -> u64 {
        ioctl_fionread(&self.0).unwrap_or(0)
    }

    pub fn has_input(&self) -> bool {
        self.unread() > 0
    }

    /// Whether a backlog has yet to go out.
    pub fn holds_output(&self) -> bool {
        let mut ended = [PollFd::new(&self.0, PollFlags::RDHUP)];
        poll(&mut ended, Some(&Timespec::default())) == Ok(0)
    }
}
