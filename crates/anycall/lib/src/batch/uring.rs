//! Vector calls through io_uring.

use std::mem::MaybeUninit;
use std::{fs, io};

use io_uring::squeue::Entry;
use rustix::thread::{Pid, gettid};

use super::cached::Cached;
use super::item::{Item, Operation};
use super::queue::Queue;
use super::request;
use crate::{Error, Stats};

/// Whether io_uring can be used here, and if not, why.
///
/// # Errors
///
/// A seccomp filter is in force, or the kernel has no ring to give.
pub fn uring_support() -> Result<(), Error> {
    Ring::new().map(drop)
}

fn has_filter() -> bool {
    // SAFETY: this option takes no pointer.
    (unsafe { libc::prctl(libc::PR_GET_SECCOMP) }) != 0
}

/// `prctl` comes second, as a filter may kill for it.
fn under_seccomp() -> bool {
    let status = fs::read("/proc/thread-self/status").unwrap_or_default();
    match status
        .split(|&byte| byte == b'\n')
        .find_map(|line| line.strip_prefix(b"Seccomp:"))
    {
        Some(mode) => mode.trim_ascii() != b"0",
        None => has_filter(),
    }
}

pub struct Ring {
    queue: Queue,
    cached: Cached,
    /// Only this thread may submit. A child of `fork` shares the ring's memory and must not.
    owner: Pid,
}

impl std::fmt::Debug for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ring")
            .field("owner", &self.owner)
            .finish_non_exhaustive()
    }
}

impl Ring {
    pub fn new() -> Result<Self, Error> {
        if under_seccomp() {
            return Err(Error::new(
                libc::EPERM,
                "a seccomp filter is in force, which io_uring would bypass",
            ));
        }
        let queue = Queue::new(true).map_err(|error| {
            Error::from_io("io_uring (Linux 6.1 or later) is not available", &error)
        })?;
        Ok(Self {
            queue,
            cached: Cached::default(),
            owner: gettid(),
        })
    }

    /// Not in another thread, nor under a seccomp filter that has come since the ring was made.
    pub fn is_usable(&self, stats: &mut Stats) -> bool {
        stats.crossings += 2;
        self.owner == gettid() && !has_filter()
    }

    pub fn capacity(&self) -> usize {
        self.queue.slots as usize
    }

    /// Gives each of up to [`capacity`](Self::capacity) items its result.
    ///
    /// An error means that none has had an effect, and that the ring is of no more use.
    ///
    /// # Safety
    ///
    /// The items' pointers must be valid for `operation`.
    pub unsafe fn run(
        &mut self,
        operation: Operation,
        items: &mut [Item],
        stats: &mut Stats,
    ) -> io::Result<()> {
        // SAFETY: by this function's contract, the items' pointers are valid for `operation`.
        unsafe {
            match operation {
                Operation::Open => self.each(items, stats, |item, _| [request::open(item)]),
                Operation::Close => self.each(items, stats, |item, _| [request::close(item)]),
                Operation::Stat => self.stat(items, stats),
                Operation::Read => self.read(items, stats),
            }
        }?;
        let calls = operation.syscalls() * items.len() as u64;
        stats.syscalls += calls;
        stats.in_uring += calls;
        Ok(())
    }

    /// Makes the `requests`, which have one completion, for each item that has no result yet.
    ///
    /// # Safety
    ///
    /// What the requests point to must be valid until this returns.
    unsafe fn each<const N: usize>(
        &mut self,
        items: &mut [Item],
        stats: &mut Stats,
        requests: impl Fn(&Item, u32) -> [Entry; N],
    ) -> io::Result<()> {
        let pending = (0..)
            .zip(&*items)
            .filter(|(_, item)| item.result == Item::PENDING);
        let requests = pending.flat_map(|(slot, item)| {
            requests(item, slot).map(|request| request.user_data(slot.into()))
        });
        // SAFETY: the items' pointers are valid during this call, and `wait` sees the requests
        // complete.
        let count = unsafe { self.queue.push(requests) } / N;
        self.queue.wait(count, stats, |slot, result| {
            items[slot].result = result.into()
        })
    }

    /// # Safety
    ///
    /// As for `run`.
    unsafe fn stat(&mut self, items: &mut [Item], stats: &mut Stats) -> io::Result<()> {
        let mut attributes = vec![MaybeUninit::<libc::statx>::zeroed(); items.len()];
        let buffers = attributes.as_mut_ptr().cast::<libc::statx>();
        // SAFETY: the items' paths are valid during this call, and `attributes` has a buffer for
        // each item.
        unsafe {
            self.each(items, stats, |item, slot| {
                [request::statx(item, buffers.add(slot as usize))]
            })
        }?;
        for (item, attributes) in items
            .iter()
            .zip(&attributes)
            .filter(|(item, _)| item.result == 0)
        {
            // SAFETY: all zeros are a valid statx; the caller promises a stat at `buffer`.
            unsafe {
                request::statx_to_stat(attributes.assume_init_ref(), &mut *item.buffer.cast())
            };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `run`.
    unsafe fn read(&mut self, items: &mut [Item], stats: &mut Stats) -> io::Result<()> {
        // SAFETY: each item has a valid path and buffer, as `run` requires for a read.
        unsafe {
            self.cached.read(&mut self.queue, items, stats)?;
            self.each(items, stats, request::read_chain)?;
        }
        self.cached.given_up |= !self.queue.clear(items.len(), stats);
        Ok(())
    }
}
