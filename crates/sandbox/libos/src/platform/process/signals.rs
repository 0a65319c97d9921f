//! The host's signals. Those for the program wait in a queue until the lock's holder takes them.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use limen_protocol::channel::RELAYED;
use limen_protocol::{join, request, split};
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::entry::on_signal;
use super::{Futex, gate};
use crate::task::signal::{FAULTS, Info, bit};
use crate::task::time;
use crate::{Result, link};

/// The most signals that can wait. Further ones keep their numbers only.
const CAPACITY: usize = 1 << 16;

/// It has pages of its own, which a child gets as zeroes.
#[repr(C, align(4096))]
pub struct Queue {
    /// Set after each new entry. The gate reads it.
    has_signals: AtomicBool,
    /// How many entries were claimed since it was last empty, and how many of those were taken.
    claimed: AtomicUsize,
    taken: AtomicUsize,
    /// Each is a signal's number and errno, its code, and its fields. The first word is 0 until
    /// the rest is written.
    entries: [[AtomicU64; 6]; CAPACITY],
}

// SAFETY: each field is an atomic integer, for which zero is a value.
pub static QUEUE: Queue = unsafe { core::mem::zeroed() };

/// What the host is to do with a signal.
#[derive(Clone, Copy)]
enum Disposition {
    Default,
    Ignore,
    /// Run our handler, with these flags too.
    Catch(u32),
}

fn set(signal: u32, disposition: Disposition) -> Result {
    let action = match disposition {
        Disposition::Default => [0; 4],
        Disposition::Ignore => [1, 0, 0, 0],
        Disposition::Catch(more) => {
            // The handler of an exception does not return, so nothing may be blocked for it.
            let (defer, mask) = match bit(signal) & FAULTS {
                0 => (0, !FAULTS),
                _ => (SA_NODEFER, 0),
            };
            let flags = SA_SIGINFO | SA_ONSTACK | SA_RESTORER | defer | more;
            let restorer = &raw const gate::limen_signal_return as usize;
            [
                on_signal as *const () as usize,
                flags as usize,
                restorer,
                mask as usize,
            ]
        }
    };
    // SAFETY: it reads a `struct sigaction`.
    unsafe {
        gate::call(
            Sysno::rt_sigaction,
            [signal as usize, action.as_ptr() as usize, 0, 8],
        )
    }
}

/// Catches all that can be caught.
pub fn init() -> Result<()> {
    super::advise(
        &raw const QUEUE as usize,
        size_of::<Queue>(),
        MADV_WIPEONFORK,
    )?;
    let mut signals = (1..=64).filter(|&signal| signal != SIGKILL && signal != SIGSTOP);
    signals.try_for_each(|signal| set(signal, Disposition::Catch(0)).map(drop))
}

/// Has the host ignore a signal, or catch it again.
pub fn ignore_signal(signal: u32, is_ignored: bool) {
    let _ = set(
        signal,
        if is_ignored {
            Disposition::Ignore
        } else {
            Disposition::Catch(0)
        },
    );
}

/// Says whether children leave no zombie.
pub fn reap_automatically(is_on: bool) {
    let _ = set(
        SIGCHLD,
        Disposition::Catch(if is_on { SA_NOCLDWAIT } else { 0 }),
    );
}

/// For the handler, on any thread of the host.
pub fn push(info: &Info) {
    match QUEUE.entries.get(QUEUE.claimed.fetch_add(1, Relaxed)) {
        Some([head, code, fields @ ..]) => {
            code.store((info.code as u32).into(), Relaxed);
            fields
                .iter()
                .zip(info.fields)
                .for_each(|(to, it)| to.store(it, Relaxed));
            // Release: whoever sees the number finds the rest.
            head.store(join(info.signal, info.errno as u32), Release);
        }
        None => {
            _ = super::region()
                .signals()
                .fetch_or(bit(info.signal), Relaxed)
        }
    }
    // Release: whoever clears the flag then finds the entry.
    QUEUE.has_signals.store(true, Release);
}

fn pop() -> Option<Info> {
    let taken = QUEUE.taken.load(Relaxed);
    // Acquire pairs with the first release in `push`.
    let entry = QUEUE
        .entries
        .get(taken)
        .filter(|it| it[0].load(Acquire) != 0);
    let Some([head, code, fields @ ..]) = entry else {
        // Start over, so that the queue stays within one page.
        let is_done = |claimed: usize| (claimed.min(CAPACITY) == taken).then_some(0);
        // Release: a handler that claims an entry anew finds it cleared.
        if QUEUE
            .claimed
            .fetch_update(Release, Relaxed, is_done)
            .is_ok()
        {
            QUEUE.taken.store(0, Relaxed);
        }
        return None;
    };
    let (signal, errno) = split(head.swap(0, Relaxed));
    let mut info = Info::new(signal, code.load(Relaxed) as i32, [0; 2]);
    (info.errno, info.fields) = (errno as i32, fields.each_ref().map(|it| it.load(Relaxed)));
    if info.code == SI_QUEUE && info.errno & !0xff == RELAYED {
        (info.code, info.errno) = (RELAYED - info.errno, 0);
    }
    QUEUE.taken.store(taken + 1, Relaxed);
    Some(info)
}

#[inline]
pub fn has_signals() -> bool {
    QUEUE.has_signals.load(Relaxed)
}

/// Gives `each` the signals that have come. The caller has the lock.
#[inline]
pub fn take_signals(each: impl FnMut(Info)) {
    // Acquire pairs with the second release in `push`.
    if has_signals() && QUEUE.has_signals.swap(false, Acquire) {
        core::iter::from_fn(pop).for_each(each);
    }
}

/// Stops the process as the signal's default action does, until `SIGCONT`.
pub fn stop(signal: u32) {
    link::connect();
    let is_continuing = |entry: &[AtomicU64; 6]| split(entry[0].load(Relaxed)).0 == SIGCONT;
    if QUEUE
        .entries
        .iter()
        .take(QUEUE.claimed.load(Relaxed))
        .any(is_continuing)
    {
        return;
    }
    let _ = set(signal, Disposition::Default);
    let _ = link::call(request::Stop {
        signal: signal as i32,
    });
    // The way back from the kernel passes the signal.
    super::yield_now();
    let _ = set(signal, Disposition::Catch(0));
}

/// Ends the process by a signal. It may send none, but it may have a timer do so.
pub fn die(signal: u32) -> ! {
    let _ = set(signal, Disposition::Default);
    let at_once = [0, 0, 0, 1];
    if super::start::start_timer(CLOCK_MONOTONIC, [signal, SIGEV_SIGNAL, 0], at_once).is_ok() {
        let (never, deadline) = (AtomicU64::new(1), time::now() + time::SECOND);
        while time::now() < deadline {
            super::sleep(Futex::Private(&never), Some(deadline));
        }
    }
    super::exit(128 + signal as i32)
}
