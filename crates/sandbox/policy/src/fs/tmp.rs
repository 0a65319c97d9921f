//! The private /tmp and its kin, in a folder of the host that nobody else can enter.

use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Result, anyhow};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, chmod, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::file::open_path;
use super::file::proc_fd_path;
use crate::say::{cause, quoted, say};

/// The folders that each run has its own of.
pub const PRIVATE: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

const FOLDER: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

/// Removed when dropped.
pub struct PrivateTmp {
    /// It keeps others out, whatever mode the program gives to its /tmp.
    outer: PathBuf,
    outer_fd: OwnedFd,
}

impl PrivateTmp {
    pub fn new() -> Result<Self> {
        let parent = env::temp_dir();
        Self::make_in(&parent).map_err(|error| {
            let (parent, cause) = (quoted(parent), cause(error));
            anyhow!(
                "cannot make a private /tmp in {parent}: {cause}; set TMPDIR to a writable folder"
            )
        })
    }

    fn make_in(parent: &Path) -> io::Result<Self> {
        let outer = tempfile::Builder::new()
            .prefix("limen-run-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent.canonicalize()?)
            .map_err(|error| io::Error::from(error.kind()))?;
        Ok(Self {
            outer_fd: rustix::fs::open(outer.path(), FOLDER, Mode::empty())?,
            outer: outer.keep(),
        })
    }

    /// Makes the folder that stands for one of [`PRIVATE`].
    pub fn add(&self, path: &str) -> io::Result<PathBuf> {
        let folder = self.outer.join(path[1..].replace('/', "-"));
        fs::create_dir(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o1777))?;
        Ok(folder)
    }

    /// The program chose the depth and the modes. So this does not descend: it
    /// lifts each folder that is not empty to the top, where its turn comes.
    fn empty(&self) -> rustix::io::Result<()> {
        let mut lifted = 0u64;
        let mut again = true;
        while std::mem::take(&mut again) {
            each_entry(&self.outer_fd, |name| {
                if remove(&self.outer_fd, name)? {
                    return Ok(());
                }
                again = true;
                let folder = openat(&self.outer_fd, name, FOLDER, Mode::empty())?;
                each_entry(&folder, |name| {
                    if !remove(&folder, name)? {
                        lifted += 1;
                        renameat(&folder, name, &self.outer_fd, format!("lifted-{lifted}"))?;
                    }
                    Ok(())
                })
            })?;
        }
        Ok(())
    }
}

fn each_entry(
    folder: &OwnedFd,
    mut each: impl FnMut(&CStr) -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    Dir::read_from(folder)?.try_for_each(|entry| match entry?.file_name() {
        name if name == c"." || name == c".." => Ok(()),
        name => each(name),
    })
}

/// Removes an entry. A folder that is not empty is made ours to change instead.
fn remove(folder: &OwnedFd, name: &CStr) -> rustix::io::Result<bool> {
    let removed = match unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => unlinkat(folder, name, AtFlags::REMOVEDIR),
        result => result,
    };
    match removed {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => {
            let (full, _) = open_path(folder, name.to_bytes())?;
            chmod(proc_fd_path(&full), Mode::RWXU).map(|()| false)
        }
        Err(error) => Err(error),
    }
}

impl Drop for PrivateTmp {
    fn drop(&mut self) {
        match self.empty().and_then(|()| rustix::fs::rmdir(&self.outer)) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => say(format_args!(
                "cannot remove {}: {}",
                quoted(&self.outer),
                cause(error)
            )),
        }
    }
}
