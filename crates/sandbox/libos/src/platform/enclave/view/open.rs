//! An open file that is served here. The host has no handle for it.

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use limen_protocol::call::HERE;
use limen_protocol::reply::{Description, Kind};
use limen_protocol::view::Contents;
use limen_volume::{Error, ROOT};
use linux_raw_sys::general::*;
use sha2::{Digest, Sha256};

use super::encrypted::{Folder, Volume};
use super::locks::Holder;
use super::status::{self, Status};
use super::table::{self, Device, Node};
use super::walk::{Found, Place};
use super::{changes, volume_file};
use crate::files::file::{File, Handle};
use crate::files::input::gather;
use crate::files::virtual_file::VirtualFile;
use crate::lock::Locked;
use crate::runtime::{OWN_FAILURE, fatal};
use crate::sys::paths::PathRef;
use crate::sys::{describe, warn};
use crate::user::{self, Buffers};
use crate::{Errno, Result};

/// The most bytes that pass between the program and a volume at once.
const CHUNK: usize = 64 << 10;
/// The most random bytes for one read.
const MAX_RANDOM: usize = 32 << 20;
/// What `F_GETFL` does not give back.
const OPENING_FLAGS: u32 = O_CREAT | O_EXCL | O_NOCTTY | O_TRUNC | O_CLOEXEC;

/// The path of the running program, and whether the next ELF file to be run replaces it.
static PROGRAM: Locked<(Vec<u8>, bool)> = Locked::new((Vec::new(), true));

/// A name in a folder, its type's bits of a mode, and its inode number.
type Listed = (Vec<u8>, u32, u64);

pub struct Open {
    pub place: Place,
    /// In a folder, an index into `listing`.
    pub offset: Cell<u64>,
    /// The type's bits of its mode.
    pub file_type: u32,
    /// A pinned file's bytes, which have the signed hash.
    bytes: Vec<u8>,
    /// A folder's entries, as of the last read from its start.
    listing: RefCell<Vec<Listed>>,
}

/// Reads a whole file, once, and ends the run unless it is the one that was signed. An error
/// would let the host make a program do without its configuration.
fn load(path: &[u8], contents: &Contents) -> Result<Vec<u8>> {
    // A byte more shows a file that has grown.
    let (name, mut bytes) = (String::from_utf8_lossy(path), Vec::new());
    let room = contents.size as usize + 1;
    bytes.try_reserve_exact(room).map_err(|_| Errno::ENOMEM)?;
    bytes.resize(room, 0);
    let file = PathRef::within(None, path).open(O_RDONLY, 0);
    match file.and_then(|file| volume_file::read(&file, 0, &mut bytes)) {
        Ok(len) => bytes.truncate(len),
        Err(Errno::ERESTARTSYS) => return load(path, contents),
        Err(errno) => {
            let why = describe(errno);
            fatal(
                OWN_FAILURE,
                format_args!("cannot read the pinned file {name}: {why}"),
            )
        }
    }
    if Sha256::digest(&bytes)[..] != contents.hash {
        fatal(
            OWN_FAILURE,
            format_args!("the pinned file {name} has changed since it was signed"),
        );
    }
    Ok(bytes)
}

/// Opens a new file that has no name, and can never be given one.
fn unnamed(place: &Place, flags: u32, permissions: u32) -> Result<Rc<File>> {
    if flags & O_ACCMODE == O_RDONLY {
        return Err(Errno::EINVAL);
    }
    place.check_search()?;
    status::check_access(place, W_OK)?;
    // Those who ask for a file that can be linked later have another way for this error.
    let (Node::Encrypted(folder, _), 1..) = (place.node, flags & O_EXCL) else {
        return Err(Errno::EOPNOTSUPP);
    };
    let number = folder.with(|it| it.make_unnamed(permissions))?;
    let file = Open::file(
        place.with_node(Node::Encrypted(folder, number)),
        flags & !O_TMPFILE,
    );
    folder.with(|it| it.release(number)).and(file)
}

