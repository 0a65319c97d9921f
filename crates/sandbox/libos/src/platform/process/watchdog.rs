//! A timer that ends a call which usually returns at once, but may wait for ever.
//!
//! Setting a timer for each call would cost more than the call. So each processor's runs
//! periodically from its first such call on, and stops after a period without one.

use core::cell::Cell;
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use linux_raw_sys::general::{CLOCK_MONOTONIC, SI_TIMER, SIGEV_THREAD_ID};
use syscalls::Sysno;

use super::entry::TICK;
use super::{local, start};
use crate::Result;
use crate::task::signal::Info;

const PERIOD_NS: usize = 4_000_000;

const STOPPED: u8 = 0;
const IN_CALL: u8 = 1;
/// It runs, and there has been a call in this period.
const USED: u8 = 2;
const UNUSED: u8 = 3;

/// Only its own thread of the host, and that thread's signal handler, touch it.
#[derive(Default)]
pub struct Watchdog {
    thread: Cell<u32>,
    timer: Cell<Option<u32>>,
    state: AtomicU8,
}

impl Watchdog {
    /// For a new thread of the host, which has no timer.
    pub fn reset(&self, thread: u32) {
        self.thread.set(thread);
        self.timer.set(None);
        self.state.store(STOPPED, Relaxed);
    }

    fn start(&self) -> Result<()> {
        let times = [0, PERIOD_NS, 0, PERIOD_NS];
        let Some(timer) = self.timer.get() else {
            let event = [TICK, SIGEV_THREAD_ID, self.thread.get()];
            self.timer
                .set(Some(start::start_timer(CLOCK_MONOTONIC, event, times)?));
            return Ok(());
        };
        start::set_timer(timer, times)
    }

    /// For the handler. Says whether the signal is this timer's, which needs nothing more.
    pub fn takes(&self, info: &Info) -> bool {
        let timer = info.fields[0] as u32;
        if (info.signal, info.code, Some(timer)) != (TICK, SI_TIMER, self.timer.get()) {
            return false;
        }
        match self.state.load(Relaxed) {
            USED => self.state.store(UNUSED, Relaxed),
            UNUSED if start::set_timer(timer, [0; 4]).is_ok() => self.state.store(STOPPED, Relaxed),
            _ => {}
        }
        true
    }
}

/// As [`host_call`](super::host_call), but an interruptible wait ends with `EINTR` within 4 ms.
///
/// # Safety
/// Whatever memory it reads or writes must be valid for that, or be the program's.
#[inline]
pub unsafe fn host_call_briefly<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    let watchdog = &local().own.watchdog;
    // One instruction, so that the handler cannot stop the timer between the look and the mark.
    if watchdog.state.swap(IN_CALL, Relaxed) == STOPPED {
        (watchdog.start()).inspect_err(|_| watchdog.state.store(STOPPED, Relaxed))?;
    }
    // SAFETY: the contract is the same.
    let result = unsafe { super::host_call(number, arguments) };
    watchdog.state.store(USED, Relaxed);
    result
}
