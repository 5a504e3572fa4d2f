//! Where siw differs: it keeps no order, waits for no receive, and rides on a TCP stream.
#![allow(unsafe_code)]

use crate::pool::assert_all_back;
use nix::sys::signal::{SigHandler, Signal, signal};
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{
    Device, ErrorKind, Inline, Opcode, PostError, Provider, QpAttributes, QpState, Region,
    RemoteRegion, Request, Segment, Status,
};
use rdma_verbs_tests::*;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite:
        send_with_no_receive_ends_the_connection.only(Provider::Siw),
        missing_verbs_are_refused_by_name.only(Provider::Siw),
    );
    cases!(suite:
        probes_of_a_silent_peer_succeed.only(Provider::Siw),
        send_completes_ahead_of_a_long_read.only(Provider::Siw),
        single_requests_overtake_read_segments.only(Provider::Siw),
        refused_read_segment_confirms_none_after_it.only(Provider::Siw),
        work_posted_after_the_peer_has_gone_comes_back.only(Provider::Siw),
        send_with_invalidate_revokes_the_key.only(Provider::Siw),
        doorbell_is_skipped_while_the_driver_is_busy.only(Provider::Siw),
        sender_survives_its_sigpipe.only(Provider::Siw),
    );
}

fn send_with_no_receive_ends_the_connection<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair_with(device, &Setup::patient())?;
    let sink = Guarded::blank(b.pd(), 8)?;
    a.is_refused(1, &[], |a| a.post_inline(1, Op::Send, b"early"))?;
    assert_enters_error_state(b.handle());
    // Whether it is taken or not, a late receive gets nothing.
    if b.recv(2, sink.all()).is_ok() {
        assert!(b.wait(QUIET).is_none_or(|outcome| outcome == (2, Err(Status::FLUSHED))));
    }
    sink.assert_untouched();
    Ok(())
}

fn missing_verbs_are_refused_by_name<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let (local, remote) = (Guarded::blank(a.pd(), 8)?, Guarded::blank(b.pd(), 8)?);
    let (at, plain) = (remote.target(), SendFlags::empty());
    for (op, flags, name) in [
        (Op::SendImm(1), plain, "immediate data"),
        (Op::WriteImm(at, 1), plain, "immediate data"),
        (Op::FetchAdd(at, 1), plain, "atomics"),
        (Op::CompareSwap(at, 0, 1), plain, "atomics"),
        (Op::Read(at), SendFlags::FENCE, "fenced reads"),
    ] {
        assert_error(a.post_with(1, op, local.all(), flags), ErrorKind::Unsupported, &[name]);
    }
    let drain = QpAttributes { state: Some(QpState::SQD), ..QpAttributes::default() };
    assert_error(a.handle().modify(&drain), ErrorKind::Unsupported, &["draining"]);
    exchange(&mut a, &mut b)
}

fn probes_of_a_silent_peer_succeed(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    for tag in 0..20 {
        a.qp.post(Request::probe(), tag).map_err(|rejected| rejected.error)?;
    }
    for tag in 0..20 {
        assert_eq!(a.succeeds(tag).length, 0);
    }
    exchange(&mut a, &mut b)
}

fn send_completes_ahead_of_a_long_read(device: &Device) -> Result<()> {
    let (mut a, mut b, hold) = Hold::pair::<Safe>(device, &Setup::patient().depth(2))?;
    let (bytes, message) = (pattern(1, 1 << 20), pattern(2, 5000));
    let source = Guarded::holding(b.pd(), &bytes)?;
    b.qp.post_recv(b.pd().buffer(5000)?, 0)?;
    a.qp.post_read(a.pd().buffer(bytes.len())?, source.target(), 1)?;
    a.qp.post_send(buffer_of(a.pd(), &message)?, 2)?;

    let sent = take_completions(&mut a.cq, 1).remove(0);
    assert_eq!((sent.tag(), sent.opcode(), sent.result()?), (2, Opcode::SEND, 5000));
    let mut buffer = sent.into_buffer().expect("a buffer was posted");
    assert_bytes(&buffer, &message);
    // The buffer is the program's again, though its bytes have not arrived. The read keeps its slot.
    buffer.fill(0);
    assert_eq!(a.post(3, Op::Send, &[]), Err(PostError::QueueFull { depth: 2 }));

    hold.release();
    let read = next_completion(&mut a.cq);
    assert_eq!((read.tag(), read.opcode(), read.result()?), (1, Opcode::READ, bytes.len()));
    assert_bytes(read.bytes(), &bytes);
    assert_bytes(next_completion(&mut b.cq).bytes(), &message);
    exchange(&mut a, &mut b)
}

