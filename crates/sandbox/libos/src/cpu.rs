//! Registers, and switching between stacks.
//!
//! The library OS uses no register beyond SSE2's. So an entry saves only
//! those, in a [`Frame`], and the program's other state stays in the CPU until
//! another thread needs it. Then it goes into an [`Extended`].

use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use crate::platform::{EXTRA_COMPONENTS, cpuid};
use crate::user::Plain;

/// The general registers, in the order of Linux's `struct sigcontext`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Registers {
    pub r8: usize,
    pub r9: usize,
    pub r10: usize,
    pub r11: usize,
    pub r12_to_r15: [usize; 4],
    pub rdi: usize,
    pub rsi: usize,
    pub rbp: usize,
    pub rbx: usize,
    pub rdx: usize,
    pub rax: usize,
    pub rcx: usize,
    pub rsp: usize,
    pub rip: usize,
    pub rflags: usize,
}

/// What the program had when it came in. It tops the thread's kernel stack.
#[repr(C, align(16))]
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub registers: Registers,
    pub xmm: [[u64; 2]; 16],
}

/// Linux's `struct ucontext`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub flags: usize,
    pub link: usize,
    /// Start, flags and size.
    pub stack: [usize; 3],
    pub registers: Registers,
    pub segments: usize,
    pub fault: Fault,
    pub extended: usize,
    pub reserved: [usize; 8],
    pub mask: u64,
}

// SAFETY: its fields are all words, so it has no padding and any bits are a value.
unsafe impl Plain for Context {}

/// What a context says about the exception behind it.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Fault {
    pub error: usize,
    pub vector: usize,
    pub old_mask: u64,
    pub address: usize,
}

const SSE: u32 = 1 << 1;
/// x87, SSE, AVX, AVX-512 and APX. AMX needs a permission that is never given.
const SUPPORTED: u32 = limen_protocol::enclave::XFRM | EXTRA_COMPONENTS;
const WORDS: usize = 2688 / 8;
const MXCSR: usize = 3;
const XMM: usize = 20;
const SOFTWARE: usize = 58;
const HEADER: usize = 64;
/// Tells a handler that there is more than the legacy area.
const START_MARK: u64 = 0x4650_5853;

/// The state components that the program can use.
pub static COMPONENTS: AtomicU32 = AtomicU32::new(0);
static KNOWS_USE: AtomicBool = AtomicBool::new(false);

fn xgetbv(register: u32) -> u32 {
    let low: u32;
    // SAFETY: `init` checked that the register exists.
    unsafe { asm!("xgetbv", in("ecx") register, out("eax") low, out("edx") _, options(nostack)) };
    low
}

/// Looks at the CPU, and names what it lacks.
pub fn init() -> Result<(), &'static str> {
    let [_, _, features, _] = cpuid(1, 0);
    for (bit, name) in [(27, "XSAVE"), (30, "RDRAND")] {
        if (features >> bit) & 1 == 0 {
            return Err(name);
        }
    }
    COMPONENTS.store(xgetbv(0) & SUPPORTED, Relaxed);
    KNOWS_USE.store(cpuid(0xd, 1)[0] & 4 != 0, Relaxed);
    Ok(())
}

/// The components beyond SSE that may not be in their initial state. Usually none is.
#[inline]
fn in_use() -> u32 {
    let used = if KNOWS_USE.load(Relaxed) {
        xgetbv(1)
    } else {
        u32::MAX
    };
    used & COMPONENTS.load(Relaxed) & !SSE
}

/// The state that a [`Frame`] leaves out, as an XSAVE area in the standard format.
#[repr(C, align(64))]
#[derive(Clone, Copy)]
pub struct Extended([u64; WORDS]);

// SAFETY: its fields are all words, so it has no padding and any bits are a value.
unsafe impl Plain for Extended {}

impl Extended {
    /// What ends the area in a signal's frame.
    pub const END_MARK: u32 = 0x4650_5845;

    /// The state in which a program or a handler starts.
    pub const fn initial() -> Self {
        let mut words = [0; WORDS];
        words[0] = 0x37f;
        words[MXCSR] = 0x1f80;
        Self(words)
    }

