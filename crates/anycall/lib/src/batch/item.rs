//! The work list of a vector call, laid out as `routines/vector.c` reads it.

use std::ffi::{c_char, c_void};
use std::{io, ptr, slice};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Open,
    Close,
    Stat,
    Read,
}

impl Operation {
    pub fn syscalls(self) -> u64 {
        if self == Self::Read { 3 } else { 1 }
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Item {
    pub result: i64,
    pub fd: i32,
    pub flags: i32,
    pub path: *const c_char,
    pub buffer: *mut c_void,
    pub size: u64,
    pub offset: i64,
    /// The file was a regular one a moment ago. To the routine this is padding.
    pub regular: bool,
    pub padding: i64,
}

impl Item {
    /// No system call has this result.
    pub const PENDING: i64 = i64::MIN;

    pub const EMPTY: Self = Self {
        result: Self::PENDING,
        fd: -1,
        flags: 0,
        path: ptr::null(),
        buffer: ptr::null_mut(),
        size: 0,
        offset: 0,
        regular: false,
        padding: 0,
    };

    pub fn outcome(&self) -> io::Result<usize> {
        usize::try_from(self.result).map_err(|_| {
            io::Error::from_raw_os_error(
                i32::try_from(self.result.unsigned_abs()).unwrap_or(libc::EIO),
            )
        })
    }
}

const PAGE_ITEMS: usize = 64;

#[repr(C, align(4096))]
#[derive(Debug, Clone)]
struct Page([Item; PAGE_ITEMS]);

const _: () = assert!(size_of::<Page>() == 4096);

/// Items in whole, aligned pages.
#[derive(Debug, Default)]
pub struct Items {
    pages: Vec<Page>,
    len: usize,
}

// SAFETY: the pointers in the items are followed only during the call that stored them.
unsafe impl Send for Items {}

impl Items {
    pub fn fill(&mut self, items: impl ExactSizeIterator<Item = Item>) {
        self.len = items.len();
        let pages = self.len.div_ceil(PAGE_ITEMS);
        if self.pages.len() < pages {
            self.pages.resize(pages, Page([Item::EMPTY; PAGE_ITEMS]));
        }
        for (slot, item) in self.as_mut_slice().iter_mut().zip(items) {
            *slot = item;
        }
    }

    /// The address of the first page, for the routine.
    pub fn address(&mut self) -> i64 {
        self.pages.as_mut_ptr() as i64
    }

    pub fn as_mut_slice(&mut self) -> &mut [Item] {
        // SAFETY: a page is nothing but items, and `fill` made room for `len` of them.
        unsafe { slice::from_raw_parts_mut(self.pages.as_mut_ptr().cast(), self.len) }
    }
}
