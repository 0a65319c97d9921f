//! Reading: by a direct call, from the ring that the delegate fills ahead, or by a delegated call.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::call::{ADDRESS, HERE};
use limen_protocol::control::{CONTROL_AT, MAX_RIGHTS};
use limen_protocol::layout::BUFFER;
use limen_protocol::reply::Kind;
use limen_protocol::request;
use limen_protocol::stream::{Drainer, INPUT_ENDED};
use linux_raw_sys::general::SEEK_CUR;
use linux_raw_sys::net::*;

use super::file::{Direction, File, Handle, Owner, ReadAhead};
use super::inode::Inode;
use crate::lock::Locked;
use crate::platform::region;
use crate::user::Buffers;
use crate::{Errno, Result, link};

/// The ring of a socket, and the smallest of a file.
const RING: usize = 64 << 10;
/// Reads in a row after which a file is read ahead.
const SEQUENTIAL: u32 = 4;

/// The file whose bytes are all that the program has heard from outside since its last read there.
/// Any other news may tell of a write, so only this file's ring is known to be fresh.
static FRESH: Locked<Option<u32>> = Locked::new(None);

/// Notes that the program has heard something.
#[inline]
pub fn note_news() {
    FRESH.replace(None);
}

/// As [`note_news`], for bytes that it has read.
#[inline]
pub fn note_news_from(handle: u32) {
    FRESH.borrow_mut().take_if(|fresh| *fresh != handle);
}

/// What a socket gave.
#[derive(Default)]
pub struct Received {
    pub len: usize,
    pub address: Vec<u8>,
    pub flags: u32,
    /// Room for control messages, and then the messages.
    pub room: usize,
    pub control: Vec<u8>,
    /// The files that they have brought.
    pub files: Vec<Rc<File>>,
}

/// Goes on with `step`, which is told how far it is, until all is done or it
/// does nothing. Like Linux, reports progress rather than a later error.
#[inline]
pub fn gather(len: usize, mut step: impl FnMut(usize) -> Result<(usize, bool)>) -> Result {
    let mut done = 0;
    loop {
        match step(done) {
            Ok((count, more)) if more && count > 0 && done + count < len => done += count,
            Ok((count, _)) => return Ok(done + count),
            Err(_) if done > 0 => return Ok(done),
            Err(errno) => return Err(errno),
        }
    }
}

impl File {
    /// How many bytes were read ahead.
    #[inline]
    pub fn unread(&self) -> usize {
        let unread =
            |ring: &Drainer<'_>| link::checked(ring.unread()).iter().map(|it| it.len()).sum();
        (self.ahead()).map_or(0, |it| it.ring.borrow().as_ref().map_or(0, unread))
    }

    /// Gives bytes from the ring, `EAGAIN` if there are none yet, and `None` if there never will be.
    #[inline]
    fn take(&self, to: &Buffers, at: usize, flags: u32) -> Result<Option<usize>> {
        let mut ring = self.ahead().map(|it| it.ring.borrow_mut());
        let Some(ring) = ring.as_mut().and_then(|it| it.as_mut()) else {
            return Ok(None);
        };
        // The flag first: the last bytes come before it.
        let ended = self.status().flags & INPUT_ENDED != 0;
        let (spans, mut count) = (link::checked(ring.unread()), 0);
        if spans[0].is_empty() {
            return if ended { Ok(None) } else { Err(Errno::EAGAIN) };
        }
        note_news_from(self.handle);
        for span in spans {
            let len = span.len().min(to.len() - at - count);
            // On TCP, MSG_TRUNC throws bytes away.
            if len > 0 && flags & MSG_TRUNC == 0 {
                let bytes = region()
                    .stream_bytes(self.handle)
                    .slice(span.start..span.start + len);
                to.deliver(bytes, at + count)?;
            }
            count += len;
        }
        if flags & MSG_PEEK == 0 && ring.consume(count as u32) {
            link::raise_room(self.handle);
        }
        Ok(Some(count))
    }

