//! Counters that go round do not bring an old connection back.

use crate::peer::steady;
use rdma_verbs::{Device, Status};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases!(suite: old_sender_stays_out_after_many_resets);
}

/// Too long for a cell, so that the sender copies it into the buffer itself.
const LENGTH: usize = 1000;

fn old_sender_stays_out_after_many_resets(device: &Device) -> Result<()> {
    let (mut old, mut b) = Safe::pair_with(device, &steady().depth(2))?;
    let (pd, source) = (b.pd().clone(), Guarded::holding(old.pd(), &pattern(1, LENGTH))?);
    for tag in [1, 2] {
        b.qp.post_recv(pd.buffer(LENGTH)?, tag)?;
    }
    // The sender has now heard of both receives.
    old.post(1, Op::Send, source.all())?;
    old.succeeds(1);
    b.succeeds(1);
    b.qp.abort()?;
    let mut held = next_completion(&mut b.cq).into_buffer().expect("a buffer was posted");
    held.resize(LENGTH, FILLER)?;

    (0..1 << u16::BITS).try_for_each(|_| b.qp.reset())?;
    connect_to_itself(&b.qp)?;
    old.post(2, Op::Send, source.all())?;
    assert_bytes(&held, &[FILLER; LENGTH]);
    old.qp.abort()?;
    assert_eq!(old.fails(2), Status::FLUSHED);
    Ok(())
}
