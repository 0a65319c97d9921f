//! Where everything is in the shared region, and how the library OS starts.
//!
//! The region is a sealed, sparse memory file: only touched pages take memory.
//! The launcher executes the library OS with the program's arguments and
//! environment, and with no descriptors but the three below and those that the region names.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::bitmap::{self, Bitmap};
use crate::bytes::Bytes;
use crate::log::Log;
use crate::wakeup::WakeupFlag;
use crate::{queue, stream};

/// The region, which the library OS maps and closes.
pub const REGION_FD: i32 = 0;
/// A non-blocking eventfd that wakes delegate 0. The others sleep on their wakeup flags as futexes.
pub const WAKE_FD: i32 = 1;
/// The [`channel`](crate::channel). With [`Setting::Direct`] there is no delegate yet, and so neither
/// this nor [`WAKE_FD`] is open.
pub const PASS_FD: i32 = 2;

/// The most virtual processors.
pub const MAX_VPROCS: usize = 256;
/// The most threads of one sandbox that wait for futexes in shared memory.
pub const MAX_WATCHERS: usize = 256;
/// The most delegate threads.
pub const MAX_DELEGATES: usize = 16;
/// Words for a bit for each system call.
pub const CALL_WORDS: usize = 8;
/// The most open handles.
pub const HANDLES: u32 = 1 << 17;
/// Only handles below this can be buffered.
pub const STREAMS: u32 = 4096;
/// The most requests in flight. Each has a slot, whose number is its id.
pub const SLOTS: u32 = 4096;
/// The size of a slot's buffer, and the largest size of a stream's ring.
pub const BUFFER: usize = 256 << 10;
/// The size of the write-behind log.
pub const LOG: usize = 4 * BUFFER;
/// The size of each text in the header, with its NUL.
pub const TEXT: usize = 8192;

/// Entries in each queue: one for each slot, and one for its cancellation.
const QUEUE: usize = queue::words(2 * SLOTS as usize);
/// Keeps words with different writers apart, adjacent-line prefetch included.
const GAP: usize = 16;

/// Room for the settings.
pub const SETTING_WORDS: usize = 2 * GAP;

// Offsets, in words.
const SETTINGS: usize = 0;
const SIGNALS: usize = SETTINGS + SETTING_WORDS;
const LOANS: usize = SIGNALS + GAP;
const LOG_TAIL: usize = LOANS + GAP;
const LOG_HEAD: usize = LOG_TAIL + GAP;
const TIME: usize = LOG_HEAD + GAP;
const WAKEUPS: usize = TIME + GAP;
const COUNTERS: usize = WAKEUPS + (1 + MAX_DELEGATES) * GAP;
const PROGRAM: usize = COUNTERS + MAX_VPROCS * GAP;
const EXIT_MESSAGE: usize = PROGRAM + TEXT / 8;
const EVENTS: usize = EXIT_MESSAGE + TEXT / 8;
const ROOM: usize = (EVENTS + bitmap::words(HANDLES)).next_multiple_of(GAP);
const QUEUES: usize = (ROOM + bitmap::words(STREAMS)).next_multiple_of(GAP);
const STREAM_WORDS: usize = (QUEUES + 2 * MAX_DELEGATES * QUEUE).next_multiple_of(GAP);
const LOG_RING: usize = (STREAM_WORDS + STREAMS as usize * stream::WORDS).next_multiple_of(512);
const BUFFERS: usize = LOG_RING + LOG / 8;
/// An odd page more, or the first bytes of all buffers would share cache sets.
const STRIDE: usize = (BUFFER + 4096) / 8;
const END: usize = BUFFERS + (SLOTS + STREAMS) as usize * STRIDE;

/// The size of the region in bytes.
pub const SIZE: usize = END * 8;
/// How many bytes at its start a process touches that has no delegate.
pub const PRIVATE_HEAD: usize = EVENTS.next_multiple_of(512) * 8;
/// The slot that is kept for [`Exit`](crate::request::Exit).
pub const LAST_SLOT: u32 = SLOTS - 1;

