//! Memory that has been handed back is never written again, whatever the peer is doing.

use crate::mode::{Mode, cases_in_every_mode};
use crate::observe::eventually;
use crate::peer::{Line, Peer, steady};
use nix::sys::signal::Signal;
use rdma_verbs::{Access, Device, Memory, Region, Status};
use rdma_verbs_tests::*;
use std::thread;
use std::time::{Duration, Instant};

/// How long the library waits for a sender that is stuck in a copy.
const SENDER_TIMEOUT: Duration = Duration::from_secs(5);

const ROUNDS: u64 = 8;
const LENGTH: usize = 1 << 20;
/// So long that a stream spends nearly all of its time inside a copy.
const BIG: usize = 8 << 20;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        memory_of_a_stopped_copy_is_never_handed_back.leaks(),
        deregistration_waits_for_a_stopped_copy,
        deregistration_waits_only_for_its_own_senders,
        flush_waits_for_a_stopped_copy,
    );
    cases_in_every_mode!(suite:
        deregistration_ends_a_stream,
        close_ends_a_stream,
        killed_writer_holds_nothing_up,
    );
}

/// Connects, and overwrites the offered memory with ones and twos in turn. It ends at a failure, or
/// when it is held up and has been told to. It then reports the status.
fn write_stream(line: &mut Line, device: &Device) -> Result<()> {
    let mut end: Safe = line.connect(device, &steady())?;
    let target = line.offered()?;
    let filled = |byte| Guarded::holding(end.pd(), &vec![byte; target.len() as usize]);
    let mut status = Status::SUCCESS;
    'stream: for source in [filled(1)?, filled(2)?].iter().cycle() {
        end.post(1, Op::Write(target), source.all())?;
        loop {
            match end.wait(QUIET / 5) {
                Some((_, Ok(_))) => break,
                Some((_, Err(failure))) => status = failure,
                None if line.has_message(Duration::ZERO)? => {}
                None => continue,
            }
            break 'stream;
        }
    }
    drop(end);
    line.hear()?;
    line.tell(&status.0.to_ne_bytes())
}

/// An end whose memory the peer is busy overwriting.
fn under_a_stream(
    peer: &mut Peer,
    device: &Device,
    mode: Mode,
    length: usize,
) -> Result<(Safe, Region)> {
    let end: Safe = peer.connect(device, &steady())?;
    let region = mode.region(end.pd(), length)?;
    peer.offer(region.remote()?)?;
    eventually("a whole write lands", || Ok(region.load(length - 8)? != 0))?;
    Ok((end, region))
}

/// Returns once the peer has closed its queue pair, with the status that ended its stream.
fn end_stream(peer: &mut Peer) -> Result<Status> {
    Ok(Status(u32::from_ne_bytes(peer.swap(&[])?[..].try_into()?)))
}

fn deregister(region: Region) -> Result<Memory> {
    Ok(region.into_memory().map_err(|rejected| rejected.error)?)
}

/// The end of a write lands last, so it is marked first.
fn mark(memory: &mut [u8]) {
    memory.rchunks_mut(4096).for_each(|page| page.fill(FILLER));
}

#[track_caller]
fn assert_marked(memory: &[u8]) {
    assert_bytes(memory, &vec![FILLER; memory.len()]);
}

fn start_streams(device: &Device) -> Result<Peer> {
    Peer::start(|line| (0..ROUNDS).try_for_each(|_| write_stream(line, device)))
}

fn deregistration_ends_a_stream(device: &Device, mode: Mode) -> Result<()> {
    let mut peer = start_streams(device)?;
    for _ in 0..ROUNDS {
        let (end, region) = under_a_stream(&mut peer, device, mode, LENGTH)?;
        let mut memory = deregister(region)?;
        mark(&mut memory);
        assert_enters_error_state(&end.qp);
        assert_eq!(end_stream(&mut peer)?, Status::REMOTE_ACCESS);
        assert_marked(&memory);
    }
    peer.finish()
}

fn close_ends_a_stream(device: &Device, mode: Mode) -> Result<()> {
    let (mut peer, filler) = (start_streams(device)?, [FILLER; 4096]);
    for _ in 0..ROUNDS {
        let (end, region) = under_a_stream(&mut peer, device, mode, LENGTH)?;
        drop(end);
        (0..LENGTH).step_by(filler.len()).rev().try_for_each(|at| region.write(at, &filler))?;
        end_stream(&mut peer)?;
        assert_marked(&region.to_vec());
    }
    peer.finish()
}

