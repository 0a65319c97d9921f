//! The run's processes, as the keeper knows them. Each goes by its delegate's pid.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
use limen_protocol::join;
use rustix::io::{Errno, Result};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::delegate::Run;
use crate::rpc::{self, ENDED, SIGNAL, Target};
use crate::sys::{self, ChildExit, fd, int, output, word};

/// How many ends of sandboxes that no delegate has claimed yet are remembered.
const UNCLAIMED: usize = 4096;
/// With this many bytes waiting for a delegate, signals are refused. So its sandbox's end fits.
const BACKLOG: i32 = 100 << 10;

/// A process that has not ended.
pub struct Member {
    pub rpc_socket: OwnedFd,
    event_socket: OwnedFd,
    pidfd: OwnedFd,
    /// Until it has ended. It is our child, so its pid is no other's.
    pub sandbox: Option<i32>,
    /// Its nearest ancestor that has not ended.
    pub ancestor: Option<i32>,
    /// Its real and saved user.
    pub users: [u32; 2],
    /// With those of the children that it has waited for.
    pub usage: Usage,
}

/// Nanoseconds of CPU, and KiB resident at most.
pub type Usage = [u64; 2];

fn add(total: &mut Usage, [time, resident]: Usage) {
    *total = [total[0] + time, total[1].max(resident)];
}

impl Member {
    pub fn new(
        [rpc_socket, event_socket, pidfd]: [OwnedFd; 3],
        ancestor: Option<i32>,
        users: [u32; 2],
    ) -> Self {
        Self {
            rpc_socket,
            event_socket,
            pidfd,
            sandbox: None,
            ancestor,
            users,
            usage: [0; 2],
        }
    }

    pub fn signal_sandbox(&self, signal: i32) {
        if let Some(sandbox) = self.sandbox {
            // SAFETY: it takes no pointer.
            _ = unsafe { sys::call(libc::SYS_kill, [word(sandbox), word(signal)]) };
        }
    }

    pub fn tell(&self, words: &[u64]) -> Result<()> {
        let mut waiting = 0i32;
        let args = [fd(&self.event_socket), libc::TIOCOUTQ, output(&mut waiting)];
        // SAFETY: this request writes one `int`.
        unsafe { sys::call(libc::SYS_ioctl, args) }?;
        if waiting > BACKLOG && words[0] != ENDED {
            return Err(Errno::AGAIN);
        }
        rpc::send(&self.event_socket, words, &[], &[])
    }

    fn note_end(&mut self, ending: &ChildExit) {
        self.sandbox = None;
        add(&mut self.usage, ending.usage);
        _ = self.tell(&[ENDED, word(ending.status)]);
        // It may have been stopped, and has yet to write what is buffered.
        _ = sys::signal(&self.pidfd, SIGCONT);
    }
}

pub struct ProcessTable {
    run: Arc<Run>,
    pub first: i32,
    /// The process group of all sandboxes.
    pub group: Option<i32>,
    pub members: HashMap<i32, Member>,
    /// Those that have ended, with their pidfds, until they are waited for.
    zombies: HashMap<i32, (OwnedFd, Usage)>,
    /// The latest that are zombies no more.
    recently_reaped: VecDeque<(i32, Usage)>,
    unclaimed: VecDeque<ChildExit>,
    /// One has sent a file that another may take for its own alone.
    pub has_passed: bool,
}

impl ProcessTable {
    pub fn new(run: Arc<Run>, first: i32, member: Member) -> Self {
        Self {
            run,
            first,
            group: None,
            members: [(first, member)].into(),
            zombies: HashMap::new(),
            recently_reaped: VecDeque::new(),
            unclaimed: VecDeque::new(),
            has_passed: false,
        }
    }

    /// Like Linux, it counts zombies.
    pub fn count(&mut self) -> usize {
        self.reap_orphans();
        self.members.len() + self.zombies.len()
    }

