//! Faults of a device's interface, addresses and network namespace.

use crate::doctor::{Doctor, shell};
use nix::sched::{CloneFlags, unshare};
use rdma_verbs::{
    Device, Endpoint, ErrorKind, Gid, GidType, PortState, Provider, cm, diagnosis, link,
};
use rdma_verbs_tests::programs::eventually;
use rdma_verbs_tests::*;
use std::net::IpAddr;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        link_is_off_or_has_no_carrier.only(Provider::Rxe).in_guest(),
        interface_has_no_address.only(Provider::Rxe).in_guest(),
        gid_slot_is_empty_or_has_no_owner.only(Provider::Rxe).in_guest(),
        connection_is_made_again_after_an_outage.only(Provider::Rxe).in_guest(),
        gid_moves_to_another_slot.only(Provider::Rxe).in_guest(),
        interface_is_in_another_namespace.only(Provider::Siw).in_guest(),
        rxe_was_made_in_another_namespace.only(Provider::Rxe).in_guest(),
    );
}

fn endpoint(device: &Device, gid: Option<Gid>) -> rdma_verbs::Result<Endpoint> {
    let setup = Setup::default().options(|options| options.gid = gid);
    Safe::open(device, &setup)?.qp.endpoint()
}

fn link_is_off_or_has_no_carrier(_: &Device) -> Result<()> {
    let (doctor, cable) = (Doctor::new()?, Cable::new(Provider::Rxe)?);
    let Cable { device, near, far, .. } = &cable;
    // The remedy must reach a shell as a name, and a terminal as text.
    let odd = format!("{}$(x)\x1b", own_name(""));
    ip(&format!("link set {near} down\nlink set {near} name {odd}"))?;
    let fault = doctor.examine(device)?.fault("port");
    assert!(!fault.detail.contains('\x1b'));
    fault.agrees_with(endpoint(device, None), &["is down", "$(x)", "switched off"]).mend()?;
    cable.await_port(PortState::ACTIVE)?;
    doctor.examine(device)?.assert_healthy();

    // Switched on without a carrier, the port claims to be active.
    ip(&format!("link set {far} down\nlink set {odd} down\nlink set {odd} name {near} up"))?;
    let neighbour = Gid::from(IpAddr::V4((cable.address.to_bits() + 1).into()));
    let peer = Endpoint::new(1, 1, [(neighbour, GidType::ROCE_V2)]);
    let connected = Safe::open(device, &Setup::default())?.qp.connect(&peer);
    doctor.examine(device)?.fault("port").agrees_with(connected, &[near, "no carrier"]);
    Ok(())
}

fn connection_is_made_again_after_an_outage(_: &Device) -> Result<()> {
    let cable = Cable::new(Provider::Rxe)?;
    let (mut a, mut b) = Safe::pair_with(&cable.device, &Setup::patient())?;
    // It waits for a receive, so it is under way when the link goes.
    a.post(1, Op::Send, &[])?;
    ip(&format!("link set {} down", cable.near))?;
    let failure = next_completion(&mut a.cq).result().expect_err("the link is down");
    assert_mentions(failure, &["the local port is down"]);

    ip(&format!("link set {} up", cable.near))?;
    cable.await_port(PortState::ACTIVE)?;
    a.qp.reset()?;
    b.qp.reset()?;
    connect(&a.qp, &b.qp)?;
    exchange(&mut a, &mut b)
}

/// Waits until the table, which follows the interface with a delay, has exactly these slots.
fn await_slots(device: &Device, slots: &[u32]) -> Result<()> {
    let context = device.open()?;
    eventually("the GID table", || {
        let live: Vec<_> = context.query_gids(1)?.iter().map(|entry| entry.index).collect();
        Ok((live == slots).then_some(()))
    })
}

