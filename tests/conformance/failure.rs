//! Requests that the device or the peer fails.

use crate::pool::assert_all_back;
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{
    Access, AckTimeout, Device, Features, Opcode, PostError, Provider, QpState, RemoteKey,
    RemoteRegion, Status,
};
use rdma_verbs_tests::*;
use std::time::{Duration, Instant};

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite:
        bad_key_fails_and_the_rest_is_flushed,
        range_past_the_registration,
        key_of_another_domain,
        memory_lacks_the_right,
        atomic_lacks_the_right.needs(Features::ATOMICS),
        queue_pair_lacks_the_right,
        receive_too_short,
        defaults_wait_for_a_late_receive.needs(Features::RNR_RETRY),
        no_receive_and_no_retries,
        dead_peer,
        abort_flushes_both_queues,
    );
    cases!(suite:
        flushes_point_to_the_first_failure.needs(Features::ORDERED_COMPLETIONS),
        unsignalled_failure_is_reported,
        defaults_give_up_on_a_missing_receive.needs(Features::RNR_RETRY),
        one_failed_connection_spares_the_others,
    );
}

/// How a request ends that the peer's keys do not allow.
pub const DENIED: &[Status] = &[Status::REMOTE_ACCESS];

pub fn with_bad_key(remote: RemoteRegion) -> Result<RemoteRegion> {
    let start = remote.start();
    Ok(RemoteRegion::new(start.address, remote.len(), RemoteKey(start.key.0 ^ 0x55))?)
}

fn bad_key_fails_and_the_rest_is_flushed<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b, hold) = Hold::pair::<E>(device, &Setup::patient())?;
    let target = Guarded::blank(b.pd(), 16)?;
    // This send holds the others back until all are posted.
    hold.send(&mut a, 0)?;
    a.post_inline(1, Op::Write(target.target()), b"good")?;
    a.post_inline(2, Op::Write(with_bad_key(target.target())?), b"bad key")?;
    a.post_inline(3, Op::Write(target.target()), b"too late")?;
    a.recv(4, &[])?;
    hold.recv(&mut b, 0)?;
    hold.release();
    a.succeeds(0);
    a.succeeds(1);
    let mut rest: Vec<_> = (0..3).map_while(|_| a.wait(PATIENCE)).collect();
    rest.sort_by_key(|(id, _)| *id == 4);
    assert_eq!(rest.pop(), Some((4, Err(Status::FLUSHED))));
    // Elsewhere a write has succeeded once it has left.
    if has(a.pd(), Features::ORDERED_COMPLETIONS) {
        assert_eq!(rest, [(2, Err(Status::REMOTE_ACCESS)), (3, Err(Status::FLUSHED))]);
    }
    assert_enters_error_state(a.handle());
    target.assert_holds(b"good");
    Ok(())
}

/// Runs `op` on a new connection, against 8 bytes with these rights. Nothing may move.
fn assert_refused<E: End>(
    device: &Device,
    setup: &Setup,
    access: Access,
    statuses: &[Status],
    op: impl Fn(RemoteRegion) -> Op,
) -> Result<()> {
    let (mut a, b) = E::pair_with(device, setup)?;
    let (local, remote) =
        (Guarded::holding(a.pd(), b"original")?, Guarded::granting(b.pd(), 8, access)?);
    a.is_refused(1, statuses, |a| a.post(1, op(remote.target()), local.all()))?;
    local.assert_holds(b"original");
    remote.assert_untouched();
    Ok(())
}

fn range_past_the_registration<E: End>(device: &Device) -> Result<()> {
    for op in [Op::Write, Op::Read] {
        // The last byte of the first range, and the first of the second, lie outside the guards.
        for shift in [65, -65] {
            let shifted = |remote: RemoteRegion| {
                let address = remote.start().address.wrapping_add_signed(shift);
                op(RemoteRegion::new(address, 8, remote.start().key).unwrap())
            };
            assert_refused::<E>(device, &Setup::default(), Access::REMOTE_ALL, DENIED, shifted)?;
        }
    }
    Ok(())
}

fn key_of_another_domain<E: End>(device: &Device) -> Result<()> {
    let (mut a, b) = E::pair(device)?;
    let target = Guarded::blank(&b.pd().context().alloc_pd()?, 8)?;
    a.is_refused(1, DENIED, |a| a.post_inline(1, Op::Write(target.target()), b"stranger"))?;
    target.assert_untouched();
    Ok(())
}

