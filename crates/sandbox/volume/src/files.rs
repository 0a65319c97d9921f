//! The calls on files and folders, with Linux's errors. Paths and permissions are the caller's job.

use alloc::vec::Vec;

use crate::catalog::{Inode, Kind, ROOT};
use crate::store::Store;
use crate::tree::{Tree, blocks_for};
use crate::{Errno, Host, MAX_FILES, MAX_SIZE, Result, Volume};

/// Blocks that only a removal may use, so that a full volume can still be emptied.
const FOR_REMOVALS: u64 = 64;
/// The longest target of a symbolic link.
const MAX_TARGET: usize = 4095;
/// The most names of one file, as in ext4.
const MAX_NAMES: u32 = 65_000;

/// What a rename does if the new name exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rename {
    /// Replaces it.
    Replace,
    /// Fails.
    NoReplace,
    /// Swaps the two. Both must exist.
    Exchange,
}

fn require(condition: bool, otherwise: Errno) -> Result<(), Errno> {
    condition.then_some(()).ok_or(otherwise)
}

impl<H: Host> Volume<H> {
    fn contents(&mut self, number: u64) -> Result<(&mut Tree, &mut Store<H>)> {
        let inode = self.catalog.inode_mut(number)?;
        require(!inode.is_folder(), Errno::EISDIR)?;
        self.cached.insert(number);
        Ok((&mut inode.tree, &mut self.store))
    }

    /// Notes a change, and sets the times from this index on.
    fn touch(&mut self, number: u64, first_time: usize) -> Result<&mut Inode> {
        let inode = self.catalog.inodes.get_mut(&number).ok_or(Errno::ENOENT)?;
        inode.times[first_time..].fill(self.store.host.now());
        self.catalog.changed.insert(number);
        Ok(inode)
    }

    fn drop_if_unused(&mut self, number: u64) -> Result<()> {
        let inode = self.catalog.inode_mut(number)?;
        if (inode.names, inode.opens) == (0, 0) {
            inode.tree.resize(&mut self.store, 0)?;
            self.catalog.inodes.remove(&number);
            self.cached.remove(&number);
        }
        Ok(())
    }

    fn set_entry(&mut self, folder: u64, name: &[u8], new: Option<u64>) -> Result<()> {
        let now = self.store.host.now();
        let old = self.catalog.set_entry(folder, name, new, now)?;
        old.map_or(Ok(()), |old| self.drop_if_unused(old))
    }