    #[inline]
    pub fn save(&mut self) {
        let used = in_use();
        self.0[HEADER] = 0;
        // SAFETY: the area is aligned, and holds all supported components.
        unsafe {
            if used != 0 {
                asm!("xsave64 [{}]", in(reg) &raw mut *self, in("eax") used, in("edx") 0, options(nostack));
            }
            asm!("stmxcsr [{}]", in(reg) &raw mut self.0[MXCSR], options(nostack));
        }
    }

    #[inline]
    pub fn restore(&self) {
        let wanted = in_use() | self.0[HEADER] as u32;
        // SAFETY: the header and MXCSR are the CPU's own or were cleaned. SSE's
        // registers stay as they are, and our code computes no floats.
        unsafe {
            if wanted != 0 {
                asm!("xrstor64 [{}]", in(reg) self, in("eax") wanted, in("edx") 0, options(nostack));
            }
            asm!("ldmxcsr [{}]", in(reg) &raw const self.0[MXCSR], options(nostack));
        }
    }

    /// The program's whole state, as a signal's frame has it.
    pub fn for_handler(frame: &Frame) -> Self {
        let (mut area, size) = (Self::initial(), size_of::<Self>() as u64);
        area.save();
        area.0[XMM..XMM + 32].copy_from_slice(frame.xmm.as_flattened());
        area.0[HEADER] |= u64::from(SSE);
        area.0[SOFTWARE] = START_MARK | ((size + 4) << 32);
        area.0[SOFTWARE + 1] = COMPONENTS.load(Relaxed).into();
        area.0[SOFTWARE + 2] = size;
        area
    }

    /// Takes the state back from a handler, which may have changed it in any way.
    pub fn return_from_handler(mut self, frame: &mut Frame) {
        let xmm = frame.xmm.as_flattened_mut();
        xmm.copy_from_slice(&self.0[XMM..XMM + 32]);
        self.0[MXCSR] &= 0xffff;
        self.0[HEADER] &= u64::from(COMPONENTS.load(Relaxed) & !SSE);
        self.0[HEADER + 1..HEADER + 8].fill(0);
        self.restore();
    }
}

/// The words that [`switch`] takes from a stack: six registers and a return address.
pub const SWITCH_WORDS: usize = 7;

unsafe extern "C" {
    /// Leaves this stack, storing where in `from`, and goes on where `to` was stored.
    #[link_name = "limen_switch"]
    pub fn switch(from: *mut usize, to: usize);
}

global_asm!(
    ".globl limen_switch",
    "limen_switch:",
    ".irp register, rbx, rbp, r12, r13, r14, r15",
    "    push \\register",
    ".endr",
    "    mov [rdi], rsp",
    "    mov rsp, rsi",
    ".irp register, r15, r14, r13, r12, rbp, rbx",
    "    pop \\register",
    ".endr",
    "    ret",
);

/// The program's thread pointer.
#[inline]
pub fn fs_base() -> usize {
    let base;
    // SAFETY: the platform starts only where FSGSBASE is on.
    unsafe { asm!("rdfsbase {}", out(reg) base, options(nostack, preserves_flags)) };
    base
}

/// Sets it, to a canonical address.
#[inline]
pub fn set_fs_base(base: usize) {
    // SAFETY: the platform starts only where FSGSBASE is on, and the library OS has no thread-local data of its own.
    unsafe { asm!("wrfsbase {}", in(reg) base, options(nostack, preserves_flags)) };
}

/// A random word that the host has no say in.
pub fn random() -> u64 {
    for _ in 0..1000 {
        let (word, good): (u64, u8);
        // SAFETY: `init` checked for the instruction.
        unsafe {
            asm!("rdrand {}", "setc {}", out(reg) word, out(reg_byte) good, options(nostack))
        };
        // Some CPUs give all ones for ever after a suspend.
        if good != 0 && word != u64::MAX {
            return word;
        }
    }
    panic!("RDRAND gives no random numbers")
}