/// `memfd_create`. The host's would show it what the program writes.
pub fn memory_file(flags: u32) -> Result<Rc<File>> {
    if flags & !(MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_NOEXEC_SEAL | MFD_EXEC) != 0 {
        return Err(Errno::EINVAL);
    }
    let place = Place {
        path: table::TMP.into(),
        node: Node::Encrypted(table::temporary(), ROOT),
        via_host: false,
    };
    unnamed(&place, O_RDWR | O_EXCL, 0o777)
}

/// `open`, for a path that does not lead to the host.
pub fn open(found: &Found, flags: u32, mode: u32) -> Result<Rc<File>> {
    let flags = match flags & O_PATH {
        0 => flags,
        _ => flags & (O_PATH | O_DIRECTORY | O_NOFOLLOW),
    };
    if flags & O_TMPFILE == O_TMPFILE {
        return unnamed(&found.existing()?, flags, changes::masked(mode));
    } else if flags & (O_CREAT | O_DIRECTORY) == O_CREAT | O_DIRECTORY {
        return Err(Errno::EINVAL);
    } else if flags & O_CREAT != 0 && found.ends_in_slash {
        return Err(Errno::EISDIR);
    }
    let place = match &found.place {
        Some(_) if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => return Err(Errno::EEXIST),
        None if flags & O_CREAT != 0 => match changes::create(found, mode, flags & O_EXCL != 0)? {
            (place, true) => return Open::file(place, flags),
            (place, false) => place,
        },
        _ => found.existing()?,
    };
    let (file_type, access) = (Status::of(&place)?.file_type(), flags & O_ACCMODE);
    let writes = access != O_RDONLY || flags & O_TRUNC != 0;
    match (file_type, place.node) {
        (other, _) if other != S_IFDIR && flags & O_DIRECTORY != 0 => return Err(Errno::ENOTDIR),
        _ if flags & O_PATH != 0 => return Open::file(place, flags),
        (S_IFLNK, _) => return Err(Errno::ELOOP),
        (S_IFDIR, _) if writes || flags & O_CREAT != 0 => return Err(Errno::EISDIR),
        (_, Node::Pinned(_)) if writes => {
            let path = String::from_utf8_lossy(&place.path);
            warn(format_args!("refused to change the pinned file {path}"));
        }
        _ => {}
    }
    let wanted = (R_OK * u32::from(access != O_WRONLY)) | (W_OK * u32::from(writes));
    status::check_access(&place, wanted)?;
    let file = Open::file(place.clone(), flags)?;
    if let (Node::Encrypted(folder, number), 1..) = (place.node, flags & O_TRUNC) {
        folder.with(|it| folder.resize(it, number, 0))?;
    }
    Ok(file)
}

/// Opens a file a second time, if it is served here.
pub fn reopen(file: &File, flags: u32) -> Option<Result<Rc<File>>> {
    let place = file.downcast::<Open>()?.place.clone();
    Some(open(&Found::of(place), flags, 0))
}

/// Whether the host has had no say in a file's contents, nor in which file it is.
pub fn is_trusted(file: &File) -> bool {
    file.downcast::<Open>().is_some_and(|it| !it.place.via_host)
}

/// A pinned file's path, which is no secret.
pub fn pinned_path(file: &File) -> Option<&[u8]> {
    let place = &file.downcast::<Open>()?.place;
    matches!(place.node, Node::Pinned(_)).then_some(&place.path)
}

/// The size of a file that is about to be run.
pub fn program_size(file: &File) -> Result {
    let it = file.downcast::<Open>().ok_or(Errno::EACCES)?;
    status::check_access(&it.place, X_OK)?;
    let mut program = PROGRAM.borrow_mut();
    if program.1 && it.bytes.starts_with(b"\x7fELF") {
        *program = (it.place.path.clone(), false);
    }
    drop(program);
    Ok(it.size()? as usize)
}

/// The target of /proc/self/exe.
pub fn program() -> Result<Vec<u8>> {
    let path = Some(PROGRAM.borrow().0.clone());
    path.filter(|it| !it.is_empty()).ok_or(Errno::ENOENT)
}

/// Runs an `execve`, and keeps /proc/self/exe true.
pub fn replace_program(exec: impl FnOnce() -> Result) -> Result {
    let old = PROGRAM.replace((Vec::new(), true));
    let result = exec();
    PROGRAM.borrow_mut().1 = false;
    result.inspect_err(|_| _ = PROGRAM.replace(old))
}

