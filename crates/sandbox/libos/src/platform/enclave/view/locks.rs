//! `fcntl` and `flock` locks on the files of an encrypted folder. One run has the whole folder,
//! and an enclave has one process, so only its open files can be in each other's way.

use alloc::vec::Vec;
use core::cell::RefCell;
use core::ops::Range;

use linux_raw_sys::general::*;

use crate::task::timer::NEVER;
use crate::task::wait::{Queue, WaitToken};
use crate::{Errno, Result};

/// Who holds a lock. The numbers tell open files apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Process,
    Description(usize),
    Flock(usize),
}

#[derive(Clone)]
pub struct Lock {
    pub inode: u64,
    pub holder: Holder,
    pub range: Range<u64>,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub kind: u32,
}

#[derive(Default)]
pub struct Locks {
    held: RefCell<Vec<Lock>>,
    waiters: Queue,
}

impl Lock {
    fn blocks(&self, other: &Self) -> bool {
        let is_flock = |it: &Self| matches!(it.holder, Holder::Flock(_));
        self.inode == other.inode
            && self.holder != other.holder
            && is_flock(self) == is_flock(other)
            && self.range.start < other.range.end
            && other.range.start < self.range.end
            && other.kind != F_UNLCK
            && (self.kind == F_WRLCK || other.kind == F_WRLCK)
    }
}

impl Locks {
    pub fn conflict(&self, wanted: &Lock) -> Option<Lock> {
        let held = self.held.borrow();
        held.iter().find(|it| it.blocks(wanted)).cloned()
    }

    pub fn set(&self, mut new: Lock, waits: bool) -> Result<()> {
        while self.conflict(&new).is_some() {
            if !waits {
                return Err(Errno::EAGAIN);
            }
            let token = WaitToken::take();
            self.waiters.join();
            token.wait(NEVER)?;
        }
        let (Range { start, end }, mut kept) = (new.range.clone(), Vec::new());
        for old in self.held.take() {
            let is_apart = old.range.end < start || end < old.range.start;
            if is_apart || (old.inode, old.holder) != (new.inode, new.holder) {
                kept.push(old);
            } else if old.kind == new.kind {
                new.range = new.range.start.min(old.range.start)..new.range.end.max(old.range.end);
            } else {
                let rests = [old.range.start..start, end..old.range.end].into_iter();
                kept.extend(
                    rests
                        .filter(|it| !it.is_empty())
                        .map(|range| Lock { range, ..old }),
                );
            }
        }
        kept.extend(Some(new).filter(|it| it.kind != F_UNLCK));
        self.held.replace(kept);
        self.waiters.wake();
        Ok(())
    }

    /// Drops all that a holder has on an inode.
    pub fn release(&self, inode: u64, holder: Holder) {
        let mut held = self.held.borrow_mut();
        held.retain(|it| (it.inode, it.holder) != (inode, holder));
        self.waiters.wake();
    }
}

/// The bytes that a `struct flock` means, where its `l_whence` stands for `base`.
pub fn range(base: u64, start: i64, len: i64) -> Result<Range<u64>> {
    let start = start.checked_add(base as i64).ok_or(Errno::EOVERFLOW)?;
    let (start, end) = match len {
        _ if start < 0 || start.saturating_add(len) < 0 => return Err(Errno::EINVAL),
        0 => (start, u64::MAX),
        1.. => (
            start,
            start.checked_add(len - 1).ok_or(Errno::EOVERFLOW)? as u64 + 1,
        ),
        _ => (start + len, start as u64),
    };
    Ok(start as u64..end)
}
