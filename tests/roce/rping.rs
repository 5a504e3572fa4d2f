//! `verbs ping` in the guest's `peer` namespace, against `rping` on the kernel's connection manager.

use crate::interop::{cable, in_peer};
use rdma_verbs::{PortState, Provider};
use rdma_verbs_tests::programs::{Running, eventually, run, system, verbs};
use rdma_verbs_tests::*;
use std::net::Ipv4Addr;

const SIZE: usize = 5003;

pub fn add(suite: &mut Suite) {
    for (name, is_bad, rounds) in [("clean", false, 3), ("netem", true, 15)] {
        let case = suite.case(format!("rping/{name}"), move |_| both_roles(is_bad, rounds));
        case.only(Provider::Rxe).in_guest();
    }
}

fn both_roles(is_bad: bool, rounds: usize) -> Result<()> {
    let cable = cable(is_bad)?;
    cable.await_port(PortState::ACTIVE)?;
    let (kernel, far) = (cable.address, Ipv4Addr::from_bits(cable.address.to_bits() + 1));
    let flags = format!("-v -V -S {SIZE} -p 7174");
    let theirs = |role: &str| Running::start(system(&format!("stdbuf -oL rping {flags} {role}")));
    let ours = |role: &str| {
        let mut command = verbs(&format!("ping -d {flags} {role}"))?;
        command.env("RDMA_VERBS_ROCE", &cable.far);
        in_peer(|| Running::start(command))
    };

    let server = theirs(&format!("-s -a {kernel}"))?;
    eventually("rping to listen", || {
        let ids = run(system("rdma resource show cm_id"))?.stdout;
        let listens = |id: &str| id.contains("LISTEN") && id.contains(&format!("{kernel}:7174"));
        Ok(ids.lines().any(listens).then_some(()))
    })?;
    judge(server, ours(&format!("-c -a {kernel} -C {rounds}"))?, is_bad, rounds)?;

    let server = ours(&format!("-s -a {far}"))?;
    server.wait_for_output("listening on")?;
    judge(server, theirs(&format!("-c -a {far} -C {rounds}"))?, is_bad, rounds)
}

/// The client checks each text that comes back, and both print it.
fn judge(mut server: Running, mut client: Running, is_bad: bool, rounds: usize) -> Result<()> {
    let client = client.wait()?;
    assert!(client.status.success(), "{client:#?}");
    // A process that ends says so only once, so on a bad link its peer may never hear it.
    if !is_bad {
        let ended = server.wait()?;
        assert!(ended.status.success(), "{ended:#?}");
    }
    let texts = |output: &str, label: &str| -> Vec<String> {
        output.lines().filter_map(|line| Some(line.strip_prefix(label)?.into())).collect()
    };
    let sent = texts(&client.stdout, "ping data: ");
    assert_eq!(sent.iter().map(String::len).collect::<Vec<_>>(), vec![SIZE - 1; rounds]);
    assert_eq!(sent, texts(&server.output()?, "server ping data: "));
    Ok(())
}
