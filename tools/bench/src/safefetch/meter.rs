//! Measuring a case: its cost in one pass, and what it fetches in another.

use std::fs;

use anyhow::{Context, Result, ensure};
use limen_safefetch::{Histogram, Tracer};

use crate::Report;
use crate::clock::{Clock, time};
use crate::report::Samples;

/// One operation of a case.
pub type Operation<'a> = &'a mut dyn FnMut() -> Result<()>;

pub struct Meter {
    clock: Clock,
    mode: String,
    filter: String,
    group: &'static str,
    measured: bool,
    /// Set in the second pass, which traces and measures no cost.
    tracer: Option<Tracer>,
    /// The group's scopes.
    memory: Histogram,
    pinned: Histogram,
    report: Report,
}

/// Runs `work` with one of SafeFetch's settings changed.
fn with_setting<T>(name: &str, value: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let path = format!("/proc/sys/kernel/safefetch/{name}");
    let old = fs::read(&path)?;
    fs::write(&path, value.to_string()).with_context(|| format!("cannot set {path}"))?;
    let result = work();
    fs::write(&path, old)?;
    result
}

impl Meter {
    pub fn new(clock: Clock, mode: String, filter: &str) -> Self {
        let mut report = Report::default();
        report.note("clock", clock.unit());
        let uname = rustix::system::uname();
        report.note("kernel", uname.release().to_string_lossy());
        Self {
            clock,
            mode,
            filter: filter.into(),
            group: "",
            measured: false,
            tracer: None,
            memory: Histogram::default(),
            pinned: Histogram::default(),
            report,
        }
    }

    /// Ends the first pass, and says whether there is a second. They are apart because a trace
    /// leaves the kernel work to do later, which would be counted against the next case.
    pub fn start_tracing(&mut self) -> Result<bool> {
        if self.mode != "off" {
            // The cases' peers and servers start later, so they are followed too.
            self.tracer
                .insert(Tracer::new(false, 1024)?)
                .follow_self()?;
        }
        Ok(self.tracer.is_some())
    }

    pub fn finish(self) -> Result<Report> {
        ensure!(self.measured, "no case's name contains {:?}", self.filter);
        Ok(self.report)
    }

    /// Runs a group's cases, and adds the memory of their scopes: the paper's Table 3.
    pub fn group(&mut self, name: &'static str, cases: fn(&mut Self) -> Result<()>) -> Result<()> {
        eprintln!(
            "bench: {name}{}",
            if self.tracer.is_some() {
                ", traced"
            } else {
                ""
            }
        );
        self.group = name;
        cases(self)?;
        for (kind, values) in [("cache", &mut self.memory), ("pinned", &mut self.pinned)] {
            let values = std::mem::take(values);
            if values.count() == 0 {
                continue;
            }
            for (statistic, bytes) in [
                ("mean", values.sum() / values.count()),
                ("p99", values.percentile(99)),
                ("peak", values.percentile(100)),
            ] {
                let (name, variant) = (format!("memory/{name}"), format!("{kind}-{statistic}"));
                self.report.add(&name, &variant, "bytes", &[bytes as f64]);
            }
        }
        Ok(())
    }

    fn name(&self, case: &str) -> String {
        format!("{}/{case}", self.group)
    }

    pub fn wants(&self, case: &str) -> bool {
        self.name(case).contains(&self.filter)
    }

    pub fn skip(&mut self, case: &str, why: &str) {
        let name = self.name(case);
        eprintln!("bench: skipping {name}: {why}");
        self.report.note(&format!("skipped {name}"), why);
    }

    fn cost(&mut self, case: &str, variant: &str, count: u32, operation: Operation) -> Result<()> {
        if self.tracer.is_some() {
            return Ok(());
        }
        // Time needs longer rounds than a count does.
        let count = count * if self.clock == Clock::Hardware { 50 } else { 1 };
        let mut round =
            || Ok(time(|| (0..count).try_for_each(|_| operation()))? / f64::from(count));
        round()?;
        let rounds = (0..self.clock.rounds().max(7)).map(|_| round());
        let samples = rounds.collect::<Result<Samples>>()?;
        self.measured = true;
        self.report
            .add(&self.name(case), variant, self.clock.unit(), &samples);
        Ok(())
    }

    fn trace(&mut self, case: &str, variant: &str, operation: Operation) -> Result<()> {
        const COUNT: u32 = 8;
        let Some(tracer) = &mut self.tracer else {
            return Ok(());
        };
        operation()?;
        let profile = tracer.trace(|| (0..COUNT).try_for_each(|_| operation()))?;
        ensure!(profile.lost == 0, "the trace overflowed");

        let total = profile.total;
        for (what, bytes) in [("fetched", total.bytes.sum()), ("copied", total.copied)] {
            let (variant, each) = (format!("{variant}-{what}"), bytes as f64 / f64::from(COUNT));
            self.report
                .add(&self.name(case), &variant, "bytes", &[each]);
        }
        if variant == self.mode {
            self.memory.merge(&total.memory);
            self.pinned.merge(&total.pinned);
        }
        Ok(())
    }

    /// Measures `operation` in rounds of `count`.
    pub fn measure_cost(&mut self, case: &str, count: u32, operation: Operation) -> Result<()> {
        if !self.wants(case) {
            return Ok(());
        }
        self.cost(case, &self.mode.clone(), count, operation)
            .with_context(|| self.name(case))
    }

    /// Also counts the bytes that it fetches, and those that are copied a second time.
    pub fn measure(&mut self, case: &str, count: u32, operation: Operation) -> Result<()> {
        self.measure_cost(case, count, operation)?;
        if !self.wants(case) || self.mode == "off" {
            return Ok(());
        }
        self.trace(case, &self.mode.clone(), operation)
            .with_context(|| self.name(case))
    }

    /// Also measures it with every payload copied twice: the paper's Table 4.
    pub fn measure_payload(&mut self, case: &str, count: u32, operation: Operation) -> Result<()> {
        self.measure(case, count, operation)?;
        if !self.wants(case) || self.mode == "off" {
            return Ok(());
        }
        with_setting("zero_copy", 0, || {
            self.cost(case, "twice", count, operation)?;
            self.trace(case, "twice", operation)
        })
    }

    /// Also measures it with other thresholds for the tree: the paper's Figures 13 and 14.
    pub fn measure_search(&mut self, case: &str, count: u32, operation: Operation) -> Result<()> {
        self.measure_cost(case, count, operation)?;
        if !self.wants(case) || self.mode == "off" {
            return Ok(());
        }
        for threshold in [0, 15, 31, 63, 127, 255, 1 << 30] {
            let variant = match threshold {
                0 => "tree".into(),
                1..1000 => format!("threshold-{threshold}"),
                _ => "list".into(),
            };
            with_setting("tree_threshold", threshold, || {
                self.cost(case, &variant, count, operation)
            })?;
        }
        Ok(())
    }
}
