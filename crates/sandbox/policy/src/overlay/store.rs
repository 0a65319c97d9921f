//! The store on disk. `docs/design/sandbox.md` describes the format.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{FlockOperation, Mode, OFlags, ResolveFlags, flock, fstat, openat, openat2};
use rustix::io::Errno;

use super::xattrs::{self, Xattrs};
use super::{TOP, copy};
use crate::dirs;
use crate::fs::file::Meta;
use crate::say::{cause, quoted, shell_word};

/// The newest format.
const VERSION: u32 = 1;
const SIGNATURE: &str = "limen changes ";
/// The list of the upper files whose modes would have kept a review out.
const LIFTED: &str = "lifted";
/// The list of the extended attributes that folders had when they were copied up.
const XATTRS: &str = "xattrs";

/// A folder that holds the changes to one or more real folders.
pub struct Store {
    /// Its real path.
    pub path: PathBuf,
    /// It may hold the lock.
    folder: File,
}

/// The layers of one real folder.
pub struct Layers {
    /// The real folder's path.
    pub root: PathBuf,
    /// Its part of the store.
    pub path: PathBuf,
    pub folder: OwnedFd,
    pub lower: OwnedFd,
    pub upper: OwnedFd,
    pub base: OwnedFd,
    /// The mode of each folder when it was copied up: octal digits, a space, its path and a NUL.
    pub modes: File,
}

impl Store {
    /// Opens a store to read it.
    pub fn open(path: &Path) -> Result<Self> {
        let store = Self::folder(path)?;
        store.check_version()?;
        store.check_origin()?;
        Ok(store)
    }

    /// Opens and locks a store. A folder that is missing or empty becomes one.
    pub fn create(path: &Path) -> Result<Self> {
        let failed = |error| anyhow!("cannot make the store {}: {}", quoted(path), cause(error));
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(failed)?;
        let store = Self::folder(path)?;
        store.lock()?;
        if dirs::names(&store.folder)?.is_empty() {
            // Others stay out, whatever modes the program gives to its files.
            dirs::set_mode(&store.folder, 0o700)?;
            fs::write(store.path.join("identity"), store.identity()?).map_err(failed)?;
            fs::write(
                store.path.join("version"),
                format!("{SIGNATURE}{VERSION}\n"),
            )
            .map_err(failed)?;
        }
        store.check_version()?;
        store.check_origin()?;
        Ok(store)
    }

    fn folder(path: &Path) -> Result<Self> {
        let open = || {
            Ok(Self {
                path: path.canonicalize()?,
                folder: File::open(path)?,
            })
        };
        let store = open().map_err(|error: io::Error| {
            anyhow!("cannot open the store {}: {}", quoted(path), cause(error))
        })?;
        // Whoever writes a store chooses what applying it writes, and where.
        ensure!(
            store.folder.metadata()?.uid() == rustix::process::geteuid().as_raw(),
            "the store {} belongs to another user",
            quoted(path)
        );
        Ok(store)
    }

    fn check_version(&self) -> Result<()> {
        let text = fs::read_to_string(self.path.join("version")).unwrap_or_default();
        let version = text
            .strip_prefix(SIGNATURE)
            .and_then(|rest| rest.trim().parse().ok());
        match version {
            Some(1..=VERSION) => Ok(()),
            Some(version) => bail!(
                "the store {} has version {version}, which needs a newer limen; this one reads up to {VERSION}",
                quoted(&self.path)
            ),
            None => bail!(
                "{} is not a store of changes; 'limen run --changes' makes one of a new or empty folder",
                quoted(&self.path)
            ),
        }
    }

    /// Its folder's inode and time of birth, which whoever packs an archive cannot know.
    fn identity(&self) -> Result<String> {
        let meta = Meta::of(&self.folder)?;
        Ok(format!("{} {}\n", meta.id.inode, meta.birth_time.0))
    }

    /// Refuses a store that came with a checkout or an archive: it could name any real folder.
    fn check_origin(&self) -> Result<()> {
        let noted = fs::read_to_string(self.path.join("identity")).unwrap_or_default();
        let word = shell_word(self.path.as_os_str().as_bytes());
        ensure!(
            noted == self.identity()? && self.folder.metadata()?.mode() & 0o077 == 0,
            "the store {} was not made here by limen, or is open to others; if it is a copy of \
             your own, run: chmod 700 {word} && stat -c '%i %W' {word} >{word}/identity",
            quoted(&self.path)
        );
        Ok(())
    }

