//! Checking changes to files and to folders' entries, and making those that an overlay has a part in.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, RenameFlags, renameat_with, unlinkat};
use rustix::io::Errno;

use super::View;
use super::walk::{Entry, Found};
use crate::dirs::{proc_fd_path, set_mode};
use crate::fault::{Result, fail};
use crate::fs::file::{Access, Area, FileRef, Meta};
use crate::learn::Use;
use crate::overlay::{Layer, Side, join};

/// The mode bits by which a file would run with the caller's power after the run.
const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

/// Checks the mode of a file that is not a folder.
pub fn refuse_set_id(mode: Mode) -> Result<()> {
    if mode.intersects(SET_ID) {
        return fail(Errno::PERM);
    }
    Ok(())
}

/// What is to be done to a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Attributes,
    /// What is in a folder.
    Entries,
    Contents,
    /// Its contents, of which none are kept.
    Truncation,
}

impl Entry {
    pub fn is_dots(&self) -> bool {
        matches!(&self.name[..], b"." | b"..")
    }

    /// `folder` is what [`View::writable_folder`] gave.
    fn side<'a>(&'a self, folder: &'a FileRef) -> Side<'a> {
        let path = self
            .folder
            .position
            .as_ref()
            .map(|at| join(&at.path, &self.name));
        Side {
            folder: folder.as_fd(),
            name: &self.name,
            path,
        }
    }

    fn is_folder(&self) -> bool {
        self.found.as_ref().is_some_and(|found| found.meta.is_dir())
    }
}

impl View {
    /// The file on which to make a change, if the policy allows it. In an overlay that is a copy.
    pub fn writable(&self, found: Found, change: Change) -> Result<Found> {
        let file = &found.file;
        let (Some(overlay), Some(at)) = (self.policy.tree.overlay(file), &file.position) else {
            let is_data = matches!(change, Change::Contents | Change::Truncation);
            self.need(
                file,
                if is_data {
                    Access::Device
                } else {
                    Access::Write
                },
            )?;
            // Linux would do this at a write, but not at one through a mapping, nor for root.
            if is_data
                && found.meta.kind == FileType::RegularFile
                && found.meta.mode.intersects(SET_ID)
            {
                fs::accessat(
                    fs::CWD,
                    proc_fd_path(file),
                    fs::Access::WRITE_OK,
                    AtFlags::EACCESS,
                )?;
                set_mode(file, (found.meta.mode & !SET_ID).bits())?;
            }
            return Ok(found);
        };
        let fd = match at.layer {
            Layer::Upper => Arc::clone(&file.fd),
            Layer::Lower => {
                // The copy will be ours, so it is the real file that must allow this.
                let user = rustix::process::geteuid();
                if change != Change::Attributes {
                    fs::accessat(
                        fs::CWD,
                        proc_fd_path(file),
                        fs::Access::WRITE_OK,
                        AtFlags::EACCESS,
                    )?;
                } else if !user.is_root() && user.as_raw() != found.meta.owner {
                    return fail(Errno::PERM);
                }
                match overlay.copy_up(&at.path, change != Change::Truncation) {
                    Err(Errno::XDEV) => return fail(Errno::ACCESS),
                    copy => copy?.into(),
                }
            }
        };
        let meta = Meta::of(&fd)?;
        Ok(Found::new(
            FileRef {
                fd,
                access: Access::Write,
                position: None,
                ..found.file
            },
            meta,
        ))
    }

    /// A folder that the program is about to keep using. In an overlay it is copied up now,
    /// so that the descriptor follows it if it is moved.
    pub fn lasting(&self, folder: FileRef) -> Result<FileRef> {
        if let (Some(overlay), Some(at)) = (self.policy.tree.overlay(&folder), &folder.position) {
            if at.layer == Layer::Lower {
                overlay.copy_up(&at.path, true)?;
            }
        }
        self.current(folder, true)
    }

    /// Checks that an entry may be made, replaced or removed.
    pub fn need_entry(&self, action: &str, entry: &Entry, makes_folder: bool) -> Result<()> {
        let (tree, folder) = (&self.policy.tree, &entry.folder);
        // It may have been found under another spelling.
        let found = entry.found.as_ref().and_then(|found| found.file.node);
        let node = tree
            .entry(folder, &entry.name)
            .or(found.map(|node| tree.node(node)));
        let node = node.filter(|_| !entry.is_dots());
        if node.is_some_and(|node| node.file.area == Area::Restricted) {
            return Err(self.refuse(action, folder, Some(&entry.name)));
        }
        if folder.access < Access::Write && folder.position.is_none() {
            self.deny(action, folder, Some(&entry.name), Use::Write)?;
        }
        // A node is like a mount point. The kernel refuses dots by itself.
        match node {
            Some(node) if !(makes_folder && node.may_be_made()) => fail(Errno::BUSY),
            _ => Ok(()),
        }
    }

