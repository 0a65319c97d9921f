//! A round's sends and receives as one AnyCall.

use std::os::fd::{AsRawFd, RawFd};

use limen_anycall::{Routine, routine};
use rustix::io::{Errno, Result};

use super::engine::{Engine, Plain, Transfer};
use crate::sys::{Direction, MSG_FLAGS};

/// `struct transfer` of `routines/transfer.c`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Item {
    result: i64,
    socket: RawFd,
    is_send: i32,
    start: usize,
    len: usize,
}

const ITEMS: usize = 128;
/// Fewer calls than this cannot pay for the start of a run, not even the cheapest.
const WORTHWHILE: usize = 8;

/// The page that the routine maps.
#[repr(C, align(4096))]
pub struct AnyCall([Item; ITEMS]);

fn transfer() -> &'static Routine {
    routine!(limen_transfer)
}

/// Loads the routine, which a delegate cannot do from inside its Landlock domain. It must keep the descriptor open.
pub fn load() -> std::result::Result<RawFd, limen_anycall::Error> {
    transfer().load(None).map(|fd| fd.as_raw_fd())
}

impl AnyCall {
    pub fn new() -> Self {
        Self([Item::default(); ITEMS])
    }

    /// Gives how many transfers were made. A signal, a tracer or the administrator can leave some.
    ///
    /// # Safety
    /// As for [`Engine::run`], with at most [`ITEMS`] transfers.
    unsafe fn submit(&mut self, batch: &mut [Transfer]) -> usize {
        for (item, transfer) in self.0.iter_mut().zip(&*batch) {
            *item = Item {
                result: 0,
                socket: transfer.socket,
                is_send: matches!(transfer.way, Direction::Out).into(),
                start: transfer.start,
                len: transfer.len,
            };
        }
        let args = [&raw mut self.0 as i64, batch.len() as i64, MSG_FLAGS.into()];
        // SAFETY: the routine writes to this page, and to the transfers' memory, which the
        // contract makes valid.
        let run = unsafe { transfer().call(limen_anycall::Engine::Kernel, args) };
        let made = run.map_or(0, |run| usize::try_from(run.value).unwrap_or(0));
        for (item, transfer) in self.0.iter().zip(&mut batch[..made]) {
            let errno = |_| i32::try_from(-item.result).map_or(Errno::IO, Errno::from_raw_os_error);
            transfer.result = usize::try_from(item.result).map_err(errno);
        }
        made
    }
}

impl Engine for AnyCall {
    unsafe fn run(&mut self, batch: &mut [Transfer]) -> Result<()> {
        // SAFETY: each part is of `batch`, which meets the contract, and has at most `ITEMS`.
        batch.chunks_mut(ITEMS).try_for_each(|part| unsafe {
            let made = if part.len() < WORTHWHILE {
                0
            } else {
                self.submit(part)
            };
            Plain.run(&mut part[made..])
        })
    }
}
