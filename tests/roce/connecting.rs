//! When the connection manager uses `roce`, and what it opens for that.

use rdma_verbs::cm::{self, ListenOptions, Listener, ResolveOptions};
use rdma_verbs::{Device, ErrorKind};
use rdma_verbs_tests::programs::{Running, run, verbs};
use rdma_verbs_tests::*;
use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;

pub fn add(suite: &mut Suite) {
    cases!(suite: no_port_opens_unless_asked, former_addresses_keep_no_descriptors, two_processes_ping.unsanitized());
}

fn is_open(address: Ipv4Addr) -> bool {
    UdpSocket::bind((address, 4791)).is_err()
}

fn no_port_opens_unless_asked(_: &Device) -> Result<()> {
    let (own, name) = (own_loopback(), format!("roce_{}", own_loopback()));
    ask_for_roce("");
    let unasked = (Listener::bind("0.0.0.0:0")?, Listener::bind((own, 0))?, cm::resolve((own, 1))?);
    assert_eq!(unasked.2.device().name(), "shm0");
    assert!(!is_open(own));

    let mut listening = ListenOptions::default();
    listening.device = Some(name.clone());
    let listener = Listener::bind_with("0.0.0.0:0", &listening)?;
    assert!(is_open(own));
    let taken = Listener::bind_with((own, listener.local_addr().port()), &listening);
    assert_error(taken, ErrorKind::AddressInUse, &["is in use"]);
    let elsewhere = Listener::bind_with((second_loopback(), 0), &listening);
    assert_error(elsewhere, ErrorKind::Unreachable, &[&name, "has the address"]);
    let mut resolving = ResolveOptions::default();
    resolving.device = Some(name.clone());
    assert_error(cm::resolve_with("[::1]:1", &resolving), ErrorKind::Unreachable, &["no route"]);
    drop(listener);
    assert!(!is_open(own) && !is_open(second_loopback()));
    Ok(())
}

fn former_addresses_keep_no_descriptors(_: &Device) -> Result<()> {
    let left_by = |address: Ipv4Addr| -> Result<usize> {
        let mut options = ListenOptions::default();
        options.device = Some(format!("roce_{address}"));
        drop(Listener::bind_with((address, 0), &options)?);
        await_while(|| Ok(is_open(address)))?;
        Ok(Resources::now()?.descriptors)
    };
    let at_first = left_by(own_loopback())?;
    left_by(second_loopback())?;
    await_while(|| Ok(Resources::now()?.descriptors > at_first))
}

/// The server is on a wildcard, and each end asks for its device in another way.
fn two_processes_ping(_: &Device) -> Result<()> {
    let (near, far) = (second_loopback(), own_loopback());
    let ping = |arguments: &str| -> Result<Command> {
        let mut command = verbs(&format!("ping {arguments}"))?;
        command.env_remove("RDMA_VERBS_ROCE");
        Ok(command)
    };
    let mut server = ping("-s -d -p 0")?;
    server.env("RDMA_VERBS_ROCE", far.to_string());
    let mut server = Running::start(server)?;
    server.wait_for_output("\n")?;
    let port = server.output()?.trim().rsplit(':').next().unwrap_or_default().to_owned();

    let call = format!("-c -a {far} -p {port} -V -C 20 -S 9001");
    let mut namesake = ping(&call)?;
    namesake.env("RDMA_VERBS_DEVICE", format!("roce_{far}"));
    run(namesake)?.failed_with("another process has UDP port 4791")?;
    run(ping(&format!("-c -a {far} -p 1 --device roce_{near}"))?)?.failed_with("nobody listens")?;
    let mut client = ping(&call)?;
    client.env("RDMA_VERBS_DEVICE", format!("roce_{near}"));
    run(client)?.succeeded()?;
    let served = server.wait()?;
    let is_from_near =
        |line: &str| line.starts_with(&format!("{near}:")) && line.ends_with("roce_lo");
    assert!(served.status.success() && served.stdout.lines().any(is_from_near), "{served:#?}");
    Ok(())
}
