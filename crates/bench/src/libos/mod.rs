//! The experiments of "SGXKernel: A Library Operating System Optimized for Intel SGX" by
//! Tian, Zhang, Xing and Yan, for `limen run` beside native Linux and gVisor.

mod job;
mod micro;
mod options;
mod redis;
mod setup;
mod table;

use std::path::Path;

use anyhow::{Result, ensure};

use crate::Report;
use crate::clock::Clock;
use options::Experiment;
pub use options::Options;
pub use redis::server_program;
use setup::Setup;

/// Runs the benchmarks. `limen` is the program that has `run`.
pub fn run(limen: &Path, options: &Options) -> Result<Report> {
    ensure!(
        Clock::here()? == Clock::Hardware,
        "these benchmarks measure time: run them outside the emulator"
    );
    let mut report = Report::default();
    report.note_machine();
    let setup = Setup::new(limen, options, &mut report)?;
    for experiment in options.experiments() {
        let run = match experiment {
            Experiment::Mutex => micro::mutex,
            Experiment::Calls => micro::calls,
            Experiment::Write => micro::write,
            Experiment::Read => micro::read,
            Experiment::Switch => micro::switch,
            Experiment::Start => micro::start,
            Experiment::Redis => redis::throughput,
            Experiment::Idle => redis::idle,
        };
        run(&setup, &mut report)?;
    }
    Ok(report)
}
