//! The guest's console and QEMU's own messages, and the bug reports among them.

use std::fs::File;
use std::io::{self, Read, Seek};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

/// How the first line of a kernel's bug report starts.
///
/// Only the start counts: notices about CPU flaws have "WARNING:" further in.
const REPORTS: &[&str] = &[
    "WARNING:", // WARN(), lockdep, suspicious RCU usage
    "BUG:",     // KASAN, bad page faults, sleeping in atomic context
    "BUG ",     // slab debugging
    "kernel BUG at",
    "Oops:",
    "UBSAN:",
    "Kernel panic",
    "INFO: task ", // hung tasks
    "INFO: trying to register non-static key",
    "rcu: INFO:", // stalls
    "INFO: rcu_", // stalls of the tasks flavours
    "watchdog: BUG:",
    "unreferenced object", // kmemleak
];

/// What the kernel says when the whole guest, and not just a cgroup, has no memory left.
const EXHAUSTED: &[&str] = &[
    "Out of memory: system-wide panic_on_oom",
    "System is deadlocked on memory",
    "Initramfs unpacking failed: write error",
];
pub const OUT_OF_MEMORY: &str = "the guest ran out of memory; give it more with --memory";

/// The most lines that a failure shows.
const SHOWN_LINES: usize = 300;
/// How many of those come before the first report.
const LEADING_LINES: usize = 20;

/// Makes the file that QEMU logs to, through two descriptors.
pub fn create() -> io::Result<File> {
    let file = memfd_create("limen-log", MemfdFlags::CLOEXEC)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file.into())
}

pub struct Log(String);

impl Log {
    pub fn read(mut file: &File) -> io::Result<Self> {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(Self(String::from_utf8_lossy(&bytes).into()))
    }

    /// The first line of the first bug report.
    pub fn report(&self) -> Option<&str> {
        self.0.lines().find_map(as_report)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        EXHAUSTED.iter().any(|words| self.0.contains(words))
    }

    /// A line to add to a report that is the emulator's fault, or nothing.
    pub fn advice(&self) -> &'static str {
        if self.0.contains("#PF: supervisor read access in user mode") {
            "\nThis QEMU faults when a program uses iret, as `limen run` does. Add --append clearcpuid=smap"
        } else {
            ""
        }
    }

    /// The lines around the first report, or else the last lines.
    pub fn excerpt(&self) -> String {
        let lines: Vec<_> = self.0.lines().collect();
        let report = lines.iter().position(|line| as_report(line).is_some());
        let start = report
            .map_or(lines.len(), |line| line.saturating_sub(LEADING_LINES))
            .min(lines.len().saturating_sub(SHOWN_LINES));
        let end = lines.len().min(start + SHOWN_LINES);
        let gap = |count| (count > 0).then(|| format!("[{count} more lines]"));
        let shown = lines[start..end].iter().map(|&line| line.to_owned());
        gap(start)
            .into_iter()
            .chain(shown)
            .chain(gap(lines.len() - end))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

fn as_report(mut line: &str) -> Option<&str> {
    // Skip the time and the caller, which printk may put in brackets.
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        line = rest;
    }
    line = line.trim();
    let leak = line.starts_with("kmemleak: ") && line.contains("new suspected memory leaks");
    (leak || REPORTS.iter().any(|start| line.starts_with(start))).then_some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_are_told_from_notices() {
        for line in [
            "WARNING: kernel/fork.c:12 at copy_process+0x1/0x2, CPU#0: sh/1",
            "WARNING: possible circular locking dependency detected",
            "BUG: KASAN: slab-use-after-free in f+0x1/0x2",
            "BUG kmalloc-8 (Not tainted): Redzone overwritten",
            "Oops: general protection fault, probably for non-canonical address",
            "rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:",
            "INFO: rcu_tasks detected stalls on tasks:",
            "INFO: task sh:70 blocked for more than 120 seconds.",
            "kmemleak: 2 new suspected memory leaks (see /sys/kernel/debug/kmemleak)",
            "Kernel panic - not syncing: Attempted to kill init!",
        ] {
            assert_eq!(as_report(line), Some(line));
            assert_eq!(as_report(&format!("[    1.5][  T1] {line}\r")), Some(line));
        }
        for line in [
            "RETBleed: WARNING: Spectre v2 mitigation leaves CPU vulnerable",
            "kmemleak: Kernel memory leak detector initialized",
            "qemu-system-x86_64: warning: 9p: degraded performance",
            "",
        ] {
            assert_eq!(as_report(line), None);
        }
    }

    #[test]
    fn a_long_log_is_cut_around_its_first_report() {
        let noise = "noise\r\n".repeat(1000);
        let excerpt = Log(format!("{noise}BUG: first\r\n{noise}")).excerpt();
        let lines: Vec<_> = excerpt.lines().collect();
        assert_eq!(lines[0], "[980 more lines]");
        assert_eq!(lines[1 + LEADING_LINES], "BUG: first");
        assert_eq!(lines[1 + SHOWN_LINES..], ["[721 more lines]"]);
        assert!(
            Log(format!("{noise}last"))
                .excerpt()
                .ends_with("noise\nlast")
        );
    }
}
