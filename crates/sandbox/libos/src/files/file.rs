//! An open file, and what we keep about it. A *remote* one is the delegate's, which knows it by its
//! handle. A *local* one is the sandbox's own, and is lent for each request that names its handle.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell, RefCell};

use limen_protocol::layout::{HANDLES, STREAMS};
use limen_protocol::reply::{Description, Kind};
use limen_protocol::request::{self, NewHandle, Request};
use limen_protocol::stream::{Drainer, Status};
use linux_raw_sys::general::*;

use super::epoll::{Epoll, Interest};
use super::inode::Inode;
use super::ready::{READABLE, WRITABLE};
use super::virtual_file::VirtualFile;
use crate::direct::fd::{Fd, Local};
use crate::direct::io::has_locks;
use crate::direct::lookup::Origin;
use crate::direct::shortcut;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::platform::{self, region};
use crate::task::timer::NEVER;
use crate::task::wait::{Mutex, Queue, Turns, WaitToken};
use crate::task::{signal, time, wait};
use crate::{Errno, Result};

struct Handles {
    /// By handle.
    files: Vec<Weak<File>>,
    /// The lowest first, since only low handles can be buffered.
    free: alloc::collections::BinaryHeap<core::cmp::Reverse<u32>>,
    /// Those whose files are gone, to be closed when waiting is possible.
    dropped: Vec<Handle>,
    /// How many files are remote, and for how many of those the delegate raises a line.
    remote: usize,
    watched: usize,
}

static ALL: Locked<Handles> = Locked::new(Handles {
    files: Vec::new(),
    free: alloc::collections::BinaryHeap::new(),
    dropped: Vec::new(),
    remote: 0,
    watched: 0,
});

/// A number that no other file has.
pub struct Handle(u32);

impl Handle {
    pub fn take() -> Result<Self> {
        let mut all = ALL.borrow_mut();
        if let Some(free) = all.free.pop() {
            return Ok(Self(free.0));
        }
        let next = all.files.len() as u32;
        if next == HANDLES {
            return Err(Errno::ENFILE);
        }
        all.files.push(Weak::new());
        Ok(Self(next))
    }

    /// For a request that is to install it.
    pub fn as_new(&self) -> NewHandle {
        NewHandle(self.0)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        ALL.borrow_mut().free.push(core::cmp::Reverse(self.0));
    }
}

/// Which way data goes.
#[derive(Clone, Copy)]
pub enum Direction {
    In,
    Out,
}

/// Who has an open file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// This process alone.
    Us,
    /// We opened it, and have given it to others.
    Lent,
    /// Another process opened it.
    Others,
}

/// Who waits for a file.
#[derive(Default)]
pub struct Readiness {
    /// Whether it is notified at each edge.
    pub is_watched: Cell<bool>,
    pub waiters: Queue,
    /// By [`Direction`].
    turns: [Turns; 2],
    pub interests: RefCell<Vec<Rc<Interest>>>,
}

/// The bytes that the delegate reads ahead in a regular file or a socket.
#[derive(Default)]
pub struct ReadAhead {
    /// Present while that goes on.
    pub ring: RefCell<Option<Drainer<'static>>>,
    /// Reads in a row with no seek and no other news.
    pub streak: Cell<u32>,
}

pub struct Regular {
    pub inode: Rc<Inode>,
    pub ahead: ReadAhead,
    pub credit: Cell<super::output::Credit>,
}

#[derive(Default)]
pub struct Socket {
    pub ahead: ReadAhead,
    /// Held while its buffering starts or ends.
    pub starting: Mutex,
    /// It has an option that buffers would defeat.
    pub is_unbufferable: Cell<bool>,
    /// It has been buffered, or never may be.
    pub is_decided: Cell<bool>,
    /// Bytes written behind, modulo 2³².
    pub written: Cell<u32>,
    /// By [`Direction`], or 0.
    pub timeouts: [Cell<u64>; 2],
    pub(super) pair: OnceCell<super::pair::End>,
}

/// What only one kind of file has.
enum Body {
    Regular(Regular),
    Socket(Socket),
    Other,
}