fn segments(count: usize, length: usize) -> Vec<Segment> {
    let at = |offset| Segment {
        local_offset: offset,
        remote_offset: offset as u64,
        length: length as u32,
    };
    (0..count).map(|index| at(index * length)).collect()
}

fn single_requests_overtake_read_segments(device: &Device) -> Result<()> {
    let (mut a, b, hold) = Hold::pair::<Safe>(device, &Setup::patient().depth(8))?;
    let (fetched, written, plan) = (pattern(1, 3 * 4096), pattern(2, 3 * 4096), segments(3, 4096));
    let (source, sink) = (Guarded::holding(b.pd(), &fetched)?, Guarded::blank(a.pd(), 3 * 4096)?);
    let (pages, target) =
        (Guarded::holding(a.pd(), &written)?, Guarded::blank(b.pd(), written.len())?);
    a.qp.send.post_read_segments(Region::clone(&sink), source.target(), &plan, 1)?;
    a.qp.send.post_write_segments(Region::clone(&pages), target.target(), &plan, 2)?;
    a.post(3, Op::Write(target.target()), &[])?;
    assert_eq!(a.succeeds(2), Report { opcode: Opcode::WRITE, length: written.len(), imm: None });
    a.succeeds(3);
    // No segment is sent by reference, so the peer gets what the pages held before.
    pages.write(0, &[0; 3 * 4096])?;

    hold.release();
    assert_eq!(a.succeeds(1), Report { opcode: Opcode::READ, length: fetched.len(), imm: None });
    sink.assert_holds(&fetched);
    target.assert_holds(&written);
    Ok(())
}

fn refused_read_segment_confirms_none_after_it(device: &Device) -> Result<()> {
    for bad in [0, 3, 7] {
        let (mut a, b) = Safe::pair_with(device, &Setup::default().depth(8))?;
        let bytes = pattern(1, 80);
        let (sink, source) = (Guarded::blank(a.pd(), 80)?, Guarded::holding(b.pd(), &bytes)?);
        let start = source.target().start();
        let inflated = RemoteRegion::new(start.address, 1 << 20, start.key)?;
        let mut plan = segments(8, 10);
        plan[bad].remote_offset = 1 << 19;
        a.qp.send.post_read_segments(Region::clone(&sink), inflated, &plan, 1)?;

        let confirmed = take_completions(&mut a.cq, 1)[0].result().unwrap_err().confirmed();
        // The end of the stream may overtake answers that were on their way.
        assert!(confirmed <= bad, "{confirmed} are confirmed, but segment {bad} was refused");
        assert_bytes(&sink.to_vec()[..10 * confirmed], &bytes[..10 * confirmed]);
    }
    Ok(())
}

/// The driver completes nothing that is posted once the stream has ended.
fn work_posted_after_the_peer_has_gone_comes_back(device: &Device) -> Result<()> {
    for _ in 0..10 {
        let (mut a, b) = Safe::pair(device)?;
        let (remote, mut pool) = (Guarded::blank(b.pd(), 8)?, a.pd().buffer_pool(60, 8)?);
        drop(b);
        // Each post races with the news, and is either refused or completed.
        let mut posted = 0;
        for tag in 0..20 {
            posted += usize::from(a.qp.post_recv(pool.take()?, tag).is_ok());
            posted += usize::from(a.qp.post_send(pool.take()?, tag).is_ok());
            posted += usize::from(a.qp.post_read(pool.take()?, remote.target(), tag).is_ok());
        }
        for completion in take_completions(&mut a.cq, posted) {
            assert!(completion.result().is_err() || completion.opcode() == Opcode::SEND);
        }
        assert_all_back(&mut pool);
    }
    Ok(())
}

