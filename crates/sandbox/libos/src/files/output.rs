//! Writing: behind, through the log, or by a delegated call.

use limen_protocol::Corrupt;
use limen_protocol::call::{ADDRESS, HERE};
use limen_protocol::command::{Encoded, LogCommand};
use limen_protocol::control::CONTROL_AT;
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Kind;
use limen_protocol::request;
use limen_protocol::stream::{OUTPUT_ENDED, WINDOW};
use linux_raw_sys::general::{SI_USER, SIGPIPE};
use linux_raw_sys::net::*;

use super::file::{Direction, File};
use super::input::gather;
use super::open_status;
use crate::lock::Locked;
use crate::task::signal::{self, Info};
use crate::task::thread;
use crate::user::Buffers;
use crate::{Errno, Result, link};

/// The program has connected a TCP socket, so it may be its own peer.
pub static HAS_CONNECTED: Locked<bool> = Locked::new(false);

/// The program can change a file or tell another process by a plain store, which would overtake the log.
pub static HAS_SHARED_MAPPING: Locked<bool> = Locked::new(false);

pub fn raise_on_broken_pipe(result: Result) -> Result {
    if result == Err(Errno::EPIPE) {
        let _ = signal::send(
            Info::from_self(SIGPIPE, SI_USER as i32),
            Some(thread::current()),
        );
    }
    result
}

impl File {
    /// How many bytes a socket can take behind, or `None` if it is not written behind.
    #[inline]
    pub fn credit(&self) -> Option<u32> {
        let socket = self.socket().ok()?;
        let status = self.reads_ahead().then(|| self.status());
        let status = status.filter(|status| status.flags & OUTPUT_ENDED == 0)?;
        let credit = WINDOW.checked_sub(socket.written.get().wrapping_sub(status.retired));
        let (what, value) = ("a stream's count of bytes sent", status.retired.into());
        Some(link::checked(credit.ok_or(Corrupt { what, value })))
    }

    #[inline]
    fn is_written_behind(&self) -> bool {
        self.may_buffer()
            && self.status().flags & OUTPUT_ENDED == 0
            && !*HAS_SHARED_MAPPING.borrow()
    }

    /// One delegated write. Also says whether all that it offered was taken.
    fn write_once(&self, from: &Buffers, at: usize, offset: u64) -> Result<(usize, bool)> {
        let (mut slot, len) = (self.slot(), (from.len() - at).min(BUFFER));
        from.share(at, slot.bytes(0, len))?;
        let count = self.transfer(&mut slot, request::Write { len, offset })?;
        Ok((count, count == len))
    }

    /// `write`, or `pwrite` with an offset other than [`HERE`].
    #[inline]
    pub fn write(&self, from: &Buffers, offset: u64) -> Result {
        self.check(Direction::Out)?;
        if let Some(contents) = self.as_virtual() {
            return contents.write(self, from, offset);
        }
        if self.is_socket() && offset == HERE {
            return self.send(from, 0, &[], &[]);
        }
        let _changing = self.change();
        gather(from.len(), |done| {
            let len = (from.len() - done).min(BUFFER);
            if offset != HERE {
                self.write_once(from, done, offset + done as u64)
            } else if self.kind != Kind::File {
                let written =
                    self.block_on(Direction::Out, true, || self.write_once(from, done, HERE));
                raise_on_broken_pipe(written.map(|(count, _)| count)).map(|count| (count, true))
            } else if len > 0 && self.is_written_behind() {
                link::append(self.handle, len, |place| from.share(done, place))
                    .map(|()| (len, true))
            } else {
                self.write_once(from, done, HERE)
            }
        })
    }

