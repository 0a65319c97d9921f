//! What the program inherits from whoever started us.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

pub use limen_policy::ids::Ids;
use rustix::fs::Mode;
use rustix::process::{Resource, getrlimit, umask};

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

pub struct Caller {
    pub ids: Ids,
    /// Signals; bit 0 is signal 1.
    pub ignored: u64,
    pub blocked: u64,
    pub soft_files: u64,
    pub umask: u32,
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
        let umask = umask(Mode::empty());
        rustix::process::umask(umask);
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
            umask: umask.bits(),
            open: [0, 1, 2].map(|fd| (CLOSED.load(Relaxed) >> fd) & 1 == 0),
        }
    }
}
