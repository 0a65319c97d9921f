//! `NETLINK_ROUTE` sockets, and the `ioctl` requests about network interfaces.
//!
//! The program never has a real netlink socket. It has one end of a pair of datagram sockets.
//! What it sends goes to the delegate as a query, and the answer is written to the other end.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::interfaces::{IFREQ, MAX_QUERY, datagrams};
use limen_protocol::request;
use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK};
use linux_raw_sys::ioctl::SIOCGIFCONF;
use linux_raw_sys::net::*;
use syscalls::Sysno;

use super::sockets::{self, store_address};
use crate::files::file::File;
use crate::files::table::{self, Reservation};
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::user::{self, Buffers};
use crate::{Errno, Result};

const NETLINK_ROUTE: i32 = 0;
const NETLINK_ADD_MEMBERSHIP: u32 = 1;

struct Netlink {
    program_end: Weak<File>,
    kernel_end: Rc<File>,
    kind: u32,
    /// Its address, or 0 before it has one.
    port: Cell<u32>,
    has_sent: Cell<bool>,
}

static OPEN: Locked<Vec<Rc<Netlink>>> = Locked::new(Vec::new());

fn find(fd: i32) -> Option<Rc<Netlink>> {
    let file = table::get(fd).ok()?;
    let is_it = |it: &&Rc<Netlink>| core::ptr::eq(it.program_end.as_ptr(), Rc::as_ptr(&file));
    OPEN.borrow().iter().find(is_it).cloned()
}

/// Where to write what a netlink socket is to receive.
pub fn kernel_end(fd: i32) -> Result<Rc<File>> {
    table::get(fd)?.socket()?;
    Ok(find(fd).ok_or(Errno::EINVAL)?.kernel_end.clone())
}

/// `socket`, for any family.
pub fn socket(family: i32, flags: u32, protocol: i32) -> Result {
    if (family as u32, protocol) != (AF_NETLINK, NETLINK_ROUTE) {
        return sockets::socket(family, flags, protocol);
    }
    let kind = flags & !(O_CLOEXEC | O_NONBLOCK);
    if !matches!(kind, SOCK_RAW | SOCK_DGRAM) {
        return Err(Errno::ESOCKTNOSUPPORT);
    }
    let fd = Reservation::lowest()?;
    let [file, kernel_end] =
        sockets::open_pair(AF_UNIX as i32, SOCK_DGRAM | flags & O_NONBLOCK, 0)?;
    OPEN.borrow_mut().push(Rc::new(Netlink {
        program_end: Rc::downgrade(&file),
        kernel_end,
        kind,
        port: Cell::new(0),
        has_sent: Cell::new(false),
    }));
    Ok(fd.open(file, flags & O_CLOEXEC != 0))
}

/// Serves a call that a netlink socket answers differently from the socket that stands for it.
#[inline]
pub fn intercept(call: Sysno, arguments: [usize; 6]) -> Option<Result> {
    if OPEN.borrow().is_empty() {
        return None;
    }
    OPEN.borrow_mut()
        .retain(|it| it.program_end.strong_count() > 0);
    find(arguments[0] as i32)?
        .serve(call, arguments)
        .transpose()
}

/// A `struct sockaddr_nl`.
fn address(port: u32) -> Vec<u8> {
    [AF_NETLINK, port, 0].map(u32::to_ne_bytes).concat()
}

/// The port and the groups of a `struct sockaddr_nl`.
fn read_address(from: usize, len: usize) -> Result<[u32; 2]> {
    match user::read::<[u32; 3]>(from)? {
        [family, port, groups] if family as u16 == AF_NETLINK as u16 && len as i32 >= 12 => {
            Ok([port, groups])
        }
        _ => Err(Errno::EINVAL),
    }
}

/// Only the kernel can be addressed.
fn check_destination(from: usize, len: usize) -> Result<()> {
    match from == 0 || len as i32 == 0 || read_address(from, len)? == [0, 0] {
        true => Ok(()),
        false => Err(Errno::EPERM),
    }
}

impl Netlink {
    /// As in Linux, the first gets the process's id, and later ones get negative numbers.
    fn bind_anywhere(&self) -> u32 {
        if self.port.get() == 0 {
            let is_free = |&port: &u32| OPEN.borrow().iter().all(|it| it.port.get() != port);
            let mut ports = [link::pid()].into_iter().chain((1..-4096i32 as u32).rev());
            self.port.set(ports.find(is_free).unwrap_or(0));
        }
        self.port.get()
    }

