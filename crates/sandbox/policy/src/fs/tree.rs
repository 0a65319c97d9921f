//! The granted files and the way to each, held open from the start of the run.
//!
//! Access changes only at a node. Whatever else is in a folder has that folder's
//! access, so a walk that leaves the tree downwards needs no further check. No
//! node is kept where the program could rename it.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode, OFlags, readlinkat};
use rustix::io::{Errno, Result};

use super::file::{Access, FileRef, Identity, Meta, Storage, open_path};
use super::tmp::{PRIVATE, PrivateTmp};

pub const ROOT: usize = 0;
const PROC: usize = 1;
/// Linux's limit on the symbolic links in one path.
pub const MAX_LINKS: usize = 40;

pub struct Node {
    pub file: FileRef,
    pub meta: Meta,
    pub parent: usize,
    name: Vec<u8>,
    children: Vec<usize>,
    /// What was granted on this very node.
    granted: Access,
}

/// Where a private folder is in the tree.
struct PrivateFolder {
    node: usize,
    /// What it hides.
    real: FileRef,
    /// Where it is for the program, and on the host.
    path: &'static str,
    host_path: Vec<u8>,
}

pub struct Tree {
    /// Parents come before their children.
    nodes: Vec<Node>,
    /// The host's folders that a run has its own of.
    shared: Vec<(usize, &'static str)>,
    private_folders: Vec<PrivateFolder>,
}

impl Tree {
    pub fn new() -> Result<Self> {
        let (fd, meta) = open_path(CWD, b"/")?;
        let storage = Storage::of(&fd)?;
        let mut tree = Self {
            nodes: Vec::new(),
            shared: Vec::new(),
            private_folders: Vec::new(),
        };
        tree.push(ROOT, b"", FileRef::new(fd, Access::None, storage), meta);
        let proc = tree.add(ROOT, b"proc")?;
        if tree.nodes[proc].file.storage != Storage::Proc {
            return Err(Errno::NOENT);
        }
        for path in PRIVATE {
            let node = tree.insert(path.as_ref());
            tree.shared.extend(node.map(|node| (node, path)));
        }
        Ok(tree)
    }

    fn push(&mut self, parent: usize, name: &[u8], mut file: FileRef, meta: Meta) -> usize {
        let index = self.nodes.len();
        file.node = Some(index);
        self.nodes.push(Node {
            file,
            meta,
            parent,
            name: name.into(),
            children: Vec::new(),
            granted: Access::None,
        });
        if index != ROOT {
            self.nodes[parent].children.push(index);
        }
        index
    }

    fn add(&mut self, parent: usize, name: &[u8]) -> Result<usize> {
        let folder = &self.nodes[parent].file;
        let (fd, meta) = open_path(folder, name)?;
        let mut file = folder.child(fd);
        if meta.is_mount {
            file.storage = Storage::of(&file)?;
        }
        Ok(self.push(parent, name, file, meta))
    }

    fn descend(&mut self, mut at: usize, path: &[u8], links: &mut usize) -> Result<usize> {
        if path.starts_with(b"/") {
            at = ROOT;
        }
        for name in path.split(|&byte| byte == b'/') {
            if self.is_proc(at) {
                break;
            }
            let next = match (name, self.child(at, name)) {
                (b"" | b".", _) => at,
                (b"..", _) => self.nodes[at].parent,
                (_, Some(child)) => child,
                (_, None) => self.add(at, name)?,
            };
            at = if self.nodes[next].meta.kind == FileType::Symlink {
                *links = links.checked_sub(1).ok_or(Errno::LOOP)?;
                let text = readlinkat(&self.nodes[next].file, c"", Vec::new())?;
                self.descend(at, text.as_bytes(), links)?
            } else {
                next
            };
        }
        Ok(at)
    }

    /// Adds an absolute path, with the folders and links on the way. It stops at /proc.
    pub fn insert(&mut self, path: &Path) -> Result<usize> {
        self.descend(ROOT, path.as_os_str().as_bytes(), &mut { MAX_LINKS })
    }

    pub fn grant(&mut self, path: &Path, access: Access) -> Result<usize> {
        let node = self.insert(path)?;
        self.nodes[node].granted = self.nodes[node].granted.max(access);
        Ok(node)
    }

