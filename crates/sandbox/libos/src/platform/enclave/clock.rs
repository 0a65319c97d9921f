//! Time. An SGX1 enclave cannot read the time stamp counter, so the host shows it the time:
//! the runner at each entry, and a delegate for as long as it is awake. The host can make
//! a clock run fast or stand still, but not go back.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::enclave::{CLOCKS, Exit};
use linux_raw_sys::general::*;

use super::entry::leave;
use super::host;
use crate::platform::{local, region};
use crate::{Errno, Result};

/// Readings of a clock that stands still, after which someone must be waiting for it to move.
const MAX_STALE_READS: u32 = 4096;
/// No time is later, so that deadlines and cycles do not overflow.
const END: u64 = 1 << 62;
const CYCLES_A_NANOSECOND: u64 = 3;

/// The latest time that each clock has shown.
static LATEST: [AtomicU64; CLOCKS] = [const { AtomicU64::new(0) }; CLOCKS];

/// Moves a clock forward, and gives its time and whether it has moved.
#[inline]
fn advance(id: u32, shown: u64) -> (u64, bool) {
    let (latest, shown) = (&LATEST[id as usize], shown.min(END));
    match latest.load(Relaxed) {
        last if last >= shown => (last, false),
        _ => (latest.fetch_max(shown, Relaxed).max(shown), true),
    }
}

#[inline]
fn look() -> (u64, bool) {
    let shown = host().now.load(Relaxed).max(region().time().load(Relaxed));
    advance(CLOCK_MONOTONIC, shown)
}

#[inline]
fn monotonic() -> u64 {
    let (stale, (time, has_moved)) = (&local().own.stale_readings, look());
    stale.set(if has_moved { 0 } else { stale.get() + 1 });
    if stale.get() < MAX_STALE_READS {
        return time;
    }
    stale.set(0);
    leave(Exit::Time, []);
    look().0
}

/// Call before a wait's deadline is set, or the wait would end early.
pub fn catch_up_with_time() {
    if region().delegate_wakeup(0).0.load(Relaxed) != 0 {
        leave(Exit::Time, []);
    }
}

/// Reads a clock, in nanoseconds.
#[inline]
pub fn clock(id: u32) -> Result<u64> {
    let id = match id {
        CLOCK_MONOTONIC | CLOCK_MONOTONIC_COARSE => return Ok(monotonic()),
        CLOCK_PROCESS_CPUTIME_ID => return Ok(advance(id, leave(Exit::CpuTime, [])[0]).0),
        CLOCK_REALTIME_COARSE => CLOCK_REALTIME,
        CLOCK_REALTIME | CLOCK_MONOTONIC_RAW | CLOCK_BOOTTIME | CLOCK_TAI => id,
        _ => return Err(Errno::EINVAL),
    };
    let offset = host().offsets[id as usize].load(Relaxed);
    Ok(advance(id, monotonic().wrapping_add(offset)).0)
}

/// A count that grows about as fast as a CPU's clock, in the steps of ours.
#[inline]
pub fn cycles() -> u64 {
    look().0 * CYCLES_A_NANOSECOND
}
