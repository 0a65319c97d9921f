//! The seccomp filter. The program can take this process over, so each call here
//! must be harmless in hostile hands. All others trap, as do all from the enclave's
//! addresses, which is how the emulator learns of them.

use limen_protocol::layout::WAKE_FD;
use linux_raw_sys::general::*;
use linux_raw_sys::ptrace::*;
use syscalls::Sysno;

use crate::forbidden::ARCH_SET_CPUID;
use crate::runtime::must;

/// The high half of an address above any enclave.
const ABOVE: u32 = 1 << 8;

/// A call, an argument's index, and the range of its low 32 bits.
const ALLOWED: &[(Sysno, u32, u32, u32)] = &[
    (Sysno::rt_sigreturn, 0, 0, u32::MAX),
    (Sysno::clock_gettime, 0, 0, CLOCK_TAI),
    (Sysno::sched_yield, 0, 0, u32::MAX),
    (Sysno::futex, 1, FUTEX_WAIT_BITSET, FUTEX_WAKE_BITSET),
    (Sysno::restart_syscall, 0, 0, u32::MAX),
    (Sysno::write, 0, WAKE_FD as u32, WAKE_FD as u32),
    (Sysno::mprotect, 0, 0, u32::MAX),
    (Sysno::arch_prctl, 0, ARCH_SET_CPUID, ARCH_SET_CPUID),
    (Sysno::exit_group, 0, 0, u32::MAX),
];

/// Puts all threads of the process under the filter.
pub fn install() {
    let step = |code: u32, k, jt, jf| sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    // Offsets are those of `struct seccomp_data`.
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let jump = |test, value, yes, no| step(BPF_JMP | test | BPF_K, value, yes, no);
    let [trap, allow] =
        [SECCOMP_RET_TRAP, SECCOMP_RET_ALLOW].map(|k| step(BPF_RET | BPF_K, k, 0, 0));

    let mut program = [[trap; 6]; ALLOWED.len() + 2];
    program[0] = [
        load(4),
        jump(BPF_JEQ, AUDIT_ARCH_X86_64, 0, 2),
        load(12),
        jump(BPF_JGE, ABOVE, 1, 0),
        trap,
        load(0),
    ];
    for (row, &(call, argument, least, most)) in program[1..].iter_mut().zip(ALLOWED) {
        *row = [
            jump(BPF_JEQ, call as u32, 0, 5),
            load(16 + 8 * argument),
            jump(BPF_JGE, least, 0, 2),
            jump(BPF_JGT, most, 1, 0),
            allow,
            trap,
        ];
    }
    let header = [program.as_flattened().len(), program.as_ptr() as usize];
    let flags = SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    let (mode, header) = (SECCOMP_SET_MODE_FILTER as usize, header.as_ptr() as usize);
    // SAFETY: `header` is a `struct sock_fprog` for `program`, and both are only read.
    unsafe { must(Sysno::seccomp, [mode, flags as usize, header]) };
}
