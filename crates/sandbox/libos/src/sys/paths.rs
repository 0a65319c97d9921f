//! Calls that take a path. Unless the sandbox can look it up itself, the delegate does, and applies
//! the policy.

use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::mem::offset_of;

use limen_protocol::call::{CWD, NO_HANDLE};
use limen_protocol::request::{self, Op, OtherHandle, PathRequest};
use linux_raw_sys::general::*;

use crate::direct::{cwd, paths as direct};
use crate::files::file::{File, Handle};
use crate::files::table::{self, Reservation};
use crate::link::{self, Slot};
use crate::{Errno, Result, platform, procfs, user};

/// A path and where it starts; or, with no path, an open file.
pub struct PathRef {
    start: Option<Rc<File>>,
    path: Vec<u8>,
    /// `AT_SYMLINK_NOFOLLOW`, or 0.
    pub follow: u32,
    /// Set if the path stands in for something in /proc that we serve.
    node: Option<procfs::Node>,
    /// The delegate has sent us here from another path.
    is_redirected: bool,
}

/// Splits a path that goes through one of our descriptors, which only we know.
pub fn through_descriptor(path: &[u8]) -> Option<(i32, &[u8])> {
    let standard = [&b"/dev/stdin"[..], b"/dev/stdout", b"/dev/stderr"];
    if let Some(fd) = standard.iter().position(|&name| name == path) {
        return Some((fd as i32, &[]));
    }
    let rest = path.strip_prefix(b"/dev/fd/").or_else(|| {
        let rest = path.strip_prefix(b"/proc/")?;
        let own = format!("{}/fd/", link::pid());
        let names = [&b"self/fd/"[..], b"thread-self/fd/", own.as_bytes()];
        names.iter().find_map(|name| rest.strip_prefix(*name))
    })?;
    let (number, rest) = rest.split_at(rest.iter().take_while(|it| it.is_ascii_digit()).count());
    let rest = match rest.iter().take_while(|&&byte| byte == b'/').count() {
        0 if !rest.is_empty() => return None,
        slashes if slashes > 0 && slashes == rest.len() => b".",
        slashes => &rest[slashes..],
    };
    Some((core::str::from_utf8(number).ok()?.parse().ok()?, rest))
}

impl PathRef {
    /// An open file, `O_PATH` or not.
    #[inline]
    pub fn of(fd: i32) -> Result<Self> {
        Ok(Self {
            start: Some(table::get(fd)?),
            path: Vec::new(),
            follow: 0,
            node: None,
            is_redirected: false,
        })
    }

    /// A file that is really open.
    pub fn opened(fd: i32) -> Result<Self> {
        if table::get(fd)?.flags.get() & O_PATH != 0 {
            return Err(Errno::EBADF);
        }
        Self::of(fd)
    }

    pub fn named(dir: i32, mut path: Vec<u8>, follows: bool) -> Result<Self> {
        let mut start = match path.first() {
            None => return Err(Errno::ENOENT),
            Some(&first) if first == b'/' || dir == AT_FDCWD => None,
            Some(_) => Some(table::get(dir)?),
        };
        if let Some(served) = platform::served_path(dir, &path)? {
            (start, path) = (Some(served), Vec::new());
        }
        if let Some(folder) = start.as_ref().and_then(procfs::folder_path) {
            (start, path) = (None, [folder.as_bytes(), b"/", &path].concat());
        }
        let mut node = None;
        if !platform::view::shows_command_line() {
            if let Some((fd, rest)) = through_descriptor(&path) {
                (start, path) = (
                    Some(table::get(fd).map_err(|_| Errno::ENOENT)?),
                    rest.into(),
                );
            }
        } else if procfs::concerns(&path) {
            match procfs::locate(path, follows)? {
                procfs::Place::Path(on_host, found) => (path, node) = (on_host, found),
                procfs::Place::Descriptor(fd, rest) => {
                    (start, path) = (Some(table::get(fd)?), rest)
                }
            }
        }
        let (start, path) = platform::view::redirect(start, path, follows)?;
        let follow = if follows { 0 } else { AT_SYMLINK_NOFOLLOW };
        Ok(Self {
            start,
            path,
            follow,
            node,
            is_redirected: false,
        })
    }

    /// After `EREMOTE`: where the delegate has found that the path leads in /proc.
    #[cold]
    fn redirected(&self, slot: &Slot) -> Result<Self> {
        let mut path = slot.get(PATH_MAX as usize);
        path.truncate(path.iter().position(|&byte| byte == 0).unwrap_or(0));
        // An enclave's host could send any path to the program's own secrets.
        if !platform::SHARES_MEMORY {
            return Err(Errno::EACCES);
        }
        if self.is_redirected {
            return Err(Errno::ELOOP);
        }
        Ok(Self {
            is_redirected: true,
            ..Self::named(AT_FDCWD, path, self.follow == 0)?
        })
    }

