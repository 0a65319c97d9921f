//! What a processor does without a thread: linger, then sleep.
//!
//! A processor that is awake looks for news from the delegate by itself. So a
//! sleeper takes the shared bell only if nobody else is looking, and the rest
//! sleep on words of their own. The last to fall asleep always has the bell.

use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::bell::ASLEEP;
use limen_protocol::layout::Setting;
use limen_protocol::patience::{Patience, Step};

use super::sched::{VPROCS, Vproc};
use super::time::now;
use super::timer;
use crate::kernel::{self, BOOT, Locked};
use crate::link::{self, Lookout};
use crate::platform::{self, Futex, region};

/// Looks between two readings of the clock.
const LOOKS: u32 = 32;

/// If a sleeper has the bell: when it will wake by itself.
static BELL_HOLDER: Locked<Option<u64>> = Locked::new(None);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Posture {
    /// Its thread starts when the program first has a second one.
    Unborn,
    Awake,
    Asleep,
    AsleepOnBell,
}

pub struct Rest {
    posture: Cell<Posture>,
    /// [`ASLEEP`] while the processor waits, until someone has work for it.
    word: AtomicU64,
    patience: Cell<Patience>,
}

impl Rest {
    pub fn new() -> Self {
        let cpus: u32 = BOOT.affinity.iter().map(|byte| byte.count_ones()).sum();
        let patience = Patience::new(cpus as usize);
        #[cfg(feature = "enclave")]
        let patience = patience.in_enclave();
        Self {
            posture: Cell::new(Posture::Unborn),
            word: AtomicU64::new(0),
            patience: Cell::new(patience),
        }
    }

    #[inline]
    pub fn is_born(&self) -> bool {
        self.posture.get() != Posture::Unborn
    }

    pub fn set_born(&self, is_born: bool) {
        self.posture.set(if is_born {
            Posture::Awake
        } else {
            Posture::Unborn
        });
        self.word.store(0, Relaxed);
    }

    #[inline]
    pub fn spins(&self) -> bool {
        self.patience.get().spins()
    }

    /// Ends the processor's wait, if it waits.
    pub fn rouse(&self) {
        // The lock, which it takes next, orders all else.
        if self.word.swap(0, Relaxed) == 0 {
            return;
        }
        match self.posture.get() {
            Posture::Unborn | Posture::Awake => {}
            Posture::Asleep => platform::wake(Futex::Private(&self.word)),
            Posture::AsleepOnBell => {
                let bell = region().trusted_bell();
                bell.get_up();
                platform::wake(Futex::Shared(bell.0));
            }
        }
    }

    /// Spins or yields in a wait that began at `since`. False once it is time to sleep.
    pub fn linger(&self, since: u64) -> bool {
        let (lookout, deadline, word) = (Lookout::new(), timer::next_deadline(), &self.word);
        let news = || lookout.sees_news() || word.load(Relaxed) == 0;
        let mut patience = self.patience.get();
        patience.is_apart = link::setting(Setting::Apart) != 0;
        word.store(ASLEEP.into(), Relaxed);
        let found = kernel::unlocked(|| {
            let mut time = now();
            while !news() && time < deadline {
                let step = patience.step(since, time);
                match step {
                    Step::Sleep => return false,
                    Step::Yield => platform::yield_now(),
                    Step::Spin => (0..LOOKS)
                        .take_while(|_| !news())
                        .for_each(|_| core::hint::spin_loop()),
                }
                let before = core::mem::replace(&mut time, now());
                if step == Step::Yield {
                    #[cfg(feature = "enclave")]
                    let before = before.max(time.saturating_sub(platform::enclave::last_yield()));
                    patience.yielded(before, time);
                }
            }
            true
        });
        self.patience.set(patience);
        // Someone may have brought work while we took the lock.
        word.swap(0, Relaxed) == 0 || found
    }
}

pub fn after_fork() {
    BELL_HOLDER.replace(None);
}

fn someone_else_looks(here: &Vproc) -> bool {
    let looks =
        |vproc: &Vproc| vproc.rest.posture.get() == Posture::Awake && !vproc.engrossed.get();
    VPROCS
        .iter()
        .any(|vproc| !core::ptr::eq(vproc, here) && looks(vproc))
}

/// Sleeps until there may be something to do.
pub fn sleep(here: &Vproc) {
    let (rest, deadline) = (&here.rest, timer::next_deadline());
    let holder = *BELL_HOLDER.borrow();
    rest.word.store(ASLEEP.into(), Relaxed);
    if holder.is_some() || someone_else_looks(here) {
        let deadline = holder
            .is_some_and(|wakes| deadline < wakes)
            .then_some(deadline);
        rest.posture.set(Posture::Asleep);
        kernel::unlocked(|| platform::sleep(Futex::Private(&rest.word), deadline));
    } else {
        let bell = region().trusted_bell();
        bell.lie_down();
        if !Lookout::new().sees_news() {
            BELL_HOLDER.replace(Some(deadline));
            rest.posture.set(Posture::AsleepOnBell);
            let deadline = Some(deadline).filter(|&deadline| deadline != timer::NEVER);
            kernel::unlocked(|| platform::sleep(Futex::Shared(bell.0), deadline));
            BELL_HOLDER.replace(None);
        }
        bell.get_up();
    }
    rest.posture.set(Posture::Awake);
    rest.word.store(0, Relaxed);
}

/// For an engrossed processor: has a sleeper, if there is one, take the bell and the timers.
pub fn post_lookout() {
    let stale = BELL_HOLDER
        .borrow()
        .map(|wakes| timer::next_deadline() < wakes);
    let wanted = match stale {
        Some(false) => return,
        Some(true) => Posture::AsleepOnBell,
        None if someone_else_looks(super::sched::this_vproc()) => return,
        None => Posture::Asleep,
    };
    if let Some(sleeper) = VPROCS
        .iter()
        .find(|vproc| vproc.rest.posture.get() == wanted)
    {
        sleeper.rest.rouse();
    }
}
