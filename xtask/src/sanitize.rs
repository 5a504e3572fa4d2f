//! `cargo xtask sanitize`: the host's suites under a sanitizer, with the standard library rebuilt.

use std::env::consts::ARCH;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use xshell::{Shell, cmd};

use crate::cargo::{self, Folders};
use crate::conda;

/// The test programs that run the library in their own processes.
const PROGRAMS: [&str; 5] = ["conformance", "shm", "roce", "allocation", "system"];

#[derive(Clone, Copy, ValueEnum)]
enum Sanitizer {
    Address,
    Thread,
}

#[derive(Args)]
pub struct Options {
    sanitizer: Sanitizer,
    /// Arguments for every test program, such as a filter
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (name, variable, settings) = match options.sanitizer {
        Sanitizer::Address => ("address", "ASAN_OPTIONS", "allocator_may_return_null=1"),
        // Cases fork beside the library's threads, and the child starts its own.
        Sanitizer::Thread => (
            "thread",
            "TSAN_OPTIONS",
            concat!(
                "allocator_may_return_null=1:die_after_fork=0:suppressions='",
                env!("CARGO_MANIFEST_DIR"),
                "/src/sanitize.supp'"
            ),
        ),
    };
    let sh = Shell::new()?;
    let version = cmd!(sh, "rustc --version").read()?;
    let version = version.split(' ').nth(1).context("rustc names no version")?;
    let library = "lib/rustlib/src/rust/library";
    let sources = conda::install("rust-src", version, library)?.join(library);

    let mut test = cargo::command("test -Zbuild-std --no-fail-fast --package rdma-verbs-tests");
    test.args(PROGRAMS.iter().flat_map(|program| ["--test", program]))
        .args(["--target", &format!("{ARCH}-unknown-linux-gnu")])
        .env("CARGO_TARGET_DIR", Folders::find()?.target_directory.join("sanitize").join(name))
        .env("CARGO_PROFILE_DEV_DEBUG", "line-tables-only")
        .env("CARGO_INCREMENTAL", "0")
        // A stable compiler has the sanitizers, and these are its sources.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", sources)
        .env("RUSTFLAGS", format!("-Zsanitizer={name}"))
        .env(variable, settings)
        .env("RDMA_VERBS_TEST_SANITIZER", name)
        .arg("--");
    let status = test.args(&options.arguments).status().context("cannot start cargo")?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
