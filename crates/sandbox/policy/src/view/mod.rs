//! The file system as one of the program's processes sees it.

pub mod change;
mod denials;
mod layered;
mod listing;
mod mounts;
pub mod proc_text;
pub mod processes;
mod procfs;
pub mod routes;
pub mod walk;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags, openat, readlinkat};
use rustix::path::DecInt;

use crate::Policy;
use crate::fault::Result;
use crate::fs::file::{Access, FileRef};
use crate::ids::Ids;
use crate::learn::Use;

pub struct View {
    pub policy: Arc<Policy>,
    pub cwd: Mutex<FileRef>,
    /// The delegate's /proc/self/fd, through which calls that take only paths act on a descriptor.
    pub descriptors: OwnedFd,
    pub ids: Ids,
    /// The pid of the process that it runs in.
    pub sandbox_pid: i32,
    listing: Mutex<Option<listing::Listing>>,
}

impl View {
    pub fn new(
        policy: Arc<Policy>,
        cwd: FileRef,
        ids: Ids,
        sandbox_pid: i32,
    ) -> rustix::io::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(Self {
            cwd: Mutex::new(cwd),
            descriptors: openat(&policy.tree.proc().file, "self/fd", flags, Mode::empty())?,
            ids,
            sandbox_pid,
            listing: Mutex::default(),
            policy,
        })
    }

    /// Opens the very file that a descriptor refers to.
    pub fn reopen(
        &self,
        file: impl AsFd,
        flags: OFlags,
        mode: Mode,
    ) -> rustix::io::Result<OwnedFd> {
        openat(&self.descriptors, DecInt::from_fd(file), flags, mode)
    }

    /// Where a file is now. This is for showing: no decision rests on it.
    pub fn path_of(&self, file: impl AsFd) -> rustix::io::Result<Vec<u8>> {
        let path = readlinkat(&self.descriptors, DecInt::from_fd(file), Vec::new())?;
        Ok(self.policy.tree.program_path(path.into_bytes()))
    }

    /// Checks that a file may be examined.
    pub fn need_visible(&self, file: &FileRef) -> Result<()> {
        if file.is_visible() {
            return Ok(());
        }
        self.deny("reading", file, None, Use::Examined)
    }

    pub fn need(&self, file: &FileRef, access: Access) -> Result<()> {
        let (action, what) = match access {
            _ if file.access >= access => return Ok(()),
            Access::Hidden | Access::None | Access::Read => ("reading", Use::Read),
            Access::Device => ("writing", Use::Write),
            Access::Write => ("changing", Use::Write),
        };
        self.deny(action, file, None, what)
    }
}