fn assert_needs<E: End>(device: &Device, right: Access, op: fn(RemoteRegion) -> Op) -> Result<()> {
    assert_refused::<E>(device, &Setup::default(), Access::REMOTE_ALL - right, DENIED, op)
}

fn memory_lacks_the_right<E: End>(device: &Device) -> Result<()> {
    assert_needs::<E>(device, Access::REMOTE_WRITE, Op::Write)?;
    assert_needs::<E>(device, Access::REMOTE_READ, Op::Read)
}

fn atomic_lacks_the_right<E: End>(device: &Device) -> Result<()> {
    assert_needs::<E>(device, Access::REMOTE_ATOMIC, |word| Op::FetchAdd(word, 1))
}

fn queue_pair_lacks_the_right<E: End>(device: &Device) -> Result<()> {
    for (right, op) in
        [(Access::REMOTE_WRITE, Op::Write as fn(_) -> _), (Access::REMOTE_READ, Op::Read)]
    {
        let setup = Setup::default().options(|options| options.access -= right);
        if device.provider() == Some(Provider::Siw) {
            // siw goes by the registration alone, and a query says so.
            let (mut a, mut b) = E::pair_with(device, &setup)?;
            assert!(b.handle().query()?.access.is_some_and(|access| access.contains(right)));
            exchange(&mut a, &mut b)?;
        } else {
            let statuses = [Status::REMOTE_INVALID_REQUEST, Status::REMOTE_ACCESS];
            assert_refused::<E>(device, &setup, Access::REMOTE_ALL, &statuses, op)?;
        }
    }
    Ok(())
}

fn receive_too_short<E: End>(device: &Device) -> Result<()> {
    for room in [0, 10, 8192] {
        let (mut a, mut b) = E::pair(device)?;
        let sink = Guarded::blank(b.pd(), room)?;
        b.recv(1, sink.all())?;
        let source = Guarded::holding(a.pd(), &pattern(1, room + 1))?;
        // Kernels differ in both statuses, but the sender's text must point to the receive.
        let statuses = [Status::REMOTE_INVALID_REQUEST, Status::REMOTE_OPERATION];
        statuses.iter().for_each(|status| assert_mentions(status, &["its receive"]));
        a.is_refused(2, &statuses, |a| a.post(2, Op::Send, source.all()))?;
        assert_ne!(b.fails(1), Status::FLUSHED);
        sink.assert_guards_intact();
    }
    Ok(())
}

fn defaults_wait_for_a_late_receive<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let bytes = pattern(1, 9000);
    let (source, sink) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), 9000)?);
    a.post(1, Op::Send, source.all())?;
    assert_eq!(a.wait(Duration::from_millis(10)), None);
    b.recv(2, sink.all())?;
    a.succeeds(1);
    b.succeeds(2);
    sink.assert_holds(&bytes);
    Ok(())
}

fn no_receive_and_no_retries<E: End>(device: &Device) -> Result<()> {
    let (mut a, _b) =
        E::pair_with(device, &Setup::default().options(|options| options.rnr_retries = 0))?;
    let status = Status::RNR_RETRY_EXCEEDED;
    a.is_refused(1, &[status], |a| a.post(1, Op::Send, &[]))?;
    assert_mentions(status, &["no receive posted", "rnr_retries"]);
    Ok(())
}

fn dead_peer<E: End>(device: &Device) -> Result<()> {
    let setup = Setup::default().options(|options| {
        options.ack_timeout = AckTimeout::at_least(Duration::from_millis(8));
    });
    let (mut a, b) = E::pair_with(device, &setup)?;
    if has(a.pd(), Features::ENDPOINT_CONNECT) {
        drop(b);
        a.post_inline(1, Op::Send, b"anyone?")?;
        assert_eq!(a.fails(1), Status::RETRY_EXCEEDED);
    } else {
        // The end of a managed connection is noticed without asking.
        a.recv(1, &[])?;
        drop(b);
        assert_eq!(a.fails(1), Status::FLUSHED);
    }
    assert_enters_error_state(a.handle());
    Ok(())
}

