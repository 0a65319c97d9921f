//! System V shared memory, semaphores and message queues, and POSIX message queues.
//!
//! A [`Namespace`] holds the objects of one run, and none of them is the host kernel's. It makes
//! no system call and never waits. The keeper has one for all of a run's processes, so a process
//! that is killed leaves nothing half done. An enclave has its own, so no message leaves it.

#![no_std]

extern crate alloc;

mod call;
mod mqueue;
mod msg;
mod sem;
mod shm;
mod table;

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

pub use call::{Call, Kind, command};
pub use mqueue::{COOKIE, Level, MAX_MESSAGE_SIZE, Notification, cookie_status};
pub use msg::MSGMAX;
pub use sem::SEMOPM;
pub use syscalls::Errno;

/// The most bytes that a call takes or gives.
pub const MAX_DATA: usize = 128 << 10;

/// What a call gives, or its error.
pub type Result<T> = core::result::Result<T, Errno>;

/// The error of a call that has to wait. No program sees it.
pub const WOULD_BLOCK: Errno = Errno::EINPROGRESS;

/// What a namespace needs from where it runs.
pub trait Host {
    /// The pages of a segment.
    type Memory;
    /// What the descriptors of one POSIX queue refer to. It can be polled.
    type Pollable;
    /// What passes to and from a caller beside bytes.
    type Descriptor;

    /// Seconds since 1970.
    fn now(&self) -> u64;
    /// Asks for [`Namespace::process_exited`] to be called for this process.
    fn watch(&mut self, pid: u32);

    /// Zeroed pages for the segment with this key.
    fn allocate(&mut self, key: u32, size: u64) -> Result<Self::Memory>;
    /// What a caller maps. The segment is attached while that or a mapping of it lasts.
    fn attach(&mut self, memory: &Self::Memory, writable: bool) -> Result<Self::Descriptor>;
    /// Whether [`attachments`](Self::attachments) would give any. This one is cheap.
    fn is_attached(&self, memory: &Self::Memory) -> bool;
    /// How many mappings of a segment there are.
    fn attachments(&self, memory: &Self::Memory) -> u64;
    /// Keeps its pages from being swapped out, or stops doing so.
    fn set_locked(&mut self, memory: &mut Self::Memory, is_locked: bool) -> Result<()>;
    /// How many of its pages are in memory.
    fn resident_pages(&self, memory: &Self::Memory) -> u64;

    /// Makes one for an empty queue, and gives a number that no other has.
    fn create_pollable(&mut self) -> Result<(u64, Self::Pollable)>;
    /// A descriptor with the access mode and `O_NONBLOCK` of these flags.
    fn open(&mut self, queue: &Self::Pollable, flags: u32) -> Result<Self::Descriptor>;
    /// Whether any such descriptor is left.
    fn is_open(&self, queue: &Self::Pollable) -> bool;
    /// The number of a descriptor's queue, and its access mode.
    fn identify(&self, descriptor: &Self::Descriptor) -> Option<(u64, u32)>;
    /// Sets what polling a queue's descriptors finds.
    fn set_level(&mut self, queue: &Self::Pollable, level: Level);
    /// Tells process `pid` that `sender` has put a message in an empty queue, or with `None`
    /// that it will not be told.
    fn notify(&mut self, pid: u32, how: Notification<Self::Descriptor>, sender: Option<&Caller>);
}

/// Who makes a call.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    /// Its process, as the program knows it.
    pub pid: u32,
    /// Its effective user.
    pub uid: u32,
    /// Its effective group.
    pub gid: u32,
    /// Its supplementary groups.
    pub groups: Vec<u32>,
}

impl Caller {
    fn is_root(&self) -> bool {
        self.uid == 0
    }

    fn is_in(&self, group: u32) -> bool {
        self.gid == group || self.groups.contains(&group)
    }
}

/// A call, with all that comes with it.
pub struct Request<H: Host> {
    /// Who makes it.
    pub caller: Caller,
    /// Which it is.
    pub call: Call,
    /// The bytes that [`Call`] says it takes.
    pub data: Vec<u8>,
    /// Likewise the descriptors.
    pub descriptors: Vec<H::Descriptor>,
}

/// What a call gives.
pub struct Answer<H: Host> {
    /// Its result.
    pub value: usize,
    /// The bytes that [`Call`] says it gives.
    pub data: Vec<u8>,
    /// Likewise a descriptor.
    pub descriptor: Option<H::Descriptor>,
}

