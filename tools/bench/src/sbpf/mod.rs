//! The experiments of "Using SBPF to Accelerate Kernel Memory Access From Userspace" by Kong,
//! Zhang and Balkind, with stronger baselines beside the paper's.

mod pypy;
mod ring;
mod statfs;
mod tuning;
mod update;
mod user_ringbuf;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use limen_sbpf::{LIBRARY_NAME, Protections, signing};

use crate::clock::{Clock, time};
use crate::report::{Samples, interleave};
use crate::{Report, guest};

/// Rounds are short, so that the variants of one meet the same machine, and few are preempted.
const NATIVE_ROUNDS: usize = 501;

/// A group of experiments.
#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Group {
    /// What needs the Limen kernel: guest instructions, or time if this is that kernel
    Kernel,
    /// Time on this machine's own kernel
    Native,
    /// Of that, only the tuning of PyPy's JIT
    Pypy,
}

/// Runs the benchmarks, or `only` some. `limen` is the program that has `vm` and `bench`.
pub fn run(limen: &Path, only: Option<Group>) -> Result<Report> {
    let wanted = |group| only.is_none_or(|only| only == group);
    let clock = Clock::here()?;
    let mut report = Report::default();
    report.note_machine();
    report.note("clock", clock.unit());

    if wanted(Group::Native) && clock == Clock::Hardware {
        let protections = Protections::here().context("try --only kernel")?;
        report.note("protection_key", protections.region_keyed);
        eprintln!("bench: the ring");
        ring::run(&mut report)?;
        eprintln!("bench: model updates");
        update::run(&mut report)?;
        eprintln!("bench: tuning zlib");
        tuning::run(&mut report, limen)?;
        match pypy::version() {
            Ok(_) => pypy::run(&mut report, limen, pypy::FEWER_ROUNDS)?,
            Err(error) => eprintln!("bench: going on without PyPy: {error:#}"),
        }
    }
    if only == Some(Group::Pypy) {
        ensure!(
            clock == Clock::Hardware,
            "PyPy is timed on hardware: run this outside the guest"
        );
        Protections::here()?;
        pypy::run(&mut report, limen, pypy::ROUNDS)?;
    }
    if wanted(Group::Kernel) {
        let library = limen.with_file_name(LIBRARY_NAME);
        if std::env::var_os("LIMEN_VM").is_some() {
            // A guest starts with no keys, and its keyring ends with it.
            let dir = tempfile::tempdir()?;
            let (key, copy) = (dir.path().join("key.pem"), dir.path().join(LIBRARY_NAME));
            fs::copy(&library, &copy).with_context(|| format!("cannot copy {library:?}"))?;
            signing::generate_key(&key)?;
            signing::sign(&copy, &key)?;
            signing::trust(&key)?;
            statfs::run(&mut report, clock, &copy)?;
        } else if limen_sbpf::blessing_support().is_ok() {
            statfs::run(&mut report, clock, &library)?;
        } else {
            in_guest(&mut report, limen)?;
        }
    }
    Ok(report)
}

fn in_guest(report: &mut Report, limen: &Path) -> Result<()> {
    eprintln!("bench: booting the Limen kernel, to count guest instructions");
    // SafeFetch would make only the plain call dearer.
    let mut command = guest::command(limen, "safefetch=off", "sbpf");
    // The guest sees a folder under /tmp only if it is the working directory.
    command
        .args(["--only", "kernel"])
        .current_dir(limen.parent().unwrap_or(limen));
    report
        .add_guest(&guest::results(&mut command, &[])?)
        .context("cannot read the guest's results")
}

/// The mean cost of `work`, after a tenth as many calls to warm up.
fn each(calls: u32, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..calls / 10).try_for_each(|_| work())?;
    Ok(time(|| (0..calls).try_for_each(|_| work()))? / f64::from(calls))
}

/// Measures `variants` in interleaved rounds, and adds each one's figure.
fn compare<const N: usize>(
    report: &mut Report,
    (name, unit): (&str, &str),
    rounds: usize,
    variants: [&str; N],
    mut measure: impl FnMut(&str) -> Result<f64>,
) -> Result<[Samples; N]> {
    let samples = interleave(rounds, &variants, |variant| measure(variant))?;
    for (variant, samples) in variants.iter().zip(&samples) {
        report.add(name, variant, unit, samples);
    }
    Ok(samples)
}
