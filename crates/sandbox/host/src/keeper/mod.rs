//! The process between the supervisor and the run. It serves no request, and so stays outside the
//! Landlock domain. It is the parent of the first sandbox and of every orphan, passes on what the
//! supervisor gets, holds what the run's processes share, and cleans up after the last of them.

mod delegates;
mod inspection;
mod job;
mod serving;
mod stragglers;

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::{io, panic};

use anyhow::{Context, Result};
use limen_policy::fs::tmp::PrivateTmp;
use limen_policy::{Policy, packet};
use rustix::net::{RecvFlags, Shutdown, shutdown};
use rustix::process::{Resource, Rlimit, getpid, getrlimit, set_child_subreaper, setrlimit};

use crate::caller::{Caller, Ids};
use crate::delegate::{Run, engine};
use crate::say::{self, say};
use crate::zygote::Zygote;
use crate::{OWN_FAILURE, Sandbox, rpc, sys};
pub use inspection::Inspected;
use job::Job;
pub use job::{CONTINUED, INTERRUPTED};
use serving::Keeper;

/// A sandbox or its delegate holds the program's descriptors, up to the hard limit.
pub fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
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
    let ended = started.and_then(|keeper| keeper.map(Keeper::serve).transpose());
    drop(tmp);
    limen_policy::broker::report(!matches!(ended, Ok(Some((0, _)))));
    match ended {
        Ok(None) => OWN_FAILURE,
        Ok(Some((status, stats))) => {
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

/// Starts the zygote, and gives `None` if that has said why it cannot start the program.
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
) -> Result<Option<Keeper>> {
    let prepare = || -> rustix::io::Result<_> {
        set_child_subreaper(Some(getpid()))?;
        Ok((packet::pair()?, packet::pair()?))
    };
    let (rpc_socket, event_socket) = prepare().context("cannot set the keeper up")?;
    let mut run = Run {
        ids: Ids {
            keeper: getpid().as_raw_nonzero().get(),
            ..caller.ids
        },
        delegates: sandbox.delegates,
        vprocs: sandbox.vprocs,
        engine: engine::Kind::choose(if sandbox.is_direct() {
            sandbox.io.or_plain()
        } else {
            sandbox.io
        })?,
        limits: sandbox.limits,
        is_direct: sandbox.is_direct(),
        is_enclave: sandbox.enclave.is_some(),
        terminal: None,
        zygote: None,
        foreign_files: None,
    };

    // SAFETY: with one thread, the child is a whole copy of this process.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error()).context("cannot start the zygote");
    }
    if child == 0 {
        drop((supervisor, rpc_socket.0, event_socket.0));
        let zygote = Zygote {
            sandbox,
            caller,
            program,
            policy,
            null,
        };
        zygote.run(run, rpc_socket.1, event_socket.1)
    }
    drop((rpc_socket.1, event_socket.1));
    // In another session it outlives a kill of the whole job, and does not keep the job's group
    // from being an orphaned one.
    rustix::process::setsid().context("cannot leave the job")?;
    _ = rustix::stdio::dup2_stdin(null);
    _ = rustix::stdio::dup2_stdout(null);
    sandbox.close_descriptors();
    // Copying the image takes a tenth of the start, so the zygote makes its rules meanwhile.
    let image = crate::spawn::image_file(sandbox.image).inspect_err(|_| {
        sys::kill(child, libc::SIGKILL);
        _ = sys::reap(true);
    })?;
    // A zygote that does not get it has said why, or will.
    if rpc::send(&rpc_socket.0, &[], &[], &[image.as_fd()]).is_err() {
        _ = shutdown(&rpc_socket.0, Shutdown::Write);
    }
    drop(image);
    let Ok(mut first) = rpc::receive(&rpc_socket.0, RecvFlags::empty()) else {
        drop((rpc_socket.0, event_socket.0));
        crate::containment::kill_all(&run.ids, |_| true);
        while sys::reap(true).is_ok() {}
        return Ok(None);
    };
    run.ids.first = sys::int(first.words[1]);
    let job = Job::new(run.ids, supervisor, child, event_socket.0);
    let keeper = Keeper::new(Arc::new(run), job, rpc_socket.0, first.fds.pop());
    keeper.map(Some).context("cannot set the keeper up")
}
