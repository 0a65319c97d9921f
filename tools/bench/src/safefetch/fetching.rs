//! Short calls that all fetch, where SafeFetch has the least other work to hide behind.

use std::fs::File;
use std::io::{IoSlice, Read, Write};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::meter::Meter;
use super::{latency, streams};

pub fn run(meter: &mut Meter) -> Result<()> {
    latency::paths(meter)?;
    let file = File::create("polled")?;
    latency::select(meter, "select", &file, 10)?;
    let mut fds = vec![PollFd::new(&file, PollFlags::OUT); 10];
    meter.measure("poll", 500, &mut || {
        let ready = poll(&mut fds, Some(&Timespec::default()))?;
        ensure!(ready == fds.len(), "only {ready} descriptors are writable");
        Ok(())
    })?;
    latency::signals(meter)?;

    // One thread is at both ends, so no switch of tasks counts.
    let mut message = [1; 64];
    let [mut near, mut far] = streams::pipes()?;
    meter.measure("pipe", 500, &mut || {
        near.output.write_all(&message)?;
        Ok(far.input.read_exact(&mut message)?)
    })?;
    let [mut near, mut far] = streams::unix()?;
    let parts = [[1; 32]; 4];
    // Half of each part, so that the segments do not touch.
    let segments = parts.each_ref().map(|part| IoSlice::new(&part[..16]));
    meter.measure("socket-writev", 500, &mut || {
        let written = near.output.write_vectored(&segments)?;
        ensure!(written == message.len(), "a short write");
        Ok(far.input.read_exact(&mut message)?)
    })
}
