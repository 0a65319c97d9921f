//! Saying that a program has asked for more addresses than the enclave has.
//!
//! Runtimes try a large reservation first, and often make do with a smaller one. A message at each
//! refusal would read as a failure where there is none, so there is one line at the end.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use limen_protocol::image::set_exit_message;
use linux_raw_sys::general::MAP_NORESERVE;

use super::terms::config;
use crate::platform::region;
use crate::runtime::OWN_FAILURE;

/// What glibc reserves for a thread's own heap. Without that it makes do with plain mappings.
const GLIBC_ARENAS: [usize; 2] = [64 << 20, 128 << 20];
/// More than a message about the signal that has killed the program.
const MAX_SAID: usize = 128;

/// The largest reservation that was refused.
static LARGEST: AtomicUsize = AtomicUsize::new(0);
/// No reservation has succeeded since the last refusal.
static IS_UNMET: AtomicBool = AtomicBool::new(false);

/// Notes how the search for room has gone, for a mapping that the program cannot access.
pub fn note(len: usize, flags: u32, has_room: bool) {
    if has_room {
        IS_UNMET.store(false, Relaxed);
    } else if flags & MAP_NORESERVE == 0 || !GLIBC_ARENAS.contains(&len) {
        LARGEST.fetch_max(len, Relaxed);
        IS_UNMET.store(true, Relaxed);
    }
}

/// Adds to the run's last words, unless the program has made do. It needs no lock and no memory.
pub fn explain_exit(status: i32) {
    let wanted = LARGEST.load(Relaxed).div_ceil(1 << 20);
    if wanted == 0 || status == OWN_FAILURE || (status == 0 && !IS_UNMET.load(Relaxed)) {
        return;
    }
    // The host could have changed these words, but they only go back to it.
    let mut said = [0; MAX_SAID];
    region().exit_message().read(0, &mut said);
    let said = said.split(|&byte| byte == 0).next().unwrap_or_default();
    let said = core::str::from_utf8(said).unwrap_or_default();
    let (joint, size) = (if said.is_empty() { "" } else { "; " }, config().size >> 20);
    set_exit_message(
        region(),
        format_args!(
            "{said}{joint}the program could not reserve {wanted} MiB of addresses, which must fit in the \
             enclave's {size} MiB; if it needs them, raise --enclave-size (enclave.size in a manifest)"
        ),
    );
}
