//! Waiting for a futex in memory that other processes may have too. The host keeps the queue.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use limen_protocol::layout::MAX_WATCHERS;

use super::wait::{self, Queue, WaitToken};
use super::{time, timer};
use crate::lock::Locked;
use crate::platform::{WATCHERS_HAVE_NEWS, Watcher};
use crate::{Errno, Result};

/// Without a watcher, a wait ends after so many nanoseconds as if it had been woken.
const POLL_PERIOD: u64 = 1_000_000;

/// The idle watchers, and how many there are in all.
static POOL: Locked<(Vec<&'static Watcher>, usize)> = Locked::new((Vec::new(), 0));
static WAITERS: Locked<Queue> = Locked::new(Queue::new());

pub fn after_fork() {
    POOL.take();
}

#[inline]
pub fn has_news() -> bool {
    WATCHERS_HAVE_NEWS.load(Relaxed)
}

#[inline]
pub fn poll() {
    // Acquire pairs with the watcher's release.
    if has_news() && WATCHERS_HAVE_NEWS.swap(false, Acquire) {
        WAITERS.borrow().wake();
    }
}

fn take_watcher() -> Option<&'static Watcher> {
    let (idle, count) = &mut *POOL.borrow_mut();
    let start = || {
        (*count < MAX_WATCHERS)
            .then(Watcher::start)?
            .ok()
            .inspect(|_| *count += 1)
    };
    idle.pop().or_else(start)
}

/// The caller has found `expected` in the word.
pub fn wait(word: usize, expected: u32, deadline: u64) -> Result {
    let outcome = match take_watcher() {
        Some(watcher) => watch(watcher, word, expected, deadline),
        None => match wait::pause(deadline.min(time::after(POLL_PERIOD))) {
            Err(Errno::ETIMEDOUT) if !time::has_passed(deadline) => Ok(0),
            outcome => outcome.map(|()| 0),
        },
    };
    match deadline {
        timer::NEVER => outcome,
        _ => outcome.map_err(wait::never_restart),
    }
}

fn watch(watcher: &'static Watcher, word: usize, expected: u32, deadline: u64) -> Result {
    watcher.watch(word, expected);
    let mut failure = None;
    let was_woken = loop {
        let token = WaitToken::take();
        WAITERS.borrow().join();
        match watcher.outcome() {
            Some(was_woken) => break was_woken,
            // A wake-up that it has taken meanwhile must not be lost.
            None if failure.is_some() => token.wait_uninterruptibly(),
            None => failure = token.wait(deadline).err().inspect(|_| watcher.cancel()),
        }
    };
    POOL.borrow_mut().0.push(watcher);
    if was_woken {
        Ok(0)
    } else {
        Err(failure.unwrap_or(Errno::EAGAIN))
    }
}
