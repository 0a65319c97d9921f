//! Calls that examine a file or change its attributes, by path or by handle.

use std::ffi::CString;

use limen_protocol::call::{CWD, PATH_MAX};
use limen_protocol::size;
use rustix::fs::{AtFlags, FileType, Mode, chmodat, fstat};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::{Answer, Call, done};
use crate::fault::{Result, fail};
use crate::sys::{self, fd, input, lock, word};
use limen_policy::fs::file::proc_fd_path;
use limen_policy::fs::file::{Access, FileRef, Meta};
use limen_policy::view::View;
use limen_policy::view::walk::{Entry, Found, Last, defer_if_remote};

const EMPTY_PATH: u64 = word(libc::AT_EMPTY_PATH);

fn last(at: i32) -> Last {
    match at & libc::AT_SYMLINK_NOFOLLOW {
        0 => Last::Follow,
        _ => Last::Keep,
    }
}

impl Call<'_> {
    pub(super) fn view(&self) -> &View {
        &self.process.view
    }

    /// Whether a path call has a path, rather than acting on its handle.
    #[inline]
    pub(super) fn has_path(&self) -> bool {
        self.request.args[0] != 0
    }

    /// A private copy of a path or a link's text. `start` is below `PATH_MAX`.
    pub(super) fn text(&self, start: usize, len: u64) -> Result<Vec<u8>> {
        if size(len) >= PATH_MAX {
            return fail(Errno::NAMETOOLONG);
        }
        let text = self.copy(start, size(len));
        if text.contains(&0) {
            return fail(Errno::INVAL);
        }
        Ok(text)
    }

    pub(super) fn cwd(&self) -> FileRef {
        lock(&self.view().cwd).clone()
    }

    /// The request's handle, or the working directory.
    pub(super) fn origin(&self) -> Result<FileRef> {
        match self.request.handle {
            CWD => Ok(self.cwd()),
            _ => Ok(self.handle()?.file.clone()),
        }
    }

    /// Resolves a path. An absolute one needs no `origin`.
    pub(super) fn resolve(
        &self,
        origin: Result<FileRef>,
        path: &[u8],
        last: Last,
    ) -> Result<Entry> {
        let origin = match path.first() {
            None => return fail(Errno::NOENT),
            Some(b'/') => self.view().policy.start.clone(),
            Some(_) => origin?,
        };
        self.view().resolve(origin, path, last, self.patient)
    }

    /// Where the request's path ends.
    pub(super) fn entry(&self, last: Last) -> Result<Entry> {
        self.resolve(self.origin(), &self.text(0, self.request.args[0])?, last)
    }

    /// The file that a path call is about, if the program may know of it.
    pub(super) fn subject(&self, last: Last) -> Result<Found> {
        if !self.has_path() {
            let file = self.origin()?;
            defer_if_remote(&file, self.patient)?;
            return Ok(Found::new(file.clone(), Meta::of(file)?));
        }
        let entry = self.entry(last)?;
        let is_granted_socket = self.is_granted_socket(&entry);
        let found = entry.existing(self.view())?;
        if !is_granted_socket {
            self.view().need_visible(&found.file)?;
        }
        Ok(found)
    }

    pub(super) fn is_granted_socket(&self, entry: &Entry) -> bool {
        entry
            .found
            .as_ref()
            .is_some_and(|found| found.meta.kind == FileType::Socket)
            && self.view().policy.unix.names(&entry.folder, &entry.name)
    }

    /// The file whose attributes a path call changes.
    fn changeable(&self, at: i32) -> Result<Found> {
        let found = self.subject(last(at))?;
        if !self.view().policy.unix.is_own(&found.meta) {
            self.view().need(&found.file, Access::Write)?;
        }
        Ok(found)
    }

    #[inline]
    pub(super) fn stat(&self, at: i32) -> Result<Answer> {
        // The lines are with the other core, and can come over during the call.
        self.payload(0, size_of::<libc::stat>() as u64)
            .prefetch(true);
        let stat = |file: &FileRef| {
            // SAFETY: the structure fits the buffer.
            unsafe { sys::call(libc::SYS_fstat, [fd(file), self.out()]) }
        };
        match &self.handle {
            Some(handle) if !self.has_path() => {
                defer_if_remote(&handle.file, self.patient)?;
                stat(&handle.file)?
            }
            _ => stat(&self.subject(last(at))?.file)?,
        };
        done()
    }

    pub(super) fn statx(&self, at: i32, mask: u64) -> Result<Answer> {
        let file = self.subject(last(at))?.file;
        let flags = EMPTY_PATH | word(at & libc::AT_STATX_SYNC_TYPE);
        // SAFETY: the path is a C string, and the structure fits the buffer.
        unsafe {
            sys::call(
                libc::SYS_statx,
                [fd(&file), input(c""), flags, mask, self.out()],
            )
        }?;
        done()
    }

    pub(super) fn statfs(&self) -> Result<Answer> {
        let file = self.subject(Last::Follow)?.file;
        // SAFETY: the structure fits the buffer.
        unsafe { sys::call(libc::SYS_fstatfs, [fd(&file), self.out()]) }?;
        done()
    }

    pub(super) fn access(&self, at: i32, mode: i32) -> Result<Answer> {
        if mode & !(libc::R_OK | libc::W_OK | libc::X_OK) != 0 {
            return fail(Errno::INVAL);
        }
        let file = self.subject(last(at))?.file;
        // This is a question, so the answer comes without a hint.
        let is_strict = self.view().policy.recorder.is_none();
        let lacks = |bit, access| is_strict && mode & bit != 0 && file.access < access;
        if lacks(libc::R_OK, Access::Read) || lacks(libc::W_OK, Access::Device) {
            return fail(Errno::ACCESS);
        }
        let flags = EMPTY_PATH | word(at & libc::AT_EACCESS);
        // SAFETY: the path is a C string.
        unsafe {
            sys::call(
                libc::SYS_faccessat2,
                [fd(&file), input(c""), word(mode), flags],
            )
        }?;
        done()
    }

    pub(super) fn readlink(&self, room: u64) -> Result<Answer> {
        match self.subject(Last::Keep)? {
            link if link.meta.kind == FileType::Symlink => self.give(&link.link_text()?, room),
            _ if self.has_path() => fail(Errno::INVAL),
            _ => fail(Errno::NOENT),
        }
    }

    pub(super) fn path_of(&self, room: u64) -> Result<Answer> {
        self.give(&self.view().path_of(self.origin()?)?, room)
    }

    pub(super) fn getcwd(&self) -> Result<Answer> {
        let cwd = self.cwd();
        let path = self.view().path_of(&cwd)?;
        if path.ends_with(b" (deleted)") && fstat(&cwd)?.st_nlink == 0 {
            return fail(Errno::NOENT);
        }
        self.give(&path, PATH_MAX as u64 - 1)
    }

    pub(super) fn chdir(&self) -> Result<Answer> {
        let folder = self.subject(Last::Follow)?;
        if !folder.meta.is_dir() {
            return fail(Errno::NOTDIR);
        }
        // This needs the permission to search it, as `chdir` does.
        let (fd, _) = limen_policy::fs::file::open_path(&folder.file, b".")?;
        let fd = fd.into();
        *lock(&self.view().cwd) = FileRef { fd, ..folder.file };
        done()
    }

    pub(super) fn chmod(&self, at: i32, mode: Mode) -> Result<Answer> {
        let file = self.changeable(at)?;
        if file.meta.kind == FileType::Symlink {
            return fail(Errno::OPNOTSUPP);
        }
        chmodat(
            &self.view().descriptors,
            DecInt::from_fd(&file.file),
            mode,
            AtFlags::empty(),
        )?;
        done()
    }

    pub(super) fn chown(&self, at: i32, user: u64, group: u64) -> Result<Answer> {
        let file = self.changeable(at)?.file;
        // SAFETY: the path is a C string.
        unsafe {
            sys::call(
                libc::SYS_fchownat,
                [fd(&file), input(c""), user, group, EMPTY_PATH],
            )
        }?;
        done()
    }

    pub(super) fn utimens(&self, at: i32, times: [u64; 4]) -> Result<Answer> {
        let file = self.changeable(at)?.file;
        let name = DecInt::from_fd(&file);
        let args = [
            fd(&self.view().descriptors),
            input(name.as_c_str()),
            input(&times),
            0,
        ];
        // SAFETY: the path is a C string, and the four words are two `struct timespec`.
        unsafe { sys::call(libc::SYS_utimensat, args) }?;
        done()
    }

    pub(super) fn truncate(&self, len: u64) -> Result<Answer> {
        if !self.has_path() {
            self.mind(self.handle()?.slow)?;
            // SAFETY: it takes a number. The kernel checks that the handle is for writing.
            unsafe { self.numeric(libc::SYS_ftruncate, [len, 0, 0]) }?;
            return done();
        }
        let file = self.subject(Last::Follow)?.file;
        self.view().need(&file, Access::Device)?;
        // It waits for whoever has a lease on the file.
        self.mind(true)?;
        let path = CString::new(proc_fd_path(&file)).map_err(|_| Errno::INVAL)?;
        // SAFETY: the path is a C string.
        unsafe { sys::call(libc::SYS_truncate, [input(&*path), len]) }?;
        done()
    }
}
