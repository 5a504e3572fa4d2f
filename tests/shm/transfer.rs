//! Every operation, from each process to the other.

use crate::mode::{Mode, cases_in_every_mode, refuse};
use crate::observe::{Thread, eventually};
use crate::peer::{Line, Peer, in_both, is_first, steady};
use rdma_verbs::{Device, Opcode, Region};
use rdma_verbs_tests::*;
use std::time::Instant;

/// The most that goes through the target's thread at once.
const BOUNCE: usize = 256 << 10;

/// Around the 48 bytes that travel in a cell, and around the bounce buffer.
const SIZES: [usize; 10] = [0, 1, 8, 48, 49, 4099, BOUNCE - 1, BOUNCE, BOUNCE + 1, (2 << 20) + 333];

pub fn add(suite: &mut Suite) {
    cases_in_every_mode!(suite: every_operation, target_sleeps_through_one_sided_work);
    cases_in_every_mode!(suite: unpolled_messages_stay_apart, messages_land_before_deregistration);
    cases!(suite: every_operation_with_membarrier_refused_at_one_end);
    cases_at_both_levels!(suite: sleeping_waiter_is_woken);
}

fn every_operation(device: &Device, mode: Mode) -> Result<()> {
    in_both(|line| take_turns(line, device, mode))
}

#[allow(unsafe_code)]
fn every_operation_with_membarrier_refused_at_one_end(device: &Device) -> Result<()> {
    in_both(|line| {
        if !is_first() {
            refuse(libc::SYS_membarrier)?;
            // SAFETY: command 0 only asks which commands there are.
            assert_eq!(unsafe { libc::syscall(libc::SYS_membarrier, 0, 0, 0) }, -1);
        }
        take_turns(line, device, Mode::Library)?;
        rally::<Safe>(line, device)
    })
}

/// Each round is several times what the spool holds.
fn unpolled_messages_stay_apart(device: &Device, mode: Mode) -> Result<()> {
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady().depth(64))?;
        for round in 0..4 {
            let message = |id| pattern(round * 64 + id, 1 + (id * 7919 + round) as usize % 20_000);
            if is_first() {
                line.meet()?;
                for id in 0..64 {
                    end.post(id, Op::Send, mode.holding(end.pd(), &message(id))?.all())?;
                    end.succeeds(id);
                }
                line.meet()?;
                continue;
            }
            let sinks: Result<Vec<_>> = (0..64).map(|_| mode.blank(end.pd(), 20_000)).collect();
            let sinks = sinks?;
            (0..).zip(&sinks).try_for_each(|(id, sink)| end.recv(id, sink.all()))?;
            line.meet()?;
            line.meet()?;
            for (id, sink) in (0..).zip(&sinks) {
                assert_eq!(end.succeeds(id).length, message(id).len());
                sink.assert_holds(&message(id));
            }
        }
        line.meet()
    })
}

/// A C program frees its memory at that point, and closes its queue pair later.
#[allow(unsafe_code)]
fn messages_land_before_deregistration(device: &Device, mode: Mode) -> Result<()> {
    in_both(|line| {
        let mut end: Raw = line.connect(device, &steady())?;
        for message in [pattern(1, 40), pattern(2, 4000)] {
            let memory = mode.region(end.pd(), message.len())?;
            if is_first() {
                memory.write(0, &message)?;
                line.meet()?;
                end.post(1, Op::Send, std::slice::from_ref(&memory))?;
                end.succeeds(1);
                line.meet()?;
                continue;
            }
            // SAFETY: the device may use a region at any time, until its registration has ended.
            unsafe { end.qp.post_recv(1, &[memory.sge()?]) }?;
            line.meet()?;
            line.meet()?;
            let mut memory = memory.into_memory()?;
            assert_bytes(&memory[..message.len()], &message);
            memory.fill(0);
            end.succeeds(1);
            assert!(memory.iter().all(|byte| *byte == 0));
        }
        line.meet()
    })
}

