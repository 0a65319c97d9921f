//! What a sandbox may do without its delegate.
//!
//! Two questions have separate answers here. [`Tree::direct_grants`] is what holds a hostile
//! sandbox: Landlock rules that allow nothing which the policy denies. [`Tree::plain`] is what keeps
//! an honest one right: where the kernel sees the same files as the program is meant to see.
//! Landlock may refuse what the policy allows, so every refusal must be put to the delegate.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::fcntl_dupfd_cloexec;

use super::file::{Access, Area, FileRef, Storage, open_path};
use super::tree::{Node, ROOT, Tree};
use crate::dirs;

/// The most subfolders of one folder that get a rule each. The delegate serves the others.
const MAX_SIBLINGS: usize = 512;

/// How far the kernel's own lookup below a folder gives the program's view.
#[derive(Debug, PartialEq, Eq)]
pub enum Plain<'a> {
    /// For every path that stays below it, and for its listing. So are its subfolders.
    Wholly,
    /// For paths with no link and no `..` that start with none of these names. Not for its listing.
    Except(Vec<&'a [u8]>),
    Not,
}

/// A Landlock rule: a file, its access, and whether it is a folder.
pub type DirectGrant = (Arc<OwnedFd>, Access, bool);

impl Tree {
    pub fn plain(&self, folder: &FileRef) -> Plain<'_> {
        let is_real = folder.storage == Storage::Local && folder.position.is_none();
        if folder.access < Access::Read || !is_real {
            return Plain::Not;
        }
        let Some(node) = folder.node.map(|index| self.node(index)) else {
            return Plain::Wholly;
        };
        let is_private = node.host.is_some();
        // Journals and sockets beside a granted file are the host's, and have no node.
        if is_private && (node.has_sockets || self.children(node).any(|it| !it.meta.is_dir())) {
            return Plain::Not;
        }
        let names: Vec<_> = self
            .children(node)
            .filter(|child| is_private || self.looks_different(child))
            .map(Node::name)
            .collect();
        if names.is_empty() {
            Plain::Wholly
        } else {
            Plain::Except(names)
        }
    }

    /// The plain folders at which an absolute path can start, each with its path as the program
    /// knows it. One may lie below an exception of another, so the longest match counts.
    pub fn plain_roots(&self) -> Vec<(Vec<u8>, &FileRef)> {
        let (mut roots, mut pending) = (Vec::new(), vec![ROOT]);
        while let Some(index) = pending.pop() {
            let node = self.node(index);
            if node.is_by_name || !node.meta.is_dir() {
                continue;
            }
            let plain = self.plain(&node.file);
            if plain != Plain::Not {
                roots.push((self.path(index), &node.file));
            }
            pending.extend(node.children.iter().filter(|&&child| match &plain {
                Plain::Wholly => false,
                Plain::Except(names) => names.contains(&self.node(child).name()),
                Plain::Not => true,
            }));
        }
        roots
    }

    /// The Landlock rules of a sandbox. Landlock cannot take access away below a rule, so a folder
    /// with a nested rule gets only what holds everywhere below it, and its other subfolders get
    /// rules of their own.
    pub fn direct_grants(&self) -> Vec<DirectGrant> {
        let mut grants = Vec::new();
        self.add_direct(ROOT, Access::None, &mut grants);
        grants
    }

    fn children<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> {
        node.children.iter().map(|&child| self.node(child))
    }

    /// Whether the program sees other files than the host at or below a node.
    fn looks_different(&self, node: &Node) -> bool {
        node.file.access < Access::Read
            || node.file.storage != Storage::Local
            || matches!(node.file.area, Area::Private | Area::Overlay(_))
            || self.children(node).any(|it| self.looks_different(it))
    }

    /// The access that the program has to the host's file of a node.
    fn on_host(node: &Node) -> Access {
        match node.file.area {
            Area::Private => Access::None,
            _ if node.file.storage == Storage::Proc => Access::None,
            Area::Overlay(_) => node.file.access.min(Access::Read),
            Area::Host | Area::Restricted => node.file.access,
        }
    }

    /// The access that holds everywhere below the host's file of a node. Nodes must stay where
    /// they are, so a folder that has one is read-only at most.
    pub(super) fn everywhere(&self, node: &Node) -> Access {
        self.children(node)
            .map(|child| self.everywhere(child).min(Access::Read))
            .fold(Self::on_host(node), Access::min)
    }

    /// `granted` is what the rules above the node give.
    fn add_direct(&self, index: usize, mut granted: Access, grants: &mut Vec<DirectGrant>) {
        let node = self.node(index);
        let is_folder = node.meta.is_dir();
        // A file that goes by name may be replaced, and a rule would stay with the old one.
        if !node.rules.existed || (node.is_by_name && !is_folder) {
            return;
        }
        let mut real = Arc::clone(&node.file.fd);
        let private = node.host.as_ref().map(|_| &node.file);
        for private in private.into_iter().chain(&node.dot_names) {
            grants.push((Arc::clone(&private.fd), Access::Write, true));
        }
        if let Some(overlay) = self.overlay(&node.file).filter(|_| !node.is_by_name) {
            // What is written to the upper layer may be applied, so nested rules hold there too.
            let upper = match self.everywhere(node) {
                _ if node.children.is_empty() => Access::Write,
                access => access,
            };
            if upper >= Access::Read {
                grants.push((real, upper, true));
            }
            let Ok(lower) = fcntl_dupfd_cloexec(&overlay.layers.lower, 0) else {
                return;
            };
            real = lower.into();
        }
        let everywhere = self.everywhere(node);
        if everywhere > granted && node.meta.kind != FileType::Symlink {
            grants.push((Arc::clone(&real), everywhere, is_folder));
            granted = everywhere;
        }
        let access = Self::on_host(node);
        if is_folder && access > granted && node.file.storage == Storage::Local {
            let folders = self.other_folders(node, &real);
            grants.extend(folders.map(|folder| (folder.into(), access, true)));
        }
        for &child in &node.children {
            self.add_direct(child, granted, grants);
        }
    }

    /// The subfolders that are not nodes, under any name.
    fn other_folders<'a>(
        &'a self,
        node: &'a Node,
        folder: &'a OwnedFd,
    ) -> impl Iterator<Item = OwnedFd> {
        let names = dirs::names(folder).unwrap_or_default().into_iter();
        names
            .filter(|entry| entry.kind == FileType::Directory)
            .filter(move |entry| self.children(node).all(|it| it.name != entry.name))
            .take(MAX_SIBLINGS)
            .filter_map(move |entry| open_path(folder, &entry.name).ok())
            .filter(move |(fd, meta)| {
                meta.is_dir()
                    && self.children(node).all(|it| it.meta.id != meta.id)
                    && (!meta.is_mount || Storage::of(fd) != Ok(Storage::Proc))
            })
            .map(|(fd, _)| fd)
    }
}
