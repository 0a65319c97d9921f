//! What the three kinds of System V object have in common: ids, keys and permissions.

use alloc::collections::BTreeMap;

use limen_protocol::join;

use crate::{Caller, Errno, Result, field};

pub const IPC_PRIVATE: u32 = 0;
const IPC_CREAT: u32 = 0o1000;
const IPC_EXCL: u32 = 0o2000;
pub const IPC_NOWAIT: u32 = 0o4000;

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;

/// As in Linux, an id is an index below this, and above that a sequence number.
const INDEXES: i32 = 1 << 15;

pub struct Entry<T> {
    pub id: i32,
    pub key: u32,
    pub uid: u32,
    pub gid: u32,
    pub creator_uid: u32,
    pub creator_gid: u32,
    pub mode: u32,
    pub change_time: u64,
    pub object: T,
}

/// Checks that a caller has the permissions `wanted`, from 0 to 7.
pub fn check_mode(
    caller: &Caller,
    mode: u32,
    [is_owner, in_group]: [bool; 2],
    wanted: u32,
) -> Result<()> {
    let granted = match (is_owner, in_group) {
        (true, _) => mode >> 6,
        (_, true) => mode >> 3,
        _ => mode,
    };
    if wanted & !granted & 7 != 0 && !caller.is_root() {
        return Err(Errno::EACCES);
    }
    Ok(())
}

impl<T> Entry<T> {
    fn is_owner(&self, caller: &Caller) -> bool {
        caller.uid == self.uid || caller.uid == self.creator_uid
    }

    pub fn check(&self, caller: &Caller, wanted: u32) -> Result<()> {
        let in_group = caller.is_in(self.gid) || caller.is_in(self.creator_gid);
        check_mode(caller, self.mode, [self.is_owner(caller), in_group], wanted)
    }

    /// Its `struct ipc64_perm`.
    pub fn permissions(&self) -> [u64; 6] {
        [
            join(self.key, self.uid),
            join(self.gid, self.creator_uid),
            join(self.creator_gid, self.mode),
            (self.id / INDEXES).unsigned_abs().into(),
            0,
            0,
        ]
    }

    /// `IPC_SET`, from a structure that starts with a `struct ipc64_perm`.
    pub fn set_permissions(&mut self, data: &[u8], now: u64) -> Result<()> {
        let at = |offset| field(data, offset).map(u32::from_ne_bytes);
        let (uid, gid, mode) = (at(4)?, at(8)?, at(20)?);
        if uid == u32::MAX || gid == u32::MAX {
            return Err(Errno::EINVAL);
        }
        (self.uid, self.gid, self.change_time) = (uid, gid, now);
        self.mode = (self.mode & !0o777) | (mode & 0o777);
        Ok(())
    }

    pub fn result(&self) -> usize {
        self.id.unsigned_abs() as usize
    }
}

pub struct Table<T> {
    /// By index.
    entries: BTreeMap<i32, Entry<T>>,
    /// The index for each key.
    keys: BTreeMap<u32, i32>,
    next_id: i32,
    limit: usize,
}

impl<T> Table<T> {
    pub fn new(limit: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            keys: BTreeMap::new(),
            next_id: 0,
            limit,
        }
    }

    /// `shmget`, `semget` and `msgget`. An object that exists must be one that `fits`.
    pub fn get_or_create(
        &mut self,
        caller: &Caller,
        (key, flags): (u32, u32),
        now: u64,
        fits: impl FnOnce(&T) -> bool,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<usize> {
        if let Some(entry) = self
            .keys
            .get(&key)
            .and_then(|index| self.entries.get(index))
        {
            if flags & IPC_CREAT != 0 && flags & IPC_EXCL != 0 {
                return Err(Errno::EEXIST);
            }
            if !fits(&entry.object) {
                return Err(Errno::EINVAL);
            }
            entry.check(caller, (flags >> 6) | (flags >> 3) | flags)?;
            return Ok(entry.result());
        }
        if key != IPC_PRIVATE && flags & IPC_CREAT == 0 {
            return Err(Errno::ENOENT);
        }
        if self.entries.len() >= self.limit {
            return Err(Errno::ENOSPC);
        }
        let object = create()?;
        // The limit is below the number of indexes, so this ends.
        let id = loop {
            let id = self.next_id;
            self.next_id = id.checked_add(1).unwrap_or(0);
            if !self.entries.contains_key(&(id % INDEXES)) {
                break id;
            }
        };
        if key != IPC_PRIVATE {
            self.keys.insert(key, id % INDEXES);
        }
        let entry = Entry {
            id,
            key,
            uid: caller.uid,
            gid: caller.gid,
            creator_uid: caller.uid,
            creator_gid: caller.gid,
            mode: flags & 0o777,
            change_time: now,
            object,
        };
        Ok(self.entries.entry(id % INDEXES).or_insert(entry).result())
    }

    /// The object with that id, if the caller has the permissions `wanted`.
    pub fn get(&mut self, caller: &Caller, id: i32, wanted: u32) -> Result<&mut Entry<T>> {
        let entry = self
            .entries
            .get_mut(&(id % INDEXES))
            .filter(|it| it.id == id);
        let entry = entry.ok_or(Errno::EINVAL)?;
        entry.check(caller, wanted).map(|()| entry)
    }

    /// The object with that id, if the caller may change or remove it.
    pub fn owned(&mut self, caller: &Caller, id: i32) -> Result<&mut Entry<T>> {
        let entry = self.get(caller, id, 0)?;
        if !entry.is_owner(caller) && !caller.is_root() {
            return Err(Errno::EPERM);
        }
        Ok(entry)
    }

    /// The object of `IPC_STAT`, or of its two variants that take an index, and the call's result.
    pub fn for_status(
        &mut self,
        caller: &Caller,
        id: i32,
        command: i32,
        [by_index, unchecked]: [i32; 2],
    ) -> Result<(&Entry<T>, usize)> {
        if command != by_index && command != unchecked {
            return Ok((self.get(caller, id, READ)?, 0));
        }
        let entry = self.entries.get(&(id % INDEXES)).ok_or(Errno::EINVAL)?;
        entry.check(caller, if command == unchecked { 0 } else { READ })?;
        Ok((entry, entry.result()))
    }

    /// Frees an object's key for another.
    pub fn make_private(&mut self, id: i32) {
        if let Some(entry) = self.entries.get_mut(&(id % INDEXES)) {
            self.keys
                .remove(&core::mem::replace(&mut entry.key, IPC_PRIVATE));
        }
    }

    pub fn remove(&mut self, id: i32) -> Option<T> {
        self.make_private(id);
        Some(self.entries.remove(&(id % INDEXES))?.object)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Entry<T>> {
        self.entries.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry<T>> {
        self.entries.values_mut()
    }

    /// The result of `IPC_INFO`.
    pub fn highest_index(&self) -> usize {
        let last = self.entries.keys().next_back();
        last.map_or(0, |index| index.unsigned_abs() as usize)
    }
}
