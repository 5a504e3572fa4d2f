//! Datagrams and multicast between processes.

use crate::counter::calls_in;
use crate::observe::{assert_flat, await_idle_device, eventually, shared_mappings};
use crate::peer::{Line, Peer};
use crate::snare::{bait, snare};
use nix::sys::signal::Signal;
use rdma_verbs::service::Ud;
use rdma_verbs::{
    Completion, CompletionQueue, Destination, Device, ErrorKind, Gid, Inline, ProtectionDomain,
    QueuePair, SharedRecvQueue, Status,
};
use rdma_verbs_tests::*;
use seccompiler::SeccompAction;
use std::collections::HashMap;
use std::time::{Duration, Instant};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        stuck_queue_pair_is_freed_after_its_shared_queue.leaks(),
        stopped_receiver_delays_only_the_first_datagram,
        vanishing_senders_leave_nothing_behind,
        three_processes_keep_their_order,
        stopped_claimant_holds_up_only_the_flush,
        killed_claimant_loses_no_receive,
        group_follows_its_members,
        full_group_is_refused,
        steady_state_makes_no_system_call_and_no_allocation.unsanitized(),
    );
}

const DEPTH: u32 = 8;

pub struct Station {
    pub qp: QueuePair<Ud>,
    pub sent: CompletionQueue,
    pub received: CompletionQueue,
    pd: ProtectionDomain,
}

impl Station {
    /// With `receives` posted.
    pub fn open(device: &Device, receives: u32) -> Result<Self> {
        let pd = device.open()?.alloc_pd()?;
        let (sent, received) = (pd.context().create_cq(64)?, pd.context().create_cq(64)?);
        let mut qp = pd.ud_queue_pair(&sent).recv_cq(&received).depth(DEPTH).build()?;
        for tag in 0..receives {
            qp.post_recv(pd.buffer(4096)?, tag.into())?;
        }
        Ok(Self { qp, sent, received, pd })
    }

    pub fn meet(&self, line: &mut Line) -> Result<Destination> {
        Ok(self.qp.destination(&line.swap_endpoints(&self.qp)?)?)
    }

    pub fn send(&mut self, to: &Destination, bytes: &[u8]) -> Result<()> {
        self.qp.post_send_to(Inline(bytes), to, 0)?;
        Ok(next_completion(&mut self.sent).result().map(drop)?)
    }

    fn repost(&mut self, completion: Completion) -> Result<()> {
        let tag = completion.tag();
        Ok(self.qp.post_recv(completion.into_buffer().expect("it was a buffer"), tag)?)
    }

    /// Takes a datagram with these bytes, and returns the way back.
    fn expect(&mut self, bytes: &[u8]) -> Result<Destination> {
        let completion = next_completion(&mut self.received);
        completion.result()?;
        assert_bytes(completion.bytes(), bytes);
        let sender = completion.sender().expect("it is a datagram");
        self.repost(completion)?;
        Ok(self.qp.reply_to(&sender)?)
    }

    fn stays_quiet(&mut self) {
        assert_error(self.received.wait_one(QUIET), ErrorKind::TimedOut, &[]);
    }
}

fn three_processes_keep_their_order(device: &Device) -> Result<()> {
    const MESSAGES: u64 = 200;
    let message = |number: u64| pattern(number, [0, 1, 100, 4096][number as usize % 4]);
    let client = |line: &mut Line| {
        let mut station = Station::open(device, DEPTH)?;
        let to = station.meet(line)?;
        // Two each at a time, so that the server never runs out of receives.
        for number in 0..MESSAGES {
            let mut buffer = station.pd.buffer(4096)?;
            buffer.extend_from_slice(&message(number))?;
            station.qp.post_send_to(buffer, &to, 0)?;
            next_completion(&mut station.sent).result()?;
            if number % 2 == 1 {
                station.expect(&number.to_ne_bytes())?;
            }
        }
        Ok(())
    };
    let mut peers = [Peer::start(client)?, Peer::start(client)?, Peer::start(client)?];
    let (mut server, mut counts) = (Station::open(device, DEPTH)?, HashMap::new());
    peers.iter_mut().try_for_each(|peer| server.meet(peer).map(drop))?;
    for _ in 0..3 * MESSAGES {
        let completion = next_completion(&mut server.received);
        let sender = completion.sender().expect("it is a datagram");
        let number: &mut u64 = counts.entry(sender).or_default();
        assert_bytes(completion.bytes(), &message(*number));
        server.repost(completion)?;
        if *number % 2 == 1 {
            server.send(&server.qp.reply_to(&sender)?, &number.to_ne_bytes())?;
        }
        *number += 1;
    }
    peers.into_iter().try_for_each(Peer::finish)
}

