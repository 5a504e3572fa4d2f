//! Every posted buffer comes back exactly once, and a closed connection leaves nothing behind.

use crate::pool::assert_all_back;
use rdma_verbs::{Device, QueuePair, Status};
use rdma_verbs_tests::*;
use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::Instant;
use std::{hint, mem};

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: connections_leave_nothing_behind);
    cases!(suite:
        done_failed_or_cancelled,
        closing_keeps_what_had_completed,
        closes_with_its_last_handle,
        room_returns_with_the_last_completion,
        one_queue_serves_connections_for_ever,
        dropped_poller_returns_the_buffers,
        panic_while_holding_completions,
        forgotten_iterator_loses_nothing.leaks(),
        leak_check_sees_a_leak.unsanitized(),
    );
}

fn connections_leave_nothing_behind<E: End>(device: &Device) -> Result<()> {
    let before = Resources::baseline(device)?;
    for round in 0..5 {
        let (mut a, mut b) = E::pair_with(device, &Setup::patient())?;
        exchange(&mut a, &mut b)?;
        a.recv(1, Guarded::blank(a.pd(), 8)?.all())?;
        a.post(2, Op::Send, Guarded::blank(a.pd(), 8)?.all())?;
        drop((a, b));
        before.assert_restored(round)?;
    }
    Ok(())
}

/// Random traffic ends by an abort, a failure or a close, at a random moment.
fn done_failed_or_cancelled(device: &Device) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut statuses = HashSet::new();
    for round in 0..30 {
        let (mut a, mut b, hold) = Hold::pair::<Safe>(device, &Setup::patient().depth(16))?;
        let (remote, mut pool) = (Guarded::blank(b.pd(), 64)?, a.pd().buffer_pool(16, 64)?);
        let mut posted = HashSet::new();
        for tag in 0..16 {
            let mut buffer = pool.take()?;
            buffer.resize(64, tag as u8)?;
            posted.insert((tag, buffer.as_ptr()));
            match if tag == 0 { 0 } else { random.u8(..4) } {
                0 => a.qp.post_write(buffer, remote.target(), tag)?,
                1 => a.qp.post_read(buffer, remote.target(), tag)?,
                2 => a.qp.post_send(buffer, tag)?,
                _ => a.qp.post_recv(buffer, tag)?,
            }
        }
        let mut completions = vec![next_completion(&mut a.cq)];
        match round % 3 {
            0 => a.qp.abort()?,
            // Too short for any of the sends.
            1 => b.recv(0, &[]).map(|()| hold.release())?,
            _ => {}
        }
        if round % 3 != 2 {
            completions.extend(a.cq.wait(QUIET)?.take(random.usize(..16)));
        }
        drop(a.qp);
        completions.extend(take_completions(&mut a.cq, 16 - completions.len()));
        for completion in completions {
            statuses.insert(
                completion.result().map_or_else(|error| error.status(), |_| Status::SUCCESS),
            );
            assert!(
                posted.remove(&(completion.tag(), completion.bytes().as_ptr())),
                "{completion:?}"
            );
        }
        assert_all_back(&mut pool);
        assert_all_room_is_back(&mut a.cq);
    }
    let closing = closing_status(&device.open()?.alloc_pd()?);
    assert!(statuses.is_superset(&[Status::SUCCESS, Status::FLUSHED, closing].into()));
    Ok(())
}

fn closing_keeps_what_had_completed(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair_with(device, &Setup::default().depth(4))?;
    // Part of the way round the ring, so that the oldest slot is not the first.
    exchange(&mut a, &mut b)?;
    for tag in 0..4 {
        b.qp.post_recv(buffer_of(b.pd(), b"previous")?, tag)?;
    }
    a.post_inline(9, Op::Send, b"arrived")?;
    a.succeeds(9);
    drop(b.cq.wait(PATIENCE)?);
    let (id, closing) = (b.qp.id(), closing_status(b.pd()));
    drop(b.qp);
    for (tag, completion) in (0..).zip(take_completions(&mut b.cq, 4)) {
        assert_eq!((completion.queue_pair(), completion.tag()), (id, tag));
        let outcome = (completion.result().map_err(|error| error.status()), completion.bytes());
        assert_eq!(
            outcome,
            if tag == 0 { (Ok(7), &b"arrived"[..]) } else { (Err(closing), &[][..]) }
        );
    }
    Ok(())
}

fn closes_with_its_last_handle(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let (handle, Safe { qp: QueuePair { send, mut recv }, mut cq }) = (b.qp.handle(), b);
    recv.post_recv(handle.pd().buffer(16)?, 1)?;
    recv.post_recv(handle.pd().buffer(16)?, 2)?;
    drop((send, recv));
    a.post_inline(3, Op::Send, b"still open")?;
    assert_eq!(take_completions(&mut cq, 1)[0].bytes(), b"still open");
    drop(handle);
    let closing = closing_status(a.pd());
    assert_eq!(take_completions(&mut cq, 1)[0].result().unwrap_err().status(), closing);
    Ok(())
}

