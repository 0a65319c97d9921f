//! The way into the library OS by a signal: for a trapped call, a fault or the timer.

use core::arch::global_asm;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::layout::Counter;
use linux_raw_sys::general::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGURG};
use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;
use syscalls::Sysno;

use super::{clock, gate, local, region};
use crate::cpu::{COMPONENTS, Context, Frame};
use crate::kernel;
use crate::platform::Interrupt;
use crate::runtime::{OWN_FAILURE, fatal};
use crate::task::signal::{self, Info};

/// The timer's signal.
pub const TICK: u32 = SIGURG;

global_asm!(
    ".globl limen_resume_whole, limen_leave_handler",
    // Only iretq sets rip, rsp and the flags with no register to spare.
    "limen_resume_whole:",
    "    mov ecx, ss",
    "    push rcx",
    "    push [rsp + 8 + 120]",
    "    push [rsp + 16 + 136]",
    "    mov ecx, cs",
    "    push rcx",
    "    push [rsp + 32 + 128]",
    "    mov rcx, [rsp + 40 + 112]",
    "    iretq",
    // (frame, XSAVE area, components). The handler's frame is dropped: it blocked no signal.
    "limen_leave_handler:",
    "    mov eax, edx",
    "    xor edx, edx",
    "    xrstor64 [rsi]",
    "    mov rsp, rdi",
    "    jmp limen_interrupted",
);

unsafe extern "C" {
    safe static __ehdr_start: u8;
    safe static _etext: u8;
    safe static limen_access: u8;
    safe static limen_access_end: u8;
    fn limen_leave_handler(frame: *mut Frame, extended: usize, components: u32) -> !;
}

pub extern "C" fn on_interrupt(frame: &mut Frame) {
    kernel::on_interrupt(frame, local().own.get());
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
        local.own.set(match signal {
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
        fatal(
            OWN_FAILURE,
            format_args!("the filter refused system call {number} from the library OS's code"),
        );
    } else {
        let (offset, address) = (rip.wrapping_sub(image.start), context.fault.address);
        fatal(
            OWN_FAILURE,
            format_args!("signal {signal} in the library OS at +{offset:#x}, for {address:#x}"),
        );
    }
}
