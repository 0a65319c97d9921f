//! `ptrace`, as far as LeakSanitizer needs it to stop its own process's threads.
//!
//! It clones a process that shares its memory, and that attaches to each thread and reads its
//! registers. Here that tracer is one more thread, which is told that it is a process. A thread
//! to which it has attached waits on its way back to the program.

use alloc::collections::BTreeMap;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::PR_SET_PDEATHSIG;
use linux_raw_sys::ptrace::{
    PTRACE_ATTACH, PTRACE_DETACH, PTRACE_GETFPREGS, PTRACE_GETREGS, PTRACE_GETREGSET,
    PTRACE_TRACEME,
};
use syscalls::Sysno;

use crate::cpu::Frame;
use crate::lock::Locked;
use crate::task::thread::{self, Thread};
use crate::task::wait::{Queue, WaitToken};
use crate::task::{sched, signal, time, timer};
use crate::{Errno, Result, link, rewrite, user};

/// How a tracer is cloned.
pub const FLAGS: usize = (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_UNTRACED) as usize;

const NT_PRSTATUS: usize = 1;
const NT_PRFPREG: usize = 2;
/// What `wait4` says of a thread that an attachment has stopped.
const STOPPED: u32 = (SIGSTOP << 8) | 0x7f;
/// How many nanoseconds pass between looks at a thread that is still running.
const PATIENCE: u64 = 200_000;

struct Tracer {
    tid: u32,
    /// The process that it belongs to. A child has no tracer.
    pid: u32,
    /// Its wait status, once it has ended.
    status: Option<u32>,
    /// The threads to which it has attached, and whether it has been told that they stopped.
    attached: BTreeMap<u32, bool>,
}

static TRACER: Locked<Option<Tracer>> = Locked::new(None);
/// Whether there is one, for those without the lock.
static EXISTS: AtomicBool = AtomicBool::new(false);
/// Woken when it detaches or ends.
static WAITERS: Locked<Queue> = Locked::new(Queue::new());

#[inline]
pub fn exists() -> bool {
    EXISTS.load(Relaxed)
}

pub fn is_tracer(tid: u32) -> bool {
    TRACER.borrow().as_ref().is_some_and(|it| it.tid == tid)
}

/// Forgets it, once it has been waited for, or has gone with a `fork` or an `execve`.
fn forget() {
    TRACER.take();
    EXISTS.store(false, Relaxed);
}

/// Makes one of the thread that `clone` starts, which must not have run when that returns.
pub fn start(clone: impl FnOnce() -> Result) -> Result {
    if TRACER.borrow().is_some() {
        return Err(Errno::EAGAIN);
    }
    let tid = clone()?;
    TRACER.replace(Some(Tracer {
        tid: tid as u32,
        pid: link::pid(),
        status: None,
        attached: BTreeMap::new(),
    }));
    EXISTS.store(true, Relaxed);
    Ok(tid)
}

fn with<T>(action: impl FnOnce(&mut Tracer) -> Option<T>) -> Option<T> {
    TRACER.borrow_mut().as_mut().and_then(action)
}

/// Holds the current thread for as long as the tracer is attached to it.
#[cold]
pub fn wait_while_stopped() {
    let tid = thread::current().tid.get();
    let is_held = |it: &mut Tracer| it.attached.get(&tid).and(thread::find(it.tid));
    while with(is_held).is_some() && !signal::must_exit() {
        WAITERS.borrow().join();
        sched::block();
    }
}

fn end(status: usize) -> ! {
    with(|tracer| {
        tracer.attached.clear();
        tracer.status.replace((status as u32 & 0xff) << 8)
    });
    WAITERS.borrow().wake();
    thread::exit(0)
}

/// The tracer's `wait4`. A thread that has no processor cannot get back to the program.
fn wait_for_stop(tid: u32) -> Result<u32> {
    with(|it| it.attached.get(&tid).copied().filter(|is_told| !is_told)).ok_or(Errno::ECHILD)?;
    while thread::find(tid).is_some_and(sched::is_running) {
        timer::block_until(time::after(PATIENCE));
    }
    with(|it| it.attached.insert(tid, true));
    Ok(thread::find(tid).map_or(0, |_| STOPPED))
}

/// A `wait4` for the tracer.
fn wait_for_end(options: u32) -> Result<Option<u32>> {
    loop {
        let token = WaitToken::take();
        WAITERS.borrow().join();
        match with(|it| it.status) {
            None if options & WNOHANG == 0 => token.wait(timer::NEVER)?,
            status => return Ok(status.inspect(|_| forget())),
        }
    }
}

