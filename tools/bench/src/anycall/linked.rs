//! The search's io_uring variant: for each file a linked open, read and close.
//!
//! It is given every advantage: it reads at an offset instead of seeking, uses direct
//! descriptors, and takes no completion for an open that succeeds.

use std::ffi::CStr;

use anyhow::{Result, ensure};
use io_uring::squeue::Flags;
use io_uring::types::{DestinationSlot, Fd, Fixed};
use io_uring::{IoUring, opcode};

use super::MAGIC;

/// Files in one submission.
pub const CHUNK: u32 = 256;

pub struct Linked {
    ring: IoUring,
    probes: Vec<[u8; MAGIC.len()]>,
}

impl Linked {
    pub fn new() -> Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .build(3 * CHUNK)?;
        ring.submitter().register_files_sparse(CHUNK)?;
        Ok(Self {
            ring,
            probes: vec![[0; MAGIC.len()]; CHUNK as usize],
        })
    }

    /// Calls `found` with the index of each of up to [`CHUNK`] paths that has the magic.
    pub fn search<'a>(
        &mut self,
        paths: impl Iterator<Item = &'a CStr>,
        mut found: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let mut count = 0;
        let mut queue = self.ring.submission();
        for ((slot, path), probe) in (0..).zip(paths).zip(&mut self.probes) {
            let open = opcode::OpenAt::new(Fd(libc::AT_FDCWD), path.as_ptr())
                .file_index(DestinationSlot::try_from_slot_target(slot).ok());
            let read = opcode::Read::new(Fixed(slot), probe.as_mut_ptr(), probe.len().try_into()?);
            let chain = [
                open.build()
                    .flags(Flags::IO_LINK | Flags::SKIP_SUCCESS)
                    .user_data(u64::MAX),
                // A short read would break a soft link.
                read.build()
                    .flags(Flags::IO_HARDLINK)
                    .user_data(slot.into()),
                opcode::Close::new(Fixed(slot)).build().user_data(u64::MAX),
            ];
            // SAFETY: the kernel copies the path on submission, and the probes live as long
            // as the ring, which is dropped first.
            unsafe { queue.push_multiple(&chain) }?;
            count += 2;
        }
        drop(queue);

        self.ring.submit_and_wait(count)?;
        for completion in self.ring.completion() {
            ensure!(
                completion.result() >= 0,
                "io_uring failed with errno {}",
                -completion.result()
            );
            let index = usize::try_from(completion.user_data())?;
            if usize::try_from(completion.result()) == Ok(MAGIC.len())
                && self.probes[index] == MAGIC.as_bytes()
            {
                found(index)?;
            }
            count -= 1;
        }
        ensure!(count == 0, "a signal interrupted the measurement");
        Ok(())
    }
}
