//! What applying a store would change.
//!
//! A hostile program wrote the upper layer, so nothing here follows a link in either layer.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FileType, OFlags, Stat, fstat, readlinkat};
use rustix::io::Errno;

use super::copy::FILE_MODE;
use super::stamp::Stamp;
use super::store::{Layers, Store};
use super::xattrs::{self, Xattrs, fingerprint};
use super::{TOP, join};
use crate::dirs::{self, is_dir, kind, open_beneath, open_folder};
use crate::say::{cause, quoted};

/// One path that the store has something about.
pub struct Change {
    /// Within the layers.
    pub path: Vec<u8>,
    /// What the host has now.
    pub old: Option<Stat>,
    /// What the program left.
    pub new: Option<Stat>,
    /// Whether applying it would do anything. A file may have been opened and left as it was.
    pub differs: bool,
    /// The host's file is no longer the one that the program changed.
    pub is_conflict: bool,
    /// Only its time of modification is new, the host has left it alone, and it has no other name.
    pub(super) is_touched: bool,
    /// The host had no file of this name when the program made it.
    pub(super) is_addition: bool,
}

/// An entry of the base.
#[derive(Clone, Copy)]
enum Base {
    Absent,
    Folder,
    /// `None` if the stamp cannot be read.
    File(Option<Stamp>),
}

/// The changes to one real folder.
pub struct Review {
    pub layers: Layers,
    /// Sorted by name, with each folder before what is in it.
    pub changes: Vec<Change>,
    /// The paths that are too long to compare. They stay in the store, with all that is below them.
    pub too_long: Vec<Vec<u8>>,
    modes: HashMap<Vec<u8>, u32>,
    xattrs: HashMap<Vec<u8>, String>,
    /// By inode, the status from before of each upper file whose mode kept us out.
    lifted: HashMap<u64, Stat>,
}

fn status(root: &OwnedFd, path: &[u8]) -> rustix::io::Result<Option<Stat>> {
    match open_beneath(root, path, OFlags::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        file => fstat(file?).map(Some),
    }
}

fn mtime(status: &Stat) -> (i64, u64) {
    (status.st_mtime, status.st_mtime_nsec)
}

fn is_same_data(old: File, new: File) -> io::Result<bool> {
    let [mut old, mut new] = [old, new].map(|file| BufReader::with_capacity(64 << 10, file));
    loop {
        let (a, b) = (old.fill_buf()?, new.fill_buf()?);
        let len = a.len().min(b.len());
        if len == 0 || a[..len] != b[..len] {
            return Ok(a.is_empty() && b.is_empty());
        }
        old.consume(len);
        new.consume(len);
    }
}

impl Review {
    /// Compares the store with the real folder. The time that it takes goes by the store's size.
    pub fn new(layers: Layers) -> Result<Self> {
        let modes = layers.noted_modes().context("cannot read the store")?;
        let xattrs = layers.noted_xattrs().context("cannot read the store")?;
        let mut review = Self {
            layers,
            changes: Vec::new(),
            too_long: Vec::new(),
            modes,
            xattrs,
            lifted: HashMap::new(),
        };
        let mut pending = vec![TOP.to_vec()];
        while let Some(path) = pending.pop() {
            if path.len() >= limen_protocol::call::PATH_MAX {
                review.too_long.push(path);
                continue;
            }
            let names = review.examine(&path).map_err(|error| {
                anyhow!(
                    "cannot compare {}: {}",
                    quoted(review.layers.real_path(&path)),
                    cause(error)
                )
            })?;
            pending.extend(names.iter().rev().map(|name| join(&path, name)));
        }
        Ok(review)
    }

    /// What the host has at a path now.
    pub(super) fn lower(&self, path: &[u8]) -> rustix::io::Result<Option<Stat>> {
        status(&self.layers.lower, path)
    }

