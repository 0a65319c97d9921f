//! The library OS's end of everything shared: delegated calls, the
//! write-behind log and virtual interrupts.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use limen_protocol::bytes::Bytes;
use limen_protocol::call::{NO_HANDLE, PID_LIMIT, RawReply, RawRequest};
use limen_protocol::layout::{
    BUFFER, Counter, LAST_SLOT, MAX_DELEGATES, MAX_VPROCS, SETTING_WORDS, Setting,
};
use limen_protocol::request::{self, Op, PathRequest, Request};
use limen_protocol::{Corrupt, bitmap, log, queue};

use crate::direct::cwd;
use crate::kernel::BOOT;
use crate::lock::{self, Booted, Constant};
use crate::platform::{self, Futex, region};
use crate::runtime::{OWN_FAILURE, fatal};
use crate::task::thread::{self, Thread};
use crate::task::wait::Queue;
use crate::task::{sched, shared, signal, time};
use crate::{Errno, Result, files};

/// How often a caller looks for its reply before it leaves the waiting to its processor.
const LOOKS: u32 = 256;
/// Enough bytes for a `struct stat`.
const SMALL_ANSWER: usize = 192;

/// A private copy of the launcher's settings.
pub struct Settings {
    pub vprocs: usize,
    pub trace: bool,
    pub write_through: bool,
    is_direct: bool,
    words: [u64; SETTING_WORDS],
    pub limits_files: bool,
}

/// One of the launcher's settings.
pub fn setting(setting: Setting) -> u64 {
    platform::vet(setting, SETTINGS.words[setting as usize])
}

/// Whether the sandbox makes calls by itself, and so has local files.
#[inline]
pub fn is_direct() -> bool {
    platform::CALLS_HOST && SETTINGS.is_direct
}

enum State {
    Idle,
    Asked(&'static Thread),
    Answered(RawReply),
}

struct Link {
    delegates: usize,
    requests: RefCell<Vec<queue::Producer<'static>>>,
    replies: RefCell<Vec<queue::Consumer<'static>>>,
    log: RefCell<log::Writer<'static>>,
    /// How many requests have no reply yet.
    in_flight: Cell<usize>,
    slots: RefCell<Vec<State>>,
    free: RefCell<Vec<u32>>,
    want_slot: Queue,
    /// Counts effects that may have made one of our own handles ready.
    effects: Cell<u64>,
    /// How many effects the interrupt lines are known to reflect.
    synced: Cell<u64>,
}

static SETTINGS: Constant<Settings> = Constant::new();
static LINK: Booted<Link> = Booted::new();
/// The host's pid of this process. It changes only while there is one thread.
static REAL_PID: AtomicU32 = AtomicU32::new(0);
/// The first process's pid as the host knows it, and as the program does: that of `limen run`.
static FIRST: Constant<[u32; 2]> = Constant::new();

pub fn init() {
    let words: [u64; SETTING_WORDS] =
        core::array::from_fn(|at| region().settings()[at].load(Relaxed));
    let setting = |which| platform::vet(which, words[which as usize]);
    let count = |which, most| limen_protocol::size(setting(which)).clamp(1, most);
    let shown = count(Setting::Pid, PID_LIMIT as usize - 1) as u32;
    FIRST.set([BOOT.real_pid.unwrap_or(shown), shown]);
    REAL_PID.store(FIRST[0], Relaxed);
    SETTINGS.set(Settings {
        vprocs: count(Setting::Vprocs, MAX_VPROCS),
        trace: setting(Setting::Trace) != 0,
        write_through: setting(Setting::WriteThrough) != 0,
        is_direct: setting(Setting::Direct) != 0,
        words,
        limits_files: setting(Setting::LimitsFiles) != 0,
    });
    LINK.set(Link {
        delegates: count(Setting::Delegates, MAX_DELEGATES),
        requests: RefCell::default(),
        replies: RefCell::default(),
        log: RefCell::new(log::Writer::new(region().log())),
        in_flight: Cell::new(0),
        slots: RefCell::default(),
        free: RefCell::default(),
        want_slot: Queue::default(),
        effects: Cell::new(0),
        synced: Cell::new(0),
    });
    reset();
}

/// Forgets all calls, and takes up the ends of the region if there is a delegate.
fn reset() {
    let delegates = 0..if is_connected() { LINK.delegates } else { 0 };
    let requests = delegates
        .clone()
        .map(|n| queue::Producer::new(region().requests(n)));
    let replies = delegates.map(|n| queue::Consumer::new(region().replies(n)));
    LINK.requests.replace(requests.collect());
    LINK.replies.replace(replies.collect());
    LINK.log.replace(log::Writer::new(region().log()));
    LINK.slots.take();
    LINK.free.take();
    LINK.in_flight.set(0);
    LINK.synced.set(LINK.effects.get());
}

#[inline]
pub fn is_connected() -> bool {
    platform::is_connected()
}

/// Gets a delegate, unless there is one. A process does so before its second thread.
#[inline]
pub fn connect() {
    #[cold]
    fn now() {
        if platform::connect(None).is_err() {
            // The zygote has said why, or the run is ending.
            platform::exit(OWN_FAILURE);
        }
        reset();
        sched::publish_group();
        cwd::tell_delegate();
    }
    if !is_connected() {
        crate::procfs::card::wait_briefly(now);
    }
}

/// In a child, before anything else.
pub fn after_fork(pid: u32) {
    REAL_PID.store(pid, Relaxed);
    reset();
}

/// Call when a process starts. Only a delegate can report its counters.
pub fn connect_if_counted() {
    if setting(Setting::Stats) != 0 {
        connect();
    }
}

/// Whether no reply and no event of a remote file can come.
#[inline]
pub fn expects_nothing() -> bool {
    !awaits_reply() && !files::file::is_any_watched()
}

#[inline]
pub fn awaits_reply() -> bool {
    LINK.in_flight.get() != 0
}

/// A process's or a group's id as the program knows it.
#[inline]
pub fn shown_pid(real: u32) -> u32 {
    if real == FIRST[0] { FIRST[1] } else { real }
}

/// The inverse.
pub fn host_pid(shown: u32) -> u32 {
    if shown == FIRST[1] { FIRST[0] } else { shown }
}

#[inline]
pub fn real_pid() -> u32 {
    REAL_PID.load(Relaxed)
}

#[inline]
pub fn pid() -> u32 {
    shown_pid(real_pid())
}

#[inline]
pub fn settings() -> &'static Settings {
    &SETTINGS
}