impl<H: Host> Answer<H> {
    fn new(value: usize, data: Vec<u8>) -> Self {
        let descriptor = None;
        Self {
            value,
            data,
            descriptor,
        }
    }

    fn value(value: usize) -> Self {
        Self::new(value, Vec::new())
    }

    fn descriptor(value: usize, descriptor: H::Descriptor) -> Self {
        Self {
            descriptor: Some(descriptor),
            ..Self::value(value)
        }
    }
}

/// What a call may wait on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Object {
    SystemV(Kind, i32),
    Queue(u64),
}

struct Waiter<H: Host> {
    ticket: u64,
    object: Object,
    request: Request<H>,
}

/// The IPC objects of one run.
pub struct Namespace<H: Host> {
    /// Where it runs.
    pub host: H,
    segments: table::Table<shm::Segment<H::Memory>>,
    sets: sem::Sets,
    messages: msg::Queues,
    queues: mqueue::Queues<H>,
    /// Oldest first.
    waiters: Vec<Waiter<H>>,
    finished: Vec<(u64, Result<Answer<H>>)>,
}

impl<H: Host> Namespace<H> {
    /// One with no objects.
    pub fn new(host: H) -> Self {
        Self {
            host,
            segments: table::Table::new(shm::SHMMNI),
            sets: sem::Sets::new(),
            messages: msg::Queues::new(),
            queues: mqueue::Queues::new(),
            waiters: Vec::new(),
            finished: Vec::new(),
        }
    }

    /// Makes a call. If that fails with [`WOULD_BLOCK`] and has a ticket, it stays queued, and
    /// its outcome comes from [`take_finished`](Self::take_finished).
    pub fn call(&mut self, mut request: Request<H>, ticket: Option<u64>) -> Result<Answer<H>> {
        let object = self.object_of(&request);
        let outcome = self.attempt(&mut request);
        match (&outcome, object, ticket) {
            (Ok(_), Some(object), _) => self.retry(object),
            (&Err(WOULD_BLOCK), Some(object), Some(ticket)) => {
                self.host.watch(request.caller.pid);
                self.waiters.push(Waiter {
                    ticket,
                    object,
                    request,
                });
            }
            _ => {}
        }
        outcome
    }

    /// Ends a queued call with `EINTR`, unless it has finished.
    pub fn cancel(&mut self, ticket: u64) {
        if let Some(index) = self.waiters.iter().position(|it| it.ticket == ticket) {
            self.waiters.remove(index);
            self.finished.push((ticket, Err(Errno::EINTR)));
        }
    }

    /// The tickets and outcomes of queued calls that have ended.
    pub fn take_finished(&mut self) -> Vec<(u64, Result<Answer<H>>)> {
        core::mem::take(&mut self.finished)
    }

    /// Cancels a process's calls, undoes its `SEM_UNDO` operations, and ends its registrations.
    pub fn process_exited(&mut self, pid: u32) {
        let own = self
            .waiters
            .iter()
            .filter(|it| it.request.caller.pid == pid);
        for ticket in own.map(|it| it.ticket).collect::<Vec<_>>() {
            self.cancel(ticket);
        }
        for id in self.sets.undo(pid, self.host.now()) {
            self.retry(Object::SystemV(Kind::Sem, id));
        }
        self.queues.forget(pid);
        self.free_detached();
    }

    fn object_of(&self, request: &Request<H>) -> Option<Object> {
        Some(match request.call {
            Call::SemOp { id } | Call::SemCtl { id, .. } => Object::SystemV(Kind::Sem, id),
            Call::MsgSend { id, .. } | Call::MsgReceive { id, .. } | Call::MsgCtl { id, .. } => {
                Object::SystemV(Kind::Msg, id)
            }
            Call::MqSend { .. } | Call::MqReceive { .. } => {
                Object::Queue(self.host.identify(request.descriptors.first()?)?.0)
            }
            _ => return None,
        })
    }

    /// Tries an object's waiters, oldest first. Each that succeeds may let an older one go on.
    fn retry(&mut self, object: Object) {
        let mut index = 0;
        while index < self.waiters.len() {
            if self.waiters[index].object != object {
                index += 1;
                continue;
            }
            let mut waiter = self.waiters.remove(index);
            let outcome = match self.attempt(&mut waiter.request) {
                Err(WOULD_BLOCK) => {
                    self.waiters.insert(index, waiter);
                    index += 1;
                    continue;
                }
                // Its arguments were valid when it began to wait, so its object has gone.
                Err(Errno::EINVAL) => Err(Errno::EIDRM),
                outcome => outcome,
            };
            if outcome.is_ok() {
                index = 0;
            }
            self.finished.push((waiter.ticket, outcome));
        }
    }

