//! The results, as a table or as JSON.

use super::options::{Measure, Options};
use super::plot;
use crate::output::{self, printable, say};
use anyhow::Result;
use serde::Serialize;
use std::path::Path;

/// What the client measured for one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Totals {
    /// Over all queue pairs, and with `-b` both directions.
    pub iterations: u64,
    /// The time of them all.
    pub nanos: u64,
    /// Percentiles of one iteration's nanoseconds.
    pub p50: u64,
    pub p99: u64,
}

#[derive(Serialize)]
pub struct Row {
    pub size: usize,
    pub iterations: u64,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Figures {
    Latency { latency_ns_mean: f64, latency_ns_p50: f64, latency_ns_p99: f64 },
    Rate { messages_per_s: f64, bytes_per_s: f64 },
}

impl Figures {
    /// `trips` is how many latencies make up an iteration.
    fn latency(totals: Totals, trips: f64) -> Self {
        Self::Latency {
            latency_ns_mean: totals.nanos as f64 / totals.iterations as f64 / trips,
            latency_ns_p50: totals.p50 as f64 / trips,
            latency_ns_p99: totals.p99 as f64 / trips,
        }
    }

    fn rate(totals: Totals, size: usize) -> Self {
        let messages_per_s = totals.iterations as f64 * 1e9 / totals.nanos as f64;
        Self::Rate { messages_per_s, bytes_per_s: messages_per_s * size as f64 }
    }
}

/// A table grows as the sizes are measured. JSON comes at the end, or at Ctrl-C.
pub struct Report<'a> {
    options: &'a Options,
    rows: Vec<Row>,
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, rows: Vec::new() }
    }

    pub fn add(&mut self, size: usize, totals: Totals) -> Result<()> {
        let figures = match self.options.measure {
            Measure::Lat if self.options.is_ping_pong() => Figures::latency(totals, 2.0),
            Measure::Lat => Figures::latency(totals, 1.0),
            Measure::Bw => Figures::rate(totals, size),
        };
        let row = Row { size, iterations: totals.iterations, figures };
        if !self.options.json {
            self.print(&row)?;
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if self.options.json { output::json(&self.rows) } else { Ok(()) }
    }

    pub fn plot(&self, path: &Path, device: &str) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let quantity = match self.options.measure {
            Measure::Lat if self.options.is_ping_pong() => "latency, one way,",
            Measure::Lat => "latency, there and back,",
            Measure::Bw if self.options.bidirectional => "bandwidth, both ways,",
            Measure::Bw => "bandwidth",
        };
        let title = format!("{:?} {quantity} on {}", self.options.operation, printable(device));
        plot::write(path, &title, &self.rows)
    }

    fn print(&self, row: &Row) -> Result<()> {
        let mut columns =
            vec![("bytes", row.size.to_string()), ("iterations", row.iterations.to_string())];
        match row.figures {
            Figures::Latency { latency_ns_mean, latency_ns_p50, latency_ns_p99 } => {
                columns.extend([
                    ("mean ns", format!("{latency_ns_mean:.1}")),
                    ("p50 ns", format!("{latency_ns_p50:.1}")),
                    ("p99 ns", format!("{latency_ns_p99:.1}")),
                ])
            }
            Figures::Rate { messages_per_s, bytes_per_s } => columns.extend([
                ("messages/s", format!("{messages_per_s:.0}")),
                ("MB/s", format!("{:.2}", bytes_per_s / 1e6)),
            ]),
        }
        if self.rows.is_empty() {
            say!("{}", line(columns.iter().map(|(title, _)| *title)))?;
        }
        say!("{}", line(columns.iter().map(|(_, figure)| figure.as_str())))
    }
}

fn line<'a>(cells: impl Iterator<Item = &'a str>) -> String {
    cells.map(|cell| format!(" {cell:>12}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_hours_adds_up() {
        let totals =
            Totals { iterations: 50_000_000_000, nanos: 10u64.pow(13), p50: 180, p99: 900 };
        let (latency_ns_mean, latency_ns_p50, latency_ns_p99) = (100.0, 90.0, 450.0);
        let latency = Figures::Latency { latency_ns_mean, latency_ns_p50, latency_ns_p99 };
        assert_eq!(Figures::latency(totals, 2.0), latency);
        assert_eq!(
            Figures::rate(totals, 8),
            Figures::Rate { messages_per_s: 5e6, bytes_per_s: 4e7 }
        );
    }
}
