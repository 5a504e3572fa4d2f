//! Changing a completion queue's capacity while it is in use.

use crate::optional::*;
use rdma_verbs::{Device, ErrorKind};
use rdma_verbs_tests::*;
use std::ops::Range;

pub fn add(suite: &mut Suite) {
    cases!(suite: raw_queue_keeps_its_completions, safe_queue_keeps_its_completions);
}

/// Leaves these receives' completions queued at `b`.
fn queue_up<E: End>(a: &mut E, b: &mut E, ids: Range<u64>) -> Result<()> {
    for id in ids {
        b.recv(id, &[])?;
        a.post(id, Op::Send, &[])?;
        a.succeeds(id);
    }
    Ok(())
}

fn take(end: &mut impl End, ids: Range<u64>) {
    ids.for_each(|id| assert_eq!(end.succeeds(id).length, 0));
}

fn raw_queue_keeps_its_completions(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair(device)?;
    supported!(b.cq.context(), CQ_RESIZE, b.cq.resize(15));
    // Those that are left then lie across the end of the ring.
    queue_up(&mut a, &mut b, 0..12)?;
    take(&mut b, 0..10);
    queue_up(&mut a, &mut b, 12..22)?;
    take(&mut b, 10..11);

    assert_error(b.cq.resize(3), ErrorKind::InvalidArgument, &["queued"]);
    b.cq.resize(40)?;
    assert!(b.cq.capacity() >= 40);
    queue_up(&mut a, &mut b, 22..51)?;
    take(&mut b, 11..49);
    b.cq.resize(3)?;
    take(&mut b, 49..51);
    b.stays_quiet();

    // It is still armed from that wait.
    b.cq.resize(8)?;
    queue_up(&mut a, &mut b, 51..52)?;
    assert!(b.channel.wait_event(PATIENCE)?.is_some());
    take(&mut b, 51..52);
    exchange(&mut a, &mut b)
}

fn safe_queue_keeps_its_completions(device: &Device) -> Result<()> {
    let setup = Setup::default().depth(4);
    let (mut a, mut b) = Safe::pair_with(device, &setup)?;
    let builder = setup.builder(b.pd(), &b.cq);
    assert!(builder.build().is_err(), "the queue has no room to spare");
    queue_up(&mut a, &mut b, 0..4)?;
    take(&mut b, 0..1);

    supported!(b.cq.context(), CQ_RESIZE, b.cq.resize(16));
    let second = builder.build()?;
    assert!(b.cq.resize(15).is_err(), "the queue pairs need all of it");
    drop(second);
    b.cq.resize(8)?;
    take(&mut b, 1..4);
    exchange(&mut a, &mut b)
}
