//! Turning consecutive records for one file into few writes.

use std::ops::Range;

use limen_protocol::bytes::Bytes;
use limen_protocol::size;
use rustix::io::{Errno, Result};

use super::handle::Handle;
use crate::sys::{self, fd, input};

/// A record below this size is cheaper to copy than to pass as a vector of its own.
pub const SMALL: usize = 2048;
/// Write once this much is gathered, so that the program gets its room back.
const ENOUGH: usize = 256 << 10;
/// Linux's `UIO_MAXIOV`.
const MAX_PARTS: usize = 1024;

enum Part {
    InLog(Range<usize>),
    Copied(Range<usize>),
}

#[derive(Default)]
pub struct Gather {
    parts: Vec<Part>,
    copies: Vec<u8>,
    len: usize,
}

impl Gather {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len >= ENOUGH || self.parts.len() == MAX_PARTS
    }

    #[inline]
    pub fn add(&mut self, log: Bytes, record: Range<usize>) {
        self.len += record.len();
        if record.len() >= SMALL {
            return self.parts.push(Part::InLog(record));
        }
        let (start, end) = (self.copies.len(), self.copies.len() + record.len());
        self.copies.resize(end, 0);
        log.read(record.start, &mut self.copies[start..]);
        match self.parts.last_mut() {
            Some(Part::Copied(last)) => last.end = end,
            _ => self.parts.push(Part::Copied(start..end)),
        }
    }

    /// Writes all that is gathered.
    pub fn write(&mut self, log: Bytes, file: &Handle) -> Result<()> {
        let vector = |part: Part| match part {
            Part::InLog(range) => sys::iovec(log.slice(range)),
            Part::Copied(range) => libc::iovec {
                iov_len: range.len(),
                iov_base: self.copies[range].as_ptr().cast_mut().cast(),
            },
        };
        let mut vectors: Vec<_> = self.parts.drain(..).map(vector).collect();
        // SAFETY: each vector lies in the log or in `copies`.
        let result = unsafe { write_all(file, &mut vectors) };
        self.copies.clear();
        self.len = 0;
        result
    }
}

/// # Safety
/// The vectors must be readable.
unsafe fn write_all(file: &Handle, mut vectors: &mut [libc::iovec]) -> Result<()> {
    while !vectors.is_empty() {
        let args = [fd(file), input(vectors), vectors.len() as u64];
        // SAFETY: by the contract the vectors are readable, and below they are only shortened.
        let mut written = match unsafe { sys::call(libc::SYS_writev, args) } {
            Ok(0) => return Err(Errno::IO),
            Err(Errno::INTR) => continue,
            result => size(result?),
        };
        while vectors
            .first()
            .is_some_and(|first| first.iov_len <= written)
        {
            written -= vectors[0].iov_len;
            vectors = &mut vectors[1..];
        }
        if let Some(first) = vectors.first_mut() {
            first.iov_base = first.iov_base.wrapping_byte_add(written);
            first.iov_len -= written;
        }
    }
    Ok(())
}
