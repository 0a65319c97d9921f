//! From `execve` to the filter. No code of the program runs before the filter
//! is on, so only here may the library OS make any system call.

use alloc::vec::Vec;
use core::arch::asm;
use core::cell::Cell;
use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use limen_protocol::layout::{self, MAX_VPROCS, REGION_FD};
use linux_raw_sys::auxvec::{AT_HWCAP2, AT_SYSINFO_EHDR};
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::entry::TICK;
use super::{Local, Own, REGION, channel, clock, filter, gate, signals};
use crate::direct::how;
use crate::platform::{Boot, Interrupt};
use crate::runtime::{OWN_FAILURE, fatal};
use crate::{Errno, Result, cpu, kernel, link, task};

/// Each stack of a virtual processor: the idle loop's, and the signal handler's.
const STACK: usize = 128 << 10;
/// The timer's period in CPU time. The host rounds it up to its own tick.
const PERIOD_NS: usize = 1_000_000;
/// Far from the libraries, whose neighbourhood the rewriter needs.
const REGION_HINT: usize = 0x2aaa_0000_0000;
const HWCAP2_FSGSBASE: usize = 2;

/// How the library OS clones a thread.
pub const THREAD: u32 = CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_SIGHAND
    | CLONE_THREAD
    | CLONE_SYSVSEM
    | CLONE_CHILD_SETTID;

/// Where each virtual processor's two stacks are, or 0. After a fork they are used again.
static STACKS: [AtomicUsize; MAX_VPROCS] = [const { AtomicUsize::new(0) }; MAX_VPROCS];

limen_protocol::entry_point!(start);

/// A call without which the library OS cannot start.
///
/// # Safety
/// Whatever it does to memory must be sound.
unsafe fn must<const N: usize>(call: Sysno, arguments: [usize; N]) -> usize {
    // SAFETY: the contract is the same.
    unsafe { gate::call(call, arguments) }.unwrap_or_else(|errno| cannot(call.name(), errno))
}

fn cannot(what: &str, errno: Errno) -> ! {
    let why = crate::sys::describe(errno);
    fatal(
        OWN_FAILURE,
        format_args!("the sandbox cannot start: {what}: {why}"),
    )
}

/// The signal handler's stack, with the idle loop's above it.
fn stacks(index: usize) -> Result {
    if STACKS[index].load(Relaxed) == 0 {
        STACKS[index].store(super::map_private(2 * STACK)?, Relaxed);
    }
    Ok(STACKS[index].load(Relaxed))
}

/// Runs `body` as virtual processor `index`.
fn with_local(index: usize, body: impl FnOnce()) -> ! {
    let mut local = Local {
        this: core::ptr::null(),
        frame: Cell::new(core::ptr::null_mut()),
        index,
        vproc: Cell::new(None),
        ticked: AtomicBool::new(false),
        own: Own {
            interrupt: Cell::new(Interrupt::Tick),
            watchdog: Default::default(),
        },
    };
    local.this = &raw const local;
    // SAFETY: `start` checked for FSGSBASE, and this function never returns.
    unsafe { asm!("wrgsbase {}", in(reg) &raw const local, options(nostack)) };
    body();
    task::sched::run_vproc()
}

/// `times` is a `struct itimerspec`.
pub fn set_timer(timer: u32, times: [usize; 4]) -> Result<()> {
    // SAFETY: it reads the times.
    unsafe {
        gate::call(
            Sysno::timer_settime,
            [timer as usize, 0, times.as_ptr() as usize],
        )
    }
    .map(drop)
}

/// Makes a timer, sets it and gives its id. `event` is its signal, how that is sent, and to which thread.
pub fn start_timer(clock: u32, event: [u32; 3], times: [usize; 4]) -> Result<u32> {
    let (mut whole, mut timer) = ([0u32; 16], 0u32);
    whole[2..5].copy_from_slice(&event);
    let (event, id) = (whole.as_ptr() as usize, &raw mut timer as usize);
    // SAFETY: it reads a `struct sigevent`, and writes the id.
    unsafe { gate::call(Sysno::timer_create, [clock as usize, event, id]) }?;
    set_timer(timer, times).map(|()| timer)
}

/// Gives this thread, whose id that is, its timer.
pub fn start_ticking(thread: u32) -> Result<()> {
    super::local().own.watchdog.reset(thread);
    let period = [0, PERIOD_NS, 0, PERIOD_NS];
    start_timer(
        CLOCK_THREAD_CPUTIME_ID,
        [TICK, SIGEV_THREAD_ID, thread],
        period,
    )
    .map(drop)
}

/// Gives this thread its signal stack and its timer.
fn prepare_vproc(thread: u32) {
    let stack = stacks(super::local().index).unwrap_or_else(|errno| cannot("a stack", errno));
    // SAFETY: it reads a `stack_t`. The stack is never unmapped.
    unsafe { must(Sysno::sigaltstack, [[stack, 0, STACK].as_ptr() as usize]) };
    start_ticking(thread).unwrap_or_else(|errno| cannot("a timer", errno));
}

