//! Listing a folder that is in an overlay, or has a hidden entry.
//!
//! Entries come in the order of their names' hashes, and the descriptor's offset is the next hash.
//! So the kernel keeps all the state: `lseek`, `dup` and `fork` need nothing from us, and names
//! that come or go meanwhile do not disturb the others.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

use rustix::fs::{FileType, SeekFrom, fstat, seek};
use rustix::io::Errno;

use super::View;
use crate::dirs::{self, Name};
use crate::fault::{Result, fail};
use crate::fs::file::{FileRef, Identity, Meta};
use crate::lock;

/// The offset after the last entry. Every file system takes offsets up to here.
const END: u64 = 0x7fff_fffe;
/// The size of a `struct linux_dirent64` without its name.
const HEADER: usize = 19;

/// The rest of the folder that was listed last, so that a large one is not read at each call.
pub(super) struct Listing {
    folder: Identity,
    offset: u64,
    /// The next one is last.
    entries: Vec<(u64, Name)>,
}

fn offset_of(name: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    match name {
        b"." => 0,
        b".." => 1,
        _ => 2 + hasher.finish() % (END - 2),
    }
}

fn record_len(entry: &Name) -> usize {
    (HEADER + entry.name.len() + 1).next_multiple_of(8)
}

impl View {
    fn entries(&self, folder: &FileRef, from: u64) -> Result<Vec<(u64, Name)>> {
        let (tree, folder) = (&self.policy.tree, self.current(folder.clone(), true)?);
        let mut names = match (tree.overlay(&folder), &folder.position) {
            (Some(overlay), Some(at)) => overlay.names(folder.as_fd(), at)?,
            _ => dirs::names(&folder)?,
        };
        names.retain(|it| {
            !tree
                .entry(&folder, &it.name)
                .is_some_and(|node| node.is_hidden())
        });
        let inode = self
            .lower_folder(&folder)
            .map_or_else(|| fstat(&folder), Ok)?
            .st_ino;
        names.extend([&b"."[..], b".."].map(|name| Name {
            name: name.into(),
            inode,
            kind: FileType::Directory,
        }));
        let mut entries: Vec<_> = names
            .into_iter()
            .map(|it| (offset_of(&it.name), it))
            .collect();
        entries.retain(|it| it.0 >= from);
        entries.sort_unstable_by_key(|it| std::cmp::Reverse(it.0));
        Ok(entries)
    }

    /// What `getdents64` gives for a folder that [has its own listing](crate::fs::tree::Tree::has_own_listing).
    pub fn list(&self, folder: &FileRef, room: usize) -> Result<Vec<u8>> {
        let mut last = lock(&self.listing);
        let (mut offset, meta) = (seek(folder, SeekFrom::Current(0))?, Meta::of(folder)?);
        if !meta.is_dir() {
            return fail(Errno::NOTDIR);
        }
        if offset >= END {
            return Ok(Vec::new());
        }
        let mut entries = match last.take() {
            Some(it) if (it.folder, it.offset) == (meta.id, offset) => it.entries,
            _ => self.entries(folder, offset)?,
        };
        let mut bytes = Vec::new();
        // Names with the same hash go together, since no offset lies between them.
        while let Some(&(hash, _)) = entries.last() {
            let first = entries.partition_point(|it| it.0 > hash);
            if bytes.len()
                + entries[first..]
                    .iter()
                    .map(|it| record_len(&it.1))
                    .sum::<usize>()
                > room
            {
                break;
            }
            offset = first.checked_sub(1).map_or(END, |next| entries[next].0);
            for (_, entry) in entries.drain(first..) {
                let (start, len) = (bytes.len(), record_len(&entry));
                let kind = match entry.kind {
                    FileType::Unknown => 0,
                    kind => (kind.as_raw_mode() >> 12).to_le_bytes()[0],
                };
                bytes.extend([entry.inode, offset].map(u64::to_le_bytes).as_flattened());
                bytes.extend(
                    len.to_le_bytes()[..2]
                        .iter()
                        .chain(&[kind])
                        .chain(&entry.name),
                );
                bytes.resize(start + len, 0);
            }
        }
        if bytes.is_empty() && !entries.is_empty() {
            return fail(Errno::INVAL);
        }
        seek(folder, SeekFrom::Start(offset))?;
        *last = (!entries.is_empty()).then_some(Listing {
            folder: meta.id,
            offset,
            entries,
        });
        Ok(bytes)
    }
}
