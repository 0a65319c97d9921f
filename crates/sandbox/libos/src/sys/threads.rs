//! Calls that make threads and ask about them.

use linux_raw_sys::general::*;

use super::{fork, unsupported};
use crate::cpu::{self, Frame};
use crate::task::handler::USER_END;
use crate::task::thread::{self, Thread};
use crate::task::{sched, signal};
use crate::{Errno, Result, link, platform, user};

const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_CPUID: u32 = 0x1011;
const ARCH_SET_CPUID: u32 = 0x1012;
/// What makes a thread, and what else one may ask for.
const THREAD: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
const OPTIONAL: u32 = CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_DETACHED
    | CLONE_IO
    | CSIGNAL;
/// What a new process may ask for beside that. It must end with `SIGCHLD`.
const BORROWING: u32 = CLONE_VM | CLONE_VFORK;

pub fn tid() -> usize {
    thread::current().tid.get() as usize
}

/// The thread with this id; for 0, the current one.
pub fn find(tid: i32) -> Result<&'static Thread> {
    match tid {
        0 => Ok(thread::current()),
        _ => thread::find(tid as u32).ok_or(Errno::ESRCH),
    }
}

pub fn clone(
    frame: &mut Frame,
    flags: usize,
    stack: usize,
    [parent, child, pidfd]: [usize; 3],
    tls: usize,
) -> Result {
    let has = |flag: u32| flags & flag as usize != 0;
    if (has(CLONE_THREAD) && !has(CLONE_SIGHAND)) || (has(CLONE_SIGHAND) && !has(CLONE_VM)) {
        return Err(Errno::EINVAL);
    }
    if has(CLONE_FS) && has(CLONE_NEWNS | CLONE_NEWUSER) {
        return Err(Errno::EINVAL);
    }
    if has(CLONE_SETTLS) && tls >= USER_END {
        return Err(Errno::EPERM);
    }
    if flags == super::tracer::FLAGS {
        return super::tracer::start(|| clone(frame, THREAD as usize, stack, [0; 3], 0));
    }
    if has(CLONE_PIDFD) {
        user::update(pidfd, |word| word)?;
    }
    let for_processes = if has(CLONE_THREAD) { 0 } else { CLONE_PIDFD };
    let kind = flags & !((OPTIONAL | for_processes) as usize | CLONE_CLEAR_SIGHAND as usize);
    if kind != THREAD as usize {
        let is_process = [0, CLONE_VFORK, BORROWING]
            .map(|it| it as usize)
            .contains(&kind);
        // Go tries this one at its first `exec`, and does well without.
        if flags == (BORROWING | CLONE_PIDFD) as usize {
            return Err(Errno::ENOSYS);
        }
        if !is_process || flags as u32 & CSIGNAL != SIGCHLD {
            return Err(unsupported(format_args!("clone with flags {flags:#x}")));
        }
        let pid = if has(CLONE_VFORK) {
            fork::vfork(frame.registers.rsp)
        } else {
            fork::fork()
        }?;
        let (flag, word) = if pid == 0 {
            (CLONE_CHILD_SETTID, child)
        } else {
            (CLONE_PARENT_SETTID, parent)
        };
        if has(flag) {
            let _ = user::write(word, if pid == 0 { link::pid() } else { pid as u32 });
        }
        if pid != 0 && has(CLONE_PIDFD) {
            super::pidfd::store_for_child(pid as i32, pidfd);
        }
        if pid == 0 && stack != 0 {
            frame.registers.rsp = stack;
        }
        if pid == 0 && has(CLONE_SETTLS) {
            cpu::set_fs_base(tls);
        }
        if pid == 0 && flags & CLONE_CLEAR_SIGHAND as usize != 0 {
            signal::after_exec();
        }
        return Ok(pid);
    }
    super::limits::admit_thread()?;
    sched::start_all();
    let mut frame = *frame;
    frame.registers.rax = 0;
    if stack != 0 {
        frame.registers.rsp = stack;
    }
    let new = thread::create(&frame, signal::blocked())?;
    new.fs_base.set(if has(CLONE_SETTLS) {
        tls
    } else {
        cpu::fs_base()
    });
    new.extended.borrow_mut().save();
    new.attributes
        .replace(thread::current().attributes.borrow().inherited());
    new.name.set(thread::current().name.get());
    new.futex
        .clear_tid
        .set(if has(CLONE_CHILD_CLEARTID) { child } else { 0 });
    for (flag, word) in [(CLONE_PARENT_SETTID, parent), (CLONE_CHILD_SETTID, child)] {
        if has(flag) {
            let _ = user::write(word, new.tid.get());
        }
    }
    sched::wake(new);
    Ok(new.tid.get() as usize)
}

pub fn clone3(frame: &mut Frame, arguments: usize, size: usize) -> Result {
    if size < CLONE_ARGS_SIZE_VER0 as usize {
        return Err(Errno::EINVAL);
    }
    let [
        flags,
        pidfd,
        child,
        parent,
        signal,
        stack,
        stack_size,
        tls,
        ..,
    ]: [usize; 11] = super::read_extensible(arguments, size)?;
    if signal > 64 || (stack == 0) != (stack_size == 0) {
        return Err(Errno::EINVAL);
    }
    clone(
        frame,
        flags | signal,
        stack.wrapping_add(stack_size),
        [parent, child, pidfd],
        tls,
    )
}

pub fn set_tid_address(word: usize) -> Result {
    thread::current().futex.clear_tid.set(word);
    Ok(tid())
}

pub fn set_robust_list(head: usize, size: usize) -> Result {
    if size != size_of::<robust_list_head>() {
        return Err(Errno::EINVAL);
    }
    thread::current().futex.robust_list.set(head);
    // `SIGKILL` leaves us no time, but the host's kernel can stand in for the thread whose id it knows.
    if tid() == link::real_pid() as usize {
        // SAFETY: the kernel follows the list only when the process ends, and checks each address.
        let _ = unsafe { platform::host_call(syscalls::Sysno::set_robust_list, [head, size]) };
    }
    Ok(0)
}

pub fn get_robust_list(tid: i32, head: usize, size: usize) -> Result {
    user::write(head, find(tid)?.futex.robust_list.get())?;
    user::write(size, size_of::<robust_list_head>()).map(|()| 0)
}

/// GS is the library OS's, so its codes are as invalid as unknown ones.
pub fn arch_prctl(code: u32, address: usize) -> Result {
    match code {
        ARCH_SET_FS if address >= USER_END => return Err(Errno::EPERM),
        ARCH_SET_FS => cpu::set_fs_base(address),
        ARCH_GET_FS => user::write(address, cpu::fs_base())?,
        // `cpuid` always works, as on a CPU that cannot make it fault.
        ARCH_GET_CPUID => return Ok(1),
        ARCH_SET_CPUID => return Err(Errno::ENODEV),
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

pub fn sched_yield() -> Result {
    // The thread may be waiting for one on a processor that the host has put aside.
    if !sched::yield_turn() && link::settings().vprocs > 1 {
        crate::lock::unlocked(platform::yield_now);
    }
    Ok(0)
}
