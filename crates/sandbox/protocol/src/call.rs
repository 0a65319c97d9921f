//! Delegated calls, as they are on the wire. [`request`](crate::request) gives them types.
//!
//! The library OS owns the program's descriptor table. The delegate owns the
//! host's descriptors, and knows each by a *handle* that the library OS chose,
//! so no reply can name one that is in use. Handles 0 to 2 are the inherited
//! descriptors, if they were open.
//!
//! A request names a slot, whose buffer carries its bytes in both directions.
//! Every request but [`Op::Cancel`] gets one reply, from the delegate that was
//! asked. Flags, structures and errors are those of x86-64 Linux.
//!
//! No call waits for readiness: where Linux would, the answer is `EAGAIN`, and
//! the library OS waits for the handle's interrupt line. So `O_NONBLOCK` lives
//! in the library OS. Calls that can wait for something else (a lock, a FIFO's
//! other end, a disk) are answered out of order, and can be cancelled.

use crate::bitmap::ones;
use crate::queue::Message;
use crate::request::{Op, PathRequest, Request};
use crate::{Corrupt, join, size, split};

/// In place of a directory's handle: the working directory.
pub const CWD: u32 = u32::MAX;
/// The handle of a request that is about none.
pub const NO_HANDLE: u32 = CWD;
/// In place of an offset: the handle's own, which the call moves.
pub const HERE: u64 = u64::MAX;
/// Room for a socket address.
pub const ADDRESS: usize = 128;
/// Linux's `PATH_MAX`. A path is shorter, and has no NUL.
pub const PATH_MAX: usize = 4096;
/// Above any process id.
pub const PID_LIMIT: u32 = 1 << 22;
/// The longest name of an extended attribute.
pub const XATTR_NAME: usize = 255;
/// Its largest value, and the largest list of names.
pub const XATTR_VALUE: usize = 64 << 10;
/// The largest socket option.
pub const OPTION: usize = 4096;

/// How many bytes a permitted `ioctl` takes and gives. Nothing else is permitted.
/// One that does neither takes a number.
pub fn ioctl_sizes(request: u64) -> Option<(usize, usize)> {
    Some(match request {
        0x5401 => (0, 36),                    // TCGETS
        0x5402..=0x5404 => (36, 0),           // TCSETS, TCSETSW, TCSETSF
        0x5405 => (0, 18),                    // TCGETA
        0x5409..=0x540b => (0, 0),            // TCSBRK, TCXONC, TCFLSH
        0x5420 => (4, 0),                     // TIOCPKT
        0x5414 => (8, 0),                     // TIOCSWINSZ
        0x5429 | 0x8004_5430 => (0, 4),       // TIOCGSID, TIOCGPTN
        0x4004_5431 => (4, 0),                // TIOCSPTLCK
        0x540f => (0, 4),                     // TIOCGPGRP
        0x5411 => (0, 4),                     // TIOCOUTQ
        0x5413 => (0, 8),                     // TIOCGWINSZ
        0x541b => (0, 4),                     // FIONREAD
        0x8905 => (0, 4),                     // SIOCATMARK
        0x8004_5200 => (0, 4),                // RNDGETENTCNT
        0x802c_542a => (0, 44),               // TCGETS2
        0x402c_542b..=0x402c_542d => (44, 0), // TCSETS2, TCSETSW2, TCSETSF2
        _ => return None,
    })
}

/// A request. The delegate must check every field but `op` and `slot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawRequest {
    /// What to do.
    pub op: Op,
    /// Its id and its buffer.
    pub slot: u32,
    /// What to do it to.
    pub handle: u32,
    /// Its fields, as [`Request::encode`] gives them.
    pub args: [u64; 6],
}

impl RawRequest {
    /// A request about a handle.
    #[inline]
    pub fn new<R: Request>(slot: u32, handle: u32, request: R) -> Self {
        Self {
            op: R::OP,
            slot,
            handle,
            args: request.encode(),
        }
    }

    /// A request about the path that starts the slot's buffer.
    #[inline]
    pub fn with_path(slot: u32, dir: u32, path_len: usize, request: impl PathRequest) -> Self {
        let mut raw = Self::new(slot, dir, request);
        raw.args[0] = path_len as u64;
        raw
    }

    /// Replaces each handle in use that it names: its own, then any [`OtherHandle`]. Those in
    /// the buffer of a `Poll` or a `Send` are not among them.
    ///
    /// [`OtherHandle`]: crate::request::OtherHandle
    pub fn map_handles<E>(&mut self, mut map: impl FnMut(u32) -> Result<u32, E>) -> Result<(), E> {
        self.handle = map(self.handle)?;
        for index in ones(self.op.handle_words()[0].into()) {
            let word = &mut self.args[index as usize];
            *word = map(split(*word).0)?.into();
        }
        Ok(())
    }

    /// Each [`NewHandle`](crate::request::NewHandle) among its fields.
    pub fn new_handles(&self) -> impl Iterator<Item = u32> {
        ones(self.op.handle_words()[1].into()).map(|index| split(self.args[index as usize]).0)
    }

    /// The length of a [`PathRequest`]'s path, or 0 if it has none.
    #[inline]
    pub fn path_len(&self) -> usize {
        size(self.args[0])
    }

    /// For a queue.
    #[inline]
    pub fn encode(&self) -> Message {
        let [a, b, c, d, e, f] = self.args;
        let head = join(self.op as u32 | (self.slot << 8), self.handle);
        [head, a, b, c, d, e, f]
    }

    /// From a queue.
    #[inline]
    pub fn decode([value, args @ ..]: Message) -> Result<Self, Corrupt> {
        let (low, handle) = split(value);
        let (op, slot) = (Op::ALL.get(low as usize & 0xff), low >> 8);
        match op {
            Some(&op) if slot < crate::layout::SLOTS => Ok(Self {
                op,
                slot,
                handle,
                args,
            }),
            _ => Err(Corrupt {
                what: "a request",
                value,
            }),
        }
    }
}

/// A reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawReply {
    /// The request's slot.
    pub slot: u32,
    /// The result, or a negated errno.
    pub result: i64,
    /// The rest of a [`Reply`](crate::reply::Reply).
    pub extra: [u64; 4],
}

impl RawReply {
    /// For a queue.
    #[inline]
    pub fn encode(&self) -> Message {
        let [a, b, c, d] = self.extra;
        let result = u64::from_ne_bytes(self.result.to_ne_bytes());
        [self.slot.into(), result, a, b, c, d, 0]
    }

    /// From a queue. [`Request::accept`] comes next.
    #[inline]
    pub fn decode([slot, result, extra @ .., _]: Message) -> Self {
        Self {
            slot: split(slot).0,
            result: result as i64,
            extra,
        }
    }
}
