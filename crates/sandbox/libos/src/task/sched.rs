//! M threads on N virtual processors.
//!
//! Each processor runs its own queue in turn. A woken thread joins the waker's
//! queue, where a switch costs nanoseconds, unless one of the two runs long
//! enough to pay for waking another processor. Ticks preempt, and rebalance.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::layout::Setting;

use super::idle::{self, Idle};
use super::thread::{self, State, Thread};
use super::timer;
use crate::direct::poller;
use crate::lock::{self, Booted, Locked};
use crate::{cpu, link, platform, sys};

/// Cycles of running that pay for waking another processor.
const LONG: u64 = 100_000;
/// Cycles of running after which a thread has had its turn.
const TURN: u64 = 2_000_000;

#[repr(align(128))]
pub struct Vproc {
    pub current: Cell<Option<&'static Thread>>,
    queue: RefCell<VecDeque<&'static Thread>>,
    /// The idle loop's place while a thread runs.
    idle_stack_pointer: Cell<usize>,
    /// The cycle at which the current thread was switched in.
    pub(super) since: Cell<u64>,
    /// How many ticks it has taken.
    pub(super) ticks: Cell<u64>,
    /// The current thread has outrun a turn, so only ticks make this processor look for news.
    pub(super) is_compute_bound: Cell<bool>,
    pub(super) idle: Idle,
}

pub(super) static VPROCS: Booted<Vec<Vproc>> = Booted::new();

pub fn init() {
    let vproc = |_| Vproc {
        current: Cell::new(None),
        queue: RefCell::default(),
        idle_stack_pointer: Cell::new(0),
        since: Cell::new(0),
        ticks: Cell::new(0),
        is_compute_bound: Cell::new(false),
        idle: Idle::new(),
    };
    VPROCS.set((0..link::settings().vprocs).map(vproc).collect());
    VPROCS[0].idle.set_started(true);
}

/// Starts the processors that do not run yet. The program can do without any that fails.
pub fn start_all() {
    link::connect();
    for (index, vproc) in VPROCS.iter().enumerate() {
        if !vproc.idle.is_started() {
            vproc.idle.set_started(platform::start_vproc(index).is_ok());
        }
    }
}

/// In a child, which has only this processor and its current thread.
pub fn after_fork() {
    for vproc in VPROCS.iter() {
        vproc.queue.borrow_mut().clear();
        if !core::ptr::eq(vproc, this_vproc()) {
            vproc.current.set(None);
            vproc.is_compute_bound.set(false);
            vproc.idle.set_started(false);
        }
    }
    this_vproc().since.set(platform::cycles());
    idle::after_fork();
    lock::after_fork();
}

#[inline]
pub fn this_vproc() -> &'static Vproc {
    platform::local().vproc.get().expect("not yet a processor")
}

impl Vproc {
    #[inline]
    fn burst(&self) -> u64 {
        platform::cycles().saturating_sub(self.since.get())
    }

    /// Threads that run or wait here.
    fn load(&self) -> usize {
        if !self.idle.is_started() {
            return isize::MAX as usize;
        }
        self.queue.borrow().len() + usize::from(self.current.get().is_some())
    }

    fn give(&self, thread: &'static Thread) {
        self.queue.borrow_mut().push_back(thread);
        self.idle.wake();
    }

    /// Takes over the registers for `thread`, and gives where its stack was left.
    #[inline]
    fn adopt(&self, thread: &'static Thread, now: u64) -> usize {
        self.current.set(Some(thread));
        self.since.set(now);
        platform::local().frame.set(thread.frame);
        cpu::set_fs_base(thread.fs_base.get());
        thread.extended.borrow().restore();
        thread.stack_pointer.get()
    }
}

/// Whether the current thread is the only one that can run, on the only processor that does.
#[inline]
pub fn has_no_other_work() -> bool {
    let here = this_vproc();
    let is_idle = |vproc: &Vproc| core::ptr::eq(vproc, here) || !vproc.idle.is_started();
    here.queue.borrow().is_empty() && VPROCS.iter().all(is_idle)
}

/// The process has left its delegate's session, and under autogroup scheduling a yield with it.
static HAS_OWN_GROUP: Locked<bool> = Locked::new(false);

pub fn has_own_group() -> bool {
    *HAS_OWN_GROUP.borrow()
}

pub fn enter_own_group() {
    HAS_OWN_GROUP.replace(true);
    publish_group();
}

/// Tells the delegate of that, through the region.
pub fn publish_group() {
    if has_own_group() {
        platform::region()
            .setting(Setting::OwnSchedGroup)
            .store(1, Relaxed);
    }
}

/// The cycles that a thread has run.
pub fn cycles_of(thread: &Thread) -> u64 {
    let runs = |vproc: &&Vproc| {
        vproc
            .current
            .get()
            .is_some_and(|it| core::ptr::eq(it, thread))
    };
    thread.cycles.get() + VPROCS.iter().find(runs).map_or(0, Vproc::burst)
}

/// Whether a thread has a processor.
pub fn is_running(thread: &Thread) -> bool {
    let mut running = VPROCS.iter().filter_map(|vproc| vproc.current.get());
    running.any(|it| core::ptr::eq(it, thread))
}

pub fn start_first(thread: &'static Thread) {
    thread.state.set(State::Runnable);
    VPROCS[0].queue.borrow_mut().push_back(thread);
}

