//! How a delegate and the keeper talk.
//!
//! A delegate has two sockets to the keeper. On one it asks, and waits for the
//! answer. On the other it is told of signals and of its sandbox's end.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

use crate::sys::{int, lock};

const WORDS: usize = 10;
/// Room for two socket addresses.
const BYTES: usize = 256;
const DESCRIPTORS: usize = 3;

/// This delegate's socket for asking.
pub static SOCKET: Mutex<Option<OwnedFd>> = Mutex::new(None);

macro_rules! methods {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        /// What a delegate asks. `(a, b)` lists the words that follow. All pids are the host's.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Method { $($(#[$doc])+ $name,)+ }

        impl Method {
            pub const ALL: &[Method] = &[$(Method::$name,)+];
        }
    };
}

methods! {
    /// `(sandbox)`, with its gate if it has one: the first sandbox has started.
    First,
    /// `()`: whether the limit allows another process.
    CheckLimit,
    /// `(pid, sandbox)`, with the keeper's ends of its two sockets and its pidfd: a new
    /// child, whose first answer comes unasked. With no descriptors, its sandbox is killed.
    Admit,
    /// `(pid)`: that child has been waited for. Gives its nanoseconds of CPU, and its KiB
    /// resident at most.
    Reaped,
    /// `()`: gives 1 if another process may have what the asker has opened.
    SharesFiles,
    /// `(target, id, signal, code, value, effective user)`, with a [`Target`].
    Kill,
    /// `(target, id)`: fails with `ESRCH` unless that is, or has, one of the run's processes.
    Exists,
    /// `(present group, new group)`: whether the caller's terminal may be handed over.
    Foreground,
    /// `(real user, saved user)`: they have changed.
    Users,
    /// `(signal)`: stops the sandbox. The first process is answered when it goes on.
    Stop,
    /// `()`: lets the sandbox go on.
    Resume,
    /// `()`: kills the sandbox.
    Abort,
    /// `()`: a file that could be buffered has been sent over a socket.
    Passed,
    /// `(table, key's length)`, with a key, a value and perhaps a descriptor.
    /// Gives how many things the table had, and 1 if this is a new one.
    Put,
    /// `(table)`, with a key: gives what was put, or `ENOENT`.
    Get,
    /// `(pid)`: gives the lowest pid of the run's from that one on, and its sandbox.
    NextProcess,
    /// `(pid, file)`, with an [`Inspected`](crate::keeper::Inspected): gives that file of the
    /// process's sandbox, and where its host stack starts.
    Inspect,
    /// `()`, with a socket: a connection to the run's [IPC server](crate::ipc).
    ConnectIpc,
    /// `(status, signal, failed, six counters)`, with a bitmap of the calls made: the delegate is about to end.
    Exiting,
}

/// Which processes a signal is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Process,
    Group,
    Others,
}

/// The first word of what a delegate is told: a notice for the program follows.
pub const SIGNAL: u64 = 1;
/// A signal that the supervisor got follows.
pub const FORWARDED: u64 = 2;
/// The sandbox has ended. Its wait status follows.
pub const ENDED: u64 = 3;
/// The supervisor is gone.
pub const SUPERVISOR_GONE: u64 = 4;

#[derive(Default)]
pub struct Packet {
    pub words: [u64; WORDS],
    pub bytes: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

impl Packet {
    /// A successful answer, whose first word is 0 in place of an errno.
    pub fn answer(values: &[u64]) -> Self {
        let mut packet = Self::default();
        packet.words[1..=values.len()].copy_from_slice(values);
        packet
    }
}

pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    socketpair(family, SocketType::SEQPACKET, flags, None)
}

/// Sends bytes and up to three descriptors, without waiting.
pub fn send_with(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd]) -> Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags).map(drop)
}

pub fn send(socket: impl AsFd, words: &[u64], bytes: &[u8], fds: &[BorrowedFd]) -> Result<()> {
    let mut packet: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    packet.resize(8 * WORDS, 0);
    packet.extend(bytes);
    send_with(socket, &packet, fds)
}

/// Gives `EPIPE` once the other end is closed.
pub fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<Packet> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let (mut words, mut bytes) = ([[0; 8]; WORDS], [0; BYTES]);
    let mut parts = [words.as_flattened_mut(), &mut bytes].map(IoSliceMut::new);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let len = retry_on_intr(|| recvmsg(&socket, &mut parts, &mut control, flags))?.bytes;
    let len = len.checked_sub(8 * WORDS).ok_or(Errno::PIPE)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok(Packet {
        words: words.map(u64::from_ne_bytes),
        bytes: bytes[..len].into(),
        fds,
    })
}

pub fn call_with(
    method: Method,
    words: &[u64],
    bytes: &[u8],
    fds: &[BorrowedFd],
) -> Result<Packet> {
    let link = lock(&SOCKET);
    let socket = link.as_ref().ok_or(Errno::PIPE)?;
    send(socket, &[&[method as u64], words].concat(), bytes, fds)?;
    let answer = receive(socket, RecvFlags::empty())?;
    match answer.words[0] {
        0 => Ok(answer),
        errno => Err(Errno::from_raw_os_error(int(errno))),
    }
}

/// Gives the answer's first values.
pub fn call(method: Method, words: &[u64]) -> Result<[u64; 3]> {
    let [_, a, b, c, ..] = call_with(method, words, &[], &[])?.words;
    Ok([a, b, c])
}
