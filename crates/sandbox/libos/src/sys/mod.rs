//! The system calls. [`calls`] lists them; each other module has one family.

mod ancillary;
mod calls;
mod clocks;
mod credentials;
pub mod descriptors;
mod events;
mod exec;
mod fork;
mod identity;
mod io;
pub mod memory;
pub mod paths;
mod polling;
pub mod processes;
mod signals;
mod sockets;
mod threads;
mod trace;

use alloc::collections::BTreeSet;
use alloc::string::String;
use core::fmt;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use limen_protocol::log::REMARK;
use syscalls::Sysno;

pub use self::credentials::{ids, uid};
pub use self::identity::{descriptor_limit, out_of_descriptors, set_name, stack_limit};
pub use self::processes::is_first;
pub use self::trace::signal_name;
use crate::cpu::Frame;
use crate::lock::Locked;
use crate::platform::view;
use crate::task::{handler, time};
use crate::{Errno, Result, link};

/// How many unsupported calls are named.
const MAX_NAMED: usize = 256;

pub fn init() {
    time::init();
    identity::init();
    credentials::init();
    processes::init();
    memory::init();
    crate::files::sharing::LOCK.set(Default::default());
}

/// How many calls [`serve`] has begun. It changes under the lock alone.
static SERVED: AtomicU64 = AtomicU64::new(0);

#[inline]
pub fn served() -> u64 {
    SERVED.load(Relaxed)
}

/// A result as the program gets it in rax.
#[inline]
pub fn encode(result: Result) -> usize {
    result.unwrap_or_else(|errno| (-errno.into_raw()) as usize)
}

/// An errno's text.
pub fn describe(errno: Errno) -> &'static str {
    // For these, the kernel's words are not those that users know from the C library.
    match errno {
        Errno::EIO => "Input/output error",
        Errno::EBADF => "Bad file descriptor",
        Errno::EAGAIN => "Resource temporarily unavailable",
        Errno::ENOMEM => "Cannot allocate memory",
        Errno::ENOTTY => "Inappropriate ioctl for device",
        Errno::ENOSYS => "Function not implemented",
        Errno::EOPNOTSUPP => "Operation not supported",
        _ => errno.description().unwrap_or("Unknown error"),
    }
}

/// Tells the user something, once.
#[cold]
pub fn warn(what: fmt::Arguments<'_>) {
    static SAID: Locked<BTreeSet<String>> = Locked::new(BTreeSet::new());
    if SAID.borrow().len() < MAX_NAMED && SAID.borrow_mut().insert(alloc::fmt::format(what)) {
        link::say(REMARK, what);
    }
}

/// Names something that is not supported, once, and gives `ENOSYS`.
pub fn unsupported(what: fmt::Arguments<'_>) -> Errno {
    warn(format_args!(
        "{what} is not supported, and fails with ENOSYS"
    ));
    Errno::ENOSYS
}

#[inline]
fn arguments(frame: &Frame) -> [usize; 6] {
    let it = &frame.registers;
    [it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9]
}

/// Answers the hottest calls that touch no state, and says whether this was one.
#[inline]
pub fn answer_unlocked(frame: &mut Frame) -> bool {
    const GETPID: usize = Sysno::getpid as usize;
    const GETPPID: usize = Sysno::getppid as usize;
    const CLOCK_GETTIME: usize = Sysno::clock_gettime as usize;
    const GETTIMEOFDAY: usize = Sysno::gettimeofday as usize;
    let [first, second, ..] = arguments(frame);
    let result = match frame.registers.rax {
        _ if link::settings().trace => return false,
        GETPID => identity::getpid(),
        GETPPID if is_first() => processes::getppid(),
        GETTIMEOFDAY => clocks::gettimeofday(first, second),
        CLOCK_GETTIME if !time::is_cpu_clock(first as i32) => {
            clocks::clock_gettime(first as i32, second)
        }
        _ => return false,
    };
    frame.registers.rax = encode(result);
    true
}

/// Does the call in the frame, and leaves the frame as the program must find it.
#[inline]
pub fn serve(frame: &mut Frame) {
    let (number, arguments) = (frame.registers.rax as u32 as usize, arguments(frame));
    let call = Sysno::new(number);
    SERVED.store(served() + 1, Relaxed);
    let line = link::settings()
        .trace
        .then(|| trace::begin(number, arguments));
    if call == Some(Sysno::rt_sigreturn) {
        handler::leave(frame);
        return line
            .into_iter()
            .for_each(|line| line.end(Ok(frame.registers.rax)));
    }
    let result = match call {
        Some(call) => view::serve(call, arguments, |it| calls::dispatch(call, it, frame)),
        None => Err(unsupported(format_args!("system call {number}"))),
    };
    line.into_iter().for_each(|line| line.end(result));
    if result == Err(Errno::ERESTARTSYS) {
        handler::interrupt_call(frame);
    } else {
        frame.registers.rax = encode(result);
    }
}
