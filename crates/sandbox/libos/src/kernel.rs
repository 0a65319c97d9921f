//! Where the program comes in, and the lock that it takes there.
//!
//! One lock guards all state of the trusted half. It is held from an entry to
//! the return to the program, and passes from thread to thread at a switch; a
//! processor drops it whenever it waits. So the code between two waits is
//! atomic, and needs no more than `Cell` and `Rc`.

use core::cell::{OnceCell, RefCell};
use core::ops::Deref;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cpu::Frame;
use crate::platform::{self, Boot, Interrupt};
use crate::task::{handler, sched, signal, thread};
use crate::{Errno, files, link, loader, rewrite, sys};

#[repr(align(128))]
struct Lock(AtomicBool);

/// Held at first by the processor that boots.
static LOCK: Lock = Lock(AtomicBool::new(true));

#[inline]
pub fn lock() {
    // Acquire pairs with the release in `unlock`.
    if LOCK.0.swap(true, Acquire) {
        contend();
    }
}

#[cold]
fn contend() {
    for turn in 1u64.. {
        // Acquire as in `lock`.
        if !LOCK.0.load(Relaxed) && !LOCK.0.swap(true, Acquire) {
            return;
        }
        // The host may have put the holder aside for us.
        if turn % 128 == 0 {
            platform::yield_now();
        }
        core::hint::spin_loop();
    }
}

#[inline]
pub fn unlock() {
    // Release: the next holder sees all that we changed.
    LOCK.0.store(false, Release);
}

/// Runs `wait` without the lock. It must touch nothing that the lock guards.
#[inline]
pub fn unlocked<T>(wait: impl FnOnce() -> T) -> T {
    unlock();
    let result = wait();
    lock();
    result
}

/// State under the lock. No borrow of it may last across a wait.
pub struct Locked<T>(RefCell<T>);

// SAFETY: only the lock's holder comes here.
unsafe impl<T> Sync for Locked<T> {}

impl<T> Locked<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }
}

impl<T> Deref for Locked<T> {
    type Target = RefCell<T>;

    #[inline]
    fn deref(&self) -> &RefCell<T> {
        &self.0
    }
}

/// State that is set while booting. Any `Cell` in it is under the lock.
pub struct Booted<T>(OnceCell<T>);

// SAFETY: it is set before a second processor starts; the rest is as for `Locked`.
unsafe impl<T> Sync for Booted<T> {}

impl<T> Booted<T> {
    pub const fn new() -> Self {
        Self(OnceCell::new())
    }

    pub fn set(&self, value: T) {
        assert!(self.0.set(value).is_ok());
    }
}

impl<T> Deref for Booted<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.get().expect("used before boot")
    }
}

/// What the program started with.
pub static BOOT: Booted<Boot> = Booted::new();

/// Sets everything up, and queues the first thread.
pub fn boot(boot: Boot) {
    BOOT.set(boot);
    link::init();
    sys::init();
    signal::init();
    sched::init();
    platform::seal();
    thread::spawn_first();
    unlock();
}

/// A thread's first moment. Its creator's lock has passed to it.
pub extern "C" fn on_start(frame: &mut Frame) {
    // Only the first thread has nowhere to go yet.
    if frame.registers.rip == 0 {
        files::table::inherit();
        rewrite::probe();
        sys::processes::note_child_action();
        loader::start_first(frame);
    }
    leave(frame);
}

/// A system call, with its number and arguments in the frame.
pub extern "C" fn on_call(frame: &mut Frame) {
    let local = platform::local();
    local.count_call(frame.registers.rax);
    if local.ticked.load(Relaxed) || !sys::answer_unlocked(frame) {
        lock();
        sys::serve(frame);
        leave(frame);
    }
}

/// Anything else that stopped the program.
pub fn on_interrupt(frame: &mut Frame, interrupt: Interrupt) {
    lock();
    match interrupt {
        Interrupt::Tick => platform::local().ticked.store(true, Relaxed),
        Interrupt::Call => {
            platform::local().count_call(frame.registers.rax);
            rewrite::trapped(&mut frame.registers);
            sys::serve(frame);
        }
        Interrupt::ForeignCall => {
            sys::unsupported(format_args!("a 32-bit system call"));
            frame.registers.rax = sys::encode(Err(Errno::ENOSYS));
        }
        Interrupt::Fault(info, fault) => {
            if !rewrite::explains(&mut frame.registers, &fault) {
                handler::fault(frame, info, fault);
            }
        }
    }
    leave(frame);
}

/// Does what has come up meanwhile, and drops the lock.
#[inline]
fn leave(frame: &mut Frame) {
    files::file::close_dropped();
    let ticked = &platform::local().ticked;
    if ticked.load(Relaxed) {
        ticked.store(false, Relaxed);
        sched::tick();
    }
    handler::deliver(frame);
    unlock();
}
