//! Debian's perftest on `roce`, between two loopback addresses.

use crate::libraries::Stage;
use anyhow::{Result, ensure};
use nix::unistd::Pid;
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::programs::{Running, Table, eventually, listens_for_tcp};
use rdma_verbs_tests::{Suite, cases, is_guest, own_loopback, second_loopback};
use std::net::Ipv4Addr;

pub fn add(suite: &mut Suite) {
    // In the guest, rxe has the UDP port.
    if !is_guest() {
        cases!(suite: perftest.only(Provider::Roce));
    }
}

fn perftest(device: &Device) -> Result<()> {
    let (stage, port) = (Stage::new(device)?, Table::new(device)?.port);
    let start = |address: Ipv4Addr, server: &str| {
        let line = format!("ib_write_bw -d roce_lo -x 0 -F -n 50 -s 65536 -p {port} {server}");
        let mut command = stage.command(&line);
        command.env("RDMA_VERBS_ROCE", address.to_string());
        Running::start(command)
    };
    let server = start(own_loopback(), "")?;
    eventually("the server to listen", || Ok(listens_for_tcp(Pid::this(), port)?.then_some(())))?;
    let client = stage.finish(start(second_loopback(), "127.0.0.1")?)?;
    stage.finish(server)?;
    let is_result = |line: &str| line.split_whitespace().take(2).eq(["65536", "50"]);
    ensure!(client.stdout.lines().any(is_result), "{client:#?}");
    Ok(())
}
