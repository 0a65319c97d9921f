//! Clocks and Linux's forms of time. Inside, a time is nanoseconds.

use linux_raw_sys::general::*;

use super::{sched, thread};
use crate::lock::{Constant, Locked};
use crate::{Errno, Result, link, platform, user};

pub const SECOND: u64 = 1_000_000_000;

/// The time and the cycle count at boot.
static START: Constant<(u64, u64)> = Constant::new();

/// The sum of what the threads' CPU clocks have shown.
pub static CPU_TIME_GIVEN: Locked<u64> = Locked::new(0);

pub fn init() {
    START.set((now(), platform::cycles()));
}

/// The monotonic time, in which all deadlines are.
#[inline]
pub fn now() -> u64 {
    platform::clock(CLOCK_MONOTONIC).expect("no monotonic clock")
}

/// Whether a clock counts CPU time.
pub fn is_cpu_clock(id: i32) -> bool {
    id < 0
        || matches!(
            id as u32,
            CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID
        )
}

/// Another name for a clock, which means the same in every thread.
pub fn absolute_name(id: i32) -> i32 {
    // As `read` decodes them.
    let is_own_thread = id as u32 == CLOCK_THREAD_CPUTIME_ID || (id >> 2 == -1 && id != -1);
    if is_own_thread {
        (!(thread::current().tid.get() as i32) << 3) | 6
    } else {
        id
    }
}

/// How long so many cycles take.
pub fn of_cycles(count: u64) -> u64 {
    let (time, cycles) = (now() - START.0, platform::cycles().saturating_sub(START.1));
    (u128::from(count) * u128::from(time) / u128::from(cycles.max(1))) as u64
}

/// How long a thread has had a virtual processor. The host may have put that
/// aside meanwhile, so all threads together get no more than the whole process's time.
fn time_of(thread: &thread::Thread) -> u64 {
    let had = of_cycles(sched::cycles_of(thread)).saturating_sub(thread.time_lost.get());
    let (shown, mut given) = (thread.time_shown.get(), CPU_TIME_GIVEN.borrow_mut());
    let all = platform::clock(CLOCK_PROCESS_CPUTIME_ID).unwrap_or(u64::MAX);
    let claimed = had.saturating_sub(shown);
    let more = claimed.min(all.saturating_sub(*given));
    thread
        .time_lost
        .set(thread.time_lost.get() + claimed - more);
    *given += more;
    thread.time_shown.set(shown + more);
    shown + more
}

/// Reads any clock. Those of CPU time need the lock.
#[inline]
pub fn read(id: i32) -> Result<u64> {
    // A negative id has a flag for threads in bit 2, and an inverted id above it.
    let owner = !(id >> 3) as u32;
    match id {
        _ if id as u32 == CLOCK_THREAD_CPUTIME_ID => Ok(time_of(thread::current())),
        0.. => platform::clock(id as u32),
        _ if id & 3 == 3 => Err(Errno::EINVAL),
        _ if id & 4 != 0 && owner == 0 => Ok(time_of(thread::current())),
        // The id has room for only the low bits of a thread's.
        _ if id & 4 != 0 => {
            let is_it = |thread: &thread::Thread| thread.tid.get() << 3 == owner << 3;
            let found = thread::find(owner).or_else(|| thread::find_by(is_it));
            found.map(time_of).ok_or(Errno::EINVAL)
        }
        _ if owner == 0 || owner == link::pid() => platform::clock(CLOCK_PROCESS_CPUTIME_ID),
        _ => Err(Errno::EINVAL),
    }
}

#[inline]
pub fn timespec(time: u64) -> [u64; 2] {
    [time / SECOND, time % SECOND]
}

#[inline]
pub fn timeval(time: u64) -> [u64; 2] {
    [time / SECOND, time % SECOND / 1000]
}

fn parse([seconds, part]: [i64; 2], unit: u64) -> Result<u64> {
    if seconds < 0 || part as u64 >= SECOND / unit {
        return Err(Errno::EINVAL);
    }
    let whole = (seconds as u64).saturating_mul(SECOND);
    Ok(whole
        .saturating_add(part as u64 * unit)
        .min(i64::MAX as u64))
}

pub fn from_timespec(time: [i64; 2]) -> Result<u64> {
    parse(time, 1)
}

pub fn from_timeval(time: [i64; 2]) -> Result<u64> {
    parse(time, 1000)
}

/// The deadline after a wait of this length; 0, which has always passed, for no wait.
#[inline]
pub fn after(wait: u64) -> u64 {
    if wait != 0 {
        platform::catch_up_with_time();
    }
    if wait == 0 { 0 } else { now() + wait }
}

/// The deadline at which `clock` will show `time`, if nobody sets it.
pub fn at(clock: u32, time: u64) -> Result<u64> {
    if clock == CLOCK_MONOTONIC {
        return Ok(time);
    }
    Ok(after(time.saturating_sub(platform::clock(clock)?)))
}

/// The deadline for a relative `struct timespec`, or for NULL.
pub fn deadline(timeout: usize) -> Result<u64> {
    let timeout = user::read_optional(timeout)?
        .map(from_timespec)
        .transpose()?;
    Ok(timeout.map_or(super::timer::NEVER, after))
}

/// The deadline for a timeout in milliseconds, where a negative one is none.
#[inline]
pub fn deadline_ms(timeout: i32) -> u64 {
    u64::try_from(timeout).map_or(super::timer::NEVER, |ms| after(ms * 1_000_000))
}

#[inline]
pub fn has_passed(deadline: u64) -> bool {
    deadline == 0 || (deadline != super::timer::NEVER && now() >= deadline)
}
