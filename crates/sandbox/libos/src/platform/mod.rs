//! What a back end gives the library OS: the functions exported here.
//!
//! A back end maps the shared region, calls [`kernel::boot`](crate::kernel::boot)
//! and runs the virtual processors. It brings the program's calls to
//! [`kernel::on_call`](crate::kernel::on_call), and its faults and the timer to
//! [`kernel::on_interrupt`](crate::kernel::on_interrupt).

#[cfg(feature = "enclave")]
mod enclave;
mod frames;
mod local;
#[cfg(not(feature = "enclave"))]
mod process;
#[cfg(not(feature = "enclave"))]
pub mod view;

use alloc::vec::Vec;

pub use self::back_end::ipc;
pub use self::back_end::requeue_shared;
pub use self::back_end::{
    CALLS_HOST, connect, die, has_signals, host_call, host_call_briefly, host_wait, ignore_signal,
    is_connected, lend, poller, reap_automatically, stop, take_child_channel, take_passed,
    take_signals, wake_sleeper,
};
pub use self::back_end::{
    EXTRA_COMPONENTS, REWRITTEN_PIECE, SHARES_MEMORY, TRAMPOLINE_REACH, WATCHERS_HAVE_NEWS,
    Watcher, admits_signal, adopt_eventfd, adopt_pipe, advise, as_one_store, await_reply,
    await_secrets, backoff, break_start, catch_up_with_time, check_copy, check_mappable, clock,
    cpuid, cycles, deliver, end_loan, exit, first_stack_limit, fork, is_debug, last_yield, map,
    map_file, map_private, open, pin, protect, remap, residency, seal, served_path, share,
    shortage, sleep, slow_memory_call, start_vproc, unmap, unpin, vet, wake, wake_delegate,
    wake_shared, write_back, yield_now,
};
#[cfg(feature = "enclave")]
use self::enclave as back_end;
#[cfg(feature = "enclave")]
pub use self::enclave::view;
pub use self::frames::{call_entry, first_resume};
pub use self::local::{local, region, vproc_index};
#[cfg(not(feature = "enclave"))]
use self::process as back_end;
use crate::cpu::Fault;
use crate::task::signal::Info;

/// The most futexes that one [`Watcher`] waits for.
pub const WATCHED_WORDS: usize = 127;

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
    /// The host's pid of this process, if it is to be believed.
    pub real_pid: Option<u32>,
    /// A `struct utsname`.
    pub uname: [u8; 390],
    /// Soft and hard, by resource.
    pub limits: [[u64; 2]; 16],
    pub groups: Vec<u32>,
    /// The CPUs that the virtual processors may use.
    pub affinity: Vec<u8>,
}

impl Boot {
    /// An entry of the auxiliary vector, or 0.
    pub fn auxiliary(&self, key: u32) -> usize {
        let entry = self.auxiliary.iter().find(|entry| entry[0] == key as usize);
        entry.map_or(0, |entry| entry[1])
    }
}

/// On which side of a fork the caller is, with the child's pid.
#[allow(dead_code, reason = "an enclave cannot fork")]
pub enum Forked {
    Parent(u32),
    Child(u32),
}

/// A word to sleep on.
#[derive(Clone, Copy)]
pub enum Futex<'a> {
    /// The library OS's own.
    Private(&'a core::sync::atomic::AtomicU64),
    /// In the shared region.
    Shared(&'a core::sync::atomic::AtomicU64),
}
