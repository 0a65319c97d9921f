//! The calls that change names and attributes. All but encrypted folders are read-only.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use limen_volume::{Kind, ROOT, Rename};
use linux_raw_sys::general::*;

use super::encrypted::Folder;
use super::table::Node;
use super::walk::{Found, Place};
use super::{status, volume_file};
use crate::{Errno, Result, user};

/// It starts at this value whatever the host's is, and changes under the lock alone.
pub static UMASK: AtomicU32 = AtomicU32::new(0o022);

/// A name that may be made or removed: its encrypted folder, the inode that it is in, and itself.
/// `otherwise` is the error for one that is signed, or that is `.` or `..`.
fn entry(found: &Found, otherwise: Errno) -> Result<(&'static Folder, u64, &[u8])> {
    let (parent, name) = found.entry.as_ref().ok_or(otherwise)?;
    match (parent.node, found.place.as_ref().map(|it| it.node)) {
        (Node::Encrypted(..), Some(Node::Encrypted(_, ROOT))) => Err(otherwise),
        (Node::Encrypted(folder, number), None | Some(Node::Encrypted(..))) => {
            folder.check_access(number, W_OK)?;
            Ok((folder, number, name))
        }
        (Node::Folder, _) | (_, None) => Err(Errno::EROFS),
        _ => Err(otherwise),
    }
}

/// A name that is yet to be made.
fn new_entry(found: &Found, is_folder: bool) -> Result<(&'static Folder, u64, &[u8])> {
    match found.place {
        Some(_) => Err(Errno::EEXIST),
        None if found.ends_in_slash && !is_folder => Err(Errno::ENOENT),
        None => entry(found, Errno::EEXIST),
    }
}

fn inode(place: &Place) -> Result<(&'static Folder, u64)> {
    match place.node {
        Node::Encrypted(folder, number) => Ok((folder, number)),
        Node::Device(_) => Err(Errno::EPERM),
        _ => Err(Errno::EROFS),
    }
}

pub fn masked(mode: u32) -> u32 {
    mode & 0o7777 & !UMASK.load(Relaxed)
}

/// Makes a regular file, and says whether it is new: another thread may have been quicker.
pub fn create(found: &Found, mode: u32, is_exclusive: bool) -> Result<(Place, bool)> {
    let (folder, parent, name) = new_entry(found, false)?;
    let (number, is_new) = folder.with(|it| match it.catalog().lookup(parent, name) {
        Ok(number) if !is_exclusive => Ok((number, false)),
        _ => Ok((it.make(parent, name, Kind::File, masked(mode))?, true)),
    })?;
    let (above, _) = found.entry.as_ref().ok_or(Errno::EEXIST)?;
    Ok((above.with_node(Node::Encrypted(folder, number)), is_new))
}

pub fn mkdir(found: &Found, mode: u32) -> Result<()> {
    let (folder, parent, name) = new_entry(found, true)?;
    folder.change(|it| {
        it.make(parent, name, Kind::Folder, masked(mode & 0o1777))
            .map(drop)
    })
}

pub fn mknod(found: &Found, mode: u32) -> Result<()> {
    let (folder, parent, name) = new_entry(found, false)?;
    match mode & S_IFMT {
        0 | S_IFREG => {
            folder.change(|it| it.make(parent, name, Kind::File, masked(mode)).map(drop))
        }
        _ => Err(Errno::EPERM),
    }
}

pub fn symlink(found: &Found, target: &[u8]) -> Result<()> {
    let (folder, parent, name) = new_entry(found, false)?;
    folder.change(|it| it.symlink(parent, name, target).map(drop))
}

pub fn remove(found: &Found, is_folder: bool) -> Result<()> {
    let otherwise = match (is_folder, &found.entry) {
        (true, None) => Errno::EINVAL,
        (false, None) => Errno::EISDIR,
        _ => Errno::EBUSY,
    };
    found.existing()?;
    let (folder, parent, name) = entry(found, otherwise)?;
    folder.change(|it| it.remove(parent, name, is_folder))
}

