//! getpid and the search again, while a seccomp filter or audit looks at each call.
//!
//! Audit stays on for every new task until the next boot, so this is for a guest only.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use super::{micro, search};
use crate::Report;
use crate::clock::Clock;

/// From `<linux/audit.h>`
const AUDIT_SET: u32 = 1001;
const AUDIT_STATUS_ENABLED: u32 = 1;

/// Gives this thread a filter that allows everything. The kernel answers from its cache, as it
/// does for every call that a filter allows whatever its arguments.
fn install_filter() -> Result<()> {
    let mut allow = libc::sock_filter {
        code: libc::BPF_RET.try_into()?,
        jt: 0,
        jf: 0,
        k: libc::SECCOMP_RET_ALLOW,
    };
    let program = libc::sock_fprog {
        len: 1,
        filter: &raw mut allow,
    };
    let mode = u64::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel only reads the program, which outlives the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
    ensure!(result == 0, io::Error::last_os_error());
    Ok(())
}

/// Threads that start from now on have an audit context. There are no rules.
fn enable_audit() -> Result<()> {
    // SAFETY: it takes no pointer.
    let fd = unsafe { libc::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_AUDIT) };
    ensure!(fd >= 0, io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nobody else has seen it.
    let mut socket = unsafe { File::from_raw_fd(fd) };
    // A netlink header, and the first two fields of `struct audit_status`.
    let kind = AUDIT_SET | (u32::try_from(libc::NLM_F_REQUEST)? << u16::BITS);
    let mut words = [0, kind, 0, 0, AUDIT_STATUS_ENABLED, 1];
    words[0] = size_of_val(&words).try_into()?;
    Ok(socket.write_all(words.map(u32::to_le_bytes).as_flattened())?)
}

fn measure(report: &mut Report, watcher: &str, paths: &[CString]) -> Result<()> {
    let clock = Clock::Instructions;
    let name = format!("{watcher}-getpid");
    micro::compare_getpid(report, clock, &name, micro::MAX_CALLS)?;
    search::compare_on_sample(report, clock, &format!("{watcher}-search"), paths)
}

fn in_new_thread(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("a benchmark panicked"))?
}

pub fn run(report: &mut Report, paths: &[CString]) -> Result<()> {
    in_new_thread(|| {
        install_filter().context("cannot install a seccomp filter")?;
        measure(report, "seccomp", paths)
    })?;
    enable_audit().context("cannot switch audit on")?;
    in_new_thread(|| measure(report, "audit", paths))
}
