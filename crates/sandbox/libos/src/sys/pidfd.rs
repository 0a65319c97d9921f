//! Descriptors that stand for processes. The host's own tells when the process has ended, and
//! gives its pid until it has been waited for. The usual calls do the rest with that pid.

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request;
use linux_raw_sys::general::*;

use super::descriptors::{self, create};
use super::{processes, signals};
use crate::files::file::File;
use crate::files::table;
use crate::link::Slot;
use crate::task::signal::Info;
use crate::{Errno, Result, user};

const SIGNAL_THREAD: u32 = 1;
const SIGNAL_THREAD_GROUP: u32 = 2;
const SIGNAL_PROCESS_GROUP: u32 = 4;
/// `PIDFD_GET_INFO` without the size of its argument, and the first such size.
const GET_INFO: u32 = 0xc000_ff0b;
const INFO_SIZE: usize = 64;
const IOCTL_SIZE_SHIFT: u32 = 16;
const IOCTL_SIZE: u32 = 0x3fff << IOCTL_SIZE_SHIFT;

pub fn open(pid: i32, flags: u32) -> Result {
    if pid <= 0 || flags & !O_NONBLOCK != 0 {
        return Err(Errno::EINVAL);
    }
    let make = |slot: &mut Slot, new| slot.call(NO_HANDLE, request::OpenProcess { new, pid });
    Ok(create(flags | O_CLOEXEC, make)?.0)
}

/// `CLONE_PIDFD`: stores a descriptor for the new child at `to`.
pub fn store_for_child(pid: i32, to: usize) {
    // Where children leave no zombie it may be gone, and then the descriptor must be readable.
    let fd = open(pid, 0).or_else(|_| descriptors::eventfd(1, O_CLOEXEC));
    let _ = user::write(to, fd.map_or(-1, |fd| fd as i32));
}

fn pid_of(file: &File) -> Result<i32> {
    Ok(file.call(request::ProcessOf {})? as i32)
}

/// The process whose folder in /proc this is.
fn owner_of_folder(file: &File) -> Option<i32> {
    let (mut slot, room) = (Slot::take(), PATH_MAX as usize);
    let len = slot.call(file.handle, request::PathOf { room }).ok()?;
    let path = slot.get(len);
    let number = core::str::from_utf8(path.strip_prefix(b"/proc/")?).ok()?;
    number.parse().ok()
}

pub fn send_signal(fd: i32, signal: u32, info: usize, flags: u32) -> Result {
    if !matches!(
        flags,
        0 | SIGNAL_THREAD | SIGNAL_THREAD_GROUP | SIGNAL_PROCESS_GROUP
    ) {
        return Err(Errno::EINVAL);
    }
    let file = table::get(fd)?;
    let pid = match pid_of(&file) {
        Err(Errno::EBADF) => owner_of_folder(&file).ok_or(Errno::EBADF)?,
        found => found?,
    };
    let tid = (flags == SIGNAL_THREAD).then_some(pid);
    match (user::read_optional::<Info>(info)?, flags) {
        (Some(given), _) if given.signal != signal => Err(Errno::EINVAL),
        (Some(_), SIGNAL_PROCESS_GROUP) => Err(Errno::EPERM),
        (Some(_), _) => signals::queue(pid, tid, signal, info),
        (None, SIGNAL_PROCESS_GROUP) => signals::kill(-pid, signal),
        (None, SIGNAL_THREAD) => signals::tgkill(pid, pid, signal),
        (None, _) => signals::kill(pid, signal),
    }
}

/// `waitid`, which takes `P_PIDFD` too.
pub fn waitid(kind: u32, id: i32, info_at: usize, options: u32, usage_at: usize) -> Result {
    if kind != P_PIDFD {
        return processes::waitid(kind, id, info_at, options, usage_at);
    }
    let file = table::get(id)?;
    let pid = match pid_of(&file) {
        Err(Errno::ESRCH) => return Err(Errno::ECHILD),
        found => found?,
    };
    if file.current_flags() & O_NONBLOCK == 0 || options & WNOHANG != 0 {
        return processes::waitid(P_PID, pid, info_at, options, usage_at);
    }
    let mut info = Info::default();
    let own = &raw mut info as usize;
    processes::waitid(P_PID, pid, own, options | WNOHANG, usage_at)?;
    user::write_optional(info_at, info)?;
    (info.signal != 0).then_some(0).ok_or(Errno::EAGAIN)
}

/// Serves the `ioctl`, if it is `PIDFD_GET_INFO`.
#[inline]
pub fn ioctl(file: &File, command: u32, argument: usize) -> Option<Result> {
    let size = ((command & IOCTL_SIZE) >> IOCTL_SIZE_SHIFT) as usize;
    (command & !IOCTL_SIZE == GET_INFO && size >= INFO_SIZE).then(|| {
        let (mask, mut slot) = (user::read(argument)?, Slot::take());
        slot.call(file.handle, request::ProcessInfo { mask })?;
        user::deliver(slot.bytes(0, INFO_SIZE), argument).map(|()| 0)
    })
}
