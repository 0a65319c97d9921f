//! Futexes, keyed by address. The host hears only of those in shared memory.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::*;

use super::thread::{self, Thread};
use super::{sched, shared, time, timer, wait};
use crate::lock::Locked;
use crate::{Errno, Result, platform, space, sys, user};

const BUCKETS: usize = 1024;
const ANY: u32 = FUTEX_BITSET_MATCH_ANY;

static WAITERS: Locked<[VecDeque<&'static Thread>; BUCKETS]> =
    Locked::new([const { VecDeque::new() }; BUCKETS]);

/// A thread's part in futexes.
#[derive(Default)]
pub struct Waiter {
    /// The word and the bits that it waits for, until it is woken.
    key: Cell<Option<(usize, u32)>>,
    /// The word to clear when it ends, and the head of its robust list; or 0.
    pub clear_tid: Cell<usize>,
    pub robust_list: Cell<usize>,
}

impl Waiter {
    /// In a child, where nobody waits.
    pub fn reset(&self) {
        if let Some((word, _)) = self.key.take() {
            WAITERS.borrow_mut()[bucket(word)].clear();
        }
        self.clear_tid.set(0);
        self.robust_list.set(0);
    }
}

#[inline]
fn bucket(word: usize) -> usize {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - BUCKETS.ilog2())
}

/// Passes up to `most` waiters of a word to `each`, oldest first, and counts them.
#[inline]
fn take(word: usize, bits: u32, most: usize, mut each: impl FnMut(&'static Thread)) -> usize {
    let queue = &mut WAITERS.borrow_mut()[bucket(word)];
    let (mut at, mut count) = (0, 0);
    while let Some(&thread) = queue.get(at).filter(|_| count < most) {
        if thread
            .futex
            .key
            .get()
            .is_some_and(|key| key.0 == word && key.1 & bits != 0)
        {
            queue.remove(at);
            each(thread);
            count += 1;
        } else {
            at += 1;
        }
    }
    count
}

#[inline]
fn wake(word: usize, bits: u32, most: usize) -> usize {
    take(word, bits, most, |thread| {
        thread.futex.key.set(None);
        sched::wake(thread);
    })
}

/// As [`wake`] without `FUTEX_PRIVATE_FLAG`. In shared memory, any bits match.
fn wake_anywhere(word: usize, bits: u32, most: usize) -> usize {
    if space::is_shared(word) {
        platform::wake_shared(word, most).unwrap_or(0)
    } else {
        wake(word, bits, most)
    }
}

fn wait(word: usize, expected: u32, bits: u32, deadline: u64) -> Result {
    // A waker changes the word and then needs the lock, so it cannot slip in here.
    if user::read::<u32>(word)? != expected {
        return Err(Errno::EAGAIN);
    }
    let me = thread::current();
    me.futex.key.set(Some((word, bits)));
    WAITERS.borrow_mut()[bucket(word)].push_back(me);
    while me.futex.key.get().is_some() {
        let Err(errno) = wait::pause(deadline) else {
            continue;
        };
        if let Some((word, _)) = me.futex.key.take() {
            WAITERS.borrow_mut()[bucket(word)].retain(|&thread| !core::ptr::eq(thread, me));
            return Err(if deadline == timer::NEVER {
                errno
            } else {
                wait::never_restart(errno)
            });
        }
    }
    Ok(0)
}

fn requeue(word: usize, to_wake: i32, to_move: i32, to: usize) -> Result {
    let count = |count: i32| usize::try_from(count).map_err(|_| Errno::EINVAL);
    let (to_wake, to_move, mut moved) = (count(to_wake)?, count(to_move)?, Vec::new());
    let count = wake(word, ANY, to_wake) + take(word, ANY, to_move, |thread| moved.push(thread));
    for thread in moved {
        let key = &thread.futex.key;
        key.set(key.get().map(|(_, bits)| (to, bits)));
        WAITERS.borrow_mut()[bucket(to)].push_back(thread);
    }
    Ok(count)
}

/// Does `FUTEX_WAKE_OP`'s change to a word, and gives its comparison.
fn operate(word: usize, code: u32) -> Result<bool> {
    let (mut operand, limit) = (((code as i32) << 8 >> 20) as u32, (code as i32) << 20 >> 20);
    if (code >> 28) & FUTEX_OP_OPARG_SHIFT != 0 {
        operand = 1 << (operand & 31);
    }
    let change: fn(u32, u32) -> u32 = match (code >> 28) & 7 {
        FUTEX_OP_SET => |_, operand| operand,
        FUTEX_OP_ADD => u32::wrapping_add,
        FUTEX_OP_OR => |old, operand| old | operand,
        FUTEX_OP_ANDN => |old, operand| old & !operand,
        FUTEX_OP_XOR => |old, operand| old ^ operand,
        _ => return Err(Errno::ENOSYS),
    };
    let old = user::update(word, |old| change(old, operand))? as i32;
    Ok(match (code >> 24) & 15 {
        FUTEX_OP_CMP_EQ => old == limit,
        FUTEX_OP_CMP_NE => old != limit,
        FUTEX_OP_CMP_LT => old < limit,
        FUTEX_OP_CMP_LE => old <= limit,
        FUTEX_OP_CMP_GT => old > limit,
        FUTEX_OP_CMP_GE => old >= limit,
        _ => return Err(Errno::ENOSYS),
    })
}

pub fn futex(
    word: usize,
    operation: u32,
    value: u32,
    fourth: usize,
    other: usize,
    last: u32,
) -> Result {
    let command = operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
    let realtime = operation & FUTEX_CLOCK_REALTIME != 0;
    let deadline = match command {
        FUTEX_WAIT => time::deadline(fourth)?,
        FUTEX_WAIT_BITSET if fourth != 0 => {
            let clock = if realtime {
                CLOCK_REALTIME
            } else {
                CLOCK_MONOTONIC
            };
            time::at(clock, time::from_timespec(user::read(fourth)?)?)?
        }
        _ => timer::NEVER,
    };
    let aligned = |word: usize| {
        if word % 4 != 0 {
            return Err(Errno::EINVAL);
        }
        // Linux needs the page of a shared futex, and only the address of a private one.
        if operation & FUTEX_PRIVATE_FLAG == 0 {
            user::read::<u32>(word)?;
        }
        Ok(word)
    };
    // Linux wakes one waiter even when asked for none.
    let most = |count: u32| (count as i32).max(1) as usize;
    let is_private = operation & FUTEX_PRIVATE_FLAG != 0;
    let is_shared = |word: usize| !is_private && space::is_shared(word);
    let wake = if is_private { wake } else { wake_anywhere };
    match command {
        _ if realtime && command != FUTEX_WAIT_BITSET => Err(Errno::ENOSYS),
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if last == 0 => Err(Errno::EINVAL),
        FUTEX_WAIT | FUTEX_WAIT_BITSET if is_shared(word) => {
            match user::read::<u32>(aligned(word)?)? {
                found if found == value => shared::wait(word, value, deadline),
                _ => Err(Errno::EAGAIN),
            }
        }
        FUTEX_WAIT => wait(aligned(word)?, value, ANY, deadline),
        FUTEX_WAIT_BITSET => wait(aligned(word)?, value, last, deadline),
        FUTEX_WAKE => Ok(wake(aligned(word)?, ANY, most(value))),
        FUTEX_WAKE_BITSET => Ok(wake(aligned(word)?, last, most(value))),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
            let (word, other) = (aligned(word)?, aligned(other)?);
            if command == FUTEX_CMP_REQUEUE && user::read::<u32>(word)? != last {
                return Err(Errno::EAGAIN);
            }
            if is_shared(word) || is_shared(other) {
                // A waiter allows for waking early, and so can be woken in place of being moved.
                let count = u64::from(value) + u64::from(fourth as u32);
                return Ok(wake(word, ANY, count as usize));
            }
            requeue(word, value as i32, fourth as i32, other)
        }
        FUTEX_WAKE_OP => {
            let (word, other) = (aligned(word)?, aligned(other)?);
            let second = if operate(other, last)? {
                most(fourth as u32)
            } else {
                0
            };
            Ok(wake(word, ANY, most(value)) + wake(other, ANY, second))
        }
        FUTEX_LOCK_PI..=FUTEX_TRYLOCK_PI | FUTEX_WAIT_REQUEUE_PI..=FUTEX_LOCK_PI2 => Err(
            sys::unsupported(format_args!("futex with priority inheritance")),
        ),
        _ => Err(Errno::ENOSYS),
    }
}

