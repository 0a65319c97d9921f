//! The keeper's loop.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::Context;
use libc::{SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
use limen_protocol::{size, split};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, send};
use rustix::process::{Pid, Signal};
use syscalls::Sysno;

use super::processes::{Member, ProcessTable};
use crate::containment::{CloneGate, KillSwitch};
use crate::delegate::Run;
use crate::registry::Tables;
use crate::rpc::{self, FORWARDED, Method, Packet, SUPERVISOR_GONE, Target};
use crate::say::{say, signal_name};
use crate::{OWN_FAILURE, ipc};

use crate::sys::{self, int, word};

/// The supervisor runs again after a stop.
pub const RESUMED: u8 = 0;
/// `SIGINT` has ended the program.
pub const INTERRUPTED: u8 = u8::MAX;

// What is ready, unless it is the delegate with that pid.
const SUPERVISOR: i32 = -1;
const CHILDREN: i32 = -2;
const GATE: i32 = -3;
const IPC: i32 = -4;

pub struct Keeper {
    run: Arc<Run>,
    table: ProcessTable,
    tables: Tables,
    set: OwnedFd,
    supervisor: OwnedFd,
    /// A signalfd for `SIGCHLD`.
    children: OwnedFd,
    switch: Option<KillSwitch>,
    gate: Option<CloneGate>,
    /// Made at the first call.
    ipc: Option<ipc::Server>,
    /// The first process awaits the supervisor's going on.
    is_stopped: bool,
    /// The group to which the run last handed the caller's terminal.
    foreground: Option<i32>,
    has_named_limit: bool,
    /// The first process's exit status and fatal signal.
    ending: Option<[u64; 2]>,
    has_failed: bool,
    counters: [u64; 6],
    calls: BTreeSet<&'static str>,
}

impl Keeper {
    pub fn new(
        run: Arc<Run>,
        table: ProcessTable,
        supervisor: OwnedFd,
        switch: KillSwitch,
    ) -> Result<Self> {
        let keeper = Self {
            run,
            table,
            tables: Tables::default(),
            set: epoll::create(CreateFlags::CLOEXEC)?,
            supervisor,
            children: sys::signalfd(1 << (libc::SIGCHLD - 1))?,
            switch: Some(switch),
            gate: None,
            ipc: None,
            is_stopped: false,
            foreground: None,
            has_named_limit: false,
            ending: None,
            has_failed: false,
            counters: [0; 6],
            calls: BTreeSet::new(),
        };
        keeper.watch(&keeper.children, CHILDREN)?;
        for (&pid, member) in &keeper.table.members {
            keeper.watch(&member.rpc_socket, pid)?;
        }
        Ok(keeper)
    }

    fn watch(&self, file: impl AsFd, token: i32) -> Result<()> {
        let token = EventData::new_u64(word(token));
        epoll::add(&self.set, file, token, EventFlags::IN)
    }

