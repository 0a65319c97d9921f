//! Keeps regions from a forked child.
//!
//! `MADV_DONTFORK` withholds a mapping, but Linux has no such flag for descriptors, and each
//! of ours keeps a region alive. So a handler closes them in the child. There the objects that
//! the parent made remain, and know by their generation that they own nothing.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::{Error, Kind, Result};

/// Read-locked while descriptors and mappings come and go, and write-locked across a fork.
static FORK_LOCK: RwLock<()> = RwLock::new(());
/// Only locked under `FORK_LOCK`.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
/// Changes only in a new child, which has one thread, so it needs no ordering.
static GENERATION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static FORKING: Cell<Option<RwLockWriteGuard<'static, ()>>> = const { Cell::new(None) };
}

fn open() -> MutexGuard<'static, Vec<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    let held = FORKING.try_with(Cell::take).ok().flatten();
    let guard = held.unwrap_or_else(|| FORK_LOCK.write().unwrap_or_else(PoisonError::into_inner));
    // A thread that forks while its locals are being destroyed goes without the lock.
    let _ = FORKING.try_with(|forking| forking.set(Some(guard)));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Ok(mut open) = OPEN.try_lock() {
        for fd in open.drain(..) {
            // SAFETY: its `Fd` is of the old generation now, and will not use it again.
            unsafe { libc::close(fd) };
        }
    }
    GENERATION.fetch_add(1, Ordering::Relaxed);
    in_parent();
}

/// While one of these lives, fork() waits. A thread must not take two, nor drop an [`Fd`]
/// under one: either could deadlock with a waiting fork.
pub struct NoFork(#[expect(dead_code, reason = "a guard")] RwLockReadGuard<'static, ()>);

impl NoFork {
    pub fn new() -> Self {
        // A `Once` could be under way at a fork. The handlers do no harm if they run twice.
        static HANDLED: AtomicBool = AtomicBool::new(false);
        if !HANDLED.load(Ordering::Acquire) {
            // SAFETY: the child's handler only unlocks and closes.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
            // Whoever sees this also sees the handlers.
            HANDLED.store(true, Ordering::Release);
        }
        Self(FORK_LOCK.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes over a descriptor that was made under this guard.
    pub fn own(&self, fd: RawFd) -> Fd {
        open().push(fd);
        Fd(fd, Generation::now())
    }
}

/// The process that made something.
#[derive(Debug, Clone, Copy)]
pub struct Generation(u64);

impl Generation {
    pub fn now() -> Self {
        Self(GENERATION.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        Err(Error::new(Kind::Forked, "fork does not pass a region on"))
    }
}

/// A descriptor that children do not get.
#[derive(Debug)]
pub struct Fd(RawFd, Generation);

impl Fd {
    pub fn get(&self) -> Result<RawFd> {
        self.1.check().map(|()| self.0)
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.1.is_current() {
            let _guard = NoFork::new();
            open().retain(|&fd| fd != self.0);
            // SAFETY: this `Fd` owns it, and `is_current` shows that no fork handler has closed it.
            unsafe { libc::close(self.0) };
        }
    }
}
