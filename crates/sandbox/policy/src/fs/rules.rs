//! Building the [`Tree`] from rules, of which the most specific wins.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::{CWD, FileType, readlinkat};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};

use super::file::{Access, Area, FileRef, Meta, Storage, open_path};
use super::tmp::{PRIVATE, PrivateTmp};
use super::tree::{MAX_LINKS, Node, PROC, ROOT, Tree};
use crate::overlay::{Layer, Overlay, TOP};

/// What the user has said of a path. Of two for the same path, the later one here wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Read,
    Write,
    /// The overlay of this index.
    Overlay(usize),
    Hide,
}

/// All that has been said of one node.
pub(super) struct Rules {
    pub given: Option<Rule>,
    /// What every run is granted. It adds to what the node inherits, unless that is hidden.
    pub default: Access,
    /// It is the program, which a hidden folder above it does not hide.
    is_program: bool,
    /// It is read-only at most.
    is_protected: bool,
    /// It is on the way to something that the program may reach.
    pub is_way: bool,
    /// It is on the way to a path that must not be changed.
    is_fixed: bool,
    pub existed: bool,
}

impl Rules {
    fn access(&self, inherited: Access) -> Access {
        let access = match self.given {
            Some(Rule::Hide) => Access::Hidden,
            Some(Rule::Read) => Access::Read.max(self.default),
            Some(Rule::Write | Rule::Overlay(_)) => Access::Write,
            None if inherited == Access::Hidden && !self.is_program => Access::Hidden,
            None if self.default >= Access::Read => inherited.max(self.default),
            None => inherited,
        };
        if self.is_protected {
            access.min(Access::Read)
        } else {
            access
        }
    }
}

/// The nodes that a path has led through, in order.
struct Trail {
    nodes: Vec<usize>,
    links: usize,
    /// Names that are missing become nodes too.
    may_be_missing: bool,
}

