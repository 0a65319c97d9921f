//! System V semaphores.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use crate::command::{
    GETALL, GETNCNT, GETPID, GETVAL, GETZCNT, IPC_INFO, IPC_RMID, IPC_SET, IPC_STAT, SEM_INFO,
    SEM_STAT, SEM_STAT_ANY, SETALL, SETVAL,
};
use crate::table::{IPC_NOWAIT, READ, Table, WRITE};
use crate::{
    Answer, Caller, Errno, Host, Kind, Namespace, Object, Result, WOULD_BLOCK, ints, words,
};

/// The most sets.
pub const SEMMNI: usize = 32000;
/// The most semaphores in a set.
pub const SEMMSL: usize = 32000;
/// The most in all sets.
pub const SEMMNS: usize = 1 << 22;
/// The most operations in one call.
pub const SEMOPM: usize = 500;
/// The largest value.
const SEMVMX: u16 = 32767;

const SEM_UNDO: u32 = 0x1000;

#[derive(Clone, Copy, Default)]
struct Semaphore {
    value: u16,
    last_user: u32,
}

struct Set {
    semaphores: Vec<Semaphore>,
    /// What to add when a process ends, by process and semaphore.
    adjustments: BTreeMap<(u32, usize), i16>,
    operation_time: u64,
}

/// A `struct sembuf`.
#[derive(Clone, Copy)]
struct Operation {
    number: usize,
    change: i16,
    flags: u32,
}

fn operations(data: &[u8]) -> impl Iterator<Item = Operation> {
    data.chunks_exact(6).map(|it| Operation {
        number: u16::from_ne_bytes([it[0], it[1]]).into(),
        change: i16::from_ne_bytes([it[2], it[3]]),
        flags: u16::from_ne_bytes([it[4], it[5]]).into(),
    })
}

/// Why operations cannot be done.
enum Obstacle {
    Waits(Operation),
    Range,
}

impl Set {
    /// The value and the adjustment that each semaphore would have after these operations,
    /// whose numbers are all in the set.
    fn plan(
        &self,
        pid: u32,
        data: &[u8],
    ) -> core::result::Result<BTreeMap<usize, (u16, i16)>, Obstacle> {
        let mut planned = BTreeMap::new();
        for operation in operations(data) {
            let Operation {
                number,
                change,
                flags,
            } = operation;
            let (value, adjustment) = planned.entry(number).or_insert_with(|| {
                let adjustment = self.adjustments.get(&(pid, number)).copied();
                (self.semaphores[number].value, adjustment.unwrap_or(0))
            });
            let new = value
                .checked_add_signed(change)
                .filter(|&new| change != 0 || new == 0);
            *value = new.ok_or(Obstacle::Waits(operation))?;
            if flags & SEM_UNDO != 0 {
                *adjustment = adjustment.checked_sub(change).ok_or(Obstacle::Range)?;
            }
            if *value > SEMVMX {
                return Err(Obstacle::Range);
            }
        }
        Ok(planned)
    }

    fn index(&self, number: i32) -> Result<usize> {
        let index = usize::try_from(number).ok();
        index
            .filter(|&it| it < self.semaphores.len())
            .ok_or(Errno::EINVAL)
    }
}

pub struct Sets {
    table: Table<Set>,
    /// How many semaphores they have.
    total: usize,
}

impl Sets {
    pub fn new() -> Self {
        Self {
            table: Table::new(SEMMNI),
            total: 0,
        }
    }

    pub fn get<H: Host>(
        &mut self,
        caller: &Caller,
        key: u32,
        count: i32,
        flags: u32,
        now: u64,
    ) -> Result<Answer<H>> {
        let count = usize::try_from(count).ok().filter(|&it| it <= SEMMSL);
        let (count, total) = (count.ok_or(Errno::EINVAL)?, &mut self.total);
        let create = || {
            if count == 0 {
                return Err(Errno::EINVAL);
            }
            if *total + count > SEMMNS {
                return Err(Errno::ENOSPC);
            }
            *total += count;
            Ok(Set {
                semaphores: vec![Semaphore::default(); count],
                adjustments: BTreeMap::new(),
                operation_time: 0,
            })
        };
        let fits = |set: &Set| set.semaphores.len() >= count;
        let id = self
            .table
            .get_or_create(caller, (key, flags), now, fits, create);
        id.map(Answer::value)
    }

    pub fn count<H: Host>(&mut self, caller: &Caller, id: i32) -> Result<Answer<H>> {
        let set = &self.table.get(caller, id, WRITE)?.object;
        Ok(Answer::value(set.semaphores.len()))
    }

    /// Applies the adjustments of a process that has ended, and gives the sets that it had any in.
    pub fn undo(&mut self, pid: u32, now: u64) -> Vec<i32> {
        let mut changed = Vec::new();
        for entry in self.table.iter_mut() {
            let set = &mut entry.object;
            let own = set.adjustments.range((pid, 0)..=(pid, usize::MAX));
            let own: Vec<_> = own.map(|(&(_, number), &by)| (number, by)).collect();
            if !own.is_empty() {
                set.operation_time = now;
                changed.push(entry.id);
            }
            for (number, by) in own {
                set.adjustments.remove(&(pid, number));
                let value = set.semaphores[number]
                    .value
                    .saturating_add_signed(by)
                    .min(SEMVMX);
                set.semaphores[number] = Semaphore {
                    value,
                    last_user: pid,
                };
            }
        }
        changed
    }

