//! Does a piece of work in a child process, which has a time limit and may crash.

use std::fs::File;
use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire::{self, TimedPipe};

/// # Safety
///
/// This process has one thread.
pub unsafe fn isolate<T: Serialize + DeserializeOwned>(
    timeout: Duration,
    work: impl FnOnce() -> T,
) -> Result<T> {
    let (from_child, to_parent) = pipe_with(PipeFlags::CLOEXEC)?;
    // SAFETY: no other thread can hold a lock that the child needs.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error()).context("cannot fork");
    }
    let Some(child) = Pid::from_raw(child) else {
        let sent = catch_unwind(AssertUnwindSafe(|| {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            wire::send(File::from(to_parent), &work())
        }));
        // SAFETY: it ends the child without running the parent's destructors.
        unsafe { libc::_exit(i32::from(!matches!(sent, Ok(Ok(()))))) }
    };
    drop(to_parent);

    let mut answer = Vec::new();
    let read = TimedPipe(from_child, timeout).read_to_end(&mut answer);
    if read.is_err() {
        // The verifier gives up when a signal is pending.
        process::kill_process(child, Signal::KILL)?;
    }
    let ended = process::waitpid(Some(child), WaitOptions::empty())?;
    match (read, ended.and_then(|(_, end)| end.terminating_signal())) {
        (Err(error), _) if error.kind() == io::ErrorKind::TimedOut => {
            bail!("the load took more than {timeout:?}: raise --timeout")
        }
        (Err(error), _) => Err(error.into()),
        (Ok(_), Some(signal)) => bail!("the load crashed, with signal {signal}"),
        (Ok(_), None) => serde_json::from_slice(&answer).context("the load gave no result"),
    }
}
