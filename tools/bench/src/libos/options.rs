//! Which measurements to make.

use std::path::PathBuf;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Experiment {
    /// The jobs of --jobs, start-up included, and their geometric mean
    Everyday,
    /// The same jobs while others keep both CPUs busy
    Busy,
    /// find, in a tree 3,000 folders deep
    Deep,
    /// Waking 4,000 threads that wait on one pipe
    Wake,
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
    /// Redis under a client that does less than the server, with and without pipelining
    RedisSaturated,
    /// The CPU time of a Redis that has nothing to do
    Idle,
    /// nginx with two workers, serving files with and without an access log
    Nginx,
    /// nginx with an access log, under wrk
    NginxWrk,
    /// memcached with four threads
    Memcached,
    /// PostgreSQL under pgbench, with 8 clients
    Postgres,
    /// An emulated enclave's exits, and switchless against an exit for each call
    Enclave,
    /// SQLite in an emulated enclave, in an encrypted folder against a plain one
    Encrypted,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Everyday {
    /// make -j2 of small C files
    Build,
    /// git status, checkout and grep on a large tree
    Git,
    /// Unpacking that tree, and removing it
    Unpack,
    /// find and grep -r in it
    Search,
    /// Python's start, with imports
    Python,
    /// A shell loop of short pipelines
    Shell,
    /// One long pipeline
    Pipeline,
    /// SQLite, with a transaction for each row
    Sqlite,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Variant {
    /// Linux itself, which the ratios refer to
    Native,
    /// limen run
    Limen,
    /// limen run with --ro .git/hooks and --hide .env inside its --rw folder
    LimenNested,
    /// limen run with --overlay in place of --rw
    LimenOverlay,
    /// limen run --buffered
    Buffered,
    /// limen run --buffered --io epoll
    LimenEpoll,
    /// limen run --delegate-all
    Unbuffered,
    /// limen run --backend sgx-emu
    SgxEmu,
    /// limen run --backend sgx-emu --exit-per-call
    ExitPerCall,
    /// bwrap, for the everyday jobs, deep and start
    Bubblewrap,
    /// sandlock run, for the same
    Sandlock,
    /// runsc --rootless --network=host do
    Gvisor,
}

/// As the command line spells it.
pub fn name_of(value: impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is hidden");
    value.get_name().into()
}

impl Variant {
    pub fn name(self) -> String {
        name_of(self)
    }

    /// Whether it is another project's sandbox, which may be missing or fail.
    pub fn is_peer(self) -> bool {
        matches!(self, Self::Bubblewrap | Self::Sandlock | Self::Gvisor)
    }
}

/// The command line of `limen bench libos`.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Run only these experiments
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    only: Vec<Experiment>,
    /// Run only these everyday jobs
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    jobs: Vec<Everyday>,
    /// Where to run them [default: native, limen and the experiment's own]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    variants: Vec<Variant>,
    /// How often to measure each variant [default: 3 to 15, by experiment]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) rounds: Option<u16>,
    /// Milliseconds for each small measurement; a server's test takes 10 times that, and idling 25. The jobs' sizes follow it [default: 15 to 40, by experiment]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub(super) slice: Option<u16>,
    /// The limen to measure [default: this one]
    #[arg(long, value_name = "FILE")]
    pub(super) limen: Option<PathBuf>,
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

    /// `None` if each experiment is to have its own.
    pub(super) fn variants(&self) -> Option<Vec<Variant>> {
        (!self.variants.is_empty()).then(|| chosen(&self.variants))
    }

    pub(super) fn jobs(&self) -> Vec<Everyday> {
        chosen(&self.jobs)
    }
}
