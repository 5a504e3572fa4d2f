//! Test devices with chosen limits.

use crate::peer::steady;
use rdma_verbs::raw::{MemoryWindow, WindowType};
use rdma_verbs::testing::{Limits, Network};
use rdma_verbs::{
    Access, AtomicSupport, Context, Device, ErrorKind, Features, Gid, Mtu, PostError,
    ProtectionDomain,
};
use rdma_verbs_tests::*;
use std::fmt::Debug;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        counts_are_refused_by_name,
        sizes_are_refused_by_name,
        messages_and_paths_are_refused_by_name,
        limits_above_the_defaults_are_refused_by_name,
        missing_features_are_refused_by_name,
        unequal_devices_negotiate,
    );
}

fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    change(&mut limits);
    limits
}

fn open(change: impl FnOnce(&mut Limits)) -> Result<Context> {
    Ok(Network::new().add_device(limits(change))?.open()?)
}

fn domain(change: impl FnOnce(&mut Limits)) -> Result<ProtectionDomain> {
    Ok(open(change)?.alloc_pd()?)
}

/// Exactly three can exist at once.
fn assert_three<T: Debug>(name: &str, make: impl Fn() -> rdma_verbs::Result<T>) -> Result<()> {
    let mut made = vec![make()?, make()?, make()?];
    assert_error(make(), ErrorKind::Exhausted, &[&format!("{name} is 3")]);
    made.pop();
    made.push(make()?);
    assert_error(make(), ErrorKind::Exhausted, &[name]);
    Ok(())
}

fn counts_are_refused_by_name(_: &Device) -> Result<()> {
    let context = open(|limits| (limits.max_pd, limits.max_cq) = (3, 3))?;
    assert_three("max_pd", || context.alloc_pd())?;
    assert_three("max_cq", || context.create_cq(1))?;
    let pd = domain(|limits| (limits.max_mr, limits.max_qp) = (3, 3))?;
    let cq = pd.context().create_cq(64)?;
    assert_three("max_mr", || pd.region(8, Access::empty()))?;
    assert_three("max_qp", || pd.rc_queue_pair(&cq).depth(1).build())?;

    let pd = domain(|limits| {
        (limits.max_srq, limits.max_mw, limits.max_ah, limits.max_total_mcast_qp_attach) =
            (3, 3, 3, 3);
    })?;
    let cq = pd.context().create_cq(64)?;
    assert_three("max_srq", || pd.shared_recv_queue(&cq, 1))?;
    assert_three("max_mw", || MemoryWindow::alloc(&pd, WindowType::Two))?;
    let qp = pd.ud_queue_pair(&cq).depth(1).build()?;
    assert_three("max_ah", || qp.destination(&qp.endpoint()?))?;
    assert_three("max_total_mcast_qp_attach", || {
        let qp = pd.ud_queue_pair(&cq).depth(0).build()?;
        qp.attach_multicast(Gid([0xff; 16]), 0).map(|()| qp)
    })
}

/// The limit is taken, and one more is not.
fn assert_up_to<T: Debug>(
    name: &str,
    limit: u32,
    make: impl Fn(u32) -> rdma_verbs::Result<T>,
) -> Result<()> {
    make(limit)?;
    let phrases = [name, &limit.to_string(), &(limit + 1).to_string()];
    assert_error(make(limit + 1), ErrorKind::LimitExceeded, &phrases);
    Ok(())
}

fn sizes_are_refused_by_name(_: &Device) -> Result<()> {
    let pd = domain(|limits| {
        (limits.max_mr_size, limits.max_cqe, limits.max_qp_wr) = (5000, 300, 70);
        (limits.max_sge, limits.max_inline_data, limits.max_qp_rd_atom) = (5, 40, 2);
    })?;
    let cq = pd.context().create_cq(300)?;
    let qp = || pd.rc_queue_pair(&cq).depth(1);
    assert_up_to("max_mr_size", 5000, |length| pd.region(length as usize, Access::empty()))?;
    assert_up_to("max_cqe", 300, |capacity| pd.context().create_cq(capacity))?;
    assert_up_to("max_qp_wr", 70, |depth| qp().send_depth(depth).build())?;
    assert_up_to("max_qp_wr", 70, |depth| qp().recv_depth(depth).build())?;
    assert_up_to("max_sge", 5, |pieces| qp().send_pieces(pieces).build())?;
    assert_up_to("max_sge", 5, |pieces| qp().recv_pieces(pieces).build())?;
    assert_up_to("max_inline_data", 40, |bytes| qp().inline_bytes(bytes).build())?;
    assert_up_to("max_qp_rd_atom", 2, |depth| {
        Safe::new(pd.clone(), &steady().options(|options| options.read_depth = Some(depth as u8)))
    })
}