fn killed_writer_holds_nothing_up(device: &Device, mode: Mode) -> Result<()> {
    for closes_first in [false, true] {
        let mut peer = start_streams(device)?;
        let (mut end, region) = under_a_stream(&mut peer, device, mode, BIG)?;
        end.recv(1, &[])?;
        if mode == Mode::Library {
            stop_inside_a_copy(&mut peer, &region)?;
        }
        // Nobody waits for it, so it is dying at first, and then a zombie.
        peer.signal(Signal::SIGKILL)?;
        let start = Instant::now();
        let mut memory = if closes_first {
            drop(end.qp);
            assert!(next_completion(&mut end.cq).result().is_err());
            deregister(region)?
        } else {
            let memory = deregister(region)?;
            end.qp.abort()?;
            assert_eq!(end.fails(1), Status::FLUSHED);
            drop(end);
            memory
        };
        assert!(start.elapsed() < SENDER_TIMEOUT, "it took {:?}", start.elapsed());
        mark(&mut memory);
        peer.kill()?;
        assert_marked(&memory);
    }
    Ok(())
}

/// Stops the peer at a moment when the memory shows part of one write and part of the next.
fn stop_inside_a_copy(peer: &mut Peer, region: &Region) -> Result<()> {
    eventually("the peer stops inside a copy", || {
        peer.stop()?;
        let is_torn = region.load(region.len() / 4)? != region.load(region.len() - 8)?;
        if !is_torn {
            peer.signal(Signal::SIGCONT)?;
        }
        Ok(is_torn)
    })
}

fn stopped_inside_a_copy(device: &Device) -> Result<(Peer, Safe, Region)> {
    let mut peer = Peer::start(|line| write_stream(line, device))?;
    let (end, region) = under_a_stream(&mut peer, device, Mode::Library, BIG)?;
    stop_inside_a_copy(&mut peer, &region)?;
    Ok((peer, end, region))
}

fn memory_of_a_stopped_copy_is_never_handed_back(device: &Device) -> Result<()> {
    let (mut peer, end, region) = stopped_inside_a_copy(device)?;
    let start = Instant::now();
    let refusal = region.into_memory().expect_err("the peer is still inside the memory");
    assert!((SENDER_TIMEOUT..PATIENCE).contains(&start.elapsed()), "{:?}", start.elapsed());
    assert!(refusal.memory.is_none());
    assert_mentions(refusal.error, &["the memory is lost"]);

    let mut next = end.pd().alloc_memory(BIG)?;
    mark(&mut next);
    peer.signal(Signal::SIGCONT)?;
    assert_enters_error_state(&end.qp);
    assert_eq!(end_stream(&mut peer)?, Status::REMOTE_ACCESS);
    assert_marked(&next);
    peer.finish()
}

/// Otherwise its cost would grow with the number of queue pairs.
fn deregistration_waits_only_for_its_own_senders(device: &Device) -> Result<()> {
    let (mut peer, end, _busy) = stopped_inside_a_copy(device)?;
    let mut other = Safe::new(end.pd().clone(), &steady())?;
    connect_to_itself(&other.qp)?;
    let region = end.pd().region(8, Access::REMOTE_WRITE)?;
    other.post_inline(1, Op::Write(region.remote()?), b"finished")?;
    other.succeeds(1);
    assert_eq!(&deregister(region)?[..], b"finished");
    peer.kill()
}

fn deregistration_waits_for_a_stopped_copy(device: &Device) -> Result<()> {
    let (mut peer, _end, region) = stopped_inside_a_copy(device)?;
    let ending = thread::spawn(|| {
        let mut memory = deregister(region)?;
        mark(&mut memory);
        anyhow::Ok(memory)
    });
    thread::sleep(4 * QUIET);
    assert!(!ending.is_finished(), "the memory came back during the copy");
    peer.signal(Signal::SIGCONT)?;
    let memory = ending.join().expect("it does not panic")?;
    end_stream(&mut peer)?;
    assert_marked(&memory);
    peer.finish()
}

fn flush_waits_for_a_stopped_copy(device: &Device) -> Result<()> {
    let (mut peer, mut end, region) = stopped_inside_a_copy(device)?;
    end.recv(1, &[])?;
    end.qp.abort()?;
    assert_eq!(end.wait(4 * QUIET), None);
    peer.signal(Signal::SIGCONT)?;
    assert_eq!(end.fails(1), Status::FLUSHED);
    region.write(0, &vec![FILLER; BIG])?;
    end_stream(&mut peer)?;
    assert_marked(&region.to_vec());
    peer.finish()
}
