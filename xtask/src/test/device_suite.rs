//! Builds the device suite on the host and runs it in a guest.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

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
        let programs = "build --release --workspace --exclude xtask --lib --bins --examples";
        cargo::run(&mut cargo::command(programs))?;
        capi::link()?;
        let tests = "test --release --package rdma-verbs-tests";
        cargo::build_harnesses(&mut cargo::command(tests)).map(Self)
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
