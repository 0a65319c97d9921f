//! `examples/backup`: copying many small files, with their permissions and times.

use std::fs::{self, File};
use std::mem;
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};
use limen_anycall::{Engine, Routine, routine};
use tempfile::TempDir;

use super::{Job, Round, call, folder_in_memory};
use crate::clock::time;

const FILES: usize = 2000;
const FILE_SIZE: std::ops::RangeInclusive<usize> = 1..=4096;
const MAX_FILES: usize = 256;

/// `struct batch` of `copy_files.h`.
#[repr(C, align(4096))]
struct Batch {
    next: usize,
    count: usize,
    stat: libc::stat,
    names: [[u8; 256]; MAX_FILES],
    buffer: [u8; 64 << 10],
}

pub struct Backup {
    from: TempDir,
    files: Vec<(String, Vec<u8>)>,
    batch: Box<Batch>,
}

impl Backup {
    pub fn new() -> Result<Self> {
        let (from, mut random) = (folder_in_memory()?, fastrand::Rng::with_seed(1));
        let mut files = Vec::new();
        for number in 0..FILES {
            let (name, mut bytes) = (format!("file-{number}"), vec![0; random.usize(FILE_SIZE)]);
            random.fill(&mut bytes);
            fs::write(from.path().join(&name), &bytes)?;
            files.push((name, bytes));
        }
        // SAFETY: a batch has only integers.
        let batch = Box::new(unsafe { mem::zeroed() });
        Ok(Self { from, files, batch })
    }

    /// Returns the crossings.
    fn copy(&mut self, engine: Engine, from: &File, to: &File) -> Result<u64> {
        let mut crossings = 0;
        for files in self.files.chunks(MAX_FILES) {
            for (place, (name, _)) in self.batch.names.iter_mut().zip(files) {
                place[..name.len()].copy_from_slice(name.as_bytes());
                place[name.len()] = 0;
            }
            (self.batch.next, self.batch.count) = (0, files.len());
            let batch = &raw mut *self.batch as i64;
            let args = [batch, from.as_raw_fd().into(), to.as_raw_fd().into()];
            // SAFETY: it writes only to the batch, and closes only what it has opened.
            crossings += unsafe { call(routine!(copy_files), engine, args) }?.crossings;
        }
        Ok(crossings)
    }
}

impl Job for Backup {
    fn name(&self) -> String {
        "backup".into()
    }

    fn unit(&self) -> &'static str {
        "a file"
    }

    fn routine(&self) -> &'static Routine {
        routine!(copy_files)
    }

    /// It can set neither permissions nor times.
    fn has_uring(&self) -> bool {
        false
    }

    fn round(&mut self, engine: Engine) -> Result<Round> {
        let copy = folder_in_memory()?;
        let (from, to, mut crossings) = (File::open(&self.from)?, File::open(&copy)?, 0);
        let cost = time(|| self.copy(engine, &from, &to).map(|count| crossings = count))?;
        for (name, bytes) in &self.files {
            ensure!(
                fs::read(copy.path().join(name))? == *bytes,
                "the copy of {name} differs"
            );
        }
        Ok(Round {
            cost,
            units: FILES as f64,
            crossings: crossings as f64,
        })
    }
}