/// Serves a call whose meaning a tracer changes. Call it while one [`exists`].
#[cold]
pub fn intercept(call: Sysno, [first, second, third, ..]: [usize; 6]) -> Option<Result> {
    let is_there = |it: &Tracer| it.status.is_some() || thread::find(it.tid).is_some();
    let Some(tracer) = with(|it| (it.pid == link::pid() && is_there(it)).then_some(it.tid)) else {
        forget();
        return None;
    };
    let report = |status: u32| user::write_optional(second, status).map(|()| first as u32 as usize);
    if thread::current().tid.get() != tracer {
        let wait = || wait_for_end(third as u32)?.map_or(Ok(0), report);
        return (call == Sysno::wait4 && first as u32 == tracer).then(wait);
    }
    Some(match call {
        Sysno::getpid => Ok(tracer as usize),
        Sysno::getppid => Ok(link::pid() as usize),
        Sysno::wait4 => wait_for_stop(first as u32).and_then(report),
        Sysno::exit | Sysno::exit_group => end(first),
        // It ends with the process in any case.
        Sysno::prctl if [first, second] == [PR_SET_PDEATHSIG as usize, SIGKILL as usize] => Ok(0),
        // Its handlers would be everyone's.
        Sysno::rt_sigaction if second != 0 => Err(Errno::EINVAL),
        _ => return None,
    })
}

/// A `struct user_regs_struct`.
fn general_registers(thread: &Thread, frame: &Frame) -> [usize; 27] {
    const CODE_SEGMENT: usize = 0x33;
    const STACK_SEGMENT: usize = 0x2b;
    let (it, [r12, r13, r14, r15]) = (&frame.registers, frame.registers.r12_to_r15);
    let (rip, fs_base) = (rewrite::original(it.rip), thread.fs_base.get());
    [
        r15,
        r14,
        r13,
        r12,
        it.rbp,
        it.rbx,
        it.r11,
        it.r10,
        it.r9,
        it.r8,
        it.rax,
        it.rcx,
        it.rdx,
        it.rsi,
        it.rdi,
        usize::MAX,
        rip,
        CODE_SEGMENT,
        it.rflags,
        it.rsp,
        STACK_SEGMENT,
        fs_base,
        0,
        0,
        0,
        0,
        0,
    ]
}

/// Stores a set of a stopped thread's registers in that much room, and gives their size.
pub fn store_registers(thread: &Thread, set: usize, to: usize, room: usize) -> Result {
    /// Where the SSE registers are in a `struct user_fpregs_struct`, in words.
    const XMM: usize = 20;
    // SAFETY: the frame tops the thread's stack, and only a thread that runs changes its own.
    let frame = unsafe { &*thread.frame };
    let mut floating = [0; 64];
    let words: &[usize] = match set {
        NT_PRSTATUS => &general_registers(thread, frame),
        NT_PRFPREG => {
            let pairs = floating[XMM..].iter_mut().zip(frame.xmm.as_flattened());
            pairs.for_each(|(word, &value)| *word = value as usize);
            &floating
        }
        _ => return Err(Errno::EINVAL),
    };
    let words = &words[..words.len().min(room / 8)];
    user::write_all(to, words).map(|()| size_of_val(words))
}

pub fn ptrace(request: usize, tid: u32, address: usize, data: usize) -> Result {
    let request = u32::try_from(request).map_err(|_| Errno::EIO)?;
    let me = thread::current().tid.get();
    if !is_tracer(me) {
        // Sanitizers probe with pid 0 whether the call would kill them.
        if request != PTRACE_TRACEME && tid as i32 <= 0 {
            return Err(Errno::ESRCH);
        }
        super::warn(format_args!(
            "debugging another process is not supported, so ptrace fails with EPERM"
        ));
        return Err(Errno::EPERM);
    }
    let thread = thread::find(tid).ok_or(Errno::ESRCH)?;
    match (request, with(|it| it.attached.get(&tid).copied())) {
        (PTRACE_ATTACH, None) if tid != me => _ = with(|it| it.attached.insert(tid, false)),
        (PTRACE_ATTACH, _) => return Err(Errno::EPERM),
        (_, None | Some(false)) => return Err(Errno::ESRCH),
        (PTRACE_DETACH, _) if data == 0 => {
            with(|it| it.attached.remove(&tid));
            WAITERS.borrow().wake();
        }
        (PTRACE_GETREGS, _) => _ = store_registers(thread, NT_PRSTATUS, data, usize::MAX)?,
        (PTRACE_GETFPREGS, _) => _ = store_registers(thread, NT_PRFPREG, data, usize::MAX)?,
        (PTRACE_GETREGSET, _) => {
            let [to, room]: [usize; 2] = user::read(data)?;
            user::write(data, [to, store_registers(thread, address, to, room)?])?;
        }
        _ => return Err(Errno::EIO),
    }
    Ok(0)
}
