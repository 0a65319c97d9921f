//! The experiments of "SGXKernel: A Library Operating System Optimized for Intel SGX" by
//! Tian, Zhang, Xing and Yan, and everyday jobs, for `limen run` beside native Linux and other
//! sandboxes.

mod client;
mod enclave;
mod encrypted;
mod everyday;
mod job;
mod micro;
mod options;
mod plan;
mod postgres;
mod programs;
mod project;
mod redis;
mod servers;
mod setup;
mod table;

use std::path::Path;

use anyhow::{Result, ensure};

use crate::Report;
use crate::clock::Clock;
pub(crate) use job::Job;
pub use job::family;
use options::Experiment;
pub use options::Options;
pub use postgres::postgres_programs;
pub use programs::{find_server, server_program, unpacked};
use setup::Setup;

/// Runs the benchmarks. `limen` is the program that has `run`.
pub fn run(limen: &Path, options: &Options) -> Result<Report> {
    ensure!(
        Clock::here()? == Clock::Hardware,
        "these benchmarks measure time: run them outside the emulator"
    );
    let mut report = Report::default();
    report.note_machine();
    let mut setup = Setup::new(limen, options, &mut report)?;
    for experiment in options.experiments() {
        let run = match experiment {
            Experiment::Everyday => everyday::jobs,
            Experiment::Busy => everyday::busy,
            Experiment::Deep => everyday::deep,
            Experiment::Wake => micro::wake,
            Experiment::Mutex => micro::mutex,
            Experiment::Calls => micro::calls,
            Experiment::Write => micro::write,
            Experiment::Read => micro::read,
            Experiment::Switch => micro::switch,
            Experiment::Start => micro::start,
            Experiment::Fork => micro::fork,
            Experiment::Redis => redis::throughput,
            Experiment::RedisSaturated => servers::redis,
            Experiment::NginxWrk => servers::nginx_under_wrk,
            Experiment::Enclave => enclave::run,
            Experiment::Encrypted => encrypted::run,
            Experiment::Idle => redis::idle,
            Experiment::Nginx => servers::nginx,
            Experiment::Memcached => servers::memcached,
            Experiment::Postgres => postgres::throughput,
        };
        setup.begin(experiment, &mut report)?;
        run(&setup, &mut report)?;
    }
    Ok(report)
}
