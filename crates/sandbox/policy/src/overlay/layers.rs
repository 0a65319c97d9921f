//! Looking names up in an overlay, and changing them, while a program runs.
//!
//! Only lower files and merged folders come here. A file or a folder that the upper layer alone
//! has is an ordinary one. All of a run's delegates work on the layers at once: those that copy
//! up, remove or rename take a lock, and those that look up take none.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{
    Access, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Stat, accessat, fstat,
    openat2, renameat_with, unlinkat,
};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::copy_up::Lock;
use super::store::Layers;
use super::{is_within, join};
use crate::dirs::{self, Name, is_dir, open_beneath, open_folder, status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    /// The real file.
    Lower,
    /// The upper one of two merged folders.
    Upper,
}

/// Where a descriptor's file is in an overlay.
#[derive(Clone, Debug)]
pub struct Position {
    pub path: Vec<u8>,
    pub layer: Layer,
    /// The overlay's counts from before the descriptor was opened.
    seen: Counts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Counts {
    /// Folders that have been copied up. A lower folder may have become a merged one.
    copied: u64,
    /// Merged folders that have been renamed. A path may have become wrong.
    moved: u64,
}

/// A file of the overlay. It has no position if the upper layer alone has it.
pub type Located = (OwnedFd, Option<Position>);

/// One end of a rename.
pub struct Side<'a> {
    /// A folder of the upper layer.
    pub folder: BorrowedFd<'a>,
    pub name: &'a [u8],
    /// The entry's path, if that folder is a merged one.
    pub path: Option<Vec<u8>>,
}

pub struct Overlay {
    pub layers: Layers,
    /// [`Counts`], in memory that all of the run's delegates share.
    counts: &'static [AtomicU64; 2],
}

impl Overlay {
    pub fn new(layers: Layers) -> Result<Self> {
        let (access, len) = (
            ProtFlags::READ | ProtFlags::WRITE,
            size_of::<[AtomicU64; 2]>(),
        );
        // SAFETY: the mapping is new, page-aligned and never removed, and zeroes are valid atomics.
        let counts =
            unsafe { &*mmap_anonymous(ptr::null_mut(), len, access, MapFlags::SHARED)?.cast() };
        Ok(Self { layers, counts })
    }

    fn counts(&self) -> Counts {
        let [copied, moved] = self.counts.each_ref().map(|count| count.load(SeqCst));
        Counts { copied, moved }
    }

    /// Makes the positions of lower folders out of date.
    pub(super) fn count_copied_folder(&self) {
        self.counts[0].fetch_add(1, SeqCst);
    }

    pub fn position(&self, path: &[u8], layer: Layer) -> Position {
        Position {
            path: path.into(),
            layer,
            seen: self.counts(),
        }
    }

    /// The position of a lower file that was opened at an unknown time.
    pub fn stale_position(&self, path: &[u8]) -> Position {
        let seen = Counts {
            copied: u64::MAX,
            moved: u64::MAX,
        };
        Position {
            path: path.into(),
            layer: Layer::Lower,
            seen,
        }
    }

    /// Whether the base has a path, so that the lower layer's entry no longer counts.
    pub(super) fn is_covered(&self, path: &[u8]) -> Result<bool> {
        Ok(status(&self.layers.base, path)?.is_some())
    }

    /// The status of the lower folder at a path whose own folder is merged.
    pub fn lower_folder(&self, path: &[u8]) -> Option<Stat> {
        status(&self.layers.lower, path)
            .ok()
            .flatten()
            .filter(is_dir)
    }

    /// Whether a folder's position still holds, without asking the kernel.
    pub fn is_current(&self, at: &Position) -> bool {
        let now = self.counts();
        now == at.seen || (at.layer == Layer::Upper && now.moved == at.seen.moved)
    }

    /// Opens a folder whose position may be out of date. `None` if it has been moved.
    pub fn reopen(&self, folder: BorrowedFd, at: &Position) -> Result<Option<(OwnedFd, Position)>> {
        let mut now = self.position(&at.path, Layer::Upper);
        let identity = |file: BorrowedFd| fstat(file).map(|it| (it.st_dev, it.st_ino));
        match (open_folder(&self.layers.upper, &at.path), at.layer) {
            (Ok(upper), Layer::Lower) => Ok(Some((upper, now))),
            (Ok(upper), Layer::Upper) if identity(upper.as_fd())? == identity(folder)? => {
                Ok(Some((upper, now)))
            }
            (_, Layer::Upper) => Ok(None),
            (Err(Errno::NOENT), Layer::Lower) if !self.is_covered(&at.path)? => {
                now.layer = Layer::Lower;
                Ok(Some((rustix::io::fcntl_dupfd_cloexec(folder, 0)?, now)))
            }
            (Err(Errno::NOTDIR | Errno::LOOP), _) => Err(Errno::NOENT),
            (Err(error), _) => Err(error),
        }
    }