fn take_turns(line: &mut Line, device: &Device, mode: Mode) -> Result<()> {
    let mut end: Safe = line.connect(device, &steady().pieces(3))?;
    for requests in [is_first(), !is_first()] {
        for (size, as_list) in SIZES.into_iter().flat_map(|size| [(size, false), (size, true)]) {
            let part = if requests { request_transfers } else { serve_transfers };
            part(line, &mut end, mode, &pattern(size as u64, size + 1), as_list)?;
        }
        let part = if requests { request_atomics } else { serve_atomics };
        part(line, &mut end, mode)?;
    }
    Ok(())
}

/// The memory whole, or in three pieces of which the first is one part in `parts`.
fn pieces(memory: &Region, as_list: bool, parts: usize) -> Result<Vec<Region>> {
    if !as_list {
        return Ok(vec![memory.clone()]);
    }
    let [first, second] = [memory.len() / parts, memory.len() - memory.len() / 4];
    Ok(vec![memory.slice(..first)?, memory.slice(first..second)?, memory.slice(second..)?])
}

/// The requester sends all but the last of `bytes`, and reads all but the first.
fn request_transfers(
    line: &mut Line,
    end: &mut Safe,
    mode: Mode,
    bytes: &[u8],
    as_list: bool,
) -> Result<()> {
    let size = bytes.len() - 1;
    let (source, fetched) = (mode.holding(end.pd(), &bytes[..size])?, mode.blank(end.pd(), size)?);
    let (written, signalled, readable) = (line.offered()?, line.offered()?, line.offered()?);
    for (op, memory, opcode) in [
        (Op::Send, &source, Opcode::SEND),
        (Op::SendImm(0x0102_0304), &source, Opcode::SEND),
        (Op::Write(written), &source, Opcode::WRITE),
        (Op::WriteImm(signalled, 0xfffe_fdfc), &source, Opcode::WRITE),
        (Op::Read(readable), &fetched, Opcode::READ),
    ] {
        end.post(1, op, &pieces(memory, as_list, 3)?)?;
        assert_eq!(end.succeeds(1).opcode, opcode);
    }
    source.assert_holds(&bytes[..size]);
    fetched.assert_holds(&bytes[1..]);
    line.meet()
}

fn serve_transfers(
    line: &mut Line,
    end: &mut Safe,
    mode: Mode,
    bytes: &[u8],
    as_list: bool,
) -> Result<()> {
    let (length, pd) = (bytes.len() - 1, end.pd().clone());
    let (exact, roomy) = (mode.blank(&pd, length)?, mode.blank(&pd, length + 100)?);
    let (written, signalled) = (mode.blank(&pd, length)?, mode.blank(&pd, length)?);
    let readable = mode.holding(&pd, &bytes[1..])?;
    end.recv(1, &pieces(&exact, as_list, 5)?)?;
    end.recv(2, &pieces(&roomy, as_list, 2)?)?;
    end.recv(3, &[])?;
    for memory in [&written, &signalled, &readable] {
        line.offer(memory.target())?;
    }
    for (id, opcode, imm, memory) in [
        (1, Opcode::RECV, None, &exact),
        (2, Opcode::RECV, Some(0x0102_0304), &roomy),
        (3, Opcode::RECV_WRITE_IMM, Some(0xfffe_fdfc), &signalled),
    ] {
        assert_eq!(end.succeeds(id), Report { opcode, length, imm });
        memory.assert_holds(&bytes[..length]);
    }
    // It came before the write with immediate data.
    written.assert_holds(&bytes[..length]);
    line.meet()?;
    readable.assert_holds(&bytes[1..]);
    Ok(())
}

fn request_atomics(line: &mut Line, end: &mut Safe, mode: Mode) -> Result<()> {
    let (word, old) = (line.offered()?, mode.blank(end.pd(), 8)?);
    for (op, found) in [
        (Op::FetchAdd(word, 5), u64::MAX - 1),
        (Op::CompareSwap(word, 4, 100), 3),
        (Op::CompareSwap(word, 3, 1 << 40), 3),
        (Op::FetchAdd(word, 1), 1 << 40),
    ] {
        end.post(1, op, old.all())?;
        end.succeeds(1);
        old.assert_holds(&found.to_ne_bytes());
    }
    line.meet()
}

