//! The times of single round trips, in bounded memory.

use hdrhistogram::Histogram;
use std::time::Instant;

const AN_HOUR_IN_NANOS: u64 = 3_600_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

pub struct Stopwatch {
    nanos: Histogram<u64>,
    /// When the lap that is being timed began.
    start: Option<Instant>,
    /// The laps that go untimed after each timed one.
    gap: u64,
    /// The calls of `lap` to ignore before the clock is read again.
    skip: u64,
}

impl Stopwatch {
    /// One that times nothing.
    pub fn new() -> Self {
        let nanos = Histogram::new_with_max(AN_HOUR_IN_NANOS, SIGNIFICANT_DIGITS);
        Self { nanos: nanos.expect("the bounds are valid"), start: None, gap: 0, skip: u64::MAX }
    }

    /// Begins a round, in which it times one lap and then leaves out `gap`.
    pub fn restart(&mut self, gap: u64) {
        (self.start, self.gap, self.skip) = (None, gap, 0);
    }

    /// Marks the end of one lap and the start of the next.
    #[inline(always)]
    pub fn lap(&mut self) {
        match self.skip.checked_sub(1) {
            Some(skip) => self.skip = skip,
            None => self.read_clock(),
        }
    }

    #[inline(never)]
    fn read_clock(&mut self) {
        let now = Instant::now();
        if let Some(start) = self.start.replace(now) {
            self.nanos.saturating_record((now - start).as_nanos() as u64);
            if self.gap > 0 {
                (self.start, self.skip) = (None, self.gap - 1);
            }
        }
    }

    /// The nanoseconds that this percentage of the timed laps stayed within.
    pub fn percentile(&self, percentage: f64) -> u64 {
        self.nanos.value_at_percentile(percentage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_times_one_lap_and_leaves_out_the_gap() {
        for (gap, timed) in [(None, 0), (Some(0), 100), (Some(1), 50), (Some(9), 10)] {
            let mut stopwatch = Stopwatch::new();
            gap.into_iter().for_each(|gap| stopwatch.restart(gap));
            (0..=100).for_each(|_| stopwatch.lap());
            assert_eq!(stopwatch.nanos.len(), timed, "{gap:?}");
        }
    }
}
