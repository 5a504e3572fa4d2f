//! Runs `benches/fast_path` and the pingpongs in one boot.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use xshell::{Shell, cmd};

use super::Folders;
use super::c_library::CLibrary;
use super::pingpong::Pingpongs;
use super::report::{Report, Row};
use crate::guest::{End, Guest, Kernel, Script};
use crate::process::run_silently;
use crate::{apt, test};

/// Our sides. The last also pays for a buffer pool, which the peer lacks, and has no targets.
const LEVELS: [&str; 3] = ["raw", "safe", "safe_pooled"];

/// How many times fewer instructions than libibverbs the raw and the safe level should take.
const TARGETS: [Target; 6] = [
    ("rxe", "post_recv", &[4.0, 2.5]),
    ("rxe", "post_send", &[4.0, 2.5]),
    ("rxe", "empty_poll", &[3.0, 3.0]),
    ("rxe", "cycle", &[3.5, 2.0]),
    ("system", "cycle", &[1.0 / 1.15]),
    ("siw", "cycle", &[2.0, 1.0]),
];

/// A path, a case, and the ratios.
type Target = (&'static str, &'static str, &'static [f64]);

const CRITERION: &str = "--warm-up-time 0.5 --measurement-time 3 --sample-size 30";
const QUICK_CRITERION: &str = "--warm-up-time 0.05 --measurement-time 0.2 --sample-size 10";

const TIME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub struct Options {
    /// Only these paths: rxe, rxe_srq, rxe_ud, siw, siw_srq, system
    paths: Vec<String>,
    /// The Linux series to boot
    #[arg(short, long, default_value_t = Kernel::V6_12)]
    kernel: Kernel,
    /// Count instructions and time nothing; the counts do not depend on the machine's load
    #[arg(short, long)]
    counts_only: bool,
    /// Time so briefly that it only shows that the benches work
    #[arg(short, long, conflicts_with = "counts_only")]
    quick: bool,
    /// Time the pingpongs, but not the single operations
    #[arg(short, long, conflicts_with = "counts_only")]
    skip_criterion: bool,
}

/// What one case costs each of [`LEVELS`] and each build of the peer.
#[derive(Deserialize)]
pub struct Costs {
    pub path: String,
    pub case: String,
    pub sides: BTreeMap<String, f64>,
}

impl Costs {
    pub fn cheapest_peer(&self) -> Option<(&str, f64)> {
        let sides = self.sides.iter().map(|(side, cost)| (side.as_str(), *cost));
        sides.filter(|(side, _)| !LEVELS.contains(side)).min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// Says whether the instruction counts meet their targets.
pub fn run(options: &Options, folders: &Folders) -> Result<bool> {
    apt::install(&[test::PACKAGES, &["valgrind"]].concat())?;
    let (results, work) = (folders.results(), folders.results().join("fast-path"));
    Shell::new()?.remove_path(&work)?;
    build_peers(&folders.workspace_root.join("benches/fast_path/peer.c"), &work.join("peers"))?;
    let bench = super::build("fast_path")?;

    let mut script = Script::default();
    script.code("set -e; echo Counting instructions");
    script.line("", [bench.as_os_str(), "count".as_ref()]);
    let c_library = CLibrary::add_to(&mut script, &bench, &work)?;
    let pingpongs = (!options.counts_only).then(|| Pingpongs::new(&work, options.quick));
    let with_criterion = !options.counts_only && !options.skip_criterion;
    if with_criterion {
        let settings = if options.quick { QUICK_CRITERION } else { CRITERION };
        let arguments = "--bench --noplot --nresamples 2000".split(' ').chain(settings.split(' '));
        script.line("", [bench.as_os_str()].into_iter().chain(arguments.map(OsStr::new)));
    }
    if let Some(pingpongs) = &pingpongs {
        pingpongs.add_to(&mut script, folders)?;
    }
    let guest = Guest::new(options.kernel).time_limit(TIME_LIMIT);
    let guest = guest.share(&work).env("RDMA_VERBS_BENCH_DIR", &work);
    let guest = guest.env("RDMA_VERBS_BENCH_PATHS", options.paths.join(","));
    let end = guest.run(["sh".as_ref(), "-c".as_ref(), OsStr::from_bytes(script.as_bytes())])?.end;
    ensure!(end == End::Exited(0), "{end}");

    let counts: Vec<Costs> = read_json(&work.join("counts.json"))?;
    ensure!(!counts.is_empty(), "no path is named any of {:?}", options.paths);
    if with_criterion {
        let times: Result<Vec<_>> = counts.iter().map(|case| median_times(&work, case)).collect();
        compare(&times?, "ns", &[])?.publish(&results, "fast-path-times")?;
    }
    if let Some(pingpongs) = &pingpongs {
        pingpongs.report()?.publish(&results, "pingpong")?;
    }
    let mut report = compare(&counts, "instructions", &TARGETS)?;
    report.0.extend(c_library.report(&counts)?.0);
    report.publish(&results, "fast-path")?;
    Ok(report.meets_targets())
}

/// Builds one library for each way to post and to poll, named after its calls.
fn build_peers(source: &Path, folder: &Path) -> Result<()> {
    let sh = Shell::new()?;
    sh.create_dir(folder)?;
    for (post, extended_post) in [("ibv_post_send", "0"), ("ibv_wr_send", "1")] {
        for (poll, extended_poll) in [("ibv_poll_cq", "0"), ("ibv_start_poll", "1")] {
            let library = folder.join(format!("{post}+{poll}.so"));
            let gcc =
                cmd!(sh, "gcc -O2 -Wall -shared -fPIC {source} -o {library} -libverbs -lrdmacm");
            let calls = [
                format!("-DEXTENDED_POST={extended_post}"),
                format!("-DEXTENDED_POLL={extended_poll}"),
            ];
            run_silently(gcc.args(calls))?;
        }
    }
    Ok(())
}

/// Criterion's medians, in nanoseconds, for the case and the sides of `counts`.
fn median_times(work: &Path, counts: &Costs) -> Result<Costs> {
    let median = |side: &String| {
        let Costs { path, case, .. } = counts;
        let file = work.join(format!("criterion/{path}_{case}/{side}/new/estimates.json"));
        let median = read_json::<serde_json::Value>(&file)?["median"]["point_estimate"].as_f64();
        Ok((side.clone(), median.with_context(|| format!("{file:?} has no median"))?))
    };
    let sides = counts.sides.keys().map(median).collect::<Result<_>>()?;
    Ok(Costs { path: counts.path.clone(), case: counts.case.clone(), sides })
}

/// Sets each level against the cheapest build of the peer, case by case.
fn compare(cases: &[Costs], unit: &'static str, targets: &[Target]) -> Result<Report> {
    let mut rows = Vec::new();
    for costs @ Costs { path, case, sides } in cases {
        for (index, level) in LEVELS.into_iter().enumerate() {
            let ours = sides.get(level).with_context(|| format!("{case} lacks {level}"))?;
            let best = costs.cheapest_peer();
            let (peer_name, peer) = best.with_context(|| format!("{case} lacks a peer"))?;
            let target = targets.iter().find(|target| target.0 == path && target.1 == case);
            let row = Row::cost(format!("{path}/{level}/{case}"), *ours, (peer_name, peer), unit);
            rows.push(row.with_target(target.and_then(|(.., least)| least.get(index).copied())));
        }
    }
    Ok(Report(rows))
}

pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T> {
    let bytes = fs::read(file).with_context(|| format!("cannot read {file:?}"))?;
    serde_json::from_slice(&bytes).with_context(|| format!("cannot parse {file:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_level_meets_its_own_target_against_the_cheapest_peer() {
        let meets = |raw, safe| {
            let sides =
                [("a", 900.0), ("b", 350.0), ("raw", raw), ("safe", safe), ("safe_pooled", 300.0)];
            let sides = sides.map(|(side, cost)| (side.to_owned(), cost)).into();
            let cases = [Costs { path: "rxe".into(), case: "cycle".into(), sides }];
            compare(&cases, "instructions", &TARGETS).unwrap().meets_targets()
        };
        assert!(meets(100.0, 175.0));
        assert!(!meets(101.0, 175.0));
        assert!(!meets(100.0, 176.0));
    }
}
