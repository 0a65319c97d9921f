//! What an enclave, its builder and its runner agree on.
//!
//! The enclave starts at address 0, so that it covers programs that are not
//! position-independent. From the bottom, it holds a hole, the heap, the heap's
//! page map, the signed terms, the [`Config`], the image, and an area for each thread.

use core::sync::atomic::AtomicU64;

use crate::layout::MAX_VPROCS;

/// The size of a page.
pub const PAGE: usize = 4096;
/// Where the heap starts: Linux's usual `vm.mmap_min_addr`.
pub const HEAP: usize = 0x1_0000;
/// The state components that an enclave may have: x87, SSE, AVX and AVX-512.
pub const XFRM: u32 = 0xe7;
/// The largest enclave.
pub const MAX_SIZE: u64 = 64 << 30;
/// An invalid opcode that stands for CPUID, for an emulator on a CPU where that cannot fault.
pub const CPUID_TRAP: [u8; 2] = [0x0f, 0x04];

/// Offsets in a thread's area. Below each stack is a hole.
pub mod area {
    use super::PAGE;

    /// The stack of the nested entry.
    pub const HANDLER_STACK: core::ops::Range<usize> = PAGE..5 * PAGE;
    /// The stack of the idle loop.
    pub const STACK: core::ops::Range<usize> = 6 * PAGE..22 * PAGE;
    /// What GS points to.
    pub const LOCAL: usize = STACK.end;
    /// The state save area.
    pub const SSA: usize = LOCAL + PAGE;
    /// Its frames. With two, the CPU itself refuses an entry into an interrupted handler.
    pub const FRAMES: usize = 2;
    /// The thread control structure.
    pub const TCS: usize = SSA + FRAMES * PAGE;
    /// The whole area.
    pub const SIZE: usize = TCS + PAGE;
}

/// The leaves of ENCLU that are used.
pub mod leaf {
    /// Reports who the enclave is.
    pub const EREPORT: u64 = 0;
    /// Derives a key.
    pub const EGETKEY: u64 = 1;
    /// Enters at the entry point.
    pub const EENTER: u64 = 2;
    /// Goes on after an asynchronous exit.
    pub const ERESUME: u64 = 3;
    /// Leaves.
    pub const EEXIT: u64 = 4;
}

/// Which word of a TCS each field is. NSSA is its word's high half.
#[expect(missing_docs, reason = "the names are the manual's")]
pub mod tcs {
    pub const OSSA: usize = 2;
    pub const NSSA: usize = 3;
    pub const OENTRY: usize = 4;
    pub const OFSBASE: usize = 6;
    pub const OGSBASE: usize = 7;
}

/// A frame of the state save area, where an asynchronous exit puts the registers.
#[repr(C, align(4096))]
#[expect(missing_docs, reason = "the rest are registers")]
pub struct Ssa {
    /// An XSAVE area in the standard format.
    pub extended: [u8; PAGE - 200],
    /// EXINFO: the address of a page fault.
    pub address: u64,
    /// EXINFO: the error code of a page fault or a general protection fault.
    pub error: u32,
    pub reserved: u32,
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8_to_r15: [u64; 8],
    pub rflags: u64,
    pub rip: u64,
    pub host_rsp: u64,
    pub host_rbp: u64,
    /// EXITINFO: [`Ssa::VALID`], a type in bits 8 to 10, and a vector in the low byte.
    pub exit_info: u32,
    pub padding: u32,
    pub fs_base: u64,
    pub gs_base: u64,
}

impl Ssa {
    /// In `exit_info`: the exit was for an exception that the CPU reports.
    pub const VALID: u32 = 1 << 31;
}

/// The numbers of exceptions.
#[expect(missing_docs, reason = "the names are the manual's")]
pub mod vector {
    pub const DIVIDE: u32 = 0;
    pub const DEBUG: u32 = 1;
    pub const BREAKPOINT: u32 = 3;
    pub const BOUND: u32 = 5;
    pub const INVALID_OPCODE: u32 = 6;
    pub const PROTECTION: u32 = 13;
    pub const PAGE_FAULT: u32 = 14;
    pub const X87: u32 = 16;
    pub const ALIGNMENT: u32 = 17;
    pub const SIMD: u32 = 19;
}

macro_rules! exits {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        /// Why the enclave leaves, in rdi, with `(arguments)` in rsi, rdx and r8. The
        /// next entry brings two results in rdi and rsi, and [`TICK`] or 0 in rdx.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Exit { $($(#[$doc])+ $name,)+ }

        impl Exit {
            /// Each of them, at its number.
            pub const ALL: &[Exit] = &[$(Exit::$name,)+];
        }
    };
}

