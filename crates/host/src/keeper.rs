//! The delegate's first thread. It serves no request, and so stays outside the
//! Landlock domain: it starts the run, passes signals on, and cleans up.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use limen_ring::layout::{Counter, HANDLES, Region, Setting, TEXT};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{fcntl_dupfd_cloexec, retry_on_intr};
use rustix::process::{
    Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitIdStatus, getrlimit, setrlimit, waitid,
};

use crate::caller::Caller;
use crate::delegate::{self, Parts, Process, engine};
use crate::policy::tmp::PrivateTmp;
use crate::policy::view::View;
use crate::policy::{Policy, wall};
use crate::say::{self, escaped, quoted, say};
use crate::spawn::Launch;
use crate::supervisor::RESUMED;
use crate::sys::word;
use crate::{OWN_FAILURE, Sandbox};

/// Descriptors that the delegate needs beside the policy's and the program's.
const SPARE_FILES: u64 = 48;

/// Descriptors that the kernel's table has room for from the start.
const FIRST_TABLE: i32 = 1024;

/// The delegate holds the program's descriptors, up to the hard limit.
pub fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

pub fn signal_name(signal: i32) -> String {
    // SAFETY: it gives a string that lasts until this thread's next call.
    let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) };
    format!("signal {signal} ({})", name.to_string_lossy())
}

/// The whole life of the delegate. Gives the run's exit status.
pub fn run(
    sandbox: &Sandbox,
    caller: &Caller,
    program: &Path,
    (policy, tmp): (Policy, Option<PrivateTmp>),
    supervisor: OwnedFd,
    null: OwnedFd,
) -> u8 {
    // With one thread gone the others would wait for ever. The supervisor reports the abort.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        std::process::abort();
    }));
    _ = rustix::thread::set_name(c"limen-delegate");

    // Once there are threads, each growth of the descriptor table waits for an RCU grace period.
    _ = fcntl_dupfd_cloexec(&null, FIRST_TABLE - 1);

    // Outside the job's group it outlives a kill of the whole job. But only from
    // inside can it read the job's terminal.
    if rustix::fs::open(
        "/dev/tty",
        OFlags::CLOEXEC | OFlags::NONBLOCK,
        Mode::empty(),
    )
    .is_err()
    {
        _ = rustix::process::setpgid(None, None);
    }

    let ended =
        start(sandbox, caller, program, policy, supervisor, &null).and_then(|(process, server)| {
            let ended = watch(&process);
            process.end();
            _ = server.join();
            Ok((verdict(&process, &ended?), process))
        });
    drop(tmp);
    match ended {
        Ok((status, process)) => {
            if sandbox.stats {
                print_stats(&process, sandbox.vprocs);
            }
            status
        }
        Err(error) => {
            say(format_args!("{error:#}"));
            OWN_FAILURE
        }
    }
}

fn write_settings(region: Region, sandbox: &Sandbox, caller: &Caller, policy: &Policy) {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let own = SPARE_FILES + (policy.tree.descriptors() + sandbox.delegates) as u64;
    let hard_files = limit.saturating_sub(own).clamp(3, HANDLES.into());
    for (setting, value) in [
        (Setting::Vprocs, sandbox.vprocs as u64),
        (Setting::Delegates, sandbox.delegates as u64),
        (Setting::Trace, sandbox.trace.into()),
        (Setting::WriteThrough, sandbox.write_through.into()),
        (Setting::Pid, word(caller.ids.pid)),
        (Setting::ParentPid, word(caller.ids.parent)),
        (Setting::Group, word(caller.ids.group)),
        (Setting::Session, word(caller.ids.session)),
        (Setting::Ignored, caller.ignored),
        (Setting::Blocked, caller.blocked),
        (Setting::SoftFiles, caller.soft_files.min(hard_files)),
        (Setting::HardFiles, hard_files),
    ] {
        region.setting(setting).store(value, Relaxed);
    }
}

/// Takes descriptors 0 to 2 for the program. Only stderr stays open for us too.
fn take_inherited(caller: &Caller, null: &OwnedFd) -> rustix::io::Result<[Option<OwnedFd>; 3]> {
    use rustix::stdio::{dup2_stdin, dup2_stdout, stderr, stdin, stdout};
    let mut taken = [None, None, None];
    for (index, fd) in [stdin(), stdout(), stderr()].into_iter().enumerate() {
        if caller.open[index] {
            taken[index] = Some(fcntl_dupfd_cloexec(fd, 3)?);
        }
    }
    dup2_stdin(null)?;
    dup2_stdout(null)?;
    Ok(taken)
}

