//! Descriptors that tell of time and of changes to files.

use std::ffi::CString;

use libc::{
    CLOCK_BOOTTIME, CLOCK_MONOTONIC, CLOCK_REALTIME, IN_DONT_FOLLOW, O_CLOEXEC, O_NONBLOCK,
};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Answer, Call, done, value};
use crate::delegate::handle::Handle;
use crate::fault::{Result, fail};
use crate::sys::{self, fd, input, word};
use limen_policy::fs::file::proc_fd_path;
use limen_policy::fs::file::{Access, Storage};
use limen_policy::view::walk::Last;

const OURS: u64 = word(O_CLOEXEC | O_NONBLOCK);

impl Call<'_> {
    pub(super) fn timerfd(&self, new: u64, clock: i32) -> Result<Answer> {
        // The others would wake the machine.
        if !matches!(clock, CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME) {
            return fail(Errno::INVAL);
        }
        // SAFETY: it takes numbers and gives a descriptor.
        let timer = unsafe { sys::open(libc::SYS_timerfd_create, [word(clock), OURS]) }?;
        self.install(new, Handle::nameless(timer, OFlags::RDWR, None)?)
    }

    pub(super) fn timer(&self, sets: bool, flags: u64) -> Result<Answer> {
        let (timer, new) = (
            fd(self.handle()?),
            self.copy(0, size_of::<libc::itimerspec>()),
        );
        // SAFETY: they read a `struct itimerspec`, and write one that fits the buffer.
        unsafe {
            match sets {
                true => sys::call(
                    libc::SYS_timerfd_settime,
                    [timer, flags, input(&new[..]), self.out()],
                ),
                false => sys::call(libc::SYS_timerfd_gettime, [timer, self.out()]),
            }
        }?;
        done()
    }

    pub(super) fn inotify(&self, new: u64) -> Result<Answer> {
        // SAFETY: it takes a number and gives a descriptor.
        let group = unsafe { sys::open(libc::SYS_inotify_init1, [OURS]) }?;
        self.install(new, Handle::nameless(group, OFlags::RDONLY, None)?)
    }

    /// Events tell a folder's names, so it must be one that may be listed.
    pub(super) fn add_watch(&self, group: u32, mask: u32) -> Result<Answer> {
        let group = self.process.handles.get(group).ok_or(Errno::BADF)?;
        let last = if mask & IN_DONT_FOLLOW == 0 {
            Last::Follow
        } else {
            Last::Keep
        };
        let file = self.subject(last)?.file;
        self.view().need(&file, Access::Read)?;
        if file.storage == Storage::Proc {
            return fail(Errno::ACCESS);
        }
        let path = CString::new(proc_fd_path(&file)).map_err(|_| Errno::INVAL)?;
        let args = [fd(&group), input(&*path), (mask & !IN_DONT_FOLLOW).into()];
        // SAFETY: the path is a C string.
        value(unsafe { sys::call(libc::SYS_inotify_add_watch, args) }?)
    }

    pub(super) fn remove_watch(&self, watch: u64) -> Result<Answer> {
        // SAFETY: it takes a number.
        unsafe { self.numeric(libc::SYS_inotify_rm_watch, [watch, 0, 0]) }?;
        done()
    }
}
