//! The address space. All pages of the heap were added before the start, with every permission
//! and unmeasured. So a page is zeroed before its first use, and a byte for each page says what
//! the program may do with it. The host is asked to enforce that, but nothing relies on it.
//!
//! The program's mappings grow from the bottom, above room for a fixed program and for `brk`.
//! The library OS's own grow from the top. All changes are under the lock, and none allocates.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU64};

use limen_protocol::enclave::{Exit, HEAP, Protected};
use linux_raw_sys::general::*;

use super::entry::leave;
use super::terms::config;
use crate::lock::Locked;
use crate::runtime::{OWN_FAILURE, fatal};
use crate::{Errno, PAGE, Result, user};

// A page's byte.
const PROTECTION: u8 = 7;
const MAPPED: u8 = 8;
/// It counts as zeroes, and becomes so when it is first accessible.
const STALE: u8 = 16;
const FROM_FILE: u8 = 32;
const SHARED: u8 = 64;

const READ_WRITE: u32 = PROT_READ | PROT_WRITE;

const FULL: &str = "the enclave is full; raise --enclave-size (enclave.size in a manifest)";
const OVER_LIMIT: &str = "refused more memory; raise --max-memory (limits.memory in a manifest)";
const UNMAPPABLE: &str = "the host cannot map more of the enclave; see vm.max_map_count";

static CHANGES: AtomicU64 = AtomicU64::new(0);
/// What to tell the user about the last call that has failed.
static SHORTAGE: Locked<Option<&str>> = Locked::new(None);

/// A byte for each page below the heap's end.
#[inline]
fn pages() -> &'static [AtomicU8] {
    let end = config().heap_end as usize;
    // SAFETY: the builder has left that much room there, and `init` has zeroed it.
    unsafe { core::slice::from_raw_parts(end as *const AtomicU8, end / PAGE) }
}

fn states(range: Range<usize>) -> impl Iterator<Item = u8> + Clone {
    pages()[range].iter().map(|page| page.load(Relaxed))
}

fn update(range: Range<usize>, change: impl Fn(u8) -> u8) {
    for page in &pages()[range] {
        page.store(change(page.load(Relaxed)), Relaxed);
    }
}

fn ask_host(range: &Range<usize>, protection: u32) -> Result<()> {
    CHANGES.fetch_add(1, Relaxed);
    // We read the code that faults.
    let read = if protection == 0 { 0 } else { PROT_READ };
    let (start, len) = ((range.start * PAGE) as u64, (range.len() * PAGE) as u64);
    let [outcome, _] = leave(Exit::Protect, [start, len, (protection | read).into()]);
    if outcome == Protected::Done as u64 {
        return Ok(());
    }
    let is_limit = outcome == Protected::OverLimit as u64;
    SHORTAGE.replace(Some(if is_limit { OVER_LIMIT } else { UNMAPPABLE }));
    Err(Errno::ENOMEM)
}

/// The pages must be writable, and be nobody's but the caller's.
fn zero(range: Range<usize>) {
    // SAFETY: they are the heap's or its map's, to which no reference points.
    unsafe { ((range.start * PAGE) as *mut u8).write_bytes(0, range.len() * PAGE) };
}

pub fn init() {
    let first = config().heap_end as usize / PAGE;
    let own = first..first + first.div_ceil(PAGE);
    if ask_host(&own, READ_WRITE).is_err() {
        fatal(OWN_FAILURE, format_args!("{}", shortage().unwrap_or(FULL)));
    }
    zero(own);
}

/// How often the host has been asked for a change.
pub fn changes() -> u64 {
    CHANGES.load(Relaxed)
}

/// What to tell the user, if the heap has had no room since the last call.
pub fn shortage() -> Option<&'static str> {
    SHORTAGE.take()
}

/// Where the heap of `brk` starts.
pub fn break_start() -> usize {
    pages().len() / 32 * PAGE
}

/// The protection of an address, if it is mapped.
#[inline]
pub fn protection(address: usize) -> Option<u32> {
    let state = pages().get(address / PAGE)?.load(Relaxed);
    (state & MAPPED != 0).then_some((state & PROTECTION).into())
}

/// A byte of the program's code, or 0.
pub fn code(address: usize) -> u8 {
    user::read(address).unwrap_or(0)
}

/// The pages of a range that may reach beyond the heap.
fn span(start: usize, len: usize) -> Result<Range<usize>> {
    let (first, count) = (start / PAGE, len.div_ceil(PAGE));
    (start % PAGE == 0)
        .then_some(first..first + count)
        .ok_or(Errno::EINVAL)
}

fn fits(range: &Range<usize>) -> bool {
    range.start >= HEAP / PAGE && range.end <= pages().len()
}

