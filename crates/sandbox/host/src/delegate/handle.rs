//! The host's descriptors, by the numbers that the library OS gave them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Mutex};

use limen_protocol::layout::{HANDLES, Region, STREAMS};
use limen_protocol::reply::{Description, Kind};
use limen_protocol::stream::{OUTPUT_ENDED, Status};
use rustix::event::epoll;
use rustix::fs::{FileType, OFlags, fcntl_getfl};
use rustix::io::Errno;

use super::spill::Spill;
use crate::fault::{Result, corrupt, fail};
use crate::sys::{self, fd, lock, word};
use limen_policy::fs::file::{Access, FileRef, Meta, Storage};
use limen_policy::view::proc_text::SyntheticFile;

/// The major number of /dev/null and its kin.
const MEMORY_DEVICES: u32 = 1;

#[derive(Clone, Copy)]
pub struct Socket {
    pub family: i32,
    pub kind: i32,
}

pub struct Handle {
    pub file: FileRef,
    pub description: Description,
    pub file_type: FileType,
    pub is_terminal: bool,
    pub socket: Option<Socket>,
    pub synthetic: Option<Mutex<SyntheticFile>>,
    /// Others share its description, whose `O_NONBLOCK` is not ours to set.
    pub inherited: bool,
    /// It is one of the caller's three descriptors.
    pub is_callers: bool,
    /// Another of the program's processes made it.
    pub is_borrowed: bool,
    pub spill: Mutex<Option<Arc<Spill>>>,
    /// Reading and writing can wait whatever the flags. It is never buffered.
    pub slow: bool,
    /// Closing can wait.
    pub lingers: AtomicBool,
    /// `RWF_NOWAIT` has not been refused yet.
    pub takes_nowait: AtomicBool,
    /// `Bind` has given it an IP address, or is doing so.
    pub bound: AtomicBool,
    /// It was bound to an address that it may listen on.
    pub may_listen: AtomicBool,
    /// It is in the poller's set.
    pub watched: AtomicBool,
    /// What went wrong behind the program's back, or 0.
    error: AtomicI32,
    /// The program has heard of that.
    pub error_reported: AtomicBool,
}

/// The host's `O_NONBLOCK` is always set. The program's is kept, for other processes to
/// see, as the description's signal for `O_ASYNC`, which is never sent.
const MARKS: [i32; 2] = [libc::SIGURG, libc::SIGIO];

pub fn set_nonblock_marker(file: impl AsFd, is_nonblocking: bool) -> rustix::io::Result<()> {
    let mark = word(MARKS[usize::from(is_nonblocking)]);
    // SAFETY: the command takes a number.
    unsafe { sys::call(libc::SYS_fcntl, [fd(file), word(sys::F_SETSIG), mark]) }.map(drop)
}

/// Whether the program has a description not block, if it has said.
pub fn nonblock_marker(file: impl AsFd) -> Option<bool> {
    // SAFETY: the command takes nothing.
    let found = unsafe { sys::call(libc::SYS_fcntl, [fd(file), word(sys::F_GETSIG)]) };
    Some(MARKS.iter().position(|&mark| found == Ok(word(mark)))? == 1)
}

fn is_pollable(file: impl AsFd) -> rustix::io::Result<bool> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    Ok(epoll::add(
        set,
        file,
        epoll::EventData::new_u64(0),
        epoll::EventFlags::IN,
    )
    .is_ok())
}

