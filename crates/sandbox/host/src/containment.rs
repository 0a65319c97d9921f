//! What holds sandboxes that clone themselves without asking.
//!
//! They can leave neither the keeper's descendants nor their filters.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use limen_policy::ids::Ids;
use limen_protocol::channel::RELAYED;
use limen_protocol::layout::{MAX_VPROCS, MAX_WATCHERS};
use limen_protocol::seccomp::{Action, Filter, Instruction, Rule};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::say::say;
use crate::sys::{self, fd, input, output, word};

/// The name of the memory file that each sandbox executes.
pub const IMAGE_NAME: &str = "limen-libos";

/// Takes hold of one of the run's processes, so that its pid cannot pass to another meanwhile.
pub fn open_member(ids: &Ids, pid: i32) -> Option<OwnedFd> {
    let pidfd = pidfd_open(Pid::from_raw(pid.max(0))?, PidfdFlags::empty()).ok()?;
    ids.member(pid).map(|_| pidfd)
}

pub fn runs_an_image(pid: i32) -> bool {
    let prefix = format!("/memfd:{IMAGE_NAME} ");
    fs::read_link(format!("/proc/{pid}/exe"))
        .is_ok_and(|it| it.as_os_str().as_bytes().starts_with(prefix.as_bytes()))
}

/// Kills those of the run's processes that are meant, and the children that they make meanwhile.
pub fn kill_all(ids: &Ids, is_meant: impl Fn(i32) -> bool) {
    let mut killed = std::collections::HashSet::new();
    // One that forks and exits in a loop can slip through one look, so it takes two that find nobody.
    let mut quiet = 0;
    while quiet < 2 {
        quiet += 1;
        for (pid, _) in ids.members() {
            if let Some(pidfd) =
                open_member(ids, pid).filter(|_| is_meant(pid) && killed.insert(pid))
            {
                _ = sys::signal(pidfd, libc::SIGKILL);
                quiet = 0;
            }
        }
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
    ids: Ids,
    /// No fewer than there are.
    sandboxes: u32,
    has_named_limit: bool,
}

impl CloneGate {
    pub fn new(listener: OwnedFd, ids: Ids) -> Self {
        Self {
            listener,
            ids,
            sandboxes: 1,
            has_named_limit: false,
        }
    }

    fn allows(&mut self, thread: u32, flags: u64, limit: u32) -> bool {
        if flags & word(libc::CLONE_THREAD) != 0 {
            let most = 2 + MAX_VPROCS + MAX_WATCHERS;
            let threads = fs::metadata(format!("/proc/{thread}/task"));
            return threads.is_ok_and(|threads| threads.nlink() < most as u64);
        }
        if self.sandboxes >= limit {
            // Like Linux, it counts zombies.
            self.sandboxes = self.ids.members().len().try_into().unwrap_or(limit);
        }
        let has_room = self.sandboxes < limit;
        self.sandboxes += u32::from(has_room);
        if !has_room && !std::mem::replace(&mut self.has_named_limit, true) {
            say(format_args!(
                "refused a process beyond {limit}; raise --max-processes (limits.processes in a manifest)"
            ));
        }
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

/// Signals one of the run's processes for another, with the code that it is to see. `details` are
/// the sender's pid and user, and the value.
pub fn relay(ids: &Ids, pid: i32, [signal, code]: [i32; 2], details: [u64; 2]) -> Result<()> {
    let pidfd = open_member(ids, pid).ok_or(Errno::SRCH)?;
    // A `siginfo_t`. The kernel takes no other code from us, so the true one goes in `si_errno`.
    let mut info = [0; 16];
    info[..2].copy_from_slice(&[
        word(signal) | (word(RELAYED - code) << 32),
        word(libc::SI_QUEUE),
    ]);
    info[2..4].copy_from_slice(&details);
    // SAFETY: it reads the structure.
    unsafe {
        sys::call(
            libc::SYS_pidfd_send_signal,
            [fd(&pidfd), word(signal), input(&info)],
        )
    }
    .map(drop)
}
