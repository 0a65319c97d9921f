//! Calls that make a handle for something other than a socket.

use std::os::fd::OwnedFd;

use limen_protocol::reply::Description;
use limen_protocol::request;
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::{
    FileType, MemfdFlags, Mode, OFlags, fcntl_setfl, fstat, memfd_create, openat, openat2,
};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use super::{Call, permissions};
use crate::delegate::handle::Handle;
use crate::fault::{Fault, Result, fail};
use limen_policy::fs::file::{Access, FileRef, Meta};
use limen_policy::fs::terminals;
use limen_policy::fs::tree::ROOT;
use limen_policy::learn::Use;
use limen_policy::view::change::{Change, refuse_set_id};
use limen_policy::view::proc_text::{ProcFile, SyntheticFile};
use limen_policy::view::walk::{Entry, Found, Last, SAME_ACCESS};

/// The flags that reach the host. Linux too ignores those that it does not know.
const PASSED: OFlags = OFlags::ACCMODE
    .union(OFlags::APPEND)
    .union(OFlags::DIRECT)
    .union(OFlags::NOATIME)
    .union(OFlags::SYNC)
    .union(OFlags::TMPFILE)
    .union(OFlags::TRUNC);
/// The flags that the host always gets.
const ALWAYS: OFlags = OFlags::CLOEXEC.union(OFlags::NOCTTY);
/// The flags that count beside `O_PATH`.
const WITH_PATH: OFlags = OFlags::PATH
    .union(OFlags::DIRECTORY)
    .union(OFlags::NOFOLLOW);
/// The kernel's `O_LARGEFILE`, which it sets for a 64-bit program.
const LARGEFILE: OFlags = OFlags::from_bits_retain(0o10_0000);

/// The flags that change nothing about an `open` that meets no link.
const IDLE: OFlags = ALWAYS.union(OFlags::NOFOLLOW).union(LARGEFILE);

/// How often to start again when a file appears just as we create it.
const ATTEMPTS: usize = 16;

fn reads(flags: OFlags) -> bool {
    flags & OFlags::ACCMODE != OFlags::WRONLY
}

fn writes(flags: OFlags) -> bool {
    flags.intersects(OFlags::ACCMODE | OFlags::TRUNC)
}

/// What `F_GETFL` gives after an `open` with these flags.
fn lasting(flags: OFlags) -> OFlags {
    (flags & (PASSED | OFlags::NONBLOCK | OFlags::NOFOLLOW) & !OFlags::TRUNC) | LARGEFILE
}

