//! The process back end's part in files: all are the host's, and it maps them by their descriptors.

use alloc::rc::Rc;

use linux_raw_sys::general::{MAP_FIXED, MAP_PRIVATE, MAP_TYPE, O_ACCMODE, O_RDWR};
use syscalls::Sysno;

use super::memory_call;
use crate::Result;
use crate::direct::fd::Fd;
use crate::files::file::File;
use crate::files::output::HAS_SHARED_MAPPING;
use crate::lock::Locked;
use crate::sys::memory::{populating, touch};

/// The remote file whose descriptor we have a copy of. A loader maps a file several times in a row.
static LOAN: Locked<Option<(u32, Rc<Fd>)>> = Locked::new(None);

/// Opens a path, which `on_host` has the delegate do.
#[inline]
pub fn open(
    _start: Option<&Rc<File>>,
    _path: &[u8],
    _flags: u32,
    on_host: impl FnOnce() -> Result<Rc<File>>,
) -> Result<Rc<File>> {
    on_host()
}

/// May take a new pipe over.
pub fn adopt_pipe(_ends: &[Rc<File>; 2], _flags: u32) -> Result<()> {
    Ok(())
}

/// May take a new eventfd over.
pub fn adopt_eventfd(_file: &File, _count: u32, _flags: u32) {}

/// Fails if the program may not map this file in any way.
pub fn check_mappable(_file: &File) -> Result<()> {
    Ok(())
}

/// Closes the lent descriptor if it is that handle's, or with `None` whosever it is.
#[inline]
pub fn end_loan(handle: Option<u32>) {
    LOAN.borrow_mut()
        .take_if(|(lent, _)| handle.is_none_or(|handle| handle == *lent));
}

fn borrow(file: &File) -> Result<Rc<Fd>> {
    if let Some((_, fd)) = LOAN.borrow().as_ref().filter(|it| it.0 == file.handle) {
        return Ok(fd.clone());
    }
    let fd = Rc::new(file.borrow_descriptor()?);
    LOAN.replace(Some((file.handle, fd.clone())));
    Ok(fd)
}

/// `mmap` of a regular file.
pub fn map_file(
    start: usize,
    len: usize,
    protection: u32,
    flags: u32,
    file: &Rc<File>,
    offset: usize,
) -> Result {
    file.expose();
    if flags & MAP_TYPE != MAP_PRIVATE && file.flags.get() & O_ACCMODE == O_RDWR {
        HAS_SHARED_MAPPING.replace(true);
    }
    let (loan, fd);
    if let Some(local) = file.local() {
        fd = local.fd.raw();
    } else {
        loan = borrow(file)?;
        fd = loan.raw();
    }
    if flags & MAP_FIXED != 0 {
        touch(start, len);
    }
    let (protection, mode) = (protection as usize, flags as usize);
    let arguments = [start, len, protection, mode, fd, offset];
    populating(len, flags, || memory_call(Sysno::mmap, arguments))
}
