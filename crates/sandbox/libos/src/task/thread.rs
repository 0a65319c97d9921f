//! A thread of the program, with a kernel stack of its own.
//!
//! A thread's memory is reused but never freed. So a stale reference is
//! harmless: at worst it wakes a stranger, and every wait checks why it woke.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::PROT_NONE;

use super::attributes::Attributes;
use super::wait::{Queue, Turns};
use super::{futex, robust, sched, signal};
use crate::cpu::{Extended, Frame, SWITCH_WORDS};
use crate::lock::Locked;
use crate::procfs::card;
use crate::runtime::{OWN_FAILURE, fatal};
use crate::{Errno, PAGE, Result, link, platform};

/// Further threads are numbered from above Linux's largest process id.
pub const FIRST_TID: u32 = (1 << 22) + 1;
/// A futex word has 30 bits for its owner.
const LAST_TID: u32 = (1 << 30) - 1;
const STACK: usize = 64 << 10;

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Running, or in a queue.
    Runnable,
    Blocked,
    Ended,
}

pub struct Thread {
    pub tid: Cell<u32>,
    pub state: Cell<State>,
    pub frame: *mut Frame,
    /// These three hold the thread's place while it does not run.
    pub stack_pointer: Cell<usize>,
    pub fs_base: Cell<usize>,
    pub extended: RefCell<Extended>,
    /// Cycles that it ran, in all and the last time.
    pub cycles: Cell<u64>,
    pub burst: Cell<u64>,
    /// Its cycles in all at the last tick, for /proc: it may run for long with no switch.
    pub cycles_at_tick: Cell<u64>,
    /// What its CPU clock last showed.
    pub time_shown: Cell<u64>,
    /// How much of its running is known to have been the host's time instead.
    pub time_lost: Cell<u64>,
    /// How often a [`Queue`](super::wait::Queue) has woken it.
    pub notices: Cell<u64>,
    /// Where it last waited for its turn, until it was given that.
    pub awaited_turn: Cell<*const Turns>,
    pub futex: futex::Waiter,
    pub signals: RefCell<signal::PerThread>,
    pub name: Cell<[u8; 16]>,
    pub attributes: RefCell<Attributes>,
    /// The last rewrite that a fault of this thread was blamed on.
    pub rewrites_seen: Cell<u64>,
}

struct Threads {
    live: BTreeMap<u32, &'static Thread>,
    spare: Vec<&'static Thread>,
    /// Each process starts elsewhere, as a lock in shared memory knows its owner by this.
    next_tid: u32,
    /// The first thread's exit status, which becomes the process's.
    status: i32,
}

static THREADS: Locked<Threads> = Locked::new(Threads {
    live: BTreeMap::new(),
    spare: Vec::new(),
    next_tid: FIRST_TID,
    status: 0,
});

/// Woken when a thread ends.
static ENDED: Locked<Queue> = Locked::new(Queue::new());

#[inline]
pub fn current() -> &'static Thread {
    sched::this_vproc().current.get().expect("no thread runs")
}

pub fn find(tid: u32) -> Option<&'static Thread> {
    THREADS.borrow().live.get(&tid).copied()
}

/// The first thread that `wanted` is true of.
pub fn find_by(mut wanted: impl FnMut(&Thread) -> bool) -> Option<&'static Thread> {
    let threads = THREADS.borrow();
    threads.live.values().copied().find(|thread| wanted(thread))
}

pub fn count() -> usize {
    THREADS.borrow().live.len()
}

fn allocate() -> Result<&'static Thread> {
    if let Some(thread) = THREADS.borrow_mut().spare.pop() {
        return Ok(thread);
    }
    let stack = platform::map_private(STACK).map_err(|_| Errno::EAGAIN)?;
    if platform::protect(stack, PAGE, PROT_NONE).is_err() {
        platform::unmap(stack, STACK)?;
        return Err(Errno::EAGAIN);
    }
    let thread = Box::leak(Box::new(Thread {
        tid: Cell::new(0),
        state: Cell::new(State::Ended),
        frame: (stack + STACK - size_of::<Frame>()) as *mut Frame,
        stack_pointer: Cell::new(0),
        fs_base: Cell::new(0),
        extended: RefCell::new(Extended::initial()),
        cycles: Cell::new(0),
        burst: Cell::new(0),
        cycles_at_tick: Cell::new(0),
        time_shown: Cell::new(0),
        time_lost: Cell::new(0),
        notices: Cell::new(0),
        awaited_turn: Cell::new(core::ptr::null()),
        futex: futex::Waiter::default(),
        signals: RefCell::default(),
        name: Cell::default(),
        attributes: RefCell::default(),
        rewrites_seen: Cell::new(0),
    }));
    card::add_thread(thread);
    Ok(thread)
}

