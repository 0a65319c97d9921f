//! Why a request has no result.

use limen_protocol::Corrupt;
use rustix::io::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The call fails.
    Errno(Errno),
    /// The call could wait. A worker must make it again from the start.
    Blocks,
    /// The sandbox broke the protocol, which ends the run.
    Corrupt(Corrupt),
    /// The kernel refused a batch, which ends the run.
    Engine(Errno),
}

pub type Result<T, E = Fault> = std::result::Result<T, E>;

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<Corrupt> for Fault {
    fn from(corrupt: Corrupt) -> Self {
        Self::Corrupt(corrupt)
    }
}

pub fn fail<T>(errno: Errno) -> Result<T> {
    Err(errno.into())
}

pub fn corrupt<T>(what: &'static str, value: impl Into<u64>) -> Result<T> {
    let value = value.into();
    Err(Corrupt { what, value }.into())
}

/// The result of a C library call that gives a negative number and sets `errno` when it fails.
pub fn checked<T: Default + PartialOrd>(result: T) -> Result<T, Errno> {
    match result < T::default() {
        true => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        false => Ok(result),
    }
}