    /// A name in a folder, or in the working directory, taken as it is.
    pub fn within(start: Option<Rc<File>>, name: &[u8]) -> Self {
        Self {
            start,
            path: name.into(),
            follow: 0,
            node: None,
            is_redirected: false,
        }
    }

    /// From a call's arguments. The flags are `AT_EMPTY_PATH` and `AT_SYMLINK_NOFOLLOW`.
    #[inline]
    pub fn at(dir: i32, path: usize, flags: u32) -> Result<Self> {
        if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
            return Err(Errno::EINVAL);
        }
        if flags & AT_EMPTY_PATH != 0 && (path == 0 || user::read::<u8>(path)? == 0) {
            return if dir == AT_FDCWD {
                Self::named(dir, b".".to_vec(), true)
            } else {
                Self::of(dir)
            };
        }
        Self::named(dir, user::path(path)?, flags & AT_SYMLINK_NOFOLLOW == 0)
    }

    /// A name to make or remove, which one of our descriptors cannot be.
    fn entry(dir: i32, path: usize) -> Result<Self> {
        Some(Self::at(dir, path, 0)?)
            .filter(|it| !it.path.is_empty())
            .ok_or(Errno::EPERM)
    }

    /// Where it starts, and the path from there.
    #[inline]
    pub fn parts(&self) -> direct::Path<'_> {
        (self.start.as_ref(), &self.path)
    }

    #[inline]
    fn handle(&self) -> u32 {
        self.start.as_ref().map_or(CWD, |file| file.handle)
    }

    /// Where in a request's buffer its path ends.
    pub fn path_len(&self) -> usize {
        self.path.len()
    }

    /// Makes a request about it, in a slot whose buffer the caller fills or reads.
    #[inline]
    pub fn call_in<R: PathRequest>(&self, slot: &mut Slot, request: R) -> Result<R::Reply> {
        match slot.call_at(self.handle(), &self.path, request) {
            Err(Errno::EREMOTE) if !matches!(R::OP, Op::Open | Op::Readlink) => {
                let place = self.redirected(slot)?;
                place.call_in(slot, request)
            }
            outcome => outcome,
        }
    }

    /// Makes a request about it that gives nothing.
    pub fn call(&self, request: impl PathRequest<Reply = ()>) -> Result {
        self.call_in(&mut Slot::take(), request).map(|()| 0)
    }

    /// Makes a request that gives a `T` for the program.
    #[inline]
    fn fetch<T, R: PathRequest>(&self, request: R, to: usize) -> Result {
        let mut slot = Slot::take();
        self.call_in(&mut slot, request)?;
        user::deliver(slot.bytes(0, size_of::<T>()), to)?;
        drop(slot);
        match (R::OP, self.node.as_ref().and_then(procfs::Node::counts)) {
            (Op::Stat, Some([links, size])) => {
                user::write(to + offset_of!(stat, st_nlink), links)?;
                user::write(to + offset_of!(stat, st_size), size)?;
            }
            (Op::Statx, Some([links, size])) => {
                user::write(to + offset_of!(statx, stx_nlink), links as u32)?;
                user::write(to + offset_of!(statx, stx_size), size)?;
            }
            _ => {}
        }
        Ok(0)
    }

    /// As [`call`](Self::call), with a text after the path.
    pub fn call_with(&self, text: &[u8], request: impl PathRequest<Reply = ()>) -> Result {
        let mut slot = Slot::take();
        slot.put(self.path.len(), text);
        self.call_in(&mut slot, request).map(|()| 0)
    }

    #[inline]
    fn stat(&self, to: usize) -> Result {
        match direct::stat(self.parts(), self.follow) {
            Some(status) => user::write(to, status?).map(|()| 0),
            None => self.fetch::<stat, _>(request::Stat { at: self.follow }, to),
        }
    }

    pub fn open(&self, flags: u32, mode: u32) -> Result<Rc<File>> {
        if let Some(node) = &self.node {
            return node.open(flags, |flags| self.open_on_host(flags, 0));
        }
        let opened = direct::open(self.parts(), flags, mode);
        let on_host = || {
            let delegated = || {
                self.open_on_host(flags, mode)
                    .inspect(|it| direct::note_origin(self.parts(), it))
            };
            opened.unwrap_or_else(delegated)
        };
        platform::open(self.start.as_ref(), &self.path, flags, on_host)
    }

    pub fn open_on_host(&self, flags: u32, mode: u32) -> Result<Rc<File>> {
        let (handle, mut slot) = (Handle::take()?, Slot::take().interruptible(true));
        let new = handle.as_new();
        let opened = self.call_in(&mut slot, request::Open { new, flags, mode });
        if matches!(opened, Err(Errno::EREMOTE)) {
            let place = self.redirected(&slot)?;
            drop(slot);
            return place.open(flags, mode);
        }
        let file = File::new(handle, opened?, if flags & O_PATH == 0 { flags } else { 0 });
        drop(slot);
        super::terminals::note_opened(&file, flags);
        Ok(file)
    }

    fn link_text(&self, room: usize) -> Result<Vec<u8>> {
        if let Some(node) = &self.node {
            return node.link_text();
        }
        let mut slot = Slot::take();
        match self.call_in(&mut slot, request::Readlink { room }) {
            Err(Errno::EREMOTE) => {
                let place = self.redirected(&slot)?;
                drop(slot);
                place.link_text(room)
            }
            len => Ok(slot.get(len?)),
        }
    }
}

