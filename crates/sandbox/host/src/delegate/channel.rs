//! The delegate's end of the [channel](limen_protocol::channel): files go to the sandbox for good,
//! and come back for one request.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use limen_protocol::channel::{MAX_DESCRIPTORS, WELCOME, WOKEN};
use limen_protocol::layout::SLOTS;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::Process;
use super::handle::Handle;
use crate::fault::{Result, corrupt};
use crate::rpc;
use crate::spawn::Shared;
use crate::sys::lock;

pub struct Channel {
    socket: OwnedFd,
    /// What wakes a sandbox that sleeps on an epoll set.
    pub wake_sandbox: Option<OwnedFd>,
    /// The region's count of loans when they were last taken.
    seen: AtomicU64,
    /// Held while they are, so that no request is served before its own are in place.
    taking: Mutex<()>,
}

/// Waits for a sandbox's first word on a new channel, and gives the pid that the kernel names.
pub fn sender(socket: &OwnedFd) -> rustix::io::Result<i32> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    retry_on_intr(|| {
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut [0; 4])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    set_socket_passcred(socket, false)?;
    let pid = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmCredentials(sender) => Some(sender.pid.as_raw_nonzero().get()),
        _ => None,
    });
    pid.ok_or(Errno::PIPE)
}

impl Channel {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            wake_sandbox: None,
            seen: AtomicU64::new(0),
            taking: Mutex::new(()),
        }
    }

    /// Sends the first message.
    pub fn welcome(&mut self, shared: &Shared, is_direct: bool) -> rustix::io::Result<()> {
        let (file, wake) = (shared.file.as_fd(), shared.wake.as_fd());
        if !is_direct {
            return self.send(WELCOME, false, &[file, wake]);
        }
        let (set, waker) = (
            epoll::create(CreateFlags::CLOEXEC)?,
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        );
        // Each write is an edge, so it is never read.
        epoll::add(
            &set,
            &waker,
            EventData::new_u64(WOKEN),
            EventFlags::IN | EventFlags::ET,
        )?;
        self.send(WELCOME, false, &[file, wake, waker.as_fd(), set.as_fd()])?;
        self.wake_sandbox = Some(waker);
        Ok(())
    }

    pub fn send(
        &self,
        handle: u32,
        is_terminal: bool,
        fds: &[BorrowedFd],
    ) -> rustix::io::Result<()> {
        let words = [handle, is_terminal.into()].map(u32::to_ne_bytes);
        rpc::send_with(&self.socket, words.as_flattened(), fds).map_err(|error| match error {
            // The sandbox has yet to take some hundreds of others.
            Errno::AGAIN | Errno::TOOMANYREFS => Errno::NFILE,
            error => error,
        })
    }

    /// The next loan: a slot, and the handles with their descriptors.
    fn receive(&self) -> Option<(u32, Vec<(u32, OwnedFd)>)> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let (mut control, mut words) = (
            RecvAncillaryBuffer::new(&mut room),
            [[0; 4]; 1 + MAX_DESCRIPTORS],
        );
        let (parts, flags) = (
            &mut [IoSliceMut::new(words.as_flattened_mut())],
            RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC,
        );
        recvmsg(&self.socket, parts, &mut control, flags)
            .ok()
            .filter(|it| it.bytes > 0)?;
        let [slot, handles @ ..] = words.map(u32::from_ne_bytes);
        let rights = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(rights) => Some(rights),
            _ => None,
        });
        Some((slot, handles.into_iter().zip(rights.flatten()).collect()))
    }
}

impl Process {
    /// Call before serving a request. A file that cannot be taken is missing, which gives `EBADF`.
    #[inline]
    pub fn take_loans(&self) -> Result<()> {
        // The first pairs with the lender's release, the second with that below.
        let count = self.region.loans().load(Acquire);
        if count == self.channel.seen.load(Acquire) || !self.run.is_direct {
            return Ok(());
        }
        let _taking = lock(&self.channel.taking);
        let count = self.region.loans().load(Acquire);
        let due = count
            .wrapping_sub(self.channel.seen.load(Acquire))
            .min(2 * u64::from(SLOTS));
        for (slot, files) in (0..due).map_while(|_| self.channel.receive()) {
            if slot >= SLOTS {
                return corrupt("the slot of a loan", slot);
            }
            let lent = |(number, fd)| {
                Some((
                    number,
                    Handle::lent(fd, &self.view, self.run.foreign_files.as_deref()).ok()?,
                ))
            };
            self.handles.lend(slot, files.into_iter().filter_map(lent));
        }
        // Release: whoever skips the lock on seeing this finds the handles.
        self.channel.seen.store(count, Release);
        Ok(())
    }
}
