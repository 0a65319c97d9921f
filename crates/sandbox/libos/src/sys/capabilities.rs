//! Capabilities. The sandbox has none, so a program has only those that the delegate uses for it.

use linux_raw_sys::general::*;

use super::{ids, threads};
use crate::lock::Locked;
use crate::{Errno, Result, user};

/// What root can still do, within the policy.
const OF_ROOT: u64 = (1 << CAP_CHOWN)
    | (1 << CAP_DAC_OVERRIDE)
    | (1 << CAP_DAC_READ_SEARCH)
    | (1 << CAP_FOWNER)
    | (1 << CAP_KILL)
    | (1 << CAP_SETGID)
    | (1 << CAP_SETUID)
    | (1 << CAP_NET_BIND_SERVICE);
const KNOWN: u64 = (2 << CAP_LAST_CAP) - 1;

/// No file gives capabilities here, so this set never has an effect.
static INHERITABLE: Locked<u64> = Locked::new(0);

/// The effective, permitted and inheritable sets.
fn sets() -> [u64; 3] {
    let [users @ [_, effective, _], _] = ids();
    let if_root = |is_root: bool| if is_root { OF_ROOT } else { 0 };
    let permitted = if_root(users.contains(&0));
    [if_root(effective == 0), permitted, *INHERITABLE.borrow()]
}

pub fn is_bounding(capability: usize) -> Result<bool> {
    if capability > CAP_LAST_CAP as usize {
        return Err(Errno::EINVAL);
    }
    Ok((OF_ROOT >> capability) & 1 != 0)
}

pub fn has_any() -> bool {
    sets()[1] != 0
}

/// How many triples of words the header's version has. A wrong version is corrected.
fn triples(header: usize) -> Result {
    match user::read(header)? {
        _LINUX_CAPABILITY_VERSION_1 => Ok(1),
        _LINUX_CAPABILITY_VERSION_2 | _LINUX_CAPABILITY_VERSION_3 => Ok(2),
        _ => user::write(header, _LINUX_CAPABILITY_VERSION_3).and(Err(Errno::EINVAL)),
    }
}

pub fn capget(header: usize, to: usize) -> Result {
    let count = match triples(header) {
        // That is how a program asks for the version.
        Ok(_) | Err(Errno::EINVAL) if to == 0 => return Ok(0),
        count => count?,
    };
    let tid: i32 = user::read(header + 4)?;
    if tid < 0 {
        return Err(Errno::EINVAL);
    }
    threads::find(tid)?;
    let halves = [0, 32].map(|shift| sets().map(|set| (set >> shift) as u32));
    user::write_all(to, &halves[..count]).map(|()| 0)
}

pub fn capset(header: usize, from: usize) -> Result {
    let (count, tid) = (triples(header)?, user::read::<u32>(header + 4)?);
    if tid != 0 && tid as usize != threads::tid() {
        return Err(Errno::EPERM);
    }
    let mut halves = [[0u32; 3]; 2];
    user::read_into(from, &mut halves[..count])?;
    let new = [0, 1, 2].map(|set| limen_protocol::join(halves[0][set], halves[1][set]) & KNOWN);
    let old = sets();
    if (new[0] | new[1]) & !old[1] != 0 || new[2] & !(old[1] | old[2]) != 0 {
        return Err(Errno::EPERM);
    }
    if new[..2] != old[..2] {
        return Err(cannot_change());
    }
    INHERITABLE.replace(new[2]);
    Ok(0)
}

/// Says that capabilities follow the user alone, and gives `EPERM`.
pub fn cannot_change() -> Errno {
    super::warn(format_args!(
        "root's capabilities go with its user id, so dropping or keeping them apart fails with EPERM"
    ));
    Errno::EPERM
}
