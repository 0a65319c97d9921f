//! IPC objects are shared by the run's processes, so the delegate passes each call to the keeper.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use limen_ipc::Call;
use limen_protocol::Corrupt;
use limen_protocol::call::NO_HANDLE;
use limen_protocol::request::{self, OtherHandle};
use linux_raw_sys::general::{MAP_FIXED, O_NONBLOCK};

use crate::files::file::{self, File, Handle};
use crate::link::{self, Slot};
use crate::sys::memory::{map_file, munmap};
use crate::sys::sysv::{self, Attachment};
use crate::task::timer::NEVER;
use crate::{PAGE, Result};

/// Puts a call in a slot, and gives its size.
fn put(slot: &Slot, call: Call, data: &[u8]) -> usize {
    slot.put(0, call.encode().as_flattened());
    slot.put(Call::SIZE, data);
    Call::SIZE + data.len()
}

/// Takes an answer's result and data out of a slot.
fn answer(slot: &Slot, len: usize) -> (usize, Vec<u8>) {
    let bytes = slot.get(len);
    let (what, value) = ("the size of an IPC call's answer", len as u64);
    let (result, data) = link::checked(bytes.split_first_chunk().ok_or(Corrupt { what, value }));
    (usize::from_ne_bytes(*result), data.into())
}

/// Makes a call that gives no descriptor. Past the deadline, it fails with `ETIMEDOUT`.
pub fn call(
    call: Call,
    data: &[u8],
    files: &[&Rc<File>],
    deadline: u64,
) -> Result<(usize, Vec<u8>)> {
    let handle = |index: usize| files.get(index).map_or(NO_HANDLE, |file| file.handle);
    let mut slot = Slot::take().interruptible(true);
    let (len, socket) = (put(&slot, call, data), OtherHandle(handle(1)));
    let len = slot.call(
        handle(0),
        request::Ipc {
            len,
            socket,
            deadline,
        },
    )?;
    Ok(answer(&slot, len))
}

fn open(call: Call, data: &[u8], flags: u32) -> Result<(usize, Rc<File>)> {
    let (handle, mut slot) = (Handle::take()?, Slot::take());
    let (len, new) = (put(&slot, call, data), handle.as_new());
    let opened = slot.call(NO_HANDLE, request::IpcOpen { len, new })?;
    Ok((
        answer(&slot, opened.len).0,
        File::new(handle, opened.description, flags),
    ))
}

/// `mq_open`.
pub fn open_queue(call: Call, name: &[u8], flags: u32) -> Result<Rc<File>> {
    Ok(open(call, name, flags & O_NONBLOCK)?.1)
}

/// Maps a segment as `mmap` would with these arguments.
pub fn attach(
    id: i32,
    access: u32,
    start: usize,
    protection: u32,
    flags: u32,
) -> Result<Range<usize>> {
    let (size, segment) = open(Call::ShmAttach { id, access }, &[], 0)?;
    if flags & MAP_FIXED != 0 {
        sysv::before_unmap(start, size);
    }
    let mapped = map_file(start, size, protection, flags, &segment, 0);
    let _ = file::close(segment);
    mapped.map(|start| start..start + size.next_multiple_of(PAGE))
}

/// Unmaps what is left of a segment.
pub fn detach(attachment: Attachment) {
    for part in attachment.parts {
        let _ = munmap(part.start, part.len());
    }
    let _ = call(Call::ShmDetach { id: attachment.id }, &[], &[], NEVER);
}
