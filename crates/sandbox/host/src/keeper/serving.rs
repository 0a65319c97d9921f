//! The keeper's loop.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Context;
use libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use limen_protocol::{join, size, split};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::RecvFlags;
use syscalls::Sysno;

use super::delegates::Delegates;
use super::job::{Job, LOOK_EVERY};
use crate::containment;
use crate::delegate::Run;
use crate::gate::Gate;
use crate::meter::LIMIT_PASSED;
use crate::registry::Tables;
use crate::rpc::{self, Method, Packet};
use crate::say::say;
use crate::sys::{self, int, word};
use crate::{OWN_FAILURE, ipc};

// What is ready, unless it is the delegate with that token.
const SUPERVISOR: i32 = -1;
const CHILDREN: i32 = -2;
const GATE: i32 = -3;
const IPC: i32 = -4;

pub struct Keeper {
    run: Arc<Run>,
    job: Job,
    delegates: Delegates,
    tables: Tables,
    set: OwnedFd,
    /// A signalfd for `SIGCHLD`.
    children: OwnedFd,
    gate: Option<Gate>,
    /// Made at the first call.
    ipc: Option<ipc::Server>,
    has_failed: bool,
    is_aborted: bool,
    /// The meter ends the run, and says why.
    has_passed_limit: bool,
    counters: [u64; 6],
    calls: BTreeSet<&'static str>,
}

impl Keeper {
    pub fn new(run: Arc<Run>, job: Job, zygote: OwnedFd, gate: Option<OwnedFd>) -> Result<Self> {
        let mut keeper = Self {
            gate: gate.map(|listener| Gate::new(listener, run.ids)),
            run,
            job,
            delegates: Delegates::default(),
            tables: Tables::default(),
            set: epoll::create(CreateFlags::CLOEXEC)?,
            children: sys::signalfd(1 << (libc::SIGCHLD - 1))?,
            ipc: None,
            has_failed: false,
            is_aborted: false,
            has_passed_limit: false,
            counters: [0; 6],
            calls: BTreeSet::new(),
        };
        keeper.watch(&keeper.children, CHILDREN)?;
        keeper.watch(&keeper.job.supervisor, SUPERVISOR)?;
        keeper
            .gate
            .iter()
            .try_for_each(|it| keeper.watch(&it.listener, GATE))?;
        keeper.admit(zygote, None)?;
        Ok(keeper)
    }

    fn watch(&self, file: impl AsFd, token: i32) -> Result<()> {
        let token = EventData::new_u64(word(token));
        epoll::add(&self.set, file, token, EventFlags::IN)
    }

    /// Returns when nothing of the run is left, with its status and its `--stats`.
    pub fn serve(mut self) -> anyhow::Result<(u8, serde_json::Value)> {
        let timeout = Timespec::try_from(LOOK_EVERY).ok();
        loop {
            // One at a time, as each may make the next one stale.
            let mut room = [MaybeUninit::uninit()];
            let next = || {
                Ok(epoll::wait(&self.set, &mut room, timeout.as_ref())?
                    .0
                    .first()
                    .map(|it| it.data.u64()))
            };
            match retry_on_intr(next)
                .context("the keeper cannot wait")?
                .map(int)
            {
                Some(SUPERVISOR) => self.read_supervisor(),
                Some(CHILDREN) if !self.reap() => break,
                // A look at /proc can fail, or miss a process that forks and exits.
                None if self.is_aborted => self.abort(),
                Some(CHILDREN) | None => {}
                Some(GATE) => self.open_gate(),
                Some(IPC) => self.serve_ipc(),
                Some(token) => self.serve_delegate(token),
            }
            self.job.look_at_supervisor();
            self.job.look_for_stragglers();
        }
        let status = if self.has_failed {
            OWN_FAILURE
        } else {
            self.job.finish()
        };
        let [syscalls, traps, exits, ticks, delegated, rewritten] = self.counters;
        let stats = serde_json::json!({
            "syscalls": syscalls,
            "crossings": traps.saturating_add(exits).saturating_add(ticks),
            "traps": traps,
            "exits": exits,
            "ticks": ticks,
            "delegated": delegated,
            "rewritten": rewritten,
            "calls": self.calls,
            "delegate": self.run.engine.name(),
        });
        Ok((status, stats))
    }

    /// Kills all of the run's processes, and fails the run.
    fn abort(&mut self) {
        (self.is_aborted, self.has_failed) = (true, true);
        containment::kill_all(&self.run.ids, |_| true);
    }

    fn read_supervisor(&mut self) {
        let mut bytes = [0; 64];
        let Ok(len @ 1..) = rustix::io::read(&self.job.supervisor, &mut bytes) else {
            if !self.has_passed_limit {
                say("the supervisor was killed, so the program has been ended");
            }
            _ = epoll::delete(&self.set, &self.job.supervisor);
            return self.abort();
        };
        for at in 0..len {
            let signal = bytes[at].into();
            if signal == i32::from(LIMIT_PASSED) {
                self.has_passed_limit = true;
                continue;
            }
            if matches!(signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM) {
                self.delegates.signal_lingering(SIGTERM);
            }
            self.job.forward(signal, &bytes[at + 1..len]);
        }
    }

    /// Takes the children's news. False once there is no child left.
    fn reap(&mut self) -> bool {
        _ = rustix::io::read(&self.children, &mut [0; 128]);
        loop {
            match sys::reap(false) {
                Ok(Some((pid, status))) => {
                    if self.job.is_zygotes_failure(pid, status) {
                        self.abort();
                    }
                    // What the supervisor said before it stopped belongs to the time before this.
                    if libc::WIFCONTINUED(status)
                        && !self.is_aborted
                        && sys::is_readable(&self.job.supervisor)
                    {
                        self.read_supervisor();
                    }
                    self.job.note_change(pid, status);
                }
                outcome => return outcome.is_ok(),
            }
        }
    }

