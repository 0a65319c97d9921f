//! The handler of each request. [`limen_protocol::request`] says what its fields mean.
//!
//! Paths, addresses and structures are copied out of the slot's buffer before
//! they are looked at. Only payload passes straight between it and the kernel.

mod addresses;
mod ancillary;
mod control;
mod credentials;
mod debugging;
mod events;
mod files;
mod filesystems;
mod interfaces;
mod ipc;
mod names;
mod open;
mod options;
mod paths;
mod pidfd;
mod processes;
mod procfs;
mod ready;
mod scheduling;
mod sockets;
mod terminal;
mod xattrs;

use std::ffi::c_long;
use std::os::fd::AsFd;
use std::sync::Arc;

use limen_protocol::bytes::Bytes;
use limen_protocol::call::RawRequest;
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::{Description, Encoded, Reply};
use limen_protocol::request::{self, NewHandle, Op, Request};

use rustix::fs::Mode;
use rustix::io::Errno;

pub use self::procfs::{arguments, arguments_in};
use crate::delegate::Process;
use crate::delegate::buffers::ThreadState;
use crate::delegate::handle::Handle;
use crate::fault::{Fault, Result, fail};
use crate::sys;

/// An argument as permission bits.
fn permissions(mode: u32) -> Mode {
    Mode::from_bits_retain(mode & 0o7777)
}

/// Defines [`Call::dispatch`] from rows of a request and the method that handles it.
macro_rules! handlers {
    ($($request:ident => $handler:ident,)+) => {
        impl Call<'_> {
            /// Decodes the request, runs its handler, and encodes the reply.
            #[inline]
            pub fn dispatch(&mut self) -> Result<Encoded> {
                match self.request.op {
                    $(Op::$request => {
                        let args = request::$request::decode(self.request.args);
                        let reply: <request::$request as Request>::Reply = self.$handler(args)?;
                        Ok(reply.encode())
                    })+
                }
            }
        }
    };
}

handlers! {
    Sync => sync,
    Cancel => served_by_the_loop,
    Stop => stop,
    Exit => exit,
    Sysinfo => sysinfo,
    Umask => umask,
    Getcwd => getcwd,

    Open => open,
    Stat => stat,
    Statx => statx,
    Statfs => statfs,
    Access => access,
    Readlink => readlink,
    PathOf => path_of,
    Mkdir => mkdir,
    Mknod => mknod,
    Unlink => unlink,
    Rename => rename,
    Link => link,
    Symlink => symlink,
    Chmod => chmod,
    Chown => chown,
    Utimens => utimens,
    Truncate => truncate,
    Chdir => chdir,
    GetXattr => get_xattr,
    ListXattrs => list_xattrs,
    SetXattr => set_xattr,
    RemoveXattr => remove_xattr,

    Describe => describe,
    Close => close,
    Read => read,
    Write => write,
    Seek => seek,
    Dirents => dirents,
    Fsync => fsync,
    Syncfs => syncfs,
    SyncRange => sync_range,
    Fallocate => fallocate,
    Flock => flock,
    Lock => lock,
    Fcntl => fcntl,
    Ioctl => ioctl,
    PassFd => pass_fd,
    Pipe => pipe,
    Epoll => epoll,
    Eventfd => eventfd,
    Memfd => memfd,

    Socket => socket,
    SocketPair => socket_pair,
    Bind => bind,
    Connect => connect,
    Listen => listen,
    Accept => accept,
    Shutdown => shutdown,
    Name => name,
    GetOption => get_option,
    SetOption => set_option,
    Send => send,
    Receive => receive,
    QueryRoutes => query_routes,
    QueryInterface => query_interface,

    Ipc => ipc,
    IpcOpen => ipc_open,
    ReadCard => read_card,
    HeldFile => held_file,
    MappedPath => mapped_path,

    Watch => watch,
    Poll => poll,
    Stream => stream,
    Credit => credit,
    Unstream => unstream,
    Share => share,
    Flags => flags,

    PrepareFork => prepare_fork,
    Fork => served_by_the_loop,
    Kill => kill,
    QueryProcess => query_process,
    CheckGroup => check_group,
    SetForeground => set_foreground,
    SharesFiles => shares_files,
    SetIds => set_ids,
    SetGroups => set_groups,

    GetScheduling => get_scheduling,
    SetScheduling => set_scheduling,
    Members => members,
    Limit => limit,
    Usage => usage,
    CpuTime => cpu_time,
    OpenProcess => open_process,
    Particulars => particulars,
    ProcessOf => process_of,
    ProcessInfo => process_info,
    Membarrier => membarrier,
    SyncAll => sync_all,
    CopyMemory => copy_memory,
    CoreFile => core_file,
    SetSignal => set_signal,
    Cachestat => cachestat,
    NameToHandle => name_to_handle,

    Timerfd => timerfd,
    Timer => timer,
    Inotify => inotify,
    AddWatch => add_watch,
    RemoveWatch => remove_watch,
    Splice => splice,
    OpenPeer => open_peer,
}