    fn base(&self, path: &[u8]) -> rustix::io::Result<Base> {
        Ok(match status(&self.layers.base, path)? {
            None => Base::Absent,
            Some(entry) if is_dir(&entry) => Base::Folder,
            Some(_) => Base::File(Stamp::parse(
                readlinkat(&self.layers.base, path, Vec::new())?.as_bytes(),
            )),
        })
    }

    /// The status of an upper file, which is made ours to read, and to change if it is a folder.
    fn upper(&mut self, path: &[u8]) -> io::Result<Option<Stat>> {
        let upper = &self.layers.upper;
        // Even the top can be looked into only if it may be searched.
        let found = if path == TOP {
            Some(fstat(upper)?)
        } else {
            status(upper, path)?
        };
        let needed = match found.as_ref().map(kind) {
            Some(FileType::Directory) => 0o700,
            Some(FileType::RegularFile) => 0o400,
            Some(FileType::Symlink | FileType::Fifo) => 0,
            // A socket means nothing once its run has ended.
            _ => return Ok(None),
        };
        let is_in_the_way =
            |it: &Stat| it.st_mode & needed != needed && !rustix::process::geteuid().is_root();
        if let Some(file) = found.filter(is_in_the_way) {
            self.layers.lift_mode(path, file.st_mode, needed)?;
            self.lifted.insert(file.st_ino, file);
        }
        // It may have been lifted under another name.
        Ok(found.map(|it| self.lifted.get(&it.st_ino).copied().unwrap_or(it)))
    }

    /// Notes the change at a path, and gives the names that the store has below it.
    fn examine(&mut self, path: &[u8]) -> io::Result<BTreeSet<Vec<u8>>> {
        let (new, old, base) = (self.upper(path)?, self.lower(path)?, self.base(path)?);
        let mut names = BTreeSet::new();
        for (root, has_folder) in [
            (&self.layers.upper, new.as_ref().is_some_and(is_dir)),
            (&self.layers.base, matches!(base, Base::Folder)),
        ] {
            if has_folder {
                names.extend(
                    dirs::names(open_folder(root, path)?)?
                        .into_iter()
                        .map(|it| it.name),
                );
            }
        }
        let noted = self.modes.get(path).copied();
        let (differs, is_conflict) = match (&old, &new, base) {
            (None, None, _) | (_, None, Base::Absent) => (false, false),
            (Some(old), Some(new), _) if is_dir(old) && is_dir(new) => {
                let [old, new] = [old, new].map(|it| it.st_mode & 0o7777);
                let has_new_xattrs = self.has_new_xattrs(path)? && !self.has_same_xattrs(path);
                let hosts = self.xattrs_in(&self.layers.lower, path);
                let is_as_noted = hosts.is_ok_and(|it| fingerprint(&it) == self.noted_xattrs(path));
                (
                    (new != old && noted != Some(new)) || has_new_xattrs,
                    noted.is_some_and(|noted| noted != old) || (has_new_xattrs && !is_as_noted),
                )
            }
            (Some(old), Some(new), _) if self.is_same(path, old, new)? => (false, false),
            (Some(old), _, Base::File(stamp)) => (true, !stamp.is_some_and(|it| it.matches(old))),
            (Some(old), _, Base::Folder) if is_dir(old) => {
                let inside = dirs::names(open_folder(&self.layers.lower, path)?)?;
                (true, inside.iter().any(|it| !names.contains(&it.name)))
            }
            (Some(_), _, Base::Folder | Base::Absent) => (true, true),
            // A folder takes a file's name, or the reverse, in two steps, and a crash may part them.
            (None, Some(new), Base::File(_)) => (true, !is_dir(new)),
            (None, Some(_), Base::Folder | Base::Absent) => (true, false),
        };
        let is_touched = match (&old, &new, base) {
            (Some(old), Some(new), Base::File(Some(stamp))) if !differs => {
                stamp.matches(old) && old.st_nlink == 1 && mtime(old) != mtime(new)
            }
            _ => false,
        };
        self.changes.push(Change {
            path: path.into(),
            old,
            new,
            differs,
            is_conflict: differs && is_conflict,
            is_touched,
            is_addition: new.is_some() && !matches!(base, Base::File(_)),
        });
        Ok(names)
    }

