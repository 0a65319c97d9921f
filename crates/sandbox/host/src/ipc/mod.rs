//! The run's System V objects and POSIX queues, which the keeper holds.
//!
//! A delegate has a connection to the [`Server`] for each call under way. It sends a request and
//! gets one answer. While it waits it may send a single byte, which cancels the call.

mod client;
mod resources;
mod server;

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use limen_ipc::{Call, Caller, MAX_DATA};
use limen_policy::packet;
use rustix::io::Result;
use rustix::net::{RecvFlags, SendFlags};

pub use client::{Pool, call};
pub use server::Server;

/// A caller's further groups give it no permission.
const MAX_GROUPS: usize = 4096;
const MAX_PACKET: usize = Call::SIZE + 4 * (5 + MAX_GROUPS) + MAX_DATA;

/// What follows the call in a request, before its data.
fn encode_caller(caller: &Caller, may_wait: bool) -> Vec<u8> {
    let groups = &caller.groups[..caller.groups.len().min(MAX_GROUPS)];
    let count = u32::try_from(groups.len()).unwrap_or(0);
    let head = [may_wait.into(), caller.pid, caller.uid, caller.gid, count];
    head.iter()
        .chain(groups)
        .flat_map(|it| it.to_ne_bytes())
        .collect()
}

/// The inverse, and the data.
fn decode_caller(mut bytes: &[u8]) -> Option<(Caller, bool, &[u8])> {
    let mut next = || {
        let (number, rest) = bytes.split_first_chunk()?;
        bytes = rest;
        Some(u32::from_ne_bytes(*number))
    };
    let (may_wait, pid, uid, gid, count) = (next()? != 0, next()?, next()?, next()?, next()?);
    let groups = (0..count).map(|_| next()).collect::<Option<_>>()?;
    Some((
        Caller {
            pid,
            uid,
            gid,
            groups,
        },
        may_wait,
        bytes,
    ))
}

fn send(socket: impl AsFd, parts: &[&[u8]], fds: &[BorrowedFd]) -> Result<()> {
    let parts: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
    packet::send(socket, &parts, fds, SendFlags::DONTWAIT)
}

/// Takes a packet into `buffer`. Gives `EPIPE` once the other end is closed.
fn receive(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> Result<(&[u8], Vec<OwnedFd>)> {
    let (len, fds) = packet::receive(socket, &mut [IoSliceMut::new(buffer)], flags)?;
    Ok((&buffer[..len], fds))
}