    /// Checks that something other than a folder may take a name. A home's dot-folders are private,
    /// but a line for `~/.profile` must not vanish without a word.
    pub fn need_file_entry(&self, entry: &Entry) -> Result<()> {
        match self.policy.tree.home_of(&entry.folder) {
            Some(home) if self.policy.recorder.is_none() => {
                self.deny("creating", home, Some(&entry.name), Use::Write)
            }
            _ => Ok(()),
        }
    }

    /// The folder in which to change an entry that [`Self::need_entry`] has checked.
    pub fn writable_folder(&self, entry: &Entry) -> Result<FileRef> {
        let folder = entry.folder.clone();
        if folder.position.is_none() {
            return Ok(folder);
        }
        let meta = Meta::of(&folder)?;
        let file = self
            .writable(Found::new(folder, meta), Change::Entries)?
            .file;
        Ok(FileRef { node: None, ..file })
    }

    /// Removes an entry that exists and has been checked.
    pub fn unlink(&self, entry: &Entry, flags: AtFlags) -> Result<()> {
        let folder = self.writable_folder(entry)?;
        match self.policy.tree.overlay(&folder) {
            Some(overlay) if entry.folder.position.is_some() && !entry.is_dots() => {
                if entry.slash && !entry.is_folder() {
                    return fail(Errno::NOTDIR);
                }
                Ok(overlay.remove(&entry.side(&folder), flags)?)
            }
            _ => Ok(unlinkat(&folder, entry.spelling(), flags)?),
        }
    }

    /// An overlay is like a file system of its own.
    pub fn need_same_overlay(&self, from: &FileRef, to: &FileRef) -> Result<()> {
        let has_overlay = [from, to]
            .iter()
            .any(|it| matches!(it.area, Area::Overlay(_)));
        if has_overlay && from.area != to.area {
            return fail(Errno::XDEV);
        }
        Ok(())
    }

    /// Renames an entry that exists. Both have been checked, and neither is `.` or `..`.
    pub fn rename(&self, old: &Entry, new: &Entry, flags: RenameFlags) -> Result<()> {
        if !old.is_folder() {
            self.need_file_entry(new)?;
        }
        self.note_move(old, new)?;
        if flags.contains(RenameFlags::EXCHANGE) {
            self.note_move(new, old)?;
        }
        self.need_same_overlay(&old.folder, &new.folder)?;
        let (from, to) = (self.writable_folder(old)?, self.writable_folder(new)?);
        let is_merged = old.folder.position.is_some() || new.folder.position.is_some();
        match self.policy.tree.overlay(&from) {
            Some(overlay) if is_merged => {
                let to_become_folder = if flags.contains(RenameFlags::EXCHANGE) {
                    new
                } else {
                    old
                };
                if (old.slash && !old.is_folder()) || (new.slash && !to_become_folder.is_folder()) {
                    return fail(Errno::NOTDIR);
                }
                Ok(overlay.rename(&old.side(&from), &new.side(&to), flags)?)
            }
            _ => Ok(renameat_with(
                &from,
                old.spelling(),
                &to,
                new.spelling(),
                flags,
            )?),
        }
    }

    /// Notes a file that is to get a name in `folder`, in case that is a private one.
    pub fn note_link(&self, file: &Found, folder: &FileRef) -> Result<()> {
        match (&self.policy.moves, file.file.area, folder.area) {
            (Some(log), Area::Host, Area::Private) => Ok(log.note_link(&file.meta)?),
            _ => Ok(()),
        }
    }

    /// Notes a file that is to go into a private folder. That holds even if the rename fails,
    /// since `mv` then copies the file and removes it.
    fn note_move(&self, from: &Entry, to: &Entry) -> Result<()> {
        let is_at_risk = from.folder.area != Area::Private && to.folder.area == Area::Private;
        if let (true, Some(log), Some(found)) = (is_at_risk, &self.policy.moves, &from.found) {
            let path = [&self.path_of(&to.folder)?[..], &to.name].join(&b'/');
            log.note(&found.file, &path)?;
        }
        Ok(())
    }
}
