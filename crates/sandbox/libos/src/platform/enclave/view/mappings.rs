//! Shared mappings of encrypted files.
//!
//! An enclave's page cannot be a file's, so such a mapping is a copy. It still behaves as a shared
//! one, because only this process has the file: a byte is in at most one mapping, reads and writes
//! of the file go through that, and its changes are stored when it is synced or removed.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use limen_volume::Error;
use linux_raw_sys::general::*;

use super::calls::{Arguments, Usual};
use super::encrypted::{self, Folder, Volume};
use super::open::Open;
use super::table::{self, Device, Node};
use crate::files::file::{Direction, File};
use crate::platform::enclave::memory;
use crate::sys::warn;
use crate::{Errno, PAGE, Result, files, user};

/// It is listed, used and removed only while its folder's mutex is held.
#[derive(Clone)]
pub struct Mapping {
    addresses: Range<usize>,
    /// Where in the file it starts.
    offset: u64,
    protection: u32,
    inode: u64,
    /// Keeps the inode.
    _file: Rc<File>,
}

impl Mapping {
    /// The part that lies at some addresses.
    fn at(&self, addresses: &Range<usize>) -> Option<Self> {
        let start = self.addresses.start.max(addresses.start);
        let end = self.addresses.end.min(addresses.end);
        (start < end).then(|| Self {
            addresses: start..end,
            offset: self.offset + (start - self.addresses.start) as u64,
            ..self.clone()
        })
    }

    /// The part that shows some bytes of a file.
    fn of(&self, inode: u64, bytes: &Range<u64>) -> Option<Self> {
        let address = |at: u64| {
            (self.addresses.start).saturating_add(at.saturating_sub(self.offset) as usize)
        };
        (self.at(&(address(bytes.start)..address(bytes.end)))).filter(|it| it.inode == inode)
    }

    /// Changes its bytes, whatever its protection is.
    fn fill(&self, bytes: &[u8]) -> Result<()> {
        if self.protection & PROT_WRITE != 0 {
            return user::write_all(self.addresses.start, bytes);
        }
        let start = self.addresses.start & !(PAGE - 1);
        let len = self.addresses.end - start;
        memory::protect(start, len, PROT_READ | PROT_WRITE)?;
        let written = user::write_all(self.addresses.start, bytes);
        memory::protect(start, len, self.protection).and(written)
    }

    /// Writes the pages that differ from the file's.
    fn store(&self, volume: &mut Volume) -> Result<(), Error> {
        if self.protection & PROT_WRITE == 0 {
            return Ok(());
        }
        let mut stored = alloc::vec![0; PAGE];
        for (address, offset) in
            (self.addresses.clone().step_by(PAGE)).zip((self.offset..).step_by(PAGE))
        {
            let len = volume.read(self.inode, offset, &mut stored)?;
            let mapped = user::read_all::<u8>(address, len)?;
            if mapped != stored[..len] {
                volume.write(self.inode, offset, &mapped)?;
            }
        }
        Ok(())
    }
}

impl Folder {
    fn mappings_of(&self, inode: u64, bytes: Range<u64>) -> Vec<Mapping> {
        let mappings = self.mappings.borrow();
        mappings
            .iter()
            .filter_map(|it| it.of(inode, &bytes))
            .collect()
    }

    fn mappings_at(&self, addresses: &Range<usize>) -> Vec<Mapping> {
        let mappings = self.mappings.borrow();
        mappings.iter().filter_map(|it| it.at(addresses)).collect()
    }

