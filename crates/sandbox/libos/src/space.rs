//! Which addresses are the program's. Every mapping of its passes through here.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{MAP_PRIVATE, MAP_TYPE, MREMAP_DONTUNMAP, RLIMIT_AS};

use crate::lock::Locked;
use crate::{Errno, PAGE, Result, platform, sys};

/// Ends by starts. No two ranges touch.
#[derive(Default)]
pub struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    #[inline]
    pub fn meets(&self, range: Range<usize>) -> bool {
        let last = self.0.range(..range.end).next_back();
        !range.is_empty() && last.is_some_and(|(_, &end)| range.start < end)
    }

    fn contains(&self, address: usize) -> bool {
        let last = self.0.range(..=address).next_back();
        last.is_some_and(|(_, &end)| address < end)
    }

    /// Puts a range in, or takes it out.
    pub fn set(&mut self, range: Range<usize>, is_in: bool) {
        let mut hull = range.clone();
        while let Some((&start, &end)) = self.0.range(..=range.end).next_back() {
            if end < range.start {
                break;
            }
            self.0.remove(&start);
            hull = hull.start.min(start)..hull.end.max(end);
        }
        let parts = match is_in {
            true => [(hull.start, hull.end), (0, 0)],
            false => [(hull.start, range.start), (range.end, hull.end)],
        };
        self.0
            .extend(parts.into_iter().filter(|(start, end)| start < end));
    }
}

const MAPPED: usize = 0;
const SHARED: usize = 1;
/// A child does not get these.
const WITHHELD: usize = 2;

static SETS: Locked<[Ranges; 3]> = Locked::new([const { Ranges::new() }; 3]);

/// It is mapped whole from the start, where Linux's grows.
pub static FIRST_STACK: Locked<Range<usize>> = Locked::new(0..0);
/// What Linux has of a new stack.
const STACK_AT_FIRST: usize = 128 << 10;

pub fn mapped() -> Vec<Range<usize>> {
    let sets = SETS.borrow();
    sets[MAPPED]
        .0
        .iter()
        .map(|(&start, &end)| start..end)
        .collect()
}

/// The same, without the part of the first stack that lies far below this stack pointer.
pub fn in_use(stack_pointer: usize) -> Vec<Range<usize>> {
    let (mut ranges, stack) = (
        Ranges(SETS.borrow()[MAPPED].0.clone()),
        FIRST_STACK.borrow(),
    );
    let top = if stack.contains(&stack_pointer) {
        stack_pointer & !(PAGE - 1)
    } else {
        stack.end
    };
    ranges.set(
        stack.start..top.saturating_sub(STACK_AT_FIRST).max(stack.start),
        false,
    );
    ranges
        .0
        .into_iter()
        .map(|(start, end)| start..end)
        .collect()
}

/// Fails if `len` more bytes would pass `RLIMIT_AS`. What is mapped in `replaced` goes first.
#[inline]
pub fn admit(len: usize, replaced: Range<usize>) -> Result<()> {
    let limit = sys::limits::soft(RLIMIT_AS);
    if limit == u64::MAX {
        return Ok(());
    }
    let overlap =
        |it: &Range<usize>| (it.start.max(replaced.start)..it.end.min(replaced.end)).len();
    let kept: usize = in_use(0).iter().map(|it| it.len() - overlap(it)).sum();
    (kept.saturating_add(len) as u64 <= limit)
        .then_some(())
        .ok_or(Errno::ENOMEM)
}

/// For a range that the platform has accepted.
fn pages(start: usize, len: usize) -> Range<usize> {
    start..start + len.next_multiple_of(PAGE)
}

fn set(start: usize, len: usize, is_in: [bool; 3]) {
    for (ranges, is_in) in SETS.borrow_mut().iter_mut().zip(is_in) {
        ranges.set(pages(start, len), is_in);
    }
}

/// Notes a mapping that the platform has made with these flags.
pub fn note(start: usize, len: usize, flags: u32) {
    set(start, len, [true, flags & MAP_TYPE != MAP_PRIVATE, false]);
}

pub fn map(start: usize, len: usize, protection: u32, flags: u32) -> Result {
    platform::map(start, len, protection, flags).inspect(|&start| note(start, len, flags))
}

pub fn unmap(start: usize, len: usize) -> Result {
    platform::unmap(start, len).inspect(|_| set(start, len, [false; 3]))
}

pub fn remap(start: usize, len: usize, new_len: usize, flags: u32, to: usize) -> Result {
    let to = platform::remap(start, len, new_len, flags, to)?;
    let was_in = SETS.borrow().each_ref().map(|it| it.contains(start));
    if flags & MREMAP_DONTUNMAP == 0 {
        set(start, len, [false; 3]);
    }
    set(to, new_len, was_in);
    Ok(to)
}

/// Notes `MADV_DONTFORK` or `MADV_DOFORK`.
pub fn withhold(start: usize, len: usize, is_withheld: bool) {
    SETS.borrow_mut()[WITHHELD].set(pages(start, len), is_withheld);
}

/// Whether another process may have this memory too.
#[inline]
pub fn is_shared(address: usize) -> bool {
    platform::SHARES_MEMORY && SETS.borrow()[SHARED].contains(address)
}

/// In a child, before the library OS can take the holes for itself.
pub fn after_fork() {
    let withheld = core::mem::take(&mut SETS.borrow_mut()[WITHHELD]);
    for (start, end) in withheld.0 {
        set(start, end - start, [false; 3]);
    }
}

/// Unmaps all of it.
pub fn clear() {
    for (&start, &end) in &SETS.take()[MAPPED].0 {
        let _ = platform::unmap(start, end - start);
    }
}
