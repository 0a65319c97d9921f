//! Making instructions fault that an enclave may not run. The filter does it for system calls.

use core::arch::x86_64::__cpuid_count;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use limen_protocol::enclave::{CPUID_TRAP, PAGE, Protected};
use limen_protocol::join;
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use linux_raw_sys::prctl::{PR_SET_TSC, PR_TSC_SIGSEGV};
use syscalls::Sysno;

use crate::mappings::protect;
use crate::runtime::{call, call_or_exit};
use crate::start::plan;

pub const ARCH_SET_CPUID: u32 = 0x1012;
const CPUID: [u8; 2] = [0x0f, 0xa2];

static CPUID_FAULTS: AtomicBool = AtomicBool::new(false);

fn allow_cpuid(allowed: bool) -> bool {
    // SAFETY: it touches no memory.
    unsafe { call(Sysno::arch_prctl, [ARCH_SET_CPUID as usize, allowed.into()]) }.is_ok()
}

/// Makes RDTSC fault in this thread, and CPUID if the CPU can.
pub fn forbid() {
    // SAFETY: it touches no memory.
    unsafe { call_or_exit(Sysno::prctl, [PR_SET_TSC as usize, PR_TSC_SIGSEGV as usize]) };
    CPUID_FAULTS.store(allow_cpuid(false), Relaxed);
}

#[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
pub fn cpuid(leaf: u32, subleaf: u32) -> [u64; 2] {
    let was_forbidden = CPUID_FAULTS.load(Relaxed) && allow_cpuid(true);
    // SAFETY: every x86-64 CPU has the instruction.
    let found = unsafe { __cpuid_count(leaf, subleaf) };
    if was_forbidden {
        allow_cpuid(false);
    }
    [join(found.eax, found.ebx), join(found.ecx, found.edx)]
}

/// A byte of an instruction that the CPU has fetched.
pub fn code(address: u64) -> u8 {
    // SAFETY: the CPU fetched from this page, and the enclave maps no code without PROT_READ.
    unsafe { (address as *const u8).read_volatile() }
}

/// Whether an instruction that raised #GP here raises #UD in an enclave.
pub fn is_at(rip: u64) -> bool {
    match code(rip) {
        // INT, and input and output.
        0xcd | 0x6c..=0x6f | 0xe4..=0xe7 | 0xec..=0xef => true,
        // RDTSC, RDPMC, CPUID and RDTSCP.
        0x0f => match code(rip + 1) {
            0x31 | 0x33 | 0xa2 => true,
            0x01 => code(rip + 2) == 0xf9,
            _ => false,
        },
        _ => false,
    }
}

/// Whether code ends by choosing a leaf of CPUID: `mov $LEAF, %eax`, then perhaps some
/// moves between registers. Data and parts of other instructions hardly ever look so.
fn chooses_leaf(code: &[u8]) -> bool {
    match code {
        [.., 0xb8, 0..0x40, 0, 0, 0 | 0x80] => true,
        [before @ .., 0x31 | 0x89, 0xc0..=0xff] => chooses_leaf(before),
        _ => false,
    }
}

/// Where CPUID cannot fault, turns those that are plain to see in new code into traps.
pub fn patch(start: u64, len: u64, protection: u64) {
    let is_code = protection == u64::from(PROT_READ | PROT_EXEC);
    let applies = is_code && plan().emulated != 0 && !CPUID_FAULTS.load(Relaxed);
    if !applies || protect(start, len, protection | u64::from(PROT_WRITE)) != Protected::Done {
        return;
    }
    for page in (start..start + len).step_by(PAGE) {
        crate::paging::is_accessible(page, PROT_WRITE);
    }
    // SAFETY: the range was just made writable, and the enclave is changing it for nobody else.
    let code = unsafe { core::slice::from_raw_parts_mut(start as *mut u8, len as usize) };
    let mut from = 1;
    while let Some(found) = code[from..].iter().position(|&byte| byte == CPUID[1]) {
        let at = from + found;
        if code[at - 1] == CPUID[0] && chooses_leaf(&code[at.saturating_sub(16)..at - 1]) {
            code[at] = CPUID_TRAP[1];
        }
        from = at + 1;
    }
}
