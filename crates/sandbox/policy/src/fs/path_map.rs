//! The tree as a sandbox walks it by itself, to find where the kernel can take a path over.

use std::os::fd::{AsRawFd, RawFd};

use limen_protocol::startup::{Layers, Node as MapNode, Record};
use rustix::fs::{FileType, fstat, readlinkat};
use rustix::process::geteuid;

use super::file::{Access, Area, Meta, Storage};
use super::plain::Plain;
use super::tree::{Node, ROOT, Tree};

/// The major number of /dev/null and its kin, which do nothing when they are opened.
pub const MEMORY_DEVICES: u32 = 1;

/// Whether a file can be opened, to see what it is, without anyone noticing.
pub fn is_harmless(meta: &Meta) -> bool {
    meta.kind == FileType::RegularFile
        || (meta.kind == FileType::CharacterDevice && meta.major == MEMORY_DEVICES)
}

impl Tree {
    /// Gives `write` the map's nodes, parents first, for as long as it takes them. Returns the
    /// descriptors that they name, or `None` if the map did not fit.
    pub fn write_map(&self, mut write: impl FnMut(Record<'_>) -> Option<()>) -> Option<Vec<RawFd>> {
        let (mut pending, mut descriptors, mut count) = (vec![(ROOT, 0)], Vec::new(), 0);
        while let Some((index, parent)) = pending.pop() {
            let (node, mut text) = (self.node(index), Vec::new());
            let (kind, has_children) = self.map_node(node, &mut text);
            match kind {
                MapNode::Anchor(fd) | MapNode::Private(fd) => descriptors.push(fd),
                MapNode::Overlay(it) => descriptors.extend([it.upper, it.base, it.lower]),
                _ => {}
            }
            write(Record::Node {
                parent,
                name: node.name(),
                node: kind,
            })?;
            let private = node.host.as_ref().map(|_| &node.file);
            for folder in private.into_iter().chain(&node.dot_names) {
                let inode = fstat(folder).ok()?.st_ino;
                write(Record::Moved { inode })?;
            }
            let children = node.children.iter().filter(|_| has_children);
            pending.extend(children.map(|&child| (child, count)));
            count += 1;
        }
        // Above a folder of an overlay's upper layer there may be a merged one.
        if self.overlays.is_empty() {
            write(Record::GoesUp)?;
        }
        Some(descriptors)
    }

    /// The layers of the overlay whose top a node is, if a sandbox may examine all that is in them.
    fn layers(&self, node: &Node) -> Option<Layers> {
        let layers = &self
            .overlay(&node.file)
            .filter(|_| !node.is_by_name)?
            .layers;
        let is_local = [&layers.upper, &layers.lower].map(Storage::of) == [Ok(Storage::Local); 2];
        (is_local && self.everywhere(node) >= Access::Read).then(|| Layers {
            upper: layers.upper.as_raw_fd(),
            base: layers.base.as_raw_fd(),
            lower: layers.lower.as_raw_fd(),
        })
    }

    /// Also says whether its children go into the map. `text` is room for a link's.
    fn map_node<'a>(&self, node: &Node, text: &'a mut Vec<u8>) -> (MapNode<'a>, bool) {
        if let Some(layers) = self.layers(node) {
            return (MapNode::Overlay(layers), true);
        }
        let (file, meta) = (&node.file, &node.meta);
        let is_the_hosts = matches!(file.area, Area::Host | Area::Restricted);
        let is_fixed = !node.is_by_name && !node.is_hidden() && file.position.is_none();
        let kind = match meta.kind {
            _ if !is_fixed || file.storage == Storage::Proc => MapNode::Opaque,
            // A stranger's link may be one that Linux does not follow.
            FileType::Symlink if [0, geteuid().as_raw()].contains(&meta.owner) => {
                match readlinkat(file, c"", Vec::new()) {
                    Ok(target) => {
                        *text = target.into_bytes();
                        MapNode::Link(text)
                    }
                    Err(_) => MapNode::Opaque,
                }
            }
            FileType::Directory => {
                let (fd, is_private) = (file.fd.as_raw_fd(), node.host.is_some());
                // With a descriptor, a sandbox can examine all that is below a folder. A private
                // one does not have what the program sees in place of its exceptions.
                return match self.plain(file) {
                    Plain::Wholly if is_private => (MapNode::Private(fd), false),
                    Plain::Wholly => (MapNode::Anchor(fd), false),
                    Plain::Except(_) if is_private => (MapNode::Private(fd), true),
                    _ if is_private
                        || node.dot_names.is_some()
                        || file.access == Access::Hidden =>
                    {
                        (MapNode::Way, true)
                    }
                    _ if is_the_hosts => (MapNode::Host, true),
                    _ => (MapNode::Way, true),
                };
            }
            _ if is_harmless(meta) && is_the_hosts && file.access >= Access::Read => {
                match file.storage {
                    Storage::Local if meta.kind == FileType::RegularFile => MapNode::File,
                    Storage::Local => MapNode::Device,
                    _ => MapNode::Opaque,
                }
            }
            _ => MapNode::Opaque,
        };
        (kind, false)
    }
}
