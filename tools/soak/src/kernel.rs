//! The guest kernel's settings, and what it holds.

use std::{fs, io};

use anyhow::{Context, Result};
use limen_bpf::{bpf, command};

const DEBUG: &str = "/sys/kernel/debug";
const INJECTORS: [&str; 2] = ["failslab", "fail_page_alloc"];
/// How many failures each injector may make. It counts them down.
const BUDGET: u64 = 1 << 30;

pub fn set(path: &str, value: &str) -> Result<()> {
    fs::write(path, value).with_context(|| format!("cannot write {value} to {path}"))
}

/// Has some allocations fail in processes that call [`inject_failures`].
pub fn arm_injectors() -> Result<()> {
    set(&format!("{DEBUG}/fail_page_alloc/min-order"), "0")?;
    set(&format!("{DEBUG}/fail_page_alloc/ignore-gfp-highmem"), "N")?;
    for injector in INJECTORS {
        for (knob, value) in [
            ("task-filter", "Y"),
            ("ignore-gfp-wait", "N"),
            ("verbose", "0"),
            ("times", &BUDGET.to_string()),
            // One in 500.
            ("interval", "5"),
            ("probability", "1"),
        ] {
            set(&format!("{DEBUG}/{injector}/{knob}"), value)?;
        }
    }
    Ok(())
}

/// How many allocations were made to fail.
pub fn injected() -> Result<u64> {
    let used = |injector| {
        let left = fs::read_to_string(format!("{DEBUG}/{injector}/times"))?;
        Ok(BUDGET - left.trim().parse::<u64>()?)
    };
    INJECTORS.into_iter().map(used).sum()
}

/// Lets this thread's allocations fail, and those of all that it starts.
pub fn inject_failures() -> io::Result<()> {
    fs::write("/proc/thread-self/make-it-fail", "1")
}

/// Counts the BPF objects that a `BPF_*_GET_NEXT_ID` command lists.
fn count_ids(command: u32) -> u64 {
    let (mut attr, mut count) = ([0_u32; 3], 0);
    // SAFETY: the command reads `start_id` and writes `next_id`, the first two of these words.
    while unsafe { bpf(command, &mut attr) }.is_ok() {
        (attr[0], count) = (attr[1], count + 1);
    }
    count
}

/// What a dead worker could leave behind that is still referred to, so that kmemleak would miss it.
#[derive(Debug, PartialEq)]
pub struct Resources {
    programs: u64,
    maps: u64,
    pinned_pages: i64,
    processes: usize,
}

impl Resources {
    pub fn now() -> Result<Self> {
        let vmstat = fs::read_to_string("/proc/vmstat")?;
        let pins = |name: &str| -> Result<i64> {
            let value = vmstat.lines().find_map(|line| line.strip_prefix(name));
            Ok(value.context("the kernel counts no pins")?.trim().parse()?)
        };
        // A kernel thread or a zombie has no program.
        let has_program = |entry: &fs::DirEntry| entry.path().join("exe").read_link().is_ok();
        Ok(Self {
            programs: count_ids(command::PROG_GET_NEXT_ID),
            maps: count_ids(command::MAP_GET_NEXT_ID),
            pinned_pages: pins("nr_foll_pin_acquired ")? - pins("nr_foll_pin_released ")?,
            processes: fs::read_dir("/proc")?.flatten().filter(has_program).count(),
        })
    }
}