/// The encrypted folder that holds a path's last name, if one does.
fn holder(found: &Found) -> Option<*const Folder> {
    match found.entry.as_ref()?.0.node {
        Node::Encrypted(folder, _) => Some(folder),
        _ => None,
    }
}

pub fn rename(from: &Found, to: &Found, flags: u32) -> Result<()> {
    let how = match flags {
        0 => Rename::Replace,
        RENAME_NOREPLACE => Rename::NoReplace,
        RENAME_EXCHANGE => Rename::Exchange,
        _ => return Err(Errno::EINVAL),
    };
    if from.entry.is_none() || to.entry.is_none() {
        return Err(Errno::EBUSY);
    } else if holder(from) != holder(to) {
        return Err(Errno::EXDEV);
    } else if !from.existing()?.is_folder()? && to.ends_in_slash {
        return Err(Errno::ENOTDIR);
    }
    let [old, new] = [entry(from, Errno::EBUSY)?, entry(to, Errno::EBUSY)?];
    (old.0).change(|it| it.rename((old.1, old.2), (new.1, new.2), how))
}

pub fn link(from: &Found, to: &Found) -> Result<()> {
    let old = from.existing()?;
    if to.host_path().is_some() {
        return Err(Errno::EXDEV);
    }
    let (folder, parent, name) = new_entry(to, false)?;
    match old.node {
        Node::Encrypted(own, number) if core::ptr::eq(own, folder) => {
            folder.change(|it| it.link(number, parent, name))
        }
        _ => Err(Errno::EXDEV),
    }
}

pub fn chmod(place: &Place, mode: u32) -> Result<()> {
    let (folder, number) = inode(place)?;
    if folder.attributes(number)?.kind == Kind::Link {
        return Err(Errno::EOPNOTSUPP);
    }
    folder.change(|it| it.set_permissions(number, mode))
}

/// No owner is stored, so only the one that a file has can be set.
pub fn chown(place: &Place, new: [u32; 2]) -> Result<()> {
    inode(place)?;
    let mut pairs = new.into_iter().zip(status::owner());
    let is_same = pairs.all(|(new, own)| new == own || new == u32::MAX);
    is_same.then_some(()).ok_or(Errno::EPERM)
}

pub fn truncate(place: &Place, size: i64) -> Result<()> {
    let size = u64::try_from(size).map_err(|_| Errno::EINVAL)?;
    let (folder, number) = match place.node {
        Node::Folder => return Err(Errno::EISDIR),
        Node::Device(_) => return Err(Errno::EINVAL),
        _ => inode(place)?,
    };
    folder.change(|it| folder.resize(it, number, size))
}

/// How a call gives its two times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Times {
    Seconds,
    Microseconds,
    Nanoseconds,
}

pub fn set_times(place: &Place, unit: Times, from: usize) -> Result<()> {
    const SECOND: i64 = 1_000_000_000;
    let given = match unit {
        Times::Seconds => user::read_optional::<[i64; 2]>(from)?.map(|it| it.map(|time| [time, 0])),
        _ => user::read_optional::<[[i64; 2]; 2]>(from)?,
    };
    let now = volume_file::now();
    let convert = |[seconds, part]: [i64; 2]| match (unit, part) {
        (Times::Nanoseconds, part) if part == UTIME_NOW.into() => Ok(Some(now)),
        (Times::Nanoseconds, part) if part == UTIME_OMIT.into() => Ok(None),
        _ => {
            let part = part.saturating_mul(if unit == Times::Microseconds { 1000 } else { 1 });
            let time = seconds.saturating_mul(SECOND).saturating_add(part);
            (0..SECOND)
                .contains(&part)
                .then_some(Some(time))
                .ok_or(Errno::EINVAL)
        }
    };
    let times = match given {
        Some([accessed, modified]) => [convert(accessed)?, convert(modified)?],
        None => [Some(now); 2],
    };
    let (folder, number) = inode(place)?;
    folder.change(|it| it.set_times(number, times))
}
