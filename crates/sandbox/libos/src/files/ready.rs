//! Readiness. A buffered socket's is known here; for the rest we ask the host,
//! so that the masks are Linux's own.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Kind;
use limen_protocol::request;
use limen_protocol::stream::WINDOW;
use linux_raw_sys::general::*;

use super::file::File;
use crate::direct::epoll::{self as direct, PollFd};
use crate::link::{self, Slot};
use crate::task::time;
use crate::task::wait::{self, WaitToken};
use crate::{Errno, Result};

pub const READABLE: u32 = POLLIN | POLLRDNORM;
pub const WRITABLE: u32 = POLLOUT | POLLWRNORM;
/// What is reported unasked.
pub const ALWAYS: u32 = POLLERR | POLLHUP;
const ALL: u32 = READABLE | WRITABLE | ALWAYS | POLLPRI | POLLRDBAND | POLLWRBAND | POLLRDHUP;

pub fn only(mask: u32, condition: bool) -> u32 {
    if condition { mask } else { 0 }
}

/// A file's events, if the host need not be asked.
#[inline]
fn known(file: &File) -> Option<u32> {
    if file.flags.get() & O_PATH != 0 {
        return Some(POLLNVAL);
    }
    if let Some(contents) = file.as_virtual() {
        return Some(contents.events(file));
    }
    if file.kind == Kind::File || (file.kind == Kind::Plain && file.local().is_some()) {
        return Some(READABLE | WRITABLE);
    }
    let credit = file.credit().filter(|_| file.status().flags == 0)?;
    Some(only(READABLE, file.unread() > 0) | only(WRITABLE, credit >= WINDOW / 2))
}

/// For `poll`, with the events that are wanted of each file. The kernel skips a negative descriptor.
fn entries<'a>(files: impl Iterator<Item = (&'a Rc<File>, u32)>) -> Vec<PollFd> {
    let fd = |file: &File| {
        file.in_kernel()
            .filter(|_| file.is_pollable())
            .map_or(u32::MAX, |it| it.fd.raw() as u32)
    };
    files
        .map(|(file, events)| [fd(file), events & ALL])
        .collect()
}

/// The events that each of these files has now.
pub fn events(files: &[Rc<File>]) -> Vec<u32> {
    let mut found = events_beside_kernel(files);
    let mut entries = entries(files.iter().map(|file| (file, ALL)));
    if entries.iter().any(|it| it[0] != u32::MAX) {
        let failed = only(POLLERR, direct::poll(&mut entries).is_err());
        found
            .iter_mut()
            .zip(entries)
            .for_each(|(found, it)| *found |= (it[1] >> 16) | failed);
    }
    found
}

/// As [`events`], without those that the sandbox could ask the kernel for.
pub fn events_beside_kernel(files: &[Rc<File>]) -> Vec<u32> {
    let (mut found, mut unknown) = (Vec::with_capacity(files.len()), Vec::new());
    for (index, file) in files.iter().enumerate() {
        found.push(known(file).unwrap_or_else(|| {
            unknown.extend(file.local().is_none().then_some(index));
            0
        }));
    }
    for batch in unknown.chunks(BUFFER / 8) {
        let mut slot = Slot::take();
        for (at, &index) in batch.iter().enumerate() {
            slot.put(
                8 * at,
                &limen_protocol::join(files[index].handle, ALL).to_ne_bytes(),
            );
        }
        let count = batch.len();
        let failed = slot.call(NO_HANDLE, request::Poll { count }).is_err();
        for (at, &index) in batch.iter().enumerate() {
            let mut mask = [0; 4];
            slot.bytes(8 * at + 4, 4).read(0, &mut mask);
            let host = if failed {
                POLLERR
            } else {
                u32::from_ne_bytes(mask) & ALL
            };
            found[index] = host | only(READABLE, files[index].unread() > 0);
        }
    }
    found
}

/// The loop of `poll`, `select` and `epoll_wait`: calls `look` until it counts something, and waits
/// in between for one of `files` to have one of its `wanted` events.
#[inline]
pub fn wait_for(
    files: &[Rc<File>],
    wanted: &[u32],
    deadline: u64,
    mut look: impl FnMut() -> Result,
) -> Result {
    let is_local = |file: &Rc<File>| {
        file.local().is_some() && file.as_virtual().is_none() && file.is_pollable()
    };
    let are_local = files.iter().all(is_local);
    let each = || files.iter().zip(wanted.iter().copied());
    if are_local && deadline != 0 && link::is_direct() {
        if let Some(0) = direct::poll_alone(&mut entries(each()), deadline).transpose()? {
            return Ok(0);
        }
    }
    let is_asked = |file: &Rc<File>| {
        file.local().is_none() || file.epoll().is_some_and(|it| it.has_interests())
    };
    let mut is_current = !files.iter().any(is_asked) || link::catch_up();
    loop {
        let token = WaitToken::take();
        files.iter().for_each(|file| file.readiness.waiters.join());
        let are_watched = files
            .iter()
            .all(|it| !it.is_pollable() || it.local().is_some() || it.readiness.is_watched.get());
        match look()? {
            0 => {}
            count => return Ok(count),
        }
        if deadline == 0 && !is_current {
            // Nothing at all is an answer that the host must confirm.
            link::sync();
            is_current = true;
            continue;
        }
        if !time::has_passed(deadline) {
            each().try_for_each(|(file, events)| file.await_events(events & ALL))?;
            if !are_watched {
                continue;
            }
        }
        match token.wait(deadline) {
            Ok(()) if !time::has_passed(deadline) => {}
            Ok(()) => return look(),
            Err(Errno::ETIMEDOUT) => return Ok(0),
            Err(errno) => return Err(wait::never_restart(errno)),
        }
    }
}
