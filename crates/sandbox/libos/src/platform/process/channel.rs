//! The way to this process's delegate, as [`limen_protocol::channel`] describes it.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use limen_protocol::channel::{CHILD, MAX_DESCRIPTORS};
use limen_protocol::layout::{PASS_FD, PRIVATE_HEAD, SIZE, Setting, WAKE_FD};
use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL, SCM_RIGHTS, SOL_SOCKET};
use syscalls::Sysno;

use super::{Futex, REGION, gate, region};
use crate::direct::fd::{Fd, Local};
use crate::lock::Locked;
use crate::{Errno, Result};

const NONE: usize = usize::MAX;

/// The sandbox's descriptors for its delegate. They change only while it has one thread of the host.
static CHANNEL: AtomicUsize = AtomicUsize::new(NONE);
static WAKE_DELEGATE: AtomicUsize = AtomicUsize::new(NONE);
static WAKE_SLEEPER: AtomicUsize = AtomicUsize::new(NONE);
static POLLER: AtomicUsize = AtomicUsize::new(NONE);
/// The socket from which all sandboxes take channels.
static ZYGOTE: AtomicUsize = AtomicUsize::new(NONE);
/// No other process has the region.
static IS_PRIVATE: AtomicBool = AtomicBool::new(false);

/// Descriptors that have come for other threads, each with its handle.
static PASSED: Locked<Vec<(u32, Local)>> = Locked::new(Vec::new());

/// The most descriptors in a message from the delegate.
const MOST: usize = 4;

pub fn init() {
    let setting = |which| region().setting(which).load(Relaxed) as usize;
    ZYGOTE.store(setting(Setting::Zygote), Relaxed);
    if setting(Setting::Direct) == 0 {
        CHANNEL.store(PASS_FD as usize, Relaxed);
        WAKE_DELEGATE.store(WAKE_FD as usize, Relaxed);
    }
}

#[inline]
pub fn is_connected() -> bool {
    CHANNEL.load(Relaxed) != NONE
}

/// The epoll set on which the sleeper waits, once a sandbox that makes direct calls is connected.
#[inline]
pub fn poller() -> usize {
    POLLER.load(Relaxed)
}

/// Gives a message's words and its descriptors, with [`NONE`] for those that it lacks.
fn receive(socket: usize, flags: u32) -> Result<([u32; 2], [usize; MOST])> {
    let (mut words, mut control) = ([0u32; 2], [u32::MAX; 4 + MOST]);
    let part = [words.as_mut_ptr() as usize, size_of_val(&words)];
    let (part, room) = (part.as_ptr() as usize, size_of_val(&control));
    let mut header = [0, 0, part, 1, control.as_mut_ptr() as usize, room, 0];
    loop {
        // SAFETY: the header names the three variables above, with their sizes.
        match unsafe {
            gate::call(
                Sysno::recvmsg,
                [socket, header.as_mut_ptr() as usize, flags as usize],
            )
        } {
            Err(Errno::EINTR) => {}
            Ok(0) => return Err(Errno::EPIPE),
            result => break result.map(drop)?,
        }
    }
    let fds = core::array::from_fn(|index| control[4 + index] as i32 as usize);
    Ok((words, fds))
}

/// `control` is a `struct cmsghdr` with its data, or nothing.
fn send(socket: usize, words: &[u32], control: &[u32]) -> Result<()> {
    let part = [words.as_ptr() as usize, size_of_val(words)];
    let header = [
        0,
        0,
        part.as_ptr() as usize,
        1,
        control.as_ptr() as usize,
        size_of_val(control),
        0,
    ];
    let arguments = [
        socket,
        header.as_ptr() as usize,
        (MSG_DONTWAIT | MSG_NOSIGNAL) as usize,
    ];
    // SAFETY: the kernel only reads what the header names.
    unsafe { gate::call(Sysno::sendmsg, arguments) }.map(drop)
}

fn close(fd: usize) {
    if fd != NONE {
        // SAFETY: it touches no memory.
        let _ = unsafe { gate::call(Sysno::close, [fd]) };
    }
}

fn map_region(len: usize, protection: u32, flags: u32, fd: usize) -> Result<()> {
    let (start, flags) = (REGION.load(Relaxed) as usize, (flags | MAP_FIXED) as usize);
    // SAFETY: the region holds only atomics, whose every value is allowed for. What is left without
    // access is touched only by a process that has a delegate.
    unsafe { gate::call(Sysno::mmap, [start, len, protection as usize, flags, fd]) }.map(drop)
}

