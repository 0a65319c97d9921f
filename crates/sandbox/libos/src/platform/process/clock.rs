//! Time, from the host's vDSO. The program is not told of it and asks us instead.

use core::ffi::CStr;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use linux_raw_sys::elf::*;
use linux_raw_sys::general::CLOCK_PROCESS_CPUTIME_ID;
use syscalls::Sysno;

use super::filter::CLOCKS;
use crate::{Errno, Result};

type Reader = unsafe extern "C" fn(u32, *mut [u64; 2]) -> i32;

/// The vDSO's `clock_gettime`, or 0.
static READER: AtomicUsize = AtomicUsize::new(0);
static CODE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Where the vDSO's code is.
pub fn code() -> Range<usize> {
    CODE[0].load(Relaxed)..CODE[1].load(Relaxed)
}

/// For a vDSO that turned out to make system calls: each would trap.
pub fn avoid_vdso() {
    READER.store(0, Relaxed);
}

/// # Safety
/// `base` must be where the kernel mapped its vDSO.
pub unsafe fn init(base: usize) {
    // SAFETY: the kernel's image is well formed and linked at 0, so each offset lies in it.
    unsafe {
        let header = &*(base as *const Elf_Ehdr);
        let segments = (base + header.e_phoff) as *const Elf_Phdr;
        let segments = core::slice::from_raw_parts(segments, header.e_phnum.into());
        let segment = |kind| segments.iter().find(|segment| segment.p_type == kind);
        let (Some(code), Some(dynamic)) = (segment(PT_LOAD), segment(PT_DYNAMIC)) else {
            return;
        };
        CODE[0].store(base, Relaxed);
        CODE[1].store(base + code.p_memsz, Relaxed);
        let entries = (base + dynamic.p_offset) as *const [usize; 2];
        let entries = core::slice::from_raw_parts(entries, dynamic.p_filesz / 16);
        let table = |tag| Some(base + entries.iter().find(|entry| entry[0] == tag)?[1]);
        let [Some(hash), Some(symbols), Some(names)] = [DT_HASH, DT_SYMTAB, DT_STRTAB].map(table)
        else {
            return;
        };
        let count = *(hash as *const u32).add(1) as usize;
        for symbol in core::slice::from_raw_parts(symbols as *const Elf_Sym, count) {
            let name = CStr::from_ptr((names + symbol.st_name as usize) as *const _);
            if name == c"__vdso_clock_gettime" {
                READER.store(base + symbol.st_value, Relaxed);
            }
        }
    }
}

/// Reads a clock, in nanoseconds.
#[inline]
pub fn clock(id: u32) -> Result<u64> {
    if !CLOCKS.contains(&id) {
        return Err(Errno::EINVAL);
    }
    let (reader, mut time) = (READER.load(Relaxed), [0; 2]);
    // SAFETY: either writes `time` alone. `reader` is the function that `init` found.
    unsafe {
        if reader == 0 || id == CLOCK_PROCESS_CPUTIME_ID {
            super::leave(Sysno::clock_gettime, [id as usize, &raw mut time as usize])?;
        } else {
            core::mem::transmute::<usize, Reader>(reader)(id, &raw mut time);
        }
    }
    Ok(time[0] * 1_000_000_000 + time[1])
}

/// A cheap count that grows about as fast as the CPU's clock.
#[inline]
pub fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe { core::arch::x86_64::_rdtsc() }
}
