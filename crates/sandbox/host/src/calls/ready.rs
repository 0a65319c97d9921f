//! Calls about readiness and buffering.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;

use libc::{POLLERR, POLLNVAL, POLLOUT, POLLWRBAND, POLLWRNORM, pollfd};
use limen_protocol::call::Kind;
use limen_protocol::layout::BUFFER;
use limen_protocol::{join, size, split};
use rustix::io::Errno;

use super::{Answer, Call, done};
use crate::delegate::buffers::Tools;
use crate::fault::{Result, fail};
use crate::sys::{self, lock, output};

/// The most descriptors in one `poll` of the host, which must be below any limit on them.
const POLLED: usize = 32;
const WRITABLE: i16 = POLLOUT | POLLWRNORM | POLLWRBAND;

impl Call<'_> {
    pub(super) fn sync(&self, tools: &mut Tools) -> Result<Answer> {
        let mut buffers = lock(&self.process.buffers);
        // First the log, as its bytes may be what makes another handle ready.
        buffers.round(self.process, tools)?;
        self.process.poller.harvest(&mut tools.events)?;
        if !tools.events.is_empty() {
            buffers.round(self.process, tools)?;
        }
        done()
    }

    pub(super) fn watch(&self) -> Result<Answer> {
        // Under the lock the handle cannot be closed, and so left in the set.
        let _buffers = lock(&self.process.buffers);
        let number = self.request.handle;
        let handle = self.process.handles.get(number).ok_or(Errno::BADF)?;
        if !handle.watched.load(Relaxed) {
            self.process.poller.watch(&handle, number.into())?;
        }
        done()
    }

    pub(super) fn poll(&self, count: u64) -> Result<Answer> {
        if size(count) > BUFFER / 8 {
            return fail(Errno::INVAL);
        }
        for first in (0..size(count)).step_by(POLLED) {
            let mut words = [[0; 8]; POLLED];
            let words = &mut words[..POLLED.min(size(count) - first)];
            self.buffer.read(first * 8, words.as_flattened_mut());
            self.poll_some(words)?;
            self.buffer.write(first * 8, words.as_flattened());
        }
        done()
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

    pub(super) fn stream(&self, capacity: u64) -> Result<Answer> {
        lock(&self.process.buffers).start(self.process, self.request.handle, capacity)?;
        done()
    }

    pub(super) fn share(&self) -> Result<Answer> {
        let socket = self.handle()?;
        match lock(&self.process.buffers).stream(self.request.handle) {
            Some(stream) if socket.kind() == Kind::Tcp => stream.share()?,
            _ => {}
        }
        done()
    }

    pub(super) fn unstream(&self) -> Result<Answer> {
        if self.handle()?.kind() != Kind::File {
            return fail(Errno::INVAL);
        }
        if let Some(file) = lock(&self.process.buffers).stream(self.request.handle) {
            file.rewind()?;
        }
        done()
    }
}
