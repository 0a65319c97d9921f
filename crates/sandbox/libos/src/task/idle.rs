//! What a processor does without a thread: poll briefly, then sleep.
//!
//! A processor that is awake looks for news from the delegate by itself. So a
//! sleeper takes the shared wakeup flag only if nobody else is looking, and the rest
//! sleep on words of their own. The last to fall asleep always has the wakeup flag.

use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::backoff::{Backoff, Step};
use limen_protocol::wakeup::ASLEEP;

use super::sched::{VPROCS, Vproc};
use super::time::now;
use super::timer;
use crate::direct::poller;
use crate::kernel::BOOT;
use crate::link::{self, Poller};
use crate::lock::{self, Locked};
use crate::platform::{self, Futex, region};

/// Looks between two readings of the clock.
const LOOKS: u32 = 32;

/// If a sleeper has the wakeup flag: when it will wake by itself.
static FLAG_HOLDER: Locked<Option<u64>> = Locked::new(None);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Its thread starts when the program first has a second one.
    Unstarted,
    Awake,
    Asleep,
    AsleepOnFlag,
}

pub struct Idle {
    state: Cell<State>,
    /// [`ASLEEP`] while the processor waits, until someone has work for it.
    word: AtomicU64,
    backoff: Cell<Backoff>,
}

impl Idle {
    pub fn new() -> Self {
        let cpus: u32 = BOOT.affinity.iter().map(|byte| byte.count_ones()).sum();
        let backoff = platform::backoff(cpus as usize);
        Self {
            state: Cell::new(State::Unstarted),
            word: AtomicU64::new(0),
            backoff: Cell::new(backoff),
        }
    }

    #[inline]
    pub fn is_started(&self) -> bool {
        self.state.get() != State::Unstarted
    }

    pub fn set_started(&self, is_started: bool) {
        self.state.set(if is_started {
            State::Awake
        } else {
            State::Unstarted
        });
        self.word.store(0, Relaxed);
    }

    #[inline]
    pub fn spins(&self) -> bool {
        self.backoff.get().spins()
    }

    /// Ends the processor's wait, if it waits.
    pub fn wake(&self) {
        // The lock, which it takes next, orders all else.
        if self.word.swap(0, Relaxed) == 0 {
            return;
        }
        match self.state.get() {
            State::Unstarted | State::Awake => {}
            State::Asleep => platform::wake(Futex::Private(&self.word)),
            State::AsleepOnFlag => {
                region().libos_wakeup().finish_wait();
                platform::wake_sleeper();
            }
        }
    }

    /// Spins or yields in a wait that began at `since`. False once it is time to sleep.
    pub fn poll_briefly(&self, since: u64) -> bool {
        // A local file's events cannot be seen by spinning, and a child's end takes too long.
        let is_busy = |vproc: &Vproc| vproc.current.get().is_some();
        if link::is_direct() && !link::awaits_reply() && !VPROCS.iter().any(is_busy) {
            return false;
        }
        let (poller, deadline, word) = (Poller::new(), timer::next_deadline(), &self.word);
        let news = || poller.has_news() || word.load(Relaxed) == 0;
        let mut backoff = self.backoff.get();
        backoff.has_own_sched_group = super::sched::has_own_group();
        word.store(ASLEEP.into(), Relaxed);
        let found = lock::unlocked(|| {
            let mut time = now();
            while !news() && time < deadline {
                let step = backoff.step(since, time);
                match step {
                    Step::Sleep => return false,
                    Step::Yield => platform::yield_now(),
                    Step::Spin => (0..LOOKS)
                        .take_while(|_| !news())
                        .for_each(|_| core::hint::spin_loop()),
                }
                let before = core::mem::replace(&mut time, now());
                if step == Step::Yield {
                    let before = before.max(time.saturating_sub(platform::last_yield()));
                    backoff.yielded(before, time);
                }
            }
            true
        });
        self.backoff.set(backoff);
        // Someone may have brought work while we took the lock.
        word.swap(0, Relaxed) == 0 || found
    }
}

pub fn after_fork() {
    FLAG_HOLDER.replace(None);
}

fn someone_else_polls(here: &Vproc) -> bool {
    let looks =
        |vproc: &Vproc| vproc.idle.state.get() == State::Awake && !vproc.is_compute_bound.get();
    VPROCS
        .iter()
        .any(|vproc| !core::ptr::eq(vproc, here) && looks(vproc))
}

/// Sleeps until there may be something to do.
pub fn sleep(here: &Vproc) {
    let (idle, deadline) = (&here.idle, timer::next_deadline());
    let holder = *FLAG_HOLDER.borrow();
    idle.word.store(ASLEEP.into(), Relaxed);
    if holder.is_some() || (someone_else_polls(here) && !poller::is_armed()) {
        let deadline = holder
            .is_some_and(|wakes| deadline < wakes)
            .then_some(deadline);
        idle.state.set(State::Asleep);
        let word = Futex::Private(&idle.word);
        lock::unlocked(|| platform::sleep(word, deadline));
    } else {
        let wakeup = region().libos_wakeup();
        wakeup.prepare_to_wait();
        if !Poller::new().has_news() {
            FLAG_HOLDER.replace(Some(deadline));
            idle.state.set(State::AsleepOnFlag);
            if link::is_direct() && link::is_connected() {
                let events = poller::sleep(deadline);
                // Before any thread is woken, or this processor would wake itself.
                idle.state.set(State::Awake);
                events.deliver();
            } else {
                let deadline = Some(deadline).filter(|&deadline| deadline != timer::NEVER);
                lock::unlocked(|| platform::sleep(Futex::Shared(wakeup.0), deadline));
            }
            FLAG_HOLDER.replace(None);
        }
        wakeup.finish_wait();
    }
    idle.state.set(State::Awake);
    idle.word.store(0, Relaxed);
}

/// Has each processor that waits look at the process's state again.
pub fn wake_all() {
    VPROCS.iter().for_each(|vproc| vproc.idle.wake());
}

/// For a compute-bound processor: has a sleeper, if there is one, take the wakeup flag and the timers.
pub fn wake_poller() {
    let stale = FLAG_HOLDER
        .borrow()
        .map(|wakes| timer::next_deadline() < wakes);
    let wanted = match stale {
        Some(false) => return,
        Some(true) => State::AsleepOnFlag,
        None if someone_else_polls(super::sched::this_vproc()) => return,
        None => State::Asleep,
    };
    if let Some(sleeper) = VPROCS.iter().find(|vproc| vproc.idle.state.get() == wanted) {
        sleeper.idle.wake();
    }
}
