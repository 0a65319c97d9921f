//! Core files. The host's kernel would write one wherever its settings say, whatever the policy.
//! So it writes none, and the library OS writes `core` in the working directory as the program could.

use alloc::vec::Vec;
use core::ops::Range;

use limen_protocol::{join, request};
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::mappings::{self, Mapping};
use super::{limits, prctl, tracer};
use crate::task::signal::{self, FAULTS, bit};
use crate::task::thread::{self, Thread};
use crate::{PAGE, Result, link, platform, space, user};

/// The signals whose default action leaves a core file.
const DUMPING: u64 = FAULTS | bit(SIGQUIT) | bit(SIGABRT) | bit(SIGXCPU) | bit(SIGXFSZ);

const HEADER_SIZE: usize = 64;
const SEGMENT_SIZE: usize = 56;
/// More segments would take a section header to count.
const MAX_SEGMENTS: usize = 0xfffe;
const PT_LOAD: u32 = 1;
const PT_NOTE: u32 = 4;
const NT_PRSTATUS: u32 = 1;
const NT_PRFPREG: u32 = 2;
const NT_PRPSINFO: u32 = 3;
const NT_AUXV: u32 = 6;

/// One of the program's mappings.
struct Segment {
    range: Range<usize>,
    /// `PF_*`.
    flags: u32,
    /// No file has its bytes, and the program has not asked to leave it out.
    is_dumped: bool,
}

/// Whether the signal's default action would leave a core file now.
pub fn is_wanted(signal: u32) -> bool {
    bit(signal) & DUMPING != 0
        && limits::soft(RLIMIT_CORE) >= PAGE as u64
        && prctl::is_dumpable()
        && platform::CALLS_HOST
}

/// Ends the program as the signal does. The current thread must be outside any call.
#[cold]
pub fn die(signal: u32) -> ! {
    if is_wanted(signal) {
        let mut threads = thread::all();
        // A debugger takes the first for the one that got the signal.
        threads.sort_by_key(|&it| !core::ptr::eq(it, thread::current()));
        thread::current().fs_base.set(crate::cpu::fs_base());
        signal::set_blocked(u64::MAX);
        if thread::end_others().is_err() {
            thread::exit(0);
        }
        if write(signal, &threads).is_ok() {
            let _ = link::call(request::CoreFile {
                pid: 0,
                is_gone: false,
            });
        }
    }
    signal::die(signal)
}

/// Whether a child that this signal has ended has left a core file.
pub fn has_dumped(pid: u32, signal: u32, is_gone: bool) -> bool {
    let pid = pid as i32;
    (1..=64).contains(&signal)
        && bit(signal) & DUMPING != 0
        && link::call(request::CoreFile { pid, is_gone }) == Ok(1)
}

impl From<Mapping<'_>> for Segment {
    fn from(it: Mapping<'_>) -> Self {
        Self {
            // `PF_*` are `PROT_*` from the other end.
            flags: it.protection.reverse_bits() >> 29,
            is_dumped: it.is_shared && it.name.ends_with("(deleted)"),
            range: it.range,
        }
    }
}