/// Marks the robust mutexes that an ending thread holds, and wakes a waiter of each.
fn abandon(head: usize, tid: u32) -> Result<()> {
    let [mut entry, offset, pending]: [usize; 3] = user::read(head)?;
    let release = |entry: usize| -> Result<()> {
        let word = (entry & !1).wrapping_add(offset);
        let died = |old| (old & FUTEX_WAITERS) | FUTEX_OWNER_DIED;
        let old = user::update(word, |old| {
            if old & FUTEX_TID_MASK == tid {
                died(old)
            } else {
                old
            }
        })?;
        if old == 0 || old & FUTEX_TID_MASK == tid {
            wake_anywhere(word, ANY, 1);
        }
        Ok(())
    };
    for _ in 0..ROBUST_LIST_LIMIT {
        if entry & !1 == head {
            break;
        }
        let next = user::read(entry & !1)?;
        if entry != pending {
            release(entry)?;
        }
        entry = next;
    }
    if pending == 0 {
        Ok(())
    } else {
        release(pending)
    }
}

/// Gives up the robust mutexes that a thread holds.
pub fn abandon_all(thread: &Thread) {
    match thread.futex.robust_list.take() {
        0 => {}
        head => _ = abandon(head, thread.tid.get()),
    }
}

/// What the end of a thread does to futexes.
pub fn leave(thread: &Thread) {
    abandon_all(thread);
    let word = thread.futex.clear_tid.take();
    if word != 0 && user::write(word, 0u32).is_ok() {
        wake_anywhere(word, ANY, 1);
    }
}
