//! Threads for calls that can wait, and the way back for all replies.
//!
//! A cancelled call is interrupted with a signal. One that arrives just before
//! the system call is lost, so the delegate sends more until the call has ended.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use limen_protocol::call::{RawReply, RawRequest};
use limen_protocol::layout::{Region, SLOTS};
use limen_protocol::queue::Producer;
use limen_protocol::reply::Encoded;
use rustix::io::Errno;

use super::Process;
use super::handle::Handle;

use crate::fault::{Fault, Result, corrupt, fail};
use crate::sys::{self, lock, word};

pub const INTERRUPT: i32 = libc::SIGURG;
const STACK: usize = 256 << 10;
/// How long a worker waits for its next call.
const IDLE: Duration = Duration::from_secs(5);

/// A call that is with the workers.
#[derive(Default)]
struct Pending {
    /// The thread that makes it, once one does.
    thread: Option<i32>,
    cancelled: bool,
}

/// What belongs to one queue of requests.
pub struct ReplyQueue {
    replies: Mutex<Producer<'static>>,
    /// By slot. A worker stays alive while its thread is named here.
    pending: Mutex<HashMap<u32, Pending>>,
}

impl ReplyQueue {
    pub fn new(region: Region, index: usize) -> Self {
        Self {
            replies: Mutex::new(Producer::new(region.replies(index))),
            pending: Mutex::default(),
        }
    }

    #[inline]
    pub fn reply(&self, slot: u32, outcome: Result<Encoded>) -> Result<()> {
        let (result, extra) = match outcome {
            Ok((result, extra)) => (result as i64, extra),
            Err(Fault::Errno(error)) => (-i64::from(error.raw_os_error()), [0; 4]),
            Err(fatal) => return Err(fatal),
        };
        if lock(&self.replies).push(
            &RawReply {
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
        let mut pending = lock(&self.pending);
        pending
            .get_mut(&slot)
            .map(|call| call.cancelled = true)
            .is_some()
    }

    /// Interrupts the cancelled calls. False if none is left.
    pub fn interrupt(&self) -> bool {
        let pending = lock(&self.pending);
        let cancelled = || pending.values().filter(|call| call.cancelled);
        for thread in cancelled().filter_map(|call| call.thread) {
            let args = [std::process::id().into(), word(thread), word(INTERRUPT)];
            // SAFETY: it takes no pointer, and the signal's handler does nothing.
            _ = unsafe { sys::call(libc::SYS_tgkill, args) };
        }
        cancelled().next().is_some()
    }

    /// False if the call is cancelled.
    pub fn assign(&self, slot: u32, thread: i32) -> bool {
        lock(&self.pending).get_mut(&slot).is_some_and(|call| {
            call.thread = Some(thread);
            !call.cancelled
        })
    }
}

pub struct Job {
    pub queue: usize,
    pub request: RawRequest,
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

    /// Gives a job to a worker, which will reply. A new worker runs `work`.
    pub fn submit(&self, process: &Arc<Process>, job: Job, work: fn(&Process)) -> Result<()> {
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
        let mut pending = lock(&process.queues[job.queue].pending);
        if pending.contains_key(&slot) {
            return corrupt("a free slot", slot);
        }
        pending.insert(slot, Pending::default());
        pool.jobs.push_back(job);
        drop((pending, pool));
        self.work.notify_one();
        Ok(())
    }

    /// Call before replying, upon which the slot and a worker are needed again.
    pub fn finish(&self, queue: &ReplyQueue, slot: u32) {
        lock(&queue.pending).remove(&slot);
        lock(&self.pool).idle += 1;
    }

    /// The calling worker's next job, or `None` if it is to end.
    pub fn next(&self) -> Option<Job> {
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
