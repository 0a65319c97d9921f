//! Calls on local files. Their bytes go straight between the program's memory and the kernel.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use limen_protocol::call::HERE;
use limen_protocol::layout::Setting;
use limen_protocol::reply::Kind;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::*;
use syscalls::Sysno;

use super::fd::Local;
use super::poller;
use crate::files::file::{Direction, File};
use crate::task::{signal, time, wait};
use crate::user::{self, Buffers};
use crate::{Errno, Result, link, platform};

/// The requests that only ask about a file.
pub const QUERIES: &[u32] = &[FIONREAD, TIOCOUTQ, TCGETS, TCGETS2, TIOCGWINSZ];
/// Those that change a terminal as any of its users may.
pub const TERMINAL_CHANGES: &[u32] = &[
    TCSETS, TCSETSW, TCSETSF, TCSETS2, TCSETSW2, TCSETSF2, TCFLSH, TCXONC, TCSBRK,
];
/// The requests that concern the caller's own session, and so that no delegate can make.
pub const JOB_CONTROL: &[u32] = &[TIOCGPGRP, TIOCSPGRP, TIOCGSID, TIOCSCTTY, TIOCNOTTY];
/// The options that servers set on each connection, by level.
pub const TCP_OPTIONS: &[u32] = &[
    TCP_NODELAY,
    TCP_CORK,
    TCP_KEEPIDLE,
    TCP_KEEPINTVL,
    TCP_KEEPCNT,
    TCP_QUICKACK,
];
pub const SOCKET_OPTIONS: &[u32] = &[SO_KEEPALIVE, SO_REUSEADDR];
/// The flags that a send may have. With `MSG_FASTOPEN` it would connect.
pub const SEND_FLAGS: u32 =
    MSG_OOB | MSG_DONTROUTE | MSG_DONTWAIT | MSG_EOR | MSG_CONFIRM | MSG_NOSIGNAL | MSG_MORE;

/// Nanoseconds between two tries for a lock that another thread must not wait for.
const LOCK_RETRY: u64 = 1_000_000;

/// The process may hold record locks on local files.
static HAS_LOCKS: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn has_locks() -> bool {
    HAS_LOCKS.load(Relaxed)
}

/// Runs a call on a terminal. The kernel stops a job in the background for it, unless the program
/// blocks or ignores the signal, which the kernel is told for so long.
pub fn on_terminal(call: impl FnOnce() -> Result) -> Result {
    let is_off = |it: &u32| {
        signal::blocked() & signal::bit(*it) != 0 || signal::action(*it).handler == signal::IGNORE
    };
    let off = [SIGTTIN, SIGTTOU].map(|it| Some(it).filter(is_off));
    off.iter()
        .flatten()
        .for_each(|&it| platform::ignore_signal(it, true));
    let result = call();
    off.iter()
        .flatten()
        .for_each(|&it| platform::ignore_signal(it, false));
    result
}

pub fn changes_terminals() -> bool {
    link::setting(Setting::ChangesTerminals) != 0
}

/// Whether the filter allows an `ioctl` request on a local file, beside those of [`JOB_CONTROL`].
pub fn is_allowed(request: u32) -> bool {
    QUERIES.contains(&request) || (TERMINAL_CHANGES.contains(&request) && changes_terminals())
}

/// Whether the filter allows `setsockopt` with this option.
#[inline]
pub fn is_allowed_option(level: u32, name: u32) -> bool {
    (level == IPPROTO_TCP as u32 && TCP_OPTIONS.contains(&name))
        || (level == SOL_SOCKET && SOCKET_OPTIONS.contains(&name))
}

/// `ioctl`, with a request that the filter allows.
pub fn ioctl(fd: usize, request: u32, argument: usize) -> Result {
    // SAFETY: the argument is a number, the program's pointer, or the caller's to an `int`.
    on_terminal(|| unsafe { super::wait(Sysno::ioctl, [fd, request as usize, argument]) })
}

impl File {
    /// Whether the kernel may keep the current thread until the file is ready.
    #[inline]
    fn may_wait_in_kernel(&self, way: Direction) -> bool {
        let has_timeout = self
            .socket()
            .is_ok_and(|it| it.timeouts[way as usize].get() != 0);
        !has_timeout && poller::is_alone_for_good()
    }

    /// Whether no other process can have cleared its `O_NONBLOCK`.
    #[inline]
    pub(super) fn never_waits(&self) -> bool {
        self.flags.get() & O_NONBLOCK != 0 && !self.shares_flags.get()
    }
}

