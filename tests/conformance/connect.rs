//! Connecting by endpoints: what the two ends agree on, and paths that do not work.

use crate::state::{Values, in_reset};
use anyhow::ensure;
use rdma_verbs::{
    AddressVector, Device, Endpoint, ErrorKind, Features, Gid, GidType, GlobalRoute, Mtu, Provider,
    QpAttributes, QpState,
};
use rdma_verbs_tests::*;
use std::net::IpAddr;
use std::process::Command;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: smaller_mtu_and_read_depth_win, only_once);
    cases!(suite:
        endpoint_travels_as_bytes,
        options_reach_the_device.needs(Features::ENDPOINT_CONNECT),
        every_gid_carries_data.only(Provider::Rxe),
        bad_routes_are_named.only(Provider::Rxe).in_guest(),
        peer_with_no_common_gid.only(Provider::Rxe),
        unreachable_neighbour.only(Provider::Rxe).in_guest(),
        mtu_follows_the_link.only(Provider::Rxe).in_guest().alone(),
    );
}

fn gid(address: &str) -> Gid {
    address.parse::<IpAddr>().expect("it is an address").into()
}

fn smaller_mtu_and_read_depth_win<E: End>(device: &Device) -> Result<()> {
    let open = |mtu, depth| {
        E::open(
            device,
            &Setup::default().options(|options| (options.mtu, options.read_depth) = (mtu, depth)),
        )
    };
    for (mut a, mut b, mtu, depth) in [
        (open(Some(Mtu::BYTES_256), None)?, open(None, Some(4))?, Mtu::BYTES_256, 4),
        (
            open(Some(Mtu::BYTES_1024), Some(1))?,
            open(Some(Mtu::BYTES_512), Some(8))?,
            Mtu::BYTES_512,
            1,
        ),
    ] {
        connect(a.handle(), b.handle())?;
        let (of_a, of_b) = (a.handle().query()?, b.handle().query()?);
        if has(a.pd(), Features::ENDPOINT_CONNECT) {
            for agreed in [of_a, of_b] {
                assert_eq!(agreed.path_mtu, Some(mtu));
                assert_eq!(
                    (agreed.initiator_depth, agreed.responder_depth),
                    (Some(depth), Some(depth))
                );
            }
        } else {
            // TCP cuts the packets, and siw's server serves as many reads as its client asks for.
            assert_eq!((of_b.initiator_depth, of_a.responder_depth), (Some(depth), Some(depth)));
            assert_eq!(of_a.initiator_depth, of_b.responder_depth);
        }
        exchange(&mut a, &mut b)?;
        exchange(&mut b, &mut a)?;
    }
    Ok(())
}

fn only_once<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let again = connect(a.handle(), b.handle()).unwrap_err().downcast::<rdma_verbs::Error>()?;
    assert_error(Err::<(), _>(again), ErrorKind::InvalidState, &["RTS", "reset it"]);
    exchange(&mut a, &mut b)
}

fn endpoint_travels_as_bytes(device: &Device) -> Result<()> {
    let (mut a, mut b) =
        (Safe::open(device, &Setup::default())?, Safe::open(device, &Setup::default())?);
    if !has(a.pd(), Features::ENDPOINT_CONNECT) {
        let peer = Endpoint::new(1, 1, []);
        for refused in [a.qp.endpoint().map(drop), a.qp.connect(&peer)] {
            assert_error(refused, ErrorKind::Unsupported, &["connection manager"]);
        }
        connect(&a.qp, &b.qp)?;
        return exchange(&mut a, &mut b);
    }
    let (of_a, of_b) = (a.qp.endpoint()?.to_bytes(), b.qp.endpoint()?.to_bytes());
    assert_eq!(Endpoint::from_bytes(&of_a)?, a.qp.endpoint()?);
    a.qp.connect(&Endpoint::from_bytes(&of_b)?)?;
    b.qp.connect(&Endpoint::from_bytes(&of_a)?)?;
    exchange(&mut a, &mut b)
}

fn options_reach_the_device(device: &Device) -> Result<()> {
    let setup = Setup::patient().options(|options| options.retries = 3);
    let (a, b) = Safe::pair_with(device, &setup)?;
    let (seen, options) = (a.qp.query()?, setup.options);
    assert_eq!((seen.state, seen.dest_qp_number), (Some(QpState::RTS), Some(b.qp.number())));
    assert_eq!(
        (seen.send_psn, seen.recv_psn),
        (Some(a.qp.endpoint()?.psn), Some(b.qp.endpoint()?.psn))
    );
    assert_eq!((seen.retries, seen.rnr_retries), (Some(3), Some(7)));
    assert_eq!(
        (seen.ack_timeout, seen.rnr_timer),
        (Some(options.ack_timeout), Some(options.rnr_timer))
    );
    assert_eq!(seen.path_mtu, Some(a.pd().context().query_port(1)?.active_mtu));
    Ok(())
}

