//! Receives: publishing them to the sender, and turning their cells into completions.
#![allow(unsafe_code)]

use super::copy::{at, copy};
use super::cq::Seat;
use super::intake::Intake;
use super::layout::{Apart, CELL_BYTES, Door, failed_kind, kind, status_of};
use super::pool::Pool;
use super::protocol::Arrival;
use super::qp::Qp;
use super::spool::unspool;
use crate::completions::Outlet;
use crate::contract::{
    LocalKey, Opcode, QpState, RecvRing, RemoteKey, Sge, Status, WorkCompletion,
};
use crate::soft::{Recent, Rights, Use};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

pub(super) const FLUSHED: Arrival =
    Arrival { length: 0, imm: 0, kind: failed_kind(Status::FLUSHED) };
const _: () = assert!(Opcode::RECV.0 | kind::WRITE as u8 == Opcode::RECV_WRITE_IMM.0);

#[inline(always)]
pub(super) fn completion(id: u64, arrival: Arrival, qp_number: u32) -> WorkCompletion {
    WorkCompletion {
        id,
        status: status_of(arrival.kind),
        opcode: Opcode(Opcode::RECV.0 | (arrival.kind & kind::WRITE) as u8),
        byte_len: arrival.length,
        imm: arrival.imm,
        has_imm: arrival.kind & kind::IMM != 0,
        invalidated: (arrival.kind & kind::INVALIDATED != 0)
            .then_some(RemoteKey(arrival.imm.to_be())),
        qp_number,
        ..WorkCompletion::default()
    }
}

/// What the poller needs of a receive. It is private, so no peer can change an id or an address.
#[derive(Default)]
pub(super) struct Posted {
    id: AtomicU64,
    address: AtomicU64,
    length: AtomicU32,
}

pub(super) struct RecvSide {
    receives: Box<[Posted]>,
    /// Written by the poster.
    submitted: Apart<AtomicU32>,
    /// Written by whoever holds the completion queue's roster.
    retired: Apart<AtomicU32>,
    pub(super) seat: Seat,
    /// Takes the place of all the rest, if the receives come from a pool.
    pub(super) intake: Option<Intake>,
}

impl RecvSide {
    pub(super) fn new(receives: Box<[Posted]>, pool: Option<Arc<Pool>>, seat: Seat) -> Self {
        Self {
            receives,
            submitted: Apart::default(),
            retired: Apart::default(),
            seat,
            intake: pool.map(Intake::new),
        }
    }

    pub(super) fn pool(&self) -> Option<&Arc<Pool>> {
        self.intake.as_ref().map(|intake| &intake.pool)
    }

    /// The pool, unless it is a shared receive queue.
    pub(super) fn own_pool(&self) -> Option<&Arc<Pool>> {
        self.pool().filter(|pool| pool.token.is_none())
    }

    /// Whether a flush would find any receive.
    pub(super) fn has_outstanding(&self) -> bool {
        self.submitted.load(Ordering::Acquire) != self.retired.load(Ordering::Acquire)
            || self.own_pool().is_some_and(|pool| pool.book().outstanding() > 0)
    }

    /// Forgets every receive, and returns the index of the next. The poller is shut out.
    pub(super) fn discard(&self) -> u32 {
        let submitted = self.submitted.load(Ordering::Acquire);
        self.retired.store(submitted, Ordering::Release);
        submitted
    }
}

impl Qp {
    /// Whether a message waits for the poller.
    pub(super) fn has_arrival(&self) -> bool {
        let next = self.recv.retired.load(Ordering::Acquire);
        self.block.cell(next).arrival(next).is_some()
            || self.collect().is_some_and(|(_book, inbox)| !inbox.is_empty())
    }

