//! What applying a store would change.
//!
//! A hostile program wrote the upper layer, so nothing here follows a link in either layer.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FileType, OFlags, Stat, fstat, readlinkat};
use rustix::io::Errno;

use super::copy::FILE_MODE;
use super::stamp::Stamp;
use super::store::Layers;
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
    /// By inode, the status from before of each upper file whose mode kept us out.
    lifted: HashMap<u64, Stat>,
}

fn status(root: &OwnedFd, path: &[u8]) -> rustix::io::Result<Option<Stat>> {
    match open_beneath(root, path, OFlags::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        file => fstat(file?).map(Some),
    }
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
        let mut review = Self {
            layers,
            changes: Vec::new(),
            too_long: Vec::new(),
            modes,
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
                (
                    new != old && noted != Some(new),
                    noted.is_some_and(|noted| noted != old),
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
        self.changes.push(Change {
            path: path.into(),
            old,
            new,
            differs,
            is_conflict: differs && is_conflict,
            is_addition: new.is_some() && !matches!(base, Base::File(_)),
        });
        Ok(names)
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
                Err(Errno::ACCESS) => {
                    Ok((old.st_mtime, old.st_mtime_nsec) == (new.st_mtime, new.st_mtime_nsec))
                }
                lower => is_same_data(lower?.into(), dirs::reopen(upper?)?.into()),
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

impl Drop for Review {
    fn drop(&mut self) {
        // If this fails, whoever opens the store next tries again.
        _ = self.layers.restore_modes();
    }
}
