//! System V IPC and POSIX queues. The delegate says who calls, and the keeper does the rest.

use std::os::fd::{AsFd, OwnedFd};

use limen_ipc::{Call as IpcCall, Caller, MAX_DATA, WOULD_BLOCK};
use limen_policy::fs::file::Access;
use limen_protocol::reply::Opened;
use limen_protocol::request;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgroups};

use super::Call;
use crate::delegate::handle::Handle;
use crate::fault::{Fault, Result, fail};
use crate::ipc;

/// Unlike `umask`, this does not change it for a moment.
fn current_umask() -> Option<u32> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("Umask:"))?;
    u32::from_str_radix(mask.trim(), 8).ok()
}

impl Call<'_> {
    /// Passes a call to the keeper, and gives the answer's bytes and descriptor.
    pub(super) fn call_ipc(
        &self,
        call: (IpcCall, &[u8]),
        handles: &[&Handle],
        deadline: Option<u64>,
    ) -> Result<(Vec<u8>, Option<OwnedFd>)> {
        let caller = Caller {
            pid: self.view().own_pid().unsigned_abs(),
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            groups: getgroups()?.iter().map(|group| group.as_raw()).collect(),
        };
        let fds: Vec<_> = handles.iter().map(|handle| handle.as_fd()).collect();
        match ipc::call(&self.process.ipc, &caller, call, &fds, deadline) {
            Err(error) if error.raw_os_error() == WOULD_BLOCK.into_raw() => Err(Fault::Blocks),
            outcome => Ok(outcome?),
        }
    }

    /// A private copy of the call that starts the buffer, and of its data.
    fn encoded_call(&self, len: usize) -> Result<(IpcCall, Vec<u8>)> {
        if len > IpcCall::SIZE + MAX_DATA {
            return fail(Errno::INVAL);
        }
        let bytes = self.copy(0, len);
        let (call, data) = IpcCall::decode(&bytes).ok_or(Errno::INVAL)?;
        Ok((call, data.into()))
    }

    pub(super) fn ipc(&self, args: request::Ipc) -> Result<usize> {
        let (call, data) = self.encoded_call(args.len)?;
        let socket = self.process.handles.get(args.socket.0);
        // The keeper sends on it, where the policy is not asked.
        if socket
            .as_ref()
            .is_some_and(|it| it.socket.is_none_or(|it| it.family != libc::AF_UNIX))
        {
            return fail(Errno::BADF);
        }
        let handles: Vec<_> = self.handle.iter().chain(&socket).map(|it| &**it).collect();
        let deadline = self.on_worker.then_some(args.deadline);
        let (answer, _) = self.call_ipc((call, &data), &handles, deadline)?;
        Ok(self.give(&answer, answer.len()))
    }

    pub(super) fn ipc_open(&self, args: request::IpcOpen) -> Result<Opened> {
        let (mut call, data) = self.encoded_call(args.len)?;
        match &mut call {
            IpcCall::MqOpen { mode, .. } => *mode &= !current_umask().ok_or(Errno::IO)?,
            IpcCall::ShmAttach { .. } => {}
            _ => return fail(Errno::INVAL),
        }
        let (answer, fd) = self.call_ipc((call, &data), &[], None)?;
        let fd = fd.ok_or(Errno::MFILE)?;
        let flags = fcntl_getfl(&fd)? & (OFlags::ACCMODE | OFlags::NONBLOCK);
        let mut handle = Handle::nameless(fd, flags, None)?;
        handle.file.access = Access::Read;
        let description = self.install(args.new, handle)?;
        let len = self.give(&answer, size_of::<u64>());
        Ok(Opened { description, len })
    }
}
