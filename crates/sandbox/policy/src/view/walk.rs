//! Resolving a path.
//!
//! The kernel is never left to follow a link, cross a mount or go up, since any of
//! those could change the access. Each is a step of its own here, from a descriptor
//! to a descriptor, so a name that is swapped meanwhile leads nowhere new.

use std::borrow::Cow;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, openat2, readlinkat};
use rustix::io::Errno;

use super::View;
use super::proc_self::ProcSelfFile;
use super::procfs::Progress;
use crate::fault::{Fault, Result, fail};
use crate::fs::file::{Access, FileRef, Meta, Storage, open_path};
use crate::fs::terminals;
use crate::fs::tree::{MAX_LINKS, Node, ROOT};

/// Has the kernel refuse all that could change the access on the way down from a folder.
pub const SAME_ACCESS: ResolveFlags = ResolveFlags::BENEATH
    .union(ResolveFlags::NO_SYMLINKS)
    .union(ResolveFlags::NO_XDEV);

/// What to do when the path's last name is a symbolic link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Last {
    Follow,
    /// Follow it only before a slash.
    Keep,
    /// The call is about the folder's entry, and judges a slash itself.
    Entry,
}

/// A file that exists.
pub struct Found {
    pub file: FileRef,
    pub meta: Meta,
    /// A link's text, where it is not the host's.
    pub text: Option<Vec<u8>>,
    /// Set if it is not to be read as it is.
    pub synthetic: Option<ProcSelfFile>,
}

/// Where a path ends. Nothing has been checked against the policy yet.
pub struct Entry {
    pub folder: FileRef,
    /// One name, which may be `.` or `..`.
    pub name: Vec<u8>,
    /// Whether a slash follows it.
    pub slash: bool,
    pub found: Option<Found>,
}

impl Entry {
    pub fn existing(self, view: &View) -> Result<Found> {
        self.found
            .ok_or_else(|| view.missing(&self.folder, &self.name, "--ro"))
    }

    /// The name for a call that never follows it.
    pub fn spelling(&self) -> Vec<u8> {
        [&self.name[..], if self.slash { b"/" } else { b"" }].concat()
    }
}

impl Found {
    pub fn new(file: FileRef, meta: Meta) -> Self {
        Self {
            file,
            meta,
            text: None,
            synthetic: None,
        }
    }

    pub fn link_text(self) -> Result<Vec<u8>> {
        match self.text {
            Some(text) => Ok(text),
            None => Ok(readlinkat(&self.file, c"", Vec::new())?.into_bytes()),
        }
    }
}

impl From<&Node> for Found {
    fn from(node: &Node) -> Self {
        Self::new(node.file.clone(), node.meta)
    }
}

fn is_slash(byte: &u8) -> bool {
    *byte == b'/'
}

/// Splits off the first name. The rest is empty or starts with a slash.
pub fn first_name(path: &[u8]) -> (&[u8], &[u8]) {
    let path = &path[path.iter().take_while(|byte| is_slash(byte)).count()..];
    path.split_at(path.iter().position(is_slash).unwrap_or(path.len()))
}

/// Splits off all folders before the last name, unless they go up.
fn leading_folders(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let start = path.iter().position(|byte| !is_slash(byte))?;
    let end = path.iter().rposition(|byte| !is_slash(byte))?;
    let cut = start + path[start..end].iter().rposition(is_slash)?;
    let folders = &path[start..cut];
    let goes_up = folders.split(is_slash).any(|name| name == b"..");
    (!goes_up).then_some((folders, &path[cut..]))
}

/// Sends a call to a worker if the file may make it wait.
pub fn defer_if_remote(file: &FileRef, may_block: bool) -> Result<()> {
    if file.storage == Storage::Remote && !may_block {
        return Err(Fault::Blocks);
    }
    Ok(())
}

impl View {
    /// Resolves a path that is not empty. Unless `may_block`, it stays off remote file systems.
    pub fn resolve(
        &self,
        mut folder: FileRef,
        path: &[u8],
        last: Last,
        may_block: bool,
    ) -> Result<Entry> {
        let mut path = Cow::Borrowed(path);
        for _ in 0..=MAX_LINKS {
            if path.starts_with(b"/") {
                folder = self.policy.tree.file(ROOT);
            }
            match self.walk_to_link(&mut folder, &path, last, may_block)? {
                Progress::End(entry) => return Ok(entry),
                Progress::Link(rest) => path = Cow::Owned(rest),
            }
        }
        fail(Errno::LOOP)
    }