    fn read_ahead(&self, ahead: &ReadAhead, capacity: usize) -> bool {
        let ring = Drainer::new(region().stream(self.handle), capacity as u32);
        let started = self.call(request::Stream { capacity }).is_ok();
        ahead.ring.replace(started.then_some(ring));
        started
    }

    /// Starts buffering a TCP socket that has shown itself connected.
    #[inline]
    pub fn consider_buffering(&self) {
        let Ok(socket) = self.socket() else { return };
        if self.kind == Kind::Tcp && !socket.is_decided.replace(true) && self.may_buffer() {
            let _starting = socket.starting.lock();
            if self.owner.get() != Owner::Us {
                return;
            }
            // Other threads find no ring meanwhile, and the delegate tells them EAGAIN.
            if self.read_ahead(&socket.ahead, RING) {
                self.note_watched();
            }
            self.notify();
        }
    }

    /// One read. Also says whether more may be had at once.
    #[inline]
    fn read_once(&self, to: &Buffers, at: usize, offset: u64) -> Result<(usize, bool)> {
        if let Some(count) = self
            .local()
            .and_then(|it| it.transfer(self, Direction::In, to, at, offset))
        {
            // A tick cuts a long read of /dev/zero short.
            return Ok((count?, self.kind == Kind::Plain));
        }
        if self.kind != Kind::File {
            to.probe()?;
        }
        let (mut slot, len) = (self.slot(), (to.len() - at).min(BUFFER));
        let count = self.transfer(&mut slot, request::Read { len, offset })?;
        let delivered = to.deliver(slot.bytes(0, count), at);
        if delivered.is_err() && offset == HERE && self.kind == Kind::File {
            // What the program did not get stays unread.
            let (offset, whence) = (-(count as i64), SEEK_CUR);
            slot.call(self.handle, request::Seek { offset, whence })?;
        }
        delivered.map(|()| (count, count == len))
    }

    fn read_regular(self: &Rc<Self>, inode: &Inode, ahead: &ReadAhead, to: &Buffers) -> Result {
        let _offset = inode.mutex.lock();
        if FRESH.replace(Some(self.handle)) != Some(self.handle) {
            inode.stop_reading_ahead(self);
        }
        ahead.streak.set(ahead.streak.get().saturating_add(1));
        if ahead.streak.get() == SEQUENTIAL && self.owner.get() == Owner::Us && self.may_buffer() {
            let capacity = (8 * to.len()).next_power_of_two().clamp(RING, BUFFER);
            if self.read_ahead(ahead, capacity) {
                inode.readers.borrow_mut().push(Rc::downgrade(self));
            }
        }
        gather(to.len(), |done| {
            loop {
                match self.take(to, done, 0) {
                    Ok(Some(count)) => return Ok((count, true)),
                    Err(Errno::EAGAIN) => self.readiness.waiters.wait_uninterruptibly(),
                    Err(errno) => return Err(errno),
                    Ok(None) => break,
                }
            }
            // The end of a file is never cached: it may have grown.
            if self.reads_ahead() {
                inode.stop_reading_ahead(self);
            }
            self.read_once(to, done, HERE)
        })
    }

    /// `read`, or `pread` with an offset other than [`HERE`].
    #[inline]
    pub fn read(self: &Rc<Self>, to: &Buffers, offset: u64) -> Result {
        self.check(Direction::In)?;
        if let Some(contents) = self.as_virtual() {
            return contents.read(self, to, offset);
        }
        if offset != HERE && self.is_socket() {
            return Err(Errno::ESPIPE);
        }
        if offset != HERE {
            return gather(to.len(), |done| {
                self.read_once(to, done, offset + done as u64)
            });
        }
        match self.inode().zip(self.ahead()) {
            _ if to.len() == 0 && self.kind != Kind::Plain && self.kind != Kind::Pollable => Ok(0),
            Some((inode, ahead)) => self.read_regular(inode, ahead, to),
            None if self.is_socket() => self.receive(to, 0, 0).map(|received| received.len),
            None => gather(to.len(), |done| {
                let (count, all) =
                    self.block_on(Direction::In, true, || self.read_once(to, done, HERE))?;
                Ok((count, all && !self.is_pollable()))
            }),
        }
    }

