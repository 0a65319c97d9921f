//! What the halves share about one buffered handle: a ring of bytes read
//! ahead, and the fate of bytes written behind.
//!
//! Neither side asks for an interrupt. Each raises the handle's line when its
//! count passes a quarter of the buffer, which it must do before the other
//! side can have waited in vain.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{Corrupt, Word, join, split};

/// How many words of a stream are not payload: a cache line for each side.
pub const WORDS: usize = 16;
/// The most bytes for one socket that the host's kernel has not taken yet.
pub const WINDOW: u32 = 128 << 10;

/// How many bytes a process may write behind to files before it asks for credit again.
pub const CREDIT: usize = 32 << 20;

/// Flag: the delegate adds nothing more to the ring. Once it is empty, reads
/// are delegated calls again, which tell the end of the input from an error.
pub const INPUT_ENDED: u32 = 1;
/// Flag: writes must be delegated calls again, which report what went wrong.
pub const OUTPUT_ENDED: u32 = 2;

/// The delegate's: bytes produced, and the count that lies at offset 0.
const PRODUCED: usize = 0;
/// The delegate's: bytes written behind that it no longer holds, and the flags.
const STATUS: usize = 1;
/// The library OS's: bytes consumed.
const CONSUMED: usize = 8;

/// Whether going `len` bytes on from `count` passes a quarter of `buffer`.
#[inline]
pub fn passes_quarter(count: u32, len: u32, buffer: u32) -> bool {
    count % (buffer / 4) + len >= buffer / 4
}

/// The status of a handle. The delegate zeroes it when it installs the handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// How many bytes for a socket were sent or dropped, modulo 2³².
    pub retired: u32,
    /// [`INPUT_ENDED`] and [`OUTPUT_ENDED`].
    pub flags: u32,
}

impl Status {
    /// Reads it from a stream's words.
    #[inline]
    pub fn load<W: Word>(words: &[W]) -> Self {
        // Acquire: after INPUT_ENDED, the ring shows its last bytes.
        let (retired, flags) = split(words[STATUS].load(Acquire));
        Self { retired, flags }
    }

    /// Publishes it. The delegate keeps its own copy and never reads this one.
    #[inline]
    pub fn store<W: Word>(self, words: &[W]) {
        // Release pairs with the acquire in `load`.
        words[STATUS].store(join(self.retired, self.flags), Release);
    }
}

/// The `len` bytes from `count` on, up to the ring's end.
#[inline]
fn span(count: u32, base: u32, len: u32, capacity: u32) -> Range<usize> {
    let start = count.wrapping_sub(base) & (capacity - 1);
    start as usize..(start + len).min(capacity) as usize
}

/// The delegate's end of the ring.
pub struct Filler<'a, W = AtomicU64> {
    words: &'a [W],
    capacity: u32,
    produced: u32,
    base: u32,
}

impl<'a, W: Word> Filler<'a, W> {
    /// Starts an empty ring of `capacity` bytes, a power of two from 4 up.
    pub fn new(words: &'a [W], capacity: u32) -> Self {
        assert!(capacity.is_power_of_two() && capacity >= 4);
        words[PRODUCED].store(0, Relaxed);
        Self {
            words,
            capacity,
            produced: 0,
            base: 0,
        }
    }

    /// How many bytes the program has yet to read.
    #[inline]
    pub fn unread(&self) -> Result<u32, Corrupt> {
        // Acquire: the drainer has copied the bytes that it counted.
        let value = self.words[CONSUMED].load(Acquire);
        let unread = self.produced.wrapping_sub(split(value).0);
        let what = "a stream's count of bytes read";
        (unread <= self.capacity)
            .then_some(unread)
            .ok_or(Corrupt { what, value })
    }

    /// Where the unread bytes are, in order.
    pub fn leftovers(&self) -> Result<[Range<usize>; 2], Corrupt> {
        let len = self.unread()?;
        let first = span(
            self.produced.wrapping_sub(len),
            self.base,
            len,
            self.capacity,
        );
        let wrapped = len as usize - first.len();
        Ok([first, 0..wrapped])
    }

    /// Where the next bytes go; empty if the ring is full.
    #[inline]
    pub fn room(&mut self) -> Result<Range<usize>, Corrupt> {
        let unread = self.unread()?;
        if unread == 0 {
            // Start over, so that a quiet stream touches one page only.
            self.base = self.produced;
        }
        let free = self.capacity - unread;
        Ok(span(self.produced, self.base, free, self.capacity))
    }

    /// Publishes the first `len` bytes of the last [`room`](Self::room).
    #[inline]
    pub fn commit(&mut self, len: u32) {
        self.produced = self.produced.wrapping_add(len);
        // Release: whoever sees the count sees the bytes.
        self.words[PRODUCED].store(join(self.produced, self.base), Release);
    }
}

/// The library OS's end of the ring.
pub struct Drainer<'a, W = AtomicU64> {
    words: &'a [W],
    capacity: u32,
    consumed: u32,
}

impl<'a, W: Word> Drainer<'a, W> {
    /// Call before asking the delegate to start its [`Filler`].
    pub fn new(words: &'a [W], capacity: u32) -> Self {
        assert!(capacity.is_power_of_two() && capacity >= 4);
        words[CONSUMED].store(0, Relaxed);
        Self {
            words,
            capacity,
            consumed: 0,
        }
    }

    /// Where the unread bytes are, in order.
    #[inline]
    pub fn unread(&self) -> Result<[Range<usize>; 2], Corrupt> {
        // Acquire pairs with the release in `commit`.
        let value = self.words[PRODUCED].load(Acquire);
        let (produced, base) = split(value);
        let len = produced.wrapping_sub(self.consumed);
        if len > self.capacity {
            let what = "a stream's count of bytes read ahead";
            return Err(Corrupt { what, value });
        }
        let first = span(self.consumed, base, len, self.capacity);
        let wrapped = len as usize - first.len();
        Ok([first, 0..wrapped])
    }

    /// Gives back `len` of the unread bytes. If true, raise the handle's line.
    #[inline]
    #[must_use]
    pub fn consume(&mut self, len: u32) -> bool {
        let raise = passes_quarter(self.consumed, len, self.capacity);
        self.consumed = self.consumed.wrapping_add(len);
        // Release: the bytes are copied before the filler may reuse their place.
        self.words[CONSUMED].store(self.consumed.into(), Release);
        raise
    }
}
