//! The user and the groups. The delegate applies Linux's rules to a change. Then each of the
//! sandbox's threads on the host follows, since they open files too.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::layout::MAX_VPROCS;
use limen_protocol::procfs::Part;
use limen_protocol::request;
use linux_raw_sys::auxvec::{AT_EGID, AT_EUID, AT_GID, AT_UID};
use linux_raw_sys::general::NGROUPS_MAX;
use syscalls::Sysno;

use crate::direct::shortcut;
use crate::kernel::BOOT;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::procfs::card;
use crate::task::idle;
use crate::{Errno, Result, platform, user};

pub const USER: usize = 0;
pub const GROUP: usize = 1;

/// The real, effective and saved id of the user, and of the group.
static IDS: Locked<[[u32; 3]; 2]> = Locked::new([[0; 3]; 2]);
static GROUPS: Locked<Vec<u32>> = Locked::new(Vec::new());
/// How often they have changed, and how many of those changes each processor has followed.
static CHANGES: Locked<u64> = Locked::new(0);
static APPLIED: Locked<[u64; MAX_VPROCS]> = Locked::new([0; MAX_VPROCS]);

pub fn init() {
    let keys = [[AT_UID, AT_EUID, AT_EUID], [AT_GID, AT_EGID, AT_EGID]];
    IDS.replace(keys.map(|keys| keys.map(|key| BOOT.auxiliary(key) as u32)));
    GROUPS.replace(BOOT.groups.clone());
    card::add(Part::Ids, &[card::extent(IDS.as_ptr())]);
}

pub fn ids() -> [[u32; 3]; 2] {
    *IDS.borrow()
}

pub fn groups() -> Vec<u32> {
    GROUPS.borrow().clone()
}

pub fn uid() -> u32 {
    ids()[USER][0]
}

pub fn real(whose: usize) -> Result {
    Ok(ids()[whose][0] as usize)
}

pub fn effective(whose: usize) -> Result {
    Ok(ids()[whose][1] as usize)
}

pub fn store(whose: usize, to: [usize; 3]) -> Result {
    let mut pairs = to.into_iter().zip(ids()[whose]);
    pairs
        .try_for_each(|(to, id)| user::write(to, id))
        .map(|()| 0)
}

/// One of the calls from `setuid` to `setresgid`. It changes all threads at once.
pub fn set(call: Sysno, ids: &[u32]) -> Result {
    let [real, effective, saved] = core::array::from_fn(|index| *ids.get(index).unwrap_or(&0));
    let ids = link::call(request::SetIds {
        call: call as u32,
        real,
        effective,
        saved,
    })?;
    let old = IDS.replace([ids.uids, ids.gids]);
    if old.map(|it| it[1]) != [ids.uids[1], ids.gids[1]] {
        super::prctl::after_change_of_ids();
    }
    if old != [ids.uids, ids.gids] {
        spread();
    }
    Ok(0)
}

fn spread() {
    *CHANGES.borrow_mut() += 1;
    shortcut::HAS_CHANGED_USER.store(true, Relaxed);
    apply();
    idle::wake_all();
}

/// Gives this processor's thread the present ids, unless it has them.
#[inline]
pub fn apply() {
    #[cold]
    fn now() {
        let ([users, groups], list) = (ids().map(|it| it.map(|id| id as usize)), GROUPS.borrow());
        // SAFETY: `setgroups` reads the list, and the other calls take numbers.
        let applied = unsafe {
            // A thread that has missed a change may have to be root again for the next.
            let _ = platform::host_call(Sysno::setresuid, [usize::MAX, 0, usize::MAX]);
            let _ = platform::host_call(Sysno::setgroups, [list.len(), list.as_ptr() as usize]);
            platform::host_call(Sysno::setresgid, groups)
                .and_then(|_| platform::host_call(Sysno::setresuid, users))
        };
        assert!(applied.is_ok(), "cannot change its user");
    }
    let changes = *CHANGES.borrow();
    if changes != 0 && platform::CALLS_HOST {
        let applied =
            core::mem::replace(&mut APPLIED.borrow_mut()[platform::vproc_index()], changes);
        if applied != changes {
            now();
        }
    }
}

/// A new program cannot go back to the saved ids.
pub fn after_exec() {
    let keep = u32::MAX;
    for (call, [_, effective, saved]) in [
        (Sysno::setresgid, ids()[GROUP]),
        (Sysno::setresuid, ids()[USER]),
    ] {
        if saved != effective {
            let _ = set(call, &[keep, keep, effective]);
        }
    }
}

pub fn getgroups(room: i32, to: usize) -> Result {
    let groups = groups();
    match usize::try_from(room) {
        Ok(0) => {}
        Ok(room) if room >= groups.len() => user::write_all(to, &groups)?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(groups.len())
}

pub fn setgroups(count: u32, from: usize) -> Result {
    if count > NGROUPS_MAX {
        return Err(Errno::EINVAL);
    }
    let (mut groups, mut slot) = (user::read_all::<u32>(from, count as usize)?, Slot::take());
    user::share(groups.as_ptr() as usize, slot.bytes(0, 4 * groups.len()))?;
    let count = groups.len();
    slot.call(NO_HANDLE, request::SetGroups { count })?;
    groups.sort_unstable();
    GROUPS.replace(groups);
    spread();
    Ok(0)
}

/// `setfsuid` or `setfsgid`. They fail only by changing nothing, which the caller sees by asking again.
pub fn set_for_files(whose: usize, id: u32) -> Result {
    let [real, effective, saved] = ids()[whose];
    if id != effective && id != u32::MAX && (id == real || id == saved || ids()[USER][1] == 0) {
        super::warn(format_args!(
            "files are always accessed with the effective ids, so setfsuid and setfsgid are refused"
        ));
    }
    Ok(effective as usize)
}