/// Sends one datagram, and stops with the receive for a second in hand.
fn start_claimant(device: &Device) -> Result<Peer> {
    Peer::start(|line| {
        let mut station = Station::open(device, 0)?;
        let to = station.meet(line)?;
        station.send(&to, b"first")?;
        station.qp.post_send_to(snare(&station.pd)?, &to, 0)?;
        line.hear().map(drop)
    })
}

fn stopped_claimant_holds_up_only_the_flush(device: &Device) -> Result<()> {
    let (mut peer, mut server) = (start_claimant(device)?, Station::open(device, DEPTH)?);
    server.meet(&mut peer)?;
    peer.await_stop()?;
    let itself = server.qp.destination(&server.qp.endpoint()?)?;
    server.expect(b"first")?;
    for count in 1..5 * DEPTH {
        server.send(&itself, b"overtakes")?;
        // The receives still complete in the order that they were posted.
        let completion = next_completion(&mut server.received);
        assert_eq!(
            (completion.tag(), completion.bytes()),
            ((count % DEPTH).into(), &b"overtakes"[..])
        );
        server.repost(completion)?;
    }
    server.qp.abort()?;
    server.stays_quiet();
    peer.signal(Signal::SIGCONT)?;
    let completions = take_completions(&mut server.received, DEPTH as usize);
    assert_bytes(completions[0].bytes(), &bait());
    assert!(
        completions[1..]
            .iter()
            .all(|left| left.result().is_err_and(|error| error.status() == Status::FLUSHED))
    );
    Ok(())
}

fn killed_claimant_loses_no_receive(device: &Device) -> Result<()> {
    for is_shared in [false, true] {
        let (mut peer, mut server) = (start_claimant(device)?, Station::open(device, 0)?);
        let (pd, mut client) = (server.pd.clone(), Station::open(device, 0)?);
        let mut srq = SharedRecvQueue::<Ud>::new(&pd, &server.received, 2, 1)?;
        if is_shared {
            server.qp = pd.ud_queue_pair(&server.sent).depth(1).shared_recv_queue(&srq).build()?;
        }
        for tag in 0..2 {
            let buffer = pd.buffer(4096)?;
            if is_shared { srq.post_recv(buffer, tag) } else { server.qp.post_recv(buffer, tag) }?;
        }
        server.meet(&mut peer)?;
        peer.await_stop()?;
        let to = client.qp.destination(&server.qp.endpoint()?)?;
        client.send(&to, b"dropped")?;
        assert_eq!(take_completions(&mut server.received, 1)[0].bytes(), b"first");
        peer.kill()?;
        eventually("the receive is offered again", || {
            client.send(&to, b"second")?;
            let completion = server.received.poll().next();
            Ok(completion
                .inspect(|found| assert_eq!((found.tag(), found.bytes()), (1, &b"second"[..])))
                .is_some())
        })?;
        client.send(&to, b"dropped")?;
        server.stays_quiet();
    }
    Ok(())
}

fn stuck_queue_pair_is_freed_after_its_shared_queue(device: &Device) -> Result<()> {
    let (mut peer, server) = (start_claimant(device)?, Station::open(device, 0)?);
    let mut srq = SharedRecvQueue::<Ud>::new(&server.pd, &server.received, 2, 1)?;
    let qp = server.pd.ud_queue_pair(&server.sent).depth(1).shared_recv_queue(&srq).build()?;
    for tag in 0..2 {
        srq.post_recv(server.pd.buffer(4096)?, tag)?;
    }
    peer.swap_endpoints(&qp)?;
    peer.await_stop()?;
    drop((qp, srq));
    peer.kill()?;
    // The thread looks at a stuck queue pair every 16 ms.
    await_idle_device(10 * QUIET)
}

fn stopped_receiver_delays_only_the_first_datagram(device: &Device) -> Result<()> {
    const COUNT: u32 = 100;
    let mut peer = Peer::start(|line| {
        let mut station = Station::open(device, DEPTH)?;
        let back = station.meet(line)?;
        station.expect(b"hello")?;
        station.send(&back, b"hello")?;
        line.hear().map(drop)
    })?;
    let mut station = Station::open(device, DEPTH)?;
    let to = station.meet(&mut peer)?;
    peer.stop()?;
    let start = Instant::now();
    (0..COUNT).try_for_each(|_| station.send(&to, b"lost"))?;
    // It would be a second each if every one waited.
    assert!(start.elapsed() < Duration::from_secs(1) * COUNT / 5);
    peer.signal(Signal::SIGCONT)?;
    eventually("a datagram gets through", || {
        station.send(&to, b"hello")?;
        Ok(station.received.wait_one(QUIET).is_ok())
    })?;
    peer.tell(&[])?;
    peer.finish()
}

