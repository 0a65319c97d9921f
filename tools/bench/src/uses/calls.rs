//! Calls that do next to nothing, where a crossing is most of the cost.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};
use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};
use limen_anycall::{Engine, Routine, routine};

use super::{Job, Round, call, folder_in_memory};
use crate::clock::time;

/// Calls in one run or submission.
const BATCH: u32 = 256;
const BATCHES: u32 = 32;
const READ_SIZE: u8 = 64;

pub fn getpid_routine() -> &'static Routine {
    routine!(bench_getpid)
}

/// Measures `batch`, which returns its crossings.
fn batches(mut batch: impl FnMut() -> Result<u64>) -> Result<Round> {
    let mut crossings = 0;
    let cost = time(|| (0..BATCHES).try_for_each(|_| batch().map(|count| crossings += count)))?;
    Ok(Round {
        cost,
        units: (BATCH * BATCHES).into(),
        crossings: crossings as f64,
    })
}

/// Measures batches of `entry`, each of which must give `result`.
///
/// # Safety
///
/// What `entry` points to must outlive this call.
unsafe fn by_uring(entry: &squeue::Entry, result: i32) -> Result<Round> {
    let mut ring: IoUring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .build(BATCH)?;
    let entries = vec![entry.clone(); BATCH as usize];
    batches(|| {
        // SAFETY: our contract keeps the entry's memory, and all complete before we return.
        unsafe { ring.submission().push_multiple(&entries) }?;
        ring.submit_and_wait(entries.len())?;
        let right = ring.completion().filter(|done| done.result() == result);
        ensure!(right.count() == entries.len(), "io_uring failed");
        Ok(1)
    })
}

/// `getpid`. io_uring lacks that, and does its `NOP`.
pub struct Getpid;

impl Job for Getpid {
    fn name(&self) -> String {
        "getpid".into()
    }

    fn unit(&self) -> &'static str {
        "a call"
    }

    fn routine(&self) -> &'static Routine {
        getpid_routine()
    }

    fn round(&mut self, engine: Engine) -> Result<Round> {
        if engine == Engine::Uring {
            // SAFETY: it points to nothing.
            return unsafe { by_uring(&opcode::Nop::new().build(), 0) };
        }
        // SAFETY: the routine takes a count, and touches nothing.
        batches(|| Ok(unsafe { call(getpid_routine(), engine, [BATCH.into()]) }?.crossings))
    }
}

/// `pread` of a few bytes from a file that is in the page cache.
pub struct Pread(File);

impl Pread {
    pub fn new() -> Result<Self> {
        let mut file = tempfile::tempfile_in(folder_in_memory()?)?;
        file.write_all(&[1; READ_SIZE as usize])?;
        Ok(Self(file))
    }
}

impl Job for Pread {
    fn name(&self) -> String {
        "pread".into()
    }

    fn unit(&self) -> &'static str {
        "a call"
    }

    fn routine(&self) -> &'static Routine {
        routine!(bench_pread)
    }

    fn round(&mut self, engine: Engine) -> Result<Round> {
        let (fd, mut buffer) = (self.0.as_raw_fd(), [0_u8; READ_SIZE as usize]);
        let to = buffer.as_mut_ptr();
        if engine == Engine::Uring {
            let entry = opcode::Read::new(Fd(fd), to, READ_SIZE.into()).build();
            // SAFETY: the buffer is there until we return.
            return unsafe { by_uring(&entry, READ_SIZE.into()) };
        }
        let args = [fd.into(), to as i64, READ_SIZE.into(), BATCH.into()];
        batches(|| {
            // SAFETY: it writes only to the buffer, whose size it is given.
            let run = unsafe { call(routine!(bench_pread), engine, args) }?;
            ensure!(
                run.value == i64::from(READ_SIZE) * i64::from(BATCH),
                "a read was short"
            );
            Ok(run.crossings)
        })
    }
}
