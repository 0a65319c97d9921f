//! Serving one of the program's processes.
//!
//! Each delegate thread takes requests from its own queue. Delegate 0 also
//! watches the host's descriptors and drains the log when nobody asks.
//!
//! Locks nest in this order: `buffers`, `handles`, then any one of the rest.

mod behind;
pub mod buffers;
pub mod engine;
pub mod handle;
mod orphans;
pub mod poller;
mod server;
mod stream;
mod workers;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use limen_ring::layout::Region;
use rustix::net::{SendFlags, send};
use rustix::process::{Signal, pidfd_send_signal};

use crate::fault::Fault;
use crate::policy::view::View;
use crate::say::{cause, escaped};
use crate::spawn::Ends;
use crate::sys::{self, lock};
use buffers::Buffers;
use handle::{Handle, Handles};
use poller::Poller;
pub use server::serve;
use workers::{Lane, Workers};

/// The most losses that the user is told of.
const MAX_LOSSES: usize = 20;

/// What a [`Process`] is made from.
pub struct Parts {
    pub ends: Ends,
    pub view: View,
    pub inherited: [Option<OwnedFd>; 3],
    pub sandbox: OwnedFd,
    pub supervisor: OwnedFd,
    pub delegates: usize,
    pub uring: bool,
}

/// All that the delegate keeps for one process. What the run shares is in `view.policy`.
pub struct Process {
    pub region: Region,
    pub view: View,
    pub handles: Handles,
    pub buffers: Mutex<Buffers>,
    pub poller: Poller,
    pub lend: OwnedFd,
    /// A pidfd.
    pub sandbox: OwnedFd,
    pub supervisor: OwnedFd,
    pub uring: bool,
    /// A value of the log's tail up to which the host has every record.
    drained: AtomicU64,
    lanes: Vec<Lane>,
    workers: Workers,
    /// The sandbox is gone.
    ending: AtomicBool,
    failure: Mutex<Option<String>>,
    losses: Mutex<Vec<String>>,
    stopped: Mutex<bool>,
    resumed: Condvar,
}

impl Process {
    pub fn new(parts: Parts) -> io::Result<Arc<Self>> {
        let Ends { region, wake, lend } = parts.ends;
        let mut handles = Vec::new();
        for fd in parts.inherited {
            handles.push(fd.map(Handle::inherited).transpose()?.map(Arc::new));
        }
        let handles = Handles::new(region, handles);
        Ok(Arc::new(Self {
            region,
            view: parts.view,
            handles,
            buffers: Mutex::new(Buffers::new(region)),
            poller: Poller::new(wake, parts.delegates)?,
            lend,
            sandbox: parts.sandbox,
            supervisor: parts.supervisor,
            uring: parts.uring,
            drained: AtomicU64::new(0),
            lanes: (0..parts.delegates)
                .map(|index| Lane::new(region, index))
                .collect(),
            workers: Workers::new()?,
            ending: AtomicBool::new(false),
            failure: Mutex::new(None),
            losses: Mutex::default(),
            stopped: Mutex::new(false),
            resumed: Condvar::new(),
        }))
    }

    /// Call after publishing replies, events or signals.
    #[inline]
    pub fn ring(&self) {
        let bell = self.region.trusted_bell();
        if bell.ring() {
            sys::futex_wake(bell.0);
        }
    }

    /// Gives the program a signal.
    pub fn interrupt(&self, signal: u8) {
        if let 1..=64 = signal {
            self.region.signals().fetch_or(1 << (signal - 1), Release);
            self.ring();
        }
    }

    /// Stops the sandbox and the supervisor, and returns when they go on.
    pub fn stop(&self, signal: u8) {
        let mut stopped = lock(&self.stopped);
        if !*stopped && !self.is_ending() {
            _ = pidfd_send_signal(&self.sandbox, Signal::STOP);
            *stopped = true;
            // If the supervisor is gone, the run is about to end.
            _ = send(&self.supervisor, &[signal], SendFlags::NOSIGNAL);
        }
        let waited = self.resumed.wait_while(stopped, |stopped| *stopped);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    pub fn resume(&self) {
        let mut stopped = lock(&self.stopped);
        _ = pidfd_send_signal(&self.sandbox, Signal::CONT);
        *stopped = false;
        self.resumed.notify_all();
    }

    /// Ends the run. The first reason is the one that the user is told.
    pub fn fail(&self, why: String) {
        lock(&self.failure).get_or_insert(why);
        _ = pidfd_send_signal(&self.sandbox, Signal::KILL);
    }

    fn fail_with(&self, fault: Fault) {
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
    pub fn end(&self) {
        self.ending.store(true, Release);
        self.resume();
        self.poller.rouse();
        for index in 1..self.lanes.len() {
            let bell = self.region.delegate_bell(index);
            _ = bell.ring();
            sys::futex_wake(bell.0);
        }
    }

    #[inline]
    fn is_ending(&self) -> bool {
        // Acquire pairs with `end`: the log holds all that the sandbox ever wrote.
        self.ending.load(Acquire)
    }

    /// Keeps a file's deferred error for the user, unless the program has heard of it.
    pub fn note_untold(&self, file: &Handle) {
        if let (Some(error), None, false) = (file.deferred(), file.socket, file.told.load(Relaxed))
        {
            let name = escaped(&self.view.path_of(file).unwrap_or_default());
            self.note_loss(format!(
                "cannot write '{name}': {}; the program had been told that it succeeded",
                cause(error)
            ));
        }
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