pub struct File {
    pub handle: u32,
    pub kind: Kind,
    /// What `F_GETFL` gives.
    pub flags: Cell<u32>,
    pub owner: Cell<Owner>,
    /// The delegate has its flags, for all who have it.
    pub shares_flags: Cell<bool>,
    pub readiness: Readiness,
    /// Set for some remote folders, below which the sandbox can look names up all the same.
    pub origin: OnceCell<Origin>,
    local: Option<Local>,
    /// It counts among the watched remote files.
    has_line: Cell<bool>,
    body: Body,
    pub(super) contents: OnceCell<Box<dyn VirtualFile>>,
}

impl File {
    fn blank(
        handle: u32,
        kind: Kind,
        flags: u32,
        inode: (u64, u64),
        owner: Owner,
        local: Option<Local>,
    ) -> Self {
        ALL.borrow_mut().remote += usize::from(local.is_none());
        let body = match kind {
            Kind::File if local.is_some() => Body::Other,
            Kind::File => Body::Regular(Regular {
                inode: Inode::get(inode),
                ahead: ReadAhead::default(),
                credit: Cell::default(),
            }),
            Kind::ByteSocket | Kind::MessageSocket | Kind::Tcp => Body::Socket(Socket::default()),
            Kind::Plain | Kind::Pollable => Body::Other,
        };
        Self {
            handle,
            kind,
            flags: Cell::new(flags),
            owner: Cell::new(owner),
            shares_flags: Cell::new(false),
            readiness: Readiness::default(),
            origin: OnceCell::new(),
            local,
            has_line: Cell::new(false),
            body,
            contents: OnceCell::new(),
        }
    }

    #[inline]
    pub fn local(&self) -> Option<&Local> {
        self.local.as_ref().filter(|_| platform::CALLS_HOST)
    }

    /// As [`local`](Self::local), unless the library OS serves all its contents.
    #[inline]
    pub fn in_kernel(&self) -> Option<&Local> {
        self.local()
            .filter(|_| self.as_virtual().is_none() || self.epoll().is_some())
    }

    #[inline]
    pub fn regular(&self) -> Option<&Regular> {
        match &self.body {
            Body::Regular(regular) => Some(regular),
            _ => None,
        }
    }

    /// For a regular file that is remote.
    #[inline]
    pub fn inode(&self) -> Option<&Rc<Inode>> {
        self.regular().map(|it| &it.inode)
    }

    #[inline]
    pub fn socket(&self) -> Result<&Socket> {
        match &self.body {
            Body::Socket(socket) => Ok(socket),
            _ => Err(Errno::ENOTSOCK),
        }
    }

    #[inline]
    pub fn ahead(&self) -> Option<&ReadAhead> {
        match &self.body {
            Body::Regular(Regular { ahead, .. }) | Body::Socket(Socket { ahead, .. }) => {
                Some(ahead)
            }
            Body::Other => None,
        }
    }

    #[inline]
    pub fn reads_ahead(&self) -> bool {
        self.ahead().is_some_and(|it| it.ring.borrow().is_some())
    }

    #[inline]
    pub fn epoll(&self) -> Option<&Epoll> {
        self.downcast()
    }

    /// For a descriptor that the sandbox has, or with `None` for a handle of the delegate's.
    pub fn with(handle: Handle, it: Description, owner: Owner, local: Option<Local>) -> Rc<Self> {
        let handle = core::mem::ManuallyDrop::new(handle).0;
        let is_shared = owner != Owner::Us && (local.is_some() || !it.is_inherited);
        let file = Rc::new(Self::blank(
            handle, it.kind, it.flags, it.inode, owner, local,
        ));
        file.shares_flags.set(is_shared && it.flags & O_PATH == 0);
        ALL.borrow_mut().files[handle as usize] = Rc::downgrade(&file);
        file
    }

