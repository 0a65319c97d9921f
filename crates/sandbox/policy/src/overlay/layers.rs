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
    Access, AtFlags, FileType, FlockOperation, Mode, OFlags, RenameFlags, ResolveFlags, Stat,
    accessat, fdatasync, flock, fstat, mkdirat, openat, openat2, renameat_with, symlinkat,
    unlinkat,
};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::stamp::Stamp;
use super::store::Layers;
use super::{TOP, copy, is_within, join, split};
use crate::dirs::{self, Name, despite_mode, is_dir, open_beneath, open_folder, status};

/// Where a copy is made before it gets its name.
const PARTIAL: &[u8] = b"copy";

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
    fn is_covered(&self, path: &[u8]) -> Result<bool> {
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

    fn lower_names(&self, path: &[u8]) -> Result<Vec<Name>> {
        names_if_any(&self.layers.lower, path)
    }

    fn covered_names(&self, path: &[u8]) -> Result<HashSet<Vec<u8>>> {
        Ok(names_if_any(&self.layers.base, path)?
            .into_iter()
            .map(|it| it.name)
            .collect())
    }

    /// Each holder has a description of its own, so this keeps out threads as well as processes.
    fn lock(&self) -> Result<Lock> {
        let lock = openat(&self.layers.folder, c".", OFlags::CLOEXEC, Mode::empty())?;
        retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
        Ok(Lock(lock))
    }

    /// The upper file for a path, copied up first if need be. Without `has_data` a copy is empty.
    pub fn copy_up(&self, path: &[u8], has_data: bool) -> Result<OwnedFd> {
        self.upper(&self.lock()?, path, has_data)
    }

    fn upper(&self, lock: &Lock, path: &[u8], has_data: bool) -> Result<OwnedFd> {
        let layers = &self.layers;
        match open_beneath(&layers.upper, path, OFlags::empty()) {
            Err(Errno::NOENT) if !self.is_covered(path)? => {}
            result => return result,
        }
        let (above, name) = split(path);
        let folder = self.upper(lock, above, true)?;
        let lower = open_beneath(&layers.lower, path, OFlags::empty())?;
        let (status, before) = (fstat(&lower)?, fstat(&folder)?);
        let copy = if is_dir(&status) {
            despite_mode(&folder, || {
                mkdirat(&folder, name, Mode::from_raw_mode(status.st_mode))
            })?;
            self.counts[0].fetch_add(1, SeqCst);
            let copy = open_folder(&folder, name)?;
            layers.copy_folder_attributes(path, &status, &copy)?;
            copy
        } else {
            dirs::remove(&layers.folder, PARTIAL)?;
            let copy = copy::file(
                lower.as_fd(),
                &status,
                layers.folder.as_fd(),
                PARTIAL,
                has_data,
            )?;
            copy::owner(&status, &copy);
            if has_data && dirs::kind(&status) == FileType::RegularFile {
                // Or a power cut could leave an empty copy of a file that was only opened.
                fdatasync(&copy)?;
            }
            let flags = RenameFlags::empty();
            despite_mode(&folder, || {
                renameat_with(&layers.folder, PARTIAL, &folder, name, flags)
            })?;
            self.cover(lock, path, &status)?;
            open_beneath(&folder, name, OFlags::empty())?
        };
        // To the program, the folder has not changed.
        _ = copy::times(&before, &folder);
        Ok(copy)
    }

    /// Enters a lower file in the base.
    fn cover(&self, lock: &Lock, path: &[u8], lower: &Stat) -> Result<()> {
        if is_dir(lower) {
            return self.cover_folder(lock, path);
        }
        self.cover_folder(lock, split(path).0)?;
        symlinkat(Stamp::of(lower).to_string(), &self.layers.base, path)
    }

    fn cover_folder(&self, _lock: &Lock, path: &[u8]) -> Result<()> {
        if path == TOP || self.is_covered(path)? {
            return Ok(());
        }
        self.cover_folder(_lock, split(path).0)?;
        mkdirat(&self.layers.base, path, Mode::RWXU)?;
        dirs::set_mode(open_folder(&self.layers.base, path)?, 0o777)
    }

    /// Makes a file, or a whole tree, independent of the lower layer.
    fn copy_tree(&self, lock: &Lock, path: &[u8]) -> Result<()> {
        let upper = self.upper(lock, path, true)?;
        let (true, Some(lower)) = (is_dir(&fstat(upper)?), self.lower_folder(path)) else {
            return Ok(());
        };
        for Name { name, .. } in self.lower_names(path)? {
            let path = join(path, &name);
            // What is mounted there may be /proc, which no program reads in full.
            if self
                .lower_folder(&path)
                .is_some_and(|it| it.st_dev != lower.st_dev)
            {
                return Err(Errno::XDEV);
            }
            match self.copy_tree(lock, &path) {
                Err(Errno::NOENT) => {}
                result => result?,
            }
        }
        self.cover_folder(lock, path)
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
            Some(it) if is_dir(&source) && !is_dir(&it) => return Err(Errno::NOTDIR),
            Some(it) if is_dir(&it) && !is_dir(&source) => return Err(Errno::ISDIR),
            _ => {}
        }
        let mut replaced = None;
        match (target, &new.path) {
            (Some(_), Some(path)) if exchanges => self.copy_tree(&lock, path)?,
            (Some((it, _)), Some(path)) if is_dir(&it) => self.prepare_removal(&lock, path)?,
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

/// Proves that the overlay is locked.
struct Lock(OwnedFd);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not do if another thread has forked meanwhile.
        _ = flock(&self.0, FlockOperation::Unlock);
    }
}

fn names_if_any(root: &OwnedFd, path: &[u8]) -> Result<Vec<Name>> {
    match open_folder(root, path) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(Vec::new()),
        folder => dirs::names(folder?),
    }
}