fn segments() -> Result<Vec<Segment>> {
    let (text, mut all) = (mappings::read(c"/proc/self/smaps")?, Vec::<Segment>::new());
    for line in text.lines() {
        all.extend(Mapping::parse(line).map(Segment::from));
        let (Some(segment), Some((name, value))) = (all.last_mut(), line.split_once(':')) else {
            continue;
        };
        match name {
            "Anonymous" | "Swap" => segment.is_dumped |= value.trim() != "0 kB",
            "VmFlags" => segment.is_dumped &= !value.contains(" dd"),
            _ => {}
        }
    }
    let mapped = space::mapped();
    let meets = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
    all.retain(|segment| mapped.iter().any(|it| meets(it, &segment.range)));
    all.truncate(MAX_SEGMENTS - 1);
    Ok(all)
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn notes(signal: u32, threads: &[&Thread]) -> Result<Vec<u8>> {
    let mut notes = Vec::new();
    let mut add = |kind: u32, bytes: &[u8]| {
        notes.extend(
            [5, bytes.len() as u32, kind]
                .map(u32::to_ne_bytes)
                .as_flattened(),
        );
        notes.extend(b"CORE\0\0\0\0".iter().chain(bytes));
    };
    for thread in threads {
        // A `struct elf_prstatus`: the signal twice, the thread's id at word 4, and its registers.
        let (mut status, mut floating) = ([0u64; 42], [0u64; 64]);
        (status[0], status[1], status[4]) =
            (signal.into(), join(0, signal), thread.tid.get().into());
        for (set, to) in [
            (NT_PRSTATUS, &mut status[14..41]),
            (NT_PRFPREG, &mut floating),
        ] {
            tracer::store_registers(
                thread,
                set as usize,
                to.as_mut_ptr() as usize,
                size_of_val(to),
            )?;
        }
        add(NT_PRSTATUS, &bytes_of(&status));
        add(NT_PRFPREG, &bytes_of(&floating));
    }
    // A `struct elf_prpsinfo`: the pid, the name, and the start of the command line.
    let (mut process, name) = ([0u8; 136], thread::current().name.get());
    process[24..28].copy_from_slice(&link::pid().to_ne_bytes());
    process[40..56].copy_from_slice(&name);
    process[56..72].copy_from_slice(&name);
    add(NT_PRPSINFO, &process);
    let auxv: Vec<_> = prctl::AUXV.borrow().iter().map(|&it| it as u64).collect();
    add(NT_AUXV, &bytes_of(&auxv));
    Ok(notes)
}

/// All that comes before the memory, in whole pages.
fn head(segments: &[Segment], notes: &[u8]) -> Vec<u8> {
    const IDENTITY: u64 = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    const X86_64_CORE: u32 = (62 << 16) | 4;
    let count = 1 + segments.len();
    let notes_at = HEADER_SIZE + count * SEGMENT_SIZE;
    let memory_at = (notes_at + notes.len()).next_multiple_of(PAGE);
    let sizes = join(0, ((SEGMENT_SIZE << 16) | HEADER_SIZE) as u32);
    let mut words = alloc::vec![
        IDENTITY,
        0,
        join(X86_64_CORE, 1),
        0,
        HEADER_SIZE as u64,
        0,
        sizes,
        count as u64
    ];
    words.extend([PT_NOTE as usize, notes_at, 0, 0, notes.len(), 0, 4].map(|it| it as u64));
    let mut offset = memory_at;
    for Segment {
        range,
        flags,
        is_dumped,
    } in segments
    {
        let stored = if *is_dumped { range.len() } else { 0 };
        words.push(join(PT_LOAD, *flags));
        words.extend([offset, range.start, 0, stored, range.len(), PAGE].map(|it| it as u64));
        offset += stored;
    }
    let mut bytes = [&bytes_of(&words), notes].concat();
    bytes.resize(memory_at, 0);
    bytes
}

fn write(signal: u32, threads: &[&Thread]) -> Result<()> {
    let segments = segments()?;
    let head = head(&segments, &notes(signal, threads)?);
    // As in Linux, an old file is replaced, so that no link is followed.
    let (name, flags) = (c"core".as_ptr() as usize, O_WRONLY | O_CREAT | O_EXCL);
    let _ = super::call(Sysno::unlink, &[name]);
    let fd = super::call(Sysno::open, &[name, flags as usize, 0o600])?;
    let (mut room, mut offset) = (limits::soft(RLIMIT_CORE), 0);
    let dumped = segments
        .into_iter()
        .filter(|it| it.is_dumped)
        .map(|it| it.range);
    let first = head.as_ptr_range();
    let ranges = core::iter::once(first.start as usize..first.end as usize).chain(dumped);
    let mut page = alloc::vec![0u8; PAGE];
    for address in ranges.flat_map(|range| range.step_by(PAGE)) {
        // Zeroes, and what cannot be read, become a hole.
        if user::read_into(address, &mut page).is_ok() && page.iter().any(|&byte| byte != 0) {
            let Some(rest) = room.checked_sub(PAGE as u64) else {
                break;
            };
            room = rest;
            super::call(Sysno::pwrite64, &[fd, page.as_ptr() as usize, PAGE, offset])?;
        }
        offset += PAGE;
    }
    super::call(Sysno::ftruncate, &[fd, offset])?;
    super::call(Sysno::close, &[fd]).map(drop)
}
