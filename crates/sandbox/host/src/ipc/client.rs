//! A delegate's side.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use limen_ipc::{Call, Caller};
use limen_policy::packet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;

use super::{MAX_PACKET, encode_caller, receive, send};
use crate::rpc::{self, Method};
use crate::sys::now;

/// The most idle connections that a delegate keeps.
const MAX_IDLE: usize = 4;

pub struct Connection {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

/// A delegate's connections that no call is using.
#[derive(Default)]
pub struct Pool(Mutex<Vec<Connection>>);

fn connect() -> Result<Connection> {
    let (socket, theirs) = packet::pair()?;
    rpc::call_with(Method::ConnectIpc, &[], &[], &[theirs.as_fd()])?;
    let buffer = vec![0; MAX_PACKET];
    Ok(Connection { socket, buffer })
}

/// Waits for an answer, until a signal comes or the monotonic clock reaches `deadline`.
fn wait(socket: &OwnedFd, deadline: u64) -> Result<()> {
    const SECOND: i64 = 1_000_000_000;
    let left = i64::try_from(deadline.saturating_sub(now())).ok();
    let timeout = left.map(|left| Timespec {
        tv_sec: left / SECOND,
        tv_nsec: left % SECOND,
    });
    match poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout.as_ref())? {
        0 => Err(Errno::TIMEDOUT),
        _ => Ok(()),
    }
}

/// Makes a call, which may wait only if it has a deadline. Gives its result as a word followed
/// by its data, and its descriptor.
pub fn call(
    pool: &Pool,
    caller: &Caller,
    (call, data): (Call, &[u8]),
    fds: &[BorrowedFd],
    deadline: Option<u64>,
) -> Result<(Vec<u8>, Option<OwnedFd>)> {
    let idle = crate::sys::lock(&pool.0).pop();
    let mut connection = idle.map_or_else(connect, Ok)?;
    let (socket, caller) = (
        &connection.socket,
        encode_caller(caller, deadline.is_some()),
    );
    send(socket, &[call.encode().as_flattened(), &caller, data], fds)?;
    let waited = deadline.map_or(Ok(()), |deadline| wait(socket, deadline));
    if waited.is_err() {
        // The call may have succeeded meanwhile, so its answer still counts.
        send(socket, &[&[0]], &[])?;
    }
    let (answer, mut fds) = receive(socket, &mut connection.buffer, RecvFlags::empty())?;
    let result = i64::from_ne_bytes(*answer.first_chunk().ok_or(Errno::IO)?);
    let outcome = match i32::try_from(result) {
        Ok(error @ ..0) if error == -libc::EINTR => Err(waited.err().unwrap_or(Errno::INTR)),
        Ok(error @ ..0) => Err(Errno::from_raw_os_error(-error)),
        _ => Ok((answer.to_vec(), fds.pop())),
    };
    let mut idle = crate::sys::lock(&pool.0);
    if idle.len() < MAX_IDLE {
        idle.push(connection);
    }
    outcome
}
