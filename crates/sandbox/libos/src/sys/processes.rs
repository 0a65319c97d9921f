//! Calls about children, groups and sessions, all of which the host's kernel keeps.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use limen_protocol::layout::Setting;
use limen_protocol::request::{self, ProcessQuery};
use limen_protocol::split;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::usage::{self, Usage};
use super::{coredump, prctl};
use crate::files::{file, sharing};
use crate::lock::Locked;
use crate::task::signal::{self, IGNORE, Info};
use crate::task::timer::NEVER;
use crate::task::wait::{Queue, WaitToken};
use crate::task::{robust, sched, thread};
use crate::{Errno, Result, link, platform, user};

static IS_CHILD: AtomicBool = AtomicBool::new(false);
static LEADS_SESSION: Locked<bool> = Locked::new(false);
/// Woken when a child may have changed.
static WAITERS: Locked<Queue> = Locked::new(Queue::new());
/// Whether the host lets children leave no zombie.
static AUTO_REAP: Locked<bool> = Locked::new(false);

pub fn after_fork() {
    IS_CHILD.store(true, Relaxed);
    LEADS_SESSION.replace(false);
}

/// Whether this is the process that the user started.
#[inline]
pub fn is_first() -> bool {
    !IS_CHILD.load(Relaxed)
}

pub fn leads_session() -> bool {
    *LEADS_SESSION.borrow()
}

/// A call that takes numbers.
fn on_host<const N: usize>(call: Sysno, arguments: [u32; N]) -> Result {
    // SAFETY: it is given no pointer.
    unsafe { platform::host_call(call, arguments.map(|it| it as usize)) }
}

#[inline]
pub fn getppid() -> Result {
    if is_first() {
        return Ok(link::setting(Setting::ParentPid) as usize & i32::MAX as usize);
    }
    Ok(match on_host(Sysno::getppid, [])? as u32 {
        parent if u64::from(parent) == link::setting(Setting::Keeper) => 1,
        parent => link::shown_pid(parent) as usize,
    })
}

pub fn query(what: ProcessQuery, pid: i32) -> Result {
    link::call(request::QueryProcess { what, pid })
}

/// The group and the session of `limen run`, in which the first process starts.
fn job() -> (u32, u32) {
    split(link::setting(Setting::Job))
}

/// The host's id of a process group.
pub fn host_group(shown: u32) -> u32 {
    if shown == job().0 {
        shown
    } else {
        link::host_pid(shown)
    }
}

pub fn setpgid(pid: i32, group: i32) -> Result {
    let pid = if pid == 0 { link::pid() } else { pid as u32 };
    let group = if group == 0 {
        pid
    } else {
        u32::try_from(group).map_err(|_| Errno::EINVAL)?
    };
    if pid == job().1 && pid == link::pid() {
        return Err(Errno::EPERM);
    }
    // The host's kernel has seen no `execve`.
    let is_child = || poll(P_PID, pid, WEXITED | WNOWAIT).is_ok();
    if pid != link::pid() && is_child() && prctl::has_executed(pid) {
        return Err(Errno::EACCES);
    }
    if group != pid {
        link::call(request::CheckGroup {
            group: group as i32,
        })?;
    }
    // With 0 for a group of its own, the call need not wait for the keeper.
    let real_group = Some(host_group(group)).filter(|&it| it != link::host_pid(pid));
    let set = || {
        on_host(
            Sysno::setpgid,
            [link::host_pid(pid), real_group.unwrap_or(0)],
        )
    };
    match core::iter::repeat_with(set)
        .find(|it| *it != Err(Errno::EINTR))
        .unwrap_or(Ok(0))
    {
        // An enclave cannot leave its group, but it may stay.
        Err(Errno::EPERM) if !platform::CALLS_HOST && (pid, group) == (link::pid(), job().0) => {
            Ok(0)
        }
        result => result,
    }
}

pub fn setsid() -> Result {
    if link::pid() == job().0 {
        return Err(Errno::EPERM);
    }
    on_host(Sysno::setsid, [])?;
    LEADS_SESSION.replace(true);
    sched::enter_own_group();
    Ok(link::pid() as usize)
}

/// Call before the process ends. Whoever waits for the first process waits for its delegate too.
pub fn settle() {
    if !is_first() && file::is_any_remote() {
        link::finish();
    }
}

