//! The SGX back end: the trusted half and the program in an enclave whose base is 0.
//!
//! The host decides when the enclave runs, and everything that it says may be a lie. What is
//! believed is what the CPU has set, and the [`terms`] that were measured with the image.

pub mod access;
mod clock;
mod entry;
mod exceptions;
pub mod inside;
pub mod mapping;
pub mod memory;
pub mod opening;
mod pipe;
mod start;
pub mod terms;

use core::cell::Cell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};

use limen_protocol::bell::ASLEEP;
use limen_protocol::enclave::{Exit, Host};
use limen_protocol::layout::MAX_VPROCS;

pub use self::clock::{catch_up_with_time, clock, cycles};
pub use self::entry::exit;
use self::entry::leave;
pub use self::exceptions::cpuid;
pub(super) use self::exceptions::on_interrupt;
pub use self::memory::{
    advise, map, map_private, pin, protect, remap, residency, unmap, unpin, write_back,
};
pub use self::start::start_vproc;
use super::{Futex, local, region};
use crate::{Errno, Result};

/// What only this back end keeps for each processor. It starts as zeroes.
#[repr(C)]
pub(super) struct Own {
    door: entry::Door,
    /// What the last nested entry found, for [`on_interrupt`].
    exception: Cell<exceptions::Exception>,
    /// Readings in a row that found the clock standing still.
    stale_readings: Cell<u32>,
    last_yield: Cell<u64>,
}

static HOST: AtomicPtr<Host> = AtomicPtr::new(core::ptr::null_mut());
/// The word that each processor sleeps on.
static SLEEPS_ON: [AtomicUsize; MAX_VPROCS] = [const { AtomicUsize::new(0) }; MAX_VPROCS];

#[inline]
fn host() -> &'static Host {
    // SAFETY: a first entry has found it to lie outside the enclave. It is all atomics,
    // and if the host unmaps it the run ends.
    unsafe { &*HOST.load(Relaxed) }
}

/// There is no filter to put on: the runner has done that.
pub fn seal() {}

/// Lets whoever else wants this core have it.
pub fn yield_now() {
    let [took, _] = leave(Exit::Yield, []);
    local().own.last_yield.set(took);
}

/// How many nanoseconds the last yield took, without its exit.
pub fn last_yield() -> u64 {
    local().own.last_yield.get()
}

/// Sleeps while the word is [`ASLEEP`], at most until a monotonic time. May return early.
pub fn sleep(word: Futex<'_>, deadline: Option<u64>) {
    let outside = match word {
        Futex::Shared(word) => word,
        Futex::Private(word) => {
            let bed = &host().beds[local().index];
            SLEEPS_ON[local().index].store(word.as_ptr() as usize, Relaxed);
            bed.store(ASLEEP.into(), Relaxed);
            // Pairs with the fence in `wake`: we see the word change, or the waker finds the bed.
            fence(SeqCst);
            if word.load(Relaxed) != ASLEEP.into() {
                return;
            }
            bed
        }
    };
    let deadline = deadline.unwrap_or(u64::MAX);
    leave(Exit::Sleep, [outside.as_ptr() as u64, deadline]);
}

/// Wakes the word's sleeper, after the word has changed.
pub fn wake(word: Futex<'_>) {
    let outside = match word {
        Futex::Shared(word) => word,
        Futex::Private(word) => {
            // See `sleep`.
            fence(SeqCst);
            let is_it = |it: &AtomicUsize| it.load(Relaxed) == word.as_ptr() as usize;
            let Some(index) = SLEEPS_ON.iter().position(is_it) else {
                return;
            };
            host().beds[index].store(0, Relaxed);
            &host().beds[index]
        }
    };
    leave(Exit::Wake, [outside.as_ptr() as u64]);
}

/// Wakes a delegate whose bell said that it sleeps.
pub fn wake_delegate(index: usize) {
    if index == 0 {
        leave(Exit::WakeDelegate, []);
    } else {
        wake(Futex::Shared(region().delegate_bell(index).0));
    }
}

/// Whether the host wants the slow way, for comparison. It is as safe as the other.
#[inline]
pub fn exits_per_call() -> bool {
    host().exit_per_call.load(Relaxed) != 0
}

/// Waits outside for a reply, as a call through an exit would.
pub fn await_reply(word: &AtomicU64, number: u64) {
    leave(Exit::Await, [word.as_ptr() as u64, number]);
}

// No other process has an enclave's memory. So there is no fork, and no futex is the host's.

pub fn fork() -> Result<Option<usize>> {
    Err(Errno::ENOSYS)
}

pub fn cancel_fork() {}

pub fn wake_shared<T>(_word: usize, _most: T) -> Result {
    Ok(0)
}

pub static WATCHERS_HAVE_NEWS: AtomicBool = AtomicBool::new(false);

pub enum Watcher {}

impl Watcher {
    pub fn start() -> Result<&'static Self> {
        Err(Errno::ENOSYS)
    }

    pub fn watch(&self, _word: usize, _expected: u32) {
        match *self {}
    }

    pub fn outcome(&self) -> Option<bool> {
        match *self {}
    }

    pub fn cancel(&self) {
        match *self {}
    }
}
