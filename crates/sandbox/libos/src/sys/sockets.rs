//! Calls on sockets.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::call::{ADDRESS, NO_HANDLE, OPTION};
use limen_protocol::control::CONTROL;
use limen_protocol::reply::Kind;
use limen_protocol::request::{self, Request};
use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK, UIO_MAXIOV};
use linux_raw_sys::net::*;

use super::ancillary;
use super::descriptors::{create, create_pair};
use crate::files::file::{Direction, File, Handle};
use crate::files::output::{Control, HAS_CONNECTED};
use crate::files::pair;
use crate::files::table::{self, Reservation};
use crate::link::{self, Slot};
use crate::task::time;
use crate::user::{self, Buffers};
use crate::{Errno, Result};

/// The flags that a socket's type may carry.
const MODES: u32 = O_CLOEXEC | O_NONBLOCK;
const MSG_WAITFORONE: u32 = 0x10000;
/// A `struct msghdr`: address, its length, parts, their count, control, its length, flags.
type Header = [usize; 7];
/// A `struct mmsghdr` adds a length to it.
const BATCHED: usize = size_of::<Header>() + 8;

#[inline]
fn socket_of(fd: i32) -> Result<Rc<File>> {
    Some(table::get(fd)?)
        .filter(|file| file.is_socket())
        .ok_or(Errno::ENOTSOCK)
}

fn read_address(from: usize, len: i32) -> Result<Vec<u8>> {
    if len as usize > ADDRESS {
        return Err(Errno::EINVAL);
    }
    user::read_all(from, len as usize)
}

/// Stores as much of an address as `*len_at` has room for, and its whole length there.
pub fn store_address(address: &[u8], to: usize, len_at: usize) -> Result {
    let room = usize::try_from(user::read::<i32>(len_at)?).map_err(|_| Errno::EINVAL)?;
    user::write_all(to, &address[..address.len().min(room)])?;
    user::write(len_at, address.len() as u32).map(|()| 0)
}

pub fn socket(family: i32, flags: u32, protocol: i32) -> Result {
    let kind = (flags & !MODES) as i32;
    let make = |slot: &mut Slot, new| {
        slot.call(
            NO_HANDLE,
            request::Socket {
                new,
                family,
                kind,
                protocol,
            },
        )
    };
    Ok(create(flags, make)?.0)
}

pub fn socketpair(family: i32, flags: u32, protocol: i32, to: usize) -> Result {
    create_pair(to, flags, || {
        let files = open_pair(family, flags, protocol)?;
        pair::adopt(&files, flags & !MODES == SOCK_STREAM).map(|()| files)
    })
}

pub fn open_pair(family: i32, flags: u32, protocol: i32) -> Result<[Rc<File>; 2]> {
    let handles = [Handle::take()?, Handle::take()?];
    let description = link::call(request::SocketPair {
        new: handles[0].as_new(),
        new_peer: handles[1].as_new(),
        family,
        kind: (flags & !MODES) as i32,
        protocol,
    })?;
    Ok(handles.map(|handle| File::new(handle, description, flags)))
}

pub fn listen(fd: i32, backlog: i32) -> Result {
    socket_of(fd)?.call(request::Listen { backlog }).map(|()| 0)
}

pub fn shutdown(fd: i32, how: i32) -> Result {
    socket_of(fd)?.call(request::Shutdown { how }).map(|()| 0)
}

fn call_with_address(socket: &File, address: &[u8], request: impl Request<Reply = ()>) -> Result {
    let mut slot = socket.slot();
    slot.put(0, address);
    slot.call(socket.handle, request).map(|()| 0)
}

pub fn bind(fd: i32, address: usize, len: i32) -> Result {
    let (socket, address) = (socket_of(fd)?, read_address(address, len)?);
    let address_len = address.len();
    call_with_address(&socket, &address, request::Bind { address_len })
}

