//! Calls about signals.

use limen_protocol::request;
use linux_raw_sys::general::*;

use super::{identity, processes};
use crate::cpu::Frame;
use crate::task::signal::{self, Action, Info, UNBLOCKABLE, bit};
use crate::task::timer::NEVER;
use crate::task::{handler, thread, time, wait};
use crate::{Errno, Result, link, user};

const LAST: u32 = 64;

fn check_size(size: usize) -> Result<()> {
    if size == size_of::<u64>() {
        Ok(())
    } else {
        Err(Errno::EINVAL)
    }
}

pub fn sigaction(signal: u32, new: usize, old: usize, size: usize) -> Result {
    check_size(size)?;
    let new: Option<Action> = user::read_optional(new)?;
    if !(1..=LAST).contains(&signal) || (new.is_some() && bit(signal) & UNBLOCKABLE != 0) {
        return Err(Errno::EINVAL);
    }
    let was = signal::action(signal);
    if let Some(new) = new {
        signal::set_action(
            signal,
            Action {
                mask: new.mask & !UNBLOCKABLE,
                ..new
            },
        );
        processes::note_child_action();
    }
    user::write_optional(old, was).map(|()| 0)
}

pub fn sigprocmask(how: u32, new: usize, old: usize, size: usize) -> Result {
    check_size(size)?;
    let was = signal::blocked();
    if let Some(set) = user::read_optional::<u64>(new)? {
        signal::set_blocked(match how {
            SIG_BLOCK => was | set,
            SIG_UNBLOCK => was & !set,
            SIG_SETMASK => set,
            _ => return Err(Errno::EINVAL),
        });
    }
    user::write_optional(old, was).map(|()| 0)
}

pub fn sigpending(to: usize, size: usize) -> Result {
    let set = (signal::pending() & signal::blocked()).to_ne_bytes();
    user::write_all(to, set.get(..size).ok_or(Errno::EINVAL)?).map(|()| 0)
}

pub fn pause() -> Result {
    loop {
        wait::pause(NEVER).map_err(wait::never_restart)?;
    }
}

pub fn sigsuspend(mask: usize, size: usize) -> Result {
    if mask == 0 {
        return Err(Errno::EFAULT);
    }
    signal::with_mask(mask, size, pause)
}

pub fn sigtimedwait(set: usize, info_at: usize, timeout: usize, size: usize) -> Result {
    check_size(size)?;
    let (set, deadline) = (
        user::read::<u64>(set)? & !UNBLOCKABLE,
        time::deadline(timeout)?,
    );
    let signals = &thread::current().signals;
    signals.borrow_mut().awaited = set;
    let taken = loop {
        if let Some(info) = signal::take(set) {
            break Ok(info);
        }
        match wait::pause(deadline) {
            Ok(()) => {}
            Err(Errno::ETIMEDOUT) => break Err(Errno::EAGAIN),
            Err(_) => break Err(Errno::EINTR),
        }
    };
    signals.borrow_mut().awaited = 0;
    signal::pass_on();
    let info = taken?;
    if info_at != 0 {
        info.store(info_at)?;
    }
    Ok(info.signal as usize)
}

pub fn sigaltstack(frame: &Frame, new: usize, old: usize) -> Result {
    let was = handler::alternate_stack(frame.registers.rsp);
    if let Some(stack) = user::read_optional(new)? {
        handler::set_alternate_stack(stack, frame.registers.rsp)?;
    }
    user::write_optional(old, was).map(|()| 0)
}

fn has_thread(pid: i32, tid: u32) -> bool {
    crate::procfs::card::threads(pid as u32).is_ok_and(|all| all.iter().any(|it| it.tid == tid))
}

fn send(pid: i32, tid: Option<i32>, info: Info) -> Result {
    if tid.is_some_and(|tid| tid <= 0 || pid <= 0) {
        return Err(Errno::EINVAL);
    }
    // Any thread's id stands for its process.
    let is_thread = tid.is_none() && pid > 0 && thread::find(pid as u32).is_some();
    if pid != identity::pid() && !is_thread {
        let mut value = info.fields[1];
        match tid.map(|tid| tid as u32) {
            Some(tid) if info.code == SI_TKILL && (tid == pid as u32 || has_thread(pid, tid)) => {
                value = tid.into()
            }
            // A queued signal has no room for the thread beside its value.
            Some(tid) if tid != pid as u32 => return Err(Errno::ESRCH),
            _ => {}
        }
        let kill = request::Kill {
            pid,
            signal: info.signal as i32,
            code: info.code,
            value,
        };
        return link::call(kill).map(|()| 0);
    }
    let thread = tid
        .map(|tid| thread::find(tid as u32).ok_or(Errno::ESRCH))
        .transpose()?;
    match info.signal {
        0 => Ok(0),
        1..=LAST => signal::send(info, thread).map(|()| 0),
        _ => Err(Errno::EINVAL),
    }
}

pub fn kill(pid: i32, signal: u32) -> Result {
    send(pid, None, Info::from_self(signal, SI_USER as i32))
}

pub fn tgkill(pid: i32, tid: i32, signal: u32) -> Result {
    send(pid, Some(tid), Info::from_self(signal, SI_TKILL))
}

pub fn queue(pid: i32, tid: Option<i32>, signal: u32, info: usize) -> Result {
    let mut info: Info = user::read(info)?;
    info.signal = signal;
    if pid != identity::pid() && (info.code >= 0 || info.code == SI_TKILL) {
        return Err(Errno::EPERM);
    }
    if pid <= 0 && tid.is_none() {
        return Err(Errno::ESRCH);
    }
    send(pid, tid, info)
}