fn serve_atomics(line: &mut Line, end: &mut Safe, mode: Mode) -> Result<()> {
    let word = mode.holding(end.pd(), &(u64::MAX - 1).to_ne_bytes())?;
    line.offer(word.target())?;
    line.meet()?;
    word.assert_holds(&((1u64 << 40) + 1).to_ne_bytes());
    Ok(())
}

fn target_sleeps_through_one_sided_work(device: &Device, mode: Mode) -> Result<()> {
    const ROUNDS: u64 = 20;
    const LENGTH: usize = 5000;
    let mut peer = Peer::start(|line| {
        let end: Safe = line.connect(device, &steady())?;
        let (memory, word) = (mode.blank(end.pd(), LENGTH)?, mode.holding(end.pd(), &[0; 8])?);
        line.offer(memory.target())?;
        line.offer(word.target())?;
        line.hear()?;
        memory.assert_holds(&pattern(ROUNDS - 1, LENGTH));
        word.assert_holds(&ROUNDS.to_ne_bytes());
        Ok(())
    })?;
    let mut end: Safe = peer.connect(device, &steady())?;
    let (memory, word, sleeper) = (peer.offered()?, peer.offered()?, Thread::main_of(peer.pid()));
    eventually("the target sleeps", || sleeper.is_asleep())?;
    let switches = sleeper.switches()?;
    for round in 0..ROUNDS {
        let (bytes, pd) = (pattern(round, LENGTH), end.pd().clone());
        let (fetched, old) = (mode.blank(&pd, LENGTH)?, mode.blank(&pd, 8)?);
        end.post(0, Op::Write(memory), mode.holding(&pd, &bytes)?.all())?;
        end.post(1, Op::Read(memory), fetched.all())?;
        end.post(2, Op::FetchAdd(word, 1), old.all())?;
        (0..3).for_each(|id| _ = end.succeeds(id));
        fetched.assert_holds(&bytes);
        old.assert_holds(&round.to_ne_bytes());
    }
    // A thread shows as asleep just before it leaves its CPU.
    assert!(sleeper.switches()? <= switches + 2, "the target's own thread has run");
    peer.tell(&[])?;
    peer.finish()
}

fn sleeping_waiter_is_woken<E: End>(device: &Device) -> Result<()> {
    // One arrives in a cell and the other in its buffer.
    const SIZES: [usize; 2] = [8, 3000];
    let mut peer = Peer::start(|line| {
        let mut end: E = line.connect(device, &steady())?;
        for size in SIZES {
            let sink = Guarded::blank(end.pd(), size)?;
            end.recv(1, sink.all())?;
            line.tell(&[])?;
            let start = Instant::now();
            end.succeeds(1);
            assert!(start.elapsed() < PATIENCE, "only the timeout woke it");
            sink.assert_holds(&pattern(1, size));
        }
        rally::<E>(line, device)
    })?;
    let mut end: E = peer.connect(device, &steady())?;
    for size in SIZES {
        peer.hear()?;
        eventually("the receiver sleeps", || Thread::main_of(peer.pid()).is_asleep())?;
        end.post(2, Op::Send, Guarded::holding(end.pd(), &pattern(1, size))?.all())?;
        end.succeeds(2);
    }
    rally::<E>(&mut peer, device)?;
    peer.finish()
}

/// A ping-pong in which each side goes to sleep just as the other sends.
fn rally<E: End>(line: &mut Line, device: &Device) -> Result<()> {
    let mut end: E = line.connect(device, &steady())?;
    let sink = Guarded::blank(end.pd(), 8)?;
    for turn in 0..2000u64 {
        let start = Instant::now();
        if turn.is_multiple_of(2) == is_first() {
            end.post_inline(turn, Op::Send, &turn.to_ne_bytes())?;
            end.succeeds(turn);
        } else {
            end.recv(turn, sink.all())?;
            end.succeeds(turn);
            sink.assert_holds(&turn.to_ne_bytes());
        }
        assert!(start.elapsed() < PATIENCE, "only the timeout woke it");
    }
    line.meet()
}
