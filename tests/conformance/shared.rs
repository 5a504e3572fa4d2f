//! Shared receive queues.
#![allow(unsafe_code)]

use crate::datagram::Station;
use crate::optional::*;
use rdma_verbs::raw::{self, QpOptions};
use rdma_verbs::service::Ud;
use rdma_verbs::{
    BufferPool, CompletionQueue, Device, ErrorKind, EventKind, PostError, ProtectionDomain, QpType,
    QueueLimits, QueuePair, QueuePairId, SharedRecvQueue, Status, Subject,
};
use rdma_verbs_tests::*;
use std::collections::HashMap;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        queue_pairs_come_and_go_for_ever,
        many_queue_pairs_share_a_few_buffers,
        closing_returns_every_buffer,
        limit_is_announced_once,
        datagrams_keep_their_senders,
        raw_receives_complete_where_they_are_taken,
        raw_resize_keeps_what_is_posted,
    );
}

/// A safe shared queue that is full of buffers.
struct Server {
    srq: SharedRecvQueue,
    cq: CompletionQueue,
    pool: BufferPool,
    pd: ProtectionDomain,
}

impl Server {
    const DEPTH: u32 = 8;
    const LENGTH: usize = 5000;

    /// Its completion queue has room for this many queue pairs.
    fn open(device: &Device, queue_pairs: u32) -> rdma_verbs::Result<Self> {
        let pd = device.open()?.alloc_pd()?;
        let cq = pd.context().create_cq(Self::DEPTH + queue_pairs)?;
        let mut srq = pd.shared_recv_queue(&cq, Self::DEPTH)?;
        let mut pool = pd.buffer_pool(Self::DEPTH as usize, Self::LENGTH)?;
        assert_eq!(srq.replenish(&mut pool, 0)?, pool.count());
        Ok(Self { srq, cq, pool, pd })
    }

    /// A new client, and this side's queue pair for it.
    fn accept(&self) -> Result<(Safe, QueuePair)> {
        let client = Safe::new(self.pd.clone(), &Setup::default().depth(1))?;
        let qp =
            self.pd.rc_queue_pair(&self.cq).shared_recv_queue(&self.srq).send_depth(1).build()?;
        connect(&client.qp, &qp)?;
        Ok((client, qp))
    }

    /// Takes `count` messages by their queue pairs, and posts their buffers again.
    fn take(&mut self, count: usize) -> Result<HashMap<QueuePairId, Vec<u8>>> {
        let mut messages = HashMap::new();
        for completion in take_completions(&mut self.cq, count) {
            completion.result()?;
            messages.insert(completion.queue_pair(), completion.bytes().to_vec());
        }
        assert_eq!(self.srq.replenish(&mut self.pool, 0)?, count);
        Ok(messages)
    }
}

fn send(client: &mut Safe, bytes: &[u8]) -> Result<()> {
    let buffer = buffer_of(client.pd(), bytes)?;
    client.qp.post_send(buffer, 0)?;
    client.succeeds(0);
    Ok(())
}

fn many_queue_pairs_share_a_few_buffers(device: &Device) -> Result<()> {
    let mut server = supported!(device.open()?, SHARED_RECV_QUEUES, Server::open(device, 16));
    let mut connections = (0..16).map(|_| server.accept()).collect::<Result<Vec<_>>>()?;
    let refused = refusal(connections[0].1.post_recv(server.pd.buffer(1)?, 0));
    assert_eq!(refused, PostError::SharedReceives);

    for group in connections.chunks_mut(Server::DEPTH as usize) {
        let mut expected = HashMap::new();
        // All at once, so that their packets mix.
        for (client, qp) in &mut *group {
            let bytes = pattern(qp.number().into(), Server::LENGTH);
            client.qp.post_send(buffer_of(&server.pd, &bytes)?, 0)?;
            expected.insert(qp.id(), bytes);
        }
        assert!(server.take(group.len())? == expected, "a message is wrong or misnamed");
    }
    Ok(())
}

