//! Posts that the library refuses. None of them may reach the peer, then or later.
#![allow(unsafe_code)]

use rdma_verbs::raw::{LocalKey, SendFlags, SendRequest, Sge};
use rdma_verbs::{Access, Device, ErrorKind, Features, Piece, PostError, QpState, Status};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: too_many_pieces, read_without_a_read_depth);
    cases!(suite:
        lengths_that_sum_past_32_bits,
        raw_message_above_the_port_limit,
        safe_list_that_sums_past_32_bits,
        memory_of_another_domain,
        ranges_that_are_too_short,
        frozen_piece_in_a_sink,
        safe_posts_after_an_abort,
    );
}

fn too_many_pieces<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let (limits, byte) = (a.handle().limits(), a.pd().region(1, Access::empty())?);
    let list = |limit: u32| vec![byte.clone(); limit as usize + 1];
    let error = |limit: u32| Err(PostError::TooManyPieces { pieces: limit as usize + 1, limit });
    assert_eq!(a.post(1, Op::Send, &list(limits.send_pieces)), error(limits.send_pieces));
    assert_eq!(a.recv(2, &list(limits.recv_pieces)), error(limits.recv_pieces));
    exchange(&mut a, &mut b)?;
    exchange(&mut b, &mut a)
}

fn read_without_a_read_depth<E: End>(device: &Device) -> Result<()> {
    let setup = Setup::default().options(|options| options.read_depth = Some(0));
    let (mut a, b) = E::pair_with(device, &setup)?;
    let (local, remote) = (Guarded::holding(a.pd(), b"writable")?, Guarded::blank(b.pd(), 8)?);
    for op in [Op::Read(remote.target()), Op::FetchAdd(remote.target(), 1)] {
        assert_eq!(a.post(1, op, local.all()), Err(PostError::NoReadDepth));
    }
    a.post(2, Op::Write(remote.target()), local.all())?;
    a.succeeds(2);
    remote.assert_holds(b"writable");
    Ok(())
}

/// A piece at an address that is never mapped, so that any use of it shows.
fn phantom(length: u32) -> Sge {
    Sge { address: 8, length, key: LocalKey(0) }
}

fn lengths_that_sum_past_32_bits(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair(device)?;
    // In 32 bits their sum is 8.
    let pieces = [phantom(u32::MAX), phantom(9)];
    const SUM: u64 = (1 << 32) + 8;
    let send = SendRequest::send(1, &pieces);
    // SAFETY: a refused request touches no memory, and any other outcome is the bug under test.
    let errors = unsafe {
        [
            a.qp.post_send(send.with_flags(SendFlags::INLINE)),
            a.qp.post_send(send),
            a.qp.post_recv(2, &pieces),
        ]
    };
    assert!(
        matches!(
            errors,
            [
                Err(PostError::InlineTooLong { length: SUM, .. }),
                Err(PostError::MessageTooLong { length: SUM, .. }),
                Err(PostError::MessageTooLong { length: SUM, .. }),
            ]
        ),
        "{errors:?}"
    );
    exchange(&mut a, &mut b)?;
    exchange(&mut b, &mut a)
}

fn raw_message_above_the_port_limit(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair(device)?;
    let limit = a.pd().context().query_port(1)?.max_msg_sz;
    // SAFETY: a refused request touches no memory, and any other outcome is the bug under test.
    let refused = unsafe { a.qp.post_send(SendRequest::send(1, &[phantom(limit), phantom(1)])) };
    let phrases = ["max_msg_sz", &limit.to_string(), &(u64::from(limit) + 1).to_string()];
    assert_error(refused, ErrorKind::LimitExceeded, &phrases);
    exchange(&mut a, &mut b)
}

fn safe_list_that_sums_past_32_bits(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let region = a.pd().region(1 << 20, Access::empty())?;
    let mut list = vec![region.clone(); 1 << 12];
    list.push(region.slice(..8)?);
    for refused in [a.post(1, Op::Send, &list), a.recv(2, &list)] {
        assert_error(refused, ErrorKind::LimitExceeded, &[]);
    }
    exchange(&mut a, &mut b)
}

fn memory_of_another_domain(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let remote = Guarded::blank(b.pd(), 8)?;
    for stranger in [b.pd().clone(), device.open()?.alloc_pd()?] {
        let rejected = a.qp.post_send(buffer_of(&stranger, b"foreign")?, 1).unwrap_err();
        assert_eq!(
            (rejected.error, &rejected.memory[..]),
            (PostError::ForeignMemory, &b"foreign"[..])
        );
        let list: Vec<Piece> = vec![a.pd().buffer(8)?.into(), rejected.memory.into()];
        for error in [
            refusal(a.qp.post_recv(list, 2)),
            refusal(a.qp.post_send(stranger.frozen(b"x", Access::empty())?, 3)),
            refusal(a.qp.post_read(stranger.region(8, Access::empty())?, remote.target(), 4)),
            a.qp.recv.replenish(&mut stranger.buffer_pool(1, 8)?, 5).unwrap_err(),
        ] {
            assert_eq!(error, PostError::ForeignMemory);
        }
    }
    exchange(&mut a, &mut b)?;
    exchange(&mut b, &mut a)
}

fn ranges_that_are_too_short(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let (local, remote) = (Guarded::holding(a.pd(), &[1; 10])?, Guarded::blank(b.pd(), 11)?);
    let short = remote.target().slice(..7)?;
    for (op, error) in [
        (Op::Write(short), PostError::RemoteTooShort { needed: 10, available: 7 }),
        (Op::FetchAdd(short, 1), PostError::RemoteTooShort { needed: 8, available: 7 }),
        (Op::Read(remote.target()), PostError::LocalTooShort { needed: 11, available: 10 }),
    ] {
        assert_eq!(a.post(1, op, local.all()), Err(error));
    }
    exchange(&mut a, &mut b)?;
    remote.assert_untouched();
    Ok(())
}

fn frozen_piece_in_a_sink(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let remote = Guarded::blank(b.pd(), 8)?;
    let list: Vec<Piece> =
        vec![a.pd().buffer(4)?.into(), a.pd().frozen(b"fixed", Access::empty())?.into()];
    let rejected = a.qp.post_recv(list, 1).unwrap_err();
    assert_eq!((rejected.error, rejected.memory.len()), (PostError::ReadOnlySink, 2));
    assert_eq!(
        refusal(a.qp.post_read(rejected.memory, remote.target(), 2)),
        PostError::ReadOnlySink
    );
    a.stays_quiet();
    Ok(())
}

fn safe_posts_after_an_abort(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    b.recv(1, &[])?;
    a.qp.abort()?;
    let failed = Err(PostError::WrongState { state: QpState::ERR });
    assert_eq!((a.post(2, Op::Send, &[]), a.recv(3, &[])), (failed, failed));
    if has(b.pd(), Features::ENDPOINT_CONNECT) {
        b.stays_quiet();
    } else {
        // The abort has ended the managed connection.
        assert_eq!(b.fails(1), Status::FLUSHED);
    }
    drop(a.qp);
    take_completions(&mut a.cq, 0);
    Ok(())
}