impl Handle {
    /// `flags` are what `F_GETFL` is to give. A socket must come with its `socket`.
    pub fn new(
        file: FileRef,
        meta: &Meta,
        flags: OFlags,
        socket: Option<Socket>,
    ) -> rustix::io::Result<Self> {
        let kind = match (meta.kind, socket) {
            (_, Some(socket)) if socket.kind != libc::SOCK_STREAM => Kind::MessageSocket,
            (_, Some(socket)) if socket.family == libc::AF_UNIX => Kind::ByteSocket,
            (_, Some(_)) => Kind::Tcp,
            _ if flags.contains(OFlags::PATH) => Kind::Plain,
            (FileType::RegularFile, _) => match file.storage {
                Storage::Local | Storage::Remote => Kind::File,
                Storage::Synthetic | Storage::Proc => Kind::Plain,
            },
            (FileType::Fifo, _) => Kind::Pollable,
            (FileType::Directory | FileType::BlockDevice, _) => Kind::Plain,
            (FileType::CharacterDevice, _) if meta.major == MEMORY_DEVICES => Kind::Plain,
            _ if is_pollable(&file)? => Kind::Pollable,
            _ => Kind::Plain,
        };
        let is_driver = meta.kind == FileType::CharacterDevice && meta.major != MEMORY_DEVICES;
        let waits_for_disk = flags.intersects(OFlags::DSYNC | OFlags::DIRECT);
        let slow = match kind {
            Kind::File => file.storage == Storage::Remote || waits_for_disk,
            Kind::Plain => {
                file.storage == Storage::Remote || is_driver || meta.kind == FileType::BlockDevice
            }
            _ => false,
        };
        Ok(Self {
            description: Description {
                kind,
                flags: flags.bits(),
                inode: (meta.id.device, meta.id.inode),
                is_inherited: false,
            },
            file_type: meta.kind,
            is_terminal: is_driver && rustix::termios::isatty(&file),
            socket,
            synthetic: None,
            inherited: false,
            is_callers: false,
            is_borrowed: false,
            spill: Mutex::new(None),
            slow,
            lingers: AtomicBool::new(slow || is_driver),
            takes_nowait: AtomicBool::new(true),
            bound: AtomicBool::new(false),
            may_listen: AtomicBool::new(false),
            watched: AtomicBool::new(false),
            error: AtomicI32::new(0),
            error_reported: AtomicBool::new(false),
            file,
        })
    }

    /// A pipe, a socket or the like that the program has made, and that has no name.
    pub fn nameless(
        fd: OwnedFd,
        flags: OFlags,
        socket: Option<Socket>,
    ) -> rustix::io::Result<Self> {
        let meta = Meta::of(&fd)?;
        // All eventfds share one inode, which is not the program's to change.
        let access = match meta.kind {
            FileType::Unknown => Access::Device,
            _ => Access::Write,
        };
        Self::new(
            FileRef::new(fd, access, Storage::Local),
            &meta,
            flags,
            socket,
        )
    }

    /// It can be used as it was opened, and leads to nothing else.
    pub fn inherited(fd: OwnedFd) -> rustix::io::Result<Self> {
        let (meta, flags) = (Meta::of(&fd)?, fcntl_getfl(&fd)?);
        let is_path_only = meta.is_dir() || flags.contains(OFlags::PATH);
        let socket = match meta.kind {
            FileType::Socket if !is_path_only => Some(Socket {
                family: sys::int_option(&fd, libc::SO_DOMAIN)?,
                kind: sys::int_option(&fd, libc::SO_TYPE)?,
            }),
            _ => None,
        };
        let access = if is_path_only {
            Access::None
        } else {
            Access::Device
        };
        let storage = Storage::of(&fd).unwrap_or(Storage::Remote);
        let mut handle = Self::new(FileRef::new(fd, access, storage), &meta, flags, socket)?;
        (handle.inherited, handle.is_callers) = (true, true);
        handle.description.is_inherited = true;
        if handle.kind() == Kind::Tcp {
            handle.description.kind = Kind::ByteSocket;
        }
        Ok(handle)
    }

    /// One that has come over a socket. If it has a mark, one of the run's processes made it.
    pub fn received(fd: OwnedFd) -> rustix::io::Result<Self> {
        let mut handle = Self::inherited(fd)?;
        (handle.is_callers, handle.is_borrowed) = (false, true);
        let mut flags = handle.flags();
        let never_waits = flags.contains(OFlags::NONBLOCK) || handle.kind() == Kind::File;
        if let Some(is_nonblocking) = nonblock_marker(&handle).filter(|_| never_waits) {
            flags.set(OFlags::NONBLOCK, is_nonblocking);
            handle.description.flags = flags.bits();
            (handle.inherited, handle.description.is_inherited) = (false, false);
            let is_tcp = |it: Socket| it.kind == libc::SOCK_STREAM && it.family != libc::AF_UNIX;
            if handle.socket.is_some_and(is_tcp) {
                handle.description.kind = Kind::Tcp;
            }
        }
        *handle.lingers.get_mut() |= handle.socket.is_some();
        Ok(handle)
    }

