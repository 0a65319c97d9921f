//! What all descriptors of one regular file share, so that buffers cannot
//! make them disagree.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use limen_protocol::request;

use super::file::File;
use crate::lock::Locked;
use crate::task::wait::{Guard, Mutex};

/// How many locked or mapped files are remembered. Past that, no file opened later is buffered.
const MAX_EXPOSED: usize = 1 << 16;

/// A device and an inode number.
type Key = (u64, u64);

static OPEN: Locked<BTreeMap<Key, Weak<Inode>>> = Locked::new(BTreeMap::new());
/// Kept apart, because a mapping outlives its descriptors.
static EXPOSED: Locked<BTreeSet<Key>> = Locked::new(BTreeSet::new());

pub struct Inode {
    pub key: Key,
    /// Held to change the file, an offset in it, or who reads ahead in it.
    pub mutex: Mutex,
    /// The files that read ahead.
    pub readers: RefCell<Vec<Weak<File>>>,
    /// It was locked or mapped, so its bytes are seen without a call of ours.
    is_exposed: Cell<bool>,
    /// The process may hold record locks on it, which any `close` ends.
    pub is_locked: Cell<bool>,
}

impl Inode {
    pub fn get(key: Key) -> Rc<Self> {
        let mut open = OPEN.borrow_mut();
        open.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let exposed = EXPOSED.borrow();
            let inode = Rc::new(Self {
                key,
                mutex: Mutex::default(),
                readers: RefCell::default(),
                is_locked: Cell::new(false),
                is_exposed: Cell::new(exposed.contains(&key) || exposed.len() >= MAX_EXPOSED),
            });
            open.insert(key, Rc::downgrade(&inode));
            inode
        })
    }

    #[inline]
    pub fn may_buffer(&self) -> bool {
        !self.is_exposed.get()
    }

    /// Locks the file for a change, and drops what was read ahead in it.
    #[inline]
    pub fn change(&self) -> Guard<'_> {
        let guard = self.mutex.lock();
        let next = || self.readers.borrow_mut().pop();
        while let Some(reader) = next() {
            reader
                .upgrade()
                .inspect(|file| self.stop_reading_ahead(file));
        }
        guard
    }

    /// Puts the host's offset back where the program has it. The caller has the mutex.
    pub fn stop_reading_ahead(&self, file: &File) {
        let Some(ahead) = file.ahead() else { return };
        ahead.streak.set(0);
        if ahead.ring.take().is_some() {
            let others =
                |it: &Weak<File>| it.strong_count() > 0 && !core::ptr::eq(it.as_ptr(), file);
            self.readers.borrow_mut().retain(others);
            let _ = file.call(request::Unstream {});
        }
    }

    /// Ends all buffering of the file.
    pub fn expose(&self) {
        if !self.is_exposed.replace(true) && EXPOSED.borrow().len() < MAX_EXPOSED {
            EXPOSED.borrow_mut().insert(self.key);
        }
        drop(self.change());
    }
}

impl Drop for Inode {
    fn drop(&mut self) {
        OPEN.borrow_mut().remove(&self.key);
    }
}

/// In a child, which drops none of its parent's inodes.
pub fn after_fork() {
    OPEN.take();
}

impl File {
    /// As [`Inode::change`], if it is a regular file.
    #[inline]
    pub fn change(&self) -> Option<Guard<'_>> {
        self.inode().map(|it| it.change())
    }

    /// As [`Inode::expose`], if it is a regular file.
    pub fn expose(&self) {
        self.inode().inspect(|it| it.expose());
    }
}
