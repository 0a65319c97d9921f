//! The seldom-used calls about files and file systems.

use alloc::vec::Vec;
use core::mem::offset_of;

use limen_protocol::call::HERE;
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Kind;
use limen_protocol::request;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::paths::{self, PathRef};
use super::{io, limits};
use crate::files::file::Direction;
use crate::files::output::raise_on_broken_pipe;
use crate::files::{ready, table};
use crate::link::Slot;
use crate::user::{self, Buffers};
use crate::{Errno, PAGE, Result};

const MAX_HANDLE_SIZE: u32 = 128;
const LAST_ADVICE: u32 = POSIX_FADV_NOREUSE;

pub fn sync() -> Result {
    crate::link::call(request::SyncAll {}).map(|()| 0)
}

pub fn truncate(path: usize, len: u64) -> Result {
    limits::admit_size(Sysno::stat, path, len)?;
    paths::truncate(path, len)
}

pub fn ftruncate(fd: i32, len: u64) -> Result {
    limits::admit_size(Sysno::fstat, fd as usize, len)?;
    io::resize(fd, request::Truncate { len })
}

pub fn fallocate(fd: i32, mode: u32, offset: u64, len: u64) -> Result {
    const KEEP_SIZE: u32 = 1;
    if mode & KEEP_SIZE == 0 {
        limits::admit_size(Sysno::fstat, fd as usize, offset.saturating_add(len))?;
    }
    io::resize(fd, request::Fallocate { mode, offset, len })
}

/// Advice may be ignored.
pub fn fadvise(fd: i32, _offset: i64, len: i64, advice: u32) -> Result {
    PathRef::opened(fd)?;
    if table::get(fd)?.is_pollable() {
        Err(Errno::ESPIPE)
    } else if len < 0 || advice > LAST_ADVICE {
        Err(Errno::EINVAL)
    } else {
        Ok(0)
    }
}

/// So may this.
pub fn readahead(fd: i32) -> Result {
    let file = table::get(fd)?;
    file.check(Direction::In)?;
    (file.kind == Kind::File).then_some(0).ok_or(Errno::EINVAL)
}

/// The bytes are copied, as Linux is free to do. Unlike `write`, it is content with what fits.
pub fn vmsplice(fd: i32, parts: usize, count: usize, flags: u32) -> Result {
    let (pipe, parts) = (table::get(fd)?, Buffers::many(parts, count)?);
    let capacity = super::descriptors::fcntl(fd, F_GETPIPE_SZ, 0).map_err(|_| Errno::EBADF)?;
    let (writes, may_wait) = (
        pipe.check(Direction::Out).is_ok(),
        flags & SPLICE_F_NONBLOCK == 0,
    );
    let awaited = ready::ALWAYS | if writes { POLLOUT } else { POLLIN };
    if !may_wait && ready::events(core::slice::from_ref(&pipe))[0] & awaited == 0 {
        return Err(Errno::EAGAIN);
    }
    if !writes {
        return pipe.read(&parts, HERE);
    }
    if let Some(contents) = pipe.as_virtual() {
        let room = capacity.saturating_sub(contents.unread()? as usize).max(1);
        return pipe.write(&parts.first_bytes(parts.len().min(room)), HERE);
    }
    let (len, offset) = (parts.len().min(BUFFER), HERE);
    raise_on_broken_pipe(pipe.block_on(Direction::Out, may_wait, || {
        let mut slot = pipe.slot();
        parts.share(0, slot.bytes(0, len))?;
        pipe.transfer(&mut slot, request::Write { len, offset })
    }))
}

pub fn cachestat(fd: i32, range: usize, to: usize, flags: u32) -> Result {
    let (file, [offset, len]) = (table::get(fd)?, user::read(range)?);
    if flags != 0 {
        return Err(Errno::EINVAL);
    }
    let mut slot = Slot::take();
    slot.call(file.handle, request::Cachestat { offset, len })?;
    user::deliver(slot.bytes(0, size_of::<cachestat>()), to).map(|()| 0)
}

