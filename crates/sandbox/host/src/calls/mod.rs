//! What each request does. [`Op`] says what its arguments mean.
//!
//! Paths, addresses and structures are copied out of the slot's buffer before
//! they are looked at. Only payload passes straight between it and the kernel.

mod addresses;
mod ancillary;
mod control;
mod credentials;
mod events;
mod files;
mod names;
mod open;
mod options;
mod paths;
mod processes;
mod ready;
mod sockets;
mod terminal;

use std::ffi::c_long;
use std::sync::Arc;

use limen_protocol::bytes::Bytes;
use limen_protocol::call::{Op, Request};
use limen_protocol::layout::BUFFER;
use limen_protocol::{size, split};
use rustix::fs::Mode;
use rustix::io::Errno;

use crate::delegate::Process;
use crate::delegate::buffers::Tools;
use crate::delegate::handle::Handle;
use crate::fault::{Fault, Result, fail};
use crate::sys::{self, Way, int};

/// What a call gives.
#[derive(Default)]
pub struct Answer {
    pub value: u64,
    pub extra: [u64; 4],
}

fn value(value: u64) -> Result<Answer> {
    let extra = [0; 4];
    Ok(Answer { value, extra })
}

fn done() -> Result<Answer> {
    value(0)
}

/// An argument as permission bits.
fn mode(word: u64) -> Mode {
    Mode::from_bits_retain(split(word).0 & 0o7777)
}

