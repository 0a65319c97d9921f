//! Events, added up.

use std::collections::BTreeMap;

use crate::event::{Call, Event, Outcome, Scope, Site};

/// How often each value occurred.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Histogram(BTreeMap<u64, u64>);

impl Histogram {
    fn add(&mut self, value: u64) {
        *self.0.entry(value).or_default() += 1;
    }

    /// Takes in another's values.
    pub fn merge(&mut self, other: &Self) {
        for (&value, count) in &other.0 {
            *self.0.entry(value).or_default() += count;
        }
    }

    /// The number of values from `low` to `high`, inclusive.
    pub fn between(&self, low: u64, high: u64) -> u64 {
        self.0.range(low..=high).map(|(_, count)| count).sum()
    }

    /// The number of values.
    pub fn count(&self) -> u64 {
        self.0.values().sum()
    }

    /// Their sum.
    pub fn sum(&self) -> u64 {
        self.0.iter().map(|(value, count)| value * count).sum()
    }

    /// The least value that `percent` of all do not exceed, or 0 if there is none.
    pub fn percentile(&self, percent: u64) -> u64 {
        let (rank, mut seen) = ((self.count() * percent).div_ceil(100), 0);
        let found = self.0.iter().find(|&(_, count)| {
            seen += count;
            seen >= rank
        });
        found.map_or(0, |(&value, _)| value)
    }
}

/// What some calls fetched. Each histogram has a value for each scope that fetched.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Totals {
    /// System calls, whether or not they fetched.
    pub calls: u64,
    /// Fetches of bytes that the scope had fetched before.
    pub double_fetches: u64,
    /// Bytes that SafeFetch copied a second time.
    pub copied: u64,
    /// Ranges fetched.
    pub ranges: Histogram,
    /// Their mean size.
    pub sizes: Histogram,
    /// Their total size.
    pub bytes: Histogram,
    /// The cache's own bytes.
    pub memory: Histogram,
    /// Bytes of pinned pages.
    pub pinned: Histogram,
}

impl Totals {
    fn add(&mut self, scope: &Scope) {
        self.calls += u64::from(scope.last);
        self.double_fetches += scope.refetches;
        self.copied += scope.copied;
        if let Some(size) = scope.bytes.checked_div(scope.fetches) {
            self.ranges.add(scope.fetches);
            self.sizes.add(size);
            self.bytes.add(scope.bytes);
            self.memory.add(scope.memory);
            self.pinned.add(scope.pinned);
        }
    }
}

/// What happened between one pair of sites.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct DoubleFetch {
    /// How often the second fetched a range that the first had.
    pub count: u64,
    /// The bytes of those ranges.
    pub bytes: u64,
    /// How often user memory had changed, which only `safefetch=detect` finds out.
    pub changed: u64,
    /// How often the second fetch failed, because the bytes were not kept.
    pub refused: u64,
}

/// What a workload fetched.
#[derive(Debug, Default, PartialEq)]
pub struct Profile {
    /// Of all calls.
    pub total: Totals,
    /// Of each call.
    pub calls: BTreeMap<Call, Totals>,
    /// By call, first site and second site.
    pub double_fetches: BTreeMap<(Call, Site, Site), DoubleFetch>,
    /// Events that did not fit the kernel's buffer, and are missing from the rest.
    pub lost: u64,
}

impl Profile {
    pub(crate) fn add(&mut self, event: Event) {
        match event {
            Event::Scope(scope) => {
                self.total.add(&scope);
                self.calls.entry(scope.call).or_default().add(&scope);
            }
            Event::Pair {
                outcome,
                call,
                size,
                first,
                second,
            } => {
                let pair = self.double_fetches.entry((call, first, second));
                let pair = pair.or_default();
                if outcome == Outcome::Changed {
                    pair.changed += 1;
                } else {
                    pair.count += 1;
                    pair.bytes += size;
                    pair.refused += u64::from(outcome == Outcome::Refused);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_histogram_agrees_with_a_sorted_list() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut values: Vec<u64> = (0..rng.usize(1..300)).map(|_| rng.u64(..40)).collect();
            let mut halves = [Histogram::default(), Histogram::default()];
            values.iter().for_each(|&v| halves[rng.usize(..2)].add(v));
            let [mut histogram, other] = halves;
            histogram.merge(&other);

            values.sort_unstable();
            let percent = rng.u8(1..=100);
            let rank = (values.len() * usize::from(percent)).div_ceil(100);
            assert_eq!(histogram.percentile(percent.into()), values[rank - 1]);
            assert_eq!(histogram.sum(), values.iter().sum::<u64>());
            let inside = values.iter().filter(|v| (5..=9).contains(*v)).count();
            assert_eq!(histogram.between(5, 9), inside as u64);
        }
    }

    #[test]
    fn requests_add_to_their_call_and_a_change_is_no_second_count() {
        let mut profile = Profile::default();
        let pair = "nr=426 compat=0 addr=0x1 size=8 first=a+0x1/0x9 second=b+0x1/0x9";
        for line in [
            &format!("safefetch_refetch: {pair}"),
            &format!("safefetch_changed: {pair}"),
            "safefetch_scope: nr=426 compat=0 last=0 fetches=2 refetches=1 bytes=16 copied=8 memory=4096 pinned=0",
            "safefetch_scope: nr=426 compat=0 last=1 fetches=0 refetches=0 bytes=0 copied=0 memory=0 pinned=0",
        ] {
            profile.add(line.parse().unwrap());
        }
        let total = &profile.total;
        assert_eq!(
            (total.calls, total.ranges.sum(), total.sizes.sum()),
            (1, 2, 8)
        );
        let pair = profile.double_fetches.values().next().unwrap();
        assert_eq!((pair.count, pair.bytes, pair.changed), (1, 8, 1));
    }
}
