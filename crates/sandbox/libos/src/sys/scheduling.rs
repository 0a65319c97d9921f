//! Priorities, policies and affinity.
//!
//! The host schedules virtual processors, and any of them may run any thread. So where a
//! process's threads differ, each keeps its own setting, and the host gets the most generous one.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request;
use limen_protocol::scheduling::{MASK, SIZE, Scheduling};
use linux_raw_sys::general::*;

use super::{limits, read_extensible};
use crate::kernel::BOOT;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::task::thread::{self, Thread};
use crate::task::time;
use crate::{Errno, Result, platform, user};

const IO_CLASS_SHIFT: u32 = 13;
const IO_LEVELS: u32 = 8;
const IO_REALTIME: u32 = 1;
const IO_BEST_EFFORT: u32 = 2;
const IO_IDLE: u32 = 3;
/// The first and the latest size of `struct sched_attr`.
const ATTR_SIZES: [u32; 2] = [48, 56];

/// The CPUs that the program last chose for all its threads. `getcpu` is too hot to ask the host.
static PINNED: Locked<Option<[u8; MASK]>> = Locked::new(None);

fn of_host(pid: i32) -> Result<Scheduling> {
    let (mut slot, mut bytes) = (Slot::take(), [0; SIZE]);
    slot.call(NO_HANDLE, request::GetScheduling { pid })?;
    slot.bytes(0, SIZE).read(0, &mut bytes);
    let mut found = Scheduling::decode(&bytes);
    // In an enclave, the host has no say in how many CPUs the program sees.
    found.affinity = allowed(&found.affinity).unwrap_or(all_cpus());
    Ok(found)
}

fn tell_host(pid: i32, scheduling: &Scheduling) -> Result {
    let mut slot = Slot::take();
    slot.put(0, &scheduling.encode());
    slot.call(NO_HANDLE, request::SetScheduling { pid })
        .map(|()| 0)
}

fn all_cpus() -> [u8; MASK] {
    core::array::from_fn(|at| BOOT.affinity.get(at).copied().unwrap_or(0))
}

/// Those of `wanted` that the run may use, if there are any.
fn allowed(wanted: &[u8; MASK]) -> Option<[u8; MASK]> {
    let mut cpus = all_cpus();
    (cpus.iter_mut().zip(wanted)).for_each(|(cpus, wanted)| *cpus &= wanted);
    (cpus != [0; MASK]).then_some(cpus)
}

/// The thread with this id, or none if it can only be another process.
fn own(id: i32) -> Result<Option<&'static Thread>> {
    match id {
        ..0 => Err(Errno::ESRCH),
        0 => Ok(Some(thread::current())),
        _ => Ok(thread::find(id as u32)),
    }
}

fn kept_by(thread: &Thread) -> Option<Scheduling> {
    thread.attributes.borrow().scheduling.as_deref().copied()
}

fn get(id: i32) -> Result<Scheduling> {
    match own(id)? {
        Some(thread) => kept_by(thread).map_or_else(|| of_host(0), Ok),
        None => of_host(id),
    }
}

/// A smaller rank gets more.
fn ranks(it: &Scheduling) -> (u32, u32) {
    let policy = match it.policy & !SCHED_RESET_ON_FORK {
        SCHED_BATCH => 1,
        SCHED_IDLE => 2,
        _ => 0,
    };
    let usual = (IO_BEST_EFFORT << IO_CLASS_SHIFT) | ((it.nice + 20) / 5) as u32;
    let has_class = it.io_priority >> IO_CLASS_SHIFT != 0;
    (policy, if has_class { it.io_priority } else { usual })
}

fn most_generous(mut all: Scheduling, one: Scheduling) -> Scheduling {
    if ranks(&one).0 < ranks(&all).0 {
        (all.policy, all.priority) = (one.policy, one.priority);
    }
    if ranks(&one).1 < ranks(&all).1 {
        all.io_priority = one.io_priority;
    }
    all.nice = all.nice.min(one.nice);
    (all.affinity.iter_mut().zip(one.affinity)).for_each(|(all, one)| *all |= one);
    all
}

fn change(id: i32, edit: impl FnOnce(&mut Scheduling)) -> Result {
    let old = get(id)?;
    let mut new = old;
    edit(&mut new);
    let Some(target) = own(id)? else {
        return tell_host(id, &new);
    };
    if !new.may_follow(&old, limits::soft(RLIMIT_NICE)) {
        return Err(Errno::EPERM);
    }
    let threads = thread::all();
    // Either all of them keep a setting, or none does and all have the host's.
    let setting_of = |thread: &&Thread| match core::ptr::eq(*thread, target) {
        true => new,
        false => kept_by(thread).unwrap_or(old),
    };
    let settings: Vec<_> = threads.iter().map(setting_of).collect();
    let differ = settings.iter().any(|it| *it != new);
    let keep = |thread: &Thread, setting: Option<Scheduling>| {
        thread.attributes.borrow_mut().scheduling = setting.map(Rc::new);
    };
    // Other threads run while the host is told, and must find these.
    for (thread, &setting) in threads.iter().zip(&settings) {
        keep(thread, differ.then_some(setting));
    }
    tell_host(0, &settings.into_iter().fold(new, most_generous))
        .inspect_err(|_| keep(target, differ.then_some(old)))
}