fn send_with_invalidate_revokes_the_key(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let target = Guarded::blank(b.pd(), 8)?;
    let key = target.target().start().key;
    // The driver would stop its queue at this one.
    let inline = a.qp.post(Request::send_and_invalidate(Inline(b"done"), key), 1);
    assert_error(inline.map_err(|rejected| rejected.error), ErrorKind::Unsupported, &["inline"]);

    b.qp.post_recv(b.pd().buffer(8)?, 2)?;
    a.qp.post(Request::send_and_invalidate(buffer_of(a.pd(), b"done")?, key), 3)?;
    assert_eq!(a.succeeds(3).opcode, Opcode::SEND);
    assert_eq!(next_completion(&mut b.cq).bytes(), b"done");
    a.is_refused(4, &[], |a| a.post_inline(4, Op::Write(target.target()), b"late"))?;
    target.assert_untouched();
    Ok(())
}

fn doorbell_is_skipped_while_the_driver_is_busy(device: &Device) -> Result<()> {
    let (mut a, mut b, hold) = Hold::pair::<Raw>(device, &Setup::patient().depth(8))?;
    let (bytes, target) = (pattern(1, 8), Guarded::blank(b.pd(), 8)?);
    hold.send(&mut a, 0)?;
    // This one rings, and stays in the ring behind the send. Any later doorbell would fail.
    a.post(1, Op::Write(target.target()), &[])?;
    crate::commands::refuse_doorbells()?;
    for id in 2..8 {
        let at = target.target().slice(id - 2..)?;
        a.post_inline(id, Op::Write(at), &bytes[id as usize - 2..][..1])?;
    }
    hold.recv(&mut b, 0)?;
    hold.release();
    for id in 0..8 {
        a.succeeds(id);
    }
    target.assert_holds(&bytes[..6]);
    assert_eq!(a.post(8, Op::Send, &[]), Err(PostError::Doorbell { errno: libc::EIO }));
    Ok(())
}

/// Streams writes to a peer that closes in the middle of them.
fn write_to_a_vanishing_peer(device: &Device) -> Result<()> {
    const LENGTH: usize = 1 << 18;
    let (mut a, b) = Raw::pair(device)?;
    let source = Guarded::holding(a.pd(), &[0; LENGTH])?;
    let target = Guarded::blank(b.pd(), LENGTH)?;
    // An unsignalled write goes out a page at a time, and the stream may end between any two.
    let write = (Op::Write(target.target()), SendFlags::empty());
    thread::scope(|scope| {
        let closer = scope.spawn(|| {
            let deadline = Instant::now() + PATIENCE;
            while target.load(0).is_ok_and(|word| word != 0) && Instant::now() < deadline {
                thread::yield_now();
            }
            drop(b);
        });
        while !closer.is_finished() && a.post_exactly(1, write.0, source.all(), write.1).is_ok() {}
    });
    Ok(())
}

fn sender_survives_its_sigpipe(device: &Device) -> Result<()> {
    const MOST_TRIES: u32 = 60;
    static RAISED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: libc::c_int) {
        RAISED.fetch_add(1, Ordering::Relaxed);
    }
    // A handler of the program's own is left alone, and tells how many tries raise a few signals.
    // SAFETY: the handler only counts.
    unsafe { signal(Signal::SIGPIPE, SigHandler::Handler(count)) }?;
    let mut tries = 0;
    while RAISED.load(Ordering::Relaxed) < 3 && tries < MOST_TRIES {
        write_to_a_vanishing_peer(device)?;
        tries += 1;
    }
    assert_ne!(RAISED.load(Ordering::Relaxed), 0, "the driver raised no signal");

    // SAFETY: the default action runs no code.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
    (0..tries).try_for_each(|_| write_to_a_vanishing_peer(device))?;

    let ending = in_forked_child((), |()| {
        let (reader, mut writer) = std::io::pipe()?;
        drop(reader);
        Ok(writer.write_all(b"nobody reads this")?)
    });
    assert_mentions(ending.unwrap_err(), &["SIGPIPE"]);
    Ok(())
}
