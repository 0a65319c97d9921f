//! Keeping forks and direct opens apart.
//!
//! A new descriptor has no file for a moment, in which other processors run. A child that was made
//! then could never close it, and so would keep a FIFO from its end or a lock from its release.

use crate::lock::Locked;
use crate::task::{time, timer};

/// Nanoseconds between two looks of a fork at the opens.
const PERIOD: u64 = 50_000;

static OPENS: Locked<usize> = Locked::new(0);
static FORK_WAITS: Locked<bool> = Locked::new(false);

/// A direct open that is under way.
pub struct Open(());

impl Open {
    /// Gives `None` while a fork waits. The delegate's descriptors always have an owner.
    #[inline]
    pub fn begin() -> Option<Self> {
        (!*FORK_WAITS.borrow()).then(|| {
            *OPENS.borrow_mut() += 1;
            Self(())
        })
    }
}

impl Drop for Open {
    #[inline]
    fn drop(&mut self) {
        *OPENS.borrow_mut() -= 1;
    }
}

/// While this lives, no direct open is under way. One thread at a time may have it.
pub struct NoOpens(());

impl NoOpens {
    pub fn wait() -> Self {
        FORK_WAITS.replace(true);
        while *OPENS.borrow() != 0 {
            timer::block_until(time::after(PERIOD));
        }
        Self(())
    }
}

impl Drop for NoOpens {
    fn drop(&mut self) {
        FORK_WAITS.replace(false);
    }
}
