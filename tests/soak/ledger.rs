//! Accounts for every request and receive, and checks each completion against the scripts.

use crate::fault::{demand, fault};
use crate::level::{Done, Success};
use crate::memory::{Memory, check_payload, is_payload};
use crate::plan::Plan;
use crate::script::{Op, Request, Shape, Span};
use crate::tally::{Count, Tally};
use anyhow::Context;
use rdma_verbs::{Features, Opcode, QpType, Status};
use rdma_verbs_tests::Result;
use std::collections::VecDeque;

/// Marks the id of a receive, which has its slot in the low bits and a serial number above them.
const RECEIVE: u64 = 1 << 63;
const SLOT_BITS: u32 = 16;

/// One queue pair's requests, and the messages that it awaits.
#[derive(Default)]
pub struct Strand {
    pub script: Vec<Request>,
    /// The id of the script's first request. No id is used twice.
    pub first_id: u64,
    pub posted: usize,
    accepted: usize,
    /// The slots of the send queue that are in use.
    pub busy: usize,
    /// The requests that are done, and the first that is not.
    retired: Vec<bool>,
    oldest: usize,
    has_failed: bool,
    pub awaited: VecDeque<Request>,
    last_receive: u64,
}

impl Strand {
    /// Makes it ready for the script that has just been written.
    pub fn begin(&mut self) {
        self.first_id += self.retired.len() as u64;
        self.retired.clear();
        self.retired.resize(self.script.len(), false);
        (self.posted, self.accepted, self.oldest, self.has_failed) = (0, 0, 0, false);
    }

    /// A post that was refused may have got some of its requests in. Those may complete, or not.
    pub fn note_posted(&mut self, count: usize, slots: usize, is_accepted: bool) {
        (self.posted, self.busy) = (self.posted + count, self.busy + slots);
        if is_accepted {
            self.accepted = self.posted;
        }
    }

    pub fn is_sending(&self) -> bool {
        self.oldest < self.script.len()
    }

    /// The requests that must still complete.
    pub fn owed(&self) -> impl Iterator<Item = &Request> {
        let open = (self.oldest..self.accepted).filter(|&index| !self.retired[index]);
        open.map(|index| &self.script[index]).filter(|request| !request.is_unsignalled)
    }

    fn retire(&mut self, index: usize) {
        self.retired[index] = true;
        // The slots form a ring, so one that completes early makes no room yet.
        while self.retired.get(self.oldest) == Some(&true) {
            self.busy -= self.script[self.oldest].slots();
            self.oldest += 1;
        }
    }
}

pub struct Ledger<'a> {
    plan: &'a Plan,
    side: usize,
    pub strands: Vec<Strand>,
    /// The id and the memory of the receive that each slot has posted.
    slots: Vec<Option<(u64, Span)>>,
    pub free_slots: Vec<usize>,
    receives: u64,
    /// The first status that was no success, or else the first that was no flush.
    pub failure: Option<Status>,
}

impl<'a> Ledger<'a> {
    pub fn new(plan: &'a Plan, side: usize) -> Self {
        let strand = |number| Strand { first_id: (number as u64) << 48, ..<_>::default() };
        let strands = (0..plan.strands).map(strand).collect();
        let slots = vec![None; plan.receive_queues(side) * plan.recv_depth];
        let free_slots = (0..slots.len()).collect();
        Self { plan, side, strands, slots, free_slots, receives: 0, failure: None }
    }

    /// Has `post` post a receive for a free slot, with its queue, its id and its memory.
    pub fn fill(
        &mut self,
        slot: usize,
        cut: usize,
        post: impl FnOnce(usize, u64, Span) -> Result<()>,
    ) -> Result<()> {
        let Plan { area, longest, recv_depth, .. } = *self.plan;
        self.receives += 1;
        let id = RECEIVE | self.receives << SLOT_BITS | slot as u64;
        let sink = Span { offset: area + slot * longest, length: longest, cut };
        post(slot / recv_depth, id, sink)?;
        self.slots[slot] = Some((id, sink));
        Ok(())
    }

