//! The folders of /proc/self whose entries only the library OS knows.

use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{DT_DIR, DT_LNK, SEEK_CUR};

use super::file::File;
use super::table;
use super::virtual_file::VirtualFile;
use crate::task::thread;
use crate::{Errno, Result, link, user};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Descriptors,
    Threads,
}

impl Listing {
    pub fn named(path: &[u8]) -> Option<Self> {
        let path = path.strip_suffix(b"/").unwrap_or(path);
        if path == b"/dev/fd" {
            return Some(Self::Descriptors);
        }
        let rest = path.strip_prefix(b"/proc/")?;
        let (whose, name) = rest.split_at(rest.iter().position(|&byte| byte == b'/')?);
        let listing = match name {
            b"/fd" => Self::Descriptors,
            b"/task" => Self::Threads,
            _ => return None,
        };
        (whose == b"self" || whose == format!("{}", link::pid()).as_bytes()).then_some(listing)
    }

    /// Gives the `struct linux_dirent64` records from the number `next` on that fit, and moves it.
    pub fn read(self, next: &mut usize, room: usize) -> Result<Vec<u8>> {
        let (numbers, kind): (Vec<_>, _) = match self {
            Self::Descriptors => (
                (0..table::size())
                    .filter(|&fd| table::get(fd as i32).is_ok())
                    .collect(),
                DT_LNK,
            ),
            Self::Threads => (
                thread::all()
                    .iter()
                    .map(|it| it.tid.get() as usize)
                    .collect(),
                DT_DIR,
            ),
        };
        let (mut records, first) = (Vec::new(), *next);
        for number in numbers.into_iter().filter(|&number| number >= first) {
            let (name, start) = (format!("{number}"), records.len());
            let len = (20 + name.len()).next_multiple_of(8);
            if start + len > room {
                return if start == 0 {
                    Err(Errno::EINVAL)
                } else {
                    Ok(records)
                };
            }
            *next = number + 1;
            records.extend([*next; 2].map(usize::to_ne_bytes).as_flattened());
            records.extend(
                (len as u16)
                    .to_ne_bytes()
                    .into_iter()
                    .chain([kind as u8])
                    .chain(name.bytes()),
            );
            records.resize(start + len, 0);
        }
        Ok(records)
    }
}

/// One of them, open, and the number of its next entry.
pub struct OpenListing(pub Listing, pub Cell<usize>);

impl VirtualFile for OpenListing {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    fn read(&self, _: &File, _: &user::Buffers, _: u64) -> Result {
        Err(Errno::EISDIR)
    }

    fn seek(&self, offset: i64, whence: u32) -> Result {
        let from = if whence == SEEK_CUR { self.1.get() } else { 0 };
        let to = from.checked_add_signed(offset as isize);
        to.inspect(|&to| self.1.set(to)).ok_or(Errno::EINVAL)
    }

    fn list(&self, to: usize, len: usize) -> Result {
        let mut next = self.1.get();
        let records = self.0.read(&mut next, len)?;
        user::write_all(to, &records)?;
        self.1.set(next);
        Ok(records.len())
    }

    fn copy_to(&self, copy: &Rc<File>) {
        copy.make_virtual(Self(self.0, self.1.clone()));
    }
}
