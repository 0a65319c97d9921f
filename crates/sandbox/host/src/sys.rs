//! System calls that rustix cannot make: on shared bytes, to which no reference
//! may point, or with the program's own flags and structures.

use std::ffi::c_long;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

use limen_protocol::bytes::Bytes;
use limen_protocol::call::HERE;
use limen_protocol::{size, split};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::time::{ClockId, clock_gettime};

/// `fcntl` commands that the C library's bindings lack.
pub const F_SETSIG: i32 = 10;
pub const F_GETSIG: i32 = 11;

/// What `statfs` gives for a pipe with no name.
pub const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// Makes a system call.
///
/// # Safety
/// As for that call with those arguments.
#[inline]
pub unsafe fn call<const N: usize>(number: c_long, args: [u64; N]) -> Result<u64> {
    let arg = |index: usize| args.get(index).copied().unwrap_or(0);
    // SAFETY: the contract of this function is that of the system call.
    let result = unsafe { libc::syscall(number, arg(0), arg(1), arg(2), arg(3), arg(4), arg(5)) };
    u64::try_from(result).map_err(|_| errno(&std::io::Error::last_os_error()))
}

/// Makes a system call that gives a new descriptor.
///
/// # Safety
/// As for [`call`].
pub unsafe fn open<const N: usize>(number: c_long, args: [u64; N]) -> Result<OwnedFd> {
    // SAFETY: the contract is that of `call`. The descriptor is new, so it has no other owner.
    unsafe { call(number, args).map(|fd| OwnedFd::from_raw_fd(int(fd))) }
}

pub fn errno(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// An argument as the kernel reads an `int`.
#[inline]
pub const fn int(word: u64) -> i32 {
    split(word).0 as i32
}

/// An `int` as an argument.
#[inline]
pub const fn word(int: i32) -> u64 {
    u32::from_ne_bytes(int.to_ne_bytes()) as u64
}

/// A descriptor as an argument.
#[inline]
pub fn fd(fd: impl AsFd) -> u64 {
    word(fd.as_fd().as_raw_fd())
}

/// Memory that a call reads, as an argument.
#[inline]
pub fn input<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).cast::<u8>() as u64
}

/// Memory that a call writes, as an argument.
#[inline]
pub fn output<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).cast::<u8>() as u64
}

pub fn iovec(bytes: Bytes) -> libc::iovec {
    libc::iovec {
        iov_base: bytes.as_ptr().cast(),
        iov_len: bytes.len(),
    }
}

/// Which way bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// `read`, `write`, `pread` or `pwrite`.
#[inline]
pub fn transfer(way: Direction, file: impl AsFd, bytes: Bytes, offset: u64) -> Result<u64> {
    let number = match (way, offset) {
        (Direction::In, HERE) => libc::SYS_read,
        (Direction::In, _) => libc::SYS_pread64,
        (Direction::Out, HERE) => libc::SYS_write,
        (Direction::Out, _) => libc::SYS_pwrite64,
    };
    let (start, len) = (bytes.as_ptr() as u64, bytes.len() as u64);
    // SAFETY: the kernel touches `bytes` alone, which anyone may change at any time.
    unsafe { call(number, [fd(file), start, len, offset]) }
}

/// As [`transfer`], but gives `EAGAIN` whatever the description's flags, or `EOPNOTSUPP`.
pub fn transfer_now(way: Direction, file: impl AsFd, bytes: Bytes, offset: u64) -> Result<u64> {
    let number = match way {
        Direction::In => libc::SYS_preadv2,
        Direction::Out => libc::SYS_pwritev2,
    };
    let (vector, flags) = (iovec(bytes), word(libc::RWF_NOWAIT));
    // SAFETY: the kernel touches `bytes` alone, and the one vector outlives the call.
    unsafe { call(number, [fd(file), input(&vector), 1, offset, 0, flags]) }
}

