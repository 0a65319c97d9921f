//! The enclave's one entry point and its one EEXIT.
//!
//! An entry believes rax, rbx and GS, which the CPU has set. With no SSA frame in use it is a
//! thread's first, or the return from an exit. With one in use it is nested, and looks at that
//! frame. It may come at any instruction, so it has a stack of its own and never uses the
//! interrupted one. A second level cannot happen: the TCS has no frame for it.

use core::arch::global_asm;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use limen_protocol::enclave::leaf::EEXIT;
use limen_protocol::enclave::{Exit, PAGE, Ssa, TICK, XFRM, area};

use super::{Own, exceptions, start};
use crate::cpu::Extended;
use crate::platform::local::{Local, local};

/// What the code below keeps for a thread.
#[repr(C)]
pub struct Gate {
    /// The state of the FPU and the vector registers during an exit.
    extended: Extended,
    /// The stack pointer during an exit, and otherwise 0.
    parked: usize,
    has_started: usize,
    /// Where to leave to, with rsp and rbp.
    host: [usize; 3],
    /// Where the program goes on.
    target: usize,
}

const DOOR: usize = offset_of!(Local, own) + offset_of!(Own, gate);
const _: () = assert!(size_of::<Local>() <= PAGE);

static INITIAL: Extended = Extended::initial();
static HAS_ENDED: AtomicBool = AtomicBool::new(false);
/// What a refusal says: see [`Exit::Refused`].
static OUTCOME: AtomicU32 = AtomicU32::new(0);

global_asm!(
    ".globl _start, limen_exit, limen_leave, limen_resume_whole",
    ".macro restore_extended from; mov eax, {components}; xor edx, edx; xrstor64 \\from; .endm",
    "_start:",
    "    mov gs:[{host}], rcx",
    "    mov gs:[{host} + 8], rsp",
    "    mov gs:[{host} + 16], rbp",
    "    mov r9, rax",
    "    mov r10, rdx",
    // The base is not measured, and the builder has relocated the image for 0.
    "    lea r8, [rip + __ehdr_start]",
    "    cmp r8, [r8 - {page}]",
    "    jne 4f",
    "    cmp byte ptr [rip + {has_ended}], 0",
    "    jne 4f",
    "    lea rsp, [rbx - {handler_stack}]",
    "    test r9, r9",
    "    jnz 2f",
    "    xor esp, esp",
    "    xchg rsp, gs:[{parked}]",
    "    test rsp, rsp",
    "    jnz 3f",
    "    bts qword ptr gs:[{has_started}], 0",
    "    jc 4f",
    "    lea rsp, [rbx - {stack}]",
    // Clears DF and AC, and all else that the host may have set.
    "2:  push 2",
    "    popfq",
    "    restore_extended [rip+{initial}]",
    "    mov rsi, rbx",
    "    mov rdx, r10",
    "    mov rcx, r9",
    "    call {enter}",
    // Returns from limen_exit.
    "3:  push 2",
    "    popfq",
    "    restore_extended gs:[{extended}]",
    "    pop rax",
    "    wrfsbase rax",
    ".irp register, r15, r14, r13, r12, rbp, rbx, rax",
    "    pop \\register",
    ".endr",
    "    mov [rax], rdi",
    "    mov [rax + 8], rsi",
    "    mov [rax + 16], r10",
    "    ret",
    "4:  mov edi, {refused}",
    "    mov esi, [rip + {outcome}]",
    // (reason, argument), for good.
    "limen_leave:",
    "    xor r10d, r10d",
    "    xor r8d, r8d",
    "    jmp 5f",
    // (four words to say, of which three come back).
    "limen_exit:",
    ".irp register, rdi, rbx, rbp, r12, r13, r14, r15",
    "    push \\register",
    ".endr",
    "    rdfsbase rax",
    "    push rax",
    "    mov eax, {components}",
    "    xor edx, edx",
    "    xsave64 gs:[{extended}]",
    "    mov gs:[{parked}], rsp",
    "    mov r8, [rdi + 24]",
    "    mov r10, [rdi + 16]",
    "    mov rsi, [rdi + 8]",
    "    mov rdi, [rdi]",
    // EEXIT clears nothing itself.
    "5:  restore_extended [rip+{initial}]",
    "    mov rdx, r10",
    "    mov rbx, gs:[{host}]",
    "    mov rsp, gs:[{host} + 8]",
    "    mov rbp, gs:[{host} + 16]",
    ".irp register, ecx, r9d, r10d, r11d, r12d, r13d, r14d, r15d",
    "    sub \\register, \\register",
    ".endr",
    "    mov eax, {eexit}",
    "    enclu",
    // An enclave has no iretq. Offsets are those of `Registers`.
    "limen_resume_whole:",
    "    mov rcx, [rsp + 128]",
    "    mov gs:[{target}], rcx",
    "    mov rcx, [rsp + 112]",
    "    push [rsp + 136]",
    "    popfq",
    "    mov rsp, [rsp + 120]",
    "    jmp qword ptr gs:[{target}]",
    extended = const DOOR + offset_of!(Gate, extended),
    parked = const DOOR + offset_of!(Gate, parked),
    has_started = const DOOR + offset_of!(Gate, has_started),
    host = const DOOR + offset_of!(Gate, host),
    target = const DOOR + offset_of!(Gate, target),
    handler_stack = const area::TCS - area::HANDLER_STACK.end,
    stack = const area::TCS - area::STACK.end,
    page = const PAGE,
    components = const XFRM,
    refused = const Exit::Refused as u32,
    eexit = const EEXIT,
    initial = sym INITIAL,
    has_ended = sym HAS_ENDED,
    outcome = sym OUTCOME,
    enter = sym enter,
);

