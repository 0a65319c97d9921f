//! `openat2`. We resolve the path name by name, from one open folder to the next. So a name that
//! is swapped meanwhile leads nowhere new, and the policy judges each step as it would any other.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::mem::offset_of;

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::read_extensible;
use crate::files::file::File;
use crate::files::table::{self, Reservation};
use crate::{Errno, Result, user};

const MAX_LINKS: usize = 40;
const SCOPED: u32 = RESOLVE_BENEATH | RESOLVE_IN_ROOT;
const RESTRICTIONS: u32 = SCOPED | RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS | RESOLVE_NO_SYMLINKS;
const WITH_PATH: u32 = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
/// `O_ACCMODE`, and every bit from `O_CREAT` to `__O_TMPFILE`.
const FLAGS: u32 = O_ACCMODE | (2 * __O_TMPFILE - O_CREAT);
const FOLDER: u32 = O_PATH | O_DIRECTORY | O_NOFOLLOW;

struct Walk {
    resolve: u32,
    /// The way down so far. `..` goes back along it.
    folders: Vec<Rc<File>>,
    /// The names still to come, the next one last.
    names: Vec<Vec<u8>>,
}

/// Makes a call whose first arguments are a folder, or the working directory, and a name.
fn call_at(call: Sysno, folder: Option<&Rc<File>>, name: &[u8], rest: [usize; 3]) -> Result {
    let lend = |folder: &Rc<File>| Reservation::lowest().map(|fd| fd.open(folder.clone(), true));
    let (fd, name) = (folder.map(lend).transpose()?, [name, b"\0"].concat());
    let (dir, [first, second, third]) = (fd.unwrap_or(AT_FDCWD as usize), rest);
    let result = super::call(call, &[dir, name.as_ptr() as usize, first, second, third]);
    let _ = fd.map(|fd| table::remove(fd as i32));
    result
}

fn open_at(folder: Option<&Rc<File>>, name: &[u8], flags: u32, mode: u32) -> Result<Rc<File>> {
    let rest = [(flags | O_CLOEXEC) as usize, mode as usize, 0];
    table::remove(call_at(Sysno::openat, folder, name, rest)? as i32)
}

impl Walk {
    fn has(&self, flags: u32) -> bool {
        self.resolve & flags != 0
    }

    /// The device and the mount of a name in the present folder.
    fn mount_of(&self, name: &[u8]) -> Result<[u64; 2]> {
        let mut words = [0u64; size_of::<statx>() / 8];
        let (flags, mask) = (AT_SYMLINK_NOFOLLOW as usize, STATX_MNT_ID as usize);
        let rest = [flags, mask, words.as_mut_ptr() as usize];
        call_at(Sysno::statx, self.folders.last(), name, rest)?;
        let offsets = [
            offset_of!(statx, stx_dev_major),
            offset_of!(statx, stx_mnt_id),
        ];
        Ok(offsets.map(|offset| words[offset / 8]))
    }

    /// Opens without following a link, and on the same mount if that is asked.
    fn open(&self, name: &[u8], flags: u32, mode: u32) -> Result<Rc<File>> {
        if self.has(RESOLVE_NO_XDEV) {
            let present = self.mount_of(b".")?;
            if self.mount_of(name).is_ok_and(|next| next != present) {
                return Err(Errno::EXDEV);
            }
        }
        open_at(self.folders.last(), name, flags | O_NOFOLLOW, mode)
    }

    /// Puts a path, or a link's text, before the names still to come.
    fn take(&mut self, path: &[u8]) -> Result<()> {
        if path.starts_with(b"/") {
            if self.has(RESOLVE_BENEATH) {
                return Err(Errno::EXDEV);
            }
            if self.has(RESOLVE_IN_ROOT) {
                self.folders.truncate(1);
            } else if self.folders.is_empty() {
                self.folders.push(open_at(None, b"/", FOLDER, 0)?);
            } else {
                self.folders = [self.open(b"/", FOLDER, 0)?].into();
            }
        }
        if path.ends_with(b"/") {
            self.names.push(b".".into());
        }
        let names = path.rsplit(|&byte| byte == b'/');
        self.names
            .extend(names.filter(|name| !name.is_empty()).map(Vec::from));
        Ok(())
    }