/// Ends the run if the delegate broke the protocol.
#[inline]
pub fn checked<T>(result: core::result::Result<T, Corrupt>) -> T {
    result.unwrap_or_else(|corrupt| {
        fatal(
            OWN_FAILURE,
            format_args!("the delegate broke the protocol: {corrupt}"),
        )
    })
}

#[inline]
fn wake_delegate(delegate: usize) {
    if region().delegate_wakeup(delegate).needs_wakeup() {
        platform::wake_delegate(delegate);
    }
}

#[inline]
fn send(delegate: usize, request: &RawRequest) {
    // A slot has at most a request and its cancellation in a queue, which holds that many.
    if !checked(LINK.requests.borrow_mut()[delegate].push(&request.encode())) {
        let (what, value) = (
            "the slot of a reply to an unread request",
            request.slot.into(),
        );
        checked(Err(Corrupt { what, value }))
    }
    wake_delegate(delegate);
}

/// The right to make delegated calls, one at a time, and a buffer for them.
pub struct Slot {
    id: u32,
    interruptible: bool,
    /// The local files that the next request names, each as its handle and its descriptor.
    loans: Vec<(u32, usize)>,
}

impl Slot {
    #[inline]
    pub fn take() -> Self {
        connect();
        let id = loop {
            if let Some(id) = LINK.free.borrow_mut().pop() {
                break id;
            }
            let count = LINK.slots.borrow().len() as u32;
            if count < LAST_SLOT {
                LINK.slots.borrow_mut().push(State::Idle);
                break count;
            }
            LINK.want_slot.wait_uninterruptibly();
        };
        Self {
            id,
            interruptible: false,
            loans: Vec::new(),
        }
    }

    /// Lets a signal's handler cancel calls that wait.
    #[inline]
    pub fn interruptible(mut self, interruptible: bool) -> Self {
        self.interruptible = interruptible;
        self
    }

    /// Says that the next request names this handle. The caller holds its file until the reply.
    #[inline]
    pub fn name(&mut self, handle: u32) {
        if is_direct() {
            self.loans
                .extend(files::file::descriptor_of(handle).map(|fd| (handle, fd)));
        }
    }