/// Call when the current thread has become a process's only one.
pub fn adopt() {
    let mut attributes = thread::current().attributes.borrow_mut();
    let own = attributes.scheduling.take();
    drop(attributes);
    if let Some(own) = own {
        PINNED.replace(Some(own.affinity));
        let _ = tell_host(0, &own);
    }
}

/// The threads or processes that `PRIO_PROCESS`, `PRIO_PGRP` or `PRIO_USER` names.
pub fn named(which: u32, id: i32) -> Result<Vec<i32>> {
    if which == PRIO_PROCESS {
        return Ok([id].into());
    }
    let is_user = match which {
        PRIO_PGRP | PRIO_USER => which == PRIO_USER,
        _ => return Err(Errno::EINVAL),
    };
    let mut slot = Slot::take();
    let len = slot.call(NO_HANDLE, request::Members { is_user, id })?;
    let pids = slot.get(len);
    let pids = pids.chunks_exact(4).flat_map(<[u8; 4]>::try_from);
    let expand = |pid: i32| match pid as u32 == link::pid() {
        true => (thread::all().iter().map(|it| it.tid.get() as i32)).collect(),
        false => alloc::vec![pid],
    };
    Ok(pids.map(i32::from_ne_bytes).flat_map(expand).collect())
}

/// The most generous setting among them.
fn get_named(which: u32, id: i32) -> Result<Scheduling> {
    let found = named(which, id)?.into_iter().filter_map(|id| get(id).ok());
    found.reduce(most_generous).ok_or(Errno::ESRCH)
}

fn change_named(which: u32, id: i32, edit: impl Fn(&mut Scheduling)) -> Result {
    let results = named(which, id)?.into_iter().map(|id| change(id, &edit));
    let results = results.filter(|result| *result != Err(Errno::ESRCH));
    results.reduce(Result::and).unwrap_or(Err(Errno::ESRCH))
}

pub fn getpriority(which: u32, id: i32) -> Result {
    get_named(which, id).map(|it| (20 - it.nice) as usize)
}

pub fn setpriority(which: u32, id: i32, nice: i32) -> Result {
    match change_named(which, id, |it| it.nice = nice.clamp(-20, 19)) {
        Err(Errno::EPERM) => Err(Errno::EACCES),
        result => result,
    }
}

// `IOPRIO_WHO_*` are one more than `PRIO_*`.
pub fn ioprio_get(which: u32, id: i32) -> Result {
    get_named(which.wrapping_sub(1), id).map(|it| it.io_priority as u16 as usize)
}

pub fn ioprio_set(which: u32, id: i32, priority: u32) -> Result {
    match (priority >> IO_CLASS_SHIFT, priority % IO_LEVELS) {
        (IO_REALTIME, _) => Err(Errno::EPERM),
        (0, 0) | (IO_BEST_EFFORT | IO_IDLE, _) => {
            change_named(which.wrapping_sub(1), id, |it| it.io_priority = priority)
        }
        _ => Err(Errno::EINVAL),
    }
}

pub fn getaffinity(id: i32, len: u32, to: usize) -> Result {
    let last = BOOT.affinity.iter().rposition(|&byte| byte != 0);
    if len % 8 != 0 || last.is_some_and(|last| len as usize <= last) {
        return Err(Errno::EINVAL);
    }
    let len = BOOT.affinity.len().min(len as usize).min(MASK);
    user::write_all(to, &get(id)?.affinity[..len]).map(|()| len)
}

pub fn setaffinity(id: i32, len: u32, from: usize) -> Result {
    let mut wanted = [0; MASK];
    user::read_into(from, &mut wanted[..MASK.min(len as usize)])?;
    let Some(cpus) = allowed(&wanted) else {
        return get(id).and(Err(Errno::EINVAL));
    };
    change(id, |it| it.affinity = cpus)?;
    if own(id)?.is_some() {
        PINNED.replace(Some(cpus).filter(|_| kept_by(thread::current()).is_none()));
    }
    Ok(0)
}

