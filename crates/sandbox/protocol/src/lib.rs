//! What the two halves of the library OS share: one region of memory, the
//! lock-free structures in it, and the meaning of the messages they carry.
//!
//! Either half may write anything anywhere in the region at any time. So each
//! end of a structure keeps its own position privately, reads a shared word
//! once, and checks it before use. Garbage ends in [`Corrupt`] or in wrong
//! payload bytes, never in an access outside the structure.

#![no_std]

pub mod backoff;
pub mod bitmap;
pub mod bytes;
pub mod call;
pub mod channel;
pub mod contract;
pub mod control;
pub mod enclave;
pub mod image;
pub mod interfaces;
pub mod layout;
pub mod log;
pub mod plan;
pub mod procfs;
pub mod queue;
pub mod reply;
pub mod request;
pub mod scheduling;
pub mod seccomp;
pub mod service;
pub mod startup;
pub mod stream;
pub mod view;
pub mod wakeup;
pub mod words;

use core::fmt;
use core::sync::atomic::{self, AtomicU64, Ordering};

/// An aligned shared word. It is a trait so that loom can stand in for it.
pub trait Word {
    /// As [`AtomicU64::load`].
    fn load(&self, order: Ordering) -> u64;
    /// As [`AtomicU64::store`].
    fn store(&self, value: u64, order: Ordering);
    /// As [`AtomicU64::swap`].
    fn swap(&self, value: u64, order: Ordering) -> u64;
    /// As [`AtomicU64::fetch_or`].
    fn fetch_or(&self, value: u64, order: Ordering) -> u64;
    /// A sequentially consistent fence.
    fn fence();
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }
    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
    #[inline]
    fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
        self.fetch_or(value, order)
    }
    #[inline]
    fn fence() {
        atomic::fence(Ordering::SeqCst);
    }
}

/// The other half wrote something that it never would if it kept to the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt {
    /// What the value should have been.
    pub what: &'static str,
    /// The value.
    pub value: u64,
}

impl fmt::Display for Corrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x} cannot be {}", self.value, self.what)
    }
}

impl core::error::Error for Corrupt {}

/// The low and high halves of a word.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "that is the purpose")]
pub const fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

/// The inverse of [`split`].
#[inline]
pub const fn join(low: u32, high: u32) -> u64 {
    low as u64 | ((high as u64) << 32)
}

/// A word as a size or an address, which on x86-64 loses nothing.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "usize has 64 bits")]
pub const fn size(word: u64) -> usize {
    const { assert!(usize::BITS == 64) };
    word as usize
}
