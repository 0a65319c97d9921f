//! The file system as one of the program's processes sees it.

pub mod change;
mod layered;
mod listing;
mod mounts;
pub mod proc_text;
pub mod processes;
mod procfs;
pub mod routes;
pub mod walk;

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;
use rustix::path::DecInt;

use crate::denial::{Denial, Process, Remedy, Subject};
use crate::fault::{Fault, Result};
use crate::fs::file::{Access, Area, FileRef, Meta, Storage, open_path};
use crate::ids::Ids;
use crate::learn::Use;
use crate::say::shell_word;
use crate::{Policy, defaults};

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

    /// The path of a file, or of the entry `name` of a folder, and the one that `flag`
    /// would take. `None` if no flag is to be suggested for it.
    fn suggestion(&self, file: &FileRef, name: Option<&[u8]>, flag: &str) -> Option<[PathBuf; 2]> {
        let path = PathBuf::from(OsStr::from_bytes(&self.path_of(file).ok()?));
        let subject = name.map_or_else(|| path.clone(), |name| path.join(OsStr::from_bytes(name)));
        let is_probe = defaults::PROBES
            .iter()
            .any(|probe| subject.starts_with(probe));
        if is_probe || file.storage == Storage::Proc || !path.is_absolute() {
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

    pub(crate) fn process(&self) -> Process {
        let name = std::fs::read(format!("/proc/{}/comm", self.sandbox_pid)).unwrap_or_default();
        let (pid, name) = (
            self.own_pid(),
            String::from_utf8_lossy(name.trim_ascii_end()).into(),
        );
        Process { pid, name }
    }

    /// Records a denial, and gives `EACCES`.
    pub fn denied(&self, action: &str, subject: Subject, remedy: Remedy) -> Fault {
        let denial = Denial {
            process: self.process(),
            action: action.into(),
            subject,
            remedy,
        };
        denial.record()
    }

    fn hint(&self, action: &str, file: &FileRef, name: Option<&[u8]>, flag: &str) -> Fault {
        let Some([subject, granted]) = self.suggestion(file, name, flag) else {
            return Errno::ACCESS.into();
        };
        let flag = format!("{flag} {}", shell_word(granted.as_os_str().as_bytes()));
        let denied = self.denied(
            action,
            Subject::Path(subject.as_os_str().as_bytes().into()),
            Remedy::Flag(flag),
        );
        let is_optional = defaults::OPTIONAL.iter().any(|it| subject == Path::new(it));
        match is_optional && name.is_none() {
            true => Errno::NOENT.into(),
            false => denied,
        }
    }

    /// Denies what the user has taken away. No flag is suggested, and no run learns it.
    pub fn refuse(&self, _action: &str, _file: &FileRef, _name: Option<&[u8]>) -> Fault {
        Errno::ACCESS.into()
    }

    /// Denies a file, or the entry `name` of a folder, with a hint. A run that learns allows it.
    pub fn deny(&self, action: &str, file: &FileRef, name: Option<&[u8]>, what: Use) -> Result<()> {
        if what != Use::Unix && matches!(file.area, Area::Restricted | Area::Overlay(_)) {
            return Err(self.refuse(action, file, name));
        }
        let flag = match what {
            Use::Write => "--rw",
            Use::Unix => "--unix",
            _ => "--ro",
        };
        let suggestion = self
            .policy
            .recorder
            .as_ref()
            .and_then(|_| self.suggestion(file, name, flag));
        match suggestion {
            Some([_, path]) if self.policy.learns(what, path.as_os_str().as_bytes()) => Ok(()),
            _ => Err(self.hint(action, file, name, flag)),
        }
    }

    /// Gives `ENOENT`, with a hint if the entry is one that a private folder hides.
    pub fn missing(&self, folder: &FileRef, name: &[u8], flag: &str) -> Fault {
        let real = self.policy.tree.hidden_by(folder);
        let real = real.filter(|real| {
            real.area == Area::Host && self.policy.tree.entry(folder, name).is_none()
        });
        if let Some((real, Ok((hidden, _)))) = real.map(|real| (real, open_path(real, name))) {
            self.hint("seeing the host's", &real.child(hidden), None, flag);
        }
        Errno::NOENT.into()
    }

    /// Checks that a file may be examined.
    pub fn need_visible(&self, file: &FileRef) -> Result<()> {
        if file.is_visible() {
            return Ok(());
        }
        let is_folder = Meta::of(file).is_ok_and(|meta| meta.is_dir());
        let what = if is_folder { Use::Examined } else { Use::Read };
        self.deny("reading", file, None, what)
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
