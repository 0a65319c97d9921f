//! Memory that a process shares with the kernel, and reaches through verified BPF.
//!
//! After "Using SBPF to Accelerate Kernel Memory Access From Userspace" by Kong, Zhang and
//! Balkind. `docs/design/sbpf.md` has the threat model.
//!
//! ```no_run
//! use limen_sbpf::{Predictor, Vm};
//!
//! let model = Predictor::new(Vm::BuiltIn)?;
//! model.update(&[7, 1], false)?;
//! assert!(model.predict(&[7, 1])? < 0);
//! # Ok::<(), limen_sbpf::Error>(())
//! ```

mod bless;
mod bpffs;
mod btf;
mod code;
mod error;
mod fork;
mod key;
mod mapping;
// For the fuzzer.
#[doc(hidden)]
pub mod model_file;
mod predictor;
mod program;
mod protections;
mod region;
mod replace;
mod ring;
mod service;
pub mod signing;
mod slots;
mod sys;
mod verify;
mod vm;

pub use bless::blessing_support;
pub use bpffs::MODEL_FOLDER;
pub use code::Code;
pub use error::{Error, Kind, Result};
pub use limen_sbpf_vm::Insn;
pub use predictor::Predictor;
pub use program::Program;
pub use protections::Protections;
pub use region::{Access, Layout, MAX_SIZE, Region, SLOT_SIZE};
pub use ring::Ring;
pub use slots::{Slots, reference};
pub use vm::Vm;

/// The name of the file to sign and to pass as [`Vm::Blessed`].
pub const LIBRARY_NAME: &str = "liblimen_sbpf_vm.so";
