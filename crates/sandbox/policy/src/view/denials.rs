//! Denying a file: what is recorded, which flag is suggested, and what a run that learns notes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::View;
use crate::breadth::{is_cache, is_common, is_credential, is_personal};
use crate::defaults::{OPTIONAL, PROBES};
use crate::denial::{Denial, EXAMINING, Process, Remedy, SEEING_THE_HOSTS, Subject};
use crate::fault::{Fault, Result};
use crate::fs::file::{Area, FileRef, Meta, Storage};
use crate::learn::Use;
use crate::say::shell_word;

/// How the folders start that runtimes do without: Python's compiled files, and the JVM's counters.
const DISPENSABLE: [&str; 2] = ["__pycache__", "hsperfdata_"];

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

fn flag(name: &str, path: &Path) -> String {
    format!("{name} {}", shell_word(bytes(path)))
}

fn advice(text: &str) -> Remedy {
    Remedy::Advice(text.into())
}

/// A use of a file, or of an entry of a folder, that no grant covers.
struct Need {
    path: PathBuf,
    /// What a grant must name: the file, or the entry's folder.
    through: PathBuf,
    what: Use,
}

impl Need {
    /// Whether it is routine, and no flag is to allow it.
    fn is_probe(&self) -> bool {
        !self.path.is_absolute() || PROBES.iter().any(|probe| self.path.starts_with(probe))
    }

    fn is_optional(&self) -> bool {
        self.through == self.path && OPTIONAL.iter().any(|it| self.path == Path::new(it))
    }

    /// Whether the grant would be of a folder that has much else in it.
    fn is_too_wide(&self) -> bool {
        match self.what {
            Use::Write => is_common(&self.through),
            Use::Read => is_personal(&self.through),
            _ => false,
        }
    }

    fn remedy(&self) -> Remedy {
        let Self { path, through, .. } = self;
        let has = |start: &&str| {
            path.iter()
                .any(|name| name.as_bytes().starts_with(start.as_bytes()))
        };
        let is_dispensable = DISPENSABLE.iter().any(has);
        match self.what {
            _ if self.is_probe() || is_dispensable => Remedy::Needless,
            Use::Unix => Remedy::Flag(flag("--unix", path)),
            _ if is_credential(path) => advice("it may hold credentials, so no flag is suggested"),
            _ if self.is_too_wide() && !path.exists() => Remedy::Advice(format!(
                "create it first, and allow it with {}",
                flag("--rw", path)
            )),
            _ if self.is_too_wide() => {
                advice("that takes a grant of the whole folder, so no flag is suggested")
            }
            Use::Write => Remedy::Flag(flag("--rw", through)),
            Use::Examined if is_common(path) => Remedy::Flag(flag("--examine", path)),
            // Whatever else is examined is nearly always read next.
            _ => Remedy::Flag(flag("--ro", path)),
        }
    }
}

impl View {
    /// Records a denial, and gives `EACCES`.
    pub fn denied(&self, action: &str, subject: Subject, remedy: Remedy) -> Fault {
        if remedy == Remedy::Needless && !crate::broker::is_logged() {
            return Errno::ACCESS.into();
        }
        let denial = Denial {
            process: Process::of(self),
            action: action.into(),
            subject,
            remedy,
        };
        denial.record()
    }

    fn denied_path(&self, action: &str, path: &Path, remedy: Remedy) -> Fault {
        self.denied(action, Subject::Path(bytes(path).into()), remedy)
    }

    fn need_of(&self, file: &FileRef, name: Option<&[u8]>, what: Use) -> Need {
        let through = PathBuf::from(OsStr::from_bytes(&self.path_of(file).unwrap_or_default()));
        let path = name.map_or_else(|| through.clone(), |it| through.join(OsStr::from_bytes(it)));
        Need {
            path,
            through,
            what,
        }
    }

    /// Denies what the user has taken away. No flag is suggested, and no run learns it.
    pub fn refuse(&self, action: &str, file: &FileRef, name: Option<&[u8]>) -> Fault {
        let path = self.need_of(file, name, Use::Write).path;
        self.denied_path(action, &path, advice("the policy protects it"))
    }

    /// Denies what only the log is to have: the answer to a question, or a file of /proc.
    pub fn decline(&self, action: &str, file: &FileRef, name: Option<&[u8]>) -> Fault {
        if !crate::broker::is_logged() {
            return Errno::ACCESS.into();
        }
        self.denied_path(
            action,
            &self.need_of(file, name, Use::Read).path,
            Remedy::Needless,
        )
    }

    /// Denies a file, or the entry `name` of a folder, with a hint. A run that learns allows it.
    pub fn deny(&self, action: &str, file: &FileRef, name: Option<&[u8]>, what: Use) -> Result<()> {
        if what != Use::Unix && matches!(file.area, Area::Restricted | Area::Overlay(_)) {
            return Err(self.refuse(action, file, name));
        }
        if file.storage == Storage::Proc {
            return Err(self.decline(action, file, name));
        }
        let need = self.need_of(file, name, what);
        if let Some(recorder) = self.policy.recorder.as_ref().filter(|_| !need.is_probe()) {
            match what {
                _ if need.is_too_wide() && name.is_some() => {
                    recorder.note(Use::Entry, bytes(&need.path))
                }
                _ if need.is_too_wide() => recorder.note(Use::TooWide, bytes(&need.path)),
                Use::Unix => recorder.note(what, bytes(&need.path)),
                _ => recorder.note(what, bytes(&need.through)),
            }
            return Ok(());
        }
        let is_folder = || Meta::of(file).is_ok_and(|meta| meta.is_dir());
        let action = if what == Use::Examined && is_folder() {
            EXAMINING
        } else {
            action
        };
        let denied = self.denied_path(action, &need.path, need.remedy());
        Err(if need.is_optional() {
            Errno::NOENT.into()
        } else {
            denied
        })
    }

    /// Gives `ENOENT` for a path from a folder that lacks its first name. If the host has that
    /// path and the policy hides it, this is a denial.
    pub fn missing(&self, folder: &FileRef, path: &[u8], what: Use) -> Fault {
        let tree = &self.policy.tree;
        let node = tree.entry(folder, super::walk::first_name(path).0);
        let is_hidden = node.is_some_and(|node| node.is_hidden());
        let is_covered = node.is_none() && folder.area == Area::Private;
        if is_hidden || is_covered {
            let start = path.iter().take_while(|&&byte| byte == b'/').count();
            let mut need = self.need_of(folder, Some(&path[start..]), what);
            need.through.clone_from(&need.path);
            if need.path.symlink_metadata().is_ok() {
                self.conceal(&need, is_hidden);
            }
        }
        Errno::NOENT.into()
    }

    fn conceal(&self, need: &Need, is_hidden: bool) {
        let (action, remedy) = match is_hidden {
            true => ("seeing", advice("the policy hides it")),
            // The program makes its own.
            false if is_cache(&need.path) || is_personal(&need.path) => {
                (SEEING_THE_HOSTS, Remedy::Needless)
            }
            false => (SEEING_THE_HOSTS, need.remedy()),
        };
        self.denied_path(action, &need.path, remedy);
    }
}
