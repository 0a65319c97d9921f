//! The C library. `include/limen/batch.h` is generated from it, and opens with its rules.

// The names are C's.
#![allow(non_camel_case_types)]

pub mod batch;
/// cbindgen:ignore
pub mod sbpf;
pub mod walk;

use std::ffi::c_int;
use std::{io, ptr};

use limen_anycall::{Engine, Routine, Stats};

/// What some work has cost.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct limen_stats {
    /// The system calls that the work asked for.
    pub syscalls: u64,
    /// The entries into the kernel that they took.
    pub crossings: u64,
    /// The `enum limen_engine` that made most of them.
    pub engine: u64,
}

/// Returns the routines behind this library from index 0 on, and then NULL. Load them
/// before dropping privileges, or adopt their descriptors.
#[unsafe(no_mangle)]
pub extern "C" fn limen_built_in_routine(index: usize) -> *const Routine {
    limen_anycall::built_in_routines()
        .get(index)
        .map_or(ptr::null(), |&routine| routine)
}

fn parse_engine(value: c_int) -> Result<Engine, c_int> {
    let engines = [Engine::Auto, Engine::Kernel, Engine::Native, Engine::Uring];
    engines
        .into_iter()
        .find(|&engine| engine as c_int == value)
        .ok_or(libc::EINVAL)
}

fn errno(error: &io::Error) -> c_int {
    error.raw_os_error().unwrap_or(libc::EIO)
}

/// Turns an errno into C's result.
fn status(body: impl FnOnce() -> Result<(), c_int>) -> c_int {
    body().map_or_else(|errno| -errno, |()| 0)
}

/// # Safety
///
/// `to` must be null or have `size` writable bytes.
unsafe fn write_stats(stats: Stats, to: *mut limen_stats, size: usize) {
    let stats = limen_stats {
        syscalls: stats.syscalls,
        crossings: stats.crossings,
        engine: stats.engine() as u64,
    };
    if !to.is_null() {
        // SAFETY: both writes stay within `size`, and the read within `stats`.
        unsafe {
            to.cast::<u8>().write_bytes(0, size);
            to.cast::<u8>().copy_from(
                (&raw const stats).cast(),
                size.min(size_of::<limen_stats>()),
            );
        }
    }
}