fn is_free(range: &Range<usize>) -> bool {
    fits(range) && states(range.clone()).all(|state| state == 0)
}

/// The pages of a range that must be wholly mapped.
fn mapped(start: usize, len: usize) -> Result<Range<usize>> {
    let range = span(start, len)?;
    if range.is_empty() {
        return Ok(0..0);
    }
    let is_mapped = fits(&range) && states(range.clone()).all(|state| state != 0);
    is_mapped.then_some(range).ok_or(Errno::ENOMEM)
}

/// The page that completes the first run of `count` free ones, in the given order.
fn end_of_run(mut order: impl Iterator<Item = usize>, count: usize) -> Option<usize> {
    let (pages, mut run) = (pages(), 0);
    order.find(|&page| {
        run = if pages[page].load(Relaxed) == 0 {
            run + 1
        } else {
            0
        };
        run == count
    })
}

fn find_room(count: usize, from_top: bool) -> Result<Range<usize>> {
    let (bottom, end) = (HEAP / PAGE, pages().len());
    let upward = |from| Some(end_of_run(from..end, count)? + 1 - count);
    let first = match from_top {
        true => end_of_run((bottom..end).rev(), count),
        false => upward(end / 8).or_else(|| upward(bottom)),
    };
    SHORTAGE.replace(first.is_none().then_some(FULL));
    first.map(|first| first..first + count).ok_or(Errno::ENOMEM)
}

/// Gives mapped pages a protection.
fn apply(range: &Range<usize>, protection: u32) -> Result<()> {
    let set = |protection: u32| {
        if states(range.clone()).any(|state| state & PROTECTION != protection as u8) {
            ask_host(range, protection)?;
            update(range.clone(), |state| {
                state & !PROTECTION | protection as u8
            });
        }
        Ok(())
    };
    if protection != 0 && states(range.clone()).any(|state| state & STALE != 0) {
        set(READ_WRITE)?;
        let stale = states(range.clone()).zip(range.clone());
        stale
            .filter(|(state, _)| state & STALE != 0)
            .for_each(|(_, page)| zero(page..page + 1));
        update(range.clone(), |state| state & !STALE);
    }
    set(protection)
}

fn release(range: Range<usize>) {
    // If the host refuses, the pages stay accessible, which only a bug would notice.
    let _ = apply(&range, PROT_NONE);
    update(range, |_| 0);
}

/// Makes pages a new mapping, whatever they were.
fn occupy(range: Range<usize>, protection: u32, marks: u8) -> Result {
    update(range.clone(), |state| {
        state & PROTECTION | MAPPED | STALE | marks
    });
    apply(&range, protection).inspect_err(|_| release(range.clone()))?;
    Ok(range.start * PAGE)
}

/// `mmap` without a file.
pub fn map(start: usize, len: usize, protection: u32, flags: u32) -> Result {
    if len == 0
        || !matches!(
            flags & MAP_TYPE,
            MAP_PRIVATE | MAP_SHARED | MAP_SHARED_VALIDATE
        )
    {
        return Err(Errno::EINVAL);
    }
    let range = if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == 0 {
        let hinted = span(start & !(PAGE - 1), len)?;
        let room = match is_free(&hinted) {
            true => Ok(hinted),
            false => find_room(hinted.len(), false),
        };
        if protection == PROT_NONE && flags & MAP_STACK == 0 {
            // Addresses that are only reserved take room too, but "full" would be the wrong word.
            SHORTAGE.take();
            super::reservations::note(len, flags, room.is_ok());
        }
        room?
    } else {
        let range = Some(span(start, len)?).filter(fits).ok_or(Errno::ENOMEM)?;
        if flags & MAP_FIXED_NOREPLACE != 0 && !is_free(&range) {
            return Err(Errno::EEXIST);
        }
        range
    };
    let marks = if flags & MAP_TYPE == MAP_PRIVATE {
        0
    } else {
        SHARED
    };
    occupy(range, protection & u32::from(PROTECTION), marks)
}

/// New zeroed memory for the library OS.
pub fn map_private(len: usize) -> Result {
    occupy(find_room(len.div_ceil(PAGE), true)?, READ_WRITE, 0)
}

/// Notes that a mapping is a copy of a file.
pub fn mark_as_file(start: usize, len: usize) -> Result<()> {
    mapped(start, len).map(|range| update(range, |state| state | FROM_FILE))
}

/// `munmap`.
pub fn unmap(start: usize, len: usize) -> Result {
    let (range, end) = (span(start, len)?, pages().len());
    if range.is_empty() || range.end > crate::task::handler::USER_END / PAGE {
        return Err(Errno::EINVAL);
    }
    let [first, last] = [range.start, range.end].map(|page| page.clamp(HEAP / PAGE, end));
    release(first..last);
    Ok(0)
}