    /// Ends the building: hands access down, cuts off the nodes that change nothing,
    /// and lays private folders over the shared ones that are neither named nor writable.
    pub fn finish(&mut self, private: &mut Option<PrivateTmp>) -> anyhow::Result<()> {
        for index in 0..self.nodes.len() {
            let inherited = self.nodes[self.nodes[index].parent].file.access;
            let node = &mut self.nodes[index];
            if node.file.storage != Storage::Proc {
                node.file.access = node.granted.max(inherited);
            }
        }
        let mut hidden = std::mem::take(&mut self.shared);
        hidden.retain(|&(index, _)| {
            let node = &self.nodes[index];
            node.granted == Access::None && node.file.access != Access::Write
        });
        for index in (PROC + 1..self.nodes.len()).rev() {
            let (node, parent) = (&self.nodes[index], self.nodes[index].parent);
            let inherited = self.nodes[parent].file.access;
            let matters = inherited == Access::None
                || node.file.access > inherited
                || !node.children.is_empty()
                || hidden
                    .iter()
                    .any(|&(node, _)| node == index || node == parent);
            if !matters {
                self.nodes[parent].children.retain(|&child| child != index);
                self.nodes[index].file.node = None;
            }
        }
        for (node, path) in hidden {
            let private = match private {
                Some(private) => private,
                None => private.insert(PrivateTmp::new()?),
            };
            private
                .add(path)
                .and_then(|folder| Ok(self.mount_private(node, path, &folder)?))
                .with_context(|| format!("cannot make a private {path}"))?;
        }
        Ok(())
    }

    fn mount_private(&mut self, node: usize, path: &'static str, folder: &Path) -> Result<()> {
        let host_path = folder.as_os_str().as_bytes().to_vec();
        let (fd, meta) = open_path(CWD, &host_path)?;
        let storage = Storage::of(&fd)?;
        let mut file = FileRef::new(fd, Access::Write, storage);
        file.node = Some(node);
        let mut real = std::mem::replace(&mut self.nodes[node].file, file);
        real.node = None;
        (self.nodes[node].meta, self.nodes[node].granted) = (meta, Access::Write);
        self.private_folders.push(PrivateFolder {
            node,
            real,
            path,
            host_path,
        });
        Ok(())
    }

    /// A working directory that no path leads to.
    pub fn unnamed_cwd(&self) -> Result<FileRef> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let fd = rustix::fs::open("/proc/self/cwd", flags, Mode::empty())?;
        let (storage, id) = (Storage::of(&fd)?, Meta::of(&fd)?.id);
        let access = self.access_above(&fd, id);
        Ok(FileRef::new(fd, access, storage))
    }

    /// The access of a folder, from the nearest node above where it is now.
    pub fn access_above(&self, folder: &OwnedFd, mut id: Identity) -> Access {
        let mut upper = None;
        loop {
            if let Some(node) = self.find(id) {
                return node.file.access;
            }
            match open_path(upper.as_ref().unwrap_or(folder), b"..") {
                Ok((fd, meta)) if meta.id != id => (upper, id) = (Some(fd), meta.id),
                _ => return Access::None,
            }
        }
    }

    pub fn find(&self, id: Identity) -> Option<&Node> {
        let mut kept = self.nodes.iter().filter(|node| node.file.node.is_some());
        kept.find(|node| node.meta.id == id)
    }

    pub fn node(&self, index: usize) -> &Node {
        &self.nodes[index]
    }

    pub fn file(&self, index: usize) -> FileRef {
        self.nodes[index].file.clone()
    }

    pub fn child(&self, index: usize, name: &[u8]) -> Option<usize> {
        let mut children = self.nodes[index].children.iter().copied();
        children.find(|&child| self.nodes[child].name == name)
    }

    pub fn proc(&self) -> &Node {
        &self.nodes[PROC]
    }

    pub fn is_proc(&self, index: usize) -> bool {
        self.nodes[index].file.storage == Storage::Proc
    }

    /// Whether a node is writable through the grant of a folder above it.
    pub fn is_in_writable(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        node.file.access == Access::Write && node.granted != Access::Write
    }

    /// Whether a node is a file whose neighbours are a private folder's.
    pub fn is_file_in_private(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        !node.meta.is_dir() && self.hidden_by(&self.nodes[node.parent].file).is_some()
    }

    /// The host's folder, if `folder` is a private one.
    pub fn hidden_by(&self, folder: &FileRef) -> Option<&FileRef> {
        let mut private_folders = self.private_folders.iter();
        Some(
            &private_folders
                .find(|private| folder.node == Some(private.node))?
                .real,
        )
    }

    /// A path of the host, as the program knows it.
    pub fn program_path(&self, path: Vec<u8>) -> Vec<u8> {
        for folder in &self.private_folders {
            if let Some(rest @ ([] | [b'/', ..])) = path.strip_prefix(&folder.host_path[..]) {
                return [folder.path.as_bytes(), rest].concat();
            }
        }
        path
    }

    /// What was granted, and whether it is a folder.
    pub fn grants(&self) -> impl Iterator<Item = (&Arc<OwnedFd>, Access, bool)> {
        let granted =
            |node: &&Node| node.granted != Access::None && node.file.storage != Storage::Proc;
        let nodes = self.nodes.iter().filter(granted);
        nodes.map(|node| (&node.file.fd, node.granted, node.meta.is_dir()))
    }

    /// All that it holds open.
    pub fn held(&self) -> impl Iterator<Item = &FileRef> {
        let hidden = self.private_folders.iter().map(|folder| &folder.real);
        self.nodes.iter().map(|node| &node.file).chain(hidden)
    }
}