pub fn open(dir: i32, path: usize, flags: u32, mode: u32) -> Result {
    let follow = if flags & O_NOFOLLOW == 0 {
        0
    } else {
        AT_SYMLINK_NOFOLLOW
    };
    let place = PathRef::at(dir, path, follow)?;
    let fd = Reservation::lowest()?;
    Ok(fd.open(place.open(flags, mode & 0o7777)?, flags & O_CLOEXEC != 0))
}

#[inline]
pub fn fstat(fd: i32, to: usize) -> Result {
    PathRef::of(fd)?.stat(to)
}

#[inline]
pub fn stat(dir: i32, path: usize, to: usize, flags: u32) -> Result {
    let place = PathRef::at(dir, path, flags & !(AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE))?;
    place.stat(to)
}

pub fn statx(dir: i32, path: usize, flags: u32, mask: u32, to: usize) -> Result {
    let place = PathRef::at(dir, path, flags & !(AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE))?;
    let at = place.follow | flags & AT_STATX_SYNC_TYPE;
    match direct::statx(place.parts(), at, mask) {
        Some(status) => user::copy(
            to,
            core::ptr::from_ref(&status?) as usize,
            size_of::<statx>(),
        )
        .map(|()| 0),
        None => place.fetch::<statx, _>(request::Statx { at, mask }, to),
    }
}

pub fn statfs(place: PathRef, to: usize) -> Result {
    place.fetch::<statfs, _>(request::Statfs {}, to)
}

pub fn access(dir: i32, path: usize, mode: u32, flags: u32) -> Result {
    let place = PathRef::at(dir, path, flags & !AT_EACCESS)?;
    let at = place.follow | flags & AT_EACCESS;
    direct::access(place.parts(), mode, at)
        .unwrap_or_else(|| place.call(request::Access { at, mode }))
}

/// As [`access`] with `AT_EACCESS`, for an open file.
pub fn check_access(file: &Rc<File>, mode: u32) -> Result {
    let (known, at) = (
        direct::access((Some(file), b""), mode, AT_EACCESS),
        AT_EACCESS,
    );
    known.unwrap_or_else(|| file.call(request::Access { at, mode }).map(|()| 0))
}

pub fn readlink(dir: i32, path: usize, to: usize, len: i32) -> Result {
    let len = usize::try_from(len)
        .ok()
        .filter(|&len| len > 0)
        .ok_or(Errno::EINVAL)?;
    let empty = if dir == AT_FDCWD { 0 } else { AT_EMPTY_PATH };
    let place = PathRef::at(dir, path, empty | AT_SYMLINK_NOFOLLOW)?;
    let direct = || direct::readlink(place.parts(), to, len);
    if let Some(done) = place.node.is_none().then(direct).flatten() {
        return done;
    }
    let text = place.link_text(len.min(PATH_MAX as usize))?;
    let len = len.min(text.len());
    user::write_all(to, &text[..len]).map(|()| len)
}

pub fn mkdir(dir: i32, path: usize, mode: u16) -> Result {
    let (place, mode) = (PathRef::entry(dir, path)?, mode.into());
    direct::mkdir(place.parts(), mode).unwrap_or_else(|| place.call(request::Mkdir { mode }))
}

pub fn mknod(dir: i32, path: usize, mode: u16) -> Result {
    PathRef::entry(dir, path)?.call(request::Mknod { mode: mode.into() })
}

