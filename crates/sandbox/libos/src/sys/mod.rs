//! The system calls. [`calls`] lists them; each other module has one family.

mod aio;
mod ancillary;
mod calls;
mod capabilities;
mod clocks;
pub mod coredump;
pub mod credentials;
pub mod descriptors;
mod events;
mod exec;
mod family;
mod filesystems;
mod fork;
mod identity;
mod inspection;
pub mod io;
pub mod limits;
mod locking;
mod mappings;
pub mod memory;
mod mqueue;
mod netlink;
pub mod notices;
mod openat2;
pub mod paths;
mod pidfd;
mod polling;
pub mod prctl;
pub mod processes;
mod scheduling;
mod signals;
mod sockets;
pub mod sysv;
mod terminals;
mod threads;
pub mod trace;
pub mod tracer;
mod usage;
mod xattrs;

use alloc::collections::BTreeSet;
use alloc::string::String;
use core::fmt;

use limen_protocol::log::REMARK;
use syscalls::Sysno;

pub use self::credentials::{apply as apply_credentials, ids, uid};
pub use self::identity::set_name;
pub use self::limits::{descriptor_limit, out_of_descriptors, stack_limit};
pub use self::processes::is_first;
use crate::cpu::Frame;
use crate::direct::shortcut;
use crate::lock::Locked;
use crate::platform::view;
use crate::task::{handler, membarrier, time};
use crate::{Errno, PAGE, Result, link, user};

/// How many unsupported calls are named.
const MAX_NAMED: usize = 256;

pub fn init() {
    time::init();
    limits::init();
    prctl::init();
    credentials::init();
    memory::init();
    crate::files::sharing::LOCK.set(Default::default());
}

/// In a child: ends what it does not inherit of the smaller families' state.
fn after_fork() {
    aio::forget();
    locking::after_fork();
    crate::procfs::card::BRIEF_WAITS.take();
    family::after_fork();
    notices::after_fork();
    prctl::after_fork();
    usage::after_fork();
    scheduling::adopt();
}

/// The same for a new program.
fn after_exec() {
    aio::forget();
    locking::after_exec();
    membarrier::after_exec();
    prctl::after_exec();
    scheduling::adopt();
}

/// Reads a structure that later kernels may extend, and whose size the program gives. What it
/// lacks of `T` is zero, and what it has beyond must be.
fn read_extensible<T: user::Plain>(from: usize, size: usize) -> Result<T> {
    if size > PAGE {
        return Err(Errno::E2BIG);
    }
    let mut bytes = user::read_all::<u8>(from, size)?;
    if bytes.iter().skip(size_of::<T>()).any(|&byte| byte != 0) {
        return Err(Errno::E2BIG);
    }
    bytes.resize(size_of::<T>(), 0);
    user::read(bytes.as_ptr() as usize)
}

/// A result as the program gets it in rax.
#[inline]
pub fn encode(result: Result) -> usize {
    result.unwrap_or_else(|errno| (-errno.into_raw()) as usize)
}

/// Makes a call as the program would. It must be one that leaves the registers alone.
pub fn call(call: Sysno, given: &[usize]) -> Result {
    let arguments = core::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    view::serve(call, arguments, |it| {
        calls::dispatch(call, it, &mut Frame::default())
    })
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

/// Tells the user something. The delegate sees to it that a run says it once.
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

/// Answers the hottest calls that need no lock, and says whether this was one.
#[inline]
pub fn answer_unlocked(frame: &mut Frame) -> bool {
    const GETPID: usize = Sysno::getpid as usize;
    const GETPPID: usize = Sysno::getppid as usize;
    const CLOCK_GETTIME: usize = Sysno::clock_gettime as usize;
    const GETTIMEOFDAY: usize = Sysno::gettimeofday as usize;
    let [first, second, ..] = arguments(frame);
    let result = match frame.registers.rax {
        _ if link::settings().trace || tracer::exists() => return false,
        GETPID => identity::getpid(),
        GETPPID if is_first() => processes::getppid(),
        GETTIMEOFDAY => clocks::gettimeofday(first, second),
        CLOCK_GETTIME if !time::is_cpu_clock(first as i32) => {
            clocks::clock_gettime(first as i32, second)
        }
        number => match shortcut::serve(number, arguments(frame)) {
            Some(result) => result,
            None => return false,
        },
    };
    frame.registers.rax = encode(result);
    true
}

/// Does the call in the frame, and leaves the frame as the program must find it.
#[inline]
pub fn serve(frame: &mut Frame) {
    let (number, arguments) = (frame.registers.rax as u32 as usize, arguments(frame));
    let call = Sysno::new(number);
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
        Some(call) => netlink::intercept(call, arguments)
            .or_else(|| tracer::exists().then(|| tracer::intercept(call, arguments))?)
            .unwrap_or_else(|| view::serve(call, arguments, |it| calls::dispatch(call, it, frame))),
        None => calls::dispatch_new(number, arguments),
    };
    line.into_iter().for_each(|line| line.end(result));
    if result == Err(Errno::ERESTARTSYS) {
        handler::interrupt_call(frame);
    } else if result == Err(Errno::ERESTARTNOINTR) {
        // As in `interrupt_call`, but whatever the handler's flags are.
        frame.registers.rip -= 2;
    } else {
        frame.registers.rax = encode(result);
    }
}
