//! Maps that have names: files of a BPF file system.
//!
//! Such a file holds a reference to its map, and the kernel checks its permissions at each open.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{io, mem};

use crate::fork::{Fd, NoFork};
use crate::region::Access;
use crate::{Error, Kind, Result, sys};

/// Where a model is whose name has no slash.
pub const MODEL_FOLDER: &str = "/run/limen/models";

/// Anyone may look a name up, and only root may make one, so nobody can plant a model.
const FOLDER_MODE: u32 = 0o755;
const MODE_BITS: u32 = 0o666;

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn check(status: libc::c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn is_bpffs(path: &Path) -> io::Result<bool> {
    let path = c_path(path)?;
    // SAFETY: zeros are a valid `statfs`, and the path is a C string.
    unsafe {
        let mut found: libc::statfs = mem::zeroed();
        check(libc::statfs(path.as_ptr(), &raw mut found))?;
        Ok(found.f_type == libc::BPF_FS_MAGIC)
    }
}

/// Fails where `path` is on another file system, of which bpf(2) would only say "denied".
fn require_bpffs(path: &Path) -> Result<()> {
    if is_bpffs(path).unwrap_or(true) {
        return Ok(());
    }
    let message = format!("{path:?} is not on a BPF file system, where named models are");
    Err(Error::new(Kind::Invalid, message))
}

/// Makes the missing folders of `path`, whatever the umask.
fn make_folders(path: &Path) -> io::Result<()> {
    if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
        make_folders(parent)?;
    }
    match DirBuilder::new().mode(FOLDER_MODE).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(FOLDER_MODE))),
    }
}

/// Puts a BPF file system at `folder`, unless it is on one.
fn mount(folder: &Path) -> io::Result<()> {
    if is_bpffs(folder).unwrap_or(false) {
        return Ok(());
    }
    make_folders(folder)?;
    // A second mount would hide the models of the first. A forked child would keep the lock.
    let _guard = NoFork::new();
    // Not the folder itself, which any user could open and keep locked.
    let lock = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(folder.with_extension("lock"))?;
    // SAFETY: flock() takes two integers.
    check(unsafe { libc::flock(lock.as_raw_fd(), libc::LOCK_EX) })?;
    if is_bpffs(folder)? {
        return Ok(());
    }
    let (folder, options) = (c_path(folder)?, format!("mode={FOLDER_MODE:o}\0"));
    let (bpf, flags) = (c"bpf".as_ptr(), libc::MS_NOSUID);
    // SAFETY: all four pointers are to C strings.
    check(unsafe { libc::mount(bpf, folder.as_ptr(), bpf, flags, options.as_ptr().cast()) })
}

/// [`MODEL_FOLDER`], unless a user could have planted a model there, as after a plain
/// `mount -t bpf`.
fn trusted_folder() -> Result<&'static Path> {
    let others_write = libc::S_IWGRP | libc::S_IWOTH;
    match fs::metadata(MODEL_FOLDER) {
        Ok(folder) if folder.uid() != 0 || folder.mode() & others_write != 0 => Err(Error::new(
            Kind::Invalid,
            format!("{MODEL_FOLDER} must be root's, and only root may write it: give it mode 755"),
        )),
        _ => Ok(Path::new(MODEL_FOLDER)),
    }
}

/// The place of a model's file.
pub struct Name {
    pub path: PathBuf,
}

impl Name {
    /// A name with a slash is a path, and any other is in [`MODEL_FOLDER`].
    pub fn new(name: &Path) -> Result<Self> {
        let bytes = name.as_os_str().as_bytes();
        let last = bytes.rsplit(|&byte| byte == b'/').next().unwrap_or(bytes);
        let why = match last {
            [] => "it lacks a file's name",
            _ if bytes.contains(&0) => "it has a NUL",
            _ if last.contains(&b'.') => "a BPF file system allows no dot in a name",
            _ if last.len() == bytes.len() => {
                return Ok(Self::at(trusted_folder()?.join(name)));
            }
            _ => return Ok(Self::at(name.into())),
        };
        let message = format!("{name:?} cannot name a model: {why}");
        Err(Error::new(Kind::Invalid, message))
    }

    fn at(path: PathBuf) -> Self {
        Self { path }
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn failed(&self, verb: &str, error: &io::Error) -> Error {
        Error::os(format!("cannot {verb} the model {:?}", self.path), error)
    }

    /// Gives `map` this name, with exactly the permissions `mode`.
    pub fn pin(&self, map: RawFd, mode: u32) -> Result<()> {
        if mode & !MODE_BITS != 0 {
            let message = format!("a model's mode has only the bits {MODE_BITS:o}, not {mode:o}");
            return Err(Error::new(Kind::Invalid, message));
        }
        if self.folder() == Path::new(MODEL_FOLDER) {
            mount(self.folder()).map_err(|error| {
                let what = format!("cannot mount a BPF file system at {MODEL_FOLDER}, as root can");
                Error::os(what, &error)
            })?;
        }
        require_bpffs(self.folder())?;
        self.pin_whole(map, mode)
            .map_err(|error| self.failed("create", &error))
    }

    /// A new pin is its owner's alone. So it gets its mode under another name, and no process
    /// that is meant to have it is ever turned away.
    fn pin_whole(&self, map: RawFd, mode: u32) -> io::Result<()> {
        let pin = |path: &Path| sys::pin(map, &c_path(path)?);
        let new = tempfile::Builder::new()
            .prefix("new-")
            .make_in(self.folder(), pin)?;
        let (path, no_follow) = (c_path(new.path())?, libc::AT_SYMLINK_NOFOLLOW);
        // SAFETY: the path is a C string.
        check(unsafe { libc::fchmodat(libc::AT_FDCWD, path.as_ptr(), mode, no_follow) })?;
        Ok(new.persist_noclobber(&self.path)?)
    }

    /// Opens what is pinned here, which need not be a map.
    pub fn get(&self, access: Access) -> Result<Fd> {
        require_bpffs(&self.path)?;
        let guard = NoFork::new();
        c_path(&self.path)
            .and_then(|path| sys::get_pinned(&path, access == Access::Read))
            .map(|fd| guard.own(fd))
            .map_err(|error| match access {
                Access::Read => self.failed("read", &error),
                Access::ReadWrite => self.failed("open", &error),
            })
    }

    pub fn unlink(&self) -> Result<()> {
        require_bpffs(self.folder())?;
        fs::remove_file(&self.path).map_err(|error| self.failed("remove", &error))
    }
}
