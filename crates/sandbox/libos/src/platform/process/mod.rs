//! The process back end: the library OS in a process of its own, under a seccomp filter.

mod clock;
mod entry;
mod files;
mod filter;
mod fork;
mod gate;
pub mod ipc;
mod start;
mod trust;
mod watcher;

use core::cell::Cell;

use limen_protocol::layout::{Counter, PASS_FD, WAKE_FD};
use limen_protocol::wakeup::ASLEEP;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_DONTWAIT, SCM_RIGHTS};
use syscalls::Sysno;

pub use self::clock::{clock, cycles};
pub(super) use self::entry::on_interrupt;
pub use self::files::{
    adopt_eventfd, adopt_pipe, check_mappable, end_loan, map_file, open, true_size,
};
pub use self::fork::{cancel_fork, fork};
pub use self::start::{seal, start_vproc};
pub use self::trust::{
    admits_signal, as_one_store, await_reply, backoff, catch_up_with_time, check_copy, deliver,
    is_debug, last_yield, share, vet,
};
pub use self::watcher::{WATCHERS_HAVE_NEWS, Watcher, requeue_shared, wake_shared};
use super::local::{Local, REGION, local, region};
use super::{Futex, Interrupt};
use crate::{Errno, PAGE, Result, lock};

/// Whether other processes can have this one's memory. Without that there is no `fork`.
pub const SHARES_MEMORY: bool = true;
/// The XSAVE components beyond those that an enclave can have: APX's registers.
pub const EXTRA_COMPONENTS: u32 = 1 << 19;
/// How far above its site a trampoline may lie, if addresses are scarce.
pub const TRAMPOLINE_REACH: Option<usize> = None;
/// Where the heap of `brk` starts, before a random number of pages is added.
const HEAP: usize = 0x5600_0000_0000;

/// Where a lent descriptor arrives: the only free number below the others.
const LENT_FD: usize = 0;

/// What only this back end keeps for each processor: why the program was stopped.
pub(super) type Own = Cell<Interrupt>;

/// A real system call that the filter allows.
///
/// # Safety
/// Whatever memory it reads or writes must be valid for that.
unsafe fn leave<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
    local().count(Counter::Exits);
    // SAFETY: the caller's.
    unsafe { gate::call(number, arguments) }
}

/// A call that changes or examines the address space.
fn memory_call<const N: usize>(number: Sysno, arguments: [usize; N]) -> Result {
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
    HEAP + (crate::cpu::random() as usize & 0xfff_ffff) * PAGE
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
    let flags = (flags | MAP_ANONYMOUS) as usize;
    memory_call(
        Sysno::mmap,
        [start, len, protection as usize, flags, usize::MAX],
    )
}

/// New zeroed memory.
pub fn map_private(len: usize) -> Result {
    map(0, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE)
}

/// Takes the descriptors that the delegate has just lent, which must get these numbers.
fn borrow(numbers: &[usize]) -> Result<()> {
    let mut byte = 0u8;
    let part = [&raw mut byte as usize, 1];
    // A `struct cmsghdr` with up to four descriptors, and the `struct msghdr` around it.
    let mut control = [0u32; 8];
    let (part, control_at) = (part.as_ptr() as usize, control.as_mut_ptr() as usize);
    let len = 16 + 4 * numbers.len();
    let mut header = [0, 0, part, 1, control_at, len, 0];
    let header = header.as_mut_ptr() as usize;
    // SAFETY: the header names the three variables above, with their sizes.
    unsafe {
        leave(
            Sysno::recvmsg,
            [PASS_FD as usize, header, MSG_DONTWAIT as usize],
        )
    }
    .map_err(|_| Errno::EIO)?;
    let are_those = numbers
        .iter()
        .zip(&control[4..])
        .all(|(&wanted, &got)| wanted == got as usize);
    let is_whole = control[0] as usize == len && control[3] == SCM_RIGHTS;
    (is_whole && are_those).then_some(()).ok_or(Errno::EIO)
}

fn give_back(fd: usize) {
    // SAFETY: it touches no memory.
    let _ = unsafe { leave(Sysno::close, [fd]) };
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

/// Wakes a delegate whose wakeup flag said that it sleeps.
pub fn wake_delegate(index: usize) {
    if index == 0 {
        let one = 1u64;
        // SAFETY: it reads `one`.
        let _ = unsafe { leave(Sysno::write, [WAKE_FD as usize, &raw const one as usize, 8]) };
    } else {
        wake(Futex::Shared(region().delegate_wakeup(index).0));
    }
}

/// Ends the library OS and the program.
pub fn exit(status: i32) -> ! {
    loop {
        // SAFETY: it touches no memory.
        let _ = unsafe { gate::call(Sysno::exit_group, [status as usize]) };
    }
}
