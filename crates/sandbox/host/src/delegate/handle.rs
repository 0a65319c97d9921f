//! The host's descriptors, by the numbers that the library OS gave them.

use std::collections::HashMap;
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
use limen_policy::Policy;
use limen_policy::fs::file::{Access, FileRef, Meta, Storage};
use limen_policy::fs::path_map::MEMORY_DEVICES;
use limen_policy::fs::plain::Plain;
use limen_policy::view::View;
use limen_policy::view::change::Change;
use limen_policy::view::proc_text::SyntheticFile;
use limen_policy::view::walk::Found;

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
    /// The sandbox has it, and we have it for one request. So nothing here lasts beyond that.
    pub is_lent: bool,
    is_driver: bool,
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
    /// What went wrong on a socket behind the program's back, or 0.
    error: AtomicI32,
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
            is_lent: false,
            is_driver,
            spill: Mutex::new(None),
            slow,
            lingers: AtomicBool::new(slow || is_driver),
            takes_nowait: AtomicBool::new(true),
            bound: AtomicBool::new(false),
            may_listen: AtomicBool::new(false),
            watched: AtomicBool::new(false),
            error: AtomicI32::new(0),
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
            if handle.is_tcp() {
                handle.description.kind = Kind::Tcp;
            }
        }
        *handle.lingers.get_mut() |= handle.socket.is_some();
        Ok(handle)
    }

    /// One of the sandbox's own. It has what the policy gives its file, or else what it was opened for.
    pub fn lent(fd: OwnedFd, view: &View, foreign_files: Option<&[(u64, u64)]>) -> Result<Self> {
        let (meta, flags) = (Meta::of(&fd)?, fcntl_getfl(&fd)?);
        let is_written = meta.kind == FileType::RegularFile && flags.intersects(OFlags::ACCMODE);
        let is_own = |foreign: &[_]| !foreign.contains(&(meta.id.device, meta.id.inode));
        let mut handle = if is_written
            && foreign_files.is_some_and(is_own)
            && view.policy.tree.find(meta.id).is_none()
        {
            let storage = view.policy.mounts.storage(&fd, meta.id, true)?;
            Self::new(FileRef::new(fd, Access::Write, storage), &meta, flags, None)?
        } else {
            Self::inherited(fd)?.classified(view)?
        };
        (handle.is_callers, handle.is_lent) = (false, true);
        handle.inherited = !flags.contains(OFlags::NONBLOCK);
        if is_written && handle.file.access == Access::Write {
            // The sandbox's own writes clear set-ID bits, but root's would not.
            view.writable(Found::new(handle.file.clone(), meta), Change::Contents)?;
        }
        Ok(handle)
    }

    fn classified(mut self, view: &View) -> Result<Self> {
        if self.is_tcp() {
            (self.description.kind, self.file.access) = (Kind::Tcp, Access::Write);
        } else if self.socket.is_none() && self.file_type != FileType::Unknown {
            let least = match self.file.access {
                Access::Device if !self.flags().intersects(OFlags::ACCMODE) => Access::Read,
                access => access,
            };
            self.file = view.classify(self.file.fd, true)?;
            self.file.access = self.file.access.max(least);
        }
        Ok(self)
    }

    fn is_tcp(&self) -> bool {
        let is_tcp = |it: Socket| {
            it.kind == libc::SOCK_STREAM && matches!(it.family, libc::AF_INET | libc::AF_INET6)
        };
        self.socket.is_some_and(is_tcp)
    }

    /// Whether no call that the sandbox's filter allows on it can go beyond the policy, and the
    /// kernel gives the answers that we would.
    pub fn may_be_local(&self, policy: &Policy) -> bool {
        match self.file_type {
            _ if self.synthetic.is_some() || self.file.storage != Storage::Local => false,
            FileType::Directory => policy.tree.plain(&self.file) == Plain::Wholly,
            _ if self.flags().contains(OFlags::PATH) => false,
            // A datagram names its own address, and a Unix socket could bring any descriptor.
            // Whether another's socket may listen is not to be seen from its address.
            FileType::Socket => {
                let is_anothers =
                    self.inherited && sys::int_option(self, libc::SO_ACCEPTCONN) != Ok(0);
                self.is_tcp()
                    && !self.is_callers
                    && policy.recorder.is_none()
                    && (!is_anothers || policy.serves(self))
            }
            FileType::CharacterDevice if self.is_terminal => self.file.access >= Access::Device,
            FileType::CharacterDevice => !self.is_driver,
            FileType::BlockDevice => false,
            _ => true,
        }
    }

    /// What the sandbox is told of it when it becomes local.
    pub fn local_description(&self) -> Description {
        let kind = if self.is_tcp() {
            Kind::Tcp
        } else {
            self.kind()
        };
        Description {
            kind,
            ..self.description
        }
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

    /// What its stream's status starts as.
    pub fn first_status(&self) -> Status {
        let flags = if self.slow { OUTPUT_ENDED } else { 0 };
        Status { retired: 0, flags }
    }

    /// Keeps an error for later, unless one is kept already.
    pub fn defer(&self, error: Errno) {
        _ = self
            .error
            .compare_exchange(0, error.raw_os_error(), Relaxed, Relaxed);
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

type Loan = (u32, Arc<Handle>);

/// Whoever holds a handle keeps its descriptor open, even after `Close`.
pub struct Handles {
    region: Region,
    /// The library OS takes the lowest free number, so this one means that too many are open.
    limit: u32,
    table: Mutex<Vec<Option<Arc<Handle>>>>,
    /// By slot: the local files that its request names, with their handles.
    loans: Mutex<HashMap<u32, Vec<Loan>>>,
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
            loans: Mutex::default(),
        }
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<Arc<Handle>> {
        let own = lock(&self.table).get(number as usize).cloned().flatten();
        own.or_else(|| {
            let loans = lock(&self.loans);
            Some(
                loans
                    .values()
                    .flatten()
                    .find(|it| it.0 == number)?
                    .1
                    .clone(),
            )
        })
    }

    pub fn lend(&self, slot: u32, files: impl Iterator<Item = (u32, Handle)>) {
        let files: Vec<_> = files.map(|(number, it)| (number, Arc::new(it))).collect();
        lock(&self.loans).entry(slot).or_default().extend(files);
    }

    /// Call before replying to the slot's request.
    #[inline]
    pub fn end_loans(&self, slot: u32) {
        let mut loans = lock(&self.loans);
        if !loans.is_empty() {
            let ended = loans.remove(&slot);
            drop((loans, ended));
        }
    }

    /// One more than the highest number that is in use.
    pub fn end(&self) -> u32 {
        lock(&self.table).len().try_into().unwrap_or(HANDLES)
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
