//! What the kernel is asked after the command: whether it is tainted, and what it leaked.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const TAINTED: &str = "/proc/sys/kernel/tainted";
const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";

/// `TAINT_BAD_PAGE`, `TAINT_DIE`, `TAINT_WARN` and `TAINT_SOFTLOCKUP`.
const BUG_TAINTS: u64 = (1 << 5) | (1 << 7) | (1 << 9) | (1 << 14);
/// kmemleak reports no object younger than this (`MSECS_MIN_AGE`).
const LEAK_MIN_AGE: Duration = Duration::from_secs(5);

/// Opened before the command runs, since it may change the mounts.
pub struct Checks {
    tainted: File,
    kmemleak: Option<File>,
}

impl Checks {
    pub fn open(scan_for_leaks: bool) -> Result<Self> {
        let kmemleak =
            scan_for_leaks.then(|| File::options().read(true).write(true).open(KMEMLEAK));
        Ok(Self {
            tainted: File::open(TAINTED).with_context(|| format!("cannot open {TAINTED}"))?,
            kmemleak: kmemleak
                .transpose()
                .with_context(|| format!("this is no debug kernel: cannot open {KMEMLEAK}"))?,
        })
    }

    pub fn run(self) -> Result<()> {
        if let Some(kmemleak) = self.kmemleak {
            let leaks = scan(kmemleak).context("cannot scan for leaks")?;
            ensure!(
                leaks.is_empty(),
                "kmemleak found leaks:\n{}",
                leaks.trim_end()
            );
        }
        // This catches a warning even if the command silenced the console.
        let taint: u64 = io::read_to_string(self.tainted)?.trim().parse()?;
        ensure!(
            taint & BUG_TAINTS == 0,
            "the kernel reported a bug (its taint is {taint:#x})"
        );
        Ok(())
    }
}

fn scan(mut kmemleak: File) -> io::Result<String> {
    thread::sleep(LEAK_MIN_AGE);
    // An object is a leak only if two scans find it unreferenced and unchanged.
    kmemleak.write_all(b"scan")?;
    kmemleak.write_all(b"scan")?;
    kmemleak.rewind()?;
    let mut leaks = Vec::new();
    kmemleak.read_to_end(&mut leaks)?;
    Ok(String::from_utf8_lossy(&leaks).into())
}
