//! Reading little-endian fields.

use crate::{Error, Result};

/// What is left of a record.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn slice(&mut self, len: usize) -> Result<&'a [u8]> {
        let parts = self.0.split_at_checked(len);
        let first;
        (first, self.0) = parts.ok_or(Error::Damaged("a record is cut short"))?;
        Ok(first)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.slice(N)?);
        Ok(array)
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn i64(&mut self) -> Result<i64> {
        self.array().map(i64::from_le_bytes)
    }
}

/// A number as a length or an index, which on x86-64 loses nothing.
#[expect(clippy::cast_possible_truncation, reason = "usize has 64 bits")]
pub const fn index(number: u64) -> usize {
    const { assert!(usize::BITS == 64) };
    number as usize
}
