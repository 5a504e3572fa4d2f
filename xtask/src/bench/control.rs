//! The control path beside rdma-core, in one boot.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use xshell::{Shell, cmd};

use super::Folders;
use super::fast_path::read_json;
use super::median::{median, median_ratio};
use super::report::{Report, Row};
use crate::guest::{End, Guest, Kernel};
use crate::process::run_silently;
use crate::{apt, capi, cargo, test};

const PEER: &str = "rdma-core";
const LEVELS: [&str; 3] = ["raw", "safe", "c"];

/// Each side's samples, by `PATH/CASE`.
type Samples = Vec<(String, BTreeMap<String, Vec<f64>>)>;

#[derive(Args)]
pub struct Options {
    /// How often to time each row
    #[arg(short, long, default_value_t = 40, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Count system calls and time nothing
    #[arg(short, long, conflicts_with = "rounds")]
    counts_only: bool,
}

/// Says whether every time meets its target.
pub fn run(options: &Options, folders: &Folders) -> Result<bool> {
    apt::install(&[test::PACKAGES, &["strace"]].concat())?;
    let (sh, results) = (Shell::new()?, folders.results());
    let work = results.join("control");
    sh.remove_path(&work)?;
    sh.create_dir(&work)?;
    let source = folders.workspace_root.join("benches/control/beside/peer.c");
    run_silently(cmd!(sh, "gcc -O2 -Wall -pthread {source} -o {work}/peer -libverbs -lrdmacm"))?;
    let (bench, c_library) = (build()?, capi::build()?);
    cargo::run(&mut cargo::command("build --release --package rdma-verbs-tools"))?;
    let verbs = folders.target_directory.join("release/verbs");

    let rounds = if options.counts_only { 0 } else { options.rounds }.to_string();
    let command: [&Path; 6] =
        [&bench, "compare".as_ref(), &work, &c_library, &verbs, rounds.as_ref()];
    let end = Guest::new(Kernel::V6_12).share(&work).run(command)?.end;
    ensure!(end == End::Exited(0), "{end}");

    let calls = read_json(&work.join("calls.json"))?;
    compare(&calls, "system calls", |_| None)?.publish(&results, "control-calls")?;
    if options.counts_only {
        return Ok(true);
    }
    let report = compare(&read_json(&work.join("times.json"))?, "us", |path| Some(target(path)))?;
    report.publish(&results, "control")?;
    Ok(report.meets_targets())
}

/// Builds `benches/control`.
pub fn build() -> Result<PathBuf> {
    let build = "bench --package rdma-verbs-benches --bench control";
    let bench = cargo::build_harnesses(&mut cargo::command(build))?.pop();
    Ok(bench.context("cargo built no bench")?.executable)
}

/// Listing and `devinfo` are the cases that cover all devices.
fn target(path: &str) -> f64 {
    if path == "all" { 2.0 } else { 1.0 }
}

fn compare(cases: &Samples, unit: &'static str, target: fn(&str) -> Option<f64>) -> Result<Report> {
    let mut rows = Vec::new();
    for (name, sides) in cases {
        let (path, case) = name.split_once('/').with_context(|| format!("{name} has no path"))?;
        let peer = sides.get(PEER).with_context(|| format!("{name} lacks the peer"))?;
        for level in LEVELS {
            let Some(ours) = sides.get(level) else { continue };
            let name = format!("{path}/{level}/{case}");
            let row = Row::cost(name, median(ours), (PEER, median(peer)), unit);
            rows.push(row.with_ratio(median_ratio(ours, peer)).with_target(target(path)));
        }
    }
    Ok(Report(rows))
}
