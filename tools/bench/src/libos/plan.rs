//! How often, how long and where each experiment runs.

use std::time::Duration;

use super::options::{Experiment, Options, Variant};

/// The slice, in milliseconds, for which the jobs' sizes are written.
const SLICE: u16 = 40;

#[derive(Default)]
pub struct Plan {
    pub rounds: usize,
    pub variants: Vec<Variant>,
    slice: u16,
}

impl Plan {
    /// What the options leave open is as `docs/figures` has it.
    pub fn new(experiment: Experiment, options: &Options) -> Self {
        use Experiment as E;
        use Variant::{
            Bubblewrap, Buffered, Gvisor, Limen, LimenNested, LimenOverlay, Native, Sandlock,
        };
        let (rounds, slice, others): (_, _, &[_]) = match experiment {
            E::Everyday => (
                5,
                SLICE,
                &[LimenNested, LimenOverlay, Bubblewrap, Sandlock, Gvisor],
            ),
            E::Start => (15, SLICE, &[Bubblewrap, Sandlock, Gvisor]),
            E::Busy | E::Deep | E::Wake | E::Fork | E::Postgres | E::Encrypted => (3, SLICE, &[]),
            E::Mutex | E::Calls | E::Write | E::Read | E::Switch => (5, 15, &[Buffered, Gvisor]),
            E::Redis => (7, 25, &[Gvisor]),
            E::RedisSaturated | E::Idle | E::Nginx | E::NginxWrk | E::Memcached => (7, 25, &[]),
            E::Enclave => (7, SLICE, &[]),
        };
        Self {
            rounds: options.rounds.unwrap_or(rounds).into(),
            variants: (options.variants()).unwrap_or_else(|| [&[Native, Limen], others].concat()),
            slice: options.slice.unwrap_or(slice),
        }
    }

    /// A size that is right for a slice of 40 ms, in proportion to this one.
    pub fn scaled(&self, size: usize) -> usize {
        (size * usize::from(self.slice)).div_ceil(SLICE.into())
    }

    pub fn slice(&self) -> Duration {
        Duration::from_millis(self.slice.into())
    }
}
