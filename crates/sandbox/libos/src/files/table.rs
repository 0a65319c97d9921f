//! The program's descriptor table. The delegate knows nothing of it.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::layout::{HANDLES, Setting};
use limen_protocol::request;

use super::file::{File, Handle, Owner};
use crate::direct::{shortcut, startup};
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::procfs::held;
use crate::{Errno, Result, sys};

enum Entry {
    Free,
    /// Promised to a call that is still opening its file.
    Reserved,
    /// The file, and whether it closes on exec.
    Open(Rc<File>, bool),
}

impl Entry {
    /// For those who look without the lock: the shortcut, and other processes through /proc.
    #[inline]
    fn publish(&self, fd: usize) {
        let open = match self {
            Self::Open(file, closes) => Some((&**file, *closes)),
            Self::Free | Self::Reserved => None,
        };
        held::set_descriptor(fd, open);
        shortcut::set_descriptor(fd, open.map(|it| it.0));
    }
}

struct Table {
    entries: Vec<Entry>,
    /// No entry below this one is free.
    first_free: usize,
}

static TABLE: Locked<Table> = Locked::new(Table {
    entries: Vec::new(),
    first_free: 0,
});

fn put(fd: usize, entry: Entry) -> Entry {
    let mut table = TABLE.borrow_mut();
    if fd >= table.entries.len() {
        table.entries.resize_with(fd + 1, || Entry::Free);
    }
    if matches!(entry, Entry::Free) {
        table.first_free = table.first_free.min(fd);
    }
    entry.publish(fd);
    core::mem::replace(&mut table.entries[fd], entry)
}

/// Opens the descriptors that the program starts with. A remote one has its number for its handle.
pub fn inherit() {
    let last = link::setting(Setting::LastInherited).clamp(2, HANDLES.into());
    let mut handles: Vec<_> = (0..=last).map(|_| Handle::take().ok()).collect();
    let mut locals = startup::take();
    link::connect_if_counted();
    let has_handles = !link::is_direct() || link::setting(Setting::HasHandles) != 0;
    for (fd, handle) in (0..).zip(&mut handles) {
        let local = locals
            .iter()
            .position(|it| it.0 == fd)
            .map(|at| locals.swap_remove(at));
        let remote = || Slot::take().call(fd, request::Describe {}).ok();
        let (local, description) = match local {
            Some((_, local, description)) => (Some(local), Some(description)),
            None => (None, has_handles.then(remote).flatten()),
        };
        if let Some((description, handle)) = description.and_then(|it| Some((it, handle.take()?))) {
            let file = File::with(handle, description, Owner::Others, local);
            put(fd as usize, Entry::Open(file, false));
        }
    }
}

#[inline]
pub fn get(fd: i32) -> Result<Rc<File>> {
    match TABLE.borrow().entries.get(fd as usize) {
        Some(Entry::Open(file, _)) => Ok(file.clone()),
        _ => Err(Errno::EBADF),
    }
}

/// The file of each open descriptor.
pub fn files() -> Vec<Rc<File>> {
    (0..size() as i32).filter_map(|fd| get(fd).ok()).collect()
}

/// In a child: puts each file's copy in its place, and frees what other threads had reserved.
pub fn after_fork(copy: impl Fn(&File) -> Option<Rc<File>>) {
    let mut table = TABLE.borrow_mut();
    table.first_free = 0;
    for entry in &mut table.entries {
        let new = match entry {
            Entry::Open(file, flag) => copy(file).map_or(Entry::Free, |it| Entry::Open(it, *flag)),
            _ => Entry::Free,
        };
        core::mem::forget(core::mem::replace(entry, new));
    }
}

/// One more than the highest descriptor that was ever used.
pub fn size() -> usize {
    TABLE.borrow().entries.len()
}

/// Gives a descriptor's close-on-exec flag, and may set it.
pub fn close_on_exec(fd: i32, new: Option<bool>) -> Result<bool> {
    match TABLE.borrow_mut().entries.get_mut(fd as usize) {
        Some(Entry::Open(file, flag)) => {
            if let Some(closes) = new {
                held::set_descriptor(fd as usize, Some((file, closes)));
            }
            Ok(core::mem::replace(flag, new.unwrap_or(*flag)))
        }
        _ => Err(Errno::EBADF),
    }
}

/// Frees a descriptor, and gives its file.
pub fn remove(fd: i32) -> Result<Rc<File>> {
    let file = get(fd)?;
    put(fd as usize, Entry::Free);
    Ok(file)
}

/// Opens this very descriptor, and gives the file that it had.
pub fn replace(fd: i32, file: Rc<File>, close_on_exec: bool) -> Result<Option<Rc<File>>> {
    if fd as usize >= sys::descriptor_limit() {
        return Err(Errno::EBADF);
    }
    if matches!(
        TABLE.borrow().entries.get(fd as usize),
        Some(Entry::Reserved)
    ) {
        return Err(Errno::EBUSY);
    }
    Ok(match put(fd as usize, Entry::Open(file, close_on_exec)) {
        Entry::Open(old, _) => Some(old),
        _ => None,
    })
}

/// A descriptor for a file that is yet to be opened.
pub struct Reservation(usize);

impl Reservation {
    pub fn lowest() -> Result<Self> {
        Self::from(0)
    }

    /// The lowest free descriptor from `least` on.
    pub fn from(least: usize) -> Result<Self> {
        let mut table = TABLE.borrow_mut();
        let taken = |fd: usize| {
            table
                .entries
                .get(fd)
                .is_some_and(|it| !matches!(it, Entry::Free))
        };
        let fd = (least.max(table.first_free)..sys::descriptor_limit()).find(|&fd| !taken(fd));
        let Some(fd) = fd else {
            drop(table);
            return Err(sys::out_of_descriptors());
        };
        if least <= table.first_free {
            table.first_free = fd + 1;
        }
        drop(table);
        put(fd, Entry::Reserved);
        Ok(Self(fd))
    }

    pub fn number(&self) -> i32 {
        self.0 as i32
    }

    pub fn open(self, file: Rc<File>, close_on_exec: bool) -> usize {
        let fd = core::mem::ManuallyDrop::new(self).0;
        put(fd, Entry::Open(file, close_on_exec));
        fd
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        put(self.0, Entry::Free);
    }
}
