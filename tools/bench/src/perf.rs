//! Events of the kernel's performance counters.

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

use anyhow::{Result, ensure};
use libbpf_sys::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};

/// Opens an event for everything that runs on this CPU.
pub fn open(mut event: perf_event_attr, cpu: usize) -> Result<File> {
    event.size = size_of_val(&event).try_into()?;
    let (any_task, no_group) = (-1, -1);
    // SAFETY: the kernel touches only `event`, which has the size that it states.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw mut event,
            any_task,
            cpu,
            no_group,
            u64::from(PERF_FLAG_FD_CLOEXEC),
        )
    };
    ensure!(fd >= 0, io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd.try_into()?) })
}