impl Open {
    /// The caller has checked that it may be opened so.
    pub fn file(place: Place, flags: u32) -> Result<Rc<File>> {
        let (handle, status) = (Handle::take()?, Status::of(&place)?);
        let mut bytes = Vec::new();
        match place.node {
            Node::Pinned(contents) if flags & O_PATH == 0 => bytes = load(&place.path, &contents)?,
            Node::Encrypted(folder, number) => folder.with(|it| it.retain(number))?,
            _ => {}
        }
        let file_type = status.file_type();
        let description = Description {
            kind: if file_type == S_IFREG {
                Kind::File
            } else {
                Kind::Plain
            },
            flags: flags & !OPENING_FLAGS | if flags & O_PATH == 0 { O_LARGEFILE } else { 0 },
            inode: status.key(),
            is_inherited: false,
        };
        let file = File::new(handle, description, flags);
        file.make_virtual(Self {
            place,
            offset: Cell::new(0),
            file_type,
            bytes,
            listing: RefCell::default(),
        });
        Ok(file)
    }

    /// What tells it from other open files of the same inode.
    pub fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    pub fn size(&self) -> Result<u64> {
        Ok(Status::of(&self.place)?.size)
    }

    fn entries(&self) -> Result<Vec<Listed>> {
        let number = |place: &Place| Status::of(place).map(|it| it.inode);
        let mut all = alloc::vec![
            (b".".into(), S_IFDIR, number(&self.place)?),
            (b"..".into(), S_IFDIR, number(&self.place.up()?)?),
        ];
        if let Node::Folder | Node::Encrypted(_, ROOT) = self.place.node {
            let signed = table::children(&self.place.path).into_iter();
            all.extend(signed.map(|(name, node, number)| match node {
                Node::Host { .. } => (name.into(), 0, number),
                Node::Encrypted(..) => (name.into(), S_IFDIR, ROOT),
                _ => (name.into(), status::file_type(node), number),
            }));
        }
        if let Node::Encrypted(folder, number) = self.place.node {
            folder.with(|it| {
                for (name, number) in it.catalog().entries(number)? {
                    all.push((
                        name.into(),
                        it.catalog().attributes(number)?.kind as u32,
                        number,
                    ));
                }
                Ok(())
            })?;
        }
        Ok(all)
    }

    /// Moves up to `len` bytes from `offset` on, a chunk at a time. The folder's mutex covers the
    /// file's offset too. `step` gets the place in the file, the count so far, and a buffer.
    fn transfer(
        &self,
        folder: &Folder,
        len: usize,
        offset: u64,
        start: impl FnOnce(&Volume, u64) -> Result<u64>,
        mut step: impl FnMut(&mut Volume, u64, usize, &mut [u8]) -> Result<usize, Error>,
    ) -> Result {
        let mut chunk = alloc::vec![0; len.min(CHUNK)];
        folder.with(|volume| {
            let at = start(
                volume,
                if offset == HERE {
                    self.offset.get()
                } else {
                    offset
                },
            )?;
            let mut done = 0;
            while done < len {
                match step(
                    volume,
                    at + done as u64,
                    done,
                    &mut chunk[..CHUNK.min(len - done)],
                ) {
                    Ok(0) => break,
                    Ok(count) => done += count,
                    Err(Error::Errno(_)) if done > 0 => break,
                    Err(error) => return Err(error),
                }
            }
            if offset == HERE && done > 0 {
                self.offset.set(at + done as u64);
            }
            Ok(done)
        })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if let Node::Encrypted(folder, number) = self.place.node {
            folder.released.borrow_mut().push(number);
            for holder in [Holder::Description, Holder::Flock] {
                folder.locks.release(number, holder(self.id()));
            }
        }
    }
}

impl VirtualFile for Open {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    fn has_host_file(&self) -> bool {
        false
    }