    /// What a folder that can take new entries has under a name.
    fn existing(&self, folder: u64, name: &[u8]) -> Result<Option<u64>, Errno> {
        require(self.catalog.inode(folder)?.names > 0, Errno::ENOENT)?;
        match self.catalog.lookup(folder, name) {
            Err(Errno::ENOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Keeps an inode until [`Self::release`], even if it loses its last name.
    pub fn retain(&mut self, number: u64) -> Result<()> {
        self.catalog.inode_mut(number)?.opens += 1;
        Ok(())
    }

    /// Undoes one [`Self::retain`].
    pub fn release(&mut self, number: u64) -> Result<()> {
        self.guarded(|it| {
            it.catalog.inode_mut(number)?.opens -= 1;
            it.drop_if_unused(number)
        })
    }

    /// Makes an empty file or folder, and gives its inode.
    pub fn make(&mut self, folder: u64, name: &[u8], kind: Kind, permissions: u32) -> Result<u64> {
        self.make_with(folder, name, kind as u32 | permissions & 0o7777, &[])
    }

    /// Makes a symbolic link, and gives its inode.
    pub fn symlink(&mut self, folder: u64, name: &[u8], target: &[u8]) -> Result<u64> {
        require(!target.is_empty(), Errno::ENOENT)?;
        require(target.len() <= MAX_TARGET, Errno::ENAMETOOLONG)?;
        self.make_with(folder, name, Kind::Link as u32 | 0o777, target)
    }

    fn make_with(&mut self, folder: u64, name: &[u8], mode: u32, contents: &[u8]) -> Result<u64> {
        require(self.existing(folder, name)?.is_none(), Errno::EEXIST)?;
        require(self.catalog.inodes.len() < MAX_FILES, Errno::ENOSPC)?;
        self.change(FOR_REMOVALS + 1, |it| {
            let mut inode = Inode {
                mode,
                times: [it.store.host.now(); 3],
                ..Inode::default()
            };
            inode.tree.write(&mut it.store, 0, contents)?;
            it.catalog.last_number += 1;
            let number = it.catalog.last_number;
            it.catalog.inodes.insert(number, inode);
            it.cached.insert(number);
            it.set_entry(folder, name, Some(number))?;
            Ok(number)
        })
    }

    /// Makes a file that has no name, and is [retained](Self::retain) once. It is never stored.
    pub fn make_unnamed(&mut self, permissions: u32) -> Result<u64> {
        require(self.catalog.inodes.len() < MAX_FILES, Errno::ENOSPC)?;
        self.change(0, |it| {
            let inode = Inode {
                mode: Kind::File as u32 | permissions & 0o7777,
                times: [it.store.host.now(); 3],
                opens: 1,
                ..Inode::default()
            };
            it.catalog.last_number += 1;
            it.catalog.inodes.insert(it.catalog.last_number, inode);
            Ok(it.catalog.last_number)
        })
    }

    /// Gives a file one more name.
    pub fn link(&mut self, number: u64, folder: u64, name: &[u8]) -> Result<()> {
        require(self.existing(folder, name)?.is_none(), Errno::EEXIST)?;
        let inode = self.catalog.inode(number)?;
        require(!inode.is_folder(), Errno::EPERM)?;
        require(inode.names > 0, Errno::ENOENT)?;
        require(inode.names < MAX_NAMES, Errno::EMLINK)?;
        self.change(FOR_REMOVALS, |it| it.set_entry(folder, name, Some(number)))
    }

    /// Whether a call that expects a folder, or no folder, may remove this inode.
    fn check_removal(&self, number: u64, expects_folder: bool) -> Result<(), Errno> {
        let inode = self.catalog.inode(number)?;
        match (expects_folder, inode.is_folder()) {
            (true, false) => Err(Errno::ENOTDIR),
            (false, true) => Err(Errno::EISDIR),
            _ => require(inode.entries.is_empty(), Errno::ENOTEMPTY),
        }
    }

    /// `rmdir` or `unlink`.
    pub fn remove(&mut self, folder: u64, name: &[u8], expects_folder: bool) -> Result<()> {
        self.check_removal(self.catalog.lookup(folder, name)?, expects_folder)?;
        self.change(0, |it| it.set_entry(folder, name, None))
    }

    /// Whether a folder is `ancestor`, or lies below it.
    fn is_within(&self, mut folder: u64, ancestor: u64) -> Result<bool, Errno> {
        while folder != ancestor && folder != ROOT {
            folder = self.catalog.parent(folder)?;
        }
        Ok(folder == ancestor)
    }

    /// Each side is a folder and a name.
    pub fn rename(&mut self, from: (u64, &[u8]), to: (u64, &[u8]), how: Rename) -> Result<()> {
        let moved = self.catalog.lookup(from.0, from.1)?;
        let other = self.existing(to.0, to.1)?;
        require(how != Rename::NoReplace || other.is_none(), Errno::EEXIST)?;
        require(how != Rename::Exchange || other.is_some(), Errno::ENOENT)?;
        require(!self.is_within(to.0, moved)?, Errno::EINVAL)?;
        match other {
            Some(other) if other == moved => return Ok(()),
            Some(other) if how == Rename::Exchange => {
                require(!self.is_within(from.0, other)?, Errno::EINVAL)?;
            }
            Some(other) => {
                require(!self.is_within(from.0, other)?, Errno::ENOTEMPTY)?;
                self.check_removal(other, self.catalog.inode(moved)?.is_folder())?;
            }
            None => {}
        }
        let room = if other.is_some() { 0 } else { FOR_REMOVALS };
        self.change(room, |it| {
            let now = it.store.host.now();
            it.catalog.set_entry(to.0, to.1, Some(moved), now)?;
            it.set_entry(from.0, from.1, other.filter(|_| how == Rename::Exchange))?;
            other.map_or(Ok(()), |other| it.drop_if_unused(other))
        })
    }

    /// Fills `to`, or as much of it as lies before the file's end. Gives that count.
    pub fn read(&mut self, number: u64, offset: u64, to: &mut [u8]) -> Result<usize> {
        self.guarded(|it| {
            let (tree, store) = it.contents(number)?;
            tree.read(store, offset, to)
        })
    }

    /// `SEEK_DATA`: the first byte from `offset` on that is not in a hole.
    pub fn next_data(&mut self, number: u64, offset: u64) -> Result<Option<u64>> {
        self.guarded(|it| {
            let (tree, store) = it.contents(number)?;
            tree.next_data(store, offset)
        })
    }

    /// A symbolic link's target.
    pub fn read_link(&mut self, number: u64) -> Result<Vec<u8>> {
        let attributes = self.catalog.attributes(number)?;
        require(attributes.kind == Kind::Link, Errno::EINVAL)?;
        require(attributes.size <= MAX_TARGET as u64, Errno::ENAMETOOLONG)?;
        self.guarded(|it| {
            let (tree, store) = it.contents(number)?;
            tree.read_all(store)
        })
    }

    /// Writes all of `from` or nothing. It is in memory whole for a moment, so pass large data in parts.
    pub fn write(&mut self, number: u64, offset: u64, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let len = from.len() as u64;
        require(offset.saturating_add(len) <= MAX_SIZE, Errno::EFBIG)?;
        self.change(FOR_REMOVALS + blocks_for(len), |it| {
            let (tree, store) = it.contents(number)?;
            tree.write(store, offset, from)?;
            it.touch(number, 1).map(drop)
        })
    }

    /// `truncate`.
    pub fn resize(&mut self, number: u64, size: u64) -> Result<()> {
        require(size <= MAX_SIZE, Errno::EFBIG)?;
        self.change(if size == 0 { 0 } else { blocks_for(0) }, |it| {
            let (tree, store) = it.contents(number)?;
            tree.resize(store, size)?;
            it.touch(number, 1).map(drop)
        })
    }

    /// `chmod`.
    pub fn set_permissions(&mut self, number: u64, permissions: u32) -> Result<()> {
        self.change(0, |it| {
            let inode = it.touch(number, 2)?;
            inode.mode = inode.mode & !0o7777 | permissions & 0o7777;
            Ok(())
        })
    }

    /// Sets those of the times of access and modification that are given.
    pub fn set_times(&mut self, number: u64, times: [Option<i64>; 2]) -> Result<()> {
        self.change(0, |it| {
            for (time, new) in it.touch(number, 2)?.times.iter_mut().zip(times) {
                *time = new.unwrap_or(*time);
            }
            Ok(())
        })
    }
}
