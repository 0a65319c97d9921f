//! The process that enters the Landlock domain, starts the first sandbox there, and forks a
//! delegate for each process that asks. Its delegates can so signal the sandboxes and read their
//! files in /proc.
//!
//! It stays in the job's process group, where it shows the keeper which signals that group has got.

mod first;
pub mod service;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use limen_policy::Policy;
use limen_policy::ids::ZYGOTE;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::RecvFlags;

pub use self::first::Zygote;
use crate::delegate::fork::{self, Seed};
use crate::delegate::handle::Handle;
use crate::delegate::{Run, channel};
use crate::say::{cause, say};
use crate::spawn::{self, Shared};
use crate::sys::{self, exit, int};
use crate::{OWN_FAILURE, rpc, server};

/// How many channels wait to be taken, or to be spoken on.
const SPARE_CHANNELS: usize = 3;

/// The zygote once the program runs.
struct Running {
    run: Arc<Run>,
    policy: Arc<Policy>,
    /// The first process's descriptors that only a delegate may have, until it has one.
    handles: Vec<Option<Handle>>,
    /// Every sandbox has the other end, until it ends.
    dispenser: OwnedFd,
    event_socket: OwnedFd,
    service: service::Service,
    channels: Vec<OwnedFd>,
}

impl Zygote<'_> {
    /// The whole life of the zygote, and after each fork of a delegate.
    pub fn run(self, run: Run, rpc_socket: OwnedFd, event_socket: OwnedFd) -> ! {
        _ = rustix::thread::set_name(ZYGOTE);
        let served = self
            .start(run, rpc_socket, event_socket)
            .and_then(Running::serve);
        exit(served.map_or_else(
            |error| {
                say(format_args!("{error:#}"));
                OWN_FAILURE
            },
            |()| 0,
        ))
    }
}

impl Running {
    /// Returns when no sandbox is left.
    fn serve(mut self) -> Result<()> {
        loop {
            self.refill()
                .context("cannot make a channel for a delegate")?;
            let sources = [&self.dispenser, &self.event_socket, &self.service.socket]
                .into_iter()
                .chain(&self.channels);
            // The dispenser is shut for reading, which counts as input.
            let events = [PollFlags::empty()]
                .into_iter()
                .chain(std::iter::repeat(PollFlags::IN));
            let mut ready: Vec<_> = sources
                .zip(events)
                .map(|(it, events)| PollFd::new(it, events))
                .collect();
            retry_on_intr(|| poll(&mut ready, None)).context("the zygote cannot wait")?;
            match ready.iter().position(|it| !it.revents().is_empty()) {
                Some(0) => return Ok(()),
                Some(1) => match rpc::receive(&self.event_socket, RecvFlags::empty()) {
                    Ok(packet) => {
                        _ = sys::signalfd(1 << (int(packet.words[0]) - 1))
                            .and_then(sys::next_signal)
                    }
                    Err(_) => return Ok(()),
                },
                Some(2) => _ = self.service.serve(&self.run),
                Some(at) => {
                    let channel = self.channels.swap_remove(at - 3);
                    match channel::sender(&channel) {
                        // The first may have handles, which only we hold.
                        Ok(sandbox)
                            if sandbox != self.run.ids.first
                                && self.service.assign(sandbox, &channel) => {}
                        Ok(sandbox) => self.fork(sandbox, channel, None),
                        Err(_) => {}
                    }
                }
                None => {}
            }
        }
    }

    fn refill(&mut self) -> rustix::io::Result<()> {
        while self.run.is_direct && self.channels.len() < SPARE_CHANNELS {
            let (ours, theirs) = spawn::channel()?;
            match rpc::send_with(&self.dispenser, &[0; 4], &[theirs.as_fd()]) {
                Ok(()) => self.channels.push(ours),
                // The last sandbox has ended.
                Err(rustix::io::Errno::PIPE | rustix::io::Errno::CONNRESET) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Forks a delegate, in which it does not return. `shared` is what the sandbox has already.
    fn fork(&mut self, sandbox: i32, channel: OwnedFd, shared: Option<Shared>) {
        let is_first = sandbox == self.run.ids.first;
        let handles = if is_first {
            std::mem::take(&mut self.handles)
        } else {
            Vec::new()
        };
        match fork::fork(&self.policy) {
            Ok(fork::Side::Parent) => return,
            Ok(fork::Side::Child(())) => {}
            Err(error) => {
                say(format_args!("cannot start a delegate: {}", cause(error)));
                // One that started with its channel would wait for ever. It is the keeper's child.
                return shared
                    .iter()
                    .for_each(|_| sys::kill(sandbox, libc::SIGKILL));
            }
        }
        if let Some(terminal) = &self.run.terminal {
            // A delegate is never in the foreground. Without a terminal, it can read one all the same.
            // SAFETY: it takes no argument.
            _ = unsafe { sys::call(libc::SYS_ioctl, [sys::fd(terminal), libc::TIOCNOTTY]) };
        }
        let own = shared
            .iter()
            .flat_map(|it| [&it.file, &it.wake])
            .chain([&channel]);
        let held = handles.iter().flatten().map(|it| &*it.file.fd);
        // SAFETY: the other descriptors are this value's and its callers', to whom we never return.
        unsafe {
            fork::close_others(
                &self.run,
                &self.policy,
                own.chain(held).map(AsRawFd::as_raw_fd).collect(),
            )
        };
        let seed = Seed {
            run: Arc::clone(&self.run),
            policy: Arc::clone(&self.policy),
            cwd: self.policy.start.clone(),
            handles,
            channel,
        };
        server::live(|| seed.grow(Some(sandbox), shared))
    }
}
