//! Queues at the edges of their capacity.

use rdma_verbs::{Device, ErrorKind, Inline, Opcode, PostError};
use rdma_verbs_tests::*;
use std::collections::HashMap;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: rings_wrap_many_times, takes_exactly_its_depth);
    cases!(suite:
        slot_is_free_only_once_polled,
        depth_zero_makes_a_one_way_connection,
        reposting_inside_the_poll_loop,
        sixteen_connections_four_completions_at_a_time,
        receives_complete_on_their_own_queue,
    );
}

/// Each slot serves sends, writes, reads and inline data in turn, so stale fields would show.
fn rings_wrap_many_times<E: End>(device: &Device) -> Result<()> {
    for (depth, rounds) in [(1, 60), (3, 600)] {
        let (mut a, mut b) = E::pair_with(device, &Setup::default().depth(depth))?;
        let (near, far) = (Guarded::blank(a.pd(), 32)?, Guarded::blank(b.pd(), 32)?);
        let mut random = fastrand::Rng::with_seed(1);
        for id in 0..rounds {
            let (bytes, kind) = (pattern(id, 32), random.u8(..4));
            let (from, to) = if kind == 0 { (&far, &near) } else { (&near, &far) };
            from.write(0, &bytes)?;
            if kind >= 2 {
                b.recv(id, &[far.slice(..5)?, far.slice(5..)?])?;
            }
            match kind {
                0 => a.post(id, Op::Read(far.target()), near.all())?,
                1 => a.post(id, Op::Write(far.target()), &[near.slice(..9)?, near.slice(9..)?])?,
                2 => a.post(id, Op::Send, near.all())?,
                _ => a.post_inline(id, Op::Send, &bytes)?,
            }
            a.succeeds(id);
            if kind >= 2 {
                b.succeeds(id);
            }
            to.assert_holds(&bytes);
        }
    }
    Ok(())
}

fn takes_exactly_its_depth<E: End>(device: &Device) -> Result<()> {
    for asked in [0, 1, 5, 8] {
        let (mut a, _b, hold) = Hold::pair::<E>(device, &Setup::patient().depth(asked))?;
        let limits = a.handle().limits();
        assert!(limits.send_depth >= asked && limits.recv_depth >= asked, "{limits:?}");
        if limits.send_depth > 0 {
            hold.send(&mut a, 0)?;
        }
        for _ in hold.room_of_send::<E>()..limits.send_depth {
            a.post(0, Op::Send, &[])?;
        }
        for _ in 0..limits.recv_depth {
            a.recv(0, &[])?;
        }
        assert_eq!(
            a.post(0, Op::Send, &[]),
            Err(PostError::QueueFull { depth: limits.send_depth })
        );
        assert_eq!(a.recv(0, &[]), Err(PostError::QueueFull { depth: limits.recv_depth }));
    }
    Ok(())
}

fn slot_is_free_only_once_polled(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair_with(device, &Setup::default().depth(1))?;
    b.recv(1, &[])?;
    a.post(2, Op::Send, &[])?;
    // The iterators are not advanced, so both completions stay queued.
    drop((a.cq.wait(PATIENCE)?, b.cq.wait(PATIENCE)?));
    assert_eq!(b.recv(3, &[]), Err(PostError::QueueFull { depth: 1 }));
    assert_error(a.post(4, Op::Send, &[]), ErrorKind::Exhausted, &["depth of 1", "poll"]);
    b.succeeds(1);
    a.succeeds(2);
    exchange(&mut a, &mut b)
}

fn depth_zero_makes_a_one_way_connection(device: &Device) -> Result<()> {
    let (mut sending, mut receiving) = (Setup::default(), Setup::default());
    (sending.limits.recv_depth, receiving.limits.send_depth) = (0, 0);
    let (mut a, mut b) = (Safe::open(device, &sending)?, Safe::open(device, &receiving)?);
    connect(&a.qp, &b.qp)?;
    assert_eq!(a.recv(1, &[]), Err(PostError::QueueFull { depth: 0 }));
    assert_eq!(b.post(1, Op::Send, &[]), Err(PostError::QueueFull { depth: 0 }));
    exchange(&mut a, &mut b)?;
    drop(a.qp);
    take_completions(&mut a.cq, 0);
    assert_all_room_is_back(&mut a.cq);
    Ok(())
}

