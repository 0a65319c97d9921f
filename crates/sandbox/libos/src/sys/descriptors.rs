//! Calls that make, copy, tune and close descriptors.

use alloc::rc::Rc;

use limen_protocol::call::{NO_HANDLE, ioctl_sizes};
use limen_protocol::reply::{Description, Kind};
use limen_protocol::request::{self, NewHandle};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{
    FIOASYNC, FIOCLEX, FIONBIO, FIONCLEX, FIONREAD, SIOCGIFMAP, SIOCGIFNAME, TIOCGPTPEER,
};
use syscalls::Sysno;

use super::{descriptor_limit, terminals};
use crate::direct::fd::Fd;
use crate::direct::io::JOB_CONTROL;
use crate::direct::{self, poller, shortcut};
use crate::files::file::{self, File, Handle};
use crate::files::table::{self, Reservation};
use crate::link::{self, Slot};
use crate::{Errno, Result, platform, user};

const CLOSE_RANGE_UNSHARE: u32 = 2;
const CLOSE_RANGE_CLOEXEC: u32 = 4;
const MAX_MEMFD_NAME: usize = 249;

/// Opens a descriptor on what `make` installs under the handle that it is given.
/// Of `flags`, `O_NONBLOCK` and `O_CLOEXEC` count.
pub fn create(
    flags: u32,
    make: impl FnOnce(&mut Slot, NewHandle) -> Result<Description>,
) -> Result<(usize, Rc<File>)> {
    let (fd, handle, mut slot) = (Reservation::lowest()?, Handle::take()?, Slot::take());
    let description = make(&mut slot, handle.as_new())?;
    let file = File::new(handle, description, flags);
    Ok((fd.open(file.clone(), flags & O_CLOEXEC != 0), file))
}

/// As [`create`], for a file that lives here. An idle eventfd gives it a handle, for `fstat` and the like.
pub fn create_placeholder(flags: u32) -> Result<(usize, Rc<File>)> {
    create(flags, |slot, new| {
        let (count, flags) = (0, 0);
        slot.call(NO_HANDLE, request::Eventfd { new, count, flags })
    })
}

/// The reading and the writing end of a new pipe.
pub fn open_pipe(flags: u32) -> Result<[Rc<File>; 2]> {
    if link::is_direct() {
        let (flags, mut fds) = (flags & !O_CLOEXEC, [0u32; 2]);
        // SAFETY: it writes two descriptors. Under the lock, no fork comes before they have an owner.
        unsafe { platform::host_call(Sysno::pipe2, [fds.as_mut_ptr() as usize, flags as usize]) }?;
        let [reader, writer] = fds.map(|fd| Fd::own(fd as usize));
        let reader = File::direct(reader, Kind::Pollable, flags & O_NONBLOCK)?;
        return Ok([
            reader,
            File::direct(writer, Kind::Pollable, flags | O_WRONLY)?,
        ]);
    }
    let (reader, writer) = (Handle::take()?, Handle::take()?);
    let description = link::call(request::Pipe {
        new_reader: reader.as_new(),
        new_writer: writer.as_new(),
        flags,
    })?;
    let writing = Description {
        flags: description.flags & !O_ACCMODE | O_WRONLY,
        ..description
    };
    let files = [
        File::new(reader, description, flags),
        File::new(writer, writing, flags),
    ];
    platform::adopt_pipe(&files, flags)?;
    Ok(files)
}

/// Opens descriptors on the two files that `open` gives, and stores them at `to`.
pub fn create_pair(to: usize, flags: u32, open: impl FnOnce() -> Result<[Rc<File>; 2]>) -> Result {
    let fds = [Reservation::lowest()?, Reservation::lowest()?];
    let files = open()?;
    user::write(to, fds.each_ref().map(Reservation::number))?;
    for (fd, file) in fds.into_iter().zip(files) {
        fd.open(file, flags & O_CLOEXEC != 0);
    }
    Ok(0)
}

pub fn pipe(to: usize, flags: u32) -> Result {
    if flags & !(O_CLOEXEC | O_NONBLOCK | O_DIRECT) != 0 {
        return Err(Errno::EINVAL);
    }
    create_pair(to, flags, || open_pipe(flags))
}

pub fn eventfd(count: u32, flags: u32) -> Result {
    let make = |slot: &mut Slot, new| slot.call(NO_HANDLE, request::Eventfd { new, count, flags });
    let (fd, file) = create(flags, make)?;
    platform::adopt_eventfd(&file, count, flags);
    Ok(fd)
}