fn abort_flushes_both_queues<E: End>(device: &Device) -> Result<()> {
    let (mut a, _b, hold) = Hold::pair::<E>(device, &Setup::patient())?;
    for id in 0..5 {
        hold.send(&mut a, id)?;
        a.recv(5 + id, &[])?;
    }
    a.handle().abort()?;
    a.handle().abort()?;
    let mut outcomes: Vec<_> = (0..10).map_while(|_| a.wait(PATIENCE)).collect();
    // The sort is stable, so it keeps the order within each queue.
    outcomes.sort_by_key(|(id, _)| *id >= 5);
    assert_eq!(outcomes, (0..10).map(|id| (id, Err(Status::FLUSHED))).collect::<Vec<_>>());
    a.stays_quiet();
    Ok(())
}

fn flushes_point_to_the_first_failure(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let remote = Guarded::blank(b.pd(), 8)?;
    let mut pool = a.pd().buffer_pool(4, 8)?;
    let mut filled = || -> Result<_> {
        let mut buffer = pool.take()?;
        buffer.extend_from_slice(b"old")?;
        Ok(buffer)
    };
    a.qp.post_recv(filled()?, 3)?;
    let mut batch = a.qp.batch();
    batch.post_write(filled()?, with_bad_key(remote.target())?, 0)?;
    batch.post_read(filled()?, remote.target(), 1)?;
    batch.post_send(filled()?, 2)?;
    batch.submit();

    let mut completions = take_completions(&mut a.cq, 4);
    completions.sort_by_key(|completion| completion.tag());
    let expected: [(_, _, &[u8]); 4] = [
        (Opcode::WRITE, Status::REMOTE_ACCESS, b"old"),
        (Opcode::READ, Status::FLUSHED, b""),
        (Opcode::SEND, Status::FLUSHED, b"old"),
        (Opcode::RECV, Status::FLUSHED, b""),
    ];
    for (completion, expected) in completions.into_iter().zip(expected) {
        let error = completion.result().unwrap_err();
        assert_eq!((completion.opcode(), error.status(), completion.bytes()), expected);
        assert_eq!(error.first_failure(), Some(Status::REMOTE_ACCESS), "{completion:?}");
        assert_mentions(error, &["WRITE", "the key is wrong"]);
    }
    assert_eq!(a.recv(4, &[]), Err(PostError::WrongState { state: QpState::ERR }));
    assert_all_back(&mut pool);
    Ok(())
}

fn unsignalled_failure_is_reported(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair(device)?;
    let (source, target) = (Guarded::holding(a.pd(), b"bytes")?, Guarded::blank(b.pd(), 8)?);
    let denied = with_bad_key(target.target())?;
    // Where completions are not ordered, an unsignalled write is forgotten once it has left.
    let op = if has(a.pd(), Features::ORDERED_COMPLETIONS) { Op::Write } else { Op::Read };
    a.is_refused(1, DENIED, |a| a.post_exactly(1, op(denied), source.all(), SendFlags::empty()))?;
    target.assert_untouched();
    Ok(())
}

fn defaults_give_up_on_a_missing_receive(device: &Device) -> Result<()> {
    let (mut a, _b) = Safe::pair(device)?;
    let start = Instant::now();
    a.post(1, Op::Send, &[])?;
    assert_eq!(a.fails(1), Status::RNR_RETRY_EXCEEDED);
    assert!(start.elapsed() >= Duration::from_millis(200), "it waited {:?}", start.elapsed());
    Ok(())
}

fn one_failed_connection_spares_the_others(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let cq = pd.context().create_cq(8)?;
    let builder = pd.rc_queue_pair(&cq).depth(2);
    let (mut doomed, mut healthy) = (builder.build()?, Safe { qp: builder.build()?, cq });
    let mut peer = Safe::open(device, &Setup::default())?;
    connect(&healthy.qp, &peer.qp)?;
    connect_to_itself(&doomed)?;
    doomed.post_read(pd.buffer(8)?, with_bad_key(Guarded::blank(&pd, 8)?.target())?, 1)?;
    let failed = next_completion(&mut healthy.cq);
    assert_eq!((failed.queue_pair(), failed.result().is_err()), (doomed.id(), true));
    exchange(&mut healthy, &mut peer)
}
