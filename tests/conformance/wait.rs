//! Completion channels, sleeping waits and descriptors for event loops.
#![allow(unsafe_code)]

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rdma_verbs::raw::{self, CompletionChannel, CqOptions, SendFlags, SendRequest};
use rdma_verbs::{Device, ErrorKind, Provider, QueueLimits};
use rdma_verbs_tests::*;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: solicited_only, timeout_is_kept);
    cases!(suite:
        two_queues_on_one_channel,
        one_event_for_each_arming,
        arming_needs_a_channel,
        timeouts_of_every_length,
        event_loop,
        event_loop_hears_of_a_closed_queue_pair,
    );
}

fn is_readable(descriptor: impl AsFd, timeout: Duration) -> Result<bool> {
    let mut watched = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
    Ok(poll(&mut watched, PollTimeout::try_from(timeout)?)? > 0)
}

/// `E` is the sender's level. Only the raw level can wait for solicited completions.
fn solicited_only<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) =
        (E::open(device, &Setup::default())?, Raw::open(device, &Setup::default())?);
    connect(a.handle(), &b.qp)?;
    b.cq.arm_solicited()?;
    // siw cannot tell the two apart, and wakes for both.
    let wakes_for_all = device.provider() == Some(Provider::Siw);
    let (timeout, event) = if wakes_for_all { (PATIENCE, Some(0)) } else { (QUIET, None) };
    for (flags, timeout, event) in
        [(SendFlags::empty(), timeout, event), (SendFlags::SOLICITED, PATIENCE, Some(0))]
    {
        b.recv(1, &[])?;
        a.post_with(2, Op::Send, &[], flags)?;
        a.succeeds(2);
        assert_eq!(b.channel.wait_event(timeout)?, event);
        if event.is_some() {
            b.cq.arm_solicited()?;
        }
    }
    assert_eq!(b.cq.poll().count(), 2);
    Ok(())
}

fn timeout_is_kept<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    // Events that this leaves behind must not end the wait early.
    exchange(&mut a, &mut b)?;
    let start = Instant::now();
    assert_eq!(a.wait(QUIET), None);
    assert!(start.elapsed() >= QUIET);
    Ok(())
}

fn two_queues_on_one_channel(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let channel = CompletionChannel::create(pd.context())?;
    let queue = |token| {
        let mut options = CqOptions::default();
        (options.channel, options.token) = (Some(channel.clone()), token);
        raw::CompletionQueue::create_with(pd.context(), 8, &options)
    };
    let (mut sends, mut receives) = (queue(7)?, queue(u64::MAX)?);
    let mut qp = raw::QueuePair::create_rc(&pd, &sends, &receives, QueueLimits::default())?;
    connect_to_itself(&qp)?;
    sends.arm()?;
    receives.arm()?;
    assert!(!is_readable(&channel, Duration::ZERO)?);
    // SAFETY: the requests name no memory.
    unsafe {
        qp.post_recv(1, &[])?;
        qp.post_send(SendRequest::send(2, &[]))?;
    }
    assert!(is_readable(&channel, PATIENCE)?);
    let mut tokens = [channel.wait_event(PATIENCE)?, channel.wait_event(PATIENCE)?];
    tokens.sort_unstable();
    assert_eq!((tokens, channel.try_event()?), ([Some(7), Some(u64::MAX)], None));
    for (queue, id) in [(&mut receives, 1), (&mut sends, 2)] {
        assert_eq!(queue.poll().map(|completion| completion.id()).collect::<Vec<_>>(), [id]);
    }
    Ok(())
}

fn one_event_for_each_arming(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair(device)?;
    let mut deliver = |b: &mut Raw| -> Result<()> {
        b.recv(1, &[])?;
        a.post(2, Op::Send, &[])?;
        a.succeeds(2);
        await_delivery(&mut a, b.pd())
    };
    for _ in 0..2 {
        deliver(&mut b)?;
        assert_eq!(b.channel.wait_event(QUIET)?, None);
        assert_eq!(b.cq.poll().count(), 1);
        b.cq.arm()?;
        deliver(&mut b)?;
        assert_eq!(b.channel.wait_event(PATIENCE)?, Some(0));
        b.succeeds(1);
    }
    // An event that nobody took or acknowledged does not hold up the drop.
    b.cq.arm()?;
    deliver(&mut b)?;
    assert!(is_readable(&b.channel, PATIENCE)?);
    Ok(())
}

fn arming_needs_a_channel(device: &Device) -> Result<()> {
    let cq = raw::CompletionQueue::create(&device.open()?, 1)?;
    assert_error(cq.arm(), ErrorKind::InvalidArgument, &["CqOptions::channel"]);
    Ok(())
}

fn timeouts_of_every_length(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    assert_eq!(b.cq.wait(Duration::ZERO)?.count(), 0);
    assert_error(b.cq.wait_one(Duration::from_millis(3)), ErrorKind::TimedOut, &["3ms"]);
    // These two have no end of their own, but the harness bounds the case.
    for timeout in [None, Some(Duration::MAX)] {
        b.recv(1, &[])?;
        a.post(2, Op::Send, &[])?;
        assert_eq!((b.cq.wait_one(timeout)?.tag(), a.cq.wait_one(timeout)?.tag()), (1, 2));
    }
    Ok(())
}

fn event_loop(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let mut pool = b.pd().buffer_pool(1, 8)?;
    for round in 0..200u64 {
        b.qp.post_recv(pool.take()?, round)?;
        // In every other round the queue is armed before the message leaves. Else the two race.
        if round % 2 == 0 {
            assert!(b.cq.arm()?);
        }
        a.post_inline(round, Op::Send, &round.to_ne_bytes())?;
        let completion = loop {
            if b.cq.arm()? {
                assert!(is_readable(b.cq.event_fd()?, PATIENCE)?, "no wake-up in round {round}");
            }
            if let Some(completion) = b.cq.poll().next() {
                break completion;
            }
        };
        assert_eq!(completion.bytes(), round.to_ne_bytes());
        a.succeeds(round);
    }
    Ok(())
}

fn event_loop_hears_of_a_closed_queue_pair(device: &Device) -> Result<()> {
    let mut end = Safe::open(device, &Setup::default())?;
    end.recv(1, &[])?;
    assert!(end.cq.arm()?);
    assert!(!is_readable(end.cq.event_fd()?, QUIET)?);
    drop(end.qp);
    assert!(is_readable(end.cq.event_fd()?, PATIENCE)?);
    assert!(!end.cq.arm()?, "a completion waits");
    assert_eq!(end.cq.poll().map(|completion| completion.tag()).collect::<Vec<_>>(), [1]);
    assert!(end.cq.arm()?);
    assert!(!is_readable(end.cq.event_fd()?, QUIET)?);
    Ok(())
}
