//! Counts the speculation barriers that a routine executes.
//!
//! Each is one instruction and tens of cycles, so a count of instructions hides them.
//! A hardware breakpoint goes on each `lfence` of the compiled code, four at a time.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};

use anyhow::{Result, ensure};
use limen_anycall::Routine;

const LFENCE: [u8; 3] = [0x0f, 0xae, 0xe8];
const DEBUG_REGISTERS: usize = 4;

const BPF_OBJ_GET_INFO_BY_FD: libc::c_long = 15;
const PERF_TYPE_BREAKPOINT: u32 = 5;
const HW_BREAKPOINT_X: u32 = 4;
const PERF_FLAG_FD_CLOEXEC: libc::c_long = 8;

/// The start of `struct bpf_prog_info`.
#[repr(C)]
#[derive(Default)]
struct ProgramInfo {
    identity: [u32; 4],
    code_size: u32,
    translated_size: u32,
    code: u64,
    unused: [u64; 9],
    functions: u32,
    sizes: u32,
    addresses: u64,
}

/// The start of `struct perf_event_attr`.
#[repr(C)]
#[derive(Default)]
struct EventAttr {
    kind: u32,
    size: u32,
    unused: [u32; 11],
    breakpoint_kind: u32,
    address: u64,
    length: u64,
}

/// Fills in as much of the program's machine code as fits. Returns its size, and its
/// address, which is 0 if the kernel keeps that secret.
fn machine_code(program: BorrowedFd, code: &mut [u8]) -> Result<(usize, u64)> {
    let mut address = 0;
    let mut info = ProgramInfo {
        code_size: code.len().try_into()?,
        code: code.as_mut_ptr() as u64,
        functions: 1,
        addresses: &raw mut address as u64,
        ..ProgramInfo::default()
    };
    let attr = [
        u64::try_from(program.as_raw_fd())? | (size_of::<ProgramInfo>() as u64) << 32,
        &raw mut info as u64,
    ];
    // SAFETY: the kernel writes only to `info`, `code` and `address`, within the sizes given.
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
        "cannot read the routine's code: {}",
        io::Error::last_os_error()
    );
    ensure!(
        info.functions <= 1,
        "the routine was not compiled into one function"
    );
    Ok((info.code_size as usize, address))
}

/// A counter of how often this thread executes the instruction at `address`.
fn breakpoint(address: u64) -> Result<File> {
    let attr = EventAttr {
        kind: PERF_TYPE_BREAKPOINT,
        size: size_of::<EventAttr>().try_into()?,
        breakpoint_kind: HW_BREAKPOINT_X,
        address,
        length: 8,
        ..EventAttr::default()
    };
    // SAFETY: the kernel only reads `attr`.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attr,
            0,
            -1,
            -1,
            PERF_FLAG_FD_CLOEXEC,
        )
    };
    ensure!(
        fd >= 0,
        "cannot set a breakpoint in the kernel: {}",
        io::Error::last_os_error()
    );
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd.try_into()?) })
}

/// The barriers executed in the code of `routines` for each system call. `work` is run
/// several times, must do the same each time, and returns how many calls it made.
pub fn for_each_call(
    routines: &[&'static Routine],
    mut work: impl FnMut() -> Result<f64>,
) -> Result<f64> {
    let mut addresses = Vec::new();
    for routine in routines {
        let program = routine.load(None)?;
        let mut code = vec![0; machine_code(program, &mut [])?.0];
        let (_, start) = machine_code(program, &mut code)?;
        ensure!(
            start != 0,
            "the kernel does not show where the routine's code is"
        );
        // The same bytes inside another instruction are never executed, so they count nothing.
        let found = (start..)
            .zip(code.windows(LFENCE.len()))
            .filter(|(_, bytes)| *bytes == LFENCE);
        addresses.extend(found.map(|(address, _)| address));
    }

    let mut total = 0.0;
    for group in addresses.chunks(DEBUG_REGISTERS) {
        let counters = group
            .iter()
            .map(|&address| breakpoint(address))
            .collect::<Result<Vec<_>>>()?;
        let calls = work()?;
        for mut counter in counters {
            let mut count = [0; 8];
            counter.read_exact(&mut count)?;
            total += u64::from_ne_bytes(count) as f64 / calls;
        }
    }
    Ok(total)
}
