//! Waiting for a condition. Any wait may end early, so each is in a loop.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use super::thread::{self, Thread};
use super::{sched, signal, time, timer};
use crate::{Errno, Result};

/// Blocks once. Fails with `ERESTARTSYS` if a handler must run, or else with
/// `ETIMEDOUT` if the deadline has passed.
#[inline]
pub fn pause(deadline: u64) -> Result<()> {
    if signal::is_due() {
        // Stopping the process blocks too, which may have used up a wake-up.
        return if signal::take_defaults() {
            Err(Errno::ERESTARTSYS)
        } else {
            Ok(())
        };
    }
    if time::has_passed(deadline) {
        return Err(Errno::ETIMEDOUT);
    }
    timer::block_until(deadline);
    Ok(())
}

/// Makes a wait's failure final: the call is not restarted after a handler.
pub fn never_restart(errno: Errno) -> Errno {
    if errno == Errno::ERESTARTSYS {
        Errno::EINTR
    } else {
        errno
    }
}

/// Threads to wake when something changes.
#[derive(Default)]
pub struct Queue(RefCell<Vec<&'static Thread>>);

impl Queue {
    pub const fn new() -> Self {
        Self(RefCell::new(Vec::new()))
    }

    /// Adds the current thread, until the next wake-up.
    #[inline]
    pub fn join(&self) {
        let (me, mut threads) = (thread::current(), self.0.borrow_mut());
        if !threads.iter().any(|&thread| core::ptr::eq(thread, me)) {
            threads.push(me);
        }
    }

    #[inline]
    pub fn wake(&self) {
        if !self.0.borrow().is_empty() {
            for thread in self.0.borrow_mut().drain(..) {
                thread.notices.set(thread.notices.get() + 1);
                sched::wake(thread);
            }
        }
    }

    /// Joins and blocks once, whatever signals come.
    pub fn wait_uninterruptibly(&self) {
        self.join();
        sched::block();
    }
}

/// Remembers wake-ups that come while a thread tests its condition, which may
/// itself block. Take it, join the queues, test, then wait.
pub struct WaitToken(u64);

impl WaitToken {
    #[inline]
    pub fn take() -> Self {
        Self(thread::current().notices.get())
    }

    /// Waits until a queue has woken the thread. Fails as [`pause`] does.
    #[inline]
    pub fn wait(self, deadline: u64) -> Result<()> {
        while thread::current().notices.get() == self.0 {
            pause(deadline)?;
        }
        Ok(())
    }

    /// Blocks once, whatever signals are due, unless a queue has woken the thread.
    pub fn wait_uninterruptibly(self) {
        if thread::current().notices.get() == self.0 {
            sched::block();
        }
    }
}

/// Keeps a series of delegated calls together.
#[derive(Default)]
pub struct Mutex {
    held: Cell<bool>,
    waiters: Queue,
}

pub struct Guard<'a>(&'a Mutex);

impl Mutex {
    pub fn is_held(&self) -> bool {
        self.held.get()
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        while self.held.replace(true) {
            self.waiters.wait_uninterruptibly();
        }
        Guard(self)
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.held.set(false);
        if !self.0.waiters.0.borrow().is_empty() {
            self.0.waiters.wake();
            // Or a holder that blocks only while it holds would never let them in.
            sched::yield_turn();
        }
    }
}
