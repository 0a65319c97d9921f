//! Files whose contents the library OS serves itself.
//!
//! Most still have a file of the host's behind them, which answers `fstat` and the like.

use core::any::Any;

use super::file::File;
use super::ready::{READABLE, WRITABLE};
use crate::user::Buffers;
use crate::{Errno, Result};

/// What such a file does. An offset may be [`HERE`](limen_protocol::call::HERE).
pub trait VirtualFile: Any {
    fn as_any(&self) -> &dyn Any;

    /// If not, the delegate has nothing under its handle, and hears nothing of its end.
    fn has_host_file(&self) -> bool {
        true
    }

    fn read(&self, _file: &File, _to: &Buffers, _offset: u64) -> Result {
        Err(Errno::EINVAL)
    }

    fn write(&self, _file: &File, _from: &Buffers, _offset: u64) -> Result {
        Err(Errno::EINVAL)
    }

    /// Its `POLL*` events. Whoever changes them calls [`File::notify`].
    fn events(&self, _file: &File) -> u32 {
        READABLE | WRITABLE
    }

    fn seek(&self, _offset: i64, _whence: u32) -> Result {
        Ok(0)
    }

    /// `getdents64`, into that much of the program's memory.
    fn list(&self, _to: usize, _len: usize) -> Result {
        Err(Errno::ENOTDIR)
    }

    /// `FIONREAD`.
    fn unread(&self) -> Result<i32> {
        Err(Errno::ENOTTY)
    }

    /// Gives a pipe's capacity, after setting it if one is wanted.
    fn pipe_size(&self, _wanted: Option<u32>) -> Result {
        Err(Errno::EBADF)
    }

    /// In a child: makes the file's copy virtual too. Nothing of `self` is ever dropped there.
    fn copy_to(&self, _copy: &alloc::rc::Rc<File>) {}
}

impl File {
    /// Has `contents` stand for the host's from now on.
    pub fn make_virtual(&self, contents: impl VirtualFile) {
        self.readiness.is_watched.set(true);
        let _ = self.contents.set(alloc::boxed::Box::new(contents));
        crate::direct::shortcut::classify(self);
    }

    #[inline]
    pub fn as_virtual(&self) -> Option<&dyn VirtualFile> {
        self.contents.get().map(|it| &**it)
    }

    /// See [`VirtualFile::has_host_file`].
    #[inline]
    pub fn has_host_file(&self) -> bool {
        self.as_virtual().is_none_or(VirtualFile::has_host_file)
    }

    /// Its contents, if they are a `T`.
    #[inline]
    pub fn downcast<T: VirtualFile>(&self) -> Option<&T> {
        self.as_virtual()?.as_any().downcast_ref()
    }
}