impl Tree {
    pub fn new() -> Result<Self> {
        let (fd, meta) = open_path(CWD, b"/")?;
        let storage = Storage::of(&fd)?;
        let mut tree = Self {
            nodes: Vec::new(),
            renamed: Vec::new(),
            overlays: Vec::new(),
        };
        tree.push(ROOT, b"", FileRef::new(fd, Access::None, storage), meta);
        let proc = tree.add(ROOT, b"proc", false)?;
        if !tree.is_proc(proc) {
            return Err(Errno::NOENT);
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
            is_by_name: false,
            is_guarded: false,
            has_sockets: false,
            name: name.into(),
            children: Vec::new(),
            rules: Rules {
                given: None,
                default: Access::None,
                is_program: false,
                is_protected: false,
                is_way: index == ROOT,
                is_fixed: false,
                existed: true,
            },
            host: None,
            dot_names: None,
            alias: None,
        });
        if index != ROOT {
            self.nodes[parent].children.push(index);
        }
        index
    }

    fn add(&mut self, parent: usize, name: &[u8], may_be_missing: bool) -> Result<usize> {
        let folder = &self.nodes[parent];
        let opened = if folder.rules.existed {
            open_path(&folder.file, name)
        } else {
            Err(Errno::NOENT)
        };
        match opened {
            Ok((fd, meta)) => {
                let mut file = folder.file.child(fd);
                if meta.is_mount {
                    file.storage = Storage::of(&file)?;
                }
                Ok(self.push(parent, name, file, meta))
            }
            Err(Errno::NOENT) if may_be_missing => {
                let index = self.push(parent, name, folder.file.clone(), folder.meta);
                self.nodes[index].rules.existed = false;
                Ok(index)
            }
            Err(error) => Err(error),
        }
    }

    fn descend(&mut self, mut at: usize, path: &[u8], trail: &mut Trail) -> Result<usize> {
        if path.starts_with(b"/") {
            at = ROOT;
        }
        for name in path.split(|&byte| byte == b'/') {
            if self.is_proc(at) {
                break;
            }
            let next = match (name, self.child(at, name)) {
                (b"" | b".", _) => continue,
                (b"..", _) if self.nodes[at].rules.existed => self.nodes[at].parent,
                (b"..", _) => return Err(Errno::NOENT),
                (_, Some(child)) if self.nodes[child].rules.existed || trail.may_be_missing => {
                    child
                }
                (_, Some(_)) => return Err(Errno::NOENT),
                (_, None) => self.add(at, name, trail.may_be_missing)?,
            };
            trail.nodes.push(next);
            at = if self.nodes[next].meta.kind == FileType::Symlink {
                trail.links = trail.links.checked_sub(1).ok_or(Errno::LOOP)?;
                let text = readlinkat(&self.nodes[next].file, c"", Vec::new())?;
                self.descend(at, text.as_bytes(), trail)?
            } else {
                next
            };
        }
        Ok(at)
    }

    /// Adds an absolute path, with the folders and links on the way. It stops at /proc.
    fn follow(&mut self, path: &Path, may_be_missing: bool) -> (Result<usize>, Vec<usize>) {
        let mut trail = Trail {
            nodes: Vec::new(),
            links: MAX_LINKS,
            may_be_missing,
        };
        (
            self.descend(ROOT, path.as_os_str().as_bytes(), &mut trail),
            trail.nodes,
        )
    }

    fn mark(&mut self, nodes: &[usize], mark: impl Fn(&mut Rules)) {
        nodes
            .iter()
            .for_each(|&node| mark(&mut self.nodes[node].rules));
    }

    /// Lets the program examine and enter an absolute path and the way to it.
    pub fn insert(&mut self, path: &Path) -> Result<usize> {
        let (node, trail) = self.follow(path, false);
        let node = node?;
        self.mark(&trail, |rules| rules.is_way = true);
        Ok(node)
    }

    /// A grant of the default policy.
    pub fn grant(&mut self, path: &Path, access: Access) -> Result<usize> {
        let node = self.follow(path, false).0?;
        self.nodes[node].rules.default = self.nodes[node].rules.default.max(access);
        Ok(node)
    }

    pub fn grant_program(&mut self, path: &Path) -> Result<()> {
        let (node, mut trail) = self.follow(path, false);
        trail.pop();
        let rules = &mut self.nodes[node?].rules;
        (rules.default, rules.is_program) = (rules.default.max(Access::Read), true);
        self.mark(&trail, |rules| rules.is_way = true);
        Ok(())
    }

    /// A rule of the user's. The path of one that can take access away may be missing.
    pub fn add_rule(&mut self, path: &Path, rule: Rule) -> Result<usize> {
        let (node, mut trail) = self.follow(path, matches!(rule, Rule::Read | Rule::Hide));
        let node = node?;
        self.nodes[node].rules.given = self.nodes[node].rules.given.max(Some(rule));
        trail.retain(|&way| way != node);
        self.mark(&trail, |rules| {
            rules.is_way |= rule != Rule::Hide;
            rules.is_fixed |= rule != Rule::Write;
        });
        Ok(node)
    }

    /// What the rules so far give to a node.
    pub fn access(&self, index: usize) -> Access {
        let node = &self.nodes[index];
        node.rules.access(if index == ROOT {
            Access::None
        } else {
            self.access(node.parent)
        })
    }

    pub fn existed(&self, index: usize) -> bool {
        self.nodes[index].rules.existed
    }

    /// Takes away write access to a path, or all access if it `hides`, and shows nothing new.
    /// Call it after all that grants.
    pub fn protect(&mut self, path: &Path, hides: bool) -> Result<()> {
        let known = self.nodes.len();
        let (node, trail) = self.follow(path, true);
        let too_much = if hides { Access::Read } else { Access::Write };
        if !trail.iter().any(|&node| self.access(node) >= too_much) {
            self.nodes.truncate(known);
            self.nodes
                .iter_mut()
                .for_each(|node| node.children.retain(|&child| child < known));
            return Ok(());
        }
        self.mark(&trail, |rules| rules.is_fixed = true);
        match (node, trail.last()) {
            (Ok(node), _) if hides => self.nodes[node].rules.given = Some(Rule::Hide),
            // A file in a folder's stead, like the `.git` of a work tree, may say where to look.
            (Ok(node), _) | (Err(Errno::NOTDIR), Some(&node)) => {
                self.nodes[node].rules.is_protected = true
            }
            (Err(error), _) => return Err(error),
        }
        Ok(())
    }

    /// The host's folders that a run may have its own of.
    pub fn insert_shared(&mut self) -> Vec<usize> {
        let nodes = PRIVATE
            .iter()
            .filter_map(|path| self.follow(path.as_ref(), false).0.ok());
        let mut nodes: Vec<_> = nodes.collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// Ends the building: hands access down, cuts off the nodes that change nothing, and lays
    /// private folders over the `shared` ones and the dot names of a `home` that are not granted.
    pub fn finish(
        &mut self,
        mut shared: Vec<usize>,
        home: Option<usize>,
        cwd: Option<usize>,
        private: &mut Option<PrivateTmp>,
    ) -> anyhow::Result<()> {
        self.hand_down();
        shared.retain(|&index| {
            let node = &self.nodes[index];
            let is_named = !matches!(node.rules.given, None | Some(Rule::Hide));
            !is_named && node.file.access != Access::Write && !self.nodes[node.parent].is_hidden()
        });
        let home = home.filter(|home| {
            let node = &self.nodes[*home];
            node.file.access < Access::Read
                && node.meta.is_dir()
                && *home > PROC
                && !shared.contains(home)
        });
        self.prune(&shared);
        if let Some(home) = home {
            let dots = self.nodes[home]
                .children
                .iter()
                .filter(|&&it| self.nodes[it].name.starts_with(b"."));
            let mut pending: Vec<_> = dots.copied().collect();
            while let Some(index) = pending.pop() {
                let node = &self.nodes[index];
                // What is written to a working directory must not vanish.
                if node.meta.is_dir()
                    && node.file.access < Access::Read
                    && !node.is_hidden()
                    && Some(index) != cwd
                {
                    pending.extend(&node.children);
                    shared.push(index);
                }
            }
        }
        for index in shared.into_iter().chain(home) {
            let private = match private {
                Some(private) => private,
                None => private.insert(PrivateTmp::new()?),
            };
            let path = self.path(index);
            let is_home = Some(index) == home;
            private
                .add(&path, Some(index) == cwd && !is_home)
                .and_then(|folder| Ok(self.mount_private(index, &folder, is_home)?))
                .with_context(|| format!("cannot make a private {}", crate::say::escaped(&path)))?;
        }
        self.mount_overlays().context("cannot set an overlay up")
    }

    fn hand_down(&mut self) {
        for index in 0..self.nodes.len() {
            let above = &self.nodes[self.nodes[index].parent].file;
            let (inherited, area) = (above.access, above.area);
            let node = &mut self.nodes[index];
            if node.file.storage == Storage::Proc {
                continue;
            }
            let access = node.rules.access(inherited);
            node.file.access = access;
            node.file.area = match node.rules.given {
                _ if access == Access::Hidden || access < inherited => Area::Restricted,
                Some(Rule::Overlay(overlay)) if access == Access::Write => Area::Overlay(overlay),
                Some(_) if access > inherited || access == Access::Write => Area::Host,
                _ => area,
            };
            if node.rules.default == Access::Device && matches!(node.file.area, Area::Overlay(_)) {
                (node.file.access, node.file.area) = (Access::Device, Area::Host);
            }
            let is_restricted_file = access < inherited && !node.meta.is_dir();
            let is_below_overlay = matches!(area, Area::Overlay(_)) && node.file.area == area;
            node.is_by_name =
                index != ROOT && (!node.rules.existed || is_restricted_file || is_below_overlay);
        }
    }

    fn prune(&mut self, private: &[usize]) {
        for index in (PROC + 1..self.nodes.len()).rev() {
            let (node, parent) = (&self.nodes[index], self.nodes[index].parent);
            let above = &self.nodes[parent].file;
            let restricts = node.file.access < above.access
                || (above.access == Access::Write
                    && (node.rules.is_fixed || node.file.area != above.area));
            let matters = restricts
                || (above.access < Access::Read && !node.is_hidden())
                || (node.file.access, node.file.area) != (above.access, above.area)
                || !node.children.is_empty()
                || private.iter().any(|&it| it == index || it == parent);
            if matters {
                self.nodes[parent].is_guarded |= restricts || self.nodes[index].is_guarded;
            } else {
                self.nodes[parent].children.retain(|&child| child != index);
                self.nodes[index].file.node = None;
            }
        }
    }

    fn mount_private(&mut self, index: usize, folder: &Path, is_home: bool) -> Result<()> {
        let host_path = folder.as_os_str().as_bytes();
        let (fd, meta) = open_path(CWD, host_path)?;
        let storage = Storage::of(&fd)?;
        let private = FileRef {
            area: Area::Private,
            ..FileRef::new(fd, Access::Write, storage)
        };
        self.renamed.push((host_path.into(), self.path(index)));
        let node = &mut self.nodes[index];
        if is_home {
            (node.dot_names, node.alias) = (Some(private), Some(meta.id));
        } else {
            let host = std::mem::replace(
                &mut node.file,
                FileRef {
                    node: Some(index),
                    ..private
                },
            );
            (node.host, node.meta) = (Some(FileRef { node: None, ..host }), meta);
        }
        Ok(())
    }

    /// Adds an overlay, and gives its rule.
    pub fn add_overlay(&mut self, overlay: Overlay) -> Rule {
        self.overlays.push(overlay);
        Rule::Overlay(self.overlays.len() - 1)
    }

    fn mount_overlays(&mut self) -> Result<()> {
        for index in 0..self.nodes.len() {
            let (Area::Overlay(number), false) =
                (self.nodes[index].file.area, self.nodes[index].is_by_name)
            else {
                continue;
            };
            let overlay = &self.overlays[number];
            let upper = overlay.layers.path.join("upper");
            self.renamed
                .push((upper.as_os_str().as_bytes().into(), self.path(index)));
            let node = &mut self.nodes[index];
            node.alias = Some(Meta::of(&overlay.layers.upper)?.id);
            node.file.fd = Arc::new(fcntl_dupfd_cloexec(&overlay.layers.upper, 0)?);
            node.file.position = Some(Arc::new(overlay.position(TOP, Layer::Upper)));
            node.file.access = Access::Read;
        }
        Ok(())
    }
}
