//! Development commands, run as `cargo xtask`.

mod apt;
mod bench;
mod capi;
mod cargo;
mod conda;
mod cross;
mod fuzz;
mod guest;
mod package;
mod process;
mod sanitize;
mod soak;
mod test;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser};

use crate::guest::{End, Guest, Kernel};

/// The statuses that `timeout` uses for its limit and for its own failure.
const TIMED_OUT: u8 = 124;
const RUNNER_FAILED: u8 = 125;

/// Development commands of rdma-verbs
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure against a peer, print tables, and write them to target/bench
    #[command(subcommand)]
    Bench(bench::Suite),
    /// Build libibverbs.so.1 and librdmacm.so.1, and print their folder
    Capi,
    /// Build for another target, with the oldest Rust that is supported
    #[command(subcommand)]
    Cross(cross::Target),
    /// Run libFuzzer on the parsers
    Fuzz(fuzz::Options),
    /// Run a command on real rxe and siw, in a QEMU guest that sees this machine's files
    Guest(GuestOptions),
    /// Package the published crates, and build and run them as a user would
    Package(package::Options),
    /// Run the host's suites under AddressSanitizer or ThreadSanitizer
    Sanitize(sanitize::Options),
    /// Walk at random over every verb, while processes are killed and links go down
    Soak(soak::Options),
    /// Run the lints, the host tests, and the device suite in a guest for each kernel
    Test(test::Options),
}

#[derive(Args)]
struct GuestOptions {
    /// The Linux series to boot
    #[arg(short, long, default_value_t = Kernel::V6_12)]
    kernel: Kernel,
    #[command(flatten)]
    time_limit: TimeLimit,
    /// Keep the writes under this folder; all others are thrown away
    #[arg(short, long, value_name = "DIR")]
    output: Vec<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
struct TimeLimit {
    /// Stop what runs in the guest after this long
    #[arg(short = 't', long = "time-limit", value_parser = clap::value_parser!(u64).range(1..),
          default_value_t = guest::DEFAULT_TIME_LIMIT.as_secs())]
    seconds: u64,
}

impl TimeLimit {
    fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Bench(suite) => bench::run(&suite),
        Task::Capi => capi::build().map(|folder| {
            println!("{}", folder.display());
            ExitCode::SUCCESS
        }),
        Task::Cross(target) => cross::run(&target).map(|()| ExitCode::SUCCESS),
        Task::Fuzz(options) => fuzz::run(&options).map(|()| ExitCode::SUCCESS),
        Task::Guest(options) => run_guest(options),
        Task::Package(options) => package::run(&options).map(|()| ExitCode::SUCCESS),
        Task::Sanitize(options) => sanitize::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Test(options) => Ok(test::run(&options)),
    };
    result.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        RUNNER_FAILED.into()
    })
}

fn run_guest(options: GuestOptions) -> Result<ExitCode> {
    let guest = Guest::new(options.kernel).time_limit(options.time_limit.duration());
    let guest = options.output.into_iter().fold(guest, Guest::share);
    Ok(ExitCode::from(match guest.run(options.command)?.end {
        End::Exited(status) => status,
        End::TimedOut(_) => TIMED_OUT,
        End::Crashed => RUNNER_FAILED,
    }))
}
