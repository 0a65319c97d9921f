//! Terminals: job control, and where reading one is more than waiting until it is ready.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use limen_policy::fs::file::{Access, FileRef, Meta, Storage};
use limen_policy::fs::terminals;
use limen_policy::fs::tree::ROOT;
use limen_policy::ids::Status;
use limen_policy::view::walk::{Found, Last};
use limen_protocol::reply::Description;
use limen_protocol::request;
use rustix::fs::{Mode, OFlags, major, minor};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};

use super::Call;
use super::open::opened;
use crate::delegate::handle::Handle;
use crate::fault::{Result, fail};
use crate::rpc::{self, Method};
use crate::sys::{self, fd, output, word};
use crate::zygote::service;

/// A job that has been put in the background this often is taken to be one that cannot stop.
const STOPS: usize = 100;
/// The first major number of pseudo-terminals, and how many each has.
const PTS_MAJOR: u32 = 136;
const PTS_PER_MAJOR: u32 = 256;

impl Call<'_> {
    pub(super) fn status(&self) -> Result<Status> {
        Ok(Status::of(self.view().sandbox_pid).ok_or(Errno::SRCH)?)
    }

    /// Opens /dev/tty, which for the delegate itself would be no terminal.
    pub(super) fn open_controlling_terminal(&self, file: FileRef, flags: OFlags) -> Result<Handle> {
        let (status, view) = (self.status()?, self.view());
        if status.session == view.ids.session {
            view.need(&file, Access::Device)?;
            let terminal = self
                .process
                .run
                .terminal
                .as_ref()
                .filter(|_| status.terminal != 0);
            let fd = fcntl_dupfd_cloexec(terminal.ok_or(Errno::NXIO)?, 0)?;
            let (meta, fd) = (Meta::of(&fd)?, fd.into());
            return opened(FileRef { fd, ..file }, &meta, flags);
        }
        // In a session of the program's making, it is a terminal that the program has made too.
        let device = u64::from(status.terminal.unsigned_abs());
        let number = major(device).checked_sub(PTS_MAJOR).ok_or(Errno::NXIO)? * PTS_PER_MAJOR
            + minor(device);
        let (root, path) = (
            view.policy.tree.file(ROOT).clone(),
            format!("/dev/pts/{number}"),
        );
        let found = self
            .resolve(Ok(root), path.as_bytes(), Last::Keep)?
            .existing(view)?;
        self.open_found(found, flags, Mode::empty())
    }

    /// The sandbox's status, if a terminal is its controlling one.
    fn controlled_by(&self, terminal: impl AsFd) -> Option<Status> {
        let mut device = 0;
        // SAFETY: this request writes one `int`.
        unsafe {
            sys::call(
                libc::SYS_ioctl,
                [fd(&terminal), libc::TIOCGDEV, output(&mut device)],
            )
        }
        .ok()?;
        // A pseudo-terminal's master gives the device of its other end.
        let is_master = || terminals::peer_of(&terminal).is_ok();
        self.status()
            .ok()
            .filter(|it| it.terminal == device && !is_master())
    }

    /// Answers `TIOCGPGRP` or `TIOCGSID` for an enclave, which cannot ask the kernel.
    pub(super) fn ask_session(&self, request: u64) -> Result<()> {
        let status = self.controlled_by(self.handle()?).ok_or(Errno::NOTTY)?;
        let id = if request == libc::TIOCGPGRP {
            status.foreground
        } else {
            status.session
        };
        self.buffer
            .write(0, &self.view().ids.shown(id).to_ne_bytes());
        Ok(())
    }

    /// `TIOCSPGRP` for the caller's terminal. Gives 0 if the sandbox has another, and so may do it.
    pub(super) fn set_foreground(
        &self,
        request::SetForeground { group }: request::SetForeground,
    ) -> Result<usize> {
        let ids = &self.view().ids;
        if self.status()?.session != ids.session {
            return Ok(0);
        }
        self.check_group(request::CheckGroup { group })?;
        service::hand_over(&self.process.run, ids.real_group(group))?;
        Ok(1)
    }

    /// Whether the handle is an end of a pseudo-terminal that the program made.
    fn is_own_terminal(&self) -> Result<bool> {
        let handle = self.handle()?;
        let meta =
            terminals::peer_of(handle).map_or_else(|_| Meta::of(handle), |peer| Ok(peer.1))?;
        Ok(terminals::is_own(&meta))
    }

    /// Checks a request that changes a terminal.
    pub(super) fn check_change(&self, request: u64) -> Result<()> {
        let handle = self.handle()?;
        if !handle.is_terminal {
            return fail(Errno::NOTTY);
        }
        self.view().need(&handle.file, Access::Device)?;
        match request {
            // These would signal others, or disturb their terminal.
            libc::TIOCSWINSZ | libc::TIOCPKT | libc::TIOCSPTLCK if !self.is_own_terminal()? => {
                fail(Errno::NOTTY)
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

    /// Has a job that reads its terminal from the background take `SIGTTIN`, and try again. The
    /// kernel would do so, but the terminal is not the delegate's.
    pub(super) fn need_foreground(&self, terminal: impl AsFd) -> Result<()> {
        static IN_A_ROW: AtomicUsize = AtomicUsize::new(0);
        let is_behind = self
            .controlled_by(&terminal)
            .is_some_and(|it| it.foreground != it.group);
        if !is_behind || IN_A_ROW.fetch_add(1, Relaxed) >= STOPS {
            IN_A_ROW.store(0, Relaxed);
            return if is_behind { fail(Errno::IO) } else { Ok(()) };
        }
        rpc::call(Method::Signal, &[word(libc::SIGTTIN)])?;
        self.process.region.events().raise(self.request.handle);
        fail(Errno::AGAIN)
    }
}

/// Whether a read ends by itself when no input comes, which `poll` does not tell.
pub fn times_out(terminal: impl AsFd) -> bool {
    tcgetattr(terminal).is_ok_and(|modes| {
        !modes.local_modes.contains(LocalModes::ICANON)
            && modes.special_codes[SpecialCodeIndex::VMIN] == 0
    })
}