    fn installed(handle: Handle, description: Description, owner: Owner) -> Rc<Self> {
        // Without room for the descriptor, every call on it fails.
        let passed = || {
            platform::take_passed(handle.0)
                .unwrap_or_else(|_| Some(Local::new(Fd::own(usize::MAX), false)))
        };
        let local = link::is_direct().then(passed).flatten();
        Self::with(handle, description, owner, local)
    }

    /// For a handle that the delegate has just installed. Of `flags`, `O_NONBLOCK` counts.
    pub fn new(handle: Handle, description: Description, flags: u32) -> Rc<Self> {
        let file = Self::installed(handle, description, Owner::Us);
        file.set_nonblocking(flags & O_NONBLOCK != 0);
        // The delegate lets nothing block.
        if let Some(local) = file.local().filter(|_| file.flags.get() & O_PATH == 0) {
            let _ = local.fd.control(F_SETFL, file.flags.get() & !FASYNC);
        }
        file
    }

    /// For one that another process opened.
    pub fn foreign(handle: Handle, description: Description) -> Rc<Self> {
        Self::installed(handle, description, Owner::Others)
    }

    /// For a descriptor that the sandbox has just opened by itself.
    #[inline]
    pub fn direct(fd: Fd, kind: Kind, flags: u32) -> Result<Rc<Self>> {
        let description = Description {
            kind,
            flags,
            inode: (0, 0),
            is_inherited: false,
        };
        Ok(Self::with(
            Handle::take()?,
            description,
            Owner::Us,
            Some(Local::new(fd, false)),
        ))
    }

    /// A copy of a remote file's descriptor.
    pub fn borrow_descriptor(&self) -> Result<Fd> {
        self.call(request::PassFd {})?;
        Ok(platform::take_passed(self.handle)?.ok_or(Errno::EIO)?.fd)
    }

    /// What a child has in its place, but for an epoll set's interests.
    pub fn for_child(&self) -> Rc<Self> {
        let inode = self.inode().map_or((0, 0), |inode| inode.key);
        let mut file = Self::blank(
            self.handle,
            self.kind,
            self.flags.get(),
            inode,
            Owner::Others,
            self.local().map(Local::for_child),
        );
        file.shares_flags = self.shares_flags.clone();
        file.origin = self.origin.clone();
        if let (Body::Socket(new), Ok(old)) = (&mut file.body, self.socket()) {
            new.timeouts = old.timeouts.clone();
        }
        let file = Rc::new(file);
        self.as_virtual().inspect(|it| it.copy_to(&file));
        file
    }

    pub fn set_nonblocking(&self, on: bool) {
        self.flags
            .set(self.flags.get() & !O_NONBLOCK | if on { O_NONBLOCK } else { 0 });
    }

    #[inline]
    pub fn is_socket(&self) -> bool {
        self.socket().is_ok()
    }

    /// Whether it can fail to be ready.
    #[inline]
    pub fn is_pollable(&self) -> bool {
        !matches!(self.kind, Kind::File | Kind::Plain)
    }

    /// Fails unless it was opened for data to go this way.
    #[inline]
    pub fn check(&self, way: Direction) -> Result<()> {
        let only = [O_RDONLY, O_WRONLY][way as usize];
        let mode = self.flags.get() & (O_ACCMODE | O_PATH);
        if self.epoll().is_some() {
            Err(Errno::EINVAL)
        } else if mode == only || mode == O_RDWR {
            Ok(())
        } else {
            Err(Errno::EBADF)
        }
    }

    #[inline]
    pub fn may_buffer(&self) -> bool {
        !link::settings().write_through
            && self.handle < STREAMS
            && self.flags.get() & (O_DSYNC | O_DIRECT) == 0
            && self.inode().is_none_or(|inode| inode.may_buffer())
    }

    /// What the delegate says of a buffered handle.
    #[inline]
    pub fn status(&self) -> Status {
        Status::load(region().stream(self.handle))
    }

    /// Makes a request about it that has no bytes.
    pub fn call<R: Request>(&self, request: R) -> Result<R::Reply> {
        Slot::take().call(self.handle, request)
    }

