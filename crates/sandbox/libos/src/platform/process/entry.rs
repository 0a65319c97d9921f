//! The way into the library OS by a signal: for a trapped call, a fault or the timer.

use core::arch::global_asm;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::layout::Counter;
use linux_raw_sys::general::{
    SI_TIMER, SI_USER, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGURG,
};
use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;
use syscalls::Sysno;

use super::{channel, clock, gate, local, region, signals};
use crate::cpu::{COMPONENTS, Context, Frame};
use crate::platform::Interrupt;
use crate::runtime::{OWN_FAILURE, fatal};
use crate::task::signal::Info;
use crate::{kernel, link};

/// The timer's signal.
pub const TICK: u32 = SIGURG;
/// Interrupts are enabled, and bit 1 is always set.
const CLEAN_FLAGS: usize = 0x202;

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
    safe static limen_interrupted: u8;
    safe static limen_access: u8;
    safe static limen_access_end: u8;
    fn limen_leave_handler(frame: *mut Frame, extended: usize, components: u32) -> !;
}

pub extern "C" fn on_interrupt(frame: &mut Frame) {
    kernel::on_interrupt(frame, local().own.interrupt.get());
}

/// The kernel sends `SIGPIPE` to our thread. The write's caller sends it to the program's instead.
fn is_own_broken_pipe(info: &Info) -> bool {
    (info.signal, info.code) == (SIGPIPE, SI_USER as i32)
        && info.fields[0] as u32 == link::real_pid()
}

/// The handler of all signals, on the virtual processor's own stack for them.
pub extern "C" fn on_signal(signal: u32, info: &Info, context: &mut Context) {
    let (local, rip) = (local(), context.registers.rip);
    if local.own.watchdog.takes(info) {
        return;
    }
    // Only the host's kernel says that the code is positive.
    let ticked = info.code <= 0
        || !matches!(
            signal,
            SIGSYS | SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGTRAP
        );
    if ticked && !(signal == TICK && info.code == SI_TIMER) && !is_own_broken_pipe(info) {
        signals::push(info);
        gate::interrupt(&mut context.registers);
        if region().libos_wakeup().needs_wakeup() {
            channel::wake_sleeper();
        }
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
        local.own.interrupt.set(match signal {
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
            if !ticked {
                limen_leave_handler(frame, context.extended, COMPONENTS.load(Relaxed));
            }
        }
        // Only the kernel's own way back unblocks the other signals.
        (registers.rip, registers.rsp) = (&raw const limen_interrupted as usize, frame as usize);
        registers.rflags = CLEAN_FLAGS;
    } else if ticked {
        local.ticked.store(true, Relaxed);
    } else if matches!(signal, SIGSEGV | SIGBUS) && access.contains(&rip) {
        registers.rip = access.end;
    } else if signal == SIGSYS && clock::code().contains(&rip) {
        clock::avoid_vdso();
        // SAFETY: the vDSO asks for the call that `clock` asked of it.
        let done = unsafe { gate::call(Sysno::clock_gettime, [registers.rdi, registers.rsi]) };
        registers.rax = done.unwrap_or(usize::MAX);
    } else if signal == SIGSYS && registers.rax == Sysno::restart_syscall as usize {
        // A stop has interrupted a wait with a timeout. Its caller will make it anew.
        registers.rax = gate::INTERRUPTED;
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
