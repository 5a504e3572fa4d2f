//! What each object costs among few and among many: natively, and in a guest.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use xshell::{Shell, cmd};

use super::median::median;
use super::report::{Report, Row};
use super::{Folders, control};
use crate::guest::{End, Guest, Kernel, Script};

const QUEUE_PAIRS: [usize; 2] = [1000, 10_000];
const REGISTRATIONS: [usize; 2] = [10_000, 100_000];

const NATIVE: [&str; 2] = ["shm0", "roce"];
const IN_GUEST: [&str; 2] = ["rxe0", "siw0"];

/// The objects, their two counts, and the devices that are not asked for them.
const OBJECTS: [(&str, [usize; 2], &[&str]); 5] = [
    ("qp", QUEUE_PAIRS, &[]),
    ("qp_with_buffer", QUEUE_PAIRS, &IN_GUEST),
    ("qp_between_processes", QUEUE_PAIRS, &["roce", "rxe0", "siw0"]),
    ("own_memory", REGISTRATIONS, &[]),
    ("region", REGISTRATIONS, &[]),
];

/// Ten times the objects no longer fit the same caches, so time gets more room than the rest.
const FLAT_TIME: f64 = 0.7;
const FLAT: f64 = 0.9;

/// The kernel's default for `vm.max_map_count`.
const MAPPINGS: u64 = 65_530;
const TIME_LIMIT: Duration = Duration::from_secs(1800);

#[derive(Args)]
pub struct Options {
    /// Only the runs whose `DEVICE/OBJECTS` contains one of these
    filters: Vec<String>,
    /// How often to measure each native row
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Leave out the rows that need a guest
    #[arg(short, long)]
    native: bool,
}

struct Run {
    device: &'static str,
    objects: &'static str,
    counts: [usize; 2],
}

/// What one phase cost for each object.
#[derive(Deserialize)]
struct Cost {
    phase: String,
    micros: f64,
    user_micros: f64,
    kernel_micros: f64,
    bytes: f64,
    descriptors: f64,
    mappings: f64,
}

/// Says whether every row is flat.
pub fn run(options: &Options, folders: &Folders) -> Result<bool> {
    let (sh, bench, work) = (Shell::new()?, control::build()?, folders.results().join("scale"));
    sh.remove_path(&work)?;
    sh.create_dir(&work)?;
    let limit = sh.read_file("/proc/sys/vm/max_map_count")?.trim().parse::<u64>()?;
    if limit > MAPPINGS {
        println!("This machine allows {limit} mappings; see that the rows stay under {MAPPINGS}.");
    }
    let mut rows = Vec::new();
    for run @ Run { device, objects, counts } in &runs(&NATIVE, &options.filters) {
        println!("Measuring {device}/{objects}");
        let mut outputs = [String::new(), String::new()];
        for _ in 0..options.rounds {
            for (output, count) in outputs.iter_mut().zip(counts.map(|count| count.to_string())) {
                *output += &cmd!(sh, "{bench} scale {device} {objects} {count}").read()?;
            }
        }
        rows.extend(run.compare(&outputs)?);
    }
    if !options.native {
        rows.extend(in_guest(&runs(&IN_GUEST, &options.filters), &bench, &work)?);
    }
    ensure!(!rows.is_empty(), "no run matches any of {:?}", options.filters);
    let report = Report(rows);
    report.publish(&folders.results(), "scale")?;
    Ok(report.meets_targets())
}

