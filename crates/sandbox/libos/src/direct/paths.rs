//! Calls that take a path. Each gives `None` if the delegate must be asked.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::reply::Kind;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::fd::{self, Fd};
use super::how::{self, EMPTY_PATH};
use super::lookup::{self, Below, Origin, Place, UNKNOWN};
use super::{cwd, opening, poller};
use crate::files::file::File;
use crate::{Errno, Result, lock, platform, user};

/// The major number of /dev/null and its kin.
const MEMORY_DEVICES: u32 = 1;
/// The most links in a row that lead from one grant to another.
const MAX_HOPS: usize = 4;

/// A folder or the working directory, and a path from there. With no path it is an open file.
pub type Path<'a> = (Option<&'a Rc<File>>, &'a [u8]);

#[inline]
fn known<T>(result: Result<T>) -> Option<Result<T>> {
    Some(result).filter(|it| it.as_ref().err() != Some(&UNKNOWN))
}

fn link_text(link: &Fd, to: usize, len: usize) -> Result {
    // SAFETY: it writes at most `len` bytes at `to`, which the caller owns or the program named.
    unsafe { super::call(Sysno::readlinkat, [link.raw(), EMPTY_PATH, to, len]) }
}

/// The text of the link at a place, if it is absolute. The kernel may not follow such a one, and
/// Debian's lead from /usr to /etc and back.
fn absolute_link(below: &Below) -> Result<Vec<u8>> {
    let (link, mut text) = (below.open(O_PATH | O_NOFOLLOW, 0)?, [0; 256]);
    let len = link_text(&link, text.as_mut_ptr() as usize, text.len()).map_err(|_| UNKNOWN)?;
    // Linux's `protected_symlinks` never applies to root's links, or to one's own.
    let owner = fd::status(link.raw(), 0, STATX_UID)?.stx_uid;
    let is_trusted = owner == 0 || owner == crate::sys::ids()[0][1];
    (is_trusted && len < text.len() && text[0] == b'/')
        .then(|| text[..len].into())
        .ok_or(UNKNOWN)
}

/// Does something at the place of a path, and again wherever an absolute link there leads.
#[inline]
fn at<T>(
    (start, path): Path<'_>,
    follows: bool,
    act: impl Fn(&Place) -> Result<T>,
) -> Option<Result<T>> {
    let mut place = lookup::find(start, path, follows);
    for _ in 0..MAX_HOPS {
        place = match place.map(|place| (act(&place), place)) {
            Ok((Err(UNKNOWN), Place::Below(below))) if follows => {
                lookup::find(None, &absolute_link(&below).ok()?, true)
            }
            Ok((result, _)) => return known(result),
            Err(errno) => return known(Err(errno)),
        };
    }
    None
}

/// Does something with a descriptor that is good for examining a file.
#[inline]
fn examine<T>(path: Path<'_>, follows: bool, act: impl Fn(&Fd) -> Result<T>) -> Option<Result<T>> {
    if let (Some(file), []) = path {
        return known(act(&file.local()?.fd));
    }
    at(path, follows, |place| examine_at(place, follows, &act))
}

#[inline]
fn examine_at<T>(place: &Place, follows: bool, act: impl Fn(&Fd) -> Result<T>) -> Result<T> {
    let flags = if follows { 0 } else { O_NOFOLLOW };
    match place {
        Place::Below(Below {
            found: Some(file), ..
        }) => act(file),
        Place::Below(below) => act(&below.open(O_PATH | flags, 0)?),
        // Closing a file that was really opened ends the process's locks on it.
        Place::Absolute(_, Some(_)) if super::io::has_locks() => Err(UNKNOWN),
        Place::Absolute(below, Some(_)) => act(&below.open(O_NONBLOCK, 0).map_err(|_| UNKNOWN)?),
        // All that can be learnt is that it is missing, as opening it might disturb it.
        Place::Absolute(below, None) => below.open(O_DIRECTORY, 0).and_then(|it| act(&it)),
        Place::Folder(_) | Place::Link(_) | Place::Layered(_) => Err(UNKNOWN),
    }
}

fn kind_of(status: statx) -> Result<Kind> {
    match u32::from(status.stx_mode) & S_IFMT {
        S_IFREG => Ok(Kind::File),
        S_IFIFO => Ok(Kind::Pollable),
        S_IFDIR => Ok(Kind::Plain),
        S_IFCHR if status.stx_rdev_major == MEMORY_DEVICES => Ok(Kind::Plain),
        _ => Err(UNKNOWN),
    }
}

