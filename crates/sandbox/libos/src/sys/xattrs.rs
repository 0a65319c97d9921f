//! Extended attributes.

use alloc::vec::Vec;

use limen_protocol::call::{XATTR_NAME, XATTR_VALUE};
use limen_protocol::request;
use linux_raw_sys::general::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, XATTR_CREATE, XATTR_REPLACE};

use super::paths::PathRef;
use crate::link::Slot;
use crate::{Errno, Result, user};

/// The file of `getxattr` and its like.
pub fn path(path: usize) -> Result<PathRef> {
    PathRef::at(AT_FDCWD, path, 0)
}

/// The file of `lgetxattr` and its like.
pub fn link(path: usize) -> Result<PathRef> {
    PathRef::at(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW)
}

fn read_name(from: usize) -> Result<Vec<u8>> {
    let name = user::string(from, XATTR_NAME + 1)?;
    (1..=XATTR_NAME)
        .contains(&name.len())
        .then_some(name)
        .ok_or(Errno::ERANGE)
}

/// Gives the program `len` bytes of the buffer. With no room at all, it only asks how many.
fn deliver(slot: &Slot, len: usize, to: usize, room: usize) -> Result {
    match room {
        0 => Ok(len),
        _ if len > room => Err(Errno::ERANGE),
        _ => user::deliver(slot.bytes(0, len), to).map(|()| len),
    }
}

pub fn get(file: PathRef, name: usize, to: usize, room: usize) -> Result {
    let (name, mut slot) = (read_name(name)?, Slot::take());
    slot.put(file.path_len(), &name);
    let (at, name_len) = (file.follow, name.len());
    let len = file.call_in(&mut slot, request::GetXattr { at, name_len })?;
    deliver(&slot, len, to, room)
}

pub fn list(file: PathRef, to: usize, room: usize) -> Result {
    let mut slot = Slot::take();
    let len = file.call_in(&mut slot, request::ListXattrs { at: file.follow })?;
    deliver(&slot, len, to, room)
}

pub fn set(file: PathRef, name: usize, value: usize, len: usize, flags: u32) -> Result {
    if flags & !(XATTR_CREATE | XATTR_REPLACE) != 0 {
        return Err(Errno::EINVAL);
    }
    let (name, mut slot) = (read_name(name)?, Slot::take());
    if len > XATTR_VALUE {
        return Err(Errno::E2BIG);
    }
    let (at, name_len) = (file.follow, name.len());
    slot.put(file.path_len(), &name);
    user::share(value, slot.bytes(file.path_len() + name_len, len))?;
    let request = request::SetXattr {
        at,
        name_len,
        len,
        flags,
    };
    file.call_in(&mut slot, request).map(|()| 0)
}

pub fn remove(file: PathRef, name: usize) -> Result {
    let name = read_name(name)?;
    let (at, name_len) = (file.follow, name.len());
    file.call_with(&name, request::RemoveXattr { at, name_len })
}
