//! Calls about the process and the machine: ids, limits, names.

use limen_ring::call::Op;
use limen_ring::layout::{HANDLES, Setting};
use linux_raw_sys::auxvec::{AT_EGID, AT_EUID, AT_GID, AT_UID};
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;

use super::unsupported;
use crate::kernel::{BOOT, Booted, Locked};
use crate::link::{self, Slot};
use crate::task::thread::{self, Thread};
use crate::{Errno, Result, cpu, user};

/// The most random bytes for one call, which holds the lock throughout.
const MAX_RANDOM: usize = 1 << 25;
const LAST_PRCTL: u32 = PR_FUTEX_HASH;
const SYSINFO_SIZE: usize = 112;

/// The ids of the parent, the process group and the session.
static RELATIVES: Booted<[usize; 3]> = Booted::new();
static LIMITS: Locked<[[u64; 2]; 16]> = Locked::new([[0; 2]; 16]);

pub fn init() {
    let id = |which| (link::setting(which) & i32::MAX as u64) as usize;
    RELATIVES.set([Setting::ParentPid, Setting::Group, Setting::Session].map(id));
    let hard = link::setting(Setting::HardFiles).min(HANDLES.into());
    let mut limits = BOOT.limits;
    limits[RLIMIT_NOFILE as usize] = [link::setting(Setting::SoftFiles).min(hard), hard];
    LIMITS.replace(limits);
}

#[inline]
pub fn pid() -> i32 {
    link::settings().pid as i32
}

#[inline]
pub fn getpid() -> Result {
    Ok(pid() as usize)
}

#[inline]
pub fn getppid() -> Result {
    Ok(RELATIVES[0])
}

fn check_own(process: i32) -> Result<()> {
    if process == 0 || process == pid() {
        Ok(())
    } else {
        Err(Errno::ESRCH)
    }
}

pub fn getpgid(process: i32) -> Result {
    check_own(process).map(|()| RELATIVES[1])
}

pub fn getsid(process: i32) -> Result {
    check_own(process).map(|()| RELATIVES[2])
}

/// The real and effective id of the user or the group, by their keys in the auxiliary vector.
pub struct Ids(u32, u32);

pub const USER: Ids = Ids(AT_UID, AT_EUID);
pub const GROUP: Ids = Ids(AT_GID, AT_EGID);

impl Ids {
    pub fn real(&self) -> usize {
        BOOT.auxiliary(self.0)
    }

    pub fn effective(&self) -> usize {
        BOOT.auxiliary(self.1)
    }

    pub fn store(&self, to: [usize; 3]) -> Result {
        let ids = [self.real(), self.effective(), self.effective()];
        to.into_iter()
            .zip(ids)
            .try_for_each(|(to, id)| user::write(to, id as u32))
            .map(|()| 0)
    }

    /// The ids are the delegate's, so a call may set them only to what they are.
    pub fn keep(&self, ids: &[u32]) -> Result {
        let is_same = |id: usize| id == self.real() && id == self.effective();
        let keeps = |&id: &u32| id == u32::MAX || is_same(id as usize);
        if ids.iter().all(keeps) {
            Ok(0)
        } else {
            Err(Errno::EPERM)
        }
    }
}

pub fn uid() -> u32 {
    USER.real() as u32
}

pub fn getgroups(room: i32, to: usize) -> Result {
    match usize::try_from(room) {
        Ok(0) => {}
        Ok(room) if room >= BOOT.groups.len() => user::write_all(to, &BOOT.groups)?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(BOOT.groups.len())
}

#[inline]
pub fn descriptor_limit() -> usize {
    LIMITS.borrow()[RLIMIT_NOFILE as usize][0] as usize
}

/// Of the limits that the program sets, only that on descriptors takes effect.
pub fn prlimit(process: i32, resource: u32, new: usize, old: usize) -> Result {
    let new: Option<[u64; 2]> = user::read_optional(new)?;
    check_own(process)?;
    let mut limits = LIMITS.borrow_mut();
    let limit = limits.get_mut(resource as usize).ok_or(Errno::EINVAL)?;
    let was = *limit;
    match new {
        Some([soft, hard]) if soft > hard => return Err(Errno::EINVAL),
        Some([_, hard]) if hard > was[1] => return Err(Errno::EPERM),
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
    slot.call(Op::Sysinfo, 0, &[])?;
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