    /// A slot for reading or writing, which a signal interrupts unless it is a disk's.
    #[inline]
    pub fn slot(&self) -> Slot {
        Slot::take().interruptible(self.is_pollable())
    }

    /// `Read` or `Write`. A regular file is always ready, and is no pipe.
    #[inline]
    pub fn transfer(&self, slot: &mut Slot, request: impl Request<Reply = usize>) -> Result {
        match slot.call(self.handle, request) {
            Err(Errno::EAGAIN | Errno::EPIPE) if self.kind == Kind::File => Err(Errno::EIO),
            result => result,
        }
    }

    /// Has it notified at each edge from now on.
    pub fn watch(&self) -> Result<()> {
        if !self.readiness.is_watched.get() {
            match self.local() {
                Some(local) => local.arm(self.handle, EPOLLET)?,
                None => self.call(request::Watch {})?,
            }
            self.note_watched();
        }
        Ok(())
    }

    pub fn note_watched(&self) {
        self.readiness.is_watched.set(true);
        if self.local().is_none() && !self.has_line.replace(true) {
            ALL.borrow_mut().watched += 1;
        }
    }

    /// Sees to it that it is notified when it has one of these events. Unless it is local or
    /// was watched already, an edge may have been missed, so the caller must look again first.
    #[inline]
    pub fn await_events(&self, events: u32) -> Result<()> {
        match self.in_kernel() {
            _ if !self.is_pollable() => Ok(()),
            Some(local) => local.arm(self.handle, events | POLLERR),
            None => self.watch(),
        }
    }

    /// Tells all who wait for it that its readiness may have changed.
    pub fn notify(&self) {
        self.readiness.waiters.wake();
        self.readiness
            .interests
            .borrow()
            .iter()
            .for_each(Interest::notify);
        if self.flags.get() & FASYNC != 0 {
            crate::sys::notices::note_edge(self);
        }
    }

    /// Another process that has the socket may have changed it.
    fn current_timeout(&self, socket: &Socket, way: Direction) -> u64 {
        use linux_raw_sys::net::{SO_RCVTIMEO_OLD, SO_SNDTIMEO_OLD, SOL_SOCKET};
        let known = &socket.timeouts[way as usize];
        if self.owner.get() != Owner::Us && self.as_virtual().is_none() {
            let (mut slot, mut value) = (Slot::take(), [[0; 8]; 2]);
            let name = [SO_RCVTIMEO_OLD, SO_SNDTIMEO_OLD][way as usize] as i32;
            let (level, room) = (SOL_SOCKET as i32, size_of_val(&value));
            if slot.call(self.handle, request::GetOption { level, name, room }) == Ok(room) {
                slot.bytes(0, room).read(0, value.as_flattened_mut());
                known.set(time::from_timeval(value.map(i64::from_ne_bytes)).unwrap_or(0));
            }
        }
        known.get()
    }

    /// Repeats an attempt for as long as it gives `EAGAIN`, if the file blocks.
    #[inline]
    pub fn block_on<T>(
        &self,
        way: Direction,
        may_wait: bool,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let never_waits = self.flags.get() & O_NONBLOCK != 0 && !self.shares_flags.get();
        if !may_wait || never_waits || !self.is_pollable() {
            return attempt();
        }
        match attempt() {
            Err(Errno::EAGAIN) if self.current_flags() & O_NONBLOCK == 0 => {}
            done => return done,
        }
        let timeout = self.socket().map_or(0, |it| self.current_timeout(it, way));
        let deadline = if timeout == 0 {
            NEVER
        } else {
            time::after(timeout)
        };
        let failure = |errno| match errno {
            Errno::ETIMEDOUT => Errno::EAGAIN,
            _ if timeout != 0 => wait::never_restart(errno),
            _ => errno,
        };
        let _turn = self.readiness.turns[way as usize]
            .take(deadline)
            .map_err(failure)?;
        loop {
            let token = WaitToken::take();
            self.readiness.waiters.join();
            let was_watched = self.in_kernel().is_some() || self.readiness.is_watched.get();
            match attempt() {
                Err(Errno::EAGAIN) => {}
                done => return done,
            }
            self.await_events([READABLE, WRITABLE][way as usize])?;
            // News that keeps coming must not keep a signal waiting.
            if signal::is_due() {
                wait::pause(deadline).map_err(failure)?;
            } else if was_watched {
                token.wait(deadline).map_err(failure)?;
            }
        }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        crate::platform::end_loan(Some(self.handle));
        self.readiness
            .interests
            .take()
            .iter()
            .for_each(|it| it.withdraw());
        if let Some(local) = self.local() {
            local.disarm();
            shortcut::await_unused(&local.fd);
        }
        let mut all = ALL.borrow_mut();
        all.files[self.handle as usize] = Weak::new();
        all.remote -= usize::from(self.local.is_none());
        all.watched -= usize::from(self.has_line.get());
        if self.has_host_file() && self.local.is_none() {
            all.dropped.push(Handle(self.handle));
        } else {
            all.free.push(core::cmp::Reverse(self.handle));
        }
    }
}

