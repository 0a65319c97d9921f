//! Calls that move a file's data or its offset.

use alloc::rc::Rc;

use limen_protocol::call::HERE;
use limen_protocol::contract;
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Kind;
use limen_protocol::request::{self, OtherHandle, Request};
use linux_raw_sys::general::*;

use crate::files::file::{Direction, File};
use crate::files::input::gather;
use crate::files::output::{raise_on_broken_pipe, revoke_credit};
use crate::files::{sharing, table};
use crate::link::{self, Slot};
use crate::task::timer::NEVER;
use crate::task::wait::WaitToken;
use crate::user::{self, Buffers};
use crate::{Errno, Result};

#[inline]
fn offset(at: Option<i64>) -> Result<u64> {
    at.map_or(Ok(HERE), |at| u64::try_from(at).map_err(|_| Errno::EINVAL))
}

/// The offset of `preadv2`, where -1 is none and the high word is unused.
pub fn optional(at: i64, _high: usize) -> Option<i64> {
    (at != -1).then_some(at)
}

#[inline]
pub fn read(fd: i32, to: usize, len: usize, at: Option<i64>) -> Result {
    let at = offset(at)?;
    table::get(fd)?.read(&Buffers::one(to, len)?, at)
}

#[inline]
pub fn write(fd: i32, from: usize, len: usize, at: Option<i64>) -> Result {
    let at = offset(at)?;
    table::get(fd)?.write(&Buffers::one(from, len)?, at)
}

pub fn readv(fd: i32, parts: usize, count: usize, at: Option<i64>, flags: u32) -> Result {
    let (at, file) = (offset(at)?, table::get(fd)?);
    if flags != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    file.read(&Buffers::many(parts, count)?, at)
}

pub fn writev(fd: i32, parts: usize, count: usize, at: Option<i64>, flags: u32) -> Result {
    let (at, file) = (offset(at)?, table::get(fd)?);
    if flags != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    file.write(&Buffers::many(parts, count)?, at)
}

pub fn seek(file: &File, offset: i64, whence: u32) -> Result {
    if let Some(contents) = file.as_virtual() {
        return contents.seek(offset, whence);
    }
    if let Some(local) = file.local() {
        return local.seek(offset, whence);
    }
    let _offset = file.inode().map(|inode| {
        let guard = inode.mutex.lock();
        inode.stop_reading_ahead(file);
        guard
    });
    file.call(request::Seek { offset, whence })
}

pub fn lseek(fd: i32, offset: i64, whence: u32) -> Result {
    seek(&*table::get(fd)?, offset, whence)
}

pub fn getdents64(fd: i32, to: usize, len: u32) -> Result {
    let file = table::get(fd)?;
    if let Some(contents) = file.as_virtual() {
        return contents.list(to, len as usize);
    }
    if let Some(local) = file.local() {
        return local.list(to, len);
    }
    let (mut slot, room) = (Slot::take(), BUFFER.min(len as usize));
    let len = slot.call(file.handle, request::Dirents { room })?;
    let records = slot.get(len);
    link::checked(contract::check_dirents(&records));
    user::write_all(to, &records).map(|()| len)
}

/// Copies through our own memory. An offset's address, if not NULL, stands for the file's own.
fn copy(from: &Rc<File>, from_at: usize, to: &File, to_at: usize, len: usize) -> Result {
    let (source, target) = (
        offset(user::read_optional(from_at)?)?,
        offset(user::read_optional(to_at)?)?,
    );
    from.check(Direction::In)?;
    to.check(Direction::Out)?;
    let len = Buffers::one(0, len).map_err(|_| Errno::EINVAL)?.len();
    if let Some(sent) = from
        .in_kernel()
        .filter(|_| to_at == 0)
        .and_then(|it| it.send_file(to, from_at, len))
    {
        return raise_on_broken_pipe(sent);
    }
    let mut chunk = alloc::vec![0u8; len.min(BUFFER)];
    let copied = gather(len, |done| {
        let after = |at: u64| if at == HERE { at } else { at + done as u64 };
        let start = chunk.as_mut_ptr() as usize;
        let read = from.read(
            &Buffers::one(start, chunk.len().min(len - done))?,
            after(source),
        )?;
        let written = to.write(&Buffers::one(start, read)?, after(target));
        let unwritten = read - written.unwrap_or(0);
        if unwritten > 0 && source == HERE {
            seek(from, -(unwritten as i64), SEEK_CUR)?;
        }
        Ok((written?, unwritten == 0))
    })?;
    user::write_optional(from_at, source.wrapping_add(copied as u64))?;
    user::write_optional(to_at, target.wrapping_add(copied as u64))?;
    Ok(copied)
}

