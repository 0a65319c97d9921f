//! Threads for calls that can wait, and the way back for all replies.
//!
//! A cancelled call is interrupted with a signal. One that arrives just before
//! the system call is lost, so the delegate sends more until the call has ended.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use limen_protocol::call::{Reply, Request};
use limen_protocol::layout::{Region, SLOTS};
use limen_protocol::queue::Producer;
use rustix::io::Errno;

use super::Process;
use super::handle::Handle;
use crate::calls::{Answer, Call};
use crate::fault::{Fault, Result, corrupt, fail};
use crate::sys::{self, lock, word};

const INTERRUPT: i32 = libc::SIGURG;
const STACK: usize = 256 << 10;
/// How long a worker waits for its next call.
const IDLE: Duration = Duration::from_secs(5);

/// A call that is with the workers.
#[derive(Default)]
struct Flight {
    /// The thread that makes it, once one does.
    thread: Option<i32>,
    cancelled: bool,
}

/// What belongs to one queue of requests.
pub struct Lane {
    replies: Mutex<Producer<'static>>,
    /// By slot. A worker stays alive while its thread is named here.
    flights: Mutex<HashMap<u32, Flight>>,
}

impl Lane {
    pub fn new(region: Region, index: usize) -> Self {
        Self {
            replies: Mutex::new(Producer::new(region.replies(index))),
            flights: Mutex::default(),
        }
    }

    #[inline]
    pub fn reply(&self, slot: u32, outcome: Result<Answer>) -> Result<()> {
        let (result, extra) = match outcome {
            Ok(answer) => (answer.value as i64, answer.extra),
            Err(Fault::Errno(error)) => (-i64::from(error.raw_os_error()), [0; 4]),
            Err(fatal) => return Err(fatal),
        };
        if lock(&self.replies).push(
            &Reply {
                slot,
                result,
                extra,
            }
            .encode(),
        )? {
            return Ok(());
        }
        corrupt("the slot of a request while all replies are unread", slot)
    }

    /// True if the slot's call is still under way.
    pub fn cancel(&self, slot: u32) -> bool {
        let mut flights = lock(&self.flights);
        flights
            .get_mut(&slot)
            .map(|flight| flight.cancelled = true)
            .is_some()
    }

    /// Interrupts the cancelled calls. False if none is left.
    pub fn interrupt(&self) -> bool {
        let flights = lock(&self.flights);
        let cancelled = || flights.values().filter(|flight| flight.cancelled);
        for thread in cancelled().filter_map(|flight| flight.thread) {
            let args = [std::process::id().into(), word(thread), word(INTERRUPT)];
            // SAFETY: it takes no pointer, and the signal's handler does nothing.
            _ = unsafe { sys::call(libc::SYS_tgkill, args) };
        }
        cancelled().next().is_some()
    }

    /// False if the call is cancelled.
    fn board(&self, slot: u32, thread: i32) -> bool {
        lock(&self.flights).get_mut(&slot).is_some_and(|flight| {
            flight.thread = Some(thread);
            !flight.cancelled
        })
    }
}

pub struct Job {
    pub lane: usize,
    pub request: Request,
    /// What the request's handle was when it came.
    pub handle: Option<Arc<Handle>>,
}

#[derive(Default)]
struct Pool {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

/// There is a thread for each job, so that none waits behind another.
pub struct Workers {
    pool: Mutex<Pool>,
    work: Condvar,
}

impl Workers {
    pub fn new() -> io::Result<Self> {
        extern "C" fn do_nothing(_: i32) {}
        // SAFETY: zeroes are an empty mask and no flags, so no call is restarted.
        // The handler is safe at any point.
        let failed = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = do_nothing as *const () as usize;
            libc::sigaction(INTERRUPT, &action, ptr::null_mut()) != 0
        };
        if failed {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            pool: Mutex::default(),
            work: Condvar::new(),
        })
    }

    /// Gives a job to a worker, which will reply.
    pub fn submit(&self, process: &Arc<Process>, job: Job) -> Result<()> {
        let mut pool = lock(&self.pool);
        if pool.jobs.len() >= pool.idle {
            let process = Arc::clone(process);
            let thread = thread::Builder::new()
                .name("worker".into())
                .stack_size(STACK);
            if pool.threads > SLOTS as usize || thread.spawn(move || work(&process)).is_err() {
                return fail(Errno::NOMEM);
            }
            pool.threads += 1;
            pool.idle += 1;
        }
        let slot = job.request.slot;
        let mut flights = lock(&process.lanes[job.lane].flights);
        if flights.contains_key(&slot) {
            return corrupt("a free slot", slot);
        }
        flights.insert(slot, Flight::default());
        pool.jobs.push_back(job);
        drop((flights, pool));
        self.work.notify_one();
        Ok(())
    }

    fn next(&self) -> Option<Job> {
        let waited = self
            .work
            .wait_timeout_while(lock(&self.pool), IDLE, |pool| pool.jobs.is_empty());
        let (mut pool, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let job = pool.jobs.pop_front();
        pool.idle -= 1;
        pool.threads -= usize::from(job.is_none());
        job
    }
}

fn work(process: &Process) {
    sys::mask_signals(libc::SIG_UNBLOCK, 1 << (INTERRUPT - 1));
    let thread = rustix::thread::gettid().as_raw_nonzero().get();
    while let Some(job) = process.workers.next() {
        let (lane, slot) = (&process.lanes[job.lane], job.request.slot);
        let mut call = Call::new(process, job.request, job.handle);
        call.patient = true;
        let outcome = loop {
            let goes_on = lane.board(slot, thread) && !process.is_ending();
            if !goes_on && call.is_cancellable() {
                break fail(Errno::INTR);
            }
            match call.make(None) {
                // The signal may have been meant for an earlier call.
                Err(Fault::Errno(Errno::INTR)) if call.is_cancellable() => {}
                outcome => break outcome,
            }
        };
        // All of this comes before the reply, upon which the slot and a worker are needed again.
        drop(call);
        lock(&lane.flights).remove(&slot);
        lock(&process.workers.pool).idle += 1;
        process.catch_up();
        match lane.reply(slot, outcome) {
            Ok(()) => process.ring(),
            Err(fault) => process.fail_with(fault),
        }
    }
}
