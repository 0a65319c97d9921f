//! Futexes, keyed by address. The host hears only of those in shared memory.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::*;

use super::shared::Watch;
use super::thread::{self, Thread};
use super::{pi, sched, time, timer, wait};
use crate::lock::Locked;
use crate::{Errno, Result, platform, space, user};

const BUCKETS: usize = 1024;
pub const ANY: u32 = FUTEX_BITSET_MATCH_ANY;

/// A thread's place in the queue of one word.
#[derive(Clone, Copy)]
struct Entry {
    word: usize,
    bits: u32,
    /// Which of the thread's words this is.
    index: u32,
    thread: &'static Thread,
}

static WAITERS: Locked<[VecDeque<Entry>; BUCKETS]> =
    Locked::new([const { VecDeque::new() }; BUCKETS]);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Idle,
    /// It waits in the queue of this word.
    One(usize),
    /// It waits in several queues.
    Many,
    /// The word with this index has woken it.
    Woken(u32),
}

/// A thread's part in futexes.
#[derive(Default)]
pub struct Waiter {
    state: Cell<State>,
    /// The word to clear when it ends, and the head of its robust list; or 0.
    pub clear_tid: Cell<usize>,
    pub robust_list: Cell<usize>,
}

impl Waiter {
    /// Takes it out of all queues.
    fn withdraw(&self) {
        let queues = &mut WAITERS.borrow_mut()[..];
        let queues = match self.state.take() {
            State::One(word) => &mut queues[bucket(word)..=bucket(word)],
            State::Many => queues,
            State::Idle | State::Woken(_) => return,
        };
        for queue in queues {
            queue.retain(|entry| !core::ptr::eq(&entry.thread.futex, self));
        }
    }

    /// In a child, where nobody waits.
    pub fn reset(&self) {
        self.withdraw();
        self.clear_tid.set(0);
        self.robust_list.set(0);
    }
}

/// A futex, with what a waiter expects of it.
#[derive(Clone, Copy)]
pub struct Key {
    pub word: usize,
    pub expected: u32,
    pub bits: u32,
    /// Other processes may have it too, so the host keeps its queue.
    pub is_shared: bool,
}

impl Key {
    #[inline]
    pub fn new(word: usize, is_private: bool) -> Self {
        Self {
            word,
            expected: 0,
            bits: ANY,
            is_shared: !is_private && space::is_shared(word),
        }
    }

    /// For an address that the program has given.
    #[inline]
    fn checked(word: usize, is_private: bool) -> Result<Self> {
        if word % 4 != 0 {
            return Err(Errno::EINVAL);
        }
        // Linux needs the page of a shared futex, and only the address of a private one.
        if !is_private {
            user::read::<u32>(word)?;
        }
        Ok(Self::new(word, is_private))
    }

    /// Wakes up to `most` waiters, oldest first, and counts them.
    #[inline]
    pub fn wake(self, most: usize) -> usize {
        if self.is_shared {
            return platform::wake_shared(self.word, self.bits, most).unwrap_or(0);
        }
        let mut count = 0;
        while let Some(entry) = (count < most).then(|| self.take()).flatten() {
            let waiter = &entry.thread.futex;
            if matches!(waiter.state.get(), State::Many) {
                waiter.withdraw();
            }
            waiter.state.set(State::Woken(entry.index));
            sched::wake(entry.thread);
            count += 1;
        }
        count
    }

    #[inline]
    fn take(self) -> Option<Entry> {
        let queue = &mut WAITERS.borrow_mut()[bucket(self.word)];
        let matches = |entry: &Entry| entry.word == self.word && entry.bits & self.bits != 0;
        queue.remove(queue.iter().position(matches)?)
    }
}

#[inline]
fn bucket(word: usize) -> usize {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - BUCKETS.ilog2())
}

/// Waits until one of the futexes is woken, and gives its index.
#[inline]
pub fn wait(keys: &[Key], deadline: u64) -> Result {
    // A waker changes the word and then needs the lock, so it cannot slip in here.
    for key in keys {
        if user::read::<u32>(key.word)? != key.expected {
            return Err(Errno::EAGAIN);
        }
    }
    if let [
        key @ Key {
            is_shared: true, ..
        },
    ] = keys
    {
        if crate::direct::poller::is_alone_for_good() {
            return super::shared::wait_in_kernel(key, deadline);
        }
    }
    let thread = thread::current();
    for (&Key { word, bits, .. }, index) in keys.iter().zip(0..).filter(|it| !it.0.is_shared) {
        WAITERS.borrow_mut()[bucket(word)].push_back(Entry {
            word,
            bits,
            index,
            thread,
        });
        let state = if keys.len() == 1 {
            State::One(word)
        } else {
            State::Many
        };
        thread.futex.state.set(state);
    }
    let woken = || match thread.futex.state.get() {
        State::Woken(index) => Some(index as usize),
        _ => None,
    };
    let watch = Watch::start(keys);
    let mut ending = Ok(());
    while woken().is_none() && ending.is_ok() {
        ending = watch
            .as_ref()
            .map_or_else(|| wait::pause(deadline), |it| it.pause(deadline));
    }
    // A wake-up that has been counted must not be lost, whatever else ended the wait.
    let index = watch.and_then(Watch::finish).or_else(woken);
    thread.futex.withdraw();
    index.ok_or(ending.err().unwrap_or(Errno::EAGAIN))
}

