//! The descriptors and the working directory of another process.
//!
//! Its card says which of the host's descriptors stands behind each. What its delegate holds for
//! it can be counted, but not named.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::procfs::Part;
use limen_protocol::{join, request, split};
use linux_raw_sys::general::O_CLOEXEC;

use super::card::{self, CARD, take_word};
use crate::direct::cwd::Cwd;
use crate::direct::lookup;
use crate::files::file::File;
use crate::link::Slot;
use crate::lock::Locked;
use crate::{Errno, Result};

// A record is a word: one of these kinds, perhaps with `CLOSES`, and above that a number.
const CLOSED: u32 = 0;
/// The number is the host's descriptor.
const LOCAL: u32 = 1;
const REMOTE: u32 = 2;
const REMOTE_SOCKET: u32 = 3;
/// The number is a folder of the map, which all processes share.
const FOLDER: u32 = 4;
/// The descriptor closes on exec.
const CLOSES: u32 = 1 << 8;

static DESCRIPTORS: Locked<Vec<u64>> = Locked::new(Vec::new());
static WORKING_DIRECTORY: Locked<u64> = Locked::new(join(REMOTE, 0));

#[inline]
fn record(file: &File) -> u64 {
    match file.in_kernel() {
        Some(local) => join(LOCAL, local.fd.raw() as u32),
        None if file.is_socket() => join(REMOTE_SOCKET, 0),
        None => join(REMOTE, 0),
    }
}

/// Says what a descriptor is now, and whether it closes on exec.
#[inline]
pub fn set_descriptor(fd: usize, open: Option<(&File, bool)>) {
    let mut records = DESCRIPTORS.borrow_mut();
    if fd >= records.len() {
        let span = &CARD.parts[Part::Descriptors as usize];
        span.set(records.as_ptr() as usize, 0);
        records.resize((fd + 1).next_power_of_two().max(16), CLOSED.into());
        span.set(records.as_ptr() as usize, size_of_val(&records[..]));
    }
    let flag = |closes| if closes { CLOSES.into() } else { 0 };
    records[fd] = open.map_or(CLOSED.into(), |(file, closes)| record(file) | flag(closes));
}

pub fn set_working_directory(cwd: &Cwd) {
    WORKING_DIRECTORY.replace(match cwd {
        Cwd::Node(index) => join(FOLDER, *index as u32),
        Cwd::Local(folder) => record(folder),
        Cwd::First | Cwd::Remote(_) => join(REMOTE, 0),
    });
    let [start, len] = card::extent(WORKING_DIRECTORY.as_ptr());
    CARD.parts[Part::Folder as usize].set(start, len);
}

/// A zombie has none.
fn records(pid: u32, part: Part) -> Result<Vec<u64>> {
    let bytes = match card::read(pid, part) {
        Err(Errno::ESRCH) => Vec::new(),
        bytes => bytes?,
    };
    let mut rest = &bytes[..];
    Ok(core::iter::from_fn(|| take_word(&mut rest)).collect())
}

/// A process's open descriptors, in order.
pub fn descriptors(pid: u32) -> Result<Vec<usize>> {
    let records = records(pid, Part::Descriptors)?.into_iter().enumerate();
    Ok(records
        .filter(|it| it.1 != CLOSED.into())
        .map(|it| it.0)
        .collect())
}

fn ask(pid: u32, fd: u32, wants_info: bool) -> Result<Vec<u8>> {
    let (mut slot, pid) = (Slot::take(), pid as i32);
    let len = slot.call(
        NO_HANDLE,
        request::HeldFile {
            pid,
            fd,
            wants_info,
        },
    )?;
    Ok(slot.get(len))
}

fn find(pid: u32, part: Part, index: usize) -> Result<(u32, u32)> {
    Ok(split(
        records(pid, part)?
            .get(index)
            .copied()
            .unwrap_or(CLOSED.into()),
    ))
}

/// The path of a descriptor, or without one of the working directory.
pub fn path(pid: u32, fd: Option<i32>) -> Result<Vec<u8>> {
    let (kind, number) = match fd {
        Some(fd) => find(pid, Part::Descriptors, fd as usize)?,
        None => find(pid, Part::Folder, 0)?,
    };
    match kind & !CLOSES {
        CLOSED => Err(Errno::ENOENT),
        LOCAL => ask(pid, number, false),
        FOLDER if number as usize == lookup::ROOT => Ok(b"/".into()),
        FOLDER => Ok(lookup::path_of(number as usize)),
        // No socket has this inode number, so nobody takes it for another.
        REMOTE_SOCKET => Ok(b"socket:[0]".into()),
        _ => Err(Errno::EACCES),
    }
}

/// The lines of `fdinfo` that every descriptor has.
pub fn info(pid: u32, fd: i32) -> Result<Vec<u8>> {
    let (kind, number) = find(pid, Part::Descriptors, fd as usize)?;
    let text = match kind & !CLOSES {
        CLOSED => return Err(Errno::ENOENT),
        LOCAL => ask(pid, number, true)?,
        _ => return Err(Errno::EACCES),
    };
    let closes = if kind & CLOSES != 0 { O_CLOEXEC } else { 0 };
    let rewrite = |line: &str| {
        let flags = line.strip_prefix("flags:\t");
        match flags.and_then(|it| u32::from_str_radix(it, 8).ok()) {
            Some(flags) => format!("flags:\t0{:o}\n", flags & !O_CLOEXEC | closes),
            None => format!("{line}\n"),
        }
    };
    let text = String::from_utf8_lossy(&text);
    Ok(text.lines().take(4).map(rewrite).collect::<String>().into())
}
