//! Terminals: job control, and where reading one is more than waiting until it is ready.

use std::os::fd::AsFd;

use limen_protocol::reply::Description;
use limen_protocol::request;
use rustix::io::Errno;
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr, tcgetpgrp, tcgetsid};

use rustix::fs::{Mode, OFlags};

use super::Call;
use crate::fault::{Result, fail};
use crate::rpc::{self, Method};
use crate::sys::{self, word};
use limen_policy::fs::file::{Access, FileRef, Meta, Storage};
use limen_policy::fs::terminals;
use limen_policy::view::walk::Found;

/// A job that has been put in the background this often is taken to be one that cannot stop.
const STOPS: usize = 100;

impl Call<'_> {
    pub(super) fn has_own_session(&self) -> bool {
        sys::session_of(0) != Ok(self.view().ids.session)
    }

    /// Whether the handle is an end of a pseudo-terminal that the program made.
    fn is_own_terminal(&self) -> Result<bool> {
        let handle = self.handle()?;
        let meta =
            terminals::peer_of(handle).map_or_else(|_| Meta::of(handle), |peer| Ok(peer.1))?;
        let is_tty =
            handle.file.node.is_some() && handle.file.node == self.view().policy.terminals[0];
        let controls =
            || tcgetsid(handle).map(|it| it.as_raw_nonzero().get()) == sys::session_of(0);
        Ok(terminals::is_own(&meta) || (is_tty && self.has_own_session() && controls()))
    }

    /// Checks a request that changes a terminal, and puts the host's ids in its data.
    pub(super) fn check_change(&self, request: u64, data: &mut [u8]) -> Result<()> {
        let handle = self.handle()?;
        if !handle.is_terminal {
            return fail(Errno::NOTTY);
        }
        self.view().need(&handle.file, Access::Device)?;
        match (request, data.first_chunk_mut()) {
            // These would signal others, or take a terminal from them.
            (libc::TIOCSWINSZ | libc::TIOCSCTTY | libc::TIOCPKT | libc::TIOCSPTLCK, _)
                if !self.is_own_terminal()? =>
            {
                fail(Errno::NOTTY)
            }
            (libc::TIOCSPGRP, Some(group)) => {
                let new = self.view().ids.real_group(i32::from_ne_bytes(*group));
                *group = new.to_ne_bytes();
                if !self.has_own_session() {
                    let present = tcgetpgrp(handle)?.as_raw_nonzero().get();
                    rpc::call(Method::Foreground, &[word(present), word(new)])?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn open_peer(
        &self,
        request::OpenPeer { new, flags }: request::OpenPeer,
    ) -> Result<Description> {
        let master = Some(self.handle()?).filter(|it| it.is_terminal);
        let (peer, meta) = terminals::peer_of(master.ok_or(Errno::NOTTY)?)?;
        if !terminals::is_own(&meta) {
            return fail(Errno::NOTTY);
        }
        let found = Found::new(FileRef::new(peer, Access::Device, Storage::Local), meta);
        let flags = OFlags::from_bits_retain(flags);
        self.install(new, self.open_found(found, flags, Mode::empty())?)
    }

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
