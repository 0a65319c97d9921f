//! Applying and discarding changes.
//!
//! Each step on the host is atomic, and the store forgets a change only once the host has it on
//! disk. After a crash, what was applied no longer differs, so a second attempt does the rest.
//! Every real folder is opened without following links, and only its own entries are changed.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Stat, fstat, fsync, linkat, mkdirat, renameat, syncfs,
    unlinkat,
};
use rustix::io::Errno;

use super::changes::{Change, Review};
use super::stamp::Stamp;
use super::store::Layers;
use super::{TOP, copy, is_within, split, xattrs};
use crate::dirs::{self, despite_mode, is_dir, kind, open_beneath, open_folder};
use crate::say::{cause, quoted};

/// Where a file is written before it gets its name. A second attempt finds and replaces it.
const PARTIAL: &[u8] = b".limen-changes-partial";

/// A real file with one of these bits gets no further name.
const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;

enum Refusal {
    Conflict,
    /// A removal, of a file that may have been moved to a path that was refused.
    HeldBack,
    Failed(Errno),
}

impl From<Errno> for Refusal {
    fn from(error: Errno) -> Self {
        Self::Failed(error)
    }
}

impl Change {
    pub(super) fn is_folder(&self) -> [bool; 2] {
        [self.old, self.new].map(|it| it.as_ref().is_some_and(is_dir))
    }

    /// Whether the host's file must go before anything can take its name.
    fn removes(&self) -> bool {
        let [was_folder, is_folder] = self.is_folder();
        self.old.is_some() && (self.new.is_none() || was_folder != is_folder)
    }

    /// Whether it is at or below one of some paths.
    pub fn is_within(&self, paths: &[Vec<u8>]) -> bool {
        paths.iter().any(|path| is_within(&self.path, path))
    }
}

/// The paths that could not be applied.
#[derive(Default)]
struct Refusals<'a> {
    reasons: Vec<(&'a [u8], Refusal)>,
    paths: HashSet<&'a [u8]>,
    /// The folders above them.
    above: HashSet<&'a [u8]>,
}

fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let slashes = path.iter().enumerate().filter(|it| *it.1 == b'/');
    slashes.map(|(slash, _)| &path[..slash])
}

impl<'a> Refusals<'a> {
    fn note(&mut self, path: &'a [u8], result: Result<(), Refusal>) {
        if let Err(refusal) = result {
            self.reasons.push((path, refusal));
            self.paths.insert(path);
            self.above.extend(ancestors(path));
        }
    }
}

impl Review {
    /// Applies the changes at and below some paths, and makes the folders that those need.
    /// Gives each real path that was refused, with the reason. Those stay in the store.
    pub fn apply(&self, paths: &[Vec<u8>]) -> Result<Vec<(PathBuf, String)>> {
        let is_chosen = |change: &&Change| change.differs && change.is_within(paths);
        let additions = self
            .changes
            .iter()
            .filter(is_chosen)
            .filter(|it| it.new.is_some());
        let needed: HashSet<_> = additions.flat_map(|it| ancestors(&it.path)).collect();
        let is_needed =
            |it: &Change| it.is_folder() == [false, true] && needed.contains(&it.path[..]);
        let chosen: Vec<_> = self
            .changes
            .iter()
            .filter(|it| is_chosen(it) || is_needed(it))
            .collect();

        let mut refused = Refusals::default();
        for change in chosen.iter().filter(|it| it.is_conflict) {
            refused.note(&change.path, Err(Refusal::Conflict));
        }
        // Only what stands in the way of a new file goes before the new files are there.
        let replaced = chosen.iter().filter(|it| it.removes() && it.new.is_some());
        let replaced: HashSet<_> = replaced.map(|it| &it.path[..]).collect();
        let (in_the_way, deleted): (Vec<&Change>, Vec<&Change>) = chosen
            .iter()
            .copied()
            .filter(|it| it.removes() && !it.is_conflict)
            .partition(|it| {
                it.new.is_some() || ancestors(&it.path).any(|up| replaced.contains(up))
            });
        self.remove_all(&in_the_way, &chosen, &mut refused);
        // For each upper file with several names, a real file that is its copy.
        let unchanged = self
            .changes
            .iter()
            .filter(|it| !it.differs && it.old.is_some_and(|old| old.st_mode & SET_ID == 0));
        let mut copies: HashMap<_, _> = unchanged
            .filter_map(|it| Some((it.new?.st_ino, &it.path[..])))
            .collect();
        let mut missing = HashSet::new();
        for change in &chosen {
            let (Some(new), path) = (&change.new, &change.path[..]) else {
                continue;
            };
            if missing.contains(split(path).0) {
                refused.paths.insert(path);
            } else if !refused.paths.contains(path) {
                refused.note(path, self.create(change, new, &mut copies));
            }
            if refused.paths.contains(path) && change.is_folder() == [false, true] {
                missing.insert(path);
            }
        }
        self.remove_all(&deleted, &chosen, &mut refused);
        let touched = self.changes.iter().filter(|it| it.is_touched);
        for change in touched.filter(|it| it.is_within(paths)) {
            // Only a file's owner may set its time.
            _ = self.touch(change);
        }
        // Last, since a folder's mode may keep us from filling it.
        for change in chosen.iter().rev() {
            if let Some(new) = change
                .new
                .filter(|it| is_dir(it) && !refused.paths.contains(&change.path[..]))
            {
                refused.note(&change.path, self.finish_folder(change, &new));
            }
        }

        if !chosen.is_empty() {
            let root =
                dirs::reopen(&self.layers.lower).or_else(|_| dirs::reopen(&self.layers.folder));
            root.and_then(syncfs)
                .context("cannot write the changes to disk")?;
        }
        let is_done = |it: &&Change| it.is_within(paths) && !refused.paths.contains(&it.path[..]);
        for change in self.changes.iter().rev().filter(is_done) {
            self.forget(change).context("cannot update the store")?;
        }
        let explain = |(path, refusal)| {
            let reason = match refusal {
                Refusal::Conflict => "it has changed on the host since".into(),
                Refusal::HeldBack => {
                    "the program may have moved it to a path that was refused".into()
                }
                Refusal::Failed(error) => cause(error),
            };
            (self.layers.real_path(path), reason)
        };
        Ok(refused.reasons.into_iter().map(explain).collect())
    }

