//! How a delegate and the keeper talk.
//!
//! A delegate has a socket to the keeper, on which it asks and waits for the answer. So has the zygote.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use limen_policy::packet;
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags};

use crate::sys::{int, lock};

const WORDS: usize = 10;
/// Room for two socket addresses.
const BYTES: usize = 256;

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
    /// `(sandbox)`, with its gate if it has one: the first sandbox has started. It gets no answer.
    First,
    /// `()`, with the keeper's end of a socket: the asker is about to fork a delegate.
    Admit,
    /// `(sandbox, own pid)`: whom the asker serves. It fails if that process has a delegate.
    Serves,
    /// `(pid)`: gives the sandbox of the delegate with that pid.
    SandboxOf,
    /// `()`: gives 1 if another process may have what the asker has opened.
    SharesFiles,
    /// `(signal)`: sends it to the asker's sandbox.
    Signal,
    /// `()`: a file that could be buffered has been sent over a socket.
    Passed,
    /// `(table, key's length)`, with a key, a value and perhaps a descriptor.
    /// Gives how many things the table had, and 1 if this is a new one.
    Put,
    /// `(table)`, with a key: gives what was put, or `ENOENT`.
    Get,
    /// `(pid, file, descriptor)`, with an [`Inspected`](crate::keeper::Inspected): gives that file of the
    /// process's sandbox, and where its host stack starts.
    Inspect,
    /// `()`, with a socket: a connection to the run's [IPC server](crate::ipc).
    ConnectIpc,
    /// `(fatal signal, failed, six counters)`, with a bitmap of the calls made: its sandbox has ended.
    Exiting,
}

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

/// Sends bytes and up to four descriptors, without waiting.
pub fn send_with(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd]) -> Result<()> {
    packet::send(socket, &[IoSlice::new(bytes)], fds, SendFlags::DONTWAIT)
}

pub fn send(socket: impl AsFd, words: &[u64], bytes: &[u8], fds: &[BorrowedFd]) -> Result<()> {
    let mut packet: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    packet.resize(8 * WORDS, 0);
    packet.extend(bytes);
    send_with(socket, &packet, fds)
}

/// Gives `EPIPE` once the other end is closed.
pub fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<Packet> {
    let (mut words, mut bytes) = ([[0; 8]; WORDS], [0; BYTES]);
    let mut parts = [words.as_flattened_mut(), &mut bytes].map(IoSliceMut::new);
    let (len, fds) = packet::receive(socket, &mut parts, flags)?;
    let len = len.checked_sub(8 * WORDS).ok_or(Errno::PIPE)?;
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