pub fn end(status: i32) -> ! {
    settle();
    platform::exit(status)
}

pub fn exit_group(status: i32) -> ! {
    super::fork::release_parent();
    thread::all().into_iter().for_each(robust::abandon_all);
    end(status)
}

pub fn exit(status: i32) -> ! {
    super::fork::release_parent();
    thread::exit(status)
}

pub fn note_change() {
    WAITERS.borrow().wake();
}

/// Call when the action for `SIGCHLD` may have changed.
pub fn note_child_action() {
    let action = signal::action(SIGCHLD);
    let is_on = action.handler == IGNORE || action.flags & u64::from(SA_NOCLDWAIT) != 0;
    if AUTO_REAP.replace(is_on) != is_on {
        platform::reap_automatically(is_on);
    }
}

/// `waitid`, without waiting.
pub(super) fn poll(id_type: u32, id: u32, options: u32) -> Result<Option<(Info, Usage)>> {
    let (mut info, mut usage) = ([Info::default(); 3], Usage::default());
    let [id_type, id, options] = [id_type, id, options | WNOHANG].map(|it| it as usize);
    let arguments = [
        id_type,
        id,
        info.as_mut_ptr() as usize,
        options,
        usage.as_mut_ptr() as usize,
    ];
    // SAFETY: it writes a `siginfo_t`, which is smaller than `info`, and a `struct rusage`.
    unsafe { platform::host_call(Sysno::waitid, arguments) }?;
    Ok((info[0].signal != 0).then_some((info[0], usage)))
}

/// Gives what `SIGCHLD` would say of the child.
fn wait(id_type: u32, id: i32, options: u32, usage_at: usize) -> Result<Option<Info>> {
    let id = match id_type {
        P_ALL | P_PID => id as u32,
        P_PGID => host_group(id as u32),
        _ => return Err(Errno::EINVAL),
    };
    let (mut info, usage) = loop {
        let token = WaitToken::take();
        WAITERS.borrow().join();
        match poll(id_type, id, options)? {
            Some(child) => break child,
            None if options & WNOHANG != 0 => return Ok(None),
            // As in Linux, a child that has ended comes before a handler, such as its own `SIGCHLD`'s.
            None => {
                if let Err(errno) = token.wait(NEVER) {
                    break poll(id_type, id, options)?.ok_or(errno)?;
                }
            }
        }
    };
    if info.code <= CLD_DUMPED as i32 && options & WNOWAIT == 0 {
        usage::add_child(&usage);
        sharing::reclaim();
    }
    let ([pid, signal, ..], is_gone) = (info.fields.map(|it| it as u32), options & WNOWAIT == 0);
    if info.code == CLD_KILLED as i32 && coredump::has_dumped(pid, signal, is_gone) {
        info.code = CLD_DUMPED as i32;
    }
    // Its `SIGCHLD` comes first, and what it wrote is news.
    link::poll();
    crate::files::input::note_news();
    user::write_optional(usage_at, usage)?;
    Ok(Some(Info::new(
        SIGCHLD,
        info.code,
        [info.fields[0], info.fields[1] & 0xffff_ffff],
    )))
}

pub fn wait4(pid: i32, status_at: usize, options: u32, usage_at: usize) -> Result {
    if options & (WEXITED | WNOWAIT) != 0 {
        return Err(Errno::EINVAL);
    }
    let (kind, id) = match pid {
        -1 => (P_ALL, 0),
        1.. => (P_PID, pid),
        _ => (P_PGID, pid.checked_neg().ok_or(Errno::ESRCH)?),
    };
    let Some(info) = wait(kind, id, options | WEXITED, usage_at)? else {
        return Ok(0);
    };
    let detail = info.fields[1] as u32 & 0xff;
    let status = match info.code as u32 {
        CLD_EXITED => detail << 8,
        CLD_KILLED => detail,
        CLD_DUMPED => detail | 0x80,
        CLD_CONTINUED => 0xffff,
        _ => (detail << 8) | 0x7f,
    };
    user::write_optional(status_at, status).map(|()| info.fields[0] as u32 as usize)
}

pub fn waitid(kind: u32, id: i32, info_at: usize, options: u32, usage_at: usize) -> Result {
    let info = wait(kind, id, options, usage_at)?;
    user::write_optional(info_at, info.unwrap_or_default()).map(|()| 0)
}
