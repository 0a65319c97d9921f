//! Signals: their actions, masks and queues. [`handler`](super::handler) runs them.

use alloc::collections::VecDeque;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use limen_protocol::layout::MAX_VPROCS;
use limen_protocol::layout::Setting;
use limen_protocol::procfs::Part;
use linux_raw_sys::general::*;

use super::sched;
use super::thread::{self, Thread};
use crate::lock::Locked;
use crate::procfs::card;
use crate::user::Plain;
use crate::{Errno, Result, link, platform, sys, user};

/// The most real-time signals in one queue.
const MAX_QUEUED: usize = 1 << 16;
pub const DEFAULT: usize = 0;
pub const IGNORE: usize = 1;

pub const fn bit(signal: u32) -> u64 {
    1 << (signal - 1)
}

pub const UNBLOCKABLE: u64 = bit(SIGKILL) | bit(SIGSTOP);
pub const FAULTS: u64 =
    bit(SIGSEGV) | bit(SIGBUS) | bit(SIGILL) | bit(SIGFPE) | bit(SIGTRAP) | bit(SIGSYS);
const HARMLESS: u64 = bit(SIGCHLD) | bit(SIGCONT) | bit(SIGURG) | bit(SIGWINCH);
const STOPPING: u64 = bit(SIGSTOP) | bit(SIGTSTP) | bit(SIGTTIN) | bit(SIGTTOU);

/// The part of a `siginfo_t` that is ever used.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Info {
    pub signal: u32,
    pub errno: i32,
    pub code: i32,
    padding: u32,
    pub fields: [u64; 4],
}

// SAFETY: its integers leave no gap.
unsafe impl Plain for Info {}

impl Info {
    pub fn new(signal: u32, code: i32, fields: [u64; 2]) -> Self {
        Self {
            signal,
            code,
            fields: [fields[0], fields[1], 0, 0],
            ..Self::default()
        }
    }

    /// As sent by the program itself.
    pub fn from_self(signal: u32, code: i32) -> Self {
        let sender = limen_protocol::join(link::pid(), sys::uid());
        Self::new(signal, code, [sender, 0])
    }

    /// Stores a whole `siginfo_t`.
    pub fn store(self, to: usize) -> Result<()> {
        user::write(to, [0u64; 16])?;
        user::write(to, self)
    }
}

/// Linux's `struct sigaction`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Action {
    pub handler: usize,
    pub flags: u64,
    pub restorer: usize,
    pub mask: u64,
}

// SAFETY: its fields are all words, so it has no padding and any bits are a value.
unsafe impl Plain for Action {}

#[derive(Default)]
struct Pending {
    set: u64,
    queue: VecDeque<Info>,
}

impl Pending {
    fn add(&mut self, info: Info) -> Result<()> {
        let most = match info.code {
            // These have their place already.
            0.. | SI_TIMER => MAX_QUEUED,
            _ => MAX_QUEUED.min(sys::limits::soft(RLIMIT_SIGPENDING) as usize),
        };
        if self.set & bit(info.signal) == 0 || info.signal >= SIGRTMIN {
            if info.signal >= SIGRTMIN && self.queue.len() >= most {
                return Err(Errno::EAGAIN);
            }
            self.set |= bit(info.signal);
            self.queue.push_back(info);
        }
        Ok(())
    }

    fn take(&mut self, wanted: u64) -> Option<Info> {
        let signal = (self.set & wanted).trailing_zeros() + 1;
        let at = self.queue.iter().position(|info| info.signal == signal)?;
        let info = self.queue.remove(at);
        if !self.queue.range(at..).any(|info| info.signal == signal) {
            self.set &= !bit(signal);
        }
        info
    }

    fn discard(&mut self, signals: u64) {
        self.set &= !signals;
        self.queue.retain(|info| bit(info.signal) & signals == 0);
    }
}

#[derive(Default)]
pub struct PerThread {
    pub blocked: u64,
    /// The mask to go back to after a call that waited with another.
    pub saved: Option<u64>,
    /// What it waits for in `sigtimedwait`.
    pub awaited: u64,
    /// The alternate stack's start, flags and size.
    pub stack: [usize; 3],
    pending: Pending,
}

impl PerThread {
    pub fn new(blocked: u64) -> Self {
        Self {
            blocked: blocked & !UNBLOCKABLE,
            ..Self::default()
        }
    }

    fn accepts(&self, signals: u64) -> bool {
        (!self.blocked | self.awaited) & signals != 0
    }
}

static ACTIONS: Locked<[Action; 64]> = Locked::new(
    [Action {
        handler: DEFAULT,
        flags: 0,
        restorer: 0,
        mask: 0,
    }; 64],
);

/// What was sent to the process, for any thread to take.
static SHARED: Locked<Pending> = Locked::new(Pending {
    set: 0,
    queue: VecDeque::new(),
});

