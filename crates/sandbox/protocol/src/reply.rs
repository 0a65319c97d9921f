//! What a [request](crate::request) can give.

use crate::call::ADDRESS;
use crate::{Corrupt, join, size, split};

/// A reply on the wire: a result, and four extra words.
pub type Encoded = (u64, [u64; 4]);

/// The outcome of a request that succeeded.
pub trait Reply: Sized {
    /// For the wire.
    fn encode(self) -> Encoded;
    /// From the wire. `result` is no more than the request's largest.
    fn decode(result: u64, extra: [u64; 4]) -> Result<Self, Corrupt>;
}

impl Reply for () {
    #[inline]
    fn encode(self) -> Encoded {
        (0, [0; 4])
    }

    #[inline]
    fn decode(_: u64, _: [u64; 4]) -> Result<Self, Corrupt> {
        Ok(())
    }
}

impl Reply for usize {
    #[inline]
    fn encode(self) -> Encoded {
        (self as u64, [0; 4])
    }

    #[inline]
    fn decode(result: u64, _: [u64; 4]) -> Result<Self, Corrupt> {
        Ok(size(result))
    }
}

/// What can be done with a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file that stores what is written, and so can be buffered. When writing behind
    /// fails, the delegate ends the process before it does anything else for it.
    File,
    /// Anything else that epoll refuses or that is always ready: a directory, a file
    /// of /proc, /dev/null, an `O_PATH` handle.
    Plain,
    /// A pipe, a terminal, an eventfd.
    Pollable,
    /// A socket that keeps no message boundaries and is never buffered.
    ByteSocket,
    /// A socket that keeps them.
    MessageSocket,
    /// A TCP socket that was not inherited.
    Tcp,
}

/// What the delegate says of a new handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// What it is.
    pub kind: Kind,
    /// What `F_GETFL` gives. `O_NONBLOCK` counts for inherited handles only.
    pub flags: u32,
    /// Its device and inode number.
    pub inode: (u64, u64),
    /// Processes outside the run may have it too, so its `O_NONBLOCK` is the host's.
    pub is_inherited: bool,
}

impl Reply for Description {
    fn encode(self) -> Encoded {
        let (device, inode) = self.inode;
        let flags = join(self.flags, self.is_inherited.into());
        (0, [self.kind as u64, flags, device, inode])
    }

    fn decode(_: u64, [value, flags, device, inode]: [u64; 4]) -> Result<Self, Corrupt> {
        use Kind::{ByteSocket, File, MessageSocket, Plain, Pollable, Tcp};
        let kinds = [File, Plain, Pollable, ByteSocket, MessageSocket, Tcp];
        let what = "a kind of handle";
        Ok(Self {
            kind: *kinds.get(size(value)).ok_or(Corrupt { what, value })?,
            flags: split(flags).0,
            inode: (device, inode),
            is_inherited: split(flags).1 != 0,
        })
    }
}

/// A new handle that comes with some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opened {
    /// What it is.
    pub description: Description,
    /// How many bytes start the buffer.
    pub len: usize,
}

impl Reply for Opened {
    fn encode(self) -> Encoded {
        (self.len as u64, self.description.encode().1)
    }

    fn decode(result: u64, extra: [u64; 4]) -> Result<Self, Corrupt> {
        let (description, len) = (Description::decode(0, extra)?, size(result));
        Ok(Self { description, len })
    }
}

/// What `recvmsg` gave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// How many bytes are in the buffer.
    pub stored: usize,
    /// The call's result, which with `MSG_TRUNC` may be more.
    pub message_len: usize,
    /// The length of the sender's address.
    pub address_len: usize,
    /// `msg_flags`.
    pub flags: u32,
    /// The size of the control messages.
    pub control_len: usize,
    /// How many of the offered handles are now in use.
    pub installed: usize,
}

impl Reply for Received {
    fn encode(self) -> Encoded {
        let [control_len, installed] =
            [self.control_len, self.installed].map(|n| split(n as u64).0);
        let (address, message) = (self.address_len as u64, self.message_len as u64);
        let extra = [
            address,
            self.flags.into(),
            message,
            join(control_len, installed),
        ];
        (self.stored as u64, extra)
    }

    fn decode(stored: u64, [address, flags, message, control]: [u64; 4]) -> Result<Self, Corrupt> {
        let corrupt = |what, value| Err(Corrupt { what, value });
        if size(address) > ADDRESS {
            return corrupt("an address's length", address);
        }
        if message < stored || message > i32::MAX as u64 {
            return corrupt("a message's length", message);
        }
        Ok(Self {
            stored: size(stored),
            message_len: size(message),
            address_len: size(address),
            flags: split(flags).0,
            control_len: split(control).0 as usize,
            installed: split(control).1 as usize,
        })
    }
}

/// A process's real, effective and saved ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    /// As `getresuid` gives them.
    pub uids: [u32; 3],
    /// As `getresgid` gives them.
    pub gids: [u32; 3],
}

impl Reply for Ids {
    fn encode(self) -> Encoded {
        let [real, effective, saved] = [0, 1, 2].map(|n| join(self.uids[n], self.gids[n]));
        (0, [real, effective, saved, 0])
    }

    fn decode(_: u64, [ids @ .., _]: [u64; 4]) -> Result<Self, Corrupt> {
        let (uids, gids) = (ids.map(|both| split(both).0), ids.map(|both| split(both).1));
        Ok(Self { uids, gids })
    }
}
