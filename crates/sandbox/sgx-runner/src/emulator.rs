//! EENTER, ERESUME, EEXIT and asynchronous exits, for a CPU without SGX.
//!
//! There ENCLU faults, and the signal's context is changed as the instruction would
//! change the CPU. The enclave's code runs natively in between, and any signal that
//! finds it running becomes an asynchronous exit. Nothing is hidden from the host.
//!
//! As on hardware, there are also exits that the runner hears no reason for: at the first touch
//! of each page, and at random moments.

use core::arch::asm;
use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use limen_protocol::enclave::leaf::{EENTER, EEXIT, ERESUME};
use limen_protocol::enclave::tcs::*;
use limen_protocol::enclave::vector::*;
use limen_protocol::enclave::{PAGE, Ssa, XFRM};
use limen_protocol::layout::MAX_VPROCS;
use limen_protocol::plan::{InjectedFault, Kind};
use linux_raw_sys::general::{CLOCK_MONOTONIC, PROT_WRITE, SIGSEGV, SIGSYS};
use syscalls::Sysno;

use crate::runtime::{call_or_exit, fatal};
use crate::signals::{Context, Purpose, Timer};
use crate::start::{files, plan, segments};
use crate::thread::limen_enclu_instruction;
use crate::{forbidden, inject, keys, paging};

const ENCLU: [u8; 3] = [0x0f, 0x01, 0xd7];
/// CF, PF, AF, ZF, SF, OF and RF, which an asynchronous exit clears.
const SCRUBBED_FLAGS: u64 = 0x1_08d5;
/// Those, with DF and AC: what ERESUME restores.
const RESTORED_FLAGS: u64 = SCRUBBED_FLAGS | 0x4_0400;
/// The nanoseconds from one interrupt to the next. On average that is a kernel with 250 ticks a second.
const BETWEEN_INTERRUPTS: core::ops::Range<usize> = 100_000..8_000_000;
// Offsets in an XSAVE area. Linux keeps the bytes from `SOFTWARE` to `HEADER` for itself.
const MXCSR: usize = 24;
const XMM: usize = 160;
const SOFTWARE: usize = 464;
const HEADER: usize = 512;
const COMPONENTS: usize = 576;

/// A TCS as the CPU keeps it, out of the enclave's reach.
struct Tcs {
    address: AtomicU64,
    /// Its first words: state, flags, OSSA, CSSA and NSSA, OENTRY, AEP, OFSBASE and OGSBASE.
    words: [AtomicU64; 8],
    busy: AtomicBool,
    /// CSSA: how many frames are in use.
    depth: AtomicU64,
}

// SAFETY: each field is an atomic integer or flag, for which zero is a value.
static ALL: [Tcs; MAX_VPROCS] = unsafe { core::mem::zeroed() };
/// The enclave's state components, and where their XSAVE area ends.
static FEATURES: AtomicU64 = AtomicU64::new(0);
static EXTENDED_END: AtomicUsize = AtomicUsize::new(COMPONENTS);

/// A logical processor's hidden state.
#[derive(Default)]
pub struct Cpu {
    /// In enclave mode, its TCS.
    tcs: Cell<Option<&'static Tcs>>,
    aep: Cell<u64>,
    /// The host's FS and GS bases.
    bases: Cell<[u64; 2]>,
    /// For interrupts. Only an entry starts it, so that an idle enclave causes none.
    timer: Cell<Timer>,
    is_timer_running: Cell<bool>,
}

pub fn init() {
    keys::init();
    for (tcs, segment) in ALL.iter().zip(segments(Kind::Tcs)) {
        let (to, len) = (tcs.words.as_ptr() as usize, size_of_val(&tcs.words));
        let arguments = [files()[1], to, len, segment.start as usize];
        // SAFETY: it fills the words, which are atomics.
        unsafe { call_or_exit(Sysno::pread64, arguments) };
        tcs.address.store(segment.start, Relaxed);
    }
    let features = limen_protocol::split(forbidden::cpuid(1, 0)[1]).0;
    for (bit, name) in [
        (1, "PCLMULQDQ"),
        (25, "AES-NI"),
        (27, "XSAVE"),
        (30, "RDRAND"),
    ] {
        if (features >> bit) & 1 == 0 {
            fatal(format_args!("the library OS needs a CPU with {name}"));
        }
    }
    let enabled: u32;
    // SAFETY: the loop above ended the run unless CPUID has OSXSAVE.
    unsafe { asm!("xgetbv", in("ecx") 0, out("eax") enabled, out("edx") _, options(nostack)) };
    FEATURES.store((enabled & XFRM).into(), Relaxed);
    for component in (2..8).filter(|component| ((enabled & XFRM) >> component) & 1 != 0) {
        let (size, offset) = limen_protocol::split(forbidden::cpuid(0xd, component)[0]);
        EXTENDED_END.fetch_max((offset + size) as usize, Relaxed);
    }
}