    /// Makes some removals, unless the store may have the only other copy of what they remove.
    fn remove_all<'a>(
        &self,
        removals: &[&'a Change],
        chosen: &[&Change],
        refused: &mut Refusals<'a>,
    ) {
        let sizes: HashSet<_> = removals
            .iter()
            .filter_map(|it| Some(it.old?.st_size))
            .collect();
        let may_be_moved =
            |it: &Change| it.is_addition || it.new.is_some_and(|new| sizes.contains(&new.st_size));
        let holds_back = !self.too_long.is_empty()
            || chosen
                .iter()
                .any(|it| refused.paths.contains(&it.path[..]) && may_be_moved(it));
        for &change in removals.iter().rev() {
            if refused.above.contains(&change.path[..]) && change.is_folder()[0] {
                refused.paths.insert(&change.path);
            } else if holds_back {
                refused.note(&change.path, Err(Refusal::HeldBack));
            } else {
                refused.note(&change.path, self.remove(change));
            }
        }
    }

    /// The real folder of a change, if its entry is still as the review found it.
    fn folder_of<'a>(
        &self,
        change: &'a Change,
        expected: Option<&Stat>,
    ) -> Result<(OwnedFd, &'a [u8]), Refusal> {
        let (above, name) = split(&change.path);
        let folder = open_folder(&self.layers.lower, above)?;
        let is_same = match (expected, dirs::status(&folder, name)?) {
            (Some(old), Some(now)) if is_dir(old) => is_dir(&now),
            (Some(old), Some(now)) => Stamp::of(old).matches(&now),
            (old, now) => old.is_none() && now.is_none(),
        };
        is_same.then_some((folder, name)).ok_or(Refusal::Conflict)
    }

    fn remove(&self, change: &Change) -> Result<(), Refusal> {
        let (folder, name) = self.folder_of(change, change.old.as_ref())?;
        let flags = if change.is_folder()[0] {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        Ok(despite_mode(&folder, || unlinkat(&folder, name, flags))?)
    }

    fn create<'a>(
        &self,
        change: &'a Change,
        new: &Stat,
        copies: &mut HashMap<u64, &'a [u8]>,
    ) -> Result<(), Refusal> {
        let old = change.old.filter(|_| !change.removes());
        let (folder, name) = self.folder_of(change, old.as_ref())?;
        if is_dir(new) {
            if old.is_none() {
                despite_mode(&folder, || mkdirat(&folder, name, Mode::RWXU))?;
            }
            return Ok(());
        }
        let twin = copies.get(&new.st_ino).copied();
        let mut is_conflict = false;
        despite_mode(&folder, || {
            let written = self
                .write_partial(change, new, old.as_ref(), twin, &folder)
                .and_then(|()| {
                    // Copying took time, so look again.
                    is_conflict = self.folder_of(change, old.as_ref()).is_err();
                    if is_conflict {
                        Ok(())
                    } else {
                        renameat(&folder, PARTIAL, &folder, name)
                    }
                });
            _ = unlinkat(&folder, PARTIAL, AtFlags::empty());
            written
        })?;
        if is_conflict {
            return Err(Refusal::Conflict);
        }
        copies.insert(new.st_ino, &change.path);
        Ok(())
    }

    /// `twin` is a real path that has the same upper file already.
    fn write_partial(
        &self,
        change: &Change,
        new: &Stat,
        old: Option<&Stat>,
        twin: Option<&[u8]>,
        folder: &OwnedFd,
    ) -> rustix::io::Result<()> {
        if split(&change.path).1 == PARTIAL {
            return Err(Errno::BUSY);
        }
        _ = unlinkat(folder, PARTIAL, AtFlags::empty());
        if let Some((above, name)) = twin.map(split) {
            let above = open_folder(&self.layers.lower, above)?;
            if linkat(above, name, folder, PARTIAL, AtFlags::empty()).is_ok() {
                return Ok(());
            }
        }
        let source = open_beneath(&self.layers.upper, &change.path, OFlags::empty())?;
        let copy = copy::file(source.as_fd(), new, folder.as_fd(), PARTIAL, true)?;
        let Some(old) = old else { return Ok(()) };
        copy::owner(old, &copy);
        if kind(new) == FileType::RegularFile {
            dirs::set_mode(&copy, new.st_mode & copy::FILE_MODE)?;
            // The old bytes must not go before the new ones are on disk.
            fsync(&copy)?;
        }
        Ok(())
    }

    fn touch(&self, change: &Change) -> Result<(), Refusal> {
        let (folder, name) = self.folder_of(change, change.old.as_ref())?;
        let file = open_beneath(folder, name, OFlags::empty())?;
        Ok(change.new.map_or(Ok(()), |new| copy::times(&new, file))?)
    }

    fn finish_folder(&self, change: &Change, new: &Stat) -> Result<(), Refusal> {
        let folder = open_folder(&self.layers.lower, &change.path)?;
        if !change.is_folder()[0] {
            copy::times(new, &folder)?;
        }
        if !change.is_folder()[0] || self.has_new_xattrs(&change.path)? {
            xattrs::copy(open_folder(&self.layers.upper, &change.path)?, &folder)?;
            self.layers
                .note_xattrs(&change.path, &xattrs::of(&folder)?)?;
        }
        dirs::set_mode(&folder, new.st_mode)?;
        Ok(self.layers.note_mode(&change.path, new.st_mode)?)
    }

    /// Drops a path that the host has as the program left it. A folder that is still in use stays.
    fn forget(&self, change: &Change) -> rustix::io::Result<()> {
        let (above, name) = split(&change.path);
        if name == TOP {
            return Ok(());
        }
        for root in [&self.layers.base, &self.layers.upper] {
            let removed = open_folder(root, above).and_then(|folder| {
                match unlinkat(&folder, name, AtFlags::empty()) {
                    Err(Errno::ISDIR) => unlinkat(&folder, name, AtFlags::REMOVEDIR),
                    result => result,
                }
            });
            match removed {
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(Errno::NOTEMPTY | Errno::EXIST) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Layers {
    /// Drops the changes at and below a path other than the top. False if there are none.
    pub fn discard(&self, path: &[u8]) -> Result<bool> {
        let (above, name) = split(path);
        let has = |root| open_beneath(root, path, OFlags::empty()).is_ok();
        if !has(&self.base) && !has(&self.upper) {
            return Ok(false);
        }
        if has(&self.base) {
            // For the real file to show again, the folders above it must.
            ancestors(path)
                .skip(1)
                .try_for_each(|folder| self.restore_folder(folder))?;
        }
        for root in [&self.base, &self.upper] {
            if has(root) {
                let folder = open_folder(root, above)?;
                despite_mode(&folder, || dirs::remove(&folder, name))?;
            }
        }
        Ok(true)
    }

    fn restore_folder(&self, path: &[u8]) -> Result<()> {
        let (above, name) = split(path);
        let above = open_folder(&self.upper, above)?;
        match dirs::status(&above, name)? {
            Some(upper) if is_dir(&upper) => Ok(()),
            Some(_) => bail!(
                "a file has replaced {}; discard that instead",
                quoted(self.real_path(path))
            ),
            None => {
                let lower = fstat(open_folder(&self.lower, path)?)?;
                despite_mode(&above, || mkdirat(&above, name, Mode::RWXU))?;
                Ok(self.copy_folder_attributes(path, &lower, &open_folder(above, name)?)?)
            }
        }
    }
}
