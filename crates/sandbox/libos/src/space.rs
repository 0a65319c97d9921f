//! Which addresses are the program's. Every mapping of its passes through here.

use alloc::collections::BTreeMap;
use core::ops::Range;

use linux_raw_sys::general::{MAP_PRIVATE, MAP_TYPE, MREMAP_DONTUNMAP};

use crate::lock::Locked;
use crate::{PAGE, Result, platform};

/// Ends by starts. No two ranges touch.
#[derive(Default)]
struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    fn contains(&self, address: usize) -> bool {
        let last = self.0.range(..=address).next_back();
        last.is_some_and(|(_, &end)| address < end)
    }

    /// Puts a range in, or takes it out.
    fn set(&mut self, range: Range<usize>, is_in: bool) {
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

static SETS: Locked<[Ranges; 3]> = Locked::new([const { Ranges(BTreeMap::new()) }; 3]);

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
