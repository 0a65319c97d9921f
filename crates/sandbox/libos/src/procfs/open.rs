//! Open files and folders of /proc.

use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use limen_protocol::call::HERE;
use linux_raw_sys::general::*;

use super::{Kind, Listing, Node, Text, card, held, text};
use crate::files::file::File;
use crate::files::virtual_file::VirtualFile;
use crate::lock::Locked;
use crate::task::thread;
use crate::user::{self, Buffers};
use crate::{Errno, Result, sys};

/// The open folders that the host lists, with their paths.
static FOLDERS: Locked<Vec<(Weak<File>, String)>> = Locked::new(Vec::new());

/// A file whose text we make, or a folder that we list.
#[derive(Clone)]
struct OpenNode {
    node: Node,
    position: Cell<usize>,
    text: RefCell<Vec<u8>>,
}

/// The path of an open file, if it is one of those.
pub(super) fn own_path(file: &File) -> Option<String> {
    file.downcast::<OpenNode>()
        .map(|open| open.node.path.clone())
}

/// The path of the folder with this descriptor, if it is one of ours.
#[inline]
pub fn folder_path(folder: &Rc<File>) -> Option<String> {
    let is_it = |it: &&(Weak<File>, String)| core::ptr::eq(it.0.as_ptr(), Rc::as_ptr(folder));
    own_path(folder).or_else(|| FOLDERS.borrow().iter().find(is_it).map(|it| it.1.clone()))
}

impl Node {
    /// Whether the host's entry, as a working directory, would be this one.
    pub fn can_be_entered(&self) -> bool {
        self.task.tid.is_none_or(|tid| tid == self.task.pid)
    }

    /// The link count and the size of a folder that we list. Programs count its entries by them.
    pub fn counts(&self) -> Option<[u64; 2]> {
        match self.kind {
            Kind::Folder(Some(Listing::Threads)) => {
                Some([2 + card::threads(self.task.pid).ok()?.len() as u64, 0])
            }
            Kind::Folder(Some(Listing::Descriptors)) => {
                Some([2, held::descriptors(self.task.pid).ok()?.len() as u64])
            }
            _ => None,
        }
    }

    /// Opens it. `on_host` opens its stand-in with the flags that it is given.
    pub fn open(
        &self,
        flags: u32,
        on_host: impl FnOnce(u32) -> Result<Rc<File>>,
    ) -> Result<Rc<File>> {
        let (writes, kept) = (flags & O_ACCMODE != O_RDONLY, flags & O_DIRECTORY);
        let file = match self.kind {
            Kind::Folder(None) => {
                let (file, folders) = (on_host(flags)?, &mut *FOLDERS.borrow_mut());
                folders.retain(|it| it.0.strong_count() > 0);
                folders.push((Rc::downgrade(&file), self.path.clone()));
                return Ok(file);
            }
            _ if flags & O_PATH != 0 => return on_host(flags),
            _ if flags & O_CREAT != 0 && flags & O_EXCL != 0 => return Err(Errno::EEXIST),
            Kind::Link(_) => return Err(Errno::ELOOP),
            Kind::Folder(_) if writes => return Err(Errno::EISDIR),
            Kind::Folder(Some(Listing::Threads)) => on_host(O_PATH)?,
            Kind::Folder(_) => held::descriptors(self.task.pid).and_then(|_| on_host(O_PATH))?,
            Kind::Text(text) if writes && text != Text::Name => return Err(Errno::EACCES),
            Kind::Text(Text::Name | Text::Stat | Text::Status) => on_host(O_RDONLY | kept)?,
            Kind::Text(_) => on_host(O_PATH | kept)?,
        };
        file.flags
            .set(flags & (O_ACCMODE | O_NONBLOCK | O_DIRECTORY) | O_LARGEFILE);
        file.make_virtual(OpenNode {
            node: self.clone(),
            position: Cell::new(0),
            text: RefCell::default(),
        });
        Ok(file)
    }
}

