//! The process that the user started. It takes the program's signals, stops
//! when the program stops, and outlives the delegate.
//!
//! It talks to the delegate in single bytes: signal numbers both ways, to
//! deliver or to stop with, and [`RESUMED`].

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use limen_ring::layout::{MAX_DELEGATES, MAX_VPROCS};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::caller::Caller;
use crate::policy::Policy;
use crate::say::say;
use crate::sys::{self, input, word};
use crate::{OWN_FAILURE, Sandbox, keeper, program};

/// The supervisor runs again after a stop.
pub const RESUMED: u8 = 0;

/// # Safety
/// The process must have one thread.
pub unsafe fn run(sandbox: &Sandbox) -> u8 {
    let name = sandbox.command.first().cloned().unwrap_or_default();
    let search = sandbox.environment.get(std::ffi::OsStr::new("PATH"));
    match program::find(&name, search.map(AsRef::as_ref)) {
        // SAFETY: the caller's promise.
        Ok(program) => unsafe { supervise(sandbox, &program) }.unwrap_or_else(|error| {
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
unsafe fn supervise(sandbox: &Sandbox, program: &Path) -> Result<u8> {
    ensure!(
        (1..=MAX_VPROCS).contains(&sandbox.vprocs)
            && (1..=MAX_DELEGATES).contains(&sandbox.delegates),
        "a run has 1 to {MAX_VPROCS} virtual processors and 1 to {MAX_DELEGATES} delegates"
    );
    let caller = Caller::observe();
    // From here on no signal but SIGKILL leaves the private /tmp behind. The delegate keeps this mask.
    sys::mask_signals(libc::SIG_SETMASK, u64::MAX);
    // If this were ignored, children would leave no status.
    sys::reset_signal(libc::SIGCHLD);
    keeper::raise_file_limit();

    let (policy, tmp) = Policy::new(&sandbox.grants, program)?;
    let null = File::options().read(true).write(true).open("/dev/null");
    let null = OwnedFd::from(null.context("cannot open /dev/null")?);
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let (ours, theirs) = socketpair(family, SocketType::STREAM, flags, None)
        .context("cannot make a socket for the delegate")?;
    let args = [word(-1), input(&u64::MAX), 8, word(libc::SFD_CLOEXEC)];
    // SAFETY: the set has the 8 bytes that the call is told of.
    let signals = unsafe { sys::open(libc::SYS_signalfd4, args) }.context("cannot take signals")?;

    // SAFETY: with one thread, the child is a whole copy of this process.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(std::io::Error::last_os_error()).context("cannot start the delegate");
    }
    let Some(delegate) = Pid::from_raw(child) else {
        drop((ours, signals));
        let status = keeper::run(sandbox, &caller, program, (policy, tmp), theirs, null);
        // SAFETY: this ends the process without returning into the supervisor's callers.
        unsafe { libc::_exit(status.into()) }
    };
    drop((theirs, policy));
    // Whoever reads the program's output must see it end when the program closes it.
    _ = rustix::stdio::dup2_stdin(&null);
    _ = rustix::stdio::dup2_stdout(&null);

    let relayed = relay(&signals, &ours, delegate);
    drop(ours);
    let ended = retry_on_intr(|| waitpid(Some(delegate), WaitOptions::empty()));
    relayed.context("cannot pass signals on")?;
    let (_, status) = ended
        .ok()
        .flatten()
        .context("cannot wait for the delegate")?;
    if let Some(signal) = status.terminating_signal() {
        bail!(
            "the delegate was killed by {}, so the program has ended; writes still buffered are lost",
            keeper::signal_name(signal)
        );
    }
    // The delegate has removed it, or said why not.
    std::mem::forget(tmp);
    let status = status.exit_status().and_then(|code| code.try_into().ok());
    Ok(status.unwrap_or(OWN_FAILURE))
}

/// Returns when the delegate has ended.
fn relay(signals: &OwnedFd, link: &OwnedFd, delegate: Pid) -> rustix::io::Result<()> {
    // A delegate that no longer listens is about to end.
    let tell = |byte| _ = send(link, &[byte], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    loop {
        let mut ready = [signals, link].map(|fd| PollFd::new(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[0].revents().is_empty() {
            // A `struct signalfd_siginfo`: the number is at byte 0, the sender at byte 12.
            let mut info = [0; 128];
            rustix::io::read(signals, &mut info)?;
            if info[12..16] != delegate.as_raw_nonzero().get().to_ne_bytes() {
                tell(info[0]);
            }
        } else {
            let mut signal = [0];
            match rustix::io::read(link, &mut signal) {
                Ok(0) | Err(Errno::CONNRESET) => return Ok(()),
                result => result?,
            };
            stop(signal[0].into());
            tell(RESUMED);
        }
    }
}

/// Stops as the signal's default action does, so that a shell sees the job stop.
fn stop(signal: i32) {
    sys::reset_signal(signal);
    // SAFETY: it runs no handler, as the action is the default.
    unsafe { libc::raise(signal) };
    sys::mask_signals(libc::SIG_UNBLOCK, 1 << (signal - 1));
    sys::mask_signals(libc::SIG_SETMASK, u64::MAX);
}
