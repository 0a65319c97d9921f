//! Turns a `syscall` instruction that keeps trapping into a jump.
//!
//! A jump takes five bytes and `syscall` has two. The other three belong to
//! the following instructions, at which other jumps may aim. But they are also
//! the high bytes of our jump's distance, so we choose them by choosing where
//! the trampoline lies:
//!
//! - Best, they stay as they are, and nothing moves.
//! - Otherwise the instructions move into the trampoline, and each one's first
//!   byte becomes an invalid opcode. Whoever jumps there faults, and is sent on.
//!
//! So no guess about the program's control flow is needed. A page is not
//! executable while it is written, so no processor sees half a change. This is
//! for speed only: the filter is the boundary, and a site that cannot be
//! rewritten goes on trapping.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use limen_protocol::layout::Counter;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use crate::cpu::{Fault, Registers};
use crate::lock::Locked;
use crate::task::thread;
use crate::trampoline::{
    AFTER, INVALID, JUMP, JUMP_LEN, Places, SLOT, assemble, distance, movable,
};
use crate::{PAGE, Result, link, platform, space, user};

/// Traps that cost about as much as a rewrite.
const HOT: u32 = 16;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Places tried for a new page of trampolines, for each way to move instructions.
const ATTEMPTS: usize = 48;
const INVALID_OPCODE_FAULT: usize = 6;
const PAGE_FAULT: usize = 14;
const ON_FETCH: usize = 1 << 4;

struct Site {
    trampoline: usize,
    original: [u8; JUMP_LEN],
    places: Places,
}

struct Rewriter {
    /// Private, read-only mappings of code from files: their ends by their starts.
    code: BTreeMap<usize, usize>,
    traps: BTreeMap<usize, u32>,
    sites: BTreeMap<usize, Site>,
    /// Which slots of each page of trampolines are taken.
    pages: BTreeMap<usize, u64>,
    /// How often a page was briefly not executable.
    changes: u64,
}

static REWRITER: Locked<Rewriter> = Locked::new(Rewriter {
    code: BTreeMap::new(),
    traps: BTreeMap::new(),
    sites: BTreeMap::new(),
    pages: BTreeMap::new(),
    changes: 0,
});

/// What one of the jump's last three bytes may be.
#[derive(Clone, Copy)]
enum Byte {
    Keep(u8),
    Invalid,
    Any,
}

impl Byte {
    fn allows(self, value: u8) -> bool {
        match self {
            Self::Keep(kept) => value == kept,
            Self::Invalid => INVALID.contains(&value),
            Self::Any => true,
        }
    }

    /// Some allowed values. As a distance's top byte, the first free ones lead well away.
    fn choices(self) -> impl Iterator<Item = u8> + Clone {
        let free = matches!(self, Self::Any);
        let wanted = move |&value: &u8| {
            if free {
                value % 32 == 16 || (platform::TRAMPOLINE_REACH.is_some() && value == 0)
            } else {
                self.allows(value)
            }
        };
        (0..=u8::MAX).filter(wanted)
    }
}

