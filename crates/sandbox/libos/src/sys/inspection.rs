//! Calls that look into a process.

use alloc::rc::Rc;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::layout::BUFFER;
use limen_protocol::request;

use crate::files::table;
use crate::link::Slot;
use crate::task::thread;
use crate::user::{self, Buffers};
use crate::{Errno, PAGE, Result, platform};

const KCMP_FILE: u32 = 0;
/// The kinds up to this one compare what all of a process's threads share.
const KCMP_SYSVSEM: u32 = 6;

/// Fails unless `pid` is this process, or one of its threads.
fn check_own(pid: i32) -> Result<()> {
    if thread::find(pid as u32).is_some() {
        return Ok(());
    }
    if pid <= 0 {
        return Err(Errno::ESRCH);
    }
    Slot::take().call(NO_HANDLE, request::GetScheduling { pid })?;
    super::warn(format_args!(
        "debugging another process is not supported, so kcmp fails with EPERM"
    ));
    Err(Errno::EPERM)
}

pub fn kcmp(pids: [i32; 2], kind: u32, fds: [i32; 2]) -> Result {
    pids.iter().try_for_each(|&pid| check_own(pid))?;
    match kind {
        KCMP_FILE => {
            let (first, second) = (table::get(fds[0])?, table::get(fds[1])?);
            Ok(match Rc::as_ptr(&first).cmp(&Rc::as_ptr(&second)) {
                core::cmp::Ordering::Equal => 0,
                core::cmp::Ordering::Less => 1,
                core::cmp::Ordering::Greater => 2,
            })
        }
        1..=KCMP_SYSVSEM => Ok(0),
        _ => Err(Errno::EINVAL),
    }
}

/// `process_vm_readv`, or its opposite. Each side is an array of `struct iovec` and its length.
pub fn copy_memory(
    pid: i32,
    [local, remote]: [[usize; 2]; 2],
    flags: usize,
    writes: bool,
) -> Result {
    if flags != 0 {
        return Err(Errno::EINVAL);
    }
    let ours = Buffers::many(local[0], local[1])?;
    Buffers::many(remote[0], remote[1])?;
    let is_own = thread::find(pid as u32).is_some();
    if pid <= 0 {
        return Err(Errno::ESRCH);
    }
    let mut done = 0;
    for [mut at, mut left] in user::read_all::<[usize; 2]>(remote[0], remote[1])? {
        while left > 0 && done < ours.len() {
            let len = left.min(ours.len() - done);
            let copied = match is_own {
                true => copy_own(&ours, done, [at, len], writes),
                false => copy_other(pid, &ours, done, [at, len], writes),
            };
            match copied {
                Ok(len) => (at, left, done) = (at.wrapping_add(len), left - len, done + len),
                Err(errno) => return if done > 0 { Ok(done) } else { Err(errno) },
            }
        }
    }
    Ok(done)
}

/// Copies a page at most, since the call ends at the first one that is missing.
fn copy_own(ours: &Buffers, done: usize, [at, len]: [usize; 2], writes: bool) -> Result {
    let mut part = alloc::vec![0u8; len.min(PAGE - at % PAGE)];
    if writes {
        ours.load(done, &mut part)?;
        user::write_all(at, &part)?;
    } else {
        user::read_into(at, &mut part)?;
        ours.store(&part, done)?;
    }
    Ok(part.len())
}

fn copy_other(
    pid: i32,
    ours: &Buffers,
    done: usize,
    [address, len]: [usize; 2],
    writes: bool,
) -> Result {
    // An enclave's host could have it hand over its secrets.
    if !platform::CALLS_HOST {
        return Err(Errno::ESRCH);
    }
    let (mut slot, len) = (Slot::take(), len.min(BUFFER));
    if writes {
        ours.share(done, slot.bytes(0, len))?;
    }
    let count = slot.call(
        NO_HANDLE,
        request::CopyMemory {
            pid,
            address,
            len,
            writes,
        },
    )?;
    if !writes {
        ours.store(&slot.get(count), done)?;
    }
    Some(count).filter(|&count| count > 0).ok_or(Errno::EFAULT)
}
