//! System V shared memory.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use limen_protocol::{join, size};

use crate::command::{
    IPC_INFO, IPC_RMID, IPC_SET, IPC_STAT, SHM_INFO, SHM_LOCK, SHM_STAT, SHM_STAT_ANY, SHM_UNLOCK,
};
use crate::table::WRITE;
use crate::{Answer, Caller, Errno, Host, Namespace, Result, words};

/// The most segments.
pub const SHMMNI: usize = 4096;
/// Linux's default for the largest segment, and for the pages of all: in effect no limit.
pub const SHMMAX: u64 = u64::MAX - (1 << 24);
const PAGE: u64 = 4096;

/// In a segment's mode: it goes with its last mapping.
const SHM_DEST: u32 = 0o1000;
/// In its mode too: it is not swapped out.
const SHM_LOCKED: u32 = 0o2000;
/// In the flags of `shmget`.
const SHM_HUGETLB: u32 = 0o4000;

pub struct Segment<M> {
    memory: M,
    size: u64,
    creator: u32,
    last_user: u32,
    attach_time: u64,
    detach_time: u64,
}

impl<H: Host> Namespace<H> {
    /// Frees the removed segments that nobody has mapped any more.
    pub(crate) fn free_detached(&mut self) {
        let removed = self.segments.iter().filter(|it| it.mode & SHM_DEST != 0);
        let unused = removed.filter(|it| !self.host.is_attached(&it.object.memory));
        for id in unused.map(|it| it.id).collect::<Vec<_>>() {
            self.segments.remove(id);
        }
    }

    pub(crate) fn shmget(
        &mut self,
        caller: &Caller,
        key: u32,
        size: u64,
        flags: u32,
    ) -> Result<Answer<H>> {
        self.free_detached();
        let (now, host) = (self.host.now(), &mut self.host);
        let create = || {
            if size == 0 || size > i64::MAX as u64 - PAGE {
                return Err(Errno::EINVAL);
            }
            // As on a machine with no huge pages set aside.
            if flags & SHM_HUGETLB != 0 {
                return Err(Errno::ENOMEM);
            }
            Ok(Segment {
                memory: host.allocate(key, size.next_multiple_of(PAGE))?,
                size,
                creator: caller.pid,
                last_user: 0,
                attach_time: 0,
                detach_time: 0,
            })
        };
        let fits = |segment: &Segment<_>| segment.size >= size;
        let id = self
            .segments
            .get_or_create(caller, (key, flags), now, fits, create);
        id.map(Answer::value)
    }

    pub(crate) fn shmat(&mut self, caller: &Caller, id: i32, access: u32) -> Result<Answer<H>> {
        self.free_detached();
        let segment = &mut self.segments.get(caller, id, access)?.object;
        let descriptor = self.host.attach(&segment.memory, access & WRITE != 0)?;
        (segment.last_user, segment.attach_time) = (caller.pid, self.host.now());
        // Its end may be that of the last mapping.
        self.host.watch(caller.pid);
        Ok(Answer::descriptor(size(segment.size), descriptor))
    }

    pub(crate) fn shmdt(&mut self, caller: &Caller, id: i32) -> Result<Answer<H>> {
        let segment = &mut self.segments.get(caller, id, 0)?.object;
        (segment.last_user, segment.detach_time) = (caller.pid, self.host.now());
        self.free_detached();
        Ok(Answer::value(0))
    }

    pub(crate) fn shmctl(
        &mut self,
        caller: &Caller,
        id: i32,
        command: i32,
        data: &[u8],
    ) -> Result<Answer<H>> {
        self.free_detached();
        let (table, host) = (&mut self.segments, &self.host);
        match command {
            _ if id < 0 => return Err(Errno::EINVAL),
            IPC_INFO => {
                let limits = [SHMMAX, 1, SHMMNI as u64, SHMMNI as u64, SHMMAX];
                return Ok(Answer::new(
                    table.highest_index(),
                    words(&[&limits, &[0; 4]]),
                ));
            }
            SHM_INFO => {
                let pages = table.iter().map(|it| it.object.size.div_ceil(PAGE));
                let resident = table
                    .iter()
                    .map(|it| host.resident_pages(&it.object.memory));
                let usage = [
                    table.iter().len() as u64,
                    pages.fold(0, u64::saturating_add),
                    resident.sum(),
                ];
                return Ok(Answer::new(
                    table.highest_index(),
                    words(&[&usage, &[0; 3]]),
                ));
            }
            IPC_STAT | SHM_STAT | SHM_STAT_ANY => {
                let (entry, result) =
                    table.for_status(caller, id, command, [SHM_STAT, SHM_STAT_ANY])?;
                let segment = &entry.object;
                let status = [
                    segment.size,
                    segment.attach_time,
                    segment.detach_time,
                    entry.change_time,
                    join(segment.creator, segment.last_user),
                    host.attachments(&segment.memory),
                ];
                return Ok(Answer::new(
                    result,
                    words(&[&entry.permissions(), &status, &[0; 2]]),
                ));
            }
            IPC_SET => table.owned(caller, id)?.set_permissions(data, host.now())?,
            IPC_RMID => {
                table.owned(caller, id)?.mode |= SHM_DEST;
                table.make_private(id);
                self.free_detached();
            }
            SHM_LOCK | SHM_UNLOCK => {
                let (entry, locks) = (table.owned(caller, id)?, command == SHM_LOCK);
                self.host.set_locked(&mut entry.object.memory, locks)?;
                entry.mode = (entry.mode & !SHM_LOCKED) | if locks { SHM_LOCKED } else { 0 };
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(Answer::value(0))
    }

    pub(crate) fn list_segments(&mut self) -> String {
        self.free_detached();
        let mut text = String::from(
            "       key      shmid perms                  size  cpid  lpid nattch   uid   gid  cuid  \
             cgid      atime      dtime      ctime                   rss                  swap\n",
        );
        for entry in self.segments.iter() {
            let segment = &entry.object;
            text += &format!(
                "{:10} {:10}  {:4o} {:21} {:5} {:5}  {:5} {:5} {:5} {:5} {:5} {:10} {:10} {:10} {:21} {:21}\n",
                entry.key as i32,
                entry.id,
                entry.mode,
                segment.size,
                segment.creator,
                segment.last_user,
                self.host.attachments(&segment.memory),
                entry.uid,
                entry.gid,
                entry.creator_uid,
                entry.creator_gid,
                segment.attach_time,
                segment.detach_time,
                entry.change_time,
                self.host.resident_pages(&segment.memory) * PAGE,
                0,
            );
        }
        text
    }
}
