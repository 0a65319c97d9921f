//! The program's memory. A bad address is `EFAULT`: the platform resumes a
//! fault in the copy at `limen_access_end`, which returns 0. An enclave, whose
//! host can cause faults, checks the addresses first instead.

use alloc::borrow::Cow;
use alloc::vec::Vec;
use core::mem::MaybeUninit;

use limen_protocol::bytes::Bytes;
use limen_protocol::call::PATH_MAX;

pub use crate::platform::{deliver, share};
use crate::{Errno, PAGE, Result, platform};

unsafe extern "C" {
    fn limen_copy(to: usize, from: usize, len: usize) -> usize;
    fn limen_exchange(word: usize, expected: u32, new: u32) -> u64;
}

/// Linux's limit on the bytes of one read or write.
const MAX_TRANSFER: usize = 0x7fff_f000;
const MAX_PARTS: usize = 1024;

/// A type without padding, for which any bits are a value.
///
/// # Safety
/// It must be one.
pub unsafe trait Plain: Sized {}

macro_rules! plain {
    ($($type:ty),+) => {
        // SAFETY: these are integers.
        $(unsafe impl Plain for $type {})+
    };
}
plain!(u8, u16, u32, i32, u64, i64, usize);
// SAFETY: arrays add no padding.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline]
pub fn copy(to: usize, from: usize, len: usize) -> Result<()> {
    platform::check_copy(to, from, len)?;
    // SAFETY: a fault is caught. The program could aim at the library OS's own
    // memory, but it can write there anyway: the two are one protection domain.
    if len == 0 || unsafe { limen_copy(to, from, len) } != 0 {
        Ok(())
    } else {
        Err(Errno::EFAULT)
    }
}

#[inline]
pub fn read<T: Plain>(from: usize) -> Result<T> {
    let mut value = MaybeUninit::<T>::uninit();
    copy(value.as_mut_ptr() as usize, from, size_of::<T>())?;
    // SAFETY: the copy filled it, and `T` is plain.
    Ok(unsafe { value.assume_init() })
}

#[inline]
pub fn write<T: Plain>(to: usize, value: T) -> Result<()> {
    write_all(to, &[value])
}

/// Reads unless the address is NULL.
pub fn read_optional<T: Plain>(from: usize) -> Result<Option<T>> {
    (from != 0).then(|| read(from)).transpose()
}

/// Writes unless the address is NULL.
pub fn write_optional<T: Plain>(to: usize, value: T) -> Result<()> {
    if to == 0 { Ok(()) } else { write(to, value) }
}

pub fn read_into<T: Plain>(from: usize, to: &mut [T]) -> Result<()> {
    copy(to.as_mut_ptr() as usize, from, size_of_val(to))
}

/// Reads `count` values. The caller bounds it.
pub fn read_all<T: Plain + Default + Clone>(from: usize, count: usize) -> Result<Vec<T>> {
    let mut values = alloc::vec![T::default(); count];
    read_into(from, &mut values)?;
    Ok(values)
}

#[inline]
pub fn write_all<T: Plain>(to: usize, values: &[T]) -> Result<()> {
    copy(to, values.as_ptr() as usize, size_of_val(values))
}

/// Replaces an aligned word with what `change` makes of it, atomically, and gives the old value.
pub fn update(word: usize, change: impl Fn(u32) -> u32) -> Result<u32> {
    platform::check_copy(word, word, 4)?;
    let mut old = read(word)?;
    loop {
        // SAFETY: a fault is caught or was ruled out by `check_copy`, as in `copy`.
        match unsafe { limen_exchange(word, old, change(old)) } {
            0 => return Err(Errno::EFAULT),
            seen if seen as u32 == old => return Ok(old),
            seen => old = seen as u32,
        }
    }
}

/// Reads up to a NUL, but at most `limit` bytes.
pub fn string(from: usize, limit: usize) -> Result<Vec<u8>> {
    let (mut text, mut chunk) = (Vec::new(), [0u8; 128]);
    while text.len() < limit {
        let at = from.wrapping_add(text.len());
        // The page after the NUL may be missing.
        let len = chunk.len().min(PAGE - at % PAGE).min(limit - text.len());
        read_into(at, &mut chunk[..len])?;
        let end = chunk[..len].iter().position(|&byte| byte == 0);
        text.extend_from_slice(&chunk[..end.unwrap_or(len)]);
        if end.is_some() {
            break;
        }
    }
    Ok(text)
}

