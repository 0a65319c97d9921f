//! This process's [`Card`], and the reading of any process's.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, Release};

use limen_protocol::call::NO_HANDLE;
use limen_protocol::layout::BUFFER;
use limen_protocol::procfs::{Card, Memory, Part, Span, gather};
use limen_protocol::request;

use crate::files::file::File;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::task::signal;
use crate::task::thread::{State, Thread};
use crate::{Errno, Result, platform, user};

/// The most bytes of a part that are taken from the delegate.
const MAX_PART: usize = 8 << 20;

pub static CARD: Card = Card::blank();
/// How many threads wait for the delegate to start, or to answer what no signal can interrupt.
pub static BRIEF_WAITS: Locked<u8> = Locked::new(0);
static LAYOUT: Locked<Layout> = Locked::new(Layout {
    entry: 0,
    stack: 0,
    strings: [0; 3],
});
/// The program's path, where its code is a copy that the host has no name for.
static COPIED_PROGRAM: Locked<Vec<u8>> = Locked::new(Vec::new());

/// [`Part::Layout`].
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// An address in the program's file.
    pub entry: usize,
    /// Its first stack pointer.
    pub stack: usize,
    /// Where the arguments start, where the variables start, and where those end.
    pub strings: [usize; 3],
}

/// One record of [`Part::Threads`].
#[derive(Clone, Copy, Default)]
pub struct ThreadFacts {
    pub tid: u32,
    pub is_blocked: bool,
    pub name: [u8; 16],
    pub cycles: u64,
    pub blocked_signals: u64,
    pub pending_signals: u64,
}

/// Runs a wait that /proc is not to show as sleep: others take sleep to mean that a call has
/// got as far as waiting for them.
#[inline]
pub fn wait_briefly<T>(wait: impl FnOnce() -> T) -> T {
    BRIEF_WAITS.replace_with(|it| it.wrapping_add(1));
    let result = wait();
    BRIEF_WAITS.replace_with(|it| it.wrapping_sub(1));
    result
}

/// Whether a thread of that process is in [`wait_briefly`].
pub fn waits_briefly(pid: u32) -> bool {
    read(pid, Part::Flags).is_ok_and(|flags| flags.get(2).is_some_and(|&count| count != 0))
}

/// The start and the size of a value.
pub fn extent<T>(value: *const T) -> [usize; 2] {
    [value as usize, size_of::<T>()]
}

/// Puts values that never move at the front of a part.
pub fn add(part: Part, extents: &[[usize; 2]]) {
    let first = &CARD.parts[part as usize];
    let spans: &[Span] = Box::leak(extents.iter().map(|_| Span::default()).collect());
    let mut next = first.next.load(Relaxed);
    for (span, &[start, len]) in spans.iter().zip(extents).rev() {
        span.set(start, len);
        span.next.store(next, Relaxed);
        next = core::ptr::from_ref(span) as usize;
    }
    // Release: a reader in another process finds the spans complete.
    first.next.store(next, Release);
}

/// Call once for each thread's memory.
pub fn add_thread(thread: &'static Thread) {
    let [blocked, pending] = signal::extents_of(thread);
    let fields = [
        extent(thread.tid.as_ptr()),
        extent(thread.state.as_ptr()),
        extent(thread.name.as_ptr()),
        extent(thread.cycles.as_ptr()),
        extent(thread.cycles_at_tick.as_ptr()),
        blocked,
        pending,
    ];
    add(Part::Threads, &fields);
}

/// Says whether the card describes this process. Readers wait a while for that.
pub fn set_current(is_current: bool) {
    let owner = if is_current { link::pid() } else { 0 };
    // Release: a reader that finds the pid finds all that was changed before.
    CARD.owner.store(owner as usize, Release);
}

/// Describes a program that has been loaded from `file`.
pub fn set_program(file: &File, layout: Layout, auxv: Range<usize>) {
    let [arguments, environment, end] = layout.strings;
    let set = |part: Part, start, len| CARD.parts[part as usize].set(start, len);
    LAYOUT.replace(layout);
    set(Part::Layout, LAYOUT.as_ptr() as usize, size_of::<Layout>());
    set(Part::Arguments, arguments, environment - arguments);
    set(Part::Environment, environment, end - environment);
    set(Part::Auxv, auxv.start, auxv.len());
    if !platform::SHARES_MEMORY && file.has_host_file() {
        COPIED_PROGRAM.replace(super::text::path_of(file).unwrap_or_default());
    }
}

struct OwnMemory;

impl Memory for OwnMemory {
    fn read(&mut self, address: usize, to: &mut [u8]) -> bool {
        user::read_into(address, to).is_ok()
    }
}

/// A part of a process's card. A zombie has none.
pub fn read(pid: u32, part: Part) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if pid == link::pid() {
        gather(&mut OwnMemory, &raw const CARD as usize, part, &mut bytes).ok_or(Errno::EIO)?;
        return Ok(bytes);
    }
    // An enclave is the only process of its run, whatever its host says.
    if !platform::SHARES_MEMORY {
        return Err(Errno::ESRCH);
    }
    let (mut slot, pid, part) = (Slot::take(), pid as i32, part as usize);
    loop {
        let skip = bytes.len();
        let len = slot.call(NO_HANDLE, request::ReadCard { pid, part, skip })?;
        bytes.extend(slot.get(len));
        if len < BUFFER || bytes.len() >= MAX_PART {
            return Ok(bytes);
        }
    }
}

/// Takes a field off the front of a part.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

pub fn take_word(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_ne_bytes)
}

/// The next record that [`add_thread`] has made, and whether its thread has ended.
fn take_thread(bytes: &mut &[u8]) -> Option<(ThreadFacts, bool)> {
    let (tid, [state]) = (u32::from_ne_bytes(take(bytes)?), take(bytes)?);
    let thread = ThreadFacts {
        tid,
        is_blocked: state != State::Runnable as u8,
        name: take(bytes)?,
        cycles: take_word(bytes)?.max(take_word(bytes)?),
        blocked_signals: take_word(bytes)?,
        pending_signals: take_word(bytes)?,
    };
    Some((thread, state == State::Ended as u8))
}

/// A process's threads in the order of their ids. As in Linux, the first stays when it has ended.
pub fn threads(pid: u32) -> Result<Vec<ThreadFacts>> {
    let bytes = read(pid, Part::Threads)?;
    let mut rest = &bytes[..];
    let mut all: Vec<_> = core::iter::from_fn(|| take_thread(&mut rest)).collect();
    all.retain(|(thread, has_ended)| !has_ended || thread.tid == pid);
    all.sort_unstable_by_key(|&(thread, has_ended)| (thread.tid, has_ended));
    all.dedup_by_key(|it| it.0.tid);
    Ok(all.into_iter().map(|it| it.0).collect())
}

pub fn layout(pid: u32) -> Result<Layout> {
    let bytes = read(pid, Part::Layout)?;
    let mut rest = &bytes[..];
    let mut next = || take_word(&mut rest).unwrap_or(0) as usize;
    Ok(Layout {
        entry: next(),
        stack: next(),
        strings: [next(), next(), next()],
    })
}

/// Where a process's program is now.
pub fn program(pid: u32) -> Result<Vec<u8>> {
    let address = layout(pid)?.entry;
    if !platform::SHARES_MEMORY {
        return Ok(COPIED_PROGRAM.borrow().clone());
    }
    let (mut slot, pid) = (Slot::take(), pid as i32);
    let len = slot.call(NO_HANDLE, request::MappedPath { pid, address })?;
    Ok(slot.get(len))
}
