//! Resolving a path.
//!
//! The kernel is never left to follow a link, cross a mount or go up, since any of
//! those could change the access. Each is a step of its own here, from a descriptor
//! to a descriptor, so a name that is swapped meanwhile leads nowhere new.

use std::borrow::Cow;
use std::os::fd::AsFd;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, openat2, readlinkat};
use rustix::io::Errno;

use super::View;
use super::proc_text::ProcFile;
use super::procfs::Progress;
use crate::fault::{Fault, Result, fail};
use crate::fs::file::{Access, Area, FileRef, Meta, Storage, open_path};
use crate::fs::terminals;
use crate::fs::tree::{MAX_LINKS, Node, ROOT};
use crate::learn::Use;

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
    pub synthetic: Option<ProcFile>,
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
            .ok_or_else(|| view.missing(&self.folder, &self.name, Use::Read))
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
        self.note_named(&folder, path);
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
        self.note_named(folder, path);
        let tree = &self.policy.tree;
        loop {
            let (name, rest) = first_name(path);
            match (folder.node.map(|node| tree.child(node, name)), name) {
                (_, b"" | b"..") => return None,
                (_, b".") => {}
                (Some(Some(child)), _)
                    if tree.node(child).meta.is_dir() && !tree.node(child).is_by_name =>
                {
                    folder = &tree.node(child).file;
                }
                (Some(Some(_)), _) => return None,
                _ => {
                    let is_plain = folder.access >= Access::Read
                        && folder.storage == Storage::Local
                        && folder.position.is_none()
                        && !self.is_stepwise(folder);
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
                return self.walk_proc(folder, path);
            }
            if folder.position.is_some() {
                *folder = self.current(folder.clone(), may_block)?;
            }
            let (name, rest) = first_name(path);
            let name = if name.is_empty() { b"." } else { name };
            let is_last = rest.iter().all(is_slash);
            let open = folder
                .node
                .map(|node| tree.node(node))
                .filter(|node| !node.is_by_name);
            let child = folder.node.and_then(|node| tree.child(node, name));
            let found = match (open, name, child) {
                (Some(node), ..) if !node.meta.is_dir() => return fail(Errno::NOTDIR),
                (Some(node), b".", _) => Some(node.into()),
                (Some(node), b"..", _) if !tree.node(node.parent).is_by_name => {
                    Some(tree.node(node.parent).into())
                }
                (_, _, Some(child)) => self.enter(folder, child, may_block)?,
                _ => {
                    let is_stepwise = self.is_stepwise(folder);
                    if let Some(other) = self.redirect(folder, name) {
                        *folder = other.clone();
                    }
                    defer_if_remote(folder, may_block)?;
                    if let Some((folders, rest)) =
                        leading_folders(path).filter(|_| may_batch && !is_stepwise)
                    {
                        may_batch = false;
                        if let Some(reached) = self.open_folders(folder, folders)? {
                            (*folder, path) = (reached, rest);
                            continue;
                        }
                    }
                    self.step_in_tree(folder, name, may_block)?
                }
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
                None => return Err(self.missing(folder, path, Use::Read)),
            }
        }
    }

    /// Whether the next name in a folder needs a look of its own, so that it cannot be batched.
    fn is_stepwise(&self, folder: &FileRef) -> bool {
        let tree = &self.policy.tree;
        let is_special = |node| tree.node(node).is_guarded || tree.node(node).is_by_name;
        folder.node.is_some_and(is_special)
            || folder.access == Access::Hidden
            || tree.hidden_by(folder).or(tree.dot_names(folder)).is_some()
    }

    /// The folder that really has a name, where a private folder and the host's share a path.
    fn redirect(&self, folder: &FileRef, name: &[u8]) -> Option<&FileRef> {
        let (policy, tree) = (&self.policy, &self.policy.tree);
        let is_the_hosts = |host: &FileRef, is_in_home: bool| {
            policy.unix.names(host, name)
                || tree.is_companion(folder, name)
                // A run that learns is to find out which of the user's settings it needs.
                || (is_in_home && policy.recorder.is_some() && host.area == Area::Host && open_path(host, name).is_ok())
        };
        match (tree.hidden_by(folder), tree.dot_names(folder)) {
            _ if matches!(name, b"." | b"..") => None,
            (Some(host), _) => is_the_hosts(host, tree.is_in_home(folder)).then_some(host),
            (_, Some(private)) if name.starts_with(b".") && !is_the_hosts(folder, true) => {
                Some(private)
            }
            _ => None,
        }
    }

    /// The step from a folder to one of its nodes.
    fn enter(&self, folder: &FileRef, index: usize, may_block: bool) -> Result<Option<Found>> {
        let node = self.policy.tree.node(index);
        if node.is_hidden() {
            return Ok(None);
        }
        if !node.is_by_name {
            return Ok(Some(node.into()));
        }
        defer_if_remote(folder, may_block)?;
        Ok(self.step(folder, node.name(), may_block)?.map(|mut found| {
            let file = &mut found.file;
            file.node = Some(index);
            if node.file.access < Access::Write {
                file.access = file.access.min(node.file.access);
                (file.area, file.position) = (node.file.area, None);
            }
            found
        }))
    }

    /// One step by a name that is not a node's. It may lead to one all the same.
    fn step_in_tree(
        &self,
        folder: &FileRef,
        name: &[u8],
        may_block: bool,
    ) -> Result<Option<Found>> {
        let (tree, is_dots) = (&self.policy.tree, matches!(name, b"." | b".."));
        if folder.access == Access::Hidden && !is_dots && !self.policy.unix.names(folder, name) {
            return Ok(None);
        }
        let found = self.step(folder, name, may_block)?;
        let guarded = folder
            .node
            .filter(|&node| tree.node(node).is_guarded && !is_dots);
        match guarded
            .zip(found.as_ref())
            .and_then(|(node, it)| tree.guarded_child(node, it.meta.id))
        {
            Some(child) => self.enter(folder, child, may_block),
            None => Ok(found),
        }
    }

    /// Many steps down in one call, unless a link or a mount is among them.
    fn open_folders(&self, folder: &FileRef, names: &[u8]) -> Result<Option<FileRef>> {
        if let (Some(overlay), Some(at)) = (self.policy.tree.overlay(folder), &folder.position) {
            return Ok(overlay
                .lookup_folders(folder.as_fd(), at, names)?
                .map(|it| folder.in_overlay(it)));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        match openat2(folder, names, flags, Mode::empty(), SAME_ACCESS) {
            Ok(fd) => Ok(Some(folder.child(fd))),
            Err(error @ (Errno::NOENT | Errno::NOTDIR)) => fail(error),
            Err(_) => Ok(None),
        }
    }

    /// One step that the tree has no descriptor for.
    fn step(&self, folder: &FileRef, name: &[u8], may_block: bool) -> Result<Option<Found>> {
        let tree = &self.policy.tree;
        let opened = match (tree.overlay(folder), &folder.position, name) {
            (_, _, b".") => open_path(folder, name).map(|(fd, meta)| {
                (
                    FileRef {
                        fd: fd.into(),
                        ..folder.clone()
                    },
                    meta,
                )
            }),
            (_, _, b"..") => {
                let (fd, meta) = open_path(folder, name)?;
                if let Some(node) = tree.find(meta.id) {
                    return Ok(Some(node.into()));
                }
                // Someone may have moved the folder out of its grant.
                let above = self.current(self.classify(fd.into(), may_block)?, may_block)?;
                return Ok(Some(Found::new(above, meta)));
            }
            (Some(overlay), Some(at), _) => {
                overlay
                    .lookup(folder.as_fd(), at, name)
                    .and_then(|located| {
                        let meta = Meta::of(&located.0)?;
                        Ok((folder.in_overlay(located), meta))
                    })
            }
            _ => open_path(folder, name).map(|(fd, meta)| (folder.child(fd), meta)),
        };
        let (mut file, meta) = match opened {
            Err(Errno::NOENT) => return Ok(None),
            result => result?,
        };
        if meta.is_mount {
            file.storage = self.policy.mounts.storage(&file, meta.id, may_block)?;
        }
        if file.storage == Storage::Proc {
            (file.access, file.position) = (Access::None, None);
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
