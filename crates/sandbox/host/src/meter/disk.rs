//! How much the private folders and the overlays hold.
//!
//! Going through a large tree is dear. So that is done often only while the free space of their
//! file systems falls by more than the run has left.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use limen_policy::fs::usage::Usage;

use super::descendants::{Descendants, Stat};

/// How often to count even if the free space does not fall, unless a count takes long.
const RECOUNT: Duration = Duration::from_millis(500);
/// The next such count comes at least this many times as late as the last one took.
const REST: u32 = 20;
/// A count can fail because the program is changing the tree, but not this often in a row.
const ATTEMPTS: usize = 3;
/// The unit of `st_blocks`.
const BLOCK: u64 = 512;

pub struct DiskGauge {
    folders: Usage,
    /// What the last count found, and the free space before it.
    used: u64,
    free_then: u64,
    next_count: Instant,
}

impl DiskGauge {
    pub fn new(folders: Usage) -> Self {
        Self {
            folders,
            used: 0,
            free_then: 0,
            next_count: Instant::now(),
        }
    }

    /// The bytes of the open files that have been removed from the folders, or never had a name.
    fn nameless(&self, processes: &[Stat]) -> u64 {
        let is_ours = |link: &Path| fs::read_link(link).is_ok_and(|it| self.folders.has_path(&it));
        let lists = processes
            .iter()
            .flat_map(|it| fs::read_dir(format!("/proc/{}/fd", it.pid)));
        let links = lists.flatten().flatten().map(|entry| entry.path());
        let files = links.filter(|link| is_ours(link)).flat_map(fs::metadata);
        let sizes: HashMap<_, _> = files
            .filter(|file| file.nlink() == 0)
            .map(|file| ((file.dev(), file.ino()), file.blocks() * BLOCK))
            .collect();
        sizes.values().sum()
    }

    /// Counts in full. It fails if the tree is too deep to measure.
    pub fn count(&mut self, run: &mut Descendants) -> io::Result<u64> {
        let start = Instant::now();
        self.free_then = self.folders.free_bytes();
        // In this order, a file that is removed meanwhile is not counted twice.
        run.refresh();
        let nameless = self.nameless(run.members());
        let retry = |last: rustix::io::Result<u64>, _| last.or_else(|_| self.folders.bytes());
        self.used = nameless + (1..ATTEMPTS).fold(self.folders.bytes(), retry)?;
        self.next_count = Instant::now() + RECOUNT.max(start.elapsed() * REST);
        Ok(self.used)
    }

    /// The bytes in use. Below the limit it may be an estimate.
    pub fn read(&mut self, run: &mut Descendants, limit: u64) -> io::Result<u64> {
        let estimate = self.used + self.free_then.saturating_sub(self.folders.free_bytes());
        if estimate <= limit && Instant::now() < self.next_count {
            return Ok(estimate);
        }
        self.count(run)
    }
}
