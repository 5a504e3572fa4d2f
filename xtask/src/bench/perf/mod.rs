//! Compares `verbs perf` on a software device with its peers.
//!
//! Speeds drift as the machine moves its cores about. So what a row compares runs back to back,
//! in several rounds, and its ratio is the median of the rounds' ratios.

mod loss;
mod programs;
mod samples;
pub mod ucx;
mod work;

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;

pub use self::loss::Loss;
use self::programs::Programs;
pub use self::programs::{Medium, OURS, POST_LIST, Program, nanos_of, perf_arguments};
pub use self::samples::Samples;
pub use self::work::{Comparison, KIB, MIB, Test, Work};
use super::Folders;
use super::report::{Report, Row};
use crate::cargo;

#[derive(Args)]
pub struct Options {
    /// Only the rows whose name contains one of these, such as send/lat, /8/ or write
    filters: Vec<String>,
    /// How often to measure each row
    #[arg(short, long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Leave out the rows that need a guest
    #[arg(short, long)]
    native: bool,
}

impl Options {
    /// A name counts as ending in a slash, so that a filter can tell 8 from 80.
    pub fn selects(&self, name: &str) -> bool {
        let name = format!("{name}/");
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    pub fn selects_in_guest(&self, name: &str) -> bool {
        !self.native && self.selects(name)
    }
}

/// Measures the selected comparisons, adds the rows that `in_guest` makes with the program `verbs`,
/// and says whether every row meets its target.
pub fn run(
    medium: Medium,
    options: &Options,
    folders: &Folders,
    mut comparisons: Vec<Comparison>,
    in_guest: Option<impl FnOnce(&Path) -> Result<Vec<Row>>>,
) -> Result<bool> {
    let example = comparisons[0].name.clone();
    comparisons.retain(|comparison| options.selects(&comparison.name));
    ensure!(
        !comparisons.is_empty() || in_guest.is_some(),
        "no row's name contains any of {:?}; names look like {example}",
        options.filters
    );

    cargo::run(&mut cargo::command("build --release --package rdma-verbs-tools"))?;
    let verbs = folders.target_directory.join("release/verbs");
    let mut rows = Vec::new();
    if !comparisons.is_empty() {
        rows = measure(&comparisons, &Programs::prepare(medium, &verbs)?, options.rounds)?;
    }
    if let Some(in_guest) = in_guest {
        rows.extend(in_guest(&verbs)?);
    }
    let report = Report(rows);
    std::fs::create_dir_all(folders.results())?;
    report.publish(&folders.results(), medium.name())?;
    Ok(report.meets_targets())
}

fn measure(comparisons: &[Comparison], programs: &Programs, rounds: u32) -> Result<Vec<Row>> {
    let works = comparisons.chunk_by(|a, b| a.work == b.work);
    let mut groups: Vec<_> = works.map(|rows| group(rows, programs.medium)).collect();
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
fn group(comparisons: &[Comparison], medium: Medium) -> (Work, Vec<Program>) {
    let work = comparisons[0].work;
    let mut members: Vec<_> = comparisons.iter().flat_map(|row| row.peers.clone()).collect();
    members.retain(|peer| matches!(peer, Program::Ucx(_)));
    members.sort();
    members.dedup();
    let others = comparisons.iter().flat_map(|row| row.peers.iter().copied().chain([row.ours]));
    let has_floor = work.is_latency() && medium == Medium::Shm;
    for program in others.chain(has_floor.then_some(Program::Floor)) {
        if !members.contains(&program) {
            members.insert(members.len() / 2, program);
        }
    }
    (work, members)
}
