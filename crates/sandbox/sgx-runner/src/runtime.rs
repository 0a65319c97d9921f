//! What no C library provides here: a start, system calls, `memcpy` and a way to die.

use core::arch::{asm, global_asm};
use core::fmt;

use limen_protocol::image::set_exit_message;
use syscalls::{Errno, Sysno};

use crate::start;

/// The status for a failure of the run itself.
pub const OWN_FAILURE: usize = 125;

limen_protocol::entry_point!(start::start);

// Which of these the compiler calls depends on its version.
global_asm!(
    ".globl memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality",
    // Forwards is right unless the target starts inside the source.
    "memmove:",
    "    mov rax, rdi",
    "    sub rax, rsi",
    "    cmp rax, rdx",
    "    jae 3f",
    "2:  mov al, [rsi + rdx - 1]",
    "    mov [rdi + rdx - 1], al",
    "    dec rdx",
    "    jnz 2b",
    "3:",
    "memcpy:",
    "    mov rax, rdi",
    "    mov rcx, rdx",
    "    rep movsb",
    "    ret",
    "memset:",
    "    mov rcx, rdx",
    "    mov rdx, rdi",
    "    mov eax, esi",
    "    rep stosb",
    "    mov rax, rdx",
    "    ret",
    "memcmp:",
    "bcmp:",
    "    mov rcx, rdx",
    "    xor eax, eax",
    "    repe cmpsb",
    "    setb al",
    "    seta cl",
    "    sub al, cl",
    "    movsx eax, al",
    "    ret",
    "strlen:",
    "    xor eax, eax",
    "    or rcx, -1",
    "    repne scasb",
    "    not rcx",
    "    lea rax, [rcx - 1]",
    "    ret",
    "rust_eh_personality:",
    "    ud2",
);

/// Makes a system call.
///
/// # Safety
/// It must touch only memory that the caller may, in the way that the caller may.
pub unsafe fn call<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result<usize, Errno> {
    let [a, b, c, d, e, f] = core::array::from_fn(|n| arguments.get(n).copied().unwrap_or(0));
    // SAFETY: the caller vouches for what the call does to memory.
    Errno::from_ret(unsafe { syscalls::raw::syscall6(number, a, b, c, d, e, f) })
}

/// A call without which the run cannot go on.
///
/// # Safety
/// As for [`call`].
pub unsafe fn call_or_exit<const N: usize>(number: Sysno, arguments: [usize; N]) -> usize {
    // SAFETY: the caller vouches for what the call does to memory.
    unsafe { call(number, arguments) }.unwrap_or_else(|errno| {
        let (name, errno) = (number.name(), errno.name().unwrap_or("an error"));
        fatal(format_args!("the enclave's runner got {errno} from {name}"))
    })
}

pub fn exit(status: usize) -> ! {
    // SAFETY: it touches no memory, and does not return.
    unsafe {
        asm!("syscall", in("eax") Sysno::exit_group as u32, in("rdi") status, options(noreturn))
    }
}

/// Ends the run, and leaves the reason for the delegate to print.
pub fn fatal(why: fmt::Arguments<'_>) -> ! {
    set_exit_message(start::region(), why);
    exit(OWN_FAILURE)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    fatal(format_args!("the enclave's runner {info}"))
}
