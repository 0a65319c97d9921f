//! Which measurements to make.

use std::time::Duration;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Experiment {
    /// Figure 3: threads that increment a counter under a mutex
    Mutex,
    /// Figure 5: getppid, fstat, and open with close, by thread count
    Calls,
    /// Figure 6: sequential file writes, by size
    Write,
    /// Figure 7: sequential file reads, by size
    Read,
    /// Table 3: a thread switch by mutex and condition variable
    Switch,
    /// Running /bin/true
    Start,
    /// A fork, with and without an exec of /bin/true, and the wait for the child
    Fork,
    /// Table 4: Redis under redis-benchmark
    Redis,
    /// The CPU time of a Redis that has nothing to do
    Idle,
    /// nginx with two workers, serving files with and without an access log
    Nginx,
    /// memcached with four threads
    Memcached,
    /// An emulated enclave's exits, and switchless against an exit for each call
    Enclave,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Variant {
    /// Linux itself, which the ratios refer to
    Native,
    /// limen run
    Limen,
    /// limen run --io epoll
    LimenEpoll,
    /// limen run --write-through
    Unbuffered,
    /// limen run --backend sgx-emu
    SgxEmu,
    /// limen run --backend sgx-emu --exit-per-call
    ExitPerCall,
    /// runsc --rootless --network=host do
    Gvisor,
}

impl Variant {
    pub fn name(self) -> String {
        let value = self.to_possible_value().expect("no variant is hidden");
        value.get_name().into()
    }
}

/// The command line of `limen bench libos`.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Run only these experiments
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    only: Vec<Experiment>,
    /// Where to run them
    #[arg(
        long,
        value_delimiter = ',',
        value_name = "LIST",
        default_value = "native,limen,gvisor"
    )]
    variants: Vec<Variant>,
    /// How often to measure each variant
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) rounds: u16,
    /// Milliseconds for each small measurement; a server's test takes 10 times that, and idling 25
    #[arg(long, value_name = "MS", default_value_t = 40, value_parser = clap::value_parser!(u16).range(1..=1000))]
    slice: u16,
    /// More options for `limen run`, separated by spaces
    #[arg(
        long,
        value_name = "OPTIONS",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    pub(super) run_options: String,
}

/// Those that were chosen, each once and in their usual order.
fn chosen<T: ValueEnum + PartialEq>(list: &[T]) -> Vec<T> {
    let is_chosen = |value: &&T| list.is_empty() || list.contains(value);
    T::value_variants()
        .iter()
        .filter(is_chosen)
        .cloned()
        .collect()
}

impl Options {
    pub(super) fn experiments(&self) -> Vec<Experiment> {
        chosen(&self.only)
    }

    pub(super) fn variants(&self) -> Vec<Variant> {
        chosen(&self.variants)
    }

    pub(super) fn slice(&self) -> Duration {
        Duration::from_millis(self.slice.into())
    }
}
