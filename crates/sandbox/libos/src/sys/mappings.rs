//! Calls that need to know what is mapped where. Only the host's kernel does, so they read /proc.

use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::ops::Range;

use limen_protocol::{join, split};
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::memory;
use crate::{Errno, PAGE, Result, platform, user};

pub const PROCMAP_QUERY: u32 = 0xc068_6611;
/// Its flags beside the protection.
const QUERY_SHARED: u64 = 8;
const QUERY_OR_NEXT: u64 = 0x10;
const QUERY_FILES: u64 = 0x20;

/// A line of `maps`.
pub struct Mapping<'a> {
    pub range: Range<usize>,
    pub protection: u32,
    pub is_shared: bool,
    offset: usize,
    device: [u32; 2],
    inode: u64,
    pub name: &'a str,
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let hex = |text: &str| usize::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
        let (offset, (major, minor)) = (fields.next()?, fields.next()?.split_once(':')?);
        let has = |letter: char, flag: u32| if access.contains(letter) { flag } else { 0 };
        Some(Self {
            range: hex(start)?..hex(end)?,
            protection: has('r', PROT_READ) | has('w', PROT_WRITE) | has('x', PROT_EXEC),
            is_shared: access.ends_with('s'),
            offset: hex(offset)?,
            device: [hex(major)? as u32, hex(minor)? as u32],
            inode: fields.next()?.parse().ok()?,
            name: fields.next().unwrap_or_default().trim_start(),
        })
    }
}

fn text_of(fd: usize) -> Result<String> {
    let (mut text, mut chunk) = (Vec::new(), alloc::vec![0u8; 16 * PAGE]);
    let (to, room) = (chunk.as_mut_ptr() as usize, chunk.len());
    while let len @ 1.. = super::call(Sysno::pread64, &[fd, to, room, text.len()])? {
        text.extend(&chunk[..len]);
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// The text of a file in /proc.
pub fn read(path: &CStr) -> Result<String> {
    let fd = super::call(Sysno::open, &[path.as_ptr() as usize, O_CLOEXEC as usize])?;
    let text = text_of(fd);
    super::call(Sysno::close, &[fd]).and(text)
}

/// `PROCMAP_QUERY`. It finds no build id.
pub fn query(fd: i32, at: usize) -> Result {
    let path = crate::procfs::path_of(&*crate::files::table::get(fd)?).unwrap_or_default();
    if !path.starts_with(b"/proc/") || !path.ends_with(b"maps") {
        return Err(Errno::ENOTTY);
    }
    let [_, flags, address, .., sizes, name_at, _]: [u64; 13] = user::read(at)?;
    if flags >= 2 * QUERY_FILES {
        return Err(Errno::EINVAL);
    }
    let (text, address) = (text_of(fd as usize)?, address as usize);
    let flags_of =
        |it: &Mapping| u64::from(it.protection) | if it.is_shared { QUERY_SHARED } else { 0 };
    let suits = |it: &Mapping| {
        let is_there =
            address < it.range.end && (it.range.start <= address || flags & QUERY_OR_NEXT != 0);
        is_there
            && flags & (QUERY_OR_NEXT - 1) & !flags_of(it) == 0
            && (flags & QUERY_FILES == 0 || it.inode != 0)
    };
    let found = text
        .lines()
        .filter_map(Mapping::parse)
        .find(suits)
        .ok_or(Errno::ENOENT)?;
    let mut name = [found.name.as_bytes(), b"\0"].concat();
    match split(sizes).0 as usize {
        room if room == 0 || found.name.is_empty() => name.clear(),
        room if room < name.len() => return Err(Errno::ENAMETOOLONG),
        _ => user::write_all(name_at as usize, &name)?,
    }
    let [start, end, page, offset, len] = [
        found.range.start,
        found.range.end,
        PAGE,
        found.offset,
        name.len(),
    ]
    .map(|it| it as u64);
    let device = join(found.device[0], found.device[1]);
    user::write(
        at + 24,
        [
            start,
            end,
            flags_of(&found),
            page,
            offset,
            found.inode,
            device,
            len,
        ],
    )
    .map(|()| 0)
}

/// `remap_file_pages`. The file may be closed or deleted, but `mremap` can copy and extend a
/// shared mapping of it. So that reaches all pages from the lowest one that is mapped.
pub fn remap_file_pages(start: usize, len: usize, protection: u32, page: usize) -> Result {
    let (start, len) = (start & !(PAGE - 1), len & !(PAGE - 1));
    let end = start
        .checked_add(len)
        .filter(|_| len > 0 && protection == 0 && platform::SHARES_MEMORY);
    let (end, offset) = end.zip(page.checked_mul(PAGE)).ok_or(Errno::EINVAL)?;
    let text = read(c"/proc/self/maps")?;
    let all: Vec<_> = text
        .lines()
        .filter_map(Mapping::parse)
        .filter(|it| it.is_shared)
        .collect();
    let target = all
        .iter()
        .find(|it| it.range.contains(&start))
        .ok_or(Errno::EINVAL)?;
    let of_file = || {
        all.iter()
            .filter(|it| (it.device, it.inode) == (target.device, target.inode))
    };
    let extend = |at, it: &Mapping| {
        if it.range.contains(&at) {
            it.range.end
        } else {
            at
        }
    };
    if of_file().fold(start, extend) < end {
        return Err(Errno::EINVAL);
    }
    let lowest = of_file()
        .min_by_key(|it| (it.offset, it.range.len()))
        .unwrap_or(target);
    let Some(skip) = offset.checked_sub(lowest.offset) else {
        super::warn(format_args!(
            "remap_file_pages cannot go below a file's lowest mapped page, and fails with EINVAL"
        ));
        return Err(Errno::EINVAL);
    };
    let copy = |len: usize| memory::mremap(lowest.range.start, 0, len, MREMAP_MAYMOVE, 0);
    if skip > 0 && (start..end).contains(&lowest.range.start) {
        // Later calls must still find that page.
        copy(PAGE)?;
    }
    let whole = copy(skip.checked_add(len).ok_or(Errno::EINVAL)?)?;
    let moved = memory::mprotect(whole + skip, len, target.protection)
        .and_then(|_| memory::mremap(whole + skip, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, start));
    let _ = memory::munmap(whole, if moved.is_ok() { skip } else { skip + len });
    moved.map(|_| 0)
}
