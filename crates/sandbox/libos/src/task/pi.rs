//! Futexes whose word holds its owner, which Linux has for priority inheritance.
//!
//! All threads of a process run at one priority of the host's, so none has any to lend.

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS};

use super::futex::{self, Key};
use super::{thread, time};
use crate::{Errno, Result, user};

/// When the host's kernel marks such a lock as its dead owner's, it wakes nobody. So a waiter in
/// shared memory looks again after so many nanoseconds.
const PERIOD: u64 = 50_000_000;

/// Takes the lock if it is free, with `marks` added to the word. Gives the word otherwise.
fn take(word: usize, marks: u32) -> Result<Option<u32>> {
    let me = thread::current().tid.get();
    let old = user::update(word, |old| match old & FUTEX_TID_MASK {
        0 => old | me | marks,
        _ => old,
    })?;
    match old & FUTEX_TID_MASK {
        0 => Ok(None),
        owner if owner == me => Err(Errno::EDEADLK),
        _ => Ok(Some(old)),
    }
}

pub fn try_lock(key: Key) -> Result {
    take(key.word, 0)?.map_or(Ok(0), |_| Err(Errno::EAGAIN))
}

/// One who has waited cannot tell whether others still do, and so says that they may.
pub fn lock(key: Key, deadline: u64, mut has_waited: bool) -> Result {
    loop {
        let marks = if has_waited { FUTEX_WAITERS } else { 0 };
        let Some(seen) = take(key.word, marks)? else {
            return Ok(0);
        };
        let is_gone = !key.is_shared && thread::find(seen & FUTEX_TID_MASK).is_none();
        let expected = match is_gone {
            true if !has_waited => return Err(Errno::ESRCH),
            true => FUTEX_WAITERS | FUTEX_OWNER_DIED,
            false => seen | FUTEX_WAITERS,
        };
        let marked = user::update(key.word, |old| if old == seen { expected } else { old })?;
        if is_gone || marked != seen {
            continue;
        }
        let limit = match key.is_shared {
            true => deadline.min(time::after(PERIOD)),
            false => deadline,
        };
        match futex::wait(&[Key { expected, ..key }], limit) {
            Ok(_) | Err(Errno::EAGAIN) => has_waited = true,
            Err(Errno::ETIMEDOUT) if limit != deadline => has_waited = true,
            // C libraries take any other failure for success.
            Err(Errno::ERESTARTSYS) => return Err(Errno::ERESTARTNOINTR),
            Err(errno) => return Err(errno),
        }
    }
}

pub fn unlock(key: Key) -> Result {
    let me = thread::current().tid.get();
    let is_mine = |word: u32| word & FUTEX_TID_MASK == me;
    if !is_mine(user::update(
        key.word,
        |old| if is_mine(old) { 0 } else { old },
    )?) {
        return Err(Errno::EPERM);
    }
    key.wake(1);
    Ok(0)
}
