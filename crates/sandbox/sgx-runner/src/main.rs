//! The sandbox process of the SGX back ends. It maps an enclave, gives each TCS a
//! thread, and serves the few exits that a switchless enclave still makes.
//!
//! The enclave does not trust it. Nor is it trusted by the delegate: the program can
//! write this process's memory and leave to any address in it, so a filter holds it.
//! With and without SGX all is the same, but for [`emulator`].

#![no_std]
#![no_main]
#![expect(
    clippy::cast_possible_truncation,
    reason = "Linux's ABI narrows and reinterprets registers"
)]

mod emulator;
mod exits;
mod filter;
mod forbidden;
mod inject;
mod keys;
mod mappings;
mod paging;
mod runtime;
mod signals;
mod start;
mod thread;