    fn bind(&self, [port, groups]: [u32; 2]) -> Result {
        // No change of an interface is ever reported.
        if groups != 0 {
            return Err(Errno::EPERM);
        }
        match self.port.get() {
            own if port == 0 || port == own => _ = self.bind_anywhere(),
            0 if OPEN.borrow().iter().any(|it| it.port.get() == port) => {
                return Err(Errno::EADDRINUSE);
            }
            0 => self.port.set(port),
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }

    fn send(&self, query: &Buffers) -> Result {
        if query.len() > MAX_QUERY {
            return Err(Errno::EMSGSIZE);
        }
        let mut slot = Slot::take();
        query.share(0, slot.bytes(0, query.len()))?;
        let request = request::QueryRoutes {
            len: query.len(),
            port: self.bind_anywhere(),
            is_first: !self.has_sent.replace(true),
        };
        let len = slot.call(NO_HANDLE, request)?;
        let answer = slot.get(len);
        drop(slot);
        for datagram in datagrams(&answer) {
            let bytes = Buffers::one(datagram.as_ptr() as usize, datagram.len())?;
            let sent = self
                .kernel_end
                .send(&bytes, MSG_DONTWAIT, &[], &Default::default());
            sent.map_err(|_| Errno::ENOBUFS)?;
        }
        Ok(query.len())
    }

    /// Gives `None` for a call that needs nothing of its own.
    fn serve(&self, call: Sysno, [fd, b, c, d, e, f]: [usize; 6]) -> Result<Option<usize>> {
        let fd = fd as i32;
        Ok(Some(match call {
            Sysno::bind => self.bind(read_address(b, c)?)?,
            Sysno::connect => check_destination(b, c).and_then(|()| self.bind([0, 0]))?,
            Sysno::getsockname => store_address(&address(self.port.get()), b, c)?,
            Sysno::getpeername => store_address(&address(0), b, c)?,
            Sysno::write => self.send(&Buffers::one(b, c)?)?,
            Sysno::writev => self.send(&Buffers::many(b, c)?)?,
            Sysno::sendto => {
                check_destination(e, f).and_then(|()| self.send(&Buffers::one(b, c)?))?
            }
            Sysno::sendmsg => {
                let [to, to_len, parts, count]: [usize; 4] = user::read(b)?;
                check_destination(to, to_len)
                    .and_then(|()| self.send(&Buffers::many(parts, count)?))?
            }
            Sysno::recvfrom => {
                let len = sockets::recvfrom(fd, b, c, d as u32, 0, 0)?;
                if e != 0 {
                    store_address(&address(0), e, f)?;
                }
                len
            }
            Sysno::recvmsg => {
                let [name, room]: [usize; 2] = user::read(b)?;
                let len = sockets::recvmsg(fd, b, c as u32)?;
                if name != 0 {
                    user::write(b + 8, room as u32)?;
                    store_address(&address(0), name, b + 8)?;
                }
                len
            }
            Sysno::getsockopt
                if b as u32 == SOL_SOCKET && matches!(c as u32, SO_DOMAIN | SO_TYPE) =>
            {
                let value = if c as u32 == SO_DOMAIN {
                    AF_NETLINK
                } else {
                    self.kind
                };
                store_address(&value.to_ne_bytes(), d, e)?
            }
            Sysno::setsockopt if b as u32 == SOL_NETLINK => match c as u32 {
                NETLINK_ADD_MEMBERSHIP => return Err(Errno::EPERM),
                _ => return Err(Errno::ENOPROTOOPT),
            },
            Sysno::sendmmsg | Sysno::shutdown => return Err(Errno::EOPNOTSUPP),
            _ => return Ok(None),
        }))
    }
}

/// An `ioctl` on a socket that is about an interface.
pub fn interface_ioctl(command: u32, argument: usize) -> Result {
    let mut slot = Slot::take();
    if command != SIOCGIFCONF {
        user::share(argument, slot.bytes(0, IFREQ))?;
        slot.call(NO_HANDLE, request::QueryInterface { command })?;
        return user::deliver(slot.bytes(0, IFREQ), argument).map(|()| 0);
    }
    let [room, to]: [usize; 2] = user::read(argument)?;
    let mut len = slot.call(NO_HANDLE, request::QueryInterface { command })?;
    if to != 0 {
        len = len.min((room as i32).max(0) as usize / IFREQ * IFREQ);
        user::deliver(slot.bytes(0, len), to)?;
    }
    user::write(argument, len as u32).map(|()| 0)
}
