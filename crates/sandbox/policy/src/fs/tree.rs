//! The paths that rules name, and the way to each, held open from the start of the run.
//!
//! Access changes only at a node, and the deepest node above a file decides. Whatever else is in
//! a folder has that folder's access, so a walk that leaves the tree downwards needs no further
//! check. The program can neither move, remove nor replace a node. `rules.rs` builds the tree.

use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::Result;

use super::file::{Access, Area, FileRef, Identity, Meta, Storage, open_path};
use super::rules::Rules;
use crate::dirs::open_folder;
use crate::overlay::{Layer, Overlay, TOP, is_within, join};

pub const ROOT: usize = 0;
pub(super) const PROC: usize = 1;
/// Linux's limit on the symbolic links in one path.
pub const MAX_LINKS: usize = 40;

pub struct Node {
    /// Of a node that goes by name, only the access and the area count.
    pub file: FileRef,
    pub meta: Meta,
    pub parent: usize,
    /// It is looked up in its folder at each use, since it may be missing, or may be replaced
    /// by the host or by a copy in an overlay.
    pub is_by_name: bool,
    /// A node below it takes access away.
    pub is_guarded: bool,
    /// A Unix socket in it is granted by name.
    pub(super) has_sockets: bool,
    pub(super) name: Vec<u8>,
    pub(super) children: Vec<usize>,
    pub(super) rules: Rules,
    /// If it is a private folder, the host's folder that it stands for.
    pub(super) host: Option<FileRef>,
    /// If it is a home, the private folder that has its dot names.
    pub(super) dot_names: Option<FileRef>,
    /// That private folder, or an overlay's upper one. Going up from below leads there.
    pub(super) alias: Option<Identity>,
}

impl Node {
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Whether it seems missing.
    pub fn is_hidden(&self) -> bool {
        self.file.access == Access::Hidden && !self.rules.is_way
    }

    /// Whether the program may make it, as a folder on the way to a protected path.
    pub fn may_be_made(&self) -> bool {
        self.is_by_name && self.file.access == Access::Write && !self.children.is_empty()
    }
}

pub struct Tree {
    /// Parents come before their children.
    pub(super) nodes: Vec<Node>,
    /// For each private folder and upper layer, its path on the host and the program's.
    pub(super) renamed: Vec<(Vec<u8>, Vec<u8>)>,
    pub overlays: Vec<Overlay>,
}

/// Whether programs keep a journal or a lock for `file` under `name`. Were that private,
/// the file would lose what the journal holds.
fn is_companion(name: &[u8], file: &[u8], is_writable: bool) -> bool {
    let stem = file
        .iter()
        .rposition(|&byte| byte == b'.')
        .map_or(file, |dot| &file[..dot]);
    let unhidden = name.strip_prefix(b".").unwrap_or(name);
    let extends = |name: &[u8]| matches!(name.strip_prefix(file), Some([next, ..]) if !next.is_ascii_alphanumeric());
    matches!(
        name.strip_prefix(file),
        Some(b"-wal" | b"-shm" | b"-journal")
    ) || (is_writable && (extends(name) || extends(unhidden)))
        || (is_writable
            && matches!(
                name.strip_prefix(stem),
                Some(b".wal" | b".journal" | b".log" | b".lck")
            ))
}

impl Tree {
    /// The working directory, from its node. In an overlay it is copied up, like any later one.
    pub fn cwd(&self, index: usize) -> Result<FileRef> {
        let file = self.file(index);
        let Some(overlay) = self.overlay(&file).filter(|_| file.position.is_none()) else {
            return Ok(file);
        };
        let path = join(
            TOP,
            &self.path(index)[overlay.layers.root.as_os_str().len()..],
        );
        let position = Some(overlay.position(&path, Layer::Upper).into());
        let fd = open_folder(overlay.copy_up(&path, true)?, b".")?.into();
        Ok(FileRef {
            fd,
            access: Access::Read,
            position,
            ..file
        })
    }