    pub fn posted_receives(&self) -> usize {
        self.slots.iter().flatten().count()
    }

    pub fn enter(&mut self, done: Done, memory: &mut Memory, tally: &mut Tally) -> Result<()> {
        if let Err(status) = done.outcome {
            let is_flush = |status| matches!(status, Status::FLUSHED | Status::CANCELLED);
            tally.add(Count::Flushed, is_flush(status));
            tally.add(Count::RetryExceeded, status == Status::RETRY_EXCEEDED);
            self.failure = self.failure.filter(|first| !is_flush(*first)).or(Some(status));
        }
        let (id, strand, outcome) = (done.id, done.strand, done.outcome);
        match id & RECEIVE {
            0 => self.enter_request(done, memory, tally),
            _ => self.enter_receive(done, memory, tally),
        }
        .with_context(|| format!("at the completion of {id:#x} on strand {strand:?}: {outcome:?}"))
    }

    fn enter_request(&mut self, done: Done, memory: &mut Memory, tally: &mut Tally) -> Result<()> {
        let Some(strand) = done.strand.map(|number| &mut self.strands[number]) else {
            fault!("it names an unknown queue pair");
        };
        let index = done.id.wrapping_sub(strand.first_id) as usize;
        demand!(index < strand.posted, "no such request is outstanding");
        if strand.retired[index] {
            // siw flushes a read twice if that was about to leave. The safe level hides it.
            let request = &strand.script[index];
            let is_known = self.plan.has(Features::ERROR_IS_FINAL)
                && self.plan.ends[self.side].is_raw
                && (request.opcode(), done.outcome.is_err()) == (Opcode::READ, true);
            demand!(is_known, "{request:?} completes twice");
            tally.note(Count::FlushedTwice);
            return Ok(());
        }
        let is_ordered = self.plan.has(Features::ORDERED_COMPLETIONS);
        while is_ordered && strand.oldest < index {
            let earlier = &strand.script[strand.oldest];
            demand!(earlier.is_unsignalled, "the completion of {earlier:?} is lost or late");
            if done.outcome.is_ok() {
                check_fetched(earlier, None, memory).with_context(|| format!("{earlier:?}"))?;
                count(earlier, self.plan.service, tally);
            }
            strand.retire(strand.oldest);
        }
        strand.retire(index);
        let (request, Ok(success)) = (&strand.script[index], done.outcome) else {
            strand.has_failed = true;
            return Ok(());
        };
        demand!(!(is_ordered && strand.has_failed), "{request:?} succeeds after a failure");
        demand!(!request.is_unsignalled, "{request:?} reports its success");
        demand!(success.opcode == request.opcode(), "that is not the opcode of {request:?}");
        check_fetched(request, done.buffer.as_deref(), memory)
            .with_context(|| format!("{request:?}"))?;
        tally.add(Count::Buffer, done.buffer.is_some());
        count(request, self.plan.service, tally);
        Ok(())
    }

