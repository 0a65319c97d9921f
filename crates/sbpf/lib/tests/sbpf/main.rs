//! SBPF's tests. Those that need `CAP_BPF` skip without it; `guest_*` need the Limen kernel.

#[macro_use]
mod support;

mod blessing;
mod differential;
mod garbage;
mod predictor;
mod programs;
mod region;
mod ring;
mod service;
mod slots;
mod stored_signature;