/// Starts a thread of the host. `body` gets the argument and the thread's id.
///
/// # Safety
/// `top` must end a stack that nothing else uses, and be aligned to 16.
pub unsafe fn spawn(
    top: usize,
    body: extern "C" fn(usize, u32) -> !,
    argument: usize,
) -> Result<()> {
    let words = [
        &raw const gate::limen_thread as usize,
        argument,
        body as usize,
        0,
    ];
    let (stack, id) = (top - size_of_val(&words), top - 8);
    // SAFETY: by the contract the stack is free. The thread takes these words, of which the kernel
    // fills the last, and never comes back here.
    unsafe {
        (stack as *mut [usize; 4]).write(words);
        loop {
            match super::leave(Sysno::clone, [THREAD as usize, stack, 0, id]) {
                Err(Errno::EINTR) => {}
                outcome => return outcome.map(drop),
            }
        }
    }
}

/// Starts a virtual processor that does not run yet.
pub fn start_vproc(index: usize) -> Result<()> {
    extern "C" fn body(index: usize, thread: u32) -> ! {
        with_local(index, || prepare_vproc(thread))
    }
    // SAFETY: the stack is that processor's.
    unsafe { spawn(stacks(index)? + 2 * STACK, body, index) }
}

/// Makes the caller the first virtual processor, and puts on the filter.
pub fn seal() {
    if link::is_direct() {
        how::init()
            .unwrap_or_else(|errno| cannot("memory at 64 KiB (see vm.mmap_min_addr)", errno));
    }
    prepare_vproc(link::real_pid());
    signals::init().unwrap_or_else(|errno| cannot("its signal handlers", errno));
    if let Err(errno) = filter::install() {
        cannot("the seccomp filter", errno);
    }
}

/// Takes the strings of an array that ends in NULL, and moves past it.
///
/// # Safety
/// `at` must point to such an array, which lives for ever.
unsafe fn strings(at: &mut *const usize) -> Vec<&'static [u8]> {
    // SAFETY: by the contract, each word up to the NULL points to a string that lives for ever.
    let next = || unsafe {
        let text = at.read() as *const c_char;
        *at = at.add(1);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_bytes())
    };
    core::iter::from_fn(next).collect()
}

/// # Safety
/// `stack` must be where the kernel left the count of arguments.
unsafe fn auxiliary_vector(stack: *const usize) -> &'static [[usize; 2]] {
    // SAFETY: the environment follows the arguments, and the vector follows that.
    unsafe {
        let environment = stack.add(stack.read() + 2);
        let count = (0..).take_while(|&n| *environment.add(n) != 0).count();
        let vector = environment.add(count + 1).cast::<[usize; 2]>();
        let count = (0..).take_while(|&n| (*vector.add(n))[0] != 0).count();
        core::slice::from_raw_parts(vector, count)
    }
}

/// # Safety
/// As for [`auxiliary_vector`].
unsafe fn gather(stack: *const usize) -> Boot {
    // SAFETY: by the contract the two arrays follow the count. Each call gets a buffer of the size that it is told or expects.
    unsafe {
        let mut at = stack.add(1);
        let mut boot = Boot {
            arguments: strings(&mut at),
            environment: strings(&mut at),
            auxiliary: auxiliary_vector(stack),
            real_pid: Some(must(Sysno::getpid, []) as u32),
            uname: [0; 390],
            limits: [[0; 2]; 16],
            groups: alloc::vec![0; must(Sysno::getgroups, [])],
            affinity: alloc::vec![0; 1024],
        };
        must(Sysno::uname, [boot.uname.as_mut_ptr() as usize]);
        for (resource, limit) in boot.limits.iter_mut().enumerate() {
            must(
                Sysno::prlimit64,
                [0, resource, 0, limit.as_mut_ptr() as usize],
            );
        }
        must(
            Sysno::getgroups,
            [boot.groups.len(), boot.groups.as_mut_ptr() as usize],
        );
        let mask = [0, boot.affinity.len(), boot.affinity.as_mut_ptr() as usize];
        boot.affinity.truncate(must(Sysno::sched_getaffinity, mask));
        boot
    }
}

unsafe extern "C" fn start(stack: *const usize) -> ! {
    let (access, fd) = ((PROT_READ | PROT_WRITE) as usize, REGION_FD as usize);
    let mapping = [REGION_HINT, layout::SIZE, access, MAP_SHARED as usize, fd];
    // SAFETY: without MAP_FIXED it replaces nothing.
    let Ok(region) = (unsafe { gate::call(Sysno::mmap, mapping) }) else {
        // There is nowhere to say why.
        super::exit(OWN_FAILURE);
    };
    REGION.store(region as *mut u8, Relaxed);
    channel::init();
    // SAFETY: closing touches no memory, and `_start` passes the first stack pointer.
    let auxiliary = unsafe {
        must(Sysno::close, [fd]);
        auxiliary_vector(stack)
    };
    let has =
        |[key, value]: &[usize; 2]| *key == AT_HWCAP2 as usize && value & HWCAP2_FSGSBASE != 0;
    let fsgsbase = auxiliary.iter().any(has).then_some(()).ok_or("FSGSBASE");
    if let Err(feature) = fsgsbase.and_then(|()| cpu::init()) {
        fatal(
            OWN_FAILURE,
            format_args!("the library OS needs a CPU with {feature}"),
        );
    }
    with_local(0, || {
        // SAFETY: `_start` passes the first stack pointer, and the kernel says where its vDSO is.
        let boot = unsafe {
            let boot = gather(stack);
            // The count of arguments has been read, and /proc tells the keeper where it was.
            stack
                .cast_mut()
                .write(&raw const crate::procfs::card::CARD as usize);
            match boot.auxiliary(AT_SYSINFO_EHDR) {
                0 => {}
                base => clock::init(base),
            }
            boot
        };
        kernel::boot(boot);
    })
}
