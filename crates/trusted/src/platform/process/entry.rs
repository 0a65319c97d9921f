//! The ways into the trusted half and out again: a jump from a rewritten call
//! site, or a signal for a trapped call, a fault or the timer.

use core::arch::global_asm;
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;

use limen_ring::layout::Counter;
use linux_raw_sys::general::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGURG};
use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;
use syscalls::Sysno;

use super::{Local, clock, gate, local, region};
use crate::cpu::{COMPONENTS, Context, Frame};
use crate::kernel;
use crate::platform::Interrupt;
use crate::runtime::{OWN_FAILURE, give_up};
use crate::task::signal::{self, Info};

/// The timer's signal.
pub const TICK: u32 = SIGURG;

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
    ".globl limen_call, limen_first_resume, limen_leave_handler",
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
    // rsp is the frame.
    "limen_resume:",
    "    each_xmm get_xmm",
    "    each_general get",
    "    cmp rcx, [rsp + 128]",
    "    jne 3f",
    "    cmp r11, [rsp + 136]",
    "    jne 3f",
    "    push r11",
    "    popfq",
    "    get rsp, 120",
    "    jmp rcx",
    // Not after a call: only iretq sets rip, rsp and the flags with no register to spare.
    "3:  mov ecx, ss",
    "    push rcx",
    "    push [rsp + 8 + 120]",
    "    push [rsp + 16 + 136]",
    "    mov ecx, cs",
    "    push rcx",
    "    push [rsp + 32 + 128]",
    "    get rcx, 40+112",
    "    iretq",
    "limen_first_resume:",
    "    mov rdi, rsp",
    "    call {on_start}",
    "    jmp limen_resume",
    // (frame, XSAVE area, components). The handler's frame is dropped: it blocked no signal.
    "limen_leave_handler:",
    "    mov eax, edx",
    "    xor edx, edx",
    "    xrstor64 [rsi]",
    "    mov rsp, rdi",
    "    each_xmm put_xmm",
    "    call {on_interrupt}",
    "    jmp limen_resume",
    frame = const offset_of!(Local, frame),
    on_call = sym kernel::on_call,
    on_start = sym kernel::on_start,
    on_interrupt = sym on_interrupt,
);

unsafe extern "C" {
    safe static __ehdr_start: u8;
    safe static _etext: u8;
    safe static limen_access: u8;
    safe static limen_access_end: u8;
    safe static limen_call: u8;
    safe static limen_first_resume: u8;
    fn limen_leave_handler(frame: *mut Frame, extended: usize, components: u32) -> !;
}

/// Where a rewritten site jumps, with the address to return to in rcx.
pub fn call_entry() -> usize {
    &raw const limen_call as usize
}

/// Where a new thread starts, with its frame on top of the stack.
pub fn first_resume() -> usize {
    &raw const limen_first_resume as usize
}

extern "C" fn on_interrupt(frame: &mut Frame) {
    kernel::on_interrupt(frame, local().interrupt.get());
}

/// The handler of all signals, on the virtual processor's own stack for them.
pub extern "C" fn on_signal(signal: u32, info: &Info, context: &mut Context) {
    let (local, rip) = (local(), context.registers.rip);
    // Only the host's kernel says that the code is positive.
    let ticked = info.code <= 0
        || !matches!(
            signal,
            SIGSYS | SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGTRAP
        );
    // Someone has signalled this process instead of `limen run`, and means the program.
    if ticked && signal != TICK {
        region().signals().fetch_or(signal::bit(signal), Relaxed);
    }
    local.count(if ticked {
        Counter::Ticks
    } else {
        Counter::Traps
    });

    let image = &raw const __ehdr_start as usize..&raw const _etext as usize;
    let access = &raw const limen_access as usize..&raw const limen_access_end as usize;
    let registers = &mut context.registers;
    if !image.contains(&rip) && !clock::code().contains(&rip) {
        local.interrupt.set(match signal {
            _ if ticked => Interrupt::Tick,
            SIGSYS if (info.fields[1] >> 32) as u32 == AUDIT_ARCH_X86_64 => Interrupt::Call,
            SIGSYS => Interrupt::ForeignCall,
            _ => Interrupt::Fault(*info, context.fault),
        });
        let frame = local.frame.get();
        // SAFETY: the program was running, so its kernel stack is idle, and nothing
        // on this stack needs dropping. The host's kernel wrote the XSAVE area.
        unsafe {
            (*frame).registers = *registers;
            limen_leave_handler(frame, context.extended, COMPONENTS.load(Relaxed));
        }
    } else if ticked {
        local.ticked.store(true, Relaxed);
    } else if matches!(signal, SIGSEGV | SIGBUS) && access.contains(&rip) {
        registers.rip = access.end;
    } else if signal == SIGSYS && clock::code().contains(&rip) {
        clock::avoid_vdso();
        // SAFETY: the vDSO asks for the call that `clock` asked of it.
        let done = unsafe { gate::call(Sysno::clock_gettime, [registers.rdi, registers.rsi]) };
        registers.rax = done.unwrap_or(usize::MAX);
    } else if signal == SIGSYS {
        let number = registers.rax;
        let why =
            format_args!("the filter refused system call {number} from the trusted half's code");
        give_up(OWN_FAILURE, why);
    } else {
        let (offset, address) = (rip.wrapping_sub(image.start), context.fault.address);
        let why =
            format_args!("signal {signal} in the trusted half at +{offset:#x}, for {address:#x}");
        give_up(OWN_FAILURE, why);
    }
}
