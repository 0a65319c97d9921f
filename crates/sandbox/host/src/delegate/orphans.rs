//! Sockets that the program has closed, but whose backlog the kernel has yet to take.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use limen_policy::ids::Status;
use limen_protocol::layout::STREAMS;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{SendFlags, send};

use super::Process;
use super::handle::Handle;
use super::poller::{FIRST_ORPHAN, Poller};
use crate::say::say;
use crate::sys::{self, fd, output};

/// Beyond this many, the oldest is given up.
const MAX_ORPHANS: usize = STREAMS as usize / 4;
/// At the end of the run, how long the peers may all take nothing.
const TIMEOUT: Duration = Duration::from_secs(60);
/// After how long the user is told of the wait, and the timeout once the user's process is gone.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);
/// How often to look whether a slow peer has taken something.
const POLL_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// Makes closing reset the connection, so that the peer does not take the stream for whole.
pub fn reset_on_close(socket: &Handle) {
    _ = set_socket_linger(socket, Some(Duration::ZERO));
}

struct Orphan {
    socket: Arc<Handle>,
    backlog: Vec<u8>,
    /// Keeps other processes from writing meanwhile.
    _fence: Option<OwnedFd>,
}

impl Orphan {
    /// True when nothing is left to do.
    fn push(&mut self) -> bool {
        match send(
            &*self.socket,
            &self.backlog,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        ) {
            Ok(len) => drop(self.backlog.drain(..len)),
            Err(Errno::AGAIN) => {}
            // The peer has gone, as it may after any `close`.
            Err(_) => self.backlog.clear(),
        }
        self.backlog.is_empty()
    }

    /// How many bytes the peer has not acknowledged.
    fn outstanding(&self) -> usize {
        let mut queued = 0u32;
        let args = [fd(&*self.socket), libc::TIOCOUTQ, output(&mut queued)];
        // SAFETY: this request writes one `int`.
        _ = unsafe { sys::call(libc::SYS_ioctl, args) };
        self.backlog.len() + queued as usize
    }
}

#[derive(Default)]
pub struct Orphans {
    /// By token, which is by age.
    waiting: BTreeMap<u64, Orphan>,
    adopted: u64,
    /// Connections given up.
    reset: usize,
}

impl Orphans {
    pub fn adopt(
        &mut self,
        poller: &Poller,
        socket: Arc<Handle>,
        backlog: Vec<u8>,
        _fence: Option<OwnedFd>,
    ) {
        if self.waiting.len() == MAX_ORPHANS {
            self.give_up_oldest(poller);
        }
        // The last close is delegate 0's, which must not wait.
        _ = set_socket_linger(&*socket, None);
        let token = FIRST_ORPHAN + self.adopted;
        self.adopted += 1;
        // Without its edges, it is still served at the end of the run.
        _ = poller.watch(&socket, token);
        self.waiting.insert(
            token,
            Orphan {
                socket,
                backlog,
                _fence,
            },
        );
    }

    fn give_up_oldest(&mut self, poller: &Poller) {
        if let Some((_, orphan)) = self.waiting.pop_first() {
            reset_on_close(&orphan.socket);
            poller.forget(&orphan.socket);
            self.reset += 1;
        }
    }

    pub fn on_edge(&mut self, poller: &Poller, token: u64) {
        if let Some(orphan) = self.waiting.get_mut(&token) {
            if orphan.push() {
                poller.forget(&orphan.socket);
                self.waiting.remove(&token);
            }
        }
    }

    /// Goes on sending for as long as any peer takes something, or until a signal comes.
    pub fn finish(&mut self, process: &Process) {
        let (mut least, mut since, mut said) = (usize::MAX, Instant::now(), false);
        loop {
            self.waiting.retain(|_, orphan| !orphan.push());
            let outstanding = self.waiting.values().map(Orphan::outstanding).sum();
            if outstanding < least {
                (least, since) = (outstanding, Instant::now());
            }
            if outstanding > 0 {
                process.read_inbox();
            }
            if process.inbox.was_terminated.load(Relaxed) {
                break;
            }
            let supervisor_is_gone = Status::of(process.run.ids.keeper)
                .is_none_or(|it| it.parent != process.run.ids.pid);
            let timeout = if supervisor_is_gone {
                SHORT_TIMEOUT
            } else {
                TIMEOUT
            };
            if outstanding == 0 || since.elapsed() > timeout {
                break;
            }
            if since.elapsed() > SHORT_TIMEOUT && !std::mem::replace(&mut said, true) {
                say("the program has ended; waiting for its peers to read what it sent");
            }
            let sockets = self.waiting.values().map(|orphan| &*orphan.socket);
            let mut sockets: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::OUT)).collect();
            _ = poll(&mut sockets, Some(&POLL_INTERVAL));
        }
        while !self.waiting.is_empty() {
            self.give_up_oldest(&process.poller);
        }
        if let count @ 1.. = self.reset {
            process.note_loss(format!(
                "reset {count} connection(s) whose peer stopped reading before all was sent"
            ));
        }
    }
}