fn messages_and_paths_are_refused_by_name(_: &Device) -> Result<()> {
    let context = open(|limits| (limits.max_msg_sz, limits.mtu) = (1000, Mtu::BYTES_512))?;
    let (mut a, b) = Safe::pair_on(&context, &steady())?;
    let bytes = pattern(1, 1001);
    let (source, target) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), 1001)?);
    let refused = a.post(1, Op::Write(target.target()), source.all());
    assert_error(refused, ErrorKind::LimitExceeded, &["max_msg_sz", "1000"]);
    a.post(2, Op::Write(target.target()), &[source.slice(..1000)?])?;
    a.succeeds(2);
    target.assert_holds(&bytes[..1000]);

    let wide = steady().options(|options| options.mtu = Some(Mtu::BYTES_1024));
    assert_error(Safe::new(a.pd().clone(), &wide), ErrorKind::LimitExceeded, &["MTU", "512"]);
    Ok(())
}

fn limits_above_the_defaults_are_refused_by_name(_: &Device) -> Result<()> {
    macro_rules! raise {
        ($($field:ident),*) => {$(
            let refused = Network::new().add_device(limits(|limits| limits.$field += 1));
            assert_error(refused, ErrorKind::LimitExceeded, &[concat!(stringify!($field), " is")]);
        )*};
    }
    raise!(max_pd, max_mr, max_mr_size, max_cq, max_cqe, max_qp, max_qp_wr, max_sge);
    raise!(max_inline_data, max_qp_rd_atom, max_msg_sz);
    raise!(max_mw, max_srq, max_srq_wr, max_ah, max_total_mcast_qp_attach);

    // With this one, the safe level would hand back a buffer that a sender is still filling.
    let refused =
        Network::new().add_device(limits(|limits| limits.features |= Features::ERROR_IS_FINAL));
    assert_error(refused, ErrorKind::LimitExceeded, &["features", "ERROR_IS_FINAL"]);
    Ok(())
}

fn missing_features_are_refused_by_name(_: &Device) -> Result<()> {
    let context = open(|limits| limits.features -= Features::ATOMICS | Features::IMMEDIATE_DATA)?;
    assert_eq!(context.attributes().atomic_cap, AtomicSupport::NONE);
    let (mut a, mut b) = Safe::pair_on(&context, &steady())?;
    let (local, remote) = (Guarded::blank(a.pd(), 8)?, Guarded::blank(b.pd(), 8)?);
    for (op, error, name) in [
        (
            Op::FetchAdd(remote.target(), 1),
            PostError::Unsupported { feature: Features::ATOMICS },
            "atomics",
        ),
        (
            Op::CompareSwap(remote.target(), 1, 2),
            PostError::Unsupported { feature: Features::ATOMICS },
            "atomics",
        ),
        (
            Op::SendImm(1),
            PostError::Unsupported { feature: Features::IMMEDIATE_DATA },
            "immediate data",
        ),
        (
            Op::WriteImm(remote.target(), 1),
            PostError::Unsupported { feature: Features::IMMEDIATE_DATA },
            "immediate data",
        ),
    ] {
        assert_eq!(a.post(1, op, local.all()), Err(error));
        assert_mentions(error, &[name]);
    }
    exchange(&mut a, &mut b)?;

    let pd = domain(|limits| {
        limits.features -=
            Features::SHARED_RECV_QUEUES | Features::DATAGRAMS | Features::MEMORY_WINDOWS;
    })?;
    let (attributes, cq) = (pd.context().attributes(), pd.context().create_cq(256)?);
    assert_eq!((attributes.max_srq, attributes.max_ah, attributes.max_mw), (0, 0, 0));
    assert_error(pd.shared_recv_queue(&cq, 1), ErrorKind::Unsupported, &["shared receive"]);
    assert_error(pd.ud_queue_pair(&cq).build(), ErrorKind::Unsupported, &["UD"]);
    assert_error(MemoryWindow::alloc(&pd, WindowType::One), ErrorKind::Unsupported, &["windows"]);

    let end =
        Safe::new(domain(|limits| limits.features -= Features::ENDPOINT_CONNECT)?, &steady())?;
    assert_error(end.qp.endpoint(), ErrorKind::Unsupported, &["connection manager"]);
    Ok(())
}

fn unequal_devices_negotiate(_: &Device) -> Result<()> {
    let network = Network::new();
    let end = |depth, mtu| {
        let limits = limits(|limits| (limits.max_qp_rd_atom, limits.mtu) = (depth, mtu));
        Safe::open(&*network.add_device(limits)?, &steady())
    };
    let (mut a, mut b) = (end(2, Mtu::BYTES_2048)?, end(8, Mtu::BYTES_512)?);
    connect(&a.qp, &b.qp)?;
    for agreed in [a.qp.query()?, b.qp.query()?] {
        assert_eq!((agreed.initiator_depth, agreed.responder_depth), (Some(2), Some(2)));
        assert_eq!(agreed.path_mtu, Some(Mtu::BYTES_512));
    }
    exchange(&mut a, &mut b)?;
    exchange(&mut b, &mut a)
}
