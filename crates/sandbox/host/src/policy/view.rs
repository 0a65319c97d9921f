//! The file system as one of the program's processes sees it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::learn::Use;
use super::place::{Access, Meta, Place, Storage, pin};
use super::{Policy, defaults, hints};
use crate::caller::Ids;
use crate::fault::{Fault, Result};
use crate::say::{quoted, shell_word};

/// What a process runs.
#[derive(Clone)]
pub struct Image {
    /// What /proc/self/exe points to.
    pub program: Vec<u8>,
    /// What Linux would call the process.
    pub name: String,
    /// The arguments, each ended by NUL.
    pub command_line: Vec<u8>,
}

pub struct View {
    pub policy: Arc<Policy>,
    pub cwd: Mutex<Place>,
    /// The delegate's /proc/self/fd, through which calls that take only paths act on a descriptor.
    pub descriptors: OwnedFd,
    pub image: Mutex<Image>,
    pub ids: Ids,
    /// The pid of the process that it runs in.
    pub sandbox_pid: i32,
}

/// A path that leads to a descriptor's file, whatever has become of its names.
pub fn path_through(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

impl View {
    pub fn new(
        policy: Arc<Policy>,
        cwd: Place,
        image: Image,
        ids: Ids,
        sandbox_pid: i32,
    ) -> rustix::io::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(Self {
            cwd: Mutex::new(cwd),
            descriptors: openat(&policy.tree.proc().place, "self/fd", flags, Mode::empty())?,
            image: Mutex::new(image),
            ids,
            sandbox_pid,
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

    /// The path of a file, or of the entry `name` of a folder, and the one that `flag`
    /// would take. `None` if no flag is to be suggested for it.
    fn remedy(&self, place: &Place, name: Option<&[u8]>, flag: &str) -> Option<[PathBuf; 2]> {
        let path = PathBuf::from(OsStr::from_bytes(&self.path_of(place).ok()?));
        let subject = name.map_or_else(|| path.clone(), |name| path.join(OsStr::from_bytes(name)));
        let is_probe = defaults::PROBES
            .iter()
            .any(|probe| subject.starts_with(probe));
        if is_probe || place.storage == Storage::Proc || !path.is_absolute() {
            return None;
        }
        // A socket is granted by its own name, any other entry through its folder.
        let granted = if flag == "--unix" {
            subject.clone()
        } else {
            path
        };
        Some([subject, granted])
    }

    fn hint(&self, action: &str, place: &Place, name: Option<&[u8]>, flag: &str) -> Fault {
        let Some([subject, granted]) = self.remedy(place, name, flag) else {
            return Errno::ACCESS.into();
        };
        let flag = format!("{flag} {}", shell_word(granted.as_os_str().as_bytes()));
        let denied = hints::deny(action, &quoted(&subject), &flag);
        let is_optional = defaults::OPTIONAL.iter().any(|it| subject == Path::new(it));
        match is_optional && name.is_none() {
            true => Errno::NOENT.into(),
            false => denied,
        }
    }

    /// Denies a file, or the entry `name` of a folder, with a hint. A run that learns allows it.
    pub fn deny(&self, action: &str, place: &Place, name: Option<&[u8]>, what: Use) -> Result<()> {
        let flag = match what {
            Use::Write => "--rw",
            Use::Unix => "--unix",
            _ => "--ro",
        };
        let remedy = self
            .policy
            .lessons
            .as_ref()
            .and_then(|_| self.remedy(place, name, flag));
        match remedy {
            Some([_, path]) if self.policy.learns(what, path.as_os_str().as_bytes()) => Ok(()),
            _ => Err(self.hint(action, place, name, flag)),
        }
    }

    /// Gives `ENOENT`, with a hint if the entry is one that a private folder hides.
    pub fn missing(&self, folder: &Place, name: &[u8], flag: &str) -> Fault {
        let real = self.policy.tree.hidden_by(folder);
        if let Some((real, Ok((hidden, _)))) = real.map(|real| (real, pin(real, name))) {
            self.hint("seeing the host's", &real.child(hidden), None, flag);
        }
        Errno::NOENT.into()
    }

    /// Checks that a file may be examined.
    pub fn need_visible(&self, place: &Place) -> Result<()> {
        if place.is_visible() {
            return Ok(());
        }
        let is_folder = Meta::of(place).is_ok_and(|meta| meta.is_dir());
        let what = if is_folder { Use::Examined } else { Use::Read };
        self.deny("reading", place, None, what)
    }

    pub fn need(&self, place: &Place, access: Access) -> Result<()> {
        let (action, what) = match access {
            _ if place.access >= access => return Ok(()),
            Access::None | Access::Read => ("reading", Use::Read),
            Access::Device => ("writing", Use::Write),
            Access::Write => ("changing", Use::Write),
        };
        self.deny(action, place, None, what)
    }
}