unsafe extern "C" {
    /// To its caller it is an ordinary function that keeps all vector registers.
    safe fn limen_exit(words: &mut [u64; 4]);
    safe fn limen_leave(reason: u64, argument: u64) -> !;
}

/// A first entry or a nested one. `host` and `why` are the host's word.
extern "C" fn enter(host: usize, tcs: usize, why: u64, depth: u64) -> ! {
    let area = tcs - area::TCS;
    let local = (area + area::LOCAL) as *mut Local;
    // SAFETY: the CPU has checked the TCS, so this is its thread's page, whose zeroes are a
    // `Local`. A nested entry can come before the first has got here, so both write it.
    unsafe { (*local).this = local };
    if depth == 0 {
        start::start(host, area);
    }
    // SAFETY: the frame of the interrupted code, which cannot run before we have left.
    exceptions::look_at(unsafe { &mut *((area + area::SSA) as *mut Ssa) }, why);
    limen_leave(Exit::Handled as u64, 0)
}

/// Leaves the enclave, and gives what the host says when it enters again.
pub fn leave<const N: usize>(reason: Exit, arguments: [u64; N]) -> [u64; 2] {
    let mut words = [reason as u64, 0, 0, 0];
    words[1..=N].copy_from_slice(&arguments);
    limen_exit(&mut words);
    if words[2] & TICK != 0 {
        local().ticked.store(true, Relaxed);
    }
    [words[0], words[1]]
}

/// Ends the enclave where there is no region to say why in.
pub fn refuse() -> ! {
    HAS_ENDED.store(true, Relaxed);
    limen_leave(Exit::Refused as u64, 0)
}

/// Ends the library OS and the program. Every later entry is refused.
pub fn exit(status: i32) -> ! {
    super::reservations::explain_exit(status);
    OUTCOME.store(u32::from(status as u8) + 1, Relaxed);
    // Release: an entry that sees the end must see the outcome, which it loads next.
    HAS_ENDED.store(true, Release);
    limen_leave(Exit::End as u64, (status as u8).into())
}