/// One request, while it is being served.
pub struct Call<'a> {
    process: &'a Process,
    request: RawRequest,
    buffer: Bytes<'static>,
    pub handle: Option<Arc<Handle>>,
    /// A worker makes it, so it may wait.
    pub on_worker: bool,
    /// What the delegate thread lends. A worker has none, and gets no call that needs it.
    pub state: Option<&'a mut ThreadState>,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(process: &'a Process, request: RawRequest, handle: Option<Arc<Handle>>) -> Self {
        Self {
            process,
            request,
            buffer: process.region.slot(request.slot),
            handle,
            on_worker: false,
            state: None,
        }
    }

    /// `Close` has had its effect by the time that a worker has it.
    pub fn is_cancellable(&self) -> bool {
        self.request.op != Op::Close
    }

    /// A delegate thread's loop takes these itself, unless they came to the wrong thread.
    fn served_by_the_loop<R: Request>(&self, _: R) -> Result<R::Reply> {
        fail(Errno::INVAL)
    }

    #[inline]
    fn handle(&self) -> Result<&Handle> {
        self.handle.as_deref().ok_or(Errno::BADF.into())
    }

    /// Goes to a worker if the call `can_wait`.
    #[inline]
    fn offload_if(&self, can_wait: bool) -> Result<()> {
        if can_wait && !self.on_worker {
            return Err(Fault::Blocks);
        }
        Ok(())
    }

    /// Up to `len` bytes of the buffer, from `start`.
    #[inline]
    fn payload(&self, start: usize, len: usize) -> Bytes<'static> {
        self.buffer.slice(start..start + len.min(BUFFER - start))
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
    fn give(&self, bytes: &[u8], room: usize) -> usize {
        let len = self.payload(0, room).len().min(bytes.len());
        self.buffer.write(0, &bytes[..len]);
        len
    }

    /// Makes a call on the handle's descriptor and numbers alone.
    ///
    /// # Safety
    /// The call must take no pointer, and neither make nor close a descriptor.
    #[inline]
    unsafe fn numeric(&self, number: c_long, [a, b, c]: [u64; 3]) -> Result<u64> {
        // SAFETY: by the contract, the call touches no memory and no descriptor's ownership.
        Ok(unsafe { sys::call(number, [sys::fd(self.handle()?), a, b, c]) }?)
    }

    /// Gives the sandbox a file for its own, if it may have it.
    fn hand_over(&self, number: u32, handle: &Handle) -> Result<Option<Description>> {
        if !self.process.run.is_direct || !handle.may_be_local(&self.view().policy) {
            return Ok(None);
        }
        self.process
            .channel
            .send(number, handle.is_terminal, &[handle.as_fd()])?;
        Ok(Some(handle.local_description()))
    }

    fn install(&self, NewHandle(number): NewHandle, handle: Handle) -> Result<Description> {
        match self.hand_over(number, &handle)? {
            Some(description) => Ok(description),
            None => self.process.handles.install(number, handle),
        }
    }

    fn umask(&self, args: request::Umask) -> Result<usize> {
        Ok(rustix::process::umask(permissions(args.mask & 0o777)).bits() as usize)
    }

    fn sysinfo(&self, _: request::Sysinfo) -> Result<()> {
        // SAFETY: the structure fits the buffer.
        unsafe { sys::call(libc::SYS_sysinfo, [self.out()]) }?;
        limen_policy::budget::cut_sysinfo(self.buffer);
        Ok(())
    }
}
