//! The private folders, in a folder of the host that nobody else can enter.
//!
//! They go when the run ends. But what the program moved there from the host, or wrote there as
//! its working directory, was not meant to go, so that is kept and the user is told where.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Result, anyhow};
use rustix::fs::{Mode, RenameFlags, Stat, fstat, mkdirat, renameat_with};
use rustix::io::Errno;

use super::file::{Meta, open_path};
use super::leftovers::{self, KEPT, MOVED, RUN, WORKING};
use crate::dirs::{self, despite_mode, is_dir};
use crate::say::{cause, quoted, say};

/// The folders that each run has its own of.
pub const PRIVATE: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// The most kept files that are named one by one.
const MAX_NAMED: usize = 10;

struct Folder {
    /// In the outer folder.
    name: String,
    /// Where it is for the program.
    path: Vec<u8>,
    is_cwd: bool,
}

/// Removed when dropped.
pub struct PrivateTmp {
    /// It keeps others out, whatever mode the program gives to its /tmp.
    outer: PathBuf,
    outer_fd: OwnedFd,
    folders: Vec<Folder>,
}

/// Where delegates note what is moved from the host into a private folder.
pub struct MoveLog(pub(crate) File);

/// Ways to know a file again: as itself, and as the copy that `mv` makes across file systems.
fn signatures(meta: &Meta, status: &Stat) -> [Vec<u8>; 2] {
    let size = if is_dir(status) { 0 } else { status.st_size };
    [
        format!(
            "file {} {} {:?}",
            meta.id.device, meta.id.inode, meta.birth_time
        )
        .into(),
        format!("copy {size} {} {}", status.st_mtime, status.st_mtime_nsec).into(),
    ]
}

/// How to know a file that has lost all its names but one.
fn last_name(meta: &Meta) -> Vec<u8> {
    format!("last {} {}", meta.id.device, meta.id.inode).into()
}

impl MoveLog {
    /// Notes a file that gets a second name in a private folder. It is kept if it loses the first.
    pub fn note_link(&self, meta: &Meta) -> rustix::io::Result<()> {
        let record = [&last_name(meta)[..], b"\0"].concat();
        (&self.0).write_all(&record).map_err(dirs::errno)
    }

    /// `to` is the new path, as the program knows it.
    pub fn note(&self, file: impl AsFd, to: &[u8]) -> rustix::io::Result<()> {
        let [itself, copy] = signatures(&Meta::of(&file)?, &fstat(&file)?);
        let records = [&itself[..], &copy, to, b""].join(&0);
        (&self.0).write_all(&records).map_err(dirs::errno)
    }
}

fn private_folder(prefix: &str, suffix: &str, parent: &Path) -> io::Result<tempfile::TempDir> {
    tempfile::Builder::new()
        .prefix(prefix)
        .suffix(suffix)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
        .map_err(|error| io::Error::from(error.kind()))
}

