//! The library OS: it loads a Linux program into its own
//! address space and serves the program's system calls.
//!
//! - [`platform`] is all that differs between back ends.
//! - [`kernel`] is where the program comes in, by a call or an interrupt.
//! - [`lock`] guards all state.
//! - [`task`] has threads, their scheduler, timers and signals.
//! - [`link`] talks to the delegate, and [`files`] builds descriptors on it.
//! - [`direct`] makes the calls that need no delegate.
//! - [`sys`] has the system calls, and [`procfs`] what only we know of /proc.

#![no_std]
#![no_main]
#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "Linux's ABI narrows and reinterprets registers; limen-protocol bounds what the delegate says"
)]

extern crate alloc;

mod cpu;
mod direct;
mod elf;
mod files;
mod kernel;
mod link;
mod loader;
mod lock;
mod platform;
mod procfs;
mod rewrite;
mod runtime;
mod space;
mod sys;
mod task;
mod trampoline;
mod user;

use syscalls::Errno;

/// What a system call gives.
type Result<T = usize, E = Errno> = core::result::Result<T, E>;

const PAGE: usize = 4096;
