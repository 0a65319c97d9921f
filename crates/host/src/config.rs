//! What to run, and what it may reach.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use limen_ring::layout::MAX_VPROCS;

/// What the program may reach beyond the default policy.
#[derive(Clone, Debug, Default)]
pub struct Grants {
    /// Files and folders to read.
    pub read: Vec<PathBuf>,
    /// Files and folders to read and change.
    pub write: Vec<PathBuf>,
    /// All TCP and UDP traffic.
    pub net: bool,
    /// Addresses to serve on. Port 0 is any port.
    pub listen: Vec<SocketAddr>,
    /// Addresses to connect or send to. Port 0 is any port.
    pub connect: Vec<SocketAddr>,
    /// Unix sockets, by path or as `@name`.
    pub unix: Vec<PathBuf>,
}

/// How the delegate hands a batch of sends and receives to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    /// Through io_uring where that is allowed.
    #[default]
    Auto,
    /// Through io_uring, or the run fails.
    Uring,
    /// As plain calls.
    Epoll,
}

/// One run of a program.
#[derive(Clone)]
pub struct Sandbox {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Its whole environment.
    pub environment: BTreeMap<OsString, OsString>,
    /// What it may reach.
    pub grants: Grants,
    /// How many virtual processors run its threads.
    pub vprocs: usize,
    /// How many threads serve its calls.
    pub delegates: usize,
    /// How those batch their work.
    pub io: Io,
    /// Describe each call on stderr.
    pub trace: bool,
    /// Buffer nothing.
    pub write_through: bool,
    /// End stderr with a line of JSON that counts calls and crossings.
    pub stats: bool,
    /// The trusted half. The policy's checks hold for any static executable here,
    /// but only [`IMAGE`](crate::IMAGE) puts itself under a seccomp filter.
    pub image: &'static [u8],
}

impl Sandbox {
    /// A run under the default policy.
    pub fn new(command: Vec<OsString>) -> Self {
        Self {
            command,
            environment: default_environment(),
            grants: Grants::default(),
            vprocs: crate::sys::cpus().min(MAX_VPROCS),
            delegates: 1,
            io: Io::Auto,
            trace: false,
            write_through: false,
            stats: false,
            image: crate::IMAGE,
        }
    }

    /// Runs the program to its end, and gives the status to exit with. Failures go to stderr.
    ///
    /// The process is of little use afterwards: its signals are blocked, and its
    /// stdin and stdout are given away.
    ///
    /// # Safety
    /// The process must have one thread, because this forks.
    pub unsafe fn run(&self) -> u8 {
        // SAFETY: the caller's promise.
        unsafe { crate::supervisor::run(self) }
    }
}

/// The caller's `PATH`, `HOME`, `TERM` and locale.
pub fn default_environment() -> BTreeMap<OsString, OsString> {
    env::vars_os()
        .filter(|(name, _)| {
            let name = name.as_bytes();
            matches!(name, b"PATH" | b"HOME" | b"TERM" | b"LANG" | b"LANGUAGE")
                || name.starts_with(b"LC_")
        })
        .collect()
}
