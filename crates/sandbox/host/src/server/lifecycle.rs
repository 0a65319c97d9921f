//! How the first delegate starts, and how any of them ends.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use limen_protocol::backoff::Backoff;
use limen_protocol::layout::{CALL_WORDS, Counter, HANDLES, Region, Setting, TEXT};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{DumpableBehavior, Resource, getrlimit, set_dumpable_behavior};

use crate::caller::Caller;
use crate::containment::KillSwitch;
use crate::delegate::Run;
use crate::delegate::handle::Handle;
use crate::delegate::{Parts, Process};
use crate::rpc::{self, Method, SOCKET};
use crate::say::{escaped, quoted, say, signal_name};
use crate::spawn::Launch;
use crate::sys::{self, exit, int, lock, word};
use crate::{OWN_FAILURE, Sandbox};
use limen_policy::view::View;
use limen_policy::{Policy, ruleset};

/// Descriptors that the delegate needs beside the policy's and the program's.
const SPARE_FILES: u64 = 48;

/// Descriptors that the kernel's table has room for from the start.
const FIRST_TABLE: i32 = 1024;

/// What the first delegate is made from.
pub struct First<'a> {
    pub sandbox: &'a Sandbox,
    pub caller: &'a Caller,
    pub program: &'a Path,
    pub policy: Policy,
    pub null: &'a OwnedFd,
    pub switch: KillSwitch,
}

impl First<'_> {
    /// The whole life of the first delegate, and after each fork of its child.
    pub fn run(self, run: Arc<Run>, rpc_socket: OwnedFd, event_socket: OwnedFd) -> ! {
        _ = rustix::thread::set_name(c"limen-delegate");
        let (vprocs, is_enclave) = (self.sandbox.vprocs, self.sandbox.enclave.is_some());
        let mut process = self
            .start(run, rpc_socket, event_socket)
            .unwrap_or_else(|error| {
                say(format_args!("{error:#}"));
                _ = rpc::call(Method::Exiting, &[0, 0, 1]);
                exit(OWN_FAILURE)
            });
        // A child need not lose time slices to learn that the machine is crowded.
        let mut backoff = Backoff::new(sys::cpus());
        if is_enclave {
            backoff = backoff.beside_enclave();
        }
        while let Some(child) = super::serve(&process, &mut backoff) {
            std::mem::forget(std::mem::replace(&mut process, child));
        }
        end(&process, vprocs)
    }

    fn write_settings(&self, region: Region) -> Result<()> {
        let (sandbox, caller) = (self.sandbox, self.caller);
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
            (Setting::WriteThrough, sandbox.write_through.into()),
            (Setting::Pid, word(caller.ids.pid)),
            (Setting::ParentPid, word(caller.ids.parent)),
            (Setting::Ignored, caller.ignored),
            (Setting::Blocked, caller.blocked),
            (Setting::SoftFiles, caller.soft_files.min(hard_files)),
            (Setting::HardFiles, hard_files),
            (Setting::LimitsFiles, (asked <= most).into()),
            (
                Setting::LimitsMemory,
                sandbox.limits.memory.is_some().into(),
            ),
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

    /// Takes descriptors 0 to 2 for the program. Only stderr stays open for us too.
    fn take_inherited(&self) -> rustix::io::Result<[Option<OwnedFd>; 3]> {
        use rustix::stdio::{dup2_stdin, dup2_stdout, stderr, stdin, stdout};
        // Once there are threads, each growth of the table waits for an RCU grace period.
        _ = fcntl_dupfd_cloexec(self.null, FIRST_TABLE - 1);
        let mut taken = [None, None, None];
        for (index, fd) in [stdin(), stdout(), stderr()].into_iter().enumerate() {
            if self.caller.open[index] {
                taken[index] = Some(fcntl_dupfd_cloexec(fd, 3)?);
            }
        }
        dup2_stdin(self.null)?;
        dup2_stdout(self.null)?;
        Ok(taken)
    }

    fn start(
        self,
        run: Arc<Run>,
        rpc_socket: OwnedFd,
        event_socket: OwnedFd,
    ) -> Result<Arc<Process>> {
        let [a, b] = &self.switch.0;
        let own = [a, b, &rpc_socket, &event_socket, self.null].map(AsRawFd::as_raw_fd);
        let mut extra = self.sandbox.extra_descriptors();
        extra.extend(run.engine.descriptor());
        // SAFETY: the others are the keeper's and its caller's, to whom we never return.
        unsafe { sys::close_all_but([&own[..], &extra, &self.policy.descriptors()].concat()) };
        *lock(&SOCKET) = Some(rpc_socket);
        limen_policy::registry::install(&crate::registry::Client);
        // Outside the job's group it outlives a kill of the whole job. But only from
        // inside can it read the job's terminal.
        let flags = rustix::fs::OFlags::CLOEXEC | rustix::fs::OFlags::NONBLOCK;
        if rustix::fs::open("/dev/tty", flags, rustix::fs::Mode::empty()).is_ok() {
            _ = sys::set_group(0, run.ids.group);
        }
        let inherited = self
            .take_inherited()
            .context("cannot take descriptors 0 to 2")?;
        let ruleset = ruleset::for_delegate(&self.policy, inherited.iter().flatten())?;
        let (launch, channels) = Launch::new(self.sandbox)?;
        let region = channels.map().context(
            "cannot map the shared memory: the limit on address space (ulimit -v) or memory is too low",
        )?;
        self.write_settings(region)?;
        ruleset::restrict_self(ruleset.as_fd()).context("cannot enter the Landlock domain")?;
        // Started from here, the sandbox is in a domain within ours, which lets
        // us read its files in /proc.
        let (pid, gate) = launch.start(&channels, self.switch)?;
        let gate = gate.as_ref().map(AsFd::as_fd);
        rpc::call_with(Method::First, &[word(pid)], &[], gate.as_slice())
            .context("cannot reach the keeper")?;

        let made = || {
            let handles = inherited.map(|fd| fd.map(Handle::inherited).transpose());
            let (cwd, policy) = (self.policy.start.clone(), Arc::new(self.policy));
            Process::new(Parts {
                view: View::new(policy, cwd, run.ids, pid)?,
                handles: handles.into_iter().collect::<Result<_, _>>()?,
                run,
                region,
                channels,
                event_socket,
                has_own_sched_group: false,
            })
        };
        made().context("cannot set the delegate up")
    }
}

