//! A command that is being measured, with all the processes that it starts.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

/// For how long a job may say nothing before it counts as hung.
const HANG_TIMEOUT: Timespec = Timespec {
    tv_sec: 120,
    tv_nsec: 0,
};

/// Dropping it kills what is left of it.
pub struct Job {
    program: String,
    child: Child,
    /// What has come from stdout and stderr.
    output: [Vec<u8>; 2],
}

/// Reads what a pipe has, and drops the pipe at its end.
fn take(pipe: &mut Option<impl Read>, output: &mut Vec<u8>) -> Result<()> {
    let mut piece = [0; 4096];
    match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut piece))? {
        0 => *pipe = None,
        len => output.extend(&piece[..len]),
    }
    Ok(())
}

fn parent_of(pid: i32) -> Option<i32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
}

/// A process and its descendants.
pub fn family(first: i32) -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let all: Vec<_> = pids
        .filter_map(|pid| Some((pid, parent_of(pid)?)))
        .collect();
    let mut family = vec![first];
    let mut done = 0;
    while let Some(&member) = family.get(done) {
        let children = all.iter().filter(|&&(_, parent)| parent == member);
        family.extend(children.map(|&(pid, _)| pid));
        done += 1;
    }
    family
}

/// The CPU time of a process's threads, past and present. `None` if it has gone.
fn cpu_seconds(pid: i32) -> Option<f64> {
    let mut clock = 0;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: both calls write only to the variables that they are given.
    let found = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    found.then(|| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

impl Job {
    pub fn start(command: &mut Command) -> Result<Self> {
        let program = command.get_program().to_string_lossy().into_owned();
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Ok(Self {
            child: command
                .spawn()
                .with_context(|| format!("cannot run {program}"))?,
            program,
            output: Default::default(),
        })
    }

    /// Asks it to end, and waits.
    pub fn terminate(self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let _ = self.finish();
    }

    /// Sends it a signal, and waits for success.
    pub fn stop(self, signal: Signal) -> Result<()> {
        kill_process(Pid::from_child(&self.child), signal)?;
        self.finish().map(drop)
    }

    /// Runs a command that must succeed, and gives its stdout.
    pub fn output(command: &mut Command) -> Result<String> {
        Self::start(command)?.finish()
    }

    /// Waits for more output. False if both pipes have ended.
    fn read(&mut self) -> Result<bool> {
        let Child { stdout, stderr, .. } = &mut self.child;
        let mut fds = Vec::new();
        fds.extend(stdout.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        fds.extend(stderr.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        if fds.is_empty() {
            return Ok(false);
        }
        ensure!(
            poll(&mut fds, Some(&HANG_TIMEOUT))? > 0,
            "{} hangs",
            self.program
        );
        if stdout.is_some() && !fds[0].revents().is_empty() {
            take(stdout, &mut self.output[0])?;
        } else {
            take(stderr, &mut self.output[1])?;
        }
        Ok(true)
    }

    fn output_tail(&self) -> String {
        let text = String::from_utf8_lossy(&self.output.concat()).into_owned();
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(3)..].join("\n")
    }

    /// Waits until stdout has shown `text`.
    pub fn wait_for(&mut self, text: &str) -> Result<()> {
        while !String::from_utf8_lossy(&self.output[0]).contains(text) {
            if !self.read()? {
                bail!("{} ended early: {}", self.program, self.output_tail());
            }
        }
        Ok(())
    }

    /// Waits for success, and gives all of stdout.
    pub fn finish(mut self) -> Result<String> {
        while self.read()? {}
        let status = self.child.wait()?;
        ensure!(
            status.success(),
            "{} failed ({status}): {}",
            self.program,
            self.output_tail()
        );
        Ok(String::from_utf8_lossy(&self.output[0]).into())
    }

    /// Fails if it has ended.
    pub fn check(&mut self) -> Result<()> {
        if self.child.try_wait()?.is_some() {
            while self.read()? {}
            bail!("{} ended early: {}", self.program, self.output_tail());
        }
        Ok(())
    }

    pub fn processes(&self) -> Vec<i32> {
        family(Pid::from_child(&self.child).as_raw_nonzero().get())
    }

    /// Runs `work`, and gives the CPU seconds that all the job's processes used meanwhile.
    pub fn cpu_during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let times = || -> HashMap<i32, f64> {
            let time = |pid| Some((pid, cpu_seconds(pid)?));
            self.processes().into_iter().filter_map(time).collect()
        };
        // A server may listen before it has started its workers.
        let (before, result, after) = (times(), work()?, times());
        ensure!(
            before.keys().all(|pid| after.contains_key(pid)),
            "a process of {} has ended",
            self.program
        );
        Ok((
            result,
            after.values().sum::<f64>() - before.values().sum::<f64>(),
        ))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            for pid in self.processes().into_iter().filter_map(Pid::from_raw) {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = self.child.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_includes_its_grandchildren() {
        let script = "sh -c 'sleep 100 & echo started; wait'; true";
        let mut job = Job::start(Command::new("sh").args(["-c", script])).unwrap();
        job.wait_for("started").unwrap();
        let processes = job.processes();
        assert_eq!(processes.len(), 3);
        assert!(cpu_seconds(processes[1]).unwrap() > 0.0);
    }
}
