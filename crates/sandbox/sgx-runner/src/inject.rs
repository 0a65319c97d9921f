//! The ways in which a plan can make this host misbehave: see [`InjectedFault`].

use core::arch::asm;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::enclave::{FAULT, HEAP, PAGE, TICK};
use limen_protocol::plan::{InjectedFault, Kind};
use linux_raw_sys::auxvec::AT_EUID;
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};

use crate::mappings::{mprotect, protect};
use crate::start::{HOST, plan, segments};

pub const STORM_PERIOD_NS: usize = 400_000;
/// Ticks and replies that are left alone, so that the program gets going.
const GRACE: u64 = 20;

static EVENTS: AtomicU64 = AtomicU64::new(0);

pub fn is(fault: InjectedFault) -> bool {
    plan().inject_fault == fault as u64
}

fn is_due(fault: InjectedFault) -> bool {
    is(fault) && EVENTS.fetch_add(1, Relaxed) >= GRACE
}

pub fn prepare() {
    if is(InjectedFault::RegionInside) {
        HOST.region.store(HEAP as u64, Relaxed);
    }
    for heap in
        segments(Kind::Heap).filter(|_| is(InjectedFault::DirtyState) && plan().emulated != 0)
    {
        let pages = heap.start as usize / PAGE..(heap.start + heap.len) as usize / PAGE;
        if mprotect(pages.clone(), (PROT_READ | PROT_WRITE) as u8) {
            // SAFETY: `mprotect` made the range writable, and no thread has entered the enclave yet.
            unsafe { (heap.start as *mut u8).write_bytes(0xa5, heap.len as usize) };
        }
        mprotect(pages, 0);
    }
}

/// May change the auxiliary vector that the enclave is shown.
pub fn change_user(vector: &mut [[usize; 2]]) {
    for [key, value] in vector {
        *value += usize::from(is(InjectedFault::TwoUsers) && *key == AT_EUID as usize);
    }
}

/// Gives the flags to enter with, and may corrupt other state.
pub fn dirty_state() -> u64 {
    if !is(InjectedFault::DirtyState) {
        return 2;
    }
    // Round toward zero, and trap on everything.
    let (mxcsr, x87) = (0x6000u32, 0x0c40u16);
    // SAFETY: the runner has no floating-point code for these control words to change.
    unsafe {
        asm!("ldmxcsr [{}]", "fldcw [{}]", in(reg) &mxcsr, in(reg) &x87, options(nostack));
    }
    // AC, DF, and all arithmetic flags.
    0x4_0cd7
}

/// The time to show.
pub fn skew(now: u64) -> u64 {
    let lies = is(InjectedFault::ClockBack) && EVENTS.fetch_add(1, Relaxed) % 2 == 1;
    if lies { now / 2 } else { now }
}

/// Makes the nested entry for an asynchronous exit.
pub fn interrupt(why: u64, enter: impl Fn(u64)) {
    if why == TICK && is_due(InjectedFault::ForgedFault) {
        return enter(FAULT);
    }
    if why == TICK && is_due(InjectedFault::StolenPages) {
        segments(Kind::Heap).for_each(|heap| _ = protect(heap.start, heap.len / 2, 0));
    }
    enter(why);
    if is(InjectedFault::Storm) {
        enter(TICK);
        enter(TICK);
    }
}

/// `word` is the first of a reply's entry in its queue.
pub fn corrupt_reply(word: &AtomicU64) {
    if is_due(InjectedFault::FalseReply) {
        // SAFETY: a queue's entry has three words, of which `word` is the first.
        unsafe { &*core::ptr::from_ref(word).add(2) }.store(1 << 40, Relaxed);
    }
}
