//! `cargo xtask fuzz`: libFuzzer on each parser in turn.

use std::env::consts::ARCH;

use anyhow::{Result, ensure};
use clap::Args;
use xshell::{Shell, cmd};

use crate::cargo::{self, Folders};

const INSTRUMENTATION: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares --cfg fuzzing -Cdebug-assertions";

#[derive(Args)]
pub struct Options {
    /// Names of files in fuzz/src/parsers, without `.rs`; all of them by default
    parsers: Vec<String>,
    /// How long to fuzz each
    #[arg(short = 't', long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let (sh, folders) = (Shell::new()?, Folders::find()?);
    let files = sh.read_dir(folders.workspace_root.join("fuzz/src/parsers"))?;
    let stems = files.iter().filter_map(|file| file.file_stem()?.to_str());
    let known: Vec<_> = stems.filter(|stem| *stem != "mod").map(String::from).collect();
    let parsers = if options.parsers.is_empty() { &known } else { &options.parsers };
    for name in parsers {
        ensure!(
            known.contains(name),
            "no parser is named {name:?}; there are {}",
            known.join(", ")
        );
    }

    let (work, target) =
        (folders.target_directory.join("fuzz"), format!("{ARCH}-unknown-linux-gnu"));
    // With a target named, build scripts are not instrumented.
    let mut build = cargo::command("build --package rdma-verbs-fuzz --bin fuzzer --target");
    build.arg(&target).env("CARGO_TARGET_DIR", &work).env("RUSTFLAGS", INSTRUMENTATION);
    cargo::run(build.env("CARGO_PROFILE_DEV_DEBUG", "0").env("CARGO_INCREMENTAL", "0"))?;

    let (fuzzer, seconds) = (work.join(target).join("debug/fuzzer"), options.seconds.to_string());
    let mut failed = Vec::new();
    for name in parsers {
        let (corpus, findings) = (sh.create_dir(work.join("corpus").join(name))?, work.join(name));
        let fuzz = cmd!(sh, "{fuzzer} -max_total_time={seconds} -timeout=30 -max_len=4200");
        // Most of a message is out of reach until the inputs are as long.
        let fuzz =
            fuzz.args(["-len_control=0", &format!("-artifact_prefix={}-", findings.display())]);
        if fuzz.arg(corpus).env("RDMA_VERBS_FUZZ", name).run().is_err() {
            failed.push(name.as_str());
        }
    }
    ensure!(failed.is_empty(), "{} failed; the inputs are in {work:?}", failed.join(", "));
    Ok(())
}
