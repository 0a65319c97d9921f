//! The host's mappings of the heap. The driver's differ from ordinary memory in two ways.
//!
//! They are shared, so `RLIMIT_DATA` does not count them, and `--max-memory` is applied here.
//! And they never merge, so each boundary that `mprotect` makes would stay until
//! `vm.max_map_count` is reached. Mapping the device over a range removes the boundaries in it.

use core::cell::UnsafeCell;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use limen_protocol::enclave::{PAGE, Protected};
use limen_protocol::plan::Kind;
use linux_raw_sys::general::{MAP_FIXED, MAP_SHARED, PROT_WRITE};
use syscalls::Sysno;

use crate::paging;
use crate::runtime::{call, call_or_exit};
use crate::start::{allocate, files, plan, segments, wait_until};

// A page's byte.
pub const PROTECTION: u8 = 7;
/// One of the driver's mappings starts at this page.
const BOUNDARY: u8 = 8;
/// For the emulator: the page tables have it.
pub const PRESENT: u8 = 16;

/// The flags with which the device is mapped again.
pub const REMAP: u32 = MAP_SHARED | MAP_FIXED;
/// Linux's usual `vm.max_map_count`, less what the rest of the process takes.
const MAX_BOUNDARIES: usize = 65530 - 2048;

pub struct Mappings {
    /// A byte for each page from address 0 to the heap's end, and one more.
    pub pages: &'static mut [u8],
    /// For the emulator: the pages that were last touched in a row.
    pub sweep: Range<usize>,
    heap: Range<usize>,
    device: usize,
    writable: usize,
    boundaries: usize,
    /// So many boundaries start the next merge.
    merge_at: usize,
}

struct Lock(AtomicBool, UnsafeCell<Option<Mappings>>);

// SAFETY: only `with` reaches the cell, and only while it holds the flag.
unsafe impl Sync for Lock {}

static LOCK: Lock = Lock(AtomicBool::new(false), UnsafeCell::new(None));

/// A signal handler may call this only if it has interrupted the enclave, and so no other call.
pub fn with<T>(act: impl FnOnce(&mut Mappings) -> T) -> T {
    // Acquire pairs with the release below.
    wait_until(|| !LOCK.0.swap(true, Acquire));
    // SAFETY: the swap took the flag, so there is no other reference.
    let result = act(unsafe { &mut *LOCK.1.get() }.get_or_insert_with(Mappings::new));
    // Release: the next holder sees our changes.
    LOCK.0.store(false, Release);
    result
}

/// Must be called before the filter is on.
pub fn init() {
    with(|_| {});
}

pub fn mprotect(pages: Range<usize>, protection: u8) -> bool {
    let arguments = [pages.start * PAGE, pages.len() * PAGE, protection.into()];
    // SAFETY: callers pass pages of the heap, where no memory of ours lies.
    unsafe { call(Sysno::mprotect, arguments) }.is_ok()
}

fn is_writable(state: u8) -> bool {
    u32::from(state) & PROT_WRITE != 0
}

impl Mappings {
    fn new() -> Self {
        let heap = segments(Kind::Heap).next().expect("has no heap");
        let heap = heap.start as usize / PAGE..(heap.start + heap.len) as usize / PAGE;
        let len = heap.end + 1;
        Self {
            // SAFETY: the memory is new, zeroed and never unmapped.
            pages: unsafe { core::slice::from_raw_parts_mut(allocate(len) as *mut u8, len) },
            sweep: 0..0,
            heap,
            device: files()[1],
            writable: 0,
            boundaries: 0,
            merge_at: MAX_BOUNDARIES / 8,
        }
    }

    /// Makes each run of pages with the same protection one mapping.
    fn merge(&mut self) {
        let mut start = self.heap.start;
        let is_alike = |one: &u8, next: &u8| (one ^ next) & PROTECTION == 0;
        for run in self.pages[self.heap.clone()].chunk_by_mut(is_alike) {
            let inner = run[1..].iter_mut().filter(|it| **it & BOUNDARY != 0);
            let removed = inner.map(|it| *it &= !BOUNDARY).count();
            if removed > 0 && plan().emulated == 0 {
                let (len, protection) = (run.len() * PAGE, usize::from(run[0] & PROTECTION));
                let arguments = [start * PAGE, len, protection, REMAP as usize, self.device];
                // SAFETY: the same pages of the enclave come back, with the same protection.
                unsafe { call_or_exit(Sysno::mmap, arguments) };
            }
            self.boundaries -= removed;
            start += run.len();
        }
        // A merge reads the whole table, and costs a fault for each page that is used afterwards.
        let room = MAX_BOUNDARIES.saturating_sub(self.boundaries);
        self.merge_at = self.boundaries + (room / 8).max(256);
    }

    fn protect(&mut self, range: Range<usize>, protection: u8) -> Protected {
        let before = self.pages[range.clone()].iter();
        let others = self.writable - before.filter(|&&it| is_writable(it)).count();
        let writable = others + range.len() * usize::from(is_writable(protection));
        if (writable * PAGE) as u64 > plan().max_memory {
            return Protected::OverLimit;
        }
        if self.boundaries >= self.merge_at {
            self.merge();
        }
        let is_done = match plan().emulated {
            0 => mprotect(range.clone(), protection),
            _ => {
                self.boundaries < MAX_BOUNDARIES && paging::protect(self, range.clone(), protection)
            }
        };
        if !is_done {
            self.merge_at = 0;
            return Protected::Failed;
        }
        for edge in [range.start, range.end] {
            self.boundaries += usize::from(self.pages[edge] & BOUNDARY == 0);
            self.pages[edge] |= BOUNDARY;
        }
        for state in &mut self.pages[range] {
            *state = *state & !PROTECTION | protection;
        }
        self.writable = writable;
        Protected::Done
    }
}

/// `mprotect` in the heap.
pub fn protect(start: u64, len: u64, protection: u64) -> Protected {
    let (first, count) = (start as usize / PAGE, len as usize / PAGE);
    with(|it| {
        let is_inside = first >= it.heap.start && first + count <= it.heap.end;
        match is_inside && protection <= PROTECTION.into() {
            true => it.protect(first..first + count, protection as u8),
            false => Protected::Failed,
        }
    })
}