    /// [`Volume::read`], with what mappings have changed.
    pub fn read(
        &self,
        volume: &mut Volume,
        inode: u64,
        at: u64,
        to: &mut [u8],
    ) -> Result<usize, Error> {
        let count = volume.read(inode, at, to)?;
        for it in self.mappings_of(inode, at..at + count as u64) {
            let bytes = user::read_all::<u8>(it.addresses.start, it.addresses.len())?;
            to[(it.offset - at) as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(count)
    }

    /// [`Volume::write`], which mappings show.
    pub fn write(
        &self,
        volume: &mut Volume,
        inode: u64,
        at: u64,
        from: &[u8],
    ) -> Result<(), Error> {
        volume.write(inode, at, from)?;
        self.changes.set(self.changes.get() + 1);
        for it in self.mappings_of(inode, at..at + from.len() as u64) {
            it.fill(&from[(it.offset - at) as usize..][..it.addresses.len()])?;
        }
        Ok(())
    }

    /// [`Volume::resize`], which mappings show.
    pub fn resize(&self, volume: &mut Volume, inode: u64, size: u64) -> Result<(), Error> {
        let old = volume.catalog().attributes(inode)?.size;
        volume.resize(inode, size)?;
        self.changes.set(self.changes.get() + 1);
        for it in self.mappings_of(inode, old.min(size)..old.max(size)) {
            for start in it.addresses.clone().step_by(PAGE) {
                let page = it.at(&(start..start + PAGE)).ok_or(Errno::EFAULT)?;
                page.fill(&[0; PAGE][..page.addresses.len()])?;
            }
        }
        Ok(())
    }

    /// Writes what has changed in the mappings of one inode, or of all.
    pub fn store_mappings(&self, volume: &mut Volume, inode: Option<u64>) -> Result<(), Error> {
        let mappings = self.mappings.borrow().clone();
        let mut meant = mappings
            .iter()
            .filter(|it| inode.is_none_or(|inode| inode == it.inode));
        meant.try_for_each(|it| it.store(volume))
    }
}

/// The pages of a call's first two arguments. None, if the call is going to refuse them.
fn pages(start: usize, len: usize) -> Range<usize> {
    let end = len
        .checked_next_multiple_of(PAGE)
        .and_then(|len| start.checked_add(len));
    start..end.filter(|_| start % PAGE == 0).unwrap_or(start)
}

/// The folders that have a mapping at some addresses.
fn folders_at(addresses: &Range<usize>) -> impl Iterator<Item = &'static Folder> {
    table::folders().filter(|it| !it.mappings_at(addresses).is_empty())
}

/// Stores and forgets the mappings at some addresses, which are about to be unmapped.
fn remove(addresses: Range<usize>) -> Result<()> {
    for folder in folders_at(&addresses) {
        folder.change(|volume| {
            (folder.mappings_at(&addresses).iter()).try_for_each(|it| it.store(volume))?;
            let rests = [0..addresses.start, addresses.end..usize::MAX];
            let kept = rests
                .iter()
                .flat_map(|rest| folder.mappings_at(rest))
                .collect();
            folder.mappings.replace(kept);
            Ok(())
        })?;
    }
    Ok(())
}

/// Before an `execve`, which may fail.
pub fn store_all() -> Result<()> {
    encrypted::commit_all();
    folders_at(&(0..usize::MAX))
        .try_for_each(|it| it.change(|volume| it.store_mappings(volume, None)))
}

/// After one that has not.
pub fn forget_all() {
    table::folders().for_each(|it| drop(it.mappings.take()));
}

pub fn munmap(words: Arguments, usual: Usual) -> Result {
    remove(pages(words[0], words[1])).and_then(|()| usual(words))
}

pub fn msync(words: Arguments, usual: Usual) -> Result {
    let addresses = pages(words[0], words[1]);
    usual(words)?;
    for folder in folders_at(&addresses) {
        folder.change(|volume| {
            (folder.mappings_at(&addresses).iter()).try_for_each(|it| it.store(volume))?;
            if words[2] as u32 & MS_SYNC != 0 {
                volume.sync()
            } else {
                Ok(())
            }
        })?;
    }
    Ok(0)
}

/// Fails if a call would move or protect a shared mapping.
pub fn check_untouched(start: usize, len: usize) -> Result<()> {
    if folders_at(&pages(start, len)).next().is_some() {
        warn(format_args!(
            "a shared mapping of an encrypted file cannot be moved or given another protection, so that fails with EINVAL"
        ));
        return Err(Errno::EINVAL);
    }
    Ok(())
}

fn map_shared(
    file: &Rc<File>,
    folder: &Folder,
    inode: u64,
    mut words: Arguments,
    usual: Usual,
) -> Result {
    let [_, len, protection, flags, _, offset] = words;
    let (protection, offset) = (protection as u32, offset as u64);
    if protection & PROT_WRITE != 0 {
        file.check(Direction::Out).map_err(|_| Errno::EACCES)?;
    }
    let bytes = offset..offset.saturating_add(len as u64);
    // Held until the copy is listed, so that no other is made of the same bytes.
    let _mapping = folder.mapping_mutex.lock();
    if protection == PROT_NONE || !folder.mappings_of(inode, bytes).is_empty() {
        warn(format_args!(
            "a part of an encrypted file can have one shared mapping, which must be readable; any other fails with ENODEV"
        ));
        return Err(Errno::ENODEV);
    }
    words[3] = flags & !(MAP_TYPE as usize) | MAP_PRIVATE as usize;
    let changes = folder.changes.get();
    let start = usual(words)?;
    let mapping = Mapping {
        addresses: pages(start, len),
        offset,
        protection,
        inode,
        _file: file.clone(),
    };
    folder.with(|volume| {
        // Another thread has written while the copy was made.
        if folder.changes.get() != changes {
            let mut bytes = alloc::vec![0; PAGE];
            for start in mapping.addresses.clone().step_by(PAGE) {
                let page = mapping.at(&(start..start + PAGE)).ok_or(Errno::EFAULT)?;
                bytes.fill(0);
                volume.read(inode, page.offset, &mut bytes)?;
                page.fill(&bytes)?;
            }
        }
        folder.mappings.borrow_mut().push(mapping);
        Ok(start)
    })
}

pub fn mmap(mut words: Arguments, usual: Usual) -> Result {
    let ([start, len, _, _, fd, _], flags) = (words, words[3] as u32);
    if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == MAP_FIXED {
        remove(pages(start, len))?;
    }
    if flags & MAP_ANONYMOUS != 0 {
        return usual(words);
    }
    let file = files::table::get(fd as i32)?;
    let open = file
        .downcast::<Open>()
        .filter(|_| file.flags.get() & O_PATH == 0);
    let is_shared = matches!(flags & MAP_TYPE, MAP_SHARED | MAP_SHARED_VALIDATE);
    match open.map(|it| (it.place.node, it.file_type)) {
        Some((Node::Device(Device::Zero), _)) => {
            words[3] |= MAP_ANONYMOUS as usize;
            usual(words)
        }
        Some((Node::Encrypted(folder, inode), S_IFREG)) if is_shared => {
            map_shared(&file, folder, inode, words, usual)
        }
        None | Some((_, S_IFREG)) => usual(words),
        Some(_) => Err(Errno::ENODEV),
    }
}
