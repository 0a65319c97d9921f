//! Copying one file from a layer to the other.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, SeekFrom, Stat, Timespec, Timestamps, Uid, chownat,
    mknodat, openat, readlinkat, seek, symlinkat, utimensat,
};
use rustix::io::{Errno, Result};

use super::xattrs;
use crate::dirs::{self, errno, kind, proc_fd_path};

/// The bits of a file's mode that a copy has: all but set-user-ID and set-group-ID.
pub const FILE_MODE: u32 = 0o1777;

/// Makes `name` in `folder` a copy of a regular file, a link or a FIFO, with its attributes.
/// Without `has_data` a regular file's copy is empty. Any other kind gives `EXDEV`.
pub fn file(
    source: BorrowedFd,
    status: &Stat,
    folder: BorrowedFd,
    name: &[u8],
    has_data: bool,
) -> Result<OwnedFd> {
    let private = Mode::RUSR | Mode::WUSR;
    let copy = match kind(status) {
        FileType::RegularFile => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let copy = File::from(openat(folder, name, flags, private)?);
            if has_data {
                data(&dirs::reopen(source)?.into(), &copy).map_err(errno)?;
            }
            xattrs::copy(source, &copy)?;
            copy.into()
        }
        FileType::Symlink => {
            symlinkat(readlinkat(source, c"", Vec::new())?, folder, name)?;
            dirs::open_beneath(folder, name, OFlags::empty())?
        }
        FileType::Fifo => {
            mknodat(folder, name, FileType::Fifo, private, 0)?;
            dirs::open_beneath(folder, name, OFlags::empty())?
        }
        _ => return Err(Errno::XDEV),
    };
    if kind(status) != FileType::Symlink {
        dirs::set_mode(&copy, status.st_mode & FILE_MODE)?;
    }
    times(status, &copy)?;
    Ok(copy)
}

/// Holes stay holes.
fn data(mut from: &File, mut to: &File) -> io::Result<()> {
    let (len, mut end) = (from.metadata()?.len(), 0);
    while end < len {
        let start = match seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    to.set_len(len)
}

pub fn times(status: &Stat, to: impl AsFd) -> Result<()> {
    let time = |tv_sec, nanoseconds: u64| Timespec {
        tv_sec,
        tv_nsec: nanoseconds as i64,
    };
    let times = Timestamps {
        last_access: time(status.st_atime, status.st_atime_nsec),
        last_modification: time(status.st_mtime, status.st_mtime_nsec),
    };
    utimensat(rustix::fs::CWD, proc_fd_path(&to), &times, AtFlags::empty())
}

/// Gives a file the owner and the group of another, as far as the caller may.
pub fn owner(status: &Stat, to: impl AsFd) {
    let (user, group) = (Uid::from_raw(status.st_uid), Gid::from_raw(status.st_gid));
    if chownat(&to, c"", Some(user), Some(group), AtFlags::EMPTY_PATH).is_err() {
        _ = chownat(&to, c"", None, Some(group), AtFlags::EMPTY_PATH);
    }
}
