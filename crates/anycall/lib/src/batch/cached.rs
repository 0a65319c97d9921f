//! The quick way to read regular files through io_uring, which works for those in the cache.
//!
//! Most of the time goes into cache misses in the kernel, and not into the crossings. So
//! where there is a second CPU, one of io_uring's workers takes a share of the files.

use std::io;

use io_uring::opcode;
use io_uring::squeue::{Entry, Flags};

use super::item::Item;
use super::queue::{NO_FILES, Queue};
use super::request;
use crate::Stats;

const PAGE_SIZE: u64 = 4096;

/// Fewer files are not worth waking the worker for.
const MIN_SHARED: usize = 32;

/// The user data of a request whose result tells nothing that the read's does not.
const UNREAD: u64 = u64::MAX;
/// That of the request which empties the worker's slots.
const CLEAR: usize = usize::MAX - 1;

#[derive(Default)]
pub struct Cached {
    /// A file system has shown that it cannot read without waiting, or a slot is not empty.
    pub given_up: bool,
    /// The worker's queue, once it has been asked for. It cannot share the caller's, which
    /// is locked while the caller's own requests run.
    worker: Option<Option<Queue>>,
}

/// An open and a read for each regular file. If the open fails, or is not done in time,
/// the read finds an empty slot.
fn requests(items: &[Item]) -> impl Iterator<Item = Entry> {
    let files = (0..).zip(items).filter(|(_, item)| item.regular);
    files.flat_map(|(slot, item)| {
        let read = request::read_from(item, slot, libc::RWF_NOWAIT).user_data(slot.into());
        [request::open_into(item, slot).user_data(UNREAD), read]
    })
}

/// Gives the items whose reads were conclusive their results.
fn collect(
    queue: &mut Queue,
    count: usize,
    items: &mut [Item],
    given_up: &mut bool,
    stats: &mut Stats,
) -> io::Result<()> {
    queue.wait(count, stats, |slot, result| {
        *given_up |= result == -libc::EOPNOTSUPP || (slot == CLEAR && result < 0);
        let (Some(item), Ok(size)) = (items.get_mut(slot), u64::try_from(result)) else {
            return;
        };
        // A short read that ends with a page may have met the end of the cache, not of the file.
        if size == item.size || size == 0 || (item.offset.unsigned_abs() + size) % PAGE_SIZE != 0 {
            item.result = result.into();
        }
    })
}

fn worker_queue(slots: u32) -> Option<Queue> {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    (cpus > 1)
        .then(|| Queue::new(false).ok())
        .flatten()
        .filter(|queue| queue.slots >= slots)
}

impl Cached {
    /// Reads what it can, and leaves the other items pending. The slots of `queue` must be
    /// empty, and the caller is to empty them again.
    ///
    /// # Safety
    ///
    /// The items' pointers must be valid for reading files.
    pub unsafe fn read(
        &mut self,
        queue: &mut Queue,
        items: &mut [Item],
        stats: &mut Stats,
    ) -> io::Result<()> {
        if self.given_up {
            return Ok(());
        }
        let shared = items.len() >= MIN_SHARED && items[0].regular;
        let mut worker = shared
            .then(|| {
                self.worker
                    .get_or_insert_with(|| worker_queue(queue.slots))
                    .as_mut()
            })
            .flatten();
        let (own, theirs) = items.split_at_mut(if worker.is_some() {
            items.len() / 2
        } else {
            items.len()
        });

        let handed = worker.as_mut().map_or(0, |worker| {
            // One chain keeps to one worker, and its end closes the files.
            let chain =
                requests(theirs).map(|request| request.flags(Flags::ASYNC | Flags::IO_HARDLINK));
            let clear =
                opcode::FilesUpdate::new(NO_FILES.as_ptr(), theirs.len().try_into().unwrap_or(0));
            // SAFETY: the items' paths and buffers are valid during this call, which does not
            // return before the requests are collected.
            let count =
                unsafe { worker.push(chain.chain([clear.build().user_data(CLEAR as u64)])) };
            worker.start(stats);
            count
        });

        // An open that need not wait is done before the next request is looked at. So these
        // need no links, which would put each read off until all the files are open.
        // SAFETY: the items' paths and buffers are valid during this call, and `collect` waits for
        // the requests.
        let count = unsafe { queue.push(requests(own)) };
        let result = collect(queue, count, own, &mut self.given_up, stats);

        if worker.is_some_and(|worker| {
            collect(worker, handed, theirs, &mut self.given_up, stats).is_err()
        }) {
            self.worker = Some(None);
        }
        result
    }
}
