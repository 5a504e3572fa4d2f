//! Many requests with one doorbell.
#![allow(unsafe_code)]

use crate::send::cut;
use rdma_verbs::raw::{BatchError, SendRequest, Sge};
use rdma_verbs::{Device, Inline, PostError, Status};
use rdma_verbs_tests::*;
use std::{mem, slice};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        room_for_a_raw_batch_is_known_beforehand.own_commands(),
        eight_raw_sends_into_room_for_five,
        eight_raw_receives_into_room_for_five,
        raw_batch_stops_at_a_bad_request,
        each_request_has_its_completion,
        refusal_keeps_the_earlier_requests,
        forgotten_batch_loses_nothing,
    );
}

/// The first `count` words of `memory`, as one piece each.
fn words(end: &mut Raw, memory: &Guarded, count: usize) -> Result<Vec<Sge>> {
    let pieces: Vec<_> = (0..count).map(|index| (8 * index, 8)).collect();
    Ok(end.lend(&cut(memory, &pieces)?))
}

fn eight_raw_sends_into_room_for_five(device: &Device) -> Result<()> {
    let (mut a, mut b, hold) = Hold::pair::<Raw>(device, &Setup::patient().depth(8))?;
    let depth = a.qp.limits().send_depth;
    let waiting = u64::from(depth + 1 - hold.room_of_send::<Raw>()) - 5;
    let bytes = pattern(1, 64);
    let (source, target) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), 64)?);
    hold.send(&mut a, 0)?;
    for id in 1..waiting {
        a.post(id, Op::Write(target.target()), &[])?;
    }
    let pieces = words(&mut a, &source, 8)?;
    let requests = (0..).zip(&pieces).map(|(index, piece)| {
        let to = target.target().slice(8 * index..).unwrap().start();
        SendRequest::write(waiting + index, slice::from_ref(piece), to)
    });
    // SAFETY: the pieces were lent.
    let outcome = unsafe { a.qp.send.post_batch(requests) };
    assert_eq!(outcome, Err(BatchError { accepted: 5, error: PostError::QueueFull { depth } }));

    hold.recv(&mut b, 0)?;
    hold.release();
    for id in 0..waiting + 5 {
        a.succeeds(id);
    }
    a.post(99, Op::Write(target.target()), &[])?;
    a.succeeds(99);
    target.assert_holds(&bytes[..40]);
    Ok(())
}

fn eight_raw_receives_into_room_for_five(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair_with(device, &Setup::patient().depth(8))?;
    let depth = b.qp.limits().recv_depth;
    let waiting = u64::from(depth) - 5;
    for id in 0..waiting {
        b.recv(id, &[])?;
    }
    let (bytes, sink) = (pattern(1, 64), Guarded::blank(b.pd(), 64)?);
    let pieces = words(&mut b, &sink, 8)?;
    // SAFETY: the pieces were lent.
    let outcome = unsafe { b.qp.recv.post_batch((waiting..).zip(pieces.chunks(1))) };
    assert_eq!(outcome, Err(BatchError { accepted: 5, error: PostError::QueueFull { depth } }));

    let messages = (0..waiting).map(|_| &[][..]).chain(bytes.chunks(8).take(5));
    for (id, message) in (0..).zip(messages) {
        a.post_inline(id, Op::Send, message)?;
        a.succeeds(id);
        b.succeeds(id);
    }
    a.post_inline(99, Op::Send, b"too many")?;
    b.stays_quiet();
    sink.assert_holds(&bytes[..40]);
    Ok(())
}

fn raw_batch_stops_at_a_bad_request(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair(device)?;
    let limit = a.qp.limits().send_pieces;
    let count = limit as usize + 1;
    let bytes = pattern(1, 8 * count);
    let (source, target) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), 8 * count)?);
    let (pieces, to) = (words(&mut a, &source, count)?, target.target().start());
    let lists = [&pieces[..1], &pieces, &pieces[1..2]];
    // SAFETY: the pieces were lent.
    let outcome = unsafe {
        a.qp.send.post_batch([])?;
        a.qp.send.post_batch((0..).zip(lists).map(|(id, list)| SendRequest::write(id, list, to)))
    };
    let error = PostError::TooManyPieces { pieces: count, limit };
    assert_eq!(outcome, Err(BatchError { accepted: 1, error }));
    a.succeeds(0);
    a.stays_quiet();
    target.assert_holds(&bytes[..8]);
    Ok(())
}

