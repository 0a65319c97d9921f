//! The BPF instruction and the bpf() system call.
//!
//! SBPF and the routine compiler link no libbpf, so they share these. VeriFence's checker has its
//! own on purpose: it must not share a mistake with the code that it checks.

mod insn;

use std::io;
use std::os::fd::RawFd;

pub use insn::Insn;

/// The values of `enum bpf_cmd` that Limen uses.
#[expect(missing_docs, reason = "bpf(2) describes them")]
pub mod command {
    pub const MAP_CREATE: u32 = 0;
    pub const MAP_LOOKUP_ELEM: u32 = 1;
    pub const MAP_UPDATE_ELEM: u32 = 2;
    pub const PROG_LOAD: u32 = 5;
    pub const OBJ_PIN: u32 = 6;
    pub const OBJ_GET: u32 = 7;
    pub const PROG_RUN: u32 = 10;
    pub const PROG_GET_NEXT_ID: u32 = 11;
    pub const MAP_GET_NEXT_ID: u32 = 12;
    pub const OBJ_GET_INFO_BY_FD: u32 = 15;
    pub const BTF_LOAD: u32 = 18;
}

/// Calls bpf(2). The result is a new descriptor, or 0, as the command has it.
///
/// # Safety
///
/// `attr` must be the start of `command`'s part of `union bpf_attr`, without padding. Each pointer
/// in it must be valid for what the command reads or writes there.
pub unsafe fn bpf<T>(command: u32, attr: &mut T) -> io::Result<RawFd> {
    // SAFETY: the kernel touches at most `size_of::<T>()` bytes of `attr`, which is borrowed
    // exclusively. This function's contract covers the pointers in it.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) };
    RawFd::try_from(result)
        .ok()
        .filter(|&result| result >= 0)
        .ok_or_else(io::Error::last_os_error)
}

/// A pointer, as `union bpf_attr` holds one.
pub fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.cast::<u8>().expose_provenance() as u64
}
