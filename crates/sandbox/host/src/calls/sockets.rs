//! Calls that make sockets and move their bytes.

use std::mem;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    AF_INET, AF_INET6, AF_UNIX, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK, SOCK_SEQPACKET,
    SOCK_STREAM,
};
use limen_protocol::bytes::Bytes;
use limen_protocol::call::ADDRESS;
use limen_protocol::control::{CONTROL, CONTROL_AT};
use limen_protocol::reply::{Description, Kind, Opened, Received};
use limen_protocol::request;
use limen_protocol::{size, split};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::getpeername;

use super::Call;
use crate::delegate::handle::{Handle, Socket};
use crate::fault::{Result, fail};
use crate::sys::{self, MSG_FLAGS, fd, lock, output, word};
use limen_policy::net::family;

/// What every socket of ours is made with.
const OURS: i32 = SOCK_CLOEXEC | SOCK_NONBLOCK;
/// The flags that reach the host. `MSG_ZEROCOPY` would have it read a buffer that is reused.
const SEND_FLAGS: i32 = libc::MSG_OOB
    | libc::MSG_DONTROUTE
    | libc::MSG_EOR
    | libc::MSG_CONFIRM
    | libc::MSG_MORE
    | libc::MSG_FASTOPEN;
const RECEIVE_FLAGS: i32 = libc::MSG_OOB | libc::MSG_PEEK | libc::MSG_TRUNC | libc::MSG_ERRQUEUE;

/// What `recvmsg` gave.
#[derive(Default)]
pub struct Message {
    pub whole: u64,
    address_len: usize,
    control_len: usize,
    flags: i32,
}

/// Checks the arguments of `socket`, and gives those for the host.
fn permitted([family, kind, protocol]: [i32; 3]) -> Result<(Socket, [u64; 3])> {
    if kind & !OURS & !0xf != 0 {
        return fail(Errno::INVAL);
    }
    let kind = kind & !OURS;
    match (family, kind, protocol) {
        (AF_INET | AF_INET6, SOCK_STREAM, 0 | libc::IPPROTO_TCP)
        | (AF_INET | AF_INET6, SOCK_DGRAM, 0 | libc::IPPROTO_UDP)
        | (AF_UNIX, SOCK_STREAM | SOCK_DGRAM | SOCK_SEQPACKET, _) => Ok((
            Socket { family, kind },
            [family, kind | OURS, protocol].map(word),
        )),
        (AF_INET | AF_INET6, libc::SOCK_RAW, _) | (libc::AF_NETLINK | libc::AF_PACKET, ..) => {
            fail(Errno::ACCESS)
        }
        (AF_INET | AF_INET6, SOCK_STREAM | SOCK_DGRAM, _) => fail(Errno::PROTONOSUPPORT),
        (AF_INET | AF_INET6 | AF_UNIX, 11.., _) => fail(Errno::INVAL),
        (AF_INET | AF_INET6 | AF_UNIX, ..) => fail(Errno::SOCKTNOSUPPORT),
        _ => fail(Errno::AFNOSUPPORT),
    }
}

fn new_handle(fd: OwnedFd, socket: Socket, kind: i32) -> Result<Handle> {
    let mut flags = OFlags::RDWR;
    flags.set(OFlags::NONBLOCK, kind & SOCK_NONBLOCK != 0);
    Ok(Handle::nameless(fd, flags, Some(socket))?)
}

