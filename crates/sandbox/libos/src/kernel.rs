//! Where the program comes in, and takes the [lock](crate::lock).

use core::sync::atomic::Ordering::Relaxed;

use crate::cpu::Frame;
use crate::lock::{self, Constant, Held};
use crate::platform::{self, Boot, Interrupt};
use crate::task::{handler, sched, signal, thread};
use crate::{Errno, files, link, loader, rewrite, sys};

/// What the program started with.
pub static BOOT: Constant<Boot> = Constant::new();

/// Sets everything up, and queues the first thread.
pub fn boot(boot: Boot) {
    BOOT.set(boot);
    link::init();
    sys::init();
    signal::init();
    sched::init();
    platform::seal();
    thread::spawn_first();
    Held::prove().release();
}

/// A thread's first moment. Its creator's lock has passed to it.
pub extern "C" fn on_start(frame: &mut Frame) {
    // Only the first thread has nowhere to go yet.
    if frame.registers.rip == 0 {
        let path = loader::first_path();
        files::table::inherit();
        rewrite::probe();
        sys::processes::note_child_action();
        loader::start_first(frame, path);
    }
    leave(frame, Held::prove());
}

/// A system call, with its number and arguments in the frame.
pub extern "C" fn on_call(frame: &mut Frame) {
    let local = platform::local();
    local.count_call(frame.registers.rax);
    let has_news = || local.ticked.load(Relaxed) || signal::was_sent();
    if has_news() || !sys::answer_unlocked(frame) {
        serve(frame);
    } else if has_news() {
        leave(frame, lock::acquire());
    }
}

/// Kept apart, so that a call that needs no lock saves few registers.
#[inline(never)]
fn serve(frame: &mut Frame) {
    let held = lock::acquire();
    sys::serve(frame);
    leave(frame, held);
}

/// Anything else that stopped the program.
pub fn on_interrupt(frame: &mut Frame, interrupt: Interrupt) {
    let held = lock::acquire();
    match interrupt {
        Interrupt::Tick => platform::local().ticked.store(true, Relaxed),
        Interrupt::Call => {
            platform::local().count_call(frame.registers.rax);
            rewrite::trapped(&mut frame.registers);
            sys::serve(frame);
        }
        Interrupt::ForeignCall => {
            sys::unsupported(format_args!("a 32-bit system call"));
            frame.registers.rax = sys::encode(Err(Errno::ENOSYS));
        }
        Interrupt::Fault(info, fault) => {
            if !rewrite::explains(&mut frame.registers, &fault) {
                handler::fault(frame, info, fault);
            }
        }
    }
    leave(frame, held);
}

/// Does what has come up meanwhile, and drops the lock.
#[inline]
fn leave(frame: &mut Frame, held: Held) {
    files::file::close_dropped();
    let ticked = &platform::local().ticked;
    if ticked.load(Relaxed) {
        ticked.store(false, Relaxed);
        sched::tick();
    }
    if sys::tracer::exists() {
        sys::tracer::wait_while_stopped();
    }
    signal::forget_sent();
    handler::deliver(frame);
    held.release();
}
