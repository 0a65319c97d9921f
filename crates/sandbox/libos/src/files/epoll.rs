//! epoll, as Linux does it: an edge puts an interest on a list, and a wait
//! asks those on the list for their events. A local set keeps its local members in the kernel.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::*;

use super::file::File;
use super::ready::{self, ALWAYS};
use super::virtual_file::VirtualFile;
use crate::task::wait::Mutex;
use crate::{Errno, Result};

/// The longest chain of epoll descriptors, as in Linux.
const MAX_NESTING: usize = 5;
const MODES: u32 = EPOLLET | EPOLLONESHOT | EPOLLEXCLUSIVE | EPOLLWAKEUP;

/// A descriptor and the handle that it had.
type Key = (i32, u32);

/// One file in one epoll set. Both own it, and either's end withdraws it.
pub struct Interest {
    key: Key,
    file: Weak<File>,
    set: Weak<File>,
    events: Cell<u32>,
    data: Cell<u64>,
    is_listed: Cell<bool>,
}

impl Interest {
    fn is_armed(&self) -> bool {
        self.events.get() & !MODES != 0
    }

    /// Puts it on its set's list, and says whether it could be reported.
    fn list(self: &Rc<Self>, epoll: &Epoll) -> bool {
        if self.is_armed() && !self.is_listed.replace(true) {
            epoll.list.borrow_mut().push_back(self.clone());
        }
        self.is_armed()
    }

    pub fn notify(self: &Rc<Self>) {
        if let Some(set) = self.set.upgrade() {
            if set.epoll().is_some_and(|epoll| self.list(epoll)) {
                set.notify();
            }
        }
    }

    pub fn withdraw(&self) {
        self.events.set(0);
        if let Some(epoll) = self.set.upgrade().as_ref().and_then(|set| set.epoll()) {
            epoll.interests.borrow_mut().remove(&self.key);
            if self.is_listed.take() {
                epoll
                    .list
                    .borrow_mut()
                    .retain(|it| !core::ptr::eq(&**it, self));
            }
        }
        if let Some(file) = self.file.upgrade() {
            file.readiness
                .interests
                .borrow_mut()
                .retain(|it| !core::ptr::eq(&**it, self));
        }
    }
}

#[derive(Default)]
pub struct Epoll {
    interests: RefCell<BTreeMap<Key, Rc<Interest>>>,
    list: RefCell<VecDeque<Rc<Interest>>>,
    /// Held while interests are off the list to be asked.
    scanning: Mutex,
}

impl VirtualFile for Epoll {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    fn events(&self, _: &File) -> u32 {
        ready::only(ready::READABLE, self.is_ready())
    }

    fn copy_to(&self, copy: &Rc<File>) {
        copy.make_virtual(Self::default());
    }
}

impl Drop for Epoll {
    fn drop(&mut self) {
        self.interests.take().values().for_each(|it| it.withdraw());
    }
}

/// How many sets deep `file` goes, or `ELOOP` if `forbidden` is among them.
fn depth(file: &File, forbidden: &File) -> Result {
    let Some(epoll) = file.epoll() else {
        return Ok(0);
    };
    if core::ptr::eq(file, forbidden) {
        return Err(Errno::ELOOP);
    }
    let interests = epoll.interests.borrow();
    let mut inner = interests.values().filter_map(|it| it.file.upgrade());
    inner.try_fold(1, |most, file| Ok(most.max(1 + depth(&file, forbidden)?)))
}

/// How many sets are above `file`.
fn height(file: &File) -> usize {
    let interests = file.readiness.interests.borrow();
    let outer = interests.iter().filter_map(|it| it.set.upgrade());
    outer.map(|set| 1 + height(&set)).max().unwrap_or(0)
}

