//! Asynchronous exits: preemption, faults, and the instructions that an enclave may not run.
//!
//! The nested entry does as little as it can. If the program was running, it moves the SSA's
//! registers into the thread's frame, and puts the library OS's there instead. So ERESUME
//! arrives in the scheduler, which may go on with any thread.

use alloc::collections::BTreeMap;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::enclave::vector::*;
use limen_protocol::enclave::{CPUID_TRAP, Exit, FAULT, Ssa, TICK};
use limen_protocol::split;
use linux_raw_sys::general::*;

use super::entry::{leave, refuse};
use super::{memory, terms};
use crate::cpu::{Extended, Fault, Frame, Registers};
use crate::kernel;
use crate::lock::{self, Locked};
use crate::platform::Interrupt;
use crate::platform::local::{REGION, local};
use crate::runtime::{OWN_FAILURE, fatal};
use crate::task::signal::Info;

const RESUME_FLAG: u64 = 1 << 16;
/// Bits of a page fault's error code.
const ON_WRITE: u32 = 1 << 1;
const ON_FETCH: u32 = 1 << 4;
/// The most answers of CPUID that are remembered.
const MAX_ANSWERS: usize = 256;

unsafe extern "C" {
    safe static __ehdr_start: u8;
    safe static _etext: u8;
    safe static limen_interrupted: u8;
}

/// What the CPU has said of an exception.
#[derive(Clone, Copy)]
pub struct Exception {
    /// False for a mere interrupt.
    is_real: bool,
    /// The host says that it could not deal with it.
    is_claimed: bool,
    vector: u32,
    address: usize,
    /// The error code; for the FPU, its unmasked exceptions.
    error: u32,
}

impl Exception {
    /// Takes it from a frame, so that no second entry finds it there.
    fn take(ssa: &mut Ssa, why: u64) -> Self {
        let info = core::mem::take(&mut ssa.exit_info);
        let half = |at: usize| u32::from(ssa.extended[at]) | (u32::from(ssa.extended[at + 1]) << 8);
        let (control, status, mxcsr) = (half(0), half(2), half(24));
        Self {
            is_real: info & Ssa::VALID != 0,
            is_claimed: why & FAULT != 0,
            vector: info & 0xff,
            address: ssa.address as usize,
            error: match info & 0xff {
                PAGE_FAULT | PROTECTION => ssa.error,
                X87 => status & !control,
                SIMD => mxcsr & !(mxcsr >> 7),
                _ => 0,
            },
        }
    }
}

fn stop(why: core::fmt::Arguments<'_>) -> ! {
    if REGION.load(Relaxed).is_null() {
        refuse();
    }
    fatal(OWN_FAILURE, why)
}

/// The nested entry. It takes no lock, and makes no exit but its last.
pub fn look_at(ssa: &mut Ssa, why: u64) {
    let (local, exception) = (local(), Exception::take(ssa, why));
    if exception.is_claimed && !exception.is_real {
        stop(format_args!(
            "the host reports an exception that the CPU does not; without EXINFO, the program's SIGSEGV looks so too"
        ));
    }
    if why & TICK != 0 {
        local.ticked.store(true, Relaxed);
    }
    let image = &raw const __ehdr_start as u64..&raw const _etext as u64;
    if image.contains(&ssa.rip) {
        // The host may page the enclave, and the CPU reports those faults too.
        if exception.is_real && (exception.is_claimed || exception.vector != PAGE_FAULT) {
            let (vector, offset) = (exception.vector, ssa.rip - image.start);
            stop(format_args!(
                "exception {vector} in the library OS at +{offset:#x}: the host may have taken a page away"
            ));
        }
        return;
    }
    let [r8, r9, r10, r11, r12_to_r15 @ ..] = ssa.r8_to_r15.map(|it| it as usize);
    let registers = Registers {
        r8,
        r9,
        r10,
        r11,
        r12_to_r15,
        rdi: ssa.rdi as usize,
        rsi: ssa.rsi as usize,
        rbp: ssa.rbp as usize,
        rbx: ssa.rbx as usize,
        rdx: ssa.rdx as usize,
        rax: ssa.rax as usize,
        rcx: ssa.rcx as usize,
        rsp: ssa.rsp as usize,
        rip: ssa.rip as usize,
        rflags: (ssa.rflags & !RESUME_FLAG) as usize,
    };
    let frame = local.frame.get();
    // SAFETY: the program was running, so its kernel stack is idle.
    unsafe { (*frame).registers = registers };
    local.own.exception.set(exception);
    (ssa.rip, ssa.rsp, ssa.rflags) = (&raw const limen_interrupted as u64, frame as u64, 2);
}

/// Where ERESUME arrives after [`look_at`].
pub extern "C" fn on_interrupt(frame: &mut Frame) {
    let (exception, mut interrupt) = (local().own.exception.get(), Interrupt::Tick);
    if exception.is_real {
        // Under the lock, neither the page map nor a call site is in the midst of a change.
        let held = lock::acquire();
        interrupt = explain(&mut frame.registers, exception).unwrap_or(interrupt);
        held.release();
    }
    kernel::on_interrupt(frame, interrupt);
}

