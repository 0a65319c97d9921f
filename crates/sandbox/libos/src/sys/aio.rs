//! Linux's asynchronous I/O. Each request is done while it is submitted, as Linux itself does
//! for files that are not open with `O_DIRECT`.

use alloc::collections::{BTreeMap, VecDeque};

use limen_protocol::request;
use linux_raw_sys::general::*;

use super::io;
use crate::files::file::Direction;
use crate::files::{ready, table};
use crate::lock::Locked;
use crate::task::wait::{self, Queue, WaitToken};
use crate::task::{signal, time};
use crate::{Errno, PAGE, Result, space, user};

/// Linux's default for `fs.aio-max-nr`, which here bounds one process.
const MAX_EVENTS: usize = 65536;
const READ: u16 = 0;
const WRITE: u16 = 1;
const FSYNC: u16 = 2;
const FDATASYNC: u16 = 3;
const READV: u16 = 7;
const WRITEV: u16 = 8;
/// `IOCB_FLAG_RESFD`.
const SIGNALS_EVENTFD: u32 = 1;
const NOWAIT: u32 = 8;

/// A `struct io_event`.
type Event = [usize; 4];

struct Context {
    capacity: usize,
    events: VecDeque<Event>,
}

/// By id, which is the address of an empty page: libaio looks there for a ring, and finds none.
static CONTEXTS: Locked<BTreeMap<usize, Context>> = Locked::new(BTreeMap::new());
static WAITERS: Locked<Queue> = Locked::new(Queue::new());

/// Neither a child nor a new program has the contexts.
pub fn forget() {
    CONTEXTS.take();
}

fn with<T>(id: usize, action: impl FnOnce(&mut Context) -> T) -> Result<T> {
    let mut contexts = CONTEXTS.borrow_mut();
    contexts.get_mut(&id).map(action).ok_or(Errno::EINVAL)
}

pub fn setup(count: i32, id_at: usize) -> Result {
    if user::read::<usize>(id_at)? != 0 || count <= 0 {
        return Err(Errno::EINVAL);
    }
    let (capacity, events) = (count as usize, VecDeque::new());
    let taken: usize = CONTEXTS.borrow().values().map(|it| it.capacity).sum();
    if taken + capacity > MAX_EVENTS {
        return Err(Errno::EAGAIN);
    }
    let id = space::map(0, PAGE, PROT_READ, MAP_PRIVATE)?;
    user::write(id_at, id).inspect_err(|_| _ = space::unmap(id, PAGE))?;
    let context = Context { capacity, events };
    CONTEXTS.borrow_mut().insert(id, context);
    Ok(0)
}

pub fn destroy(id: usize) -> Result {
    CONTEXTS.borrow_mut().remove(&id).ok_or(Errno::EINVAL)?;
    WAITERS.borrow().wake();
    space::unmap(id, PAGE)
}

/// Nothing is ever in flight.
pub fn cancel(_id: usize, block: usize) -> Result {
    user::read::<[u64; 2]>(block).and(Err(Errno::EINVAL))
}

/// Does the `struct iocb` at `block`. An error refuses it, and an event reports its outcome.
fn perform(id: usize, block: usize) -> Result<()> {
    let [data, key, what, buffer, len, offset, reserved, last]: [u64; 8] = user::read(block)?;
    let [(_, rw_flags), (operation, fd), (flags, eventfd)] =
        [key, what, last].map(limen_protocol::split);
    let (operation, fd, buffer, len) = (operation as u16, fd as i32, buffer as usize, len as usize);
    if reserved != 0 || (offset as i64) < 0 {
        return Err(Errno::EINVAL);
    }
    // Linux's ring has room for more than was asked, and programs rely on that.
    if with(id, |it| it.events.len() >= 2 * it.capacity.max(64))? {
        return Err(Errno::EAGAIN);
    }
    let file = table::get(fd)?;
    if flags & SIGNALS_EVENTFD != 0 && !table::get(eventfd as i32)?.is_pollable() {
        return Err(Errno::EINVAL);
    }
    let awaited = match operation {
        READ | READV => file.check(Direction::In).map(|()| POLLIN)?,
        WRITE | WRITEV => file.check(Direction::Out).map(|()| POLLOUT)?,
        FSYNC | FDATASYNC => POLLOUT,
        _ => return Err(Errno::EINVAL),
    };
    let at = (!file.is_pollable()).then_some(offset as i64);
    let is_ready =
        || ready::events(core::slice::from_ref(&file))[0] & (awaited | ready::ALWAYS) != 0;
    let (part, data_only) = ([buffer, len], operation == FDATASYNC);
    let (parts, count) = match operation {
        READ | WRITE => (part.as_ptr() as usize, 1),
        _ => (buffer, len),
    };
    let outcome = match operation {
        _ if rw_flags & NOWAIT != 0 && !is_ready() => Err(Errno::EAGAIN),
        READ | READV => io::readv(fd, parts, count, at, rw_flags & !NOWAIT),
        WRITE | WRITEV => io::writev(fd, parts, count, at, rw_flags & !NOWAIT),
        _ => file.call(request::Fsync { data_only }).map(|()| 0),
    };
    let outcome = super::encode(outcome.map_err(wait::never_restart));
    with(id, |it| {
        it.events.push_back([data as usize, block, outcome, 0])
    })?;
    WAITERS.borrow().wake();
    if flags & SIGNALS_EVENTFD != 0 {
        let one = [1u64];
        let _ = io::write(eventfd as i32, one.as_ptr() as usize, 8, None);
    }
    Ok(())
}

pub fn submit(id: usize, count: isize, blocks: usize) -> Result {
    with(id, |_| ())?;
    let count = usize::try_from(count).map_err(|_| Errno::EINVAL)?;
    for done in 0..count {
        match user::read(blocks.wrapping_add(8 * done)).and_then(|block| perform(id, block)) {
            Ok(()) => {}
            Err(errno) if done == 0 => return Err(errno),
            Err(_) => return Ok(done),
        }
    }
    Ok(count)
}

pub fn get_events(id: usize, least: isize, most: isize, to: usize, timeout: usize) -> Result {
    let deadline = time::deadline(timeout)?;
    if !(0..=most).contains(&least) {
        return Err(Errno::EINVAL);
    }
    let mut ending = Ok(());
    while ending.is_ok() && with(id, |it| it.events.len())? < least as usize {
        let token = WaitToken::take();
        WAITERS.borrow().join();
        ending = token.wait(deadline);
    }
    with(id, |it| {
        let count = it.events.len().min(most as usize);
        if count == 0 && ending == Err(Errno::ERESTARTSYS) {
            return Err(Errno::EINTR);
        }
        user::write_all(to, &it.events.make_contiguous()[..count])?;
        it.events.drain(..count);
        Ok(count)
    })?
}

/// `mask` is NULL, or has a signal mask's address and size.
pub fn pget_events(
    id: usize,
    [least, most]: [isize; 2],
    to: usize,
    timeout: usize,
    mask: usize,
) -> Result {
    let [mask, size] = user::read_optional(mask)?.unwrap_or([0; 2]);
    signal::with_mask(mask, size, || get_events(id, least, most, to, timeout))
}
