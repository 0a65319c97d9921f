//! What a process asks to happen when its parent ends, or a descendant's.

use alloc::rc::Rc;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request;
use linux_raw_sys::general::{FASYNC, O_CLOEXEC, SI_USER};
use linux_raw_sys::prctl::{PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG};
use syscalls::Sysno;

use super::descriptors::create;
use super::processes;
use crate::files::file::File;
use crate::files::table;
use crate::link::Slot;
use crate::lock::Locked;
use crate::task::signal::{self, Info};
use crate::{Errno, Result, platform};

const LAST_SIGNAL: usize = 64;

/// The signal for the parent's end, and the ids under which it was chosen. New ones clear it.
static DEATH_SIGNAL: Locked<(u32, [[u32; 3]; 2])> = Locked::new((0, [[0; 3]; 2]));
/// The first process's parent is that of `limen run`, for which only a pidfd can tell.
static OUTER_PARENT: Locked<Option<Rc<File>>> = Locked::new(None);
static IS_SUBREAPER: Locked<bool> = Locked::new(false);

pub fn after_fork() {
    DEATH_SIGNAL.take();
    IS_SUBREAPER.take();
    // Like all the parent's files, it is never dropped here.
    core::mem::forget(OUTER_PARENT.take());
}

fn tell_host(option: u32, value: usize) -> Result {
    // SAFETY: both options take a number.
    unsafe { platform::host_call(Sysno::prctl, [option as usize, value]) }
}

fn watch_outer_parent() -> Result<()> {
    let make = |slot: &mut Slot, new| slot.call(NO_HANDLE, request::OpenProcess { new, pid: 0 });
    let parent = match create(O_CLOEXEC, make) {
        // As in Linux, an end that has passed sends nothing.
        Err(Errno::ESRCH) => return Ok(()),
        opened => table::remove(opened?.0 as i32)?,
    };
    parent.flags.set(parent.flags.get() | FASYNC);
    OUTER_PARENT.replace(Some(parent.clone()));
    parent.watch()
}

pub fn death_signal() -> u32 {
    let (signal, ids) = *DEATH_SIGNAL.borrow();
    let effective = |ids: [[u32; 3]; 2]| ids.map(|it| it[1]);
    if effective(ids) == effective(super::ids()) {
        signal
    } else {
        0
    }
}

pub fn set_death_signal(signal: usize) -> Result<()> {
    if signal > LAST_SIGNAL {
        return Err(Errno::EINVAL);
    }
    DEATH_SIGNAL.replace((signal as u32, super::ids()));
    if !processes::is_first() {
        tell_host(PR_SET_PDEATHSIG, signal)?;
    } else if signal != 0 && OUTER_PARENT.borrow().is_none() {
        watch_outer_parent()?;
    }
    Ok(())
}

/// Call at each edge of a file that has `O_ASYNC`.
pub fn note_edge(file: &File) {
    let is_parent = |parent: &Rc<File>| core::ptr::eq(&**parent, file);
    if OUTER_PARENT.borrow().as_ref().is_some_and(is_parent) && death_signal() != 0 {
        file.flags.set(file.flags.get() & !FASYNC);
        let sender = processes::getppid().unwrap_or(0) as u64;
        let _ = signal::send(Info::new(death_signal(), SI_USER as i32, [sender, 0]), None);
    }
}

pub fn is_subreaper() -> bool {
    *IS_SUBREAPER.borrow()
}

pub fn set_subreaper(is_on: bool) -> Result<()> {
    // An enclave has no descendants.
    if platform::CALLS_HOST {
        tell_host(PR_SET_CHILD_SUBREAPER, is_on.into())?;
    }
    IS_SUBREAPER.replace(is_on);
    Ok(())
}
