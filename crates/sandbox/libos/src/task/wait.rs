//! Waiting for a condition. Any wait may end early, so each is in a loop.

use alloc::collections::VecDeque;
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
    crate::files::input::note_news();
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
        if threads.last().is_some_and(|&last| core::ptr::eq(last, me)) {
            return;
        }
        // To be in it twice is harmless, so only a queue that must grow is searched.
        let len = threads.len();
        if len == threads.capacity() && len > 1 {
            threads.sort_unstable_by_key(|it| core::ptr::from_ref(*it));
            threads.dedup_by_key(|it| core::ptr::from_ref(*it));
            let len = threads.len();
            threads.reserve(len);
        }
        threads.push(me);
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
    #[cfg(feature = "enclave")]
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

/// Lets one thread at a time wait for a file, so that an event wakes that one and not a herd.
#[derive(Default)]
pub struct Turns {
    is_taken: Cell<bool>,
    waiters: RefCell<VecDeque<&'static Thread>>,
}

pub struct Turn<'a>(&'a Turns);

impl Turns {
    /// Fails as [`pause`] does.
    pub fn take(&self, deadline: u64) -> Result<Turn<'_>> {
        let me = thread::current();
        if self.is_taken.replace(true) {
            self.waiters.borrow_mut().push_back(me);
            let is_mine = || !core::ptr::eq(me.awaited_turn.get(), self);
            me.awaited_turn.set(self);
            while !is_mine() {
                if let Err(errno) = pause(deadline) {
                    // Whoever was given the turn meanwhile must pass it on.
                    is_mine().then(|| Turn(self));
                    self.waiters
                        .borrow_mut()
                        .retain(|it| !core::ptr::eq(*it, me));
                    return Err(errno);
                }
            }
        }
        Ok(Turn(self))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        match self.0.waiters.borrow_mut().pop_front() {
            Some(next) => {
                next.awaited_turn.set(core::ptr::null());
                sched::wake(next);
            }
            None => self.0.is_taken.set(false),
        }
    }
}
