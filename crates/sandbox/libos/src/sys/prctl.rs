//! `prctl` and `personality`.

use alloc::vec::Vec;

use limen_protocol::procfs::Part;
use linux_raw_sys::prctl::*;

use super::{capabilities, family, set_name};
use crate::lock::Locked;
use crate::procfs::card;
use crate::task::thread;
use crate::{Errno, Result, user};

const LAST_OPTION: u32 = PR_FUTEX_HASH;
const SECBIT_KEEP_CAPS: usize = 1 << 4;

/// The flags of a personality that change what a call does.
pub const UNAME26: u32 = 0x2_0000;
pub const READ_IMPLIES_EXEC: u32 = 0x40_0000;
pub const STICKY_TIMEOUTS: u32 = 0x400_0000;
const ADDR_NO_RANDOMIZE: u32 = 0x4_0000;
const PER_LINUX32: u32 = 8;

/// The auxiliary vector that the program started with.
pub static AUXV: Locked<Vec<usize>> = Locked::new(Vec::new());
static PERSONALITY: Locked<u32> = Locked::new(0);
static IS_DUMPABLE: Locked<bool> = Locked::new(true);
/// It is set only where there is nothing to keep.
static KEEPS_CAPABILITIES: Locked<bool> = Locked::new(false);
/// It has started a program since its `fork`.
static HAS_EXECUTED: Locked<bool> = Locked::new(false);

pub fn init() {
    let flags = [IS_DUMPABLE.as_ptr(), HAS_EXECUTED.as_ptr()];
    let [dumpable, executed] = flags.map(|flag| card::extent(flag));
    let waits = card::extent(card::BRIEF_WAITS.as_ptr());
    card::add(Part::Flags, &[dumpable, executed, waits]);
}

pub fn is_dumpable() -> bool {
    *IS_DUMPABLE.borrow()
}

/// What was one user's must not reach another through a core file or a debugger.
pub fn after_change_of_ids() {
    IS_DUMPABLE.replace(false);
}

/// Whether another process has started a program since its `fork`.
pub fn has_executed(pid: u32) -> bool {
    card::read(pid, Part::Flags).is_ok_and(|flags| flags.get(1) == Some(&1))
}

pub fn after_fork() {
    HAS_EXECUTED.replace(false);
}

pub fn after_exec() {
    HAS_EXECUTED.replace(true);
    IS_DUMPABLE.replace(true);
    KEEPS_CAPABILITIES.replace(false);
    *PERSONALITY.borrow_mut() &= !READ_IMPLIES_EXEC;
}

#[inline]
pub fn has_personality(flag: u32) -> bool {
    *PERSONALITY.borrow() & flag != 0
}

pub fn is_linux32() -> bool {
    *PERSONALITY.borrow() & 0xff == PER_LINUX32
}

pub fn personality(new: u32) -> Result {
    if new == u32::MAX {
        return Ok(*PERSONALITY.borrow() as usize);
    }
    if new & ADDR_NO_RANDOMIZE != 0 {
        super::warn(format_args!(
            "addresses are always random, so ADDR_NO_RANDOMIZE fails with EINVAL"
        ));
        return Err(Errno::EINVAL);
    }
    Ok(PERSONALITY.replace(new) as usize)
}

fn get_auxv(to: usize, room: usize) -> Result {
    let words = AUXV.borrow();
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    user::write_all(to, &bytes[..room.min(bytes.len())]).map(|()| bytes.len())
}

/// The ambient set stays empty, since no capability outlasts `execve`.
fn ambient(command: usize, capability: usize) -> Result {
    match u32::try_from(command) {
        Ok(PR_CAP_AMBIENT_CLEAR_ALL) if capability == 0 => Ok(0),
        Ok(PR_CAP_AMBIENT_IS_SET | PR_CAP_AMBIENT_LOWER) => {
            capabilities::is_bounding(capability).map(|_| 0)
        }
        Ok(PR_CAP_AMBIENT_RAISE) => capabilities::is_bounding(capability).and(Err(Errno::EPERM)),
        _ => Err(Errno::EINVAL),
    }
}

