//! Calls about the process and the machine.

use limen_protocol::call::NO_HANDLE;
use limen_protocol::request;
use linux_raw_sys::general::*;

use crate::kernel::BOOT;
use crate::link::{self, Slot};
use crate::task::thread::Thread;
use crate::{Errno, Result, cpu, user};

/// The most random bytes for one call, which holds the lock throughout.
const MAX_RANDOM: usize = 1 << 25;
const SYSINFO_SIZE: usize = 112;

#[inline]
pub fn pid() -> i32 {
    link::pid() as i32
}

#[inline]
pub fn getpid() -> Result {
    Ok(pid() as usize)
}

pub fn set_name(thread: &Thread, name: &[u8]) {
    let mut padded = [0; 16];
    padded
        .iter_mut()
        .zip(name)
        .take(15)
        .for_each(|(to, from)| *to = *from);
    thread.name.set(padded);
}

pub fn uname(to: usize) -> Result {
    user::write(to, super::prctl::disguise(BOOT.uname)).map(|()| 0)
}

pub fn sysinfo(to: usize) -> Result {
    let mut slot = Slot::take();
    slot.call(NO_HANDLE, request::Sysinfo {})?;
    user::deliver(slot.bytes(0, SYSINFO_SIZE), to).map(|()| 0)
}

pub fn getrandom(to: usize, len: usize, flags: u32) -> Result {
    let both = GRND_RANDOM | GRND_INSECURE;
    if flags & !(GRND_NONBLOCK | both) != 0 || flags & both == both {
        return Err(Errno::EINVAL);
    }
    let len = len.min(MAX_RANDOM);
    crate::files::input::gather(len, |done| {
        let bytes = &cpu::random().to_ne_bytes()[..(len - done).min(8)];
        user::write_all(to.wrapping_add(done), bytes).map(|()| (bytes.len(), true))
    })
}