    pub fn list(&self) -> String {
        let mut text = String::from(
            "       key      semid perms      nsems   uid   gid  cuid  cgid      otime      ctime\n",
        );
        for entry in self.table.iter() {
            text += &format!(
                "{:10} {:10}  {:4o} {:10} {:5} {:5} {:5} {:5} {:10} {:10}\n",
                entry.key as i32,
                entry.id,
                entry.mode,
                entry.object.semaphores.len(),
                entry.uid,
                entry.gid,
                entry.creator_uid,
                entry.creator_gid,
                entry.object.operation_time,
                entry.change_time,
            );
        }
        text
    }

    /// A `struct seminfo`. `SEM_INFO` has the usage in its eighth and tenth fields.
    fn info(&self, command: i32) -> Vec<u8> {
        let (sets, semaphores) = match command {
            SEM_INFO => (self.table.iter().len(), self.total),
            _ => (20, SEMVMX.into()),
        };
        ints(&[
            SEMMNS,
            SEMMNI,
            SEMMNS,
            SEMMNS,
            SEMMSL,
            SEMOPM,
            SEMOPM,
            sets,
            SEMVMX.into(),
            semaphores,
        ])
    }
}

impl<H: Host> Namespace<H> {
    pub(crate) fn semop(&mut self, caller: &Caller, id: i32, data: &[u8]) -> Result<Answer<H>> {
        match operations(data).count() {
            0 => return Err(Errno::EINVAL),
            1..=SEMOPM => {}
            _ => return Err(Errno::E2BIG),
        }
        let entry = self.sets.table.get(caller, id, 0)?;
        if operations(data).any(|it| it.number >= entry.object.semaphores.len()) {
            return Err(Errno::EFBIG);
        }
        let alters = operations(data).any(|it| it.change != 0);
        entry.check(caller, if alters { WRITE } else { READ })?;
        let (set, last_user) = (&mut entry.object, caller.pid);
        let planned = set
            .plan(caller.pid, data)
            .map_err(|obstacle| match obstacle {
                Obstacle::Waits(it) if it.flags & IPC_NOWAIT != 0 => Errno::EAGAIN,
                Obstacle::Waits(_) => WOULD_BLOCK,
                Obstacle::Range => Errno::ERANGE,
            })?;
        for (number, (value, adjustment)) in planned {
            set.semaphores[number] = Semaphore { value, last_user };
            if adjustment == 0 {
                set.adjustments.remove(&(caller.pid, number));
            } else {
                set.adjustments.insert((caller.pid, number), adjustment);
                self.host.watch(caller.pid);
            }
        }
        set.operation_time = self.host.now();
        Ok(Answer::value(0))
    }

    pub(crate) fn semctl(
        &mut self,
        caller: &Caller,
        id: i32,
        number: i32,
        command: i32,
        value: i32,
        data: &[u8],
    ) -> Result<Answer<H>> {
        let (table, now, last_user) = (&mut self.sets.table, self.host.now(), caller.pid);
        match command {
            _ if id < 0 => return Err(Errno::EINVAL),
            IPC_INFO | SEM_INFO => {
                return Ok(Answer::new(table.highest_index(), self.sets.info(command)));
            }
            IPC_STAT | SEM_STAT | SEM_STAT_ANY => {
                let (entry, result) =
                    table.for_status(caller, id, command, [SEM_STAT, SEM_STAT_ANY])?;
                let (set, count) = (&entry.object, entry.object.semaphores.len() as u64);
                let status = [set.operation_time, 0, entry.change_time, 0, count, 0, 0];
                return Ok(Answer::new(result, words(&[&entry.permissions(), &status])));
            }
            GETALL => {
                let all = table.get(caller, id, READ)?.object.semaphores.iter();
                return Ok(Answer::new(
                    0,
                    all.flat_map(|it| it.value.to_ne_bytes()).collect(),
                ));
            }
            GETVAL | GETPID | GETNCNT | GETZCNT => {
                let set = &table.get(caller, id, READ)?.object;
                let index = set.index(number)?;
                let waiters = self
                    .waiters
                    .iter()
                    .filter(|it| it.object == Object::SystemV(Kind::Sem, id));
                let plans = waiters.map(|it| set.plan(it.request.caller.pid, &it.request.data));
                let is_counted = |plan: &_| {
                    matches!(plan, Err(Obstacle::Waits(it))
                        if it.number == index && (it.change == 0) == (command == GETZCNT))
                };
                return Ok(Answer::value(match command {
                    GETVAL => set.semaphores[index].value.into(),
                    GETPID => set.semaphores[index].last_user as usize,
                    _ => plans.filter(is_counted).count(),
                }));
            }
            SETVAL => {
                let value = u16::try_from(value).ok().filter(|&it| it <= SEMVMX);
                let value = value.ok_or(Errno::ERANGE)?;
                let entry = table.get(caller, id, 0)?;
                let index = entry.object.index(number)?;
                entry.check(caller, WRITE)?;
                entry.object.semaphores[index] = Semaphore { value, last_user };
                entry.object.adjustments.retain(|key, _| key.1 != index);
                entry.change_time = now;
            }
            SETALL => {
                let entry = table.get(caller, id, WRITE)?;
                let values = data
                    .chunks_exact(2)
                    .map(|it| u16::from_ne_bytes([it[0], it[1]]));
                if values.len() != entry.object.semaphores.len() {
                    return Err(Errno::EINVAL);
                }
                if values.clone().any(|value| value > SEMVMX) {
                    return Err(Errno::ERANGE);
                }
                entry.object.semaphores =
                    values.map(|value| Semaphore { value, last_user }).collect();
                entry.object.adjustments.clear();
                entry.change_time = now;
            }
            IPC_SET => table.owned(caller, id)?.set_permissions(data, now)?,
            IPC_RMID => {
                self.sets.total -= table.owned(caller, id)?.object.semaphores.len();
                table.remove(id);
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(Answer::value(0))
    }
}
