//! Builds the device suite on the host and runs it in a guest.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::counts::Counts;
use crate::capi;
use crate::cargo::{self, Harness};
use crate::guest::{End, Guest, Kernel, Script};

/// Runs one test program in its folder. A failure is remembered, and the next program still runs.
const RUN_FUNCTION: &str = r#"status=0
run() {
    cd "$1" && shift && echo "Running $1" && "$@" || { echo "FAILED with status $?"; status=1; }
}"#;

/// The test programs of the package `rdma-verbs-tests`.
pub struct DeviceSuite(Vec<Harness>);

impl DeviceSuite {
    /// Builds the suite and the programs that it starts, optimised, since emulation is slow.
    pub fn build() -> Result<Self> {
        let mut build = cargo::device_suite("--lib --bins --examples --test *");
        let mut harnesses = cargo::list_harnesses(&mut build)?;
        harnesses.retain(|harness| harness.folder.ends_with("tests"));
        capi::link()?;
        Ok(Self(harnesses))
    }

    /// Runs every test program with `arguments` on this machine, even after one has failed.
    pub fn run_here(&self, arguments: &[OsString], counts: &mut Counts) -> Result<()> {
        let mut output = Vec::new();
        let run = |harness: &Harness| {
            println!("Running {}", harness.executable.display());
            let mut program = Command::new(&harness.executable);
            program.current_dir(&harness.folder).args(arguments).stdin(Stdio::null());
            cargo::run_and_record(&mut program, &mut output)
        };
        let outcomes: Vec<_> = self.0.iter().map(run).collect();
        *counts = Counts::from_output(&output);
        outcomes.into_iter().collect()
    }

    /// Runs every test program with `arguments`, in one boot.
    pub fn run(
        &self,
        guest: Guest,
        kernel: Kernel,
        with_shm: bool,
        arguments: &[OsString],
        counts: &mut Counts,
    ) -> Result<()> {
        let mut script = Script::default();
        script.code(RUN_FUNCTION);
        for harness in &self.0 {
            let mut words = vec![harness.folder.as_os_str(), harness.executable.as_os_str()];
            // It needs no device, so the host has run it.
            if is_named(harness, "system") {
                continue;
            }
            // C programs are slow to emulate, and the host has run them on shm0.
            if is_named(harness, "capi") && !matches!(kernel, Kernel::V6_12) {
                continue;
            }
            if is_named(harness, "capi") || !with_shm {
                words.extend(["--skip", "shm/"].map(OsStr::new));
            }
            script.line("run", words.into_iter().chain(arguments.iter().map(OsStr::new)));
        }
        run_script(guest, script, counts)?;
        ensure!(counts.passed > 0 || !arguments.is_empty(), "no test ran");
        Ok(())
    }

    /// Runs the conformance suite's kernel cases through each library, once for each list of arguments.
    pub fn run_through(
        &self,
        guest: Guest,
        libraries: &[PathBuf],
        runs: &[Vec<OsString>],
        counts: &mut Counts,
    ) -> Result<()> {
        let harness = self.0.iter().find(|harness| is_named(harness, "conformance"));
        let harness = harness.context("cargo built no conformance suite")?;
        let mut script = Script::default();
        script.code(RUN_FUNCTION);
        for library in libraries {
            script.line(
                "export",
                [OsString::from_iter(["RDMA_VERBS_LIBIBVERBS=".as_ref(), library.as_os_str()])],
            );
            script.code(r#"echo "Through $RDMA_VERBS_LIBIBVERBS""#);
            for arguments in runs {
                let program = [harness.folder.as_os_str(), harness.executable.as_os_str()];
                let skips = ["--skip", "shm/", "--skip", "roce/"].map(OsStr::new);
                script.line(
                    "run",
                    program.into_iter().chain(skips).chain(arguments.iter().map(OsStr::new)),
                );
            }
        }
        run_script(guest.env("RDMA_VERBS_PROVIDER", "system"), script, counts)?;
        ensure!(counts.passed > 0, "no test ran");
        Ok(())
    }
}

fn is_named(harness: &Harness, target: &str) -> bool {
    let name = harness.executable.file_name().unwrap_or_default();
    name.as_bytes().starts_with(format!("{target}-").as_bytes())
}

fn run_script(guest: Guest, mut script: Script, counts: &mut Counts) -> Result<()> {
    script.code("exit $status");

    let guest = guest.env("RDMA_VERBS_TEST_REQUIRE", "rxe,siw,shm");
    let script = OsStr::from_bytes(script.as_bytes());
    let outcome = guest.run([OsStr::new("sh"), OsStr::new("-c"), script])?;
    *counts = Counts::from_output(&outcome.stdout);
    ensure!(outcome.end == End::Exited(0), "{}", outcome.end);
    Ok(())
}