    fn open_gate(&mut self) {
        let Some(gate) = &mut self.gate else {
            return;
        };
        let mut ready = [PollFd::new(&gate.listener, PollFlags::IN)];
        _ = poll(&mut ready, Some(&Timespec::default()));
        let found = ready[0].revents();
        if found.contains(PollFlags::IN) {
            gate.answer(self.run.limits.processes);
        } else if found.contains(PollFlags::HUP) {
            _ = epoll::delete(&self.set, &gate.listener);
        }
    }

    fn admit(&mut self, rpc_socket: OwnedFd, ancestor: Option<i32>) -> Result<()> {
        let token = self
            .delegates
            .admit(rpc_socket, ancestor, self.run.limits.processes)?;
        let watched = self.watch(&self.delegates.all[&token].rpc_socket, token);
        watched.inspect_err(|_| drop(self.delegates.remove(token)))
    }

    /// Forgets a delegate whose socket has closed. Its sandbox would wait for it for ever.
    fn note_end(&mut self, token: i32) {
        let Some(delegate) = self.delegates.remove(token) else {
            return;
        };
        _ = epoll::delete(&self.set, &delegate.rpc_socket);
        if let Some(served) = delegate.served {
            let pid = self.run.ids.shown(served.pid);
            say(format_args!(
                "the delegate of process {pid} was killed, so that process has been ended"
            ));
            self.has_failed |= served.pid == self.run.ids.first;
            _ = served.signal(SIGKILL);
        }
    }

    fn serve_delegate(&mut self, token: i32) {
        let Some(delegate) = self.delegates.all.get(&token) else {
            return;
        };
        let asked = match rpc::receive(&delegate.rpc_socket, RecvFlags::DONTWAIT) {
            Ok(asked) => asked,
            Err(Errno::AGAIN) => return,
            Err(_) => return self.note_end(token),
        };
        let answer = self.answer(token, asked).unwrap_or_else(|errno| {
            let mut failure = Packet::default();
            failure.words[0] = word(errno.raw_os_error());
            failure
        });
        if let Some(delegate) = self.delegates.all.get(&token) {
            let fds: Vec<_> = answer.fds.iter().map(AsFd::as_fd).collect();
            // Without an answer it would wait for ever.
            if rpc::send(&delegate.rpc_socket, &answer.words, &answer.bytes, &fds).is_err() {
                self.note_end(token);
            }
        }
    }

    fn answer(&mut self, token: i32, mut asked: Packet) -> Result<Packet> {
        let [method, a, b, ..] = asked.words;
        let served = &mut self
            .delegates
            .all
            .get_mut(&token)
            .ok_or(Errno::SRCH)?
            .served;
        match Method::ALL.get(size(method)).ok_or(Errno::INVAL)? {
            Method::First => return Err(Errno::INVAL),
            Method::Admit => self.admit(asked.fds.pop().ok_or(Errno::AGAIN)?, Some(token))?,
            Method::Serves => self
                .delegates
                .assign(token, &self.run.ids, [a, b].map(int))?,
            Method::SandboxOf => {
                return Ok(Packet::answer(&[word(self.delegates.sandbox_of(int(a))?)]));
            }
            Method::SharesFiles => {
                return Ok(Packet::answer(&[self.delegates.shares_files(token).into()]));
            }
            Method::Signal => served.as_ref().ok_or(Errno::SRCH)?.signal(int(a))?,
            Method::Passed => self.delegates.has_passed = true,
            Method::ConnectIpc => {
                let caller = Rc::clone(&served.as_ref().ok_or(Errno::SRCH)?.pidfd);
                self.connect_ipc(asked.fds.pop().ok_or(Errno::MFILE)?, caller)?;
            }
            Method::Inspect => {
                self.run.ids.member(int(a)).ok_or(Errno::SRCH)?;
                return super::inspection::inspect(int(a), b, asked.words[3]);
            }
            Method::Put => return self.tables.put(asked),
            Method::Get => return self.tables.get(&asked),
            Method::Exiting => {
                if served.take().is_some_and(|it| it.pid == self.run.ids.first) && a != 0 {
                    self.job.fatal = Some(int(a));
                }
                self.has_failed |= b != 0;
                self.count(&asked);
            }
        }
        Ok(Packet::default())
    }

    fn serve_ipc(&mut self) {
        let ids = &self.run.ids;
        for notice in self.ipc.iter_mut().flat_map(ipc::Server::serve) {
            let (pid, user) = split(notice.sender);
            let sender = join(ids.real(pid as i32).unsigned_abs(), user);
            _ = containment::relay(
                ids,
                notice.pid,
                [int(notice.signal.into()), libc::SI_MESGQ],
                [sender, notice.value],
            );
        }
    }

    fn connect_ipc(&mut self, socket: OwnedFd, caller: Rc<OwnedFd>) -> Result<()> {
        let server = match self.ipc.take() {
            Some(server) => server,
            None => {
                let server = ipc::Server::new(self.run.ids)?;
                self.watch(&server, IPC).map(|()| server)?
            }
        };
        self.ipc.insert(server).accept(socket, caller)
    }

    /// Adds a process's counters and calls to the run's.
    fn count(&mut self, exiting: &Packet) {
        for (total, more) in self.counters.iter_mut().zip(&exiting.words[3..]) {
            *total = total.saturating_add(*more);
        }
        let is_set = |&bit: &usize| (exiting.bytes[bit / 8] >> (bit % 8)) & 1 == 1;
        let made = (0..8 * exiting.bytes.len())
            .filter(is_set)
            .filter_map(Sysno::new);
        self.calls.extend(made.map(|call| call.name()));
    }
}