    /// Takes hold of one name, which is not `.` or `..`, in a folder whose position is current.
    pub fn lookup(&self, folder: BorrowedFd, at: &Position, name: &[u8]) -> Result<Located> {
        let path = join(&at.path, name);
        let open = || open_beneath(folder, name, OFlags::empty());
        if at.layer == Layer::Lower {
            return Ok((open()?, Some(Position { path, ..*at })));
        }
        let seen = self.counts();
        let upper = match open() {
            Err(Errno::NOENT) if !self.is_covered(&path)? => {
                let lower = match open_beneath(&self.layers.lower, &path, OFlags::empty()) {
                    Err(Errno::NOTDIR | Errno::LOOP) => Err(Errno::NOENT),
                    lower => lower,
                };
                return Ok((
                    lower?,
                    Some(Position {
                        path,
                        layer: Layer::Lower,
                        seen,
                    }),
                ));
            }
            // It has been removed, unless it was copied up between the two questions.
            Err(Errno::NOENT) => open()?,
            upper => upper?,
        };
        let is_merged = is_dir(&fstat(&upper)?) && self.lower_folder(&path).is_some();
        Ok((
            upper,
            is_merged.then_some(Position {
                path,
                layer: Layer::Upper,
                seen,
            }),
        ))
    }

    /// Goes down through many folders at once. `None` if they must be taken one by one,
    /// because a link, a mount or a removal is among them.
    pub fn lookup_folders(
        &self,
        folder: BorrowedFd,
        at: &Position,
        names: &[u8],
    ) -> Result<Option<Located>> {
        let open = |root: BorrowedFd, path: &[u8]| {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
            openat2(root, path, flags, Mode::empty(), resolve)
        };
        let (path, seen) = (join(&at.path, names), self.counts());
        let lower = || open(self.layers.lower.as_fd(), &path);
        let (found, layer, seen) = match (at.layer, open(folder, names)) {
            (Layer::Lower, found) => (found, Layer::Lower, at.seen),
            (Layer::Upper, Ok(upper)) => match lower() {
                Ok(_) => (Ok(upper), Layer::Upper, seen),
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(Some((upper, None))),
                Err(_) => return Ok(None),
            },
            (Layer::Upper, Err(Errno::NOENT)) if self.is_covered(&path) == Ok(false) => {
                (lower(), Layer::Lower, seen)
            }
            (Layer::Upper, Err(_)) => return Ok(None),
        };
        match found {
            Ok(fd) => Ok(Some((fd, Some(Position { path, layer, seen })))),
            Err(Errno::NOENT) => Err(Errno::NOENT),
            Err(_) => Ok(None),
        }
    }

    /// The names of a folder whose position is current.
    pub fn names(&self, folder: BorrowedFd, at: &Position) -> Result<Vec<Name>> {
        if at.layer == Layer::Lower {
            return dirs::names(folder);
        }
        // The base first: what is copied up meanwhile is then in the upper layer's list.
        let covered = self.covered_names(&at.path)?;
        let upper = dirs::names(folder)?
            .into_iter()
            .map(|it| (it.name.clone(), it));
        let mut names: HashMap<_, _> = upper.collect();
        for lower in self.lower_names(&at.path)? {
            match names.get_mut(&lower.name) {
                Some(upper) if [upper.kind, lower.kind] == [FileType::Directory; 2] => {
                    upper.inode = lower.inode
                }
                None if !covered.contains(&lower.name) => {
                    _ = names.insert(lower.name.clone(), lower)
                }
                _ => {}
            }
        }
        Ok(names.into_values().collect())
    }

    pub(super) fn lower_names(&self, path: &[u8]) -> Result<Vec<Name>> {
        names_if_any(&self.layers.lower, path)
    }

