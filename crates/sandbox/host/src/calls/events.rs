//! Descriptors that tell of time and of changes to files.

use std::ffi::CString;

use libc::{
    CLOCK_BOOTTIME, CLOCK_MONOTONIC, CLOCK_REALTIME, IN_DONT_FOLLOW, O_CLOEXEC, O_NONBLOCK,
};
use limen_protocol::reply::Description;
use limen_protocol::request;
use limen_protocol::size;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Call;
use crate::delegate::handle::Handle;
use crate::fault::{Result, fail};
use crate::sys::{self, fd, input, word};
use limen_policy::fs::file::proc_fd_path;
use limen_policy::fs::file::{Access, Storage};
use limen_policy::view::walk::Last;

const OURS: u64 = word(O_CLOEXEC | O_NONBLOCK);

impl Call<'_> {
    pub(super) fn timerfd(
        &self,
        request::Timerfd { new, clock }: request::Timerfd,
    ) -> Result<Description> {
        // The others would wake the machine.
        if !matches!(clock, CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME) {
            return fail(Errno::INVAL);
        }
        // SAFETY: it takes numbers and gives a descriptor.
        let timer = unsafe { sys::open(libc::SYS_timerfd_create, [word(clock), OURS]) }?;
        self.install(new, Handle::nameless(timer, OFlags::RDWR, None)?)
    }

    pub(super) fn timer(&self, request::Timer { sets, flags }: request::Timer) -> Result<()> {
        let (timer, new) = (
            fd(self.handle()?),
            self.copy(0, size_of::<libc::itimerspec>()),
        );
        // SAFETY: they read a `struct itimerspec`, and write one that fits the buffer.
        unsafe {
            match sets {
                true => sys::call(
                    libc::SYS_timerfd_settime,
                    [timer, flags.into(), input(&new[..]), self.out()],
                ),
                false => sys::call(libc::SYS_timerfd_gettime, [timer, self.out()]),
            }
        }?;
        Ok(())
    }

    pub(super) fn inotify(
        &self,
        request::Inotify { new }: request::Inotify,
    ) -> Result<Description> {
        // SAFETY: it takes a number and gives a descriptor.
        let group = unsafe { sys::open(libc::SYS_inotify_init1, [OURS]) }?;
        self.install(new, Handle::nameless(group, OFlags::RDONLY, None)?)
    }

    /// Events tell a folder's names, so it must be one that may be listed.
    pub(super) fn add_watch(
        &self,
        request::AddWatch { inotify, mask }: request::AddWatch,
    ) -> Result<usize> {
        let group = self.process.handles.get(inotify.0).ok_or(Errno::BADF)?;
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
        Ok(size(unsafe {
            sys::call(libc::SYS_inotify_add_watch, args)
        }?))
    }

    pub(super) fn remove_watch(
        &self,
        request::RemoveWatch { watch }: request::RemoveWatch,
    ) -> Result<()> {
        // SAFETY: it takes a number.
        unsafe { self.numeric(libc::SYS_inotify_rm_watch, [word(watch), 0, 0]) }?;
        Ok(())
    }
}