/// `epoll_ctl`.
pub fn control(
    set: &Rc<File>,
    operation: u32,
    fd: i32,
    file: &Rc<File>,
    events: u32,
    data: u64,
) -> Result {
    if (set.flags.get() | file.flags.get()) & O_PATH != 0 {
        return Err(Errno::EBADF);
    }
    if !file.is_pollable() {
        return Err(Errno::EPERM);
    }
    let epoll = set.epoll().filter(|_| !Rc::ptr_eq(set, file));
    let epoll = epoll.ok_or(Errno::EINVAL)?;
    if let (Some(set), Some(member)) = (set.local(), file.in_kernel()) {
        let (low, high) = limen_protocol::split(data);
        set.control_set(operation, fd, member, [events, low, high])?;
        // Another set may have interests here too, or get some.
        if file.epoll().is_none() {
            return Ok(0);
        }
    }
    if operation == EPOLL_CTL_ADD {
        file.watch()?;
    }
    let key = (fd, file.handle);
    let known = epoll.interests.borrow().get(&key).cloned();
    let interest = match (operation, known) {
        (EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EEXIST),
        (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => return Err(Errno::ENOENT),
        (EPOLL_CTL_DEL, Some(interest)) => {
            interest.withdraw();
            return Ok(0);
        }
        (EPOLL_CTL_MOD, Some(interest))
            if (events | interest.events.get()) & EPOLLEXCLUSIVE == 0 =>
        {
            interest
        }
        (EPOLL_CTL_ADD, None) => {
            if file.epoll().is_some() && height(set) + 1 + depth(file, set)? > MAX_NESTING {
                return Err(Errno::ELOOP);
            }
            let interest = Rc::new(Interest {
                key,
                file: Rc::downgrade(file),
                set: Rc::downgrade(set),
                events: Cell::new(0),
                data: Cell::new(0),
                is_listed: Cell::new(false),
            });
            epoll.interests.borrow_mut().insert(key, interest.clone());
            file.readiness.interests.borrow_mut().push(interest.clone());
            interest
        }
        _ => return Err(Errno::EINVAL),
    };
    interest.events.set(events | ALWAYS);
    interest.data.set(data);
    interest.notify();
    Ok(0)
}

impl Epoll {
    /// In a child: gives `set` these interests, in the files' copies.
    pub fn copy_interests(&self, set: &Rc<File>, copy: impl Fn(&File) -> Option<Rc<File>>) {
        let Some(epoll) = set.epoll() else { return };
        for old in self.interests.borrow().values() {
            let Some(file) = old.file.upgrade().and_then(|file| copy(&file)) else {
                continue;
            };
            let interest = Rc::new(Interest {
                key: old.key,
                file: Rc::downgrade(&file),
                set: Rc::downgrade(set),
                events: old.events.clone(),
                data: old.data.clone(),
                is_listed: Cell::new(false),
            });
            interest.list(epoll);
            epoll
                .interests
                .borrow_mut()
                .insert(old.key, interest.clone());
            file.readiness.interests.borrow_mut().push(interest);
        }
    }

    /// Takes up to `most` interests off the list, and gives those that have events.
    fn ask(&self, most: usize) -> impl Iterator<Item = (Rc<Interest>, u32)> + use<> {
        let (interests, files): (Vec<_>, Vec<Rc<File>>) = {
            let mut list = self.list.borrow_mut();
            let count = most.min(list.len());
            let taken = list.drain(..count).inspect(|it| it.is_listed.set(false));
            taken
                .filter_map(|it| it.file.upgrade().map(|file| (it, file)))
                .unzip()
        };
        // A child's delegate watches nothing until it is needed.
        files.iter().for_each(|file| _ = file.watch());
        let asked = interests
            .into_iter()
            .zip(ready::events_beside_kernel(&files));
        asked.filter_map(|(it, events)| {
            let events = events & it.events.get();
            (events != 0).then_some((it, events))
        })
    }

    #[inline]
    pub fn has_interests(&self) -> bool {
        !self.interests.borrow().is_empty()
    }

    /// Whether a wait would report something.
    pub fn is_ready(&self) -> bool {
        let _scanning = self.scanning.lock();
        self.ask(usize::MAX).filter(|(it, _)| it.list(self)).count() > 0
    }

    /// Reports up to `most` events, each with its index, mask and data.
    pub fn scan(&self, most: usize, report: impl Fn(usize, u32, u64) -> Result<()>) -> Result {
        if self.list.borrow().is_empty() && !self.has_interests() {
            return Ok(0);
        }
        let _scanning = self.scanning.lock();
        let (mut left, mut count, mut failure) = (self.list.borrow().len(), 0, None);
        // They go back only at the end, so that none is reported twice.
        let mut again = Vec::new();
        while left > 0 && count < most && failure.is_none() {
            let batch = left.min(most - count);
            left -= batch;
            for (interest, events) in self.ask(batch) {
                let mode = interest.events.get();
                failure = failure.or_else(|| report(count, events, interest.data.get()).err());
                if failure.is_none() {
                    count += 1;
                    if mode & EPOLLONESHOT != 0 {
                        interest.events.set(mode & MODES);
                    }
                }
                if failure.is_some() || mode & EPOLLET == 0 {
                    again.push(interest);
                }
            }
        }
        again.iter().for_each(|it| _ = it.list(self));
        failure.filter(|_| count == 0).map_or(Ok(count), Err)
    }
}
