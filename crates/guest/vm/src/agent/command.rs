//! Runs the job's command, and ends whatever it leaves behind.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, WaitOptions, setsid, wait};

use crate::job::Job;

/// Returns the status as a shell gives it.
pub fn run(job: &Job, [stdin, stdout, mut stderr]: [File; 3]) -> Result<u8> {
    let mut command = Command::new(&job.argv[0]);
    command
        .args(&job.argv[1..])
        .env_clear()
        .envs(job.env.iter().cloned());
    command
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr.try_clone()?);
    // SAFETY: the closure makes one system call; it neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
    let spawned = command.spawn();
    drop(command);

    let pid = match spawned {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            // The status says enough if stderr has no reader.
            let _ = writeln!(
                stderr,
                "limen vm: cannot run {}: {error}",
                job.argv[0].to_string_lossy()
            );
            return Ok(if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            });
        }
    };
    reap_until(pid).context("cannot wait for the command")
}

/// Reaps orphans, as init must, until `command` ends.
fn reap_until(command: Pid) -> Result<u8> {
    loop {
        match retry_on_intr(|| wait(WaitOptions::empty()))? {
            Some((pid, status)) if pid == command => {
                if let Some(code) = status
                    .exit_status()
                    .or(status.terminating_signal().map(|n| 128 + n))
                {
                    return Ok(code.try_into()?);
                }
            }
            _ => {}
        }
    }
}

/// Kills every other process.
pub fn kill_all() {
    // SAFETY: kill takes no pointer. Pid -1 is every process in the guest but this one.
    unsafe { libc::kill(-1, libc::SIGKILL) };
}

/// Ends every other process, which closes the pipes that they hold.
pub fn kill_the_rest() -> Result<(), Errno> {
    kill_all();
    loop {
        match wait(WaitOptions::empty()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::CHILD) => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}