/// A word that the launcher sets before the library OS starts.
#[derive(Clone, Copy, Debug)]
pub enum Setting {
    /// How many virtual processors run, from 1 to [`MAX_VPROCS`].
    Vprocs,
    /// How many delegates run, from 1 to [`MAX_DELEGATES`].
    Delegates,
    /// Not zero: describe each call in the log.
    Trace,
    /// Not zero: buffer nothing.
    WriteThrough,
    /// What `getpid` gives: the process that the user started.
    Pid,
    /// What `getppid` gives.
    ParentPid,
    /// The signals that the program starts ignoring; bit 0 is signal 1.
    Ignored,
    /// The signals that it starts blocking.
    Blocked,
    /// Its first soft limit on descriptors.
    SoftFiles,
    /// Its hard limit: what the delegate can hold, at most [`HANDLES`].
    HardFiles,
    /// Not zero: the user has set that limit.
    LimitsFiles,
    /// Not zero: the halves are scheduled apart, so a yield does not reach the other.
    /// The library OS sets this, for both.
    OwnSchedGroup,
    /// Not zero: the sandbox runs an enclave. The halves of the word are two more descriptors,
    /// which [`plan`](crate::plan) describes.
    Enclave,
    /// The signal that ended the program in an enclave, if one did. The library OS sets this.
    Fatal,
    /// Not zero: the sandbox makes calls by itself, and starts without a delegate.
    Direct,
    /// Landlock checks `ioctl` on devices, so a sandbox may change its terminals by itself.
    ChangesTerminals,
    /// The size of the [`startup`](crate::startup) records.
    Startup,
    /// Not zero: the process must get its delegate at once, for descriptors that only that has.
    HasHandles,
    /// Not zero: each process's counters are wanted, so each needs a delegate.
    Stats,
    /// The descriptor from which channels come.
    Zygote,
    /// The host's pid of the keeper, which adopts orphans.
    Keeper,
    /// The first process's group and session, in the halves of the word.
    Job,
    /// Its umask.
    Umask,
    /// The highest descriptor that it may have inherited.
    LastInherited,
}

/// What a virtual processor counts for `--stats`.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// System calls that the program made.
    Syscalls,
    /// Faults and system calls that came in through the host's kernel.
    Traps,
    /// Real system calls of the library OS: to sleep, yield, wake or map.
    Exits,
    /// Timer interrupts.
    Ticks,
    /// Delegated calls.
    Delegated,
    /// Call sites rewritten.
    Rewritten,
}

impl Counter {
    /// Where the first virtual processor's is in the region, in bytes.
    pub const fn offset(self) -> usize {
        8 * (COUNTERS + self as usize)
    }
}

