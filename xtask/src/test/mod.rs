//! `cargo xtask test`: lints, host tests, and the device suite on each kernel.

mod counts;
mod device_suite;
mod report;
mod system;

use std::ffi::OsString;
use std::process::ExitCode;
use std::{env, panic, thread};

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};

use self::counts::Counts;
use self::device_suite::DeviceSuite;
use self::report::Report;
use crate::guest::{self, Guest, Kernel};
use crate::{TimeLimit, apt, cargo, package};

/// The peers and headers that tests and benches compare against.
pub const PACKAGES: &[&str] = &[
    "gcc",
    "gcc-aarch64-linux-gnu",
    "git",
    "ibverbs-providers",
    "ibverbs-utils",
    "libc6-dev-arm64-cross",
    "libfabric-bin",
    "libibverbs-dev",
    "librdmacm-dev",
    "linux-libc-dev",
    "perftest",
    "pkgconf",
    "python3-pyverbs",
    "rdmacm-utils",
    "tshark",
];

#[derive(Args)]
pub struct Options {
    /// Run the device suite alone, without the lints and the host tests
    #[arg(short, long)]
    guest_only: bool,
    /// Run only the whole conformance suite through rdma-core 44 and 65, on Linux 6.12
    #[arg(long, conflicts_with_all = ["guest_only", "kernel"])]
    system: bool,
    /// The Linux series to run the device suite on
    #[arg(short, long, default_values_t = Kernel::value_variants().to_vec())]
    kernel: Vec<Kernel>,
    #[command(flatten)]
    time_limit: TimeLimit,
    /// Arguments for every test program, such as a name filter
    #[arg(last = true)]
    test_arguments: Vec<OsString>,
}

/// Runs every stage that can run, whatever the earlier ones found, and prints the summary.
pub fn run(options: &Options) -> ExitCode {
    let mut report = Report::default();
    if let Err(reason) = apt::install(PACKAGES) {
        report.leave_out("package installation", reason);
    }

    // Preparing kernels is mostly downloading and unpacking, so it goes on while cargo compiles.
    let installed = guest::install();
    let prepare = |kernel: Kernel| match &installed {
        Ok(()) => kernel.prepare().map(drop),
        Err(reason) => Err(anyhow!("{reason:#}")),
    };
    let kernels = if options.system { &[Kernel::V6_12] } else { &options.kernel[..] };
    let guest_only = options.guest_only || options.system;
    thread::scope(|scope| {
        let start = |&kernel| (kernel, scope.spawn(move || prepare(kernel)));
        let preparations: Vec<_> = kernels.iter().map(start).collect();
        // First, as the host tests need its C libraries too.
        let suite = report.run("device suite build", |_| DeviceSuite::build());
        if !guest_only {
            run_on_host(&mut report, suite.as_ref(), &options.test_arguments);
        }
        for (kernel, preparation) in preparations {
            let prepared = preparation.join().unwrap_or_else(|p| panic::resume_unwind(p));
            let name = format!("device suite on Linux {kernel}");
            match (prepared, &suite) {
                (Err(reason), _) => report.leave_out(&name, reason),
                (_, None) => report.leave_out(&name, anyhow!("the suite did not build")),
                (Ok(()), Some(suite)) => {
                    let guest = || Guest::new(kernel).time_limit(options.time_limit.duration());
                    let arguments = &options.test_arguments;
                    if options.system {
                        through_system(
                            &mut report,
                            suite,
                            guest(),
                            std::slice::from_ref(arguments),
                        );
                        continue;
                    }
                    report.run(&name, |counts| {
                        suite.run(guest(), kernel, guest_only, arguments, counts)
                    });
                    if matches!(kernel, Kernel::V6_12) && arguments.is_empty() {
                        through_system(&mut report, suite, guest(), &system::sample());
                    }
                }
            }
        }
    });

    println!("{report}");
    let in_ci = env::var_os("CI").is_some_and(|value| value == "true");
    if report.succeeded(in_ci || guest_only) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn through_system(report: &mut Report, suite: &DeviceSuite, guest: Guest, runs: &[Vec<OsString>]) {
    let name = "conformance through libibverbs";
    match system::libraries() {
        Ok(libraries) => {
            report.run(name, |counts| suite.run_through(guest, &libraries, runs, counts));
        }
        Err(reason) => report.leave_out(name, reason),
    }
}

fn run_on_host(report: &mut Report, suite: Option<&DeviceSuite>, test_arguments: &[OsString]) {
    let clippy = "clippy --workspace --all-targets --all-features -- -D warnings";
    for (name, arguments) in [("format", "fmt --all --check"), ("clippy", clippy)] {
        report.run(name, |_| cargo::run(&mut cargo::command(arguments)));
    }
    report.run("documentation", |_| {
        cargo::run(cargo::command("doc --workspace --no-deps").env("RUSTDOCFLAGS", "-D warnings"))
    });
    report.run("unit and doc tests", |counts| host_tests(test_arguments, counts));
    if let Some(suite) = suite {
        report.run("device suite on the host", |counts| suite.run_here(test_arguments, counts));
    }
    if test_arguments.is_empty() {
        report.run("packages", |_| package::run(&package::Options::default()));
    }
}

fn host_tests(arguments: &[OsString], counts: &mut Counts) -> Result<()> {
    let mut command = cargo::command("test --workspace --all-features --no-fail-fast");
    command.args(["--exclude", "rdma-verbs-tests", "--"]);
    let mut output = Vec::new();
    let result = cargo::run_and_record(command.args(arguments), &mut output);
    *counts = Counts::from_output(&output);
    result
}
