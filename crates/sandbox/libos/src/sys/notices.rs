//! Signals that say that a file is ready: whom they go to, and which they are.
//!
//! Those of `O_ASYNC` are made here, from the edges that wake `poll`. The host's kernel sends those
//! of a lease or a folder's watch. Either kind reaches this process only.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};

use limen_protocol::request;
use linux_raw_sys::general::*;

use super::scheduling;
use crate::files::file::File;
use crate::files::signalfd::Signalfd;
use crate::files::table;
use crate::lock::Locked;
use crate::task::signal::{self, Info};
use crate::task::thread;
use crate::{Errno, Result, platform, user};

const LAST_SIGNAL: u32 = 64;

#[derive(Clone, Default)]
struct Notice {
    /// A handle is used again, so this tells whether the rest still counts.
    file: Weak<File>,
    /// What the signal gives as `si_fd`.
    fd: i32,
    /// `F_OWNER_*`, and an id or 0.
    owner: [u32; 2],
    /// Whether the owner is this process, one of its threads, or its group.
    is_ours: bool,
    /// What `F_SETSIG` has chosen, or 0.
    signal: u32,
}

/// By handle.
static NOTICES: Locked<BTreeMap<u32, Notice>> = Locked::new(BTreeMap::new());

/// A child's files are new objects, and their signals remain its parent's.
pub fn after_fork() {
    let mut notices = NOTICES.borrow_mut();
    notices.retain(|_, it| it.file.strong_count() > 0);
    if notices.is_empty() {
        return;
    }
    for file in table::files() {
        if let Some(notice) = notices.get_mut(&file.handle) {
            (notice.file, notice.is_ours) = (Rc::downgrade(&file), false);
        }
    }
}

fn of(file: &File) -> Option<Notice> {
    let notice = NOTICES.borrow().get(&file.handle).cloned();
    notice.filter(|it| core::ptr::eq(it.file.as_ptr(), file))
}

/// Whether signals for this owner are ours to send. It fails if they would be another process's.
fn check_owner([kind, id]: [u32; 2]) -> Result<bool> {
    let meant = match kind {
        F_OWNER_TID | F_OWNER_PID | F_OWNER_PGRP if id == 0 => return Ok(false),
        F_OWNER_TID | F_OWNER_PID => [id as i32].into(),
        F_OWNER_PGRP => scheduling::named(PRIO_PGRP, id as i32)?,
        _ => return Err(Errno::EINVAL),
    };
    if meant.is_empty() {
        return Err(Errno::ESRCH);
    }
    if meant.iter().all(|&id| thread::find(id as u32).is_some()) {
        return Ok(true);
    }
    super::warn(format_args!(
        "a file's signals cannot go to another process, so F_SETOWN fails with EPERM"
    ));
    Err(Errno::EPERM)
}

/// Serves the `fcntl` commands about a file's owner and signal.
pub fn fcntl(fd: i32, file: &Rc<File>, command: u32, argument: usize) -> Result {
    let (mut notice, value) = (of(file).unwrap_or_default(), argument as i32);
    let [kind, id] = notice.owner;
    match command {
        F_GETSIG => return Ok(notice.signal as usize),
        F_GETOWN if kind == F_OWNER_PGRP => return Ok((id as usize).wrapping_neg()),
        F_GETOWN => return Ok(id as usize),
        F_GETOWN_EX => return user::write(argument, notice.owner).map(|()| 0),
        F_SETSIG if value as u32 > LAST_SIGNAL => return Err(Errno::EINVAL),
        F_SETSIG if file.in_kernel().is_some() && !file.is_pollable() => {
            notice.signal = value as u32;
            file.call(request::SetSignal { signal: value })?;
        }
        F_SETSIG => notice.signal = value as u32,
        _ => {
            notice.owner = match command {
                F_SETOWN_EX => user::read(argument)?,
                _ if value < 0 => [F_OWNER_PGRP, value.unsigned_abs()],
                _ => [F_OWNER_PID, value as u32],
            };
            notice.is_ours = check_owner(notice.owner)?;
        }
    }
    (notice.file, notice.fd) = (Rc::downgrade(file), fd);
    NOTICES.borrow_mut().insert(file.handle, notice);
    Ok(0)
}

/// `F_SETLEASE`, `F_GETLEASE` or `F_NOTIFY`.
pub fn lease(file: &File, command: u32, value: u32) -> Result {
    match file.in_kernel() {
        Some(local) => local.fd.control(command, value),
        None if command == F_GETLEASE => Ok(F_UNLCK as usize),
        None => {
            let whose = match platform::CALLS_HOST {
                true => "a file that the delegate serves cannot have",
                false => "an enclave cannot take",
            };
            super::warn(format_args!(
                "{whose} a lease or F_NOTIFY, so that fails with EINVAL"
            ));
            Err(Errno::EINVAL)
        }
    }
}

/// If the host's kernel has sent this about a file, puts the program's descriptor in place of ours.
pub fn rename_descriptor(info: &mut Info) {
    if info.code != POLL_MSG as i32 || info.signal == SIGCHLD {
        return;
    }
    let named = info.fields[1] as u32 as usize;
    let is_meant = |notice: &&Notice| {
        let file = notice.file.upgrade();
        file.is_some_and(|file| file.local().is_some_and(|it| it.fd.raw() == named))
    };
    let fd = NOTICES
        .borrow()
        .values()
        .find(is_meant)
        .map_or(-1, |it| it.fd);
    info.fields[1] = (fd as u32).into();
}

/// Call at each edge of a file that has `O_ASYNC`.
#[cold]
pub fn note_edge(file: &File) {
    super::family::note_edge(file);
    // A signal is itself an edge of these, so one would bring on the next.
    let hears_signals = file.epoll().is_some() || file.downcast::<Signalfd>().is_some();
    let Some(notice) = of(file).filter(|it| it.is_ours && !hears_signals) else {
        return;
    };
    let (code, band) = match file.flags.get() & O_ACCMODE {
        O_WRONLY => (POLL_OUT, POLLOUT | POLLWRNORM | POLLWRBAND),
        _ => (POLL_IN, POLLIN | POLLRDNORM),
    };
    let info = match notice.signal {
        0 => Info::new(SIGIO, SI_KERNEL as i32, [0, 0]),
        signal => Info::new(signal, code as i32, [band.into(), notice.fd as u64]),
    };
    // An edge is not always news, so this must never be what ends the program.
    let is_open = |it: &thread::Thread| it.signals.borrow().blocked & signal::bit(info.signal) == 0;
    if signal::action(info.signal).handler == signal::DEFAULT && thread::find_by(is_open).is_some()
    {
        return;
    }
    let [kind, id] = notice.owner;
    let _ = signal::send(info, thread::find(id).filter(|_| kind == F_OWNER_TID));
}
