//! Runs one program on one work, and gives the mean nanoseconds of a message.

use std::path::{Path, PathBuf};
use std::{array, fmt};

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use xshell::{Shell, cmd};

use super::plan::Work;
use super::ucx::{Contender, Ucx};
use crate::cargo;

/// About how long each run is timed for.
const SECONDS: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Program {
    /// `verbs perf` with these flags.
    Ours(&'static str),
    Ucx(Contender),
    Floor,
    Memcpy,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ours(flags) => f.write_str(format!("verbs perf {flags}").trim_end()),
            Self::Ucx(contender) => contender.fmt(f),
            Self::Floor => f.write_str("one cache line"),
            Self::Memcpy => f.write_str("memcpy"),
        }
    }
}

pub struct Programs {
    verbs: PathBuf,
    limits: PathBuf,
    ucx: Ucx,
    /// The client's and the server's: the first two allowed, which `--loopback` takes too.
    cores: [String; 2],
}

impl Programs {
    pub fn prepare(verbs: &Path) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let mut cores = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true));
        let [near, far] = array::from_fn(|_| cores.next().map(|core| core.to_string()));
        let cores = near.zip(far).context("this needs two cores")?.into();

        let build = "bench --package rdma-verbs-benches --bench limits";
        let limits = cargo::build_harnesses(&mut cargo::command(build))?.pop();
        let limits = limits.context("cargo built no bench")?.executable;
        Ok(Self { verbs: verbs.to_owned(), limits, ucx: Ucx::install()?, cores })
    }

    pub fn time(&self, work: Work, program: Program) -> Result<f64> {
        let Self { limits, cores: [near, far], .. } = self;
        let (sh, size) = (Shell::new()?, work.size.to_string());
        let count = count(work);
        let nanos = match program {
            Program::Ours(flags) => self.time_ours(work, flags),
            Program::Ucx(contender) => self.ucx.time(contender, work.size, count, &self.cores),
            Program::Floor => Ok(cmd!(sh, "{limits} floor 50000 {near} {far}").read()?.parse()?),
            Program::Memcpy => {
                let count = count.to_string();
                Ok(cmd!(sh, "{limits} memcpy {count} {near} {size}").read()?.parse()?)
            }
        };
        nanos.with_context(|| format!("{program} failed at {} of {size} B", work.words().join(" ")))
    }

    fn time_ours(&self, work: Work, flags: &str) -> Result<f64> {
        let (sh, verbs, test) = (Shell::new()?, &self.verbs, work.words());
        let (size, seconds) = (work.size.to_string(), SECONDS.to_string());
        let perf =
            cmd!(sh, "{verbs} perf {test...} -d shm0 --loopback --json -s {size} -D {seconds}");
        let rows: serde_json::Value =
            serde_json::from_str(&perf.args(flags.split_whitespace()).read()?)?;
        let rate = rows[0]["messages_per_s"].as_f64();
        let nanos = rows[0]["latency_ns_mean"].as_f64().or(rate.map(|rate| 1e9 / rate));
        nanos.context("it printed no result")
    }
}

/// How many iterations take roughly [`SECONDS`], for the programs that cannot stop by the clock.
fn count(work: Work) -> u64 {
    let nanos = match work.is_latency() {
        true => 400.0 + work.size as f64 / 4.0,
        false => 50.0 + work.size as f64 / 12.0,
    };
    (SECONDS * 1e9 / nanos) as u64
}