impl Call<'_> {
    pub(super) fn open(&self, args: request::Open) -> Result<Description> {
        let (flags, mode) = (OFlags::from_bits_retain(args.flags), permissions(args.mode));
        let handle = match self.open_directly(flags)? {
            Some(handle) => handle,
            None => self.open_by_steps(flags, mode)?,
        };
        self.install(args.new, handle)
    }

    /// Opens with one call of the host, if that only reads, cannot wait, and stays in one grant.
    fn open_directly(&self, flags: OFlags) -> Result<Option<Handle>> {
        if !self.has_path() || flags & !IDLE != OFlags::NONBLOCK {
            return Ok(None);
        }
        let path = self.text(0, self.request.path_len())?;
        let origin = match path[0] {
            b'/' => self.view().policy.tree.file(ROOT),
            _ => self.origin()?,
        };
        let Some((folder, rest)) = self.view().readable_start(&origin, &path) else {
            return Ok(None);
        };
        let host = ALWAYS | OFlags::NONBLOCK;
        let fd = match openat2(folder, rest, host, Mode::empty(), SAME_ACCESS) {
            Ok(fd) => fd,
            Err(Errno::NOENT) => return fail(Errno::NOENT),
            Err(_) => return Ok(None),
        };
        let meta = Meta::of(&fd)?;
        Ok(Some(opened(folder.child(fd), &meta, flags)?))
    }

    fn open_by_steps(&self, mut flags: OFlags, mode: Mode) -> Result<Handle> {
        if flags.contains(OFlags::PATH) {
            flags &= WITH_PATH;
        }
        if flags.contains(OFlags::CREATE | OFlags::DIRECTORY) {
            return fail(Errno::INVAL);
        }
        if !self.has_path() {
            return self.open_anew(flags, mode);
        }
        let last = if flags.contains(OFlags::CREATE | OFlags::EXCL) {
            Last::Entry
        } else if flags.contains(OFlags::NOFOLLOW) {
            Last::Keep
        } else {
            Last::Follow
        };
        for _ in 0..ATTEMPTS {
            let mut entry = match self.entry(last) {
                // Linux judges the slash before it looks the last name up.
                Err(Fault::Errno(_))
                    if flags.contains(OFlags::CREATE)
                        && self.entry(Last::Entry).is_ok_and(|it| it.slash) =>
                {
                    return fail(Errno::ISDIR);
                }
                entry => entry?,
            };
            if entry.slash && flags.contains(OFlags::CREATE) {
                return fail(Errno::ISDIR);
            }
            return match entry.found.take() {
                Some(found) => self.open_found(found, flags, mode),
                None => match self.create(entry, flags, mode) {
                    Err(Fault::Errno(Errno::EXIST)) if last != Last::Entry => continue,
                    created => created,
                },
            };
        }
        fail(Errno::BUSY)
    }

    fn open_anew(&self, flags: OFlags, mode: Mode) -> Result<Handle> {
        let mut found = self.subject(Last::Follow)?;
        let synthetic = self.handle.as_ref().and_then(|it| it.synthetic.as_ref());
        found.synthetic = synthetic.map(|it| crate::sys::lock(it).kind);
        if let Some(held) = self.handle.as_ref().map(|handle| handle.flags()) {
            let gains = (reads(flags) && !reads(held)) || (writes(flags) && !writes(held));
            if flags.contains(OFlags::PATH) {
                // Or opening the new handle anew would be a way round the check below.
                if found.file.access == Access::Device {
                    found.file.access = Access::None;
                }
                return Ok(Handle::new(found.file, &found.meta, flags, None)?);
            }
            if gains && !held.contains(OFlags::PATH) && !found.meta.is_dir() {
                return fail(Errno::ACCESS);
            }
        }
        self.open_found(found, flags, mode)
    }

    fn create(&self, entry: Entry, flags: OFlags, mode: Mode) -> Result<Handle> {
        if !flags.contains(OFlags::CREATE) {
            return Err(self.view().missing(&entry.folder, &entry.name, Use::Read));
        }
        refuse_set_id(mode)?;
        let entry = self.vacant(entry, false)?;
        // With O_EXCL the kernel follows no link that has taken the name since.
        let exclusive = (flags & PASSED) | ALWAYS | OFlags::CREATE | OFlags::EXCL;
        fresh(
            &entry.folder,
            openat(&entry.folder, &entry.name, exclusive, mode)?,
            flags,
        )
    }

    pub(super) fn open_found(&self, found: Found, flags: OFlags, mode: Mode) -> Result<Handle> {
        let (view, mut file, mut meta) = (self.view(), found.file, found.meta);
        if flags.contains(OFlags::CREATE | OFlags::EXCL) {
            return fail(Errno::EXIST);
        }
        if flags.contains(OFlags::DIRECTORY) && !meta.is_dir() {
            return fail(Errno::NOTDIR);
        }
        if flags.contains(OFlags::PATH) {
            view.need_visible(&file)?;
            let mut handle = Handle::new(file, &meta, flags, None)?;
            handle.synthetic = found.synthetic.map(|it| SyntheticFile::new(it).into());
            return Ok(handle);
        }
        if file.node.is_some() && file.node == view.policy.terminals[0] {
            return self.open_controlling_terminal(file, flags);
        }
        if flags.contains(OFlags::TMPFILE) {
            refuse_set_id(mode)?;
            let file = view.writable(Found::new(file, meta), Change::Entries)?.file;
            let fd = view.reopen(&file, (flags & (PASSED | OFlags::EXCL)) | ALWAYS, mode)?;
            return fresh(&file, fd, flags);
        }
        match meta.kind {
            FileType::Symlink => return fail(Errno::LOOP),
            FileType::Directory if writes(flags) || flags.contains(OFlags::CREATE) => {
                return fail(Errno::ISDIR);
            }
            // Both ends of an overlay's FIFO must be the copy's.
            kind if writes(flags) || (kind == FileType::Fifo && file.position.is_some()) => {
                let truncates = flags.contains(OFlags::TRUNC);
                let change = if truncates {
                    Change::Truncation
                } else {
                    Change::Contents
                };
                Found { file, meta, .. } = view.writable(Found::new(file, meta), change)?;
                // The host has removed or replaced a granted file, so nobody would see the write.
                if file.node.is_some()
                    && kind == FileType::RegularFile
                    && fstat(&file)?.st_nlink == 0
                {
                    return fail(Errno::STALE);
                }
            }
            _ => view.need(&file, Access::Read)?,
        }

        let may_wait = !flags.contains(OFlags::NONBLOCK);
        let needs_peer =
            meta.kind == FileType::Fifo && !flags.contains(OFlags::RDWR) && !is_pipe(&file);
        self.offload_if(may_wait && needs_peer)?;
        let host = (flags & PASSED) | ALWAYS;
        let fd = if self.on_worker && may_wait && meta.kind != FileType::CharacterDevice {
            let fd = view.reopen(&file, host, mode)?;
            fcntl_setfl(&fd, host | OFlags::NONBLOCK)?;
            fd
        } else {
            match view.reopen(&file, host | OFlags::NONBLOCK, mode) {
                Err(Errno::ACCESS) if found.synthetic == Some(ProcFile::OwnMaps) => {
                    self.own_maps()?
                }
                // Someone has a lease on it.
                Err(Errno::AGAIN) if may_wait && !self.on_worker => return Err(Fault::Blocks),
                result => result?,
            }
        };
        let fd = fd.into();
        let mut handle = opened(FileRef { fd, ..file }, &meta, flags)?;
        handle.synthetic = found
            .synthetic
            .map(|subject| SyntheticFile::new(subject).into());
        Ok(handle)
    }

    pub(super) fn pipe(&self, args: request::Pipe) -> Result<Description> {
        let asked = OFlags::from_bits_retain(args.flags);
        if !(OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::DIRECT).contains(asked) {
            return fail(Errno::INVAL);
        }
        let (reader, writer) = pipe_with(
            PipeFlags::from_bits_retain(args.flags) | PipeFlags::CLOEXEC | PipeFlags::NONBLOCK,
        )?;
        let reader = Handle::nameless(reader, asked & OFlags::NONBLOCK, None)?;
        let writer = Handle::nameless(writer, (asked & !OFlags::CLOEXEC) | OFlags::WRONLY, None)?;
        self.install(args.new_writer, writer)?;
        self.install(args.new_reader, reader)
    }

    pub(super) fn epoll(&self, request::Epoll { new }: request::Epoll) -> Result<Description> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        self.install(new, Handle::nameless(set, OFlags::RDWR, None)?)
    }

    pub(super) fn eventfd(
        &self,
        request::Eventfd { new, count, flags }: request::Eventfd,
    ) -> Result<Description> {
        let host =
            EventfdFlags::from_bits_retain(flags) | EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let flags = (OFlags::from_bits_retain(flags) & OFlags::NONBLOCK) | OFlags::RDWR;
        self.install(new, Handle::nameless(eventfd(count, host)?, flags, None)?)
    }

    pub(super) fn memfd(&self, args: request::Memfd) -> Result<Description> {
        let known = MemfdFlags::CLOEXEC
            | MemfdFlags::ALLOW_SEALING
            | MemfdFlags::EXEC
            | MemfdFlags::NOEXEC_SEAL;
        let flags = MemfdFlags::from_bits_retain(args.flags);
        let name = self
            .text(0, args.name_len)
            .ok()
            .filter(|name| !name.starts_with(crate::spawn::REGION_NAME.as_bytes()))
            .filter(|_| known.contains(flags));
        let file = memfd_create(name.ok_or(Errno::INVAL)?, flags | MemfdFlags::CLOEXEC)?;
        self.install(
            args.new,
            Handle::nameless(file, OFlags::RDWR | LARGEFILE, None)?,
        )
    }
}

/// A file that was there, and has just been opened.
pub(super) fn opened(file: FileRef, meta: &Meta, flags: OFlags) -> Result<Handle> {
    if meta.kind == FileType::CharacterDevice {
        terminals::register(&file, meta);
    }
    Ok(Handle::new(file, meta, lasting(flags), None)?)
}

/// A file that has just been made in `folder`.
fn fresh(folder: &FileRef, fd: OwnedFd, flags: OFlags) -> Result<Handle> {
    let meta = Meta::of(&fd)?;
    Ok(Handle::new(folder.child(fd), &meta, lasting(flags), None)?)
}

/// Whether a FIFO is one with no name, which opens at once.
fn is_pipe(fifo: &FileRef) -> bool {
    rustix::fs::fstatfs(fifo).is_ok_and(|stat| stat.f_type == crate::sys::PIPEFS_MAGIC)
}