/// Each queue pair closes with its completion still queued, and the next may get its number.
fn queue_pairs_come_and_go_for_ever(device: &Device) -> Result<()> {
    let mut server = supported!(device.open()?, SHARED_RECV_QUEUES, Server::open(device, 3));
    for round in 0..8 {
        let mut expected = HashMap::new();
        for visitor in 0..3 {
            let (mut client, qp) = server.accept()?;
            let landed = Guarded::blank(&server.pd, 1)?;
            send(&mut client, &[round, visitor])?;
            // On iWARP a send completes before it has arrived, and a read only after that.
            client.post(1, Op::Read(landed.target()), landed.all())?;
            client.succeeds(1);
            expected.insert(qp.id(), vec![round, visitor]);
        }
        assert_eq!(server.take(3)?, expected);
        assert_eq!(server.cq.available(), 3);
    }
    Ok(())
}

fn closing_returns_every_buffer(device: &Device) -> Result<()> {
    let server = supported!(device.open()?, SHARED_RECV_QUEUES, Server::open(device, 1));
    let (mut client, qp) = server.accept()?;
    let Server { srq, mut cq, mut pool, .. } = server;
    // The queue pair keeps the queue open.
    drop(srq);
    send(&mut client, b"last")?;
    assert_eq!(next_completion(&mut cq).bytes(), b"last");

    drop(qp);
    for completion in take_completions(&mut cq, Server::DEPTH as usize - 1) {
        assert_eq!(completion.result().map_err(|error| error.status()), Err(Status::CANCELLED));
        assert_eq!(completion.queue_pair(), QueuePairId::NONE);
    }
    let buffers: Vec<_> = std::iter::from_fn(|| pool.take().ok()).collect();
    assert_eq!((buffers.len(), cq.available()), (Server::DEPTH as usize, cq.capacity()));
    Ok(())
}

fn limit_is_announced_once(device: &Device) -> Result<()> {
    let mut server = supported!(device.open()?, SHARED_RECV_QUEUES, Server::open(device, 1));
    let (context, (mut client, _qp)) = (server.pd.context().clone(), server.accept()?);
    assert_error(server.srq.set_limit(Server::DEPTH + 1), ErrorKind::LimitExceeded, &["limit"]);
    server.srq.set_limit(4)?;
    assert_eq!(server.srq.limit()?, 4);
    let mut use_up = |count| {
        (0..count).try_for_each(|_| send(&mut client, b"!"))?;
        take_completions(&mut server.cq, count);
        Ok(()) as Result<()>
    };

    use_up(3)?;
    assert_no_event(&context, EventKind::SRQ_LIMIT_REACHED);
    use_up(2)?;
    let subject = await_event(&context, EventKind::SRQ_LIMIT_REACHED);
    assert_eq!(subject, Subject::SharedRecvQueue(server.srq.id()));
    use_up(1)?;
    assert_no_event(&context, EventKind::SRQ_LIMIT_REACHED);
    assert_eq!(server.srq.limit()?, 0);
    Ok(())
}

fn datagrams_keep_their_senders(device: &Device) -> Result<()> {
    let context = device.open()?;
    supported!(context, DATAGRAMS, Station::open(device));
    let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(8)?);
    let mut srq =
        supported!(context, SHARED_RECV_QUEUES, SharedRecvQueue::<Ud>::new(&pd, &cq, 2, 1));
    let builder = pd.ud_queue_pair(&cq).shared_recv_queue(&srq).send_depth(1);
    let mut pairs =
        [(Station::open(device)?, builder.build()?), (Station::open(device)?, builder.build()?)];
    for round in 0..3 {
        for (client, qp) in &mut pairs {
            let bytes = pattern(round + u64::from(qp.number()), 50);
            srq.post_recv(pd.buffer(bytes.len())?, 0)?;
            client.send(&bytes, &client.qp.destination(&qp.endpoint()?)?)?;
            let datagram = next_completion(&mut cq);
            assert_bytes(datagram.bytes(), &bytes);
            let sender = datagram.sender().map(|sender| sender.qp_number);
            assert_eq!((datagram.queue_pair(), sender), (qp.id(), Some(client.qp.number())));
        }
    }
    Ok(())
}

