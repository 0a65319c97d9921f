//! What `CLOCK_MONOTONIC` means here.

use std::time::Instant;

use anyhow::{Result, bail};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Clock {
    /// Time on a real CPU, bare or under KVM.
    Hardware,
    /// In `limen vm --icount`, where a nanosecond is one instruction.
    Instructions,
}

impl Clock {
    pub fn here() -> Result<Self> {
        match std::env::var("LIMEN_VM").as_deref() {
            Ok("icount") => Ok(Self::Instructions),
            Ok("tcg") => bail!(
                "emulated time says nothing about hardware: use `limen vm --icount`, or run this outside"
            ),
            _ => Ok(Self::Hardware),
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Hardware => "ns",
            Self::Instructions => "guest instructions",
        }
    }

    /// Instructions repeat to about 2%, and time does not.
    pub fn rounds(self) -> usize {
        match self {
            Self::Hardware => 15,
            Self::Instructions => 3,
        }
    }
}

/// What `work` takes, in nanoseconds of this clock.
pub fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e9)
}

/// The user and system time of all reaped children, in milliseconds.
pub fn childrens_cpu_time() -> f64 {
    // SAFETY: all zeros are a valid rusage, and getrusage() writes only to it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|time| time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3)
        .sum()
}
