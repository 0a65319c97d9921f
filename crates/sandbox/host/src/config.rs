//! What to run, and what it may reach.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use limen_protocol::layout::MAX_VPROCS;

use crate::policy::learn::Lessons;
use crate::say::{cause, say};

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

/// How much the program may take. `None` leaves only the host's own limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Bytes of private writable memory in each process, as `RLIMIT_DATA` counts them.
    pub memory: Option<u64>,
    /// Processes at a time, with the first.
    pub processes: Option<u32>,
    /// Descriptors in each process.
    pub descriptors: Option<u32>,
}

/// What a trusted run used beyond its grants and the default policy. Paths are absolute.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Used {
    /// Folders that it only examined or entered.
    pub examined: BTreeSet<PathBuf>,
    /// Files that it read or examined, and folders that it opened.
    pub read: BTreeSet<PathBuf>,
    /// Files that it changed, and folders in which it made, moved or removed a name.
    pub write: BTreeSet<PathBuf>,
    /// Addresses that it served on.
    pub listen: BTreeSet<SocketAddr>,
    /// Addresses that it connected or sent to.
    pub connect: BTreeSet<SocketAddr>,
    /// Unix sockets, by path or as `@name`.
    pub unix: BTreeSet<PathBuf>,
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
    /// As one AnyCall, or the run fails.
    AnyCall,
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
    /// How much it may take.
    pub limits: Limits,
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
    /// but only [`IMAGE`](crate::IMAGE) and the enclave's runner put themselves under a seccomp filter.
    pub image: &'static [u8],
    /// If the image is an enclave's runner: the descriptors of its plan and of the enclave.
    pub enclave: Option<Arc<[OwnedFd; 2]>>,
}

impl Sandbox {
    /// A run under the default policy.
    pub fn new(command: Vec<OsString>) -> Self {
        Self {
            command,
            environment: default_environment(),
            grants: Grants::default(),
            limits: Limits::default(),
            vprocs: crate::sys::cpus().min(MAX_VPROCS),
            delegates: 1,
            io: Io::Auto,
            trace: false,
            write_through: false,
            stats: false,
            image: crate::IMAGE,
            enclave: None,
        }
    }

    /// Descriptors that the sandbox gets beyond its usual three, under the same numbers.
    pub(crate) fn extra_descriptors(&self) -> Vec<RawFd> {
        let files = self.enclave.iter().flat_map(|files| files.iter());
        files.map(AsRawFd::as_raw_fd).collect()
    }

    /// Runs the program to its end, and gives the status to exit with. Failures go to stderr.
    ///
    /// The process is of little use afterwards: its signals are blocked, and its
    /// stdin and stdout are given away. After an interrupt that ended the program, it
    /// ends by `SIGINT` too, so that a calling shell stops.
    ///
    /// # Safety
    /// The process must have one thread, because this forks.
    pub unsafe fn run(&self) -> u8 {
        // SAFETY: the caller's promise.
        unsafe { crate::supervisor::run(self, None) }
    }

    /// As [`run`](Self::run), for a program that is trusted: what the policy would deny is
    /// allowed, and noted. The private folders stay private, and /proc stays shut.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn learn(&self) -> (u8, Used) {
        let learnt = Lessons::new().and_then(|lessons| {
            // SAFETY: the caller's promise.
            let status = unsafe { crate::supervisor::run(self, Some(lessons.share()?)) };
            Ok((status, lessons.used()?))
        });
        learnt.unwrap_or_else(|error| {
            say(format_args!("cannot note what is used: {}", cause(error)));
            (crate::OWN_FAILURE, Used::default())
        })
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