fn each_request_has_its_completion(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let pd = a.pd().clone();
    let target = Guarded::blank(b.pd(), 7)?;
    b.qp.post_recv(b.pd().buffer(16)?, 9)?;
    let mut batch = a.qp.batch();
    batch.post_write(buffer_of(&pd, b"written")?, target.target(), 0)?;
    batch.post_read(pd.buffer(16)?, target.target(), 1)?;
    batch.post_send(Inline(b"sent"), 2)?;
    b.stays_quiet();
    target.assert_untouched();
    batch.submit();

    let expected: [&[u8]; 3] = [b"written", b"written", b""];
    let completions = take_in_posting_order(&mut a.cq, 3);
    for ((tag, bytes), completion) in (0..).zip(expected).zip(completions) {
        completion.result()?;
        assert_eq!((completion.tag(), completion.bytes()), (tag, bytes));
    }
    assert_eq!(next_completion(&mut b.cq).bytes(), b"sent");
    Ok(())
}

fn refusal_keeps_the_earlier_requests(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair_with(device, &Setup::default().depth(5))?;
    let (pd, bytes, target) = (a.pd().clone(), pattern(1, 64), Guarded::blank(b.pd(), 64)?);
    let mut batch = a.qp.batch();
    for (tag, word) in (0..).zip(bytes.chunks(8)) {
        let posted =
            batch.post_write(buffer_of(&pd, word)?, target.target().slice(8 * tag..)?, tag);
        let refused = posted.err().map(|rejected| (rejected.error, rejected.memory.to_vec()));
        assert_eq!(refused, (tag >= 5).then(|| (PostError::QueueFull { depth: 5 }, word.to_vec())));
    }
    drop(batch);
    for tag in 0..5 {
        a.succeeds(tag);
    }
    target.assert_holds(&bytes[..40]);
    Ok(())
}

fn forgotten_batch_loses_nothing(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let (pd, target) = (a.pd().clone(), Guarded::blank(b.pd(), 8)?);
    let forget_one = |a: &mut Safe, bytes, tag| -> Result<()> {
        let mut batch = a.qp.batch();
        batch.post_write(buffer_of(&pd, bytes)?, target.target(), tag)?;
        mem::forget(batch);
        Ok(())
    };
    forget_one(&mut a, b"late", 1)?;
    a.post(2, Op::Write(target.target()), &[])?;
    a.succeeds(1);
    a.succeeds(2);

    forget_one(&mut a, b"never", 3)?;
    drop(a.qp);
    let cancelled = next_completion(&mut a.cq);
    assert_eq!(cancelled.result().unwrap_err().status(), Status::CANCELLED);
    assert_eq!(cancelled.bytes(), b"never");
    // shm0 starts on a request before its doorbell.
    if device.provider() != Some(rdma_verbs::Provider::Shm) {
        target.assert_holds(b"late");
    }
    Ok(())
}

fn room_for_a_raw_batch_is_known_beforehand(device: &Device) -> Result<()> {
    let (mut end, peer) = Raw::pair(device)?;
    let target = peer.pd().region(8, rdma_verbs::Access::REMOTE_WRITE)?;
    let depth = end.qp.limits().send_depth as usize;
    for id in 0..3 {
        let full = rdma_verbs::PostError::QueueFull { depth: depth as u32 };
        assert_eq!(end.qp.send.check_room(depth + 1), Err(full));
        end.qp.send.check_room(depth)?;
        end.post_inline(id, Op::Write(target.remote()?), b"lap")?;
        end.succeeds(id);
    }
    Ok(())
}
