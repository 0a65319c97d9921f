//! The delegate's threads. This file has the loop of those that take requests.

mod lifecycle;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::{hint, mem, thread};

use limen_protocol::backoff::{Backoff, Step};
use limen_protocol::call::RawRequest;
use limen_protocol::layout::Setting;
use limen_protocol::queue::Consumer;
use limen_protocol::reply::Reply;
use limen_protocol::request::{Fork, Op, Request};
use limen_protocol::wakeup::ASLEEP;
use rustix::event::Timespec;

use crate::calls::Call;
use crate::delegate::Process;
use crate::delegate::buffers::ThreadState;
use crate::delegate::fork::Side;
use crate::delegate::workers::Job;
use crate::fault::{Fault, Result};
use crate::say::cause;
use crate::sys::{self, lock, now};
pub use lifecycle::{live, say_exit_message};

/// Requests to serve before waking the library OS and looking elsewhere.
const BURST: usize = 32;
/// Looks at shared memory between two looks at the clock.
const SPINS: usize = 32;
/// Busy turns between two looks at the clock.
const TURNS: u32 = 8;
/// Nanoseconds between two harvests while busy or spinning.
const HARVEST_EVERY: u64 = 8_000;
/// Nanoseconds between two looks for the sandbox's end, while nothing else finds it.
const INBOX_EVERY: u64 = 1_000_000;
/// Nanoseconds between two signals to a cancelled call.
const INTERRUPT_EVERY: u32 = 1_000_000;

struct Server<'a> {
    process: &'a Arc<Process>,
    index: usize,
    requests: Consumer<'static>,
    state: ThreadState,
    backoff: Backoff,
    harvested: u64,
    /// While cancelled calls are under way: when they were last interrupted.
    interrupted: Option<u64>,
    inbox_read: u64,
    /// Set in a child, whose loop this is not.
    child: Option<Arc<Process>>,
}

/// Runs delegate 0, which starts the others. Returns when all output is with the host.
/// After a fork it also returns in the child, with the process to serve there.
fn serve(process: &Arc<Process>, backoff: &mut Backoff) -> Option<Arc<Process>> {
    for index in 1..process.queues.len() {
        let (shared, mut backoff) = (Arc::clone(process), *backoff);
        let thread = thread::Builder::new().name(format!("delegate-{index}"));
        if let Err(error) = thread.spawn(move || run(&shared, index, &mut backoff)) {
            process.fail(format!("cannot start a delegate thread: {}", cause(error)));
        }
    }
    if let Some(child) = run(process, 0, backoff) {
        return Some(child);
    }
    // After a failure the sandbox is being killed, and may still write.
    if !process.is_ending() {
        process.read_inbox();
    }
    while !process.is_ending() {
        _ = process.poller.sleep(&mut Vec::new(), None);
        process.read_inbox();
    }
    if let Err(fault) = lock(&process.buffers).finish(process) {
        process.fail_with(fault);
    }
    None
}

fn run(process: &Arc<Process>, index: usize, backoff: &mut Backoff) -> Option<Arc<Process>> {
    let (engine, events) = (process.run.engine.start(), Vec::new());
    let mut server = Server {
        process,
        index,
        requests: Consumer::new(process.region.requests(index)),
        state: ThreadState { engine, events },
        backoff: *backoff,
        harvested: 0,
        interrupted: None,
        inbox_read: now(),
        child: None,
    };
    if let Err(fault) = server.run() {
        process.fail_with(fault);
    }
    *backoff = server.backoff;
    server.child.take().inspect(|_| mem::forget(server))
}

