//! Device events, and what a reset lets go of.

use crate::observe::{descriptors, eventually, shared_mappings};
use crate::peer::{Peer, greet, steady};
use nix::unistd::Pid;
use rdma_verbs::testing::{Limits, Network};
use rdma_verbs::{Access, Context, Device, EventKind, Status, Subject};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        bad_request_of_another_process_is_an_event,
        port_changes_reach_every_open_context,
        drain_waits_for_earlier_requests_and_holds_later_ones,
        closed_queue_pair_takes_its_events_along,
        reset_lets_go_of_the_old_peer,
    );
}

fn next_event(context: &Context) -> Result<(EventKind, Subject)> {
    let event = context.wait_event(PATIENCE)?.expect("an event is due");
    Ok((event.kind, event.subject))
}

fn bad_request_of_another_process_is_an_event(device: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| {
        for status in [Status::REMOTE_ACCESS, Status::REMOTE_INVALID_REQUEST] {
            let mut end: Safe = line.connect(device, &steady())?;
            end.post_inline(1, Op::Write(line.offered()?), b"refused")?;
            assert_eq!(end.fails(1), status);
        }
        Ok(())
    })?;
    for (access, kind) in [
        (Access::REMOTE_ALL, EventKind::QP_ACCESS_ERR),
        (Access::REMOTE_READ, EventKind::QP_REQ_ERR),
    ] {
        let end: Safe =
            peer.connect(device, &steady().options(|options| options.access = access))?;
        let memory = Guarded::granting(end.pd(), 8, Access::REMOTE_READ)?;
        peer.offer(memory.target())?;
        assert_eq!(next_event(end.pd().context())?, (kind, Subject::QueuePair(end.qp.id())));
        assert_eq!(end.pd().context().wait_event(QUIET)?, None);
    }
    peer.finish()
}

fn port_changes_reach_every_open_context(_: &Device) -> Result<()> {
    let device = Network::new().add_device(Limits::default())?;
    let contexts = [device.open()?, device.open()?];
    [false, true, true, false].into_iter().for_each(|down| device.faults().set_port_down(down));
    for context in contexts {
        assert_eq!(next_event(&context)?, (EventKind::PORT_ERR, Subject::Port(1)));
        assert_eq!(next_event(&context)?, (EventKind::PORT_ACTIVE, Subject::Port(1)));
        assert_eq!(context.try_event()?, None);
    }
    Ok(())
}

fn drain_waits_for_earlier_requests_and_holds_later_ones(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair_with(device, &steady())?;
    let context = a.pd().context().clone();
    a.post(1, Op::Send, &[])?;
    a.qp.drain()?;
    a.post(2, Op::Send, &[])?;
    assert_eq!((context.wait_event(QUIET)?, a.qp.query()?.awaits_drain), (None, Some(true)));
    (1..=2).try_for_each(|id| b.recv(id, &[]))?;
    assert_eq!(next_event(&context)?, (EventKind::SQ_DRAINED, Subject::QueuePair(a.qp.id())));
    assert_eq!(a.qp.query()?.awaits_drain, Some(false));
    a.succeeds(1);
    a.stays_quiet();
    a.qp.resume()?;
    a.succeeds(2);
    Ok(())
}

fn closed_queue_pair_takes_its_events_along(device: &Device) -> Result<()> {
    let (a, b) = Safe::pair(device)?;
    let context = a.pd().context().clone();
    a.qp.drain()?;
    b.qp.drain()?;
    drop(a);
    assert_eq!(next_event(&context)?, (EventKind::SQ_DRAINED, Subject::QueuePair(b.qp.id())));
    assert_eq!(context.try_event()?, None);
    Ok(())
}

fn reset_lets_go_of_the_old_peer(device: &Device) -> Result<()> {
    let mut end = Safe::open(device, &steady())?;
    let pidfds = || {
        anyhow::Ok(
            descriptors(Pid::this())?.iter().filter(|(_, name)| name.contains("pidfd")).count(),
        )
    };
    let alone = (shared_mappings()?, pidfds()?);
    for _ in 0..3 {
        let mut peer = Peer::start(|line| {
            let mut end: Safe = line.connect(device, &steady())?;
            greet(line, &mut end)?;
            line.hear().map(drop)
        })?;
        peer.join(&end.qp)?;
        greet(&mut peer, &mut end)?;
        assert!(shared_mappings()? > alone.0);
        end.qp.reset()?;
        // The device's thread may have the link in hand for a moment.
        eventually("the peer is let go", || Ok((shared_mappings()?, pidfds()?) == alone))?;
    }
    Ok(())
}