fn runs(devices: &[&'static str], filters: &[String]) -> Vec<Run> {
    let mut runs = Vec::new();
    for &device in devices {
        for (objects, counts, not_on) in OBJECTS {
            let name = format!("{device}/{objects}");
            let is_wanted = filters.is_empty() || filters.iter().any(|part| name.contains(part));
            if is_wanted && !not_on.contains(&device) {
                runs.push(Run { device, objects, counts });
            }
        }
    }
    runs
}

fn in_guest(runs: &[Run], bench: &Path, work: &Path) -> Result<Vec<Row>> {
    if runs.is_empty() {
        return Ok(Vec::new());
    }
    let log = |run: &Run, count| work.join(format!("{}-{}-{count}.json", run.device, run.objects));
    let mut script = Script::default();
    script.code(r#"set -e; into() { log=$1; shift; "$@" > "$log"; }"#);
    for run @ Run { device, objects, counts } in runs {
        script.code(&format!("echo Measuring {device}/{objects}"));
        for &count in counts {
            let (log, count) = (log(run, count), count.to_string());
            let arguments = ["scale", device, objects, &count].map(Path::new);
            script.line("into", [&log, bench].into_iter().chain(arguments));
        }
    }
    let command = ["sh".as_ref(), "-c".as_ref(), OsStr::from_bytes(script.as_bytes())];
    let end = Guest::new(Kernel::V6_12).time_limit(TIME_LIMIT).share(work).run(command)?.end;
    ensure!(end == End::Exited(0), "{end}");
    let mut rows = Vec::new();
    for run in runs {
        let [few, many] = run.counts.map(|count| fs::read_to_string(log(run, count)));
        rows.extend(run.compare(&[few?, many?])?);
    }
    Ok(rows)
}

impl Run {
    /// Sets the larger count against the smaller. Each output has the phases of all its rounds.
    fn compare(&self, outputs: &[String; 2]) -> Result<Vec<Row>> {
        let parse = |output: &String| {
            let costs = serde_json::Deserializer::from_str(output).into_iter::<Cost>();
            costs.collect::<Result<Vec<_>, _>>().context("cannot read the bench's output")
        };
        let costs = [parse(&outputs[0])?, parse(&outputs[1])?];
        let mut rows = Vec::new();
        for Cost { phase, .. } in &costs[0] {
            let of = |figure: fn(&Cost) -> f64| {
                costs.each_ref().map(|costs| {
                    let rounds = costs.iter().filter(|cost| cost.phase == *phase);
                    median(&rounds.map(figure).collect::<Vec<_>>())
                })
            };
            let name = |what| format!("{}/{}/{phase}/{what}", self.device, self.objects);
            let among = format!("each of {}", self.counts[0]);

            let [few, many] = of(|cost| cost.micros);
            let (user, kernel) = (of(|cost| cost.user_micros), of(|cost| cost.kernel_micros));
            let split = format!(
                "{among}; CPU from {:.1} to {:.1} in user space, {:.1} to {:.1} in the kernel",
                user[0], user[1], kernel[0], kernel[1]
            );
            rows.push(
                Row::cost(name("time"), many, (&split, few), "us").with_target(Some(FLAT_TIME)),
            );
            if phase == "close" {
                break;
            }
            for (what, unit, [few, many]) in [
                ("memory", "bytes", of(|cost| cost.bytes)),
                ("descriptors", "per 1000", of(|cost| cost.descriptors * 1000.0)),
                ("mappings", "per 1000", of(|cost| cost.mappings * 1000.0)),
            ] {
                let row = Row::cost(name(what), many, (&among, few), unit);
                rows.push(row.with_ratio(ratio_of_amounts(few, many)).with_target(Some(FLAT)));
            }
        }
        Ok(rows)
    }
}

/// Amounts are often zero, or rounded off: `shm0` takes a descriptor for each 512 queue pairs, and
/// the warm-up has taken the first. So both count as at least two.
fn ratio_of_amounts(few: f64, many: f64) -> f64 {
    few.max(2.0) / many.max(2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_in_any_figure_misses_the_target() {
        let output = |micros: f64, mappings: f64| {
            let line = |phase| {
                let cost = serde_json::json!({"phase": phase, "micros": micros, "user_micros": 0,
                    "kernel_micros": 0, "bytes": 64, "descriptors": 0, "mappings": mappings});
                cost.to_string()
            };
            ["register", "close", "register", "close"].map(line).concat()
        };
        let run = Run { device: "shm0", objects: "region", counts: REGISTRATIONS };
        let report = |many| Report(run.compare(&[output(2.0, 0.5), many]).unwrap());
        assert_eq!(report(output(2.0, 0.5)).0.len(), 5);
        assert!(report(output(2.0, 0.5)).meets_targets());
        assert!(!report(output(4.0, 0.5)).meets_targets());
        assert!(!report(output(2.0, 1.0)).meets_targets());
    }
}