pub struct Call<'a> {
    process: &'a Process,
    request: Request,
    buffer: Bytes<'static>,
    pub handle: Option<Arc<Handle>>,
    /// A worker makes it, so it may wait.
    pub patient: bool,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(process: &'a Process, request: Request, handle: Option<Arc<Handle>>) -> Self {
        Self {
            process,
            request,
            buffer: process.region.slot(request.slot),
            handle,
            patient: false,
        }
    }

    /// `Close` has had its effect by the time that a worker has it.
    pub fn is_cancellable(&self) -> bool {
        self.request.op != Op::Close
    }

    /// A worker has no `tools`, and is given no call that needs them.
    #[inline]
    pub fn make(&mut self, tools: Option<&mut Tools>) -> Result<Answer> {
        let [_, b, c, d, e, f] = self.request.args;
        let a = self.request.args[0];
        match self.request.op {
            Op::Sync => self.sync(tools.ok_or(Errno::INVAL)?),
            // The server itself does these.
            Op::Cancel | Op::Fork => fail(Errno::INVAL),
            Op::Stop => self.stop(int(a), b != 0),
            Op::Sysinfo => self.sysinfo(),
            Op::Umask => value(rustix::process::umask(mode(a & 0o777)).bits().into()),
            Op::Getcwd => self.getcwd(),

            Op::Open => self.open(b, split(c).0, mode(d), e),
            Op::Stat => self.stat(int(b)),
            Op::Statx => self.statx(int(b), c),
            Op::Statfs => self.statfs(),
            Op::Access => self.access(int(b), int(c)),
            Op::Readlink => self.readlink(b),
            Op::PathOf => self.path_of(a),
            Op::Mkdir => self.mkdir(mode(b)),
            Op::Mknod => self.mknod(b),
            Op::Unlink => self.unlink(int(b)),
            Op::Rename => self.rename(split(d).0),
            Op::Link => self.link(int(d)),
            Op::Symlink => self.symlink(b),
            Op::Chmod => self.chmod(int(b), mode(c)),
            Op::Chown => self.chown(int(b), c, d),
            Op::Utimens => self.utimens(int(b), [c, d, e, f]),
            Op::Truncate => self.truncate(b),
            Op::Chdir => self.chdir(),

            Op::Describe => self.describe(),
            Op::Close => self.close(),
            Op::Read => self.transfer(Way::In, a, b),
            Op::Write => self.transfer(Way::Out, a, b),
            Op::Seek => self.seek(a, b),
            Op::Dirents => self.dirents(a),
            Op::Fsync => self.fsync(a != 0),
            Op::Syncfs => self.on_disk(libc::SYS_syncfs, [0; 3]),
            Op::SyncRange => self.on_disk(libc::SYS_sync_file_range, [a, b, c]),
            Op::Fallocate => self.on_disk(libc::SYS_fallocate, [a, b, c]),
            Op::Flock => self.flock(int(a)),
            Op::Lock => self.lock(int(a)),
            Op::Fcntl => self.fcntl(int(a), b),
            Op::Ioctl => self.ioctl(a, b),
            Op::Lend => self.lend(),
            Op::Pipe => self.pipe([a, b], split(c).0),
            Op::Eventfd => self.eventfd(a, split(b).0, split(c).0),
            Op::Memfd => self.memfd(b, split(c).0),

            Op::Socket => self.socket(a, [b, c, d].map(int)),
            Op::SocketPair => self.socket_pair([a, b], [c, d, e].map(int)),
            Op::Bind => self.bind(a),
            Op::Connect => self.connect(a),
            Op::Listen => self.listen(int(a)),
            Op::Accept => self.accept(a),
            Op::Shutdown => self.shutdown(int(a)),
            Op::Name => self.name(a != 0),
            Op::GetOption => self.get_option(int(a), int(b), c),
            Op::SetOption => self.set_option(int(a), int(b), c),
            Op::Send => self.send(a, int(b), c, d),
            Op::Receive => self.receive(a, int(b), c),

            Op::Watch => self.watch(),
            Op::Poll => self.poll(a),
            Op::Stream => self.stream(a),
            Op::Unstream => self.unstream(),
            Op::Share => self.share(),
            Op::Flags => self.flags(a),

            Op::Prepare => self.process.prepare_child().and_then(|()| done()),
            Op::Exec => self.exec(a, b),
            Op::Wait => self.wait(split(a).0, int(b), int(c)),
            Op::AutoReap => self.auto_reap(a != 0),
            Op::Kill => self.kill(int(a), int(b), int(c), d),
            Op::Relative => self.relative(a, int(b)),
            Op::SetGroup => self.set_group(int(a), int(b)),
            Op::SetSession => self.set_session(),
            Op::SetIds => self.set_ids(a, [b, c, d].map(|id| split(id).0)),
            Op::SetGroups => self.set_groups(a),

            Op::Timerfd => self.timerfd(a, int(b)),
            Op::Timer => self.timer(a != 0, b),
            Op::Inotify => self.inotify(a),
            Op::AddWatch => self.add_watch(split(b).0, split(c).0),
            Op::RemoveWatch => self.remove_watch(a),
            Op::Splice => self.splice(split(a).0, [b, c], d, e, f != 0),
            Op::Peer => self.peer(a, split(b).0),
        }
    }

    #[inline]
    fn handle(&self) -> Result<&Handle> {
        self.handle.as_deref().ok_or(Errno::BADF.into())
    }

    /// Goes to a worker if the call `can_wait`.
    #[inline]
    fn mind(&self, can_wait: bool) -> Result<()> {
        if can_wait && !self.patient {
            return Err(Fault::Blocks);
        }
        Ok(())
    }

    /// Up to `len` bytes of the buffer, from `start`.
    #[inline]
    fn payload(&self, start: usize, len: u64) -> Bytes<'static> {
        self.buffer
            .slice(start..start + size(len).min(BUFFER - start))
    }

    /// The buffer's address, for the kernel to fill with a structure.
    #[inline]
    fn out(&self) -> u64 {
        self.buffer.as_ptr() as u64
    }

    /// A private copy of part of the buffer, which the caller has bounded.
    fn copy(&self, start: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.buffer.read(start, &mut bytes);
        bytes
    }

    /// Gives bytes, cut to `room`, and their count.
    fn give(&self, bytes: &[u8], room: u64) -> Result<Answer> {
        let len = self.payload(0, room).len().min(bytes.len());
        self.buffer.write(0, &bytes[..len]);
        value(len as u64)
    }

    /// Makes a call on the handle's descriptor and numbers alone.
    ///
    /// # Safety
    /// The call must take no pointer, and neither make nor close a descriptor.
    #[inline]
    unsafe fn numeric(&self, number: c_long, [a, b, c]: [u64; 3]) -> Result<u64> {
        // SAFETY: the caller's promise.
        Ok(unsafe { sys::call(number, [sys::fd(self.handle()?), a, b, c]) }?)
    }

    fn install(&self, number: u64, handle: Handle) -> Result<Answer> {
        let extra = self.process.handles.install(number, handle)?;
        Ok(Answer { value: 0, extra })
    }

    fn sysinfo(&self) -> Result<Answer> {
        // SAFETY: the structure fits the buffer.
        unsafe { sys::call(libc::SYS_sysinfo, [self.out()]) }?;
        done()
    }
}