    /// The buffer's bytes from `start` on, `len` of them.
    #[inline]
    pub fn bytes(&self, start: usize, len: usize) -> Bytes<'static> {
        region().slot(self.id).slice(start..start + len)
    }

    pub fn put(&self, start: usize, bytes: &[u8]) {
        region().slot(self.id).write(start, bytes);
    }

    /// A private copy of the buffer's first bytes.
    pub fn get(&self, len: usize) -> Vec<u8> {
        let mut bytes = alloc::vec![0; len];
        region().slot(self.id).read(0, &mut bytes);
        bytes
    }

    /// Makes a request about a handle, and gives its checked reply. Other threads run meanwhile.
    #[inline]
    pub fn call<R: Request>(&mut self, handle: u32, request: R) -> Result<R::Reply> {
        let (reply, cancelled) = self.exchange(RawRequest::new(self.id, handle, request));
        checked(request.accept(cancelled, &reply)).map_err(errno)
    }

    /// As [`call`](Self::call), about a path from the directory `dir`.
    #[inline]
    pub fn call_at<R: PathRequest>(
        &mut self,
        dir: u32,
        path: &[u8],
        request: R,
    ) -> Result<R::Reply> {
        if !path.is_empty() {
            self.put(0, path);
        }
        let raw = RawRequest::with_path(self.id, dir, path.len(), request);
        let (reply, cancelled) = self.exchange(raw);
        checked(request.accept(cancelled, &reply)).map_err(errno)
    }

    /// Sends a request and waits for its reply. Also says whether it was cancelled meanwhile.
    fn exchange(&mut self, mut request: RawRequest) -> (RawReply, bool) {
        let (op, slot) = (request.op, self.id);
        let _ = request.map_handles(|handle| {
            self.name(handle);
            Ok::<_, ()>(handle)
        });
        if let Err(errno) = platform::lend(slot, &core::mem::take(&mut self.loans)) {
            let result = (-errno.into_raw()).into();
            return (
                RawReply {
                    result,
                    ..RawReply::default()
                },
                false,
            );
        }
        let (me, local) = (thread::current(), platform::local());
        let delegate = if op == Op::Fork {
            0
        } else {
            local.index % LINK.delegates
        };
        LINK.slots.borrow_mut()[slot as usize] = State::Asked(me);
        LINK.in_flight.set(LINK.in_flight.get() + 1);
        send(delegate, &request);
        local.count(Counter::Delegated);

        let (word, number) = LINK.replies.borrow()[delegate].awaited();
        if platform::await_reply(word, number) {
            poll();
        } else if sched::may_spin() {
            let answer = self.bytes(0, SMALL_ANSWER);
            lock::unlocked(|| {
                for _ in (0..LOOKS).take_while(|_| word.load(Relaxed) != number) {
                    core::hint::spin_loop();
                }
                // What the call gives comes over while we check the reply.
                answer.prefetch(false);
            });
            // Only one: a look at the next entry would miss the cache.
            take_reply(&mut LINK.replies.borrow_mut()[delegate]);
            take_signals();
        }
        let mut cancelled = false;
        let reply = loop {
            if let State::Answered(reply) = LINK.slots.borrow()[slot as usize] {
                break reply;
            }
            if self.interruptible && !cancelled && signal::is_due() {
                cancelled = true;
                let op = Op::Cancel;
                send(delegate, &RawRequest { op, ..request });
            }
            if self.interruptible {
                sched::block();
            } else {
                crate::procfs::card::wait_briefly(sched::block);
            }
        };
        if !matches!(op, Op::Sync | Op::Poll | Op::Stat | Op::Statx) {
            note_effect();
        }
        match op {
            Op::Sync | Op::Credit | Op::Unstream => {}
            Op::Read | Op::Stream => files::input::note_news_from(request.handle),
            _ => files::input::note_news(),
        }
        (reply, cancelled)
    }
}

/// A reply's error, as a system call gives it.
#[inline]
fn errno(number: u16) -> Errno {
    match Errno::new(number.into()) {
        Errno::EINTR => Errno::ERESTARTSYS,
        errno => errno,
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        LINK.free.borrow_mut().push(self.id);
        LINK.want_slot.wake();
    }
}

/// Makes a request that has neither a handle nor bytes.
pub fn call<R: Request>(request: R) -> Result<R::Reply> {
    Slot::take().call(NO_HANDLE, request)
}

/// Notes that the program did something whose effect it may look for.
#[inline]
pub fn note_effect() {
    LINK.effects.set(LINK.effects.get() + 1);
}

/// Waits until the host has all that was written, and we have all that it knows.
pub fn sync() {
    if !is_connected() {
        return poll();
    }
    let effects = LINK.effects.get();
    let _ = call(request::Sync {});
    LINK.synced.set(LINK.synced.get().max(effects));
    poll();
}

/// Syncs if the program could otherwise miss the effect of its own effects, and says if it did.
#[inline]
pub fn catch_up() -> bool {
    let behind = LINK.synced.get() != LINK.effects.get();
    if behind {
        sync()
    } else {
        poll()
    }
    behind
}

