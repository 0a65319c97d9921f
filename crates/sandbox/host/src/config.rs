//! What to run, and what it may reach.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use limen_policy::{Grants, Limits, Manifest, Used, default_environment};
use limen_protocol::layout::MAX_VPROCS;

use crate::say::{cause, say};
use limen_policy::learn::Recorder;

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

impl Io {
    /// For a run that has no batches, and so should not pay for finding out what is best.
    pub(crate) fn or_plain(self) -> Self {
        if self == Self::Auto {
            Self::Epoll
        } else {
            self
        }
    }
}

/// One run of a program.
#[derive(Clone)]
pub struct Sandbox {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Its whole environment.
    pub environment: BTreeMap<OsString, OsString>,
    /// The caller's descriptors that it gets beyond 0 to 2.
    pub(crate) descriptors: BTreeSet<RawFd>,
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
    /// Let the sandbox make no call on files by itself, under a narrower filter.
    pub delegate_all: bool,
    /// Write behind and read ahead as an enclave does, which takes delegating all.
    pub buffered: bool,
    /// Do neither, even in an enclave.
    pub write_through: bool,
    /// End stderr with a line of JSON that counts calls and crossings.
    pub stats: bool,
    /// The library OS. The policy's checks hold for any static executable here,
    /// but only [`IMAGE`](crate::IMAGE) and the enclave's runner put themselves under a seccomp filter.
    pub image: &'static [u8],
    /// If the image is an enclave's runner: the descriptors of its plan, the enclave and its service.
    pub enclave: Option<Arc<[OwnedFd; 3]>>,
    /// Called in this process once it has forked, and so may start threads.
    pub after_fork: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Sandbox {
    /// A run under the default policy.
    pub fn new(command: Vec<OsString>) -> Self {
        Self {
            command,
            environment: default_environment(),
            descriptors: BTreeSet::new(),
            grants: Grants::default(),
            limits: Limits::default(),
            vprocs: crate::sys::cpus().min(MAX_VPROCS),
            delegates: 1,
            io: Io::Auto,
            trace: false,
            delegate_all: false,
            buffered: false,
            write_through: false,
            stats: false,
            image: crate::IMAGE,
            enclave: None,
            after_fork: None,
        }
    }

    /// Takes on a manifest's policy. This looks up host names and the caller's variables.
    pub fn apply(&mut self, manifest: &Manifest) -> anyhow::Result<()> {
        let manifest = manifest.expanded()?;
        self.grants = manifest.grants()?;
        self.environment.extend(manifest.variables());
        self.limits = manifest.limits;
        self.delegate_all = manifest.delegate_all;
        (manifest.descriptors.iter()).try_for_each(|&fd| self.pass_descriptor(fd))
    }

    /// Whether the library OS writes behind and reads ahead.
    pub(crate) fn buffers(&self) -> bool {
        let batches = matches!(self.io, Io::Uring | Io::AnyCall);
        (self.buffered || batches || self.enclave.is_some()) && !self.write_through
    }

    /// Whether the sandbox makes calls by itself.
    pub(crate) fn is_direct(&self) -> bool {
        !self.delegate_all && !self.buffers() && self.enclave.is_none()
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
        let learnt = Recorder::new().and_then(|recorder| {
            // SAFETY: the caller's promise.
            let status = unsafe { crate::supervisor::run(self, Some(recorder.share()?)) };
            Ok((status, recorder.used()?))
        });
        learnt.unwrap_or_else(|error| {
            say(format_args!("cannot note what is used: {}", cause(error)));
            (crate::OWN_FAILURE, Used::default())
        })
    }
}
