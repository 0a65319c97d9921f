//! What the program inherits from whoever started us.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use rustix::process::{Resource, getrlimit};

use crate::sys::{self, output, word};

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);
static CLOSED: AtomicU8 = AtomicU8::new(0);

/// Before `main`, Rust's runtime ignores SIGPIPE and opens /dev/null in place of
/// a closed standard descriptor. This runs earlier still.
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
static BEFORE_THE_RUNTIME: extern "C" fn() = {
    extern "C" fn remember() {
        IGNORED_SIGPIPE.store(is_ignored(libc::SIGPIPE), Relaxed);
        for fd in 0..3 {
            // SAFETY: F_GETFD takes no pointer and changes nothing.
            let closed = unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0;
            CLOSED.fetch_or(u8::from(closed) << fd, Relaxed);
        }
    }
    remember
};

fn is_ignored(signal: i32) -> bool {
    let mut action = [0usize; 4];
    let args = [word(signal), 0, output(&mut action), 8];
    // SAFETY: the kernel's `struct sigaction` is four words, of which the handler is the first.
    unsafe { sys::call(libc::SYS_rt_sigaction, args) }.is_ok() && action[0] == libc::SIG_IGN
}

/// The supervisor's ids, which the program's first process has for its own.
#[derive(Clone, Copy)]
pub struct Ids {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// The pids of the keeper and of the first delegate, once they run.
    pub keeper: i32,
    pub first: i32,
}

impl Ids {
    pub fn is_first(&self) -> bool {
        std::process::id() == self.first.unsigned_abs()
    }

    /// The host's id of a process or a session, as the program knows it.
    pub fn shown(&self, real: i32) -> i32 {
        if real == self.first { self.pid } else { real }
    }

    pub fn real(&self, shown: i32) -> i32 {
        if shown == self.pid { self.first } else { shown }
    }

    /// Without a terminal, the first delegate is in the keeper's group in place of the job's.
    pub fn job_or(&self, group: i32) -> i32 {
        if group == self.keeper {
            self.group
        } else {
            group
        }
    }

    pub fn shown_group(&self, real: i32) -> i32 {
        self.shown(self.job_or(real))
    }

    pub fn real_group(&self, shown: i32) -> i32 {
        if shown == self.group {
            shown
        } else {
            self.real(shown)
        }
    }

    /// What this process takes for its pid, its parent's, its group and its session.
    pub fn own(&self) -> [i32; 4] {
        // SAFETY: these take no pointer.
        let (pid, parent) = unsafe { (libc::getpid(), libc::getppid()) };
        let parent = match parent {
            _ if pid == self.first => self.parent,
            _ if parent == self.keeper => 1,
            _ => self.shown(parent),
        };
        let group = self.shown_group(sys::group_of(0).unwrap_or(0));
        let session = self.shown(sys::session_of(0).unwrap_or(0));
        [self.shown(pid), parent, group, session]
    }
}

pub struct Caller {
    pub ids: Ids,
    /// Signals; bit 0 is signal 1.
    pub ignored: u64,
    pub blocked: u64,
    pub soft_files: u64,
    /// Which of descriptors 0 to 2 were open.
    pub open: [bool; 3],
}

impl Caller {
    /// Call before changing any of it.
    pub fn observe() -> Self {
        let ignored = (1..=64).filter(|&signal| match signal {
            libc::SIGPIPE => IGNORED_SIGPIPE.load(Relaxed),
            _ => is_ignored(signal),
        });
        // SAFETY: these take no pointer. Unlike rustix's, they may give the 0 of another namespace.
        let (pid, parent, group, session) = unsafe {
            (
                libc::getpid(),
                libc::getppid(),
                libc::getpgrp(),
                libc::getsid(0),
            )
        };
        Self {
            ids: Ids {
                pid,
                parent,
                group,
                session,
                keeper: -1,
                first: -1,
            },
            ignored: ignored.fold(0, |set, signal| set | (1 << (signal - 1))),
            blocked: sys::mask_signals(libc::SIG_BLOCK, 0),
            soft_files: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            open: [0, 1, 2].map(|fd| (CLOSED.load(Relaxed) >> fd) & 1 == 0),
        }
    }
}
