//! A process that has run out of descriptors recovers once it has some again.

use crate::datagrams::{Station, private_group};
use crate::observe::eventually;
use crate::peer::Peer;
use nix::sys::resource::{Resource, setrlimit};
use rdma_verbs::{Device, ErrorKind, Gid, Inline, cm};
use rdma_verbs_tests::*;
use std::fs::File;
use std::iter;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        receiver_answers_a_sender_that_it_could_not_accept,
        sender_finds_the_members_that_it_could_not_ask,
        attach_that_cannot_tell_the_senders_fails,
        listener_takes_a_client_that_it_could_not_accept,
    );
}

/// Holds every free descriptor but `spare`.
fn hoard(spare: usize) -> Result<Vec<File>> {
    setrlimit(Resource::RLIMIT_NOFILE, 128, 128)?;
    let mut files: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    Ok(files)
}

fn receiver_answers_a_sender_that_it_could_not_accept(device: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| {
        let mut station = Station::open(device, 0)?;
        let to = station.meet(line)?;
        loop {
            station.send(&to, &line.hear()?)?;
            line.tell(&[])?;
        }
    })?;
    let mut station = Station::open(device, 1)?;
    station.meet(&mut peer)?;
    let files = hoard(0)?;
    peer.swap(b"lost")?;
    drop(files);
    eventually("a datagram gets through", || {
        peer.swap(b"found")?;
        Ok(station.received.wait_one(QUIET).is_ok_and(|arrival| arrival.bytes() == b"found"))
    })
}

fn sender_finds_the_members_that_it_could_not_ask(device: &Device) -> Result<()> {
    // With none the call fails, and with one the answer's files find no room.
    for spare in [0, 1] {
        let mut peer = Peer::start(|line| {
            let mut station = Station::open(device, 2)?;
            station.qp.attach_multicast(Gid(line.hear()?[..].try_into()?), 0)?;
            line.tell(&[])?;
            // The device's thread may let go of a descriptor late, and then nothing is lost.
            while next_completion(&mut station.received).bytes() != b"found" {}
            line.swap(&[]).map(drop)
        })?;
        let mut station = Station::open(device, 0)?;
        let to = station.qp.multicast_destination(private_group(), 0)?;
        station.send(&to, b"to nobody")?;
        peer.swap(&private_group().0)?;
        let files = hoard(spare)?;
        station.qp.post_send_to(Inline(b"lost"), &to, 0)?;
        // A wait that sleeps would need a descriptor itself.
        eventually("the send completes", || Ok(station.sent.poll().next().is_some()))?;
        drop(files);
        eventually("the member gets a datagram", || {
            station.send(&to, b"found")?;
            peer.has_message(QUIET)
        })?;
        peer.meet()?;
        peer.finish()?;
    }
    Ok(())
}

fn attach_that_cannot_tell_the_senders_fails(device: &Device) -> Result<()> {
    let group = private_group();
    let mut peer = Peer::start(|line| {
        let mut station = Station::open(device, 0)?;
        let to = station.qp.multicast_destination(Gid(line.hear()?[..].try_into()?), 0)?;
        loop {
            line.tell(&[])?;
            station.send(&to, &line.hear()?)?;
        }
    })?;
    let mut station = Station::open(device, 1)?;
    peer.swap(&group.0)?;
    peer.swap(b"to nobody")?;
    // One descriptor is for the membership, and one more is enough for any number of senders.
    let mut files = hoard(1)?;
    let refused = station.qp.attach_multicast(group, 0);
    assert_error(refused, ErrorKind::Exhausted, &["attach_mcast", "senders", "ulimit -n"]);
    files.pop();
    eventually("the member is let in", || Ok(station.qp.attach_multicast(group, 0).is_ok()))?;
    drop(files);
    eventually("the member gets a datagram", || {
        peer.swap(b"found")?;
        Ok(station.received.wait_one(QUIET).is_ok_and(|arrival| arrival.bytes() == b"found"))
    })
}

fn listener_takes_a_client_that_it_could_not_accept(_: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| {
        let route = cm::resolve(str::from_utf8(&line.hear()?)?)?;
        let (pd, cq) = (route.context().alloc_pd()?, route.context().create_cq(2)?);
        let qp = pd.rc_queue_pair(&cq).depth(1).build()?;
        line.tell(&[])?;
        let error = route.connect(&qp, b"").expect_err("it is rejected");
        assert_eq!(error.refusal(), Some(&cm::Refusal::Rejected { private_data: b"seen".into() }));
        Ok(())
    })?;
    let listener = cm::Listener::bind("127.0.0.1:0")?;
    let files = hoard(0)?;
    peer.swap(listener.local_addr().to_string().as_bytes())?;
    assert_error(listener.next(5 * QUIET), ErrorKind::TimedOut, &[]);
    drop(files);
    listener.next(PATIENCE)?.reject(b"seen")?;
    peer.finish()
}
