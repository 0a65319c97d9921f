//! Locking all memory, and sealing a part of it.

use core::ops::Range;

use linux_raw_sys::general::*;

use super::limits;
use crate::lock::Locked;
use crate::space::{self, Ranges};
use crate::{Errno, PAGE, Result, platform};

/// With `MCL_FUTURE`: the flags of `mlock2` for each new mapping.
static FUTURE: Locked<Option<u32>> = Locked::new(None);
/// The program could write to this, so a seal guards against its mistakes and not against itself.
static SEALED: Locked<Ranges> = Locked::new(Ranges::new());

pub fn after_fork() {
    FUTURE.take();
}

pub fn after_exec() {
    FUTURE.take();
    SEALED.take();
}

/// Unlike `mlock`, it succeeds where pages cannot be filled, such as those without access.
fn lock(range: &Range<usize>, flags: u32) -> Result {
    platform::pin(range.start, range.len(), MLOCK_ONFAULT)?;
    let _ = platform::pin(range.start, range.len(), flags);
    Ok(0)
}

/// Locks a new mapping, if `mlockall` has asked for that.
#[inline]
pub fn lock_new(start: usize, len: usize) -> Result<()> {
    let flags = *FUTURE.borrow();
    if flags.is_some_and(|flags| lock(&(start..start + len), flags).is_err()) {
        let _ = space::unmap(start, len);
        return Err(Errno::EAGAIN);
    }
    Ok(())
}

pub fn mlockall(flags: u32, stack_pointer: usize) -> Result {
    let known = MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT;
    if flags & !known != 0 || flags & !MCL_ONFAULT == 0 {
        return Err(Errno::EINVAL);
    }
    if limits::soft(RLIMIT_MEMLOCK) == 0 {
        return Err(Errno::EPERM);
    }
    let how = if flags & MCL_ONFAULT != 0 {
        MLOCK_ONFAULT
    } else {
        0
    };
    if flags & MCL_CURRENT != 0 {
        let ranges = space::in_use(stack_pointer);
        if ranges.iter().map(Range::len).sum::<usize>() as u64 > limits::soft(RLIMIT_MEMLOCK) {
            return Err(Errno::ENOMEM);
        }
        ranges.iter().try_for_each(|it| lock(it, how).map(drop))?;
    }
    FUTURE.replace((flags & MCL_FUTURE != 0).then_some(how));
    Ok(0)
}

pub fn munlockall() -> Result {
    FUTURE.take();
    for range in space::mapped() {
        let _ = platform::unpin(range.start, range.len());
    }
    Ok(0)
}

pub fn mseal(start: usize, len: usize, flags: usize) -> Result {
    let end = len.checked_next_multiple_of(PAGE);
    let end = end.and_then(|len| start.checked_add(len));
    let range = start
        ..end
            .filter(|_| flags == 0 && start % PAGE == 0)
            .ok_or(Errno::EINVAL)?;
    if range.is_empty() {
        return Ok(0);
    }
    let holds = |it: &Range<usize>| it.start <= range.start && range.end <= it.end;
    if !space::mapped().iter().any(holds) {
        return Err(Errno::ENOMEM);
    }
    SEALED.borrow_mut().set(range, true);
    Ok(0)
}

/// Fails if a part of the range is sealed.
#[inline]
pub fn check_unsealed(start: usize, len: usize) -> Result<()> {
    let is_sealed = SEALED.borrow().meets(start..start.saturating_add(len));
    if is_sealed { Err(Errno::EPERM) } else { Ok(()) }
}

/// Advice that discards pages would change sealed memory that cannot be written.
pub fn check_advice(start: usize, len: usize, advice: u32) -> Result<()> {
    let discards = matches!(
        advice,
        MADV_DONTNEED | MADV_FREE | MADV_REMOVE | MADV_DONTFORK | MADV_WIPEONFORK
    );
    if !discards || check_unsealed(start, len).is_ok() {
        return Ok(());
    }
    let is_writable = |page: usize| crate::user::update(page, |word| word).is_ok();
    let mut pages = (start & !(PAGE - 1)..start.saturating_add(len)).step_by(PAGE);
    let may = pages.all(|page| check_unsealed(page, PAGE).is_ok() || is_writable(page));
    may.then_some(()).ok_or(Errno::EPERM)
}