impl OpenNode {
    /// The numbers in a folder that we list, in order, and their type.
    fn entries(&self) -> Result<(Vec<usize>, u32)> {
        let descriptors = || held::descriptors(self.node.task.pid);
        Ok(match self.node.kind {
            Kind::Folder(Some(Listing::Descriptors)) => (descriptors()?, DT_LNK),
            Kind::Folder(Some(Listing::DescriptorInfos)) => (descriptors()?, DT_REG),
            Kind::Folder(_) => {
                let task = self.node.task;
                let threads = card::threads(task.pid).unwrap_or_default().into_iter();
                let mut tids: Vec<_> = threads.map(|it| it.tid as usize).collect();
                // A tracer passes for a process.
                tids.retain(|&tid| !(task.is_own() && sys::tracer::is_tracer(tid as u32)));
                // A zombie keeps its first thread.
                tids.extend(tids.is_empty().then_some(task.pid as usize));
                (tids, DT_DIR)
            }
            _ => return Err(Errno::ENOTDIR),
        })
    }
}

impl VirtualFile for OpenNode {
    fn as_any(&self) -> &dyn core::any::Any {
        self
    }

    /// As in Linux, a read from the start makes the text anew.
    fn read(&self, file: &File, to: &Buffers, offset: u64) -> Result {
        let Kind::Text(kind) = self.node.kind else {
            return Err(Errno::EISDIR);
        };
        let start = if offset == HERE {
            self.position.get()
        } else {
            offset as usize
        };
        if start == 0 || self.text.borrow().is_empty() {
            self.text.replace(text::make(self.node.task, kind, file)?);
        }
        let text = self.text.borrow();
        let rest = text.get(start..).unwrap_or_default();
        let len = rest.len().min(to.len());
        to.store(&rest[..len], 0)?;
        if offset == HERE {
            self.position.set(start + len);
        }
        Ok(len)
    }

    /// Only `comm` can be open for this. It is how one thread names another.
    fn write(&self, _: &File, from: &Buffers, _: u64) -> Result {
        let (task, mut name) = (self.node.task, [0; 15]);
        if !task.is_own() {
            return Err(Errno::EINVAL);
        }
        let name = &mut name[..from.len().min(15)];
        from.load(0, name)?;
        let thread = thread::find(task.tid.unwrap_or(task.pid)).ok_or(Errno::ESRCH)?;
        sys::set_name(thread, name);
        Ok(from.len())
    }

    fn seek(&self, offset: i64, whence: u32) -> Result {
        let from = match whence {
            SEEK_SET => 0,
            SEEK_CUR => self.position.get(),
            _ => return Err(Errno::EINVAL),
        };
        let to = from
            .checked_add_signed(offset as isize)
            .filter(|&to| to as isize >= 0);
        to.inspect(|&to| self.position.set(to)).ok_or(Errno::EINVAL)
    }

    /// An entry's offset is its number, after the two of `.` and `..`.
    fn list(&self, to: usize, room: usize) -> Result {
        /// The size of a `struct linux_dirent64` without its name.
        const HEADER: usize = 19;
        let (numbers, kind) = self.entries()?;
        let dots = [(0, ".".to_string(), DT_DIR), (1, "..".to_string(), DT_DIR)];
        let entries = numbers
            .into_iter()
            .map(|it| (it + 2, format!("{it}"), kind));
        let (mut records, mut next) = (Vec::new(), self.position.get());
        for (offset, name, kind) in dots.into_iter().chain(entries) {
            let (start, len) = (records.len(), (HEADER + name.len() + 1).next_multiple_of(8));
            match start + len > room {
                _ if offset < next => continue,
                true if start == 0 => return Err(Errno::EINVAL),
                true => break,
                false => next = offset + 1,
            }
            // Inode 1 would mean a thread that has just gone.
            records.extend([next + 1, next].map(usize::to_ne_bytes).as_flattened());
            records.extend((len as u16).to_ne_bytes().into_iter().chain([kind as u8]));
            records.extend(name.bytes());
            records.resize(start + len, 0);
        }
        user::write_all(to, &records)?;
        self.position.set(next);
        Ok(records.len())
    }

    fn copy_to(&self, copy: &Rc<File>) {
        copy.make_virtual(self.clone());
    }
}
