//! The one lock of the library OS, and the state that it guards.
//!
//! It is held from an entry to the return to the program, and passes from thread to thread at a
//! switch; a processor drops it whenever it waits. So the code between two waits is atomic, and
//! needs no more than `Cell` and `Rc`.
//!
//! Guarded state is reached only through a [`Held`], which cannot be had without the lock. The
//! only code that runs without the lock while such references live is the closure of
//! [`unlocked`], and its `Send` bound keeps them out.

use core::cell::{OnceCell, RefCell};
use core::marker::PhantomData;
use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use limen_protocol::layout::MAX_VPROCS;

use crate::platform;

const FREE: usize = usize::MAX;

#[repr(align(128))]
struct Holder(AtomicUsize);

/// The index of the processor that has the lock. The one that boots starts with it.
static HOLDER: Holder = Holder(AtomicUsize::new(0));

/// Proof that this processor has the lock.
pub struct Held(PhantomData<*mut ()>);

impl Held {
    /// Panics unless this processor has the lock.
    #[inline]
    pub fn prove() -> Self {
        // Relaxed: only this processor ever stores its own index.
        let holder = HOLDER.0.load(Relaxed);
        assert!(holder == platform::vproc_index(), "the lock is not held");
        Self(PhantomData)
    }

    /// Drops the lock.
    #[inline]
    pub fn release(self) {
        // Release: the next holder sees all that we changed.
        HOLDER.0.store(FREE, Release);
    }
}

#[inline]
fn try_acquire() -> bool {
    // Acquire pairs with the release in `Held::release`.
    let index = platform::vproc_index();
    (HOLDER.0.compare_exchange(FREE, index, Acquire, Relaxed)).is_ok()
}

/// Takes the lock.
#[inline]
pub fn acquire() -> Held {
    if !try_acquire() {
        contend();
    }
    Held(PhantomData)
}

#[cold]
fn contend() {
    for turn in 1u64.. {
        if HOLDER.0.load(Relaxed) == FREE && try_acquire() {
            return;
        }
        // The host may have put the holder aside for us.
        if turn % 128 == 0 {
            platform::yield_now();
        }
        core::hint::spin_loop();
    }
}

/// By processor: whether it is in [`unlocked`].
static IS_WAITING: [AtomicBool; MAX_VPROCS] = [const { AtomicBool::new(false) }; MAX_VPROCS];

/// Whether that processor must take the lock before it runs the program again.
pub fn is_waiting(index: usize) -> bool {
    IS_WAITING[index].load(Relaxed)
}

/// In a child, whose other processors are gone.
pub fn after_fork() {
    IS_WAITING.iter().for_each(|it| it.store(false, Relaxed));
}

/// Runs `wait` without the lock.
#[inline(always)]
pub fn unlocked<T>(wait: impl FnOnce() -> T + Send) -> T {
    let (held, is_waiting) = (Held::prove(), &IS_WAITING[platform::vproc_index()]);
    // Relaxed: these change, and are read, under the lock.
    is_waiting.store(true, Relaxed);
    held.release();
    let result = wait();
    acquire();
    is_waiting.store(false, Relaxed);
    result
}

/// A value that only the lock's holder can reach.
struct Guarded<T>(T);

// SAFETY: `get` is the only way in, and its `Held` shows that no other processor is there.
unsafe impl<T> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    #[inline]
    fn get(&self, _: &Held) -> &T {
        &self.0
    }
}

/// State under the lock. A borrow of it that lasts across a wait makes the next one panic.
pub struct Locked<T>(Guarded<RefCell<T>>);

impl<T> Locked<T> {
    pub const fn new(value: T) -> Self {
        Self(Guarded(RefCell::new(value)))
    }
}

impl<T> Deref for Locked<T> {
    type Target = RefCell<T>;

    #[inline]
    fn deref(&self) -> &RefCell<T> {
        self.0.get(&Held::prove())
    }
}

/// State under the lock that is made while booting.
pub struct Booted<T>(Guarded<OnceCell<T>>);

impl<T> Booted<T> {
    pub const fn new() -> Self {
        Self(Guarded(OnceCell::new()))
    }

    pub fn set(&self, value: T) {
        assert!(self.0.get(&Held::prove()).set(value).is_ok());
    }
}

impl<T> Deref for Booted<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.get(&Held::prove()).get().expect("used before boot")
    }
}

/// A value that is set once, while booting, and that any processor may then read without the lock.
pub struct Constant<T>(OnceCell<T>);

// SAFETY: `T` is `Sync`, and the one `set` comes from `kernel::boot`, before any other processor
// runs code that reads it.
unsafe impl<T: Sync> Sync for Constant<T> {}

impl<T> Constant<T> {
    pub const fn new() -> Self {
        Self(OnceCell::new())
    }

    pub fn set(&self, value: T) {
        assert!(self.0.set(value).is_ok());
    }
}

impl<T> Deref for Constant<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.get().expect("used before boot")
    }
}
