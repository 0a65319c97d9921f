//! What was measured with the image, and so is the signer's word and not the host's.

use limen_protocol::enclave::{Config, PAGE, Term};
use limen_protocol::layout::Setting;

use crate::runtime::fatal;
use crate::sys;
use crate::task::signal::{bit, can_end_program};

unsafe extern "C" {
    safe static __ehdr_start: u8;
}

#[inline]
pub fn config() -> &'static Config {
    let address = (&raw const __ehdr_start).addr() - PAGE;
    // SAFETY: the builder puts it there, read-only, and each entry checks the address.
    unsafe { &*core::ptr::with_exposed_provenance(address) }
}

/// The records of one kind.
pub fn find(kind: Term) -> impl Iterator<Item = &'static [u8]> {
    let (start, len) = (config().terms as *const u8, config().terms_len as usize);
    // SAFETY: as in `config`.
    kind.find(unsafe { core::slice::from_raw_parts(start, len) })
}

/// Whether the signer has allowed [`Config::ARGUMENTS`] or the like.
#[inline]
pub fn allow(weakness: u64) -> bool {
    config().insecure & weakness != 0
}

#[inline]
pub fn is_debug() -> bool {
    allow(Config::DEBUG)
}

/// What is left of one of the host's settings.
pub fn vet(setting: Setting, value: u64) -> u64 {
    match setting {
        Setting::Vprocs => value.min(config().threads),
        // A trace shows the program's data.
        Setting::Trace if !is_debug() => 0,
        // Or the host could silence the signals that the program sends itself.
        Setting::Ignored | Setting::Blocked => value & config().signals,
        _ => value,
    }
}

/// Whether the signed terms let the host send this signal. If not, no handler runs and no call
/// is interrupted. But a signal that would end the run still does, as the host can do that anyway.
pub fn admits_signal(signal: u32) -> bool {
    let is_listed = config().signals & bit(signal) != 0;
    if !is_listed && can_end_program(signal) {
        let name = sys::trace::signal_name(signal);
        fatal(
            128 + signal as i32,
            format_args!("{name} ends the run, since enclave.signals does not list it"),
        );
    }
    is_listed
}
