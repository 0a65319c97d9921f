//! A model of the time that AnyCall would take on this machine, if it ran the Limen kernel.
//!
//! A guest counts each job's instructions, crossings and barriers. This machine gives their prices:
//!
//! - a crossing costs what a plain `getpid` does, and that covers `getpid`'s instructions;
//! - a barrier costs what an `lfence` does;
//! - any other instruction costs what makes the model exact for the job's plain calls.
//!
//! The same model predicts io_uring, which can be timed here too. That shows how far to trust it.

use std::path::Path;

use anyhow::{Context, Result};
use limen_anycall::Engine;

use super::{Job, Series, calls, count, examples, find, in_guest, lfence, measure, variant};
use crate::Report;
use crate::clock::Clock;
use crate::report::{Samples, paired};

/// Rounds are short, so that the variants of one meet the same machine.
const ROUNDS: usize = 101;

/// What a variant does for each unit of its job.
#[derive(Debug, Clone, Copy)]
struct Counts {
    instructions: f64,
    crossings: f64,
    barriers: f64,
}

impl Counts {
    fn of(guest: &Report, job: &str, engine: Engine) -> Option<Self> {
        let figure = |suffix| Some(guest.median(&format!("{job}{suffix}"), variant(engine))?.0);
        Some(Self {
            instructions: figure("")?,
            crossings: figure("-crossings")?,
            barriers: figure("-barriers").unwrap_or(0.0),
        })
    }
}

/// Prices, in nanoseconds.
#[derive(Debug, Clone, Copy)]
struct Model {
    crossing: f64,
    /// How many instructions the price of a crossing covers.
    covered: f64,
    barrier: f64,
}

impl Model {
    fn other_instructions(&self, counts: Counts) -> f64 {
        counts.instructions - counts.crossings * self.covered
    }

    /// The price of an instruction at which `counts` come to `time`.
    fn fit(&self, counts: Counts, time: f64) -> f64 {
        (time - self.time(counts, 0.0)) / self.other_instructions(counts)
    }

    fn time(&self, counts: Counts, instruction: f64) -> f64 {
        counts.crossings * self.crossing
            + counts.barriers * self.barrier
            + self.other_instructions(counts) * instruction
    }
}

/// `pread` must come before `getpid`, which has no other instructions to fit a price to, and
/// so takes the last job's.
fn jobs() -> Result<Vec<Box<dyn Job>>> {
    let mut jobs: Vec<Box<dyn Job>> = vec![
        Box::new(calls::Pread::new()?),
        Box::new(calls::Getpid),
        Box::new(find::Find::new()?),
    ];
    jobs.extend(examples()?);
    Ok(jobs)
}

/// Adds a job's measured times, and beside them what the model makes of its counts. `prices` has
/// that of an instruction in each round.
fn add(
    report: &mut Report,
    guest: &Report,
    model: &Model,
    job: &dyn Job,
    timed: &[Series],
    prices: &[f64],
) {
    let (name, unit, plain) = (format!("time-{}", job.name()), job.unit(), &timed[0].costs);
    report.add(&name, "plain", &format!("ns {unit}"), plain);
    for engine in [Engine::Kernel, Engine::Uring] {
        let Some(counts) = Counts::of(guest, &job.name(), engine) else {
            continue;
        };
        let times: Samples = prices
            .iter()
            .map(|&price| model.time(counts, price))
            .collect();
        let modelled = format!("{}-model", variant(engine));
        report.add(&name, &modelled, &format!("modelled ns {unit}"), &times);
        report.add_ratio(
            &name,
            (&modelled, &times),
            ("plain", plain),
            "modelled ns to ns",
        );
        if let Some(series) = timed.iter().find(|series| series.engine == engine) {
            let measured = variant(engine);
            report.add(&name, measured, &format!("ns {unit}"), &series.costs);
            report.add_ratio(&name, (measured, &series.costs), ("plain", plain), "ns");
            let errors = paired(&times, &series.costs, |model, real| {
                100.0 * (model / real - 1.0)
            });
            report.add(
                &name,
                &format!("{modelled}-error"),
                "% of the measured time",
                &errors,
            );
        }
    }
}

/// Times a crossing and a barrier, and adds them to the report.
fn calibrate(report: &mut Report, guest: &Report) -> Result<Model> {
    let getpid = measure(&mut calls::Getpid, ROUNDS)?;
    report.add("price", "crossing", "ns", &getpid[0].costs);
    report.add("price", "lfence", "ns", &lfence::measure(ROUNDS)?);
    let price = |what| Some(report.median("price", what)?.0);
    let model = || {
        Some(Model {
            crossing: price("crossing")?,
            covered: Counts::of(guest, "getpid", Engine::Native)?.instructions,
            barrier: price("lfence")?,
        })
    };
    model().context("the guest did not count getpid")
}

fn project(report: &mut Report, guest: &Report) -> Result<()> {
    let (model, mut prices) = (calibrate(report, guest)?, Samples::new());
    for mut job in jobs()? {
        let (name, timed) = (job.name(), measure(&mut *job, ROUNDS)?);
        if name != calls::Getpid.name() {
            let plain = Counts::of(guest, &name, Engine::Native);
            let plain = plain.with_context(|| format!("the guest did not count {name}"))?;
            prices = timed[0]
                .costs
                .iter()
                .map(|&time| model.fit(plain, time))
                .collect();
            report.add(
                &format!("time-{name}"),
                "instruction",
                "ns, fitted",
                &prices,
            );
        }
        add(report, guest, &model, &*job, &timed, &prices);
    }
    Ok(())
}

/// In a guest this only counts. `limen` is the program that has `vm` and `bench`.
pub fn run(limen: &Path) -> Result<Report> {
    let clock = Clock::here()?;
    let mut report = Report::default();
    report.note_machine();
    if clock == Clock::Instructions {
        for mut job in jobs()? {
            count(&mut report, clock, &mut *job)?;
        }
        return Ok(report);
    }
    // The plain calls that are timed here have no SafeFetch either.
    let counts = in_guest(limen, "safefetch=off", "projection")?;
    report.add_guest(&counts)?;
    project(&mut report, &Report::from_json(&counts)?)?;
    Ok(report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fitted_model_prices_each_count() {
        let model = Model {
            crossing: 100.0,
            covered: 200.0,
            barrier: 10.0,
        };
        let plain = Counts {
            instructions: 2800.0,
            crossings: 4.0,
            barriers: 0.0,
        };
        let batched = Counts {
            instructions: 2500.0,
            crossings: 0.5,
            barriers: 3.0,
        };
        let instruction = model.fit(plain, 1400.0);
        assert_eq!(instruction, 0.5);
        assert_eq!(model.time(plain, instruction), 1400.0);
        assert_eq!(model.time(batched, instruction), 50.0 + 30.0 + 1200.0);
    }
}
