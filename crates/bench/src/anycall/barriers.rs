//! The speculation barriers in a loaded routine. A count of instructions hides their cost.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Result, ensure};

const BPF_OBJ_GET_INFO_BY_FD: libc::c_long = 15;
/// `BPF_ST | BPF_NOSPEC`
const OP_BARRIER: u8 = 0xc2;

/// The start of `struct bpf_prog_info`.
#[repr(C)]
#[derive(Default)]
struct Info {
    identity: [u32; 4],
    jited_size: u32,
    translated_size: u32,
    jited: u64,
    translated: u64,
}

/// Fills `code` with the program's translated instructions, and returns the size of all.
fn translated(program: BorrowedFd, code: &mut [[u8; 8]]) -> Result<usize> {
    let mut info = Info {
        translated_size: size_of_val(code).try_into()?,
        translated: code.as_mut_ptr() as u64,
        ..Info::default()
    };
    let attr = [
        u64::try_from(program.as_raw_fd())? | (size_of::<Info>() as u64) << 32,
        &raw mut info as u64,
    ];
    // SAFETY: the kernel writes only to `info` and `code`, within the sizes given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            BPF_OBJ_GET_INFO_BY_FD,
            &raw const attr,
            size_of_val(&attr),
        )
    };
    ensure!(
        result == 0,
        "cannot read the routine's translated code: {}",
        io::Error::last_os_error()
    );
    Ok(info.translated_size as usize)
}

/// How many barriers the verifier put in, on all paths, or `None` if the kernel hides the code.
pub fn count(program: BorrowedFd) -> Result<Option<usize>> {
    let mut code = vec![[0; 8]; translated(program, &mut [])? / 8];
    translated(program, &mut code)?;
    let shown = code.iter().any(|insn| insn[0] != 0);
    Ok(shown.then(|| code.iter().filter(|insn| insn[0] == OP_BARRIER).count()))
}