pub fn memfd_create(name: usize, flags: u32) -> Result {
    let name = user::string(name, MAX_MEMFD_NAME + 1)?;
    let close = if flags & MFD_CLOEXEC != 0 {
        O_CLOEXEC
    } else {
        0
    };
    let (fd, file) = create(close, |slot, new| {
        slot.put(0, &name);
        let name_len = name.len();
        slot.call(
            NO_HANDLE,
            request::Memfd {
                name_len,
                new,
                flags,
            },
        )
    })?;
    // A seal must fail the very write that it forbids.
    file.expose();
    Ok(fd)
}

pub fn close(fd: i32) -> Result {
    file::close(table::remove(fd).inspect(super::mqueue::before_close)?)
}

pub fn close_range(first: u32, last: u32, flags: u32) -> Result {
    if first > last || flags & !(CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC) != 0 {
        return Err(Errno::EINVAL);
    }
    for fd in first as usize..table::size().min(last as usize + 1) {
        if flags & CLOSE_RANGE_CLOEXEC != 0 {
            let _ = table::close_on_exec(fd as i32, Some(true));
        } else {
            let _ = table::remove(fd as i32).map(file::close);
        }
    }
    Ok(0)
}

pub fn duplicate(fd: i32, least: usize, close_on_exec: bool) -> Result {
    let file = table::get(fd)?;
    Ok(Reservation::from(least)?.open(file, close_on_exec))
}

pub fn dup2(fd: i32, new: i32) -> Result {
    if fd == new {
        table::get(fd).map(|_| new as usize)
    } else {
        dup3(fd, new, 0)
    }
}

pub fn dup3(fd: i32, new: i32, flags: u32) -> Result {
    if fd == new || flags & !O_CLOEXEC != 0 {
        return Err(Errno::EINVAL);
    }
    table::replace(new, table::get(fd)?, flags != 0)?.map(file::close);
    Ok(new as usize)
}

fn lock(file: &File, command: u32, argument: usize) -> Result {
    if let Some(local) = file.local() {
        return local.lock(command, argument);
    }
    let size = size_of::<flock>();
    file.expose();
    let mut slot = Slot::take().interruptible(true);
    user::share(argument, slot.bytes(0, size))?;
    slot.call(file.handle, request::Lock { command })?;
    match (command, file.inode()) {
        (F_GETLK | F_OFD_GETLK, _) => user::deliver(slot.bytes(0, size), argument)?,
        (F_SETLK | F_SETLKW, Some(inode)) => inode.is_locked.set(true),
        _ => {}
    }
    Ok(0)
}

fn set_flags(file: &File, flags: u32) -> Result {
    const ON_HOST: u32 = O_APPEND | O_DIRECT | O_NOATIME;
    if let Some(local) = file.local() {
        let kept = flags & (ON_HOST | O_NONBLOCK);
        shortcut::withdraw(file);
        local.fd.control(F_SETFL, kept)?;
        file.flags
            .set(file.flags.get() & !(ON_HOST | O_NONBLOCK) | kept);
        shortcut::classify(file);
        return set_async(file, flags & FASYNC != 0);
    }
    if (flags ^ file.current_flags()) & ON_HOST != 0 || file.flags.get() & O_PATH != 0 {
        let _changing = file.change();
        file.call(request::Fcntl {
            command: F_SETFL,
            value: flags & ON_HOST,
        })?;
    }
    file.flags
        .set(file.flags.get() & !ON_HOST | flags & ON_HOST);
    set_async(file, flags & FASYNC != 0)?;
    set_nonblocking(file, flags & O_NONBLOCK != 0)
}

fn set_async(file: &File, on: bool) -> Result {
    if on && file.is_pollable() {
        // The first edge tells only of the present state.
        file.watch()?;
        link::sync();
        poller::look();
        file.flags.set(file.flags.get() | FASYNC);
    } else {
        file.flags.set(file.flags.get() & !FASYNC);
    }
    Ok(0)
}

fn set_nonblocking(file: &File, on: bool) -> Result {
    if file.local().is_some() {
        return set_flags(
            file,
            file.current_flags() & !O_NONBLOCK | if on { O_NONBLOCK } else { 0 },
        );
    }
    file.set_nonblocking(on);
    if file.shares_flags.get() {
        file.publish_flags()?;
    }
    Ok(0)
}

