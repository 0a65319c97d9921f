//! Calls that move a handle's bytes, and end its life.

use std::ffi::c_long;
use std::os::fd::{AsFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::bytes::Bytes;
use limen_protocol::call::{HERE, Kind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::terminal::times_out;
use super::{Answer, Call, done, value};
use crate::delegate::handle::Handle;
use crate::fault::{Fault, Result, fail};
use crate::keeper::link;
use crate::sys::{self, Way, fd, lock, output, word};
use limen_policy::view::walk::defer_if_remote;

impl Call<'_> {
    pub(super) fn describe(&self) -> Result<Answer> {
        let extra = self.handle()?.description.encode();
        Ok(Answer { value: 0, extra })
    }

    pub(super) fn close(&mut self) -> Result<Answer> {
        if !self.patient {
            self.handle = lock(&self.process.buffers).close(self.process, self.request.handle)?;
            let handle = self.handle()?;
            // With another holder, this is not the close that waits.
            let is_last = self
                .handle
                .as_ref()
                .is_some_and(|handle| Arc::strong_count(handle) == 1);
            self.mind(handle.lingers.load(Relaxed) && is_last)?;
        }
        let handle = self.handle.take().ok_or(Errno::BADF)?;
        if handle.socket.is_none() {
            let nobody_hears = self.request.args[0] == 1;
            if nobody_hears {
                self.process.note_untold(&handle);
            }
            handle.take_deferred()?;
        }
        if let Some(last) =
            Arc::into_inner(handle).and_then(|handle| Arc::into_inner(handle.file.fd))
        {
            // SAFETY: the descriptor is ours to close.
            match unsafe { sys::call(libc::SYS_close, [word(last.into_raw_fd())]) } {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return fail(error),
            }
        }
        done()
    }

    /// `Read` and `Write`.
    #[inline]
    pub(super) fn transfer(&self, way: Way, len: u64, offset: u64) -> Result<Answer> {
        let (handle, bytes) = (self.handle()?, self.payload(0, len));
        if handle.socket.is_some() {
            return match way {
                _ if offset != HERE => fail(Errno::SPIPE),
                Way::In if bytes.is_empty() => done(),
                Way::In => value(self.receive_into(bytes, 0, &mut [], &mut [])?.whole),
                Way::Out => value(self.send_from(bytes, 0, &[], &[])?),
            };
        }
        if let (Way::In, Some(synthetic)) = (way, &handle.synthetic) {
            return self.give(
                lock(synthetic).read(self.view(), handle, bytes.len(), offset)?,
                len,
            );
        }
        if let (Way::Out, Some(error)) = (way, handle.deferred()) {
            handle.told.store(true, Relaxed);
            return fail(error);
        }
        if way == Way::In && handle.is_terminal && !self.patient {
            self.await_foreground(handle)?;
            self.mind(handle.inherited && times_out(handle))?;
        }
        if handle.inherited && handle.kind() == Kind::Pollable && !self.patient && !bytes.is_empty()
        {
            return value(transfer_shared(way, handle, bytes, offset)?);
        }
        self.mind(handle.slow)?;
        value(sys::transfer(way, handle, bytes, offset)?)
    }

    #[inline]
    pub(super) fn seek(&self, offset: u64, whence: u64) -> Result<Answer> {
        let handle = self.handle()?;
        if let Some(synthetic) = &handle.synthetic {
            return value(lock(synthetic).seek(offset as i64, sys::int(whence))?);
        }
        defer_if_remote(&handle.file, self.patient)?;
        // SAFETY: it takes numbers.
        value(unsafe { self.numeric(libc::SYS_lseek, [offset, whence, 0]) }?)
    }

    pub(super) fn dirents(&self, len: u64) -> Result<Answer> {
        let (folder, len) = (self.handle()?, self.payload(0, len).len() as u64);
        self.mind(folder.slow)?;
        // SAFETY: `len` bytes fit the buffer.
        value(unsafe { sys::call(libc::SYS_getdents64, [fd(folder), self.out(), len]) }?)
    }

    pub(super) fn splice(
        &self,
        to: u32,
        mut offsets: [u64; 2],
        len: u64,
        flags: u64,
        is_tee: bool,
    ) -> Result<Answer> {
        let (from, target) = (
            self.handle()?,
            self.process.handles.get(to).ok_or(Errno::BADF)?,
        );
        // Each datagram's address is the policy's to check.
        if from.kind() == Kind::MessageSocket || target.kind() == Kind::MessageSocket {
            return fail(Errno::INVAL);
        }
        if from.is_terminal && !self.patient {
            self.await_foreground(from)?;
        }
        self.mind([from, &target].iter().any(|it| it.slow || it.inherited))?;
        let has_backlog = lock(&self.process.buffers)
            .stream(to)
            .is_some_and(|it| !it.backlog.is_empty());
        if has_backlog || target.spill().is_some_and(|spill| spill.holds_output()) {
            return fail(Errno::AGAIN);
        }
        let spill = from.spill().filter(|spill| spill.has_input());
        let from = spill.as_ref().map_or(fd(from), |spill| fd(&spill.0));
        let [at, to_at] = offsets
            .each_mut()
            .map(|at| if *at == HERE { 0 } else { output(at) });
        let flags = flags | u64::from(libc::SPLICE_F_NONBLOCK);
        // SAFETY: they take numbers, and offsets that are ours.
        value(unsafe {
            match is_tee {
                true => sys::call(libc::SYS_tee, [from, fd(&target), len, flags]),
                false => sys::call(libc::SYS_splice, [from, at, fd(&target), to_at, len, flags]),
            }
        }?)
    }

    pub(super) fn fsync(&self, data_only: bool) -> Result<Answer> {
        let number = if data_only {
            libc::SYS_fdatasync
        } else {
            libc::SYS_fsync
        };
        let answer = self.on_disk(number, [0; 3])?;
        self.handle()?.take_deferred()?;
        Ok(answer)
    }

    /// A call that waits for the disk. It is one of those named where this is used.
    pub(super) fn on_disk(&self, number: c_long, args: [u64; 3]) -> Result<Answer> {
        self.handle()?;
        self.mind(true)?;
        // SAFETY: `fsync`, `fdatasync`, `syncfs`, `sync_file_range` and `fallocate` take numbers.
        unsafe { self.numeric(number, args) }?;
        done()
    }

    pub(super) fn lend(&self) -> Result<Answer> {
        let file = self.handle()?;
        if file.flags().contains(OFlags::PATH) {
            return fail(Errno::BADF);
        }
        if file.file_type != FileType::RegularFile || file.kind() != Kind::File {
            return fail(Errno::NODEV);
        }
        link::send_with(&self.process.lend, &[0], &[file.as_fd()])?;
        done()
    }
}

/// Moves bytes through a description that may be a blocking one.
fn transfer_shared(way: Way, handle: &Handle, bytes: Bytes, offset: u64) -> Result<u64> {
    if handle.takes_nowait.load(Relaxed) {
        match sys::transfer_now(way, handle, bytes, offset) {
            Err(Errno::OPNOTSUPP) => handle.takes_nowait.store(false, Relaxed),
            result => return Ok(result?),
        }
    }
    let (wanted, wrong_mode) = match way {
        Way::In => (PollFlags::IN, OFlags::WRONLY),
        Way::Out => (PollFlags::OUT, OFlags::RDONLY),
    };
    if handle.flags() & OFlags::ACCMODE == wrong_mode {
        return fail(Errno::BADF);
    }
    // Being ready is no promise: someone else may be quicker, or there may be too little room.
    match poll(
        &mut [PollFd::new(handle, wanted)],
        Some(&Timespec::default()),
    )? {
        0 => fail(Errno::AGAIN),
        _ => Err(Fault::Blocks),
    }
}
