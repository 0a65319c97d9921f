//! The machine's memory as a run with `--max-memory` sees it, so that runtimes size themselves by
//! the limit.

use std::mem::offset_of;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::bytes::Bytes;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

const KILOBYTE: u64 = 1024;

struct Budget {
    limit: u64,
    /// In memory that the meter and the delegates share.
    used: &'static AtomicU64,
}

static BUDGET: OnceLock<Budget> = OnceLock::new();

/// Sets the limit for this process and those that it forks.
pub fn set(limit: u64) -> rustix::io::Result<()> {
    let (access, len) = (ProtFlags::READ | ProtFlags::WRITE, size_of::<AtomicU64>());
    // SAFETY: a new mapping of zeroes, which is never removed.
    let used = unsafe { &*mmap_anonymous(ptr::null_mut(), len, access, MapFlags::SHARED)?.cast() };
    BUDGET.get_or_init(|| Budget { limit, used });
    Ok(())
}

pub fn note_used(bytes: u64) {
    BUDGET.get().inspect(|it| it.used.store(bytes, Relaxed));
}

/// The total and the free bytes of the run, if it has a limit.
fn bounds() -> Option<(u64, u64)> {
    let Budget { limit, used } = BUDGET.get()?;
    Some((*limit, limit.saturating_sub(used.load(Relaxed))))
}

/// Cuts a `struct sysinfo` down to the limit. On x86-64 its sizes are in bytes.
pub fn cut_sysinfo(info: Bytes) {
    let Some((total, free)) = bounds() else {
        return;
    };
    for (at, most) in [
        (offset_of!(libc::sysinfo, totalram), total),
        (offset_of!(libc::sysinfo, freeram), free),
        (offset_of!(libc::sysinfo, sharedram), total - free),
        (offset_of!(libc::sysinfo, bufferram), 0),
        (offset_of!(libc::sysinfo, totalswap), 0),
        (offset_of!(libc::sysinfo, freeswap), 0),
    ] {
        let mut bytes = [0; size_of::<u64>()];
        info.read(at, &mut bytes);
        info.write(at, &u64::from_ne_bytes(bytes).min(most).to_ne_bytes());
    }
}

pub(crate) fn is_set() -> bool {
    BUDGET.get().is_some()
}

/// The name and the bytes of a line such as `MemFree:  8 kB`.
pub fn kilobytes(line: &str) -> Option<(&str, u64)> {
    let (name, count) = line.strip_suffix(" kB")?.split_once(':')?;
    Some((
        name,
        count
            .trim_start()
            .parse::<u64>()
            .ok()?
            .saturating_mul(KILOBYTE),
    ))
}

/// The host's /proc/meminfo, cut down to the limit. The run has no swap and no caches of its own.
pub(crate) fn meminfo(hosts: &str) -> String {
    let (total, free) = bounds().unwrap_or((u64::MAX, u64::MAX));
    let rewrite = |line: &str| {
        let Some((name, bytes)) = kilobytes(line) else {
            return format!("{line}\n");
        };
        let most = match name {
            "MemTotal" | "CommitLimit" => total,
            "MemFree" | "MemAvailable" => free,
            "Buffers" | "Cached" | "SReclaimable" | "SwapCached" | "SwapTotal" | "SwapFree" => 0,
            "Hugepagesize" | "VmallocTotal" => bytes,
            _ => total - free,
        };
        format!(
            "{:<15} {:>8} kB\n",
            format!("{name}:"),
            bytes.min(most) / KILOBYTE
        )
    };
    hosts.lines().map(rewrite).collect()
}