pub fn prctl(option: u32, arguments: [usize; 4]) -> Result {
    let (me, [value, ..]) = (thread::current(), arguments);
    match (option, arguments) {
        (PR_SET_NAME, _) => set_name(me, &user::string(value, 15)?),
        (PR_GET_NAME, _) => user::write(value, me.name.get())?,
        (PR_GET_AUXV, [to, room, 0, 0]) => return get_auxv(to, room),
        (PR_GET_TID_ADDRESS, _) => user::write(value, me.futex.clear_tid.get())?,
        (PR_GET_DUMPABLE, _) => return Ok(is_dumpable().into()),
        (PR_SET_DUMPABLE, [0 | 1, ..]) => _ = IS_DUMPABLE.replace(value == 1),
        (PR_GET_PDEATHSIG, _) => user::write(value, family::death_signal())?,
        (PR_SET_PDEATHSIG, _) => family::set_death_signal(value)?,
        (PR_GET_CHILD_SUBREAPER, _) => user::write(value, u32::from(family::is_subreaper()))?,
        (PR_SET_CHILD_SUBREAPER, _) => family::set_subreaper(value != 0)?,
        // Slack allows a timer to be late, and does not oblige it.
        (PR_GET_TIMERSLACK, _) => return Ok(me.attributes.borrow().timer_slack),
        (PR_SET_TIMERSLACK, _) => me.attributes.borrow_mut().set_timer_slack(value),
        // No process outside the run can be let in, and none inside traces another.
        (PR_SET_PTRACER, _) => {}
        (PR_GET_TSC, _) => user::write(value, PR_TSC_ENABLE)?,
        (PR_SET_TSC, _) if value == PR_TSC_ENABLE as usize => {}
        (PR_GET_TIMING, _) | (PR_SET_TIMING, [0, ..]) => {}

        // The sandbox can gain no privilege.
        (PR_GET_NO_NEW_PRIVS, [0, 0, 0, 0]) => return Ok(1),
        (PR_SET_NO_NEW_PRIVS, [1, 0, 0, 0]) => {}
        (PR_CAPBSET_READ, _) => return capabilities::is_bounding(value).map(usize::from),
        (PR_CAPBSET_DROP | PR_SET_SECUREBITS | PR_SET_MM, _) => return Err(Errno::EPERM),
        (PR_CAP_AMBIENT, [command, capability, 0, 0]) => return ambient(command, capability),
        (PR_GET_KEEPCAPS, _) => return Ok((*KEEPS_CAPABILITIES.borrow()).into()),
        (PR_GET_SECUREBITS, _) => {
            return Ok(SECBIT_KEEP_CAPS * usize::from(*KEEPS_CAPABILITIES.borrow()));
        }
        (PR_SET_KEEPCAPS, [1, ..]) if capabilities::has_any() => {
            return Err(capabilities::cannot_change());
        }
        (PR_SET_KEEPCAPS, [0 | 1, ..]) => _ = KEEPS_CAPABILITIES.replace(value == 1),

        // These have wrong arguments.
        (
            PR_SET_DUMPABLE | PR_SET_TIMING | PR_GET_NO_NEW_PRIVS | PR_SET_NO_NEW_PRIVS
            | PR_CAP_AMBIENT | PR_SET_KEEPCAPS,
            _,
        )
        // Kernels may lack these, so programs only probe them.
        | (
            PR_GET_SECCOMP | PR_SET_THP_DISABLE | PR_GET_THP_DISABLE | PR_GET_SPECULATION_CTRL
            | PR_SET_MEMORY_MERGE | PR_GET_MEMORY_MERGE | PR_GET_MDWE | PR_FUTEX_HASH
            | PR_GET_TAGGED_ADDR_CTRL,
            _,
        ) => return Err(Errno::EINVAL),
        (1..=LAST_OPTION, _) => {
            super::warn(format_args!(
                "prctl option {option} is not supported, and fails with EINVAL"
            ));
            return Err(Errno::EINVAL);
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

/// What `uname` gives under the personality.
pub fn disguise(mut name: [u8; 390]) -> [u8; 390] {
    const FIELD: usize = 65;
    let (release, machine) = (2 * FIELD, 4 * FIELD);
    if has_personality(UNAME26) {
        let text = &name[release..][..FIELD];
        let minor = text.split(|byte| !byte.is_ascii_digit()).nth(1);
        let minor = minor.and_then(|it| core::str::from_utf8(it).ok()?.parse::<u8>().ok());
        let old = alloc::format!("2.6.{}\0", 60 + u32::from(minor.unwrap_or(0)));
        name[release..][..old.len()].copy_from_slice(old.as_bytes());
    }
    if is_linux32() {
        name[machine..][..7].copy_from_slice(b"i686\0\0\0");
    }
    name
}
