//! Clearing away the private folders of runs whose every process was killed at once.
//!
//! A run holds a lock on its outer folder for as long as it lives. Once it has that, it makes a file
//! there that is named after the folder's inode. So a later run can tell which folders nobody will
//! come back for, and takes no copy or namesake for one.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{
    FlockOperation, Mode, OFlags, RenameFlags, Stat, flock, fstat, openat, renameat_with,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::geteuid;

use super::file::Storage;
use crate::dirs::{self, Name};
use crate::say::{quoted, say};

/// How the name of a run's outer folder starts.
pub(super) const RUN: &str = "limen-run-";
/// How the name of a folder starts that has the user's files from a private one.
pub(super) const KEPT: &str = "limen-kept-";
/// How the name of an outer folder ends if its run locks it.
const LOCKED: &str = ".lock";
/// The file in the outer folder that lists what has been moved in.
pub(super) const MOVED: &str = "moved";
/// The private folder that is the working directory, if one is.
pub(super) const WORKING: &str = "working-directory";

/// How the name of a new outer folder in `parent` is to end. On a network file system, another
/// machine would not see the lock.
pub(super) fn suffix_in(parent: &Path) -> &'static str {
    match File::open(parent).map(Storage::of) {
        Ok(Ok(Storage::Local)) => LOCKED,
        _ => "",
    }
}

/// The name of the file that marks an outer folder as a run's.
fn mark(folder: &Stat) -> String {
    format!("locked-{}", folder.st_ino)
}

/// Opens, locks and marks a new outer folder.
pub(super) fn claim(outer: &Path) -> io::Result<OwnedFd> {
    let folder = open(rustix::fs::CWD, outer.as_os_str().as_bytes())?;
    // One that cannot be locked stays unmarked, and so is never cleared away.
    if retry_on_intr(|| flock(&folder, FlockOperation::LockExclusive)).is_ok() {
        File::create(outer.join(mark(&fstat(&folder)?)))?;
    }
    Ok(folder)
}

fn open(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}

/// Whether the run has put anything there that was not meant to be temporary.
fn may_hold_users_files(outer: &OwnedFd) -> rustix::io::Result<bool> {
    let has_moves = dirs::status(outer, MOVED.as_bytes())?.is_some_and(|it| it.st_size > 0);
    match open(outer, WORKING.as_bytes()).and_then(dirs::names) {
        Err(Errno::NOENT) => Ok(has_moves),
        names => Ok(has_moves || !names.is_ok_and(|it| it.is_empty())),
    }
}

fn clear(parent: &File, path: &Path, name: &[u8], unique: &[u8]) -> rustix::io::Result<()> {
    let outer = open(parent, name)?;
    let status = fstat(&outer)?;
    if status.st_uid != geteuid().as_raw()
        || dirs::status(&outer, mark(&status).as_bytes())?.is_none()
    {
        return Ok(());
    }
    flock(&outer, FlockOperation::NonBlockingLockExclusive)?;
    if !may_hold_users_files(&outer)? {
        return dirs::remove(parent, name);
    }
    let kept = [KEPT.as_bytes(), unique].concat();
    renameat_with(parent, name, parent, &kept[..], RenameFlags::NOREPLACE)?;
    say(format_args!(
        "an earlier run has left private folders that may hold your files; they are now in {}",
        quoted(path.join(OsStr::from_bytes(&kept)))
    ));
    Ok(())
}

/// Removes this user's leftovers from a folder, or renames those that may hold the user's files.
/// What cannot be cleared away is no reason to fail this run.
pub(super) fn sweep(path: &Path) {
    let Ok(parent) = File::open(path) else {
        return;
    };
    if Storage::of(&parent) != Ok(Storage::Local) {
        return;
    }
    for Name { name, .. } in dirs::names(&parent).unwrap_or_default() {
        let rest = name.strip_prefix(RUN.as_bytes());
        if let Some(unique) = rest.and_then(|it| it.strip_suffix(LOCKED.as_bytes())) {
            _ = clear(&parent, path, &name, unique);
        }
    }
}