impl Local {
    /// Reads or writes once, from offset `at` of the buffers on. It gives `EAGAIN` rather than hold
    /// up other threads, and `None` if only the delegate can see to that.
    #[inline]
    pub fn transfer(
        &self,
        file: &File,
        way: Direction,
        buffers: &Buffers,
        at: usize,
        offset: u64,
    ) -> Option<Result> {
        let (call, parts) = (
            [Sysno::preadv2, Sysno::pwritev2][way as usize],
            buffers.parts(at),
        );
        let with = |flags: u32| {
            [
                self.fd.raw(),
                parts.as_ptr() as usize,
                parts.len(),
                offset as usize,
                0,
                flags as usize,
            ]
        };
        // SAFETY: the kernel reads the parts, which name the program's memory or the caller's.
        let result = unsafe {
            if !file.is_pollable() || offset != HERE || (file.never_waits() && !self.is_terminal) {
                super::call(call, with(0))
            } else if file.may_wait_in_kernel(way) {
                match self.is_terminal {
                    true => on_terminal(|| super::wait(call, with(0))),
                    false => super::wait(call, with(0)),
                }
            } else if self.always_waits.get() {
                return None;
            } else {
                let result = super::call(call, with(RWF_NOWAIT));
                self.always_waits.set(result == Err(Errno::EOPNOTSUPP));
                return Some(result).filter(|_| !self.always_waits.get());
            }
        };
        Some(result)
    }

    /// Sends or receives once on a TCP socket, which has no use for addresses or control messages.
    #[inline]
    pub fn message(
        &self,
        file: &File,
        way: Direction,
        buffers: &Buffers,
        at: usize,
        flags: u32,
    ) -> Result<(usize, u32)> {
        let (call, parts) = (
            [Sysno::recvmsg, Sysno::sendmsg][way as usize],
            buffers.parts(at),
        );
        // A `struct msghdr`, whose last word gets the flags of what was received.
        let mut header = [0, 0, parts.as_ptr() as usize, parts.len(), 0, 0, 0];
        let (fd, address) = (self.fd.raw(), header.as_mut_ptr() as usize);
        let waits =
            flags & MSG_DONTWAIT == 0 && !file.never_waits() && file.may_wait_in_kernel(way);
        // SAFETY: the header names the parts, and those the program's memory or the caller's.
        let count = unsafe {
            match waits {
                true => super::wait(call, [fd, address, flags as usize]),
                false => super::call(call, [fd, address, (flags | MSG_DONTWAIT) as usize]),
            }
        }?;
        Ok((count, header[6] as u32))
    }

    /// `sendfile`, unless it could wait for `to`. `at` is the address of an offset, or 0.
    #[inline]
    pub fn send_file(&self, to: &File, at: usize, len: usize) -> Option<Result> {
        let target = to.local().filter(|_| to.as_virtual().is_none())?;
        let is_prompt = to.kind == Kind::File || (to.never_waits() && !target.is_terminal);
        // SAFETY: it reads and writes the program's offset.
        is_prompt.then(|| unsafe {
            super::call(Sysno::sendfile, [target.fd.raw(), self.fd.raw(), at, len])
        })
    }

    #[inline]
    pub fn seek(&self, offset: i64, whence: u32) -> Result {
        // SAFETY: it takes numbers.
        unsafe {
            super::call(
                Sysno::lseek,
                [self.fd.raw(), offset as usize, whence as usize],
            )
        }
    }

    #[inline]
    pub fn list(&self, to: usize, len: u32) -> Result {
        // SAFETY: it writes to the program's memory.
        unsafe { super::call(Sysno::getdents64, [self.fd.raw(), to, len as usize]) }
    }

    /// `setsockopt`, if the filter allows the option.
    #[inline]
    pub fn set_option(&self, level: u32, name: u32, from: usize, len: usize) -> Option<Result> {
        let arguments = [self.fd.raw(), level as usize, name as usize, from, len];
        // SAFETY: it reads the program's memory.
        is_allowed_option(level, name).then(|| unsafe { super::call(Sysno::setsockopt, arguments) })
    }

    /// A lock command of `fcntl`. `lock` is the address of a `struct flock`.
    pub fn lock(&self, command: u32, lock: usize) -> Result {
        let with = |command: u32| [self.fd.raw(), command as usize, lock];
        let prompt = match command {
            F_SETLKW => F_SETLK,
            F_OFD_SETLKW => F_OFD_SETLK,
            _ => command,
        };
        HAS_LOCKS.fetch_or(prompt == F_SETLK, Relaxed);
        while prompt != command && !poller::is_alone_for_good() {
            // SAFETY: it reads the structure, which is the program's or the caller's.
            match unsafe { super::call(Sysno::fcntl, with(prompt)) } {
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                result => return result,
            }
            match wait::pause(time::after(LOCK_RETRY)) {
                Ok(()) | Err(Errno::ETIMEDOUT) => {}
                Err(errno) => return Err(errno),
            }
        }
        // SAFETY: it reads and may change the structure, which is the program's or the caller's.
        unsafe { super::wait(Sysno::fcntl, with(command)) }?;
        if matches!(command, F_GETLK | F_OFD_GETLK) {
            let holder = lock + core::mem::offset_of!(flock, l_pid);
            user::write(holder, link::shown_pid(user::read(holder)?))?;
        }
        Ok(0)
    }
}