/// What Linux would have made of an exception. `None` if the program can just go on.
fn explain(registers: &mut Registers, mut it: Exception) -> Option<Interrupt> {
    let rip = registers.rip;
    let (signal, code, address) = match it.vector {
        INVALID_OPCODE => {
            let byte = |n| memory::code(rip + n);
            match [byte(0), byte(1), byte(2)] {
                [0x0f, 0x05, _] => {
                    registers.rip += 2;
                    (registers.rcx, registers.r11) = (registers.rip, registers.rflags);
                    return Some(Interrupt::Call);
                }
                [0xcd, 0x80, _] => {
                    registers.rip += 2;
                    return Some(Interrupt::ForeignCall);
                }
                // It was a `syscall`, which another thread has rewritten since.
                [0xe9, ..] => return None,
                code if emulate(registers, code) => return None,
                [0xcc, ..] => {
                    (registers.rip, it.vector) = (rip + 1, BREAKPOINT);
                    (SIGTRAP, SI_KERNEL, 0)
                }
                _ => (SIGILL, ILL_ILLOPN, rip),
            }
        }
        PAGE_FAULT => (SIGSEGV, page_fault(&it)?, it.address),
        PROTECTION if rip as u64 >= terms::config().size => (SIGSEGV, SEGV_MAPERR, rip),
        DIVIDE => (SIGFPE, FPE_INTDIV, rip),
        X87 | SIMD => {
            let kinds = [
                (1, FPE_FLTINV),
                (4, FPE_FLTDIV),
                (8, FPE_FLTOVF),
                (0x12, FPE_FLTUND),
            ];
            let found = kinds.into_iter().find(|kind| it.error & kind.0 != 0);
            (SIGFPE, found.map_or(FPE_FLTRES, |kind| kind.1), rip)
        }
        DEBUG | BREAKPOINT => (SIGTRAP, SI_KERNEL, 0),
        ALIGNMENT => (SIGBUS, BUS_ADRALN, 0),
        _ => (SIGSEGV, SI_KERNEL, 0),
    };
    let is_page_fault = it.vector == PAGE_FAULT;
    let fault = Fault {
        error: if is_page_fault { it.error as usize } else { 0 },
        vector: it.vector as usize,
        old_mask: 0,
        address: if is_page_fault { it.address } else { 0 },
    };
    let info = Info::new(signal, code as i32, [address as u64, 0]);
    Some(Interrupt::Fault(info, fault))
}

/// The code of the program's SIGSEGV, if our own page map forbids the access.
/// The host can make any access fault, and that must never run a handler.
fn page_fault(it: &Exception) -> Option<u32> {
    /// For each processor, the state of the page map at its last fault that had no cause.
    static SUSPECTED: Locked<BTreeMap<usize, u64>> = Locked::new(BTreeMap::new());
    let needed = match it.error {
        error if error & ON_FETCH != 0 => PROT_EXEC,
        error if error & ON_WRITE != 0 => PROT_WRITE,
        _ => PROT_READ | PROT_WRITE | PROT_EXEC,
    };
    match memory::protection(it.address) {
        None => return Some(SEGV_MAPERR),
        Some(protection) if protection & needed == 0 => return Some(SEGV_ACCERR),
        Some(_) => {}
    }
    // Once, another thread may have been changing the page.
    let changes = memory::changes();
    if it.is_claimed && SUSPECTED.borrow_mut().insert(local().index, changes) == Some(changes) {
        stop(format_args!("the host has taken a page away"));
    }
    None
}

/// Does CPUID, RDTSC or RDTSCP, if `code` is one of them.
fn emulate(registers: &mut Registers, code: [u8; 3]) -> bool {
    let is_cpuid = matches!(code, [0x0f, 0xa2, _]) || code[..2] == CPUID_TRAP;
    if is_cpuid {
        let answer = cpuid(registers.rax as u32, registers.rcx as u32);
        [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(|it| it as usize);
    } else if matches!(code, [0x0f, 0x31, _] | [0x0f, 0x01, 0xf9]) {
        let (low, high) = split(super::cycles());
        (registers.rax, registers.rdx) = (low as usize, high as usize);
        if code[1] == 0x01 {
            (registers.rcx, registers.rip) = (local().index, registers.rip + 1);
        }
    } else {
        return false;
    }
    registers.rip += 2;
    true
}

/// The host's answer to CPUID, which stays the same once it is given. A false feature ends in a
/// fault. But C libraries size buffers for XSAVE by leaf 13, so that may not say too little.
pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    static ANSWERS: Locked<BTreeMap<(u32, u32), [u32; 4]>> = Locked::new(BTreeMap::new());
    if let Some(answer) = ANSWERS.borrow().get(&(leaf, subleaf)) {
        return *answer;
    }
    let [(a, b), (c, d)] = leave(Exit::Cpuid, [leaf.into(), subleaf.into()]).map(split);
    let area = |size: u32| size.clamp(size_of::<Extended>() as u32, 1 << 14);
    let answer = match (leaf, subleaf) {
        (13, 0) => [a, area(b), area(c), d],
        (13, 1) => [a, area(b), c, d],
        (13, 2) => [256, 576, 0, 0],
        (13, 5..=7) => [[64, 512, 1024][subleaf as usize - 5], b.min(1664), 0, 0],
        (13, _) => [a.min(1 << 13), b, c, d],
        _ => [a, b, c, d],
    };
    if ANSWERS.borrow().len() < MAX_ANSWERS {
        ANSWERS.borrow_mut().insert((leaf, subleaf), answer);
    }
    answer
}
