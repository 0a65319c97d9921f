//! All buffered I/O of a process: the log on its way out, the rings on their way in.
//!
//! Work goes in rounds. A round gathers the sends that the log holds and the
//! receives that the edges allow, and gives them to the engine as one batch.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use limen_policy::registry::Table;
use limen_protocol::layout::{BUFFER, HANDLES, Region, STREAMS, TEXT};
use limen_protocol::log::{REMARK, Reader, Record, TRACE};
use limen_protocol::reply::Kind;
use limen_protocol::stream::INPUT_ENDED;
use rustix::event::epoll::{Event, EventFlags};
use rustix::io::Errno;

use super::Process;
use super::engine::{self, Engine, Transfer};
use super::handle::Handle;
use super::orphans::{Orphans, reset_on_close};
use super::poller::{FIRST_ORPHAN, INBOX};
use super::stream::Stream;
use super::write_behind::{Gather, SMALL};
use crate::fault::{Fault, Result, corrupt, fail};
use crate::say::{self, cause, escaped};
use crate::sys::Direction;

/// Edges that bring something other than plain data.
const UNUSUAL: EventFlags = EventFlags::RDHUP
    .union(EventFlags::HUP)
    .union(EventFlags::ERR)
    .union(EventFlags::PRI);

/// What a delegate thread brings to a round.
pub struct ThreadState {
    pub engine: Box<dyn Engine>,
    /// Harvested, and yet to be handled.
    pub events: Vec<Event>,
}

/// Whom the log's latest records were for. What they hold goes out before any other's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Run {
    Nothing,
    File(u32),
    /// Of several sockets, the last.
    Sockets(u32),
    Text,
}

pub struct Buffers {
    region: Region,
    log: Reader<'static>,
    /// By handle. A file gets one at its first record, a socket at `Stream`.
    streams: Vec<Option<Stream>>,
    run: Run,
    gather: Gather,
    text: String,
    /// What the next batch is to try.
    wanted: Vec<(u32, Direction)>,
    batch: Vec<Transfer>,
    orphans: Orphans,
    /// A file that could not be written, and why. Nothing that came after may have any effect.
    lost: Option<(Arc<Handle>, Errno)>,
}

impl Buffers {
    pub fn new(region: Region) -> Self {
        Self {
            region,
            log: Reader::new(region.log()),
            streams: Vec::new(),
            run: Run::Nothing,
            gather: Gather::default(),
            text: String::new(),
            wanted: Vec::new(),
            batch: Vec::new(),
            orphans: Orphans::default(),
            lost: None,
        }
    }

    #[inline]
    pub fn stream(&mut self, number: u32) -> Option<&mut Stream> {
        self.streams.get_mut(number as usize)?.as_mut()
    }

    /// `number` is below [`STREAMS`].
    fn stream_or_new(&mut self, number: u32, handle: Arc<Handle>) -> &mut Stream {
        let (index, region) = (number as usize, self.region);
        if self.streams.len() <= index {
            self.streams.resize_with(index + 1, || None);
        }
        self.streams[index].get_or_insert_with(|| Stream::new(region, number, handle))
    }

    fn want(&mut self, number: u32, way: Direction) {
        if let Some(stream) = self.stream(number) {
            if !std::mem::replace(&mut stream.queued[way as usize], true) {
                self.wanted.push((number, way));
            }
        }
    }

    /// Drains the log, handles the events, and refills the rings that have room.
    pub fn round(&mut self, process: &Process, state: &mut ThreadState) -> Result<()> {
        let result = if self.lost.is_none() {
            self.try_round(process, state)
        } else {
            Ok(())
        };
        let Some((file, error)) = &self.lost else {
            return result;
        };
        let name = escaped(&process.view.path_of(file).unwrap_or_default());
        process.fail(format!(
            "cannot write '{name}': {}; the program had been told that it succeeded, so it has been ended",
            cause(*error)
        ));
        fail(*error)
    }

