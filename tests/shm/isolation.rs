//! Who cannot connect, and what they are told.

use crate::observe::memory_files;
use crate::peer::{Peer, greet, hasty, in_both, is_first, steady};
use nix::sched::{CloneFlags, unshare};
use rdma_verbs::testing::{Limits, Network};
use rdma_verbs::{Access, Device, Endpoint, ErrorKind, Gid, GidType, Provider, QpState, Status};
use rdma_verbs_tests::*;
use std::net::{IpAddr, Ipv4Addr};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        another_user_is_refused.as_root(),
        another_user_with_our_gid_is_refused.as_root(),
        another_network_namespace_is_refused.as_root(),
        another_machine_is_refused,
        test_networks_reach_only_themselves,
        forked_child_writes_only_its_own_copy,
    );
}

/// What the refusal of another machine advises here.
fn remedy() -> Result<&'static [&'static str]> {
    Ok(if Device::list()?.iter().all(|device| device.provider() == Some(Provider::Shm)) {
        &["This machine has no RDMA device", "rdma link add"]
    } else {
        &["Choose one of this machine's RDMA devices", "RDMA_VERBS_DEVICE"]
    })
}

fn with_gid(endpoint: &Endpoint, gid: (Gid, GidType), lid: u16) -> Endpoint {
    let mut changed = Endpoint::new(endpoint.qp_number, endpoint.psn, [gid]);
    changed.lid = lid;
    changed
}

fn another_user_is_refused(device: &Device) -> Result<()> {
    in_both(|line| {
        if !is_first() {
            drop_privileges()?;
        }
        let end = Safe::open(device, &hasty())?;
        let users = if is_first() { (65534, 0) } else { (0, 65534) };
        let text =
            format!("the peer runs as user {} and this process as user {}", users.0, users.1);
        let refused = end.qp.connect(&line.swap_endpoints(&end.qp)?);
        assert_error(refused, ErrorKind::PermissionDenied, &[&text]);
        line.meet()
    })
}

/// A context keeps the GID and the socket names of the user who opened it, so only the sockets'
/// own credentials show the change.
fn another_user_with_our_gid_is_refused(device: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| {
        let pd = device.open()?.alloc_pd()?;
        drop_privileges()?;
        let end = Safe::new(pd, &hasty())?;
        let refused = end.qp.connect(&line.swap_endpoints(&end.qp)?);
        assert_error(refused, ErrorKind::Disconnected, &["changed its user"]);
        line.meet()?;
        line.meet()
    })?;
    let end = Safe::open(device, &hasty())?;
    let stranger = peer.swap_endpoints(&end.qp)?;
    assert_eq!(stranger.gids(), end.qp.endpoint()?.gids());
    assert_error(end.qp.connect(&stranger), ErrorKind::PermissionDenied, &["user 65534"]);
    peer.meet()?;
    assert_eq!(memory_files(peer.pid())?.len(), 1, "it holds our memory as well as its own");
    peer.meet()?;
    peer.finish()
}

fn another_network_namespace_is_refused(device: &Device) -> Result<()> {
    in_both(|line| {
        let remedy = remedy()?;
        if !is_first() {
            unshare(CloneFlags::CLONE_NEWNET)?;
        }
        let end = Safe::open(device, &hasty())?;
        let refused = end.qp.connect(&line.swap_endpoints(&end.qp)?);
        let error = assert_error(refused, ErrorKind::Unreachable, &["another network namespace"]);
        assert_mentions(error, remedy);
        line.meet()
    })
}

fn another_machine_is_refused(device: &Device) -> Result<()> {
    let (mut a, mut b) = (Safe::open(device, &steady())?, Safe::open(device, &steady())?);
    let real = b.qp.endpoint()?;
    let roce = (Gid::from(IpAddr::from(Ipv4Addr::new(192, 0, 2, 2))), GidType::ROCE_V2);
    let mut elsewhere = real.gids()[0];
    elsewhere.0.0[5] ^= 1;
    for (gid, lid) in [(roce, 0), (elsewhere, real.lid)] {
        let refused = a.qp.connect(&with_gid(&real, gid, lid));
        let phrases = [&gid.0.to_string(), "another machine", "only this machine's processes"];
        assert_mentions(assert_error(refused, ErrorKind::Unreachable, &phrases), remedy()?);
        assert_eq!(a.qp.state()?, QpState::INIT);
    }
    connect(&a.qp, &b.qp)?;
    exchange(&mut a, &mut b)
}

fn test_networks_reach_only_themselves(shm0: &Device) -> Result<()> {
    let (ours, theirs) = (Network::new(), Network::new());
    let (first, second) =
        (ours.add_device(Limits::default())?, ours.add_device(Limits::default())?);
    assert_eq!((first.name(), second.name()), ("test0", "test1"));
    assert!(Device::list()?.iter().all(|device| !device.name().starts_with("test")));

    for outsider in [shm0, &*theirs.add_device(Limits::default())?] {
        let (mut a, mut b) = (Safe::open(&first, &hasty())?, Safe::open(outsider, &hasty())?);
        let memory = Guarded::blank(b.pd(), 8)?;
        b.recv(1, memory.all())?;
        for (from, to) in [(&a, &b), (&b, &a)] {
            let refused = from.qp.connect(&to.qp.endpoint()?);
            assert_error(refused, ErrorKind::Unreachable, &["its own test network"]);
        }
        // Nor does a queue pair's number find it from outside.
        for (from, to) in [(&a, &b), (&b, &a)] {
            let own = from.qp.endpoint()?;
            from.qp.connect(&with_gid(&to.qp.endpoint()?, own.gids()[0], own.lid))?;
        }
        a.post_inline(2, Op::Send, b"outsider")?;
        assert_eq!(a.fails(2), Status::RETRY_EXCEEDED);
        b.stays_quiet();
        memory.assert_untouched();
    }
    let (mut a, mut b) = (Safe::open(&first, &steady())?, Safe::open(&second, &steady())?);
    connect(&a.qp, &b.qp)?;
    exchange(&mut a, &mut b)
}

fn forked_child_writes_only_its_own_copy(device: &Device) -> Result<()> {
    in_both(|line| {
        let end: Safe = line.connect(device, &steady())?;
        let (bytes, pd) = (pattern(1, 70_000), end.pd().clone());
        let (buffer, region) =
            (buffer_of(&pd, &bytes)?, pd.region(bytes.len(), Access::REMOTE_ALL)?);
        let mut memory = pd.alloc_memory(bytes.len())?;
        memory.copy_from_slice(&bytes);
        region.write(0, &bytes)?;

        let inherited = (end, buffer, region, memory);
        let (mut end, buffer, region, memory) =
            in_forked_child(inherited, |(_end, mut buffer, region, mut memory)| {
                let other = pattern(2, bytes.len());
                for seen in [&buffer[..], &region.to_vec(), &memory] {
                    assert_bytes(seen, &bytes);
                }
                buffer.copy_from_slice(&other);
                memory.copy_from_slice(&other);
                Ok(region.write(0, &other)?)
            })?;
        for kept in [&buffer[..], &region.to_vec(), &memory] {
            assert_bytes(kept, &bytes);
        }
        greet(line, &mut end)
    })
}