pub fn fcntl(fd: i32, command: u32, argument: usize) -> Result {
    let (file, value) = (table::get(fd)?, argument as u32);
    if let (F_GETPIPE_SZ | F_SETPIPE_SZ, Some(contents)) = (command, file.as_virtual()) {
        return contents.pipe_size((command == F_SETPIPE_SZ).then_some(value));
    }
    match command {
        F_DUPFD | F_DUPFD_CLOEXEC if value as usize >= descriptor_limit() => Err(Errno::EINVAL),
        F_DUPFD | F_DUPFD_CLOEXEC => duplicate(fd, value as usize, command == F_DUPFD_CLOEXEC),
        F_GETFD => table::close_on_exec(fd, None).map(usize::from),
        F_SETFD => table::close_on_exec(fd, Some(value & FD_CLOEXEC != 0)).map(|_| 0),
        F_GETFL => Ok(file.current_flags() as usize),
        F_SETFL => set_flags(&file, value),
        F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW => {
            lock(&file, command, argument)
        }
        F_GETPIPE_SZ | F_SETPIPE_SZ | F_GET_SEALS | F_ADD_SEALS | F_CREATED_QUERY => {
            file.call(request::Fcntl { command, value })
        }
        F_GETOWN | F_SETOWN | F_GETOWN_EX | F_SETOWN_EX | F_GETSIG | F_SETSIG => {
            super::notices::fcntl(fd, &file, command, argument)
        }
        F_DUPFD_QUERY => Ok(Rc::ptr_eq(&file, &table::get(value as i32)?).into()),
        F_SETLEASE | F_GETLEASE | F_NOTIFY => super::notices::lease(&file, command, value),
        _ => Err(Errno::EINVAL),
    }
}

pub fn flock(fd: i32, operation: u32) -> Result {
    let file = table::get(fd)?;
    file.expose();
    Slot::take()
        .interruptible(true)
        .call(file.handle, request::Flock { operation })?;
    Ok(0)
}

pub fn ioctl(fd: i32, request: u32, argument: usize) -> Result {
    let file = table::get(fd)?;
    if file.flags.get() & O_PATH != 0 {
        return Err(Errno::EBADF);
    }
    match request {
        FIOCLEX | FIONCLEX => return table::close_on_exec(fd, Some(request == FIOCLEX)).map(|_| 0),
        FIOASYNC => return set_async(&file, user::read::<u32>(argument)? != 0),
        FIONBIO => return set_nonblocking(&file, user::read::<u32>(argument)? != 0),
        super::mappings::PROCMAP_QUERY => return super::mappings::query(fd, argument),
        TIOCGPTPEER => {
            let flags = argument as u32;
            let open =
                |slot: &mut Slot, new| slot.call(file.handle, request::OpenPeer { new, flags });
            let (fd, peer) = create(flags, open)?;
            terminals::note_opened(&peer, flags);
            return Ok(fd);
        }
        SIOCGIFNAME..=SIOCGIFMAP if file.is_socket() => {
            return super::netlink::interface_ioctl(request, argument);
        }
        FIONREAD => {
            if let Some(contents) = file.as_virtual() {
                return user::write(argument, contents.unread()?).map(|()| 0);
            }
        }
        // C libraries ask every file whether it is a terminal.
        _ if file.kind == Kind::File => return Err(Errno::ENOTTY),
        _ if JOB_CONTROL.contains(&request) && platform::CALLS_HOST => {
            return terminals::control(&file, request, argument);
        }
        _ => {}
    }
    if let Some(local) = file
        .in_kernel()
        .filter(|_| crate::direct::io::is_allowed(request))
    {
        return direct::io::ioctl(local.fd.raw(), request, argument);
    }
    if let Some(result) = super::pidfd::ioctl(&file, request, argument) {
        return result;
    }
    let (takes, gives) = ioctl_sizes(request.into()).ok_or(Errno::ENOTTY)?;
    let _offset = file.change();
    if file.reads_ahead() {
        link::sync();
    }
    // Counted before the host is asked, so that no byte counts twice.
    let (unread, mut slot) = (file.unread(), file.slot());
    user::share(argument, slot.bytes(0, takes))?;
    let (command, number) = (request.into(), argument as u64);
    slot.call(file.handle, request::Ioctl { command, number })?;
    let mut answer = slot.get(gives);
    if let (FIONREAD, Some(count)) = (request, answer.first_chunk_mut()) {
        *count = i32::from_ne_bytes(*count)
            .saturating_add(unread as i32)
            .to_ne_bytes();
    }
    user::write_all(argument, &answer).map(|()| 0)
}