    /// What a child's delegate is to have, with the same descriptors.
    pub fn for_child(&self) -> Self {
        let copy = |flag: &AtomicBool| AtomicBool::new(flag.load(Relaxed));
        Self {
            file: self.file.clone(),
            synthetic: self.synthetic.as_ref().map(|it| lock(it).clone().into()),
            is_borrowed: true,
            spill: Mutex::new(self.spill()),
            lingers: copy(&self.lingers),
            takes_nowait: copy(&self.takes_nowait),
            bound: copy(&self.bound),
            may_listen: copy(&self.may_listen),
            watched: AtomicBool::new(false),
            error: AtomicI32::new(0),
            error_reported: AtomicBool::new(false),
            ..*self
        }
    }

    #[inline]
    pub fn spill(&self) -> Option<Arc<Spill>> {
        (self.kind() == Kind::Tcp).then(|| lock(&self.spill).clone())?
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.description.kind
    }

    /// As it was opened.
    pub fn flags(&self) -> OFlags {
        OFlags::from_bits_retain(self.description.flags)
    }

    /// Whether a log command may read or close it, which must neither wait nor lose an error.
    #[inline]
    pub fn suits_log_commands(&self) -> bool {
        self.kind() == Kind::File && !self.slow && !self.flags().intersects(OFlags::ACCMODE)
    }

    /// What its stream's status starts as.
    pub fn first_status(&self) -> Status {
        let flags = if self.slow { OUTPUT_ENDED } else { 0 };
        Status { retired: 0, flags }
    }

    /// Keeps an error for later, unless one is kept already.
    pub fn defer(&self, error: Errno) {
        if self
            .error
            .compare_exchange(0, error.raw_os_error(), Relaxed, Relaxed)
            .is_ok()
        {
            self.error_reported.store(false, Relaxed);
        }
    }

    #[inline]
    pub fn deferred(&self) -> Option<Errno> {
        let error = self.error.load(Relaxed);
        (error != 0).then(|| Errno::from_raw_os_error(error))
    }

    /// Reports the deferred error, and forgets it.
    pub fn take_deferred(&self) -> rustix::io::Result<()> {
        match self.error.swap(0, Relaxed) {
            0 => Ok(()),
            error => Err(Errno::from_raw_os_error(error)),
        }
    }
}

impl AsFd for Handle {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Whoever holds a handle keeps its descriptor open, even after `Close`.
pub struct Handles {
    region: Region,
    /// The library OS takes the lowest free number, so this one means that too many are open.
    limit: u32,
    table: Mutex<Vec<Option<Arc<Handle>>>>,
}

impl Handles {
    pub fn new(region: Region, inherited: Vec<Option<Arc<Handle>>>, limit: Option<u32>) -> Self {
        /// Handles that have no descriptor: programs being loaded, and those on their way in.
        const SPARE: u32 = 8 + 253;
        for (number, handle) in (0..STREAMS).zip(&inherited) {
            if let Some(handle) = handle {
                handle.first_status().store(region.stream(number));
            }
        }
        let table = Mutex::new(inherited);
        let limit = limit.map_or(HANDLES, |limit| limit.saturating_add(SPARE));
        Self {
            region,
            limit,
            table,
        }
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<Arc<Handle>> {
        lock(&self.table).get(number as usize)?.clone()
    }

    pub fn install(&self, number: u32, handle: Handle) -> Result<Description> {
        let what = "a new handle";
        if number >= HANDLES {
            return corrupt(what, number);
        }
        if number >= self.limit {
            return fail(Errno::MFILE);
        }
        let (mut table, index) = (lock(&self.table), number as usize);
        if table.len() <= index {
            table.resize(index + 1, None);
        }
        if table[index].is_some() {
            return corrupt(what, number);
        }
        if number < STREAMS {
            handle.first_status().store(self.region.stream(number));
        }
        Ok(table[index].insert(Arc::new(handle)).description)
    }

    pub fn remove(&self, number: u32) -> Option<Arc<Handle>> {
        lock(&self.table).get_mut(number as usize)?.take()
    }

    pub fn take_all(&self) -> impl Iterator<Item = Arc<Handle>> + use<> {
        std::mem::take(&mut *lock(&self.table))
            .into_iter()
            .flatten()
    }
}
