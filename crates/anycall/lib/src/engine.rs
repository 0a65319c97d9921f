//! The ways to make system calls, and what they cost.

use std::fmt;
use std::os::fd::OwnedFd;

/// How system calls are made. The values are those of `enum limen_engine`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Engine {
    /// The kernel if the routine is loaded, by `limen load` or by this process. Otherwise plain
    /// calls, until they would have paid for a load or for trying io_uring, which is kept if it
    /// turns out faster. `LIMEN_ENGINE=native` means plain calls throughout.
    #[default]
    Auto = 0,
    /// Verified BPF in the Limen kernel.
    Kernel = 1,
    /// The routine's native twin, with plain system calls.
    Native = 2,
    /// io_uring, for [`Batch`](crate::Batch) and [`Walker`](crate::Walker) only.
    Uring = 3,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Kernel => "kernel",
            Self::Native => "native",
            Self::Uring => "uring",
        })
    }
}

/// What some work has cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    /// The system calls that the work asked for. The kernel counts those of its routines.
    pub syscalls: u64,
    /// The entries into the kernel that they took.
    pub crossings: u64,
    /// How many of `syscalls` were made by routines in the kernel.
    pub in_kernel: u64,
    /// How many of `syscalls` went through io_uring.
    pub in_uring: u64,
}

impl Stats {
    /// The engine that made the most calls, counting plain calls only if nothing else did.
    pub fn engine(&self) -> Engine {
        match (self.in_kernel, self.in_uring) {
            (0, 0) => Engine::Native,
            (kernel, uring) if kernel >= uring => Engine::Kernel,
            _ => Engine::Uring,
        }
    }

    /// Counts one plain system call, and passes on its result.
    pub(crate) fn plain<T>(&mut self, result: T) -> T {
        self.syscalls += 1;
        self.crossings += 1;
        result
    }

    /// Closes a descriptor, if there is one, and counts the call.
    pub(crate) fn close(&mut self, fd: impl Into<Option<OwnedFd>>) {
        if let Some(fd) = fd.into() {
            drop(self.plain(fd));
        }
    }
}

impl std::ops::AddAssign for Stats {
    fn add_assign(&mut self, other: Self) {
        self.syscalls += other.syscalls;
        self.crossings += other.crossings;
        self.in_kernel += other.in_kernel;
        self.in_uring += other.in_uring;
    }
}
