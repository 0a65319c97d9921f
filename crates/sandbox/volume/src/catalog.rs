//! All names and attributes. They are kept whole in memory, and stored as a log of changes.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::mem;

use crate::bytes::Reader;
use crate::store::Pointer;
use crate::tree::Tree;
use crate::{Errno, Error, MAX_NAME, Result};

/// The inode of the folder itself.
pub const ROOT: u64 = 1;

// The first byte of each record.
const INODE: u8 = 1;
const LINK: u8 = 2;
const UNLINK: u8 = 3;
const KEY: u8 = 4;

const INODE_RECORD: usize = 45 + Pointer::SIZE;
/// Without its name.
const LINK_RECORD: usize = 18;
const TYPE_BITS: u32 = 0o170_000;

const MALFORMED: Error = Error::Damaged("its catalog is malformed");

/// What an inode is. The values are those in a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    /// A regular file.
    File = 0o100_000,
    /// A folder.
    Folder = 0o040_000,
    /// A symbolic link, whose contents are its target.
    Link = 0o120_000,
}

/// What `stat` says.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// Its type.
    pub kind: Kind,
    /// The low 12 bits of its mode.
    pub permissions: u32,
    /// How many names it has.
    pub links: u32,
    /// In bytes.
    pub size: u64,
    /// Of access, modification and change, in nanoseconds since 1970. Reading sets none.
    pub times: [i64; 3],
}

#[derive(Default)]
pub(crate) struct Inode {
    pub mode: u32,
    pub times: [i64; 3],
    pub tree: Tree,
    /// Its names, and its open files. Without either, it is gone.
    pub names: u32,
    pub opens: u32,
    /// For a folder: its entries, how many of them are folders, and the folder that it is in.
    pub entries: BTreeMap<Box<[u8]>, u64>,
    pub subfolders: u32,
    pub parent: u64,
}

impl Inode {
    pub fn kind(&self) -> Option<Kind> {
        let mut kinds = [Kind::File, Kind::Folder, Kind::Link].into_iter();
        kinds.find(|&kind| kind as u32 == self.mode & TYPE_BITS)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == Some(Kind::Folder)
    }

    fn record(&self, number: u64, to: &mut Vec<u8>) {
        to.push(INODE);
        to.extend(number.to_le_bytes());
        to.extend(self.mode.to_le_bytes());
        to.extend(self.times.map(i64::to_le_bytes).as_flattened());
        to.extend(self.tree.size().to_le_bytes());
        to.extend(self.tree.top().bytes());
    }
}

/// Whether a folder can have an entry of this name.
pub(crate) fn check_name(name: &[u8]) -> Result<(), Errno> {
    if name.len() > MAX_NAME {
        return Err(Errno::ENAMETOOLONG);
    }
    let is_special =
        matches!(name, b"" | b"." | b"..") || name.iter().any(|it| b"/\0".contains(it));
    if is_special {
        Err(Errno::EINVAL)
    } else {
        Ok(())
    }
}

/// A record that sets an entry, or without an inode removes it.
fn entry_record(folder: u64, name: &[u8], inode: Option<u64>, to: &mut Vec<u8>) {
    to.push(if inode.is_some() { LINK } else { UNLINK });
    to.extend(folder.to_le_bytes());
    to.push(u8::try_from(name.len()).expect("`check_name` has passed it"));
    to.extend(name);
    to.extend(inode.into_iter().flat_map(u64::to_le_bytes));
}

/// A volume's inodes, by number.
#[derive(Default)]
pub struct Catalog {
    pub(crate) inodes: BTreeMap<u64, Inode>,
    /// The keys of older blocks, each with the first generation that had it.
    pub(crate) old_keys: Vec<(u64, [u8; 32])>,
    /// The highest number in the log, even if that inode is gone.
    pub(crate) last_number: u64,
    /// What the next commit has to store: inodes, and the records of entries.
    pub(crate) changed: BTreeSet<u64>,
    log: Vec<u8>,
    /// The size of all entries' records.
    entries_len: usize,
}

impl Catalog {
    /// Replays a log, and checks that the result is a tree of folders.
    pub fn parse(log: &[u8]) -> Result<Self> {
        let (mut it, mut from) = (Self::default(), Reader(log));
        let mut all = BTreeMap::<u64, Inode>::new();
        while !from.0.is_empty() {
            let (kind, number) = (from.u8()?, from.u64()?);
            if kind == KEY {
                it.old_keys.push((number, from.array()?));
                continue;
            }
            it.last_number = it.last_number.max(number);
            let inode = all.entry(number).or_default();
            match kind {
                INODE => {
                    inode.mode = from.u32()?;
                    inode.times = [from.i64()?, from.i64()?, from.i64()?];
                    inode.tree = Tree::new(from.u64()?, Pointer::read(&mut from)?)?;
                }
                LINK | UNLINK => {
                    let len = from.u8()?;
                    let name = from.slice(len.into())?;
                    check_name(name).map_err(|_| MALFORMED)?;
                    match kind {
                        LINK => inode.entries.insert(name.into(), from.u64()?),
                        _ => inode.entries.remove(name),
                    };
                }
                _ => return Err(MALFORMED),
            }
        }
        it.keep_reachable(all)?;
        Ok(it)
    }