fn every_gid_carries_data(device: &Device) -> Result<()> {
    let context = device.open()?;
    for entry in context.query_gids(1)? {
        let setup = Setup::default().options(|options| {
            (options.gid, options.traffic_class, options.hop_limit) = (Some(entry.gid), 104, 9);
        });
        let (mut a, mut b) = Safe::pair_on(&context, &setup)?;
        let route = a.qp.query()?.path.and_then(|path| path.route).expect("RoCE has a route");
        assert_eq!((route.dest_gid, u32::from(route.source_gid_index)), (entry.gid, entry.index));
        assert_eq!(route.traffic_class, 104);
        exchange(&mut a, &mut b)?;
    }
    Ok(())
}

fn bad_routes_are_named(device: &Device) -> Result<()> {
    let end = in_reset(device)?;
    let values = Values::for_loopback(&end.qp)?;
    end.qp.modify(&values.to_reach(QpState::INIT))?;
    for (route, phrase) in [
        (None, "path.route is missing"),
        (Some(GlobalRoute::new(1, Gid::default())), "dest_gid is zero"),
        (Some(GlobalRoute::new(200, gid("192.0.2.1"))), "GID index 200"),
        (Some(GlobalRoute::new(1, gid("2001:db8::1"))), "different IP versions"),
    ] {
        let path = Some(AddressVector { port: 1, route, ..AddressVector::default() });
        let refused = end.qp.modify(&QpAttributes { path, ..values.to_reach(QpState::RTR) });
        assert_error(refused, ErrorKind::InvalidArgument, &[phrase]);
    }
    let absent = Setup::default().options(|options| options.gid = Some(gid("192.0.2.77")));
    let endpoint = Safe::open(device, &absent).and_then(|end| end.qp.endpoint());
    assert_error(endpoint, ErrorKind::InvalidArgument, &["192.0.2.77", "192.0.2.1"]);
    Ok(())
}

fn peer_with_no_common_gid(device: &Device) -> Result<()> {
    let end = Safe::open(device, &Setup::default())?;
    let peer = Endpoint::new(1, 1, [(end.qp.endpoint()?.gids()[0].0, GidType::ROCE_V1)]);
    assert_error(end.qp.connect(&peer), ErrorKind::Unreachable, &["ROCE_V1", "ROCE_V2"]);
    assert_eq!(end.qp.state()?, QpState::INIT);
    Ok(())
}

fn unreachable_neighbour(device: &Device) -> Result<()> {
    let (mut a, mut b) =
        (Safe::open(device, &Setup::default())?, Safe::open(device, &Setup::default())?);
    // On the guest's own cable, where nobody has this address.
    let nobody = Endpoint::new(1, 1, [(gid("192.0.2.99"), GidType::ROCE_V2)]);
    assert_error(a.qp.connect(&nobody), ErrorKind::Unreachable, &["veth0", "ping 192.0.2.99"]);
    connect(&a.qp, &b.qp)?;
    exchange(&mut a, &mut b)
}

/// Gives the guest's cable its own MTU back when dropped.
struct NarrowLink;

impl NarrowLink {
    fn new() -> Result<Self> {
        Self::set_mtu("1500").map(|()| Self)
    }

    fn set_mtu(bytes: &str) -> Result<()> {
        let status = Command::new("ip").args(["link", "set", "veth0", "mtu", bytes]).status()?;
        ensure!(status.success(), "ip: {status}");
        Ok(())
    }
}

impl Drop for NarrowLink {
    fn drop(&mut self) {
        Self::set_mtu("9000").expect("the other cases need the link as it was");
    }
}

fn mtu_follows_the_link(device: &Device) -> Result<()> {
    let _link = NarrowLink::new()?;
    let (mut a, mut b) = Safe::pair(device)?;
    assert_eq!(a.qp.query()?.path_mtu, Some(Mtu::BYTES_1024));
    exchange(&mut a, &mut b)?;

    let too_wide = Setup::default().options(|options| options.mtu = Some(Mtu::BYTES_2048));
    let endpoint = Safe::open(device, &too_wide).and_then(|end| end.qp.endpoint());
    assert_error(endpoint, ErrorKind::LimitExceeded, &["path_mtu is 2048", "active MTU is 1024"]);
    Ok(())
}
