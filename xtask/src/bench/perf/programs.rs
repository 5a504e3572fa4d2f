//! Runs one program on one work, and gives the mean nanoseconds of a message.

use std::path::{Path, PathBuf};
use std::{array, fmt};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use xshell::{Cmd, Shell, cmd};

use super::loss::Loss;
use super::ucx::{Contender, Ucx};
use super::work::Work;

pub const OURS: Program = Program::Ours("");
pub const POST_LIST: Program = Program::Ours("-l 32");

/// The device under test.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Shm,
    Roce,
}

impl Medium {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Roce => "roce",
        }
    }

    fn device(self) -> &'static str {
        match self {
            Self::Shm => "shm0",
            Self::Roce => "roce_lo",
        }
    }

    /// About how long each run is timed for.
    fn seconds(self) -> f64 {
        match self {
            Self::Shm => 0.05,
            Self::Roce => 0.3,
        }
    }

    /// How many iterations take roughly that long, for the programs that cannot stop by the clock.
    fn count(self, work: Work) -> u64 {
        let size = work.size as f64;
        let nanos = match (self, work.is_latency()) {
            (Self::Shm, true) => 400.0 + size / 4.0,
            (Self::Shm, false) => 50.0 + size / 12.0,
            (Self::Roce, true) => 10_000.0 + size,
            (Self::Roce, false) => 4000.0 + size / 3.0,
        };
        (self.seconds() * 1e9 / nanos) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Program {
    /// `verbs perf` with these flags.
    Ours(&'static str),
    /// `verbs perf` on a link that loses packets.
    Lossy(Loss),
    Ucx(Contender),
    Udp,
    Floor,
    Memcpy,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ours(flags) => f.write_str(format!("verbs perf {flags}").trim_end()),
            Self::Lossy(loss) => write!(f, "verbs perf with {loss:?} loss"),
            Self::Ucx(contender) => contender.fmt(f),
            Self::Udp => f.write_str("bare UDP"),
            Self::Floor => f.write_str("one cache line"),
            Self::Memcpy => f.write_str("memcpy"),
        }
    }
}

pub struct Programs {
    pub medium: Medium,
    verbs: PathBuf,
    limits: PathBuf,
    ucx: Ucx,
    /// The client's and the server's: the first two allowed, which `--loopback` takes too.
    cores: [String; 2],
}

impl Programs {
    pub fn prepare(medium: Medium, verbs: &Path) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let mut cores = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true));
        let [near, far] = array::from_fn(|_| cores.next().map(|core| core.to_string()));
        let cores = near.zip(far).context("this needs two cores")?.into();

        let limits = crate::bench::build("limits")?;
        Ok(Self { medium, verbs: verbs.to_owned(), limits, ucx: Ucx::install()?, cores })
    }

    pub fn time(&self, work: Work, program: Program) -> Result<f64> {
        let Self { limits, cores: [near, far], .. } = self;
        let (sh, size) = (Shell::new()?, work.size.to_string());
        let count = self.medium.count(work);
        let nanos = match program {
            Program::Ours(flags) => self.time_ours(sh.cmd(&self.verbs), work, flags),
            Program::Lossy(loss) => self.time_ours(loss.command(&sh)?.arg(&self.verbs), work, ""),
            Program::Udp => {
                let (count, [_, measure]) = (count.to_string(), work.words());
                Ok(cmd!(sh, "{limits} udp-{measure} {count} {near} {far} {size}")
                    .read()?
                    .parse()?)
            }
            Program::Ucx(contender) => self.ucx.time(contender, work.size, count, &self.cores),
            Program::Floor => Ok(cmd!(sh, "{limits} floor 50000 {near} {far}").read()?.parse()?),
            Program::Memcpy => {
                let count = count.to_string();
                Ok(cmd!(sh, "{limits} memcpy {count} {near} {size}").read()?.parse()?)
            }
        };
        nanos.with_context(|| format!("{program} failed at {} of {size} B", work.words().join(" ")))
    }

    fn time_ours(&self, verbs: Cmd<'_>, work: Work, flags: &str) -> Result<f64> {
        let flags = format!("-d {} {flags}", self.medium.device());
        let output = verbs.args(perf_arguments(work, self.medium.seconds(), &flags)).read()?;
        nanos_of(&serde_json::from_str(&output)?)
    }
}

/// The arguments that have `verbs` time a work.
pub fn perf_arguments(work: Work, seconds: f64, flags: &str) -> Vec<String> {
    let (test, size) = (work.words().join(" "), work.size);
    let line = format!("perf {test} --loopback --json -s {size} -D {seconds} {flags}");
    line.split_whitespace().map(String::from).collect()
}

/// The nanoseconds of a message, from what it then prints.
pub fn nanos_of(rows: &serde_json::Value) -> Result<f64> {
    let rate = rows[0]["messages_per_s"].as_f64();
    let nanos = rows[0]["latency_ns_mean"].as_f64().or(rate.map(|rate| 1e9 / rate));
    nanos.context("it printed no result")
}
