//! Several processes on one shared receive queue.

use crate::counter::{calls_in, live_bytes};
use crate::mode::{Mode, cases_in_every_mode};
use crate::observe::{assert_flat, eventually};
use crate::peer::{Line, Peer, steady};
use crate::snare::{self, bait, snare};
use nix::sys::signal::Signal;
use rdma_verbs::{
    CompletionQueue, Device, EventKind, Inline, ProtectionDomain, QueuePair, SharedRecvQueue,
    Status, Subject,
};
use rdma_verbs_tests::*;
use std::collections::HashMap;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        receive_of_a_stuck_claimant_comes_back_when_it_leaves.leaks(),
        vanishing_clients_leave_nothing_behind,
        thousand_connections_deliver,
        stopped_claimant_holds_up_nobody,
        killed_claimant_loses_no_receive,
        remote_sender_raises_the_limit_event,
        steady_state_allocates_nothing,
    );
    cases_in_every_mode!(suite: three_processes_keep_their_order);
}

struct Server {
    srq: SharedRecvQueue,
    cq: CompletionQueue,
    pd: ProtectionDomain,
}

impl Server {
    fn open(device: &Device, depth: u32) -> Result<Self> {
        let pd = device.open()?.alloc_pd()?;
        let cq = pd.context().create_cq(4096)?;
        Ok(Self { srq: pd.shared_recv_queue(&cq, depth)?, cq, pd })
    }

    /// With every receive posted, each tagged with its number.
    fn filled(device: &Device, depth: u32) -> Result<Self> {
        let mut server = Self::open(device, depth)?;
        for tag in 0..depth {
            server.srq.post_recv(server.pd.buffer(snare::LENGTH)?, tag.into())?;
        }
        Ok(server)
    }

    fn queue_pair(&self) -> Result<QueuePair> {
        let builder = self.pd.rc_queue_pair(&self.cq).send_depth(1);
        Ok(builder.shared_recv_queue(&self.srq).options(steady().options).build()?)
    }

    fn accept(&self, line: &mut Line) -> Result<QueuePair> {
        let qp = self.queue_pair()?;
        line.join(&qp)?;
        Ok(qp)
    }

    /// A client in this process, and the server's end of it.
    fn local_client(&self) -> Result<(Safe, QueuePair)> {
        let (client, qp) = (Safe::new(self.pd.clone(), &steady())?, self.queue_pair()?);
        connect(&client.qp, &qp)?;
        Ok((client, qp))
    }

    /// Takes a message that came by `qp`, posts its buffer again, and returns its tag.
    fn recycle(&mut self, qp: &QueuePair, bytes: &[u8]) -> Result<u64> {
        let completion = next_completion(&mut self.cq);
        assert_eq!((completion.queue_pair(), completion.result()?), (qp.id(), bytes.len()));
        assert_bytes(completion.bytes(), bytes);
        let tag = completion.tag();
        self.srq.post_recv(completion.into_buffer().expect("it was a buffer"), tag)?;
        Ok(tag)
    }

    /// Checks that every receive is there to be taken, once.
    fn assert_whole(&mut self) -> Result<()> {
        let (mut client, _qp) = self.local_client()?;
        let depth = u64::from(self.srq.depth());
        for id in 0..depth {
            client.post_inline(id, Op::Send, b"count")?;
            client.succeeds(id);
        }
        let completions = take_completions(&mut self.cq, depth as usize);
        let mut tags: Vec<_> = completions.iter().map(|completion| completion.tag()).collect();
        tags.sort_unstable();
        assert_eq!(tags, Vec::from_iter(0..depth));
        client.post_inline(depth, Op::Send, b"one too many")?;
        client.stays_quiet();
        Ok(())
    }
}

