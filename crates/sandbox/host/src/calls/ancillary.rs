//! Control messages, and the descriptors that travel in them.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use libc::*;
use limen_protocol::control::{self, CONTROL, CONTROL_AT, MAX_RIGHTS, RIGHTS};
use limen_protocol::reply::Kind;

use rustix::io::Errno;

use super::Call;
use crate::delegate::handle::{Handle, nonblock_marker, set_nonblock_marker};
use crate::delegate::spill::Spill;
use crate::fault::{Result, fail};
use crate::rpc::{self, Method};
use crate::sys::lock;
use limen_policy::fs::file::{Access, Meta};
use limen_policy::registry::{Table, key_of};

const SCM_PIDFD: i32 = 4;

/// Control messages for the kernel.
#[derive(Default)]
pub struct Outgoing {
    pub bytes: Vec<u8>,
    /// What they name, held open.
    _handles: Vec<Arc<Handle>>,
}

/// Leaves with the keeper and the description what the receiver's delegate must know.
fn prepare_to_pass(handle: &Handle) -> Result<()> {
    if handle.is_lent {
        return Ok(());
    }
    if !handle.inherited && nonblock_marker(handle).is_none() {
        // A handle for a path alone takes no mark.
        _ = set_nonblock_marker(handle, false);
    }
    if matches!(handle.kind(), Kind::File | Kind::Tcp) {
        rpc::call(Method::Passed, &[])?;
    }
    if let Some(spill) = handle.spill() {
        Table::Spills.put(&key_of(&Meta::of(handle)?), &[], Some(spill.0.as_fd()))?;
    }
    Ok(())
}

impl Call<'_> {
    pub(super) fn outgoing(&self, len: usize) -> Result<Outgoing> {
        if len > CONTROL {
            return fail(Errno::NOBUFS);
        }
        let (mut bytes, mut handles) = (self.copy(CONTROL_AT, len), Vec::new());
        control::for_each(&mut bytes, Errno::INVAL.into(), |kind, data| match kind {
            RIGHTS => control::numbers(data).try_for_each(|number| {
                let handle = self.process.handles.get(u32::from_ne_bytes(*number));
                let handle = handle.ok_or(Errno::BADF)?;
                prepare_to_pass(&handle)?;
                *number = handle.as_fd().as_raw_fd().to_ne_bytes();
                handles.push(handle);
                Ok(())
            }),
            // Even root may name only itself.
            [SOL_SOCKET, SCM_CREDENTIALS] => {
                let pid = data.first_chunk_mut().ok_or(Errno::INVAL)?;
                let is_own =
                    self.view().ids.real(i32::from_ne_bytes(*pid)) == self.view().sandbox_pid;
                *pid = std::process::id().to_ne_bytes();
                is_own.then_some(()).ok_or(Errno::PERM.into())
            }
            [IPPROTO_IP, IP_TOS | IP_TTL] | [IPPROTO_IPV6, IPV6_HOPLIMIT | IPV6_TCLASS] => Ok(()),
            // These pick a source address and a device.
            [IPPROTO_IP, IP_PKTINFO] | [IPPROTO_IPV6, IPV6_PKTINFO]
                if self.view().policy.network.all =>
            {
                Ok(())
            }
            _ => fail(Errno::INVAL),
        })?;
        Ok(Outgoing {
            bytes,
            _handles: handles,
        })
    }

    /// It can be used as it was opened. A folder has the access that the policy gives it.
    fn received(&self, fd: OwnedFd) -> Result<Handle> {
        let (policy, meta) = (&self.view().policy, Meta::of(&fd)?);
        let mut handle = Handle::received(fd)?;
        if meta.is_dir() {
            handle.file = self.view().classify(handle.file.fd, true)?;
        } else if handle.flags().bits() & O_ACCMODE.unsigned_abs() == 0 {
            handle.file.access = handle.file.access.min(Access::Read);
        }
        if handle
            .socket
            .is_some_and(|socket| socket.kind == SOCK_DGRAM)
        {
            *handle.may_listen.get_mut() = policy.serves(&handle.file);
        }
        if handle.kind() == Kind::Tcp {
            let spill = Table::Spills.get(&key_of(&meta)).and_then(|thing| thing.1);
            *lock(&handle.spill) = spill.map(|fd| Arc::new(Spill(fd)));
        }
        Ok(handle)
    }

    /// Installs the descriptors in what the kernel gave under the handles that the request
    /// offers, and counts them. Past a failure, they are closed.
    pub(super) fn incoming(&self, bytes: &mut [u8], offered: usize) -> Result<usize> {
        let mut offers = self.copy(CONTROL_AT, 4 * offered.min(MAX_RIGHTS));
        let mut fds = Vec::new();
        control::for_each(bytes, Errno::IO, |kind, data| {
            if let RIGHTS | [SOL_SOCKET, SCM_PIDFD] = kind {
                let raw = control::numbers(data).map(|number| i32::from_ne_bytes(*number));
                // SAFETY: the kernel has just made these for us.
                let own = |raw| unsafe { OwnedFd::from_raw_fd(raw) };
                let owned = raw.filter(|&raw| raw >= 0).map(own);
                fds.extend(owned.filter(|_| kind == RIGHTS));
                data.fill(u8::MAX);
            } else if kind == [SOL_SOCKET, SCM_CREDENTIALS] {
                self.show_pid(data);
            }
            Ok(())
        })?;
        let mut installed = 0;
        for (fd, new) in fds.into_iter().zip(control::numbers(&mut offers)) {
            let new = u32::from_ne_bytes(*new);
            match self
                .received(fd)
                .and_then(|handle| self.process.handles.install(new, handle))
            {
                Ok(_) => installed += 1,
                Err(crate::fault::Fault::Errno(_)) => break,
                Err(fatal) => return Err(fatal),
            }
        }
        self.buffer.write(CONTROL_AT, bytes);
        Ok(installed)
    }
}
