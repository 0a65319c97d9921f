//! A volume's file on the host. Each request is waited for, and none is buffered.

use alloc::rc::Rc;

use limen_protocol::layout::BUFFER;
use limen_protocol::request;
use limen_volume::Host;
use linux_raw_sys::general::{CLOCK_REALTIME, SEEK_END};

use crate::files::file::File;
use crate::link::Slot;
use crate::task::time;
use crate::{Errno, Result, cpu};

pub struct VolumeFile {
    pub file: Rc<File>,
    /// It ends with the run, so it needs no sync.
    pub is_temporary: bool,
}

pub fn random() -> [u8; 32] {
    let words = [(); 4].map(|()| cpu::random().to_ne_bytes());
    core::array::from_fn(|at| words.as_flattened()[at])
}

pub fn now() -> i64 {
    time::read(CLOCK_REALTIME as i32).unwrap_or(0) as i64
}

/// Fills `to` from a file of the host's, or as much of it as lies before the end.
pub fn read(file: &File, offset: u64, to: &mut [u8]) -> Result {
    let (mut slot, mut done) = (Slot::take(), 0);
    while done < to.len() {
        let (len, offset) = (BUFFER.min(to.len() - done), offset + done as u64);
        let count = file.transfer(&mut slot, request::Read { len, offset })?;
        if count == 0 {
            break;
        }
        slot.bytes(0, count).read(0, &mut to[done..done + count]);
        done += count;
    }
    Ok(done)
}

impl Host for VolumeFile {
    fn read(&mut self, offset: u64, to: &mut [u8]) -> Result {
        read(&self.file, offset, to)
    }

    fn write(&mut self, mut offset: u64, mut from: &[u8]) -> Result<()> {
        let mut slot = Slot::take();
        while !from.is_empty() {
            let len = BUFFER.min(from.len());
            slot.put(0, &from[..len]);
            match (self.file).transfer(&mut slot, request::Write { len, offset })? {
                0 => return Err(Errno::EIO),
                count => (offset, from) = (offset + count as u64, &from[count..]),
            }
        }
        Ok(())
    }

    fn size(&mut self) -> Result<u64> {
        let (offset, whence) = (0, SEEK_END);
        Ok(self.file.call(request::Seek { offset, whence })? as u64)
    }

    fn grow(&mut self, offset: u64, len: u64) -> Result<()> {
        let mode = 0;
        match self.file.call(request::Fallocate { mode, offset, len }) {
            Err(Errno::EOPNOTSUPP) => self.shrink(offset + len),
            result => result,
        }
    }

    fn shrink(&mut self, len: u64) -> Result<()> {
        self.file.call(request::Truncate { len })
    }

    fn sync(&mut self) -> Result<()> {
        if self.is_temporary {
            return Ok(());
        }
        self.file.call(request::Fsync { data_only: true })
    }

    fn random(&mut self) -> [u8; 32] {
        random()
    }

    fn now(&mut self) -> i64 {
        now()
    }
}
