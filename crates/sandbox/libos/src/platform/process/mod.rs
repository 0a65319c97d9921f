//! The process back end: the library OS in a process of its own, under a seccomp filter.

mod channel;
mod clock;
mod entry;
mod files;
mod filter;
mod fork;
mod gate;
pub mod ipc;
mod signals;
mod start;
mod trust;
mod watchdog;
mod watcher;

use core::cell::Cell;

use limen_protocol::layout::Counter;
use limen_protocol::wakeup::ASLEEP;
use linux_raw_sys::general::*;
use syscalls::Sysno;

pub use self::channel::{
    connect, is_connected, lend, poller, take_child_channel, take_passed, wake_delegate,
    wake_sleeper,
};
pub use self::clock::{clock, cycles};
pub(super) use self::entry::on_interrupt;
pub use self::files::{adopt_eventfd, adopt_pipe, check_mappable, end_loan, map_file, open};
pub use self::fork::fork;
pub use self::signals::{die, has_signals, ignore_signal, reap_automatically, stop, take_signals};
pub use self::start::{seal, start_vproc};
pub use self::trust::{
    admits_signal, as_one_store, await_reply, backoff, catch_up_with_time, check_copy, deliver,
    is_debug, last_yield, share, vet,
};
pub use self::watchdog::host_call_briefly;
pub use self::watcher::{WATCHERS_HAVE_NEWS, Watcher, requeue_shared, wake_shared};
use super::local::{Local, REGION, local, region};
use super::{Futex, Interrupt};
use crate::direct::how;
use crate::{Errno, PAGE, Result, lock};

/// Whether other processes can have this one's memory. Without that there is no `fork`.
pub const SHARES_MEMORY: bool = true;
/// Whether the library OS can call the host's kernel by itself.
pub const CALLS_HOST: bool = true;
/// The XSAVE components beyond those that an enclave can have: APX's registers.
pub const EXTRA_COMPONENTS: u32 = 1 << 19;
/// How far above its site a trampoline may lie, if addresses are scarce.
pub const TRAMPOLINE_REACH: Option<usize> = None;
/// The rewriter makes code writable in aligned pieces of this size. Smaller ones would split a
/// library into many mappings, which a fork must copy and its child must fault in again.
pub const REWRITTEN_PIECE: usize = 2 << 20;
/// Where the heap of `brk` starts, before a random number of pages is added.
const HEAP: usize = 0x5600_0000_0000;
const HEAP_SPREAD: usize = 1 << 28;

/// The program has made a mapping with `MAP_GROWSDOWN`.
static HAS_GROWING_STACK: core::sync::atomic::AtomicBool =
    core::sync::atomic::AtomicBool::new(false);

/// What only this back end keeps for each processor.
pub(super) struct Own {
    /// Why the program was stopped.
    interrupt: Cell<Interrupt>,
    watchdog: watchdog::Watchdog,
}

/// A real system call that the filter allows.
///
/// # Safety
/// Whatever memory it reads or writes must be valid for that.
#[inline(always)]
unsafe fn leave<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    local().count(Counter::Exits);
    // SAFETY: the contract is the same.
    unsafe { gate::call(number, arguments) }
}

/// A call on the host's kernel that the filter allows.
///
/// # Safety
/// Whatever memory it reads or writes must be valid for that, or be the program's.
#[inline(always)]
pub unsafe fn host_call<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    // SAFETY: the kernel checks the program's addresses, and the contract covers ours.
    unsafe { leave(number, arguments) }
}

/// As [`host_call`], but it fails with `EINTR` rather than wait while a signal does.
///
/// # Safety
/// As for [`host_call`].
#[inline]
pub unsafe fn host_wait<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    local().count(Counter::Exits);
    // SAFETY: the kernel checks the program's addresses, and the contract covers ours.
    unsafe { gate::wait(number, arguments) }
}

/// A call that changes or examines the address space.
fn memory_call<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    let word = |index: usize| arguments.get(index).copied().unwrap_or(0);
    // The filter keeps the lowest addresses out of reach, as `vm.mmap_min_addr` would.
    match number {
        Sysno::mmap if word(0) < how::END && word(3) as u32 & MAP_FIXED != 0 => {
            return Err(Errno::EPERM);
        }
        Sysno::mremap if word(4) < how::END && word(3) as u32 & MREMAP_FIXED != 0 => {
            return Err(Errno::EPERM);
        }
        Sysno::munmap | Sysno::mprotect | Sysno::madvise | Sysno::mremap if word(0) < how::END => {
            return Err(match number {
                _ if word(0) % PAGE != 0 => Errno::EINVAL,
                Sysno::munmap => Errno::EINVAL,
                Sysno::mremap => Errno::EFAULT,
                _ => Errno::ENOMEM,
            });
        }
        _ => {}
    }
    // SAFETY: the library OS passes ranges that it owns, or ones that the program
    // named. A program that names the library OS's memory breaks itself alone.
    unsafe { leave(number, arguments) }
}

/// `cpuid`.
#[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    // SAFETY: every x86-64 CPU has the instruction.
    let found = unsafe { core::arch::x86_64::__cpuid_count(leaf, subleaf) };
    [found.eax, found.ebx, found.ecx, found.edx]
}

