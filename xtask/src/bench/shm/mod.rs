//! `shm0` beside UCX and the machine's limits, natively, and beside rxe in a guest.
//!
//! Speeds drift as the machine moves its cores about. So what a row compares runs back to back,
//! in several rounds, and its ratio is the median of the rounds' ratios.

mod guest;
mod plan;
mod programs;
mod samples;
mod ucx;

use anyhow::{Result, ensure};
use clap::Args;

use self::plan::{Comparison, Work};
use self::programs::{Program, Programs};
use self::samples::Samples;
use super::Folders;
use super::report::{Report, Row};
use crate::cargo;

#[derive(Args)]
pub struct Options {
    /// Only the rows whose name contains one of these, such as send/lat, /8/ or pingpong
    filters: Vec<String>,
    /// How often to measure each row
    #[arg(short, long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Leave out the rows that need a guest
    #[arg(short, long)]
    native: bool,
}

impl Options {
    /// A name counts as ending in a slash, so that a filter can tell 8 from 80.
    fn selects(&self, name: &str) -> bool {
        let name = format!("{name}/");
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }
}

/// Says whether every row meets its target.
pub fn run(options: &Options, folders: &Folders) -> Result<bool> {
    let mut comparisons = plan::comparisons();
    comparisons.retain(|comparison| options.selects(&comparison.name));
    let mut pingpongs = guest::SIZES.to_vec();
    pingpongs.retain(|size| !options.native && options.selects(&guest::name(*size)));
    ensure!(
        !comparisons.is_empty() || !pingpongs.is_empty(),
        "no row's name contains any of {:?}; names look like shm/send/lat/8",
        options.filters
    );

    cargo::run(&mut cargo::command("build --release --package rdma-verbs-tools"))?;
    let verbs = folders.target_directory.join("release/verbs");
    let mut rows = Vec::new();
    if !comparisons.is_empty() {
        rows = measure(&comparisons, &Programs::prepare(&verbs)?, options.rounds)?;
    }
    if !pingpongs.is_empty() {
        rows.extend(guest::measure(&verbs, &pingpongs, options.rounds)?);
    }
    let report = Report(rows);
    std::fs::create_dir_all(folders.results())?;
    report.publish(&folders.results(), "shm")?;
    Ok(report.meets_targets())
}

fn measure(comparisons: &[Comparison], programs: &Programs, rounds: u32) -> Result<Vec<Row>> {
    let mut groups: Vec<_> = comparisons.chunk_by(|a, b| a.work == b.work).map(group).collect();
    let mut samples = Samples::default();
    for round in 1..=rounds {
        eprintln!("xtask: round {round} of {rounds}");
        for (work, members) in &mut groups {
            for program in &*members {
                samples.add(*work, *program, programs.time(*work, *program)?);
            }
            members.reverse();
        }
    }
    Ok(comparisons.iter().map(|comparison| samples.row(comparison)).collect())
}

/// Every program that the comparisons of one work need, once each. Ours run amid their peers.
fn group(comparisons: &[Comparison]) -> (Work, Vec<Program>) {
    let work = comparisons[0].work;
    let mut members: Vec<_> = comparisons.iter().flat_map(|row| row.peers.clone()).collect();
    members.retain(|peer| matches!(peer, Program::Ucx(_)));
    members.sort();
    members.dedup();
    let others = comparisons.iter().flat_map(|row| row.peers.iter().copied().chain([row.ours]));
    for program in others.chain(work.is_latency().then_some(Program::Floor)) {
        if !members.contains(&program) {
            members.insert(members.len() / 2, program);
        }
    }
    (work, members)
}
