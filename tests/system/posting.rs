//! Posts that the library refuses, and completions as an adapter writes them.

use crate::{fake, looped};
use rdma_verbs::raw::{BatchError, SendRequest};
use rdma_verbs::{Access, Completion, Inline, NativeHandle, PostError, RemoteKey, Request, Status};
use rdma_verbs_tests::*;
use std::ffi::c_int;

#[test]
fn refused_sends_come_back_flushed_and_in_order() -> Result<()> {
    let context = fake::open("fake_ib0")?;
    let (mut qp, mut cq) = looped(&context)?;
    let (pd, target) = (qp.pd().clone(), qp.pd().region(8, Access::REMOTE_WRITE)?);
    fake::refuse(&context, 2, libc::EINVAL);
    let mut batch = qp.batch();
    for (tag, bytes) in (0..).zip([b"one", b"two", b"six"]) {
        batch.post_write(buffer_of(&pd, bytes)?, target.remote()?, tag)?;
    }
    batch.submit();

    let done = take_completions(&mut cq, 3);
    let bytes: Vec<_> = done.iter().map(|completion| completion.bytes()).collect();
    assert_eq!(bytes, [b"one", b"two", b"six"]);
    done[0].result()?;
    assert_mentions(done[1].result().unwrap_err(), &["os error 22"]);
    assert!(done[2].result().is_err());
    assert_eq!(&target.to_vec()[..3], b"one");
    Ok(())
}

#[test]
fn a_refused_receive_comes_back_flushed() -> Result<()> {
    let context = fake::open("fake_ib0")?;
    let (mut qp, mut cq) = looped(&context)?;
    fake::refuse(&context, 1, libc::ENOMEM);
    qp.post_recv(qp.pd().buffer(8)?, 5)?;
    let completion = next_completion(&mut cq);
    assert_eq!(completion.result().unwrap_err().status(), Status::FLUSHED);
    assert_eq!(completion.into_buffer().map(|buffer| buffer.capacity()), Some(8));
    Ok(())
}

#[test]
fn a_raw_refusal_is_counted_and_the_queue_pair_goes_on() -> Result<()> {
    let context = fake::open("fake_ib0")?;
    let mut end = Raw::new(context.alloc_pd()?, &Setup::default().depth(8))?;
    end.qp.connect(&end.qp.endpoint()?)?;
    let target = end.pd().region(8, Access::REMOTE_WRITE)?;
    let write = Op::Write(target.remote()?);

    fake::refuse(&context, 3, -libc::ENOMEM);
    // SAFETY: they have no pieces.
    let outcome =
        unsafe { end.qp.send.post_batch((0..5).map(|id| SendRequest::new(id, write.into(), &[]))) };
    assert_eq!(outcome, Err(BatchError { accepted: 2, error: PostError::QueueFull { depth: 8 } }));
    fake::refuse(&context, 1, libc::EINVAL);
    assert_eq!(end.post(5, write, &[]), Err(PostError::Library { errno: libc::EINVAL }));

    // The library aborts at an empty piece.
    end.post(6, write, &[target.slice(..0)?, target.slice(4..)?])?;
    for id in [0, 1, 6] {
        end.succeeds(id);
    }
    Ok(())
}

#[test]
fn only_the_flag_for_it_reports_an_invalidation() -> Result<()> {
    let (mut qp, mut cq) = looped(&fake::open("fake_ib0")?)?;
    qp.post_recv((), 0)?;
    qp.post_recv((), 1)?;
    qp.post_send((), 2)?;
    qp.post(Request::send_and_invalidate((), RemoteKey(9)), 3)?;
    let keys: Vec<_> = take_completions(&mut cq, 4).iter().map(|done| done.invalidated()).collect();
    assert_eq!(keys, [None, None, Some(RemoteKey(9)), None]);
    Ok(())
}

/// The completion ring then reaches its end again and again.
#[test]
fn a_poller_that_never_catches_up_misses_nothing() -> Result<()> {
    let (mut qp, mut cq) = looped(&fake::open("fake_ib0")?)?;
    let target = qp.pd().region(8, Access::REMOTE_WRITE)?;
    for tag in 0..500u64 {
        qp.post_write(Inline(&tag.to_ne_bytes()), target.remote()?, tag)?;
        assert_eq!(target.load(0)?, tag);
        if tag >= 5 {
            assert_eq!(cq.poll().next().map(|done| done.tag()), Some(tag - 5));
        }
    }
    Ok(())
}

#[test]
fn a_failed_poll_ends_the_wait_for_what_it_lost() -> Result<()> {
    let context = fake::open("fake_ib0")?;
    let (mut qp, mut cq) = looped(&context)?;
    let target = qp.pd().region(8, Access::REMOTE_WRITE)?;
    qp.post_write(Inline(b"lost"), target.remote()?, 0)?;
    cq.check()?;
    // SAFETY: that is its type.
    let fail_poll = unsafe { fake::vendor::<extern "C" fn(NativeHandle)>("fake_fail_poll") };
    fail_poll(context.native_handle());
    assert_mentions(cq.wait_one(PATIENCE).unwrap_err(), &["failed a poll with -2"]);
    assert!(cq.check().is_err() && cq.arm().is_err());

    qp.post_write(Inline(b"kept"), target.remote()?, 1)?;
    assert_eq!(cq.wait_one(PATIENCE)?.tag(), 1);
    Ok(())
}

/// An entry that a failed poll left queued would name a slot that has been freed since.
#[test]
fn failed_polls_do_not_end_a_closed_queue_pairs_request_twice() -> Result<()> {
    for (failures, expected) in [(2, Ok(())), (1000, Err(Status::CANCELLED))] {
        let context = fake::open("fake_ib0")?;
        // SAFETY: that is its type.
        let jam = unsafe { fake::vendor::<extern "C" fn(NativeHandle, c_int)>("fake_jam_polls") };
        let (mut qp, mut cq) = looped(&context)?;
        qp.post_recv(qp.pd().buffer(8)?, 0)?;
        qp.post_send(buffer_of(qp.pd(), b"once")?, 1)?;
        drop(qp);

        let mut outcomes = Vec::new();
        for failures in [failures, 0] {
            jam(context.native_handle(), failures);
            let outcome =
                |done: Completion| done.result().map(drop).map_err(|error| error.status());
            outcomes.extend(cq.poll().map(outcome));
        }
        assert_eq!(outcomes, [expected; 2]);
        assert!(cq.check().is_err());
    }
    Ok(())
}

/// siw does that to a read that was about to leave.
#[test]
fn a_second_flush_of_a_request_still_finds_its_slot() -> Result<()> {
    let context = fake::open("fake_iw0")?;
    let mut cq = context.create_cq(16)?;
    let mut qp = context.alloc_pd()?.rc_queue_pair(&cq).depth(8).build()?;
    qp.post_recv(qp.pd().buffer(8)?, 5)?;
    qp.abort()?;
    // SAFETY: that is its type.
    let repeat = unsafe { fake::vendor::<extern "C" fn(NativeHandle)>("fake_repeat_completion") };
    repeat(cq.native_handle());

    assert_eq!(cq.poll().next().map(|completion| completion.tag()), Some(5));
    drop(qp);
    assert_eq!(cq.available(), 8, "the receives' slots must stay, and so their room");
    assert_eq!(cq.poll().count(), 0);
    assert_eq!(cq.available(), 16);
    Ok(())
}