/// A blocked thread that will return to the program with `frame` once it is woken.
pub fn create(frame: &Frame, blocked_signals: u64) -> Result<&'static Thread> {
    let thread = allocate()?;
    let mut threads = THREADS.borrow_mut();
    let mut tid = link::pid();
    while !threads.live.is_empty() && (tid < FIRST_TID || threads.live.contains_key(&tid)) {
        tid = threads.next_tid;
        threads.next_tid = if tid == LAST_TID { FIRST_TID } else { tid + 1 };
    }
    threads.live.insert(tid, thread);
    // SAFETY: the stack is unused, and holds the frame and what `switch` takes below it.
    unsafe {
        thread.frame.write(*frame);
        let words = thread.frame.cast::<usize>();
        words.sub(1).write(platform::first_resume());
        thread.stack_pointer.set(words.sub(SWITCH_WORDS) as usize);
    }
    thread.tid.set(tid);
    thread.state.set(State::Blocked);
    thread.cycles.set(0);
    thread.cycles_at_tick.set(0);
    thread.time_shown.set(0);
    thread.time_lost.set(0);
    // Until it shows otherwise, a new thread is worth a processor of its own.
    thread.burst.set(u64::MAX);
    thread
        .signals
        .replace(signal::PerThread::new(blocked_signals));
    Ok(thread)
}

fn first_tid() -> u32 {
    FIRST_TID + (link::pid() << 8) % (LAST_TID - FIRST_TID)
}

pub fn all() -> Vec<&'static Thread> {
    THREADS.borrow().live.values().copied().collect()
}

/// In a child: forgets the other threads, with whatever their stacks hold.
pub fn after_fork() {
    let (me, threads) = (current(), &mut *THREADS.borrow_mut());
    for thread in core::mem::take(&mut threads.live).into_values() {
        if !core::ptr::eq(thread, me) {
            thread.state.set(State::Ended);
            thread.futex.reset();
            threads.spare.push(thread);
        }
    }
    me.futex.reset();
    me.attributes.replace_with(|it| it.inherited());
    me.cycles.set(0);
    me.cycles_at_tick.set(0);
    me.time_shown.set(0);
    me.time_lost.set(0);
    super::time::CPU_TIME_GIVEN.replace(0);
}

/// Gives the only thread the process's id.
pub fn become_leader() {
    let (me, mut threads) = (current(), THREADS.borrow_mut());
    me.tid.set(link::pid());
    (threads.live, threads.next_tid) = ([(link::pid(), me)].into(), first_tid());
    card::set_current(true);
}

/// Has the other threads end, and waits for them. Fails if another has been quicker.
pub fn end_others() -> Result<()> {
    if signal::must_exit() {
        return Err(Errno::EINTR);
    }
    while count() > 1 {
        all()
            .into_iter()
            .filter(|it| !core::ptr::eq(*it, current()))
            .for_each(signal::kill_thread);
        ENDED.borrow().join();
        sched::block();
    }
    Ok(())
}

pub fn spawn_first() {
    THREADS.borrow_mut().next_tid = first_tid();
    let blocked = link::setting(limen_protocol::layout::Setting::Blocked);
    match create(&Frame::default(), blocked) {
        Ok(thread) => sched::start_first(thread),
        Err(_) => fatal(OWN_FAILURE, format_args!("no memory for the first thread")),
    }
}

/// Ends the current thread, and with the last one the program.
pub fn exit(status: i32) -> ! {
    let me = current();
    robust::leave(me);
    let mut threads = THREADS.borrow_mut();
    if me.tid.get() == link::pid() {
        threads.status = status;
    }
    threads.live.remove(&me.tid.get());
    if threads.live.is_empty() {
        crate::sys::processes::end(threads.status);
    }
    // Nobody can take the stack before we are off it: the lock is ours until then.
    threads.spare.push(me);
    drop(threads);
    signal::pass_on();
    ENDED.borrow().wake();
    sched::exit()
}