impl Call<'_> {
    pub(super) fn socket_of(&self) -> Result<Socket> {
        Ok(self.handle()?.socket.ok_or(Errno::NOTSOCK)?)
    }

    pub(super) fn end_buffering(&self) {
        if let Some(stream) = lock(&self.process.buffers).stream(self.request.handle) {
            stream.end_buffering();
        }
    }

    pub(super) fn socket(&self, args: request::Socket) -> Result<Description> {
        let (new, asked) = (args.new, [args.family, args.kind, args.protocol]);
        let (socket, args) = permitted(asked)?;
        // SAFETY: it takes numbers and gives a descriptor.
        let fd = unsafe { sys::open(libc::SYS_socket, args) }?;
        self.install(new, new_handle(fd, socket, asked[1])?)
    }

    pub(super) fn socket_pair(&self, args: request::SocketPair) -> Result<Description> {
        let asked = [args.family, args.kind, args.protocol];
        let (socket, [family, kind, protocol]) = permitted(asked)?;
        let mut fds = [-1; 2];
        // SAFETY: it writes two new descriptors, which are then ours.
        let [first, second] = unsafe {
            sys::call(
                libc::SYS_socketpair,
                [family, kind, protocol, output(&mut fds)],
            )?;
            fds.map(|fd| OwnedFd::from_raw_fd(fd))
        };
        let (first, second) = (
            new_handle(first, socket, args.kind)?,
            new_handle(second, socket, args.kind)?,
        );
        self.install(args.new_peer, second)?;
        self.install(args.new, first)
    }

    /// Puts an address from the kernel into the buffer, and gives its length.
    fn give_address(&self, address: &[u8; ADDRESS], len: usize) -> usize {
        let address = &address[..len.min(ADDRESS)];
        let is_path = family(address) == Some(AF_UNIX) && address.get(2) == Some(&b'/');
        let bound = is_path
            .then(|| self.view().policy.unix.program_address(address))
            .flatten();
        let address = bound.as_deref().unwrap_or(address);
        self.buffer.write(0, address);
        address.len()
    }

    pub(super) fn accept(&self, request::Accept { new }: request::Accept) -> Result<Opened> {
        let (socket, listener) = (self.socket_of()?, self.handle()?);
        let policy = &self.view().policy;
        let is_the_runs =
            listener.is_lent || (listener.is_borrowed && self.process.run.foreign_files.is_some());
        // Between its checks, `listen` may briefly have had another address.
        if is_the_runs
            && socket.family != libc::AF_UNIX
            && !policy.serves(listener)
            && sys::int_option(listener, libc::SO_ACCEPTCONN)? != 0
        {
            return fail(Errno::ACCESS);
        }
        if listener.inherited && !self.on_worker {
            // It may be a blocking one, and someone else may be quicker.
            let is_listening = sys::int_option(listener, libc::SO_ACCEPTCONN)? != 0;
            if is_listening
                && poll(
                    &mut [PollFd::new(listener, PollFlags::IN)],
                    Some(&Timespec::default()),
                )? == 0
            {
                return fail(Errno::AGAIN);
            }
            self.offload_if(true)?;
        }
        let (mut address, mut len) = ([0; ADDRESS], sys::int(ADDRESS as u64));
        let args = [
            fd(listener),
            output(&mut address),
            output(&mut len),
            word(OURS),
        ];
        // SAFETY: it writes `len` and at most that much of the address, and gives a descriptor.
        let mut handle = new_handle(unsafe { sys::open(libc::SYS_accept4, args) }?, socket, 0)?;
        *handle.lingers.get_mut() = listener.lingers.load(Relaxed);
        let description = self.install(new, handle)?;
        let len = self.give_address(&address, len.unsigned_abs() as usize);
        Ok(Opened { description, len })
    }

    pub(super) fn name(&self, request::Name { of_peer }: request::Name) -> Result<usize> {
        let number = if of_peer {
            libc::SYS_getpeername
        } else {
            libc::SYS_getsockname
        };
        let (mut address, mut len) = ([0; ADDRESS], sys::int(ADDRESS as u64));
        // SAFETY: both write `len` and at most that much of the address.
        unsafe {
            sys::call(
                number,
                [fd(self.handle()?), output(&mut address), output(&mut len)],
            )
        }?;
        if of_peer {
            self.show_peer(&mut address)?;
        }
        Ok(self.give_address(&address, len.unsigned_abs() as usize))
    }

    pub(super) fn shutdown(&self, request::Shutdown { mut how }: request::Shutdown) -> Result<()> {
        self.socket_of()?;
        if !(libc::SHUT_RD..=libc::SHUT_RDWR).contains(&how) {
            return fail(Errno::INVAL);
        }
        let mut buffers = lock(&self.process.buffers);
        let spill = self.handle()?.spill().filter(|it| it.holds_output());
        if let (Some(spill), None) = (spill, buffers.stream(self.request.handle)) {
            // Another process's backlog comes first.
            self.offload_if(true)?;
            drop(buffers);
            poll(&mut [PollFd::new(&spill.0, PollFlags::RDHUP)], None)?;
            buffers = lock(&self.process.buffers);
        }
        if let Some(stream) = buffers.stream(self.request.handle) {
            stream.end_buffering();
            stream.shut |= how != libc::SHUT_RD;
            match how {
                _ if stream.backlog.is_empty() => {}
                libc::SHUT_WR => return Ok(()),
                _ => how = libc::SHUT_RD,
            }
        }
        // SAFETY: it takes a number.
        unsafe { self.numeric(libc::SYS_shutdown, [word(how), 0, 0]) }?;
        Ok(())
    }

    pub(super) fn send(&self, args: request::Send) -> Result<usize> {
        let flags = sys::int(args.flags.into());
        let (socket, address) = (self.socket_of()?, self.address(args.address_len)?);
        let is_tcp = socket.kind == SOCK_STREAM && socket.family != AF_UNIX;
        // TCP ignores the address unless the call is to connect too.
        let destination = if address.is_empty() || (is_tcp && flags & libc::MSG_FASTOPEN == 0) {
            Vec::new().into()
        } else {
            self.destination(address)?
        };
        let (flags, to) = match destination.is_reached {
            true => (flags & !libc::MSG_FASTOPEN, &[][..]),
            false => (flags, &destination.address[..]),
        };
        self.send_from(
            self.payload(ADDRESS, args.len),
            flags & SEND_FLAGS,
            to,
            &self
                .outgoing(if is_tcp { 0 } else { args.control_len })?
                .bytes,
        )
        .map(size)
    }

    pub(super) fn send_from(
        &self,
        bytes: Bytes,
        flags: i32,
        to: &[u8],
        control: &[u8],
    ) -> Result<u64> {
        let socket = self.handle()?;
        // Before it finds that there is no destination, the kernel would bind the socket.
        if to.is_empty() && self.is_confined_client()? && getpeername(socket) == Err(Errno::NOTCONN)
        {
            return fail(Errno::DESTADDRREQ);
        }
        if !control.is_empty() {
            // SAFETY: `outgoing` has made them.
            return Ok(unsafe { sys::send_message(socket, bytes, flags, to, control) }?);
        }
        if socket.kind() != Kind::Tcp {
            return Ok(sys::send(socket, bytes, flags, to)?);
        }
        let mut buffers = lock(&self.process.buffers);
        socket.take_deferred()?;
        let Some(stream) = buffers.stream(self.request.handle) else {
            drop(buffers);
            if socket.spill().is_some_and(|spill| spill.holds_output()) {
                return fail(Errno::AGAIN);
            }
            return Ok(sys::send(socket, bytes, flags, to)?);
        };
        if !stream.backlog.is_empty() {
            return fail(if stream.shut {
                Errno::PIPE
            } else {
                Errno::AGAIN
            });
        }
        let sent = sys::send(socket, bytes, flags, to);
        stream.starved |= sent != Ok(bytes.len() as u64);
        Ok(sent?)
    }

    pub(super) fn receive(&self, args: request::Receive) -> Result<Received> {
        let (len, flags, room) = (args.len, sys::int(args.flags.into()), args.control_room);
        let mut control = vec![0; room.min(CONTROL)];
        let len = if room == 0 {
            len
        } else {
            len.min(CONTROL_AT - ADDRESS)
        };
        let (socket, bytes) = (self.socket_of()?, self.payload(ADDRESS, len));
        let mut address = [0; ADDRESS];
        let received =
            self.receive_into(bytes, flags & RECEIVE_FLAGS, &mut address, &mut control)?;
        let control = &mut control[..received.control_len];
        let installed = if control.is_empty() {
            0
        } else {
            self.incoming(control, args.new_handles)?
        };

        if socket.kind == SOCK_DGRAM {
            self.note_sender(&address[..received.address_len.min(ADDRESS)])?;
            self.show_peer(&mut address)?;
        }
        let address_len = self.give_address(&address, received.address_len);
        // With MSG_TRUNC, TCP throws the bytes away.
        let discards =
            socket.kind == SOCK_STREAM && socket.family != AF_UNIX && flags & libc::MSG_TRUNC != 0;
        let message_len = size(received.whole);
        Ok(Received {
            stored: if discards {
                0
            } else {
                message_len.min(bytes.len())
            },
            message_len,
            address_len,
            flags: split(word(received.flags & !libc::MSG_CMSG_CLOEXEC)).0,
            control_len: control.len(),
            installed,
        })
    }

    /// With no room for control messages, the kernel drops any descriptors that were sent.
    pub(super) fn receive_into(
        &self,
        bytes: Bytes,
        flags: i32,
        address: &mut [u8],
        control: &mut [u8],
    ) -> Result<Message> {
        let socket = self.handle()?;
        let is_plain = flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0;
        let is_confined = flags & libc::MSG_ERRQUEUE == 0 && self.is_confined_client()?;
        let is_guarded = is_confined || (is_plain && socket.kind() == Kind::Tcp);
        let mut buffers = is_guarded.then(|| lock(&self.process.buffers));
        if is_confined {
            self.drop_disallowed()?;
        }
        // Another thread may have started to read ahead, and its bytes come first.
        if let Some(stream) = buffers
            .as_mut()
            .and_then(|buffers| buffers.stream(self.request.handle))
        {
            if stream.is_reading_ahead() || stream.unread()? > 0 {
                return fail(Errno::AGAIN);
            }
        }
        if let Some(spill) = socket.spill().filter(|_| is_plain) {
            if let Ok(whole @ 1..) = sys::receive(&spill.0, bytes, flags & libc::MSG_PEEK) {
                return Ok(Message {
                    whole,
                    ..Message::default()
                });
            }
        }
        let mut vector = sys::iovec(bytes);
        // Another process may take the datagram that was checked. So the one that comes stays
        // out of shared memory until its own sender is.
        let (mut held, mut sender) = (Vec::new(), [0; ADDRESS]);
        let address = match is_confined && address.is_empty() {
            true => &mut sender,
            false => address,
        };
        if is_confined {
            held = vec![0u8; bytes.len().min(u16::MAX.into())];
            (vector.iov_base, vector.iov_len) = (held.as_mut_ptr().cast(), held.len());
        }
        // SAFETY: zeroes are an empty message.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut vector, 1);
        if !address.is_empty() {
            message.msg_name = address.as_mut_ptr().cast();
            message.msg_namelen = split(address.len() as u64).0;
        }
        if !control.is_empty() {
            (message.msg_control, message.msg_controllen) =
                (control.as_mut_ptr().cast(), control.len());
        }
        let args = [
            fd(socket),
            output(&mut message),
            word(flags | MSG_FLAGS | libc::MSG_CMSG_CLOEXEC),
        ];
        // SAFETY: the message points to `bytes` or `held`, `address` and `control`, with their sizes.
        let result = unsafe { sys::call(libc::SYS_recvmsg, args) };
        // As in the kernel, input comes before an error, and EPIPE is for writers.
        if matches!(result, Ok(0) | Err(_))
            && socket.deferred().is_some_and(|error| error != Errno::PIPE)
        {
            socket.take_deferred()?;
        }
        if let (true, Ok(whole)) = (is_confined, result) {
            self.check_sender(address)?;
            bytes.write(0, &held[..size(whole).min(held.len())]);
        }
        Ok(Message {
            whole: result?,
            address_len: message.msg_namelen as usize,
            control_len: message.msg_controllen.min(control.len()),
            flags: message.msg_flags,
        })
    }
}