/// Starts the sandbox and delegate 0, whose thread this gives.
fn start(
    sandbox: &Sandbox,
    caller: &Caller,
    program: &Path,
    policy: Policy,
    supervisor: OwnedFd,
    null: &OwnedFd,
) -> Result<(Arc<Process>, thread::JoinHandle<()>)> {
    let inherited = take_inherited(caller, null).context("cannot take descriptors 0 to 2")?;
    let wall = wall::for_delegate(&policy, inherited.iter().flatten())?;
    let uring = engine::choose(sandbox.io)?;
    let (launch, ends) = Launch::new(sandbox)?;
    write_settings(ends.region, sandbox, caller, &policy);
    let path = program.as_os_str().as_bytes();
    ensure!(
        path.len() < TEXT,
        "the path {} is too long",
        quoted(program)
    );
    ends.region.program().write(0, path);

    let (delegates, ids, program) = (sandbox.delegates, caller.ids, program.to_owned());
    let enter = move || -> Result<Arc<Process>> {
        wall::enter(wall.as_fd()).context("cannot enter the Landlock domain")?;
        // Started from here, the sandbox is in a domain within ours, which lets
        // us read its files in /proc. It dies when this thread ends.
        let child = launch.start()?;
        let view = View::new(Arc::new(policy), &program, ids, child.pid)?;
        let parts = Parts {
            ends,
            view,
            inherited,
            sandbox: child.pidfd,
            supervisor,
            delegates,
            uring,
        };
        Process::new(parts).context("cannot set the delegate up")
    };
    let (started, outcome) = mpsc::channel();
    let server = thread::Builder::new().name("delegate-0".into());
    let server = server
        .spawn(move || match enter() {
            Ok(process) => {
                _ = started.send(Ok(Arc::clone(&process)));
                delegate::serve(&process);
            }
            Err(error) => _ = started.send(Err(error)),
        })
        .context("cannot start a delegate thread")?;
    Ok((outcome.recv()??, server))
}

/// Passes signals on until the sandbox has ended.
fn watch(process: &Process) -> Result<WaitIdStatus> {
    loop {
        let mut ready =
            [&process.sandbox, &process.supervisor].map(|fd| PollFd::new(fd, PollFlags::IN));
        if let Err(error) = retry_on_intr(|| poll(&mut ready, None)) {
            process.fail(format!("cannot wait for signals: {}", say::cause(error)));
            break;
        }
        if !ready[0].revents().is_empty() {
            break;
        }
        let mut bytes = [0; 64];
        let Ok(len @ 1..) = rustix::io::read(&process.supervisor, &mut bytes) else {
            process.fail("the supervisor was killed, so the program has been ended".into());
            break;
        };
        for &byte in &bytes[..len] {
            match byte {
                RESUMED => process.resume(),
                signal => process.interrupt(signal),
            }
        }
    }
    let sandbox = || WaitId::PidFd(process.sandbox.as_fd());
    retry_on_intr(|| waitid(sandbox(), WaitIdOptions::EXITED))
        .ok()
        .flatten()
        .context("cannot wait for the sandbox")
}

/// Says what went wrong, if anything did, and gives the exit status.
fn verdict(process: &Process, ended: &WaitIdStatus) -> u8 {
    let mut words = [0; TEXT];
    process.region.last_words().read(0, &mut words);
    let words = words.split(|&byte| byte == 0).next().unwrap_or_default();
    if !words.is_empty() {
        say(escaped(words));
    }
    let failure = process.failure();
    let status = match (&failure, ended.terminating_signal()) {
        (Some(failure), _) => {
            say(failure);
            None
        }
        (None, Some(signal)) => {
            let why = if signal == Signal::SYS.as_raw() {
                ": it made a system call that its filter forbids"
            } else {
                ""
            };
            say(format_args!(
                "the sandbox was killed by {}{why}",
                signal_name(signal)
            ));
            Some(128 + signal)
        }
        (None, None) => ended.exit_status(),
    };
    let lost = process.losses();
    lost.iter().for_each(say);
    let status = status.filter(|_| lost.is_empty());
    status
        .and_then(|code| code.try_into().ok())
        .unwrap_or(OWN_FAILURE)
}

fn print_stats(process: &Process, vprocs: usize) {
    let total = |counter| process.region.total(vprocs, counter);
    let [traps, exits, ticks] = [Counter::Traps, Counter::Exits, Counter::Ticks].map(total);
    let line = serde_json::json!({
        "syscalls": total(Counter::Syscalls),
        "crossings": traps.saturating_add(exits).saturating_add(ticks),
        "traps": traps,
        "exits": exits,
        "ticks": ticks,
        "delegated": total(Counter::Delegated),
        "rewritten": total(Counter::Rewritten),
        "delegate": if process.uring { "uring" } else { "epoll" },
    });
    say::write(format!("{line}\n").as_bytes());
}
