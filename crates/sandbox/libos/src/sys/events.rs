//! Descriptors that tell of time, of signals and of changes to files.

use limen_protocol::call::Op;
use linux_raw_sys::general::{AT_FDCWD, O_CLOEXEC, O_NONBLOCK};

use super::descriptors::create;
use super::paths::PathRef;
use crate::files::{signalfd, table};
use crate::link::Slot;
use crate::task::signal::UNBLOCKABLE;
use crate::{Errno, Result, user};

/// The size of a `struct itimerspec`.
const SETTING: usize = 32;

fn check(flags: u32) -> Result<u32> {
    (flags & !(O_CLOEXEC | O_NONBLOCK) == 0)
        .then_some(flags)
        .ok_or(Errno::EINVAL)
}

pub fn timerfd_create(clock: usize, flags: u32) -> Result {
    Ok(create(check(flags)?, |slot, new| {
        slot.call(Op::Timerfd, 0, &[new, clock])
    })?
    .0)
}

pub fn timerfd_settime(fd: i32, flags: u32, new: usize, old: usize) -> Result {
    let mut slot = Slot::take();
    user::share(new, slot.bytes(0, SETTING))?;
    slot.call(Op::Timer, table::get(fd)?.handle, &[1, flags as usize])?;
    user::deliver(slot.bytes(0, if old == 0 { 0 } else { SETTING }), old).map(|()| 0)
}

pub fn timerfd_gettime(fd: i32, to: usize) -> Result {
    let mut slot = Slot::take();
    slot.call(Op::Timer, table::get(fd)?.handle, &[0])?;
    user::deliver(slot.bytes(0, SETTING), to).map(|()| 0)
}

pub fn signalfd(fd: i32, set: usize, size: usize, flags: u32) -> Result {
    if size != size_of::<u64>() {
        return Err(Errno::EINVAL);
    }
    let (signals, flags) = (user::read::<u64>(set)? & !UNBLOCKABLE, check(flags)?);
    // An idle eventfd gives it a handle, for `fstat` and the like.
    let (fd, file) = match fd {
        -1 => create(flags, |slot, new| slot.call(Op::Eventfd, 0, &[new]))?,
        _ if table::get(fd)?.downcast::<signalfd::Signalfd>().is_none() => {
            return Err(Errno::EINVAL);
        }
        _ => (fd as usize, table::get(fd)?),
    };
    signalfd::set(&file, signals);
    Ok(fd)
}

pub fn inotify_init(flags: u32) -> Result {
    Ok(create(check(flags)?, |slot, new| slot.call(Op::Inotify, 0, &[new]))?.0)
}

pub fn inotify_add_watch(fd: i32, path: usize, mask: u32) -> Result {
    let group = table::get(fd)?;
    PathRef::at(AT_FDCWD, path, 0)?.call(Op::AddWatch, &[group.handle as usize, mask as usize])
}

pub fn inotify_rm_watch(fd: i32, watch: usize) -> Result {
    table::get(fd)?.call(Op::RemoveWatch, &[watch])
}
