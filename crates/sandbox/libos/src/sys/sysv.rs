//! System V shared memory, semaphores and message queues. This copies their arguments, and the
//! platform has the objects.

use alloc::vec::Vec;
use core::ops::Range;

use limen_ipc::command::*;
use limen_ipc::{Call, Kind, MSGMAX, SEMOPM};
use linux_raw_sys::general::*;

use crate::lock::Locked;
use crate::platform::ipc;
use crate::task::timer::NEVER;
use crate::task::{time, wait};
use crate::{Errno, PAGE, Result, user};

const SHM_RDONLY: u32 = 0o10000;
const SHM_RND: u32 = 0o20000;
const SHM_REMAP: u32 = 0o40000;
const SHM_EXEC: u32 = 0o100000;

/// What one `shmat` has mapped.
pub struct Attachment {
    pub id: i32,
    pub start: usize,
    /// What the program has not unmapped by other means.
    pub parts: Vec<Range<usize>>,
}

static ATTACHED: Locked<Vec<Attachment>> = Locked::new(Vec::new());

/// Makes a call, and stores what it gives at `to`. Linux restarts none of these after a handler.
fn call(call: Call, data: &[u8], to: usize, deadline: u64) -> Result {
    let (value, given) = ipc::call(call, data, &[], deadline).map_err(wait::never_restart)?;
    user::write_all(to, &given).map(|()| value)
}

/// The structure that a command takes, if it takes one.
fn settings(kind: Kind, command: i32, from: usize) -> Result<Vec<u8>> {
    user::read_all(
        from,
        if command == IPC_SET {
            kind.status_size()
        } else {
            0
        },
    )
}

pub fn shmget(key: u32, size: u64, flags: u32) -> Result {
    call(Call::ShmGet { key, size, flags }, &[], 0, NEVER)
}

pub fn shmctl(id: i32, command: i32, buffer: usize) -> Result {
    let data = settings(Kind::Shm, command, buffer)?;
    call(Call::ShmCtl { id, command }, &data, buffer, NEVER)
}

pub fn shmat(id: i32, address: usize, flags: u32) -> Result {
    let start = if flags & SHM_RND == 0 {
        address
    } else {
        address & !(PAGE - 1)
    };
    let placement = match (address, flags & SHM_REMAP) {
        _ if start % PAGE != 0 => return Err(Errno::EINVAL),
        (0, 0) => 0,
        (_, 0) => MAP_FIXED_NOREPLACE,
        _ if start == 0 => return Err(Errno::EINVAL),
        _ => MAP_FIXED,
    };
    let (mut access, mut protection) = (R_OK, PROT_READ);
    if flags & SHM_RDONLY == 0 {
        (access, protection) = (access | W_OK, protection | PROT_WRITE);
    }
    if flags & SHM_EXEC != 0 {
        (access, protection) = (access | X_OK, protection | PROT_EXEC);
    }
    let range =
        ipc::attach(id, access, start, protection, MAP_SHARED | placement).map_err(|errno| {
            if errno == Errno::EEXIST {
                Errno::EINVAL
            } else {
                errno
            }
        })?;
    let (start, parts) = (range.start, alloc::vec![range]);
    ATTACHED.borrow_mut().push(Attachment { id, start, parts });
    Ok(start)
}

pub fn shmdt(start: usize) -> Result {
    let index = ATTACHED.borrow().iter().rposition(|it| it.start == start);
    let attachment = ATTACHED.borrow_mut().remove(index.ok_or(Errno::EINVAL)?);
    ipc::detach(attachment);
    Ok(0)
}

/// Call before a range is unmapped or replaced.
#[inline]
pub fn before_unmap(start: usize, len: usize) {
    if !ATTACHED.borrow().is_empty() && start % PAGE == 0 {
        cut(start..start.saturating_add(len.checked_next_multiple_of(PAGE).unwrap_or(0)));
    }
}

#[cold]
fn cut(hole: Range<usize>) {
    let is_covered = |part: &Range<usize>| hole.start <= part.start && part.end <= hole.end;
    let all = ATTACHED.take().into_iter();
    let (covered, mut others): (Vec<_>, _) = all.partition(|it| it.parts.iter().all(is_covered));
    for attachment in &mut others {
        let sides = |part: &Range<usize>| {
            [
                part.start..part.end.min(hole.start),
                part.start.max(hole.end)..part.end,
            ]
        };
        let left = attachment.parts.iter().flat_map(sides);
        attachment.parts = left.filter(|part| !part.is_empty()).collect();
    }
    ATTACHED.replace(others);
    covered.into_iter().for_each(ipc::detach);
}

/// Call while the old program's memory is still here.
pub fn before_exec() {
    ATTACHED.take().into_iter().for_each(ipc::detach);
}

pub fn semget(key: u32, count: i32, flags: u32) -> Result {
    call(Call::SemGet { key, count, flags }, &[], 0, NEVER)
}

pub fn semtimedop(id: i32, operations: usize, count: u32, timeout: usize) -> Result {
    /// The size of a `struct sembuf`.
    const OPERATION: usize = 6;
    if count as usize > SEMOPM {
        return Err(Errno::E2BIG);
    }
    let operations = user::read_all(operations, count as usize * OPERATION)?;
    match call(Call::SemOp { id }, &operations, 0, time::deadline(timeout)?) {
        Err(Errno::ETIMEDOUT) => Err(Errno::EAGAIN),
        outcome => outcome,
    }
}

pub fn semctl(id: i32, number: i32, command: i32, argument: usize) -> Result {
    let data = match command {
        SETALL => user::read_all(argument, 2 * call(Call::SemCount { id }, &[], 0, NEVER)?)?,
        _ => settings(Kind::Sem, command, argument)?,
    };
    let value = argument as i32;
    call(
        Call::SemCtl {
            id,
            number,
            command,
            value,
        },
        &data,
        argument,
        NEVER,
    )
}

pub fn msgget(key: u32, flags: u32) -> Result {
    call(Call::MsgGet { key, flags }, &[], 0, NEVER)
}

pub fn msgsnd(id: i32, message: usize, len: usize, flags: u32) -> Result {
    let kind = user::read(message)?;
    if len > MSGMAX {
        return Err(Errno::EINVAL);
    }
    let text = user::read_all(message + size_of::<i64>(), len)?;
    call(Call::MsgSend { id, kind, flags }, &text, 0, NEVER)
}

pub fn msgrcv(id: i32, to: usize, room: usize, kind: i64, flags: u32) -> Result {
    call(
        Call::MsgReceive {
            id,
            room,
            kind,
            flags,
        },
        &[],
        to,
        NEVER,
    )
}

pub fn msgctl(id: i32, command: i32, buffer: usize) -> Result {
    let data = settings(Kind::Msg, command, buffer)?;
    call(Call::MsgCtl { id, command }, &data, buffer, NEVER)
}