fn room_returns_with_the_last_completion(device: &Device) -> Result<()> {
    let mut end = Safe::open(device, &Setup::default().depth(4))?;
    end.recv(1, &[])?;
    end.recv(2, &[])?;
    let pd = end.pd().clone();
    drop(end.qp);
    // The send queue was idle, so its room is back at once.
    for _ in 0..2 {
        assert_eq!(end.cq.available(), 4);
        next_completion(&mut end.cq);
    }
    // What the device has flushed as it closed is settled by the next poll.
    if closing_status(&pd) == Status::FLUSHED {
        take_completions(&mut end.cq, 0);
    }
    assert_eq!(end.cq.available(), 8);
    Ok(())
}

fn one_queue_serves_connections_for_ever(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let mut cq = pd.context().create_cq(16)?;
    let (builder, mut pool) = (pd.rc_queue_pair(&cq).depth(4), pd.buffer_pool(5, 8)?);
    let mut identities = HashSet::new();
    let mut after_the_first = None;
    for round in 0..100u64 {
        let (mut client, mut server) = (builder.build()?, builder.build()?);
        assert!(identities.insert(client.id()) && identities.insert(server.id()));
        assert_eq!(server.recv.replenish(&mut pool, 0)?, 4);
        connect(&client, &server)?;
        let mut message = pool.take()?;
        message.extend_from_slice(&round.to_ne_bytes())?;
        client.post_send(message, 1)?;
        for completion in take_completions(&mut cq, 2) {
            assert_eq!(completion.bytes(), round.to_ne_bytes());
        }
        drop((client, server));
        take_completions(&mut cq, 3);
        // A queue pair that siw has flushed keeps its room until a poll after its close.
        let start = Instant::now();
        while cq.available() < 16 {
            assert!(cq.poll().next().is_none() && start.elapsed() < PATIENCE);
            thread::yield_now();
        }
        if round == 0 {
            // The first wait makes a descriptor, unless it has no need to sleep.
            cq.arm()?;
            after_the_first = Some(Resources::now()?);
        }
    }
    // On shm0 a thread lets go of a connection's socket and mapping, a moment after the close.
    let (before, start) = (after_the_first.expect("a round was run"), Instant::now());
    while let now = Resources::now()?
        && !now.is_within(&before)
    {
        assert!(start.elapsed() < PATIENCE, "{now:?} after {before:?}");
        thread::sleep(QUIET);
    }
    Ok(())
}

fn dropped_poller_returns_the_buffers(device: &Device) -> Result<()> {
    for poller_goes_first in [true, false] {
        let mut end = Safe::open(device, &Setup::default())?;
        let mut pool = end.pd().buffer_pool(8, 8)?;
        end.qp.recv.replenish(&mut pool, 0)?;
        if poller_goes_first {
            drop(end.cq);
            assert!(pool.take().is_err(), "the device still has the buffers");
            drop(end.qp);
        } else {
            drop((end.qp, end.cq));
        }
        assert_all_back(&mut pool);
    }
    Ok(())
}

/// A connection whose receiver has eight one-byte messages queued: 0, 1, 2 and so on.
fn with_eight_queued(device: &Device) -> Result<(Safe, Safe, rdma_verbs::BufferPool)> {
    let (mut a, mut b) = Safe::pair(device)?;
    let mut pool = b.pd().buffer_pool(8, 1)?;
    b.qp.recv.replenish(&mut pool, 0)?;
    for number in 0..8 {
        a.post_inline(0, Op::Send, &[number])?;
        a.succeeds(0);
    }
    await_delivery(&mut a, b.pd())?;
    Ok((a, b, pool))
}

fn messages(end: &mut Safe, count: usize) -> Vec<u8> {
    take_completions(&mut end.cq, count).iter().map(|completion| completion.bytes()[0]).collect()
}

fn panic_while_holding_completions(device: &Device) -> Result<()> {
    let (mut a, mut b, mut pool) = with_eight_queued(device)?;
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let mut held = Vec::new();
        for completion in b.cq.wait(PATIENCE).unwrap() {
            if hint::black_box(held.push_mut(completion)).bytes() == [2] {
                panic::resume_unwind(Box::new("in the poll loop"));
            }
        }
    }));
    assert!(outcome.is_err());
    assert_eq!(messages(&mut b, 5), [3, 4, 5, 6, 7]);
    assert_all_back(&mut pool);
    exchange(&mut a, &mut b)
}

fn forgotten_iterator_loses_nothing(device: &Device) -> Result<()> {
    let (_a, mut b, _pool) = with_eight_queued(device)?;
    let mut completions = mem::ManuallyDrop::new(b.cq.wait(PATIENCE)?);
    mem::forget(completions.next());
    assert_eq!(messages(&mut b, 7), [1, 2, 3, 4, 5, 6, 7]);
    Ok(())
}

fn leak_check_sees_a_leak(device: &Device) -> Result<()> {
    let before = Resources::now()?;
    let mut end = Safe::open(device, &Setup::default())?;
    end.qp.post_recv(end.pd().buffer(8)?, 0)?;
    mem::forget(end);
    let after = Resources::now()?;
    assert!(after.descriptors > before.descriptors && after.mapped_bytes > before.mapped_bytes);
    Ok(())
}
