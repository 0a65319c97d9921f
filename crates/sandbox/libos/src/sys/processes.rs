//! Calls about children, groups and sessions, all of which the host's kernel keeps.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use limen_protocol::join;
use limen_protocol::layout::Setting;
use limen_protocol::request::{self, ProcessQuery};
use linux_raw_sys::general::*;

use crate::files::{inode, sharing};
use crate::link;
use crate::lock::Locked;
use crate::task::signal::{self, IGNORE, Info};
use crate::task::timer::NEVER;
use crate::task::wait::{Queue, WaitToken};
use crate::task::{robust, thread, time};
use crate::{Errno, Result, platform, user};

/// The first process's parent, which is outside; in a child, [`CHILD`].
static PARENT: AtomicU64 = AtomicU64::new(0);
const CHILD: u64 = u64::MAX;

/// Woken when a child may have changed.
static WAITERS: Locked<Queue> = Locked::new(Queue::new());
/// Of the children that were waited for: nanoseconds of CPU, and KiB resident at most.
pub static CHILDREN: Locked<[u64; 2]> = Locked::new([0; 2]);
/// What the delegate was last told by `AutoReap`.
static AUTO_REAP: Locked<bool> = Locked::new(false);

pub fn init() {
    PARENT.store(link::setting(Setting::ParentPid) & i32::MAX as u64, Relaxed);
}

pub fn after_fork() {
    PARENT.store(CHILD, Relaxed);
    CHILDREN.take();
}

/// Whether this is the process that the user started.
#[inline]
pub fn is_first() -> bool {
    PARENT.load(Relaxed) != CHILD
}

#[inline]
pub fn getppid() -> Result {
    match PARENT.load(Relaxed) {
        CHILD => query(ProcessQuery::ParentPid, 0),
        parent => Ok(parent as usize),
    }
}

pub fn query(what: ProcessQuery, pid: i32) -> Result {
    link::call(request::QueryProcess { what, pid })
}

pub fn setpgid(pid: i32, group: i32) -> Result {
    link::call(request::SetGroup { pid, group }).map(|()| 0)
}

pub fn setsid() -> Result {
    link::call(request::SetSession {}).map(|_| link::pid() as usize)
}

pub fn exit_group(status: i32) -> ! {
    super::fork::release_parent();
    thread::all().into_iter().for_each(robust::abandon_all);
    platform::exit(status)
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
        let _ = link::call(request::AutoReap { is_on });
    }
}

/// Stores a `struct rusage`, with 0 for the counts that only the host's kernel has.
pub fn store_usage(to: usize, [used, resident]: [u64; 2]) -> Result<()> {
    let mut usage = [[0; 2]; size_of::<rusage>() / 16];
    (usage[0], usage[2][0]) = (time::timeval(used), resident);
    user::write(to, usage)
}

/// Gives what `SIGCHLD` would say of the child.
fn wait(id_type: u32, id: i32, options: u32, usage_at: usize) -> Result<Option<Info>> {
    let child = loop {
        let token = WaitToken::take();
        WAITERS.borrow().join();
        let child = link::call(request::Wait {
            id_type,
            id,
            options,
        })?;
        match child.pid {
            0 if options & WNOHANG != 0 => return Ok(None),
            0 => token.wait(NEVER)?,
            _ => break child,
        }
    };
    let (used, resident) = (child.cpu_time, u64::from(child.max_rss));
    CHILDREN.replace_with(|&mut [time, most]| [time.saturating_add(used), most.max(resident)]);
    // The child may have written what we have read ahead.
    inode::change_all();
    sharing::reclaim();
    if usage_at != 0 {
        store_usage(usage_at, [used, resident])?;
    }
    Ok(Some(Info::new(
        SIGCHLD,
        child.code as i32,
        [join(child.pid, child.uid), child.status.into()],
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
        CLD_KILLED | CLD_DUMPED => detail,
        CLD_CONTINUED => 0xffff,
        _ => (detail << 8) | 0x7f,
    };
    user::write_optional(status_at, status).map(|()| info.fields[0] as u32 as usize)
}

pub fn waitid(kind: u32, id: i32, info_at: usize, options: u32, usage_at: usize) -> Result {
    let info = wait(kind, id, options, usage_at)?;
    user::write_optional(info_at, info.unwrap_or_default()).map(|()| 0)
}
