//! A plot's axes, with ticks at round sizes, times and rates.

use crate::numbers::show_size;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint, Ranged};
use std::ops::Range;

const MOST_TICKS: usize = 12;

#[derive(Clone)]
pub struct Axis {
    pub title: String,
    /// On a logarithmic axis, the value that stands in for 0.
    floor: Option<f64>,
    /// Places and their labels, in order. There are at least two, and the outer ones end the axis.
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Powers of two. Size 0 lies one step below the next size.
    pub fn sizes(sizes: &[u64]) -> Self {
        let real = sizes.iter().copied().filter(|size| *size > 0);
        let has_zero = sizes.contains(&0);
        let lowest = real.clone().min().map_or(0, u64::ilog2) as i32;
        let first = lowest - i32::from(has_zero);
        let last = (real.max().unwrap_or(1).next_power_of_two().ilog2() as i32).max(first + 1);
        let step = ((last - first) as usize).div_ceil(MOST_TICKS - 1);
        let tick = |power: i32| {
            let size = if power < lowest { 0 } else { 1 << power };
            (power.into(), show_size(size))
        };
        let ticks = (first..last + step as i32).step_by(step).map(tick).collect();
        Self { title: "message size".into(), floor: Some(f64::from(first).exp2()), ticks }
    }

    /// Logarithmic, at 1, 2 and 5 times the powers of ten, or at those powers alone.
    pub fn latencies(nanos: &[f64]) -> Self {
        let (low, high) = (nanos.iter().copied().fold(f64::MAX, f64::min).max(1.0), most(nanos));
        let multiples = if high / low > 1000.0 { &[1][..] } else { &[1, 2, 5] };
        let round = (0..15).flat_map(|power| multiples.iter().map(move |n| n * 10u64.pow(power)));
        let round: Vec<_> = round.map(|nanos| nanos as f64).collect();
        let first = round.iter().rposition(|tick| *tick <= low).unwrap_or(0);
        let last = round.iter().position(|tick| *tick > high).unwrap_or(round.len() - 1);
        let tick = |nanos: &f64| {
            let (unit, name) = unit(*nanos, ["ns", "µs", "ms", "s"]);
            (nanos.log2(), format!("{} {name}", nanos / unit))
        };
        let ticks = round[first.min(last - 1)..=last].iter().map(tick).collect();
        Self { title: "latency".into(), floor: Some(1.0), ticks }
    }

    /// Linear, from 0.
    pub fn rates(bytes_per_s: &[f64]) -> Self {
        let high = most(bytes_per_s);
        let power = 10f64.powf((high / 10.0).log10().floor());
        let fits = |step: &f64| high / step <= 8.0;
        let step =
            [2.0, 5.0, 10.0].map(|n| n * power).into_iter().find(fits).unwrap_or(20.0 * power);
        let (unit, name) = unit(high, ["B/s", "kB/s", "MB/s", "GB/s"]);
        let tick = |count: u32| {
            let rate = f64::from(count) * step;
            (rate, ((rate / unit * 100.0).round() / 100.0).to_string())
        };
        let ticks = (0..=(high / step) as u32 + 1).map(tick).collect();
        Self { title: format!("bandwidth ({name})"), floor: None, ticks }
    }

    /// Where a value lies.
    pub fn place(&self, value: f64) -> f64 {
        self.floor.map_or(value, |floor| value.max(floor).log2())
    }

    /// The label of the tick at this place.
    pub fn label(&self, place: f64) -> String {
        let tick = self.ticks.iter().find(|(at, _)| *at == place);
        tick.map(|(_, label)| label.clone()).unwrap_or_default()
    }
}

fn most(values: &[f64]) -> f64 {
    values.iter().copied().fold(1.0, f64::max)
}

/// The largest of four units, each 1000 times the last, that is no more than `value`.
fn unit(value: f64, names: [&str; 4]) -> (f64, &str) {
    let mut units = [1.0, 1e3, 1e6, 1e9].into_iter().zip(names);
    units.rfind(|(unit, _)| *unit <= value).unwrap_or((1.0, names[0]))
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, place: &f64, (from, to): (i32, i32)) -> i32 {
        let Range { start, end } = self.range();
        from + (f64::from(to - from) * (place - start) / (end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.iter().map(|(at, _)| *at).collect()
    }

    fn range(&self) -> Range<f64> {
        self.ticks[0].0..self.ticks[self.ticks.len() - 1].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> String {
        axis.ticks.iter().map(|(_, label)| label.as_str()).collect::<Vec<_>>().join(",")
    }

    #[test]
    fn ticks_are_round() {
        assert_eq!(labels(&Axis::sizes(&[0, 600, 2048])), "0 B,512 B,1 KiB,2 KiB");
        assert_eq!(labels(&Axis::latencies(&[310.0, 1800.0])), "200 ns,500 ns,1 µs,2 µs");
        assert_eq!(labels(&Axis::rates(&[1.1e9])), "0,0.2,0.4,0.6,0.8,1,1.2");
    }

    #[test]
    fn every_value_lies_on_its_axis() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let count = random.usize(1..4);
            let whole: Vec<_> =
                (0..count).map(|_| random.u64(..) >> random.u32(24..64) >> 1).collect();
            let values: Vec<_> = whole.iter().map(|value| *value as f64).collect();
            for axis in [Axis::sizes(&whole), Axis::latencies(&values), Axis::rates(&values)] {
                let Range { start, end } = axis.range();
                assert!(start < end && axis.ticks.len() <= MOST_TICKS + 2, "{whole:?}");
                let is_on = |value: &f64| (start..=end).contains(&axis.place(*value));
                assert!(values.iter().all(is_on), "{whole:?} on {}", labels(&axis));
            }
        }
    }
}