/// The queue is as large as rxe's ring, with no spare entry, and it is full before each poll loop.
fn reposting_inside_the_poll_loop(device: &Device) -> Result<()> {
    const DEPTH: u64 = 15;
    const TOTAL: u64 = 30 * DEPTH;
    let mut setup = Setup::default().depth(DEPTH as u32);
    let mut a = Safe::open(device, &setup)?;
    setup.limits.send_depth = 0;
    let mut b = Safe::open(device, &setup)?;
    connect(&a.qp, &b.qp)?;
    let mut pool = b.pd().buffer_pool(DEPTH as usize, 8)?;
    assert_eq!((b.qp.recv.replenish(&mut pool, 0)?, b.cq.available()), (DEPTH as usize, 0));
    let mut send = |number: u64| -> Result<()> {
        a.post_inline(number, Op::Send, &number.to_ne_bytes())?;
        a.succeeds(number);
        Ok(())
    };
    (0..DEPTH).try_for_each(&mut send)?;
    let mut received = 0;
    while received < TOTAL {
        let before = received;
        for completion in b.cq.wait(PATIENCE)? {
            completion.result()?;
            assert_eq!(completion.bytes(), received.to_ne_bytes());
            b.qp.post_recv(completion.into_buffer().expect("a buffer was posted"), 0)?;
            if received + DEPTH < TOTAL {
                send(received + DEPTH)?;
            }
            received += 1;
        }
        assert!(received > before, "a completion was lost after {received}");
    }
    Ok(())
}

fn sixteen_connections_four_completions_at_a_time(device: &Device) -> Result<()> {
    const EACH: u8 = 8;
    let pd = device.open()?.alloc_pd()?;
    let setup = Setup::default().depth(EACH.into());
    let mut cq = pd.context().create_cq(16 * 2 * u32::from(EACH))?;
    let mut pool = pd.buffer_pool(16 * usize::from(EACH), 2)?;
    let (mut clients, mut served) = (Vec::new(), HashMap::new());
    for index in 0..16 {
        let mut qp = setup.builder(&pd, &cq).build()?;
        qp.recv.replenish(&mut pool, 0)?;
        connect(&qp, &clients.push_mut(Safe::new(pd.clone(), &setup)?).qp)?;
        served.insert(qp.id(), (qp, [index, 0]));
    }
    for number in 0..EACH {
        for (index, client) in (0..).zip(&mut clients) {
            client.post_inline(0, Op::Send, &[index, number])?;
        }
    }
    while served.values().any(|(_, [_, next])| *next < EACH) {
        let some: Vec<_> = cq.wait(PATIENCE)?.take(4).collect();
        assert!(!some.is_empty(), "the completions that were left in the queue woke nobody");
        for completion in some {
            let (_, expected) = served.get_mut(&completion.queue_pair()).expect("it is served");
            assert_eq!(completion.bytes(), expected);
            expected[1] += 1;
        }
    }
    take_completions(&mut cq, 0);
    Ok(())
}

fn receives_complete_on_their_own_queue(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let (mut sends, mut receives) = (pd.context().create_cq(2)?, pd.context().create_cq(3)?);
    let mut qp = pd.rc_queue_pair(&sends).recv_cq(&receives).send_depth(2).recv_depth(3).build()?;
    assert_eq!((sends.available(), receives.available()), (0, 0));
    connect_to_itself(&qp)?;
    qp.post_recv(pd.buffer(16)?, 1)?;
    qp.post_recv(pd.buffer(16)?, 2)?;
    qp.post_send(Inline(b"to itself"), 3)?;
    assert_eq!(take_completions(&mut receives, 1)[0].bytes(), b"to itself");
    assert_eq!(take_completions(&mut sends, 1)[0].opcode(), Opcode::SEND);
    drop(qp);
    take_completions(&mut sends, 0);
    assert_eq!(take_completions(&mut receives, 1)[0].tag(), 2);
    assert_eq!((sends.available(), receives.available()), (2, 3));
    Ok(())
}
