//! The handler of all signals. By the time that it runs, the CPU or the emulator
//! has made the asynchronous exit, so it only notes why.

use core::arch::global_asm;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::enclave::{FAULT, TICK};
use linux_raw_sys::general::*;
use syscalls::Sysno;

use crate::emulator;
use crate::runtime::{call_or_exit, fatal};
use crate::start::{plan, region};
use crate::thread::{Thread, limen_aep, limen_enclu_instruction};

/// The timers' signal.
const TIMER: u32 = SIGURG;

/// What a timer's signal stands for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// The enclave is to preempt its thread.
    Tick,
    /// An interrupt of the emulated CPU.
    Interrupt,
}

/// A timer that signals the thread that has made it.
#[derive(Clone, Copy, Default)]
pub struct Timer(u32);

impl Timer {
    pub fn new(clock: u32, purpose: Purpose) -> Self {
        let (mut event, mut timer) = ([0u32; 16], Self(0));
        // SAFETY: `event` is a `struct sigevent`, and `timer` has room for an id.
        unsafe {
            let thread = call_or_exit(Sysno::gettid, []) as u32;
            event[..5].copy_from_slice(&[purpose as u32, 0, TIMER, SIGEV_THREAD_ID, thread]);
            let (event, id) = (event.as_ptr() as usize, &raw mut timer.0 as usize);
            call_or_exit(Sysno::timer_create, [clock as usize, event, id]);
        }
        timer
    }

    /// Both are in nanoseconds, below a second. With a period of 0 it expires once.
    pub fn set(self, first: usize, period: usize) {
        let times = [0, period, 0, first];
        let arguments = [self.0 as usize, 0, times.as_ptr() as usize];
        // SAFETY: it reads a `struct itimerspec`.
        unsafe { call_or_exit(Sysno::timer_settime, arguments) };
    }
}

/// Linux's `struct ucontext`, as far as it is used.
#[repr(C)]
pub struct Context {
    flags_and_link: [u64; 2],
    /// The signal stack's bottom.
    thread: &'static Thread,
    stack: [u64; 2],
    pub r8_to_r15: [u64; 8],
    pub rdi: u64,
    pub rsi: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub rdx: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rsp: u64,
    pub rip: u64,
    pub rflags: u64,
    segments: u64,
    pub error: u64,
    pub vector: u64,
    old_mask: u64,
    pub address: u64,
    /// An XSAVE area in the standard format.
    pub extended: *mut u8,
}

global_asm!(
    ".globl limen_signal, limen_signal_return",
    // The kernel leaves the alignment check on.
    "limen_signal:",
    "    push 2",
    "    popfq",
    "    jmp {on_signal}",
    "limen_signal_return:",
    "    mov eax, {sigreturn}",
    "    syscall",
    on_signal = sym on_signal,
    sigreturn = const Sysno::rt_sigreturn as u32,
);

unsafe extern "C" {
    safe static limen_signal: u8;
    safe static limen_signal_return: u8;
}

pub fn install() {
    let flags = (SA_SIGINFO | SA_ONSTACK | SA_RESTORER) as usize;
    let (handler, restorer) = (&raw const limen_signal, &raw const limen_signal_return);
    // With all signals blocked, an emulated instruction is as atomic as a real one.
    let action = [handler as usize, flags, restorer as usize, usize::MAX];
    for signal in (1..=64).filter(|signal| ![SIGKILL, SIGSTOP].contains(signal)) {
        let arguments = [signal as usize, action.as_ptr() as usize, 0, 8];
        // SAFETY: it reads a `struct sigaction`.
        unsafe { call_or_exit(Sysno::rt_sigaction, arguments) };
    }
}

extern "C" fn on_signal(signal: u32, &[_, _, code, .., value]: &[i32; 7], context: &mut Context) {
    // Only the kernel says that the code is positive.
    let faults = [SIGSYS, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP];
    let fault = (code > 0 && faults.contains(&signal)).then_some(signal);
    let thread = context.thread;
    if (signal, code, value) == (TIMER, SI_TIMER, Purpose::Interrupt as i32) {
        return thread.cpu.interrupt(context);
    }
    if plan().emulated != 0 && thread.cpu.step(context, fault) {
        return;
    }
    if fault.is_none() {
        if (signal, code) != (TIMER, SI_TIMER) {
            region().signals().fetch_or(1 << (signal - 1), Relaxed);
            let wakeup = region().libos_wakeup();
            if wakeup.needs_wakeup() {
                crate::exits::wake(wakeup.0.as_ptr() as u64);
            }
        }
        thread.pending.fetch_or(TICK, Relaxed);
    } else if context.rip == &raw const limen_aep as u64 {
        thread.pending.fetch_or(FAULT, Relaxed);
    } else if context.rip == &raw const limen_enclu_instruction as u64 {
        emulator::refuse(context.rax, "the CPU raised an exception");
    } else {
        fatal(format_args!("signal {signal} in the enclave's runner"));
    }
}
