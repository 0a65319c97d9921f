//! What follows from an enclave's having no way to the host's kernel: it has one process, its
//! delegate from the start, and no local file. Its runner takes the host's signals.

use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::layout::Setting;
use limen_protocol::request;
use linux_raw_sys::general::SIGSTOP;
use syscalls::Sysno;

use super::{Futex, region};
use crate::direct::fd::{Fd, Local};
use crate::platform::Forked;
use crate::task::signal::Info;
use crate::{Errno, Result, link};

pub const CALLS_HOST: bool = false;

/// # Safety
/// It touches nothing.
pub unsafe fn host_call<const N: usize>(number: Sysno, _: [usize; N]) -> Result {
    Err(if number == Sysno::waitid {
        Errno::ECHILD
    } else {
        Errno::EPERM
    })
}

pub use {host_call as host_call_briefly, host_call as host_wait};

pub fn fork(_channel: Option<Fd>) -> Result<Forked> {
    Err(Errno::ENOSYS)
}

pub fn is_connected() -> bool {
    true
}

pub fn connect(_channel: Option<Fd>) -> Result<()> {
    Ok(())
}

pub fn take_child_channel() -> Result<Fd> {
    Err(Errno::ENOSYS)
}

pub fn take_passed(_handle: u32) -> Result<Option<Local>> {
    Ok(None)
}

pub fn lend(_slot: u32, _files: &[(u32, usize)]) -> Result<()> {
    Ok(())
}

pub fn poller() -> usize {
    usize::MAX
}

pub fn wake_sleeper() {
    super::wake(Futex::Shared(region().libos_wakeup().0));
}

pub fn has_signals() -> bool {
    false
}

pub fn take_signals(_each: impl FnMut(Info)) {}

pub fn ignore_signal(_signal: u32, _is_ignored: bool) {}

pub fn reap_automatically(_is_on: bool) {}

/// The runner catches all other signals.
pub fn stop(_signal: u32) {
    let _ = link::call(request::Stop {
        signal: SIGSTOP as i32,
    });
}

/// The delegate tells the keeper of the signal.
pub fn die(signal: u32) -> ! {
    region()
        .setting(Setting::Fatal)
        .store(signal.into(), Relaxed);
    super::exit(128 + signal as i32)
}