/// Ends the run for an entry that faults.
pub fn refuse(leaf: u64, why: &str) -> ! {
    let name = if leaf == ERESUME { "ERESUME" } else { "EENTER" };
    fatal(format_args!("{name} failed: {why}"))
}

/// Sets the FS and GS bases, and gives the old ones. A return from a signal keeps them.
fn swap_bases([fs, gs]: [u64; 2]) -> [u64; 2] {
    let (old_fs, old_gs);
    // SAFETY: `describe` checked for FSGSBASE, and the handler uses neither register.
    unsafe {
        asm!(
            "rdfsbase {0}", "rdgsbase {1}", "wrfsbase {2}", "wrgsbase {3}",
            out(reg) old_fs, out(reg) old_gs, in(reg) fs, in(reg) gs,
            options(nostack),
        );
    }
    [old_fs, old_gs]
}

fn is_canonical(address: u64) -> bool {
    (address as i64) << 16 >> 16 == address as i64
}

/// The part of a signal's XSAVE area that holds the enclave's components.
fn extended(context: &mut Context) -> &mut [u8] {
    // SAFETY: the kernel wrote an area for all enabled components, for this handler alone.
    unsafe { core::slice::from_raw_parts_mut(context.extended, EXTENDED_END.load(Relaxed)) }
}

fn word(area: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(core::array::from_fn(|n| area[at + n]))
}

/// Says which of the enclave's components an area holds. The host's others stay.
fn set_components(area: &mut [u8], held: u64) {
    let others = word(area, HEADER) & !FEATURES.load(Relaxed);
    area[HEADER..HEADER + 8].copy_from_slice(&(others | held).to_le_bytes());
}

impl Tcs {
    fn word(&self, index: usize) -> u64 {
        self.words[index].load(Relaxed)
    }

    fn frame_address(&self, index: u64) -> u64 {
        self.word(OSSA).wrapping_add(index * PAGE as u64)
    }

    /// # Safety
    /// An entry must have checked this frame, and the caller must have the TCS.
    unsafe fn frame(&self, index: u64) -> &'static mut Ssa {
        // SAFETY: `enter` checked that it is a writable page, and `busy` keeps other threads out.
        unsafe { &mut *(self.frame_address(index) as *mut Ssa) }
    }
}

/// The exception that the CPU would have raised in an enclave, where this one raised `signal`.
fn exception(context: &mut Context, signal: u32) -> u32 {
    let vector = context.vector as u32;
    if signal == SIGSYS {
        context.rip -= 2;
        INVALID_OPCODE
    } else if vector == BREAKPOINT {
        context.rip -= 1;
        INVALID_OPCODE
    } else if context.rip >= plan().size {
        // No code runs outside the enclave's range.
        context.error = 0;
        PROTECTION
    } else if matches!(vector, INVALID_OPCODE | PROTECTION) && is_enclu(context.rip) {
        context.error = 0;
        PROTECTION
    } else if vector == PROTECTION && forbidden::is_at(context.rip) {
        INVALID_OPCODE
    } else {
        vector
    }
}

/// Only for an instruction that the CPU has fetched.
fn is_enclu(rip: u64) -> bool {
    (0..3).all(|n| forbidden::code(rip + n) == ENCLU[n as usize])
}

fn random() -> usize {
    let number;
    // SAFETY: `init` checked for the instruction. If it fails it gives 0, which will do.
    unsafe { asm!("rdrand {}", out(reg) number, options(nostack, nomem)) };
    number
}

impl Cpu {
    /// Makes this the calling thread's.
    pub fn attach(&self) {
        self.timer
            .set(Timer::new(CLOCK_MONOTONIC, Purpose::Interrupt));
    }

