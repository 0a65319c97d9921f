//! Descriptors that tell of time, of signals and of changes to files.

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request::{self, OtherHandle};
use linux_raw_sys::general::{AT_FDCWD, O_CLOEXEC, O_NONBLOCK};

use super::descriptors::{create, create_placeholder};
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

pub fn timerfd_create(clock: i32, flags: u32) -> Result {
    Ok(create(check(flags)?, |slot, new| {
        slot.call(NO_HANDLE, request::Timerfd { new, clock })
    })?
    .0)
}

pub fn timerfd_settime(fd: i32, flags: u32, new: usize, old: usize) -> Result {
    let mut slot = Slot::take();
    user::share(new, slot.bytes(0, SETTING))?;
    slot.call(table::get(fd)?.handle, request::Timer { sets: true, flags })?;
    user::deliver(slot.bytes(0, if old == 0 { 0 } else { SETTING }), old).map(|()| 0)
}

pub fn timerfd_gettime(fd: i32, to: usize) -> Result {
    let mut slot = Slot::take();
    slot.call(
        table::get(fd)?.handle,
        request::Timer {
            sets: false,
            flags: 0,
        },
    )?;
    user::deliver(slot.bytes(0, SETTING), to).map(|()| 0)
}

pub fn signalfd(fd: i32, set: usize, size: usize, flags: u32) -> Result {
    if size != size_of::<u64>() {
        return Err(Errno::EINVAL);
    }
    let (signals, flags) = (user::read::<u64>(set)? & !UNBLOCKABLE, check(flags)?);

    let (fd, file) = match fd {
        -1 => create_placeholder(flags)?,
        _ if table::get(fd)?.downcast::<signalfd::Signalfd>().is_none() => {
            return Err(Errno::EINVAL);
        }
        _ => (fd as usize, table::get(fd)?),
    };
    signalfd::set(&file, signals);
    Ok(fd)
}

pub fn inotify_init(flags: u32) -> Result {
    let make = |slot: &mut Slot, new| slot.call(NO_HANDLE, request::Inotify { new });
    Ok(create(check(flags)?, make)?.0)
}

pub fn inotify_add_watch(fd: i32, path: usize, mask: u32) -> Result {
    let group = table::get(fd)?;
    let (place, inotify) = (PathRef::at(AT_FDCWD, path, 0)?, OtherHandle(group.handle));
    place.call_in(&mut Slot::take(), request::AddWatch { inotify, mask })
}

pub fn inotify_rm_watch(fd: i32, watch: i32) -> Result {
    table::get(fd)?
        .call(request::RemoveWatch { watch })
        .map(|()| 0)
}