pub fn unlink(dir: i32, path: usize, flags: u32) -> Result {
    if flags & !AT_REMOVEDIR != 0 {
        return Err(Errno::EINVAL);
    }
    let place = PathRef::entry(dir, path)?;
    direct::unlink(place.parts(), flags)
        .unwrap_or_else(|| place.call(request::Unlink { at: flags }))
}

pub fn rename(from: i32, old: usize, to: i32, new: usize, flags: u32) -> Result {
    if flags & RENAME_EXCHANGE != 0 && flags != RENAME_EXCHANGE {
        return Err(Errno::EINVAL);
    }
    let (old, new) = (PathRef::entry(from, old)?, PathRef::entry(to, new)?);
    let (to_len, to_dir) = (new.path.len(), OtherHandle(new.handle()));
    old.call_with(
        &new.path,
        request::Rename {
            to_len,
            to_dir,
            flags,
        },
    )
}

pub fn link(from: i32, old: usize, to: i32, new: usize, flags: u32) -> Result {
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_FOLLOW) != 0 {
        return Err(Errno::EINVAL);
    }
    let (old, new) = (
        PathRef::at(from, old, flags & AT_EMPTY_PATH)?,
        PathRef::entry(to, new)?,
    );
    let (to_len, to_dir) = (new.path.len(), OtherHandle(new.handle()));
    let at = flags & AT_SYMLINK_FOLLOW;
    old.call_with(&new.path, request::Link { to_len, to_dir, at })
}

pub fn symlink(text: usize, dir: i32, path: usize) -> Result {
    let text = Some(user::path(text)?)
        .filter(|text| !text.is_empty())
        .ok_or(Errno::ENOENT)?;
    let text_len = text.len();
    PathRef::entry(dir, path)?.call_with(&text, request::Symlink { text_len })
}

pub fn chmod(place: PathRef, mode: u16) -> Result {
    let (at, mode) = (place.follow, mode.into());
    place.call(request::Chmod { at, mode })
}

pub fn chown(place: PathRef, uid: u32, gid: u32) -> Result {
    if direct::has_owner(place.parts(), [uid, gid]) {
        return Ok(0);
    }
    let at = place.follow;
    place.call(request::Chown { at, uid, gid })
}

fn set_times(dir: i32, path: usize, flags: u32, times: Option<[[i64; 2]; 2]>) -> Result {
    let place = if path == 0 && dir != AT_FDCWD {
        PathRef::opened(dir)?
    } else {
        PathRef::at(dir, path, flags)?
    };
    let [[atime, atime_nsec], [mtime, mtime_nsec]] = times.unwrap_or([[0, UTIME_NOW.into()]; 2]);
    place.call(request::Utimens {
        at: place.follow,
        atime,
        atime_nsec,
        mtime,
        mtime_nsec,
    })
}

pub fn utimensat(dir: i32, path: usize, times: usize, flags: u32) -> Result {
    set_times(dir, path, flags, user::read_optional(times)?)
}

pub fn utimes(dir: i32, path: usize, times: usize) -> Result {
    let times: Option<[[i64; 2]; 2]> = user::read_optional(times)?;
    if times
        .iter()
        .flatten()
        .any(|time| !(0..1_000_000).contains(&time[1]))
    {
        return Err(Errno::EINVAL);
    }
    set_times(
        dir,
        path,
        0,
        times.map(|both| both.map(|[seconds, micro]| [seconds, micro * 1000])),
    )
}

pub fn utime(path: usize, times: usize) -> Result {
    let times: Option<[i64; 2]> = user::read_optional(times)?;
    set_times(
        AT_FDCWD,
        path,
        0,
        times.map(|both| both.map(|seconds| [seconds, 0])),
    )
}

pub fn truncate(path: usize, len: u64) -> Result {
    PathRef::at(AT_FDCWD, path, 0)?.call(request::Truncate { len })
}

pub fn chdir(path: usize) -> Result {
    let place = PathRef::at(AT_FDCWD, path, 0)?;
    if place
        .node
        .as_ref()
        .is_some_and(|node| !node.can_be_entered())
    {
        return Err(Errno::EACCES);
    }
    cwd::change(&place)
}

pub fn getcwd(to: usize, size: usize) -> Result {
    let ask = || {
        let mut slot = Slot::take();
        slot.call(NO_HANDLE, request::Getcwd {})
            .map(|len| slot.get(len))
    };
    let mut path = cwd::path().map_or_else(ask, Ok)?;
    path.push(0);
    if path.len() > size {
        return Err(Errno::ERANGE);
    }
    user::write_all(to, &path).map(|()| path.len())
}
