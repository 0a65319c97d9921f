//! Threads of the host that wait for a futex in shared memory, so that no virtual processor has to.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::{gate, leave, map_private, region, start};
use crate::{Errno, Result};

/// It also takes any signal's frame.
const STACK: usize = 64 << 10;

const IDLE: u32 = 0;
const ASKED: u32 = 1;
const CANCELLED: u32 = 2;
const WOKEN: u32 = 3;
const NOT_WOKEN: u32 = 4;

/// Set, before the library OS is woken, when a watcher has an outcome.
pub static WATCHERS_HAVE_NEWS: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Watcher {
    state: AtomicU32,
    word: AtomicUsize,
    expected: AtomicU32,
}

impl Watcher {
    /// A fork leaves it behind.
    pub fn start() -> Result<&'static Self> {
        let stack = map_private(STACK)?;
        let watcher: &'static Self = Box::leak(Box::default());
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

    /// Has it wait while the word holds that value.
    pub fn watch(&self, word: usize, expected: u32) {
        self.word.store(word, Relaxed);
        self.expected.store(expected, Relaxed);
        // Release: the watcher finds the two above.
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

    /// Once its wait has ended: whether someone woke it.
    pub fn outcome(&self) -> Option<bool> {
        let state = self.state.load(Relaxed);
        (state >= WOKEN).then_some(state == WOKEN)
    }
}

/// It has no virtual processor's data, and so counts no exits.
extern "C" fn run(watcher: usize) -> ! {
    // SAFETY: `start` passes one that lives for ever.
    let watcher = unsafe { &*(watcher as *const Watcher) };
    let (size, own) = (FUTEX2_SIZE_U32 as usize, watcher.state.as_ptr() as usize);
    loop {
        // Acquire pairs with the release in `watch`.
        let state = watcher.state.load(Acquire);
        let (word, expected) = (watcher.word.load(Relaxed), watcher.expected.load(Relaxed));
        // Each is a `struct futex_waitv`. If both are woken, the call names the last.
        let both = [
            [state as usize, own, size | FUTEX2_PRIVATE as usize],
            [expected as usize, word, size],
        ];
        let count = if state == ASKED { 2 } else { 1 };
        let outcome = match state {
            CANCELLED => Err(Errno::EAGAIN),
            // SAFETY: it reads the entries, and words that may be unmapped.
            _ => unsafe { gate::call(Sysno::futex_waitv, [both.as_ptr() as usize, count]) },
        };
        if matches!(state, IDLE | WOKEN | NOT_WOKEN) || matches!(outcome, Ok(0) | Err(Errno::EINTR))
        {
            continue;
        }
        watcher
            .state
            .store(if outcome == Ok(1) { WOKEN } else { NOT_WOKEN }, Relaxed);
        // Release: whoever takes the news finds the outcome.
        WATCHERS_HAVE_NEWS.store(true, Release);
        let wakeup = region().libos_wakeup();
        if wakeup.needs_wakeup() {
            // SAFETY: the address only names the futex.
            let _ = unsafe {
                gate::call(
                    Sysno::futex,
                    [wakeup.0.as_ptr() as usize, FUTEX_WAKE as usize, 1],
                )
            };
        }
    }
}

/// Wakes waiters of a futex in shared memory, in whatever process, and counts them.
pub fn wake_shared(word: usize, most: usize) -> Result {
    // SAFETY: the address only names the futex.
    unsafe {
        leave(
            Sysno::futex,
            [word, FUTEX_WAKE as usize, most.min(i32::MAX as usize)],
        )
    }
}
