//! POSIX message queues. This copies their arguments, and the platform has the queues.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;

use limen_ipc::{COOKIE, Call, MAX_MESSAGE_SIZE};
use linux_raw_sys::general::*;

use super::{descriptors, netlink};
use crate::files::file::File;
use crate::files::table::{self, Reservation};
use crate::lock::Locked;
use crate::platform::ipc;
use crate::task::time;
use crate::task::timer::NEVER;
use crate::{Errno, Result, user};

/// A `struct mq_attr`: flags, the most messages, their size, and how many there are.
type Attributes = [i64; 8];

/// The files through which this process has called `mq_notify`.
static REGISTERED: Locked<Vec<Weak<File>>> = Locked::new(Vec::new());

fn deadline(timeout: usize) -> Result<u64> {
    match user::read_optional(timeout)? {
        Some(timeout) => time::at(CLOCK_REALTIME, time::from_timespec(timeout)?),
        None => Ok(NEVER),
    }
}

fn blocks(queue: &File) -> bool {
    queue.current_flags() & O_NONBLOCK == 0
}

pub fn open(name: usize, flags: u32, mode: u32, attributes: usize) -> Result {
    let attributes = user::read_optional::<Attributes>(attributes)?;
    let [_, max_messages, message_size, ..] = attributes.unwrap_or_default();
    let (name, fd) = (user::path(name)?, Reservation::lowest()?);
    let call = Call::MqOpen {
        flags,
        mode: mode & 0o777,
        has_limits: attributes.is_some(),
        max_messages,
        message_size,
    };
    Ok(fd.open(ipc::open_queue(call, &name, flags)?, true))
}

pub fn unlink(name: usize) -> Result {
    Ok(ipc::call(Call::MqUnlink {}, &user::path(name)?, &[], NEVER)?.0)
}

pub fn send(fd: i32, from: usize, len: usize, priority: u32, timeout: usize) -> Result {
    let (deadline, queue) = (deadline(timeout)?, table::get(fd)?);
    if len > MAX_MESSAGE_SIZE {
        return Err(Errno::EMSGSIZE);
    }
    let (message, may_wait) = (user::read_all(from, len)?, blocks(&queue));
    Ok(ipc::call(
        Call::MqSend { priority, may_wait },
        &message,
        &[&queue],
        deadline,
    )?
    .0)
}

pub fn receive(fd: i32, to: usize, room: usize, priority_at: usize, timeout: usize) -> Result {
    let (deadline, queue) = (deadline(timeout)?, table::get(fd)?);
    let may_wait = blocks(&queue);
    let (priority, message) =
        ipc::call(Call::MqReceive { room, may_wait }, &[], &[&queue], deadline)?;
    user::write_optional(priority_at, priority as u32)?;
    user::write_all(to, &message).map(|()| message.len())
}

pub fn attributes(fd: i32, new: usize, old: usize) -> Result {
    let new = user::read_optional::<Attributes>(new)?.map(|new| new[0]);
    if new.is_some_and(|flags| flags & !i64::from(O_NONBLOCK) != 0) {
        return Err(Errno::EINVAL);
    }
    let queue = table::get(fd)?;
    let (_, attributes) = ipc::call(Call::MqAttributes {}, &[], &[&queue], NEVER)?;
    let flags = queue.current_flags();
    if let Some(new) = new {
        descriptors::fcntl(fd, F_SETFL, (flags & !O_NONBLOCK) as usize | new as usize)?;
    }
    if old != 0 {
        user::write_all(old, &attributes)?;
        user::write(old, u64::from(flags & O_NONBLOCK))?;
    }
    Ok(0)
}

pub fn notify(fd: i32, event: usize) -> Result {
    let Some([value, how]) = user::read_optional::<[u64; 2]>(event)? else {
        return Ok(ipc::call(Call::MqCancelNotify {}, &[], &[&table::get(fd)?], NEVER)?.0);
    };
    let (signal, cookie, socket) = match limen_protocol::split(how) {
        (_, SIGEV_NONE) => (0, Vec::new(), None),
        (signal @ ..=64, SIGEV_SIGNAL) => (signal, Vec::new(), None),
        (socket, SIGEV_THREAD) => {
            let cookie = user::read_all(value as usize, COOKIE)?;
            (0, cookie, Some(netlink::kernel_end(socket as i32)?))
        }
        _ => return Err(Errno::EINVAL),
    };
    let queue = table::get(fd)?;
    let files: Vec<_> = [&queue].into_iter().chain(&socket).collect();
    ipc::call(Call::MqNotify { signal, value }, &cookie, &files, NEVER)?;
    let (registered, queue) = (&mut *REGISTERED.borrow_mut(), Rc::downgrade(&queue));
    registered.retain(|it| it.strong_count() > 0 && !it.ptr_eq(&queue));
    registered.push(queue);
    Ok(0)
}

/// Closing a queue ends the process's registration with it.
#[inline]
pub fn before_close(file: &Rc<File>) {
    let is_it = |it: &Weak<File>| core::ptr::eq(it.as_ptr(), Rc::as_ptr(file));
    let index = REGISTERED.borrow().iter().position(is_it);
    if let Some(index) = index {
        REGISTERED.borrow_mut().swap_remove(index);
        let _ = ipc::call(Call::MqCancelNotify {}, &[], &[file], NEVER);
    }
}
