//! Handing the kernel a round's sends and receives, none of which waits.

use std::os::fd::RawFd;

use anyhow::anyhow;
use io_uring::{IoUring, opcode, types};
use limen_protocol::{size, split};
use rustix::io::{Errno, Result};

use super::anycall::{self, AnyCall};
use crate::Io;
use crate::sys::{self, Direction, MSG_FLAGS, word};

/// The most transfers in one submission.
const ENTRIES: usize = 256;

/// One `send` or `recv`.
pub struct Transfer {
    /// For the caller.
    pub handle: u32,
    pub way: Direction,
    pub socket: RawFd,
    pub start: usize,
    pub len: usize,
    pub result: Result<usize>,
}

pub trait Engine {
    /// Makes the transfers in order and fills in their results. An error ends the run.
    ///
    /// # Safety
    /// Each must name an open socket, and memory that is valid for its direction.
    unsafe fn run(&mut self, batch: &mut [Transfer]) -> Result<()>;
}

/// Which engine a run's delegates have.
#[derive(Clone, Copy)]
pub enum Kind {
    Plain,
    Uring,
    /// With the routine's descriptor.
    AnyCall(RawFd),
}

impl Kind {
    pub fn choose(io: Io) -> anyhow::Result<Self> {
        match io {
            Io::Epoll => Ok(Self::Plain),
            Io::Auto => Ok(limen_anycall::uring_support().map_or(Self::Plain, |()| Self::Uring)),
            Io::Uring => limen_anycall::uring_support()
                .map(|()| Self::Uring)
                .map_err(|error| anyhow!("cannot use --io uring: {error}")),
            Io::AnyCall => anycall::load()
                .map(Self::AnyCall)
                .map_err(|error| anyhow!("cannot use --io anycall: {error}")),
        }
    }

    /// As `--io` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "epoll",
            Self::Uring => "uring",
            Self::AnyCall(_) => "anycall",
        }
    }

    /// What a new delegate must not close.
    pub fn descriptor(self) -> Option<RawFd> {
        match self {
            Self::AnyCall(fd) => Some(fd),
            _ => None,
        }
    }

    /// An engine for the calling thread alone.
    pub fn start(self) -> Box<dyn Engine> {
        match self {
            Self::Plain => Box::new(Plain),
            Self::Uring => Box::new(Lazy(None)),
            Self::AnyCall(_) => Box::new(AnyCall::new()),
        }
    }
}

pub struct Plain;

impl Engine for Plain {
    unsafe fn run(&mut self, batch: &mut [Transfer]) -> Result<()> {
        for transfer in batch {
            let number = match transfer.way {
                Direction::In => libc::SYS_recvfrom,
                Direction::Out => libc::SYS_sendto,
            };
            let (start, len) = (transfer.start as u64, transfer.len as u64);
            let args = [word(transfer.socket), start, len, word(MSG_FLAGS)];
            // SAFETY: by `Engine::run`'s contract the memory is valid, and there is no address.
            transfer.result = unsafe { sys::call(number, args) }.map(size);
        }
        Ok(())
    }
}

struct Uring(IoUring);

/// Most processes never have a batch, and need no ring.
struct Lazy(Option<Result<Uring>>);

impl Uring {
    fn new() -> Result<Self> {
        let ring = IoUring::builder()
            .dontfork()
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .build(split(ENTRIES as u64).0);
        ring.map(Self).map_err(|error| sys::errno(&error))
    }

    /// # Safety
    /// As for [`Engine::run`], with at most [`ENTRIES`] transfers.
    unsafe fn submit(&mut self, batch: &mut [Transfer]) -> Result<()> {
        let mut queue = self.0.submission();
        for (index, transfer) in (0..).zip(&*batch) {
            let (socket, len) = (types::Fd(transfer.socket), split(transfer.len as u64).0);
            let start = transfer.start as *mut u8;
            let entry = match transfer.way {
                Direction::In => opcode::Recv::new(socket, start, len)
                    .flags(MSG_FLAGS)
                    .build(),
                Direction::Out => opcode::Send::new(socket, start, len)
                    .flags(MSG_FLAGS)
                    .build(),
            };
            // SAFETY: by `Engine::run`'s contract the memory is valid, and we wait below for each completion.
            unsafe { queue.push(&entry.user_data(index)) }.map_err(|_| Errno::BUSY)?;
        }
        drop(queue);
        let mut left = batch.len();
        while left > 0 {
            match self
                .0
                .submit_and_wait(left)
                .map_err(|error| sys::errno(&error))
            {
                Ok(_) | Err(Errno::INTR | Errno::AGAIN | Errno::BUSY) => {}
                Err(error) => return Err(error),
            }
            for completion in self.0.completion() {
                let result = completion.result();
                batch[size(completion.user_data())].result =
                    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
                left -= 1;
            }
        }
        Ok(())
    }
}

impl Engine for Lazy {
    unsafe fn run(&mut self, batch: &mut [Transfer]) -> Result<()> {
        // SAFETY: each part is of `batch`, which meets the contract, and has at most `ENTRIES`.
        unsafe {
            // Alone, a transfer is cheaper as a plain call.
            if batch.len() == 1 {
                return Plain.run(batch);
            }
            // The program may have dropped the right to a ring, or used up its descriptors.
            let Ok(ring) = self.0.get_or_insert_with(Uring::new) else {
                return Plain.run(batch);
            };
            batch
                .chunks_mut(ENTRIES)
                .try_for_each(|part| ring.submit(part))
        }
    }
}
