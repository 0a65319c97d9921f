//! The seccomp filter. The program can take this process over, so each call here
//! must be harmless in hostile hands. All others trap, as do all from the enclave's
//! addresses, which is how the emulator learns of them.

use limen_protocol::layout::WAKE_FD;
use limen_protocol::seccomp::Condition::{AtLeast, Below, OneOf};
use limen_protocol::seccomp::Operand::{InstructionPointer, Low};
use limen_protocol::seccomp::{Action, Condition, Filter, Instruction, Rule};
use linux_raw_sys::general::*;
use linux_raw_sys::ptrace::*;
use syscalls::Sysno;

use crate::exits::SERVICE_FD;
use crate::forbidden::ARCH_SET_CPUID;
use crate::mappings::REMAP;
use crate::runtime::call_or_exit;

/// An address above any enclave.
const ABOVE: u64 = 1 << 40;

const fn allow(call: Sysno, conditions: &'static [Condition<'static>]) -> Rule<'static> {
    Rule::allow(call as u32, conditions)
}

const ALLOWED: &[Rule<'static>] = &[
    allow(Sysno::rt_sigreturn, &[]),
    allow(Sysno::clock_gettime, &[Below(Low(0), CLOCK_TAI as u64 + 1)]),
    allow(Sysno::sched_yield, &[]),
    allow(
        Sysno::futex,
        &[OneOf(Low(1), &[FUTEX_WAIT_BITSET, FUTEX_WAKE_BITSET])],
    ),
    allow(Sysno::restart_syscall, &[]),
    allow(
        Sysno::write,
        &[OneOf(Low(0), &[WAKE_FD as u32, SERVICE_FD as u32])],
    ),
    allow(Sysno::read, &[OneOf(Low(0), &[SERVICE_FD as u32])]),
    allow(Sysno::mprotect, &[]),
    // Of the descriptors, only the enclave's can be mapped.
    allow(Sysno::mmap, &[OneOf(Low(3), &[REMAP])]),
    allow(Sysno::timer_settime, &[]),
    allow(Sysno::arch_prctl, &[OneOf(Low(0), &[ARCH_SET_CPUID])]),
    allow(Sysno::exit_group, &[]),
];

/// Puts all threads of the process under the filter.
pub fn install() {
    let filter = Filter {
        required: &[AtLeast(InstructionPointer, ABOVE)],
        rules: ALLOWED,
        otherwise: Action::Trap,
    };
    let mut buffer = [Instruction::default(); 128];
    let program = filter.assemble(&mut buffer);
    let flags = SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    let (mode, program) = (
        SECCOMP_SET_MODE_FILTER as usize,
        &raw const program as usize,
    );
    // SAFETY: `program` is a `struct sock_fprog` that borrows `buffer`, and both are only read.
    unsafe { call_or_exit(Sysno::seccomp, [mode, flags as usize, program]) };
}
