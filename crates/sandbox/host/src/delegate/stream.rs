//! The delegate's side of one buffered handle.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use limen_protocol::call::HERE;
use limen_protocol::layout::Region;
use limen_protocol::split;
use limen_protocol::stream::{Filler, INPUT_ENDED, OUTPUT_ENDED, Status, WINDOW, passes_quarter};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::engine::Transfer;
use super::handle::Handle;
use super::spill::Spill;
use crate::fault::{Result, corrupt};
use crate::sys::{self, Direction, lock};

/// The most that one read of a file fills, so that the program can start on it meanwhile.
const CHUNK: usize = 64 << 10;

/// The most room that an empty backlog keeps.
const SPARE: usize = 8 << 10;

pub struct Stream {
    region: Region,
    number: u32,
    pub handle: Arc<Handle>,
    status: Status,
    filler: Option<Filler<'static>>,
    capacity: u32,
    /// The kernel may have input for the ring.
    pub readable: bool,
    /// Bytes for a socket, still in the log. There are none while it has a backlog.
    pub direct: Option<Range<usize>>,
    /// Bytes for a socket that have left the log.
    pub backlog: Vec<u8>,
    /// The kernel takes no more until the next edge.
    pub blocked: bool,
    /// The program has found it full, and waits to hear of room.
    pub starved: bool,
    /// Its writing end is shut, or will be after the backlog.
    pub shut: bool,
    /// Sending has failed, so later bytes are dropped.
    broken: bool,
    /// Only sharing has ended its buffering.
    is_paused: bool,
    /// The other end of its [`Spill`], while it has a backlog.
    pub fence: Option<OwnedFd>,
    /// It is in the next batch, to receive and to send.
    pub queued: [bool; 2],
}

impl Stream {
    pub fn new(region: Region, number: u32, handle: Arc<Handle>) -> Self {
        Self {
            region,
            number,
            status: handle.first_status(),
            handle,
            filler: None,
            capacity: 0,
            readable: false,
            direct: None,
            backlog: Vec::new(),
            blocked: false,
            starved: false,
            shut: false,
            broken: false,
            is_paused: false,
            fence: None,
            queued: [false; 2],
        }
    }

    pub fn raise(&self) {
        self.region.events().raise(self.number);
    }

    fn publish(&self) {
        self.status.store(self.region.stream(self.number));
    }

    pub fn is_reading_ahead(&self) -> bool {
        self.filler.is_some() && self.status.flags & INPUT_ENDED == 0
    }

    /// Sets flags of the status.
    pub fn end(&mut self, flags: u32) {
        if self.status.flags & flags != flags {
            self.status.flags |= flags;
            self.publish();
            self.raise();
        }
    }

    /// From now on the program's calls on this socket are delegated.
    pub fn end_buffering(&mut self) {
        self.is_paused = false;
        self.end(INPUT_ENDED | OUTPUT_ENDED);
    }

    /// `Op::Share`.
    pub fn share(&mut self) -> Result<()> {
        let Some(filler) = &self.filler else {
            return Ok(());
        };
        let mut unread = Vec::new();
        for span in filler.leftovers()? {
            let start = unread.len();
            unread.resize(start + span.len(), 0);
            let ring = self.region.stream_bytes(self.number);
            ring.read(span.start, &mut unread[start..]);
        }
        if !unread.is_empty() || !self.backlog.is_empty() {
            let (spill, fence) = Spill::new(&unread)?;
            self.fence = (!self.backlog.is_empty()).then_some(fence);
            *lock(&self.handle.spill) = Some(Arc::new(spill));
        }
        let was_whole = self.status.flags == 0;
        self.end_buffering();
        (self.filler, self.is_paused) = (None, was_whole);
        self.raise();
        Ok(())
    }

    /// Undoes [`share`](Self::share), if nothing is left of it.
    pub fn reclaim(&mut self) -> bool {
        let has_input = self.handle.spill().is_some_and(|spill| spill.has_input());
        if !self.is_paused || has_input || !self.backlog.is_empty() {
            return false;
        }
        *lock(&self.handle.spill) = None;
        (self.is_paused, self.status.flags) = (false, 0);
        true
    }

    /// `capacity` is a power of two that fits the buffer.
    pub fn start(&mut self, capacity: u32) {
        self.filler = Some(Filler::new(self.region.stream(self.number), capacity));
        self.capacity = capacity;
        self.status.flags &= !INPUT_ENDED;
        self.publish();
    }

    /// How many bytes were read ahead in vain so far.
    pub fn unread(&self) -> Result<u32> {
        Ok(self.filler.as_ref().map_or(Ok(0), Filler::unread)?)
    }

    /// Stops reading ahead on a file, and gives it back what the program has not read.
    pub fn rewind(&mut self) -> Result<()> {
        let unread = self.unread();
        self.filler = None;
        if let unread @ 1.. = unread? {
            seek(&*self.handle, SeekFrom::Current(-i64::from(unread)))?;
        }
        Ok(())
    }

