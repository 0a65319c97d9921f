//! Calls about the process and the machine: limits and names.

use limen_protocol::call::NO_HANDLE;
use limen_protocol::layout::{HANDLES, Setting};
use limen_protocol::request;
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;

use super::unsupported;
use crate::kernel::BOOT;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::task::thread::{self, Thread};
use crate::{Errno, Result, cpu, user};

/// The most random bytes for one call, which holds the lock throughout.
const MAX_RANDOM: usize = 1 << 25;
const LAST_PRCTL: u32 = PR_FUTEX_HASH;
const SYSINFO_SIZE: usize = 112;

static LIMITS: Locked<[[u64; 2]; 16]> = Locked::new([[0; 2]; 16]);

pub fn init() {
    let hard = link::setting(Setting::HardFiles).min(HANDLES.into());
    let mut limits = BOOT.limits;
    limits[RLIMIT_NOFILE as usize] = [link::setting(Setting::SoftFiles).min(hard), hard];
    LIMITS.replace(limits);
}

#[inline]
pub fn pid() -> i32 {
    link::pid() as i32
}

#[inline]
pub fn getpid() -> Result {
    Ok(pid() as usize)
}

fn check_own(process: i32) -> Result<()> {
    if process == 0 || process == pid() {
        Ok(())
    } else {
        Err(Errno::ESRCH)
    }
}

pub fn stack_limit() -> u64 {
    crate::platform::first_stack_limit(LIMITS.borrow()[RLIMIT_STACK as usize][0])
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
    LIMITS.borrow()[RLIMIT_NOFILE as usize][0] as usize
}

/// Of the limits that the program sets, only those on descriptors and the stack take effect.
pub fn prlimit(process: i32, resource: u32, new: usize, old: usize) -> Result {
    let new: Option<[u64; 2]> = user::read_optional(new)?;
    check_own(process)?;
    let mut limits = LIMITS.borrow_mut();
    let limit = limits.get_mut(resource as usize).ok_or(Errno::EINVAL)?;
    let was = *limit;
    match new {
        Some([soft, hard]) if soft > hard => return Err(Errno::EINVAL),
        Some([_, hard]) if hard > was[1] => {
            drop(limits);
            if resource == RLIMIT_NOFILE {
                name_descriptor_limit();
            }
            return Err(Errno::EPERM);
        }
        Some(new) => *limit = new,
        None => {}
    }
    user::write_optional(old, was).map(|()| 0)
}

pub fn set_name(thread: &Thread, name: &[u8]) {
    let mut padded = [0; 16];
    padded
        .iter_mut()
        .zip(name)
        .take(15)
        .for_each(|(to, from)| *to = *from);
    thread.name.set(padded);
}

pub fn prctl(option: u32, argument: usize) -> Result {
    match option {
        PR_SET_NAME => set_name(thread::current(), &user::string(argument, 15)?),
        PR_GET_NAME => user::write(argument, thread::current().name.get())?,
        // The sandbox has no privilege, can gain none, and leaves no core.
        PR_GET_NO_NEW_PRIVS => return Ok(1),
        PR_SET_NO_NEW_PRIVS | PR_GET_DUMPABLE | PR_SET_DUMPABLE => {}
        // libcap finds the last capability by this at every start.
        PR_CAPBSET_READ if argument <= CAP_LAST_CAP as usize => {}
        // Kernels may lack these, so programs expect this answer.
        PR_CAPBSET_READ | PR_SET_VMA | PR_SET_THP_DISABLE | PR_GET_THP_DISABLE => {
            return Err(Errno::EINVAL);
        }
        1..=LAST_PRCTL => return Err(unsupported(format_args!("prctl option {option}"))),
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

pub fn uname(to: usize) -> Result {
    user::write(to, BOOT.uname).map(|()| 0)
}

pub fn sysinfo(to: usize) -> Result {
    let mut slot = Slot::take();
    slot.call(NO_HANDLE, request::Sysinfo {})?;
    user::deliver(slot.bytes(0, SYSINFO_SIZE), to).map(|()| 0)
}

pub fn getrandom(to: usize, len: usize, flags: u32) -> Result {
    let both = GRND_RANDOM | GRND_INSECURE;
    if flags & !(GRND_NONBLOCK | both) != 0 || flags & both == both {
        return Err(Errno::EINVAL);
    }
    let len = len.min(MAX_RANDOM);
    crate::files::input::gather(len, |done| {
        let bytes = &cpu::random().to_ne_bytes()[..(len - done).min(8)];
        user::write_all(to.wrapping_add(done), bytes).map(|()| (bytes.len(), true))
    })
}
