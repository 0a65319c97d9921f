//! The SGX back end: the library OS and the program in an enclave whose base is 0.
//!
//! The host decides when the enclave runs, and everything that it says may be a lie. What is
//! believed is what the CPU has set, and the [`terms`] that were measured with the image.

mod access;
mod attestation;
mod clock;
mod entry;
mod exceptions;
mod inside;
pub mod ipc;
mod isolated;
mod keys;
mod mapping;
mod memory;
mod opening;
mod owner;
mod pipe;
mod reservations;
mod service;
mod start;
mod terms;
pub mod view;

use core::cell::Cell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};

use limen_protocol::backoff::Backoff;
use limen_protocol::enclave::{Exit, Host};
use limen_protocol::layout::MAX_VPROCS;
use limen_protocol::wakeup::ASLEEP;

pub use self::access::{as_one_store, check_copy, deliver, share};
pub use self::attestation::served_path;
pub use self::clock::{catch_up_with_time, clock, cycles};
pub use self::entry::exit;
use self::entry::leave;
pub use self::exceptions::cpuid;
pub(super) use self::exceptions::on_interrupt;
pub use self::inside::{adopt_eventfd, adopt_pipe};
pub use self::isolated::*;
pub use self::mapping::{check_mappable, map_file};
pub use self::memory::{
    advise, break_start, map, map_private, pin, protect, remap, residency, shortage, unmap, unpin,
    write_back,
};
pub use self::opening::open;
pub use self::owner::await_secrets;
pub use self::start::start_vproc;
pub use self::terms::{admits_signal, is_debug, vet};
use super::{Futex, local, region};
use crate::{Errno, Result, lock};

pub const SHARES_MEMORY: bool = false;
pub const EXTRA_COMPONENTS: u32 = 0;
/// Trampolines further away would split the enclave's few addresses.
pub const TRAMPOLINE_REACH: Option<usize> = Some(128 << 20);
/// The rewriter makes no more code writable than it must, since each page costs an exit.
pub const REWRITTEN_PIECE: usize = crate::PAGE;

/// What only this back end keeps for each processor. It starts as zeroes.
#[repr(C)]
pub(super) struct Own {
    gate: entry::Gate,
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
            let bed = &host().wakeups[local().index];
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
            host().wakeups[index].store(0, Relaxed);
            &host().wakeups[index]
        }
    };
    leave(Exit::Wake, [outside.as_ptr() as u64]);
}

/// Wakes a delegate whose wakeup flag said that it sleeps.
pub fn wake_delegate(index: usize) {
    if index == 0 {
        leave(Exit::WakeDelegate, []);
    } else {
        wake(Futex::Shared(region().delegate_wakeup(index).0));
    }
}

/// Waits outside for a reply, if the host wants that slow way for comparison. It is as safe as the other.
#[inline]
pub fn await_reply(word: &AtomicU64, number: u64) -> bool {
    let is_wanted = host().exit_per_call.load(Relaxed) != 0;
    if is_wanted {
        lock::unlocked(|| leave(Exit::Await, [word.as_ptr() as u64, number]));
    }
    is_wanted
}

pub fn backoff(cpus: usize) -> Backoff {
    Backoff::new(cpus).in_enclave()
}

/// The page map changes only under the lock.
pub fn slow_memory_call(call: impl FnOnce() -> Result + Send) -> Result {
    call()
}

/// The limit is lowered for the sake of further threads, and the first has Linux's usual.
pub fn first_stack_limit(_soft: u64) -> u64 {
    8 << 20
}

/// No descriptor is ever lent to an enclave.
pub fn end_loan(_handle: Option<u32>) {}

// No other process has an enclave's memory. So no futex is the host's.

pub fn requeue_shared(_word: usize, _to_wake: usize, _to_move: usize, _to: usize) -> Result {
    Ok(0)
}

pub fn wake_shared(_word: usize, _bits: u32, _most: usize) -> Result {
    Ok(0)
}

pub static WATCHERS_HAVE_NEWS: AtomicBool = AtomicBool::new(false);

pub enum Watcher {}

impl Watcher {
    pub fn start() -> Result<&'static Self> {
        Err(Errno::ENOSYS)
    }

    pub fn watch(&self, _words: impl Iterator<Item = (usize, u32)>, _bits: u32) {
        match *self {}
    }

    pub fn outcome(&self) -> Option<Option<usize>> {
        match *self {}
    }

    pub fn cancel(&self) {
        match *self {}
    }
}