    fn read(&self, _: &File, to: &Buffers, offset: u64) -> Result {
        let fill = |len: usize, next: fn() -> [u8; 32]| {
            gather(len, |done| {
                let bytes = &next()[..(len - done).min(32)];
                to.store(bytes, done).map(|()| (bytes.len(), true))
            })
        };
        match self.place.node {
            _ if self.file_type == S_IFDIR => Err(Errno::EISDIR),
            Node::Device(Device::Null) => Ok(0),
            Node::Device(Device::Zero | Device::Full) => fill(to.len(), || [0; 32]),
            Node::Device(_) => fill(to.len().min(MAX_RANDOM), volume_file::random),
            Node::Encrypted(folder, number) => {
                let step = |volume: &mut Volume, at, done, chunk: &mut [u8]| {
                    let count = folder.read(volume, number, at, chunk)?;
                    to.store(&chunk[..count], done)?;
                    Ok(count)
                };
                self.transfer(folder, to.len(), offset, |_, at| Ok(at), step)
            }
            _ => {
                let at = if offset == HERE {
                    self.offset.get()
                } else {
                    offset
                };
                let rest = self.bytes.get(at as usize..).unwrap_or_default();
                let count = rest.len().min(to.len());
                to.store(&rest[..count], 0)?;
                if offset == HERE {
                    self.offset.set(at + count as u64);
                }
                Ok(count)
            }
        }
    }

    fn write(&self, file: &File, from: &Buffers, offset: u64) -> Result {
        let (folder, number) = match self.place.node {
            Node::Encrypted(folder, number) => (folder, number),
            Node::Device(Device::Full) => return Err(Errno::ENOSPC),
            Node::Device(_) => return Ok(from.len()),
            _ => return Err(Errno::EBADF),
        };
        let start = |volume: &Volume, at| match file.flags.get() & O_APPEND {
            0 => Ok(at),
            _ => Ok(volume.catalog().attributes(number)?.size),
        };
        let step = |volume: &mut Volume, at, done, chunk: &mut [u8]| {
            from.load(done, chunk)?;
            folder
                .write(volume, number, at, chunk)
                .map(|()| chunk.len())
        };
        let count = self.transfer(folder, from.len(), offset, start, step)?;
        if file.flags.get() & O_DSYNC != 0 {
            folder.sync(Some(number))?;
        }
        Ok(count)
    }

    fn seek(&self, offset: i64, whence: u32) -> Result {
        let size = match (self.file_type, whence) {
            (S_IFCHR, _) => return Ok(0),
            (_, SEEK_SET | SEEK_CUR) => 0,
            _ => self.size()? as i64,
        };
        let to = match whence {
            SEEK_DATA | SEEK_HOLE if !(0..size).contains(&offset) => return Err(Errno::ENXIO),
            SEEK_SET | SEEK_DATA => Some(offset),
            SEEK_CUR => offset.checked_add(self.offset.get() as i64),
            SEEK_END => offset.checked_add(size),
            SEEK_HOLE => Some(size),
            _ => None,
        };
        (self.offset).set(to.filter(|&to| to >= 0).ok_or(Errno::EINVAL)? as u64);
        Ok(self.offset.get() as usize)
    }

    fn list(&self, to: usize, room: usize) -> Result {
        if self.file_type != S_IFDIR {
            return Err(Errno::ENOTDIR);
        }
        if self.offset.get() == 0 || self.listing.borrow().is_empty() {
            let entries = self.entries()?;
            self.listing.replace(entries);
        }
        let (mut records, mut next) = (Vec::new(), self.offset.get());
        for (name, file_type, number) in self.listing.borrow().iter().skip(next as usize) {
            // A `struct linux_dirent64`.
            let (start, len) = (records.len(), (20 + name.len()).next_multiple_of(8));
            match start {
                _ if start + len <= room => next += 1,
                0 => return Err(Errno::EINVAL),
                _ => break,
            }
            records.extend([*number, next].map(u64::to_ne_bytes).as_flattened());
            records.extend((len as u16).to_ne_bytes());
            records.push((file_type >> 12) as u8);
            records.extend(name);
            records.resize(start + len, 0);
        }
        user::write_all(to, &records)?;
        self.offset.set(next);
        Ok(records.len())
    }

    fn unread(&self) -> Result<i32> {
        match self.file_type {
            S_IFREG => Ok(self.size()?.wrapping_sub(self.offset.get()) as i32),
            _ => Err(Errno::ENOTTY),
        }
    }
}
