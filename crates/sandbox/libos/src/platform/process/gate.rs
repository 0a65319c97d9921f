//! The one `syscall` instruction from which the filter lets anything through.

use core::arch::{asm, global_asm};

use syscalls::Sysno;

use crate::cpu::Registers;
use crate::{Errno, Result};

/// No address that `syscall` could leave in rcx.
const WAITS: usize = 1 << 63;
/// `EINTR`, as the kernel gives it.
pub const INTERRUPTED: usize = 4usize.wrapping_neg();

global_asm!(
    ".globl limen_gate, limen_gate_return, limen_signal_return, limen_thread, limen_wait",
    // For a call that no signal may be queued before. rcx is `WAITS` until the kernel has the call.
    "limen_wait:",
    "    cmp byte ptr [rip + {queue}], 0",
    "    je limen_gate",
    "    mov rax, {interrupted}",
    "    mov ecx, 0",
    "    ret",
    "limen_signal_return:",
    "    mov eax, {sigreturn}",
    "limen_gate:",
    "    syscall",
    "limen_gate_return:",
    "    ret",
    // A new thread returns from the gate to here, with an argument, a function and its id on its stack.
    "limen_thread:",
    "    pop rdi",
    "    pop rax",
    "    pop rsi",
    "    call rax",
    sigreturn = const Sysno::rt_sigreturn as u32,
    queue = sym super::signals::QUEUE,
    interrupted = const INTERRUPTED as isize,
);

unsafe extern "C" {
    /// The address that seccomp sees for a call through the gate.
    pub safe static limen_gate_return: u8;
    /// Where a signal handler of the library OS returns to.
    pub safe static limen_signal_return: u8;
    safe static limen_wait: u8;
    /// Where a new thread starts.
    pub safe static limen_thread: u8;
}

/// Makes a real system call.
///
/// # Safety
/// Whatever it does to memory must be sound.
#[inline]
pub unsafe fn call<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: usize;
    // SAFETY: the registers are those of the system call ABI; the rest is the caller's.
    unsafe {
        asm!(
            "call limen_gate",
            inout("rax") number as usize => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            out("rcx") _, out("r11") _,
        );
    }
    Errno::from_ret(result)
}

/// As [`call`], but fails with `EINTR` if a signal is in the queue, or comes before the call ends.
///
/// # Safety
/// As for [`call`].
#[inline]
pub unsafe fn wait<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: usize;
    // SAFETY: the registers are those of the system call ABI, and the contract covers memory.
    unsafe {
        asm!(
            "call limen_wait",
            inout("rax") number as usize => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            inout("rcx") WAITS => _, out("r11") _,
        );
    }
    Errno::from_ret(result)
}

/// For the handler: ends a [`wait`] that has looked at the queue, but has yet to enter the kernel.
pub fn interrupt(registers: &mut Registers) {
    let end = &raw const limen_gate_return as usize;
    if registers.rcx == WAITS && (&raw const limen_wait as usize..end).contains(&registers.rip) {
        (registers.rip, registers.rax, registers.rcx) = (end, INTERRUPTED, 0);
    }
}