/// Gives each virtual processor one of the thread's CPUs.
pub fn getcpu(cpu: usize, node: usize) -> Result {
    let own = kept_by(thread::current()).map(|it| it.affinity);
    let mask = own.or(*PINNED.borrow()).unwrap_or_else(all_cpus);
    let is_allowed = |cpu: &usize| (mask[cpu / 8] >> (cpu % 8)) & 1 != 0;
    let mut cpus = (0..8 * MASK).filter(is_allowed).cycle();
    user::write_optional(cpu, cpus.nth(platform::vproc_index()).unwrap_or(0) as u32)?;
    user::write_optional(node, 0u32).map(|()| 0)
}

pub fn priority_bound(policy: u32, realtime: usize) -> Result {
    match policy {
        SCHED_FIFO | SCHED_RR => Ok(realtime),
        SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE | SCHED_DEADLINE => Ok(0),
        _ => Err(Errno::EINVAL),
    }
}

/// The calls that start with `sched_` refuse a negative id, and a NULL structure.
fn check_arguments(id: i32, address: usize) -> Result<()> {
    (id >= 0 && address != 0).then_some(()).ok_or(Errno::EINVAL)
}

/// A real-time policy would take the machine from its other users.
fn check_policy(policy: u32, priority: u32) -> Result<()> {
    match (policy & !SCHED_RESET_ON_FORK, priority) {
        (SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE, 0) => Ok(()),
        (SCHED_FIFO | SCHED_RR, 1..=99) => Err(Errno::EPERM),
        _ => Err(Errno::EINVAL),
    }
}

pub fn getscheduler(id: i32) -> Result {
    check_arguments(id, 1)?;
    get(id).map(|it| (it.policy & (SCHED_RESET_ON_FORK | 7)) as usize)
}

pub fn getparam(id: i32, to: usize) -> Result {
    check_arguments(id, to)?;
    user::write(to, get(id)?.priority).map(|()| 0)
}

/// Without a policy, the thread keeps its own.
pub fn setscheduler(id: i32, policy: Option<u32>, from: usize) -> Result {
    check_arguments(id, from)?;
    let priority = user::read(from)?;
    policy.map_or(Ok(0), |it| priority_bound(it & !SCHED_RESET_ON_FORK, 0))?;
    let policy = policy.unwrap_or(get(id)?.policy);
    check_policy(policy, priority)?;
    change(id, |it| (it.policy, it.priority) = (policy, priority))
}

pub fn getattr(id: i32, to: usize, size: u32, flags: u32) -> Result {
    check_arguments(id, to)?;
    if flags != 0 || !(ATTR_SIZES[0]..=4096).contains(&size) {
        return Err(Errno::EINVAL);
    }
    let (it, size) = (get(id)?, size.min(ATTR_SIZES[1]));
    let (policy, resets) = (it.policy & 7, it.policy & SCHED_RESET_ON_FORK != 0);
    let mut words = [0; ATTR_SIZES[1] as usize / 4];
    words[..6].copy_from_slice(&[size, policy, resets.into(), 0, it.nice as u32, it.priority]);
    user::write_all(to, &words[..size as usize / 4]).map(|()| 0)
}

pub fn setattr(id: i32, from: usize, flags: u32) -> Result {
    check_arguments(id, from)?;
    let size = match user::read(from)? {
        _ if flags != 0 => return Err(Errno::EINVAL),
        0 => ATTR_SIZES[0],
        size if size < ATTR_SIZES[0] => return Err(Errno::E2BIG),
        size => size,
    };
    let [_, policy, flags, high, nice, priority, ..]: [u32; 14] =
        read_extensible(from, size as usize)?;
    let old = get(id)?;
    let known = SCHED_FLAG_RESET_ON_FORK | SCHED_FLAG_KEEP_POLICY | SCHED_FLAG_KEEP_PARAMS;
    let has = |flag: u32| flags & flag != 0;
    let policy = match policy {
        _ if flags & !known != 0 || high != 0 => return Err(Errno::EINVAL),
        _ if has(SCHED_FLAG_KEEP_POLICY) => old.policy,
        SCHED_DEADLINE => return Err(Errno::EPERM),
        _ if has(SCHED_FLAG_RESET_ON_FORK) => policy | SCHED_RESET_ON_FORK,
        _ => policy,
    };
    let (nice, priority) = match has(SCHED_FLAG_KEEP_PARAMS) {
        true => (old.nice, old.priority),
        false => ((nice as i32).clamp(-20, 19), priority),
    };
    check_policy(policy, priority)?;
    change(id, |it| {
        (it.policy, it.priority, it.nice) = (policy, priority, nice);
    })
}

/// Threads take turns at each tick of a virtual processor, which is about this long.
pub fn rr_get_interval(id: i32, to: usize) -> Result {
    getscheduler(id)?;
    user::write(to, time::timespec(time::SECOND / 250)).map(|()| 0)
}
