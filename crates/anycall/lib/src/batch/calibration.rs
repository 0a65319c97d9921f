//! Finds out whether io_uring or plain calls are faster, by timing the real work.
//!
//! No table could say: it depends on the CPU's mitigations, the kernel and the file system.

use std::time::Duration;

/// Batches timed on each side. The medians decide.
const SAMPLES: usize = 9;

/// After this many, io_uring is given up if it has lost to every batch of plain calls.
const FIRST_SAMPLES: usize = 3;

/// Making the rings and losing the race costs about as much as 2,000 plain calls. So the race
/// waits until the work so far makes that small.
pub const CALLS_BEFORE: u64 = 32 << 10;

/// Smaller batches say more about their files than about the engine.
pub const MIN_ITEMS: usize = 8;

/// Longer vectors are timed in parts, so that one call can decide.
pub const MAX_ITEMS: usize = 128;

#[derive(Debug, Default)]
pub struct Calibration {
    /// The time for one item.
    plain: Vec<Duration>,
    uring: Vec<Duration>,
    /// Whether io_uring is the faster, once enough has been timed.
    pub verdict: Option<bool>,
}

impl Calibration {
    /// Whether it is io_uring's turn.
    pub fn wants_uring(&self) -> bool {
        self.uring.len() < self.plain.len()
    }

    pub fn record(&mut self, uring: bool, items: usize, time: Duration) {
        let side = if uring {
            &mut self.uring
        } else {
            &mut self.plain
        };
        side.push(time / u32::try_from(items).unwrap_or(u32::MAX));
        if self.uring.len() == FIRST_SAMPLES && self.uring.iter().min() > self.plain.iter().max() {
            self.verdict = Some(false);
        } else if self.uring.len() == SAMPLES {
            self.plain.sort();
            self.uring.sort();
            self.verdict = Some(self.uring[SAMPLES / 2] < self.plain[SAMPLES / 2]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each side's first batch takes a second, as on a cold cache.
    fn verdict(plain: u64, uring: u64) -> bool {
        let mut calibration = Calibration::default();
        for batch in 0.. {
            let side = calibration.wants_uring();
            let each = if side { uring } else { plain };
            let items = if side { 64 } else { 8 };
            let time = Duration::from_nanos(if batch < 2 {
                1_000_000_000
            } else {
                each * items
            });
            calibration.record(side, items.try_into().unwrap(), time);
            if calibration.verdict.is_some() {
                assert_eq!(batch + 1, 2 * SAMPLES);
                break;
            }
        }
        calibration.verdict.unwrap()
    }

    #[test]
    fn a_clear_loser_is_given_up_early() {
        let mut calibration = Calibration::default();
        for _ in 0..FIRST_SAMPLES {
            assert_eq!(calibration.verdict, None);
            calibration.record(false, 1, Duration::from_micros(3));
            calibration.record(true, 1, Duration::from_micros(5));
        }
        assert_eq!(calibration.verdict, Some(false));
    }

    #[test]
    fn the_median_time_for_one_item_decides() {
        assert!(verdict(5000, 3000));
        assert!(!verdict(3000, 5000));
        assert!(!verdict(3000, 3000));
    }
}
