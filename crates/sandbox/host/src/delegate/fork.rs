//! Making the delegate of a child. As it is a fork of its parent's, offsets, locks,
//! credentials, groups and waiting are all the kernel's own.

use std::collections::HashMap;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::layout::HANDLES;
use limen_protocol::request::Fork;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::handle::Handle;
use super::spill::Spill;
use super::{Parts, Process};
use crate::fault::{Result, fail};
use crate::rpc::{self, Method, SOCKET};
use crate::say::{cause, say};
use crate::spawn::Channels;
use crate::sys::{self, lock, word};
use limen_policy::fs::file::FileRef;
use limen_policy::view::View;

/// What `fork` gives on each side.
pub enum Side {
    Parent(i32),
    /// Nothing of the parent's may be used or dropped any more.
    Child(Arc<Process>),
}

impl Process {
    /// `Op::PrepareFork`.
    pub fn prepare_child(&self) -> Result<()> {
        if self.run.limits.processes.is_some() {
            rpc::call(Method::CheckLimit, &[])?;
        }
        let (channels, borrow) = Channels::new().map_err(|_| Errno::AGAIN)?;
        let theirs = [&channels.file, &channels.wake, &borrow].map(AsFd::as_fd);
        rpc::send_with(&self.fd_sender, &[0], &theirs)?;
        *lock(&self.child_channels) = Some(channels);
        Ok(())
    }

    /// `Op::Fork`, on the first thread.
    pub fn fork(&self, slot: u32, request: Fork) -> Result<Side> {
        let sandbox = request.sandbox;
        let mut bitmap = vec![0; request.bitmap_len.min(HANDLES as usize / 8)];
        self.region.slot(slot).read(0, &mut bitmap);
        self.split(sandbox, &bitmap).or_else(|_| {
            _ = rpc::call(Method::Admit, &[0, word(sandbox)]);
            fail(Errno::AGAIN)
        })
    }

    fn split(&self, sandbox: i32, bitmap: &[u8]) -> Result<Side> {
        let channels = lock(&self.child_channels).take().ok_or(Errno::INVAL)?;
        let is_kept = |number: u32| (bitmap[number as usize / 8] >> (number % 8)) & 1 == 1;
        let copy = |number| {
            Some(
                is_kept(number)
                    .then(|| self.handles.get(number))??
                    .for_child(),
            )
        };
        let mut handles: Vec<_> = (0..).take(8 * bitmap.len()).map(copy).collect();
        let mut cwd = lock(&self.view.cwd).clone();
        let (rpc_socket, event_socket) = (rpc::pair()?, rpc::pair()?);

        let frozen = (self.view.policy.lock_for_fork(), lock(&SOCKET));
        // SAFETY: of what other threads may have locked, the child uses only the allocator,
        // which the C library looks after, and what is frozen here.
        let child = unsafe { libc::fork() };
        drop(frozen);
        if child < 0 {
            return fail(Errno::AGAIN);
        }
        if let Some(pid) = Pid::from_raw(child) {
            drop((rpc_socket.1, event_socket.1));
            let ids = &self.run.ids;
            if sys::group_of(0) == Ok(ids.keeper) {
                _ = sys::set_group(child, ids.group);
            }
            let admit = |pidfd: OwnedFd| {
                let fds = [&rpc_socket.0, &event_socket.0, &pidfd].map(AsFd::as_fd);
                rpc::call_with(Method::Admit, &[word(child), word(sandbox)], &[], &fds)
            };
            if let Err(error) = pidfd_open(pid, PidfdFlags::empty()).and_then(admit) {
                drop(rpc_socket.0);
                sys::reap(child, true);
                return fail(error);
            }
            return Ok(Side::Parent(child));
        }

        drop((rpc_socket.0, event_socket.0));
        let own = [
            &channels.file,
            &channels.wake,
            &channels.fd_sender,
            &rpc_socket.1,
            &event_socket.1,
        ];
        self.take_over(own.map(AsRawFd::as_raw_fd).into(), &mut cwd, &mut handles);
        let is_admitted = rpc::receive(&rpc_socket.1, RecvFlags::empty()).is_ok();
        mem::forget(lock(&SOCKET).replace(rpc_socket.1));
        let made = || {
            let policy = Arc::clone(&self.view.policy);
            Process::new(Parts {
                run: Arc::clone(&self.run),
                region: channels.map()?,
                channels,
                view: View::new(policy, cwd, self.run.ids, sandbox)?,
                handles,
                event_socket: event_socket.1,
                has_own_sched_group: self.has_own_sched_group.load(Relaxed),
            })
        };
        match is_admitted.then(made) {
            Some(Ok(process)) => return Ok(Side::Child(process)),
            Some(Err(error)) => say(format_args!("cannot set a delegate up: {}", cause(error))),
            None => {}
        }
        _ = rpc::call(Method::Exiting, &[]);
        sys::exit(crate::OWN_FAILURE)
    }

    /// In the child. The parent's threads are gone but their references are not, so the
    /// descriptors that stay get new owners, and the rest are closed behind the old ones' backs.
    fn take_over(&self, mut keep: Vec<i32>, cwd: &mut FileRef, handles: &mut [Option<Handle>]) {
        let policy = &self.view.policy;
        let held = policy.held().map(|fd| (fd.as_raw_fd(), Arc::clone(fd)));
        let mut owners: HashMap<_, _> = held.collect();
        // SAFETY: the old owner is never dropped.
        let anew = |raw| unsafe { OwnedFd::from_raw_fd(raw) };
        let mut adopt = |file: &mut FileRef| {
            let raw = file.fd.as_raw_fd();
            let owner = owners.entry(raw).or_insert_with(|| anew(raw).into());
            mem::forget(mem::replace(&mut file.fd, Arc::clone(owner)));
        };
        adopt(cwd);
        for handle in handles.iter_mut().flatten() {
            adopt(&mut handle.file);
            if let Some(spill) = &mut *lock(&handle.spill) {
                let raw = spill.0.as_raw_fd();
                mem::forget(mem::replace(spill, Arc::new(Spill(anew(raw)))));
                keep.push(raw);
            }
        }
        keep.extend(owners.into_keys().chain(policy.descriptors()));
        keep.extend(self.run.engine.descriptor());
        // SAFETY: the others belong to the parent's `Process` and threads, which `Side` rules out.
        unsafe { sys::close_all_but(keep) };
    }
}