/// What closing one of a file's descriptors does.
pub fn close(file: Rc<File>) -> Result {
    if !file.has_host_file() {
        return Ok(0);
    }
    let (handle, is_last) = (file.handle, Rc::strong_count(&file) == 1);
    if is_last && file.local().is_none() {
        drop(file);
        let _number = ALL.borrow_mut().dropped.pop();
        return Slot::take().call(handle, request::Close {}).map(|()| 0);
    }
    // Closing any descriptor of a file ends the process's record locks on it.
    if !is_last && file.kind == Kind::File && file.flags.get() & O_PATH == 0 {
        let whole = [F_UNLCK.into(), 0, 0, 0].map(u64::to_ne_bytes);
        if let Some(local) = file.local().filter(|_| has_locks()) {
            let _ = local.lock(F_SETLK, whole.as_ptr() as usize);
        } else if file.inode().is_some_and(|inode| inode.is_locked.take()) {
            let mut slot = Slot::take();
            slot.put(0, whole.as_flattened());
            let _ = slot.call(handle, request::Lock { command: F_SETLK });
        }
    }
    Ok(0)
}

fn find(handle: u32) -> Option<Rc<File>> {
    ALL.borrow().files.get(handle as usize)?.upgrade()
}

/// The sandbox's descriptor for a handle, if its file is local.
#[inline]
pub fn descriptor_of(handle: u32) -> Option<usize> {
    Some(find(handle)?.local()?.fd.raw())
}

pub fn is_any_remote() -> bool {
    ALL.borrow().remote != 0
}

#[inline]
pub fn is_any_watched() -> bool {
    ALL.borrow().watched != 0
}

/// Closes the handles of files that went when a call was done with them.
#[inline]
pub fn close_dropped() {
    let next = || ALL.borrow_mut().dropped.pop();
    while let Some(handle) = next() {
        let _ = Slot::take().call(handle.0, request::Close {});
    }
}

/// In a child: these are all the files, by handle.
pub fn after_fork(files: &BTreeMap<u32, Rc<File>>) {
    let all = &mut *ALL.borrow_mut();
    // What only the parent's other threads held must not keep a pipe open.
    for lost in all
        .files
        .iter()
        .filter_map(Weak::upgrade)
        .filter(|it| !files.contains_key(&it.handle))
    {
        drop(lost.local().map(Local::for_child));
    }
    (all.remote, all.watched) = (files.values().filter(|it| it.local().is_none()).count(), 0);
    core::mem::forget(core::mem::take(&mut all.dropped));
    let count = files.last_key_value().map_or(0, |(&last, _)| last + 1);
    let file = |handle| files.get(&handle).map_or(Weak::new(), Rc::downgrade);
    all.files = (0..count).map(file).collect();
    let free = (0..count).filter(|handle| !files.contains_key(handle));
    all.free = free.map(core::cmp::Reverse).collect();
}

/// A virtual interrupt on a handle's line.
pub fn interrupt(handle: u32) {
    if let Some(file) = find(handle) {
        file.local().inspect(|it| it.note_event());
        file.notify();
    }
}