    /// A working directory that no path leads to.
    pub fn unnamed_cwd(&self) -> Result<FileRef> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let fd = rustix::fs::open("/proc/self/cwd", flags, Mode::empty())?;
        let (storage, id) = (Storage::of(&fd)?, Meta::of(&fd)?.id);
        let (access, area) = self.inherited(&fd, id, false);
        Ok(FileRef {
            area,
            ..FileRef::new(fd, access, storage)
        })
    }

    /// What a folder inherits from the nearest node above where it is now. Nodes that go by name
    /// cannot be told on the way up, so below a folder that has one the answer is "nothing",
    /// unless the folder `is_deep`: further down than any path reaches.
    pub(crate) fn inherited(
        &self,
        folder: &OwnedFd,
        mut id: Identity,
        is_deep: bool,
    ) -> (Access, Area) {
        let mut above = None;
        loop {
            if let Some(node) = self.find(id) {
                let has_names = node
                    .children
                    .iter()
                    .any(|&child| self.nodes[child].is_by_name);
                return match (node.alias == Some(id), &node.dot_names) {
                    (true, Some(private)) => (private.access, private.area),
                    (true, None) if is_deep => (Access::Write, node.file.area),
                    _ if has_names && !is_deep => (Access::None, Area::Restricted),
                    _ => (node.file.access, node.file.area),
                };
            }
            match open_path(above.as_ref().unwrap_or(folder), b"..") {
                Ok((fd, meta)) if meta.id != id => (above, id) = (Some(fd), meta.id),
                _ => return (Access::None, Area::Host),
            }
        }
    }

    /// Whether [`Self::inherited`] tells all that there is to know of a folder.
    pub(crate) fn is_held_open(&self) -> bool {
        self.overlays.is_empty() && !self.kept().any(|node| node.is_by_name)
    }

    fn kept(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.file.node.is_some())
    }

    pub fn find(&self, id: Identity) -> Option<&Node> {
        self.kept()
            .find(|node| !node.is_by_name && (node.meta.id == id || node.alias == Some(id)))
    }

    pub fn node(&self, index: usize) -> &Node {
        &self.nodes[index]
    }

    /// The file of a node that does not go by name.
    pub fn file(&self, index: usize) -> FileRef {
        self.nodes[index].file.clone()
    }

    pub fn child(&self, index: usize, name: &[u8]) -> Option<usize> {
        let mut children = self.nodes[index].children.iter().copied();
        children.find(|&child| self.nodes[child].name == name)
    }

    /// The node of a folder's entry.
    pub fn entry(&self, folder: &FileRef, name: &[u8]) -> Option<&Node> {
        Some(&self.nodes[self.child(folder.node?, name)?])
    }

    /// The child that is this file, and takes access away or leads to one that does. A file system
    /// that ignores case has other names for it, and so has a hard link.
    pub(crate) fn guarded_child(&self, index: usize, id: Identity) -> Option<usize> {
        self.nodes[index].children.iter().copied().find(|&child| {
            let node = &self.nodes[child];
            let is_guarded = node.is_guarded || node.file.area != self.nodes[index].file.area;
            is_guarded && node.rules.existed && node.meta.id == id
        })
    }

    /// A node's path, as the program knows it.
    pub fn path(&self, index: usize) -> Vec<u8> {
        match self.nodes[index].parent {
            ROOT => [b"/", &self.nodes[index].name[..]].concat(),
            parent => [&self.path(parent)[..], &self.nodes[index].name].join(&b'/'),
        }
    }

    pub fn proc(&self) -> &Node {
        &self.nodes[PROC]
    }

    pub fn is_proc(&self, index: usize) -> bool {
        self.nodes[index].file.storage == Storage::Proc
    }

    /// The host's folder, if `folder` is a private one.
    pub fn hidden_by(&self, folder: &FileRef) -> Option<&FileRef> {
        self.nodes[folder.node?].host.as_ref()
    }

    /// The private folder that has the dot names of `folder`, if that is a home.
    pub fn dot_names(&self, folder: &FileRef) -> Option<&FileRef> {
        self.nodes[folder.node?].dot_names.as_ref()
    }

    /// The home whose dot names `folder` has, if it is such a private folder.
    pub fn home_of(&self, folder: &FileRef) -> Option<&FileRef> {
        if folder.area != Area::Private || folder.node.is_some() {
            return None;
        }
        let home = self.nodes.iter().find(|node| node.dot_names.is_some())?;
        (home.alias == Some(Meta::of(folder).ok()?.id)).then_some(&home.file)
    }

    /// Whether a folder is a node below a home that has private dot names.
    pub(crate) fn is_in_home(&self, folder: &FileRef) -> bool {
        let mut above = std::iter::successors(folder.node, |&it| {
            (it != ROOT).then(|| self.nodes[it].parent)
        });
        above.any(|it| self.nodes[it].dot_names.is_some())
    }

    /// Whether a name belongs with a file that is granted in the same folder.
    pub(crate) fn is_companion(&self, folder: &FileRef, name: &[u8]) -> bool {
        let children = folder
            .node
            .map_or(&[][..], |node| &self.nodes[node].children);
        children
            .iter()
            .map(|&child| &self.nodes[child])
            .any(|file| {
                let is_granted = file.rules.given.is_some() && file.file.access >= Access::Read;
                is_granted
                    && !file.meta.is_dir()
                    && is_companion(name, &file.name, file.file.access == Access::Write)
            })
    }

    /// Whether a folder's listing differs from the host's.
    pub fn has_own_listing(&self, folder: &FileRef) -> bool {
        let hides = |node: usize| {
            self.nodes[node]
                .children
                .iter()
                .any(|&it| self.nodes[it].is_hidden())
        };
        folder.position.is_some() || folder.node.is_some_and(hides)
    }

    /// The overlay that a file is in.
    pub fn overlay(&self, file: &FileRef) -> Option<&Overlay> {
        match file.area {
            Area::Overlay(index) => Some(&self.overlays[index]),
            _ => None,
        }
    }

    /// A path of the host, as the program knows it.
    pub fn program_path(&self, path: Vec<u8>) -> Vec<u8> {
        match self.renamed.iter().find(|(host, _)| is_within(&path, host)) {
            Some((host, program)) if program == b"/" && path.len() > host.len() => {
                path[host.len()..].into()
            }
            Some((host, program)) => [program, &path[host.len()..]].concat(),
            None => path,
        }
    }

    /// The files that a delegate opens, each with its access and whether it is a folder.
    /// This is more than the policy allows: it has no rule that takes access away.
    pub fn grants(&self) -> Vec<(&OwnedFd, Access, bool)> {
        let mut grants = Vec::new();
        for node in self
            .nodes
            .iter()
            .filter(|node| node.file.storage != Storage::Proc)
        {
            let (file, rules) = (&node.file, &node.rules);
            let is_granted =
                rules.given.is_some() || rules.default >= Access::Read || node.host.is_some();
            let is_host = !matches!(file.area, Area::Overlay(_));
            if is_granted && is_host && rules.existed && file.access >= Access::Read {
                grants.push((&*file.fd, file.access, node.meta.is_dir()));
            }
            grants.extend(node.dot_names.iter().map(|it| (&*it.fd, it.access, true)));
        }
        for Overlay { layers, .. } in &self.overlays {
            grants.extend([
                (&layers.lower, Access::Read, true),
                (&layers.folder, Access::Write, true),
            ]);
        }
        grants
    }

    /// All the files that it holds open, but for the overlays' layers.
    pub fn held(&self) -> impl Iterator<Item = &FileRef> {
        self.nodes.iter().flat_map(|node| {
            [&node.file]
                .into_iter()
                .chain(&node.host)
                .chain(&node.dot_names)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::is_companion;

    #[test]
    fn journals_and_locks_belong_with_their_file() {
        for name in [
            "x.db-wal",
            "x.db-journal",
            "x.db.tmp",
            "x.db~",
            ".x.db.swp",
            "x.wal",
        ] {
            assert!(is_companion(name.as_bytes(), b"x.db", true), "{name}");
        }
        for name in ["x.db2", "x.c", "x", "y.db-wal"] {
            assert!(!is_companion(name.as_bytes(), b"x.db", true), "{name}");
        }
        assert!(is_companion(b"x.db-wal", b"x.db", false));
        assert!(!is_companion(b"x.db.gz", b"x.db", false));
    }
}