impl Server<'_> {
    fn run(&mut self) -> Result<()> {
        let mut turns = 0u32;
        while !self.process.is_ending() {
            if !self.turn()? {
                self.wait()?;
                continue;
            }
            if self.child.is_some() {
                break;
            }
            self.process.wake_libos();
            turns = turns.wrapping_add(1);
            if turns % TURNS == 0 && (self.index == 0 || self.interrupted.is_some()) {
                self.run_periodic(now())?;
            }
        }
        Ok(())
    }

    #[inline]
    fn watches(&self) -> bool {
        self.index == 0 && self.process.poller.is_watching()
    }

    #[inline]
    fn log_is_behind(&self) -> bool {
        // The first pairs with the writer's release, the second with the end of a round.
        self.process.region.log().tail.load(Acquire) != self.process.drained.load(Acquire)
    }

    #[inline]
    fn round_is_due(&self) -> bool {
        self.index == 0
            && (!self.state.events.is_empty()
                || self.log_is_behind()
                || self.process.region.room().is_raised())
    }

    #[inline]
    fn has_work(&self) -> bool {
        self.requests.is_ready() || self.round_is_due() || self.process.is_ending()
    }

    /// Does what there is to do now. False if there was nothing.
    #[inline]
    fn turn(&mut self) -> Result<bool> {
        let mut served = 0;
        while served < BURST {
            let Some(message) = self.requests.pop() else {
                break;
            };
            self.answer(RawRequest::decode(message)?)?;
            if self.child.is_some() {
                return Ok(true);
            }
            served += 1;
        }
        if !self.round_is_due() {
            return Ok(served > 0);
        }
        if served > 0 {
            self.process.wake_libos();
        }
        self.round()?;
        Ok(true)
    }

    fn round(&mut self) -> Result<()> {
        lock(&self.process.buffers).round(self.process, &mut self.state)
    }

    #[inline]
    fn answer(&mut self, request: RawRequest) -> Result<()> {
        let process = self.process;
        let queue = &process.queues[self.index];
        if request.op == Op::Cancel {
            if queue.cancel(request.slot) {
                self.interrupt(now());
            }
            return Ok(());
        }
        if request.op != Op::Sync && self.log_is_behind() {
            self.round()?;
        }
        if request.op == Op::Fork && self.index == 0 {
            let outcome = match process.fork(request.slot, Fork::decode(request.args)) {
                Ok(Side::Child(child)) => {
                    self.child = Some(child);
                    return Ok(());
                }
                Ok(Side::Parent) => Ok(().encode()),
                Err(fault) => Err(fault),
            };
            return queue.reply(request.slot, outcome);
        }
        process.take_loans()?;
        let mut call = Call::new(process, request, process.handles.get(request.handle));
        call.state = Some(&mut self.state);
        let mut outcome = call.dispatch();
        if matches!(outcome, Err(Fault::Blocks)) {
            let (queue, handle) = (self.index, call.handle.take());
            match process.workers.submit(
                process,
                Job {
                    queue,
                    request,
                    handle,
                },
                worker::work,
            ) {
                Ok(()) => return Ok(()),
                Err(fault) => outcome = Err(fault),
            }
        }
        drop(call);
        process.handles.end_loans(request.slot);
        queue.reply(request.slot, outcome)
    }

    fn interrupt(&mut self, now: u64) {
        self.interrupted = self.process.queues[self.index].interrupt().then_some(now);
    }

    /// What is done by the clock.
    fn run_periodic(&mut self, now: u64) -> Result<()> {
        if self.index == 0 {
            self.process.region.time().store(now, Relaxed);
        }
        if self
            .interrupted
            .is_some_and(|last| now - last >= INTERRUPT_EVERY.into())
        {
            self.interrupt(now);
        }
        if self.index == 0 && now - self.inbox_read >= INBOX_EVERY {
            self.inbox_read = now;
            self.process.read_inbox();
        }
        if now - self.harvested >= HARVEST_EVERY {
            self.harvest(now)?;
        }
        Ok(())
    }

    fn harvest(&mut self, now: u64) -> Result<()> {
        if !self.watches() {
            return Ok(());
        }
        self.harvested = now;
        if self.process.queues.len() == 1 {
            return Ok(self.process.poller.harvest(&mut self.state.events)?);
        }
        // Another delegate's `Sync` must not pass events that are harvested but not raised.
        let mut buffers = lock(&self.process.buffers);
        self.process.poller.harvest(&mut self.state.events)?;
        if !self.state.events.is_empty() {
            buffers.round(self.process, &mut self.state)?;
            self.process.wake_libos();
        }
        Ok(())
    }

    #[inline]
    fn spin(&self) -> bool {
        (0..SPINS).any(|_| {
            let found = self.has_work();
            if !found {
                hint::spin_loop();
            }
            found
        })
    }

    /// Returns when there may be work.
    fn wait(&mut self) -> Result<()> {
        let setting = self.process.region.setting(Setting::OwnSchedGroup);
        self.backoff.has_own_sched_group = setting.load(Relaxed) != 0;
        if self.backoff.spins() && self.spin() {
            return Ok(());
        }
        let since = now();
        let mut time = since;
        loop {
            match self.backoff.step(since, time) {
                Step::Spin => {
                    self.run_periodic(time)?;
                    if self.spin() {
                        return Ok(());
                    }
                    time = now();
                }
                Step::Yield => {
                    thread::yield_now();
                    let before = std::mem::replace(&mut time, now());
                    self.backoff.yielded(before, time);
                    if self.requests.is_ready() {
                        return Ok(());
                    }
                    // Whoever ran meanwhile may have sent something.
                    self.run_periodic(time)?;
                    if self.has_work() {
                        return Ok(());
                    }
                    time = now();
                }
                Step::Sleep => return self.sleep(),
            }
        }
    }

    fn sleep(&mut self) -> Result<()> {
        let wakeup = self.process.region.delegate_wakeup(self.index);
        let (tv_sec, tv_nsec) = (0, INTERRUPT_EVERY.into());
        let is_timed = self.interrupted.is_some();
        let mut harvested = false;
        wakeup.prepare_to_wait();
        if self.has_work() {
            wakeup.finish_wait();
            return Ok(());
        }
        if self.index == 0 {
            let timeout = is_timed.then_some(Timespec { tv_sec, tv_nsec });
            harvested = self
                .process
                .poller
                .sleep(&mut self.state.events, timeout.as_ref())?;
        } else {
            let timeout = is_timed.then_some(libc::timespec { tv_sec, tv_nsec });
            sys::futex_wait(wakeup.0, ASLEEP, timeout.as_ref());
        }
        wakeup.finish_wait();
        let time = now();
        // The sleep would have ended for them.
        self.inbox_read = time;
        self.harvested = if harvested { time } else { 0 };
        self.run_periodic(time)
    }
}