    fn go_up(&mut self) -> Result<()> {
        if self.folders.len() > 1 {
            self.folders.pop();
        } else if self.has(RESOLVE_BENEATH) {
            return Err(Errno::EXDEV);
        } else if !self.has(RESOLVE_IN_ROOT) {
            self.folders = [self.open(b"..", FOLDER, 0)?].into();
        }
        Ok(())
    }

    /// The text of the link with this name, if it is one and may be followed.
    fn link(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut text = alloc::vec![0u8; PATH_MAX as usize];
        let rest = [text.as_mut_ptr() as usize, text.len(), 0];
        let Ok(len) = call_at(Sysno::readlinkat, self.folders.last(), name, rest) else {
            return Ok(None);
        };
        text.truncate(len);
        // In /proc, a link that names anything but a neighbour stands for an open file.
        let is_in_proc = || {
            self.mount_of(b".")
                .is_ok_and(|it| self.mount_of(b"/proc/self/") == Ok(it))
        };
        let is_magic = (text.starts_with(b"/") || text.contains(&b':')) && is_in_proc();
        if self.has(RESOLVE_NO_SYMLINKS) || (is_magic && self.has(RESOLVE_NO_MAGICLINKS)) {
            return Err(Errno::ELOOP);
        }
        if is_magic {
            Err(Errno::EXDEV)
        } else {
            Ok(Some(text))
        }
    }

    fn finish(mut self, flags: u32, mode: u32) -> Result<Rc<File>> {
        let follows = flags & O_NOFOLLOW == 0 && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL;
        let mut links = 0;
        loop {
            let name = self.names.pop().unwrap_or(b".".into());
            let is_last = self.names.is_empty();
            if name == b".." {
                self.go_up()?;
                continue;
            }
            let text = (follows || !is_last).then(|| self.link(&name));
            if let Some(text) = text.transpose()?.flatten() {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::ELOOP);
                }
                self.take(&text)?;
            } else if is_last {
                let file = self.open(&name, flags, mode)?;
                file.flags.set(file.flags.get() & (flags | !O_NOFOLLOW));
                return Ok(file);
            } else if name != b"." {
                self.folders.push(self.open(&name, FOLDER, 0)?);
            }
        }
    }
}

pub fn openat2(dir: i32, path: usize, how: usize, size: usize) -> Result {
    if size < size_of::<open_how>() {
        return Err(Errno::EINVAL);
    }
    let words: [u64; 3] = read_extensible(how, size)?;
    let [flags, mode, resolve] = words.map(|word| u32::try_from(word).unwrap_or(u32::MAX));
    let modes = if flags & (O_CREAT | __O_TMPFILE) != 0 {
        0o7777
    } else {
        0
    };
    let known = if flags & O_PATH != 0 {
        WITH_PATH
    } else {
        FLAGS
    };
    let unknown = (flags & !known) | (mode & !modes) | (resolve & !(RESTRICTIONS | RESOLVE_CACHED));
    if unknown != 0 || resolve & SCOPED == SCOPED {
        return Err(Errno::EINVAL);
    }
    // The caller must be ready to try again without this flag.
    if resolve & RESOLVE_CACHED != 0 {
        return Err(Errno::EAGAIN);
    }
    if resolve == 0 {
        return super::call(
            Sysno::openat,
            &[dir as usize, path, flags as usize, mode as usize],
        );
    }
    let path = Some(user::path(path)?).filter(|path| !path.is_empty());
    let (path, fd) = (path.ok_or(Errno::ENOENT)?, Reservation::lowest()?);
    let start = match dir {
        _ if path[0] == b'/' && resolve & RESOLVE_IN_ROOT == 0 => None,
        AT_FDCWD => Some(open_at(None, b".", FOLDER, 0)?),
        _ => Some(table::get(dir)?),
    };
    let (folders, names) = (start.into_iter().collect(), Vec::new());
    let mut walk = Walk {
        resolve,
        folders,
        names,
    };
    walk.take(&path)?;
    Ok(fd.open(walk.finish(flags, mode)?, flags & O_CLOEXEC != 0))
}
