//! Ends a guest that has too little memory left to hold its programs.
//!
//! Their pages can always be dropped and read from the host again, so the kernel sees progress
//! and never calls its OOM killer. Such a guest crawls for hours.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::command;
use crate::log::OUT_OF_MEMORY;

const INTERVAL: Duration = Duration::from_secs(1);
/// Memory is short while less than this is available.
const SHORT_KIB: u64 = 16 << 10;
/// While it stays short, the guest may read 64 MiB again that it had to drop,
const MAX_REFAULTS: u64 = 16 << 10;
/// unless few of those reads are for a program's own pages.
const MAX_MAJOR_FAULTS: u64 = 100;

#[derive(Clone, Copy)]
struct Sample {
    available_kib: u64,
    refaults: u64,
    major_faults: u64,
}

/// The first sample since memory became short, if it is.
#[derive(Default)]
struct Shortage(Option<Sample>);

impl Shortage {
    fn is_hopeless(&mut self, now: Sample) -> bool {
        if now.available_kib >= SHORT_KIB {
            self.0 = None;
            return false;
        }
        let start = self.0.get_or_insert(now);
        now.refaults.saturating_sub(start.refaults) > MAX_REFAULTS
            && now.major_faults.saturating_sub(start.major_faults) > MAX_MAJOR_FAULTS
    }
}

/// Opened before the command runs, since it may change the mounts.
struct Counters {
    files: [File; 2],
    text: String,
}

impl Counters {
    fn open() -> io::Result<Self> {
        Ok(Self {
            files: [File::open("/proc/meminfo")?, File::open("/proc/vmstat")?],
            text: String::new(),
        })
    }

    fn sample(&mut self) -> Option<Sample> {
        self.text.clear();
        for file in &mut self.files {
            file.rewind().ok()?;
            file.read_to_string(&mut self.text).ok()?;
        }
        let number = |name: &str| {
            let rest = self.text.lines().find_map(|line| line.strip_prefix(name))?;
            rest.split_whitespace().next()?.parse().ok()
        };
        Some(Sample {
            available_kib: number("MemAvailable:")?,
            refaults: number("workingset_refault_file ")?,
            major_faults: number("pgmajfault ")?,
        })
    }
}

/// Says whether the watch has ended the command.
pub struct Watch(Arc<AtomicBool>);

impl Watch {
    pub fn start() -> Result<Self> {
        let mut counters = Counters::open().context("cannot open the counters of memory")?;
        let ended = Arc::new(AtomicBool::new(false));
        let watch = Self(Arc::clone(&ended));
        let mut shortage = Shortage::default();
        thread::spawn(move || {
            // The first sample makes the buffers, while there is memory for them.
            while !counters.sample().is_some_and(|s| shortage.is_hopeless(s)) {
                thread::sleep(INTERVAL);
            }
            ended.store(true, Ordering::SeqCst);
            command::kill_all();
        });
        Ok(watch)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.0.load(Ordering::SeqCst), OUT_OF_MEMORY);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(samples: &[(u64, u64, u64)]) -> Vec<bool> {
        let mut shortage = Shortage::default();
        let judge = |&(available_kib, refaults, major_faults)| {
            shortage.is_hopeless(Sample {
                available_kib,
                refaults,
                major_faults,
            })
        };
        samples.iter().map(judge).collect()
    }

    #[test]
    fn only_programs_that_are_reread_during_one_shortage_count() {
        let (short, ample, many) = (1000, 100_000, 1_000_000);
        assert_eq!(
            verdicts(&[(short, many, many), (short, 2 * many, 2 * many)]),
            [false, true]
        );
        for harmless in [
            // A small cgroup thrashes.
            [(ample, 0, 0), (ample, many, many), (ample, many, many)],
            // A large file is read again.
            [(short, 0, 0), (short, many, 1), (short, 2 * many, 2)],
            [(short, 0, 0), (ample, many, many), (short, many, many)],
        ] {
            assert_eq!(verdicts(&harmless), [false; 3]);
        }
    }
}