    /// Keeps runs and other writers out, for as long as this process or a fork of it has the store.
    pub fn lock(&self) -> Result<()> {
        match flock(&self.folder, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => bail!(
                "the store {} is in use by another limen",
                quoted(&self.path)
            ),
            result => {
                result.with_context(|| format!("cannot lock the store {}", quoted(&self.path)))
            }
        }
    }

    /// Leaves the store locked until this process and its forks have ended.
    pub fn keep_locked(self) {
        std::mem::forget(self.folder);
    }

    /// Whether a run has left something at an absolute path.
    pub fn has_file(&self, path: &Path) -> bool {
        let upper = |(root, part): (PathBuf, PathBuf)| {
            Some(part.join("upper").join(path.strip_prefix(root).ok()?))
        };
        let mut copies = self
            .roots()
            .unwrap_or_default()
            .into_iter()
            .filter_map(upper);
        copies.any(|copy| copy.symlink_metadata().is_ok_and(|it| !it.is_dir()))
    }

    /// Each real folder, with its part of the store.
    pub fn roots(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut roots = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_name().as_bytes().iter().all(u8::is_ascii_digit) {
                let root = fs::read_link(entry.path().join("root"))
                    .with_context(|| format!("{} is damaged", quoted(entry.path())))?;
                let goes_up = root.components().any(|it| it == Component::ParentDir);
                ensure!(
                    root.is_absolute() && !goes_up,
                    "{} is damaged",
                    quoted(entry.path())
                );
                roots.push((root, entry.path()));
            }
        }
        roots.sort();
        Ok(roots)
    }

    /// The layers of a folder, by its real path. They are made if the store has none yet.
    pub fn layers(&self, root: &Path) -> Result<Layers> {
        ensure!(!root.starts_with(&self.path), "it is inside the store");
        let roots = self.roots()?;
        if let Some((_, path)) = roots.iter().find(|(known, _)| known == root) {
            return Layers::open(root, path);
        }
        let overlaps = |known: &&PathBuf| known.starts_with(root) || root.starts_with(known);
        if let Some(known) = roots.iter().map(|it| &it.0).find(overlaps) {
            bail!(
                "the store has an overlay of {}, and one cannot lie inside another",
                quoted(known)
            );
        }
        let new = self.path.join("new");
        dirs::remove(&self.folder, b"new")?;
        for name in ["upper", "base"] {
            fs::create_dir_all(new.join(name))?;
        }
        symlink(root, new.join("root"))?;
        File::create(new.join("modes"))?;
        File::create(new.join(XATTRS))?.set_permissions(Permissions::from_mode(0o666))?;
        let layers = Layers::open(root, &new)?;
        // A program that root started may go on as any user. The store's own mode keeps others out.
        dirs::set_mode(&layers.folder, 0o777)?;
        dirs::set_mode(&layers.base, 0o777)?;
        layers.copy_folder_attributes(TOP, &fstat(&layers.lower)?, &layers.upper)?;
        let free = (0..)
            .map(|number: u32| self.path.join(number.to_string()))
            .find(|it| !it.exists());
        let path = free.context("the store is full")?;
        fs::rename(new, &path)?;
        Ok(Layers { path, ..layers })
    }

    /// Drops all changes to one real folder, in one step.
    pub fn remove(&self, part: &Path) -> Result<()> {
        dirs::remove(&self.folder, b"old")?;
        fs::rename(part, self.path.join("old"))?;
        Ok(dirs::remove(&self.folder, b"old")?)
    }

    /// Removes the store itself.
    pub fn destroy(self) -> Result<()> {
        dirs::empty(&self.folder)?;
        Ok(fs::remove_dir(&self.path)?)
    }
}

