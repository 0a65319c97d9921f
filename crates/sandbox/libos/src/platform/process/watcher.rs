//! Threads of the host that wait for a futex in shared memory, so that no virtual processor has to.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::{gate, leave, map_private, region, start};
use crate::platform::WATCHED_WORDS;
use crate::task::time::{SECOND, timespec};
use crate::{Errno, Result};

/// It also takes any signal's frame.
const STACK: usize = 64 << 10;

const IDLE: u32 = 0;
const ASKED: u32 = 1;
const CANCELLED: u32 = 2;
const NOT_WOKEN: u32 = 3;
/// The index of the word is added to this.
const WOKEN: u32 = 4;

/// A wait for certain bits cannot include our own word, so it looks at that every so many nanoseconds.
const PERIOD: u64 = 10_000_000;

/// Set, before the library OS is woken, when a watcher has an outcome.
pub static WATCHERS_HAVE_NEWS: AtomicBool = AtomicBool::new(false);

pub struct Watcher {
    state: AtomicU32,
    bits: AtomicU32,
    count: AtomicUsize,
    /// Each is an address, and the value that is expected there.
    words: [(AtomicUsize, AtomicU32); WATCHED_WORDS],
}

impl Watcher {
    /// A fork leaves it behind.
    pub fn start() -> Result<&'static Self> {
        let stack = map_private(STACK)?;
        let watcher: &'static Self = Box::leak(Box::new(Self {
            state: IDLE.into(),
            bits: 0.into(),
            count: 0.into(),
            words: core::array::from_fn(|_| Default::default()),
        }));
        // SAFETY: the stack is new, and is unmapped only if no thread has it.
        unsafe { start::spawn(stack + STACK, run, watcher as *const Self as usize) }
            .inspect_err(|_| _ = super::unmap(stack, STACK))?;
        Ok(watcher)
    }

    fn wake(&self) {
        let arguments = [self.state.as_ptr() as usize, FUTEX_WAKE_PRIVATE as usize, 1];
        // SAFETY: the address only names the futex.
        let _ = unsafe { leave(Sysno::futex, arguments) };
    }

    /// Has it wait while the words hold their values. The bits count only for a single word.
    pub fn watch(&self, words: impl ExactSizeIterator<Item = (usize, u32)>, bits: u32) {
        self.bits.store(bits, Relaxed);
        self.count.store(words.len(), Relaxed);
        for (to, (word, expected)) in self.words.iter().zip(words) {
            to.0.store(word, Relaxed);
            to.1.store(expected, Relaxed);
        }
        // Release: the watcher finds all of the above.
        self.state.store(ASKED, Release);
        self.wake();
    }

    /// Hastens the outcome.
    pub fn cancel(&self) {
        // Release as in `watch`, which it may not have seen yet.
        if self
            .state
            .compare_exchange(ASKED, CANCELLED, Release, Relaxed)
            .is_ok()
        {
            self.wake();
        }
    }

    /// Once its wait has ended: the index of the word that someone woke, if anyone did.
    pub fn outcome(&self) -> Option<Option<usize>> {
        let state = self.state.load(Relaxed);
        (state >= NOT_WOKEN).then(|| state.checked_sub(WOKEN).map(|index| index as usize))
    }

    /// Waits once. Gives 0 if that is to be repeated, and otherwise the word's index plus 1.
    fn wait(&self, state: u32) -> Result {
        let size = FUTEX2_SIZE_U32 as usize;
        let count = if state == ASKED {
            self.count.load(Relaxed)
        } else {
            0
        };
        // Each is a `struct futex_waitv`. If several are woken, the call names the last.
        let own = [
            state as usize,
            self.state.as_ptr() as usize,
            size | FUTEX2_PRIVATE as usize,
        ];
        let mut all = [own; 1 + WATCHED_WORDS];
        for (to, (word, expected)) in all[1..].iter_mut().zip(&self.words[..count]) {
            *to = [expected.load(Relaxed) as usize, word.load(Relaxed), size];
        }
        let bits = self.bits.load(Relaxed);
        if count == 0 || bits == FUTEX_BITSET_MATCH_ANY {
            // SAFETY: it reads the entries, and words that may be unmapped.
            return unsafe { gate::call(Sysno::futex_waitv, [all.as_ptr() as usize, 1 + count]) };
        }
        let ([expected, word, _], mut time) = (all[1], [0u64; 2]);
        let (clock, operation) = (CLOCK_MONOTONIC as usize, FUTEX_WAIT_BITSET as usize);
        // SAFETY: the first call fills `time`. The second reads it, and a word that may be unmapped.
        unsafe {
            gate::call(Sysno::clock_gettime, [clock, time.as_mut_ptr() as usize])?;
            time = timespec(time[0] * SECOND + time[1] + PERIOD);
            let arguments = [
                word,
                operation,
                expected,
                time.as_ptr() as usize,
                0,
                bits as usize,
            ];
            gate::call(Sysno::futex, arguments).map(|_| 1)
        }
    }
}

/// It has no virtual processor's data, and so counts no exits.
extern "C" fn run(watcher: usize, _: u32) -> ! {
    // SAFETY: `start` passes one that lives for ever.
    let watcher = unsafe { &*(watcher as *const Watcher) };
    loop {
        // Acquire pairs with the release in `watch`.
        let state = watcher.state.load(Acquire);
        let outcome = match state {
            CANCELLED => Err(Errno::EAGAIN),
            _ => watcher.wait(state),
        };
        let outcome = match outcome {
            _ if !matches!(state, ASKED | CANCELLED) => continue,
            Ok(0) | Err(Errno::EINTR | Errno::ETIMEDOUT) => continue,
            Ok(position) => WOKEN + position as u32 - 1,
            Err(_) => NOT_WOKEN,
        };
        watcher.state.store(outcome, Relaxed);
        // Release: whoever takes the news finds the outcome.
        WATCHERS_HAVE_NEWS.store(true, Release);
        if region().libos_wakeup().needs_wakeup() {
            super::wake_sleeper();
        }
    }
}

/// Wakes waiters of a futex in shared memory, in whatever process, and counts them.
pub fn wake_shared(word: usize, bits: u32, most: usize) -> Result {
    let (operation, most) = (FUTEX_WAKE_BITSET as usize, most.min(i32::MAX as usize));
    // SAFETY: the address only names the futex.
    unsafe { leave(Sysno::futex, [word, operation, most, 0, 0, bits as usize]) }
}

/// Wakes some of them, moves some to another such futex, and counts both.
pub fn requeue_shared(word: usize, to_wake: usize, to_move: usize, to: usize) -> Result {
    // SAFETY: the addresses only name the futexes.
    unsafe {
        leave(
            Sysno::futex,
            [word, FUTEX_REQUEUE as usize, to_wake, to_move, to],
        )
    }
}
