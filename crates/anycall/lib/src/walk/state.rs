//! The memory that the walker shares with `routines/walk.c`, which describes the fields.

use std::alloc::{Layout, alloc_zeroed, handle_alloc_error};
use std::ffi::CStr;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

pub const LEVELS: usize = 32;
pub const MAGIC_SIZE: usize = 4096;
const DIRENTS_SIZE: usize = 8192;
const RECORDS_SIZE: usize = 256 << 10;

pub const WANT_STAT: u64 = 1;
pub const WANT_MAGIC: u64 = 2;
pub const ONE_FILE_SYSTEM: u64 = 4;
pub const DEFER: u64 = 8;
pub const DEFER_CLOSE: u64 = 16;

pub const TOO_MANY_OPEN: i64 = 3;
pub const LEFT: i64 = 4;
pub const UNMAPPED: i64 = 5;

pub const OTHER: u8 = 0;
pub const ENTER: u8 = 1;
pub const LEAVE: u8 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Header {
    size: u32,
    pub folder: i32,
    pub error: i32,
    pub kind: u8,
    pub file_type: u8,
    pub failed: u8,
    pub has_stat: u8,
    pub stat: libc::stat,
}

pub struct Record<'a> {
    pub header: Header,
    pub name: &'a CStr,
}

#[repr(C)]
pub struct Level {
    fd: i32,
    pub next: u32,
    end: u32,
    padding: u32,
    pub resume: i64,
    dirents: [u8; DIRENTS_SIZE],
}

/// It owns the descriptors of the levels from `closed` up to `depth`.
#[repr(C)]
pub struct State {
    pub flags: u64,
    depth: usize,
    closed: usize,
    unclosed: usize,
    pub max_open: usize,
    pub max_depth: usize,
    pub max_steps: i64,
    pub device: u64,
    pub records_size: usize,
    pub magic_offset: u64,
    pub magic_size: usize,
    pub magic: [u8; MAGIC_SIZE],
    probe: [u8; MAGIC_SIZE],
    levels: [Level; LEVELS],
    records: [u8; RECORDS_SIZE + size_of::<Header>() + DIRENTS_SIZE],
    routines_own: [u64; 5],
}

const _: () = assert!(size_of::<Header>() == 160 && size_of::<State>() == 541_728);

impl State {
    /// Too large for the stack, and most of it is never touched in a small tree.
    pub fn new() -> Box<Self> {
        let layout = Layout::new::<Self>();
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc_zeroed(layout) };
        if memory.is_null() {
            handle_alloc_error(layout);
        }
        // SAFETY: all zeros are a valid state, in memory of the layout that Box uses.
        unsafe { Box::from_raw(memory.cast()) }
    }

    /// Folders entered and not left.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// How many of them are open.
    pub fn open(&self) -> usize {
        self.depth - self.closed
    }

    /// Changes whenever the routine gets past an entry without writing a record.
    pub fn position(&self) -> (usize, u32, i64) {
        let level = &self.levels[self.depth.wrapping_sub(1) % LEVELS];
        (self.depth, level.next, level.resume)
    }

    /// Makes `folder` the only open one, to be read on at `depth` from its current offset.
    pub fn start_at(&mut self, depth: usize, folder: OwnedFd) {
        assert_eq!(self.open(), 0);
        (self.closed, self.depth) = (depth, depth + 1);
        let level = &mut self.levels[depth % LEVELS];
        (level.fd, level.next, level.end) = (folder.into_raw_fd(), 0, 0);
    }

    /// Leaves the innermost folder, and returns it if it was open.
    pub fn pop(&mut self) -> Option<OwnedFd> {
        let was_open = self.open() > 0;
        self.depth -= 1;
        self.closed = self.closed.min(self.depth);
        // SAFETY: the level was among the open ones, and no longer is.
        was_open.then(|| unsafe { OwnedFd::from_raw_fd(self.levels[self.depth % LEVELS].fd) })
    }

    /// Gives up the outermost open folder: its depth, its descriptor, and where to read on.
    pub fn evict(&mut self) -> (usize, OwnedFd, i64) {
        assert!(self.open() > 1);
        let (depth, level) = (self.closed, &self.levels[self.closed % LEVELS]);
        self.closed += 1;
        // SAFETY: the level was among the open ones, and no longer is.
        let fd = unsafe { OwnedFd::from_raw_fd(level.fd) };
        (depth, fd, level.resume)
    }

    /// Hands over how many of the first `LEAVE` records have a folder that is still open.
    pub fn take_unclosed(&mut self) -> usize {
        std::mem::take(&mut self.unclosed)
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let mut rest = &self.records[..self.records_size];
        std::iter::from_fn(move || {
            let bytes = rest.first_chunk::<{ size_of::<Header>() }>()?;
            // SAFETY: the chunk is as long as a header, and any bytes make a valid one.
            let header = unsafe { bytes.as_ptr().cast::<Header>().read_unaligned() };
            let name;
            (name, rest) =
                rest[size_of::<Header>()..].split_at(header.size as usize - size_of::<Header>());
            Some(Record {
                header,
                name: CStr::from_bytes_until_nul(name).unwrap_or_default(),
            })
        })
    }
}

impl Drop for State {
    fn drop(&mut self) {
        while self.open() > 0 {
            self.pop();
        }
    }
}