/// Flags for every send and receive.
pub const MSG_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// `sendto`, without waiting. The address may be empty.
pub fn send(socket: impl AsFd, bytes: Bytes, flags: i32, to: &[u8]) -> Result<u64> {
    let (start, len) = (bytes.as_ptr() as u64, bytes.len() as u64);
    let address = if to.is_empty() { 0 } else { input(to) };
    let flags = word(flags | MSG_FLAGS);
    let args = [fd(socket), start, len, flags, address, to.len() as u64];
    // SAFETY: the kernel only reads `bytes` and `to`.
    unsafe { call(libc::SYS_sendto, args) }
}

/// As [`send`], with control messages.
///
/// # Safety
/// They must name only descriptors that may be sent.
pub unsafe fn send_message(
    socket: impl AsFd,
    bytes: Bytes,
    flags: i32,
    to: &[u8],
    control: &[u8],
) -> Result<u64> {
    let (vector, address) = (iovec(bytes), if to.is_empty() { 0 } else { input(to) });
    // A `struct msghdr`.
    let message = [
        address,
        to.len() as u64,
        input(&vector),
        1,
        input(control),
        control.len() as u64,
        0,
    ];
    // SAFETY: the kernel only reads what the message points to.
    unsafe {
        call(
            libc::SYS_sendmsg,
            [fd(socket), input(&message), word(flags | MSG_FLAGS)],
        )
    }
}

/// `recv`, without waiting.
pub fn receive(socket: impl AsFd, bytes: Bytes, flags: i32) -> Result<u64> {
    let (start, len) = (bytes.as_ptr() as u64, bytes.len() as u64);
    // SAFETY: the kernel writes `bytes` alone, to which no reference points.
    unsafe {
        call(
            libc::SYS_recvfrom,
            [fd(socket), start, len, word(flags | MSG_FLAGS)],
        )
    }
}

/// `getsockopt`. Gives the value's size.
pub fn get_option(socket: impl AsFd, level: i32, name: i32, value: &mut [u8]) -> Result<usize> {
    let mut len = int(value.len() as u64);
    let start = output(value);
    let args = [fd(socket), word(level), word(name), start, output(&mut len)];
    // SAFETY: the kernel writes `len`, and at most that much of `value`.
    unsafe { call(libc::SYS_getsockopt, args) }?;
    Ok(size(word(len)).min(value.len()))
}

/// A socket-level option that is an `int`.
pub fn int_option(socket: impl AsFd, name: i32) -> Result<i32> {
    let mut value = [0; 4];
    get_option(socket, libc::SOL_SOCKET, name, &mut value)?;
    Ok(i32::from_ne_bytes(value))
}

/// Sleeps while the low half of a shared word holds `value`.
pub fn futex_wait(futex: &AtomicU64, value: u32, timeout: Option<&libc::timespec>) {
    let (wait, timeout) = (word(libc::FUTEX_WAIT), timeout.map_or(0, input));
    // SAFETY: the kernel only reads the word and the timeout.
    _ = unsafe { call(libc::SYS_futex, [input(futex), wait, value.into(), timeout]) };
}

/// Wakes all who sleep on a shared word.
pub fn futex_wake(futex: &AtomicU64) {
    let args = [input(futex), word(libc::FUTEX_WAKE), word(i32::MAX)];
    // SAFETY: the address only names the futex.
    _ = unsafe { call(libc::SYS_futex, args) };
}

/// Changes this thread's signal mask, and gives the old one. Bit 0 is signal 1.
pub fn mask_signals(how: i32, signals: u64) -> u64 {
    let mut old = 0;
    let args = [word(how), input(&signals), output(&mut old), 8];
    // SAFETY: both sets have the 8 bytes that the call is told of.
    _ = unsafe { call(libc::SYS_rt_sigprocmask, args) };
    old
}

/// Gives a signal its default action.
pub fn reset_signal(signal: i32) {
    let action = [0u64; 4];
    // SAFETY: zeroes are the kernel's `struct sigaction` for SIG_DFL.
    _ = unsafe { call(libc::SYS_rt_sigaction, [word(signal), input(&action), 0, 8]) };
}

/// All signals but the one by which the C library changes every thread's ids.
pub const BLOCKABLE: u64 = !(1 << 32);