/// Where a thread's blocked and pending signals are, for its record in the card.
pub fn extents_of(thread: &Thread) -> [[usize; 2]; 2] {
    let signals = thread.signals.borrow();
    [&signals.blocked, &signals.pending.set].map(|mask| card::extent(mask))
}

pub fn init() {
    let shared = card::extent(&SHARED.borrow().set);
    card::add(Part::Signals, &[shared, card::extent(ACTIONS.as_ptr())]);
    for index in limen_protocol::bitmap::ones(link::setting(Setting::Ignored) & !UNBLOCKABLE) {
        ACTIONS.borrow_mut()[index as usize].handler = IGNORE;
    }
}

pub fn action(signal: u32) -> Action {
    ACTIONS.borrow()[signal as usize - 1]
}

fn is_ignored(signal: u32) -> bool {
    let handler = action(signal).handler;
    handler == IGNORE || (handler == DEFAULT && bit(signal) & HARMLESS != 0)
}

/// Whether its default action is to end the program, and the program does not ignore it.
#[allow(dead_code, reason = "only an enclave asks")]
pub fn can_end_program(signal: u32) -> bool {
    bit(signal) & (HARMLESS | STOPPING) == 0 && !is_ignored(signal)
}

fn discard(signals: u64) {
    SHARED.borrow_mut().discard(signals);
    thread::find_by(|thread| {
        thread.signals.borrow_mut().pending.discard(signals);
        false
    });
}

pub fn set_action(signal: u32, action: Action) {
    ACTIONS.borrow_mut()[signal as usize - 1] = action;
    if is_ignored(signal) {
        discard(bit(signal));
    }
}

/// Ends the program as a signal does.
pub fn die(signal: u32) -> ! {
    thread::all()
        .into_iter()
        .for_each(super::robust::abandon_all);
    sys::processes::settle();
    platform::die(signal)
}

/// By processor: its next call must take the lock, under which it may find a signal.
static WAS_SENT: [AtomicBool; MAX_VPROCS] = [const { AtomicBool::new(false) }; MAX_VPROCS];

#[inline]
pub fn was_sent() -> bool {
    WAS_SENT[platform::vproc_index()].load(Relaxed)
}

/// Call with the lock, before looking for signals.
#[inline]
pub fn forget_sent() {
    // A needless store would take the cache line from the other processors.
    if was_sent() {
        WAS_SENT[platform::vproc_index()].store(false, Relaxed);
    }
}

/// Sends a signal to a thread, or else to the process.
pub fn send(info: Info, to: Option<&'static Thread>) -> Result<()> {
    let (signal, set) = (info.signal, bit(info.signal));
    crate::files::input::note_news();
    if signal == SIGCONT {
        discard(STOPPING);
    }
    let accepts = |thread: &Thread| thread.signals.borrow().accepts(set);
    let taker = match to {
        Some(thread) => Some(thread).filter(|thread| accepts(thread)),
        None => thread::find_by(accepts),
    };
    if taker.is_some_and(|thread| thread.signals.borrow().blocked & set == 0) {
        if is_ignored(signal) {
            return Ok(());
        }
        // At once, since the taker may be in a wait that no signal ends.
        if action(signal).handler == DEFAULT
            && set & STOPPING == 0
            && !sys::coredump::is_wanted(signal)
        {
            die(signal);
        }
    }
    match to {
        Some(thread) => thread.signals.borrow_mut().pending.add(info)?,
        None => SHARED.borrow_mut().add(info)?,
    }
    crate::files::signalfd::notify();
    // One that runs on another processor notices at its next call or tick.
    if thread::count() > 1 {
        WAS_SENT[..link::settings().vprocs]
            .iter()
            .for_each(|it| it.store(true, Relaxed));
    }
    taker.into_iter().for_each(sched::wake);
    Ok(())
}

/// A signal of which only the number is known. The host cannot forge an exception, or one
/// of the signals that C libraries send between threads.
pub fn from_host(signal: u32) {
    if !platform::admits_signal(signal) {
        return;
    }
    if signal == SIGCHLD {
        sys::processes::note_change();
    }
    if bit(signal) & (FAULTS | bit(32) | bit(33)) == 0 {
        let _ = send(Info::new(signal, SI_USER as i32, [0, 0]), None);
    } else if action(signal).handler != IGNORE {
        die(signal);
    }
}