    /// Where a path leaves the tree, if that is a local folder that may be read, and the rest
    /// of the path. Whatever that leads to [`SAME_ACCESS`] has the folder's access.
    pub fn readable_start<'a>(
        &'a self,
        mut folder: &'a FileRef,
        mut path: &'a [u8],
    ) -> Option<(&'a FileRef, &'a [u8])> {
        let tree = &self.policy.tree;
        loop {
            let (name, rest) = first_name(path);
            match (folder.node.map(|node| tree.child(node, name)), name) {
                (_, b"" | b"..") => return None,
                (_, b".") => {}
                (Some(Some(child)), _) if tree.node(child).meta.is_dir() => {
                    folder = &tree.node(child).file;
                }
                (Some(Some(_)), _) => return None,
                _ => {
                    let is_plain = folder.access >= Access::Read
                        && folder.storage == Storage::Local
                        && tree.hidden_by(folder).is_none();
                    let rest = &path[path.len() - name.len() - rest.len()..];
                    let goes_up = rest.split(is_slash).any(|name| name == b"..");
                    return (is_plain && !goes_up).then_some((folder, rest));
                }
            }
            path = rest;
        }
    }

    /// Moves `folder` along the path, up to its end or the first link to follow.
    fn walk_to_link(
        &self,
        folder: &mut FileRef,
        mut path: &[u8],
        last: Last,
        may_block: bool,
    ) -> Result<Progress> {
        let tree = &self.policy.tree;
        let mut may_batch = true;
        loop {
            if folder.storage == Storage::Proc {
                return self.walk_proc(folder, path, last);
            }
            let (name, rest) = first_name(path);
            let name = if name.is_empty() { b"." } else { name };
            let is_last = rest.iter().all(is_slash);
            let found = match (folder.node.map(|node| (node, tree.node(node))), name) {
                (Some((_, node)), _) if !node.meta.is_dir() => return fail(Errno::NOTDIR),
                (Some((_, node)), b".") => Some(node.into()),
                (Some((_, node)), b"..") => Some(tree.node(node.parent).into()),
                (node, _) => node
                    .and_then(|(index, _)| tree.child(index, name))
                    .map(|child| tree.node(child).into()),
            };
            let found: Option<Found> = if found.is_some() {
                found
            } else {
                let hidden = tree.hidden_by(folder);
                if let Some(real) = hidden {
                    if self.policy.unix.names(real, name) {
                        *folder = real.clone();
                    }
                }
                defer_if_remote(folder, may_block)?;
                if let Some((folders, rest)) =
                    leading_folders(path).filter(|_| may_batch && hidden.is_none())
                {
                    may_batch = false;
                    if let Some(reached) = open_folders(folder, folders)? {
                        (*folder, path) = (reached, rest);
                        continue;
                    }
                }
                self.step(folder, name, may_block)?
            };

            let slash = !rest.is_empty();
            let follows = !is_last || last == Last::Follow || (last == Last::Keep && slash);
            match found {
                Some(link) if link.meta.kind == FileType::Symlink && follows => {
                    defer_if_remote(&link.file, may_block)?;
                    self.check_link_owner(folder, &link)?;
                    if self.policy.recorder.is_some() {
                        _ = self.need_visible(&link.file);
                    }
                    return Ok(Progress::Link([&link.link_text()?, rest].concat()));
                }
                Some(file) if slash && !file.meta.is_dir() && !(is_last && last == Last::Entry) => {
                    return fail(Errno::NOTDIR);
                }
                found if is_last => {
                    defer_if_remote(
                        found.as_ref().map_or(folder, |found| &found.file),
                        may_block,
                    )?;
                    return Ok(Progress::End(Entry {
                        folder: folder.clone(),
                        name: name.into(),
                        slash,
                        found,
                    }));
                }
                Some(next) => (*folder, path) = (next.file, rest),
                None => return Err(self.missing(folder, name, "--ro")),
            }
        }
    }

    /// One step that the tree does not know.
    fn step(&self, folder: &FileRef, name: &[u8], may_block: bool) -> Result<Option<Found>> {
        let (fd, meta) = match open_path(folder, name) {
            Err(Errno::NOENT) => return Ok(None),
            result => result?,
        };
        let (tree, goes_up) = (&self.policy.tree, name == b"..");
        let mut file = folder.child(fd);
        if goes_up {
            if let Some(node) = tree.find(meta.id) {
                return Ok(Some(node.into()));
            }
            // Someone may have moved the folder out of its grant.
            file.access = tree.access_above(&file.fd, meta.id);
        }
        if goes_up || meta.is_mount {
            file.storage = self.policy.mounts.storage(&file, meta.id, may_block)?;
        }
        if file.storage == Storage::Proc {
            file.access = Access::None;
        }
        if meta.kind == FileType::CharacterDevice && terminals::is_own(&meta) {
            file.access = file.access.max(Access::Device);
        }
        Ok(Some(Found::new(file, meta)))
    }

    /// Linux's `protected_symlinks`: a stranger's link in a folder like /tmp may be a trap.
    fn check_link_owner(&self, folder: &FileRef, link: &Found) -> Result<()> {
        if link.meta.owner != rustix::process::geteuid().as_raw() {
            let folder = Meta::of(folder)?;
            if folder.mode.contains(Mode::SVTX | Mode::WOTH) && folder.owner != link.meta.owner {
                return fail(Errno::ACCESS);
            }
        }
        Ok(())
    }
}

/// Many steps down in one call, unless a link or a mount is among them.
fn open_folders(folder: &FileRef, folders: &[u8]) -> Result<Option<FileRef>> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match openat2(folder, folders, flags, Mode::empty(), SAME_ACCESS) {
        Ok(fd) => Ok(Some(folder.child(fd))),
        Err(error @ (Errno::NOENT | Errno::NOTDIR)) => fail(error),
        Err(_) => Ok(None),
    }
}
