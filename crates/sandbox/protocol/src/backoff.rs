//! How both halves wait: spin while the core is spare, else yield, then sleep.
//!
//! A yield tells which it is. One that returns at once found nobody else to
//! run. One that takes a whole time slice found an unrelated task, which would get a
//! slice for every call, whereas a sleeper is let in as soon as it is woken.

/// Nanoseconds of spinning before the first yield.
const SPIN: u64 = 20_000;
/// Nanoseconds without work before sleeping.
const AWAKE: u64 = 50_000;
/// How much longer both halves wait if each sleep and each wake-up costs an enclave an exit.
const FOR_ENCLAVE: u64 = 2_000_000;
/// A yield that took longer let someone else run.
const SHARED: u64 = 2_000;
/// A yield that took longer lost a time slice.
const CROWDED: u64 = 700_000;
/// After losing time slices, sleep at once for this many times as long.
const PENALTY: u64 = 16;
/// But for no more nanoseconds than this.
const MAX_PENALTY: u64 = 200_000_000;
/// How many prompt yields in a row show that the core is spare.
const PROMPT: u32 = 3;

/// What to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Look again at once, some dozens of times.
    Spin,
    /// Call `sched_yield`, then [`Backoff::yielded`].
    Yield,
    /// Sleep behind a wakeup flag.
    Sleep,
}

/// What one thread has learnt about its core. Times are monotonic nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    may_spin: bool,
    spin: u64,
    longer: u64,
    prompt_yields: u32,
    crowded_until: u64,
    /// A yield cannot reach the other half, and so tells nothing.
    pub has_own_sched_group: bool,
}

impl Backoff {
    /// For a thread that may run on this many CPUs together with the other half.
    pub const fn new(cpus: usize) -> Self {
        Self {
            may_spin: cpus > 1,
            spin: SPIN,
            longer: 0,
            prompt_yields: 0,
            crowded_until: 0,
            has_own_sched_group: false,
        }
    }

    /// For the delegate of an enclave, which yields for longer.
    #[must_use]
    pub const fn beside_enclave(mut self) -> Self {
        self.longer = FOR_ENCLAVE;
        self
    }

    /// For an enclave, which spins for longer, since a yield is an exit too.
    #[must_use]
    pub const fn in_enclave(mut self) -> Self {
        self.spin += FOR_ENCLAVE;
        self.beside_enclave()
    }

    /// Whether a wait begins with spinning, which takes no clock to know.
    #[inline]
    pub fn spins(&self) -> bool {
        self.may_spin && (self.prompt_yields >= PROMPT || self.has_own_sched_group)
    }

    /// The next step of a wait that began at `since`.
    #[inline]
    pub fn step(&self, since: u64, now: u64) -> Step {
        let waited = now.saturating_sub(since);
        if self.spins() && waited < self.spin {
            Step::Spin
        } else if waited < AWAKE + self.longer
            && now >= self.crowded_until
            && !self.has_own_sched_group
        {
            Step::Yield
        } else if self.longer != 0 && self.may_spin && waited < SPIN {
            // Even on a crowded machine, that is no more than an exit would cost.
            Step::Spin
        } else {
            Step::Sleep
        }
    }

    /// Learns from a yield.
    #[inline]
    pub fn yielded(&mut self, before: u64, after: u64) {
        let took = after.saturating_sub(before);
        self.prompt_yields = if took < SHARED {
            self.prompt_yields.saturating_add(1)
        } else {
            0
        };
        if took > CROWDED + self.longer {
            self.crowded_until = after + took.saturating_mul(PENALTY).min(MAX_PENALTY);
        }
    }
}
