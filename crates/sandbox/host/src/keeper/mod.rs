//! The process between the supervisor and the delegates. It serves no request, and so
//! stays outside the Landlock domain. It is the parent of every sandbox and orphan,
//! carries signals between the run's processes, and cleans up after the last of them.

mod inspection;
mod processes;
mod serving;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{fs, io, panic, ptr};

use anyhow::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, getpid, getrlimit, pidfd_open, set_child_subreaper,
    setrlimit,
};

use crate::caller::{Caller, Ids};
use crate::containment::KillSwitch;
use crate::delegate::{Run, engine};
use crate::rpc;
use crate::say::{self, say};
use crate::server;
use crate::{OWN_FAILURE, Sandbox};
pub use inspection::Inspected;
use limen_policy::Policy;
use limen_policy::fs::tmp::PrivateTmp;
use processes::{Member, ProcessTable};
use serving::Keeper;
pub use serving::{INTERRUPTED, RESUMED};

/// The delegate holds the program's descriptors, up to the hard limit.
pub fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

fn shared_word() -> rustix::io::Result<&'static AtomicU64> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping of zeroes, which is never removed.
    unsafe { Ok(&*mmap_anonymous(ptr::null_mut(), 8, access, MapFlags::SHARED)?.cast()) }
}

/// The whole life of the keeper. Gives the run's exit status.
///
/// # Safety
/// The process must have one thread.
pub unsafe fn run(
    sandbox: &Sandbox,
    caller: &Caller,
    program: &Path,
    (policy, tmp): (Policy, Option<PrivateTmp>),
    supervisor: OwnedFd,
    null: OwnedFd,
) -> u8 {
    // With one thread gone the others would wait for ever. The abort is reported.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        std::process::abort();
    }));
    _ = rustix::thread::set_name(c"limen-keeper");

    // SAFETY: by the contract there is one thread, and nothing above has started another.
    let started = unsafe { start(sandbox, caller, program, policy, supervisor, &null) };
    let ended = started.and_then(Keeper::serve);
    drop(tmp);
    match ended {
        Ok((status, stats)) => {
            if sandbox.stats {
                say::write(format!("{stats}\n").as_bytes());
            }
            status
        }
        Err(error) => {
            say(format_args!("{error:#}"));
            OWN_FAILURE
        }
    }
}

/// Starts the first delegate.
///
/// # Safety
/// The process must have one thread.
unsafe fn start(
    sandbox: &Sandbox,
    caller: &Caller,
    program: &Path,
    policy: Policy,
    supervisor: OwnedFd,
    null: &OwnedFd,
) -> Result<Keeper> {
    const AUTOGROUP: &str = "/proc/sys/kernel/sched_autogroup_enabled";
    let prepare = || -> rustix::io::Result<_> {
        // Outside the job's group it outlives a kill of the whole job.
        rustix::process::setpgid(None, None)?;
        set_child_subreaper(Some(getpid()))?;
        Ok((
            rpc::pair()?,
            rpc::pair()?,
            KillSwitch::new()?,
            shared_word()?,
        ))
    };
    let (rpc_socket, event_socket, switch, signals_sent) =
        prepare().context("cannot set the keeper up")?;
    let mut run = Run {
        ids: Ids {
            keeper: getpid().as_raw_nonzero().get(),
            ..caller.ids
        },
        delegates: sandbox.delegates,
        engine: engine::Kind::choose(sandbox.io)?,
        limits: sandbox.limits,
        has_autogroup: fs::read(AUTOGROUP).is_ok_and(|text| text.starts_with(b"1")),
        signals_sent,
    };

    // SAFETY: with one thread, the child is a whole copy of this process.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error()).context("cannot start the delegate");
    }
    let Some(first) = Pid::from_raw(child) else {
        drop((supervisor, rpc_socket.0, event_socket.0));
        run.ids.first = getpid().as_raw_nonzero().get();
        let first = server::First {
            sandbox,
            caller,
            program,
            policy,
            null,
            switch,
        };
        first.run(Arc::new(run), rpc_socket.1, event_socket.1)
    };
    _ = rustix::stdio::dup2_stdin(null);
    _ = rustix::stdio::dup2_stdout(null);
    let pidfd = pidfd_open(first, PidfdFlags::empty()).context("cannot watch the delegate")?;
    let users = [rustix::process::getuid(), rustix::process::geteuid()];
    let member = Member::new(
        [rpc_socket.0, event_socket.0, pidfd],
        None,
        users.map(|it| it.as_raw()),
    );
    run.ids.first = child;
    let run = Arc::new(run);
    let table = ProcessTable::new(Arc::clone(&run), child, member);
    Keeper::new(run, table, supervisor, switch).context("cannot set the keeper up")
}