/// Makes a blocked thread runnable.
#[inline]
pub fn wake(thread: &'static Thread) {
    if thread.state.get() != State::Blocked {
        return;
    }
    thread.state.set(State::Runnable);
    let here = this_vproc();
    if VPROCS.len() > 1 {
        let running = here
            .current
            .get()
            .filter(|it| it.state.get() == State::Runnable);
        let ahead = running.or(here.queue.borrow().front().copied());
        let long = |it: &Thread| it.burst.get() > LONG;
        let worth =
            ahead.is_some_and(|ahead| long(ahead) || long(thread) || here.is_compute_bound.get());
        // A thread that is being woken on its way to blocking has not left its stack yet.
        let own = here
            .current
            .get()
            .is_some_and(|it| core::ptr::eq(it, thread));
        if worth && !own {
            if let Some(other) = VPROCS.iter().find(|vproc| vproc.load() == 0) {
                return other.give(thread);
            }
        }
    }
    here.queue.borrow_mut().push_back(thread);
}

/// Whether the current thread should spin for a reply: the core is spare, and
/// no other thread could use the time and be done with it.
#[inline]
pub fn may_spin() -> bool {
    let here = this_vproc();
    let queue = here.queue.borrow();
    here.idle.spins() && queue.front().is_none_or(|next| next.burst.get() > TURN)
}

/// Runs whoever is next here. The current thread goes on when its turn comes again.
#[inline]
fn switch() {
    let (here, me) = (this_vproc(), thread::current());
    let next = here.queue.borrow_mut().pop_front();
    let now = platform::cycles();
    me.burst.set(now.saturating_sub(here.since.replace(now)));
    me.cycles.set(me.cycles.get() + me.burst.get());
    if next.is_some_and(|next| core::ptr::eq(next, me)) {
        return;
    }
    here.is_compute_bound.set(false);
    me.fs_base.set(cpu::fs_base());
    me.extended.borrow_mut().save();
    here.current.set(None);
    let to = next.map_or(here.idle_stack_pointer.get(), |next| here.adopt(next, now));
    // SAFETY: `to` was stored by `switch` or made by `thread::create`, and nobody runs
    // on that stack. Ours is safe from other processors until the lock is dropped.
    unsafe { cpu::switch(me.stack_pointer.as_ptr(), to) };
}

/// Lets others run until someone wakes the current thread, for whatever reason.
#[inline]
pub fn block() {
    thread::current().state.set(State::Blocked);
    link::poll();
    switch();
}

/// Gives the others in this processor's queue their turn, and says whether there were any.
pub fn yield_turn() -> bool {
    poller::look();
    link::poll();
    timer::expire();
    let queue = &this_vproc().queue;
    let others = !queue.borrow().is_empty();
    if others {
        queue.borrow_mut().push_back(thread::current());
        switch();
    }
    others
}

/// Leaves the current thread for good.
pub fn exit() -> ! {
    thread::current().state.set(State::Ended);
    switch();
    unreachable!("an ended thread ran")
}

/// The timer has ticked while the current thread ran.
#[cold]
pub fn tick() {
    let here = this_vproc();
    here.ticks.set(here.ticks.get() + 1);
    let me = thread::current();
    me.cycles_at_tick.set(me.cycles.get() + here.burst());
    let had_turn = here.burst() > TURN;
    here.is_compute_bound.set(had_turn);
    sys::apply_credentials();
    poller::look();
    link::poll();
    timer::expire();
    timer::expire_cpu_timers();
    rebalance(here);
    if had_turn {
        idle::wake_poller();
        yield_turn();
    }
}

/// Hands waiting threads to processors with less to do.
fn rebalance(here: &Vproc) {
    while let Some(other) = VPROCS.iter().min_by_key(|vproc| vproc.load()) {
        if other.load() + 1 >= here.load() {
            return;
        }
        // Threads that take turns quickly are cheaper together, unless they are many.
        let mut queue = here.queue.borrow_mut();
        let crowded = here.is_compute_bound.get() || queue.len() > 2;
        let worth = |thread: &&Thread| crowded || thread.burst.get() > LONG;
        match queue
            .iter()
            .rposition(worth)
            .and_then(|at| queue.remove(at))
        {
            Some(thread) => other.give(thread),
            None => return,
        }
    }
}

/// A thread that waits behind a long runner elsewhere.
fn steal() -> Option<&'static Thread> {
    let mut busy = VPROCS.iter().filter(|vproc| vproc.current.get().is_some());
    busy.find_map(|vproc| {
        let mut queue = vproc.queue.borrow_mut();
        (!queue.is_empty() && vproc.burst() > LONG).then(|| queue.pop_back())?
    })
}

/// A virtual processor's life, on the host thread's own stack.
pub fn run_vproc() -> ! {
    lock::acquire();
    let local = platform::local();
    let here = &VPROCS[local.index];
    local.vproc.set(Some(here));
    // Set while a wait may still spin or yield: only after work is more work likely.
    let mut idle_since = None;
    loop {
        sys::apply_credentials();
        link::poll();
        timer::expire();
        let own = here.queue.borrow_mut().pop_front();
        if let Some(thread) = own.or_else(steal) {
            let to = here.adopt(thread, platform::cycles());
            // SAFETY: `adopt` gave the stack of a thread from a queue, on which nobody runs.
            unsafe { cpu::switch(here.idle_stack_pointer.as_ptr(), to) };
            idle_since = Some(super::time::now());
        } else if !idle_since.is_some_and(|since| here.idle.poll_briefly(since)) {
            idle_since = None;
            idle::sleep(here);
        }
    }
}
