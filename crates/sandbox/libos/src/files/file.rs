//! An open file: a handle of the delegate, and what we keep about it.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell, RefCell};

use limen_protocol::command::LogCommand;
use limen_protocol::layout::{HANDLES, STREAMS};
use limen_protocol::reply::{Description, Kind};
use limen_protocol::request::{self, NewHandle, Request};
use limen_protocol::stream::{Drainer, OUTPUT_ENDED, Status};
use linux_raw_sys::general::*;

use super::epoll::{Epoll, Interest};
use super::inode::Inode;
use super::virtual_file::VirtualFile;
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::platform::region;
use crate::task::signal::{self, Info};
use crate::task::timer::NEVER;
use crate::task::wait::{Mutex, Queue, WaitToken};
use crate::task::{time, wait};
use crate::{Errno, Result};

struct Handles {
    /// By handle.
    files: Vec<Weak<File>>,
    /// The lowest first, since only low handles can be buffered.
    free: alloc::collections::BinaryHeap<core::cmp::Reverse<u32>>,
    /// Those whose files are gone, to be closed when waiting is possible.
    dropped: Vec<Handle>,
}

static ALL: Locked<Handles> = Locked::new(Handles {
    files: Vec::new(),
    free: alloc::collections::BinaryHeap::new(),
    dropped: Vec::new(),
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
    /// Whether the delegate raises its line.
    pub is_watched: Cell<bool>,
    /// `F_SETOWN` has named this process.
    pub is_owned: Cell<bool>,
    pub waiters: Queue,
    pub interests: RefCell<Vec<Rc<Interest>>>,
}

/// The bytes that the delegate reads ahead in a regular file or a socket.
#[derive(Default)]
pub struct ReadAhead {
    /// Present while that goes on.
    pub ring: RefCell<Option<Drainer<'static>>>,
    /// Reads in a row with no seek; for a socket, those that found nothing.
    pub streak: Cell<u32>,
}

pub struct Regular {
    pub inode: Rc<Inode>,
    pub ahead: ReadAhead,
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
    /// `TCP_CORK` was last set, so its bytes are not urgent.
    pub is_corked: Cell<bool>,
    /// By [`Direction`], or 0.
    pub timeouts: [Cell<u64>; 2],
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
    body: Body,
    pub(super) contents: OnceCell<Box<dyn VirtualFile>>,
}

impl File {
    fn blank(handle: u32, kind: Kind, flags: u32, inode: (u64, u64), owner: Owner) -> Self {
        let body = match kind {
            Kind::File => Body::Regular(Regular {
                inode: Inode::get(inode),
                ahead: ReadAhead::default(),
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
            body,
            contents: OnceCell::new(),
        }
    }

    /// For a regular file.
    #[inline]
    pub fn inode(&self) -> Option<&Rc<Inode>> {
        match &self.body {
            Body::Regular(regular) => Some(&regular.inode),
            _ => None,
        }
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

    fn with(handle: Handle, it: Description, owner: Owner) -> Rc<Self> {
        let handle = core::mem::ManuallyDrop::new(handle).0;
        let file = Rc::new(Self::blank(handle, it.kind, it.flags, it.inode, owner));
        file.shares_flags
            .set(owner != Owner::Us && !it.is_inherited && it.flags & O_PATH == 0);
        ALL.borrow_mut().files[handle as usize] = Rc::downgrade(&file);
        file
    }

    /// For a handle that the delegate has just installed. Of `flags`, `O_NONBLOCK` counts.
    pub fn new(handle: Handle, description: Description, flags: u32) -> Rc<Self> {
        let file = Self::with(handle, description, Owner::Us);
        file.set_nonblocking(flags & O_NONBLOCK != 0);
        file
    }

    /// For one that another process opened.
    pub fn foreign(handle: Handle, description: Description) -> Rc<Self> {
        Self::with(handle, description, Owner::Others)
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
        );
        file.shares_flags = self.shares_flags.clone();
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
        self.handle < STREAMS
            && self.flags.get() & (O_DSYNC | O_DIRECT) == 0
            && !link::settings().write_through
            && self.inode().is_none_or(|inode| inode.may_buffer())
    }

    /// Whether it is a local regular file, open for reading, that a [`LogCommand`] may name.
    #[inline]
    pub fn suits_log_commands(&self) -> bool {
        self.handle < STREAMS
            && self.as_virtual().is_none()
            && self.flags.get() & O_ACCMODE == O_RDONLY
            && self.owner.get() == Owner::Us
            && !link::settings().write_through
            && self.inode().is_some_and(|it| !it.has_had_lock.get())
            && self.status().flags & OUTPUT_ENDED == 0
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

    /// Has the delegate raise the handle's line from now on.
    pub fn watch(&self) -> Result<()> {
        if !self.readiness.is_watched.get() {
            self.call(request::Watch {})?;
            self.readiness.is_watched.set(true);
        }
        Ok(())
    }

    /// Tells all who wait for it that its readiness may have changed.
    pub fn notify(&self) {
        self.readiness.waiters.wake();
        self.readiness
            .interests
            .borrow()
            .iter()
            .for_each(Interest::notify);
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
        let timeout = self
            .socket()
            .map_or(0, |it| it.timeouts[way as usize].get());
        let deadline = if timeout == 0 {
            NEVER
        } else {
            time::after(timeout)
        };
        loop {
            let (token, was_watched) = (WaitToken::take(), self.readiness.is_watched.get());
            self.readiness.waiters.join();
            match attempt() {
                Err(Errno::EAGAIN) if self.current_flags() & O_NONBLOCK != 0 => {
                    return Err(Errno::EAGAIN);
                }
                Err(Errno::EAGAIN) if was_watched => {}
                Err(Errno::EAGAIN) => {
                    self.watch()?;
                    continue;
                }
                done => return done,
            }
            token.wait(deadline).map_err(|errno| match errno {
                Errno::ETIMEDOUT => Errno::EAGAIN,
                _ if timeout != 0 => wait::never_restart(errno),
                _ => errno,
            })?;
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
        let mut all = ALL.borrow_mut();
        all.files[self.handle as usize] = Weak::new();
        if self.has_host_file() {
            all.dropped.push(Handle(self.handle));
        } else {
            all.free.push(core::cmp::Reverse(self.handle));
        }
    }
}

/// What closing one of a file's descriptors does. Gives a deferred error, if there
/// is one. Unless the program will hear of that, it fails the run.
pub fn close(file: Rc<File>, is_heard: bool) -> Result {
    if !file.has_host_file() {
        return Ok(0);
    }
    let handle = file.handle;
    if Rc::strong_count(&file) == 1 {
        // Such a close cannot fail, and ends no lock.
        let is_behind = file.suits_log_commands();
        drop(file);
        let _number = ALL.borrow_mut().dropped.pop();
        if is_behind {
            link::append_command(LogCommand::Close { file: handle });
            link::note_effect();
            return Ok(0);
        }
        let ignores_result = !is_heard;
        return Slot::take()
            .call(handle, request::Close { ignores_result })
            .map(|()| 0);
    }
    let is_open = file.flags.get() & O_PATH == 0;
    if file
        .inode()
        .is_some_and(|inode| is_open && inode.is_locked.take())
    {
        // A `struct flock` for the whole file.
        let mut slot = Slot::take();
        slot.put(
            0,
            [F_UNLCK.into(), 0, 0, 0]
                .map(u64::to_ne_bytes)
                .as_flattened(),
        );
        let _ = slot.call(handle, request::Lock { command: F_SETLK });
    }
    Ok(0)
}

/// Closes the handles of files that went when a call was done with them.
#[inline]
pub fn close_dropped() {
    let next = || ALL.borrow_mut().dropped.pop();
    while let Some(handle) = next() {
        let ignores_result = true;
        let _ = Slot::take().call(handle.0, request::Close { ignores_result });
    }
}

/// In a child: these are all the files, by handle.
pub fn after_fork(files: &BTreeMap<u32, Rc<File>>) {
    let all = &mut *ALL.borrow_mut();
    core::mem::forget(core::mem::take(&mut all.dropped));
    let count = files.last_key_value().map_or(0, |(&last, _)| last + 1);
    let file = |handle| files.get(&handle).map_or(Weak::new(), Rc::downgrade);
    all.files = (0..count).map(file).collect();
    let free = (0..count).filter(|handle| !files.contains_key(handle));
    all.free = free.map(core::cmp::Reverse).collect();
}

/// A virtual interrupt on a handle's line.
pub fn interrupt(handle: u32) {
    let file = ALL
        .borrow()
        .files
        .get(handle as usize)
        .and_then(Weak::upgrade);
    if let Some(file) = file {
        file.notify();
        // An edge is not always news, so this must never be what ends the program.
        let is_async = file.readiness.is_owned.get() && file.flags.get() & FASYNC != 0;
        if is_async && signal::action(SIGIO).handler != signal::DEFAULT {
            let _ = signal::send(Info::new(SIGIO, SI_KERNEL as i32, [0, 0]), None);
        }
    }
}
