//! Packets with descriptors, between the processes that serve a run.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

/// Room for the four descriptors that a packet may have.
const CONTROL: usize = rustix::cmsg_space!(ScmRights(4));

pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    socketpair(family, SocketType::SEQPACKET, flags, None)
}

/// Gives `EPIPE` once the other end is closed.
pub fn send(
    socket: impl AsFd,
    parts: &[IoSlice],
    fds: &[BorrowedFd],
    flags: SendFlags,
) -> Result<()> {
    let mut room = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::TOOMANYREFS);
    }
    let flags = flags | SendFlags::NOSIGNAL;
    retry_on_intr(|| sendmsg(&socket, parts, &mut control, flags)).map(drop)
}

/// Gives a packet's length and descriptors, or `EPIPE` once the other end is closed.
pub fn receive(
    socket: impl AsFd,
    parts: &mut [IoSliceMut],
    flags: RecvFlags,
) -> Result<(usize, Vec<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); CONTROL];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let len = retry_on_intr(|| recvmsg(&socket, parts, &mut control, flags))?.bytes;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if len == 0 {
        return Err(Errno::PIPE);
    }
    Ok((len, fds))
}
