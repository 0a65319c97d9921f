//! `membarrier`. Taking the lock is a full barrier, so it is enough that each other processor
//! which runs the program takes it once. A tick makes it do so.

use alloc::vec::Vec;
use core::sync::atomic::{Ordering::SeqCst, fence};

use limen_protocol::request;

use super::sched::{self, VPROCS};
use super::{time, timer};
use crate::lock::{self, Locked};
use crate::{Errno, Result, link};

const QUERY: u32 = 0;
const GLOBAL: u32 = 1;
const PRIVATE_EXPEDITED: u32 = 1 << 3;
const REGISTER_PRIVATE_EXPEDITED: u32 = 1 << 4;
/// Nanoseconds between two looks at the other processors.
const PERIOD: u64 = 100_000;

static IS_REGISTERED: Locked<bool> = Locked::new(false);

pub fn after_exec() {
    IS_REGISTERED.replace(false);
}

fn private() {
    // With the barrier on each other processor, this orders the caller's accesses against theirs.
    fence(SeqCst);
    let progress = |index: usize| (VPROCS[index].ticks.get(), VPROCS[index].since.get());
    let is_in_program = |index: usize| {
        let is_other = !core::ptr::eq(&VPROCS[index], sched::this_vproc());
        is_other && VPROCS[index].current.get().is_some() && !lock::is_waiting(index)
    };
    let running = (0..VPROCS.len()).filter(|&index| is_in_program(index));
    let mut running: Vec<_> = running.map(|index| (index, progress(index))).collect();
    while !running.is_empty() {
        timer::block_until(time::after(PERIOD));
        running.retain(|&(index, before)| is_in_program(index) && progress(index) == before);
    }
}

pub fn membarrier(command: u32, flags: u32) -> Result {
    match command {
        _ if flags != 0 => return Err(Errno::EINVAL),
        QUERY => return Ok((GLOBAL | PRIVATE_EXPEDITED | REGISTER_PRIVATE_EXPEDITED) as usize),
        GLOBAL => {
            private();
            link::call(request::Membarrier {})?;
        }
        PRIVATE_EXPEDITED if *IS_REGISTERED.borrow() => private(),
        PRIVATE_EXPEDITED => return Err(Errno::EPERM),
        REGISTER_PRIVATE_EXPEDITED => _ = IS_REGISTERED.replace(true),
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}