    fn try_round(&mut self, process: &Process, state: &mut ThreadState) -> Result<()> {
        let engine = &mut *state.engine;
        // Read before the log's own look at it, so that `drained` never runs ahead.
        let tail = self.region.log().tail.load(Acquire);
        self.log.refresh()?;
        while let Some(record) = self.log.pop()? {
            self.take_record(process, engine, record)?;
            if self.gather.is_full() {
                self.end_run(engine)?;
                self.log.release();
                process.wake_libos();
            }
        }
        if !matches!(self.run, Run::Sockets(_)) {
            self.end_run(engine)?;
        }
        for event in state.events.drain(..) {
            self.take_event(process, { event.data }.u64(), event.flags);
        }
        let mut result = Ok(());
        self.region
            .room()
            .take(|number| result = result.and_then(|()| self.refill(process, number)));
        result?;
        // The second batch is for rings that were filled up to their end, and wrap.
        // If more input is left after that, the program's reading will ask for it.
        self.submit(engine, true)?;
        self.submit(engine, false)?;
        self.run = Run::Nothing;
        self.log.release();
        // Release: whoever skips the lock on seeing this comes after the writes above.
        process.drained.store(tail, Release);
        Ok(())
    }

    fn take_record(
        &mut self,
        process: &Process,
        engine: &mut dyn Engine,
        record: Record,
    ) -> Result<()> {
        let Record {
            handle: number,
            bytes,
        } = record;
        let run = match (number, self.stream(number)) {
            (TRACE | REMARK, _) => Run::Text,
            (_, Some(stream)) if stream.handle.kind() == Kind::Tcp => Run::Sockets(number),
            (_, Some(_)) => Run::File(number),
            (_, None) => match process.handles.get(number) {
                Some(file) if number < STREAMS && file.kind() == Kind::File => {
                    self.stream_or_new(number, file);
                    Run::File(number)
                }
                _ => return corrupt("a buffered handle", number),
            },
        };
        if bytes.is_empty() {
            return Ok(());
        }
        let goes_on = match (self.run, run) {
            // A socket is in a batch once. Small records in a row merge; others wait their turn.
            (Run::Sockets(last), Run::Sockets(_)) => self.stream(number).is_some_and(|stream| {
                let is_small = stream.direct.as_ref().is_none_or(|held| held.len() < SMALL);
                !stream.queued[Direction::Out as usize]
                    || (last == number && is_small && bytes.len() < SMALL)
            }),
            (last, _) => last == run,
        };
        if !goes_on {
            self.end_run(engine)?;
        }
        self.run = run;

        let log = self.region.log_bytes();
        match (run, self.stream(number)) {
            (Run::Sockets(_), Some(stream)) => {
                if stream.accept(bytes)? {
                    self.want(number, Direction::Out);
                }
            }
            (Run::Text, _) => {
                let mut line = vec![0; bytes.len().min(TEXT)];
                log.read(bytes.start, &mut line);
                let prefix = if number == REMARK { "limen run: " } else { "" };
                let mut hash = DefaultHasher::new();
                hash.write(&line);
                let key = hash.finish().to_ne_bytes();
                // Another process of the run may have said it.
                if number == TRACE || Table::Remarks.put(&key, &[], None) != Ok(None) {
                    self.text.extend([prefix, &escaped(&line), "\n"]);
                }
            }
            _ => self.gather.add(log, bytes),
        }
        Ok(())
    }

    fn end_run(&mut self, engine: &mut dyn Engine) -> Result<()> {
        match std::mem::replace(&mut self.run, Run::Nothing) {
            Run::Nothing => {}
            Run::Sockets(_) => self.submit(engine, false)?,
            Run::Text => say::write(std::mem::take(&mut self.text).as_bytes()),
            Run::File(number) => {
                if let Some(file) = &mut self.streams[number as usize] {
                    if let Err(error) = self.gather.write(self.region.log_bytes(), &file.handle) {
                        self.lost = Some((Arc::clone(&file.handle), error));
                        return fail(error);
                    }
                }
            }
        }
        Ok(())
    }

    fn take_event(&mut self, process: &Process, token: u64, edge: EventFlags) {
        let number = match u32::try_from(token) {
            Ok(number @ ..HANDLES) => number,
            _ if token >= FIRST_ORPHAN => return self.orphans.on_edge(&process.poller, token),
            _ if token == INBOX => return process.read_inbox(),
            _ => return,
        };
        let Some(stream) = self.stream(number) else {
            return self.region.events().raise(number);
        };
        let is_unusual = edge.intersects(UNUSUAL);
        let has_room = is_unusual || edge.contains(EventFlags::OUT);
        if is_unusual {
            stream.end_buffering();
        }
        if !stream.is_reading_ahead() || (has_room && std::mem::take(&mut stream.starved)) {
            stream.raise();
        }
        stream.readable |= edge.contains(EventFlags::IN);
        let (sends, receives) = (has_room && stream.blocked, stream.readable);
        if sends {
            self.want(number, Direction::Out);
        }
        if receives {
            self.want(number, Direction::In);
        }
    }

