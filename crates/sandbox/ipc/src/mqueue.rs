//! POSIX message queues.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use crate::table::{READ, WRITE, check_mode};
use crate::{
    Answer, Call, Caller, Errno, Host, Namespace, Object, Request, Result, WOULD_BLOCK, words,
};

/// The most queues.
pub const MAX_QUEUES: usize = 256;
/// The most messages in one. Root may ask for [`HARD_MAX_MESSAGES`].
pub const MAX_MESSAGES: usize = 10;
const HARD_MAX_MESSAGES: usize = 65536;
/// The size of a message. Root may ask for [`MAX_MESSAGE_SIZE`].
pub const MESSAGE_SIZE: usize = 8192;
/// The longest message of any queue.
pub const MAX_MESSAGE_SIZE: usize = crate::MAX_DATA;
/// The most memory that all queues together may come to hold.
const MAX_MEMORY: usize = 256 << 20;
/// What a message takes of that beside its text.
const OVERHEAD: usize = 64;
const PRIORITIES: u32 = 32768;
const NAME_MAX: usize = 255;

/// The size of what `SIGEV_THREAD` sends.
pub const COOKIE: usize = 32;

const O_ACCMODE: u32 = 3;
const O_CREAT: u32 = 0o100;
const O_EXCL: u32 = 0o200;

/// How full a queue is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// It can be written.
    Empty,
    /// It can be read and written.
    Partial,
    /// It can be read.
    Full,
}

/// How a process wants to hear of a message.
pub enum Notification<D> {
    /// With `SI_MESGQ` and that value. Signal 0 is none.
    Signal(u32, u64),
    /// As a datagram on a socket. Its last byte is to be the [`cookie_status`].
    Cookie(D, [u8; COOKIE]),
}

/// `NOTIFY_WOKENUP` if someone has sent a message, and else `NOTIFY_REMOVED`.
pub fn cookie_status(sender: Option<&Caller>) -> u8 {
    sender.map_or(2, |_| 1)
}

struct Queue<H: Host> {
    pollable: H::Pollable,
    /// `None` once it has been unlinked.
    name: Option<Vec<u8>>,
    uid: u32,
    gid: u32,
    mode: u32,
    max_messages: usize,
    message_size: usize,
    /// By priority, then by age.
    messages: BTreeMap<(Reverse<u32>, u64), Vec<u8>>,
    sent: u64,
    registration: Option<(u32, Notification<H::Descriptor>)>,
}

impl<H: Host> Queue<H> {
    fn level(&self) -> Level {
        match self.messages.len() {
            0 => Level::Empty,
            count if count == self.max_messages => Level::Full,
            _ => Level::Partial,
        }
    }
}

/// By the number of their pollable objects.
pub struct Queues<H: Host>(BTreeMap<u64, Queue<H>>);

/// The permissions that an access mode needs and gives.
fn access(flags: u32) -> Result<u32> {
    let mode = (flags & O_ACCMODE) as usize;
    [READ, WRITE, READ | WRITE]
        .get(mode)
        .copied()
        .ok_or(Errno::EINVAL)
}

impl<H: Host> Queues<H> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Ends the registrations of a process that has gone.
    pub fn forget(&mut self, pid: u32) {
        for queue in self.0.values_mut() {
            queue.registration.take_if(|it| it.0 == pid);
        }
    }

    fn named(&mut self, name: &[u8]) -> Result<Option<&mut Queue<H>>> {
        match name {
            b"" => Err(Errno::ENOENT),
            _ if name.contains(&b'/') || name == b"." || name == b".." => Err(Errno::EACCES),
            _ if name.len() > NAME_MAX => Err(Errno::ENAMETOOLONG),
            _ => Ok(self
                .0
                .values_mut()
                .find(|it| it.name.as_deref() == Some(name))),
        }
    }

    /// The queue of a request's descriptor, which must be open for `wanted`, and its number.
    fn of(&mut self, host: &H, request: &Request<H>, wanted: u32) -> Result<(u64, &mut Queue<H>)> {
        let identity = request.descriptors.first().and_then(|it| host.identify(it));
        let allows = |it: &(u64, u32)| wanted & !access(it.1).unwrap_or(0) == 0;
        let (number, _) = identity.filter(allows).ok_or(Errno::EBADF)?;
        Ok((number, self.0.get_mut(&number).ok_or(Errno::EBADF)?))
    }

    fn free_closed(&mut self, host: &H) {
        self.0
            .retain(|_, it| it.name.is_some() || host.is_open(&it.pollable));
    }
}

