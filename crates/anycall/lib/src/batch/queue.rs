//! One io_uring instance with a descriptor table of its own.

use std::io::{self, Write};

use io_uring::IoUring;
use io_uring::squeue::Entry;

use crate::Stats;

/// The most slots in the table, and so the most items in one submission.
pub const MAX_SLOTS: u32 = 256;

/// The most requests for one item.
pub const MAX_REQUESTS: u32 = 3;

pub struct Queue {
    ring: IoUring,
    pub slots: u32,
}

impl Queue {
    /// Only the calling thread may use it. With `inline`, it gets on only while that waits.
    pub fn new(inline: bool) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_submit_all().setup_single_issuer();
        if inline {
            builder.setup_defer_taskrun();
        } else {
            builder.setup_coop_taskrun();
        }
        let ring = builder.build(MAX_SLOTS * MAX_REQUESTS)?;

        // The table may not be larger than RLIMIT_NOFILE.
        let mut slots = MAX_SLOTS;
        while let Err(error) = ring.submitter().register_files_sparse(slots) {
            slots /= 2;
            if slots == 0 || error.raw_os_error() != Some(libc::EMFILE) {
                return Err(error);
            }
        }
        Ok(Self { ring, slots })
    }

    /// Queues up to [`MAX_REQUESTS`] for each slot, and returns how many.
    ///
    /// # Safety
    ///
    /// What they point to must be valid until [`wait`](Self::wait) has seen them complete.
    pub unsafe fn push(&mut self, requests: impl Iterator<Item = Entry>) -> usize {
        let mut queue = self.ring.submission();
        for request in requests {
            // SAFETY: by this function's contract, what the request points to is valid until it
            // completes.
            unsafe { queue.push(&request) }.expect("the queue has room for each slot's requests");
        }
        queue.len()
    }

    /// Sets the queued requests going. Whatever this fails to do, `wait` does.
    pub fn start(&mut self, stats: &mut Stats) {
        stats.crossings += 1;
        let _ = self.ring.submit();
    }

    /// Submits, and gives `take` the user data and the result of `left` completions.
    ///
    /// An error means that no request was started, and that the queue is of no more use.
    pub fn wait(
        &mut self,
        mut left: usize,
        stats: &mut Stats,
        mut take: impl FnMut(usize, i32),
    ) -> io::Result<()> {
        let queued = self.ring.submission().len();
        let unstarted = queued >= left;
        loop {
            for completion in self.ring.completion() {
                take(
                    usize::try_from(completion.user_data()).unwrap_or(usize::MAX),
                    completion.result(),
                );
                left -= 1;
            }
            if left == 0 {
                return Ok(());
            }

            stats.crossings += 1;
            let Err(error) = self.ring.submit_and_wait(left) else {
                continue;
            };
            match error.raw_os_error() {
                Some(libc::EINTR) => {}
                _ if unstarted && self.ring.submission().len() == queued => return Err(error),
                Some(libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => {}
                _ => {
                    // Requests in flight point into the caller's memory, so there is no way back.
                    let what = "cannot wait for io_uring requests in flight";
                    _ = writeln!(io::stderr(), "limen: {what}: {error}");
                    std::process::abort();
                }
            }
        }
    }

    /// Closes the files in the first `count` slots, and returns whether it could.
    pub fn clear(&mut self, count: usize, stats: &mut Stats) -> bool {
        stats.crossings += 1;
        self.ring
            .submitter()
            .register_files_update(0, &NO_FILES[..count])
            .is_ok()
    }
}

/// What empties slots.
pub static NO_FILES: [i32; MAX_SLOTS as usize] = [-1; MAX_SLOTS as usize];
