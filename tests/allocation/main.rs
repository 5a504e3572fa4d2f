//! Posting and polling never call the allocator, from the very first request on.
#![allow(unsafe_code)]

mod counter;

use counter::{calls_in, live_bytes};
use rdma_verbs::raw::{SendFlags, SendOperation, SendRequest};
use rdma_verbs::{
    Access, Completion, Device, Features, Inline, Piece, PostError, ProtectionDomain, QpState,
    Region, RemoteKey, RemoteRegion, Request, Segment, Status,
};
use rdma_verbs_tests::*;
use std::hint::black_box;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

/// A device that lacks them gets other requests in their place.
const EVERY_OPERATION: Features = Features::ATOMICS.union(Features::IMMEDIATE_DATA);

/// Enough to go round every ring several times.
const ROUNDS: u64 = 20;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    cases!(suite:
        counter_counts,
        raw_traffic,
        raw_refusals_and_failures,
        safe_traffic,
        safe_lists_and_segments,
        safe_refusals,
        safe_failures,
        safe_waits,
    );
    cases_at_both_levels!(suite: connections_leave_the_heap_as_it_was);
    suite.also_on_roce();
    suite.run()
}

#[track_caller]
fn without_allocating<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (calls, outcome) = calls_in(work);
    let value = outcome?;
    assert_eq!(calls, 0, "calls to the allocator");
    Ok(value)
}

/// Polls until there is a completion. Unlike a wait, it runs nothing but the poll.
fn poll_for<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(completion) = poll() {
            return completion;
        }
        assert!(Instant::now() < deadline, "a completion is due");
        thread::sleep(Duration::from_micros(100));
    }
}

fn next(end: &mut Safe) -> Completion {
    poll_for(|| end.cq.poll().next())
}

fn next_status(end: &mut Raw) -> Status {
    poll_for(|| end.cq.poll().next())
        .result()
        .map_or_else(|failure| failure.status, |_| Status::SUCCESS)
}

fn nowhere() -> Result<RemoteRegion> {
    Ok(RemoteRegion::new(4096, 4096, RemoteKey(0x55))?)
}

/// How a read from [`nowhere`] ends. siw's peer only ends the connection.
fn denied(pd: &ProtectionDomain) -> Status {
    if has(pd, Features::ORDERED_COMPLETIONS) { Status::REMOTE_ACCESS } else { Status::FLUSHED }
}

fn counter_counts(device: &Device) -> Result<()> {
    let before = live_bytes();
    let (calls, block) = calls_in(|| black_box(vec![0u8; 100]));
    assert_eq!((calls, live_bytes()), (1, before + 100));
    assert_eq!(calls_in(|| drop(block)).0, 1);
    // It sees into the library too.
    assert!(calls_in(|| device.open()).0 > 0);
    Ok(())
}

fn raw_traffic(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair_with(device, &Setup::default().depth(8))?;
    let bytes = pattern(1, 16);
    let (source, scratch) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(a.pd(), 8)?);
    let (sink, remote) = (Guarded::blank(b.pd(), 16)?, Guarded::blank(b.pd(), 16)?);
    let list = a.lend(&[source.slice(..5)?, source.slice(5..)?]);
    let (word, into, at) = (a.lend(scratch.all()), b.lend(sink.all()), remote.target().start());
    let mut requests = [
        SendRequest::send(0, &list).with_flags(SendFlags::INLINE),
        SendRequest::new(0, SendOperation::Write { to: at, imm: Some(1) }, &list),
        SendRequest::read(0, &word, at),
        SendRequest::new(0, SendOperation::FetchAdd { word: at, add: 0 }, &word),
    ];
    if !has(a.pd(), EVERY_OPERATION) {
        (requests[1], requests[3]) = (SendRequest::write(0, &list, at), SendRequest::send(0, &[]));
    }
    without_allocating(|| {
        for _ in 0..ROUNDS {
            // SAFETY: the pieces were lent.
            unsafe {
                b.qp.post_recv(0, &into)?;
                b.qp.recv.post_batch([(0, &into[..]), (0, &[])])?;
                a.qp.post_send(SendRequest::send(0, &list))?;
                a.qp.send.post_batch(requests)?;
            }
            assert_eq!([(); 4].map(|()| next_status(&mut a)), [Status::SUCCESS; 4]);
            assert_eq!([(); 3].map(|()| next_status(&mut b)), [Status::SUCCESS; 3]);
        }
        Ok(())
    })?;
    sink.assert_holds(&bytes);
    scratch.assert_holds(&bytes[..8]);
    Ok(())
}