fn interface_has_no_address(_: &Device) -> Result<()> {
    let (doctor, cable) = (Doctor::new()?, Cable::new(Provider::Rxe)?);
    let Cable { device, near, address, .. } = &cable;
    ip(&format!("link set {near} addrgenmode none\naddress flush dev {near}"))?;
    await_slots(device, &[0])?;
    let fault = doctor.examine(device)?.fault("GID");
    let fault = fault.agrees_with(endpoint(device, None), &["no usable GID", near, "IP address"]);
    shell(&fault.remedy.unwrap().replace("ADDRESS/PREFIX", &format!("{address}/29")))?;
    await_slots(device, &[0, 1])?;
    doctor.examine(device)?.assert_healthy();
    Ok(())
}

fn gid_slot_is_empty_or_has_no_owner(_: &Device) -> Result<()> {
    let (doctor, cable) = (Doctor::new()?, Cable::new(Provider::Rxe)?);
    let Cable { device, near, address, .. } = &cable;
    let context = device.open()?;
    let slot = |index: u32| doctor.ask(&format!("-d {} -g {index}", device.name()));
    await_slots(device, &[0, 1])?;
    ip(&format!(
        "link set {near} addrgenmode none
         address flush dev {near} scope link
         address add 2001:db8:1::1/64 dev {near} nodad
         address add 2001:db8:1::2/64 dev {near} nodad
         address delete 2001:db8:1::1/64 dev {near}"
    ))?;
    await_slots(device, &[0, 1, 3])?;
    let live = ["GID index 2 is not in use", &address.to_string(), "2001:db8:1::2", "at index 3"];
    slot(2)?.fault("GID").agrees_with(context.query_gid(1, 2), &live);

    let offered: Vec<_> = endpoint(device, None)?.gids().iter().map(|gid| gid.0.to_ip()).collect();
    assert_eq!(offered, [IpAddr::V4(*address), "2001:db8:1::2".parse()?]);
    let first = Some(context.query_gid(1, 0)?.gid);
    let fault = slot(0)?.fault("transfer");
    fault.agrees_with(endpoint(device, first), &["index 0", "no interface owns"]).mend()?;
    slot(0)?.assert_healthy();
    Ok(())
}

fn gid_moves_to_another_slot(_: &Device) -> Result<()> {
    let cable = Cable::new(Provider::Rxe)?;
    let Cable { device, near, address, .. } = &cable;
    let open = || Safe::open(device, &Setup::default());
    let (mut a, mut b) = (open()?, open()?);
    let (of_a, of_b) = (a.qp.endpoint()?, b.qp.endpoint()?);
    ip(&format!("address delete {address}/29 dev {near}"))?;
    await_slots(device, &[0])?;
    assert_error(a.qp.connect(&of_b), ErrorKind::Unreachable, &[&address.to_string(), "no longer"]);

    ip(&format!(
        "address add 2001:db8:3::1/64 dev {near} nodad\naddress add {address}/29 dev {near}"
    ))?;
    await_slots(device, &[0, 1, 2])?;
    a.qp.connect(&of_b)?;
    b.qp.connect(&of_a)?;
    let route = a.qp.query()?.path.and_then(|path| path.route).expect("RoCE has a route");
    assert_eq!(route.source_gid_index, 2);
    exchange(&mut a, &mut b)
}

fn interface_is_in_another_namespace(device: &Device) -> Result<()> {
    let doctor = Doctor::new()?;
    let address = diagnosis::ip_address(&device.open()?, 1)?;
    unshare(CloneFlags::CLONE_NEWNET)?;
    let phrases = ["another network namespace"];
    doctor.examine(device)?.fault("transfer").agrees_with(cm::resolve((address, 7471)), &phrases);
    // Endpoints need no address in this namespace.
    assert_mentions(doctor.ask("-d rxe0")?.warning("connection manager").detail, &phrases);
    Ok(())
}

fn rxe_was_made_in_another_namespace(_: &Device) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    let name = own_name("d");
    ip("link add inner up type dummy\naddress add 203.0.113.1/24 dev inner")?;
    shell(&format!("rdma link add {name} type rxe netdev inner"))?;
    let device = Device::find(&name)?;
    let fault = Doctor::new()?.examine(&device)?.fault("port");
    fault.agrees_with(endpoint(&device, None), &["only in the first network namespace"]);
    Ok(link::delete(&device)?)
}