    /// Moves completions to `out` while it has room.
    ///
    /// # Safety
    ///
    /// The caller holds the roster of the receive queue's completion queue.
    #[inline(always)]
    pub(super) unsafe fn pull_receives(&self, out: &mut impl Outlet) {
        let submitted = self.recv.submitted.load(Ordering::Acquire);
        let first = self.recv.retired.load(Ordering::Relaxed);
        // Before the cells: once it says FLUSH, no further cell will come.
        let flush = self.block.door().has(Door::FLUSH);
        // The empty poll ends here.
        if first == submitted {
            return;
        } else if self.block.cell(first).arrival(first).is_none() && !flush {
            if self.block.offer.stands() {
                std::hint::cold_path();
                let Posted { address, length, .. } = &self.recv.receives[self.block.slot(first)];
                let sink = (address.load(Ordering::Relaxed), length.load(Ordering::Relaxed));
                // SAFETY: the caller holds the roster, and the receive is outstanding.
                unsafe { self.help(first, sink) };
            }
            return;
        }
        if flush && Arc::ptr_eq(&self.send.seat.cq, &self.recv.seat.cq) {
            std::hint::cold_path();
            // The send that failed the queue pair goes before the receives that it flushed.
            // SAFETY: both queues are on the roster that the caller holds.
            unsafe { self.send.pull(self.number, out) };
        }
        let (cells, receives, qp_number) = (self.block.cells(), &*self.recv.receives, self.number);
        let mut index = first;
        out.fill(
            #[inline(always)]
            || {
                let slot = (index != submitted).then_some(index as usize & (cells.len() - 1))?;
                // SAFETY: both have the block's number of slots, which is a power of two.
                let (cell, receive) =
                    unsafe { (cells.get_unchecked(slot), receives.get_unchecked(slot)) };
                let arrival = cell.arrival(index).or(flush.then_some(FLUSHED))?;
                index = index.wrapping_add(1);
                if arrival.kind & kind::IN_CELL != 0 {
                    let length = arrival.length.min(receive.length.load(Ordering::Relaxed));
                    let to = at(receive.address.load(Ordering::Relaxed));
                    // SAFETY: the receive is outstanding, so its first piece is ours to write, and the
                    // length is within that.
                    unsafe {
                        if length <= CELL_BYTES {
                            copy(cell.payload.as_ptr().cast(), to, length as usize);
                        } else {
                            unspool(&self.block, cell, to, length);
                        }
                    }
                }
                Some(completion(receive.id.load(Ordering::Relaxed), arrival, qp_number))
            },
        );
        if index != first {
            self.recv.retired.store(index, Ordering::Release);
        }
    }
}

/// The posting end of a receive queue.
pub struct RecvQueue {
    qp: Arc<Qp>,
    staged: u32,
    depth: u32,
    /// The least that any receive so far can take from a cell.
    shortest: u32,
    recent: Recent,
}

impl RecvQueue {
    pub(super) fn new(qp: Arc<Qp>, depth: u32) -> Self {
        Self { qp, staged: 0, depth, shortest: CELL_BYTES, recent: Recent::default() }
    }

    /// Stages a receive whose later pieces are in its descriptor already.
    #[inline(never)]
    fn stage_first(&mut self, id: u64, address: u64, length: u32, key: LocalKey, pieces: usize) {
        let first = Sge { address, length, key };
        let reach = Sge { length: first.length.min(CELL_BYTES), ..first };
        let valid = self.recent.covers(self.qp.keys(), Rights::LOCAL_WRITE, reach)
            || self.look_up(reach.address, reach.length, reach.key);
        let writable = if valid { first.length } else { 0 };
        let (qp, index) = (&*self.qp, self.staged);
        let descriptor = qp.block.descriptor(index);
        // SAFETY: there is one for each of the block's slots.
        let receive = unsafe { qp.recv.receives.get_unchecked(qp.block.slot(index)) };
        descriptor[0].set(first);
        // A list ends at its first empty piece.
        if let Some(end) = descriptor.get(pieces) {
            end.clear();
        }
        receive.id.store(id, Ordering::Relaxed);
        receive.address.store(first.address, Ordering::Relaxed);
        receive.length.store(writable, Ordering::Relaxed);
        (self.staged, self.shortest) = (index.wrapping_add(1), self.shortest.min(writable));
    }

    #[inline(never)]
    fn look_up(&mut self, address: u64, length: u32, key: LocalKey) -> bool {
        let (keys, entry) = (self.qp.keys(), self.qp.keys().entry(key.0));
        if !entry.has_noted(Use::Receive, self.qp.number) {
            entry.note_use(Use::Receive, self.qp.number);
        }
        self.recent.look_up(keys, self.qp.domain, Rights::LOCAL_WRITE, Sge { address, length, key })
    }
}

impl RecvRing for RecvQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.staged.wrapping_sub(self.qp.recv.retired.load(Ordering::Acquire)) < self.depth
    }

    #[inline(always)]
    unsafe fn stage(&mut self, id: u64, _length: u32, mut pieces: impl Iterator<Item = Sge>) {
        let (mut first, mut count) = (pieces.next().unwrap_or_default(), 1);
        for piece in pieces.filter(|piece| piece.length > 0) {
            if first.length == 0 {
                first = piece;
            } else {
                self.qp.block.descriptor(self.staged)[count].set(piece);
                count += 1;
            }
        }
        self.stage_first(id, first.address, first.length, first.key, count);
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        let qp = &*self.qp;
        qp.recv.submitted.store(self.staged, Ordering::Release);
        qp.block.credit.grant(self.staged, self.shortest);
        // Whoever fails the queue pair runs a heavy fence, so either its flush sees this receive,
        // or this sees the failure.
        qp.fences.light();
        if qp.block.door().state() == QpState::ERR {
            std::hint::cold_path();
            qp.recv.seat.announce(true);
        }
        Ok(())
    }
}
