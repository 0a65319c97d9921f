//! What holds sandboxes that clone themselves without asking.
//!
//! They can leave neither the first one's process group nor its filters.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use limen_protocol::layout::{MAX_VPROCS, MAX_WATCHERS};
use limen_protocol::seccomp::{Action, Filter, Instruction, Rule};
use rustix::io::Result;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::sys::{self, fd, input, output, word};

/// A pipe that nobody uses. When one end closes, however its holder ended, the
/// kernel sends `SIGKILL` in place of `SIGIO` to the group that owns the other.
pub struct KillSwitch(pub [OwnedFd; 2]);

impl KillSwitch {
    pub fn new() -> Result<Self> {
        Ok(Self(pipe_with(PipeFlags::CLOEXEC)?.into()))
    }

    /// It takes no lock.
    pub fn arm(&self, group: i32) -> Result<()> {
        let steps = [
            (libc::F_SETOWN, -group),
            (sys::F_SETSIG, libc::SIGKILL),
            (libc::F_SETFL, libc::O_ASYNC),
        ];
        for end in &self.0 {
            for (command, value) in steps {
                // SAFETY: these commands take a number.
                unsafe { sys::call(libc::SYS_fcntl, [fd(end), word(command), word(value)]) }?;
            }
        }
        Ok(())
    }
}

/// Has each `clone` of this process and its offspring wait for a [`CloneGate`]. It takes no lock.
pub fn install_gate() -> Result<OwnedFd> {
    let filter = Filter {
        required: &[],
        rules: &[Rule {
            call: syscalls::Sysno::clone as u32,
            conditions: &[],
            action: Action::Notify,
        }],
        otherwise: Action::Allow,
    };
    let mut buffer = [Instruction::default(); 8];
    let program = filter.assemble(&mut buffer);
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER.into(),
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: it reads the program, and gives a descriptor.
    unsafe { sys::open(libc::SYS_seccomp, [mode, flags, input(&program)]) }
}

/// Keeps the sandboxes, and the threads of each, within the limit on processes.
pub struct CloneGate {
    pub listener: OwnedFd,
    group: i32,
    /// No fewer than there are.
    sandboxes: u32,
}

impl CloneGate {
    pub fn new(listener: OwnedFd, group: i32) -> Self {
        let sandboxes = 1;
        Self {
            listener,
            group,
            sandboxes,
        }
    }

    pub fn note_end(&mut self) {
        self.sandboxes = self.sandboxes.saturating_sub(1);
    }

    /// A `clone` that was let through may have failed, so the last word is the host's.
    fn count(&self) -> Option<u32> {
        let pids = fs::read_dir("/proc").ok()?.flatten();
        let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let ours = pids.filter(|&pid| sys::group_of(pid) == Ok(self.group));
        ours.count().try_into().ok()
    }

    fn allows(&mut self, thread: u32, flags: u64, limit: u32) -> bool {
        if flags & word(libc::CLONE_THREAD) != 0 {
            let most = 2 + MAX_VPROCS + MAX_WATCHERS;
            let threads = fs::metadata(format!("/proc/{thread}/task"));
            return threads.is_ok_and(|threads| threads.nlink() < most as u64);
        }
        if self.sandboxes >= limit {
            self.sandboxes = self.count().unwrap_or(limit);
        }
        let has_room = self.sandboxes < limit;
        self.sandboxes += u32::from(has_room);
        has_room
    }

    /// Answers the `clone` that waits.
    pub fn answer(&mut self, limit: u32) {
        const RECEIVE: u64 = 0xc050_2100;
        const SEND: u64 = 0xc018_2101;
        let listener = fd(self.listener.as_fd());
        // SAFETY: zeroes are a value of it, and the request fills it.
        let asked = unsafe {
            let mut asked: libc::seccomp_notif = std::mem::zeroed();
            sys::call(libc::SYS_ioctl, [listener, RECEIVE, output(&mut asked)]).map(|_| asked)
        };
        let Ok(asked) = asked else { return };
        // The flags are in a register, so they cannot change before the call goes on.
        let allowed = self.allows(asked.pid, asked.data.args[0], limit);
        let mut answer = libc::seccomp_notif_resp {
            id: asked.id,
            val: 0,
            error: if allowed { 0 } else { -libc::EAGAIN },
            flags: allowed.into(),
        };
        // SAFETY: the request reads that structure. It fails if the caller has gone.
        _ = unsafe { sys::call(libc::SYS_ioctl, [listener, SEND, output(&mut answer)]) };
    }
}
