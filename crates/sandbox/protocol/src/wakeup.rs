//! Going to sleep without missing a wake-up, and waking only who sleeps.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::Word;

/// What a wakeup flag's low 32 bits hold while its owner sleeps, for use as a futex.
pub const ASLEEP: u32 = 1;

/// Says whether its one owner is asleep.
pub struct WakeupFlag<'a, W = AtomicU64>(pub &'a W);

impl<W: Word> WakeupFlag<'_, W> {
    /// The owner calls this, looks for work once more, and only then sleeps.
    #[inline]
    pub fn prepare_to_wait(&self) {
        self.0.swap(ASLEEP.into(), Relaxed);
        // Orders the write above before the owner's last look for work. It
        // pairs with the fence in `needs_wakeup`: one side sees the other's write.
        W::fence();
    }

    /// The owner calls this after sleeping, or after deciding not to.
    #[inline]
    pub fn finish_wait(&self) {
        self.0.swap(0, Relaxed);
    }

    /// Call after publishing work. If true, the caller must wake the owner.
    #[inline]
    #[must_use]
    pub fn needs_wakeup(&self) -> bool {
        // Orders the published work before the load below; see `prepare_to_wait`.
        W::fence();
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}
