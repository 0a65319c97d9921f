//! Signalling and ending the run's processes, and no others.
//!
//! They can leave neither the keeper's descendants nor their filters.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use limen_policy::ids::Ids;
use limen_protocol::channel::RELAYED;
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::sys::{self, fd, input, word};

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
