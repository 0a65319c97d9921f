//! Calls about readiness and buffering.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;

use libc::{POLLERR, POLLNVAL, POLLOUT, POLLWRBAND, POLLWRNORM, pollfd};
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Kind;
use limen_protocol::request;
use limen_protocol::stream::CREDIT;
use limen_protocol::{join, split};
use rustix::fs::{fstatvfs, tell};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::Call;

use crate::fault::{Result, fail};
use crate::sys::{self, lock, output};

/// The most descriptors in one `poll` of the host, which must be below any limit on them.
const POLLED: usize = 32;
const WRITABLE: i16 = POLLOUT | POLLWRNORM | POLLWRBAND;

impl Call<'_> {
    pub(super) fn sync(&mut self, _: request::Sync) -> Result<()> {
        let state = self.state.as_deref_mut().ok_or(Errno::INVAL)?;
        let mut buffers = lock(&self.process.buffers);
        // First the log, as its bytes may be what makes another handle ready.
        buffers.round(self.process, state)?;
        self.process.poller.harvest(&mut state.events)?;
        if !state.events.is_empty() {
            buffers.round(self.process, state)?;
        }
        Ok(())
    }

    pub(super) fn watch(&self, _: request::Watch) -> Result<()> {
        // Under the lock the handle cannot be closed, and so left in the set.
        let _buffers = lock(&self.process.buffers);
        let number = self.request.handle;
        let handle = self.process.handles.get(number).ok_or(Errno::BADF)?;
        if !handle.watched.load(Relaxed) {
            self.process.poller.watch(&handle, number.into())?;
        }
        Ok(())
    }

    pub(super) fn poll(&self, request::Poll { count }: request::Poll) -> Result<()> {
        if count > BUFFER / 8 {
            return fail(Errno::INVAL);
        }
        for first in (0..count).step_by(POLLED) {
            let mut words = [[0; 8]; POLLED];
            let words = &mut words[..POLLED.min(count - first)];
            self.buffer.read(first * 8, words.as_flattened_mut());
            self.poll_some(words)?;
            self.buffer.write(first * 8, words.as_flattened());
        }
        Ok(())
    }

    fn poll_some(&self, words: &mut [[u8; 8]]) -> Result<()> {
        // Under the lock no handle is closed, and no backlog comes or goes.
        let mut buffers = lock(&self.process.buffers);
        let number = |word: &[u8; 8]| split(u64::from_le_bytes(*word)).0;
        let mut handles = [const { None }; POLLED];
        let mut polled = [pollfd {
            fd: -1,
            events: 0,
            revents: 0,
        }; POLLED];
        for ((word, handle), polled) in words.iter().zip(&mut handles).zip(&mut polled) {
            *handle = self.process.handles.get(number(word));
            polled.fd = handle
                .as_ref()
                .map_or(-1, |handle| handle.as_fd().as_raw_fd());
            polled.events = i16::from_le_bytes([word[4], word[5]]);
        }
        // SAFETY: there are at least as many entries as words.
        unsafe { sys::call(libc::SYS_poll, [output(&mut polled), words.len() as u64, 0]) }?;

        for ((word, handle), polled) in words.iter_mut().zip(&handles).zip(&polled) {
            let mut found = match handle {
                None => POLLNVAL,
                Some(handle) if handle.deferred().is_some() => polled.revents | POLLERR,
                Some(_) => polled.revents,
            };
            if let Some(spill) = handle.as_ref().and_then(|handle| handle.spill()) {
                if spill.has_input() {
                    found |= polled.events & (libc::POLLIN | libc::POLLRDNORM);
                }
                if spill.holds_output() {
                    found &= !WRITABLE;
                }
            }
            if let Some(stream) = buffers.stream(number(word)) {
                if !stream.backlog.is_empty() {
                    found &= !WRITABLE;
                }
                stream.starved |= polled.events & WRITABLE != 0 && found & WRITABLE == 0;
            }
            let found = u16::from_ne_bytes(found.to_ne_bytes());
            *word = join(number(word), found.into()).to_le_bytes();
        }
        Ok(())
    }

    pub(super) fn stream(&self, request::Stream { capacity }: request::Stream) -> Result<()> {
        lock(&self.process.buffers).start(self.process, self.request.handle, capacity)?;
        Ok(())
    }

    pub(super) fn credit(&self, _: request::Credit) -> Result<usize> {
        /// Room that stays for other writers, and for the file system's own needs.
        const MARGIN: u64 = 8 * CREDIT as u64;
        /// Below the largest file of every file system that holds more than a few GiB.
        const FAR: u64 = 1 << 40;
        let file = self.handle()?;
        let disk = fstatvfs(file)?;
        let has_room = disk.f_bavail.saturating_mul(disk.f_frsize) >= MARGIN && tell(file)? < FAR;
        Ok((has_room && getrlimit(Resource::Fsize).current.is_none()).into())
    }

    pub(super) fn share(&self, _: request::Share) -> Result<()> {
        let socket = self.handle()?;
        match lock(&self.process.buffers).stream(self.request.handle) {
            Some(stream) if socket.kind() == Kind::Tcp => stream.share()?,
            _ => {}
        }
        Ok(())
    }

    pub(super) fn unstream(&self, _: request::Unstream) -> Result<()> {
        if self.handle()?.kind() != Kind::File {
            return fail(Errno::INVAL);
        }
        if let Some(file) = lock(&self.process.buffers).stream(self.request.handle) {
            file.rewind()?;
        }
        Ok(())
    }
}
