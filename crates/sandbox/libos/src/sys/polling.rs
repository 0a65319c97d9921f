//! `poll`, `select` and epoll.

use alloc::vec::Vec;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request;
use linux_raw_sys::general::*;

use super::descriptor_limit;
use super::descriptors::{create, create_placeholder};
use crate::direct::poller::Event;
use crate::files::epoll::{self, Epoll};
use crate::files::ready::{self, ALWAYS, READABLE, WRITABLE};
use crate::files::table;
use crate::task::timer::NEVER;
use crate::task::{signal, time};
use crate::{Errno, Result, link, user};

fn poll_until(array: usize, count: u32, deadline: u64) -> Result {
    if count as usize > descriptor_limit() {
        return Err(Errno::EINVAL);
    }
    // Each is a descriptor, then the events asked for below those found.
    let mut entries = user::read_all::<[u32; 2]>(array, count as usize)?;
    let (mut files, mut indices, mut invalid) = (Vec::new(), Vec::new(), 0);
    for (index, [fd, events]) in entries.iter_mut().enumerate() {
        *events &= 0xffff;
        if let Ok(file) = table::get(*fd as i32) {
            files.push(file);
            indices.push(index);
        } else if *fd as i32 >= 0 {
            *events |= POLLNVAL << 16;
            invalid += 1;
        }
    }
    let wanted: Vec<_> = indices.iter().map(|&index| entries[index][1]).collect();
    let deadline = if invalid == 0 { deadline } else { 0 };
    let found = ready::wait_for(&files, &wanted, deadline, || {
        let mut count = invalid;
        for (&index, events) in indices.iter().zip(ready::events(&files)) {
            let found = events & (entries[index][1] | ALWAYS | POLLNVAL);
            entries[index][1] |= found << 16;
            count += usize::from(found != 0);
        }
        Ok(count)
    });
    for (index, [_, events]) in entries.iter().enumerate() {
        user::write(array + 8 * index + 6, (events >> 16) as u16)?;
    }
    found
}

pub fn poll(array: usize, count: u32, timeout: i32) -> Result {
    poll_until(array, count, time::deadline_ms(timeout))
}

/// Stores how much of a timeout is left, as Linux does when it can.
fn store_left(to: usize, deadline: u64, form: fn(u64) -> [u64; 2]) {
    if super::prctl::has_personality(super::prctl::STICKY_TIMEOUTS) {
        return;
    }
    if deadline != 0 {
        let _ = user::write_optional(to, form(deadline.saturating_sub(time::now())));
    }
}

pub fn ppoll(array: usize, count: u32, timeout: usize, mask: usize, size: usize) -> Result {
    let deadline = time::deadline(timeout)?;
    let found = signal::with_mask(mask, size, || poll_until(array, count, deadline));
    store_left(timeout, deadline, time::timespec);
    found
}

fn select_until(count: i32, sets: [usize; 3], deadline: u64) -> Result {
    const WANTED: [u32; 3] = [READABLE | ALWAYS, WRITABLE | POLLERR, POLLPRI];
    let count = usize::try_from(count).map_err(|_| Errno::EINVAL)?;
    // Linux looks no further than its table, which has at least a word's worth.
    let count = count.min(table::size().next_power_of_two().max(64));
    let words = count.div_ceil(64);
    let mut asked = [const { Vec::new() }; 3];
    for (bits, &set) in asked.iter_mut().zip(&sets) {
        *bits = if set == 0 {
            alloc::vec![0; words]
        } else {
            user::read_all::<u64>(set, words)?
        };
    }
    let has = |set: usize, fd: usize| (asked[set][fd / 64] >> (fd % 64)) & 1 != 0;
    let fds: Vec<_> = (0..count)
        .filter(|&fd| (0..3).any(|set| has(set, fd)))
        .collect();
    let files = fds
        .iter()
        .map(|&fd| table::get(fd as i32))
        .collect::<Result<Vec<_>>>()?;
    let mut found = [(); 3].map(|()| alloc::vec![0u64; words]);
    let of = |&fd: &usize| {
        (0..3)
            .filter(|&set| has(set, fd))
            .fold(0, |all, set| all | WANTED[set])
    };
    let wanted: Vec<_> = fds.iter().map(of).collect();
    let total = ready::wait_for(&files, &wanted, deadline, || {
        let mut total = 0;
        for (&fd, events) in fds.iter().zip(ready::events(&files)) {
            for set in (0..3).filter(|&set| has(set, fd) && events & WANTED[set] != 0) {
                found[set][fd / 64] |= 1 << (fd % 64);
                total += 1;
            }
        }
        Ok(total)
    })?;
    for (bits, &set) in found.iter().zip(&sets).filter(|&(_, &set)| set != 0) {
        user::write_all(set, bits)?;
    }
    Ok(total)
}

