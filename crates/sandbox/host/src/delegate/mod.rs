//! What the delegate keeps for one of the program's processes.
//!
//! Each delegate thread takes requests from its own queue. Delegate 0 also
//! watches the host's descriptors and drains the log when nobody asks.
//!
//! Locks nest in this order: `buffers`, `handles`, then any one of the rest.

mod anycall;
pub mod buffers;
pub mod channel;
pub mod engine;
pub mod fork;
pub mod handle;
mod inbox;
mod orphans;
pub mod poller;
pub mod reuse;
pub mod spill;
mod stream;
pub mod workers;
mod write_behind;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use limen_protocol::layout::Region;

use crate::Limits;
use crate::caller::Ids;
use crate::fault::Fault;
use crate::rpc::{self, Method};
use crate::say::cause;
use crate::sys::{self, lock};
use buffers::Buffers;
use channel::Channel;
use handle::{Handle, Handles};
use inbox::Inbox;
use limen_policy::view::View;
use poller::Poller;
use workers::{ReplyQueue, Workers};

/// The most losses that the user is told of.
const MAX_LOSSES: usize = 20;

/// What the keeper and all delegates know alike.
pub struct Run {
    pub ids: Ids,
    pub delegates: usize,
    pub engine: engine::Kind,
    pub limits: Limits,
    pub vprocs: usize,
    /// Sandboxes make calls by themselves, and so get the files that they may use to the full.
    pub is_direct: bool,
    pub is_enclave: bool,
    /// The caller's /dev/tty, which no delegate could open.
    pub terminal: Option<OwnedFd>,
    /// The way to the [zygote's services](crate::zygote::service).
    pub zygote: Option<OwnedFd>,
    /// The inodes of the files that the run has from outside, unless more can come over a socket.
    /// Any other that a sandbox has open for writing is one that the policy lets it change.
    pub foreign_files: Option<Vec<(u64, u64)>>,
}

/// What a [`Process`] is made from.
pub struct Parts {
    pub run: Arc<Run>,
    pub region: Region,
    pub wake: OwnedFd,
    pub channel: Channel,
    pub inbox: Inbox,
    pub view: View,
    pub handles: Vec<Option<Handle>>,
}

/// All that the delegate keeps for one process. What the run shares is in `view.policy`.
pub struct Process {
    pub region: Region,
    pub view: View,
    pub handles: Handles,
    pub buffers: Mutex<Buffers>,
    pub poller: Poller,
    pub channel: Channel,
    pub run: Arc<Run>,
    pub inbox: Inbox,
    pub ipc: crate::ipc::Pool,
    /// Our end of the next child's channel.
    child_channel: Mutex<Option<OwnedFd>>,
    /// A value of the log's tail up to which the host has every record.
    pub drained: AtomicU64,
    pub queues: Vec<ReplyQueue>,
    pub workers: Workers,
    /// The sandbox is gone.
    ending: AtomicBool,
    failure: Mutex<Option<String>>,
    losses: Mutex<Vec<String>>,
}

impl Process {
    pub fn new(parts: Parts) -> io::Result<Arc<Self>> {
        let Parts { run, region, .. } = parts;
        let handles = parts.handles.into_iter().map(|it| it.map(Arc::new));
        let inbox = parts.inbox;
        let sources = [&inbox.signals, &inbox.sandbox];
        Ok(Arc::new(Self {
            region,
            view: parts.view,
            handles: Handles::new(region, handles.collect(), run.limits.descriptors),
            buffers: Mutex::new(Buffers::new(region)),
            poller: Poller::new(parts.wake, sources, run.delegates)?,
            channel: parts.channel,
            inbox,
            ipc: Default::default(),
            child_channel: Mutex::new(None),
            drained: AtomicU64::new(0),
            queues: (0..run.delegates)
                .map(|index| ReplyQueue::new(region, index))
                .collect(),
            run,
            workers: Workers::new()?,
            ending: AtomicBool::new(false),
            failure: Mutex::new(None),
            losses: Mutex::default(),
        }))
    }

    /// Call after publishing replies or events.
    #[inline]
    pub fn wake_libos(&self) {
        let wakeup = self.region.libos_wakeup();
        if wakeup.needs_wakeup() {
            match &self.channel.wake_sandbox {
                Some(eventfd) => _ = rustix::io::write(eventfd, &1u64.to_ne_bytes()),
                None => sys::futex_wake(wakeup.0),
            }
        }
    }

    /// Ends the process, and fails the run. The first reason is the one that the user is told.
    pub fn fail(&self, why: String) {
        lock(&self.failure).get_or_insert(why);
        _ = rpc::call(Method::Signal, &[sys::word(libc::SIGKILL)]);
    }

    pub fn fail_with(&self, fault: Fault) {
        self.fail(match fault {
            Fault::Corrupt(corrupt) => {
                format!("the sandbox has corrupted shared memory: {corrupt}")
            }
            Fault::Errno(error) | Fault::Engine(error) => {
                format!("the delegate cannot go on: {}", cause(error))
            }
            Fault::Blocks => "the delegate cannot go on: it has no worker for a call".into(),
        });
    }

    pub fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }

    /// Tells the delegates that the sandbox is gone. Delegate 0 returns when all is written.
    fn end(&self) {
        self.ending.store(true, Release);
        self.poller.wake();
        for index in 1..self.queues.len() {
            let wakeup = self.region.delegate_wakeup(index);
            _ = wakeup.needs_wakeup();
            sys::futex_wake(wakeup.0);
        }
    }

    #[inline]
    pub fn is_ending(&self) -> bool {
        // Acquire pairs with `end`: the log holds all that the sandbox ever wrote.
        self.ending.load(Acquire)
    }

    fn note_loss(&self, message: String) {
        let mut losses = lock(&self.losses);
        if losses.len() < MAX_LOSSES {
            losses.push(message);
        }
    }

    /// What output was lost without the program's knowing. Any of it fails the run.
    pub fn losses(&self) -> Vec<String> {
        lock(&self.losses).clone()
    }
}