/// Waits until the log has room for `len` bytes, at most [`BUFFER`], and gives their place.
#[inline]
pub fn make_room(len: usize) -> Bytes<'static> {
    connect();
    loop {
        if let Some(place) = checked(LINK.log.borrow_mut().reserve(len)) {
            return region().log_bytes().slice(place);
        }
        sync();
    }
}

/// Adds a record to the log. It waits only as [`make_room`] does.
#[inline]
pub fn append(handle: u32, len: usize, fill: impl FnOnce(Bytes<'_>) -> Result<()>) -> Result<()> {
    fill(make_room(len))?;
    LINK.log.borrow_mut().commit(handle, len);
    wake_delegate(0);
    Ok(())
}

/// Has the delegate print a line: `kind` is [`log::TRACE`] or [`log::REMARK`].
pub fn say(kind: u32, text: fmt::Arguments<'_>) {
    let text = alloc::fmt::format(text);
    let text = &text.as_bytes()[..text.len().min(BUFFER)];
    let _ = append(kind, text.len(), |place| {
        place.write(0, text);
        Ok(())
    });
    // Or the program's own output would overtake it.
    if is_direct() {
        sync();
    }
}

/// Has the delegate write what is buffered and close all remote files, before the parent can hear
/// of the end. It keeps the lock, so that no other thread finds its files closed.
pub fn finish() {
    /// Nanoseconds between two looks for the reply, after the first few.
    const PERIOD: u64 = 100_000;
    const YIELDS: usize = 64;
    let (Ok(mut requests), Ok(mut replies)) = (
        LINK.requests.try_borrow_mut(),
        LINK.replies.try_borrow_mut(),
    ) else {
        return;
    };
    let (Some(requests), Some(replies)) = (requests.first_mut(), replies.first_mut()) else {
        return;
    };
    checked(requests.push(&RawRequest::new(LAST_SLOT, NO_HANDLE, request::Exit {}).encode()));
    wake_delegate(0);
    let is_answered = |_: &usize| {
        core::iter::from_fn(|| replies.pop()).any(|it| RawReply::decode(it).slot == LAST_SLOT)
    };
    let pause = |&turn: &usize| match turn {
        ..YIELDS => platform::yield_now(),
        _ => platform::sleep(
            Futex::Private(&AtomicU64::new(1)),
            Some(time::now() + PERIOD),
        ),
    };
    (0..).inspect(pause).find(is_answered);
}

/// Tells the delegate that a stream's ring has room.
pub fn raise_room(handle: u32) {
    region().room().raise(handle);
    wake_delegate(0);
}

/// Passes a reply to its caller, and says whether there was one.
#[inline]
fn take_reply(replies: &mut queue::Consumer<'static>) -> bool {
    let Some(reply) = replies.pop().map(RawReply::decode) else {
        return false;
    };
    let mut slots = LINK.slots.borrow_mut();
    let Some(state @ &mut State::Asked(caller)) = slots.get_mut(reply.slot as usize) else {
        let (what, value) = ("the slot of a call in flight", reply.slot.into());
        return checked(Err(Corrupt { what, value }));
    };
    *state = State::Answered(reply);
    LINK.in_flight.set(LINK.in_flight.get() - 1);
    sched::wake(caller);
    true
}

/// Takes replies and virtual interrupts, and wakes whom they concern.
#[inline]
pub fn poll() {
    for replies in LINK.replies.borrow_mut().iter_mut() {
        while take_reply(replies) {}
    }
    if is_connected() {
        region().events().take(files::file::interrupt);
    }
    shared::poll();
    take_signals();
}

#[inline]
fn take_signals() {
    platform::take_signals(signal::from_kernel);
    if region().signals().load(Relaxed) != 0 {
        bitmap::ones(region().signals().swap(0, Relaxed))
            .for_each(|bit| signal::from_host(bit + 1));
    }
}

/// Tells, without the lock, when [`poll`] has become worth calling.
pub struct Poller([Option<(&'static AtomicU64, u64)>; MAX_DELEGATES]);

impl Poller {
    pub fn new() -> Self {
        let replies = LINK.replies.borrow();
        let mut queues = replies.iter();
        Self(core::array::from_fn(|_| Some(queues.next()?.awaited())))
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        let mut awaited = self.0.iter().map_while(|entry| *entry);
        awaited.any(|(word, number)| word.load(Relaxed) == number)
            || (is_connected() && region().events().is_raised())
            || platform::has_signals()
            || shared::has_news()
            || region().signals().load(Relaxed) != 0
    }
}
