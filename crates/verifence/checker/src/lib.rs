//! The test oracle for VeriFence: it runs translated BPF code as a speculating CPU might.
//!
//! It shares nothing with the verifier and ignores the reasons that barriers record. It is a
//! concrete interpreter whose values and stack bytes carry their provenance. At each conditional
//! branch it also follows the wrong side, and at each read of the stack it also takes each value
//! that the bytes have had since the last barrier. Such a path ends at a barrier, at the program's
//! exit or at the [`Bounds`], and it must do nothing that a real path may not do: see [`Fault`].
//!
//! A pass holds for the given inputs and bounds, and is no proof. An instruction, map or helper
//! without a model is an [`Error`]. These are left out on purpose:
//!
//! - the insides of helpers and of the JIT's prologues, but for the checks in lookups and tail
//!   calls, and the tests that end their loops;
//! - the bounds of the kernel's own structures, which tracing programs may read;
//! - the value that the program returns;
//! - accesses through NULL, which SMAP stops;
//! - bypassed stores outside the stack, where memory holds only numbers that the inputs choose.

#![allow(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "BPF's arithmetic is defined by truncation and by reading bits with either sign"
)]

mod callbacks;
mod heap;
mod helpers;
pub mod insn;
mod jit;
mod machine;
mod maps;
mod memory;
mod opaque;
mod program;
mod report;
mod signatures;
mod stack;
mod value;

pub use jit::{check_jit, frame_size};
pub use machine::check;
pub use program::{Bounds, Contents, Field, Input, Map, MapKind, OtherFields, Program};
pub use report::{Error, Fault, Report, Violation};
pub use signatures::Helper;
