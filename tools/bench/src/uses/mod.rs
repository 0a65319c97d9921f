//! AnyCall in the uses that its paper only names, and what its counts would mean in time.
//!
//! A [`Job`] does the same work by plain calls, as a routine, and where it can by io_uring.

mod backup;
mod calls;
mod echo;
mod find;
mod lfence;
pub mod projection;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use limen_anycall::{Engine, Routine, Run};
use tempfile::TempDir;

use crate::clock::{Clock, time};
use crate::report::{Samples, paired, turns};
use crate::{Report, barriers, guest};

/// One round of a job.
#[derive(Debug, Clone, Copy)]
struct Round {
    /// In nanoseconds of the clock. Preparing and checking are left out.
    cost: f64,
    /// How many of the job's units it did.
    units: f64,
    crossings: f64,
}

trait Job {
    fn name(&self) -> String;
    /// What its figures are for, as in "a file".
    fn unit(&self) -> &'static str;
    fn routine(&self) -> &'static Routine;
    fn has_uring(&self) -> bool {
        true
    }
    /// Does the work, and fails unless the result is right.
    fn round(&mut self, engine: Engine) -> Result<Round>;
}

/// An engine's cost and crossings for each unit, round by round.
struct Series {
    engine: Engine,
    costs: Samples,
    crossings: Samples,
}

fn variant(engine: Engine) -> &'static str {
    match engine {
        Engine::Kernel => "anycall",
        Engine::Uring => "io_uring",
        _ => "plain",
    }
}

fn folder_in_memory() -> Result<TempDir> {
    tempfile::tempdir_in("/dev/shm").context("cannot make a folder in /dev/shm")
}

/// Runs a routine, which must neither fail nor be cut short.
///
/// # Safety
///
/// As for [`Routine::call`].
unsafe fn call<const N: usize>(routine: &Routine, engine: Engine, args: [i64; N]) -> Result<Run> {
    // SAFETY: this function has the contract of `Routine::call`.
    let run = unsafe { routine.call(engine, args) }?;
    ensure!(!run.stopped(), "a signal interrupted the measurement");
    ensure!(
        run.value >= 0,
        "{}() failed: {:?}",
        routine.name(),
        run.error()
    );
    Ok(run)
}

/// Measures `job` on each engine that this kernel has. Plain calls come first.
fn measure(job: &mut dyn Job, rounds: usize) -> Result<Vec<Series>> {
    eprintln!("bench: {}", job.name());
    let has_uring = job.has_uring() && limen_anycall::uring_support().is_ok();
    let engines = [
        Some(Engine::Native),
        job.routine().load(None).ok().map(|_| Engine::Kernel),
        has_uring.then_some(Engine::Uring),
    ];
    let mut all = Vec::new();
    for engine in engines.into_iter().flatten() {
        // This round warms the caches, and does not count.
        job.round(engine)?;
        let (costs, crossings) = Default::default();
        all.push(Series {
            engine,
            costs,
            crossings,
        });
    }
    for index in turns(rounds, all.len()) {
        let series = &mut all[index];
        let round = job.round(series.engine)?;
        series.costs.push(round.cost / round.units);
        series.crossings.push(round.crossings / round.units);
    }
    Ok(all)
}

/// Under the Limen kernel: adds the job's costs and crossings, and its routine's barriers.
fn count(report: &mut Report, clock: Clock, job: &mut dyn Job) -> Result<Vec<Series>> {
    let program = job.routine().load(None)?;
    let (name, unit) = (job.name(), job.unit());
    let all = measure(job, clock.rounds())?;
    for series in &all {
        let variant = variant(series.engine);
        report.add(
            &name,
            variant,
            &format!("{} {unit}", clock.unit()),
            &series.costs,
        );
        if series.engine != Engine::Native {
            let plain = ("plain", &all[0].costs[..]);
            report.add_ratio(&name, (variant, &series.costs), plain, clock.unit());
        }
    }
    for series in &all {
        let (name, unit) = (format!("{name}-crossings"), format!("crossings {unit}"));
        report.add(&name, variant(series.engine), &unit, &series.crossings);
    }
    // On hardware the time has them already, and kernel breakpoints may be forbidden.
    if clock == Clock::Instructions {
        let count = barriers::executed(&[program], || Ok(job.round(Engine::Kernel)?.units))?;
        let (name, unit) = (
            format!("{name}-barriers"),
            format!("barriers executed {unit}"),
        );
        report.add(&name, "anycall", &unit, &[count]);
    }
    Ok(all)
}

/// The examples `backup` and `event_loop`, as jobs.
fn examples() -> Result<Vec<Box<dyn Job>>> {
    Ok(vec![
        Box::new(backup::Backup::new()?),
        Box::new(echo::Echo::new(1)),
        Box::new(echo::Echo::new(32)),
    ])
}

/// What `limen bench PART` reports in a guest with these kernel parameters.
fn in_guest(limen: &Path, parameters: &str, part: &str) -> Result<Vec<u8>> {
    eprintln!("bench: booting the Limen kernel, to count guest instructions");
    guest::results(&mut guest::command(limen, parameters, part), &[])
}

/// Measures the examples at the kernel's default settings, in a guest unless this kernel will do.
/// `limen` is the program that has `vm` and `bench`.
pub fn run(limen: &Path) -> Result<Report> {
    let clock = Clock::here()?;
    let mut report = Report::default();
    report.note_machine();
    report.note("clock", clock.unit());
    if clock == Clock::Hardware && calls::getpid_routine().load(None).is_err() {
        report.add_guest(&in_guest(limen, "", "uses")?)?;
        return Ok(report);
    }
    let mut loads = std::collections::HashMap::new();
    for mut job in examples()? {
        let (name, routine) = (job.name(), job.routine());
        let load = time(|| Ok(routine.load(None).map(drop)?))?;
        // Only the first call loads it.
        let load = *loads.entry(routine.name()).or_insert(load);
        let all = count(&mut report, clock, &mut *job)?;
        report.add(&format!("{name}-load"), "anycall", clock.unit(), &[load]);
        let saving = paired(&all[0].costs, &all[1].costs, |plain, ours| plain - ours);
        // Where AnyCall saves nothing, it never pays off, and there is no such figure.
        if saving.iter().all(|&saving| saving > 0.0) {
            let units: Vec<_> = saving.iter().map(|saving| load / saving).collect();
            let unit = format!("times {}, by {}", job.unit(), clock.unit());
            report.add(&format!("{name}-break-even"), "anycall", &unit, &units);
        }
    }
    Ok(report)
}
