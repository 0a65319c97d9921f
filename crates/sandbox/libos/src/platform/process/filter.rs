//! The seccomp filter. The program can jump to the gate with any arguments, so
//! each call here must be harmless in hostile hands. All others trap.

use limen_protocol::layout::{PASS_FD, WAKE_FD};
use limen_protocol::seccomp::Condition::{Equal, OneOf};
use limen_protocol::seccomp::Operand::{InstructionPointer, Low};
use limen_protocol::seccomp::{Action, Condition, Filter, Instruction, Rule};
use linux_raw_sys::general::*;
use linux_raw_sys::ptrace::SECCOMP_SET_MODE_FILTER;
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
    FUTEX_WAKE_BITSET,
    FUTEX_REQUEUE,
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

const fn allow(call: Sysno, conditions: &'static [Condition<'static>]) -> Rule<'static> {
    Rule::allow(call as u32, conditions)
}

const ALLOWED: &[Rule<'static>] = &[
    // Sleeping and waking.
    allow(Sysno::sched_yield, &[]),
    allow(Sysno::futex, &[OneOf(Low(1), FUTEX_OPERATIONS)]),
    allow(Sysno::restart_syscall, &[]),
    allow(Sysno::write, &[OneOf(Low(0), &[WAKE_FD as u32])]),
    allow(Sysno::clock_gettime, &[OneOf(Low(0), CLOCKS)]),
    allow(Sysno::rt_sigreturn, &[]),
    // Own memory, and files that the delegate lent with the program's own access.
    allow(Sysno::mmap, &[]),
    allow(Sysno::munmap, &[]),
    allow(Sysno::mprotect, &[]),
    allow(Sysno::mremap, &[]),
    allow(Sysno::madvise, &[OneOf(Low(2), ADVICE)]),
    allow(Sysno::msync, &[]),
    allow(Sysno::mincore, &[]),
    allow(Sysno::mlock2, &[]),
    allow(Sysno::munlock, &[]),
    allow(Sysno::recvmsg, &[OneOf(Low(0), &[PASS_FD as u32])]),
    allow(Sysno::close, &[OneOf(Low(0), LENT)]),
    // Copies of itself, which stay under this filter and in the process group that the
    // keeper kills; and threads. Each has a timer, which can signal its own process only.
    allow(
        Sysno::clone,
        &[OneOf(Low(0), &[fork::FLAGS, start::THREAD])],
    ),
    allow(
        Sysno::dup2,
        &[OneOf(Low(1), &[WAKE_FD as u32, PASS_FD as u32])],
    ),
    allow(Sysno::gettid, &[]),
    allow(Sysno::sigaltstack, &[]),
    allow(
        Sysno::timer_create,
        &[OneOf(Low(0), &[CLOCK_THREAD_CPUTIME_ID])],
    ),
    allow(Sysno::timer_settime, &[]),
    allow(Sysno::futex_waitv, &[]),
    allow(Sysno::exit_group, &[]),
];

/// Puts the process, which has one thread, under the filter.
pub fn install() -> Result {
    let gate = &raw const gate::limen_gate_return as u64;
    let filter = Filter {
        required: &[Equal(InstructionPointer, gate)],
        rules: ALLOWED,
        otherwise: Action::Trap,
    };
    let mut buffer = [Instruction::default(); 1024];
    let program = filter.assemble(&mut buffer);
    let mode = SECCOMP_SET_MODE_FILTER as usize;
    // SAFETY: `program` is a `struct sock_fprog` that borrows `buffer`, and both are only read.
    unsafe { gate::call(Sysno::seccomp, [mode, 0, &raw const program as usize]) }
}