/// Says what went wrong, if anything did, and ends as the program has.
fn end(process: &Process, vprocs: usize) -> ! {
    let mut words = [0; TEXT];
    process.region.exit_message().read(0, &mut words[..1]);
    if words[0] != 0 {
        process.region.exit_message().read(0, &mut words);
        say(escaped(
            words.split(|&byte| byte == 0).next().unwrap_or_default(),
        ));
    }
    let is_first = process.run.ids.is_first();
    let status = process.inbox.ended.get().copied().unwrap_or(libc::SIGKILL);
    let killer = libc::WIFSIGNALED(status).then_some(libc::WTERMSIG(status));
    let failure = process.failure();
    match (&failure, killer) {
        (Some(failure), _) => say(failure),
        // Of a child's death, its parent tells.
        (None, Some(signal)) if is_first || signal == libc::SIGSYS => {
            let why = match signal {
                libc::SIGSYS => ": it made a system call that its filter forbids",
                _ => "",
            };
            say(format_args!(
                "the sandbox was killed by {}{why}",
                signal_name(signal)
            ));
        }
        _ => {}
    }
    let lost = process.losses();
    lost.iter().for_each(say);

    let fatal = int(process.region.setting(Setting::Fatal).load(Relaxed));
    let stops = libc::SIGSTOP..=libc::SIGTTOU;
    let fatal = Some(fatal).filter(|it| (1..=64).contains(it) && !stops.contains(it));
    let signal = killer.or(fatal);
    let status = signal.map_or(libc::WEXITSTATUS(status), |signal| 128 + signal);
    let has_failed = failure.is_some() || !lost.is_empty();
    let mut words = vec![word(status), word(signal.unwrap_or(0)), has_failed.into()];
    use Counter::{Delegated, Exits, Rewritten, Syscalls, Ticks, Traps};
    let counters = [Syscalls, Traps, Exits, Ticks, Delegated, Rewritten];
    words.extend(counters.map(|counter| process.region.total(vprocs, counter)));
    let made = |index: usize| {
        (0..vprocs).fold(0, |all, vproc| {
            all | process.region.calls(vproc)[index].load(Relaxed)
        })
    };
    let calls: Vec<_> = (0..CALL_WORDS)
        .map(made)
        .flat_map(u64::to_le_bytes)
        .collect();
    _ = rpc::call_with(Method::Exiting, &words, &calls, &[]);
    if let Some(signal) = signal.filter(|_| !is_first) {
        _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        sys::raise_default(signal);
    }
    exit(if has_failed {
        OWN_FAILURE
    } else {
        status.to_le_bytes()[0]
    })
}
