//! Open files that other processes have too. None of them is read ahead, and no such
//! socket is written behind. A file may be: the log is drained before anyone can be told.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::reply::Kind;
use limen_protocol::request;
use linux_raw_sys::general::{F_GETFL, O_APPEND, O_DIRECT, O_NOATIME, O_NONBLOCK, O_PATH};

use super::file::{self, File, Owner};
use super::{inode, signalfd, table};
use crate::direct::{cwd, poller, shortcut};
use crate::lock::Booted;
use crate::task::wait::Mutex;
use crate::{Result, link};

/// What `F_SETFL` can change.
const CHANGEABLE: u32 = O_APPEND | O_DIRECT | O_NOATIME | O_NONBLOCK;

/// Held while files are given to another process, or taken back.
pub static LOCK: Booted<Mutex> = Booted::new();

impl File {
    /// Makes it fit for another process to have. The caller has [`LOCK`].
    pub fn share(&self) -> Result<()> {
        if self.owner.get() != Owner::Us {
            return Ok(());
        }
        if self.local().is_some() {
            self.owner.set(Owner::Others);
            self.shares_flags.set(true);
            shortcut::withdraw(self);
            return Ok(());
        }
        let socket = self.socket().ok();
        let _starting = socket.map(|it| it.starting.lock());
        self.owner.set(Owner::Lent);
        if let Some(inode) = self.inode() {
            let _offset = inode.mutex.lock();
            inode.stop_reading_ahead(self);
        } else if let Some((socket, ring)) = socket.and_then(|it| Some((it, it.ahead.ring.take()?)))
        {
            self.call(request::Share {}).inspect_err(|_| {
                socket.ahead.ring.replace(Some(ring));
                self.owner.set(Owner::Us);
                self.notify();
            })?;
        }
        let is_open = self.flags.get() & O_PATH == 0;
        if is_open && !self.shares_flags.replace(true) && self.flags.get() & O_NONBLOCK != 0 {
            self.publish_flags()?;
        }
        Ok(())
    }

    /// Lets other processes see whether it blocks.
    pub fn publish_flags(&self) -> Result<()> {
        self.call(request::Flags {
            sets: true,
            is_nonblocking: self.flags.get() & O_NONBLOCK != 0,
        })
        .map(drop)
    }

    /// What `F_GETFL` gives, which another process may have changed.
    pub fn current_flags(&self) -> u32 {
        let ask = || match self.local() {
            Some(local) => local.fd.control(F_GETFL, 0),
            None => self.call(request::Flags {
                sets: false,
                is_nonblocking: false,
            }),
        };
        if let Some(Ok(flags)) = self.shares_flags.get().then(ask) {
            self.flags
                .set(self.flags.get() & !CHANGEABLE | flags as u32 & CHANGEABLE);
        }
        self.flags.get()
    }
}

/// Shares every open file. It does not wait after its last look at them.
pub fn share_all() -> Result<()> {
    loop {
        let mut ours = table::files();
        ours.retain(|file| file.owner.get() == Owner::Us);
        if ours.is_empty() {
            return Ok(());
        }
        ours.iter().try_for_each(|file| file.share())?;
    }
}

/// Lets the files that we made be buffered again, if no other process is left that has them.
pub fn reclaim() {
    let is_worth = |file: &Rc<File>| {
        file.owner.get() == Owner::Lent && matches!(file.kind, Kind::File | Kind::Tcp)
    };
    if link::settings().write_through || !table::files().iter().any(is_worth) {
        return;
    }
    let _sharing = LOCK.lock();
    if link::call(request::SharesFiles {}) == Ok(0) {
        for file in table::files().into_iter().filter(is_worth) {
            file.owner.set(Owner::Us);
            let _ = (file.socket()).map(|it| it.is_decided.set(it.is_unbufferable.get()));
        }
    }
}

/// In a child. The parent's other threads may have held any file or lock, and are gone.
/// So each of `files` is made anew, and nothing old is ever dropped. Gives the new `extra`.
pub fn after_fork(files: Vec<Rc<File>>, extra: Option<&Rc<File>>) -> Option<Rc<File>> {
    poller::after_fork();
    shortcut::after_fork();
    inode::after_fork();
    signalfd::after_fork();
    let mut copies = BTreeMap::new();
    for file in &files {
        copies
            .entry(file.handle)
            .or_insert_with(|| file.for_child());
    }
    file::after_fork(&copies);
    let copy = |file: &File| copies.get(&file.handle).cloned();
    for (handle, set) in files
        .iter()
        .map(|file| (file.handle, file))
        .collect::<BTreeMap<_, _>>()
    {
        if let Some(epoll) = set.epoll() {
            epoll.copy_interests(&copies[&handle], copy);
        }
    }
    table::after_fork(copy);
    cwd::after_fork(copy);
    core::mem::forget(files);
    extra.and_then(|file| copy(file))
}