    fn covered_names(&self, path: &[u8]) -> Result<HashSet<Vec<u8>>> {
        Ok(names_if_any(&self.layers.base, path)?
            .into_iter()
            .map(|it| it.name)
            .collect())
    }

    /// An entry's status, and whether it is the lower layer's.
    fn status(&self, side: &Side) -> Result<Option<(Stat, bool)>> {
        match (status(side.folder, side.name)?, &side.path) {
            (None, Some(path)) if !self.is_covered(path)? => {
                Ok(status(&self.layers.lower, path)?.map(|it| (it, true)))
            }
            (upper, _) => Ok(upper.map(|it| (it, false))),
        }
    }

    /// Leaves it to the upper layer alone whether a folder is empty.
    fn prepare_removal(&self, lock: &Lock, path: &[u8]) -> Result<()> {
        if self.lower_folder(path).is_none() {
            return Ok(());
        }
        let covered = self.covered_names(path)?;
        if self
            .lower_names(path)?
            .iter()
            .any(|it| !covered.contains(&it.name))
        {
            return Err(Errno::NOTEMPTY);
        }
        self.upper(lock, path, true)?;
        self.cover_folder(lock, path)
    }

    /// `unlinkat` in a merged folder.
    pub fn remove(&self, entry: &Side, flags: AtFlags) -> Result<()> {
        let lock = self.lock()?;
        let (status, is_lower) = self.status(entry)?.ok_or(Errno::NOENT)?;
        let Some(path) = &entry.path else {
            return unlinkat(entry.folder, entry.name, flags);
        };
        if is_lower {
            accessat(entry.folder, c".", Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        match (is_dir(&status), flags.contains(AtFlags::REMOVEDIR)) {
            (true, false) => return Err(Errno::ISDIR),
            (false, true) => return Err(Errno::NOTDIR),
            (true, true) => self.prepare_removal(&lock, path)?,
            (false, false) if is_lower => return self.cover(&lock, path, &status),
            (false, false) => {}
        }
        unlinkat(entry.folder, entry.name, flags)
    }

    /// `renameat2` within the overlay. A lower folder is copied up with all that is below it.
    pub fn rename(&self, old: &Side, new: &Side, flags: RenameFlags) -> Result<()> {
        let lock = self.lock()?;
        let (source, _) = self.status(old)?.ok_or(Errno::NOENT)?;
        let target = self.status(new)?;
        let exchanges = flags.contains(RenameFlags::EXCHANGE);
        let contains = |outer: &Side, inner: &Side| {
            let paths = outer.path.as_ref().zip(inner.path.as_ref());
            paths.is_some_and(|(outer, inner)| is_within(inner, outer))
        };
        match target.map(|it| it.0) {
            None if exchanges => return Err(Errno::NOENT),
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
            Some(it) if (it.st_dev, it.st_ino) == (source.st_dev, source.st_ino) => return Ok(()),
            _ if contains(old, new) || (exchanges && contains(new, old)) => {
                return Err(Errno::INVAL);
            }
            _ if exchanges => {}
            _ if contains(new, old) => return Err(Errno::NOTEMPTY),
            // Only the kernel knows where an upper folder is, and so which error comes first.
            _ if matches!(target, Some((_, false))) => {}
            Some(it) if is_dir(&source) && !is_dir(&it) => return Err(Errno::NOTDIR),
            Some(it) if is_dir(&it) && !is_dir(&source) => return Err(Errno::ISDIR),
            _ => {}
        }
        let mut replaced = None;
        match (target, &new.path) {
            (Some(_), Some(path)) if exchanges => self.copy_tree(&lock, path)?,
            (Some((it, _)), Some(path)) if is_dir(&it) && is_dir(&source) => {
                self.prepare_removal(&lock, path)?
            }
            (Some((it, true)), Some(path)) => replaced = Some((path, it)),
            _ => {}
        }
        if let Some(path) = &old.path {
            self.copy_tree(&lock, path)?;
        }
        renameat_with(old.folder, old.name, new.folder, new.name, flags)?;
        if is_dir(&source) || exchanges {
            self.counts[1].fetch_add(1, SeqCst);
        }
        replaced.map_or(Ok(()), |(path, lower)| self.cover(&lock, path, &lower))
    }
}

fn names_if_any(root: &OwnedFd, path: &[u8]) -> Result<Vec<Name>> {
    match open_folder(root, path) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(Vec::new()),
        folder => dirs::names(folder?),
    }
}