/// Makes the folders of a path below `top`, and gives the last one with the path's last name.
/// It follows no link, since what has been kept there before is the program's work.
fn make_way<'a>(top: &Path, path: &'a [u8]) -> io::Result<(OwnedFd, &'a [u8])> {
    let mut names = path.split(|&byte| byte == b'/').filter(|it| !it.is_empty());
    let last = names.next_back().ok_or(Errno::INVAL)?;
    let mut folder = OwnedFd::from(File::open(top)?);
    for name in names {
        match mkdirat(&folder, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => folder = dirs::open_folder(&folder, name)?,
            Err(error) => return Err(error.into()),
        }
    }
    Ok((folder, last))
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
        let parent = parent.canonicalize()?;
        let outer = private_folder(RUN, leftovers::suffix_in(&parent), &parent)?;
        Ok(Self {
            outer_fd: leftovers::claim(outer.path())?,
            outer: outer.keep(),
            folders: Vec::new(),
        })
    }

    /// Clears away what killed runs have left beside these folders.
    pub fn sweep(&self) {
        self.outer.parent().into_iter().for_each(leftovers::sweep);
    }

    /// Makes the folder that stands for `path`.
    pub fn add(&mut self, path: &[u8], is_cwd: bool) -> io::Result<PathBuf> {
        let shared = PRIVATE.iter().find(|it| it.as_bytes() == path);
        let (name, mode) = match shared {
            Some(path) => (path[1..].replace('/', "-"), 0o1777),
            None => (self.folders.len().to_string(), 0o755),
        };
        let name = if is_cwd { WORKING.into() } else { name };
        let folder = self.outer.join(&name);
        fs::create_dir(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(mode))?;
        self.folders.push(Folder {
            name,
            path: path.into(),
            is_cwd,
        });
        Ok(folder)
    }

    pub fn move_log(&self) -> io::Result<MoveLog> {
        File::options()
            .append(true)
            .create(true)
            .open(self.outer.join(MOVED))
            .map(MoveLog)
    }

    /// The folder that holds them all.
    pub fn outer(&self) -> BorrowedFd<'_> {
        self.outer_fd.as_fd()
    }

    /// Takes out what must outlast the run, and says where it is.
    fn rescue(&self) -> io::Result<()> {
        let log = match fs::read(self.outer.join(MOVED)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            log => log?,
        };
        let moved: HashSet<_> = log.split(|&byte| byte == 0).collect();
        let (mut kept, mut count) = (None::<PathBuf>, 0);
        for top in self
            .folders
            .iter()
            .filter(|it| it.is_cwd || !log.is_empty())
        {
            let root = dirs::open_folder(&self.outer_fd, top.name.as_bytes())?;
            dirs::walk(root.as_fd(), &mut |folder, name, status, path| {
                let path = [&top.path, path].concat();
                let (file, meta) = despite_mode(folder, || open_path(folder, name))?;
                let was_moved = moved.contains(&path[..])
                    || (status.st_nlink == 1 && moved.contains(&last_name(&meta)[..]))
                    || signatures(&meta, status)
                        .iter()
                        .any(|it| moved.contains(&it[..]));
                if !was_moved && !top.is_cwd {
                    return Ok(true);
                }
                let mut keep = || {
                    let home = match &kept {
                        Some(home) => home,
                        None => kept.insert(
                            private_folder(KEPT, "", self.outer.parent().unwrap_or(&self.outer))?
                                .keep(),
                        ),
                    };
                    let (above, new) = make_way(home, &path)?;
                    let rename =
                        || renameat_with(folder, name, &above, new, RenameFlags::NOREPLACE);
                    despite_mode(folder, || despite_mode(&file, rename))?;
                    io::Result::Ok(home.join(OsStr::from_bytes(&path[1..])))
                };
                let to = keep().map_err(dirs::errno)?;
                count += 1;
                if count <= MAX_NAMED {
                    say(format_args!(
                        "{} was in a private folder, which goes when the run ends; it is now {}",
                        quoted(OsStr::from_bytes(&path)),
                        quoted(to)
                    ));
                }
                Ok(false)
            })?;
        }
        if let Some(kept) = kept.filter(|_| count > MAX_NAMED) {
            say(format_args!(
                "{} more are in {}",
                count - MAX_NAMED,
                quoted(kept)
            ));
        }
        Ok(())
    }
}

impl Drop for PrivateTmp {
    fn drop(&mut self) {
        if !self.outer.exists() {
            return;
        }
        if let Err(error) = self.rescue() {
            let (outer, cause) = (quoted(&self.outer), cause(error));
            return say(format_args!(
                "the private folders stay in {outer}, since they may hold your files: {cause}"
            ));
        }
        match dirs::empty(&self.outer_fd).and_then(|()| rustix::fs::rmdir(&self.outer)) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => say(format_args!(
                "cannot remove {}: {}",
                quoted(&self.outer),
                cause(error)
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_kept_through_a_link_that_was_kept_before() {
        let [top, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (folder, name) = make_way(top.path(), b"/home/.tool/link").unwrap();
        rustix::fs::symlinkat(outside.path(), folder, name).unwrap();
        for path in [&b"/home/.tool/link/file"[..], b"/home/.tool/link/sub/file"] {
            assert!(make_way(top.path(), path).is_err());
        }
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