fn open_below(below: &Below, flags: u32, mode: u32) -> Result<(Fd, Kind)> {
    const NEW: u32 = O_CREAT | O_EXCL;
    let classified = |fd: Fd| {
        fd::status(fd.raw(), 0, STATX_TYPE)
            .and_then(kind_of)
            .map(|kind| (fd, kind))
    };
    // Landlock's check takes longer with each folder above, so it is not worth making twice.
    if let Some(folder) = below
        .as_opened()
        .filter(|_| flags & (O_ACCMODE | O_PATH | O_CREAT) == 0)
    {
        return Ok((
            Fd::own(folder.control(F_DUPFD, 0).map_err(|_| UNKNOWN)?),
            Kind::Plain,
        ));
    }
    if flags & (O_DIRECTORY | O_PATH) != 0 {
        return Ok((below.open(flags, mode)?, Kind::Plain));
    }
    if flags & NEW == NEW {
        return Ok((below.open(flags, mode)?, Kind::File));
    }
    if !how::is_safe(flags) {
        // A missing file needs no delegate.
        let tried = match flags & O_CREAT {
            0 => below.open(O_PATH | flags & O_NOFOLLOW, 0).and(Err(UNKNOWN)),
            _ => below.open(flags | O_EXCL, mode),
        };
        return tried
            .map(|fd| (fd, Kind::File))
            .map_err(|it| if it == Errno::EEXIST { UNKNOWN } else { it });
    }
    if flags & O_NONBLOCK != 0 {
        return classified(below.open(flags, mode)?);
    }
    let arguments = below.arguments(flags, mode)?;
    // SAFETY: the kernel reads the path, which has its NUL, and an entry of the table.
    let opened = unsafe {
        match poller::is_alone_for_good() {
            true => super::wait(Sysno::openat2, arguments),
            // A FIFO would hold up the other threads until its peer comes. The delegate can wait.
            false => lock::unlocked(|| platform::host_call_briefly(Sysno::openat2, arguments)),
        }
    };
    classified(opened.map(Fd::own).map_err(|errno| below.judge(errno))?)
}

pub fn open(path: Path<'_>, flags: u32, mode: u32) -> Option<Result<Rc<File>>> {
    let is_exclusive = flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL;
    if path.1.is_empty() || (flags & O_CREAT != 0 && cwd::check_mode(mode).is_err()) {
        return None;
    }
    let _open = opening::Open::begin()?;
    at(path, flags & O_NOFOLLOW == 0 && !is_exclusive, |place| {
        let (fd, kind) = match place {
            Place::Below(below) => open_below(below, flags, mode)?,
            // Landlock has a rule for it, and it is a regular file or a harmless device.
            Place::Absolute(below, Some(kind)) if !is_exclusive => {
                // Truncating does nothing to a device.
                let idle = if *kind == Kind::Plain && !how::is_safe(flags) {
                    O_TRUNC
                } else {
                    0
                };
                let fd = below
                    .open(flags & !O_CREAT | idle, 0)
                    .map_err(|_| UNKNOWN)?;
                (fd, *kind)
            }
            Place::Absolute(below, None) if flags & O_CREAT == 0 => {
                let fd = below.open(O_DIRECTORY | flags & O_NONBLOCK, 0)?;
                (flags & (O_ACCMODE | O_TRUNC | O_PATH) == 0)
                    .then_some((fd, Kind::Plain))
                    .ok_or(UNKNOWN)?
            }
            _ => return Err(UNKNOWN),
        };
        let lasting = match flags & O_PATH {
            0 => flags & !(O_CREAT | O_EXCL | O_TRUNC | O_NOCTTY | O_CLOEXEC) | O_LARGEFILE,
            _ => flags & (O_PATH | O_DIRECTORY | O_NOFOLLOW),
        };
        File::direct(fd, kind, lasting)
    })
}

/// Notes where a folder is that the delegate has opened and kept.
pub fn note_origin((start, path): Path<'_>, file: &File) {
    if file.kind == Kind::Plain && file.local().is_none() && !path.is_empty() {
        Origin::of(start, path).map(|origin| file.origin.set(origin));
    }
}

/// `flags` has `AT_SYMLINK_NOFOLLOW` and `AT_STATX_SYNC_TYPE`.
#[inline]
pub fn statx(path: Path<'_>, flags: u32, mask: u32) -> Option<Result<statx>> {
    let follows = flags & AT_SYMLINK_NOFOLLOW == 0;
    let of_file = |file: &Fd| fd::status(file.raw(), flags & AT_STATX_SYNC_TYPE, mask);
    if path.1.is_empty() {
        return examine(path, follows, of_file);
    }
    at(path, follows, |place| match place {
        Place::Below(below) if below.found.is_none() => below.status(flags, mask),
        _ => examine_at(place, follows, of_file),
    })
}

