//! Calls that move a handle's bytes, and end its life.

use std::ffi::c_long;
use std::os::fd::{AsFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::bytes::Bytes;
use limen_protocol::call::HERE;
use limen_protocol::reply::{Description, Kind};
use limen_protocol::request;
use limen_protocol::size;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::Call;
use super::terminal::times_out;
use crate::delegate::handle::Handle;
use crate::fault::{Fault, Result, fail};
use crate::sys::{self, Direction, fd, lock, output, word};
use limen_policy::fs::file::Access;
use limen_policy::view::walk::defer_if_remote;

impl Call<'_> {
    pub(super) fn describe(&self, _: request::Describe) -> Result<Description> {
        let (handle, number) = (self.handle()?, self.request.handle);
        let local = self.hand_over(number, handle)?;
        local.inspect(|_| drop(self.process.handles.remove(number)));
        Ok(local.unwrap_or(handle.description))
    }

    pub(super) fn close(&mut self, _: request::Close) -> Result<()> {
        if !self.on_worker {
            self.handle = lock(&self.process.buffers).close(self.process, self.request.handle)?;
            let handle = self.handle()?;
            // With another holder, this is not the close that waits.
            let is_last = self
                .handle
                .as_ref()
                .is_some_and(|handle| Arc::strong_count(handle) == 1);
            self.offload_if(handle.lingers.load(Relaxed) && is_last)?;
        }
        let handle = self.handle.take().ok_or(Errno::BADF)?;
        if let Some(last) =
            Arc::into_inner(handle).and_then(|handle| Arc::into_inner(handle.file.fd))
        {
            // SAFETY: the descriptor is ours to close.
            match unsafe { sys::call(libc::SYS_close, [word(last.into_raw_fd())]) } {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return fail(error),
            }
        }
        Ok(())
    }

    pub(super) fn exit(&self, _: request::Exit) -> Result<()> {
        let mut buffers = lock(&self.process.buffers);
        (0..self.process.handles.end())
            .try_for_each(|number| buffers.close(self.process, number).map(drop))
    }

    #[inline]
    pub(super) fn read(&self, args: request::Read) -> Result<usize> {
        self.transfer(Direction::In, args.len, args.offset)
            .map(size)
    }

    #[inline]
    pub(super) fn write(&self, args: request::Write) -> Result<usize> {
        self.transfer(Direction::Out, args.len, args.offset)
            .map(size)
    }

    #[inline]
    fn transfer(&self, way: Direction, len: usize, offset: u64) -> Result<u64> {
        let (handle, bytes) = (self.handle()?, self.payload(0, len));
        if handle.socket.is_some() {
            return match way {
                _ if offset != HERE => fail(Errno::SPIPE),
                Direction::In if bytes.is_empty() => Ok(0),
                Direction::In => Ok(self.receive_into(bytes, 0, &mut [], &mut [])?.whole),
                Direction::Out => self.send_from(bytes, 0, &[], &[]),
            };
        }
        if let (Direction::In, Some(synthetic)) = (way, &handle.synthetic) {
            return Ok(self.give(
                lock(synthetic).read(self.view(), handle, bytes.len(), offset)?,
                len,
            ) as u64);
        }
        if way == Direction::In && handle.is_terminal && !self.on_worker {
            self.need_foreground(handle)?;
            self.offload_if(handle.inherited && times_out(handle))?;
        }
        if handle.inherited
            && handle.kind() == Kind::Pollable
            && !self.on_worker
            && !bytes.is_empty()
        {
            return transfer_shared(way, handle, bytes, offset);
        }
        self.offload_if(handle.slow)?;
        Ok(sys::transfer(way, handle, bytes, offset)?)
    }

    #[inline]
    pub(super) fn seek(&self, request::Seek { offset, whence }: request::Seek) -> Result<usize> {
        let handle = self.handle()?;
        if let Some(synthetic) = &handle.synthetic {
            return Ok(size(lock(synthetic).seek(offset, sys::int(whence.into()))?));
        }
        defer_if_remote(&handle.file, self.on_worker)?;
        let offset = u64::from_ne_bytes(offset.to_ne_bytes());
        // SAFETY: it takes numbers.
        unsafe { self.numeric(libc::SYS_lseek, [offset, whence.into(), 0]) }.map(size)
    }

    pub(super) fn dirents(&self, request::Dirents { room }: request::Dirents) -> Result<usize> {
        let (folder, len) = (self.handle()?, self.payload(0, room).len() as u64);
        self.offload_if(folder.slow)?;
        if folder.file.storage == limen_policy::fs::file::Storage::Proc {
            return Ok(self.give(&self.view().list_proc(&folder.file, size(len))?, room));
        }
        if self.view().policy.tree.has_own_listing(&folder.file) {
            return Ok(self.give(&self.view().list(&folder.file, size(len))?, room));
        }
        // SAFETY: `len` bytes fit the buffer.
        Ok(size(unsafe {
            sys::call(libc::SYS_getdents64, [fd(folder), self.out(), len])
        }?))
    }

    pub(super) fn splice(&self, args: request::Splice) -> Result<usize> {
        let (to, len, mut offsets) = (args.to.0, args.len as u64, [args.offset, args.to_offset]);
        let (from, target) = (
            self.handle()?,
            self.process.handles.get(to).ok_or(Errno::BADF)?,
        );
        // Each datagram's address is the policy's to check.
        if from.kind() == Kind::MessageSocket || target.kind() == Kind::MessageSocket {
            return fail(Errno::INVAL);
        }
        // The kernel would copy the host's text.
        if from.synthetic.is_some() {
            return fail(Errno::INVAL);
        }
        if from.is_terminal && !self.on_worker {
            self.need_foreground(from)?;
        }
        self.offload_if([from, &target].iter().any(|it| it.slow || it.inherited))?;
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
        let flags = u64::from(args.flags | libc::SPLICE_F_NONBLOCK);
        // SAFETY: they take numbers, and offsets that are ours.
        Ok(size(unsafe {
            match args.is_tee {
                true => sys::call(libc::SYS_tee, [from, fd(&target), len, flags]),
                false => sys::call(libc::SYS_splice, [from, at, fd(&target), to_at, len, flags]),
            }
        }?))
    }

    pub(super) fn fsync(&self, request::Fsync { data_only }: request::Fsync) -> Result<()> {
        let number = if data_only {
            libc::SYS_fdatasync
        } else {
            libc::SYS_fsync
        };
        self.on_disk(number, [0; 3])
    }

    pub(super) fn syncfs(&self, _: request::Syncfs) -> Result<()> {
        self.on_disk(libc::SYS_syncfs, [0; 3])
    }

    pub(super) fn sync_range(&self, args: request::SyncRange) -> Result<()> {
        self.on_disk(
            libc::SYS_sync_file_range,
            [args.offset, args.len, args.flags.into()],
        )
    }

    pub(super) fn fallocate(&self, args: request::Fallocate) -> Result<()> {
        self.on_disk(
            libc::SYS_fallocate,
            [args.mode.into(), args.offset, args.len],
        )
    }

    /// A call that waits for the disk. `number` is one of the five just above.
    fn on_disk(&self, number: c_long, args: [u64; 3]) -> Result<()> {
        self.handle()?;
        self.offload_if(true)?;
        // SAFETY: `fsync`, `fdatasync`, `syncfs`, `sync_file_range` and `fallocate` take numbers.
        unsafe { self.numeric(number, args) }?;
        Ok(())
    }

    pub(super) fn pass_fd(&self, _: request::PassFd) -> Result<()> {
        let file = self.handle()?;
        if file.flags().contains(OFlags::PATH) {
            return fail(Errno::BADF);
        }
        let is_terminal = file.is_terminal && file.file.access >= Access::Device;
        if !is_terminal && (file.file_type != FileType::RegularFile || file.kind() != Kind::File) {
            return fail(Errno::NODEV);
        }
        self.process
            .channel
            .send(self.request.handle, is_terminal, &[file.as_fd()])?;
        Ok(())
    }
}

/// Moves bytes through a description that may be a blocking one.
fn transfer_shared(way: Direction, handle: &Handle, bytes: Bytes, offset: u64) -> Result<u64> {
    if handle.takes_nowait.load(Relaxed) {
        match sys::transfer_now(way, handle, bytes, offset) {
            Err(Errno::OPNOTSUPP) => handle.takes_nowait.store(false, Relaxed),
            result => return Ok(result?),
        }
    }
    let (wanted, wrong_mode) = match way {
        Direction::In => (PollFlags::IN, OFlags::WRONLY),
        Direction::Out => (PollFlags::OUT, OFlags::RDONLY),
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
