//! A thread that runs one TCS, and the ENCLU stub with its asynchronous exit pointer.
//!
//! The kernel's vDSO has a stub too, but its pointer leads straight back in. Ours comes
//! back to [`Thread::run`], which can first make a nested entry, and so preempt.

use core::arch::{asm, global_asm};
use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::enclave::leaf::{EENTER, ERESUME};
use limen_protocol::enclave::{Exit, FAULT, TICK};
use limen_protocol::layout::Counter;
use limen_protocol::plan::InjectedFault;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use crate::runtime::{call_or_exit, fatal};
use crate::signals::{Purpose, Timer};
use crate::start::{HOST, allocate, plan, region};
use crate::{emulator, exits, forbidden, inject};

/// The size of a thread's stack, and of the one for its signals.
pub const STACK: usize = 64 << 10;
/// The timer's period in CPU time. The host rounds it up to its own tick.
const PERIOD_NS: usize = 1_000_000;

/// It lies at the bottom of its signal stack, and GS points to it outside the enclave.
#[repr(C)]
pub struct Thread {
    /// The stub's stack pointer, since an enclave can leave with any.
    stack_pointer: Cell<u64>,
    index: usize,
    tcs: u64,
    /// [`TICK`] and [`FAULT`], which the signal handler sets.
    pub pending: AtomicU64,
    pub cpu: emulator::Cpu,
}

global_asm!(
    ".globl limen_enclu, limen_enclu_instruction, limen_aep",
    // (words, leaf, TCS, flags). The words go in and come out in rdi, rsi, rdx and r8.
    "limen_enclu:",
    ".irp register, rbx, rbp, r12, r13, r14, r15, rdi",
    "    push \\register",
    ".endr",
    "    mov gs:[0], rsp",
    "    push rcx",
    "    popfq",
    "    mov rax, rsi",
    "    mov rbx, rdx",
    "    lea rcx, [rip + limen_aep]",
    "    mov r8, [rdi + 24]",
    "    mov rdx, [rdi + 16]",
    "    mov rsi, [rdi + 8]",
    "    mov rdi, [rdi]",
    "limen_enclu_instruction:",
    "    enclu",
    "    mov eax, 1",
    "    jmp 2f",
    "limen_aep:",
    "    xor eax, eax",
    "2:  mov rsp, gs:[0]",
    "    push 2",
    "    popfq",
    "    pop rcx",
    "    mov [rcx], rdi",
    "    mov [rcx + 8], rsi",
    "    mov [rcx + 16], rdx",
    "    mov [rcx + 24], r8",
    ".irp register, r15, r14, r13, r12, rbp, rbx",
    "    pop \\register",
    ".endr",
    "    ret",
);

unsafe extern "C" {
    /// True if the enclave left by EEXIT, and false after an asynchronous exit.
    fn limen_enclu(words: &mut [u64; 4], leaf: u64, tcs: u64, flags: u64) -> bool;
    pub safe static limen_enclu_instruction: u8;
    pub safe static limen_aep: u8;
}

impl Thread {
    pub fn new(index: usize, tcs: u64) -> &'static Self {
        let place = allocate(STACK) as *mut Self;
        // SAFETY: the memory is new, aligned and never unmapped.
        unsafe {
            place.write(Self {
                stack_pointer: Cell::new(0),
                index,
                tcs,
                pending: AtomicU64::new(0),
                cpu: emulator::Cpu::default(),
            });
            &*place
        }
    }

    /// Gives the calling thread its signal stack and its timer.
    pub fn attach(&'static self) {
        let (clock, period) = if inject::is(InjectedFault::Storm) {
            (CLOCK_MONOTONIC, inject::STORM_PERIOD_NS)
        } else {
            (CLOCK_THREAD_CPUTIME_ID, PERIOD_NS)
        };
        let stack = [&raw const *self as usize, 0, STACK];
        // SAFETY: `describe` checked for FSGSBASE, and `stack` is a `stack_t`.
        unsafe {
            asm!("wrgsbase {}", in(reg) self, options(nostack));
            call_or_exit(Sysno::sigaltstack, [stack.as_ptr() as usize]);
        }
        Timer::new(clock, Purpose::Tick).set(period, period);
        if plan().emulated != 0 {
            self.cpu.attach();
            forbidden::forbid();
        }
    }

    fn count(&self, counter: Counter) {
        region().counter(self.index, counter).fetch_add(1, Relaxed);
    }

    /// One stay in the enclave. Gives its words, unless the exit was asynchronous.
    fn enclu(&self, leaf: u64, mut words: [u64; 4]) -> Option<[u64; 4]> {
        exits::publish_time();
        let flags = inject::dirty_state();
        // SAFETY: the stub restores all that the ABI preserves, but for the control
        // words of the FPU, and we compute no floats.
        unsafe { limen_enclu(&mut words, leaf, self.tcs, flags) }.then_some(words)
    }

    /// Has the enclave look at the frame of an asynchronous exit.
    fn enter_nested(&self, why: u64) {
        let mut left = self.enclu(EENTER, [0, 0, why, 0]);
        // With both frames in use, the only way is back in.
        while left.is_none() {
            if self.pending.load(Relaxed) & FAULT != 0 {
                fatal(format_args!("the enclave's exception handler faulted"));
            }
            left = self.enclu(ERESUME, [0; 4]);
        }
        if let Some(words) = left.filter(|words| words[0] != Exit::Handled as u64) {
            exits::serve(words);
            fatal(format_args!("the enclave's exception handler made a call"));
        }
    }

    pub fn run(&self) -> ! {
        exits::publish_offsets();
        let mut left = self.enclu(EENTER, [&raw const HOST as u64, 0, 0, 0]);
        loop {
            if let Some(words) = left {
                self.count(Counter::Exits);
                let [first, second] = exits::serve(words);
                let ticked = self.pending.swap(0, Relaxed) & TICK;
                left = self.enclu(EENTER, [first, second, ticked, 0]);
                continue;
            }
            // With nothing pending it was an interrupt or a page fault that concerns the host alone.
            let why = self.pending.swap(0, Relaxed);
            if why != TICK {
                self.count(Counter::Traps);
            } else {
                self.count(Counter::Ticks);
                exits::publish_offsets();
            }
            if why != 0 {
                inject::interrupt(why, |why| self.enter_nested(why));
            }
            left = self.enclu(ERESUME, [0; 4]);
        }
    }
}
