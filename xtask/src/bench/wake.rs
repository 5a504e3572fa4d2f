//! The tokio interface beside a hand-written epoll loop: natively on `shm0`, and in a guest.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::Folders;
use super::median::{median, median_ratio};
use super::report::{Report, Row};

use crate::guest::{End, Guest, Kernel};

/// At most 1.25 times the loop's latency.
const TARGET: f64 = 0.8;
const PEER: &str = "epoll";
/// The guest's devices, by the addresses that pick them.
const IN_GUEST: [(&str, &str); 2] = [("rxe", "192.0.2.1"), ("siw", "198.51.100.1")];

#[derive(Args)]
pub struct Options {
    /// How often to measure each row
    #[arg(short, long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Leave out the rows that need a guest
    #[arg(short, long)]
    native: bool,
}

/// Says whether every row meets its target.
pub fn run(options: &Options, folders: &Folders) -> Result<bool> {
    let bench = super::build("wake")?;
    let rounds = options.rounds.to_string();

    let mut native = Command::new(&bench);
    let output = native.args(["127.0.0.1", &rounds, "5000"]).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the bench failed");
    let mut rows = compare("shm", &output.stdout)?;
    for (provider, address) in IN_GUEST.into_iter().filter(|_| !options.native) {
        let command = [bench.as_os_str(), address.as_ref(), rounds.as_ref(), "200".as_ref()];
        let outcome = Guest::new(Kernel::V6_12).run(command)?;
        ensure!(outcome.end == End::Exited(0), "{}", outcome.end);
        rows.extend(compare(provider, &outcome.stdout)?);
    }
    let report = Report(rows);
    std::fs::create_dir_all(folders.results())?;
    report.publish(&folders.results(), "async")?;
    Ok(report.meets_targets())
}

fn compare(provider: &str, output: &[u8]) -> Result<Vec<Row>> {
    let mut micros = BTreeMap::<(usize, &str), Vec<f64>>::new();
    for line in str::from_utf8(output)?.lines() {
        let [size, style, nanos] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("the bench printed {line:?}");
        };
        micros.entry((size.parse()?, style)).or_default().push(nanos.parse::<f64>()? / 1000.0);
    }
    let row = |(&(size, style), ours): (&(usize, &str), &Vec<f64>)| {
        let peer = micros.get(&(size, PEER)).context("the bench's output is cut short")?;
        let name = format!("{provider}/{style}/{size}");
        let row = Row::cost(name, median(ours), ("an epoll loop", median(peer)), "us");
        Ok(row.with_ratio(median_ratio(ours, peer)).with_target(Some(TARGET)))
    };
    micros.iter().filter(|((_, style), _)| *style != PEER).map(row).collect()
}
