//! Write-behind: one ring of records for all files and sockets.
//!
//! One ring keeps the program's writes in order across descriptors. The
//! delegate hands the host every published record before it starts any later
//! request, and once more after the program has ended. Bytes for a file reach
//! the host before any later record's bytes do. A record is one `write` at the
//! host's offset and is never split by choice, so `O_APPEND` keeps its meaning.
//!
//! A record is a header word (handle, length) and its bytes, padded to a whole
//! word. It never wraps: a filler record takes the end of the ring instead.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{Corrupt, Word, join, size, split};

/// In place of a handle: a line of `--trace`, without its newline.
pub const TRACE: u32 = u32::MAX - 1;
/// In place of a handle: a remark for the user, without prefix or newline.
pub const REMARK: u32 = u32::MAX - 2;
const FILLER: u32 = u32::MAX;

/// A log's place in shared memory. Positions count words.
pub struct Log<'a, W = AtomicU64> {
    /// How far the writer has published.
    pub tail: &'a W,
    /// How far the reader is done.
    pub head: &'a W,
    /// The ring, a power of two long.
    pub ring: &'a [W],
}

impl<W> Log<'_, W> {
    #[inline]
    fn index(&self, position: u64) -> usize {
        size(position) & (self.ring.len() - 1)
    }
}

/// Some bytes for one handle.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The handle, which the reader has yet to check, or [`TRACE`] or [`REMARK`].
    pub handle: u32,
    /// Where in the ring the bytes are.
    pub bytes: Range<usize>,
}

/// The library OS's end.
pub struct Writer<'a, W = AtomicU64> {
    log: Log<'a, W>,
    tail: u64,
    head: u64,
}

impl<'a, W: Word> Writer<'a, W> {
    /// The one writer of a zeroed log.
    pub fn new(log: Log<'a, W>) -> Self {
        assert!(log.ring.len().is_power_of_two());
        Self {
            log,
            tail: 0,
            head: 0,
        }
    }

    /// Where to put `len` bytes, if there is room. An empty log has room for a
    /// quarter of its size.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Option<Range<usize>>, Corrupt> {
        let capacity = self.log.ring.len();
        let (need, to_end) = (1 + len.div_ceil(8), capacity - self.log.index(self.tail));
        let filler = if need > to_end { to_end } else { 0 };
        let end = self.tail + (filler + need) as u64;
        if size(end - self.head) > capacity {
            // Acquire: the reader is done with the bytes that it gave back.
            let value = self.log.head.load(Acquire);
            if value < self.head || value > self.tail {
                let what = "the log's head";
                return Err(Corrupt { what, value });
            }
            self.head = value;
            if size(end - self.head) > capacity {
                return Ok(None);
            }
        }
        if filler > 0 {
            self.commit(FILLER, (filler - 1) * 8);
        }
        let start = (self.log.index(self.tail) + 1) * 8;
        Ok(Some(start..start + len))
    }

    /// Publishes the first `len` bytes of the last reservation.
    #[inline]
    pub fn commit(&mut self, handle: u32, len: usize) {
        let header = join(handle, split(len as u64).0);
        self.log.ring[self.log.index(self.tail)].store(header, Relaxed);
        self.tail += 1 + len.div_ceil(8) as u64;
        // Release: whoever sees the tail sees the record.
        self.log.tail.store(self.tail, Release);
    }
}

/// The delegate's end.
pub struct Reader<'a, W = AtomicU64> {
    log: Log<'a, W>,
    position: u64,
    tail: u64,
}

impl<'a, W: Word> Reader<'a, W> {
    /// The one reader of a zeroed log.
    pub fn new(log: Log<'a, W>) -> Self {
        assert!(log.ring.len().is_power_of_two());
        Self {
            log,
            position: 0,
            tail: 0,
        }
    }

    /// Lets [`pop`](Self::pop) reach all that is published now, and says whether there is any.
    #[inline]
    pub fn refresh(&mut self) -> Result<bool, Corrupt> {
        // Acquire pairs with the release in `commit`.
        let value = self.log.tail.load(Acquire);
        if value < self.tail || size(value - self.position) > self.log.ring.len() {
            let what = "the log's tail";
            return Err(Corrupt { what, value });
        }
        self.tail = value;
        Ok(self.position != self.tail)
    }

    /// The next record. Its bytes stay in place until [`release`](Self::release).
    #[inline]
    pub fn pop(&mut self) -> Result<Option<Record>, Corrupt> {
        while self.position != self.tail {
            let index = self.log.index(self.position);
            let value = self.log.ring[index].load(Relaxed);
            let (handle, len) = split(value);
            let words = 1 + (len as usize).div_ceil(8);
            if words > size(self.tail - self.position) || index + words > self.log.ring.len() {
                let what = "a record's header";
                return Err(Corrupt { what, value });
            }
            self.position += words as u64;
            if handle != FILLER {
                let start = (index + 1) * 8;
                let bytes = start..start + len as usize;
                return Ok(Some(Record { handle, bytes }));
            }
        }
        Ok(None)
    }

    /// Gives the room of all popped records back.
    #[inline]
    pub fn release(&self) {
        // Release: their bytes are read before the writer may reuse them.
        self.log.head.store(self.position, Release);
    }
}
