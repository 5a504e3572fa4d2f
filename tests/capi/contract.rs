//! What the manual pages promise and no packaged program checks. `contract.c` has the checks.

use crate::libraries::{Stage, folder};
use anyhow::{Result, ensure};
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::programs::{run, system};
use rdma_verbs_tests::{Suite, cases};
use std::fs;

pub fn add(suite: &mut Suite) {
    cases!(suite: holds.only(Provider::Shm));
}

fn holds(device: &Device) -> Result<()> {
    let stage = Stage::new(device)?;
    fs::write(stage.path().join("contract.c"), include_str!("contract.c"))?;
    let mut query = system("pkg-config --libs librdmacm");
    query.env("PKG_CONFIG_PATH", folder()?.join("pkgconfig"));
    let libraries = run(query)?.succeeded()?;
    ensure!(libraries.contains("capi/lib"), "pkg-config gave {libraries}");
    let mut compile = system(&format!("cc -Wall -pthread contract.c -o contract {libraries}"));
    compile.current_dir(stage.path());
    run(compile)?.succeeded()?;

    let gid = device.open()?.select_gid(1, None)?.index;
    let log = stage.run(&format!("{}/contract {gid}", stage.path().display()))?.stderr;
    for explanation in ["rdma-verbs: create_cq: capacity is 0", "rdma-verbs: request 0xbad: "] {
        ensure!(log.contains(explanation), "{explanation:?} is not in\n{log}");
    }
    Ok(())
}