impl Layers {
    pub fn open(root: &Path, path: &Path) -> Result<Self> {
        // The path was a real one, so a link in it has been put there since.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = |path: &Path| {
            openat2(
                rustix::fs::CWD,
                path,
                flags,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            )
            .map_err(|error| anyhow!("cannot open {}: {}", quoted(path), cause(error)))
        };
        let layers = Self {
            root: root.into(),
            path: path.into(),
            folder: open(path)?,
            lower: open(root)?,
            upper: open(&path.join("upper"))?,
            base: open(&path.join("base"))?,
            modes: open_list(&path.join("modes"))?,
        };
        layers.restore_modes().context("cannot update the store")?;
        Ok(layers)
    }

    pub fn descriptors(&self) -> [RawFd; 5] {
        let [a, b, c, d] =
            [&self.folder, &self.lower, &self.upper, &self.base].map(AsRawFd::as_raw_fd);
        [a, b, c, d, self.modes.as_raw_fd()]
    }

    /// Where a path within the layers is for the user.
    pub fn real_path(&self, path: &[u8]) -> PathBuf {
        self.root
            .join(OsString::from_vec(path.into()))
            .components()
            .collect()
    }

    pub(super) fn note_mode(&self, path: &[u8], mode: u32) -> rustix::io::Result<()> {
        write_mode(&self.modes, path, mode).map_err(dirs::errno)
    }

    /// The last mode noted for each folder.
    pub(super) fn noted_modes(&self) -> io::Result<HashMap<Vec<u8>, u32>> {
        Ok(read_modes(&self.path.join("modes"))?.into_iter().collect())
    }

    pub(super) fn note_xattrs(&self, path: &[u8], xattrs: &Xattrs) -> rustix::io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let list = File::from(openat(&self.folder, XATTRS, flags, Mode::empty())?);
        write_note(&list, path, &xattrs::fingerprint(xattrs)).map_err(dirs::errno)
    }

    /// The last fingerprint noted for each folder.
    pub(super) fn noted_xattrs(&self) -> io::Result<HashMap<Vec<u8>, String>> {
        Ok(read_notes(&self.path.join(XATTRS))?.into_iter().collect())
    }

    fn set_upper_mode(&self, path: &[u8], mode: u32) -> rustix::io::Result<()> {
        match path {
            // It may not be searchable.
            TOP => dirs::set_mode(&self.upper, mode),
            _ => dirs::set_mode(
                dirs::open_beneath(&self.upper, path, OFlags::empty())?,
                mode,
            ),
        }
    }

    /// Adds bits to an upper file's mode until [`Self::restore_modes`], which a crash only delays.
    pub(super) fn lift_mode(&self, path: &[u8], mode: u32, bits: u32) -> io::Result<()> {
        write_mode(&open_list(&self.path.join(LIFTED))?, path, mode)?;
        Ok(self.set_upper_mode(path, mode | bits)?)
    }

    pub(super) fn restore_modes(&self) -> io::Result<()> {
        let list = self.path.join(LIFTED);
        let modes = read_modes(&list)?;
        for (path, mode) in modes.iter().rev() {
            // It may have been applied, and be gone.
            _ = self.set_upper_mode(path, *mode);
        }
        if modes.is_empty() {
            Ok(())
        } else {
            fs::remove_file(list)
        }
    }

    /// Makes a new upper folder look like the lower one.
    pub(super) fn copy_folder_attributes(
        &self,
        path: &[u8],
        lower: &rustix::fs::Stat,
        upper: &OwnedFd,
    ) -> rustix::io::Result<()> {
        self.note_mode(path, lower.st_mode)?;
        // Those that cannot be copied stay as they are: apply changes none that the copy lacked.
        _ = xattrs::copy(dirs::open_folder(&self.lower, path)?, upper);
        let copied = xattrs::of(upper)?;
        if !copied.is_empty() {
            self.note_xattrs(path, &copied)?;
        }
        copy::times(lower, upper)?;
        dirs::set_mode(upper, lower.st_mode)?;
        copy::owner(lower, upper);
        Ok(())
    }
}

fn open_list(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options
        .append(true)
        .create(true)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)
}

fn write_note(mut list: &File, path: &[u8], word: &str) -> io::Result<()> {
    list.write_all(&[word.as_bytes(), b" ", path, b"\0"].concat())
}

fn read_notes(list: &Path) -> io::Result<Vec<(Vec<u8>, String)>> {
    let bytes = match fs::read(list) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes?,
    };
    let parse = |record: &[u8]| {
        let (word, path) = record.split_at(record.iter().position(|&byte| byte == b' ')?);
        Some((path[1..].to_vec(), String::from_utf8_lossy(word).into()))
    };
    Ok(bytes.split(|&byte| byte == 0).filter_map(parse).collect())
}

fn write_mode(list: &File, path: &[u8], mode: u32) -> io::Result<()> {
    write_note(list, path, &format!("{:o}", mode & 0o7777))
}

fn read_modes(list: &Path) -> io::Result<Vec<(Vec<u8>, u32)>> {
    let parse = |(path, word): (_, String)| Some((path, u32::from_str_radix(&word, 8).ok()?));
    Ok(read_notes(list)?.into_iter().filter_map(parse).collect())
}
