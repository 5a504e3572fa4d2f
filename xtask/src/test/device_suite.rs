//! Builds the device suite on the host and runs it in a guest.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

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
        // One command, as a second would choose other features and compile the library again.
        let mut build = cargo::command("build --release --lib --bins --examples --test *");
        for package in ["tests", "tools", "examples", "c"] {
            build.args(["--package", &format!("rdma-verbs-{package}")]);
        }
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
        arguments: &[OsString],
        counts: &mut Counts,
    ) -> Result<()> {
        let mut script = Script::default();
        script.code(RUN_FUNCTION);
        for harness in &self.0 {
            let mut words = vec![harness.folder.as_os_str(), harness.executable.as_os_str()];
            // C programs are slow to emulate, and the host has run them on shm0.
            if harness
                .executable
                .file_name()
                .is_some_and(|name| name.as_bytes().starts_with(b"capi-"))
            {
                if !matches!(kernel, Kernel::V6_12) {
                    continue;
                }
                words.extend(["--skip", "shm/"].map(OsStr::new));
            }
            script.line("run", words.into_iter().chain(arguments.iter().map(OsStr::new)));
        }
        script.code("exit $status");

        let guest = guest.env("RDMA_VERBS_TEST_REQUIRE", "rxe,siw,shm");
        let script = OsStr::from_bytes(script.as_bytes());
        let outcome = guest.run([OsStr::new("sh"), OsStr::new("-c"), script])?;
        *counts = Counts::from_output(&outcome.stdout);
        ensure!(outcome.end == End::Exited(0), "{}", outcome.end);
        ensure!(counts.passed > 0 || !arguments.is_empty(), "no test ran");
        Ok(())
    }
}
