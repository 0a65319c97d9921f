//! Readiness: one edge-triggered epoll set, on which delegate 0 also sleeps.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::{Errno, Result};

use super::handle::Handle;

/// The token of what only ends a sleep. A handle's token is its number.
const NOBODY: u64 = u32::MAX as u64;
/// The token of the [inbox](super::inbox).
pub const INBOX: u64 = NOBODY - 1;
/// Tokens from here up are those of closed sockets.
pub const FIRST_ORPHAN: u64 = 1 << 32;

/// The most events from one call.
pub const EVENTS: usize = 256;

const EDGES: EventFlags = EventFlags::IN
    .union(EventFlags::OUT)
    .union(EventFlags::PRI)
    .union(EventFlags::RDHUP)
    .union(EventFlags::ET);

pub struct Poller {
    set: OwnedFd,
    /// With several delegates, delegate 0 sleeps on this set around the other. Asleep,
    /// it must not take events, or another delegate's `Sync` would miss them.
    outer: Option<OwnedFd>,
    /// The sandbox's eventfd and our own. Each write is an edge, so neither is ever read.
    wakers: [OwnedFd; 2],
    watched: AtomicUsize,
}

fn wait(set: &OwnedFd, events: &mut Vec<Event>, timeout: Option<&Timespec>) -> Result<usize> {
    let mut room = [MaybeUninit::uninit(); EVENTS];
    match epoll::wait(set, &mut room, timeout) {
        Ok((found, _)) => {
            events.extend(found.iter().filter(|event| { event.data }.u64() != NOBODY));
            Ok(found.len())
        }
        Err(Errno::INTR) => Ok(0),
        Err(error) => Err(error),
    }
}

impl Poller {
    pub fn new(wake: OwnedFd, inbox: [&OwnedFd; 2], delegates: usize) -> Result<Self> {
        let create = || epoll::create(CreateFlags::CLOEXEC);
        let (set, outer) = (create()?, (delegates > 1).then(create).transpose()?);
        let wakers = [
            wake,
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        ];
        let nobody = EventData::new_u64(NOBODY);
        let inbox = inbox.map(|file| (file, EventData::new_u64(INBOX)));
        for (waker, token) in wakers.iter().map(|file| (file, nobody)).chain(inbox) {
            epoll::add(
                outer.as_ref().unwrap_or(&set),
                waker,
                token,
                EventFlags::IN | EventFlags::ET,
            )?;
        }
        if let Some(outer) = &outer {
            epoll::add(outer, &set, nobody, EventFlags::IN)?;
        }
        Ok(Self {
            set,
            outer,
            wakers,
            watched: AtomicUsize::new(0),
        })
    }

    /// Reports the handle's edges with this token, starting with its present state.
    pub fn watch(&self, handle: &Handle, token: u64) -> Result<()> {
        let token = EventData::new_u64(token);
        if handle.watched.load(Relaxed) {
            return epoll::modify(&self.set, handle, token, EDGES);
        }
        epoll::add(&self.set, handle, token, EDGES)?;
        if let Some(spill) = handle.spill() {
            epoll::add(
                &self.set,
                &spill.0,
                token,
                EventFlags::RDHUP | EventFlags::ONESHOT,
            )?;
        }
        handle.watched.store(true, Relaxed);
        self.watched.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Closing would not do: others may hold the description open.
    pub fn forget(&self, handle: &Handle) {
        if handle.watched.swap(false, Relaxed) {
            _ = epoll::delete(&self.set, handle);
            handle
                .spill()
                .inspect(|spill| _ = epoll::delete(&self.set, &spill.0));
            self.watched.fetch_sub(1, Relaxed);
        }
    }

    #[inline]
    pub fn is_watching(&self) -> bool {
        self.watched.load(Relaxed) != 0
    }

    /// Adds the events that the kernel has now.
    pub fn harvest(&self, events: &mut Vec<Event>) -> Result<()> {
        // Enough calls to see each descriptor once, however fast new edges come.
        for _ in 0..self.watched.load(Relaxed).div_ceil(EVENTS - 2) {
            if wait(&self.set, events, Some(&Timespec::default()))? < EVENTS {
                break;
            }
        }
        Ok(())
    }

    /// Sleeps until there is an event or a wake-up. True if it has harvested too.
    pub fn sleep(&self, events: &mut Vec<Event>, timeout: Option<&Timespec>) -> Result<bool> {
        wait(self.outer.as_ref().unwrap_or(&self.set), events, timeout)?;
        Ok(self.outer.is_none())
    }

    /// Ends delegate 0's present or next sleep.
    pub fn wake(&self) {
        _ = rustix::io::write(&self.wakers[1], &1u64.to_ne_bytes());
    }
}
