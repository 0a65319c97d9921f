//! Locks, and the permitted `fcntl` and `ioctl` commands.

use limen_protocol::call::ioctl_sizes;
use limen_protocol::request;
use limen_protocol::size;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;

use super::Call;
use crate::delegate::handle::{nonblock_marker, set_nonblock_marker};
use crate::fault::{Fault, Result, fail};
use crate::rpc::{self, Method};
use crate::sys::{self, fd, output, word};
use limen_policy::view::walk::defer_if_remote;

const F_CREATED_QUERY: i32 = 1028;
/// What `F_SETFL` may change. `O_ASYNC` would have the kernel send signals.
const SETTABLE: OFlags = OFlags::APPEND.union(OFlags::DIRECT).union(OFlags::NOATIME);

impl Call<'_> {
    /// Tries for a lock at once, and leaves any waiting to a worker.
    fn try_or_wait(&self, waits: bool, attempt: impl FnOnce(bool) -> Result<u64>) -> Result<()> {
        defer_if_remote(&self.handle()?.file, self.on_worker)?;
        match attempt(waits && self.on_worker) {
            Err(Fault::Errno(Errno::AGAIN)) if waits && !self.on_worker => Err(Fault::Blocks),
            result => result.map(drop),
        }
    }

    pub(super) fn flock(&self, args: request::Flock) -> Result<()> {
        let operation = sys::int(args.operation.into());
        self.try_or_wait(operation & libc::LOCK_NB == 0, |wait| {
            let operation = if wait {
                operation
            } else {
                operation | libc::LOCK_NB
            };
            // SAFETY: it takes a number.
            unsafe { self.numeric(libc::SYS_flock, [word(operation), 0, 0]) }
        })
    }

    pub(super) fn lock(&self, args: request::Lock) -> Result<()> {
        let command = sys::int(args.command.into());
        let prompt = match command {
            libc::F_GETLK | libc::F_SETLK | libc::F_OFD_GETLK | libc::F_OFD_SETLK => command,
            libc::F_SETLKW => libc::F_SETLK,
            libc::F_OFD_SETLKW => libc::F_OFD_SETLK,
            _ => return fail(Errno::INVAL),
        };
        self.try_or_wait(prompt != command, |wait| {
            let mut lock = [0; size_of::<libc::flock>()];
            self.buffer.read(0, &mut lock);
            let command = word(if wait { command } else { prompt });
            // SAFETY: these commands take a `struct flock`.
            unsafe {
                sys::call(
                    libc::SYS_fcntl,
                    [fd(self.handle()?), command, output(&mut lock)],
                )
            }?;
            if matches!(prompt, libc::F_GETLK | libc::F_OFD_GETLK) {
                self.show_pid(&mut lock[std::mem::offset_of!(libc::flock, l_pid)..]);
            }
            self.buffer.write(0, &lock);
            Ok(0)
        })
    }

    pub(super) fn fcntl(&self, args: request::Fcntl) -> Result<usize> {
        let command = sys::int(args.command.into());
        let handle = self.handle()?;
        match command {
            libc::F_SETFL => {
                let old = fcntl_getfl(handle)?;
                let new = (old & !SETTABLE) | (OFlags::from_bits_retain(args.value) & SETTABLE);
                if new != old {
                    fcntl_setfl(handle, new)?;
                }
                Ok(0)
            }
            libc::F_GETPIPE_SZ | libc::F_SETPIPE_SZ | libc::F_GET_SEALS | libc::F_ADD_SEALS => {
                // SAFETY: these commands take a number.
                unsafe { self.numeric(libc::SYS_fcntl, [word(command), args.value.into(), 0]) }
                    .map(size)
            }
            F_CREATED_QUERY => {
                // SAFETY: this command takes no argument.
                unsafe { self.numeric(libc::SYS_fcntl, [word(command), 0, 0]) }.map(size)
            }
            _ => fail(Errno::INVAL),
        }
    }

    pub(super) fn flags(&self, args: request::Flags) -> Result<usize> {
        let handle = self.handle()?;
        if handle.inherited {
            return fail(Errno::INVAL);
        }
        if args.sets {
            set_nonblock_marker(handle, args.is_nonblocking)?;
        }
        let mut flags = fcntl_getfl(handle)? & SETTABLE;
        flags.set(OFlags::NONBLOCK, nonblock_marker(handle) == Some(true));
        Ok(flags.bits() as usize)
    }

    pub(super) fn ioctl(&self, args: request::Ioctl) -> Result<()> {
        let (request, number) = (args.command, args.number);
        let handle = self.handle()?;
        let (takes, gives) = ioctl_sizes(request).ok_or(Errno::NOTTY)?;
        if matches!(request, libc::TIOCGPGRP | libc::TIOCGSID) {
            return self.ask_session(request);
        }
        // Those that give nothing change a terminal, and may wait for its output.
        self.offload_if((gives == 0 && handle.is_terminal) || handle.slow)?;
        // There is room to spare, in case a driver has its own idea of the request.
        let mut data = [0; 1024];
        self.buffer.read(0, &mut data[..takes]);
        if gives == 0 {
            self.check_change(request)?;
        }
        let argument = match request {
            _ if takes + gives == 0 => number.min(u8::MAX.into()),
            _ => output(&mut data),
        };
        // SAFETY: each permitted request takes a small number, or a pointer to a plain structure that fits.
        unsafe { sys::call(libc::SYS_ioctl, [fd(handle), request, argument]) }?;
        if let (libc::FIONREAD, Some(spill), Some(count)) =
            (request, handle.spill(), data.first_chunk_mut())
        {
            *count = (i32::from_ne_bytes(*count) + sys::int(spill.unread())).to_ne_bytes();
        }
        self.buffer.write(0, &data[..gives]);
        Ok(())
    }
}

impl Call<'_> {
    /// Makes the host's pid at the start of `bytes` the one that the program knows. The kernel names
    /// a delegate for what that has done for its process.
    pub(super) fn show_pid(&self, bytes: &mut [u8]) {
        if let Some(pid) = bytes.first_chunk_mut() {
            let real = i32::from_ne_bytes(*pid);
            let sandbox =
                rpc::call(Method::SandboxOf, &[word(real)]).map_or(real, |it| sys::int(it[0]));
            *pid = self.view().ids.shown(sandbox).to_ne_bytes();
        }
    }
}
