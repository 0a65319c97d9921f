//! Finding out where a descriptor is, and looking names up in overlays.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{OFlags, Stat, fcntl_getfl, fstat};
use rustix::io::Errno;

use super::View;
use super::walk::{Found, Last};
use crate::fault::{Fault, Result, fail};
use crate::fs::file::{Access, Area, FileRef, Meta, Storage};
use crate::fs::tree::ROOT;
use crate::overlay::{Layer, Position};

/// How often to ask for the path of a folder that others keep moving.
const ATTEMPTS: usize = 4;

impl FileRef {
    /// Something in this folder of an overlay. What has a position is only ever read through its
    /// own descriptor: a change must go through [`View::writable`].
    pub(super) fn in_overlay(&self, (fd, position): (OwnedFd, Option<Position>)) -> Self {
        Self {
            access: if position.is_some() {
                Access::Read
            } else {
                Access::Write
            },
            position: position.map(Arc::new),
            ..self.child(fd)
        }
    }
}

impl View {
    /// What the policy says of a descriptor, going by where its file is now. Its path is only a
    /// guess: the answer comes from a walk along that path which ends at the same file.
    pub fn classify(&self, fd: Arc<OwnedFd>, may_block: bool) -> Result<FileRef> {
        let (tree, meta) = (&self.policy.tree, Meta::of(&fd)?);
        if let Some(node) = tree.find(meta.id) {
            return Ok(FileRef {
                fd,
                ..self.seen_through(node.file.clone(), node.meta.id == meta.id)
            });
        }
        let storage = self.policy.mounts.storage(&fd, meta.id, may_block)?;
        let mut file = FileRef {
            fd,
            access: Access::None,
            storage,
            node: None,
            area: Area::Host,
            position: None,
        };
        if storage == Storage::Proc {
            return Ok(file);
        }
        let mut is_deep = false;
        for _ in 0..ATTEMPTS * usize::from(!meta.is_dir() || !tree.is_held_open()) {
            let path = match self.path_of(&file) {
                Ok(path) if path.starts_with(b"/") && !path.ends_with(b" (deleted)") => path,
                Ok(path) if path.starts_with(b"/") && fstat(&file)?.st_nlink > 0 => path,
                result => {
                    is_deep = result == Err(Errno::NAMETOOLONG);
                    break;
                }
            };
            match self
                .resolve(tree.file(ROOT), &path, Last::Entry, may_block)
                .map(|it| it.found)
            {
                Ok(Some(found)) if found.meta.id == meta.id => {
                    return Ok(FileRef {
                        fd: file.fd,
                        ..found.file
                    });
                }
                Ok(Some(found)) => {
                    if let Some(position) = self.position_below(&found, &path, &meta) {
                        return Ok(FileRef {
                            fd: file.fd,
                            access: Access::Read,
                            position: Some(position.into()),
                            ..found.file
                        });
                    }
                }
                Err(Fault::Blocks) => return Err(Fault::Blocks),
                _ => {}
            }
        }
        if meta.is_dir() {
            (file.access, file.area) = tree.inherited(&file.fd, meta.id, is_deep);
        } else if !fcntl_getfl(&file)?.contains(OFlags::PATH) {
            // A file with no name is the holder's own. Any other is good for what it was opened for.
            let is_writable = fcntl_getfl(&file)?.intersects(OFlags::ACCMODE);
            file.access = match fstat(&file)?.st_nlink {
                0 if is_writable => Access::Write,
                _ if is_writable => Access::Device,
                _ => Access::Read,
            };
        }
        Ok(file)
    }

    /// A node's file, for a descriptor of the node itself or of its alias.
    fn seen_through(&self, mut file: FileRef, is_itself: bool) -> FileRef {
        let tree = &self.policy.tree;
        match (tree.overlay(&file), tree.dot_names(&file)) {
            (Some(overlay), _) if is_itself => {
                file.position = Some(overlay.stale_position(crate::overlay::TOP).into())
            }
            (_, Some(private)) if !is_itself => file = private.clone(),
            _ => {}
        }
        file
    }

    /// The position of a lower file that has been copied up since it was opened, if `found` is the copy.
    fn position_below(&self, found: &Found, path: &[u8], lower: &Meta) -> Option<Position> {
        let overlay = self.policy.tree.overlay(&found.file)?;
        let root = overlay.layers.root.as_os_str().as_encoded_bytes();
        let path = crate::overlay::join(crate::overlay::TOP, path.strip_prefix(root)?);
        let real = crate::dirs::open_beneath(&overlay.layers.lower, &path, OFlags::empty()).ok()?;
        (Meta::of(real).ok()?.id == lower.id).then(|| overlay.stale_position(&path))
    }

    /// A folder as it is now. In an overlay it may have been copied up or moved since it was opened.
    pub fn current(&self, folder: FileRef, may_block: bool) -> Result<FileRef> {
        let (Some(overlay), Some(at)) = (self.policy.tree.overlay(&folder), &folder.position)
        else {
            return Ok(folder);
        };
        if overlay.is_current(at) {
            return Ok(folder);
        }
        if at.layer == Layer::Lower && !Meta::of(&folder)?.is_dir() {
            return fail(Errno::NOTDIR);
        }
        match overlay.reopen(folder.as_fd(), at)? {
            Some((fd, at)) => Ok(FileRef {
                node: folder.node,
                ..folder.in_overlay((fd, Some(at)))
            }),
            None if fstat(&folder)?.st_nlink == 0 => fail(Errno::NOENT),
            None => self.classify(folder.fd, may_block),
        }
    }

    /// The status of the real folder, if `file` is the upper one of two merged folders. The program
    /// is shown that one's device and inode, which then stay the same when it is copied up.
    pub fn lower_folder(&self, file: &FileRef) -> Option<Stat> {
        let at = file
            .position
            .as_ref()
            .filter(|at| at.layer == Layer::Upper)?;
        self.policy.tree.overlay(file)?.lower_folder(&at.path)
    }
}