fn three_processes_keep_their_order(device: &Device, mode: Mode) -> Result<()> {
    const MESSAGES: u64 = 300;
    let message = |number: u64| pattern(number, [0, 8, 48, 49, 5000][number as usize % 5]);
    let client = |line: &mut Line| {
        let mut end: Safe = line.connect(device, &steady())?;
        let source = Guarded::blank(end.pd(), 5000)?;
        for number in 0..MESSAGES {
            source.write(0, &message(number))?;
            end.post(
                number,
                Op::SendImm(number as u32),
                &[source.slice(..message(number).len())?],
            )?;
            end.succeeds(number);
        }
        line.hear().map(drop)
    };
    let mut peers = [Peer::start(client)?, Peer::start(client)?, Peer::start(client)?];
    let mut server = Server::open(device, 4)?;
    let sinks = (0..4).map(|_| mode.blank(&server.pd, 5000)).collect::<Result<Vec<_>>>()?;
    for (tag, sink) in (0..).zip(&sinks) {
        server.srq.post_recv(sink.all()[0].clone(), tag)?;
    }
    let qps = peers.iter_mut().map(|peer| server.accept(peer)).collect::<Result<Vec<_>>>()?;
    let mut counts: HashMap<_, u64> = qps.iter().map(|qp| (qp.id(), 0)).collect();
    for _ in 0..3 * MESSAGES {
        let completion = next_completion(&mut server.cq);
        let count = counts.get_mut(&completion.queue_pair()).expect("it is one of ours");
        let sink = &sinks[completion.tag() as usize];
        assert_eq!(completion.imm(), Some(*count as u32));
        assert_bytes(&sink.to_vec()[..completion.result()?], &message(*count));
        sink.assert_guards_intact();
        *count += 1;
        server.srq.post_recv(sink.all()[0].clone(), completion.tag())?;
    }
    peers.into_iter().try_for_each(|mut peer| peer.tell(&[]).and_then(|()| peer.finish()))
}

/// A server of four receives, and a peer that is stopped with the first of them in hand.
fn with_a_stopped_claimant(device: &Device) -> Result<(Peer, Server, QueuePair)> {
    let mut peer = Peer::start(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        end.post(1, Op::Send, &[snare(end.pd())?])?;
        line.hear().map(drop)
    })?;
    let server = Server::filled(device, 4)?;
    let qp = server.accept(&mut peer)?;
    peer.await_stop()?;
    Ok((peer, server, qp))
}

fn stopped_claimant_holds_up_nobody(device: &Device) -> Result<()> {
    let (peer, mut server, slow) = with_a_stopped_claimant(device)?;
    let (mut client, qp) = server.local_client()?;
    for id in 0..100 {
        client.post_inline(id, Op::Send, b"overtakes")?;
        client.succeeds(id);
        assert_ne!(server.recycle(&qp, b"overtakes")?, 0);
    }
    peer.signal(Signal::SIGCONT)?;
    assert_eq!(server.recycle(&slow, &bait())?, 0);
    server.assert_whole()
}

fn killed_claimant_loses_no_receive(device: &Device) -> Result<()> {
    let (mut peer, mut server, qp) = with_a_stopped_claimant(device)?;
    let context = server.pd.context().clone();
    qp.abort()?;
    assert_eq!(context.wait_event(4 * QUIET)?, None, "the sender is still at work");
    peer.kill()?;
    let event = context.wait_event(PATIENCE)?.expect("an event is due");
    assert_eq!(
        (event.kind, event.subject),
        (EventKind::QP_LAST_WQE_REACHED, Subject::QueuePair(qp.id()))
    );
    server.assert_whole()?;

    let (mut peer, mut server, qp) = with_a_stopped_claimant(device)?;
    peer.kill()?;
    drop(qp);
    server.assert_whole()
}

fn receive_of_a_stuck_claimant_comes_back_when_it_leaves(device: &Device) -> Result<()> {
    let (peer, mut server, qp) = with_a_stopped_claimant(device)?;
    drop(qp);
    let (mut client, qp) = server.local_client()?;
    let mut next_tag = || {
        client.post_inline(1, Op::Send, b"next")?;
        client.succeeds(1);
        server.recycle(&qp, b"next")
    };
    for _ in 0..8 {
        assert_ne!(next_tag()?, 0, "the stopped peer may still write it");
    }
    peer.signal(Signal::SIGCONT)?;
    eventually("the receive is offered again", || Ok(next_tag()? == 0))?;
    server.assert_whole()
}

