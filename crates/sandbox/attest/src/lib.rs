//! An enclave's keys and secrets, for use inside it and outside.

#![no_std]

#[cfg(feature = "exchange")]
extern crate alloc;

pub mod emulated;
#[cfg(feature = "exchange")]
pub mod exchange;

/// The security versions that a sealing key belongs to.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    /// CPUSVN, which a microcode update raises.
    pub cpu: [u8; 16],
    /// ISVSVN, which the signer raises.
    pub enclave: u16,
}