/// `mprotect`.
pub fn protect(start: usize, len: usize, protection: u32) -> Result {
    if protection & !u32::from(PROTECTION) != 0 {
        return Err(Errno::EINVAL);
    }
    apply(&mapped(start, len)?, protection).map(|()| 0)
}

/// `mremap`. A move is a copy.
pub fn remap(start: usize, len: usize, new_len: usize, flags: u32, to: usize) -> Result {
    let (may_move, is_fixed) = (flags & MREMAP_MAYMOVE != 0, flags & MREMAP_FIXED != 0);
    let is_known = flags & !(MREMAP_MAYMOVE | MREMAP_FIXED) == 0 && (may_move || !is_fixed);
    let wanted = span(if is_fixed { to } else { start }, new_len)?;
    if !is_known || start % PAGE != 0 || len == 0 || new_len == 0 {
        return Err(Errno::EINVAL);
    }
    let old = mapped(start, len).map_err(|_| Errno::EFAULT)?;
    let state = pages()[old.start].load(Relaxed);
    let (protection, marks) = ((state & PROTECTION).into(), state & (FROM_FILE | SHARED));
    if wanted.len() > old.len() && marks & FROM_FILE != 0 {
        // The file is not at hand.
        return Err(Errno::ENOMEM);
    }
    let new = if is_fixed {
        if wanted.start < old.end && old.start < wanted.end {
            return Err(Errno::EINVAL);
        }
        Some(wanted).filter(fits).ok_or(Errno::ENOMEM)?
    } else if wanted.end <= old.end {
        release(wanted.end..old.end);
        return Ok(start);
    } else if is_free(&(old.end..wanted.end)) {
        return occupy(old.end..wanted.end, protection, marks).map(|_| start);
    } else if may_move {
        find_room(wanted.len(), false)?
    } else {
        return Err(Errno::ENOMEM);
    };
    if states(old.clone()).any(|state| state & PROTECTION == 0) {
        apply(&old, PROT_READ)?;
    }
    let to = occupy(new.clone(), READ_WRITE, marks)?;
    let len = old.len().min(new.len()) * PAGE;
    // SAFETY: both ranges are accessible, and they do not overlap.
    unsafe { core::ptr::copy_nonoverlapping(start as *const u8, to as *mut u8, len) };
    release(old);
    apply(&new, protection).map(|()| to)
}

/// `madvise`. Only giving pages up has an effect.
pub fn advise(start: usize, len: usize, advice: u32) -> Result {
    if !matches!(advice, MADV_NORMAL..=MADV_DONTNEED | MADV_FREE..=MADV_POPULATE_WRITE) {
        return Err(Errno::EINVAL);
    }
    let range = mapped(start, len)?;
    let is_shared = |state: u8| state & SHARED != 0;
    let clears = |state| {
        advice
            == if is_shared(state) {
                MADV_REMOVE
            } else {
                MADV_DONTNEED
            }
    };
    if states(range.clone()).any(|state| clears(state) && state & FROM_FILE != 0) {
        // It would bring the file's bytes back.
        return Err(Errno::EINVAL);
    }
    for (state, page) in states(range.clone()).zip(range).filter(|it| clears(it.0)) {
        if u32::from(state) & PROT_WRITE != 0 {
            zero(page..page + 1);
        } else {
            update(page..page + 1, |state| state | STALE);
            apply(&(page..page + 1), (state & PROTECTION).into())?;
        }
    }
    Ok(0)
}

/// `msync`. No mapping has a file to write to.
pub fn write_back(start: usize, len: usize, flags: u32) -> Result {
    let both = MS_SYNC | MS_ASYNC;
    if flags & !(both | MS_INVALIDATE) != 0 || flags & both == both {
        return Err(Errno::EINVAL);
    }
    mapped(start, len).map(|_| 0)
}

/// `mlock2`. Whatever the host pages out is encrypted, which is what programs lock for.
pub fn pin(start: usize, len: usize, flags: u32) -> Result {
    if flags & !MLOCK_ONFAULT != 0 {
        return Err(Errno::EINVAL);
    }
    mapped(start & !(PAGE - 1), len.saturating_add(start % PAGE)).map(|_| 0)
}

/// `munlock`.
pub fn unpin(start: usize, len: usize) -> Result {
    pin(start, len, 0)
}

/// `mincore`.
pub fn residency(start: usize, len: usize, answer: usize) -> Result {
    let mut each = states(mapped(start, len)?).zip(answer..);
    each.try_for_each(|(state, to)| user::write(to, u8::from(state & STALE == 0)))
        .map(|()| 0)
}
