//! Waiting for local files.
//!
//! A thread that nobody else needs the processor for waits in the kernel, as it would on Linux.
//! Any other *arms* the file in an epoll set of the sandbox's, and blocks. The processor that
//! sleeps for news sleeps on that set, and a busy one looks at it with each tick.

use limen_protocol::channel::WOKEN;
use limen_protocol::split;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::fd::Local;
use crate::files::file;
use crate::lock::{self, Locked};
use crate::task::timer::{self, NEVER};
use crate::task::{sched, shared, signal, thread, time};
use crate::{Result, link, platform};

/// The most events from one call.
const EVENTS: usize = 64;
const EDGES: u32 = EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET;

/// A `struct epoll_event`, which is packed: the mask, then the data's halves.
pub type Event = [u32; 3];

/// How many files the set may report.
static ARMED: Locked<usize> = Locked::new(0);

#[inline]
pub fn is_armed() -> bool {
    *ARMED.borrow() != 0
}

/// In a child, which gets a new set with its delegate.
pub fn after_fork() {
    ARMED.replace(0);
}

/// Whether nothing but a signal or a timer could give the process other work while the current
/// thread waits.
#[inline]
pub fn is_alone() -> bool {
    sched::has_no_other_work()
        && !is_armed()
        && link::expects_nothing()
        && !shared::has_watchers()
        && !signal::is_due()
}

/// As [`is_alone`], for a wait that takes no deadline.
#[inline]
pub fn is_alone_for_good() -> bool {
    thread::count() == 1 && timer::next_deadline() == NEVER && is_alone()
}

/// The time that is left until a deadline, as a `struct timespec`.
#[inline]
pub fn timeout(deadline: u64) -> Option<[u64; 2]> {
    match deadline {
        NEVER => None,
        0 => Some([0; 2]),
        _ => Some(time::timespec(deadline.saturating_sub(time::now()))),
    }
}

impl Local {
    fn register(&self, operation: u32, handle: u32, events: u32) -> Result<()> {
        let event: Event = [events, handle, 0];
        let (operation, event) = (operation as usize, event.as_ptr() as usize);
        let arguments = [platform::poller(), operation, self.fd.raw(), event];
        // SAFETY: it reads the event.
        unsafe { platform::host_call(Sysno::epoll_ctl, arguments) }.map(drop)
    }

    /// Has the file notified once, when it has any of these events. With `EPOLLET`, at each edge.
    pub fn arm(&self, handle: u32, events: u32) -> Result<()> {
        let old = self.armed.get().unwrap_or(0);
        let new = if events & EPOLLET == 0 {
            old | events | EPOLLONESHOT
        } else {
            EDGES
        };
        if old == new || old & EPOLLET != 0 {
            return Ok(());
        }
        link::connect();
        let operation = self.armed.get().map_or(EPOLL_CTL_ADD, |_| EPOLL_CTL_MOD);
        self.register(operation, handle, new)?;
        self.armed.set(Some(new));
        *ARMED.borrow_mut() += usize::from(old == 0);
        Ok(())
    }

    /// Notes that the set has reported it.
    pub fn note_event(&self) {
        if self.armed.get().is_some_and(|it| it & EPOLLONESHOT != 0) {
            self.armed.set(Some(0));
            *ARMED.borrow_mut() -= 1;
        }
    }

    /// Takes it out of the set. Closing would not do, as other processes may have it.
    pub fn disarm(&self) {
        if let Some(events) = self.armed.take() {
            let _ = self.register(EPOLL_CTL_DEL, 0, 0);
            *ARMED.borrow_mut() -= usize::from(events != 0);
        }
    }
}

/// What the set has reported, and how much of it.
#[must_use]
pub struct Events([Event; EVENTS], usize);

impl Events {
    /// Wakes whom they concern.
    pub fn deliver(&self) {
        self.0[..self.1]
            .iter()
            .for_each(|event| file::interrupt(event[1]));
    }
}

/// Sleeps until the processor is woken, a file has an event or the deadline comes.
pub fn sleep(deadline: u64) -> Events {
    let (mut events, timeout) = ([[0; 3]; EVENTS], timeout(deadline));
    let timeout = timeout.as_ref().map_or(0, |it| it.as_ptr() as usize);
    let arguments = [
        platform::poller(),
        events.as_mut_ptr() as usize,
        EVENTS,
        timeout,
    ];
    // SAFETY: it reads the timeout, and writes no more events than there is room for.
    let found = lock::unlocked(|| unsafe { platform::host_call(Sysno::epoll_pwait2, arguments) });
    Events(events, found.unwrap_or(0))
}

/// Takes the events that there are now.
#[inline]
pub fn look() {
    if is_armed() {
        let events = sleep(0);
        events.deliver();
        // A look must not use up the wake-up of a processor that is about to sleep here.
        if events.0[..events.1]
            .iter()
            .any(|it| (it[1], it[2]) == split(WOKEN))
        {
            platform::wake_sleeper();
        }
    }
}
