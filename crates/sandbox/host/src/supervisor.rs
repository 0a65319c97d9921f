//! The process that the user started. It takes the program's signals, stops
//! when the program stops, and outlives the keeper.
//!
//! It talks to the keeper in single bytes: signal numbers both ways, to
//! deliver or to stop with, [`CONTINUED`] and [`INTERRUPTED`].

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use limen_broker::Broker;
use limen_protocol::layout::{MAX_DELEGATES, MAX_VPROCS};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, waitpid};

use crate::caller::{Caller, Ids};
use crate::keeper::{CONTINUED, INTERRUPTED};
use crate::meter::Limiter;
use crate::say::{say, signal_name};
use crate::sys;
use crate::{OWN_FAILURE, Sandbox, containment, keeper, program};
use limen_policy::Policy;
use limen_policy::fs::tmp::PrivateTmp;
use limen_policy::learn::Recorder;

/// # Safety
/// The process must have one thread.
pub unsafe fn run(sandbox: &Sandbox, recorder: Option<Recorder>) -> u8 {
    let name = sandbox.command.first().cloned().unwrap_or_default();
    let search = sandbox.environment.get(std::ffi::OsStr::new("PATH"));
    match program::find(
        &name,
        search.map(AsRef::as_ref),
        sandbox.grants.changes.as_deref(),
    ) {
        // SAFETY: by the contract there is one thread, and `find` starts none.
        Ok(program) => unsafe { supervise(sandbox, &program, recorder) }.unwrap_or_else(|error| {
            say(format_args!("{error:#}"));
            OWN_FAILURE
        }),
        Err(unusable) => {
            say(unusable.message);
            unusable.status
        }
    }
}

