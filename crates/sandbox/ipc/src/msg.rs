//! System V message queues.

use alloc::collections::VecDeque;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use limen_protocol::{join, size};

use crate::command::{IPC_INFO, IPC_RMID, IPC_SET, IPC_STAT, MSG_INFO, MSG_STAT, MSG_STAT_ANY};
use crate::table::{IPC_NOWAIT, READ, Table, WRITE};
use crate::{Answer, Caller, Errno, Host, Result, WOULD_BLOCK, field, ints, words};

/// The most queues.
pub const MSGMNI: usize = 32000;
/// The longest message.
pub const MSGMAX: usize = 8192;
/// The most bytes in a queue, unless root allows more.
pub const MSGMNB: usize = 16384;
/// The most memory for the messages of all queues.
const MAX_MEMORY: usize = 256 << 20;
/// What a message takes of that beside its text.
const OVERHEAD: usize = 64;

const MSG_NOERROR: u32 = 0o10000;
const MSG_EXCEPT: u32 = 0o20000;
const MSG_COPY: u32 = 0o40000;

/// Where `msg_qbytes` is in a `struct msqid64_ds`.
const CAPACITY_AT: usize = 88;

#[derive(Default)]
struct Queue {
    /// Each with its type.
    messages: VecDeque<(i64, Vec<u8>)>,
    bytes: usize,
    capacity: usize,
    send_time: u64,
    receive_time: u64,
    last_sender: u32,
    last_receiver: u32,
}

impl Queue {
    /// Which message `msgrcv` takes.
    fn find(&self, wanted: i64, flags: u32) -> Option<usize> {
        let mut kinds = self.messages.iter().map(|message| message.0);
        match wanted {
            _ if flags & MSG_COPY != 0 => {
                usize::try_from(wanted).ok().filter(|&it| it < kinds.len())
            }
            0 => kinds.next().map(|_| 0),
            1.. => kinds.position(|kind| (kind == wanted) == (flags & MSG_EXCEPT == 0)),
            _ => {
                let (kind, index) = kinds.zip(0..).min()?;
                (kind <= wanted.saturating_neg()).then_some(index)
            }
        }
    }
}

pub struct Queues {
    table: Table<Queue>,
    memory: usize,
}

impl Queues {
    pub fn new() -> Self {
        Self {
            table: Table::new(MSGMNI),
            memory: 0,
        }
    }

    pub fn get<H: Host>(
        &mut self,
        caller: &Caller,
        key: u32,
        flags: u32,
        now: u64,
    ) -> Result<Answer<H>> {
        let create = || {
            Ok(Queue {
                capacity: MSGMNB,
                ..Queue::default()
            })
        };
        let id = self
            .table
            .get_or_create(caller, (key, flags), now, |_| true, create);
        id.map(Answer::value)
    }

    pub fn send<H: Host>(
        &mut self,
        caller: &Caller,
        id: i32,
        kind: i64,
        text: &[u8],
        flags: u32,
        now: u64,
    ) -> Result<Answer<H>> {
        if text.len() > MSGMAX || kind < 1 {
            return Err(Errno::EINVAL);
        }
        let queue = &mut self.table.get(caller, id, WRITE)?.object;
        if queue.bytes + text.len() > queue.capacity || queue.messages.len() >= queue.capacity {
            return Err(if flags & IPC_NOWAIT == 0 {
                WOULD_BLOCK
            } else {
                Errno::EAGAIN
            });
        }
        if self.memory + text.len() + OVERHEAD > MAX_MEMORY {
            return Err(Errno::ENOMEM);
        }
        self.memory += text.len() + OVERHEAD;
        queue.bytes += text.len();
        queue.messages.push_back((kind, text.into()));
        (queue.last_sender, queue.send_time) = (caller.pid, now);
        Ok(Answer::value(0))
    }