    fn receive_once(&self, to: &Buffers, at: usize, flags: u32, details: &mut Received) -> Result {
        // The error queue has addresses and control messages, and so has a socket that asks for them.
        if let Some(local) = self
            .local()
            .filter(|_| details.room == 0 && flags & MSG_ERRQUEUE == 0)
        {
            let (count, flags) =
                local.message(self, Direction::In, to, at, flags & !MSG_WAITALL)?;
            details.flags |= flags;
            return Ok(count);
        }
        if flags & (MSG_OOB | MSG_ERRQUEUE) == 0 {
            match self.take(to, at, flags) {
                Ok(Some(count)) => return Ok(count),
                Ok(None) => {}
                Err(errno) => return Err(errno),
            }
        }
        let discards = flags & MSG_TRUNC != 0 && self.kind == Kind::Tcp;
        if !discards {
            to.probe()?;
        }
        let end = if details.room == 0 {
            BUFFER
        } else {
            CONTROL_AT
        };
        let _in_step = self.pair().map(|it| it.lock(flags)).transpose()?;
        let (mut slot, len) = (self.slot(), (to.len() - at).min(end - ADDRESS));
        let offers = (0..(details.room / 4).min(MAX_RIGHTS)).map_while(|_| Handle::take().ok());
        let offers: Vec<_> = offers.collect();
        for (index, handle) in offers.iter().enumerate() {
            slot.put(CONTROL_AT + 4 * index, &handle.as_new().0.to_ne_bytes());
        }
        let flags = flags & !(MSG_WAITALL | MSG_DONTWAIT);
        let received = slot.call(
            self.handle,
            request::Receive {
                len,
                flags,
                control_room: details.room,
                new_handles: offers.len(),
            },
        )?;
        let (count, mut whole) = (received.stored, received.message_len);
        details.control = alloc::vec![0; received.control_len];
        slot.bytes(CONTROL_AT, received.control_len)
            .read(0, &mut details.control);
        for handle in offers.into_iter().take(received.installed) {
            let description = slot.call(handle.as_new().0, request::Describe {})?;
            details.files.push(File::foreign(handle, description));
        }
        if let Some(pair) = self.pair() {
            let bytes;
            (bytes, whole) = pair.received(count, len, flags);
            to.store(&bytes, at)?;
        } else if !discards {
            to.deliver(slot.bytes(ADDRESS, count), at)?;
        }
        details.address = slot.get(received.address_len);
        details.flags |= received.flags;
        drop(slot);
        if count > 0 && flags & MSG_PEEK == 0 {
            self.consider_buffering();
        }
        Ok(match self.kind {
            Kind::MessageSocket if flags & MSG_TRUNC != 0 => whole,
            Kind::Tcp if discards => len.min(whole),
            _ => count,
        })
    }

    /// `recvmsg`, with that much room for control messages.
    #[inline]
    pub fn receive(&self, to: &Buffers, flags: u32, room: usize) -> Result<Received> {
        let may_wait = flags & (MSG_DONTWAIT | MSG_OOB | MSG_ERRQUEUE) == 0;
        let all =
            flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL && self.kind != Kind::MessageSocket;
        let mut received = Received {
            room,
            ..Received::default()
        };
        received.len = gather(to.len(), |done| {
            let mut attempt = || self.receive_once(to, done, flags, &mut received);
            let count = match self.block_on(Direction::In, may_wait, &mut attempt) {
                // The program may have heard of bytes that the delegate has yet to fetch.
                Err(Errno::EAGAIN) if self.reads_ahead() => {
                    link::sync();
                    attempt()
                }
                done => done,
            }?;
            Ok((count, all && received.control.is_empty()))
        })?;
        Ok(received)
    }
}
