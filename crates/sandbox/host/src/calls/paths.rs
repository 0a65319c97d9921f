//! Calls that examine a file or change its attributes, by path or by handle.

use std::ffi::CString;
use std::mem::offset_of;

use limen_protocol::call::{CWD, PATH_MAX};

use limen_protocol::request;
use rustix::fs::{AtFlags, FileType, chmodat, fstat, major, minor};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::{Call, permissions};
use crate::fault::{Result, fail};
use crate::sys::{self, fd, input, int, lock, word};
use limen_policy::fs::file::proc_fd_path;
use limen_policy::fs::file::{Access, FileRef, Meta, open_path};
use limen_policy::view::View;
use limen_policy::view::change::{Change, refuse_set_id};
use limen_policy::view::walk::{Entry, Found, Last, defer_if_remote};

const EMPTY_PATH: u64 = word(libc::AT_EMPTY_PATH);

/// The link count of an overlay's merged folder. It tells `find` not to count subfolders by it.
const UNKNOWN_LINKS: u32 = 1;

pub(super) fn last(at: u32) -> Last {
    match int(at.into()) & libc::AT_SYMLINK_NOFOLLOW {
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
        self.request.path_len() != 0
    }

    /// A private copy of a path or a link's text. `start` is below `PATH_MAX`.
    pub(super) fn text(&self, start: usize, len: usize) -> Result<Vec<u8>> {
        if len >= PATH_MAX {
            return fail(Errno::NAMETOOLONG);
        }
        let text = self.copy(start, len);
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
        self.unless_redirected(self.view().resolve(origin, path, last, self.on_worker)?)
    }

    /// Where the request's path ends.
    pub(super) fn entry(&self, last: Last) -> Result<Entry> {
        self.resolve(self.origin(), &self.text(0, self.request.path_len())?, last)
    }

    /// An overlay's folder as it is now, if it is still there.
    fn refreshed(&self, file: FileRef) -> FileRef {
        match file.position {
            Some(_) => self.view().current(file.clone(), true).unwrap_or(file),
            None => file,
        }
    }

    /// The file that a path call is about, if the program may know of it.
    pub(super) fn subject(&self, last: Last) -> Result<Found> {
        if !self.has_path() {
            let file = self.refreshed(self.origin()?);
            defer_if_remote(&file, self.on_worker)?;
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
    pub(super) fn changeable(&self, at: u32) -> Result<Found> {
        let found = self.subject(last(at))?;
        if self.view().policy.unix.is_own(&found.meta) && found.file.position.is_none() {
            return Ok(found);
        }
        self.view().writable(found, Change::Attributes)
    }

    #[inline]
    pub(super) fn stat(&self, request::Stat { at }: request::Stat) -> Result<()> {
        // The lines are with the other core, and can come over during the call.
        self.payload(0, size_of::<libc::stat>()).prefetch(true);
        let stat = |file: &FileRef| {
            // SAFETY: the structure fits the buffer.
            unsafe { sys::call(libc::SYS_fstat, [fd(file), self.out()]) }?;
            if let Some(lower) = self.view().lower_folder(file) {
                let fields = [lower.st_dev, lower.st_ino, UNKNOWN_LINKS.into()];
                self.buffer.write(
                    offset_of!(libc::stat, st_dev),
                    fields.map(u64::to_ne_bytes).as_flattened(),
                );
            }
            Ok::<_, Errno>(())
        };
        match &self.handle {
            Some(handle) if !self.has_path() && handle.file.position.is_none() => {
                defer_if_remote(&handle.file, self.on_worker)?;
                stat(&handle.file)?
            }
            _ => stat(&self.subject(last(at))?.file)?,
        };
        Ok(())
    }

    pub(super) fn statx(&self, request::Statx { at, mask }: request::Statx) -> Result<()> {
        let file = self.subject(last(at))?.file;
        let flags = EMPTY_PATH | word(int(at.into()) & libc::AT_STATX_SYNC_TYPE);
        // SAFETY: the path is a C string, and the structure fits the buffer.
        unsafe {
            sys::call(
                libc::SYS_statx,
                [fd(&file), input(c""), flags, mask.into(), self.out()],
            )
        }?;
        if let Some(lower) = self.view().lower_folder(&file) {
            let device = [major(lower.st_dev), minor(lower.st_dev)].map(u32::to_ne_bytes);
            self.buffer.write(
                offset_of!(libc::statx, stx_dev_major),
                device.as_flattened(),
            );
            self.buffer.write(
                offset_of!(libc::statx, stx_ino),
                &lower.st_ino.to_ne_bytes(),
            );
            self.buffer.write(
                offset_of!(libc::statx, stx_nlink),
                &UNKNOWN_LINKS.to_ne_bytes(),
            );
        }
        Ok(())
    }

    pub(super) fn statfs(&self, _: request::Statfs) -> Result<()> {
        let file = self.subject(Last::Follow)?.file;
        // SAFETY: the structure fits the buffer.
        unsafe { sys::call(libc::SYS_fstatfs, [fd(&file), self.out()]) }?;
        Ok(())
    }

    pub(super) fn access(&self, request::Access { at, mode }: request::Access) -> Result<()> {
        let mode = int(mode.into());
        if mode & !(libc::R_OK | libc::W_OK | libc::X_OK) != 0 {
            return fail(Errno::INVAL);
        }
        let mut file = self.subject(last(at))?.file;
        // Tools ask this of their home before they make a dot folder in it.
        if let Some(private) = self
            .view()
            .policy
            .tree
            .dot_names(&file)
            .filter(|_| mode & libc::W_OK != 0)
        {
            file = private.clone();
        }
        if file.position.is_some() {
            file.access = Access::Write;
        }
        // This is a question, so the answer comes without a hint.
        let is_strict = self.view().policy.recorder.is_none();
        let lacks = |bit, access| is_strict && mode & bit != 0 && file.access < access;
        if lacks(libc::R_OK, Access::Read) || lacks(libc::W_OK, Access::Device) {
            return Err(self.view().decline("asking for access to", &file, None));
        }
        if !is_strict && mode & libc::R_OK != 0 && !Meta::of(&file)?.is_dir() {
            // So that the answer is the same under what is learnt.
            self.view().need(&file, Access::Read)?;
        }
        let flags = EMPTY_PATH | word(int(at.into()) & libc::AT_EACCESS);
        // SAFETY: the path is a C string.
        unsafe {
            sys::call(
                libc::SYS_faccessat2,
                [fd(&file), input(c""), word(mode), flags],
            )
        }?;
        Ok(())
    }

    pub(super) fn readlink(&self, request::Readlink { room }: request::Readlink) -> Result<usize> {
        match self.subject(Last::Keep)? {
            link if link.meta.kind == FileType::Symlink => Ok(self.give(&link.link_text()?, room)),
            _ if self.has_path() => fail(Errno::INVAL),
            _ => fail(Errno::NOENT),
        }
    }

    pub(super) fn path_of(&self, request::PathOf { room }: request::PathOf) -> Result<usize> {
        Ok(self.give(&self.view().path_of(self.origin()?)?, room))
    }

    pub(super) fn getcwd(&self, _: request::Getcwd) -> Result<usize> {
        let cwd = self.cwd();
        let path = self.view().path_of(&cwd)?;
        if path.ends_with(b" (deleted)") && fstat(&cwd)?.st_nlink == 0 {
            return fail(Errno::NOENT);
        }
        Ok(self.give(&path, PATH_MAX - 1))
    }

    pub(super) fn chdir(&self, _: request::Chdir) -> Result<()> {
        let folder = self.subject(Last::Follow)?;
        if !folder.meta.is_dir() {
            return fail(Errno::NOTDIR);
        }
        // This needs the permission to search it, as `chdir` does.
        let (fd, _) = open_path(&folder.file, b".")?;
        let fd = fd.into();
        let folder = self.view().lasting(FileRef { fd, ..folder.file })?;
        *lock(&self.view().cwd) = folder;
        Ok(())
    }

    pub(super) fn chmod(&self, request::Chmod { at, mode }: request::Chmod) -> Result<()> {
        let file = self.changeable(at)?;
        if file.meta.kind == FileType::Symlink {
            return fail(Errno::OPNOTSUPP);
        }
        if !file.meta.is_dir() {
            refuse_set_id(permissions(mode))?;
        }
        chmodat(
            &self.view().descriptors,
            DecInt::from_fd(&file.file),
            permissions(mode),
            AtFlags::empty(),
        )?;
        Ok(())
    }

    pub(super) fn chown(&self, request::Chown { at, uid, gid }: request::Chown) -> Result<()> {
        let file = self.changeable(at)?.file;
        // SAFETY: the path is a C string.
        unsafe {
            sys::call(
                libc::SYS_fchownat,
                [fd(&file), input(c""), uid.into(), gid.into(), EMPTY_PATH],
            )
        }?;
        Ok(())
    }

    pub(super) fn utimens(&self, args: request::Utimens) -> Result<()> {
        let (at, times) = (
            args.at,
            [args.atime, args.atime_nsec, args.mtime, args.mtime_nsec],
        );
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
        Ok(())
    }

    pub(super) fn truncate(&self, request::Truncate { len }: request::Truncate) -> Result<()> {
        if !self.has_path() {
            self.offload_if(self.handle()?.slow)?;
            // SAFETY: it takes a number. The kernel checks that the handle is for writing.
            unsafe { self.numeric(libc::SYS_ftruncate, [len, 0, 0]) }?;
            return Ok(());
        }
        let change = if len == 0 {
            Change::Truncation
        } else {
            Change::Contents
        };
        let file = self
            .view()
            .writable(self.subject(Last::Follow)?, change)?
            .file;
        // It waits for whoever has a lease on the file.
        self.offload_if(true)?;
        let path = CString::new(proc_fd_path(&file)).map_err(|_| Errno::INVAL)?;
        // SAFETY: the path is a C string.
        unsafe { sys::call(libc::SYS_truncate, [input(&*path), len]) }?;
        Ok(())
    }
}
