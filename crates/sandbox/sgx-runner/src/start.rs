//! From `execve` to the filter: no code of the enclave runs before that is on.

use core::arch::asm;
use core::ffi::CStr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use limen_protocol::enclave::{HEAP, Host};
use limen_protocol::layout::{self, PASS_FD, REGION_FD, Region, Setting};
use limen_protocol::plan::{Header, InjectedFault, Kind, MAX_SEGMENTS, Segment};
use linux_raw_sys::auxvec::AT_HWCAP2;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use crate::runtime::{OWN_FAILURE, call, call_or_exit, exit, fatal};
use crate::thread::{self, Thread};
use crate::{emulator, filter, inject, mappings, signals};

const READ_WRITE: usize = (PROT_READ | PROT_WRITE) as usize;
const FRESH: u32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
const HWCAP2_FSGSBASE: usize = 2;
const MAX_GROUPS: usize = 65536;

#[repr(C)]
struct Plan(Header, [Segment; MAX_SEGMENTS]);

// SAFETY: each field is an integer, for which zero is a value.
static mut PLAN: Plan = unsafe { core::mem::zeroed() };
// SAFETY: each field is an atomic integer, for which zero is a value.
pub static HOST: Host = unsafe { core::mem::zeroed() };
static REGION: AtomicUsize = AtomicUsize::new(0);
/// How many threads are ready for the filter, and whether it is on.
static READY: AtomicUsize = AtomicUsize::new(0);
static FILTERED: AtomicBool = AtomicBool::new(false);

pub fn plan() -> Header {
    // SAFETY: only `start` writes it, before all else.
    unsafe { PLAN.0 }
}

pub fn segments(kind: Kind) -> impl Iterator<Item = Segment> {
    // SAFETY: only `start` writes `PLAN`, before it calls this or starts a thread.
    let all = (0..MAX_SEGMENTS).map(|index| unsafe { PLAN.1[index] });
    all.take_while(|it| it.len != 0)
        .filter(move |it| it.kind == kind as u64)
}

pub fn region() -> Region {
    // SAFETY: `start` maps it before all else, for good.
    unsafe { Region::new(REGION.load(Relaxed) as *mut u8) }
}

/// The descriptors of the plan and of the enclave, before the filter is on.
pub fn files() -> [usize; 2] {
    let (plan, enclave) = limen_protocol::split(region().setting(Setting::Enclave).load(Relaxed));
    [plan as usize, enclave as usize]
}

/// New zeroed memory.
pub fn allocate(len: usize) -> usize {
    // SAFETY: without MAP_FIXED it replaces nothing.
    unsafe { call_or_exit(Sysno::mmap, [0, len, READ_WRITE, FRESH as usize]) }
}

fn map_enclave() {
    let (emulated, fd) = (plan().emulated != 0, files()[1]);
    let flags = (FRESH | MAP_FIXED_NOREPLACE) as usize;
    // SAFETY: MAP_FIXED_NOREPLACE replaces nothing.
    let reserved = unsafe { call(Sysno::mmap, [HEAP, plan().size as usize - HEAP, 0, flags]) };
    if reserved != Ok(HEAP) {
        fatal(format_args!(
            "cannot have the enclave's addresses: see ulimit -v, and vm.mmap_min_addr, which must be at most {HEAP}"
        ));
    }
    let map = |it: Segment, protection: usize| {
        let (start, len) = (it.start as usize, it.len as usize);
        let (sharing, offset) = if emulated {
            (MAP_PRIVATE, start)
        } else {
            (MAP_SHARED, 0)
        };
        let flags = (sharing | MAP_FIXED) as usize;
        // SAFETY: the range is in the reservation above.
        unsafe { call_or_exit(Sysno::mmap, [start, len, protection, flags, fd, offset]) };
    };
    segments(Kind::Measured).for_each(|it| map(it, it.protection as usize));
    if !emulated {
        segments(Kind::Heap).for_each(|it| map(it, 0));
        // The CPU reaches a TCS through the page tables, and lets nobody else.
        segments(Kind::Tcs).for_each(|it| map(it, READ_WRITE));
    }
}

