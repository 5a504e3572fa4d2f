//! `cargo xtask soak`: the long runs of the random walk in `tests/soak`.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use crate::cargo;
use crate::guest::{End, Guest, Kernel};

/// What a walk may take beyond its time: to reach every verb, to end, and to report a hang.
const GRACE: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Target {
    /// 100 million operations
    Shm,
    /// 10 million operations, in a network namespace, which needs root
    Roce,
    /// Ten minutes in the guest
    Rxe,
    /// Ten minutes in the guest, beside rxe
    Siw,
    /// One minute in the guest, on rxe and siw through libibverbs
    System,
}

#[derive(Args)]
pub struct Options {
    /// What to walk on; all of them by default
    targets: Vec<Target>,
    /// The seed; by default a new one, which is printed
    #[arg(short, long)]
    seed: Option<u64>,
    /// Go on for this many operations instead, on shm and roce
    #[arg(short = 'n', long)]
    operations: Option<u64>,
    /// Go on for this long instead, in the guest
    #[arg(short = 't', long)]
    seconds: Option<u64>,
    /// The Linux series to boot
    #[arg(short, long, default_value_t = Kernel::V6_12)]
    kernel: Kernel,
}

/// A case that lacks its device or root then fails, and says why.
const ARGUMENTS: [&str; 3] = ["--nocapture", "--include-ignored", "--test-threads=2"];

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut build = cargo::device_suite("--test soak");
    let program =
        cargo::list_harnesses(&mut build)?.pop().context("cargo built no walk")?.executable;
    let now = SystemTime::UNIX_EPOCH.elapsed()?;
    let walk = Walk { options, program: &program, seed: options.seed.unwrap_or(now.as_secs()) };
    let wants = |target| options.targets.is_empty() || options.targets.contains(&target);
    println!("seed {}", walk.seed);

    let mut passed = true;
    if wants(Target::Shm) {
        passed &= walk.on_host("shm/", 100_000_000)?;
    }
    if wants(Target::Roce) {
        passed &= walk.on_host("roce/", 10_000_000)?;
    }
    let filter: Option<&[&str]> = match (wants(Target::Rxe), wants(Target::Siw)) {
        (true, true) => Some(&["--skip", "shm/"]),
        (true, false) => Some(&["rxe/"]),
        (false, true) => Some(&["siw/"]),
        (false, false) => None,
    };
    if let Some(filter) = filter {
        passed &= walk.in_guest(Guest::new(options.kernel), filter, 600)?;
    }
    if wants(Target::System) {
        let guest = Guest::new(options.kernel).env("RDMA_VERBS_PROVIDER", "system");
        passed &= walk.in_guest(guest, &["--skip", "shm/"], 60)?;
    }
    println!("seed {}: {}", walk.seed, if passed { "passed" } else { "FAILED" });
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

struct Walk<'a> {
    options: &'a Options,
    program: &'a Path,
    seed: u64,
}

impl Walk<'_> {
    fn on_host(&self, filter: &str, operations: u64) -> Result<bool> {
        let operations = self.options.operations.unwrap_or(operations);
        let mut command = Command::new(self.program);
        command.env("RDMA_VERBS_SOAK_SEED", self.seed.to_string());
        command.env("RDMA_VERBS_SOAK_OPERATIONS", operations.to_string());
        Ok(command.args(ARGUMENTS).arg(filter).status()?.success())
    }

    fn in_guest(&self, guest: Guest, filter: &[&str], seconds: u64) -> Result<bool> {
        let seconds = self.options.seconds.unwrap_or(seconds);
        let guest = guest
            .env("RDMA_VERBS_SOAK_SEED", self.seed.to_string())
            .env("RDMA_VERBS_SOAK_SECONDS", seconds.to_string())
            .time_limit(Duration::from_secs(seconds).saturating_add(GRACE));
        let arguments = ARGUMENTS.iter().chain(filter).map(OsStr::new);
        let outcome = guest.run([self.program.as_os_str()].into_iter().chain(arguments))?;
        Ok(outcome.end == End::Exited(0))
    }
}
