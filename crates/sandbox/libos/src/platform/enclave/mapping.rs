//! Mapping a file. An enclave's pages cannot be a file's, so a private mapping is a copy.

use alloc::rc::Rc;
use alloc::string::String;

use limen_protocol::call::PATH_MAX;
use limen_protocol::enclave::Config;
use limen_protocol::request;
use linux_raw_sys::general::*;

use super::{memory, terms, view};
use crate::files::file::{Direction, File};
use crate::link::Slot;
use crate::sys::{self, warn};
use crate::user::Buffers;
use crate::{Errno, PAGE, Result};

/// What the host calls a file, for a message.
pub(super) fn name(file: &File) -> String {
    if let Some(path) = view::pinned_path(file) {
        return String::from_utf8_lossy(path).into();
    }
    let mut slot = Slot::take();
    let len = slot.call(file.handle, request::PathOf { room: PATH_MAX });
    len.map_or("a file".into(), |len| {
        String::from_utf8_lossy(&slot.get(len)).into()
    })
}

/// A signed enclave maps only what is pinned or encrypted. Even without `PROT_EXEC`, a library's relocations
/// would give the host control.
pub fn check_mappable(file: &File) -> Result<()> {
    if !view::is_trusted(file) && !terms::allow(Config::UNPINNED) {
        warn(format_args!(
            "refused to map {}, which is not pinned; add it to enclave.pin and sign again",
            name(file)
        ));
        return Err(Errno::EPERM);
    }
    Ok(())
}

pub fn map_file(
    start: usize,
    len: usize,
    protection: u32,
    flags: u32,
    file: &Rc<File>,
    offset: usize,
) -> Result {
    file.check(Direction::In).map_err(|_| Errno::EACCES)?;
    if matches!(flags & MAP_TYPE, MAP_SHARED | MAP_SHARED_VALIDATE) {
        if protection & PROT_WRITE != 0 {
            file.check(Direction::Out).map_err(|_| Errno::EACCES)?;
        }
        // A pinned file never changes, so a copy is as good as the file.
        if view::pinned_path(file).is_none() {
            let name = name(file);
            // glibc then reads that one, and nothing is lost.
            if !name.ends_with("/gconv-modules.cache") {
                warn(format_args!(
                    "an enclave cannot share a mapping of {name}, so that fails with ENODEV; --backend process can"
                ));
            }
            return Err(Errno::ENODEV);
        }
    }
    check_mappable(file)?;
    if offset > i64::MAX as usize {
        return Err(Errno::EOVERFLOW);
    }
    let (access, anonymous) = (PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS);
    let start = sys::memory::mmap(start, len, access, anonymous, -1, 0)?;
    let fill = || {
        let (room, mut done) = (len.next_multiple_of(PAGE), 0);
        while done < room {
            match file.read(
                &Buffers::one(start + done, room - done)?,
                (offset + done) as u64,
            )? {
                0 => break,
                count => done += count,
            }
        }
        memory::mark_as_file(start, len)?;
        memory::protect(start, len, protection & (access | PROT_EXEC))
    };
    fill().inspect_err(|_| _ = sys::memory::munmap(start, len))?;
    Ok(start)
}