/// The mapped region.
#[derive(Clone, Copy)]
pub struct Region(&'static [AtomicU64; END]);

impl Region {
    /// Where its mapping starts.
    pub fn as_ptr(self) -> *mut u8 {
        self.0.as_ptr().cast_mut().cast()
    }

    /// # Safety
    /// `start` must be a page-aligned, writable mapping of [`SIZE`] bytes, which stays for as long as
    /// the region or any part of it is used.
    pub unsafe fn new(start: *mut u8) -> Self {
        // SAFETY: by the contract the mapping is aligned, large enough and permanent. Any bits
        // are valid atomics.
        Self(unsafe { &*start.cast() })
    }

    #[inline]
    fn words(self, start: usize, len: usize) -> &'static [AtomicU64] {
        &self.0[start..start + len]
    }

    #[inline]
    fn nth(self, start: usize, len: usize, index: usize, count: usize) -> &'static [AtomicU64] {
        assert!(index < count);
        self.words(start + index * len, len)
    }

    /// One of the settings.
    pub fn setting(self, setting: Setting) -> &'static AtomicU64 {
        &self.0[SETTINGS + setting as usize]
    }

    /// All of them.
    pub fn settings(self) -> &'static [AtomicU64] {
        self.words(SETTINGS, SETTING_WORDS)
    }

    /// The program's absolute path, ended by NUL. The launcher sets it.
    pub fn program(self) -> Bytes<'static> {
        Bytes::new(self.words(PROGRAM, TEXT / 8))
    }

    /// Why the library OS ended the run, ended by NUL. Its exit status is 125, 126
    /// or 127, or the program's, or 128 plus a fatal signal.
    pub fn exit_message(self) -> Bytes<'static> {
        Bytes::new(self.words(EXIT_MESSAGE, TEXT / 8))
    }

    /// One virtual processor's counter.
    #[inline]
    pub fn counter(self, vproc: usize, counter: Counter) -> &'static AtomicU64 {
        &self.nth(COUNTERS, GAP, vproc, MAX_VPROCS)[counter as usize]
    }

    /// A bit for each system call that one virtual processor has served.
    #[inline]
    pub fn calls(self, vproc: usize) -> &'static [AtomicU64] {
        &self.nth(COUNTERS, GAP, vproc, MAX_VPROCS)[GAP - CALL_WORDS..]
    }

    /// A counter's sum over the first `vprocs` processors.
    pub fn total(self, vprocs: usize, counter: Counter) -> u64 {
        (0..vprocs).fold(0, |sum, vproc| {
            sum.saturating_add(self.counter(vproc, counter).load(Relaxed))
        })
    }

    /// The monotonic time, which a delegate keeps fresh while it is awake. An enclave has no clock.
    #[inline]
    pub fn time(self) -> &'static AtomicU64 {
        &self.0[TIME]
    }

    /// Signals for the program; bit 0 is signal 1. An enclave's runner sets, the library OS takes.
    #[inline]
    pub fn signals(self) -> &'static AtomicU64 {
        &self.0[SIGNALS]
    }

    /// Counts the messages on the [`channel`](crate::channel) that lend descriptors.
    #[inline]
    pub fn loans(self) -> &'static AtomicU64 {
        &self.0[LOANS]
    }

    /// Where the [`startup`](crate::startup) records are.
    pub fn startup(self) -> Bytes<'static> {
        self.slot(0)
    }

    /// A line for each handle, raised by the delegate when its readiness may have changed.
    #[inline]
    pub fn events(self) -> Bitmap<'static> {
        Bitmap::new(self.words(EVENTS, bitmap::words(HANDLES)), HANDLES)
    }

    /// A line for each stream, raised by the library OS for delegate 0 when its ring has room.
    #[inline]
    pub fn room(self) -> Bitmap<'static> {
        Bitmap::new(self.words(ROOM, bitmap::words(STREAMS)), STREAMS)
    }

    /// Checked after replies, events and signals. The library OS sleeps on it as a shared futex.
    #[inline]
    pub fn libos_wakeup(self) -> WakeupFlag<'static> {
        WakeupFlag(&self.0[WAKEUPS])
    }

    /// Checked after a request; delegate 0's also after a record or a `room` line.
    #[inline]
    pub fn delegate_wakeup(self, delegate: usize) -> WakeupFlag<'static> {
        WakeupFlag(&self.nth(WAKEUPS + GAP, GAP, delegate, MAX_DELEGATES)[0])
    }

    /// The queue of requests to a delegate.
    pub fn requests(self, delegate: usize) -> &'static [AtomicU64] {
        &self.nth(QUEUES, 2 * QUEUE, delegate, MAX_DELEGATES)[..QUEUE]
    }

    /// The queue of its replies. It fills only if the library OS misbehaves.
    pub fn replies(self, delegate: usize) -> &'static [AtomicU64] {
        &self.nth(QUEUES, 2 * QUEUE, delegate, MAX_DELEGATES)[QUEUE..]
    }

    /// The write-behind log.
    #[inline]
    pub fn log(self) -> Log<'static> {
        Log {
            tail: &self.0[LOG_TAIL],
            head: &self.0[LOG_HEAD],
            ring: self.words(LOG_RING, LOG / 8),
        }
    }

    /// What the log's records point into.
    #[inline]
    pub fn log_bytes(self) -> Bytes<'static> {
        Bytes::new(self.log().ring)
    }

    #[inline]
    fn buffer(self, index: u32) -> Bytes<'static> {
        Bytes::new(self.words(BUFFERS + index as usize * STRIDE, BUFFER / 8))
    }

    /// A request's buffer. Panics unless `slot` is below [`SLOTS`].
    #[inline]
    pub fn slot(self, slot: u32) -> Bytes<'static> {
        assert!(slot < SLOTS);
        self.buffer(slot)
    }

    /// A stream's words. Panics unless `handle` is below [`STREAMS`].
    #[inline]
    pub fn stream(self, handle: u32) -> &'static [AtomicU64] {
        let (handle, count) = (handle as usize, STREAMS as usize);
        self.nth(STREAM_WORDS, stream::WORDS, handle, count)
    }

    /// A stream's ring. Panics unless `handle` is below [`STREAMS`].
    #[inline]
    pub fn stream_bytes(self, handle: u32) -> Bytes<'static> {
        assert!(handle < STREAMS);
        self.buffer(SLOTS + handle)
    }
}