    fn attempt(&mut self, request: &mut Request<H>) -> Result<Answer<H>> {
        let (caller, data, now) = (&request.caller, &request.data[..], self.host.now());
        match request.call {
            Call::ShmGet { key, size, flags } => self.shmget(caller, key, size, flags),
            Call::ShmAttach { id, access } => self.shmat(caller, id, access),
            Call::ShmDetach { id } => self.shmdt(caller, id),
            Call::ShmCtl { id, command } => self.shmctl(caller, id, command, data),
            Call::SemGet { key, count, flags } => self.sets.get(caller, key, count, flags, now),
            Call::SemOp { id } => self.semop(caller, id, data),
            Call::SemCount { id } => self.sets.count(caller, id),
            Call::SemCtl {
                id,
                number,
                command,
                value,
            } => self.semctl(caller, id, number, command, value, data),
            Call::MsgGet { key, flags } => self.messages.get(caller, key, flags, now),
            Call::MsgSend { id, kind, flags } => {
                self.messages.send(caller, id, kind, data, flags, now)
            }
            Call::MsgReceive {
                id,
                room,
                kind,
                flags,
            } => self.messages.receive(caller, id, room, kind, flags, now),
            Call::MsgCtl { id, command } => self.messages.control(caller, id, command, data, now),
            Call::List { kind } => {
                let mut text = match kind {
                    Kind::Shm => self.list_segments(),
                    Kind::Sem => self.sets.list(),
                    Kind::Msg => self.messages.list(),
                };
                text.truncate(
                    text[..text.len().min(MAX_DATA)]
                        .rfind('\n')
                        .map_or(0, |at| at + 1),
                );
                Ok(Answer::new(0, text.into_bytes()))
            }
            Call::MqOpen {
                flags,
                mode,
                has_limits,
                max_messages,
                message_size,
            } => {
                let limits = has_limits.then_some([max_messages, message_size]);
                self.mq_open(caller, data, flags, mode, limits)
            }
            Call::MqUnlink {} => self.mq_unlink(caller, data),
            Call::MqSend { priority, may_wait } => self.mq_send(request, priority, may_wait),
            Call::MqReceive { room, may_wait } => self.mq_receive(request, room, may_wait),
            Call::MqAttributes {} => self.mq_attributes(request),
            Call::MqNotify { signal, value } => self.mq_notify(request, signal, value),
            Call::MqCancelNotify {} => self.mq_cancel_notify(request),
        }
    }
}

/// The files of /proc/sys that state a namespace's limits.
pub fn sysctl(name: &str) -> Option<String> {
    let limit = match name {
        "kernel/shmmax" | "kernel/shmall" => limen_protocol::size(shm::SHMMAX),
        "kernel/shmmni" => shm::SHMMNI,
        "kernel/sem" => {
            use sem::{SEMMNI, SEMMNS, SEMMSL};
            return Some(format!("{SEMMSL}\t{SEMMNS}\t{SEMOPM}\t{SEMMNI}\n"));
        }
        "kernel/msgmax" => MSGMAX,
        "kernel/msgmnb" => msg::MSGMNB,
        "kernel/msgmni" => msg::MSGMNI,
        "fs/mqueue/queues_max" => mqueue::MAX_QUEUES,
        "fs/mqueue/msg_max" | "fs/mqueue/msg_default" => mqueue::MAX_MESSAGES,
        "fs/mqueue/msgsize_max" | "fs/mqueue/msgsize_default" => mqueue::MESSAGE_SIZE,
        _ => return None,
    };
    Some(format!("{limit}\n"))
}

/// A structure of 64-bit fields, as bytes.
fn words(parts: &[&[u64]]) -> Vec<u8> {
    parts
        .concat()
        .into_iter()
        .flat_map(u64::to_ne_bytes)
        .collect()
}

/// A structure of `int` fields, as bytes.
fn ints(fields: &[usize]) -> Vec<u8> {
    let clamp = |&field: &usize| i32::try_from(field).unwrap_or(i32::MAX).to_ne_bytes();
    fields.iter().flat_map(clamp).collect()
}

/// The bytes of a field at that offset in a caller's structure.
fn field<const N: usize>(data: &[u8], offset: usize) -> Result<[u8; N]> {
    let field = data.get(offset..).and_then(<[u8]>::first_chunk);
    field.copied().ok_or(Errno::EINVAL)
}