    fn keep_reachable(&mut self, mut all: BTreeMap<u64, Inode>) -> Result<()> {
        let mut names = alloc::vec![(ROOT, ROOT)];
        while let Some((parent, number)) = names.pop() {
            if let Some(inode) = all.remove(&number) {
                if inode.kind().is_none() || !(inode.is_folder() || inode.entries.is_empty()) {
                    return Err(MALFORMED);
                }
                for (name, &child) in &inode.entries {
                    self.entries_len += LINK_RECORD + name.len();
                    names.push((number, child));
                }
                self.inodes.insert(number, inode);
            }
            let inode = self.inodes.get_mut(&number).ok_or(MALFORMED)?;
            (inode.names, inode.parent) = (inode.names + 1, parent);
            if inode.is_folder() && inode.names > 1 {
                return Err(MALFORMED);
            }
            if inode.is_folder() && number != ROOT {
                self.inode_mut(parent)?.subfolders += 1;
            }
        }
        let is_whole = self.inode(ROOT)?.is_folder() && self.last_number < 1 << 62;
        if is_whole { Ok(()) } else { Err(MALFORMED) }
    }

    pub(crate) fn inode(&self, number: u64) -> Result<&Inode, Errno> {
        self.inodes.get(&number).ok_or(Errno::ENOENT)
    }

    pub(crate) fn inode_mut(&mut self, number: u64) -> Result<&mut Inode, Errno> {
        self.inodes.get_mut(&number).ok_or(Errno::ENOENT)
    }

    fn folder(&self, number: u64) -> Result<&Inode, Errno> {
        let inode = Some(self.inode(number)?).filter(|it| it.is_folder());
        inode.ok_or(Errno::ENOTDIR)
    }

    /// The inode that a folder has under a name.
    pub fn lookup(&self, folder: u64, name: &[u8]) -> Result<u64, Errno> {
        let entries = &self.folder(folder)?.entries;
        check_name(name)?;
        entries.get(name).copied().ok_or(Errno::ENOENT)
    }

    /// A folder's names and their inodes, sorted.
    pub fn entries(&self, folder: u64) -> Result<impl Iterator<Item = (&[u8], u64)>, Errno> {
        let entries = self.folder(folder)?.entries.iter();
        Ok(entries.map(|(name, &number)| (&name[..], number)))
    }

    /// The folder that a folder is in. The root is its own.
    pub fn parent(&self, folder: u64) -> Result<u64, Errno> {
        Ok(self.folder(folder)?.parent)
    }

    /// What `stat` says of an inode.
    pub fn attributes(&self, number: u64) -> Result<Attributes, Errno> {
        let inode = self.inode(number)?;
        let dots = u32::from(inode.is_folder() && inode.names > 0) + inode.subfolders;
        Ok(Attributes {
            kind: inode.kind().ok_or(Errno::ENOENT)?,
            permissions: inode.mode & 0o7777,
            links: inode.names + dots,
            size: inode.tree.size(),
            times: inode.times,
        })
    }

    /// Sets or removes an entry, and gives the inode that it had. The caller has checked all.
    pub(crate) fn set_entry(
        &mut self,
        folder: u64,
        name: &[u8],
        new: Option<u64>,
        now: i64,
    ) -> Result<Option<u64>> {
        let parent = self.inode_mut(folder)?;
        let old = match new {
            Some(number) => parent.entries.insert(name.into(), number),
            None => parent.entries.remove(name),
        };
        parent.times[1..].fill(now);
        self.changed.insert(folder);
        for (number, step) in [(new, 1), (old, -1)] {
            let Some(number) = number else { continue };
            let inode = self.inode_mut(number)?;
            (inode.names, inode.times[2]) = (inode.names.wrapping_add_signed(step), now);
            if step > 0 {
                inode.parent = folder;
            }
            if inode.is_folder() {
                let subfolders = &mut self.inode_mut(folder)?.subfolders;
                *subfolders = subfolders.wrapping_add_signed(step);
            }
            let len = LINK_RECORD + name.len();
            self.entries_len = if step > 0 {
                self.entries_len + len
            } else {
                self.entries_len - len
            };
            self.changed.insert(number);
        }
        entry_record(folder, name, new, &mut self.log);
        Ok(old)
    }

    /// At most the size of [`Self::take_changes`].
    pub(crate) fn changes_len(&self) -> u64 {
        (self.log.len() + self.changed.len() * INODE_RECORD) as u64
    }

    /// The records to add to the log. Each changed tree has been written back.
    pub(crate) fn take_changes(&mut self) -> Vec<u8> {
        let mut log = mem::take(&mut self.log);
        for number in mem::take(&mut self.changed) {
            if let Some(inode) = self.inodes.get(&number).filter(|it| it.names > 0) {
                inode.record(number, &mut log);
            }
        }
        log
    }

    /// At most the size of [`Self::snapshot`].
    pub(crate) fn snapshot_len(&self) -> u64 {
        (self.old_keys.len() * 41 + self.inodes.len() * INODE_RECORD + self.entries_len) as u64
    }

    /// The shortest log that gives this catalog.
    pub fn snapshot(&self) -> Vec<u8> {
        let mut log = Vec::new();
        for (first, key) in &self.old_keys {
            log.extend([&[KEY][..], &first.to_le_bytes(), key].concat());
        }
        for (&number, inode) in self.inodes.iter().filter(|it| it.1.names > 0) {
            inode.record(number, &mut log);
            for (name, &child) in &inode.entries {
                entry_record(number, name, Some(child), &mut log);
            }
        }
        log
    }
}