/// Whether `fchown` would leave a file just as it is, time of change included. Under root, SQLite
/// gives each new journal the owner that it has.
pub fn has_owner((file, path): Path<'_>, ids: [u32; 2]) -> bool {
    let is_written = |it: &&Rc<File>| {
        path.is_empty() && it.kind == Kind::File && it.flags.get() & O_ACCMODE != O_RDONLY
    };
    let status = || {
        fd::status(
            file.filter(is_written)?.local()?.fd.raw(),
            0,
            STATX_BASIC_STATS,
        )
        .ok()
    };
    status().is_some_and(|it| {
        let changed = (it.stx_ctime.tv_sec as u64)
            .saturating_mul(1_000_000_000)
            .saturating_add(it.stx_ctime.tv_nsec.into());
        [it.stx_uid, it.stx_gid] == ids
            && it.stx_uid == crate::sys::ids()[0][1]
            && u32::from(it.stx_mode) & (S_ISUID | S_ISGID) == 0
            // Linux stamps files by this clock.
            && platform::clock(CLOCK_REALTIME_COARSE).is_ok_and(|now| changed >= now)
    })
}

/// The words of a `struct stat`.
type Stat = [u64; size_of::<stat>() / 8];

#[inline]
pub(super) fn to_stat(it: statx) -> Stat {
    let device =
        |major: u32, minor: u32| u64::from(minor & 0xff | (major << 8) | ((minor & !0xff) << 12));
    let [a, m, c] =
        [it.stx_atime, it.stx_mtime, it.stx_ctime].map(|it| [it.tv_sec as u64, it.tv_nsec.into()]);
    [
        device(it.stx_dev_major, it.stx_dev_minor),
        it.stx_ino,
        it.stx_nlink.into(),
        limen_protocol::join(it.stx_mode.into(), it.stx_uid),
        it.stx_gid.into(),
        device(it.stx_rdev_major, it.stx_rdev_minor),
        it.stx_size,
        it.stx_blksize.into(),
        it.stx_blocks,
        a[0],
        a[1],
        m[0],
        m[1],
        c[0],
        c[1],
        0,
        0,
        0,
    ]
}

#[inline]
pub fn stat(path: Path<'_>, flags: u32) -> Option<Result<Stat>> {
    Some(statx(path, flags, STATX_BASIC_STATS)?.map(to_stat))
}

/// A refusal is put to the delegate, which under root may do more than the sandbox.
pub(super) fn check_access(file: &Fd, mode: u32, flags: u32) -> Result {
    let arguments = [
        file.raw(),
        EMPTY_PATH,
        mode as usize,
        (flags | AT_EMPTY_PATH) as usize,
    ];
    // SAFETY: it reads an empty string.
    unsafe { super::call(Sysno::faccessat2, arguments) }.map_err(|_| UNKNOWN)
}

pub fn access(path: Path<'_>, mode: u32, flags: u32) -> Option<Result> {
    examine(path, flags & AT_SYMLINK_NOFOLLOW == 0, |file| match mode {
        F_OK if !path.1.is_empty() => Ok(0),
        // The kernel's answer ignores the policy, and a descriptor does not tell its grant.
        _ if mode & !(R_OK | X_OK) != 0 => Err(UNKNOWN),
        _ => check_access(file, mode, flags & AT_EACCESS),
    })
}

pub fn readlink(path: Path<'_>, to: usize, len: usize) -> Option<Result> {
    if path.1.is_empty() {
        return None;
    }
    at(path, false, |place| match place {
        Place::Below(below) => match link_text(&below.open(O_PATH | O_NOFOLLOW, 0)?, to, len) {
            // That is what an empty path gives for anything but a link.
            Err(Errno::ENOENT) => Err(Errno::EINVAL),
            result => result,
        },
        Place::Link(text) => {
            user::write_all(to, &text[..len.min(text.len())]).map(|()| len.min(text.len()))
        }
        Place::Folder(_) | Place::Layered(_) | Place::Absolute(_, Some(_)) => Err(Errno::EINVAL),
        Place::Absolute(below, None) => below.open(O_DIRECTORY, 0).and(Err(Errno::EINVAL)),
    })
}

/// `unlinkat` or `mkdirat`, which Landlock checks.
fn change((start, path): Path<'_>, call: Sysno, argument: u32) -> Result {
    let Place::Below(below) = lookup::find(start, path, false)? else {
        return Err(UNKNOWN);
    };
    let entry = below.into_entry()?;
    let arguments = [
        entry.folder(),
        entry.path().as_ptr() as usize,
        argument as usize,
    ];
    // SAFETY: it reads the name, which has its NUL.
    unsafe { super::call(call, arguments) }.map_err(|errno| entry.judge(errno))
}

pub fn unlink(path: Path<'_>, flags: u32) -> Option<Result> {
    known(change(path, Sysno::unlinkat, flags))
}

pub fn mkdir(path: Path<'_>, mode: u32) -> Option<Result> {
    known(cwd::check_mode(mode).and_then(|()| change(path, Sysno::mkdirat, mode)))
}
