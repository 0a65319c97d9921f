//! How the first sandbox starts.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use limen_policy::{Policy, packet, ruleset};
use limen_protocol::join;
use limen_protocol::layout::{BUFFER, HANDLES, Region, Setting, TEXT};
use limen_protocol::startup::Record;
use rustix::fs::{Mode, OFlags};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::{RecvFlags, Shutdown, shutdown};
use rustix::process::{Resource, getrlimit};

use super::Running;
use super::service::Service;
use crate::Sandbox;
use crate::caller::Caller;
use crate::delegate::Run;
use crate::delegate::handle::Handle;
use crate::rpc::{self, Method, SOCKET};
use crate::say::quoted;
use crate::spawn::Launch;
use crate::sys::{self, fd, lock, word};

/// Descriptors that a sandbox or a delegate needs beside the policy's and the program's.
const SPARE_FILES: u64 = 48;

/// What the zygote is made from.
pub struct Zygote<'a> {
    pub sandbox: &'a Sandbox,
    pub caller: &'a Caller,
    pub program: &'a Path,
    pub policy: Policy,
    pub null: &'a OwnedFd,
}

impl Zygote<'_> {
    fn write_settings(&self, region: Region, run: &Run, dispenser: &OwnedFd) -> Result<()> {
        let (sandbox, caller, ids) = (self.sandbox, self.caller, &run.ids);
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let own = SPARE_FILES + (self.policy.held().count() + sandbox.delegates) as u64;
        let most = limit.saturating_sub(own).min(HANDLES.into());
        let asked = sandbox.limits.descriptors.map_or(u64::MAX, u64::from);
        let hard_files = most.min(asked).max(3);
        let extra = sandbox.extra_descriptors().into_iter().map(word);
        for (setting, value) in [
            (
                Setting::Enclave,
                extra.rfold(0, |high, low| (high << 32) | low),
            ),
            (Setting::Vprocs, sandbox.vprocs as u64),
            (Setting::Delegates, sandbox.delegates as u64),
            (Setting::Trace, sandbox.trace.into()),
            (Setting::Stats, sandbox.stats.into()),
            (Setting::WriteThrough, (!sandbox.buffers()).into()),
            (Setting::Direct, run.is_direct.into()),
            (
                Setting::ChangesTerminals,
                (ruleset::landlock_abi()? >= ruleset::IOCTL_ABI).into(),
            ),
            (Setting::Zygote, fd(dispenser)),
            (Setting::Pid, word(ids.pid)),
            (Setting::ParentPid, word(ids.parent)),
            (Setting::Keeper, word(ids.keeper)),
            (
                Setting::Job,
                join(ids.group.unsigned_abs(), ids.session.unsigned_abs()),
            ),
            (Setting::Umask, caller.umask.into()),
            (
                Setting::LastInherited,
                word(sandbox.descriptors.last().map_or(2, |&fd| fd)),
            ),
            (Setting::Ignored, caller.ignored),
            (Setting::Blocked, caller.blocked),
            (Setting::SoftFiles, caller.soft_files.min(hard_files)),
            (Setting::HardFiles, hard_files),
            (Setting::LimitsFiles, (asked <= most).into()),
        ] {
            region.setting(setting).store(value, Relaxed);
        }
        let path = self.program.as_os_str().as_bytes();
        ensure!(
            path.len() < TEXT,
            "the path {} is too long",
            quoted(self.program)
        );
        region.program().write(0, path);
        Ok(())
    }

    /// Tells a sandbox that makes direct calls of its `local` files, each with its number, and of the
    /// paths that it can look up. Gives the descriptors that it must keep for those.
    fn write_records(&self, region: Region, local: &[(u32, Handle)]) -> Vec<RawFd> {
        let len = std::cell::Cell::new(0);
        let write = |record: Record<'_>| {
            len.set(len.get() + record.write(region.startup().slice(len.get()..BUFFER))?);
            Some(())
        };
        for (number, handle) in local {
            write(Record::Descriptor {
                number: *number,
                fd: handle.as_fd().as_raw_fd(),
                is_terminal: handle.is_terminal,
                description: handle.description,
            });
        }
        let (tree, before) = (&self.policy.tree, len.get());
        // Without a map, which takes thousands of rules to overflow, all paths are delegated.
        let mut kept = tree.write_map(write).unwrap_or_else(|| {
            len.set(before);
            Vec::new()
        });
        if let Some(node) = self.policy.start.node.filter(|_| len.get() > before) {
            write(Record::WorkingDirectory(&tree.path(node)));
        }
        region
            .setting(Setting::Startup)
            .store(len.get() as u64, Relaxed);
        kept.extend(local.iter().map(|(_, it)| it.as_fd().as_raw_fd()));
        kept
    }

    /// Takes the caller's descriptors for the program, by number. Only stderr stays open for us too.
    fn take_inherited(&self) -> rustix::io::Result<Vec<Option<Handle>>> {
        use rustix::stdio::{dup2_stdin, dup2_stdout, stderr, stdin, stdout};
        let take = |(fd, is_open): (_, bool)| {
            is_open
                .then(|| Handle::inherited(fcntl_dupfd_cloexec(fd, 3)?))
                .transpose()
        };
        let mut taken: Vec<_> = [stdin(), stdout(), stderr()]
            .into_iter()
            .zip(self.caller.open)
            .map(take)
            .collect::<Result<_, _>>()?;
        for &fd in &self.sandbox.descriptors {
            taken.resize_with(fd.unsigned_abs() as usize, || None);
            // SAFETY: it was inherited and is still open, and nothing else here owns it.
            taken.push(Some(Handle::inherited(unsafe {
                OwnedFd::from_raw_fd(fd)
            })?));
        }
        dup2_stdin(self.null)?;
        dup2_stdout(self.null)?;
        Ok(taken)
    }

    /// See [`Run::foreign_files`].
    fn foreign_files(&self, inherited: &[Option<Handle>]) -> Option<Vec<(u64, u64)>> {
        let (unix, inherited) = (&self.policy.unix, inherited.iter().flatten());
        let is_closed = unix.named.is_empty()
            && unix.abstract_names.is_empty()
            && self.policy.recorder.is_none();
        let inode = |it: &Handle| it.socket.is_none().then_some(it.description.inode);
        is_closed.then(|| inherited.map(inode).collect()).flatten()
    }

    pub(super) fn start(
        self,
        mut run: Run,
        rpc_socket: OwnedFd,
        event_socket: OwnedFd,
    ) -> Result<Running> {
        let own = [&rpc_socket, &event_socket, self.null].map(AsRawFd::as_raw_fd);
        let mut extra = self.sandbox.extra_descriptors();
        extra.extend(run.engine.descriptor());
        extra.extend(&self.sandbox.descriptors);
        // SAFETY: the others are the keeper's and its caller's, to whom we never return.
        unsafe { sys::close_all_but([&own[..], &extra, &self.policy.descriptors()].concat()) };
        limen_policy::registry::install(&crate::registry::Client);
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        run.terminal = rustix::fs::open("/dev/tty", flags, Mode::empty()).ok();
        let mut handles = self
            .take_inherited()
            .context("cannot take the caller's descriptors")?;
        let ruleset = ruleset::for_delegate(
            &self.policy,
            handles.iter().flatten().map(|it| &*it.file.fd),
        )?;
        let narrower = ruleset::for_sandbox(run.is_direct.then_some(&self.policy))?;

        let mut sent =
            rpc::receive(&rpc_socket, RecvFlags::empty()).context("cannot reach the keeper")?;
        let image = sent
            .fds
            .pop()
            .context("there is no descriptor left for the library OS")?;
        let (mut launch, shared) = Launch::new(self.sandbox, image, narrower)?;
        launch.has_terminal = run.terminal.is_some();
        run.foreign_files = self.foreign_files(&handles);
        let region = shared.map().context(
            "cannot map the shared memory: the limit on address space (ulimit -v) or memory is too low",
        )?;
        let (dispenser, theirs) = packet::pair().context("cannot make the zygote's socket")?;
        shutdown(&theirs, Shutdown::Write)?;
        self.write_settings(region, &run, &theirs)?;
        launch.extra.push(theirs.as_raw_fd());
        let (mut local, mut channel) = (Vec::new(), None);
        if run.is_direct {
            for (number, handle) in (0..).zip(&mut handles) {
                local.extend(
                    handle
                        .take_if(|it| it.may_be_local(&self.policy))
                        .map(|it| (number, it)),
                );
            }
            launch.extra.extend(self.write_records(region, &local));
            region
                .setting(Setting::HasHandles)
                .store(handles.iter().any(Option::is_some).into(), Relaxed);
        } else {
            let (ours, theirs) =
                packet::pair().context("cannot make a channel for the delegate")?;
            (channel, launch.channel) = (Some(ours), Some(theirs));
        }
        ruleset::restrict_self(ruleset.as_fd()).context("cannot enter the Landlock domain")?;
        let (pid, gate) = launch.start(&shared)?;
        run.ids.first = pid;
        let gate = gate.as_ref().map(AsFd::as_fd);
        rpc::send(
            &rpc_socket,
            &[Method::First as u64, word(pid)],
            &[],
            gate.as_slice(),
        )
        // It may have ended before the sandbox could tie its life to it.
        .inspect_err(|_| sys::kill(pid, libc::SIGKILL))
        .context("cannot reach the keeper")?;
        *lock(&SOCKET) = Some(rpc_socket);
        drop((local, theirs));
        let (service, delegates) = packet::pair().context("cannot make the zygote's socket")?;
        run.zygote = Some(delegates);
        let mut running = Running {
            run: Arc::new(run),
            policy: Arc::new(self.policy),
            handles,
            dispenser,
            event_socket,
            service: Service::new(service),
            channels: Vec::new(),
        };
        if let Some(channel) = channel {
            running.fork(pid, channel, Some(shared));
        }
        Ok(running)
    }
}
