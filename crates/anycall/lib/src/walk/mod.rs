//! A tree walker, and its settings.

mod cursor;
mod deferred;
mod driver;
mod event;
mod magic;
mod state;

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use event::{Action, Entry, Event, FileType, Step};
use magic::Magic;

use crate::{Batch, Engine, Error, Routine, Stats, Target};

/// The longest magic value, in bytes.
pub const MAX_MAGIC: usize = state::MAGIC_SIZE;
/// The most descriptors that a walk uses, and its default.
pub const MAX_OPEN: usize = state::LEVELS;
/// The fewest that it can do with.
pub const MIN_OPEN: usize = 2;

pub(crate) fn routine() -> &'static Routine {
    crate::routine!(limen_walk)
}

/// Walks trees depth first, in the order in which each folder lists its entries.
///
/// It follows no symbolic link, and a tree can have any depth. Memory is about 1 MiB, plus
/// a few hundred bytes for each level. A signal's handler runs, and the walk goes on.
#[derive(Debug, Clone)]
pub struct Walker {
    engine: Engine,
    stat: bool,
    magic: Option<Magic>,
    one_file_system: bool,
    max_depth: usize,
    max_open: usize,
}

impl Default for Walker {
    fn default() -> Self {
        Self::new()
    }
}

impl Walker {
    /// A walk of everything, on [`Engine::Auto`].
    pub fn new() -> Self {
        Self {
            engine: Engine::Auto,
            stat: false,
            magic: None,
            one_file_system: false,
            max_depth: usize::MAX,
            max_open: MAX_OPEN,
        }
    }

    /// io_uring cannot list a folder, so with it only the stats and the reads are batched.
    #[must_use]
    pub fn engine(self, engine: Engine) -> Self {
        Self { engine, ..self }
    }

    /// Gives every entry its `lstat`, and not only folders.
    #[must_use]
    pub fn stat(self, stat: bool) -> Self {
        Self { stat, ..self }
    }

    /// Leaves out every [`Event::Other`] but regular files that have `bytes` at `offset`.
    #[must_use]
    pub fn magic(self, bytes: impl Into<Vec<u8>>, offset: u64) -> Self {
        Self {
            magic: Some(Magic {
                bytes: bytes.into(),
                offset,
            }),
            ..self
        }
    }

    /// Enters no folder on another file system than the root's.
    #[must_use]
    pub fn one_file_system(self, one_file_system: bool) -> Self {
        Self {
            one_file_system,
            ..self
        }
    }

    /// Reports nothing deeper than this. The root is at depth 0.
    #[must_use]
    pub fn max_depth(self, max_depth: usize) -> Self {
        Self { max_depth, ..self }
    }

    /// Keeps at most this many files open, from [`MIN_OPEN`] to [`MAX_OPEN`], or fewer if
    /// the process runs out. io_uring takes up to two more.
    #[must_use]
    pub fn max_open(self, max_open: usize) -> Self {
        Self { max_open, ..self }
    }

    fn check(&self) -> Result<(), Error> {
        let invalid = |message: String| Err(Error::new(libc::EINVAL, message));
        match &self.magic {
            _ if !(MIN_OPEN..=MAX_OPEN).contains(&self.max_open) => invalid(format!(
                "a walk uses {MIN_OPEN} to {MAX_OPEN} descriptors, not {}",
                self.max_open
            )),
            Some(Magic { bytes, .. }) if !(1..=MAX_MAGIC).contains(&bytes.len()) => {
                invalid(format!(
                    "a magic value has 1 to {MAX_MAGIC} bytes, not {}",
                    bytes.len()
                ))
            }
            Some(Magic { bytes, offset })
                if i64::try_from(offset.saturating_add(bytes.len() as u64)).is_err() =>
            {
                invalid(format!("no file has a magic value at offset {offset}"))
            }
            _ => Ok(()),
        }
    }

    /// Walks the tree at `root`, which need not be a folder, and returns what that cost.
    ///
    /// # Errors
    ///
    /// A setting is out of range, or the engine is not to be had. What goes wrong with a
    /// file, the root included, is an [`Event::Failed`].
    pub fn walk(
        &self,
        root: impl AsRef<Path>,
        visitor: impl FnMut(Event) -> Step,
    ) -> Result<Stats, Error> {
        self.check()?;
        let root = CString::new(root.as_ref().as_os_str().as_bytes())
            .map_err(|_| Error::new(libc::EINVAL, "the root's path has a NUL byte"))?;
        driver::walk(self, &root, visitor)
    }

    /// Whether each of `paths` is a regular file with the magic value, or a link to one.
    ///
    /// # Errors
    ///
    /// There is no valid [`magic`](Self::magic).
    pub fn test(
        &self,
        batch: &mut Batch,
        paths: &[Target],
    ) -> Result<Vec<io::Result<bool>>, Error> {
        self.check()?;
        let magic = self
            .magic
            .as_ref()
            .ok_or_else(|| Error::new(libc::EINVAL, "no magic value to test for"))?;
        // Opening a device can set it going, so nothing else is opened.
        let stats = batch.stat(paths, 0).into_iter();
        let regular: Vec<_> = stats
            .map(|stat| Ok(FileType::of(&stat?) == FileType::Regular))
            .collect();
        let files = paths
            .iter()
            .zip(&regular)
            .filter(|(_, regular)| matches!(regular, Ok(true)));
        let mut matches = magic
            .test(batch, &files.map(|(path, _)| *path).collect::<Vec<_>>(), 0)
            .into_iter();
        let results = regular.into_iter().map(|regular: io::Result<_>| {
            Ok(regular? && matches.next().transpose()? == Some(true))
        });
        Ok(results.collect())
    }
}