fn raw_refusals_and_failures(device: &Device) -> Result<()> {
    let (mut a, _b) = Raw::pair_with(device, &Setup::default().depth(2))?;
    let denied = denied(a.pd());
    let source = Guarded::blank(a.pd(), 8)?;
    let pieces = a.lend(source.all()).repeat(100);
    let bad_read = SendRequest::read(0, &pieces[..1], nowhere()?.start());
    without_allocating(|| {
        // SAFETY: the pieces were lent.
        unsafe {
            assert!(a.qp.post_send(SendRequest::send(0, &pieces)).is_err());
            assert!(a.qp.post_recv(0, &pieces).is_err());
            assert!(a.qp.recv.post_batch([(0, &[][..]); 100]).is_err());
            a.qp.post_send(bad_read)?;
        }
        let statuses = [(); 3].map(|()| next_status(&mut a));
        assert!(statuses.contains(&denied) && statuses.contains(&Status::FLUSHED));
        Ok(())
    })
}

fn safe_traffic(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair_with(device, &Setup::default().depth(7))?;
    let (mut near, mut far) = (a.pd().buffer_pool(4, 64)?, b.pd().buffer_pool(3, 64)?);
    let frozen = a.pd().frozen(b"a frozen message", Access::empty())?;
    let (region, remote) = (Guarded::blank(a.pd(), 16)?, Guarded::blank(b.pd(), 16)?);
    let (at, has_all) = (remote.target(), has(a.pd(), EVERY_OPERATION));
    without_allocating(|| {
        for round in 0..ROUNDS {
            b.qp.post_recv(far.take()?, 0)?;
            assert_eq!(b.qp.recv.replenish(&mut far, 0)?, 2);
            let mut message = near.take()?;
            message.extend_from_slice(&round.to_ne_bytes())?;
            a.qp.post_send(message, 0)?;
            a.qp.post_send(Inline(b"inline"), 0)?;
            let mut batch = a.qp.batch();
            let write = Request::write(frozen.slice(..)?, at);
            batch.post(if has_all { write.with_imm(1) } else { write }, 0)?;
            batch.post_read(Region::clone(&region), at, 0)?;
            if has_all {
                batch.post(Request::fetch_add(near.take()?, at, 0), 0)?;
                batch.post(Request::compare_swap(near.take()?, at, 0, 0), 0)?;
            } else {
                batch.post_read(near.take()?, at, 0)?;
                batch.post_send((), 0)?;
            }
            batch.submit();
            for _ in 0..6 {
                let completion = next(&mut a);
                black_box((completion.result()?, completion.fetched()));
            }
            assert_eq!(next(&mut b).bytes(), round.to_ne_bytes());
            assert_eq!(next(&mut b).bytes(), b"inline");
            assert_eq!(next(&mut b).imm(), has_all.then_some(1));
        }
        Ok(())
    })?;
    region.assert_holds(&frozen);
    Ok(())
}

fn safe_lists_and_segments(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair_with(device, &Setup::default().depth(7))?;
    let frozen = a.pd().frozen(&pattern(1, 50), Access::empty())?;
    let (back, remote) = (Guarded::blank(a.pd(), 50)?, Guarded::blank(b.pd(), 50)?);
    let source: Vec<Piece> = vec![buffer_of(a.pd(), b"head")?.into(), frozen.clone().into()];
    let sink: Vec<Piece> = vec![b.pd().buffer(4)?.into(), b.pd().buffer(50)?.into()];
    let plan = [0, 10, 20, 30, 40].map(|at| Segment {
        local_offset: at,
        remote_offset: at as u64,
        length: 10,
    });
    without_allocating(|| {
        let (mut source, mut sink) = (source, sink);
        for _ in 0..ROUNDS {
            b.qp.post_recv(sink, 0)?;
            a.qp.post_send(source, 0)?;
            let received = next(&mut b);
            assert_eq!(received.result()?, 54);
            sink = received.into_list().expect("a list was posted");
            source = next(&mut a).into_list().expect("a list was posted");

            a.qp.send.post_write_segments(frozen.clone(), remote.target(), &plan, 0)?;
            assert_eq!(next(&mut a).result()?, 50);
            a.qp.send.post_read_segments(Region::clone(&back), remote.target(), &plan, 0)?;
            assert_eq!(next(&mut a).result()?, 50);
        }
        Ok((source, sink))
    })?;
    back.assert_holds(&frozen);
    Ok(())
}