    /// Returns when nothing of the run is left, with its status and its `--stats`.
    pub fn serve(mut self) -> anyhow::Result<(u8, serde_json::Value)> {
        while !self.table.members.is_empty() {
            // One at a time, as each may make the next one stale.
            let mut room = [MaybeUninit::uninit()];
            let next = || Ok(epoll::wait(&self.set, &mut room, None)?.0[0].data.u64());
            match int(retry_on_intr(next).context("the keeper cannot wait")?) {
                SUPERVISOR => self.read_supervisor(),
                CHILDREN => self.reap(),
                GATE => self.open_gate(),
                IPC => self.serve_ipc(),
                pid => self.serve_delegate(pid),
            }
        }
        self.switch = None;
        while let Some(ending) = sys::reap(-1, true) {
            if ending.pid == self.table.first && self.ending.is_none() {
                say(format_args!(
                    "the delegate was killed by {}, so the program has ended; writes still buffered are lost",
                    signal_name(libc::WTERMSIG(ending.status))
                ));
            }
        }
        let status = match self.ending.filter(|_| !self.has_failed) {
            Some([status, signal]) => {
                if int(signal) == SIGINT {
                    self.tell_supervisor(INTERRUPTED);
                }
                status.try_into().unwrap_or(OWN_FAILURE)
            }
            None => OWN_FAILURE,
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

    fn tell_supervisor(&self, byte: u8) {
        // If it is gone, the run is about to end.
        _ = send(&self.supervisor, &[byte], SendFlags::NOSIGNAL);
    }

    fn read_supervisor(&mut self) {
        let mut bytes = [0; 64];
        let Ok(len @ 1..) = rustix::io::read(&self.supervisor, &mut bytes) else {
            say("the supervisor was killed, so the program has been ended");
            _ = epoll::delete(&self.set, &self.supervisor);
            (self.has_failed, self.switch) = (true, None);
            return self
                .table
                .members
                .values()
                .for_each(|it| _ = it.tell(&[SUPERVISOR_GONE]));
        };
        for &byte in &bytes[..len] {
            if byte == RESUMED {
                self.resume_first();
                continue;
            }
            // Once the first process has ended, those that it left stand for it.
            let heads = self
                .table
                .members
                .values()
                .filter(|it| it.ancestor.is_none());
            heads.for_each(|it| _ = it.tell(&[FORWARDED, byte.into()]));
            if matches!(byte.into(), SIGTSTP | SIGTTIN | SIGTTOU) && self.first().is_none() {
                self.tell_supervisor(byte);
            }
        }
    }

    fn first(&self) -> Option<&Member> {
        self.table.members.get(&self.table.first)
    }

    fn resume_first(&mut self) {
        if let (true, Some(first)) = (std::mem::take(&mut self.is_stopped), self.first()) {
            first.signal_sandbox(SIGCONT);
            _ = rpc::send(&first.rpc_socket, &[], &[], &[]);
        }
    }

    /// Its `RESUMED` then lets the first process go on.
    fn wake_supervisor(&self) {
        let parent = rustix::process::getppid();
        if let Some(parent) = parent.filter(|&it| Some(it) == Pid::from_raw(self.run.ids.pid)) {
            _ = rustix::process::kill_process(parent, Signal::CONT);
        }
    }

    fn reap(&mut self) {
        _ = rustix::io::read(&self.children, &mut [0; 128]);
        for _ in 0..self.table.reap() {
            self.gate.iter_mut().for_each(CloneGate::note_end);
        }
        if self.is_stopped && self.first().is_some_and(|first| first.sandbox.is_none()) {
            self.wake_supervisor();
            self.resume_first();
        }
    }

    fn open_gate(&mut self) {
        let (Some(gate), Some(limit)) = (&mut self.gate, self.run.limits.processes) else {
            return;
        };
        let mut ready = [PollFd::new(&gate.listener, PollFlags::IN)];
        _ = poll(&mut ready, Some(&Timespec::default()));
        let found = ready[0].revents();
        if found.contains(PollFlags::IN) {
            gate.answer(limit);
        } else if found.contains(PollFlags::HUP) {
            _ = epoll::delete(&self.set, &gate.listener);
        }
    }

    fn retire(&mut self, pid: i32) -> Option<OwnedFd> {
        let rpc_socket = self.table.retire(pid)?;
        _ = epoll::delete(&self.set, &rpc_socket);
        Some(rpc_socket)
    }

    /// For a delegate that has ended without `Method::Exiting`.
    fn note_killed(&mut self, pid: i32) {
        if self.retire(pid).is_some() && pid != self.table.first {
            say(format_args!(
                "process {pid} was killed from outside; writes that it had buffered are lost"
            ));
        }
    }

    fn serve_delegate(&mut self, pid: i32) {
        let Some(member) = self.table.members.get(&pid) else {
            return;
        };
        let asked = match rpc::receive(&member.rpc_socket, RecvFlags::DONTWAIT) {
            Ok(asked) => asked,
            Err(Errno::AGAIN) => return,
            Err(_) => return self.note_killed(pid),
        };
        let answer = self.answer(pid, asked).unwrap_or_else(|errno| {
            let mut failure = Packet::default();
            failure.words[0] = word(errno.raw_os_error());
            Some(failure)
        });
        if let (Some(answer), Some(member)) = (answer, self.table.members.get(&pid)) {
            let fds: Vec<_> = answer.fds.iter().map(AsFd::as_fd).collect();
            _ = rpc::send(&member.rpc_socket, &answer.words, &answer.bytes, &fds);
        }
    }

    /// Gives `None` if the answer comes some other way.
    fn answer(&mut self, pid: i32, mut asked: Packet) -> Result<Option<Packet>> {
        let [method, a, b, c, d, e, f, ..] = asked.words;
        let is_first = pid == self.table.first;
        let member = self.table.members.get_mut(&pid).ok_or(Errno::SRCH)?;
        match Method::ALL.get(size(method)).ok_or(Errno::INVAL)? {
            Method::First if self.table.group.is_some() => return Err(Errno::INVAL),
            Method::First => {
                (member.sandbox, self.table.group) = (Some(int(a)), Some(int(a)));
                if let Some(listener) = asked.fds.pop() {
                    self.watch(&listener, GATE)?;
                    self.gate = Some(CloneGate::new(listener, int(a)));
                }
                // Only now is there a program to signal, or to end.
                self.watch(&self.supervisor, SUPERVISOR)?;
                self.reap();
            }
            Method::CheckLimit => self.check_limit()?,
            Method::Admit => {
                let users = member.users;
                let fds = asked.fds.try_into().map_err(|_| Errno::AGAIN);
                let child = fds.map(|fds| Member::new(fds, Some(pid), users));
                child
                    .and_then(|child| self.admit(int(a), child, int(b)))
                    .inspect_err(|_| self.table.reject(int(b)))?;
            }
            Method::Reaped => {
                self.note_killed(int(a));
                return Ok(Some(Packet::answer(&self.table.reaped(pid, int(a)))));
            }
            Method::SharesFiles => {
                return Ok(Some(Packet::answer(&[self.table.shares_files(pid).into()])));
            }
            Method::Kill => self.kill(pid, a, int(b), [c, d, e, f])?,
            Method::Exists => {
                _ = self
                    .table
                    .select(pid, a, int(b))
                    .first()
                    .ok_or(Errno::SRCH)?
            }
            Method::Foreground => self.hand_over(pid, int(a), int(b))?,
            Method::Users => member.users = [split(a).0, split(b).0],
            Method::Stop if member.sandbox.is_none() => return Err(Errno::SRCH),
            Method::Stop => {
                member.signal_sandbox(SIGSTOP);
                if is_first {
                    self.is_stopped = true;
                    self.tell_supervisor(a.to_le_bytes()[0]);
                    return Ok(None);
                }
            }
            Method::Resume => member.signal_sandbox(SIGCONT),
            Method::Abort => member.signal_sandbox(SIGKILL),
            Method::Passed => self.table.has_passed = true,
            Method::ConnectIpc => self.connect_ipc(asked.fds.pop().ok_or(Errno::MFILE)?)?,
            Method::NextProcess => return self.table.next(int(a)).map(Some),
            Method::Inspect => {
                let sandbox = self.table.members.get(&int(a)).and_then(|it| it.sandbox);
                return super::inspection::inspect(sandbox.ok_or(Errno::SRCH)?, b).map(Some);
            }
            Method::Put => return self.tables.put(asked).map(Some),
            Method::Get => return self.tables.get(&asked).map(Some),
            Method::Exiting => {
                self.ending = is_first.then_some([a, b]).or(self.ending);
                self.has_failed |= c != 0;
                for (total, more) in self.counters.iter_mut().zip(&asked.words[4..]) {
                    *total = total.saturating_add(*more);
                }
                let is_set = |&bit: &usize| (asked.bytes[bit / 8] >> (bit % 8)) & 1 == 1;
                let made = (0..8 * asked.bytes.len())
                    .filter(is_set)
                    .filter_map(Sysno::new);
                self.calls.extend(made.map(|call| call.name()));
                // Closing its socket is the answer.
                self.retire(pid);
            }
        }
        Ok(Some(Packet::default()))
    }

    fn serve_ipc(&mut self) {
        for notice in self.ipc.iter_mut().flat_map(ipc::Server::serve) {
            let (signal, code) = (notice.signal.into(), word(libc::SI_MESGQ));
            let words = [rpc::SIGNAL, signal, code, notice.sender, notice.value];
            _ = self
                .table
                .members
                .get(&notice.pid)
                .map(|it| it.tell(&words));
        }
    }

    fn connect_ipc(&mut self, socket: OwnedFd) -> Result<()> {
        let server = match self.ipc.take() {
            Some(server) => server,
            None => {
                let server = ipc::Server::new(self.run.ids)?;
                self.watch(&server, IPC).map(|()| server)?
            }
        };
        self.ipc.insert(server).accept(socket)
    }

    fn check_limit(&mut self) -> Result<()> {
        match self.run.limits.processes {
            Some(limit) if self.table.count() >= limit as usize => {
                if !std::mem::replace(&mut self.has_named_limit, true) {
                    say(format_args!(
                        "refused a process beyond {limit}; raise --max-processes (limits.processes in a manifest)"
                    ));
                }
                Err(Errno::AGAIN)
            }
            _ => Ok(()),
        }
    }

    fn admit(&mut self, pid: i32, mut child: Member, sandbox: i32) -> Result<()> {
        self.check_limit()?;
        // Its pid may be that of one whose death we have yet to hear of.
        self.note_killed(pid);
        self.table.claim(&mut child, sandbox)?;
        if self.switch.is_none() {
            child.signal_sandbox(SIGKILL);
        }
        rpc::send(&child.rpc_socket, &[], &[], &[])?;
        self.watch(&child.rpc_socket, pid)?;
        self.table.members.insert(pid, child);
        Ok(())
    }

    /// As in Linux, it succeeds if it reaches anyone.
    fn kill(&mut self, asker: i32, target: u64, id: i32, details: [u64; 4]) -> Result<()> {
        let mut outcome = Err(Errno::SRCH);
        for pid in self.table.select(asker, target, id) {
            let sent = self.table.kill(asker, pid, details);
            let continues_first = pid == self.table.first && int(details[0]) == SIGCONT;
            if continues_first && self.is_stopped {
                self.wake_supervisor();
            }
            outcome = outcome.or(sent);
        }
        outcome
    }

    /// A job in the background must not take the terminal, nor give it to a process outside the run.
    fn hand_over(&mut self, asker: i32, present: i32, new: i32) -> Result<()> {
        let job = self.run.ids.group;
        let is_ours = new == job
            || !self
                .table
                .select(asker, Target::Group as u64, new)
                .is_empty();
        if !is_ours || (present != job && Some(present) != self.foreground) {
            return Err(Errno::PERM);
        }
        self.foreground = Some(new);
        Ok(())
    }
}
