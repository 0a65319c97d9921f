//! Reading and removing folders whose depth, modes and links a hostile program chose.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat, chmod, fstat, openat, openat2,
    renameat, statat, unlinkat,
};
use rustix::io::{Errno, Result};

/// The deepest tree that [`walk`] goes through.
pub const MAX_DEPTH: usize = 1024;

/// A path that leads to a descriptor's file, whatever has become of its names, while it is open.
pub fn proc_fd_path(file: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

pub fn is_dir(status: &Stat) -> bool {
    kind(status) == FileType::Directory
}

/// Takes hold of a path below `root`. It follows no link, not even the last name.
pub fn open_beneath(root: impl AsFd, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    openat2(root, path, flags, Mode::empty(), resolve)
}

pub fn open_folder(root: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    open_beneath(root, path, OFlags::DIRECTORY)
}

/// Opens for reading what a descriptor refers to.
pub fn reopen(file: impl AsFd) -> Result<OwnedFd> {
    let flags = OFlags::CLOEXEC | OFlags::NOCTTY;
    rustix::fs::open(proc_fd_path(&file), flags, Mode::empty())
}

/// `lstat`, with `None` for a name that is not there.
pub fn status(folder: impl AsFd, name: &[u8]) -> Result<Option<Stat>> {
    match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        result => result.map(Some),
    }
}

pub fn set_mode(file: impl AsFd, mode: u32) -> Result<()> {
    chmod(proc_fd_path(&file), Mode::from_raw_mode(mode))
}

/// Does something to a file of our own. If its mode is in the way, that is lifted meanwhile.
pub fn despite_mode<T>(file: impl AsFd, mut action: impl FnMut() -> Result<T>) -> Result<T> {
    match action() {
        Err(Errno::ACCESS) => {}
        result => return result,
    }
    let mode = fstat(&file)?.st_mode;
    set_mode(&file, mode | 0o700).map_err(|_| Errno::ACCESS)?;
    let result = action();
    set_mode(&file, mode).and(result)
}

/// One name of a folder.
#[derive(Clone)]
pub struct Name {
    pub name: Vec<u8>,
    pub inode: u64,
    /// It may be unknown.
    pub kind: FileType,
}

/// All of a folder's names but `.` and `..`.
pub fn names(folder: impl AsFd) -> Result<Vec<Name>> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut names = Vec::new();
    for entry in Dir::new(openat(folder, c".", flags, Mode::empty())?)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push(Name {
                name: name.into(),
                inode: entry.ino(),
                kind: entry.file_type(),
            });
        }
    }
    Ok(names)
}

/// Is given a folder, an entry's name and status, and its path. Says whether to go into it.
pub type Visitor<'a> = dyn FnMut(BorrowedFd, &[u8], &Stat, &[u8]) -> Result<bool> + 'a;

/// Visits all that is below a folder of our own. Gives `ELOOP` past [`MAX_DEPTH`].
pub fn walk(folder: BorrowedFd, visit: &mut Visitor) -> Result<()> {
    walk_from(folder, &mut Vec::new(), 0, visit)
}

fn walk_from(
    folder: BorrowedFd,
    path: &mut Vec<u8>,
    depth: usize,
    visit: &mut Visitor,
) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Errno::LOOP);
    }
    let len = path.len();
    for Name { name, .. } in despite_mode(folder, || names(folder))? {
        let Some(status) = despite_mode(folder, || status(folder, &name))? else {
            continue;
        };
        path.truncate(len);
        path.extend(b"/".iter().chain(&name));
        if visit(folder, &name, &status, path)? && is_dir(&status) {
            match despite_mode(folder, || open_folder(folder, &name)) {
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                below => walk_from(below?.as_fd(), path, depth + 1, visit)?,
            }
        }
    }
    Ok(())
}

/// Removes all that is in a folder, at any depth. It does not descend: it lifts each folder that
/// is not empty to the top, where its turn comes.
pub fn empty(top: impl AsFd) -> Result<()> {
    let mut again = true;
    while std::mem::take(&mut again) {
        for Name { name, .. } in names(&top)? {
            if remove_entry(&top, &name)? {
                continue;
            }
            again = true;
            let folder = open_folder(&top, &name)?;
            for Name { name, .. } in names(&folder)? {
                if !remove_entry(&folder, &name)? {
                    renameat(
                        &folder,
                        &name,
                        &top,
                        format!("lifted-{:x}", fastrand::u128(..)),
                    )?;
                }
            }
        }
    }
    Ok(())
}

/// Removes an entry with all that is below it.
pub fn remove(folder: impl AsFd, name: &[u8]) -> Result<()> {
    if !remove_entry(&folder, name)? {
        empty(open_folder(&folder, name)?)?;
        unlinkat(folder, name, AtFlags::REMOVEDIR)?;
    }
    Ok(())
}

/// Removes an entry. A folder that is not empty is made ours to change instead.
fn remove_entry(folder: impl AsFd, name: &[u8]) -> Result<bool> {
    let removed = match unlinkat(&folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => unlinkat(&folder, name, AtFlags::REMOVEDIR),
        result => result,
    };
    match removed {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => {
            set_mode(open_folder(folder, name)?, 0o700).map(|()| false)
        }
        Err(error) => Err(error),
    }
}
