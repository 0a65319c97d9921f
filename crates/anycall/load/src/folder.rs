//! The BPF file system that holds the loaded routines.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use limen_bpf::{address, bpf, command};
use rustix::fs::{FlockOperation, FsWord, flock, statfs};
use rustix::mount::{MountFlags, mount};

/// `PRELOADED_FOLDER` of `runtime/preloaded.h`. systemd keeps /sys/fs/bpf to root alone.
pub const FOLDER: &str = "/run/limen/routines";
const PARENT: &str = "/run/limen";
/// Only root can open it, so no user can keep the administrator waiting.
const LOCK: &str = "/run/limen/routines.lock";

const BPF_FS_MAGIC: FsWord = 0xcafe_4a11;
const FOLDER_MODE: u32 = 0o755;
/// Whoever may read a pinned program can get its descriptor, and so run it.
const FILE_MODE: u32 = 0o444;
const WRITABLE_BY_OTHERS: u32 = 0o022;
const OPEN_TO_OTHERS: u32 = 0o005;

/// A routine that is loaded for everyone.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Preloaded {
    /// The name of its C function.
    pub name: String,
    /// The SHA-256 of its code, in hexadecimal.
    pub hash: String,
}

impl Preloaded {
    fn from_file_name(file: &str) -> Option<Self> {
        let (name, hash) = file.split_once('-')?;
        Some(Self {
            name: name.into(),
            hash: hash.into(),
        })
    }

    fn file_name(&self) -> String {
        format!("{}-{}", self.name, self.hash)
    }
}

pub fn require_root() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can change the routines that everyone uses"
    );
    Ok(())
}

/// Programs make the same check, and pass over a folder that fails it.
fn check_trusted(folder: &str) -> Result<()> {
    let metadata = fs::symlink_metadata(folder)?;
    ensure!(
        metadata.is_dir() && metadata.uid() == 0 && metadata.mode() & WRITABLE_BY_OTHERS == 0,
        "{folder} must be a folder that only root can write to, or others could plant routines"
    );
    Ok(())
}

fn is_mounted() -> Result<bool> {
    match statfs(FOLDER).map_err(io::Error::from) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        found => Ok(found
            .with_context(|| format!("cannot read {FOLDER}"))?
            .f_type
            == BPF_FS_MAGIC),
    }
}

/// Makes a folder that everyone can search, whatever the umask, or checks the one that is there.
fn make_folder(folder: &str) -> Result<()> {
    match DirBuilder::new().mode(FOLDER_MODE).create(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => {
            made.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(FOLDER_MODE)))
        }
    }
    .with_context(|| format!("cannot make {folder}"))?;
    check_trusted(folder)?;
    ensure!(
        fs::metadata(folder)?.mode() & OPEN_TO_OTHERS == OPEN_TO_OTHERS,
        "users could not reach the routines: run `chmod 755 {folder}`"
    );
    Ok(())
}

fn lock() -> Result<File> {
    let mut options = OpenOptions::new();
    let lock = options.write(true).create(true).mode(0o600).open(LOCK);
    let lock = lock.with_context(|| format!("cannot open {LOCK}"))?;
    rustix::io::retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
    Ok(lock)
}

/// What is loaded for everyone, in the order of names. Anyone may ask.
///
/// # Errors
///
/// [`FOLDER`] cannot be read, or programs would not trust it.
pub fn preloaded() -> Result<Vec<Preloaded>> {
    if !is_mounted()? {
        return Ok(Vec::new());
    }
    check_trusted(FOLDER)?;
    let mut all = Vec::new();
    for entry in fs::read_dir(FOLDER).with_context(|| format!("cannot read {FOLDER}"))? {
        let file = entry?.file_name();
        all.extend(file.to_str().and_then(Preloaded::from_file_name));
    }
    all.sort();
    Ok(all)
}

/// The right to change [`FOLDER`], which one process has at a time.
#[derive(Debug)]
pub struct Folder {
    _lock: File,
}

impl Folder {
    /// Mounts it, unless that has been done.
    pub(crate) fn create() -> Result<Self> {
        make_folder(PARENT)?;
        let lock = lock()?;
        make_folder(FOLDER)?;
        if !is_mounted()? {
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            mount("bpf", FOLDER, "bpf", flags, c"mode=755")
                .map_err(io::Error::from)
                .with_context(|| format!("cannot mount a BPF file system on {FOLDER}"))?;
        }
        Ok(Self { _lock: lock })
    }

    /// Returns `None` if nothing has been loaded since the machine started.
    ///
    /// # Errors
    ///
    /// The caller is not root.
    pub fn open() -> Result<Option<Self>> {
        require_root()?;
        let open = || Ok(Self { _lock: lock()? });
        is_mounted()?.then(open).transpose()
    }

    /// Returns false if there is such a file already, which then has the same code.
    pub(crate) fn pin(&self, file: &str, program: &OwnedFd) -> Result<bool> {
        #[repr(C)]
        struct Attr {
            pathname: u64,
            bpf_fd: i32,
            file_flags: u32,
        }

        let path = format!("{FOLDER}/{file}");
        let terminated = CString::new(&*path)?;
        let mut attr = Attr {
            pathname: address(terminated.as_ptr()),
            bpf_fd: program.as_raw_fd(),
            file_flags: 0,
        };
        // SAFETY: this is BPF_OBJ_PIN's part of the union, and the path outlives the call.
        let is_new = match unsafe { bpf(command::OBJ_PIN, &mut attr) } {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            pinned => pinned.map(|_| true),
        };
        // An earlier attempt may have ended between the two steps.
        let open_to_all =
            |is_new| fs::set_permissions(&path, Permissions::from_mode(FILE_MODE)).map(|()| is_new);
        (is_new.and_then(open_to_all)).with_context(|| format!("cannot make {path}"))
    }

    /// Programs that have found the routine already go on using it.
    ///
    /// # Errors
    ///
    /// It is not loaded.
    pub fn unload(&self, routine: &Preloaded) -> Result<()> {
        let path = Path::new(FOLDER).join(routine.file_name());
        fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))
    }
}
