//! Deadlines: of sleeping threads, and of the timers that send signals.

use alloc::collections::BTreeMap;

use linux_raw_sys::general::CLOCK_MONOTONIC;

use super::signal::{self, Info};
use super::thread::{self, Thread};
use super::{sched, time};
use crate::lock::Locked;

/// The deadline of a wait without one.
pub const NEVER: u64 = u64::MAX;

/// By deadline and thread id.
static SLEEPERS: Locked<BTreeMap<(u64, u32), &'static Thread>> = Locked::new(BTreeMap::new());
/// By id. Those of `setitimer` have negative ones.
pub static TIMERS: Locked<BTreeMap<i32, Timer>> = Locked::new(BTreeMap::new());

/// A timer that sends a signal.
#[derive(Clone, Copy, Default)]
pub struct Timer {
    /// The clock that absolute times are in.
    pub clock: u32,
    /// When it fires, in monotonic or in CPU time; 0 if it is not armed.
    pub expiry: u64,
    pub interval: u64,
    /// What it sends, if anything, and to which thread, if to one.
    pub signal: Option<Info>,
    pub thread: Option<u32>,
    /// Expiries that the last signal stood for, beyond one.
    pub overrun: u64,
}

impl Timer {
    fn counts_cpu(&self) -> bool {
        time::is_cpu_clock(self.clock as i32)
    }

    /// The present, on the scale of `expiry`.
    pub fn now(&self) -> u64 {
        let clock = if self.counts_cpu() {
            self.clock
        } else {
            CLOCK_MONOTONIC
        };
        time::read(clock as i32).unwrap_or(0)
    }

    /// Its interval, and the time until it fires.
    pub fn setting(&self) -> [u64; 2] {
        // An armed timer never shows 0, not even in microseconds.
        let left = || self.expiry.saturating_sub(self.now()).max(1000);
        [self.interval, if self.expiry == 0 { 0 } else { left() }]
    }

    fn fire_if_due(&mut self) {
        if self.expiry == 0 {
            return;
        }
        let Some(late) = self.now().checked_sub(self.expiry) else {
            return;
        };
        let missed = late.checked_div(self.interval);
        self.expiry = missed.map_or(0, |missed| self.expiry + (missed + 1) * self.interval);
        let (Some(info), missed) = (self.signal, missed.unwrap_or(0)) else {
            return;
        };
        let target = self.thread.map(thread::find);
        if !matches!(target, Some(None)) {
            self.overrun = signal::from_timer(info, target.flatten(), missed);
        }
    }
}

/// Blocks the current thread until it is woken or `deadline` comes.
#[inline]
pub fn block_until(deadline: u64) {
    if deadline == NEVER {
        return sched::block();
    }
    let me = thread::current();
    SLEEPERS.borrow_mut().insert((deadline, me.tid.get()), me);
    sched::block();
    SLEEPERS.borrow_mut().remove(&(deadline, me.tid.get()));
}

pub fn after_fork() {
    SLEEPERS.take();
    TIMERS.take();
}

pub fn next_deadline() -> u64 {
    let (sleepers, timers) = (SLEEPERS.borrow(), TIMERS.borrow());
    let armed = timers
        .values()
        .filter(|timer| timer.expiry != 0 && !timer.counts_cpu());
    let first = sleepers.first_key_value().map_or(NEVER, |(key, _)| key.0);
    armed.fold(first, |first, timer| first.min(timer.expiry))
}

/// Wakes the sleepers and fires the timers whose time has come.
#[inline]
pub fn expire() {
    if !time::has_passed(next_deadline()) {
        return;
    }
    let (now, mut sleepers) = (time::now(), SLEEPERS.borrow_mut());
    while let Some(entry) = sleepers.first_entry().filter(|entry| entry.key().0 <= now) {
        sched::wake(entry.remove());
    }
    fire(false);
}

/// Fires the timers of CPU time, which passes only while there are ticks.
pub fn expire_cpu_timers() {
    fire(true);
}

fn fire(cpu: bool) {
    let mut timers = TIMERS.borrow_mut();
    let chosen = timers
        .values_mut()
        .filter(|timer| timer.counts_cpu() == cpu);
    chosen.for_each(Timer::fire_if_due);
}
