//! The one `syscall` instruction from which the filter lets anything through.

use core::arch::{asm, global_asm};

use syscalls::Sysno;

use crate::{Errno, Result};

global_asm!(
    ".globl limen_gate, limen_gate_return, limen_signal_return, limen_thread",
    "limen_signal_return:",
    "    mov eax, {sigreturn}",
    "limen_gate:",
    "    syscall",
    "limen_gate_return:",
    "    ret",
    // A new thread returns from the gate to here, with an argument and a function on its stack.
    "limen_thread:",
    "    pop rdi",
    "    pop rax",
    "    call rax",
    sigreturn = const Sysno::rt_sigreturn as u32,
);

unsafe extern "C" {
    /// The address that seccomp sees for a call through the gate.
    pub safe static limen_gate_return: u8;
    /// Where a signal handler of the library OS returns to.
    pub safe static limen_signal_return: u8;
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