/// A handle identifies a file. Opening one by it takes a privilege that the sandbox lacks.
pub fn name_to_handle(dir: i32, path: usize, to: usize, mount_at: usize, flags: u32) -> Result {
    let known = AT_EMPTY_PATH | AT_SYMLINK_FOLLOW | AT_HANDLE_FID | AT_HANDLE_CONNECTABLE;
    let conflicts =
        flags & AT_HANDLE_CONNECTABLE != 0 && flags & (AT_HANDLE_FID | AT_EMPTY_PATH) != 0;
    if flags & !known != 0 || conflicts {
        return Err(Errno::EINVAL);
    }
    let (place, mut slot) = (PathRef::at(dir, path, flags & AT_EMPTY_PATH)?, Slot::take());
    let at = flags & !AT_EMPTY_PATH;
    let len = place.call_in(&mut slot, request::NameToHandle { at })?;
    let (mut bytes, room) = (slot.get(len.max(12)), user::read::<u32>(to)?);
    if room > MAX_HANDLE_SIZE {
        return Err(Errno::EINVAL);
    }
    let size = bytes.len() as u32 - 12;
    bytes[4..8].copy_from_slice(&size.to_ne_bytes());
    user::write_all(mount_at, &bytes[..4])?;
    if size > room {
        return user::write(to, size).and(Err(Errno::EOVERFLOW));
    }
    user::write_all(to, &bytes[4..]).map(|()| 0)
}

/// Inode flags and project quotas are out of reach, as on a file system without them.
pub fn file_attributes(dir: i32, path: usize, flags: u32) -> Result {
    let mut words = [0u64; size_of::<stat>() / 8];
    let (dir, to) = (dir as usize, words.as_mut_ptr() as usize);
    super::call(Sysno::newfstatat, &[dir, path, to, flags as usize])?;
    Err(Errno::EOPNOTSUPP)
}

/// It fails as it does for a user without `CAP_SYS_CHROOT`.
pub fn chroot(path: usize) -> Result {
    PathRef::at(AT_FDCWD, path, 0)?.open(O_PATH | O_DIRECTORY, 0)?;
    super::warn(format_args!(
        "chroot is not supported, and fails with EPERM"
    ));
    Err(Errno::EPERM)
}

/// The host's mounts are out of sight, but for those of the root and the working directory.
pub fn ustat(device: u32, to: usize) -> Result {
    for path in [c"/", c"."] {
        let path = path.as_ptr() as usize;
        let mut words = [0u64; size_of::<stat>() / 8];
        super::call(Sysno::stat, &[path, words.as_mut_ptr() as usize])?;
        if words[offset_of!(stat, st_dev) / 8] == device.into() {
            super::call(Sysno::statfs, &[path, words.as_mut_ptr() as usize])?;
            let blocks = words[offset_of!(statfs, f_bfree) / 8] as u32;
            let inodes = words[offset_of!(statfs, f_ffree) / 8];
            return user::write(to, [blocks.into(), inodes, 0, 0]).map(|()| 0);
        }
    }
    Err(Errno::EINVAL)
}

/// It looks up the kinds of file system that /proc/filesystems lists.
pub fn sysfs(option: u32, argument: usize, to: usize) -> Result {
    let list = PathRef::named(AT_FDCWD, b"/proc/filesystems".into(), true)?.open(O_RDONLY, 0)?;
    let mut text = alloc::vec![0u8; PAGE];
    let len = list.read(&Buffers::one(text.as_mut_ptr() as usize, PAGE)?, HERE)?;
    let lines = text[..len].split(|&byte| byte == b'\n');
    let name = |line: &'_ [u8]| Some(line.split(|&byte| byte == b'\t').nth(1)?.to_vec());
    let names: Vec<_> = lines.filter_map(name).collect();
    match option {
        1 => {
            let wanted = user::path(argument)?;
            names
                .iter()
                .position(|it| *it == wanted)
                .ok_or(Errno::EINVAL)
        }
        2 => {
            let name = names.get(argument as u32 as usize).ok_or(Errno::EINVAL)?;
            user::write_all(to, &[name, &b"\0"[..]].concat()).map(|()| 0)
        }
        3 => Ok(names.len()),
        _ => Err(Errno::EINVAL),
    }
}

/// The records of this older call are as long, but have the type at their end and not before the name.
pub fn getdents(fd: i32, to: usize, room: u32) -> Result {
    const LENGTH: usize = core::mem::offset_of!(linux_dirent64, d_reclen);
    const TYPE: usize = core::mem::offset_of!(linux_dirent64, d_type);
    let mut records = alloc::vec![0u8; (room as usize).min(limen_protocol::layout::BUFFER)];
    let len = super::call(
        syscalls::Sysno::getdents64,
        &[fd as usize, records.as_mut_ptr() as usize, records.len()],
    )?;
    let mut rest = &mut records[..len];
    while let Some(&[low, high]) = rest.get(LENGTH..TYPE) {
        let (record, others) = rest.split_at_mut(u16::from_ne_bytes([low, high]).into());
        record[TYPE..].rotate_left(1);
        rest = others;
    }
    user::write_all(to, &records[..len]).map(|()| len)
}