fn requeue(from: Key, to_wake: i32, to_move: i32, to: Key) -> Result {
    let count = |count: i32| usize::try_from(count).map_err(|_| Errno::EINVAL);
    let (to_wake, to_move) = (count(to_wake)?, count(to_move)?);
    if from.is_shared && to.is_shared {
        return platform::requeue_shared(from.word, to_wake, to_move, to.word);
    }
    if from.is_shared || to.is_shared {
        // No queue is both ours and the host's. A waiter allows for waking early.
        return Ok(from.wake(to_wake + to_move));
    }
    let woken = from.wake(to_wake);
    let moved: Vec<_> = core::iter::from_fn(|| from.take()).take(to_move).collect();
    for &entry in &moved {
        let (word, state) = (to.word, &entry.thread.futex.state);
        if matches!(state.get(), State::One(_)) {
            state.set(State::One(word));
        }
        WAITERS.borrow_mut()[bucket(word)].push_back(Entry { word, ..entry });
    }
    Ok(woken + moved.len())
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

/// The deadline for an absolute `struct timespec`, or for NULL.
fn deadline_at(clock: u32, timeout: usize) -> Result<u64> {
    match user::read_optional(timeout)? {
        Some(time) => time::at(clock, time::from_timespec(time)?),
        None => Ok(timer::NEVER),
    }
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
        FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI | FUTEX_LOCK_PI2 => deadline_at(
            if realtime {
                CLOCK_REALTIME
            } else {
                CLOCK_MONOTONIC
            },
            fourth,
        )?,
        _ if realtime => return Err(Errno::ENOSYS),
        FUTEX_WAIT => time::deadline(fourth)?,
        FUTEX_LOCK_PI => deadline_at(CLOCK_REALTIME, fourth)?,
        _ => timer::NEVER,
    };
    let key = |word: usize| Key::checked(word, operation & FUTEX_PRIVATE_FLAG != 0);
    let with_bits = |bits: u32| {
        key(word).map(|key| Key {
            bits,
            expected: value,
            ..key
        })
    };
    // Linux wakes one waiter even when asked for none.
    let most = |count: u32| (count as i32).max(1) as usize;
    let wait = |key: Key| match wait(&[key], deadline) {
        Err(errno) if deadline != timer::NEVER => Err(wait::never_restart(errno)),
        result => result,
    };
    match command {
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if last == 0 => Err(Errno::EINVAL),
        FUTEX_WAIT => wait(with_bits(ANY)?),
        FUTEX_WAIT_BITSET => wait(with_bits(last)?),
        FUTEX_WAKE => Ok(key(word)?.wake(most(value))),
        FUTEX_WAKE_BITSET => Ok(with_bits(last)?.wake(most(value))),
        FUTEX_WAIT_REQUEUE_PI | FUTEX_CMP_REQUEUE_PI if word == other => Err(Errno::EINVAL),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_CMP_REQUEUE_PI => {
            let (from, to, to_move) = (key(word)?, key(other)?, fourth as i32);
            if command != FUTEX_REQUEUE && user::read::<u32>(word)? != last {
                return Err(Errno::EAGAIN);
            }
            match command {
                FUTEX_CMP_REQUEUE_PI if value != 1 || to_move < 0 => Err(Errno::EINVAL),
                // Each of them goes on to wait for the lock by itself.
                FUTEX_CMP_REQUEUE_PI => Ok(from.wake(1 + to_move as usize)),
                _ => requeue(from, value as i32, to_move, to),
            }
        }
        FUTEX_WAKE_OP => {
            let (first, second) = (key(word)?, key(other)?);
            let wakes_second = operate(other, last)?;
            let count = first.wake(most(value));
            Ok(count
                + if wakes_second {
                    second.wake(most(fourth as u32))
                } else {
                    0
                })
        }
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => pi::lock(key(word)?, deadline, false),
        FUTEX_TRYLOCK_PI => pi::try_lock(key(word)?),
        FUTEX_UNLOCK_PI => pi::unlock(key(word)?),
        FUTEX_WAIT_REQUEUE_PI => {
            let lock = key(other)?;
            match wait(with_bits(ANY)?).and_then(|_| pi::lock(lock, deadline, true)) {
                Err(Errno::EINTR | Errno::ERESTARTSYS | Errno::ERESTARTNOINTR) => {
                    Err(Errno::EAGAIN)
                }
                result => result,
            }
        }
        _ => Err(Errno::ENOSYS),
    }
}

pub fn waitv(array: usize, count: u32, flags: u32, timeout: usize, clock: u32) -> Result {
    let has_clock = timeout == 0 || matches!(clock, CLOCK_MONOTONIC | CLOCK_REALTIME);
    if flags != 0 || array == 0 || !(1..=FUTEX_WAITV_MAX).contains(&count) || !has_clock {
        return Err(Errno::EINVAL);
    }
    let deadline = deadline_at(clock, timeout)?;
    let key = |[expected, word, flags]: [u64; 3]| {
        let expected = u32::try_from(expected).map_err(|_| Errno::EINVAL)?;
        if flags & !u64::from(FUTEX2_PRIVATE) != FUTEX2_SIZE_U32.into() {
            return Err(Errno::EINVAL);
        }
        let key = Key::checked(word as usize, flags & u64::from(FUTEX2_PRIVATE) != 0)?;
        Ok(Key { expected, ..key })
    };
    let keys = user::read_all(array, count as usize)?.into_iter().map(key);
    wait(&keys.collect::<Result<Vec<_>>>()?, deadline)
}