    fn enter_receive(&mut self, done: Done, memory: &mut Memory, tally: &mut Tally) -> Result<()> {
        let slot = done.id as usize % (1 << SLOT_BITS);
        let posted =
            self.slots.get_mut(slot).and_then(|posted| posted.take_if(|(id, _)| *id == done.id));
        let Some((_, sink)) = posted else { fault!("no such receive is outstanding") };
        self.free_slots.push(slot);
        let Ok(success) = done.outcome else { return Ok(()) };
        let Some(number) = done.strand else { fault!("it names an unknown queue pair") };
        let (strand, is_shared) =
            (&mut self.strands[number], self.plan.ends[self.side].shares_receives);
        if !is_shared {
            demand!(slot / self.plan.recv_depth == number, "it is another queue pair's receive");
            demand!(done.id > strand.last_receive, "a later receive has completed before it");
            strand.last_receive = done.id;
        }

        let bytes = match &done.buffer {
            _ if success.opcode != Opcode::RECV => &[][..],
            Some(buffer) => buffer,
            None => memory.landed(sink, success.length)?,
        };
        let place = match self.plan.is_reliable() {
            true => Some(0),
            false => strand.awaited.iter().position(|message| {
                is_announced(message, success) && is_payload(bytes, carried(message))
            }),
        };
        let Some(message) = place.and_then(|place| strand.awaited.remove(place)) else {
            fault!("no such message was sent, or it has come before");
        };
        demand!(is_announced(&message, success), "that is not what {message:?} brings");
        check_payload(bytes, carried(&message)).with_context(|| format!("{message:?}"))?;
        if message.is_write() {
            check_payload(memory.written(&message)?, message.payload)
                .with_context(|| format!("where {message:?} goes"))?;
        }
        let window = memory.window.as_ref().filter(|_| message.op == Op::SendInvalidate);
        demand!(success.invalidated == window.map(|window| window.key()), "the key is wrong");
        tally.note(Count::Receive);
        tally.add(Count::SharedReceive, is_shared);
        tally.add(Count::MulticastReceive, message.op == Op::Multicast);
        Ok(())
    }
}

/// The bytes that a message puts in its receive.
#[inline(always)]
fn carried(message: &Request) -> Span {
    match message.op {
        Op::Write => Span::default(),
        Op::WriteAndNotify => message.notice(),
        _ => message.payload,
    }
}

#[inline(always)]
fn is_announced(message: &Request, success: Success) -> bool {
    let (opcode, length) = match message.op {
        Op::Write => (Opcode::RECV_WRITE_IMM, message.payload.length),
        _ => (Opcode::RECV, carried(message).length),
    };
    (success.opcode, success.length, success.imm) == (opcode, length, message.imm)
}

#[inline(always)]
fn check_fetched(request: &Request, buffer: Option<&[u8]>, memory: &mut Memory) -> Result<()> {
    match (request.op, buffer) {
        (Op::Read | Op::ReadBack, None) => {
            check_payload(memory.landed(request.sink, request.sink.length)?, request.payload)
        }
        (Op::FetchAdd | Op::CompareSwap, _) => {
            let old = memory.local.load(request.sink.offset)?;
            demand!(old == request.old, "the atomic fetched {old}");
            Ok(())
        }
        // A buffer that was sent comes back as it was.
        (_, Some(bytes)) => check_payload(bytes, request.payload),
        (_, None) => Ok(()),
    }
}

#[inline(always)]
fn count(request: &Request, service: QpType, tally: &mut Tally) {
    tally.note(Count::Operation);
    tally.note(match (request.op, request.imm) {
        (Op::Send, None) => Count::Send,
        (Op::Send, Some(_)) => Count::SendImm,
        (Op::Multicast, _) => Count::Multicast,
        (Op::SendInvalidate, _) => Count::SendInvalidate,
        (Op::Write, None) => Count::Write,
        (Op::Write, Some(_)) => Count::WriteImm,
        (Op::WriteAndNotify, _) => Count::WriteAndNotify,
        (Op::Read | Op::ReadBack, _) => Count::Read,
        (Op::FetchAdd, _) => Count::FetchAdd,
        (Op::CompareSwap, _) => Count::CompareSwap,
        (Op::AtomicWrite, _) => Count::AtomicWrite,
        (Op::Flush, _) => Count::Flush,
        (Op::Bind, _) => Count::Bind,
        (Op::Invalidate, _) => Count::Invalidate,
    });
    tally.add(Count::Inline, request.shape == Shape::Inline);
    tally.add(Count::List, request.shape == Shape::List);
    tally.add(Count::Segments, request.shape == Shape::Segments);
    tally.add(Count::Unsignalled, request.is_unsignalled);
    tally.add(Count::Fenced, request.is_fenced);
    tally.add(Count::ThroughWindow, request.is_through_window);
    tally.add(Count::Uc, service == QpType::UC);
    tally.add(Count::Ud, service == QpType::UD);
}