pub fn connect(fd: i32, address: usize, len: i32) -> Result {
    /// How often a full Unix listener is tried again: no edge tells of its room.
    const RETRY_NS: u64 = 2_000_000;
    let (socket, address) = (socket_of(fd)?, read_address(address, len)?);
    // Its new peer would get only filler.
    if socket.pair().is_some() {
        return Err(Errno::EISCONN);
    }
    if socket.kind == Kind::Tcp {
        HAS_CONNECTED.replace(true);
    }
    let address_len = address.len();
    // What to say if the call may not wait, or not that long.
    let mut unfinished = None;
    let outcome = socket.block_on(Direction::Out, true, || {
        loop {
            match call_with_address(&socket, &address, request::Connect { address_len }) {
                Err(errno @ (Errno::EINPROGRESS | Errno::EALREADY)) => {
                    unfinished.get_or_insert(errno);
                    return Err(Errno::EAGAIN);
                }
                Err(Errno::EISCONN) if unfinished.is_some() => return Ok(0),
                Err(Errno::EAGAIN) if socket.flags.get() & O_NONBLOCK == 0 => {
                    crate::task::wait::pause(time::after(RETRY_NS))?;
                }
                outcome => return outcome,
            }
        }
    });
    outcome.map_err(|errno| {
        unfinished
            .filter(|_| errno == Errno::EAGAIN)
            .unwrap_or(errno)
    })
}

pub fn accept(fd: i32, address: usize, len_at: usize, flags: u32) -> Result {
    if flags & !MODES != 0 {
        return Err(Errno::EINVAL);
    }
    let (listener, fd) = (socket_of(fd)?, Reservation::lowest()?);
    let (socket, peer) = listener.block_on(Direction::In, true, || {
        let (handle, mut slot) = (Handle::take()?, listener.slot());
        let new = handle.as_new();
        let opened = slot.call(listener.handle, request::Accept { new })?;
        Ok((
            File::new(handle, opened.description, flags),
            slot.get(opened.len),
        ))
    })?;
    let (new, old) = (socket.socket()?, listener.socket()?);
    for (own, inherited) in new.timeouts.iter().zip(&old.timeouts) {
        own.set(inherited.get());
    }
    new.is_unbufferable.set(old.is_unbufferable.get());
    new.is_decided.set(old.is_unbufferable.get());
    if address != 0 {
        store_address(&peer, address, len_at)?;
    }
    Ok(fd.open(socket, flags & O_CLOEXEC != 0))
}

pub fn name(fd: i32, address: usize, len_at: usize, of_peer: bool) -> Result {
    let (socket, mut slot) = (socket_of(fd)?, Slot::take());
    let len = slot.call(socket.handle, request::Name { of_peer })?;
    store_address(&slot.get(len), address, len_at)
}

pub fn getsockopt(fd: i32, level: i32, name: i32, to: usize, len_at: usize) -> Result {
    let (socket, mut slot) = (socket_of(fd)?, Slot::take());
    let room = usize::try_from(user::read::<i32>(len_at)?).map_err(|_| Errno::EINVAL)?;
    let room = room.min(OPTION);
    let len = slot.call(socket.handle, request::GetOption { level, name, room })?;
    user::deliver(slot.bytes(0, len), to)?;
    user::write(len_at, len as u32).map(|()| 0)
}

pub fn setsockopt(fd: i32, level: i32, name: i32, from: usize, len: i32) -> Result {
    let socket = socket_of(fd)?;
    let len = usize::try_from(len).map_err(|_| Errno::EINVAL)?.min(OPTION);
    if let Some(done) = socket
        .local()
        .and_then(|it| it.set_option(level as u32, name as u32, from, len))
    {
        return done;
    }
    let mut slot = Slot::take();
    user::share(from, slot.bytes(0, len))?;
    slot.call(socket.handle, request::SetOption { level, name, len })?;
    let timeout = |way: Direction| {
        // Linux takes a negative timeout for the shortest.
        let length = time::from_timeval(user::read(from)?).unwrap_or(1);
        socket.socket()?.timeouts[way as usize].set(length);
        Ok(0)
    };
    match (level as u32, name as u32) {
        (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW) => timeout(Direction::In),
        (SOL_SOCKET, SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW) => timeout(Direction::Out),
        (SOL_SOCKET, SO_RCVLOWAT) => {
            socket.socket()?.is_decided.set(true);
            socket.socket()?.is_unbufferable.set(true);
            Ok(0)
        }
        _ => Ok(0),
    }
}