pub fn sendfile(to: i32, from: i32, at: usize, len: usize) -> Result {
    let (from, to) = (table::get(from)?, table::get(to)?);
    if from.is_pollable() || to.flags.get() & O_APPEND != 0 {
        return Err(Errno::EINVAL);
    }
    copy(&from, at, &to, 0, len)
}

pub fn copy_file_range(
    from: i32,
    from_at: usize,
    to: i32,
    to_at: usize,
    len: usize,
    flags: u32,
) -> Result {
    let (from, to) = (table::get(from)?, table::get(to)?);
    if flags != 0 || from.kind != Kind::File || to.kind != Kind::File {
        return Err(Errno::EINVAL);
    }
    if to.flags.get() & O_APPEND != 0 {
        return Err(Errno::EBADF);
    }
    copy(&from, from_at, &to, to_at, len.min(isize::MAX as usize))
}

/// `splice`, or `tee`. `at` has the addresses of the offsets.
pub fn splice(fds: [i32; 2], at: [usize; 2], len: usize, flags: u32, is_tee: bool) -> Result {
    let files @ [from, to] = &[table::get(fds[0])?, table::get(fds[1])?];
    let [source, target] = [
        offset(user::read_optional(at[0])?)?,
        offset(user::read_optional(at[1])?)?,
    ];
    if files
        .iter()
        .any(|it| it.as_virtual().is_some() || it.pair().is_some())
    {
        super::warn(format_args!(
            "the library OS cannot splice its own files, such as an enclave's pipes, so that fails with EINVAL"
        ));
        return Err(Errno::EINVAL);
    }
    // The bytes do not pass through here, so a socket can have no buffers.
    for socket in files.iter().filter(|file| file.kind == Kind::Tcp) {
        let _sharing = sharing::LOCK.lock();
        socket.share()?;
    }
    let len = super::limits::room_in(to, target, len)?;
    let splice = request::Splice {
        to: OtherHandle(to.handle),
        offset: source,
        to_offset: target,
        len,
        flags,
        is_tee,
    };
    let pollable = || files.iter().filter(|file| file.is_pollable());
    let count = loop {
        let (token, are_watched) = (
            WaitToken::take(),
            pollable().all(|file| file.readiness.is_watched.get()),
        );
        pollable().for_each(|file| file.readiness.waiters.join());
        let changing = from.change().or_else(|| to.change());
        let moved = Slot::take().interruptible(true).call(from.handle, splice);
        drop(changing);
        let blocks = || pollable().all(|file| file.current_flags() & O_NONBLOCK == 0);
        if moved != Err(Errno::EAGAIN) || flags & SPLICE_F_NONBLOCK != 0 || !blocks() {
            break raise_on_broken_pipe(moved)?;
        } else if are_watched {
            token.wait(NEVER)?;
        }
        pollable().try_for_each(|file| file.watch())?;
    };
    user::write_optional(at[0], source.wrapping_add(count as u64))?;
    user::write_optional(at[1], target.wrapping_add(count as u64)).map(|()| count)
}

pub fn flush(fd: i32, request: impl Request<Reply = ()>) -> Result {
    table::get(fd)?.call(request).map(|()| 0)
}

pub fn resize(fd: i32, request: impl Request<Reply = ()>) -> Result {
    let file = table::get(fd)?;
    let _changing = file.change();
    // It may use up the room on the disk.
    revoke_credit();
    file.call(request).map(|()| 0)
}
