//! Requests to a peer that has been killed or stopped.

use crate::mode::{Mode, cases_in_every_mode};
use crate::observe::eventually;
use crate::peer::{Peer, greet, steady};
use nix::sys::signal::Signal;
use rdma_verbs::{Device, QpState, RemoteRegion, Status};
use rdma_verbs_tests::*;
use std::thread;
use std::time::{Duration, Instant};

/// Beyond the retries: a second for a stop to be noticed, and the rest for a busy machine.
const SLACK: Duration = Duration::from_secs(8);

pub fn add(suite: &mut Suite) {
    cases!(suite: killed_peer_exceeds_the_retries, stopped_peer_exceeds_the_retries);
    cases_in_every_mode!(suite: briefly_stopped_peer_recovers);
}

fn killed_peer_exceeds_the_retries(device: &Device) -> Result<()> {
    exceeds_the_retries(device, Peer::kill)
}

fn stopped_peer_exceeds_the_retries(device: &Device) -> Result<()> {
    exceeds_the_retries(device, Peer::stop)
}

type Stream = (Mode, fn(RemoteRegion) -> Op);

/// Each has a connection of its own, with the default timers.
const STREAMS: [Stream; 5] = [
    (Mode::Library, |_| Op::Send),
    (Mode::Foreign, |_| Op::Send),
    (Mode::Library, Op::Write),
    (Mode::Foreign, Op::Write),
    (Mode::Foreign, |word| Op::FetchAdd(word, 1)),
];

fn exceeds_the_retries(device: &Device, strike: fn(&mut Peer) -> Result<()>) -> Result<()> {
    let setup = Setup::default();
    let mut peer = Peer::start(|line| {
        let mut kept = Vec::new();
        for (mode, _) in STREAMS {
            let mut end: Safe = line.connect(device, &setup)?;
            let memory = mode.blank(end.pd(), 100)?;
            // A stopped peer runs out of these, and must not then count as merely not ready.
            (0..4).try_for_each(|id| end.recv(id, memory.all()))?;
            line.offer(memory.target())?;
            kept.push((end, memory));
        }
        line.hear().map(drop)
    })?;
    let mut streams = Vec::new();
    for (_, op) in STREAMS {
        let mut end: Safe = peer.connect(device, &setup)?;
        let op = op(peer.offered()?);
        let local = Guarded::blank(end.pd(), if matches!(op, Op::FetchAdd(..)) { 8 } else { 100 })?;
        end.post(1, op, local.all())?;
        end.succeeds(1);
        streams.push((end, op, local));
    }

    let start = Instant::now();
    strike(&mut peer)?;
    let timeout = setup.options.ack_timeout.duration().expect("the default is finite");
    let retries = timeout * (u32::from(setup.options.retries) + 1);
    thread::scope(|scope| {
        for (mut end, op, local) in streams {
            scope.spawn(move || {
                let status = loop {
                    end.post(1, op, local.all()).expect("the queue is empty");
                    let outcome = end.outcome(1);
                    assert!(start.elapsed() < retries + SLACK, "{op:?} goes on: {outcome:?}");
                    match outcome {
                        Ok(_) => thread::sleep(Duration::from_millis(1)),
                        Err(status) => break status,
                    }
                };
                assert_eq!(status, Status::RETRY_EXCEEDED, "{op:?}");
                assert!(start.elapsed() >= retries, "{op:?} gave up after {:?}", start.elapsed());
                assert_eq!(end.qp.state().expect("the query works"), QpState::ERR);
            });
        }
    });
    Ok(())
}

fn briefly_stopped_peer_recovers(device: &Device, mode: Mode) -> Result<()> {
    let mut peer = Peer::start(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        let word = mode.blank(end.pd(), 8)?;
        line.offer(word.target())?;
        word.assert_holds(&line.hear()?);
        greet(line, &mut end)
    })?;
    let mut end: Safe = peer.connect(device, &steady())?;
    let (word, mut count) = (peer.offered()?, 0u64);
    peer.stop()?;
    eventually("a write is held up", || {
        count += 1;
        end.post_inline(count, Op::Write(word), &count.to_ne_bytes())?;
        Ok(end.wait(QUIET).inspect(|(_, outcome)| assert!(outcome.is_ok())).is_none())
    })?;
    peer.signal(Signal::SIGCONT)?;
    end.succeeds(count);
    peer.tell(&count.to_ne_bytes())?;
    greet(&mut peer, &mut end)?;
    peer.finish()
}
