//! Which protections are in force, found by trying them.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use crate::{Code, Error, Insn, Layout, Program, Result, Vm};

/// What guards a program and its region against the rest of the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Protections {
    /// The region cannot be read from outside the VM.
    pub region_keyed: bool,
    /// The generated code cannot be read.
    pub execute_only: bool,
}

/// Has the kernel read a byte with this thread's rights, which fails without a signal.
fn is_unreadable(address: *const u8) -> io::Result<bool> {
    let (ours, _theirs) = UnixDatagram::pair()?;
    // SAFETY: the kernel checks the address.
    if unsafe { libc::write(ours.as_raw_fd(), address.cast(), 1) } == 1 {
        return Ok(false);
    }
    match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(libc::EFAULT) => Ok(true),
        error => Err(error),
    }
}

impl Protections {
    /// Those of `program`, for this thread.
    pub fn of(program: &Program) -> Result<Self> {
        let probe = |address| {
            is_unreadable(address).map_err(|error| Error::os("cannot try an address", &error))
        };
        Ok(Self {
            region_keyed: probe(program.region().address())?,
            execute_only: probe(program.code_address())?,
        })
    }

    /// Those that a new program gets. This fails where no program can be loaded.
    pub fn here() -> Result<Self> {
        let zero = vec![
            Insn::new(0xb7, 0, 0, 0, 0),
            Insn::new(Insn::EXIT, 0, 0, 0, 0),
        ];
        Self::of(&Program::open(
            Vm::BuiltIn,
            Layout::Bytes(8),
            &Code::from(zero),
            0,
        )?)
    }
}