    /// Whether that is a sandbox that we have yet to wait for. The id of one of its threads is
    /// not: that would pass to a process outside the run without our knowing.
    fn is_sandbox(&self, pid: i32) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let is_child = |pid| waitid(WaitId::Pid(pid), options).is_ok();
        Pid::from_raw(pid.max(0)).is_some_and(is_child) && sys::group_of(pid).ok() == self.group
    }

    /// Gives a member the sandbox that its parent's has named, if that is one and nobody's.
    pub fn claim(&mut self, member: &mut Member, sandbox: i32) -> Result<()> {
        let is_its = |other: &Member| other.sandbox == Some(sandbox);
        if self.members.values().any(is_its) {
            return Err(Errno::INVAL);
        }
        if self.is_sandbox(sandbox) {
            member.sandbox = Some(sandbox);
            return Ok(());
        }
        let at = self.unclaimed.iter().rposition(|it| it.pid == sandbox);
        let ending = at.and_then(|at| self.unclaimed.remove(at));
        member.note_end(&ending.ok_or(Errno::INVAL)?);
        Ok(())
    }

    /// Kills a sandbox that will have no delegate.
    pub fn reject(&self, sandbox: i32) {
        let is_claimed = self.members.values().any(|it| it.sandbox == Some(sandbox));
        if !is_claimed && self.is_sandbox(sandbox) {
            // SAFETY: it takes no pointer.
            _ = unsafe { sys::call(libc::SYS_kill, [word(sandbox), word(SIGKILL)]) };
        }
    }

    /// Waits for the sandboxes that have ended, tells their delegates, and counts them.
    pub fn reap(&mut self) -> usize {
        let mut count = 0;
        while let Some(ending) = self.group.and_then(|group| sys::reap(-group, false)) {
            count += 1;
            let mut members = self.members.values_mut();
            match members.find(|it| it.sandbox == Some(ending.pid)) {
                Some(member) => member.note_end(&ending),
                None if self.unclaimed.len() < UNCLAIMED => self.unclaimed.push_back(ending),
                None => {
                    self.unclaimed.pop_front();
                    self.unclaimed.push_back(ending);
                }
            }
        }
        self.reap_orphans();
        count
    }

    /// Waits for the orphans that have ended, and forgets those that nobody will report.
    fn reap_orphans(&mut self) {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let is_there = |pidfd: &OwnedFd| sys::signal(pidfd, 0) != Err(Errno::SRCH);
        let gone = self.zombies.iter().filter(|(_, (pidfd, _))| {
            _ = waitid(WaitId::PidFd(pidfd.as_fd()), options);
            !is_there(pidfd)
        });
        for pid in gone.map(|(&pid, _)| pid).collect::<Vec<_>>() {
            // Its parent may be about to ask for its usage.
            if let Some((_, usage)) = self.zombies.remove(&pid) {
                self.recently_reaped.truncate(UNCLAIMED - 1);
                self.recently_reaped.push_front((pid, usage));
            }
        }
    }

    /// Takes a process off the list of the living, and gives its socket.
    pub fn retire(&mut self, pid: i32) -> Option<OwnedFd> {
        let member = self.members.remove(&pid)?;
        member.signal_sandbox(SIGKILL);
        for other in self.members.values_mut() {
            if other.ancestor == Some(pid) {
                other.ancestor = member.ancestor;
            }
        }
        // The first stays a zombie until the run ends, so that no other gets its pid.
        if pid != self.first {
            self.zombies.insert(pid, (member.pidfd, member.usage));
        }
        Some(member.rpc_socket)
    }

    /// `Method::Reaped`.
    pub fn reaped(&mut self, parent: i32, child: i32) -> Usage {
        let recently_reaped = || Some(self.recently_reaped.iter().find(|it| it.0 == child)?.1);
        let zombie = self.zombies.remove(&child).map(|zombie| zombie.1);
        let usage = zombie.or_else(recently_reaped).unwrap_or_default();
        if let Some(parent) = self.members.get_mut(&parent) {
            add(&mut parent.usage, usage);
        }
        usage
    }

    /// `Method::NextProcess`. A zombie stands for its own sandbox.
    pub fn next(&mut self, from: i32) -> Result<rpc::Packet> {
        self.reap_orphans();
        let all = self.members.keys().chain(self.zombies.keys()).copied();
        let pid = all.filter(|&pid| pid >= from).min().ok_or(Errno::SRCH)?;
        let sandbox = self.members.get(&pid).and_then(|it| it.sandbox);
        Ok(rpc::Packet::answer(&[
            word(pid),
            word(sandbox.unwrap_or(pid)),
        ]))
    }

    /// `Method::SharesFiles`.
    pub fn shares_files(&self, pid: i32) -> bool {
        self.has_passed || self.members.values().any(|it| it.ancestor == Some(pid))
    }

    /// The processes that are meant, zombies included.
    pub fn select(&mut self, asker: i32, target: u64, id: i32) -> Vec<i32> {
        self.reap_orphans();
        let all = self.members.keys().chain(self.zombies.keys()).copied();
        let ids = &self.run.ids;
        let is_meant = |&pid: &i32| match target {
            _ if target == Target::Process as u64 => pid == id,
            _ if target == Target::Group as u64 => {
                sys::group_of(pid).is_ok_and(|group| ids.job_or(group) == id)
            }
            _ => pid != asker,
        };
        all.filter(is_meant).collect()
    }

    /// `Method::Kill`, for one process.
    pub fn kill(&self, asker: i32, pid: i32, [signal, code, value, user]: [u64; 4]) -> Result<()> {
        let sender = self.members.get(&asker).ok_or(Errno::SRCH)?;
        let Some(member) = self.members.get(&pid) else {
            return Ok(());
        };
        let is_same_user = |own: &u32| *own == sender.users[0] || u64::from(*own) == user;
        if user != 0 && int(signal) != SIGCONT && !member.users.iter().any(is_same_user) {
            return Err(Errno::PERM);
        }
        match int(signal) {
            _ if member.sandbox.is_none() => {}
            0 => {}
            SIGKILL => member.signal_sandbox(SIGKILL),
            // These are real, so that the kernel orders them and tells the parent.
            real @ (SIGSTOP | SIGCONT | SIGTSTP | SIGTTIN | SIGTTOU) if pid != self.first => {
                if matches!(real, SIGSTOP | SIGCONT) {
                    member.signal_sandbox(real);
                }
                sys::signal(&member.pidfd, real)?;
            }
            number => {
                let asker = if asker == self.first {
                    self.run.ids.pid
                } else {
                    asker
                };
                let from = join(asker.unsigned_abs(), sender.users[0]);
                let told = member.tell(&[SIGNAL, signal, code, from, value]);
                // Linux too has a limit on real-time signals only.
                if told == Err(Errno::AGAIN) && number >= 32 {
                    return told;
                }
            }
        }
        // Release: whoever sees the count finds the signal.
        self.run.signals_sent.fetch_add(1, Release);
        Ok(())
    }
}