    pub(super) fn xattrs_in(&self, layer: &OwnedFd, path: &[u8]) -> rustix::io::Result<Xattrs> {
        xattrs::of(open_beneath(layer, path, OFlags::empty())?)
    }

    fn noted_xattrs(&self, path: &[u8]) -> &str {
        self.xattrs.get(path).map_or("", String::as_str)
    }

    /// Whether the program has changed the extended attributes of a folder.
    pub(super) fn has_new_xattrs(&self, path: &[u8]) -> rustix::io::Result<bool> {
        Ok(fingerprint(&self.xattrs_in(&self.layers.upper, path)?) != self.noted_xattrs(path))
    }

    fn has_same_xattrs(&self, path: &[u8]) -> bool {
        let of = |layer| self.xattrs_in(layer, path).map(|it| fingerprint(&it));
        of(&self.layers.lower).is_ok_and(|lower| of(&self.layers.upper) == Ok(lower))
    }

    /// Whether applying a change would give its path other ACLs than it has, which no patch shows.
    pub fn changes_acls(&self, change: &Change) -> bool {
        let of = |layer| self.xattrs_in(layer, &change.path).unwrap_or_default();
        let is_kept =
            change.is_folder() == [true; 2] && self.has_new_xattrs(&change.path) == Ok(false);
        change.new.is_some()
            && !is_kept
            && !xattrs::has_same_acls(&of(&self.layers.lower), &of(&self.layers.upper))
    }

    fn is_same(&self, path: &[u8], old: &Stat, new: &Stat) -> io::Result<bool> {
        let summary = |it: &Stat| (kind(it), it.st_mode & FILE_MODE, it.st_size);
        if summary(old) != summary(new) {
            return Ok(false);
        }
        let [lower, upper] = [&self.layers.lower, &self.layers.upper]
            .map(|root| open_beneath(root, path, OFlags::empty()));
        let text = |link: OwnedFd| readlinkat(link, c"", Vec::new());
        match kind(new) {
            FileType::RegularFile => match dirs::reopen(lower?) {
                // An earlier attempt to apply it has kept its time.
                Err(Errno::ACCESS) => Ok(mtime(old) == mtime(new)),
                lower => Ok(self.has_same_xattrs(path)
                    && is_same_data(lower?.into(), dirs::reopen(upper?)?.into())?),
            },
            FileType::Symlink => Ok(text(lower?)? == text(upper?)?),
            _ => Ok(true),
        }
    }

    /// The bytes of a regular file or the text of a link, as the host has it or as the program left it.
    pub fn contents(&self, path: &[u8], is_new: bool) -> io::Result<Box<dyn io::Read>> {
        let root = if is_new {
            &self.layers.upper
        } else {
            &self.layers.lower
        };
        let file = open_beneath(root, path, OFlags::empty())?;
        Ok(match kind(&fstat(&file)?) {
            FileType::RegularFile => Box::new(File::from(dirs::reopen(file)?)),
            FileType::Symlink => Box::new(io::Cursor::new(
                readlinkat(file, c"", Vec::new())?.into_bytes(),
            )),
            _ => Box::new(io::empty()),
        })
    }
}

impl Store {
    /// The real folders to which it has changes, but for those that `is_skipped` names.
    pub fn changed_roots(&self, is_skipped: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
        let has_changes = |root: &Path, part: &Path| {
            let review = Layers::open(root, part).and_then(Review::new).ok();
            review.is_none_or(|it| it.changes.iter().any(|it| it.differs || it.is_touched))
        };
        let mut roots = self.roots()?;
        roots.retain(|(root, part)| !is_skipped(root) && has_changes(root, part));
        Ok(roots.into_iter().map(|it| it.0).collect())
    }
}

impl Drop for Review {
    fn drop(&mut self) {
        // If this fails, whoever opens the store next tries again.
        _ = self.layers.restore_modes();
    }
}