/// A signal that the host's kernel has delivered. It is never an exception's.
pub fn from_kernel(mut info: Info) {
    if info.signal == SIGCHLD {
        sys::processes::note_change();
        let action = action(SIGCHLD);
        let is_stop = (CLD_TRAPPED..=CLD_CONTINUED).contains(&(info.code as u32));
        if action.handler == IGNORE || (is_stop && action.flags & u64::from(SA_NOCLDSTOP) != 0) {
            return;
        }
    }
    if info.code <= 0 || info.signal == SIGCHLD {
        let (sender, user) = limen_protocol::split(info.fields[0]);
        info.fields[0] = limen_protocol::join(link::shown_pid(sender), user);
    }
    sys::notices::rename_descriptor(&mut info);
    // Another process's `tgkill` has the thread in place of a value.
    let tid = if info.code == SI_TKILL {
        core::mem::take(&mut info.fields[1])
    } else {
        0
    };
    let _ = send(info, thread::find(tid as u32));
}

/// Has a thread end as soon as it can. No other `SIGKILL` is ever queued.
pub fn kill_thread(thread: &'static Thread) {
    let _ = thread
        .signals
        .borrow_mut()
        .pending
        .add(Info::new(SIGKILL, 0, [0, 0]));
    sched::wake(thread);
}

pub fn must_exit() -> bool {
    pending() & bit(SIGKILL) != 0
}

pub fn after_fork() {
    SHARED.take();
    thread::current().signals.borrow_mut().pending = Pending::default();
}

pub fn after_exec() {
    for action in ACTIONS.borrow_mut().iter_mut() {
        let handler = if action.handler == IGNORE {
            IGNORE
        } else {
            DEFAULT
        };
        *action = Action {
            handler,
            ..Action::default()
        };
    }
    thread::current().signals.borrow_mut().stack = [0; 3];
}

/// A timer's signal, which is queued once only. Gives the overrun that it now stands for.
pub fn from_timer(mut info: Info, to: Option<&'static Thread>, missed: u64) -> u64 {
    let overrun = |info: &mut Info, more: u64| {
        let total = ((info.fields[0] >> 32) + more).min(i32::MAX as u64);
        info.fields[0] = limen_protocol::join(info.fields[0] as u32, total as u32);
        total
    };
    if info.code == SI_TIMER {
        let same =
            |it: &&mut Info| it.code == SI_TIMER && it.fields[0] as u32 == info.fields[0] as u32;
        let add =
            |pending: &mut Pending| Some(overrun(pending.queue.iter_mut().find(same)?, missed + 1));
        let queued = match to {
            Some(thread) => add(&mut thread.signals.borrow_mut().pending),
            None => add(&mut SHARED.borrow_mut()),
        };
        if let Some(total) = queued {
            return total;
        }
        overrun(&mut info, missed);
    }
    let _ = send(info, to);
    missed
}

/// The signals that wait for the current thread, blocked or not.
#[inline]
pub fn pending() -> u64 {
    thread::current().signals.borrow().pending.set | SHARED.borrow().set
}

#[inline]
pub fn blocked() -> u64 {
    thread::current().signals.borrow().blocked
}

/// Whether the current thread has a signal to act on.
#[inline]
pub fn is_due() -> bool {
    pending() & !blocked() != 0
}

/// Takes one of the current thread's signals off its queue.
pub fn take(wanted: u64) -> Option<Info> {
    let own = thread::current().signals.borrow_mut().pending.take(wanted);
    own.or_else(|| SHARED.borrow_mut().take(wanted))
}

/// Acts on the due signals that have no handler, and says whether others are left.
pub fn take_defaults() -> bool {
    loop {
        if must_exit() {
            return true;
        }
        let due = limen_protocol::bitmap::ones(pending() & !blocked());
        let Some(signal) = due
            .map(|index| index + 1)
            // A core file is written where a handler would run.
            .find(|&it| {
                is_ignored(it) || (action(it).handler == DEFAULT && !sys::coredump::is_wanted(it))
            })
        else {
            return is_due();
        };
        take(bit(signal));
        if is_ignored(signal) {
            continue;
        }
        if bit(signal) & STOPPING == 0 {
            die(signal);
        }
        platform::stop(signal);
    }
}

/// Finds other takers for the process's signals, after a thread has blocked them or ended.
pub fn pass_on() {
    for index in limen_protocol::bitmap::ones(SHARED.borrow().set) {
        let taker = thread::find_by(|thread| thread.signals.borrow().accepts(1 << index));
        taker.into_iter().for_each(sched::wake);
    }
}

pub fn set_blocked(signals: u64) {
    thread::current().signals.borrow_mut().blocked = signals & !UNBLOCKABLE;
    pass_on();
}

/// Runs a wait under the mask at `mask`, if that is not NULL. A handler that
/// interrupts the wait still runs under that mask.
pub fn with_mask(mask: usize, size: usize, wait: impl FnOnce() -> Result) -> Result {
    if mask == 0 {
        return wait();
    }
    if size != 8 {
        return Err(Errno::EINVAL);
    }
    let old = blocked();
    set_blocked(user::read(mask)?);
    let result = wait();
    if result == Err(Errno::EINTR) {
        thread::current().signals.borrow_mut().saved = Some(old);
    } else {
        set_blocked(old);
    }
    result
}