    /// An interrupt that concerns the host alone, which may also take the stack's page out.
    pub fn interrupt(&self, context: &mut Context) {
        self.is_timer_running.set(false);
        if let Some(tcs) = self.tcs.get() {
            if random() % 4 == 0 {
                paging::page_out(context.rsp);
            }
            self.exit_asynchronously(tcs, context, None);
            self.release(tcs);
        }
    }

    fn release(&self, tcs: &Tcs) {
        self.tcs.set(None);
        // Release: the next to enter sees the frames and the depth.
        tcs.busy.store(false, Release);
    }

    /// Does what an SGX CPU would have done in place of this signal. True if no signal
    /// remains. `fault` is the signal if an exception caused it.
    pub fn step(&self, context: &mut Context, fault: Option<u32>) -> bool {
        // With SGX but no enclave, ENCLU raises something other than #UD.
        let Some(tcs) = self.tcs.get() else {
            let enters =
                fault.is_some() && context.rip == &raw const limen_enclu_instruction as u64;
            if enters {
                self.enter(context)
                    .unwrap_or_else(|why| refuse(context.rax, why));
            }
            return enters;
        };
        let is_instruction = fault.is_some_and(|signal| signal != SIGSYS)
            && matches!(context.vector as u32, INVALID_OPCODE | PROTECTION)
            && context.rip < plan().size
            && is_enclu(context.rip);
        if is_instruction && keys::execute(context).is_some() {
            context.rip += ENCLU.len() as u64;
            return true;
        }
        let exits =
            is_instruction && context.rax as u32 == EEXIT as u32 && is_canonical(context.rbx);
        let is_paging = fault == Some(SIGSEGV)
            && context.vector as u32 == PAGE_FAULT
            && paging::resolves(context.address, context.error);
        if exits {
            if inject::is(InjectedFault::DirtyState) {
                check_scrubbed(context);
            }
            (context.rip, context.rcx) = (context.rbx, self.aep.get());
            swap_bases(self.bases.get());
        } else {
            let vector = fault.map(|signal| exception(context, signal));
            self.exit_asynchronously(tcs, context, vector);
        }
        self.release(tcs);
        exits || is_paging
    }

    fn enter(&self, context: &mut Context) -> Result<(), &'static str> {
        let require = |condition: bool, otherwise| condition.then_some(()).ok_or(otherwise);
        let leaf = context.rax;
        require(leaf == EENTER || leaf == ERESUME, "no such leaf")?;
        let is_named = |tcs: &&Tcs| context.rbx != 0 && tcs.address.load(Relaxed) == context.rbx;
        let tcs = ALL.iter().find(is_named).ok_or("rbx is no TCS")?;
        // Acquire pairs with `release`.
        require(!tcs.busy.swap(true, Acquire), "the TCS is busy")?;
        require(is_canonical(context.rcx), "the AEP is not canonical")?;
        let (depth, frames) = (tcs.depth.load(Relaxed), tcs.word(NSSA) >> 32);
        let index = if leaf == EENTER {
            require(depth < frames, "all SSA frames are in use")?;
            depth
        } else {
            depth.checked_sub(1).ok_or("no SSA frame is in use")?
        };
        let at = tcs.frame_address(index);
        let is_writable = segments(Kind::Measured).any(|it| {
            at.wrapping_sub(it.start) < it.len && it.protection & u64::from(PROT_WRITE) != 0
        });
        let is_page = at % PAGE as u64 == 0;
        require(is_page && is_writable, "the SSA frame is no writable page")?;
        // SAFETY: `is_page` and `is_writable` hold, and the swap of `busy` took the TCS.
        let ssa = unsafe { tcs.frame(index) };

