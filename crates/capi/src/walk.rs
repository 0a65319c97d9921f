//! The tree walker for C.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::{ptr, slice};

use libc::stat;
use limen_anycall::{Event, Step, Walker};

use crate::{errno, limen_stats, parse_engine, status, write_stats};

/// Give every entry its `lstat()`, and not only folders.
pub const LIMEN_WALK_STAT: u32 = 1;
/// Enter no folder on another file system than the root's.
pub const LIMEN_WALK_ONE_FILE_SYSTEM: u32 = 2;

/// A folder, before its entries.
pub const LIMEN_EVENT_ENTER: u32 = 1;
/// A folder, after its entries.
pub const LIMEN_EVENT_LEAVE: u32 = 2;
/// Anything but a folder, or a folder beyond the walk's depth or file system.
pub const LIMEN_EVENT_OTHER: u32 = 3;
/// A failure to stat, open, list or read. The walk goes on.
pub const LIMEN_EVENT_FAILED: u32 = 4;

/// A visitor's answer: go on.
pub const LIMEN_CONTINUE: c_int = 0;
/// To `LIMEN_EVENT_ENTER`: skip to that folder's `LIMEN_EVENT_LEAVE`.
pub const LIMEN_PRUNE: c_int = 1;
/// End the walk. Any other answer does too.
pub const LIMEN_STOP: c_int = 2;

/// How to walk.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct limen_walk_options {
    /// Of this structure.
    pub size: usize,
    /// An `enum limen_engine`.
    pub engine: c_int,
    /// `LIMEN_WALK_*`.
    pub flags: u32,
    /// Report nothing deeper than this, unless it is 0. The root is at depth 0.
    pub max_depth: usize,
    /// Keep at most this many files open: 2 to 32, or 0 for 32.
    pub max_open: usize,
    /// Unless NULL, `LIMEN_EVENT_OTHER` comes only for regular files with these bytes.
    pub magic: *const c_void,
    /// 1 to 4096.
    pub magic_size: usize,
    /// Where in a file the bytes are.
    pub magic_offset: u64,
}

/// One step of a walk. Its pointers are good until the visitor returns.
#[repr(C)]
pub struct limen_event {
    /// The root as given and the names below it. It can be longer than `PATH_MAX`.
    pub path: *const c_char,
    /// NULL where there is none.
    pub stat: *const stat,
    /// 0 for the root.
    pub depth: usize,
    /// `LIMEN_EVENT_*`.
    pub kind: u32,
    /// `DT_*`.
    pub file_type: u32,
    /// For `LIMEN_EVENT_FAILED`, the negative errno.
    pub error: i64,
}

/// # Safety
///
/// `options` must be null, or as long as its `size` says and with `magic_size` bytes at `magic`.
unsafe fn walker(options: *const limen_walk_options) -> Result<Walker, c_int> {
    if options.is_null() {
        return Ok(Walker::new());
    }
    // SAFETY: `options` is not null, so it starts with its size and has that many bytes.
    let bytes =
        unsafe { slice::from_raw_parts(options.cast::<u8>(), options.cast::<usize>().read()) };
    let (_, newer) = bytes
        .split_at_checked(size_of::<limen_walk_options>())
        .ok_or(libc::EINVAL)?;
    if newer.iter().any(|&byte| byte != 0) {
        return Err(libc::E2BIG);
    }
    // SAFETY: it has just been seen to be long enough.
    let options = unsafe { *options };
    if options.flags & !(LIMEN_WALK_STAT | LIMEN_WALK_ONE_FILE_SYSTEM) != 0 {
        return Err(libc::EINVAL);
    }

    let mut walker = Walker::new()
        .engine(parse_engine(options.engine)?)
        .stat(options.flags & LIMEN_WALK_STAT != 0)
        .one_file_system(options.flags & LIMEN_WALK_ONE_FILE_SYSTEM != 0);
    if options.max_depth != 0 {
        walker = walker.max_depth(options.max_depth);
    }
    if options.max_open != 0 {
        walker = walker.max_open(options.max_open);
    }
    if !options.magic.is_null() {
        // SAFETY: `magic` is not null, so by this function's contract it has `magic_size` bytes.
        let magic = unsafe { slice::from_raw_parts(options.magic.cast(), options.magic_size) };
        walker = walker.magic(magic, options.magic_offset);
    }
    Ok(walker)
}

/// Walks the tree at `root` depth first, following no symbolic link, and calls `visit` with
/// each event and with `data`. `options` and `stats` may be NULL.
///
/// # Safety
///
/// `stats` must have `stats_size` bytes. `visit` must return, and neither jump nor throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limen_walk_tree(
    root: *const c_char,
    options: *const limen_walk_options,
    visit: Option<unsafe extern "C" fn(event: *const limen_event, data: *mut c_void) -> c_int>,
    data: *mut c_void,
    stats: *mut limen_stats,
    stats_size: usize,
) -> c_int {
    status(|| {
        let visit = visit.filter(|_| !root.is_null()).ok_or(libc::EFAULT)?;
        // SAFETY: `root` was checked for null, and the header requires a string there and options
        // as `walker` does.
        let (root, walker) = unsafe { (CStr::from_ptr(root), walker(options)?) };
        let mut path = Vec::new();
        let cost = walker.walk(OsStr::from_bytes(root.to_bytes()), |event| {
            let (kind, entry, error) = match event {
                Event::Enter(entry) => (LIMEN_EVENT_ENTER, entry, 0),
                Event::Leave(entry) => (LIMEN_EVENT_LEAVE, entry, 0),
                Event::Other(entry) => (LIMEN_EVENT_OTHER, entry, 0),
                Event::Failed(entry, _, error) => (LIMEN_EVENT_FAILED, entry, -errno(&error)),
            };
            path.clear();
            path.extend(entry.path.as_os_str().as_bytes());
            path.push(0);
            let event = limen_event {
                path: path.as_ptr().cast(),
                stat: entry.stat.map_or(ptr::null(), ptr::from_ref),
                depth: entry.depth,
                kind,
                file_type: entry.file_type as u32,
                error: error.into(),
            };
            // SAFETY: the event and what it points to outlive the call.
            match unsafe { visit(&raw const event, data) } {
                LIMEN_CONTINUE => Step::Continue,
                LIMEN_PRUNE => Step::Prune,
                _ => Step::Stop,
            }
        });
        // SAFETY: the header requires `stats` to be null, which `write_stats` checks, or to have
        // `stats_size` bytes.
        unsafe { write_stats(cost.map_err(|error| error.errno())?, stats, stats_size) };
        Ok(())
    })
}
