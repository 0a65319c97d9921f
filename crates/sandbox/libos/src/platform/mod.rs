//! What a back end gives the trusted half: the functions exported here.
//!
//! A back end maps the shared region, calls [`kernel::boot`](crate::kernel::boot)
//! and runs the virtual processors. It brings the program's calls to
//! [`kernel::on_call`](crate::kernel::on_call), and its faults and the timer to
//! [`kernel::on_interrupt`](crate::kernel::on_interrupt).

#[cfg(feature = "enclave")]
pub mod enclave;
mod frames;
mod local;
#[cfg(not(feature = "enclave"))]
mod process;

use alloc::vec::Vec;

pub use self::back_end::{
    WATCHERS_HAVE_NEWS, Watcher, advise, cancel_fork, clock, cycles, exit, fork, map, map_private,
    pin, protect, remap, residency, seal, sleep, start_vproc, unmap, unpin, wake, wake_delegate,
    wake_shared, write_back, yield_now,
};
#[cfg(feature = "enclave")]
use self::enclave as back_end;
pub use self::frames::{call_entry, first_resume};
pub use self::local::{local, region};
#[cfg(not(feature = "enclave"))]
use self::process as back_end;
#[cfg(not(feature = "enclave"))]
pub use self::process::{end_loan, map_lent, take_loan};
use crate::cpu::Fault;
use crate::task::signal::Info;

/// Whether this is the image for SGX. Where an enclave needs other code, that is in `enclave`.
pub const IS_ENCLAVE: bool = cfg!(feature = "enclave");

/// Why the program was stopped at an instruction that is not a rewritten call.
#[derive(Clone, Copy)]
pub enum Interrupt {
    /// The timer, which ticks only while the processor runs.
    Tick,
    /// A `syscall` instruction; the frame is as after it.
    Call,
    /// A 32-bit system call.
    ForeignCall,
    /// An exception, as the signal that Linux would make of it.
    Fault(Info, Fault),
}

/// What the program starts with.
pub struct Boot {
    pub arguments: Vec<&'static [u8]>,
    pub environment: Vec<&'static [u8]>,
    /// The host's auxiliary vector.
    pub auxiliary: &'static [[usize; 2]],
    /// A `struct utsname`.
    pub uname: [u8; 390],
    /// Soft and hard, by resource.
    pub limits: [[u64; 2]; 16],
    pub groups: Vec<u32>,
    /// The CPUs that the virtual processors may use.
    pub affinity: Vec<u8>,
    /// What the `getpriority` system call gives.
    pub priority: usize,
}

impl Boot {
    /// An entry of the auxiliary vector, or 0.
    pub fn auxiliary(&self, key: u32) -> usize {
        let entry = self.auxiliary.iter().find(|entry| entry[0] == key as usize);
        entry.map_or(0, |entry| entry[1])
    }
}

/// A word to sleep on.
#[derive(Clone, Copy)]
pub enum Futex<'a> {
    /// The trusted half's own.
    Private(&'a core::sync::atomic::AtomicU64),
    /// In the shared region.
    Shared(&'a core::sync::atomic::AtomicU64),
}
