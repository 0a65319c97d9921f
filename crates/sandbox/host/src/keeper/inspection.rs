//! Opens a sandbox's private files in /proc for a delegate. Under Yama only an ancestor may, and
//! a delegate that has changed its user may not.

use std::fs;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::rpc::Packet;

/// Where `startstack` is among the fields of `stat` that follow the name.
const STACK_FIELD: usize = 25;

/// The files that can be asked for.
#[derive(Clone, Copy)]
pub enum Inspected {
    Memory,
    Maps,
    Descriptor,
    DescriptorInfo,
    /// The memory, for the program itself to read and write.
    Debugged,
}

/// Whether Yama lets any process debug the others of its user.
fn is_debugging_free() -> bool {
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope") {
        Ok(scope) => scope.trim() == "0",
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    }
}

fn stack_start(sandbox: i32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{sandbox}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = std::str::from_utf8(after_name).ok()?.split_whitespace();
    fields.nth(STACK_FIELD)?.parse().ok()
}

/// Answers `Method::Inspect` for one of the run's sandboxes.
pub fn inspect(sandbox: i32, file: u64, fd: u64) -> Result<Packet> {
    let (name, flags) = match file {
        _ if file == Inspected::Memory as u64 => ("mem".into(), OFlags::RDONLY),
        _ if file == Inspected::Maps as u64 => ("maps".into(), OFlags::RDONLY),
        _ if file == Inspected::DescriptorInfo as u64 => (format!("fdinfo/{fd}"), OFlags::RDONLY),
        _ if file == Inspected::Debugged as u64 && !is_debugging_free() => return Err(Errno::PERM),
        _ if file == Inspected::Debugged as u64 => ("mem".into(), OFlags::RDWR),
        _ => (format!("fd/{fd}"), OFlags::PATH),
    };
    let path = format!("/proc/{sandbox}/{name}");
    let file = rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())?;
    Ok(Packet {
        fds: vec![file],
        ..Packet::answer(&[stack_start(sandbox).ok_or(Errno::SRCH)?])
    })
}
