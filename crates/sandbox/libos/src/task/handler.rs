//! Into the program's signal handlers and back, with frames as Linux builds them.

use linux_raw_sys::general::*;

use super::signal::{self, Action, DEFAULT, IGNORE, Info, bit};
use super::thread;
use crate::cpu::{Context, Extended, Fault, Frame};
use crate::{Errno, Result, rewrite, sys, user};

const RED_ZONE: usize = 128;
const INFO_SIZE: usize = 128;
/// The most stack that entering a handler takes, alignment included.
pub const FRAME_SIZE: usize = size_of::<Extended>() + size_of::<Context>() + INFO_SIZE + 96;
/// `UC_FP_XSTATE`, `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`.
const CONTEXT_FLAGS: usize = 7;
/// Linux's code and stack segments for 64-bit programs.
const SEGMENTS: usize = (0x2b << 48) | 0x33;
/// The flags that a handler may change: CF, PF, AF, ZF, SF, DF and OF.
const USER_FLAGS: usize = 0xcd5;
const DIRECTION: usize = 0x400;
const TRAP: usize = 0x100;
/// The end of the addresses that a program can use.
pub const USER_END: usize = (1 << 47) - 4096;

/// The alternate stack as `sigaltstack` shows it to a thread at `rsp`.
pub fn alternate_stack(rsp: usize) -> [usize; 3] {
    let [start, flags, size] = thread::current().signals.borrow().stack;
    let on = flags & SS_AUTODISARM as usize == 0 && rsp > start && rsp - start <= size;
    let mode = match (size, on) {
        (0, _) => SS_DISABLE,
        (_, true) => SS_ONSTACK,
        (_, false) => 0,
    };
    [start, flags | mode as usize, size]
}

pub fn set_alternate_stack([start, flags, size]: [usize; 3], rsp: usize) -> Result<()> {
    if alternate_stack(rsp)[1] & SS_ONSTACK as usize != 0 {
        return Err(Errno::EPERM);
    }
    let kept = flags & SS_AUTODISARM as usize;
    thread::current().signals.borrow_mut().stack = match flags as u32 & !SS_AUTODISARM {
        SS_DISABLE => [0, kept, 0],
        0 | SS_ONSTACK if size < MINSIGSTKSZ as usize => return Err(Errno::ENOMEM),
        0 | SS_ONSTACK => [start, kept, size],
        _ => return Err(Errno::EINVAL),
    };
    Ok(())
}

/// Saves the program's state on its stack, and turns the frame to the handler.
fn enter(frame: &mut Frame, action: &Action, info: Info, fault: Fault) -> Result<()> {
    let (me, stack) = (thread::current(), alternate_stack(frame.registers.rsp));
    let [start, mode, size] = stack;
    let asked = |flag: u32| action.flags & u64::from(flag) != 0;
    let switches = asked(SA_ONSTACK) && mode as u32 & (SS_DISABLE | SS_ONSTACK) == 0;
    let top = if switches {
        start.wrapping_add(size)
    } else {
        frame.registers.rsp.wrapping_sub(RED_ZONE)
    };
    let extended = top.wrapping_sub(size_of::<Extended>() + 4) & !63;
    let context = extended.wrapping_sub(size_of::<Context>() + INFO_SIZE) & !15;
    let (info_at, rsp) = (
        context.wrapping_add(size_of::<Context>()),
        context.wrapping_sub(8),
    );
    let overflows = (switches || mode as u32 & SS_ONSTACK != 0) && rsp <= start;
    if overflows || !asked(SA_RESTORER) || action.handler >= USER_END {
        return Err(Errno::EFAULT);
    }

    let mask = me.signals.borrow_mut().saved.take().unwrap_or(0);
    let mut saved = Context {
        flags: CONTEXT_FLAGS,
        stack,
        registers: frame.registers,
        segments: SEGMENTS,
        fault: Fault {
            old_mask: mask,
            ..fault
        },
        extended,
        mask,
        ..Context::default()
    };
    // Unwinders and runtimes know the program's own addresses only.
    saved.registers.rip = rewrite::original(saved.registers.rip);
    user::write(extended, Extended::for_handler(frame))?;
    user::write(extended + size_of::<Extended>(), Extended::END_MARK)?;
    user::write(context, saved)?;
    info.store(info_at)?;
    user::write(rsp, action.restorer)?;

    if mode as u32 & SS_AUTODISARM != 0 {
        me.signals.borrow_mut().stack = [0; 3];
    }
    let itself = if asked(SA_NODEFER) {
        0
    } else {
        bit(info.signal)
    };
    signal::set_blocked(signal::blocked() | action.mask | itself);
    if asked(SA_RESETHAND) {
        signal::set_action(
            info.signal,
            Action {
                handler: DEFAULT,
                ..*action
            },
        );
    }
    Extended::initial().restore();
    let registers = &mut frame.registers;
    (registers.rdi, registers.rsi, registers.rdx) = (info.signal as usize, info_at, context);
    (registers.rip, registers.rsp, registers.rax) = (action.handler, rsp, 0);
    registers.rflags &= !(DIRECTION | TRAP);
    Ok(())
}