fn vanishing_senders_leave_nothing_behind(device: &Device) -> Result<()> {
    let client = |line: &mut Line| {
        let mut station = Station::open(device, 1)?;
        let to = station.meet(line)?;
        station.send(&to, b"question")?;
        station.expect(b"answer")?;
        line.swap(&[]).map(drop)
    };
    let mut server = Station::open(device, DEPTH)?;
    let alone = shared_mappings()?;
    // The warm-up goes through every receive.
    assert_flat(DEPTH + 1, 16, |round| {
        let mut peer = Peer::start(client)?;
        server.meet(&mut peer)?;
        let back = server.expect(b"question")?;
        server.send(&back, b"answer")?;
        peer.hear()?;
        if round.is_multiple_of(2) {
            peer.kill()
        } else {
            peer.tell(&[]).and_then(|()| peer.finish())
        }?;
        eventually("the peer is unmapped", || Ok(shared_mappings()? <= alone))
    })
}

/// A group of this case's own, as cases run side by side.
pub fn private_group() -> Gid {
    let mut gid = [0xff; 16];
    gid[12..].copy_from_slice(&std::process::id().to_be_bytes());
    Gid(gid)
}

fn group_follows_its_members(device: &Device) -> Result<()> {
    let member = |line: &mut Line| {
        let mut station = Station::open(device, DEPTH)?;
        let group = Gid(line.hear()?[..].try_into()?);
        loop {
            match &line.hear()?[..] {
                b"join" => station.qp.attach_multicast(group, 0xc001)?,
                b"leave" => station.qp.detach_multicast(group, 0xc001)?,
                b"quiet" => station.stays_quiet(),
                bytes => drop(station.expect(bytes)?),
            }
            line.tell(&[])?;
        }
    };
    let [mut a, mut b] = [Peer::start(member)?, Peer::start(member)?];
    let (group, mut station) = (private_group(), Station::open(device, DEPTH)?);
    let to = station.qp.multicast_destination(group, 0xc001)?;
    [&mut a, &mut b].into_iter().try_for_each(|peer| peer.tell(&group.0))?;
    station.send(&to, b"to nobody")?;
    a.swap(b"join")?;
    station.send(&to, b"to one")?;
    b.swap(b"join")?;
    station.qp.attach_multicast(group, 0xc001)?;
    station.send(&to, b"to all")?;
    a.swap(b"leave")?;
    station.send(&to, b"to two")?;
    for step in ["to one", "to all", "quiet"] {
        a.swap(step.as_bytes())?;
    }
    for step in ["to all", "to two", "quiet"] {
        b.swap(step.as_bytes())?;
    }
    b.kill()?;
    station.send(&to, b"to itself")?;
    for bytes in ["to all", "to two", "to itself"] {
        station.expect(bytes.as_bytes())?;
    }
    station.stays_quiet();
    Ok(())
}

fn full_group_is_refused(device: &Device) -> Result<()> {
    let (group, station) = (private_group(), Station::open(device, 0)?);
    let join = || {
        let qp = station.pd.ud_queue_pair(&station.sent).depth(0).build()?;
        qp.attach_multicast(group, 0).map(|()| qp)
    };
    let most = station.pd.context().attributes().max_mcast_qp_attach;
    let mut members = (0..most).map(|_| join()).collect::<Result<Vec<_>, _>>()?;
    assert_error(join(), ErrorKind::Exhausted, &["max_mcast_qp_attach"]);
    members.pop();
    eventually("its place is free", || Ok(join().is_ok()))
}

fn steady_state_makes_no_system_call_and_no_allocation(device: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| {
        let (mut a, mut b) = (Station::open(device, 0)?, Station::open(device, DEPTH)?);
        b.qp.attach_multicast(private_group(), 0)?;
        let targets =
            [a.qp.destination(&b.qp.endpoint()?)?, a.qp.multicast_destination(private_group(), 0)?];
        let spin = |cq: &mut CompletionQueue| loop {
            if let Some(completion) = cq.poll().next() {
                break completion;
            }
        };
        let mut round = |number: usize| {
            a.qp.post_send_to(Inline(b"again"), &targets[number % 2], 0)?;
            spin(&mut a.sent).result()?;
            let completion = spin(&mut b.received);
            assert_eq!(completion.bytes(), b"again");
            b.repost(completion)
        };
        (0..20).try_for_each(&mut round)?;
        use libc::{
            SYS_connect, SYS_membarrier, SYS_mmap, SYS_ppoll, SYS_recvmsg, SYS_sendmsg, SYS_socket,
            SYS_write,
        };
        line.tell(&[])?;
        for call in [
            SYS_socket,
            SYS_connect,
            SYS_sendmsg,
            SYS_recvmsg,
            SYS_ppoll,
            SYS_mmap,
            SYS_membarrier,
            SYS_write,
        ] {
            filter(call, Vec::new(), SeccompAction::KillProcess)?;
        }
        let (calls, outcome) = calls_in(|| (0..1000).try_for_each(&mut round));
        // Closing would make those calls.
        std::process::exit(i32::from(calls > 0 || outcome.is_err()))
    })?;
    peer.hear()?;
    peer.finish()
}
