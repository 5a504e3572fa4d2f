//! rdma-core's own test suite, from Debian's python3-pyverbs.

use crate::libraries::Stage;
use anyhow::{Result, ensure};
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::programs::{Table, run, system};
use rdma_verbs_tests::{Suite, cases};
use std::fs;
use std::process::Stdio;

const SOURCE: &str = "/usr/share/doc/rdma-core/tests";
const FOR_OTHER_HARDWARE: [&str; 3] = ["test_cuda", "test_efa", "test_mlx5"];

/// The tests that pass with rdma-core 44 itself, on the rxe of Linux 6.12.
const PASSES_ON_RXE: &str = include_str!("passes_on_rxe.txt");

pub fn add(suite: &mut Suite) {
    cases!(suite: passes_what_rdma_core_passes.only(Provider::Rxe), none_fails.only(Provider::Shm));
}

/// Runs the tests with these names, or else all. It gives how many passed and were skipped.
fn run_suite(device: &Device, names: &str) -> Result<(usize, usize)> {
    let stage = Stage::slow(device)?;
    let tests = stage.path().join("tests");
    fs::create_dir(&tests)?;
    for entry in fs::read_dir(SOURCE)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if !FOR_OTHER_HARDWARE.iter().any(|prefix| name.starts_with(prefix)) {
            fs::copy(format!("{SOURCE}/{name}"), tests.join(name))?;
        }
    }
    let mut unpack = system("gunzip --recursive");
    unpack.arg(tests);
    run(unpack)?.succeeded()?;

    // Without a GID, each test asks for every slot of the table.
    let (name, gid) = (device.name(), Table::new(device)?.gid_index()?);
    let line = format!("/usr/bin/python3 -B tests/run_tests.py --dev {name} --gid {gid} {names}");
    let python =
        stage.command(&line).env_remove("RDMA_VERBS_LOG").stderr(Stdio::piped()).spawn()?;
    let pid = python.id();
    let output = python.wait_with_output()?;
    let report = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}\n{report}", output.status);
    stage.check_loaded(pid)?;
    let number_after = |label| {
        let rest = report.rsplit_once(label).map_or("0", |(_, rest)| rest);
        rest.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default().parse::<usize>()
    };
    let (ran, skipped) = (number_after("\nRan ")?, number_after("(skipped=")?);
    println!("{} passed, {skipped} skipped", ran - skipped);
    Ok((ran - skipped, skipped))
}

fn passes_what_rdma_core_passes(device: &Device) -> Result<()> {
    assert_eq!(run_suite(device, PASSES_ON_RXE)?, (PASSES_ON_RXE.lines().count(), 0));
    Ok(())
}

fn none_fails(device: &Device) -> Result<()> {
    let (passed, _) = run_suite(device, "")?;
    ensure!(passed >= 80, "only {passed} tests passed");
    Ok(())
}
