//! Calls that look into a process. A process may look into itself.

use alloc::rc::Rc;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request;

use crate::files::table;
use crate::link::Slot;
use crate::task::thread;
use crate::user::{self, Buffers};
use crate::{Errno, PAGE, Result};

const KCMP_FILE: u32 = 0;
/// The kinds up to this one compare what all of a process's threads share.
const KCMP_SYSVSEM: u32 = 6;

/// Fails unless `pid` is this process, or one of its threads.
fn check_own(pid: i32, call: &str) -> Result<()> {
    if thread::find(pid as u32).is_some() {
        return Ok(());
    }
    if pid <= 0 {
        return Err(Errno::ESRCH);
    }
    Slot::take().call(NO_HANDLE, request::GetScheduling { pid })?;
    super::warn(format_args!(
        "debugging another process is not supported, so {call} fails with EPERM"
    ));
    Err(Errno::EPERM)
}

pub fn kcmp(pids: [i32; 2], kind: u32, fds: [i32; 2]) -> Result {
    pids.iter().try_for_each(|&pid| check_own(pid, "kcmp"))?;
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
    check_own(
        pid,
        if writes {
            "process_vm_writev"
        } else {
            "process_vm_readv"
        },
    )?;
    let (mut done, mut page) = (0, alloc::vec![0u8; PAGE]);
    for [mut at, mut left] in user::read_all::<[usize; 2]>(remote[0], remote[1])? {
        while left > 0 && done < ours.len() {
            // A page at a time, since the call ends at the first one that is missing.
            let part = &mut page[..left.min(PAGE - at % PAGE).min(ours.len() - done)];
            let copied = match writes {
                true => ours
                    .load(done, part)
                    .and_then(|()| user::write_all(at, part)),
                false => user::read_into(at, part).and_then(|()| ours.store(part, done)),
            };
            if let Err(errno) = copied {
                return if done > 0 { Ok(done) } else { Err(errno) };
            }
            (at, left, done) = (
                at.wrapping_add(part.len()),
                left - part.len(),
                done + part.len(),
            );
        }
    }
    Ok(done)
}
