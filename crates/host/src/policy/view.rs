//! The file system as one of the program's processes sees it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use rustix::fs::{Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::place::{Access, Place, Storage, pin};
use super::{Policy, defaults};
use crate::caller::Ids;
use crate::fault::{Fault, Result};
use crate::say::{escaped, quoted, shell_word};

/// The most bytes in a process's name.
const NAME: usize = 15;

pub struct View {
    pub policy: Arc<Policy>,
    pub cwd: Mutex<Place>,
    /// The delegate's /proc/self/fd, through which calls that take only paths act on a descriptor.
    pub descriptors: OwnedFd,
    /// What /proc/self/exe points to.
    pub program: Vec<u8>,
    /// What Linux would call the process.
    pub name: String,
    pub ids: Ids,
    /// The pid of the process that it runs in.
    pub sandbox_pid: i32,
    pub user: u32,
}

/// A path that leads to a descriptor's file, whatever has become of its names.
pub fn path_through(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

impl View {
    pub fn new(
        policy: Arc<Policy>,
        program: &Path,
        ids: Ids,
        sandbox_pid: i32,
    ) -> anyhow::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let descriptors = openat(&policy.tree.proc().place, "self/fd", flags, Mode::empty());
        let name = program.file_name().unwrap_or_default().as_bytes();
        let name = escaped(&name[..name.len().min(NAME)]);
        let program = program.canonicalize().unwrap_or_else(|_| program.into());
        Ok(Self {
            cwd: Mutex::new(policy.start.clone()),
            descriptors: descriptors.context("cannot open /proc/self/fd")?,
            program: program.into_os_string().into_vec(),
            name,
            ids,
            sandbox_pid,
            user: rustix::process::geteuid().as_raw(),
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
        Ok(self.policy.tree.disguise(path.into_bytes()))
    }

    /// Denies a file, or the entry `name` of a folder, with a hint about `flag`.
    pub fn deny(&self, action: &str, place: &Place, name: Option<&[u8]>, flag: &str) -> Fault {
        let Ok(path) = self.path_of(place) else {
            return Errno::ACCESS.into();
        };
        let path = Path::new(OsStr::from_bytes(&path));
        let subject = name.map_or_else(|| path.into(), |name| path.join(OsStr::from_bytes(name)));
        let is_probe = defaults::PROBES
            .iter()
            .any(|probe| subject.starts_with(probe));
        if is_probe || place.storage == Storage::Proc || !path.is_absolute() {
            return Errno::ACCESS.into();
        }
        // A socket is granted by its own name, any other entry through its folder.
        let granted = if flag == "--unix" { &subject } else { path };
        let flag = format!("{flag} {}", shell_word(granted.as_os_str().as_bytes()));
        self.policy.hints.deny(action, &quoted(subject), &flag)
    }

    /// Gives `ENOENT`, with a hint if the entry is one that a private folder hides.
    pub fn missing(&self, folder: &Place, name: &[u8], flag: &str) -> Fault {
        let real = self.policy.tree.hidden_by(folder);
        if let Some((real, Ok((hidden, _)))) = real.map(|real| (real, pin(real, name))) {
            self.deny("seeing the host's", &real.child(hidden), None, flag);
        }
        Errno::NOENT.into()
    }

    /// Checks that a file may be examined.
    pub fn need_visible(&self, place: &Place) -> Result<()> {
        if place.is_visible() {
            return Ok(());
        }
        self.need(place, Access::Read)
    }

    pub fn need(&self, place: &Place, access: Access) -> Result<()> {
        let (action, flag) = match access {
            _ if place.access >= access => return Ok(()),
            Access::None | Access::Read => ("reading", "--ro"),
            Access::Device => ("writing", "--rw"),
            Access::Write => ("changing", "--rw"),
        };
        Err(self.deny(action, place, None, flag))
    }
}
