//! A ring of fixed-size messages from one producer to one consumer.
//!
//! A message and its sequence number share a cache line, so passing one moves
//! one line. The consumer's count is read only when the ring seems full.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{Corrupt, Word};

/// What a queue carries.
pub type Message = [u64; LINE - 1];

/// Words in a cache line.
pub const LINE: usize = 8;

/// How many words a queue takes: a line for the consumer's count, then the entries.
pub const fn words(capacity: usize) -> usize {
    (1 + capacity) * LINE
}

struct End<'a, W> {
    words: &'a [W],
    capacity: u64,
    /// Messages that this end has passed.
    count: u64,
}

impl<'a, W> End<'a, W> {
    fn new(words: &'a [W]) -> Self {
        let capacity = (words.len() / LINE - 1) as u64;
        assert!(capacity.is_power_of_two());
        Self {
            words,
            capacity,
            count: 0,
        }
    }

    #[inline]
    fn entry(&self) -> &'a [W] {
        &self.words[(1 + crate::size(self.count & (self.capacity - 1))) * LINE..][..LINE]
    }
}

/// The sending end.
pub struct Producer<'a, W = AtomicU64> {
    end: End<'a, W>,
    consumed: u64,
}

impl<'a, W: Word> Producer<'a, W> {
    /// The one producer of a zeroed queue whose capacity is a power of two.
    pub fn new(words: &'a [W]) -> Self {
        Self {
            end: End::new(words),
            consumed: 0,
        }
    }

    /// Sends a message, unless the queue is full.
    #[inline]
    pub fn push(&mut self, message: &Message) -> Result<bool, Corrupt> {
        if self.end.count - self.consumed == self.end.capacity {
            // Acquire: the consumer has finished reading the entries it counted.
            let value = self.end.words[0].load(Acquire);
            if value < self.consumed || value > self.end.count {
                let what = "a queue's count";
                return Err(Corrupt { what, value });
            }
            if value == self.consumed {
                return Ok(false);
            }
            self.consumed = value;
        }
        let entry = self.end.entry();
        for (word, value) in entry[1..].iter().zip(message) {
            word.store(*value, Relaxed);
        }
        self.end.count += 1;
        // Release: whoever sees the number sees the message and its buffer.
        entry[0].store(self.end.count, Release);
        Ok(true)
    }
}

/// The receiving end.
pub struct Consumer<'a, W = AtomicU64>(End<'a, W>);

impl<'a, W: Word> Consumer<'a, W> {
    /// The one consumer of a zeroed queue whose capacity is a power of two.
    pub fn new(words: &'a [W]) -> Self {
        Self(End::new(words))
    }

    /// The word that changes when the next message comes, and its value then.
    #[inline]
    pub fn awaited(&self) -> (&'a W, u64) {
        (&self.0.entry()[0], self.0.count + 1)
    }

    /// Whether a message waits.
    #[inline]
    pub fn is_ready(&self) -> bool {
        let (word, number) = self.awaited();
        // Acquire pairs with the release in `push`.
        word.load(Acquire) == number
    }

    /// A private copy of the next message.
    #[inline]
    pub fn pop(&mut self) -> Option<Message> {
        if !self.is_ready() {
            return None;
        }
        let entry = self.0.entry();
        let message = core::array::from_fn(|index| entry[1 + index].load(Relaxed));
        self.0.count += 1;
        // Release: the entry is read before the producer may reuse it.
        self.0.words[0].store(self.0.count, Release);
        Some(message)
    }
}
