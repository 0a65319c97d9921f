//! Tables that all of a run's delegates share: what one of them learns and the others must know.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::io::{Errno, Result};

use crate::fs::file::Meta;

#[derive(Clone, Copy)]
pub enum Table {
    /// The socket files that the program made.
    Sockets,
    /// For each address that the kernel was given, the one that the program gave.
    Addresses,
    /// The pseudo-terminals that the program made, held so that their numbers mean them alone.
    Terminals,
    /// The spills of TCP sockets that were sent to another process.
    Spills,
    /// The hashes of the library OS's messages.
    Remarks,
    /// The processes that have left a core file.
    Cores,
}

/// A value, and the descriptor that was stored with it.
pub type Record = (Vec<u8>, Option<OwnedFd>);

/// Where the tables are kept.
pub trait Registry: Sync {
    /// If the key is new, gives how many records the table had.
    fn put(
        &self,
        table: Table,
        key: &[u8],
        value: &[u8],
        fd: Option<BorrowedFd>,
    ) -> Result<Option<usize>>;
    fn get(&self, table: Table, key: &[u8]) -> Option<Record>;
}

static REGISTRY: OnceLock<&dyn Registry> = OnceLock::new();

/// Sets the registry of this process and of those that it forks.
pub fn install(registry: &'static dyn Registry) {
    REGISTRY.get_or_init(|| registry);
}

impl Table {
    /// See [`Registry::put`].
    pub fn put(self, key: &[u8], value: &[u8], fd: Option<BorrowedFd>) -> Result<Option<usize>> {
        REGISTRY.get().ok_or(Errno::PIPE)?.put(self, key, value, fd)
    }

    pub fn get(self, key: &[u8]) -> Option<Record> {
        REGISTRY.get()?.get(self, key)
    }
}

/// Tells a file from any other, even one that had its inode number.
pub fn key_of(file: &Meta) -> Vec<u8> {
    let (seconds, nanoseconds) = file.birth_time;
    let words = [
        file.id.device,
        file.id.inode,
        seconds.unsigned_abs(),
        nanoseconds.into(),
    ];
    words.map(u64::to_ne_bytes).concat()
}