/// Runs a call on the address space that may take long, while other processors go on.
pub fn slow_memory_call(call: impl FnOnce() -> Result + Send) -> Result {
    lock::unlocked(call)
}

/// Where a new program's heap starts.
pub fn break_start() -> usize {
    HEAP + crate::cpu::random() as usize % HEAP_SPREAD * PAGE
}

/// What to tell the user, if the back end knows why memory has run out.
pub fn shortage() -> Option<&'static str> {
    None
}

/// Only an enclave has an owner.
pub fn await_secrets() -> alloc::vec::Vec<alloc::vec::Vec<u8>> {
    alloc::vec::Vec::new()
}

/// Only an enclave has /dev/attestation.
#[inline]
pub fn served_path(
    _dir: i32,
    _path: &[u8],
) -> Result<Option<alloc::rc::Rc<crate::files::file::File>>> {
    Ok(None)
}

/// The size of the first thread's stack under this soft limit.
pub fn first_stack_limit(soft: u64) -> u64 {
    soft
}

/// `mmap` without a file.
pub fn map(start: usize, len: usize, protection: u32, flags: u32) -> Result {
    if flags & MAP_GROWSDOWN != 0 {
        HAS_GROWING_STACK.store(true, core::sync::atomic::Ordering::Relaxed);
    }
    let flags = (flags | MAP_ANONYMOUS) as usize;
    memory_call(
        Sysno::mmap,
        [start, len, protection as usize, flags, usize::MAX],
    )
}

/// New zeroed memory.
pub fn map_private(len: usize) -> Result {
    // The kernel would pick the gap that such a stack is to grow into.
    let stays_away = HAS_GROWING_STACK.load(core::sync::atomic::Ordering::Relaxed);
    let hint = if stays_away {
        break_start() - HEAP_SPREAD * PAGE
    } else {
        0
    };
    map(
        hint,
        len,
        PROT_READ | PROT_WRITE,
        MAP_PRIVATE | MAP_NORESERVE,
    )
}

/// `munmap`.
pub fn unmap(start: usize, len: usize) -> Result {
    memory_call(Sysno::munmap, [start, len])
}

/// `mprotect`.
pub fn protect(start: usize, len: usize, protection: u32) -> Result {
    memory_call(Sysno::mprotect, [start, len, protection as usize])
}

/// `mremap`.
pub fn remap(start: usize, len: usize, new_len: usize, flags: u32, to: usize) -> Result {
    memory_call(Sysno::mremap, [start, len, new_len, flags as usize, to])
}

/// `madvise`.
pub fn advise(start: usize, len: usize, advice: u32) -> Result {
    if !filter::ADVICE.contains(&advice) {
        return Err(Errno::EINVAL);
    }
    memory_call(Sysno::madvise, [start, len, advice as usize])
}

/// `msync`.
pub fn write_back(start: usize, len: usize, flags: u32) -> Result {
    memory_call(Sysno::msync, [start, len, flags as usize])
}

/// `mlock2`.
pub fn pin(start: usize, len: usize, flags: u32) -> Result {
    memory_call(Sysno::mlock2, [start, len, flags as usize])
}

/// `munlock`.
pub fn unpin(start: usize, len: usize) -> Result {
    memory_call(Sysno::munlock, [start, len])
}

/// `mincore`.
pub fn residency(start: usize, len: usize, answer: usize) -> Result {
    memory_call(Sysno::mincore, [start, len, answer])
}

/// Lets whoever else wants this core have it.
pub fn yield_now() {
    // SAFETY: it touches no memory.
    let _ = unsafe { leave(Sysno::sched_yield, []) };
}

fn futex(futex: Futex<'_>, operation: u32, value: u32, deadline: Option<&[u64; 2]>) {
    let (word, scope) = match futex {
        Futex::Private(word) => (word, FUTEX_PRIVATE_FLAG),
        Futex::Shared(word) => (word, 0),
    };
    let (word, operation) = (word.as_ptr() as usize, (operation | scope) as usize);
    let deadline = deadline.map_or(0, |deadline| deadline.as_ptr() as usize);
    let any = FUTEX_BITSET_MATCH_ANY as usize;
    // SAFETY: it reads the word and the deadline, both borrowed here.
    let _ = unsafe {
        leave(
            Sysno::futex,
            [word, operation, value as usize, deadline, 0, any],
        )
    };
}

/// Sleeps while the word is [`ASLEEP`], at most until a monotonic time. May return early.
pub fn sleep(word: Futex<'_>, deadline: Option<u64>) {
    let deadline = deadline.map(crate::task::time::timespec);
    futex(word, FUTEX_WAIT_BITSET, ASLEEP, deadline.as_ref());
}

/// Wakes the word's sleeper, after the word has changed.
pub fn wake(word: Futex<'_>) {
    futex(word, FUTEX_WAKE, 1, None);
}

/// Ends the library OS and the program.
pub fn exit(status: i32) -> ! {
    loop {
        // SAFETY: it touches no memory.
        let _ = unsafe { gate::call(Sysno::exit_group, [status as usize]) };
    }
}
