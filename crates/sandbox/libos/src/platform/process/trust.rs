//! Where an enclave checks or withholds something, and a process, whose host is trusted, does not.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;

use limen_protocol::backoff::Backoff;
use limen_protocol::bytes::Bytes;
use limen_protocol::layout::Setting;

use crate::{Result, user};

/// What is left of one of the host's settings.
pub fn vet(_setting: Setting, value: u64) -> u64 {
    value
}

/// Whether the host may learn which calls the program makes.
#[inline]
pub fn is_debug() -> bool {
    true
}

/// Whether the host may send the program this signal.
pub fn admits_signal(_signal: u32) -> bool {
    true
}

/// Fails if a copy would fault. Here the fault is caught instead.
#[inline]
pub fn check_copy(_to: usize, _from: usize, _len: usize) -> Result<()> {
    Ok(())
}

/// Fills shared bytes from the program's memory.
#[inline]
pub fn share(from: usize, to: Bytes<'_>) -> Result<()> {
    user::copy(to.as_ptr() as usize, from, to.len())
}

/// Gives the program shared bytes whose every value is as good as another.
#[inline]
pub fn deliver(from: Bytes<'_>, to: usize) -> Result<()> {
    user::copy(to, from.as_ptr() as usize, from.len())
}

/// A change of code, in the form in which no thread can see half of it. The page is not
/// executable meanwhile, so any will do.
pub fn as_one_store(address: usize, bytes: &[u8]) -> Result<(usize, Vec<u8>)> {
    Ok((address, bytes.to_vec()))
}

/// May wait outside until the word has that value, and says whether it did.
#[inline]
pub fn await_reply(_word: &AtomicU64, _number: u64) -> bool {
    false
}

/// Makes the clocks exact, before a deadline is set.
#[inline]
pub fn catch_up_with_time() {}

/// How a processor waits that may run on this many CPUs.
pub fn backoff(cpus: usize) -> Backoff {
    Backoff::new(cpus)
}

/// The most nanoseconds that the host can have spent on the last yield.
pub fn last_yield() -> u64 {
    u64::MAX
}