pub fn sendto(fd: i32, from: usize, len: usize, flags: u32, address: usize, size: i32) -> Result {
    let socket = socket_of(fd)?;
    let address = read_address(address, if address == 0 { 0 } else { size })?;
    socket.send(
        &Buffers::one(from, len)?,
        flags,
        &address,
        &Control::default(),
    )
}

pub fn recvfrom(
    fd: i32,
    to: usize,
    len: usize,
    flags: u32,
    address: usize,
    len_at: usize,
) -> Result {
    let received = socket_of(fd)?.receive(&Buffers::one(to, len)?, flags, 0)?;
    if address != 0 {
        store_address(&received.address, address, len_at)?;
    }
    Ok(received.len)
}

fn parts([_, _, parts, count, ..]: Header) -> Result<Buffers> {
    if count > UIO_MAXIOV as usize {
        return Err(Errno::EMSGSIZE);
    }
    Buffers::many(parts, count)
}

pub fn sendmsg(fd: i32, message: usize, flags: u32) -> Result {
    let socket = socket_of(fd)?;
    let header @ [address, size, _, _, control, control_len, _]: Header = user::read(message)?;
    let control = ancillary::outgoing(control, control_len)?;
    let size = if address == 0 {
        0
    } else {
        (size as i32).min(ADDRESS as i32)
    };
    socket.send(
        &parts(header)?,
        flags,
        &read_address(address, size)?,
        &control,
    )
}

pub fn recvmsg(fd: i32, message: usize, flags: u32) -> Result {
    let (socket, header) = (socket_of(fd)?, user::read::<Header>(message)?);
    let room = if header[4] == 0 {
        0
    } else {
        header[5].min(CONTROL)
    };
    let mut received = socket.receive(&parts(header)?, flags & !MSG_CMSG_CLOEXEC, room)?;
    let control = ancillary::incoming(&mut received, flags & MSG_CMSG_CLOEXEC != 0)?;
    user::write_all(header[4], &control)?;
    received.flags |= flags & MSG_CMSG_CLOEXEC;
    if header[0] != 0 {
        store_address(&received.address, header[0], message + 8)?;
    }
    user::write(message + 40, control.len())?;
    user::write(message + 48, received.flags).map(|()| received.len)
}

/// Does `each` to the messages of a batch, for as long as it gives true and no error.
fn batch(
    messages: usize,
    count: u32,
    mut each: impl FnMut(usize) -> Result<(usize, bool)>,
) -> Result {
    let count = count.min(UIO_MAXIOV) as usize;
    if count == 0 {
        return Ok(0);
    }
    crate::files::input::gather(count, |done| {
        let message = messages.wrapping_add(done * BATCHED);
        let (len, more) = each(message)?;
        user::write(message + size_of::<Header>(), len as u32).map(|()| (1, more))
    })
}

pub fn sendmmsg(fd: i32, messages: usize, count: u32, flags: u32) -> Result {
    batch(messages, count, |message| {
        Ok((sendmsg(fd, message, flags)?, true))
    })
}

pub fn recvmmsg(fd: i32, messages: usize, count: u32, mut flags: u32, timeout: usize) -> Result {
    let deadline = time::deadline(timeout)?;
    batch(messages, count, |message| {
        let len = recvmsg(fd, message, flags & !MSG_WAITFORONE)?;
        if flags & MSG_WAITFORONE != 0 {
            flags |= MSG_DONTWAIT;
        }
        // As in Linux, the timeout is looked at only after a message.
        Ok((len, !time::has_passed(deadline)))
    })
}
