//! Where reading a terminal is more than waiting until it is ready.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr, tcgetpgrp, tcgetsid};

use super::Call;
use crate::fault::{Result, fail};
use crate::sys;

/// A job that has been put in the background this often is taken to be one that cannot stop.
const STOPS: usize = 100;

impl Call<'_> {
    /// Stops a job that reads its terminal from the background, until it is in the foreground.
    /// The kernel would do so, but the delegate blocks the signal.
    pub(super) fn await_foreground(&self, terminal: impl AsFd) -> Result<()> {
        // A pseudo-terminal's master answers for a session that is not ours.
        if tcgetsid(&terminal).map(|session| session.as_raw_nonzero().get()) != sys::session_of(0) {
            return Ok(());
        }
        for _ in 0..STOPS {
            let group = tcgetpgrp(&terminal).map(|group| group.as_raw_nonzero().get());
            if group.is_err() || group == sys::group_of(0) {
                return Ok(());
            }
            self.process.stop(libc::SIGTTIN);
        }
        fail(Errno::IO)
    }
}

/// Whether a read ends by itself when no input comes, which `poll` does not tell.
pub fn times_out(terminal: impl AsFd) -> bool {
    tcgetattr(terminal).is_ok_and(|modes| {
        !modes.local_modes.contains(LocalModes::ICANON)
            && modes.special_codes[SpecialCodeIndex::VMIN] == 0
    })
}
