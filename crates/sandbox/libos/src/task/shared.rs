//! Waiting for a futex in memory that other processes may have too. The host keeps the queue.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use limen_protocol::layout::MAX_WATCHERS;

use super::futex::Key;
use super::time;
use super::wait::{self, Queue};
use crate::lock::Locked;
use crate::platform::{WATCHED_WORDS, WATCHERS_HAVE_NEWS, Watcher};
use crate::{Errno, Result};

/// Without a watcher, a wait ends after so many nanoseconds as if the word had changed.
const POLL_PERIOD: u64 = 1_000_000;

/// The idle watchers, and how many there are in all.
static POOL: Locked<(Vec<&'static Watcher>, usize)> = Locked::new((Vec::new(), 0));
static WAITERS: Locked<Queue> = Locked::new(Queue::new());

pub fn after_fork() {
    POOL.take();
}

#[inline]
pub fn has_watchers() -> bool {
    POOL.borrow().1 != 0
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
    crate::link::connect();
    let (idle, count) = &mut *POOL.borrow_mut();
    let start = || {
        (*count < MAX_WATCHERS)
            .then(Watcher::start)?
            .ok()
            .inspect(|_| *count += 1)
    };
    idle.pop().or_else(start)
}

/// A process with nothing else to do needs no watcher.
pub fn wait_in_kernel(key: &Key, deadline: u64) -> Result {
    let time = time::timespec(deadline);
    let timeout = if deadline == super::timer::NEVER {
        0
    } else {
        time.as_ptr() as usize
    };
    let [operation, expected, bits] = [
        linux_raw_sys::general::FUTEX_WAIT_BITSET,
        key.expected,
        key.bits,
    ]
    .map(|it| it as usize);
    // SAFETY: it reads `time`, and the program's word.
    unsafe {
        crate::direct::wait(
            syscalls::Sysno::futex,
            [key.word, operation, expected, timeout, 0, bits],
        )
    }
}

/// The waits that the host makes for one thread.
pub struct Watch {
    /// Each watcher, with the indices of its words among the thread's.
    watchers: Vec<(&'static Watcher, Vec<usize>)>,
    /// Some words have no watcher.
    polls: bool,
}

impl Watch {
    /// For those of the keys that are shared, if any is.
    #[inline]
    pub fn start(keys: &[Key]) -> Option<Self> {
        keys.iter().any(|key| key.is_shared).then(|| Self::of(keys))
    }

    fn of(keys: &[Key]) -> Self {
        let shared: Vec<_> = (0..keys.len()).filter(|&at| keys[at].is_shared).collect();
        let start = |indices: &[usize]| {
            let watcher = take_watcher()?;
            let words = indices.iter().map(|&at| (keys[at].word, keys[at].expected));
            watcher.watch(words, keys[indices[0]].bits);
            Some((watcher, indices.to_vec()))
        };
        let watchers: Vec<_> = shared.chunks(WATCHED_WORDS).filter_map(start).collect();
        let polls = watchers.len() < shared.len().div_ceil(WATCHED_WORDS);
        Self { watchers, polls }
    }

    /// As [`wait::pause`], but it fails with `EAGAIN` once a watcher's wait has ended.
    pub fn pause(&self, deadline: u64) -> Result<()> {
        WAITERS.borrow().join();
        if self.watchers.iter().any(|it| it.0.outcome().is_some()) {
            return Err(Errno::EAGAIN);
        }
        if !self.polls {
            return wait::pause(deadline);
        }
        wait::pause(deadline.min(time::after(POLL_PERIOD)))?;
        Err(if time::has_passed(deadline) {
            Errno::ETIMEDOUT
        } else {
            Errno::EAGAIN
        })
    }

    /// Ends the waits, and gives the index of a word that was woken.
    pub fn finish(self) -> Option<usize> {
        self.watchers.iter().for_each(|it| it.0.cancel());
        let mut woken = None;
        for (watcher, indices) in self.watchers {
            while watcher.outcome().is_none() {
                WAITERS.borrow().wait_uninterruptibly();
            }
            woken = woken.or(watcher.outcome().flatten().map(|at| indices[at]));
            POOL.borrow_mut().0.push(watcher);
        }
        woken
    }
}