        self.aep.set(context.rcx);
        let bases = if leaf == EENTER {
            (ssa.host_rsp, ssa.host_rbp) = (context.rsp, context.rbp);
            (context.rax, context.rcx) = (depth, context.rip + ENCLU.len() as u64);
            context.rip = tcs.word(OENTRY);
            [tcs.word(OFSBASE), tcs.word(OGSBASE)]
        } else {
            let held = word(&ssa.extended, HEADER);
            let is_well_formed = held & !FEATURES.load(Relaxed) == 0
                && ssa.extended[HEADER + 8..HEADER + 24] == [0; 16]
                && ssa.extended[MXCSR + 2..MXCSR + 4] == [0; 2];
            require(is_well_formed, "the SSA frame's XSAVE area is invalid")?;
            require(is_canonical(ssa.rip), "the saved rip is not canonical")?;
            let area = extended(context);
            let end = area.len();
            area[..SOFTWARE].copy_from_slice(&ssa.extended[..SOFTWARE]);
            area[COMPONENTS..].copy_from_slice(&ssa.extended[COMPONENTS..end]);
            set_components(area, held);
            (context.rax, context.rcx, context.rdx) = (ssa.rax, ssa.rcx, ssa.rdx);
            (context.rbx, context.rsp, context.rbp) = (ssa.rbx, ssa.rsp, ssa.rbp);
            (context.rsi, context.rdi, context.rip) = (ssa.rsi, ssa.rdi, ssa.rip);
            context.r8_to_r15 = ssa.r8_to_r15;
            context.rflags = context.rflags & !RESTORED_FLAGS | ssa.rflags & RESTORED_FLAGS;
            tcs.depth.store(index, Relaxed);
            [ssa.fs_base, ssa.gs_base]
        };
        let are_canonical = bases.into_iter().all(is_canonical);
        require(are_canonical, "a segment's base is not canonical")?;
        self.bases.set(swap_bases(bases));
        self.tcs.set(Some(tcs));
        if !self.is_timer_running.replace(true) {
            let wait = BETWEEN_INTERRUPTS.start + random() % BETWEEN_INTERRUPTS.len();
            self.timer.get().set(wait, 0);
        }
        Ok(())
    }

    fn exit_asynchronously(&self, tcs: &Tcs, context: &mut Context, vector: Option<u32>) {
        const HARDWARE: u32 = 3 << 8;
        // SAFETY: the entry checked the frame at this depth, and took the TCS.
        let ssa = unsafe { tcs.frame(tcs.depth.fetch_add(1, Relaxed)) };
        (ssa.rax, ssa.rcx, ssa.rdx) = (context.rax, context.rcx, context.rdx);
        (ssa.rbx, ssa.rsp, ssa.rbp) = (context.rbx, context.rsp, context.rbp);
        (ssa.rsi, ssa.rdi, ssa.rip) = (context.rsi, context.rdi, context.rip);
        (ssa.r8_to_r15, ssa.rflags) = (context.r8_to_r15, context.rflags);
        [ssa.fs_base, ssa.gs_base] = swap_bases(self.bases.get());
        ssa.exit_info = match vector {
            Some(vector @ (PROTECTION | PAGE_FAULT)) => {
                ssa.address = if vector == PAGE_FAULT {
                    context.address
                } else {
                    0
                };
                ssa.error = context.error as u32;
                Ssa::VALID | HARDWARE | vector
            }
            Some(vector @ (DIVIDE | DEBUG | BOUND | INVALID_OPCODE | X87 | ALIGNMENT | SIMD)) => {
                Ssa::VALID | HARDWARE | vector
            }
            _ => 0,
        };

        let area = extended(context);
        let held = word(area, HEADER) & FEATURES.load(Relaxed);
        ssa.extended[..area.len()].copy_from_slice(area);
        ssa.extended[SOFTWARE..COMPONENTS].fill(0);
        set_components(&mut ssa.extended, held);
        area[..SOFTWARE].fill(0);
        area[COMPONENTS..].fill(0);
        area[MXCSR..MXCSR + 4].copy_from_slice(&0x1fb0u32.to_le_bytes());
        set_components(area, 0);

        (context.rax, context.rbx) = (ERESUME, tcs.address.load(Relaxed));
        (context.rcx, context.rip) = (self.aep.get(), self.aep.get());
        (context.rsp, context.rbp) = (ssa.host_rsp, ssa.host_rbp);
        (context.rdx, context.rsi, context.rdi) = (0, 0, 0);
        context.r8_to_r15 = [0; 8];
        context.rflags &= !SCRUBBED_FLAGS;
    }
}

/// EEXIT leaves registers as they are, so the enclave must have cleared those that carry no message.
fn check_scrubbed(context: &mut Context) {
    let general = context.rcx == 0 && context.r8_to_r15[1..] == [0; 7];
    let area = extended(context);
    let beyond_sse = word(area, HEADER) & FEATURES.load(Relaxed) & !3;
    if !general || beyond_sse != 0 || area[XMM..XMM + 256] != [0; 256] {
        fatal(format_args!("the enclave left with data in its registers"));
    }
}
