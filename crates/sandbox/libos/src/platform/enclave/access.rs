//! Reaching the program's memory. An address is checked against the page map and not by a fault,
//! so the host cannot cause `EFAULT`, and no pointer of the program's leads outside the enclave.

use alloc::vec::Vec;

use limen_protocol::bytes::Bytes;
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::memory::protection;
use super::terms::config;
use crate::{Errno, PAGE, Result, user};

const ANY: u32 = PROT_READ | PROT_WRITE | PROT_EXEC;

#[inline]
fn check(start: usize, len: usize, needed: u32) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    let last = start.checked_add(len - 1).ok_or(Errno::EFAULT)?;
    // The library OS passes its own statics too.
    let is_own = start as u64 >= config().terms && (last as u64) < config().size;
    let allows = |page| protection(page * PAGE).is_some_and(|it| it & needed != 0);
    (is_own || (start / PAGE..=last / PAGE).all(allows))
        .then_some(())
        .ok_or(Errno::EFAULT)
}

#[inline]
pub fn check_copy(to: usize, from: usize, len: usize) -> Result<()> {
    check(from, len, ANY)?;
    check(to, len, PROT_WRITE)
}

/// Fills shared bytes from the program's memory.
#[inline]
pub fn share(from: usize, to: Bytes<'_>) -> Result<()> {
    check(from, to.len(), ANY)?;
    if !to.is_empty() {
        // SAFETY: the range is readable. If the program changes it meanwhile, any bytes will do.
        to.write(0, unsafe {
            core::slice::from_raw_parts(from as *const u8, to.len())
        });
    }
    Ok(())
}

/// Gives the program shared bytes whose every value is as good as another.
#[inline]
pub fn deliver(from: Bytes<'_>, to: usize) -> Result<()> {
    check(to, from.len(), PROT_WRITE)?;
    if !from.is_empty() {
        // SAFETY: the range is writable, and is only written.
        from.read(0, unsafe {
            core::slice::from_raw_parts_mut(to as *mut u8, from.len())
        });
    }
    Ok(())
}

/// Widens a short change of code to eight bytes in the same pages, which one instruction stores.
/// The host could otherwise stop us halfway, and run another thread through the torn jump.
pub fn as_one_store(address: usize, bytes: &[u8]) -> Result<(usize, Vec<u8>)> {
    let Some(spare @ 1..) = 8usize.checked_sub(bytes.len()) else {
        return Ok((address, bytes.to_vec()));
    };
    let is_at_end = (address + bytes.len() - 1) % PAGE + spare >= PAGE;
    let before = if is_at_end { spare } else { 0 };
    let mut word = user::read_all(address - before, 8)?;
    word[before..][..bytes.len()].copy_from_slice(bytes);
    Ok((address - before, word))
}
