//! Vector calls through io_uring.

use std::mem::MaybeUninit;
use std::{fs, io};

use io_uring::squeue::{Entry, Flags};
use io_uring::types::{self, DestinationSlot, Fd, Fixed};
use io_uring::{IoUring, opcode};
use rustix::thread::{Pid, gettid};

use super::item::{Item, Operation};
use crate::{Error, Stats};

/// The most items in one submission.
const MAX_ITEMS: u32 = 128;

/// The requests for one item of [`Operation::Read`].
const CHAIN: u32 = 3;

const HAS_ROOM: &str = "the queue has room for a chain for each slot";
const PAGE_SIZE: u64 = 4096;

/// Whether io_uring can be used here, and if not, why.
///
/// # Errors
///
/// A seccomp filter is in force, or the kernel has no ring to give.
pub fn uring_support() -> Result<(), Error> {
    Ring::new().map(drop)
}

/// `prctl` comes second, as a filter may kill for it.
fn under_seccomp() -> bool {
    let status = fs::read("/proc/thread-self/status").unwrap_or_default();
    match status
        .split(|&byte| byte == b'\n')
        .find_map(|line| line.strip_prefix(b"Seccomp:"))
    {
        Some(mode) => mode.trim_ascii() != b"0",
        // SAFETY: this option takes no pointer.
        None => (unsafe { libc::prctl(libc::PR_GET_SECCOMP) }) != 0,
    }
}

pub struct Ring {
    ring: IoUring,
    /// Only this thread may submit. A child of `fork` shares the ring's memory and must not.
    owner: Pid,
    /// The size of the ring's own descriptor table, and so of a submission.
    slots: u32,
    /// False once a file system has shown that it cannot read without waiting.
    try_cached: bool,
}

impl std::fmt::Debug for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ring")
            .field("slots", &self.slots)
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
        let unavailable =
            |error| Error::from_io("io_uring (Linux 6.1 or later) is not available", &error);
        let mut builder = IoUring::builder();
        builder
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun();
        let ring = builder.build(MAX_ITEMS * CHAIN).map_err(unavailable)?;

        // The table may not be larger than RLIMIT_NOFILE.
        let mut slots = MAX_ITEMS;
        while let Err(error) = ring.submitter().register_files_sparse(slots) {
            slots /= 2;
            if slots == 0 || error.raw_os_error() != Some(libc::EMFILE) {
                return Err(unavailable(error));
            }
        }
        Ok(Self {
            ring,
            owner: gettid(),
            slots,
            try_cached: true,
        })
    }

    pub fn is_this_threads(&self, stats: &mut Stats) -> bool {
        stats.crossings += 1;
        self.owner == gettid()
    }

    pub fn capacity(&self) -> usize {
        self.slots as usize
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
        let mut attributes = Vec::new();
        // SAFETY: the caller vouches for the items, and `attributes` outlives the requests.
        unsafe {
            match operation {
                Operation::Open => self.each(items, stats, |item, _| {
                    [open(item)
                        .mode(u32::try_from(item.size).unwrap_or(0))
                        .build()]
                }),
                Operation::Close => self.each(items, stats, |item, _| {
                    [opcode::Close::new(Fd(item.fd)).build()]
                }),
                Operation::Stat => {
                    attributes.resize(items.len(), MaybeUninit::<libc::statx>::zeroed());
                    let buffers = attributes.as_mut_ptr();
                    self.each(items, stats, |item, slot| {
                        [statx(item, buffers.wrapping_add(slot as usize).cast())]
                    })
                }
                Operation::Read => self.read(items, stats),
            }
        }?;

        let calls = operation.syscalls() * items.len() as u64;
        stats.syscalls += calls;
        stats.in_uring += calls;
        for (item, attributes) in items
            .iter()
            .zip(&attributes)
            .filter(|(item, _)| item.result == 0)
        {
            // SAFETY: all zeros are a valid statx; the caller promises a stat at `buffer`.
            unsafe { convert(attributes.assume_init_ref(), &mut *item.buffer.cast()) };
        }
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
        let mut count = 0;
        let mut queue = self.ring.submission();
        for (slot, item) in (0..)
            .zip(&*items)
            .filter(|(_, item)| item.result == Item::PENDING)
        {
            let requests = requests(item, slot).map(|request| request.user_data(slot.into()));
            // SAFETY: the caller's promise; `wait` sees the requests complete.
            unsafe { queue.push_multiple(&requests) }.expect(HAS_ROOM);
            count += 1;
        }
        drop(queue);
        self.wait(count, stats, |slot, result| {
            items[slot].result = result.into()
        })
    }

    /// # Safety
    ///
    /// As for `run`.
    unsafe fn read(&mut self, items: &mut [Item], stats: &mut Stats) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let result = unsafe {
            self.read_cached(items, stats)
                .and_then(|()| self.each(items, stats, read_chain))
        };

        // This closes all the files at once. Should it fail, only a linked open is safe in a slot.
        stats.crossings += 1;
        let nothing = &[-1; MAX_ITEMS as usize][..items.len()];
        self.try_cached &= self
            .ring
            .submitter()
            .register_files_update(0, nothing)
            .is_ok();
        result
    }

    /// Reads the regular files that are in the cache, and leaves the other items pending.
    ///
    /// An open that need not wait is done before the next request is looked at. So the read
    /// can follow without a link, which would put it off until all the files are open.
    /// If the open is not done, the read finds an empty slot.
    ///
    /// # Safety
    ///
    /// As for `run`.
    unsafe fn read_cached(&mut self, items: &mut [Item], stats: &mut Stats) -> io::Result<()> {
        let mut count = 0;
        let mut queue = self.ring.submission();
        for (slot, item) in (0..)
            .zip(&*items)
            .filter(|(_, item)| self.try_cached && item.regular)
        {
            let requests = [
                open_into(item, slot).user_data((MAX_ITEMS + slot).into()),
                read_from(item, slot)
                    .rw_flags(libc::RWF_NOWAIT)
                    .build()
                    .user_data(slot.into()),
            ];
            // SAFETY: the caller's promise; `wait` sees the requests complete.
            unsafe { queue.push_multiple(&requests) }.expect(HAS_ROOM);
            count += requests.len();
        }
        drop(queue);

        let mut supported = true;
        self.wait(count, stats, |slot, result| {
            supported &= result != -libc::EOPNOTSUPP;
            let (Some(item), Ok(size)) = (items.get_mut(slot), u64::try_from(result)) else {
                return;
            };
            // A short read that ends with a page may have met the end of the cache, not of the file.
            if size == item.size
                || size == 0
                || (item.offset.unsigned_abs() + size) % PAGE_SIZE != 0
            {
                item.result = result.into();
            }
        })?;
        self.try_cached &= supported;
        Ok(())
    }

    /// Submits, and gives `take` the user data and the result of `left` completions.
    fn wait(
        &mut self,
        mut left: usize,
        stats: &mut Stats,
        mut take: impl FnMut(usize, i32),
    ) -> io::Result<()> {
        let queued = self.ring.submission().len();
        while left > 0 {
            stats.crossings += 1;
            if let Err(error) = self.ring.submit_and_wait(left) {
                if error.kind() != io::ErrorKind::Interrupted
                    && self.ring.submission().len() == queued
                {
                    return Err(error);
                }
                if !matches!(
                    error.raw_os_error(),
                    Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM)
                ) {
                    // Requests in flight point into the caller's memory, so there is no way back.
                    eprintln!("limen: cannot wait for io_uring requests in flight: {error}");
                    std::process::abort();
                }
            }
            for completion in self.ring.completion() {
                let index =
                    usize::try_from(completion.user_data()).expect("an index that we stored");
                take(index, completion.result());
                left -= 1;
            }
        }
        Ok(())
    }
}