fn remote_sender_raises_the_limit_event(device: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        while !line.hear()?.is_empty() {
            end.post_inline(1, Op::Send, b"one")?;
            end.succeeds(1);
            line.tell(&[])?;
        }
        Ok(())
    })?;
    let server = Server::filled(device, 4)?;
    let (context, _qp) = (server.pd.context(), server.accept(&mut peer)?);
    server.srq.set_limit(3)?;
    peer.swap(b"send")?;
    assert_eq!((context.try_event()?, server.srq.limit()?), (None, 3));
    // Nothing polls, so only the sender's word can wake this.
    peer.tell(b"send")?;
    let event = context.wait_event(PATIENCE)?.expect("an event is due");
    assert_eq!(
        (event.kind, event.subject),
        (EventKind::SRQ_LIMIT_REACHED, Subject::SharedRecvQueue(server.srq.id()))
    );
    peer.hear()?;
    peer.swap(b"send")?;
    assert_eq!((context.try_event()?, server.srq.limit()?), (None, 0));
    peer.tell(&[])?;
    peer.finish()
}

fn thousand_connections_deliver(device: &Device) -> Result<()> {
    const EACH: u32 = 500;
    let client = |line: &mut Line| {
        let pd = device.open()?.alloc_pd()?;
        let mut cq = pd.context().create_cq(4096)?;
        let builder = pd.rc_queue_pair(&cq).depth(1).options(steady().options);
        let mut qps = Vec::new();
        for number in 0..EACH {
            let qp = qps.push_mut(builder.build()?);
            line.join(qp)?;
            qp.post_send(Inline(&number.to_ne_bytes()), 0)?;
        }
        assert!(take_completions(&mut cq, qps.len()).iter().all(|sent| sent.result().is_ok()));
        Ok(())
    };
    let mut peers = [Peer::start(client)?, Peer::start(client)?];
    let (mut server, mut qps) = (Server::filled(device, 8)?, Vec::new());
    for number in 0..EACH {
        for peer in &mut peers {
            let qp = qps.push_mut(server.accept(peer)?);
            server.recycle(qp, &number.to_ne_bytes())?;
        }
    }
    peers.into_iter().try_for_each(Peer::finish)?;
    drop(qps);
    server.assert_whole()
}

fn vanishing_clients_leave_nothing_behind(device: &Device) -> Result<()> {
    const VISITS: u32 = 25;
    let client = |line: &mut Line| loop {
        let mut end: Safe = line.connect(device, &steady())?;
        end.post(1, Op::Send, Guarded::holding(end.pd(), &bait())?.all())?;
        end.succeeds(1);
        line.hear()?;
    };
    let mut server = Server::filled(device, 4)?;
    let mut heap = Vec::with_capacity(64);
    assert_flat(4, 12, |_| {
        let mut peer = Peer::start(client)?;
        for visit in 1..=VISITS {
            let qp = server.accept(&mut peer)?;
            server.recycle(&qp, &bait())?;
            // Either side may be the first to go.
            let _kept = visit.is_multiple_of(2).then_some(qp);
            if visit < VISITS { peer.tell(&[]) } else { peer.kill() }?;
        }
        // The table of a closed queue pair goes at the next poll.
        assert!(server.cq.poll().all(|left| left.result().map_err(|error| error.status()) == Err(Status::CANCELLED)));
        heap.push(live_bytes());
        Ok(())
    })?;
    // A link is remembered until its lease ends, so the heap grows with their rate, not their number.
    assert!(heap[heap.len() - 1] < heap[3] + (256 << 10), "{heap:?}");
    server.assert_whole()
}

fn steady_state_allocates_nothing(device: &Device) -> Result<()> {
    let mut server = Server::filled(device, 4)?;
    let (mut client, qp) = server.local_client()?;
    let mut round = || {
        client.qp.post_send(Inline(b"again"), 0)?;
        next_completion(&mut client.cq).result()?;
        server.recycle(&qp, b"again").map(drop)
    };
    (0..8).try_for_each(|_| round())?;
    let (calls, outcome) = calls_in(|| (0..100).try_for_each(|_| round()));
    assert_eq!(calls, 0);
    outcome
}
