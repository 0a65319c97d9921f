//! The sandbox's own descriptors.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::mem::MaybeUninit;

use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::how::EMPTY_PATH;
use crate::{Errno, Result, lock, platform};

/// A descriptor of the host's, which the program never sees. Dropping it closes it.
pub struct Fd(usize);

impl Fd {
    /// For a number that the kernel has just given, or that the sandbox started with.
    #[inline]
    pub fn own(number: usize) -> Self {
        Self(number)
    }

    #[inline]
    pub fn raw(&self) -> usize {
        self.0
    }

    /// Gives up the number, which stays open.
    pub fn leak(self) -> usize {
        core::mem::ManuallyDrop::new(self).0
    }

    /// An `fcntl` command that takes a number.
    #[inline]
    pub fn control(&self, command: u32, value: u32) -> Result {
        // SAFETY: the filter lets a command take a pointer only for locks, which do not come here.
        unsafe { platform::host_call(Sysno::fcntl, [self.0, command as usize, value as usize]) }
    }
}

impl Drop for Fd {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it touches no memory. Only a network file system fails it, and its files are remote.
        let _ = unsafe { platform::host_call(Sysno::close, [self.0]) };
    }
}

/// `statx` of a descriptor.
#[inline]
pub fn status(fd: usize, flags: u32, mask: u32) -> Result<statx> {
    loop {
        match lock::unlocked(|| status_unlocked(fd, flags, mask)) {
            // As in [`super::call`].
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

/// One try, for a caller that does not hold the lock.
#[inline(always)]
pub fn status_unlocked(fd: usize, flags: u32, mask: u32) -> Result<statx> {
    let mut status = MaybeUninit::<statx>::uninit();
    let (flags, to) = (
        (flags | AT_EMPTY_PATH) as usize,
        status.as_mut_ptr() as usize,
    );
    // SAFETY: on success the kernel has filled the whole structure, which is integers.
    unsafe {
        platform::host_call(Sysno::statx, [fd, EMPTY_PATH, flags, mask as usize, to])?;
        Ok(status.assume_init())
    }
}

/// What a file has that the sandbox holds by itself.
pub struct Local {
    pub fd: Fd,
    pub is_terminal: bool,
    /// The kernel has refused `RWF_NOWAIT` on it.
    pub(super) always_waits: Cell<bool>,
    /// The events that the [`poller`](super::poller) is to report once, if the file is in its set.
    pub(super) armed: Cell<Option<u32>>,
    /// The program's numbers for it in epoll sets. The first stands for `fd`, and the others for copies.
    pub(super) aliases: RefCell<Vec<(i32, Option<Fd>)>>,
}

impl Local {
    #[inline]
    pub fn new(fd: Fd, is_terminal: bool) -> Self {
        Self {
            fd,
            is_terminal,
            always_waits: Cell::new(false),
            armed: Cell::new(None),
            aliases: RefCell::default(),
        }
    }

    /// In a child: a second owner of its descriptors. The first is never used or dropped there.
    pub fn for_child(&self) -> Self {
        let copy = Self::new(Fd(self.fd.0), self.is_terminal);
        copy.aliases.swap(&self.aliases);
        copy
    }
}
