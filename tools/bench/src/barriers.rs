//! Counts the speculation barriers that BPF programs execute, in a guest with one CPU.
//!
//! Each is one instruction and tens of cycles, so a count of instructions hides them.
//! A hardware breakpoint goes on each `lfence` of the compiled code, four at a time.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use libbpf_sys::{PERF_TYPE_BREAKPOINT, bpf_prog_get_info_by_fd, bpf_prog_info, perf_event_attr};

use crate::perf;

const LFENCE: [u8; 3] = [0x0f, 0xae, 0xe8];
const DEBUG_REGISTERS: usize = 4;
const HW_BREAKPOINT_X: u32 = 4;

/// Fills in a program's machine code, and its functions' addresses and sizes, as far as the
/// slices reach. The result has their full lengths.
fn info(
    program: BorrowedFd,
    code: &mut [u8],
    starts: &mut [u64],
    sizes: &mut [u32],
) -> Result<bpf_prog_info> {
    let mut info = bpf_prog_info {
        jited_prog_insns: code.as_mut_ptr() as u64,
        jited_prog_len: code.len().try_into()?,
        jited_ksyms: starts.as_mut_ptr() as u64,
        nr_jited_ksyms: starts.len().try_into()?,
        jited_func_lens: sizes.as_mut_ptr() as u64,
        nr_jited_func_lens: sizes.len().try_into()?,
        ..Default::default()
    };
    let mut size = size_of_val(&info).try_into()?;
    // SAFETY: the kernel writes only to `info` and the slices, within the lengths given.
    let result = unsafe { bpf_prog_get_info_by_fd(program.as_raw_fd(), &mut info, &mut size) };
    ensure!(
        result == 0,
        "cannot read the program's code: {}",
        io::Error::from_raw_os_error(-result)
    );
    Ok(info)
}

/// The same bytes inside another instruction are never executed, so they count nothing.
fn fences(program: BorrowedFd) -> Result<Vec<u64>> {
    let lengths = info(program, &mut [], &mut [], &mut [])?;
    let functions = lengths.nr_jited_ksyms as usize;
    let mut code = vec![0; lengths.jited_prog_len as usize];
    let (mut starts, mut sizes) = (vec![0; functions], vec![0; functions]);
    info(program, &mut code, &mut starts, &mut sizes)?;
    ensure!(
        starts.first().is_some_and(|&start| start != 0),
        "the kernel does not show where the program's code is"
    );
    let (mut rest, mut found) = (&code[..], Vec::new());
    for (start, size) in starts.into_iter().zip(sizes) {
        let (function, after) = (rest.split_at_checked(size as usize))
            .context("the code is shorter than its functions")?;
        rest = after;
        let windows = (start..).zip(function.windows(LFENCE.len()));
        found.extend(windows.filter_map(|(at, bytes)| (bytes == LFENCE).then_some(at)));
    }
    Ok(found)
}

/// A counter of how often the instruction at `address` is executed.
fn breakpoint(address: u64) -> Result<File> {
    let mut event = perf_event_attr {
        type_: PERF_TYPE_BREAKPOINT,
        bp_type: HW_BREAKPOINT_X,
        ..Default::default()
    };
    event.__bindgen_anon_3.bp_addr = address;
    event.__bindgen_anon_4.bp_len = 8;
    perf::open(event, 0).context("cannot set a breakpoint in the kernel")
}

/// The barriers that `programs` execute for each unit of `work`. It is run several times, must do
/// the same each time, and returns how many units it did.
pub fn executed(programs: &[BorrowedFd], mut work: impl FnMut() -> Result<f64>) -> Result<f64> {
    let addresses = programs.iter().copied().map(fences);
    let addresses = addresses.collect::<Result<Vec<_>>>()?.concat();
    let mut total = 0.0;
    for group in addresses.chunks(DEBUG_REGISTERS) {
        let counters = group.iter().copied().map(breakpoint);
        let counters = counters.collect::<Result<Vec<_>>>()?;
        let units = work()?;
        for mut counter in counters {
            let mut count = [0; 8];
            counter.read_exact(&mut count)?;
            total += u64::from_ne_bytes(count) as f64 / units;
        }
    }
    Ok(total)
}
