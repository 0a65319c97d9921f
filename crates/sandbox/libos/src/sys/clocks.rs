//! Calls that read clocks, sleep, and set timers.

use linux_raw_sys::general::*;

use super::usage::read_clock;
use crate::task::signal::Info;
use crate::task::time::{self, SECOND};
use crate::task::timer::{TIMERS, Timer};
use crate::task::{thread, wait};
use crate::{Errno, Result, user};

/// The most timers that `timer_create` makes.
const MAX_TIMERS: i32 = 4096;
/// A coarse clock advances with the host's tick, which is at most this long.
const COARSE: u64 = SECOND / 100;

#[inline]
pub fn clock_gettime(clock: i32, to: usize) -> Result {
    user::write(to, time::timespec(read_clock(clock)?)).map(|()| 0)
}

pub fn clock_getres(clock: i32, to: usize) -> Result {
    read_clock(clock)?;
    let is_coarse = matches!(clock as u32, CLOCK_REALTIME_COARSE | CLOCK_MONOTONIC_COARSE);
    user::write_optional(to, time::timespec(if is_coarse { COARSE } else { 1 })).map(|()| 0)
}

#[inline]
pub fn gettimeofday(to: usize, zone: usize) -> Result {
    user::write_optional(to, time::timeval(time::read(CLOCK_REALTIME as i32)?))?;
    user::write_optional(zone, 0u64).map(|()| 0)
}

pub fn time(to: usize) -> Result {
    let seconds = (time::read(CLOCK_REALTIME_COARSE as i32)? / SECOND) as usize;
    user::write_optional(to, seconds).map(|()| seconds)
}

fn check_wall_clock(clock: u32) -> Result<()> {
    match clock {
        CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_TAI => Ok(()),
        _ => time::read(clock as i32).and(Err(Errno::EOPNOTSUPP)),
    }
}

/// Sleeps until other threads have used that much time.
fn sleep_on_cpu_clock(clock: i32, flags: u32, time: usize, left: usize) -> Result {
    if time::absolute_name(clock) == time::absolute_name(CLOCK_THREAD_CPUTIME_ID as i32) {
        return Err(Errno::EINVAL);
    }
    let (time, is_absolute) = (
        time::from_timespec(user::read(time)?)?,
        flags & TIMER_ABSTIME != 0,
    );
    let end = if is_absolute {
        time
    } else {
        time + time::read(clock)?
    };
    while let Some(rest @ 1..) = end.checked_sub(time::read(clock)?) {
        // All processors together cannot use it up any sooner.
        let soonest = (rest / crate::link::settings().vprocs as u64).max(SECOND / 1000);
        if wait::pause(time::after(soonest)) == Err(Errno::ERESTARTSYS) {
            user::write_optional(if is_absolute { 0 } else { left }, time::timespec(rest))?;
            return Err(Errno::EINTR);
        }
    }
    Ok(0)
}

/// The machine's clocks are not the sandbox's to set.
pub fn settimeofday(from: usize) -> Result {
    user::read_optional(from)?
        .map(time::from_timeval)
        .transpose()?;
    Err(Errno::EPERM)
}

pub fn clock_settime(clock: u32, from: usize) -> Result {
    if clock != CLOCK_REALTIME {
        return Err(Errno::EINVAL);
    }
    user::read(from)
        .and_then(time::from_timespec)
        .and(Err(Errno::EPERM))
}

pub fn sleep(clock: u32, flags: u32, time: usize, left: usize) -> Result {
    if clock != CLOCK_THREAD_CPUTIME_ID && time::is_cpu_clock(clock as i32) {
        return sleep_on_cpu_clock(clock as i32, flags, time, left);
    }
    check_wall_clock(clock)?;
    let (time, is_absolute) = (
        time::from_timespec(user::read(time)?)?,
        flags & TIMER_ABSTIME != 0,
    );
    let deadline = if is_absolute {
        time::at(clock, time)?
    } else {
        time::after(time)
    };
    loop {
        match wait::pause(deadline) {
            Ok(()) => {}
            Err(Errno::ETIMEDOUT) => return Ok(0),
            Err(_) if is_absolute => return Err(Errno::EINTR),
            Err(_) => {
                user::write_optional(left, time::timespec(deadline.saturating_sub(time::now())))?;
                return Err(Errno::EINTR);
            }
        }
    }
}

