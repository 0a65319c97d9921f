//! The seccomp filter. The program can jump to the gate with any arguments, so
//! each call here must be harmless in hostile hands. All others trap.

use alloc::vec::Vec;

use limen_protocol::layout::{LEND_FD, WAKE_FD};
use linux_raw_sys::general::*;
use linux_raw_sys::ptrace::*;
use syscalls::Sysno;

use super::{fork, gate, start};
use crate::Result;

/// Advice that concerns the process's own memory alone.
pub const ADVICE: &[u32] = &[
    MADV_NORMAL,
    MADV_RANDOM,
    MADV_SEQUENTIAL,
    MADV_WILLNEED,
    MADV_DONTNEED,
    MADV_FREE,
    MADV_REMOVE,
    MADV_DONTFORK,
    MADV_DOFORK,
    MADV_HUGEPAGE,
    MADV_NOHUGEPAGE,
    MADV_DONTDUMP,
    MADV_DODUMP,
    MADV_WIPEONFORK,
    MADV_KEEPONFORK,
    MADV_COLD,
    MADV_POPULATE_READ,
    MADV_POPULATE_WRITE,
];

const FUTEX_OPERATIONS: &[u32] = &[
    FUTEX_WAIT_BITSET,
    FUTEX_WAIT_BITSET_PRIVATE,
    FUTEX_WAKE,
    FUTEX_WAKE_PRIVATE,
];

/// No clock of another process or of a device.
pub const CLOCKS: &[u32] = &[
    CLOCK_REALTIME,
    CLOCK_MONOTONIC,
    CLOCK_PROCESS_CPUTIME_ID,
    CLOCK_MONOTONIC_RAW,
    CLOCK_REALTIME_COARSE,
    CLOCK_MONOTONIC_COARSE,
    CLOCK_BOOTTIME,
    CLOCK_TAI,
];

const LENT: &[u32] = &[
    fork::CHANNELS[0] as u32,
    fork::CHANNELS[1] as u32,
    fork::CHANNELS[2] as u32,
];

/// An argument's index and its allowed values. Each such argument has 32 bits.
type Only = Option<(u32, &'static [u32])>;

const ALLOWED: &[(Sysno, Only)] = &[
    // Sleeping and waking.
    (Sysno::sched_yield, None),
    (Sysno::futex, Some((1, FUTEX_OPERATIONS))),
    (Sysno::restart_syscall, None),
    (Sysno::write, Some((0, &[WAKE_FD as u32]))),
    (Sysno::clock_gettime, Some((0, CLOCKS))),
    (Sysno::rt_sigreturn, None),
    // Own memory, and files that the delegate lent with the program's own access.
    (Sysno::mmap, None),
    (Sysno::munmap, None),
    (Sysno::mprotect, None),
    (Sysno::mremap, None),
    (Sysno::madvise, Some((2, ADVICE))),
    (Sysno::msync, None),
    (Sysno::mincore, None),
    (Sysno::mlock2, None),
    (Sysno::munlock, None),
    (Sysno::recvmsg, Some((0, &[LEND_FD as u32]))),
    (Sysno::close, Some((0, LENT))),
    // Copies of itself, which stay under this filter and in the process group that the
    // keeper kills; and threads. Each has a timer, which can signal its own process only.
    (Sysno::clone, Some((0, &[fork::FLAGS, start::THREAD]))),
    (Sysno::dup2, Some((1, &[WAKE_FD as u32, LEND_FD as u32]))),
    (Sysno::gettid, None),
    (Sysno::sigaltstack, None),
    (Sysno::timer_create, Some((0, &[CLOCK_THREAD_CPUTIME_ID]))),
    (Sysno::timer_settime, None),
    (Sysno::futex_waitv, None),
    (Sysno::exit_group, None),
];

fn program() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt: usize, jf: usize| sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: jf as u8,
        k,
    };
    // Offsets are those of `struct seccomp_data`.
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let equal = |value, yes, no| step(BPF_JMP | BPF_JEQ | BPF_K, value, yes, no);
    let [trap, allow] =
        [SECCOMP_RET_TRAP, SECCOMP_RET_ALLOW].map(|k| step(BPF_RET | BPF_K, k, 0, 0));

    let (low, high) = limen_protocol::split(&raw const gate::limen_gate_return as u64);
    let mut program = Vec::new();
    for (offset, value) in [(8, low), (12, high), (4, AUDIT_ARCH_X86_64)] {
        program.extend([load(offset), equal(value, 1, 0), trap]);
    }
    program.push(load(0));
    for &(call, only) in ALLOWED {
        let mut body = Vec::new();
        if let Some((argument, values)) = only {
            body.push(load(16 + 8 * argument));
            let to_allow = (1..=values.len()).rev();
            body.extend(
                values
                    .iter()
                    .zip(to_allow)
                    .map(|(&value, skip)| equal(value, skip, 0)),
            );
            body.push(trap);
        }
        body.push(allow);
        program.push(equal(call as u32, 0, body.len()));
        program.extend(body);
    }
    program.push(trap);
    program
}

/// Puts the process, which has one thread, under the filter.
pub fn install() -> Result {
    let program = program();
    let header = [program.len(), program.as_ptr() as usize];
    let arguments = [
        SECCOMP_SET_MODE_FILTER as usize,
        0,
        header.as_ptr() as usize,
    ];
    // SAFETY: `header` is a `struct sock_fprog` for `program`, and both are only read.
    unsafe { gate::call(Sysno::seccomp, arguments) }
}