pub fn select(count: i32, sets: [usize; 3], timeout: usize) -> Result {
    // Here, too many microseconds carry over.
    let parse = |[seconds, micro]: [i64; 2]| {
        time::from_timeval([seconds.saturating_add(micro / 1_000_000), micro % 1_000_000])
    };
    let deadline = user::read_optional(timeout)?
        .map(parse)
        .transpose()?
        .map_or(NEVER, time::after);
    let found = select_until(count, sets, deadline);
    store_left(timeout, deadline, time::timeval);
    found
}

pub fn pselect(count: i32, sets: [usize; 3], timeout: usize, mask: usize) -> Result {
    let ([mask, size], deadline) = (
        user::read_optional(mask)?.unwrap_or([0, 0]),
        time::deadline(timeout)?,
    );
    let found = signal::with_mask(mask, size, || select_until(count, sets, deadline));
    store_left(timeout, deadline, time::timespec);
    found
}

pub fn epoll_create(size: i32, flags: u32) -> Result {
    if size <= 0 || flags & !EPOLL_CLOEXEC != 0 {
        return Err(Errno::EINVAL);
    }

    let (fd, file) = match link::is_direct() {
        true => create(flags, |slot, new| {
            slot.call(NO_HANDLE, request::Epoll { new })
        })?,
        false => create_placeholder(flags)?,
    };
    file.make_virtual(Epoll::default());
    Ok(fd)
}

pub fn epoll_ctl(set: i32, operation: u32, fd: i32, event: usize) -> Result {
    let [events, low, high]: Event = if operation == EPOLL_CTL_DEL {
        [0; 3]
    } else {
        user::read(event)?
    };
    epoll::control(
        &table::get(set)?,
        operation,
        fd,
        &table::get(fd)?,
        events,
        limen_protocol::join(low, high),
    )
}

#[inline]
fn epoll_until(set: i32, to: usize, most: i32, deadline: u64) -> Result {
    let most = usize::try_from(most)
        .ok()
        .filter(|&most| most > 0)
        .ok_or(Errno::EINVAL)?;
    let set = [table::get(set)?];
    let epoll = set[0].epoll().ok_or(Errno::EINVAL)?;
    let report = |index: usize, events, data| {
        let (low, high) = limen_protocol::split(data);
        user::write::<Event>(
            to.wrapping_add(index * size_of::<Event>()),
            [events, low, high],
        )
    };
    let kernel = set[0].local();
    if let Some(found) = kernel
        .filter(|_| !epoll.has_interests())
        .and_then(|it| it.wait_for_set(to, most, deadline))
    {
        return found;
    }
    ready::wait_for(&set, &[READABLE], deadline, || {
        let count = epoll.scan(most, report)?;
        let rest = to.wrapping_add(count * size_of::<Event>());
        match kernel
            .filter(|_| count < most)
            .map(|it| it.scan_set(rest, most - count))
        {
            Some(Err(errno)) if count == 0 => Err(errno),
            more => Ok(count + more.and_then(Result::ok).unwrap_or(0)),
        }
    })
}

pub fn epoll_pwait(
    set: i32,
    to: usize,
    most: i32,
    timeout: i32,
    mask: usize,
    size: usize,
) -> Result {
    signal::with_mask(mask, size, || {
        epoll_until(set, to, most, time::deadline_ms(timeout))
    })
}

pub fn epoll_pwait2(
    set: i32,
    to: usize,
    most: i32,
    timeout: usize,
    mask: usize,
    size: usize,
) -> Result {
    let deadline = time::deadline(timeout)?;
    signal::with_mask(mask, size, || epoll_until(set, to, most, deadline))
}