/// A raw client, and a raw end for it that takes its receives from `srq`.
fn accept_raw(srq: &raw::SharedRecvQueue) -> Result<(Raw, Raw)> {
    let mut options = QpOptions::new(QpType::RC, QueueLimits::default());
    options.srq = Some(srq.handle());
    let (client, server) =
        (Raw::new(srq.pd().clone(), &Setup::default())?, raw_end(srq.pd(), &options)?);
    connect(&client.qp, &server.qp)?;
    Ok((client, server))
}

/// Posts the 4 bytes of `sink` that belong to `id`. The case must keep `sink` longer than `srq`.
fn post_word(srq: &mut raw::SharedRecvQueue, sink: &Guarded, id: u32) -> Result<(), PostError> {
    let piece = sink.slice(id as usize * 4..id as usize * 4 + 4).and_then(|word| word.sge());
    // SAFETY: a region lends no references, and this one outlives the queue.
    unsafe { srq.post(id.into(), &[piece.expect("the sink is long enough")]) }
}

fn pass_word((client, server): &mut (Raw, Raw), id: u32) -> Result<()> {
    client.post_inline(0, Op::Send, &id.to_be_bytes())?;
    client.succeeds(0);
    assert_eq!(server.succeeds(id.into()).length, 4);
    Ok(())
}

fn words(count: u32) -> Vec<u8> {
    (0..count).flat_map(u32::to_be_bytes).collect()
}

fn raw_receives_complete_where_they_are_taken(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let sink = Guarded::blank(&pd, 4096)?;
    let mut srq =
        supported!(pd.context(), SHARED_RECV_QUEUES, raw::SharedRecvQueue::create(&pd, 5, 1));
    let mut connections = [accept_raw(&srq)?, accept_raw(&srq)?, accept_raw(&srq)?];
    let depth = srq.depth();
    (0..depth).try_for_each(|id| post_word(&mut srq, &sink, id))?;
    assert_eq!(post_word(&mut srq, &sink, depth), Err(PostError::QueueFull { depth }));

    // Three times round the ring.
    for id in 0..3 * depth {
        pass_word(&mut connections[id as usize % 3], id)?;
        post_word(&mut srq, &sink, id + depth)?;
    }
    sink.assert_holds(&words(3 * depth));
    Ok(())
}

fn raw_resize_keeps_what_is_posted(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let sink = Guarded::blank(&pd, 4096)?;
    let mut srq =
        supported!(pd.context(), SHARED_RECV_QUEUES, raw::SharedRecvQueue::create(&pd, 7, 1));
    let mut connection = accept_raw(&srq)?;
    // Those that are left then lie across the end of the ring.
    (0..6).try_for_each(|id| post_word(&mut srq, &sink, id))?;
    (0..5).try_for_each(|id| pass_word(&mut connection, id))?;
    (6..11).try_for_each(|id| post_word(&mut srq, &sink, id))?;

    supported!(pd.context(), SRQ_RESIZE, srq.resize(40));
    assert!(srq.depth() >= 40);
    (11..45).try_for_each(|id| post_word(&mut srq, &sink, id))?;
    assert_error(srq.resize(3), ErrorKind::InvalidArgument, &["posted"]);
    (5..43).try_for_each(|id| pass_word(&mut connection, id))?;
    srq.resize(3)?;
    post_word(&mut srq, &sink, 45)?;
    (43..46).try_for_each(|id| pass_word(&mut connection, id))?;
    sink.assert_holds(&words(46));
    Ok(())
}
