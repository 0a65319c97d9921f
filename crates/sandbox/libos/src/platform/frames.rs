//! From the program's registers to a frame and back, as all back ends do it.

use core::arch::global_asm;
use core::mem::offset_of;

use super::local::Local;
use crate::cpu::Frame;
use crate::kernel;

// Offsets into a frame are those of `Registers`, and of `xmm` after them.
const _: () = assert!(offset_of!(Frame, xmm) == 144);

global_asm!(
    ".macro each_xmm operation",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "    \\operation xmm\\n, 144+16*\\n",
    ".endr",
    ".endm",
    // All but rsp, rip and rflags, at 120, 128 and 136.
    ".macro each_general operation",
    ".set place, 0",
    ".irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx",
    "    \\operation \\register, place",
    "    .set place, place + 8",
    ".endr",
    ".endm",
    ".macro put register, at; mov [rsp + \\at], \\register; .endm",
    ".macro get register, at; mov \\register, [rsp + \\at]; .endm",
    ".macro put_xmm register, at; movaps [rsp + \\at], \\register; .endm",
    ".macro get_xmm register, at; movaps \\register, [rsp + \\at]; .endm",
    ".globl limen_call, limen_first_resume, limen_interrupted",
    // As `syscall` has it, rcx is where to go on and r11 is free. The program's
    // stack is not touched, so neither is its red zone.
    "limen_call:",
    "    mov r11, rsp",
    "    mov rsp, gs:[{frame}]",
    "    put r11, 120",
    "    pushfq",
    "    pop r11",
    "    put rcx, 128",
    "    put r11, 136",
    "    each_general put",
    "    each_xmm put_xmm",
    "    test r11d, 0x400",
    "    jz 2f",
    "    cld",
    "2:  mov rdi, rsp",
    "    call {on_call}",
    // rsp is the frame. Unless that is as after a call, the back end sets rip, rsp and the flags.
    "limen_resume:",
    "    each_xmm get_xmm",
    "    each_general get",
    "    cmp rcx, [rsp + 128]",
    "    jne limen_resume_whole",
    "    cmp r11, [rsp + 136]",
    "    jne limen_resume_whole",
    "    push r11",
    "    popfq",
    "    get rsp, 120",
    "    jmp rcx",
    "limen_first_resume:",
    "    mov rdi, rsp",
    "    call {on_start}",
    "    jmp limen_resume",
    // rsp is a frame with the general registers. The others are still in the CPU.
    "limen_interrupted:",
    "    each_xmm put_xmm",
    "    mov rdi, rsp",
    "    call {on_interrupt}",
    "    jmp limen_resume",
    frame = const offset_of!(Local, frame),
    on_call = sym kernel::on_call,
    on_start = sym kernel::on_start,
    on_interrupt = sym super::back_end::on_interrupt,
);

unsafe extern "C" {
    safe static limen_call: u8;
    safe static limen_first_resume: u8;
}

/// Where a rewritten site jumps, with the address to return to in rcx.
pub fn call_entry() -> usize {
    &raw const limen_call as usize
}

/// Where a new thread starts, with its frame on top of the stack.
pub fn first_resume() -> usize {
    &raw const limen_first_resume as usize
}
