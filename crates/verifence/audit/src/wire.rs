//! What the driver and a worker say to each other, as lines of JSON.
//!
//! The worker starts with its kernel's release. Then each [`Request`] is followed by an object's
//! bytes and answered by a [`Reply`]. An empty line says that the worker is still at work.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::{Defences, Options, Program, SectionType, Setting};

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub size: usize,
    pub set: Vec<Setting>,
    pub options: Options,
    pub defences: Vec<Defences>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub assumed: Vec<String>,
    /// Those of the request's settings whose variables the object has.
    pub applied: Vec<Setting>,
    /// Those of the request's types whose sections the object has.
    pub typed: Vec<SectionType>,
    /// The programs, once for each of the request's defences.
    pub programs: Vec<Vec<Program>>,
}

pub type Reply = Result<Findings, String>;

pub fn send(mut to: impl Write, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)?;
    Ok(to.flush()?)
}

/// A pipe on which a read or a write fails with `TimedOut` when the other end is idle this long.
pub struct TimedPipe<T>(pub T, pub Duration);

impl<T: AsFd> TimedPipe<T> {
    fn wait(&self, event: PollFlags) -> io::Result<()> {
        let limit = Timespec::try_from(self.1).ok();
        match poll(&mut [PollFd::new(&self.0, event)], limit.as_ref())? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => Ok(()),
        }
    }
}

impl<T: AsFd> Read for TimedPipe<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait(PollFlags::IN)?;
        Ok(rustix::io::read(&self.0, buffer)?)
    }
}

impl<T: AsFd> Write for TimedPipe<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.wait(PollFlags::OUT)?;
        // A pipe that is ready takes this much without blocking.
        let bytes = &bytes[..bytes.len().min(libc::PIPE_BUF)];
        Ok(rustix::io::write(&self.0, bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