/// Does something to a timer of `setitimer`. Both of those for CPU time count all of it.
fn with_itimer<T>(which: u32, action: impl FnOnce(&mut Timer) -> T) -> Result<T> {
    let (clock, signal) = match which {
        ITIMER_REAL => (CLOCK_MONOTONIC, SIGALRM),
        ITIMER_VIRTUAL => (CLOCK_PROCESS_CPUTIME_ID, SIGVTALRM),
        ITIMER_PROF => (CLOCK_PROCESS_CPUTIME_ID, SIGPROF),
        _ => return Err(Errno::EINVAL),
    };
    let signal = Some(Info::new(signal, SI_KERNEL as i32, [0, 0]));
    let unarmed = Timer {
        clock,
        signal,
        ..Timer::default()
    };
    Ok(action(
        TIMERS.borrow_mut().entry(!which as i32).or_insert(unarmed),
    ))
}

/// Sets a timer to fire in `left`, or not at all for 0, and gives its old setting.
fn arm(timer: &mut Timer, interval: u64, left: u64) -> [u64; 2] {
    let old = timer.setting();
    (timer.interval, timer.expiry) = if left == 0 {
        (0, 0)
    } else {
        (interval, timer.now() + left)
    };
    old
}

pub fn alarm(seconds: u32) -> Result {
    let [_, left] = with_itimer(ITIMER_REAL, |timer| {
        arm(timer, 0, u64::from(seconds) * SECOND)
    })?;
    Ok(((left + SECOND / 2) / SECOND).max(left.min(1)) as usize)
}

pub fn getitimer(which: u32, to: usize) -> Result {
    user::write(
        to,
        with_itimer(which, |timer| timer.setting())?.map(time::timeval),
    )
    .map(|()| 0)
}

pub fn setitimer(which: u32, new: usize, old: usize) -> Result {
    let [interval, left] = user::read_optional(new)?
        .unwrap_or([[0; 2]; 2])
        .map(time::from_timeval);
    let (interval, left) = (interval?, left?);
    let was = with_itimer(which, |timer| arm(timer, interval, left))?;
    user::write_optional(old, was.map(time::timeval)).map(|()| 0)
}

pub fn timer_create(clock: i32, event: usize, id_at: usize) -> Result {
    let clock = time::absolute_name(clock) as u32;
    if time::is_cpu_clock(clock as i32) {
        time::read(clock as i32)?;
    } else {
        check_wall_clock(clock)?;
    }
    let mut timers = TIMERS.borrow_mut();
    let id = (0..MAX_TIMERS)
        .find(|id| !timers.contains_key(id))
        .ok_or(Errno::EAGAIN)?;
    let default = [id as u32, 0, SIGALRM, SIGEV_SIGNAL, 0];
    let [low, high, signal, how, tid] = user::read_optional(event)?.unwrap_or(default);
    let valid = match how {
        SIGEV_NONE => true,
        SIGEV_THREAD_ID if thread::find(tid).is_none() => false,
        SIGEV_SIGNAL | SIGEV_THREAD | SIGEV_THREAD_ID => (1..=64).contains(&signal),
        _ => false,
    };
    if !valid {
        return Err(Errno::EINVAL);
    }
    user::write(id_at, id)?;
    let info = Info::new(
        signal,
        SI_TIMER,
        [id as u64, limen_protocol::join(low, high)],
    );
    let (signal, thread) = (
        (how != SIGEV_NONE).then_some(info),
        (how == SIGEV_THREAD_ID).then_some(tid),
    );
    timers.insert(
        id,
        Timer {
            clock,
            signal,
            thread,
            ..Timer::default()
        },
    );
    Ok(0)
}

fn with_timer<T>(id: i32, action: impl FnOnce(&mut Timer) -> T) -> Result<T> {
    TIMERS
        .borrow_mut()
        .get_mut(&id)
        .filter(|_| id >= 0)
        .map(action)
        .ok_or(Errno::EINVAL)
}

pub fn timer_settime(id: i32, flags: u32, new: usize, old: usize) -> Result {
    let [interval, left] = user::read_optional::<[[i64; 2]; 2]>(new)?
        .ok_or(Errno::EINVAL)?
        .map(time::from_timespec);
    let (interval, mut left) = (interval?, left?);
    if flags & TIMER_ABSTIME != 0 && left != 0 {
        let clock = with_timer(id, |timer| timer.clock)?;
        left = left.saturating_sub(time::read(clock as i32)?).max(1);
    }
    let was = with_timer(id, |timer| arm(timer, interval, left))?;
    user::write_optional(old, was.map(time::timespec)).map(|()| 0)
}

pub fn timer_gettime(id: i32, to: usize) -> Result {
    user::write(
        to,
        with_timer(id, |timer| timer.setting())?.map(time::timespec),
    )
    .map(|()| 0)
}

pub fn timer_getoverrun(id: i32) -> Result {
    with_timer(id, |timer| timer.overrun as usize)
}

pub fn timer_delete(id: i32) -> Result {
    with_timer(id, |_| ())?;
    TIMERS.borrow_mut().remove(&id);
    Ok(0)
}
