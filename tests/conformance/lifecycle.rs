//! Pausing a connection, probing it, and starting over.

use crate::optional::*;
use rdma_verbs::{
    AckTimeout, Device, ErrorKind, EventKind, Opcode, QpAttributes, QpState, Request, Status,
    Subject,
};
use rdma_verbs_tests::*;
use std::time::Duration;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: drain_holds_new_requests_back);
    cases!(suite:
        drain_ends_in_a_queue_that_has_been_round.own_commands(),
        raw_queue_pair_connects_again,
        safe_queue_pair_connects_again,
        probe_tells_the_living_from_the_dead,
    );
}

fn drain_holds_new_requests_back<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let context = a.pd().context().clone();
    exchange(&mut a, &mut b)?;
    // Twice, as the first drain must leave nothing behind.
    for bytes in [b"first", b"again"] {
        supported!(context, DRAIN, a.handle().drain());
        let subject = await_event(&context, EventKind::SQ_DRAINED);
        assert_eq!(subject, Subject::QueuePair(a.handle().id()));
        let attributes = a.handle().query()?;
        assert_eq!((attributes.state, attributes.awaits_drain), (Some(QpState::SQD), Some(false)));

        let target = Guarded::blank(b.pd(), 5)?;
        a.post_inline(1, Op::Write(target.target()), bytes)?;
        // It still receives.
        a.recv(2, &[])?;
        b.post(3, Op::Send, &[])?;
        b.succeeds(3);
        a.succeeds(2);
        a.stays_quiet();
        target.assert_untouched();

        a.handle().resume()?;
        a.succeeds(1);
        target.assert_holds(bytes);
    }
    exchange(&mut a, &mut b)
}

/// rxe takes the last lap's request for one that is under way.
fn drain_ends_in_a_queue_that_has_been_round(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair_with(device, &Setup::default().depth(2))?;
    let context = a.pd().context().clone();
    for _ in 0..10 {
        exchange(&mut a, &mut b)?;
        supported!(context, DRAIN, a.handle().drain());
        await_event(&context, EventKind::SQ_DRAINED);
        a.handle().resume()?;
    }
    exchange(&mut a, &mut b)
}

/// Fails the connection, and then has `a` talk to a new peer, twice over.
fn connects_again<E: End>(
    device: &Device,
    reset: impl Fn(&mut E) -> rdma_verbs::Result<()>,
) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    for _ in 0..2 {
        exchange(&mut a, &mut b)?;
        a.recv(1, &[])?;
        a.handle().abort()?;
        assert_eq!(a.fails(1), Status::FLUSHED);

        supported!(a.pd().context(), RESET, reset(&mut a));
        b = E::open(device, &Setup::default())?;
        connect(a.handle(), b.handle())?;
    }
    exchange(&mut a, &mut b)?;
    exchange(&mut b, &mut a)
}

fn raw_queue_pair_connects_again(device: &Device) -> Result<()> {
    let reset = QpAttributes { state: Some(QpState::RESET), ..QpAttributes::default() };
    connects_again(device, |end: &mut Raw| end.qp.modify(&reset))
}

fn safe_queue_pair_connects_again(device: &Device) -> Result<()> {
    connects_again(device, |end: &mut Safe| {
        end.qp.reset()?;
        // A reset never drops posted memory.
        end.recv(2, &[])?;
        assert_error(end.qp.reset(), ErrorKind::InvalidState, &["outstanding"]);
        end.qp.abort()?;
        end.fails(2);
        end.qp.reset()
    })
}

fn probe_tells_the_living_from_the_dead(device: &Device) -> Result<()> {
    let setup = Setup::default().options(|options| {
        options.ack_timeout = AckTimeout::at_least(Duration::from_millis(100));
    });
    let (mut a, mut b) = Safe::pair_with(device, &setup)?;
    b.recv(1, &[])?;
    a.qp.post(Request::probe(), 2)?;
    assert_eq!(a.succeeds(2), Report { opcode: Opcode::READ, length: 0, imm: None });
    b.stays_quiet();

    drop(b);
    // On iWARP the end of the connection may be known already.
    if a.qp.post(Request::probe(), 3).is_ok() {
        a.fails(3);
    }
    assert_enters_error_state(&a.qp);
    Ok(())
}