    /// Writes to a socket behind. `None` if it is not written behind.
    #[inline]
    fn send_behind(&self, from: &Buffers, at: usize) -> Result<Option<usize>> {
        // The window may be shut only because the delegate has not run yet.
        if self.credit() == Some(0) {
            link::sync();
        }
        // Nothing may wait between taking the credit and using it.
        link::make_room((from.len() - at).min(WINDOW as usize));
        let len = match self.credit() {
            None => return Ok(None),
            Some(0) => return Err(Errno::EAGAIN),
            Some(credit) => (from.len() - at).min(credit as usize),
        };
        link::append_quietly(self.handle, len, |place| from.share(at, place))?;
        self.use_credit(len as u32);
        Ok(Some(len))
    }

    /// Call after each record for the socket.
    #[inline]
    fn use_credit(&self, len: u32) {
        let Ok(socket) = self.socket() else { return };
        if !socket.is_corked.get() {
            link::flush_log();
        }
        socket.written.set(socket.written.get().wrapping_add(len));
        if *HAS_CONNECTED.borrow() {
            link::note_effect();
        }
    }

    /// Has the delegate send part of a file, if all of it is known to be there and fits the window.
    pub fn send_file_behind(&self, from: &File, offset: u64, len: usize) -> bool {
        link::make_room(size_of::<Encoded>());
        let is_there = |size| offset.saturating_add(len as u64) <= size;
        let fits = |credit| (1..=credit as usize).contains(&len);
        let is_behind = self.kind == Kind::Tcp
            && self.credit().is_some_and(fits)
            && from.suits_log_commands()
            && from.may_buffer()
            && open_status::size(from).is_some_and(is_there);
        if is_behind {
            let (socket, file, len) = (self.handle, from.handle, len as u32);
            link::append_command(LogCommand::SendFile {
                socket,
                file,
                offset,
                len,
            });
            self.use_credit(len);
        }
        is_behind
    }

    /// Sets `TCP_CORK` in order with the writes, if they go behind.
    pub fn cork_behind(&self, is_on: bool) -> bool {
        link::make_room(size_of::<Encoded>());
        let (socket, is_behind) = (self.handle, self.credit().is_some());
        let _ = (self.socket()).map(|it| it.is_corked.set(is_behind && is_on));
        if is_behind {
            link::append_command(LogCommand::Cork { socket, is_on });
            self.use_credit(0);
        }
        is_behind
    }

    fn send_once(
        &self,
        from: &Buffers,
        at: usize,
        flags: u32,
        address: &[u8],
        control: &[u8],
    ) -> Result {
        let flags = flags & !(MSG_DONTWAIT | MSG_NOSIGNAL);
        if flags & !MSG_MORE == 0 && from.len() > 0 {
            if let Some(count) = self.send_behind(from, at)? {
                return Ok(count);
            }
        }
        let end = if control.is_empty() {
            BUFFER
        } else {
            CONTROL_AT
        };
        let (mut slot, len) = (self.slot(), (from.len() - at).min(end - ADDRESS));
        if self.kind == Kind::MessageSocket && len < from.len() {
            return Err(Errno::EMSGSIZE);
        }
        slot.put(0, address);
        slot.put(CONTROL_AT, control);
        from.share(at, slot.bytes(ADDRESS, len))?;
        let count = slot.call(
            self.handle,
            request::Send {
                len,
                flags,
                address_len: address.len(),
                control_len: control.len(),
            },
        )?;
        drop(slot);
        self.consider_buffering();
        Ok(count)
    }

    /// `sendmsg`. Control messages go with the first bytes.
    #[inline]
    pub fn send(&self, from: &Buffers, flags: u32, address: &[u8], control: &[u8]) -> Result {
        let sent = gather(from.len(), |done| {
            let control = if done == 0 { control } else { &[] };
            let attempt = || self.send_once(from, done, flags, address, control);
            let count = self.block_on(Direction::Out, flags & MSG_DONTWAIT == 0, attempt)?;
            Ok((count, self.kind != Kind::MessageSocket))
        });
        if flags & MSG_NOSIGNAL == 0 && self.kind != Kind::MessageSocket {
            return raise_on_broken_pipe(sent);
        }
        sent
    }
}