fn open(item: &Item) -> opcode::OpenAt {
    opcode::OpenAt::new(Fd(item.fd), item.path).flags(item.flags)
}

fn statx(item: &Item, buffer: *mut types::statx) -> Entry {
    opcode::Statx::new(Fd(item.fd), item.path, buffer)
        .flags(item.flags | libc::AT_NO_AUTOMOUNT)
        .mask(libc::STATX_BASIC_STATS)
        .build()
}

/// Opens into a slot of the ring's own table.
fn open_into(item: &Item, slot: u32) -> Entry {
    let slot = DestinationSlot::try_from_slot_target(slot).ok();
    open(item)
        .flags(item.flags & !libc::O_CLOEXEC)
        .file_index(slot)
        .build()
}

fn read_from(item: &Item, slot: u32) -> opcode::Read {
    let size = u32::try_from(item.size).unwrap_or(u32::MAX);
    opcode::Read::new(Fixed(slot), item.buffer.cast(), size).offset(item.offset.unsigned_abs())
}

/// Reads any file. Only the last request, or the first to fail, has a completion.
fn read_chain(item: &Item, slot: u32) -> [Entry; CHAIN as usize] {
    let link = Flags::IO_LINK | Flags::SKIP_SUCCESS;
    [
        open_into(item, slot).flags(link),
        // Unlike pread(), io_uring would wait on a FIFO and consume its data. This advice,
        // which is the default anyway, fails on one with the same ESPIPE.
        opcode::Fadvise::new(Fixed(slot), 0, libc::POSIX_FADV_NORMAL)
            .build()
            .flags(link),
        read_from(item, slot).build(),
    ]
}

// The kernel's stat() makes the same conversions.
#[allow(clippy::cast_possible_wrap)]
fn convert(from: &libc::statx, to: &mut libc::stat) {
    to.st_dev = libc::makedev(from.stx_dev_major, from.stx_dev_minor);
    to.st_rdev = libc::makedev(from.stx_rdev_major, from.stx_rdev_minor);
    (to.st_ino, to.st_nlink) = (from.stx_ino, from.stx_nlink.into());
    (to.st_mode, to.st_uid, to.st_gid) = (from.stx_mode.into(), from.stx_uid, from.stx_gid);
    (to.st_size, to.st_blocks) = (from.stx_size as i64, from.stx_blocks as i64);
    to.st_blksize = from.stx_blksize.into();
    (to.st_atime, to.st_atime_nsec) = (from.stx_atime.tv_sec, from.stx_atime.tv_nsec.into());
    (to.st_mtime, to.st_mtime_nsec) = (from.stx_mtime.tv_sec, from.stx_mtime.tv_nsec.into());
    (to.st_ctime, to.st_ctime_nsec) = (from.stx_ctime.tv_sec, from.stx_ctime.tv_nsec.into());
}
