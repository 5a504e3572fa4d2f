//! Turns the rounds' times into rows.

use std::collections::HashMap;

use super::programs::Program;
use super::work::{Comparison, Work};
use crate::bench::median::{median, median_ratio};
use crate::bench::report::Row;

/// The nanoseconds of a message, round by round.
#[derive(Default)]
pub struct Samples(HashMap<(Work, Program), Vec<f64>>);

impl Samples {
    pub fn add(&mut self, work: Work, program: Program, nanos: f64) {
        self.0.entry((work, program)).or_default().push(nanos);
    }

    /// Every program of the comparison must have run.
    pub fn row(&self, comparison: &Comparison) -> Row {
        let work = comparison.work;
        let times = |program| &self.0[&(work, program)];
        // One peer for all rounds: the best of each round would be whichever was luckiest.
        let ratios = comparison
            .peers
            .iter()
            .map(|peer| (*peer, median_ratio(times(comparison.ours), times(*peer))));
        let (peer, ratio) = ratios.min_by(|a, b| a.1.total_cmp(&b.1)).expect("a row has a peer");

        // The table has one decimal, which is too few for figures below 1.
        let slowest = median(times(comparison.ours)).max(median(times(peer)));
        let is_slow = slowest > 1000.0;
        let mut peer_name = peer.to_string();
        let (unit, convert): (_, &dyn Fn(f64) -> f64) = if work.is_latency() {
            if let Some(floor) = self.0.get(&(work, Program::Floor)) {
                peer_name += &format!("; floor {:.0} ns", median(floor));
            }
            ("ns", &|nanos| nanos)
        } else if work.size < 1000 && is_slow {
            ("k messages/s", &|nanos| 1e6 / nanos)
        } else if is_slow && work.size as f64 <= slowest {
            ("MB/s", &|nanos| 1e3 * work.size as f64 / nanos)
        } else if work.size < 1000 {
            ("M messages/s", &|nanos| 1e3 / nanos)
        } else {
            ("GB/s", &|nanos| work.size as f64 / nanos)
        };
        let [ours, peer] = [comparison.ours, peer].map(|program| convert(median(times(program))));
        let row = Row::cost(comparison.name.clone(), ours, (&peer_name, peer), unit);
        row.with_ratio(ratio).with_target(comparison.target)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::work::Test;
    use super::*;

    #[test]
    fn the_strongest_peer_counts_round_by_round() {
        let work = Work { test: Test::Write, size: 8 };
        let [ours, steady, lucky] = ["", "steady", "lucky"].map(Program::Ours);
        let mut samples = Samples::default();
        for round in [[10.0, 20.0, 5.0], [40.0, 80.0, 160.0], [40.0, 20.0, 160.0]] {
            for (program, nanos) in [ours, steady, lucky].into_iter().zip(round) {
                samples.add(work, program, nanos);
            }
        }
        let peers = vec![lucky, steady];
        let row = samples.row(&Comparison { name: "a".into(), work, ours, peers, target: None });
        let expected =
            json!({"name": "a", "ours": 25.0, "peer": 50.0, "unit": "M messages/s", "ratio": 2.0});
        assert_eq!(serde_json::to_value(row).unwrap(), expected);
    }
}
