//! What every back end keeps: the shared region's address, and each processor's own data.

use core::arch::asm;
use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr};

use limen_protocol::layout::{Counter, Region};

use crate::cpu::Frame;
use crate::task::sched::Vproc;

pub(super) static REGION: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());

/// The memory shared with the delegate.
#[inline]
pub fn region() -> Region {
    // SAFETY: the back end sets it before all else, to a mapping that stays.
    unsafe { Region::new(REGION.load(Relaxed)) }
}

/// What one virtual processor finds at its GS base.
#[repr(C, align(128))]
pub struct Local {
    pub(super) this: *const Local,
    /// Where the next entry saves the program's registers.
    pub frame: Cell<*mut Frame>,
    pub index: usize,
    pub vproc: Cell<Option<&'static Vproc>>,
    /// The timer ticked while the library OS ran.
    pub ticked: AtomicBool,
    pub(super) own: super::back_end::Own,
}

impl Local {
    /// Adds one to a counter of `--stats`.
    #[inline(always)]
    pub fn count(&self, counter: Counter) {
        let word = region().counter(self.index, counter);
        word.store(word.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Counts a system call of the program's.
    #[inline]
    pub fn count_call(&self, number: usize) {
        if !super::is_debug() {
            return;
        }
        self.count(Counter::Syscalls);
        if let Some(word) = region().calls(self.index).get(number / 64) {
            word.store(word.load(Relaxed) | (1 << (number % 64)), Relaxed);
        }
    }
}

/// This virtual processor's number.
#[inline]
pub fn vproc_index() -> usize {
    let index: usize;
    // SAFETY: each virtual processor points GS at its `Local` before it runs any other code.
    unsafe {
        asm!(
            "mov {}, gs:[{at}]",
            out(reg) index,
            at = const core::mem::offset_of!(Local, index),
            options(nostack, preserves_flags, readonly),
        );
    }
    index
}

/// This virtual processor's data. A thread that blocks may wake on another one.
#[inline]
pub fn local() -> &'static Local {
    let this: *const Local;
    // SAFETY: each virtual processor points GS at its `Local`, which lives for ever.
    unsafe {
        asm!("mov {}, gs:[0]", out(reg) this, options(nostack, preserves_flags));
        &*this
    }
}