fn safe_refusals(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair_with(device, &Setup::default().depth(1))?;
    let mut unconnected = Safe::open(device, &Setup::default())?;
    let (mut own, mut foreign) = (a.pd().buffer_pool(1, 8)?, b.pd().buffer_pool(1, 8)?);
    let (region, remote) = (a.pd().region(8, Access::empty())?, nowhere()?);
    let list: Vec<Piece> = (0..3).map(|_| region.clone().into()).collect();
    without_allocating(|| {
        a.qp.post_recv(own.take()?, 0)?;
        assert!(own.take().is_err() && region.slice(..9).is_err());
        let rejected = a.qp.post_send(list, 0).unwrap_err();
        let errors = [
            rejected.error,
            refusal(a.qp.post_recv((), 0)),
            refusal(a.qp.post_send(foreign.take()?, 0)),
            refusal(a.qp.post_send(Inline(&[0; 33]), 0)),
            refusal(a.qp.post_read(region.clone(), remote, 0)),
            refusal(a.qp.send.post_write_segments(region.clone(), remote, &[], 0)),
            refusal(unconnected.qp.post_send((), 0)),
        ];
        use PostError::*;
        assert!(matches!(
            errors,
            [
                TooManyPieces { .. },
                QueueFull { .. },
                ForeignMemory,
                InlineTooLong { .. },
                LocalTooShort { .. },
                NoSegments,
                WrongState { .. },
            ]
        ));
        Ok(rejected)
    })
    .map(drop)
}

fn safe_failures(device: &Device) -> Result<()> {
    let (mut a, _b) = Safe::pair(device)?;
    let (mut pool, region) = (a.pd().buffer_pool(4, 8)?, a.pd().region(8, Access::empty())?);
    let plan = [Segment { local_offset: 0, remote_offset: 0, length: 8 }; 3];
    let denied = denied(a.pd());
    without_allocating(|| {
        a.qp.recv.replenish(&mut pool, 0)?;
        Ok(a.qp.send.post_read_segments(region.clone(), nowhere()?, &plan, 0)?)
    })?;
    if has(a.pd(), Features::ERROR_IS_FINAL) {
        // Whichever thread first learns of the failure notes the stranded work, and that allocates.
        await_while(|| Ok(a.qp.state()? != QpState::ERR))?;
    }
    without_allocating(|| {
        let statuses = [(); 5].map(|()| next(&mut a).result().unwrap_err().status());
        assert!(statuses.contains(&denied) && statuses.contains(&Status::FLUSHED));
        Ok(())
    })
}

fn safe_waits(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    without_allocating(|| {
        for _ in 0..ROUNDS {
            assert_eq!(b.cq.wait(Duration::ZERO)?.count(), 0);
            b.qp.post_recv((), 0)?;
            a.qp.post_send((), 0)?;
            a.cq.wait_one(PATIENCE)?.result()?;
            b.cq.wait_one(PATIENCE)?.result()?;
        }
        Ok(())
    })
}

fn connections_leave_the_heap_as_it_was<E: End>(device: &Device) -> Result<()> {
    let is_managed = !has(&device.open()?.alloc_pd()?, Features::ENDPOINT_CONNECT);
    let baseline = is_managed.then(|| Resources::baseline(device)).transpose()?;
    let connection = || -> Result<usize> {
        let (mut a, mut b) = E::pair_with(device, &Setup::patient())?;
        exchange(&mut a, &mut b)?;
        let memory = Guarded::blank(a.pd(), 8)?;
        a.recv(1, &[memory.slice(..4)?, memory.slice(4..)?])?;
        a.post(2, Op::Send, memory.all())?;
        drop((a, b, memory));
        baseline.iter().try_for_each(|baseline| baseline.assert_restored("a connection"))?;
        Ok(live_bytes())
    };
    let after_the_first = connection()?;
    for _ in 0..3 {
        let after_this = connection()?;
        if is_managed {
            // The connection manager's thread frees its share a moment later.
            await_while(|| Ok(live_bytes() > after_the_first))?;
        } else {
            assert_eq!(after_this, after_the_first);
        }
    }
    Ok(())
}