/// # Safety
/// The process must have one thread.
unsafe fn supervise(sandbox: &Sandbox, program: &Path, recorder: Option<Recorder>) -> Result<u8> {
    ensure!(
        (1..=MAX_VPROCS).contains(&sandbox.vprocs)
            && (1..=MAX_DELEGATES).contains(&sandbox.delegates),
        "a run has 1 to {MAX_VPROCS} virtual processors and 1 to {MAX_DELEGATES} delegates"
    );
    let caller = Caller::observe();
    // From here on no signal but SIGKILL leaves the private /tmp behind. The delegates keep this mask.
    sys::mask_signals(libc::SIG_SETMASK, sys::BLOCKABLE);
    // If this were ignored, children would leave no status.
    sys::reset_signal(libc::SIGCHLD);
    keeper::raise_file_limit();

    let is_learning = recorder.is_some();
    let mut limiter = Limiter::new(sandbox.limits)?;
    limen_policy::denial::name_processes_by(crate::calls::arguments);
    let broker = Broker::new(&sandbox.grants, is_learning)?;
    let (policy, tmp) = Policy::new(&sandbox.grants, program, recorder)?;
    limiter
        .add_folders(&policy, tmp.as_ref())
        .context("cannot set --max-disk up")?;
    let null = File::options().read(true).write(true).open("/dev/null");
    let null = OwnedFd::from(null.context("cannot open /dev/null")?);
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let (ours, theirs) = socketpair(family, SocketType::STREAM, flags, None)
        .context("cannot make a socket for the keeper")?;
    let signals = sys::signalfd(sys::BLOCKABLE).context("cannot take signals")?;

    // If the keeper is killed, the sandboxes must not get away.
    set_child_subreaper(Some(getpid())).context("cannot adopt orphans")?;
    // SAFETY: with one thread, the child is a whole copy of this process.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(std::io::Error::last_os_error()).context("cannot start the keeper");
    }
    let Some(keeper) = Pid::from_raw(child) else {
        drop((ours, signals, broker));
        // SAFETY: the child has one thread, and ends without returning into the supervisor's callers.
        unsafe {
            if let Err(error) = limiter.enter() {
                say(format_args!("{error:#}"));
                drop(tmp);
                libc::_exit(OWN_FAILURE.into());
            }
            let status = keeper::run(sandbox, &caller, program, (policy, tmp), theirs, null);
            libc::_exit(status.into())
        }
    };
    drop((theirs, policy));
    // Whoever reads the program's output must see it end when the program closes it.
    _ = rustix::stdio::dup2_stdin(&null);
    _ = rustix::stdio::dup2_stdout(&null);
    sandbox.close_descriptors();
    // SAFETY: there is still one thread.
    unsafe { limiter.start(keeper, &ours, tmp.as_ref()) }.context("cannot start the meter")?;
    let broker = broker.start()?;

    sandbox.after_fork.iter().for_each(|start| start());
    let relayed = std::thread::scope(|scope| {
        // Signals must not wait for this. Without a thread, it is left to a later run.
        let sweep = || tmp.iter().for_each(PrivateTmp::sweep);
        _ = std::thread::Builder::new().spawn_scoped(scope, sweep);
        relay(&signals, &ours, keeper, caller.ids.parent)
    });
    let limited = limiter.finish();
    drop(ours);
    let ended = retry_on_intr(|| waitpid(Some(keeper), WaitOptions::empty()));
    drop(limiter);
    let is_interrupted = relayed.context("cannot pass signals on")?;
    let (_, status) = ended.ok().flatten().context("cannot wait for the keeper")?;
    if let Some(signal) = status.terminating_signal() {
        let keeper = caller.ids.pid;
        containment::kill_all(
            &Ids {
                keeper,
                ..caller.ids
            },
            containment::runs_an_image,
        );
        // Under a cgroup's limit, the kernel may have chosen the keeper to kill.
        return limited?.with_context(|| {
            let signal = signal_name(signal);
            format!("the keeper was killed by {signal}, so the program has been ended")
        });
    }
    // The keeper has removed it, or said why not.
    std::mem::forget(tmp);
    if is_interrupted && !is_learning {
        sys::raise_default(libc::SIGINT);
    }
    let status = status.exit_status().and_then(|code| code.try_into().ok());
    Ok(broker
        .finish(limited?.or(status).unwrap_or(OWN_FAILURE))
        .unwrap_or(OWN_FAILURE))
}

/// Returns when the keeper has ended. True if the program died of a `SIGINT` that our parent
/// may have got too: a shell then leaves its script only if we die of it as well.
fn relay(signals: &OwnedFd, link: &OwnedFd, keeper: Pid, parent: i32) -> rustix::io::Result<bool> {
    // A keeper that no longer listens is about to end.
    let tell = |byte| _ = send(link, &[byte], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    let (mut was_sent, mut was_fatal) = (false, false);
    // Until the keeper has heard of each `SIGCONT`, its word on a stop is out of date.
    let mut unheard = 0u32;
    loop {
        let mut ready = [signals, link].map(|fd| PollFd::new(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut ready, None))?;
        if let Ok(info) = sys::next_signal(signals) {
            let (signal, sender) = (info.ssi_signo.to_le_bytes()[0], info.ssi_pid as i32);
            was_sent |= i32::from(signal) == libc::SIGINT && (sender == 0 || sender != parent);
            if sender != keeper.as_raw_nonzero().get() {
                unheard += u32::from(i32::from(signal) == libc::SIGCONT);
                tell(signal);
            }
        } else if !ready[1].revents().is_empty() {
            let mut byte = [0];
            match rustix::io::read(link, &mut byte) {
                Ok(0) | Err(Errno::CONNRESET) => return Ok(was_sent && was_fatal),
                result => result?,
            };
            match byte {
                [INTERRUPTED] => was_fatal = true,
                [CONTINUED] => unheard = unheard.saturating_sub(1),
                // So a shell sees the job stop.
                [signal] if unheard == 0 => sys::raise_default(signal.into()),
                _ => {}
            }
        }
    }
}
