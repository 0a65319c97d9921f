//! Making a delegate: as a fork of the zygote, or for a child with remote files, of its parent's.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::{fs, io, mem};

use anyhow::Context;
use limen_policy::fs::file::FileRef;
use limen_policy::ids::{DELEGATE, Status};
use limen_policy::view::View;
use limen_policy::{Policy, packet};
use limen_protocol::channel::CHILD;
use limen_protocol::layout::HANDLES;
use limen_protocol::request::Fork;
use rustix::io::Errno;

use super::channel::{self, Channel};
use super::handle::Handle;
use super::inbox::Inbox;
use super::spill::Spill;
use super::{Parts, Process, Run};
use crate::fault::Result;
use crate::rpc::{self, Method, SOCKET};
use crate::say::{cause, say};
use crate::server;
use crate::spawn::{self, Shared};
use crate::sys::{self, lock, word};

/// What a fork gives on each side.
pub enum Side<T> {
    Parent,
    /// Nothing of the parent's may be used or dropped any more.
    Child(T),
}

/// Forks a delegate that has its own way to the keeper.
pub fn fork(policy: &Policy) -> rustix::io::Result<Side<()>> {
    while matches!(sys::reap(false), Ok(Some(_))) {}
    let (keepers, own) = packet::pair()?;
    rpc::call_with(Method::Admit, &[], &[], &[keepers.as_fd()])?;
    let frozen = (policy.lock_for_fork(), lock(&SOCKET));
    // SAFETY: of what other threads may have locked, the child uses only the allocator,
    // which the C library looks after, and what is frozen here.
    let child = unsafe { libc::fork() };
    drop(frozen);
    match child {
        ..0 => Err(Errno::AGAIN),
        1.. => Ok(Side::Parent),
        0 => {
            // Outside the job's group it outlives a kill of the whole job.
            _ = rustix::process::setpgid(None, None);
            _ = rustix::thread::set_name(DELEGATE);
            mem::forget(lock(&SOCKET).replace(own));
            Ok(Side::Child(()))
        }
    }
}

/// In a new delegate: closes all descriptors but these and those that every delegate has.
///
/// # Safety
/// Whatever owns the others must never be used or dropped.
pub unsafe fn close_others(run: &Run, policy: &Policy, mut keep: Vec<RawFd>) {
    keep.extend(
        policy
            .descriptors()
            .into_iter()
            .chain(run.engine.descriptor()),
    );
    keep.extend(
        lock(&SOCKET)
            .iter()
            .chain(&run.terminal)
            .chain(&run.zygote)
            .map(AsRawFd::as_raw_fd),
    );
    // SAFETY: the contract is the same.
    unsafe { sys::close_all_but(keep) };
}

