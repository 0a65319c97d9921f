//! What a process has used.

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request;
use linux_raw_sys::general::*;

use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::task::time::{self, SECOND};
use crate::{Errno, Result, user};

/// A `struct rusage`. The first two pairs are times.
pub type Usage = [[u64; 2]; size_of::<rusage>() / 16];

/// The unit of `times`.
const TICK: u64 = SECOND / 100;

/// The nanoseconds in user mode and in the kernel that were last shown. Neither may go back.
static SHOWN: Locked<[u64; 2]> = Locked::new([0; 2]);
/// The sum over the children that were waited for.
static CHILDREN: Locked<Usage> = Locked::new([[0; 2]; 9]);

pub fn after_fork() {
    SHOWN.take();
    CHILDREN.take();
}

fn nanoseconds([seconds, microseconds]: [u64; 2]) -> u64 {
    seconds
        .saturating_mul(SECOND)
        .saturating_add(microseconds.saturating_mul(1000))
}

pub fn add_child(child: &Usage) {
    let mut sum = CHILDREN.borrow_mut();
    let times = [0, 1].map(|at| nanoseconds(sum[at]) + nanoseconds(child[at]));
    let peak = sum[2][0].max(child[2][0]);
    let pairs = sum.as_flattened_mut().iter_mut().zip(child.as_flattened());
    pairs.for_each(|(sum, more)| *sum += more);
    sum[..2].copy_from_slice(&times.map(time::timeval));
    sum[2][0] = peak;
}

/// The process's counts, and its two times in nanoseconds.
fn own() -> Result<(Usage, [u64; 2])> {
    let (mut slot, mut usage) = (Slot::take(), Usage::default());
    slot.call(NO_HANDLE, request::Usage {})?;
    user::deliver(
        slot.bytes(0, size_of::<Usage>()),
        usage.as_mut_ptr() as usize,
    )?;
    // The host counts whole ticks, so the exact clock gives the sum.
    let total = time::read(CLOCK_PROCESS_CPUTIME_ID as i32)?;
    let counted = nanoseconds(usage[1]);
    let [user, system] = *SHOWN.borrow();
    let system = counted.min(total.saturating_sub(user)).max(system);
    let times = [total.saturating_sub(system).max(user), system];
    SHOWN.replace(times);
    Ok((usage, times))
}

pub fn getrusage(who: i32, to: usize) -> Result {
    match who {
        RUSAGE_CHILDREN => user::write(to, *CHILDREN.borrow()),
        _ if who as u32 == RUSAGE_THREAD => {
            let mut usage = Usage::default();
            usage[0] = time::timeval(time::read(CLOCK_THREAD_CPUTIME_ID as i32)?);
            user::write(to, usage)
        }
        _ if who as u32 == RUSAGE_SELF => {
            let (mut usage, times) = own()?;
            usage[..2].copy_from_slice(&times.map(time::timeval));
            user::write(to, usage)
        }
        _ => Err(Errno::EINVAL),
    }
    .map(|()| 0)
}

pub fn times(to: usize) -> Result {
    if to != 0 {
        let [user, system] = own()?.1;
        let children = [0, 1].map(|at| nanoseconds(CHILDREN.borrow()[at]));
        user::write(
            to,
            [user, system, children[0], children[1]].map(|time| time / TICK),
        )?;
    }
    Ok((time::now() / TICK) as usize)
}

/// Reads any clock, and that of another process's CPU time too. That waits for the host.
#[inline]
pub fn read_clock(id: i32) -> Result<u64> {
    const IS_THREADS: i32 = 4;
    const IS_DEVICES: i32 = 3;
    time::read(id).or_else(|errno| {
        if id >= 0 || id & IS_THREADS != 0 || id & IS_DEVICES == IS_DEVICES {
            return Err(errno);
        }
        let used = link::call(request::CpuTime { pid: !(id >> 3) });
        used.map(|it| it as u64).map_err(|_| Errno::EINVAL)
    })
}
