//! Resource limits.
//!
//! We enforce those that the library OS's own needs would distort: descriptors, the stack, the
//! address space and queued signals. The host's kernel enforces the others on the sandbox.

use limen_protocol::call::NO_HANDLE;
use limen_protocol::layout::{HANDLES, Setting};
use limen_protocol::request;
use limen_protocol::scheduling::is_hosts_limit;
use linux_raw_sys::general::*;

use crate::kernel::BOOT;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::task::thread;
use crate::{Errno, Result, platform, user};

/// Soft and hard, by resource.
static LIMITS: Locked<[[u64; 2]; 16]> = Locked::new([[0; 2]; 16]);

pub fn init() {
    let hard = link::setting(Setting::HardFiles).min(HANDLES.into());
    let mut limits = BOOT.limits;
    limits[RLIMIT_NOFILE as usize] = [link::setting(Setting::SoftFiles).min(hard), hard];
    LIMITS.replace(limits);
}

#[inline]
pub fn soft(resource: u32) -> u64 {
    LIMITS.borrow()[resource as usize][0]
}

pub fn stack_limit() -> u64 {
    platform::first_stack_limit(soft(RLIMIT_STACK))
}

fn name_descriptor_limit() {
    if link::settings().limits_files {
        super::warn(format_args!(
            "refused more descriptors; raise --max-descriptors (limits.descriptors in a manifest)"
        ));
    }
}

/// Gives `EMFILE`.
#[cold]
pub fn out_of_descriptors() -> Errno {
    let [soft, hard] = LIMITS.borrow()[RLIMIT_NOFILE as usize];
    if soft == hard {
        name_descriptor_limit();
    }
    Errno::EMFILE
}

#[inline]
pub fn descriptor_limit() -> usize {
    soft(RLIMIT_NOFILE) as usize
}

/// The host counts the user's processes against `RLIMIT_NPROC`, but cannot see our threads.
pub fn admit_thread() -> Result<()> {
    let has_room = (thread::count() as u64) < soft(RLIMIT_NPROC) || super::uid() == 0;
    has_room.then_some(()).ok_or(Errno::EAGAIN)
}

/// Gives the old limit.
fn on_host(pid: i32, resource: u32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let (mut slot, mut old, [soft, hard]) = (Slot::take(), [[0; 8]; 2], new.unwrap_or_default());
    let sets = new.is_some();
    slot.call(
        NO_HANDLE,
        request::Limit {
            pid,
            resource,
            sets,
            soft,
            hard,
        },
    )?;
    slot.bytes(0, 16).read(0, old.as_flattened_mut());
    Ok(old.map(u64::from_ne_bytes))
}

fn own(resource: u32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let mut old = LIMITS.borrow()[resource as usize];
    if new.is_some_and(|[_, hard]| hard > old[1]) {
        if resource == RLIMIT_NOFILE {
            name_descriptor_limit();
        }
        return Err(Errno::EPERM);
    }
    // The kernel raises the limit on CPU time at each `SIGXCPU`, so our copy may be stale.
    if is_hosts_limit(resource) && (new.is_some_and(|new| new != old) || resource == RLIMIT_CPU) {
        old = on_host(0, resource, new)?;
    }
    LIMITS.borrow_mut()[resource as usize] = new.unwrap_or(old);
    Ok(old)
}

pub fn prlimit(pid: i32, resource: u32, new: usize, old: usize) -> Result {
    let new: Option<[u64; 2]> = user::read_optional(new)?;
    if resource >= RLIM_NLIMITS || new.is_some_and(|[soft, hard]| soft > hard) {
        return Err(Errno::EINVAL);
    }
    let was = if pid == 0 || thread::find(pid as u32).is_some() {
        own(resource, new)?
    } else if new.is_none() || is_hosts_limit(resource) {
        on_host(pid, resource, new)?
    } else {
        on_host(pid, resource, None)?;
        super::warn(format_args!(
            "only a process itself can set its resource limit {resource}, so that fails with EPERM"
        ));
        return Err(Errno::EPERM);
    };
    user::write_optional(old, was).map(|()| 0)
}
