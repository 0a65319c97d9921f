//! The program's address space, which the platform keeps for it.

use alloc::rc::Rc;
use core::ops::Range;

use limen_protocol::reply::Kind;
use limen_protocol::request;
use linux_raw_sys::general::*;

use super::locking;
use super::prctl::{self, READ_IMPLIES_EXEC};
use crate::files::file::File;
use crate::files::output::HAS_SHARED_MAPPING;
use crate::files::table;
use crate::link::Slot;
use crate::lock::{self, Locked};
use crate::{Errno, PAGE, Result, platform, rewrite, space};

/// The device number of /dev/zero.
const ZERO: u64 = (1 << 8) | 5;

/// The heap's start and end.
static BREAK: Locked<Range<usize>> = Locked::new(0..0);

pub fn init() {
    new_heap();
}

/// Removes the program from memory.
pub fn after_exec() {
    space::clear();
    rewrite::after_exec();
    HAS_SHARED_MAPPING.replace(false);
    new_heap();
}

/// Names the user's limit, the first time that it may be why a call has failed.
pub fn limited(result: Result) -> Result {
    if let Some(why) = platform::shortage().filter(|_| result.is_err()) {
        super::warn(format_args!("{why}"));
    }
    result
}

fn new_heap() {
    let start = platform::break_start();
    BREAK.replace(start..start);
}

/// Tells the rewriter that a range is about to change, if it is a valid one.
pub fn touch(start: usize, len: usize) {
    let end = len
        .checked_next_multiple_of(PAGE)
        .and_then(|len| start.checked_add(len));
    if let Some(end) = end.filter(|&end| start % PAGE == 0 && start < end) {
        rewrite::forget(start..end);
    }
}

/// Makes a mapping. One that is filled at once takes long, so other processors go on meanwhile.
pub fn populating(len: usize, flags: u32, map: impl FnOnce() -> Result + Send) -> Result {
    let mapped = if flags & (MAP_POPULATE | MAP_LOCKED) == 0 {
        map()
    } else {
        platform::slow_memory_call(map)
    };
    limited(mapped.inspect(|&start| space::note(start, len, flags)))
}

pub fn map_file(
    start: usize,
    len: usize,
    protection: u32,
    flags: u32,
    file: &Rc<File>,
    offset: usize,
) -> Result {
    let start = platform::map_file(start, len, protection, flags, file, offset)?;
    if protection == PROT_READ | PROT_EXEC && flags & MAP_TYPE == MAP_PRIVATE {
        rewrite::add_code(start..start + len.next_multiple_of(PAGE));
    }
    Ok(start)
}

fn is_zero_device(file: &File) -> Result<bool> {
    let (mut slot, mut device) = (Slot::take(), [0; 8]);
    slot.call(file.handle, request::Stat { at: 0 })?;
    slot.bytes(core::mem::offset_of!(stat, st_rdev), 8)
        .read(0, &mut device);
    Ok(u64::from_ne_bytes(device) == ZERO)
}

/// What `READ_IMPLIES_EXEC` makes of a protection.
fn implied(protection: u32) -> u32 {
    let is_implied = protection & PROT_READ != 0 && prctl::has_personality(READ_IMPLIES_EXEC);
    protection | if is_implied { PROT_EXEC } else { 0 }
}

pub fn mmap(
    start: usize,
    len: usize,
    protection: u32,
    flags: u32,
    fd: i32,
    offset: usize,
) -> Result {
    let replaced = if flags & MAP_FIXED != 0 { len } else { 0 };
    locking::check_unsealed(start, replaced)?;
    space::admit(len, start..start.saturating_add(replaced))?;
    let start = map(start, len, implied(protection), flags, fd, offset)?;
    locking::lock_new(start, len).map(|()| start)
}

fn map(start: usize, len: usize, protection: u32, flags: u32, fd: i32, offset: usize) -> Result {
    if offset % PAGE != 0 {
        return Err(Errno::EINVAL);
    }
    if flags & MAP_FIXED != 0 {
        super::sysv::before_unmap(start, len);
    }
    if flags & MAP_ANONYMOUS == 0 {
        let file = table::get(fd)?;
        if file.flags.get() & O_PATH != 0 {
            return Err(Errno::EBADF);
        }
        // Or the host could pass a library of its own off as /dev/zero.
        platform::check_mappable(&file)?;
        if file.kind == Kind::File {
            return map_file(start, len, protection, flags, &file, offset);
        }
        if !is_zero_device(&file)? {
            return Err(Errno::ENODEV);
        }
        // The host's kernel then keeps it from ever being writable.
        let is_read_only = file.flags.get() & O_ACCMODE != O_RDWR;
        if is_read_only && flags & MAP_TYPE != MAP_PRIVATE && file.local().is_some() {
            return platform::map_file(start, len, protection, flags, &file, offset);
        }
    }
    if flags & MAP_FIXED != 0 {
        touch(start, len);
    }
    if flags & MAP_TYPE != MAP_PRIVATE && platform::SHARES_MEMORY {
        HAS_SHARED_MAPPING.replace(true);
    }
    populating(len, flags, || platform::map(start, len, protection, flags))
}

pub fn munmap(start: usize, len: usize) -> Result {
    locking::check_unsealed(start, len)?;
    super::sysv::before_unmap(start, len);
    touch(start, len);
    space::unmap(start, len)
}

pub fn mprotect(start: usize, len: usize, protection: u32) -> Result {
    locking::check_unsealed(start, len)?;
    touch(start, len);
    // The first stack has its whole size from the start, so nothing grows down.
    limited(platform::protect(
        start,
        len,
        implied(protection) & !PROT_GROWSDOWN,
    ))
}

pub fn mremap(start: usize, len: usize, new_len: usize, flags: u32, to: usize) -> Result {
    locking::check_unsealed(start, len)?;
    if new_len > len {
        space::admit(new_len - len, 0..0)?;
    }
    touch(start, len);
    if flags & MREMAP_FIXED != 0 {
        locking::check_unsealed(to, new_len)?;
        touch(to, new_len);
    }
    limited(space::remap(start, len, new_len, flags, to))
}

pub fn madvise(start: usize, len: usize, advice: u32) -> Result {
    locking::check_advice(start, len, advice)?;
    if matches!(advice, MADV_DONTNEED | MADV_DONTFORK) {
        touch(start, len);
    }
    if matches!(advice, MADV_DONTFORK | MADV_DOFORK) {
        let withhold = |_: &usize| space::withhold(start, len, advice == MADV_DONTFORK);
        return platform::advise(start, len, advice).inspect(withhold);
    }
    platform::slow_memory_call(|| platform::advise(start, len, advice))
}

pub fn msync(start: usize, len: usize, flags: u32) -> Result {
    lock::unlocked(|| platform::write_back(start, len, flags))
}

/// Moves the heap's end if it can, and gives where it is.
pub fn brk(end: usize) -> usize {
    let mut heap = BREAK.borrow_mut();
    let old = heap.end.next_multiple_of(PAGE);
    let moved = match end
        .checked_next_multiple_of(PAGE)
        .filter(|_| end >= heap.start)
    {
        None => false,
        Some(new) if new < old => space::unmap(new, old - new).is_ok(),
        Some(new) if new > old => {
            let (len, flags) = (new - old, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
            space::admit(len, 0..0).is_ok()
                && space::map(old, len, PROT_READ | PROT_WRITE, flags).is_ok()
                && locking::lock_new(old, len).is_ok()
        }
        Some(_) => true,
    };
    if moved {
        heap.end = end;
    }
    heap.end
}
