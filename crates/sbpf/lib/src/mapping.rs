//! An array map in this process's address space.

use std::ffi::c_void;
use std::{io, ptr};

use crate::fork::{Fd, Generation, NoFork};
use crate::key::Key;
use crate::{Error, Result};

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Far from the program and its heap, libraries and stacks: 2^33 pages to choose from.
const LOWEST: usize = 1 << 45;
const RANDOM_BITS: usize = (LOWEST - 1) & !4095;

#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    len: usize,
    generation: Generation,
}

// SAFETY: a mapping belongs to the process, so any thread may use or unmap it.
unsafe impl Send for Mapping {}
// SAFETY: `&Mapping` only hands out a raw pointer, and never accesses the memory.
unsafe impl Sync for Mapping {}

fn random_address() -> Result<*mut c_void> {
    let mut random = 0_usize;
    // SAFETY: the buffer is `random`, and the length is its size.
    while unsafe { libc::getrandom((&raw mut random).cast(), size_of::<usize>(), 0) } < 0 {
        if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            return Err(Error::last_os("cannot get a random address"));
        }
    }
    Ok(ptr::without_provenance_mut(LOWEST | random & RANDOM_BITS))
}

impl Mapping {
    /// Maps `map` at a random address, under `key`, where children do not get it.
    pub fn new(map: &Fd, len: usize, key: Option<Key>) -> Result<Self> {
        let (fd, hint) = (map.get()?, random_address()?);
        let _guard = NoFork::new();
        // SAFETY: without MAP_FIXED this replaces nothing. In the rare case that the address
        // is taken, the kernel picks another.
        let start = unsafe { libc::mmap(hint, len, READ_WRITE, libc::MAP_SHARED, fd, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os("cannot map the region"));
        }
        let mapping = Self {
            start: start.cast(),
            len,
            generation: Generation::now(),
        };
        // SAFETY: the range is the new mapping, which nothing uses yet.
        let failed = unsafe {
            libc::madvise(start, len, libc::MADV_DONTFORK) != 0
                || key.is_some_and(|key| {
                    libc::syscall(
                        libc::SYS_pkey_mprotect,
                        start,
                        len,
                        READ_WRITE,
                        key.number(),
                    ) != 0
                })
        };
        if failed {
            return Err(Error::last_os("cannot protect the region"));
        }
        Ok(mapping)
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Fails in a child, which lacks the mapping.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.generation.check()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: `new` mapped this range, and `is_current` shows that it did so in this process.
            unsafe { libc::munmap(self.start.cast(), self.len) };
        }
    }
}