    pub fn receive<H: Host>(
        &mut self,
        caller: &Caller,
        id: i32,
        room: usize,
        wanted: i64,
        flags: u32,
        now: u64,
    ) -> Result<Answer<H>> {
        let (is_copy, may_wait) = (flags & MSG_COPY != 0, flags & IPC_NOWAIT == 0);
        if isize::try_from(room).is_err() || (is_copy && (may_wait || flags & MSG_EXCEPT != 0)) {
            return Err(Errno::EINVAL);
        }
        let queue = &mut self.table.get(caller, id, READ)?.object;
        let missing = if may_wait { WOULD_BLOCK } else { Errno::ENOMSG };
        let index = queue.find(wanted, flags).ok_or(missing)?;
        let (kind, text) = &queue.messages[index];
        match text.len() > room {
            true if flags & MSG_NOERROR == 0 => return Err(Errno::E2BIG),
            true if is_copy => return Err(Errno::EINVAL),
            _ => {}
        }
        let len = text.len().min(room);
        let answer = Answer::new(len, [&kind.to_ne_bytes(), &text[..len]].concat());
        if !is_copy {
            self.memory -= text.len() + OVERHEAD;
            queue.bytes -= text.len();
            queue.messages.remove(index);
            (queue.last_receiver, queue.receive_time) = (caller.pid, now);
        }
        Ok(answer)
    }

    pub fn control<H: Host>(
        &mut self,
        caller: &Caller,
        id: i32,
        command: i32,
        data: &[u8],
        now: u64,
    ) -> Result<Answer<H>> {
        let table = &mut self.table;
        match command {
            _ if id < 0 => return Err(Errno::EINVAL),
            IPC_INFO | MSG_INFO => {
                let queues = || table.iter().map(|it| &it.object);
                // `MSG_INFO` has the usage in three fields that mean nothing otherwise.
                let [count, messages, bytes] = match command {
                    MSG_INFO => [
                        queues().len(),
                        queues().map(|it| it.messages.len()).sum(),
                        queues().map(|it| it.bytes).sum(),
                    ],
                    _ => [MSGMNI * MSGMNB / 1024, MSGMNB, MSGMNB],
                };
                let info = ints(&[count, messages, MSGMAX, MSGMNB, MSGMNI, 16, bytes, 0xffff]);
                return Ok(Answer::new(table.highest_index(), info));
            }
            IPC_STAT | MSG_STAT | MSG_STAT_ANY => {
                let (entry, result) =
                    table.for_status(caller, id, command, [MSG_STAT, MSG_STAT_ANY])?;
                let queue = &entry.object;
                let times = [queue.send_time, queue.receive_time, entry.change_time];
                let sizes = [queue.bytes, queue.messages.len(), queue.capacity].map(|it| it as u64);
                let users = [join(queue.last_sender, queue.last_receiver), 0, 0];
                return Ok(Answer::new(
                    result,
                    words(&[&entry.permissions(), &times, &sizes, &users]),
                ));
            }
            IPC_SET => {
                let entry = table.owned(caller, id)?;
                let capacity = size(u64::from_ne_bytes(field(data, CAPACITY_AT)?));
                if capacity > MSGMNB && !caller.is_root() {
                    return Err(Errno::EPERM);
                }
                entry.set_permissions(data, now)?;
                entry.object.capacity = capacity;
            }
            IPC_RMID => {
                let queue = &table.owned(caller, id)?.object;
                self.memory -= queue.bytes + queue.messages.len() * OVERHEAD;
                table.remove(id);
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(Answer::value(0))
    }

    pub fn list(&self) -> String {
        let mut text = String::from(
            "       key      msqid perms      cbytes       qnum lspid lrpid   uid   gid  cuid  cgid      \
             stime      rtime      ctime\n",
        );
        for entry in self.table.iter() {
            let queue = &entry.object;
            text += &format!(
                "{:10} {:10}  {:4o}  {:10} {:10} {:5} {:5} {:5} {:5} {:5} {:5} {:10} {:10} {:10}\n",
                entry.key as i32,
                entry.id,
                entry.mode,
                queue.bytes,
                queue.messages.len(),
                queue.last_sender,
                queue.last_receiver,
                entry.uid,
                entry.gid,
                entry.creator_uid,
                entry.creator_gid,
                queue.send_time,
                queue.receive_time,
                entry.change_time,
            );
        }
        text
    }
}