/// A signalfd that does not block.
pub fn signalfd(signals: u64) -> Result<OwnedFd> {
    let flags = word(libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
    // SAFETY: the set has the 8 bytes that the call is told of.
    unsafe { open(libc::SYS_signalfd4, [word(-1), input(&signals), 8, flags]) }
}

/// The next signal of a signalfd.
pub fn next_signal(signals: impl AsFd) -> Result<libc::signalfd_siginfo> {
    // SAFETY: zeroes are a value of it, and the call fills no more than it.
    unsafe {
        let mut info: libc::signalfd_siginfo = std::mem::zeroed();
        let len = size_of_val(&info) as u64;
        call(libc::SYS_read, [fd(signals), output(&mut info), len]).map(|_| info)
    }
}

/// Has a blocked signal take its default action on this process.
pub fn raise_default(signal: i32) {
    reset_signal(signal);
    let thread = rustix::thread::gettid().as_raw_nonzero().get();
    // SAFETY: it takes no pointer, and runs no handler.
    _ = unsafe { call(libc::SYS_tkill, [word(thread), word(signal)]) };
    let old = mask_signals(libc::SIG_UNBLOCK, 1 << (signal - 1));
    mask_signals(libc::SIG_SETMASK, old);
}

/// Sends any signal, or none, through a pidfd.
pub fn signal(pidfd: impl AsFd, signal: i32) -> Result<()> {
    // SAFETY: it is given no pointer.
    unsafe { call(libc::SYS_pidfd_send_signal, [fd(&pidfd), word(signal)]) }.map(drop)
}

/// `getpgid`, which gives 0 for a group of another namespace.
pub fn group_of(pid: i32) -> Result<i32> {
    // SAFETY: it takes no pointer.
    unsafe { call(libc::SYS_getpgid, [word(pid)]) }.map(int)
}

/// `kill`, for a pid that cannot have passed to another process.
pub fn kill(pid: i32, signal: i32) {
    assert!(pid > 0, "only one process may be named");
    // SAFETY: it takes no pointer.
    _ = unsafe { call(libc::SYS_kill, [word(pid), word(signal)]) };
}

pub fn is_stop_signal(signal: i32) -> bool {
    (libc::SIGSTOP..=libc::SIGTTOU).contains(&signal)
}

/// Whether a read would not wait.
pub fn is_readable(file: impl AsFd) -> bool {
    poll(
        &mut [PollFd::new(&file, PollFlags::IN)],
        Some(&Timespec::default()),
    ) == Ok(1)
}

/// Whether a pidfd's process has ended.
pub fn has_ended(pidfd: impl AsFd) -> bool {
    is_readable(pidfd)
}

/// The next child that has ended, stopped or gone on, with its wait status.
pub fn reap(waits: bool) -> Result<Option<(i32, i32)>> {
    let options =
        libc::WUNTRACED | libc::WCONTINUED | libc::__WALL | if waits { 0 } else { libc::WNOHANG };
    let mut status = 0;
    let args = [word(-1), output(&mut status), word(options)];
    // SAFETY: it writes an `int`.
    let pid = rustix::io::retry_on_intr(|| unsafe { call(libc::SYS_wait4, args) })?;
    Ok((pid > 0).then_some((int(pid), status)))
}

/// Closes all descriptors from 3 up but those to keep.
///
/// # Safety
/// Whatever owns the others must never be used or dropped.
pub unsafe fn close_all_but(mut keep: Vec<RawFd>) {
    keep.sort_unstable();
    let mut first = 3;
    for end in keep.into_iter().chain([i32::MAX]) {
        if first < end {
            // SAFETY: by the contract, no owner of these descriptors is used or dropped again.
            _ = unsafe { call(libc::SYS_close_range, [word(first), word(end - 1)]) };
        }
        first = first.max(end.saturating_add(1));
    }
}

/// How many CPUs this thread may run on.
pub fn cpus() -> usize {
    rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count().max(1) as usize)
}

/// Monotonic nanoseconds.
#[inline]
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec).unsigned_abs()
}

/// Locks a mutex. A panic ends the delegate, so nobody meets a poisoned one.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Ends the process at once.
pub fn exit(status: u8) -> ! {
    // SAFETY: this ends the process without returning into the keeper's callers.
    unsafe { libc::_exit(status.into()) }
}
