//! Writing: by a direct call, behind through the log, or by a delegated call.
//!
//! A write behind has returned before the kernel has it, so it must not fail. A file is therefore
//! written so only on the delegate's credit, which it gives if no limit and no full disk is near.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::Corrupt;
use limen_protocol::call::{ADDRESS, HERE};
use limen_protocol::control::CONTROL_AT;
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Kind;
use limen_protocol::request;
use limen_protocol::stream::{CREDIT, OUTPUT_ENDED, WINDOW};
use linux_raw_sys::general::{SI_USER, SIGPIPE};
use linux_raw_sys::net::*;

use super::file::{Direction, File};
use super::input::gather;
use crate::direct::io::SEND_FLAGS;
use crate::lock::Locked;
use crate::task::signal::{self, Info};
use crate::task::thread;
use crate::user::Buffers;
use crate::{Errno, Result, link};

/// The program has connected a TCP socket, so it may be its own peer.
pub static HAS_CONNECTED: Locked<bool> = Locked::new(false);

/// The program can change a file or tell another process by a plain store, which would overtake the log.
pub static HAS_SHARED_MAPPING: Locked<bool> = Locked::new(false);

/// The present round of credit, and how many more bytes may be written behind in it.
static BUDGET: Locked<(u64, usize)> = Locked::new((0, CREDIT));

/// What the delegate has said of writing a file behind.
#[derive(Clone, Copy, Default)]
pub enum Credit {
    /// Its first write is not behind, and finds what is wrong from the start.
    #[default]
    Unused,
    Unasked,
    /// The answer in this round.
    Answered(u64, bool),
}

/// Has each file ask for credit again. Call when a write may have become likelier to fail.
pub fn revoke_credit() {
    BUDGET.replace_with(|&mut (round, _)| (round + 1, CREDIT));
}

/// Control messages for the delegate, and the files that they name.
#[derive(Default)]
pub struct Control {
    pub bytes: Vec<u8>,
    pub files: Vec<Rc<File>>,
}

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

    /// Whether so many bytes may be written behind, which are then counted.
    #[inline]
    fn take_credit(&self, len: usize) -> bool {
        let may_buffer = |_: &&_| {
            self.may_buffer()
                && self.status().flags & OUTPUT_ENDED == 0
                && !*HAS_SHARED_MAPPING.borrow()
        };
        let Some(regular) = self.regular().filter(may_buffer) else {
            return false;
        };
        if BUDGET.borrow().1 < len {
            revoke_credit();
        }
        let round = BUDGET.borrow().0;
        BUDGET.borrow_mut().1 -= len;
        let credit = match regular.credit.get() {
            Credit::Unused => Credit::Unasked,
            answer @ Credit::Answered(asked, _) if asked == round => answer,
            _ => Credit::Answered(round, self.call(request::Credit {}) == Ok(1)),
        };
        regular.credit.set(credit);
        matches!(credit, Credit::Answered(_, true))
    }

    /// One write that is not behind. Also says whether all that it offered was taken.
    #[inline]
    pub fn write_once(&self, from: &Buffers, at: usize, offset: u64) -> Result<(usize, bool)> {
        if let Some(count) = self
            .local()
            .and_then(|it| it.transfer(self, Direction::Out, from, at, offset))
        {
            return Ok((count?, false));
        }
        let (mut slot, len) = (self.slot(), (from.len() - at).min(BUFFER));
        from.share(at, slot.bytes(0, len))?;
        let count = self.transfer(&mut slot, request::Write { len, offset })?;
        Ok((count, count == len))
    }

    /// `write`, or `pwrite` with an offset other than [`HERE`].
    #[inline]
    pub fn write(&self, from: &Buffers, offset: u64) -> Result {
        if offset != HERE && self.is_pollable() {
            return Err(Errno::ESPIPE);
        }
        self.check(Direction::Out)?;
        let room = crate::sys::limits::room_in(self, offset, from.len())?;
        if room < from.len() {
            return self.write(&from.first_bytes(room), offset);
        }
        if let Some(contents) = self.as_virtual() {
            return contents.write(self, from, offset);
        }
        if self.is_socket() && offset == HERE {
            return self.send(from, 0, &[], &Control::default());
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
            } else if len > 0 && self.take_credit(len) {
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
        link::append(self.handle, len, |place| from.share(at, place))?;
        let written = &self.socket()?.written;
        written.set(written.get().wrapping_add(len as u32));
        if *HAS_CONNECTED.borrow() {
            link::note_effect();
        }
        Ok(Some(len))
    }

    fn send_once(
        &self,
        from: &Buffers,
        at: usize,
        flags: u32,
        address: &[u8],
        control: &Control,
    ) -> Result {
        if let Some(local) = self.local().filter(|_| flags & !SEND_FLAGS == 0) {
            return Ok(local
                .message(self, Direction::Out, from, at, flags | MSG_NOSIGNAL)?
                .0);
        }
        let flags = flags & !(MSG_DONTWAIT | MSG_NOSIGNAL);
        if flags & !MSG_MORE == 0 && from.len() > 0 {
            if let Some(count) = self.send_behind(from, at)? {
                return Ok(count);
            }
        }
        let end = if control.bytes.is_empty() {
            BUFFER
        } else {
            CONTROL_AT
        };
        let pair = self.pair();
        // The host could not be held to giving a message to that address, and not to the peer.
        if pair.is_some() && !address.is_empty() {
            return Err(Errno::EISCONN);
        }
        let _in_step = pair.map(|it| it.lock(flags)).transpose()?;
        let (mut slot, len) = (self.slot(), (from.len() - at).min(end - ADDRESS));
        if self.kind == Kind::MessageSocket && len < from.len() {
            return Err(Errno::EMSGSIZE);
        }
        slot.put(0, address);
        slot.put(CONTROL_AT, &control.bytes);
        control.files.iter().for_each(|file| slot.name(file.handle));
        let mut kept = Vec::new();
        if pair.is_some() {
            // The filler is what the slot held before, which the host has seen.
            kept.resize(len, 0);
            from.load(at, &mut kept)?;
        } else {
            from.share(at, slot.bytes(ADDRESS, len))?;
        }
        let count = slot.call(
            self.handle,
            request::Send {
                len,
                flags,
                address_len: address.len(),
                control_len: control.bytes.len(),
            },
        )?;
        drop(slot);
        self.consider_buffering();
        Ok(pair.map_or(count, |it| it.sent(&kept, count)))
    }

    /// `sendmsg`. Control messages go with the first bytes.
    #[inline]
    pub fn send(&self, from: &Buffers, flags: u32, address: &[u8], control: &Control) -> Result {
        let none = Control::default();
        let sent = gather(from.len(), |done| {
            let control = if done == 0 { control } else { &none };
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
