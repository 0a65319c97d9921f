//! SBPF's virtual machine: uBPF's JIT, and the calling library.
//!
//! The code that it generates checks no bounds. `limen-sbpf` has the kernel verify a
//! program first, and reaches this crate through [`LIMEN_SBPF_VM`], whether it is linked
//! in or loaded as a blessed shared object.

mod calls;
mod check;
mod jit;

use std::ffi::{c_int, c_void};
use std::slice;

pub use jit::Compiled;
pub use limen_bpf::Insn;

/// Generated code. The arguments arrive in r1 and r2, and the result is r0.
pub type Entry = unsafe extern "C" fn(*mut u8, *mut u8) -> u64;

/// Why a program has no code.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// `EOPNOTSUPP` if the VM lacks something, or what a system call failed with.
    pub errno: i32,
    /// The cause, in words.
    pub reason: String,
}

impl Refusal {
    fn lacks(reason: impl Into<String>) -> Self {
        Self {
            errno: libc::EOPNOTSUPP,
            reason: reason.into(),
        }
    }
}

/// What [`Interface::compile`] fills in.
#[repr(C)]
pub struct Output {
    /// For [`Interface::release`].
    pub handle: *mut c_void,
    /// The code.
    pub entry: Option<Entry>,
    /// After a failure, its cause in UTF-8, padded with zeros.
    pub reason: [u8; 256],
}

/// All that the shared object exports.
#[repr(C)]
pub struct Interface {
    /// [`VERSION`]. Nothing else may be read unless it matches.
    pub version: u64,
    /// Compiles `count` instructions, and returns 0 or an errno.
    pub compile: unsafe extern "C" fn(insns: *const Insn, count: usize, &mut Output) -> c_int,
    /// Frees code that no thread is running.
    pub release: unsafe extern "C" fn(handle: *mut c_void),
}

/// Changes whenever [`Interface`] or the convention of [`Entry`] does.
pub const VERSION: u64 = 1;

/// This copy of the VM.
#[unsafe(no_mangle)]
pub static LIMEN_SBPF_VM: Interface = Interface {
    version: VERSION,
    compile,
    release,
};

unsafe extern "C" fn compile(insns: *const Insn, count: usize, output: &mut Output) -> c_int {
    // SAFETY: `Interface::compile` requires `count` instructions at `insns`.
    match Compiled::new(unsafe { slice::from_raw_parts(insns, count) }) {
        Ok(code) => {
            output.entry = Some(code.entry());
            output.handle = Box::into_raw(Box::new(code)).cast();
            0
        }
        Err(Refusal { errno, reason }) => {
            let len = reason.len().min(output.reason.len());
            output.reason.fill(0);
            output.reason[..len].copy_from_slice(&reason.as_bytes()[..len]);
            errno
        }
    }
}

unsafe extern "C" fn release(handle: *mut c_void) {
    // SAFETY: `compile` made the handle from a box, and the caller gives it up.
    drop(unsafe { Box::from_raw(handle.cast::<Compiled>()) });
}
