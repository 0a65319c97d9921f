//! A C program's part in a test that also has a side outside the sandbox.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::compile::{GLIBC, scratch};
use crate::place::Place;
use crate::running::Running;

/// A run that has yet to start.
pub struct Role {
    /// The test may change it.
    pub command: Command,
    dir: TempDir,
}

impl Role {
    /// `ROLE(name)` of `c/TOPIC.c`, in a new folder and with a pipe for stdin.
    pub fn new(place: &Place, topic: &str, name: &str) -> Self {
        // A failing test's output then ends with the run that failed.
        eprintln!("{topic} {name}: {place:?}");
        let dir = scratch();
        let mut command = place.command(dir.path(), GLIBC.of(topic), &[name]);
        command.stdin(Stdio::piped());
        Self { command, dir }
    }

    /// Starts it with this soft limit.
    pub fn soft_limit(&mut self, resource: Resource, value: u64) -> &mut Self {
        let limit = Rlimit {
            current: Some(value),
            ..getrlimit(resource)
        };
        let lower = move || Ok(setrlimit(resource, limit)?);
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { self.command.pre_exec(lower) };
        self
    }

    /// Starts it.
    pub fn start(&mut self) -> Running {
        Running::start(&mut self.command)
    }

    /// A path in its folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}