/// Describes the process in [`HOST`].
///
/// # Safety
/// `stack` must be where the kernel left the count of arguments.
unsafe fn describe(stack: *const usize) {
    let set = |words: &[AtomicU64; 2], start: usize, len: usize| {
        words[0].store(start as u64, Relaxed);
        words[1].store(len as u64, Relaxed);
    };
    // SAFETY: the variables follow the arguments, and the vector follows them; their strings
    // lie end to end. Each call gets a buffer of the size that it is told or expects.
    unsafe {
        let count = stack.read();
        let variables = stack.add(count + 2);
        let end = variables.add((0..).take_while(|&n| *variables.add(n) != 0).count());
        let (first, last) = (
            *stack.add(1),
            *end.sub(if end == variables { 2 } else { 1 }),
        );
        let len = last + CStr::from_ptr(last as *const _).count_bytes() + 1 - first;
        HOST.arguments.store(count as u64, Relaxed);
        set(&HOST.strings, first, len);

        let vector = end.add(1).cast::<[usize; 2]>();
        let count = (0..).take_while(|&n| (*vector.add(n))[0] != 0).count();
        set(&HOST.auxiliary, vector as usize, 16 * count);
        inject::change_user(core::slice::from_raw_parts_mut(vector.cast_mut(), count));
        let has =
            |&[key, value]: &[usize; 2]| key == AT_HWCAP2 as usize && value & HWCAP2_FSGSBASE != 0;
        if !core::slice::from_raw_parts(vector, count).iter().any(has) {
            fatal(format_args!("the library OS needs a CPU with FSGSBASE"));
        }

        let (groups, mask) = (allocate(4 * MAX_GROUPS), allocate(1024));
        let count = call_or_exit(Sysno::getgroups, [MAX_GROUPS, groups]);
        set(&HOST.groups, groups, 4 * count);
        let len = call_or_exit(Sysno::sched_getaffinity, [0, 1024, mask]);
        set(&HOST.affinity, mask, len);
        call_or_exit(Sysno::uname, [HOST.uname.as_ptr() as usize]);
        for (resource, limit) in HOST.limits.iter().enumerate() {
            call_or_exit(Sysno::prlimit64, [0, resource, 0, limit.as_ptr() as usize]);
        }
    }
    HOST.region.store(REGION.load(Relaxed) as u64, Relaxed);
    HOST.exit_per_call.store(plan().exit_per_call, Relaxed);
}

pub fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        // SAFETY: it touches no memory.
        let _ = unsafe { call(Sysno::sched_yield, []) };
    }
}

extern "C" fn secondary_thread(thread: &'static Thread) -> ! {
    thread.attach();
    // Release: the filter comes after the calls above.
    READY.fetch_add(1, Release);
    // Acquire pairs with the release in `start`.
    wait_until(|| FILTERED.load(Acquire));
    thread.run()
}

fn spawn(thread: &'static Thread) {
    let flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
    let result: isize;
    // SAFETY: the new thread has a stack of its own, and never comes back here.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r9",
            "call {body}",
            "2:",
            body = sym secondary_thread,
            inout("rax") Sysno::clone as usize => result,
            in("rdi") flags as usize, in("r9") thread,
            in("rsi") allocate(thread::STACK) + thread::STACK,
            out("rcx") _, out("r11") _,
        );
    }
    if result < 0 {
        fatal(format_args!("cannot start a thread for the enclave"));
    }
}

/// # Safety
/// `stack` must be the first stack pointer.
pub unsafe extern "C" fn start(stack: *const usize) -> ! {
    let (shared, fd) = (MAP_SHARED as usize, REGION_FD as usize);
    // SAFETY: without MAP_FIXED it replaces nothing.
    let Ok(start) = (unsafe { call(Sysno::mmap, [0, layout::SIZE, READ_WRITE, shared, fd]) })
    else {
        // There is nowhere to say why.
        exit(OWN_FAILURE);
    };
    REGION.store(start, Relaxed);
    // SAFETY: any bytes are a plan, and nobody reads it yet. The caller vouches for `stack`.
    unsafe {
        let to = &raw mut PLAN as usize;
        call_or_exit(Sysno::pread64, [files()[0], to, size_of::<Plan>()]);
        describe(stack);
    }
    map_enclave();
    mappings::init();
    inject::prepare();
    if plan().emulated != 0 {
        emulator::init();
    }
    // The device stays open, to be mapped again.
    let unused = [REGION_FD as usize, PASS_FD as usize, files()[0], files()[1]];
    for fd in &unused[..3 + usize::from(plan().emulated != 0)] {
        // SAFETY: it touches no memory.
        unsafe { call_or_exit(Sysno::close, [*fd]) };
    }
    // SAFETY: neither touches memory.
    unsafe {
        call_or_exit(
            Sysno::dup2,
            [plan().service as usize, crate::exits::SERVICE_FD],
        );
        call_or_exit(Sysno::close, [plan().service as usize]);
    }
    signals::install();

    let count = region().setting(Setting::Vprocs).load(Relaxed) as usize;
    let mut all = segments(Kind::Tcs).take(count).map(|it| it.start);
    let first = all.next().expect("has no TCS");
    let mut others = 0;
    for tcs in all {
        others += 1;
        let shares = inject::is(InjectedFault::SharedTcs);
        spawn(Thread::new(others, if shares { first } else { tcs }));
    }
    let thread = Thread::new(0, first);
    thread.attach();
    // Acquire pairs with the release in `secondary_thread`.
    wait_until(|| READY.load(Acquire) == others);
    filter::install();
    // Release: no thread enters the enclave before the filter is on.
    FILTERED.store(true, Release);
    thread.run()
}