/// Gets a delegate through a channel, or else from the zygote. It takes no lock and no heap.
pub fn connect(channel: Option<Fd>) -> Result<()> {
    let channel = match channel {
        Some(channel) => channel.leak(),
        None => receive(ZYGOTE.load(Relaxed), 0)?.1[0],
    };
    send(channel, &[0], &[])?;
    let (_, [file, wake_delegate, wake_sleeper, poller]) = receive(channel, 0)?;
    map_region(SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file)?;
    close(file);
    IS_PRIVATE.store(false, Relaxed);
    WAKE_DELEGATE.store(wake_delegate, Relaxed);
    WAKE_SLEEPER.store(wake_sleeper, Relaxed);
    POLLER.store(poller, Relaxed);
    CHANNEL.store(channel, Relaxed);
    Ok(())
}

/// In a child: gives up all ways to its parent's delegate.
pub fn disconnect() -> Result<()> {
    if !IS_PRIVATE.swap(true, Relaxed) {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        map_region(SIZE, PROT_NONE, flags, NONE)?;
        map_region(PRIVATE_HEAD, PROT_READ | PROT_WRITE, flags, NONE)?;
    }
    for fd in [&CHANNEL, &WAKE_DELEGATE, &WAKE_SLEEPER, &POLLER] {
        close(fd.swap(NONE, Relaxed));
    }
    PASSED.take();
    Ok(())
}

/// The descriptor that the delegate has sent for a handle, if it has sent one.
pub fn take_passed(handle: u32) -> Result<Option<Local>> {
    let mut passed = PASSED.borrow_mut();
    if let Some(at) = passed.iter().position(|it| it.0 == handle) {
        return Ok(Some(passed.swap_remove(at).1));
    }
    while let Ok(([number, is_terminal], [fd, ..])) = receive(CHANNEL.load(Relaxed), MSG_DONTWAIT) {
        // The kernel drops a descriptor for which there is no room.
        let local = Local::new(Fd::own(fd), is_terminal != 0);
        match number == handle {
            true if fd == NONE => return Err(Errno::EMFILE),
            true => return Ok(Some(local)),
            false => passed.push((number, local)),
        }
    }
    Ok(None)
}

/// The channel that `PrepareFork` has sent.
pub fn take_child_channel() -> Result<Fd> {
    Ok(take_passed(CHILD)?.ok_or(Errno::EAGAIN)?.fd)
}

/// Lends the delegate local files, each as a handle and a descriptor, for a slot's next request.
pub fn lend(slot: u32, files: &[(u32, usize)]) -> Result<()> {
    for files in files.chunks(MAX_DESCRIPTORS) {
        let words: Vec<_> = [slot]
            .into_iter()
            .chain(files.iter().map(|it| it.0))
            .collect();
        let header = [16 + 4 * files.len() as u32, 0, SOL_SOCKET, SCM_RIGHTS];
        let control: Vec<_> = header
            .into_iter()
            .chain(files.iter().map(|it| it.1 as u32))
            .collect();
        while let Err(errno) = send(CHANNEL.load(Relaxed), &words, &control) {
            // The channel is full of loans for requests that the delegate has yet to take.
            (errno == Errno::EAGAIN)
                .then(super::yield_now)
                .ok_or(Errno::ENOMEM)?;
        }
        // Release: whoever sees the count finds the message.
        region()
            .loans()
            .fetch_add(1, core::sync::atomic::Ordering::Release);
    }
    Ok(())
}

fn signal(eventfd: usize) {
    let one = 1u64;
    let part = [&raw const one as usize, size_of_val(&one)];
    // SAFETY: it reads the part, which names `one`.
    let _ = unsafe {
        gate::call(
            Sysno::pwritev2,
            [eventfd, part.as_ptr() as usize, 1, usize::MAX],
        )
    };
}

/// Wakes a delegate whose wakeup flag said that it sleeps.
pub fn wake_delegate(index: usize) {
    if index == 0 {
        super::local().count(limen_protocol::layout::Counter::Exits);
        signal(WAKE_DELEGATE.load(Relaxed));
    } else {
        super::wake(Futex::Shared(region().delegate_wakeup(index).0));
    }
}

/// Wakes the processor that has the library OS's wakeup flag. Any thread of the host may call it.
pub fn wake_sleeper() {
    match WAKE_SLEEPER.load(Relaxed) {
        NONE => {
            let word = region().libos_wakeup().0.as_ptr() as usize;
            // SAFETY: the address only names the futex.
            let _ = unsafe { gate::call(Sysno::futex, [word, FUTEX_WAKE as usize, 1]) };
        }
        eventfd => signal(eventfd),
    }
}
