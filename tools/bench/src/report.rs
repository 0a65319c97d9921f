//! Figures, how they come from rounds, and how they are printed.

use std::collections::BTreeMap;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde_json::{Value, json};

#[derive(Debug, Clone, PartialEq)]
struct Figure {
    name: String,
    variant: String,
    unit: String,
    median: f64,
    min: f64,
    max: f64,
}

/// The figures of a run, and facts about where they were measured.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Report {
    figures: Vec<Figure>,
    machine: BTreeMap<String, Value>,
}

/// One variant's value in each round.
pub type Samples = Vec<f64>;

/// Each variant's index once a round, starting each round with another, so that drift
/// falls on all alike.
pub fn turns(rounds: usize, variants: usize) -> impl Iterator<Item = usize> {
    (0..rounds).flat_map(move |round| (0..variants).map(move |index| (index + round) % variants))
}

/// Measures the variants in their [`turns`].
pub fn interleave<V, const N: usize>(
    rounds: usize,
    variants: &[V; N],
    mut measure: impl FnMut(&V) -> Result<f64>,
) -> Result<[Samples; N]> {
    let mut samples = [const { Vec::new() }; N];
    for index in turns(rounds, N) {
        samples[index].push(measure(&variants[index])?);
    }
    Ok(samples)
}

/// Combines two variants round by round.
pub fn paired(a: &[f64], b: &[f64], combine: impl Fn(f64, f64) -> f64) -> Samples {
    a.iter().zip(b).map(|(&a, &b)| combine(a, b)).collect()
}

impl Report {
    pub(crate) fn add(&mut self, name: &str, variant: &str, unit: &str, samples: &[f64]) {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        self.figures.push(Figure {
            name: name.into(),
            variant: variant.into(),
            unit: unit.into(),
            median: (sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0,
            min: sorted[0],
            max: sorted[last],
        });
    }

    /// Adds the paired ratios of one variant to another.
    pub(crate) fn add_ratio(
        &mut self,
        name: &str,
        (a, of): (&str, &[f64]),
        (b, to): (&str, &[f64]),
        unit: &str,
    ) {
        self.add(
            name,
            &format!("{a}/{b}"),
            &format!("ratio of {unit}"),
            &paired(of, to, |of, to| of / to),
        );
    }

    /// Brings the figures of each name together, where the name first occurs.
    pub(crate) fn group_by_name(&mut self) {
        let names: Vec<_> = self.figures.iter().map(|f| f.name.clone()).collect();
        self.figures
            .sort_by_key(|f| names.iter().position(|name| *name == f.name));
    }

    pub(crate) fn note(&mut self, key: &str, value: impl Into<Value>) {
        self.machine.insert(key.into(), value.into());
    }

    /// Notes the processor and the kernel.
    pub(crate) fn note_machine(&mut self) {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpu = cpuinfo
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        self.note("cpu", cpu.map_or("unknown", |(_, name)| name));
        self.note(
            "cpus",
            std::thread::available_parallelism().map_or(1, usize::from),
        );
        self.note(
            "kernel",
            rustix::system::uname().release().to_string_lossy(),
        );
    }

    /// The form that `limen bench --json` prints.
    pub fn to_json(&self) -> Value {
        let figure = |f: &Figure| json!({ "name": f.name, "variant": f.variant, "unit": f.unit, "median": f.median, "min": f.min, "max": f.max });
        json!({ "results": self.figures.iter().map(figure).collect::<Vec<_>>(), "machine": self.machine })
    }

    /// The inverse of [`to_json`](Self::to_json).
    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        let (report, mut figures) = (serde_json::from_slice::<Value>(json)?, Vec::new());
        for result in report["results"].as_array().context("no results")? {
            let text = |key: &str| result[key].as_str().unwrap_or_default().to_owned();
            let number = |key: &str| result[key].as_f64().unwrap_or(f64::NAN);
            let (name, variant, unit) = (text("name"), text("variant"), text("unit"));
            figures.push(Figure {
                name,
                variant,
                unit,
                median: number("median"),
                min: number("min"),
                max: number("max"),
            });
        }
        let machine = serde_json::from_value(report["machine"].clone())?;
        Ok(Self { figures, machine })
    }

    /// Takes in the report of a run in a guest, whose facts go under `guest`.
    pub(crate) fn add_guest(&mut self, json: &[u8]) -> Result<()> {
        let guest = Self::from_json(json)?;
        self.figures.extend(guest.figures);
        self.note("guest", json!(guest.machine));
        Ok(())
    }

    /// What was noted about the machine under this key, as text.
    pub(crate) fn fact(&self, key: &str) -> String {
        match self.machine.get(key) {
            Some(Value::String(text)) => text.clone(),
            value => value.map_or("unknown".into(), Value::to_string),
        }
    }

    /// A figure's median and unit.
    pub(crate) fn median(&self, name: &str, variant: &str) -> Option<(f64, &str)> {
        let is_it = |f: &&Figure| f.name == name && f.variant == variant;
        self.figures
            .iter()
            .find(is_it)
            .map(|f| (f.median, &*f.unit))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:<26} {:<22} {:>11} {:>11} {:>11}  unit",
            "name", "variant", "median", "min", "max"
        )?;
        for Figure {
            name,
            variant,
            unit,
            median,
            min,
            max,
        } in &self.figures
        {
            let digits = if *median < 20.0 { 3 } else { 0 };
            writeln!(
                f,
                "{name:<26} {variant:<22} {median:>11.digits$} {min:>11.digits$} {max:>11.digits$}  {unit}"
            )?;
        }
        self.machine
            .iter()
            .try_for_each(|(key, value)| write!(f, "\n{key}: {value}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_paired_rounds() {
        let mut report = Report::default();
        report.add_ratio(
            "x",
            ("a", &[1.0, 20.0, 3.0]),
            ("b", &[2.0, 10.0, 30.0]),
            "ns",
        );
        let result = &report.to_json()["results"][0];
        let expected = json!({ "name": "x", "variant": "a/b", "unit": "ratio of ns", "median": 0.5, "min": 0.1, "max": 2.0 });
        assert_eq!(*result, expected);
    }

    #[test]
    fn rounds_rotate_the_order() {
        let mut turn = 0.0;
        let samples = interleave(2, &["a", "b"], |_| {
            turn += 1.0;
            Ok(turn)
        });
        assert_eq!(samples.unwrap(), [[1.0, 4.0], [2.0, 3.0]]);
    }
}