impl Rewriter {
    /// The code that `address` is in.
    fn code_at(&self, address: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.code.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    fn poke(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        let (address, bytes) = platform::as_one_store(address, bytes)?;
        let (mut start, mut end) = (address & !(PAGE - 1), address + bytes.len());
        if let Some(code) = self.code_at(address) {
            start = code.start.max(start & !(platform::REWRITTEN_PIECE - 1));
            end = end.max(
                code.end
                    .min(end.next_multiple_of(platform::REWRITTEN_PIECE)),
            );
        }
        self.changes += 1;
        platform::protect(start, end - start, PROT_READ | PROT_WRITE)
            // It may have got part of the way.
            .inspect_err(|_| _ = platform::protect(start, end - start, PROT_READ | PROT_EXEC))?;
        let written = user::write_all(address, &bytes);
        platform::protect(start, end - start, PROT_READ | PROT_EXEC)
            .expect("code cannot run again");
        written
    }

    /// A free slot that `fits`, in a page that we have or in a new one.
    fn find_slot(
        &mut self,
        site: usize,
        tail: [Byte; 3],
        fits: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let from = site + JUMP_LEN;
        let reaches = |slot: usize| {
            let allowed = |bytes: [u8; 4]| {
                tail.iter()
                    .zip(&bytes[1..])
                    .all(|(it, &value)| it.allows(value))
            };
            let is_near = platform::TRAMPOLINE_REACH.is_none_or(|it| slot.wrapping_sub(from) < it);
            is_near && distance(from, slot).is_some_and(allowed) && fits(slot)
        };
        let free = |(&page, &taken): (&usize, &u64)| {
            limen_protocol::bitmap::ones(!taken).map(move |index| page + index as usize * SLOT)
        };
        if let Some(slot) = self.pages.iter().flat_map(free).find(|&slot| reaches(slot)) {
            return Some(slot);
        }
        let [low, middle, top] = tail.map(Byte::choices);
        let pairs = middle.flat_map(|middle| top.clone().map(move |top| (middle, top)));
        let distances = low.flat_map(|low| {
            pairs
                .clone()
                .map(move |(middle, top)| [0, low, middle, top])
        });
        let slots = distances
            .filter_map(|bytes| from.checked_add_signed(i32::from_le_bytes(bytes) as isize));
        let slots = slots
            .map(|slot| slot.next_multiple_of(SLOT))
            .filter(|&slot| reaches(slot));
        let flags = MAP_PRIVATE | MAP_FIXED_NOREPLACE;
        let is_free = |slot: &usize| space::map(slot & !(PAGE - 1), PAGE, PROT_READ, flags).is_ok();
        let slot = slots.take(ATTEMPTS).find(is_free)?;
        self.pages.insert(slot & !(PAGE - 1), 0);
        Some(slot)
    }

    fn rewrite(&mut self, site: usize) -> Option<()> {
        let len = (self.code_at(site)?.end - site).min(JUMP_LEN + 15);
        let bytes = user::read_all::<u8>(site, len).ok()?;
        let original: [u8; JUMP_LEN] = *bytes.first_chunk()?;
        // Sites must not share bytes, moved ones included.
        let mut near = self
            .sites
            .range(site.saturating_sub(JUMP_LEN + 15)..site + JUMP_LEN);
        let shares = |(&other, it): (&usize, &Site)| {
            site < other + JUMP_LEN || it.places.last().is_some_and(|place| site < place.0)
        };
        if original[..2] != SYSCALL || near.any(shares) {
            return None;
        }
        let (mut tail, mut moved) = ([2, 3, 4].map(|at| Byte::Keep(original[at])), Vec::new());
        // The decoder builds its tables at first use, which the best way does without.
        let mut candidates = core::iter::once_with(|| movable(site, &bytes[2..])).flatten();
        let trampoline = loop {
            let fits = |slot| assemble(site, &moved, slot, platform::call_entry()).is_some();
            if let Some(slot) = self.find_slot(site, tail, fits) {
                break slot;
            }
            let next = candidates.next()?;
            let bytes = tail.iter_mut().skip(next.address() - site - 2);
            for (index, byte) in bytes.take(next.bytes.len()).enumerate() {
                *byte = if index == 0 { Byte::Invalid } else { Byte::Any };
            }
            moved.push(next);
        };
        let (code, places) = assemble(site, &moved, trampoline, platform::call_entry())?;
        let [a, b, c, d] = distance(site + JUMP_LEN, trampoline)?;
        self.poke(trampoline, &code).ok()?;
        self.poke(site, &[JUMP, a, b, c, d]).ok()?;
        *self.pages.get_mut(&(trampoline & !(PAGE - 1)))? |= 1 << (trampoline % PAGE / SLOT);
        let rewritten = Site {
            trampoline,
            original,
            places,
        };
        self.sites.insert(site, rewritten);
        platform::local().count(Counter::Rewritten);
        Some(())
    }

    /// Puts a site's bytes back. Its trampoline stays, for threads that are in it.
    fn restore(&mut self, site: usize) {
        if let Some(it) = self.sites.remove(&site) {
            let _ = self.poke(site, &it.original);
        }
    }
}

/// Notes a trapped call, and rewrites its site once that is hot.
pub fn trapped(registers: &mut Registers) {
    // Unwinders know a signal's frame by the bytes of this call.
    if registers.rax == Sysno::rt_sigreturn as usize {
        return;
    }
    let (site, mut rewriter) = (registers.rip.wrapping_sub(2), REWRITER.borrow_mut());
    if rewriter.code_at(site).is_none() {
        return;
    }
    let traps = rewriter.traps.entry(site).or_default();
    *traps = traps.saturating_add(1);
    if *traps == HOT {
        rewriter.rewrite(site);
    }
    if let Some(it) = rewriter.sites.get(&site) {
        registers.rip = it.trampoline + AFTER;
    }
}

/// Where to run the program's instruction at `address`, which may have moved.
pub fn relocated(address: usize) -> usize {
    let rewriter = REWRITER.borrow();
    let site = rewriter
        .sites
        .range(address.saturating_sub(JUMP_LEN - 1)..address)
        .next();
    let moved = site
        .and_then(|(_, it)| it.places.split_last())
        .map_or(&[][..], |it| it.1);
    moved
        .iter()
        .find(|place| place.0 == address)
        .map_or(address, |place| place.1)
}

/// The program's own address for one that may be in a trampoline.
pub fn original(address: usize) -> usize {
    let rewriter = REWRITER.borrow();
    if !rewriter.pages.contains_key(&(address & !(PAGE - 1))) {
        return address;
    }
    let mut sites = rewriter.sites.iter();
    sites
        .find(|(_, it)| it.trampoline == address & !(SLOT - 1))
        .map_or(address, |(&site, it)| {
            it.places
                .iter()
                .find(|place| place.1 == address)
                .map_or(site, |place| place.0)
        })
}

/// Whether a fault is our doing. If so, the program can go on with `registers`.
pub fn explains(registers: &mut Registers, fault: &Fault) -> bool {
    if fault.vector == INVALID_OPCODE_FAULT {
        let moved = relocated(registers.rip);
        return core::mem::replace(&mut registers.rip, moved) != moved;
    }
    // The page may have been in the midst of a change. If not, the fault comes again.
    let changes = REWRITER.borrow().changes;
    let could_be = fault.vector == PAGE_FAULT && fault.error & ON_FETCH != 0;
    could_be && thread::current().rewrites_seen.replace(changes) != changes
}

/// Call before the program maps, unmaps, moves or protects a range. Our changes
/// to it are undone, and it is no longer rewritten.
pub fn forget(range: Range<usize>) {
    let rewriter = &mut *REWRITER.borrow_mut();
    let mut overlapping = Vec::new();
    for (&start, &end) in rewriter.code.range(..range.end).rev() {
        if end <= range.start {
            break;
        }
        overlapping.push(start..end);
    }
    if overlapping.is_empty() && rewriter.pages.range(range.clone()).next().is_none() {
        return;
    }
    let concerned = |(&site, it): (&usize, &Site)| {
        let overlaps = site < range.end && site + JUMP_LEN > range.start;
        (overlaps || range.contains(&it.trampoline)).then_some(site)
    };
    for site in rewriter
        .sites
        .iter()
        .filter_map(concerned)
        .collect::<Vec<_>>()
    {
        rewriter.restore(site);
        rewriter.traps.remove(&site);
    }
    rewriter.traps.retain(|site, _| !range.contains(site));
    rewriter.pages.retain(|page, _| !range.contains(page));
    for code in overlapping {
        rewriter.code.remove(&code.start);
        let parts = [(code.start, range.start), (range.end, code.end)];
        rewriter
            .code
            .extend(parts.into_iter().filter(|(start, end)| start < end));
    }
}

/// Says that a range is now a private, read-only mapping of code from a file.
pub fn add_code(range: Range<usize>) {
    if *IS_ALLOWED.borrow() {
        REWRITER.borrow_mut().code.insert(range.start, range.end);
    }
}

/// Whether memory that was written may become code.
static IS_ALLOWED: Locked<bool> = Locked::new(true);

/// Finds out whether calls can be rewritten, and tells the user if not.
pub fn probe() {
    let Ok(page) = platform::map_private(PAGE) else {
        return;
    };
    let is_allowed = platform::protect(page, PAGE, PROT_READ | PROT_EXEC).is_ok();
    let _ = platform::unmap(page, PAGE);
    IS_ALLOWED.replace(is_allowed);
    if !is_allowed {
        let remark = "writable code is forbidden here, so every system call traps, which is slower";
        link::say(limen_protocol::log::REMARK, format_args!("{remark}"));
    }
}

/// Forgets the program, which is gone.
pub fn after_exec() {
    let rewriter = &mut *REWRITER.borrow_mut();
    rewriter.code.clear();
    rewriter.traps.clear();
    rewriter.sites.clear();
    rewriter.pages.clear();
}
