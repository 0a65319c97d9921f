//! What delegates ask of the zygote. They all share one socket to it, and each message brings
//! another for the answer.

use std::os::fd::{AsFd, OwnedFd};

use limen_policy::packet;
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;
use rustix::process::Pid;
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use crate::delegate::Run;
use crate::rpc::{self, Packet};
use crate::sys::{int, word};

/// The asker is free for another sandbox.
const IDLE: u64 = 0;
/// The caller's terminal is to go to the group in the next word.
const FOREGROUND: u64 = 1;
/// The most delegates that wait for a sandbox. Others end.
const MAX_IDLE: usize = 16;

fn ask(run: &Run, words: &[u64]) -> Result<Packet> {
    let (ours, theirs) = packet::pair()?;
    rpc::send(
        run.zygote.as_ref().ok_or(Errno::PIPE)?,
        words,
        &[],
        &[theirs.as_fd()],
    )?;
    drop(theirs);
    rpc::receive(ours, RecvFlags::empty())
}

/// Waits for a sandbox that needs a delegate, and gives its pid and its channel.
pub fn next_sandbox(run: &Run) -> Option<(i32, OwnedFd)> {
    let mut answer = ask(run, &[IDLE]).ok()?;
    Some((int(answer.words[0]), answer.fds.pop()?))
}

/// Hands the caller's terminal to one of the run's groups. Only the zygote still has it as its own.
pub fn hand_over(run: &Run, group: i32) -> Result<()> {
    match ask(run, &[FOREGROUND, word(group)])?.words[0] {
        0 => Ok(()),
        errno => Err(Errno::from_raw_os_error(int(errno))),
    }
}

/// The zygote's side.
pub struct Service {
    pub socket: OwnedFd,
    idle: Vec<OwnedFd>,
    /// The group to which the run last handed the caller's terminal.
    foreground: Option<i32>,
}

impl Service {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            idle: Vec::new(),
            foreground: None,
        }
    }

    /// Serves the message that is waiting.
    pub fn serve(&mut self, run: &Run) -> Result<()> {
        let mut asked = rpc::receive(&self.socket, RecvFlags::DONTWAIT)?;
        let asker = asked.fds.pop().ok_or(Errno::MFILE)?;
        if asked.words[0] == FOREGROUND {
            let failure = self.hand_over(run, int(asked.words[1])).err();
            rpc::send(
                asker,
                &[word(failure.map_or(0, Errno::raw_os_error))],
                &[],
                &[],
            )?;
        } else if self.idle.len() < MAX_IDLE {
            self.idle.push(asker);
        }
        Ok(())
    }

    /// Gives a sandbox to an idle delegate, and says whether there was one.
    pub fn assign(&mut self, sandbox: i32, channel: &OwnedFd) -> bool {
        let takes = |it: OwnedFd| rpc::send(it, &[word(sandbox)], &[], &[channel.as_fd()]).is_ok();
        std::iter::from_fn(|| self.idle.pop()).any(takes)
    }

    /// A job in the background must not take the terminal.
    fn hand_over(&mut self, run: &Run, group: i32) -> Result<()> {
        let terminal = run.terminal.as_ref().ok_or(Errno::NOTTY)?;
        let present = tcgetpgrp(terminal)?.as_raw_nonzero().get();
        if present != run.ids.group && Some(present) != self.foreground {
            return Err(Errno::PERM);
        }
        tcsetpgrp(terminal, Pid::from_raw(group.max(0)).ok_or(Errno::INVAL)?)?;
        self.foreground = Some(group);
        Ok(())
    }
}