    fn room(&mut self) -> Result<Range<usize>> {
        let is_open = self.is_reading_ahead();
        let filler = self.filler.as_mut().filter(|_| is_open);
        Ok(filler.map_or(Ok(0..0), Filler::room)?)
    }

    fn commit(&mut self, len: u64) {
        if let Some(filler) = &mut self.filler {
            filler.commit(split(len).0);
        }
        self.raise();
    }

    /// Reads a ring's worth of a file at most. The program asks for more as it reads.
    pub fn fill_from_file(&mut self, mut filled: impl FnMut()) -> Result<()> {
        let mut left = u64::from(self.capacity);
        while left > 0 {
            let room = self.room()?;
            if room.is_empty() {
                break;
            }
            let room = room.start..room.end.min(room.start + CHUNK);
            let bytes = self.region.stream_bytes(self.number).slice(room);
            match sys::transfer(Direction::In, &*self.handle, bytes, HERE) {
                Ok(len @ 1..) => {
                    self.commit(len);
                    left = left.saturating_sub(len);
                }
                // The program's own `Read` meets the error again.
                Ok(0) | Err(_) => self.end(INPUT_ENDED),
            }
            filled();
        }
        Ok(())
    }

    /// What the socket can do now in one direction.
    pub fn transfer(&mut self, way: Direction) -> Result<Option<Transfer>> {
        let (start, len) = match (way, self.direct.clone()) {
            (Direction::In, _) if !self.readable => return Ok(None),
            (Direction::In, _) => {
                let bytes = self.region.stream_bytes(self.number).slice(self.room()?);
                (bytes.as_ptr() as usize, bytes.len())
            }
            (Direction::Out, Some(range)) => {
                let bytes = self.region.log_bytes().slice(range);
                (bytes.as_ptr() as usize, bytes.len())
            }
            (Direction::Out, None) => (self.backlog.as_ptr() as usize, self.backlog.len()),
        };
        Ok((len > 0).then(|| Transfer {
            handle: self.number,
            way,
            socket: self.handle.as_fd().as_raw_fd(),
            start,
            len,
            result: Err(Errno::AGAIN),
        }))
    }

    /// Takes the outcome of a receive for `asked` bytes.
    pub fn received(&mut self, asked: usize, result: rustix::io::Result<usize>) {
        // A short read has drained the socket: anything but plain data is an edge of its own.
        self.readable = result == Ok(asked);
        match result {
            Ok(0) => self.end_buffering(),
            Ok(len) => self.commit(len as u64),
            Err(Errno::AGAIN) => {}
            Err(error) => {
                self.handle.defer(error);
                self.end_buffering();
            }
        }
    }

    fn retire(&mut self, len: usize) {
        let len = split(len as u64).0;
        let raise = passes_quarter(self.status.retired, len, WINDOW);
        self.status.retired = self.status.retired.wrapping_add(len);
        self.publish();
        if raise {
            self.raise();
        }
    }

    fn keep(&mut self, range: Range<usize>) {
        let start = self.backlog.len();
        self.backlog.resize(start + range.len(), 0);
        self.region
            .log_bytes()
            .read(range.start, &mut self.backlog[start..]);
    }

    /// Checks that more bytes fit the window. False if they are to be dropped.
    fn admits(&mut self, len: usize) -> Result<bool> {
        let held = self.backlog.len() + self.direct.as_ref().map_or(0, Range::len) + len;
        if held > WINDOW as usize {
            return corrupt("the size of a socket's backlog", held as u64);
        }
        if self.broken || self.shut {
            self.retire(len);
        }
        Ok(!self.broken && !self.shut)
    }

    /// Takes a record for the socket. True if it should be sent with the next batch.
    pub fn accept(&mut self, record: Range<usize>) -> Result<bool> {
        if !self.admits(record.len())? {
            return Ok(false);
        }
        if self.backlog.is_empty() && self.direct.is_none() {
            self.direct = Some(record);
        } else {
            let earlier = self.direct.take();
            earlier
                .into_iter()
                .chain([record])
                .for_each(|range| self.keep(range));
        }
        Ok(!self.blocked)
    }

    /// Takes the outcome of a send.
    pub fn sent(&mut self, asked: usize, result: rustix::io::Result<usize>) {
        let gone = match result {
            Ok(len) => len,
            Err(Errno::AGAIN) => 0,
            Err(error) => {
                self.handle.defer(error);
                self.broken = true;
                self.end_buffering();
                asked
            }
        };
        match self.direct.take() {
            Some(range) => self.keep(range.start + gone..range.end),
            None => drop(self.backlog.drain(..gone)),
        }
        self.retire(gone);
        let was_blocked = std::mem::replace(&mut self.blocked, gone < asked);
        if was_blocked && !self.blocked {
            (self.backlog, self.fence) = (Vec::new(), None);
            if self.shut {
                _ = shutdown(&*self.handle, Shutdown::Write);
            }
            self.raise();
        } else if self.backlog.is_empty() && self.backlog.capacity() > SPARE {
            self.backlog = Vec::new();
        }
    }
}
