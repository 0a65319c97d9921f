//! Signals on their way to the program, from the host and from the keeper.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};

use libc::{
    SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU,
};
use limen_protocol::join;
use limen_protocol::layout::Region;
use limen_protocol::queue::Producer;
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;

use super::Process;
use crate::rpc::{self, ENDED, FORWARDED, Method, SIGNAL};
use crate::sys::{self, int, lock, word};

pub struct Inbox {
    /// A signalfd, and the keeper's socket.
    pub signals: OwnedFd,
    pub event_socket: OwnedFd,
    /// Held while either is read, to keep their order.
    signal_queue: Mutex<Producer<'static>>,
    /// How many of the run's signals had been sent when they were last read.
    seen: AtomicU64,
    /// No stopping signal has come since the last `SIGCONT`.
    pub was_continued: AtomicBool,
    /// The sandbox's wait status.
    pub ended: OnceLock<i32>,
    /// Nobody waits for the run any more.
    pub supervisor_is_gone: AtomicBool,
    /// Since the sandbox ended, a signal has asked for the end.
    pub was_terminated: AtomicBool,
}

impl Inbox {
    pub fn new(region: Region, event_socket: OwnedFd) -> Result<Self> {
        Ok(Self {
            signals: sys::signalfd(sys::BLOCKABLE)?,
            event_socket,
            signal_queue: Mutex::new(Producer::new(region.signal_queue())),
            seen: AtomicU64::new(0),
            was_continued: AtomicBool::new(false),
            ended: OnceLock::new(),
            supervisor_is_gone: AtomicBool::new(false),
            was_terminated: AtomicBool::new(false),
        })
    }
}

impl Process {
    /// Call before a reply, which must not overtake a signal that was sent before its cause.
    #[inline]
    pub fn catch_up(&self) {
        // Acquire pairs with the keeper's release, after it has sent a signal.
        if self.run.signals_sent.load(Acquire) != self.inbox.seen.load(Relaxed) {
            self.take_signals();
        }
    }

    /// Gives the program a signal, with its code, sender and value if they are known.
    fn deliver(&self, signal_queue: &mut Producer, signal: i32, details: Option<[u64; 3]>) {
        match signal {
            SIGCONT => self.inbox.was_continued.store(true, Relaxed),
            SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU => self.inbox.was_continued.store(false, Relaxed),
            SIGHUP | SIGINT | SIGQUIT | SIGTERM if self.is_ending() => {
                self.inbox.was_terminated.store(true, Relaxed);
            }
            _ => {}
        }
        let queue = |[code, from, value]: [u64; 3]| {
            signal_queue.push(&[word(signal), code, from, value, 0, 0, 0]) == Ok(true)
        };
        if !details.is_some_and(queue) && (1..=64).contains(&signal) {
            self.region.signals().fetch_or(1 << (signal - 1), Release);
        }
        self.wake_libos();
    }

    /// Passes on all that has come.
    pub fn take_signals(&self) {
        let (inbox, ids) = (&self.inbox, &self.run.ids);
        let signal_queue = &mut *lock(&inbox.signal_queue);
        let sent = self.run.signals_sent.load(Acquire);
        while let Ok(info) = sys::next_signal(&inbox.signals) {
            let signal = info.ssi_signo as i32;
            let from_terminal = || info.ssi_code == libc::SI_KERNEL;
            if signal == SIGCHLD && info.ssi_code > 0 {
                let from = join(info.ssi_pid, info.ssi_uid);
                let details = [word(info.ssi_code), from, word(info.ssi_status)];
                self.deliver(signal_queue, signal, Some(details));
            } else if ids.is_first() {
                // What is sent to the job comes by way of the supervisor.
                if from_terminal() && sys::group_of(0) != Ok(ids.group) {
                    self.deliver(signal_queue, signal, None);
                }
            } else if info.ssi_pid != std::process::id() {
                if signal == SIGCONT {
                    _ = rpc::call(Method::Resume, &[]);
                }
                self.deliver(signal_queue, signal, None);
            }
        }
        loop {
            let event = rpc::receive(&inbox.event_socket, RecvFlags::DONTWAIT);
            match event.map(|packet| packet.words) {
                Err(Errno::AGAIN) => break,
                Ok([SIGNAL, signal, code, from, value, ..]) => {
                    self.deliver(signal_queue, int(signal), Some([code, from, value]));
                }
                Ok([FORWARDED, signal, ..]) => self.deliver(signal_queue, int(signal), None),
                Ok([ENDED, status, ..]) => self.end(int(status)),
                Ok(_) => inbox.supervisor_is_gone.store(true, Relaxed),
                // The keeper's end has killed the sandbox.
                Err(_) => {
                    inbox.supervisor_is_gone.store(true, Relaxed);
                    break self.end(libc::SIGKILL);
                }
            }
        }
        inbox.seen.store(sent, Relaxed);
    }

    /// Stops the sandbox and whoever stands for it, and returns when they go on.
    pub fn stop(&self, signal: i32) {
        if rpc::call(Method::Stop, &[word(signal)]).is_ok() && !self.run.ids.is_first() {
            sys::raise_default(signal);
            _ = rpc::call(Method::Resume, &[]);
        }
    }
}
