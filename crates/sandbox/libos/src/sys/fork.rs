//! New processes.
//!
//! A child of `vfork` is a copy too. Its parent waits, and then takes over what the child
//! changed just above the stack pointer: that is where `posix_spawn` and its kin leave errors.

use alloc::rc::Rc;
use alloc::vec::Vec;

use limen_protocol::call::{HERE, NO_HANDLE};
use limen_protocol::request;
use linux_raw_sys::general::{O_NONBLOCK, P_PID, WEXITED};

use super::descriptors::open_pipe;
use super::processes;
use crate::direct::{self, cwd, poller};
use crate::files::file::{self, File};
use crate::files::ready::READABLE;
use crate::files::{sharing, table};
use crate::link::{self, Slot};
use crate::lock::Locked;
use crate::platform::Forked;
use crate::task::wait::WaitToken;
use crate::task::{sched, shared, signal, thread, timer};
use crate::user::{self, Buffers};
use crate::{Errno, PAGE, Result, platform, space};

/// How many pages of its stack a parent takes back. They fit the smallest pipe.
const PAGES: usize = 2;

/// In a child of `vfork`: the pipe that its parent waits on, and the parent's stack pointer.
static PARENT: Locked<Option<(Rc<File>, usize)>> = Locked::new(None);

/// The bytes above a stack pointer, as far as they are mapped.
fn stack_above(pointer: usize) -> Vec<u8> {
    let ends = [0, pointer % PAGE, PAGE + pointer % PAGE].map(|less| PAGES * PAGE - less);
    let mut tries = ends.into_iter().map(|len| user::read_all(pointer, len));
    tries.find_map(Result::ok).unwrap_or_default()
}

/// Gives the child's pid, and in the child 0 and its copy of `extra`.
fn split(extra: Option<&Rc<File>>) -> Result<(usize, Option<Rc<File>>)> {
    let _sharing = sharing::LOCK.lock();
    let _no_opens = direct::opening::NoOpens::wait();
    platform::end_loan(None);
    let mut channel = None;
    // Other threads may open more during any request. Nothing waits between the last look and the copy.
    loop {
        sharing::share_all().map_err(|_| Errno::EAGAIN)?;
        let copies_delegate = !link::is_direct() || file::is_any_remote() || cwd::is_remote();
        if channel.is_some() || !copies_delegate {
            break;
        }
        link::call(request::PrepareFork {}).map_err(|_| Errno::EAGAIN)?;
        channel = Some(platform::take_child_channel().map_err(|_| Errno::EAGAIN)?);
    }
    // Holding the files keeps their handles open.
    let (mut files, copies_delegate) = (table::files(), channel.is_some());
    files.extend(extra.cloned().into_iter().chain(cwd::file()));
    let child = match platform::fork(channel).map_err(|_| Errno::EAGAIN)? {
        Forked::Parent(child) => child,
        Forked::Child(pid) => {
            link::after_fork(pid);
            space::after_fork();
            sched::after_fork();
            thread::after_fork();
            timer::after_fork();
            shared::after_fork();
            signal::after_fork();
            processes::after_fork();
            core::mem::forget(PARENT.take());
            let extra = sharing::after_fork(files, extra);
            thread::become_leader();
            super::after_fork();
            sched::publish_group();
            link::connect_if_counted();
            return Ok((0, extra));
        }
    };
    if copies_delegate && copy_delegate(&files).is_err() {
        // The child finds its channel closed, and ends.
        while matches!(processes::poll(P_PID, child, WEXITED), Ok(None)) {
            platform::yield_now();
        }
        return Err(Errno::EAGAIN);
    }
    Ok((child as usize, None))
}

/// Has the delegate fork, with the handles of these files.
fn copy_delegate(files: &[Rc<File>]) -> Result<()> {
    let handles = || {
        files
            .iter()
            .filter(|it| it.local().is_none())
            .map(|it| it.handle as usize)
    };
    let mut bitmap = alloc::vec![0u8; handles().max().map_or(0, |last| last / 8 + 1)];
    handles().for_each(|handle| bitmap[handle / 8] |= 1 << (handle % 8));
    let mut slot = Slot::take();
    slot.put(0, &bitmap);
    slot.call(
        NO_HANDLE,
        request::Fork {
            bitmap_len: bitmap.len(),
        },
    )
}

fn is_possible() -> Result<()> {
    if !platform::SHARES_MEMORY {
        super::warn(format_args!(
            "an enclave cannot fork, so that fails with ENOSYS; --backend process can"
        ));
        return Err(Errno::ENOSYS);
    }
    Ok(())
}

pub fn fork() -> Result {
    is_possible()?;
    Ok(split(None)?.0)
}

/// `pointer` is the caller's stack pointer.
pub fn vfork(pointer: usize) -> Result {
    is_possible()?;
    let [reader, writer] = open_pipe(O_NONBLOCK).map_err(|_| Errno::EAGAIN)?;
    let before = stack_above(pointer);
    let (pid, copy) = split(Some(&writer))?;
    if let Some(copy) = copy {
        core::mem::forget((reader, writer));
        PARENT.replace(Some((copy, pointer)));
        return Ok(0);
    }
    let _ = file::close(writer);
    let mut after = alloc::vec![0; before.len()];
    let len = read_uninterruptibly(&reader, &mut after);
    for (at, (old, new)) in before.iter().zip(&after[..len]).enumerate() {
        if old != new {
            let _ = user::write(pointer + at, *new);
        }
    }
    Ok(pid)
}

/// Reads to the end of a pipe, whatever handlers are due.
fn read_uninterruptibly(pipe: &Rc<File>, to: &mut [u8]) -> usize {
    let mut len = 0;
    if pipe.local().is_none() {
        let _ = pipe.watch();
    }
    while !signal::must_exit() {
        let token = WaitToken::take();
        pipe.readiness.waiters.join();
        let (mut spare, rest) = ([0], &mut to[len..]);
        let rest = if rest.is_empty() { &mut spare } else { rest };
        let room = Buffers::one(rest.as_mut_ptr() as usize, rest.len());
        match room.and_then(|room| pipe.read(&room, HERE)) {
            Ok(count @ 1..) => len = (len + count).min(to.len()),
            Err(Errno::EAGAIN) => match pipe.local() {
                Some(local) if poller::is_alone_for_good() => direct::epoll::await_input(local),
                _ if pipe.await_events(READABLE).is_ok() => token.wait_uninterruptibly(),
                _ => break,
            },
            _ => break,
        }
    }
    len
}

/// Lets the parent go on, if it waits in `vfork`. Call while its memory is still here.
pub fn release_parent() {
    if let Some((pipe, pointer)) = PARENT.take() {
        let bytes = stack_above(pointer);
        let from = Buffers::one(bytes.as_ptr() as usize, bytes.len());
        let _ = from.and_then(|from| pipe.write_once(&from, 0, HERE));
        let _ = file::close(pipe);
    }
}
