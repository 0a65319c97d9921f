//! The status that comes with the reply to the latest `open` for reading. Servers ask for it
//! next, and then send the file.

use alloc::rc::Rc;
use core::mem::offset_of;

use linux_raw_sys::general::stat;

use super::file::File;
use crate::lock::Locked;
use crate::task::time;
use crate::{link, sys};

/// Nanoseconds for which it may stand for the host's.
const LIFE: u64 = 100_000;

/// A `struct stat`.
pub type Status = [u8; size_of::<stat>()];

struct OpenStatus {
    handle: u32,
    status: Status,
    /// The counts of changes and of system calls, with the `open`.
    changes: u64,
    calls: u64,
    expiry: u64,
}

static LATEST: Locked<Option<OpenStatus>> = Locked::new(None);

/// Keeps the status from a file's `Open`, before which there had been that many changes.
pub fn keep(file: &File, status: Status, changes: u64) {
    LATEST.replace(Some(OpenStatus {
        handle: file.handle,
        status,
        changes: changes + 1,
        calls: sys::served(),
        expiry: time::after(LIFE),
    }));
}

/// Looks at it, unless it is old or the process may have changed the file since.
#[inline]
fn consult<T>(file: &File, look: impl FnOnce(&OpenStatus) -> Option<T>) -> Option<T> {
    let latest = LATEST.borrow();
    let is_its = |it: &&OpenStatus| {
        it.handle == file.handle && it.changes == link::changes() && file.as_virtual().is_none()
    };
    let open_status = latest.as_ref().filter(is_its)?;
    // Writing behind through another descriptor is not counted.
    let is_alone = Rc::strong_count(file.inode()?) == 1;
    (is_alone && !time::has_passed(open_status.expiry)).then(|| look(open_status))?
}

/// For the very next call only. Any other may have told the program of a change.
#[inline]
pub fn status(file: &File) -> Option<Status> {
    consult(file, |it| {
        (it.calls + 1 == sys::served() && file.may_buffer()).then_some(it.status)
    })
}

/// The size that the file has just had.
#[inline]
pub fn size(file: &File) -> Option<u64> {
    consult(file, |it| {
        let size = it.status[offset_of!(stat, st_size)..].first_chunk()?;
        i64::from_ne_bytes(*size).try_into().ok()
    })
}
