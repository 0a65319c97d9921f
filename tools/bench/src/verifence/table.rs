//! A table of figures, for people and for `--json`.

use std::fmt;

use crate::Report;

/// A column's title, its unit, and how many decimals it shows.
pub type Column = (&'static str, &'static str, usize);

pub struct Table {
    /// What the figures' names start with.
    pub name: &'static str,
    pub title: &'static str,
    pub columns: &'static [Column],
    /// A figure that does not exist, such as the median of nothing, is NaN.
    pub rows: Vec<(String, Vec<f64>)>,
}

impl Table {
    pub fn add_to(&self, report: &mut Report) {
        for (label, values) in &self.rows {
            let name = format!("{}/{label}", self.name);
            for ((variant, unit, _), &value) in self.columns.iter().zip(values) {
                if value.is_finite() {
                    report.add(&name, variant, unit, &[value]);
                }
            }
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self.rows.iter().map(|(label, _)| label.len());
        let margin = labels.max().unwrap_or(0);
        let width = |title: &str| title.len().max(7);
        write!(f, "{}\n  {:margin$}", self.title, "")?;
        for (title, ..) in self.columns {
            write!(f, "  {title:>0$}", width(title))?;
        }
        for (label, values) in &self.rows {
            write!(f, "\n  {label:margin$}")?;
            for (&(title, _, decimals), value) in self.columns.iter().zip(values) {
                if value.is_finite() {
                    write!(f, "  {value:>0$.decimals$}", width(title))?;
                } else {
                    write!(f, "  {:>1$}", "-", width(title))?;
                }
            }
        }
        writeln!(f)
    }
}

/// The values at these percentages of the way through the samples, interpolated.
pub fn percentiles(mut samples: Vec<f64>, ranks: &[usize]) -> Vec<f64> {
    samples.sort_by(f64::total_cmp);
    let at = |rank: &usize| {
        let Some(last) = samples.len().checked_sub(1) else {
            return f64::NAN;
        };
        let (index, rest) = (last * rank / 100, last * rank % 100);
        let (low, high) = (samples[index], samples[last.min(index + 1)]);
        low + (high - low) * rest as f64 / 100.0
    };
    ranks.iter().map(at).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate() {
        let found = percentiles(vec![4.0, 1.0, 3.0, 2.0], &[0, 50, 100]);
        assert_eq!(found, [1.0, 2.5, 4.0]);
        assert!(percentiles(vec![], &[50])[0].is_nan());
    }
}