fn run(frame: &mut Frame, info: Info, details: Fault) {
    if signal::action(info.signal).handler == signal::DEFAULT {
        crate::sys::coredump::die(info.signal);
    }
    let blocked = signal::blocked();
    thread::current()
        .signals
        .borrow_mut()
        .saved
        .get_or_insert(blocked);
    if enter(frame, &signal::action(info.signal), info, details).is_err() {
        if info.signal == SIGSEGV {
            crate::sys::coredump::die(SIGSEGV);
        }
        bad_frame(frame);
    }
}

fn bad_frame(frame: &mut Frame) {
    fault(
        frame,
        Info::new(SIGSEGV, SI_KERNEL as i32, [0, 0]),
        Fault::default(),
    );
}

/// An exception: its handler runs now, or the program dies.
pub fn fault(frame: &mut Frame, info: Info, details: Fault) {
    if signal::action(info.signal).handler <= IGNORE || signal::blocked() & bit(info.signal) != 0 {
        crate::sys::coredump::die(info.signal);
    }
    run(frame, info, details);
}

/// The next signal that has a handler.
fn next() -> Option<Info> {
    (signal::take_defaults() && !signal::must_exit()).then(|| signal::take(!signal::blocked()))?
}

/// Enters the handlers of all due signals.
#[inline]
pub fn deliver(frame: &mut Frame) {
    if signal::is_due() {
        while let Some(info) = next() {
            run(frame, info, Fault::default());
        }
        if signal::must_exit() {
            thread::exit(0);
        }
    }
    let saved = thread::current().signals.borrow_mut().saved.take();
    if let Some(mask) = saved {
        signal::set_blocked(mask);
    }
}

/// Ends a call that a signal interrupted: with `EINTR`, or by making it again later.
pub fn interrupt_call(frame: &mut Frame) {
    let info = next();
    let restarts = |info: Info| signal::action(info.signal).flags & u64::from(SA_RESTART) != 0;
    if info.is_none_or(restarts) {
        // rax still has the call's number, and a trampoline has a way back at this place too.
        frame.registers.rip -= 2;
    } else {
        frame.registers.rax = sys::encode(Err(Errno::EINTR));
    }
    if let Some(info) = info {
        run(frame, info, Fault::default());
    }
}

fn restore(frame: &mut Frame) -> Result<()> {
    let context: Context = user::read(frame.registers.rsp)?;
    if context.registers.rip >= USER_END {
        return Err(Errno::EFAULT);
    }
    let extended = user::read_optional(context.extended)?;
    extended
        .unwrap_or(Extended::initial())
        .return_from_handler(frame);
    signal::set_blocked(context.mask);
    let _ = set_alternate_stack(context.stack, frame.registers.rsp);
    let kept = frame.registers.rflags & !USER_FLAGS;
    frame.registers = context.registers;
    frame.registers.rflags = context.registers.rflags & USER_FLAGS | kept;
    frame.registers.rip = rewrite::relocated(context.registers.rip);
    Ok(())
}

/// `rt_sigreturn`.
pub fn leave(frame: &mut Frame) {
    if restore(frame).is_err() {
        bad_frame(frame);
    }
}
