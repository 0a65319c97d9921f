//! A profile as tables and as JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Value, json};

use crate::profile::{DoubleFetch, Histogram, Profile, Totals};

/// The lower bounds of a distribution's classes.
const RANGES: &[u64] = &[1, 2, 4, 8, 31, 64];
const SIZES: &[u64] = &[0, 16, 64, 256, 4096, 32768];

fn classes(histogram: &Histogram, bounds: &[u64]) -> Vec<(u64, Option<u64>, u64)> {
    let class = |(index, &low): (usize, &u64)| {
        let high = bounds.get(index + 1).map(|next| next - 1);
        (low, high, histogram.between(low, high.unwrap_or(u64::MAX)))
    };
    bounds.iter().enumerate().map(class).collect()
}

fn distributions(totals: &Totals) -> [(&'static str, &Histogram, &'static [u64]); 3] {
    [
        ("ranges", &totals.ranges, RANGES),
        ("mean_size", &totals.sizes, SIZES),
        ("bytes", &totals.bytes, SIZES),
    ]
}

fn totals_json(totals: &Totals) -> Value {
    let mut value = json!({
        "calls": totals.calls,
        "fetching": totals.ranges.count(),
        "ranges": totals.ranges.sum(),
        "max_ranges": totals.ranges.percentile(100),
        "bytes": totals.bytes.sum(),
        "max_bytes": totals.bytes.percentile(100),
        "double_fetches": totals.double_fetches,
        "copied": totals.copied,
        "max_memory": totals.memory.percentile(100),
        "max_pinned": totals.pinned.percentile(100),
    });
    for (name, histogram, bounds) in distributions(totals) {
        let class = |(from, to, count)| json!({ "from": from, "to": to, "count": count });
        value["distributions"][name] = classes(histogram, bounds).into_iter().map(class).collect();
    }
    value
}

impl Profile {
    /// The form that `limen fetches --json` prints.
    pub fn to_json(&self) -> Value {
        let calls = self.calls.iter().map(|(call, totals)| {
            let mut value = totals_json(totals);
            value["name"] = call.to_string().into();
            value
        });
        let sites = self.double_fetches.iter().map(|((call, a, b), pair)| {
            json!({
                "syscall": call.to_string(),
                "first": a.symbol(), "first_stack": a.stack(),
                "second": b.symbol(), "second_stack": b.stack(),
                "count": pair.count, "bytes": pair.bytes,
                "changed": pair.changed, "refused": pair.refused,
            })
        });
        json!({
            "total": totals_json(&self.total),
            "syscalls": calls.collect::<Value>(),
            "sites": sites.collect::<Value>(),
            "lost_events": self.lost,
        })
    }

    fn write_calls(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "system call               calls  fetching    ranges    most       bytes  mean size   double"
        )?;
        let mut rows: Vec<_> = self.calls.iter().map(|(c, t)| (c.to_string(), t)).collect();
        rows.retain(|(_, totals)| totals.ranges.count() > 0);
        rows.sort_by_key(|(_, totals)| Reverse(totals.ranges.sum()));
        rows.push(("all calls".into(), &self.total));
        rows.iter().try_for_each(|(name, t)| {
            let (ranges, bytes) = (t.ranges.sum(), t.bytes.sum());
            writeln!(
                f,
                "{name:<22} {:>8} {:>9} {ranges:>9} {:>7} {bytes:>11} {:>10} {:>8}",
                t.calls,
                t.ranges.count(),
                t.ranges.percentile(100),
                bytes / ranges.max(1),
                t.double_fetches
            )
        })
    }

    fn write_distributions(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\nOf the calls that fetch:")?;
        for (name, histogram, bounds) in distributions(&self.total) {
            write!(f, "{:<10}", name.replace('_', " "))?;
            for (low, high, count) in classes(histogram, bounds) {
                let class = match high {
                    None => format!("{low}+"),
                    Some(high) if high == low => low.to_string(),
                    Some(high) => format!("{low}-{high}"),
                };
                let share = 100.0 * count as f64 / histogram.count().max(1) as f64;
                write!(f, " {class:>10}:{share:>4.0}%")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    fn write_sites(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.double_fetches.is_empty() {
            return write!(f, "\nNothing was fetched twice.");
        }
        write!(
            f,
            "\nFetched twice:\nsystem call               count       bytes  changed  refused  first, then second"
        )?;
        // Stacks that differ only further out make one row.
        let mut rows = BTreeMap::<_, DoubleFetch>::new();
        for ((call, first, second), pair) in &self.double_fetches {
            let row = rows.entry((call, first.symbol(), second.symbol()));
            let row = row.or_default();
            row.count += pair.count;
            row.bytes += pair.bytes;
            row.changed += pair.changed;
            row.refused += pair.refused;
        }
        let mut rows: Vec<_> = rows.into_iter().collect();
        rows.sort_by_key(|(_, pair)| Reverse((pair.changed + pair.refused, pair.count)));
        rows.iter().try_for_each(|((call, first, second), pair)| {
            write!(
                f,
                "\n{:<22} {:>8} {:>11} {:>8} {:>8}  {}, {}",
                call.to_string(),
                pair.count,
                pair.bytes,
                pair.changed,
                pair.refused,
                first,
                second
            )
        })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_calls(f)?;
        self.write_distributions(f)?;
        self.write_sites(f)
    }
}