exits! {
    /// `()`: a nested entry is done, so resume.
    Handled,
    /// `(outcome)`: this entry should not have been made. Once the run is over, `outcome` is its
    /// status plus one, and before that 0.
    Refused,
    /// `(status)`: the run is over.
    End,
    /// `()`: `sched_yield`. Gives the nanoseconds that it took.
    Yield,
    /// `(word, deadline)`: sleeps on a wakeup flag. `u64::MAX` is no deadline.
    Sleep,
    /// `(word)`: wakes a wakeup flag's sleeper.
    Wake,
    /// `()`: wakes delegate 0.
    WakeDelegate,
    /// `(start, len, protection)`: `mprotect`. Gives a [`Protected`].
    Protect,
    /// `()`: gives the process's CPU time.
    CpuTime,
    /// `()`: does nothing, but each entry brings the time up to date.
    Time,
    /// `(leaf, subleaf)`: gives eax and ebx, and ecx and edx.
    Cpuid,
    /// `(word, value)`: waits a while for a reply's word to get that value.
    Await,
    /// `(len)`: hands the mailbox's bytes to the [`service`](crate::service), and gives the
    /// length of the answer that takes their place.
    Ask,
}

/// How [`Exit::Protect`] has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protected {
    /// The pages have that protection.
    Done,
    /// `mprotect` has failed.
    Failed,
    /// More would be writable than `--max-memory` allows.
    OverLimit,
}

/// In rdx at an entry: the timer has ticked.
pub const TICK: u64 = 1;
/// In rdx at a nested entry: the host says that an exception caused the exit.
pub const FAULT: u64 = 2;

/// How many clock ids there are.
pub const CLOCKS: usize = 12;

/// The runner's memory that the enclave uses. The first entry brings its address in rdi.
#[repr(C)]
pub struct Host {
    /// The monotonic time at the last entry.
    pub now: AtomicU64,
    /// How far each clock is ahead of it, modulo 2⁶⁴.
    pub offsets: [AtomicU64; CLOCKS],
    /// A wakeup flag for each processor to sleep on, since the host cannot wait on enclave memory.
    pub wakeups: [AtomicU64; MAX_VPROCS],
    /// The address of the shared region.
    pub region: AtomicU64,
    /// Not zero: exit for each delegated call.
    pub exit_per_call: AtomicU64,
    /// The address and size of the arguments and then the variables, each ended by NUL.
    pub strings: [AtomicU64; 2],
    /// How many of them are arguments.
    pub arguments: AtomicU64,
    /// The address and size of the group ids.
    pub groups: [AtomicU64; 2],
    /// The address and size of the auxiliary vector.
    pub auxiliary: [AtomicU64; 2],
    /// The address and size of the affinity mask.
    pub affinity: [AtomicU64; 2],
    /// A `struct utsname`.
    pub uname: [AtomicU64; 49],
    /// Soft and hard, by resource.
    pub limits: [[AtomicU64; 2]; 16],
    /// For [`Exit::Ask`].
    pub mailbox: [AtomicU64; crate::service::MAILBOX / 8],
}

/// The measured page below the image.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// Where the image must be. The CPU does not measure the enclave's base.
    pub image: u64,
    /// The enclave's size.
    pub size: u64,
    /// Where the heap ends and its page map starts.
    pub heap_end: u64,
    /// Where the [`Term`]s are.
    pub terms: u64,
    /// Their size in bytes.
    pub terms_len: u64,
    /// Where the first thread's area is.
    pub areas: u64,
    /// How many areas there are.
    pub threads: u64,
    /// The host's signals that reach the program; bit 0 is signal 1.
    pub signals: u64,
    /// [`Config::DEBUG`] and the like, each of which weakens the enclave.
    pub insecure: u64,
}

impl Config {
    /// The host may trace and count the program's calls.
    pub const DEBUG: u64 = 1;
    /// The host chooses the arguments.
    pub const ARGUMENTS: u64 = 2;
    /// The host chooses the program, its libraries and its environment.
    pub const UNPINNED: u64 = 4;

    /// Its bytes are these words'.
    pub const fn words(&self) -> [u64; 9] {
        [
            self.image,
            self.size,
            self.heap_end,
            self.terms,
            self.terms_len,
            self.areas,
            self.threads,
            self.signals,
            self.insecure,
        ]
    }
}

/// What a signed record says. A record is this byte, a length in four bytes, and that many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// The manifest's SHA-256, or a path that it names, which is there to be measured.
    Manifest,
    /// The X25519 key of the owner, for whom the program's start waits.
    Owner,
    /// The name of a variable that the owner delivers.
    Secret,
    /// An argument. The first is the program's path.
    Argument,
    /// `NAME=VALUE`.
    Variable,
    /// The name of a variable that the host chooses.
    Passed,
    /// A path and what it is: a [`view::Entry`](crate::view::Entry).
    Entry,
    /// The working directory's real path.
    Directory,
}

impl Term {
    /// The bytes of each record of this kind.
    pub fn find(self, mut terms: &[u8]) -> impl Iterator<Item = &[u8]> {
        let records = core::iter::from_fn(move || {
            let (&[kind, len @ ..], rest) = terms.split_first_chunk::<5>()?;
            let bytes;
            (bytes, terms) = rest.split_at_checked(u32::from_le_bytes(len) as usize)?;
            Some((kind, bytes))
        });
        records.filter_map(move |(kind, bytes)| (kind == self as u8).then_some(bytes))
    }
}
