//! The figures of an experiment, by variant and round, and their way into a report.

use super::options::Variant;
use crate::Report;
use crate::report::{Samples, paired};

/// What a figure counts.
#[derive(Clone, Copy)]
pub enum Unit {
    /// Its ratio is native's over the variant's, so above 1 is better, as in the paper.
    Cost(&'static str),
    /// Its ratio is the variant's over native's, so above 1 is better.
    Rate(&'static str),
    /// Its ratio is the variant's over native's, so above 1 is slower.
    Time(&'static str),
}

/// For each variant, each round's list of figures.
pub struct Table(Vec<(Variant, Vec<Vec<f64>>)>);

impl Table {
    pub fn new(variants: &[Variant]) -> Self {
        Self(
            variants
                .iter()
                .map(|&variant| (variant, Vec::new()))
                .collect(),
        )
    }

    pub fn has(&self, variant: Variant) -> bool {
        self.0.iter().any(|(own, _)| *own == variant)
    }

    pub fn remove(&mut self, variant: Variant) {
        self.0.retain(|(own, _)| *own != variant);
    }

    pub fn push(&mut self, variant: Variant, figures: Vec<f64>) {
        if let Some((_, rounds)) = self.0.iter_mut().find(|(own, _)| *own == variant) {
            rounds.push(figures);
        }
    }

    /// The tables' figures side by side, round by round, for the variants that all of them have.
    pub fn join(tables: &[Self]) -> Self {
        let mut joined = Self(tables[0].0.clone());
        for table in &tables[1..] {
            joined.0.retain_mut(|(variant, rounds)| {
                let Some((_, more)) = table.0.iter().find(|(own, _)| own == variant) else {
                    return false;
                };
                let pairs = rounds.iter_mut().zip(more);
                pairs.for_each(|(round, more)| round.extend(more));
                true
            });
        }
        joined
    }

    /// One figure, computed from each round's list.
    pub fn column(&self, figure: impl Fn(&[f64]) -> f64) -> Column {
        let samples = |rounds: &[Vec<f64>]| rounds.iter().map(|round| figure(round)).collect();
        Column(
            self.0
                .iter()
                .map(|(variant, rounds)| (*variant, samples(rounds)))
                .collect(),
        )
    }

    /// For rounds that have two figures for each test: requests a second, and a CPU-second.
    pub fn add_throughputs(&self, report: &mut Report, server: &str, tests: &[&str]) {
        let units = [("", "requests/s"), ("-cpu", "requests a CPU-second")];
        for (offset, (suffix, unit)) in units.into_iter().enumerate() {
            for (index, test) in tests.iter().enumerate() {
                let column = self.column(|round| round[2 * index + offset]);
                column.add(
                    report,
                    &format!("{server}{suffix}-{test}"),
                    Unit::Rate(unit),
                );
            }
            let mean = self.column(|round| geometric_mean(round[offset..].iter().step_by(2)));
            mean.add(
                report,
                &format!("{server}{suffix}-geomean"),
                Unit::Rate(unit),
            );
        }
    }
}

pub fn geometric_mean<'a>(values: impl ExactSizeIterator<Item = &'a f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value.ln()).sum::<f64>() / count).exp()
}

pub struct Column(Vec<(Variant, Samples)>);

impl Column {
    /// Each other variant's name and samples, and the samples of `base`.
    fn beside(&self, base: Variant) -> impl Iterator<Item = (String, &Samples, &Samples)> {
        let is_base = move |(variant, _): &&(Variant, Samples)| *variant == base;
        let own = self.0.iter().find(is_base);
        let others = self.0.iter().filter(move |entry| !is_base(entry));
        others.filter_map(move |(variant, samples)| Some((variant.name(), samples, &own?.1)))
    }

    pub fn add_values(&self, report: &mut Report, name: &str, unit: &str) {
        for (variant, samples) in &self.0 {
            report.add(name, &variant.name(), unit, samples);
        }
    }

    /// Adds the values, and their paired ratios.
    pub fn add(&self, report: &mut Report, name: &str, unit: Unit) {
        self.add_against(Variant::Native, report, name, unit);
    }

    /// The same, with ratios to `base`.
    pub fn add_against(&self, base: Variant, report: &mut Report, name: &str, unit: Unit) {
        let (Unit::Cost(text) | Unit::Rate(text) | Unit::Time(text)) = unit;
        self.add_values(report, name, text);
        let base_name = base.name();
        for (variant, samples, own) in self.beside(base) {
            let (other, base) = ((&*variant, &**samples), (&*base_name, &**own));
            match unit {
                Unit::Cost(_) => report.add_ratio(name, base, other, text),
                Unit::Rate(_) | Unit::Time(_) => report.add_ratio(name, other, base, text),
            }
        }
    }

    /// Adds by how much each variant exceeds the native one, round by round.
    pub fn add_excess(&self, report: &mut Report, name: &str, unit: &str) {
        for (variant, samples, native) in self.beside(Variant::Native) {
            report.add(name, &variant, unit, &paired(samples, native, |a, b| a - b));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_has_only_the_variants_that_ran_every_job() {
        let mut tables = [2.0, 8.0].map(|time| {
            let mut table = Table::new(&[Variant::Limen, Variant::Gvisor]);
            table.push(Variant::Limen, vec![time]);
            table.push(Variant::Gvisor, vec![time]);
            table
        });
        tables[1].remove(Variant::Gvisor);
        assert_eq!(
            Table::join(&tables).0,
            [(Variant::Limen, vec![vec![2.0, 8.0]])]
        );
    }

    #[test]
    fn a_ratio_above_one_is_better_than_native() {
        let mut table = Table::new(&[Variant::Native, Variant::Limen]);
        table.push(Variant::Native, vec![8.0]);
        table.push(Variant::Limen, vec![2.0]);
        let (column, mut report) = (table.column(|round| round[0]), Report::default());
        column.add(&mut report, "cost", Unit::Cost("ns"));
        column.add(&mut report, "rate", Unit::Rate("MB/s"));
        column.add_excess(&mut report, "added", "ns");
        let json = report.to_json();
        for (index, variant, median) in [
            (2, "native/limen", 4.0),
            (5, "limen/native", 0.25),
            (6, "limen", -6.0),
        ] {
            assert_eq!(json["results"][index]["variant"], variant);
            assert_eq!(json["results"][index]["median"], median);
        }
    }
}
