//! A socket pair whose bytes stay inside an enclave.
//!
//! The host has a pair too, which decides when a call waits, where a message ends and who has shut
//! down. But it carries only filler of the same length, so it can neither read nor forge the bytes.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;

use limen_protocol::Corrupt;
use limen_protocol::reply::Kind;
use linux_raw_sys::net::{MSG_OOB, MSG_PEEK};

use super::file::File;
use crate::task::wait::{Guard, Mutex};
use crate::{Errno, Result, link, platform};

/// What one end has yet to receive.
#[derive(Default)]
struct Queue {
    bytes: VecDeque<u8>,
    /// The messages' lengths, unless it is a stream.
    lengths: VecDeque<usize>,
}

#[derive(Default)]
struct Pair {
    /// Held from a request until its bytes are queued or taken, so that the host and we agree.
    mutex: Mutex,
    queues: [RefCell<Queue>; 2],
}

pub struct End {
    pair: Rc<Pair>,
    side: usize,
    is_stream: bool,
}

/// Takes a new pair over, unless this is a process, which has no secret from its host.
pub fn adopt(files: &[Rc<File>; 2], is_stream: bool) -> Result<()> {
    if platform::CALLS_HOST {
        return Ok(());
    }
    let pair = Rc::<Pair>::default();
    for (side, file) in files.iter().enumerate() {
        // Bytes to a TCP socket would go to the host by the log.
        if file.kind != [Kind::MessageSocket, Kind::ByteSocket][usize::from(is_stream)] {
            let (what, value) = ("the kind of this file", file.kind as u64);
            link::checked(Err(Corrupt { what, value }))
        }
        let pair = pair.clone();
        let _ = file.socket()?.pair.set(End {
            pair,
            side,
            is_stream,
        });
    }
    Ok(())
}

impl File {
    #[inline]
    pub fn pair(&self) -> Option<&End> {
        let socket = self.socket().ok().filter(|_| !platform::CALLS_HOST)?;
        socket.pair.get()
    }
}

impl End {
    /// Call it before a request to send or receive with these flags.
    pub fn lock(&self, flags: u32) -> Result<Guard<'_>> {
        // An urgent byte would overtake the others.
        if flags & MSG_OOB != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        Ok(self.pair.mutex.lock())
    }

    /// Queues what the host has taken `count` bytes of filler for, and gives how much that is.
    pub fn sent(&self, bytes: &[u8], count: usize) -> usize {
        let mut queue = self.pair.queues[1 - self.side].borrow_mut();
        let count = if self.is_stream { count } else { bytes.len() };
        queue.bytes.extend(&bytes[..count]);
        queue.lengths.extend((!self.is_stream).then_some(count));
        count
    }

    /// The bytes for `count` of filler, which the host has given where there was `room`. Also gives
    /// the whole length of their message.
    pub fn received(&self, count: usize, room: usize, flags: u32) -> (Vec<u8>, usize) {
        let mut queue = self.pair.queues[self.side].borrow_mut();
        let whole = match queue.lengths.front() {
            _ if self.is_stream => count,
            length => length.copied().unwrap_or(0),
        };
        let is_cut_off = self.is_stream && count == 0 && room > 0 && !queue.bytes.is_empty();
        if is_cut_off || whole > queue.bytes.len() || count != whole.min(room) {
            let (what, value) = ("the length of what a socket pair carries", count as u64);
            link::checked(Err(Corrupt { what, value }))
        }
        let bytes = queue.bytes.range(..count).copied().collect();
        if flags & MSG_PEEK == 0 {
            queue.bytes.drain(..whole);
            queue.lengths.pop_front();
        }
        (bytes, whole)
    }
}