    fn refill(&mut self, process: &Process, number: u32) -> Result<()> {
        match self.stream(number) {
            Some(file) if file.handle.kind() == Kind::File => {
                file.fill_from_file(|| process.wake_libos())?
            }
            _ => self.want(number, Direction::In),
        }
        Ok(())
    }

    /// Makes the wanted transfers. With `again`, a receive that left input behind is wanted anew.
    fn submit(&mut self, engine: &mut dyn Engine, again: bool) -> Result<()> {
        if self.wanted.is_empty() {
            return Ok(());
        }
        let mut batch = std::mem::take(&mut self.batch);
        for (number, way) in self.wanted.drain(..) {
            if let Some(stream) = &mut self.streams[number as usize] {
                stream.queued[way as usize] = false;
                batch.extend(stream.transfer(way)?);
            }
        }
        // SAFETY: each transfer is of a stream that we hold: its socket, and its
        // ring, its backlog or the log. Nothing changes a backlog meanwhile.
        unsafe { engine.run(&mut batch) }.map_err(Fault::Engine)?;
        for transfer in batch.drain(..) {
            let Some(stream) = self.stream(transfer.handle) else {
                continue;
            };
            match transfer.way {
                Direction::Out => stream.sent(transfer.len, transfer.result),
                Direction::In => {
                    stream.received(transfer.len, transfer.result);
                    if again && stream.readable {
                        self.want(transfer.handle, Direction::In);
                    }
                }
            }
        }
        self.batch = batch;
        Ok(())
    }

    /// The `Stream` request.
    pub fn start(&mut self, process: &Process, number: u32, capacity: usize) -> Result<()> {
        let handle = process.handles.get(number).ok_or(Errno::BADF)?;
        let fits = |capacity: &u32| {
            capacity.is_power_of_two() && (4..=BUFFER).contains(&(*capacity as usize))
        };
        let Some(capacity) = u32::try_from(capacity)
            .ok()
            .filter(fits)
            .filter(|_| number < STREAMS)
        else {
            return fail(Errno::INVAL);
        };
        match handle.kind() {
            Kind::File => {
                let file = self.stream_or_new(number, handle);
                file.start(capacity);
                if file.handle.slow {
                    file.end(INPUT_ENDED);
                }
                file.fill_from_file(|| ())
            }
            Kind::Tcp if !handle.is_borrowed && self.stream(number).is_none_or(Stream::reclaim) => {
                process.poller.watch(&handle, number.into())?;
                let socket = self.stream_or_new(number, handle);
                socket.start(capacity);
                Ok(())
            }
            _ => fail(Errno::INVAL),
        }
    }

    /// Forgets a handle. A socket with a backlog lives on until that is sent.
    pub fn close(&mut self, process: &Process, number: u32) -> Result<Option<Arc<Handle>>> {
        let stream = self.streams.get_mut(number as usize).and_then(Option::take);
        let handle = process.handles.remove(number);
        let lives_on = stream.map_or(Ok(false), |stream| self.close_stream(process, stream))?;
        if let Some(handle) = handle.as_ref().filter(|_| !lives_on) {
            process.poller.forget(handle);
        }
        Ok(handle)
    }

    /// True if the socket becomes an orphan.
    fn close_stream(&mut self, process: &Process, mut stream: Stream) -> Result<bool> {
        if stream.handle.kind() == Kind::File {
            // Only an inherited file has other readers. If they have moved it meanwhile, so be it.
            if stream.handle.inherited {
                _ = stream.rewind();
            }
        } else if stream.unread()? > 0 {
            reset_on_close(&stream.handle);
        } else if !stream.backlog.is_empty() {
            self.orphans
                .adopt(&process.poller, stream.handle, stream.backlog, stream.fence);
            return Ok(true);
        }
        Ok(false)
    }

    /// Hands the host all that the program has written, now that it has ended.
    pub fn finish(&mut self, process: &Process) -> Result<()> {
        let mut state = ThreadState {
            engine: Box::new(engine::Plain),
            events: Vec::new(),
        };
        // More input would only make closing reset its connection.
        self.region.room().take(drop);
        let mut result = self.round(process, &mut state);
        // What came before a corrupt record still counts.
        result = result.and(self.end_run(&mut *state.engine));
        for stream in std::mem::take(&mut self.streams).into_iter().flatten() {
            result = result.and(self.close_stream(process, stream).map(drop));
        }
        // Nobody should have to wait for a port, a lock or a pipe's end while backlogs go out.
        process.handles.take_all().for_each(drop);
        self.orphans.finish(process);
        result
    }
}