impl<H: Host> Namespace<H> {
    pub(crate) fn mq_open(
        &mut self,
        caller: &Caller,
        name: &[u8],
        flags: u32,
        mode: u32,
        limits: Option<[i64; 2]>,
    ) -> Result<Answer<H>> {
        if let Some(queue) = self.queues.named(name)? {
            if flags & O_CREAT != 0 && flags & O_EXCL != 0 {
                return Err(Errno::EEXIST);
            }
            let roles = [caller.uid == queue.uid, caller.is_in(queue.gid)];
            check_mode(caller, queue.mode, roles, access(flags)?)?;
            return Ok(Answer::descriptor(
                0,
                self.host.open(&queue.pollable, flags)?,
            ));
        }
        if flags & O_CREAT == 0 {
            return Err(Errno::ENOENT);
        }
        let most = match caller.is_root() {
            true => [HARD_MAX_MESSAGES, MAX_MESSAGE_SIZE],
            false => [MAX_MESSAGES, MESSAGE_SIZE],
        };
        let [max_messages, message_size] = limits.map_or([MAX_MESSAGES, MESSAGE_SIZE], |both| {
            both.map(|it| usize::try_from(it).unwrap_or(0))
        });
        if !(1..=most[0]).contains(&max_messages) || !(1..=most[1]).contains(&message_size) {
            return Err(Errno::EINVAL);
        }
        self.queues.free_closed(&self.host);
        if self.queues.0.len() >= MAX_QUEUES {
            return Err(Errno::ENOSPC);
        }
        let sizes = self
            .queues
            .0
            .values()
            .map(|it| (it.max_messages, it.message_size));
        let memory = sizes
            .chain([(max_messages, message_size)])
            .map(|(count, size)| count * (size + OVERHEAD));
        if memory.sum::<usize>() > MAX_MEMORY {
            return Err(Errno::EMFILE);
        }
        let (number, pollable) = self.host.create_pollable()?;
        let descriptor = self.host.open(&pollable, flags)?;
        let queue = Queue {
            pollable,
            name: Some(name.into()),
            uid: caller.uid,
            gid: caller.gid,
            mode,
            max_messages,
            message_size,
            messages: BTreeMap::new(),
            sent: 0,
            registration: None,
        };
        self.queues.0.insert(number, queue);
        Ok(Answer::descriptor(0, descriptor))
    }

    pub(crate) fn mq_unlink(&mut self, caller: &Caller, name: &[u8]) -> Result<Answer<H>> {
        let queue = self.queues.named(name)?.ok_or(Errno::ENOENT)?;
        if caller.uid != queue.uid && !caller.is_root() {
            return Err(Errno::EPERM);
        }
        queue.name = None;
        self.queues.free_closed(&self.host);
        Ok(Answer::value(0))
    }

    pub(crate) fn mq_send(
        &mut self,
        request: &mut Request<H>,
        priority: u32,
        may_wait: bool,
    ) -> Result<Answer<H>> {
        if priority >= PRIORITIES {
            return Err(Errno::EINVAL);
        }
        let (number, queue) = self.queues.of(&self.host, request, WRITE)?;
        if request.data.len() > queue.message_size {
            return Err(Errno::EMSGSIZE);
        }
        let before = queue.level();
        if before == Level::Full {
            return Err(if may_wait { WOULD_BLOCK } else { Errno::EAGAIN });
        }
        queue.sent += 1;
        queue.messages.insert(
            (Reverse(priority), queue.sent),
            core::mem::take(&mut request.data),
        );
        let mut waiters = self
            .waiters
            .iter()
            .filter(|it| it.object == Object::Queue(number));
        // A receiver that waits takes the message at once, and nobody else learns of it.
        if waiters.any(|it| matches!(it.request.call, Call::MqReceive { .. })) {
            return Ok(Answer::value(0));
        }
        self.host.set_level(&queue.pollable, queue.level());
        if let Some((pid, how)) = queue.registration.take_if(|_| before == Level::Empty) {
            self.host.notify(pid, how, Some(&request.caller));
        }
        Ok(Answer::value(0))
    }

    pub(crate) fn mq_receive(
        &mut self,
        request: &Request<H>,
        room: usize,
        may_wait: bool,
    ) -> Result<Answer<H>> {
        let (_, queue) = self.queues.of(&self.host, request, READ)?;
        if room < queue.message_size {
            return Err(Errno::EMSGSIZE);
        }
        let missing = if may_wait { WOULD_BLOCK } else { Errno::EAGAIN };
        let ((Reverse(priority), _), text) = queue.messages.pop_first().ok_or(missing)?;
        self.host.set_level(&queue.pollable, queue.level());
        Ok(Answer::new(priority as usize, text))
    }

    pub(crate) fn mq_attributes(&mut self, request: &Request<H>) -> Result<Answer<H>> {
        let (_, queue) = self.queues.of(&self.host, request, 0)?;
        let sizes = [queue.max_messages, queue.message_size, queue.messages.len()];
        Ok(Answer::new(
            0,
            words(&[&[0], &sizes.map(|it| it as u64), &[0; 4]]),
        ))
    }

    pub(crate) fn mq_notify(
        &mut self,
        request: &mut Request<H>,
        signal: u32,
        value: u64,
    ) -> Result<Answer<H>> {
        if signal > 64 {
            return Err(Errno::EINVAL);
        }
        let (_, queue) = self.queues.of(&self.host, request, 0)?;
        if queue.registration.is_some() {
            return Err(Errno::EBUSY);
        }
        let how = match (
            request.descriptors.drain(1..).next(),
            request.data.first_chunk(),
        ) {
            (Some(socket), Some(&cookie)) => Notification::Cookie(socket, cookie),
            _ => Notification::Signal(signal, value),
        };
        queue.registration = Some((request.caller.pid, how));
        self.host.watch(request.caller.pid);
        Ok(Answer::value(0))
    }

    pub(crate) fn mq_cancel_notify(&mut self, request: &Request<H>) -> Result<Answer<H>> {
        let (_, queue) = self.queues.of(&self.host, request, 0)?;
        if let Some((pid, how)) = queue.registration.take_if(|it| it.0 == request.caller.pid) {
            self.host.notify(pid, how, None);
        }
        Ok(Answer::value(0))
    }
}