/// Takes on a sandbox's user and groups. Or one that has given up root could get it back here.
fn adopt_credentials(sandbox: i32) -> io::Result<()> {
    let status = fs::read_to_string(format!("/proc/{sandbox}/status"))?;
    let ids = |key| -> Vec<u32> {
        let line = status.lines().find_map(|line| line.strip_prefix(key));
        line.into_iter()
            .flat_map(str::split_whitespace)
            .filter_map(|it| it.parse().ok())
            .collect()
    };
    let (users, groups, more) = (ids("Uid:"), ids("Gid:"), ids("Groups:"));
    let (&[ru, eu, su, _], &[rg, eg, sg, _]) = (&users[..], &groups[..]) else {
        return Err(Errno::INVAL.into());
    };
    let own = rustix::process::getgroups()?;
    let has_groups = own.iter().map(|it| it.as_raw()).eq(more.iter().copied());
    // SAFETY: the first reads that many ids, and the others take numbers.
    let failed = unsafe {
        (!has_groups && libc::setgroups(more.len(), more.as_ptr()) != 0)
            || libc::setresgid(rg, eg, sg) != 0
            || libc::setresuid(ru, eu, su) != 0
    };
    if failed {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// What a new delegate has from the process that it is a fork of.
pub struct Seed {
    pub run: Arc<Run>,
    pub policy: Arc<Policy>,
    pub cwd: FileRef,
    pub handles: Vec<Option<Handle>>,
    pub channel: OwnedFd,
}

impl Seed {
    /// Makes all that serves a sandbox, or ends this process. Without a `sandbox`, it is whoever
    /// speaks first on the channel. `shared` is what that has already.
    pub fn grow(self, sandbox: Option<i32>, shared: Option<Shared>) -> Arc<Process> {
        let is_fresh = sandbox.is_some();
        // A sandbox that fails at its start may be gone before we are ready.
        let spare = shared.as_ref().and_then(|it| it.try_clone().ok());
        let exit = |status| -> ! {
            spare
                .iter()
                .flat_map(Shared::map)
                .for_each(server::say_exit_message);
            sys::exit(status)
        };
        let found = sandbox
            .map_or_else(|| channel::sender(&self.channel), Ok)
            .and_then(|sandbox| {
                let inbox = Inbox::new(sandbox)?;
                match rpc::call(Method::Serves, &[word(sandbox), std::process::id().into()]) {
                    // The keeper gives the same answer if it cannot read /proc.
                    Err(Errno::SRCH) if !sys::has_ended(&inbox.sandbox) => Err(Errno::IO),
                    answer => answer.map(|_| (sandbox, inbox)),
                }
            });
        // The sandbox has ended meanwhile, or has a delegate already.
        let Ok((sandbox, inbox)) = found else {
            // One that started with its region does not wait on the channel. It is the keeper's child.
            if let (Some(sandbox), Some(_), Err(error)) = (sandbox, &shared, found.map(drop)) {
                if error != Errno::SRCH {
                    say(format_args!("cannot set a delegate up: {}", cause(error)));
                    sys::kill(sandbox, libc::SIGKILL);
                }
            }
            exit(0)
        };
        self.set_up(sandbox, inbox, shared, is_fresh)
            .unwrap_or_else(|error| {
                // A sandbox that was killed meanwhile closes its channel before it is a zombie.
                let has_failed = error.downcast_ref() != Some(&Errno::PIPE)
                    && match Status::of(sandbox) {
                        Some(status) => status.state != b'Z',
                        // We may only lack a descriptor to read it with.
                        None => rpc::call(Method::Signal, &[0]).is_ok(),
                    };
                if has_failed {
                    say(format_args!("cannot set a delegate up: {error:#}"));
                    _ = rpc::call(Method::Signal, &[word(libc::SIGKILL)]);
                }
                _ = rpc::call(Method::Exiting, &[0, has_failed.into()]);
                exit(crate::OWN_FAILURE)
            })
    }

    fn set_up(
        self,
        sandbox: i32,
        inbox: Inbox,
        shared: Option<Shared>,
        is_fresh: bool,
    ) -> anyhow::Result<Arc<Process>> {
        let (mut channel, is_new) = (Channel::new(self.channel), shared.is_none());
        let shared = shared.map_or_else(Shared::new, Ok)?;
        let region = shared.map().context("cannot map the shared memory")?;
        let view = View::new(self.policy, self.cwd, self.run.ids, sandbox)?;
        if is_fresh && rustix::process::geteuid().is_root() {
            adopt_credentials(sandbox).context("cannot take its process's user")?;
        }
        if is_new {
            channel.welcome(&shared, self.run.is_direct)?;
        }
        Ok(Process::new(Parts {
            run: self.run,
            region,
            wake: shared.wake,
            channel,
            inbox,
            view,
            handles: self.handles,
        })?)
    }
}

impl Process {
    /// `Op::PrepareFork`.
    pub fn prepare_child(&self) -> Result<()> {
        let (ours, theirs) = spawn::channel()?;
        self.channel.send(CHILD, false, &[theirs.as_fd()])?;
        *lock(&self.child_channel) = Some(ours);
        Ok(())
    }

    /// `Op::Fork`, on the first thread.
    pub fn fork(&self, slot: u32, request: Fork) -> Result<Side<Arc<Self>>> {
        let channel = lock(&self.child_channel).take().ok_or(Errno::INVAL)?;
        let mut bitmap = vec![0; request.bitmap_len.min(HANDLES as usize / 8)];
        self.region.slot(slot).read(0, &mut bitmap);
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
        if let Side::Parent = fork(&self.view.policy)? {
            return Ok(Side::Parent);
        }
        self.take_over(vec![channel.as_raw_fd()], &mut cwd, &mut handles);
        let seed = Seed {
            run: Arc::clone(&self.run),
            policy: Arc::clone(&self.view.policy),
            cwd,
            handles,
            channel,
        };
        Ok(Side::Child(seed.grow(None, None)))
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
        keep.extend(owners.into_keys());
        // SAFETY: the others belong to the parent's `Process` and threads, which `Side` rules out.
        unsafe { close_others(&self.run, policy, keep) };
    }
}
