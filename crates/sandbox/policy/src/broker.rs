//! The channel from a run's delegates to its broker, which is the crate `limen-broker`.
//!
//! All of them share one socket, so a question brings a socket of its own for the answer.
//! No sandbox holds either.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;

use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::denial::{Denial, Process};
use crate::packet::{self, pair};

/// Room for a denial of the longest path, with each of its bytes escaped.
const MAX_MESSAGE: usize = 128 << 10;
/// Room for an answer, which has at most a host's name.
const MAX_REPLY: usize = 1 << 10;

/// A destination that the rules for addresses cannot decide on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Connect {
    pub process: Process,
    pub to: SocketAddr,
    pub is_udp: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// It has no answer.
    Denied(Denial),
    /// The program has ended. The answer comes when its hints are out.
    Report { has_failed: bool },
    /// It comes with the program's socket.
    Connect(Connect),
    /// Which host the socket that comes with it is relayed to.
    Peer,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Use the address as it is.
    Direct,
    /// Use this address in place of the other.
    Via(SocketAddr),
    /// The socket has been connected to the relay.
    Connected,
    /// The address is not granted. It may be that of a host that is, for other ports.
    Denied { host: Option<String> },
    /// The call fails with this error number.
    Failed(i32),
}

struct Channel {
    socket: OwnedFd,
    is_logged: bool,
}

static CHANNEL: OnceLock<Channel> = OnceLock::new();

/// Opens the channel for this process and those that it forks, and gives the broker's end.
pub fn open(is_logged: bool) -> Result<OwnedFd> {
    let (socket, brokers) = pair()?;
    let opened = CHANNEL.set(Channel { socket, is_logged });
    opened.map(|()| brokers).map_err(|_| Errno::BUSY)
}

/// What a delegate must keep open.
pub fn descriptor() -> Option<RawFd> {
    CHANNEL.get().map(|channel| channel.socket.as_raw_fd())
}

/// Whether denials that earn no hint are wanted too.
pub fn is_logged() -> bool {
    CHANNEL.get().is_some_and(|channel| channel.is_logged)
}

fn send(socket: impl AsFd, value: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
    let bytes = serde_json::to_vec(value).map_err(|_| Errno::INVAL)?;
    packet::send(socket, &[IoSlice::new(&bytes)], fds, SendFlags::empty())
}

/// Gives `EPIPE` if the other side has gone, and `EBADMSG` for what cannot be read.
fn take<T: DeserializeOwned>(socket: impl AsFd, buffer: &mut [u8]) -> Result<(T, Vec<OwnedFd>)> {
    let (len, fds) = packet::receive(socket, &mut [IoSliceMut::new(buffer)], RecvFlags::empty())?;
    let value = serde_json::from_slice(&buffer[..len]).map_err(|_| Errno::BADMSG)?;
    Ok((value, fds))
}

/// Waits for the answer. `socket` is the program's, if the message is about one.
pub fn ask(message: &Message, socket: Option<BorrowedFd>) -> Result<Reply> {
    let channel = CHANNEL.get().ok_or(Errno::PIPE)?;
    let (ours, theirs) = pair()?;
    let fds: Vec<_> = [theirs.as_fd()].into_iter().chain(socket).collect();
    send(&channel.socket, message, &fds)?;
    drop(theirs);
    Ok(take(ours, &mut [0; MAX_REPLY])?.0)
}

pub(crate) fn record(denial: Denial) {
    if let Some(channel) = CHANNEL.get() {
        // The broker goes only with the supervisor, and that ends the run.
        _ = send(&channel.socket, &Message::Denied(denial), &[]);
    }
}

/// Returns when all denials so far are in the log and, if the run has failed, on stderr.
pub fn report(has_failed: bool) {
    _ = ask(&Message::Report { has_failed }, None);
}

/// The broker's side: the next message, with the socket for its answer and then the program's.
pub fn receive(channel: impl AsFd, buffer: &mut Vec<u8>) -> Result<(Message, Vec<OwnedFd>)> {
    if buffer.len() < MAX_MESSAGE {
        *buffer = vec![0; MAX_MESSAGE];
    }
    take(channel, buffer)
}

/// The broker's side. Whoever asked may have ended since.
pub fn answer(reply_to: OwnedFd, reply: &Reply) {
    _ = send(reply_to, reply, &[]);
}
