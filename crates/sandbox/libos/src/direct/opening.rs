//! Keeping forks and direct opens apart.
//!
//! A new descriptor has no file for a moment, in which other processors run. A child that was made
//! then could never close it, and so would keep a FIFO from its end or a lock from its release.

use crate::lock::Locked;
use crate::task::sched;
use crate::task::wait::Queue;

static OPENS: Locked<usize> = Locked::new(0);
static FORK_WAITS: Locked<bool> = Locked::new(false);
static FORK: Locked<Queue> = Locked::new(Queue::new());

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
        FORK.borrow().wake();
    }
}

/// While this lives, no direct open is under way. One thread at a time may have it.
pub struct NoOpens(());

impl NoOpens {
    pub fn wait() -> Self {
        FORK_WAITS.replace(true);
        while *OPENS.borrow() != 0 {
            FORK.borrow().join();
            sched::block();
        }
        Self(())
    }
}

impl Drop for NoOpens {
    fn drop(&mut self) {
        FORK_WAITS.replace(false);
    }
}