pub fn path(from: usize) -> Result<Vec<u8>> {
    Some(string(from, PATH_MAX)?)
        .filter(|path| path.len() < PATH_MAX)
        .ok_or(Errno::ENAMETOOLONG)
}

/// The memory of one read or write, as if it were in one piece.
pub struct Buffers {
    first: [usize; 2],
    rest: Vec<[usize; 2]>,
    len: usize,
}

impl Buffers {
    #[inline]
    pub fn one(start: usize, len: usize) -> Result<Self> {
        if (len as isize) < 0 {
            return Err(Errno::EFAULT);
        }
        Ok(Self {
            first: [start, len],
            rest: Vec::new(),
            len: len.min(MAX_TRANSFER),
        })
    }

    /// From an array of `struct iovec`.
    pub fn many(array: usize, count: usize) -> Result<Self> {
        if count > MAX_PARTS {
            return Err(Errno::EINVAL);
        }
        let (rest, mut len) = (read_all::<[usize; 2]>(array, count)?, 0);
        for &[_, size] in &rest {
            if (size as isize) < 0 {
                return Err(Errno::EINVAL);
            }
            len = (len + size).min(MAX_TRANSFER);
        }
        let first = [0, 0];
        Ok(Self { first, rest, len })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Its `struct iovec`s from offset `skip` on.
    #[inline]
    pub fn parts(&self, mut skip: usize) -> Cow<'_, [[usize; 2]]> {
        let all = if self.rest.is_empty() {
            core::slice::from_ref(&self.first)
        } else {
            &self.rest
        };
        if skip == 0 {
            return all.into();
        }
        let rest = |&[start, len]: &[usize; 2]| {
            let skipped = skip.min(len);
            skip -= skipped;
            [start.wrapping_add(skipped), len - skipped]
        };
        all.iter().map(rest).collect()
    }

    /// Its first `len` bytes, which it must have.
    pub fn first_bytes(&self, len: usize) -> Self {
        let mut left = len;
        let mut cut = |[start, size]: [usize; 2]| {
            let kept = size.min(left);
            left -= kept;
            [start, kept]
        };
        let first = cut(self.first);
        let rest = self.rest.iter().copied().map(cut).collect();
        Self { first, rest, len }
    }

    /// Pairs the pieces from offset `skip` on with the parts of `shared` that match them.
    #[inline]
    fn zip(
        &self,
        mut skip: usize,
        mut shared: Bytes<'_>,
        each: impl Fn(usize, Bytes<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.rest.is_empty() {
            return each(self.first[0].wrapping_add(skip), shared);
        }
        for &[start, len] in &self.rest {
            let skipped = skip.min(len);
            let len = (len - skipped).min(shared.len());
            each(start.wrapping_add(skipped), shared.slice(0..len))?;
            (skip, shared) = (skip - skipped, shared.slice(len..shared.len()));
        }
        Ok(())
    }

    /// Fills `to` from offset `at` on.
    #[inline]
    pub fn share(&self, at: usize, to: Bytes<'_>) -> Result<()> {
        self.zip(at, to, share)
    }

    /// Stores `from` at offset `at`.
    #[inline]
    pub fn deliver(&self, from: Bytes<'_>, at: usize) -> Result<()> {
        self.zip(at, from, |to, from| deliver(from, to))
    }

    /// Stores our own bytes at offset `at`.
    pub fn store(&self, mut from: &[u8], mut at: usize) -> Result<()> {
        for &[start, len] in core::iter::once(&self.first).chain(&self.rest) {
            let skipped = at.min(len);
            let (part, rest) = from.split_at((len - skipped).min(from.len()));
            write_all(start.wrapping_add(skipped), part)?;
            (at, from) = (at - skipped, rest);
        }
        Ok(())
    }

    /// Fills our own bytes from offset `at` on.
    pub fn load(&self, mut at: usize, mut to: &mut [u8]) -> Result<()> {
        for &[start, len] in core::iter::once(&self.first).chain(&self.rest) {
            let skipped = at.min(len);
            let (part, rest) = to.split_at_mut((len - skipped).min(to.len()));
            read_into(start.wrapping_add(skipped), part)?;
            (at, to) = (at - skipped, rest);
        }
        Ok(())
    }

    /// Fails if not even the first byte can be stored, before input is taken for it.
    pub fn probe(&self) -> Result<()> {
        let mut parts = core::iter::once(&self.first).chain(&self.rest);
        match parts.find(|[_, len]| *len > 0) {
            Some(&[start, _]) => write(start, read::<u8>(start)?),
            None => Ok(()),
        }
    }
}
