//! Long messages, of which a receiver that polls copies a part.

use crate::mode::{Mode, cases_in_every_mode};
use crate::observe::Thread;
use crate::peer::{Line, Peer, in_both, is_first, steady};
use crate::snare;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rdma_verbs::Device;
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_in_every_mode!(suite: every_byte_arrives);
    cases!(suite: stopped_receiver_holds_up_nothing_and_loses_nothing);
}

/// Never sleeps, as a receiver that does gives no help.
fn spin_for_message(end: &mut Safe) -> Result<usize> {
    loop {
        if let Some(completion) = end.cq.poll().next() {
            return Ok(completion.result()?);
        }
    }
}

fn every_byte_arrives(device: &Device, mode: Mode) -> Result<()> {
    const MOST: usize = 3 << 20;
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        let (memory, bytes) = (mode.blank(end.pd(), MOST)?, pattern(1, MOST + 100));
        for round in 0..40 {
            let length = [128 << 10, (128 << 10) + 1, 700_001, MOST][round % 4];
            let message = &bytes[round..][..length];
            if is_first() {
                memory.write(0, message)?;
                line.meet()?;
                end.post(1, Op::Send, &[memory.slice(..length)?])?;
                end.succeeds(1);
            } else {
                memory.write(0, &vec![FILLER; MOST])?;
                end.recv(1, memory.all())?;
                line.meet()?;
                assert_eq!(spin_for_message(&mut end)?, length);
                memory.assert_holds(message);
            }
        }
        line.meet()
    })
}

const HUGE: usize = 16 << 20;

fn stopped_receiver_holds_up_nothing_and_loses_nothing(device: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| receive_into_a_snare(line, device))?;
    let mut end: Safe = peer.connect(device, &steady())?;
    let (source, message) = (Guarded::blank(end.pd(), 3 * HUGE)?, pattern(1, HUGE));
    // Whether the receiver gets to a chunk in time is up to the scheduler.
    loop {
        source.write(0, &message)?;
        peer.meet()?;
        end.post(1, Op::Send, &[source.slice(..HUGE)?])?;
        end.succeeds(1);
        source.write(0, &vec![FILLER; HUGE])?;
        peer.await_stop()?;
        peer.signal(Signal::SIGCONT)?;
        if peer.hear()? == [1] {
            return peer.finish();
        }
    }
}

fn receive_into_a_snare(line: &mut Line, device: &Device) -> Result<()> {
    let mut end: Safe = line.connect(device, &steady())?;
    let (sink, message) = (end.pd().region(HUGE, rdma_verbs::Access::empty())?, pattern(1, HUGE));
    let mut received = vec![0; HUGE];
    loop {
        sink.write(0, &vec![FILLER; HUGE])?;
        snare::lay(&sink.slice(HUGE - (64 << 10)..)?)?;
        end.recv(1, std::slice::from_ref(&sink))?;
        line.meet()?;
        spin_for_message(&mut end)?;
        let has_helped = snare::has_sprung();
        sink.read(0, &mut received)?;
        assert_bytes(&received, &message);
        line.tell(&[has_helped.into()])?;
        if has_helped {
            return assert_unsent_memory_is_untouched();
        }
    }
}

/// The sender may free that memory at any time. Pages that were touched after that would stay for ever.
fn assert_unsent_memory_is_untouched() -> Result<()> {
    let resident = Thread::main_of(Pid::this()).status("RssShmem")?;
    let bytes = resident.trim_end_matches(" kB").parse::<usize>()? << 10;
    assert!(bytes < 3 * HUGE, "{resident} is more than the sink and the message");
    Ok(())
}
