//! The posting end of a send queue.
#![allow(unsafe_code)]

use super::copy::{at, copy};
use super::fences::Fences;
use super::layout::Door;
use super::lock;
use super::qp::Qp;
use super::requester::check_local;
use super::send_side::SendSide;
use crate::contract::{
    LocalKey, QpState, QueueLimits, RemoteAddress, RemoteKey, SendFlags, SendHeader, SendOperation,
    SendRing, Sge, Status,
};
use crate::soft::{Faults, Work};
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// The posting end of a send queue. A request runs as it is staged, unless it has to wait.
pub struct SendQueue {
    qp: Arc<Qp>,
    staged: u64,
    room: Room,
    scratch: Box<Scratch>,
}

struct Room {
    /// The value of `staged` at which the queue was last known to be full.
    full_at: u64,
    depth: u64,
    resets: u32,
}

impl Room {
    fn notice_reset(&mut self, send: &SendSide, staged: u64) {
        let resets = send.resets.load(Ordering::Acquire);
        if std::mem::replace(&mut self.resets, resets) != resets {
            self.full_at = staged + self.depth;
        }
    }
}

/// Where a request of several pieces is put together.
struct Scratch {
    pieces: Vec<Sge>,
    inline: Vec<u8>,
}

impl SendQueue {
    pub(super) fn new(qp: Arc<Qp>, limits: QueueLimits) -> Self {
        let scratch = Scratch {
            pieces: Vec::with_capacity(limits.send_pieces as usize),
            inline: vec![0; limits.inline_bytes as usize],
        };
        Self {
            qp,
            staged: 0,
            room: Room { full_at: 0, depth: limits.send_depth.into(), resets: 0 },
            scratch: Box::new(scratch),
        }
    }

    /// As on an adapter, a slot is free once its completion, or a later one, has been polled.
    #[inline(never)]
    fn find_room(&mut self) -> bool {
        let room = &mut self.room;
        room.notice_reset(&self.qp.send, self.staged);
        let retired = self.qp.send.taken.1.load(Ordering::Acquire);
        room.full_at = room.full_at.max(retired + room.depth);
        self.staged < room.full_at
    }

    /// Runs a request to its end, if that can be done now.
    #[inline(always)]
    unsafe fn run<const QUICK: bool>(
        &mut self,
        header: SendHeader,
        length: u32,
        pieces: &[Sge],
    ) -> bool {
        let qp = &*self.qp;
        // Without `membarrier` nobody relies on this, and so it needs no real fence.
        let _present = qp.send.lane.presence.enter(Fences::ASYMMETRIC);
        if qp.block.door() != qp.send.lane.door() {
            return false;
        }
        let work = Work { header, length, sequence: 0 };
        // SAFETY: the lane is open and we are present, so there is a peer and both are ours.
        let (requester, peer) = unsafe {
            (&mut *qp.send.requester.get(), (*qp.send.peer.get()).as_mut().unwrap_unchecked())
        };
        let checked = check_local::<QUICK>(qp, &mut requester.recent, &work, pieces);
        // SAFETY: the contract of `stage`.
        if checked.is_err() || unsafe { peer.execute::<QUICK>(&work, pieces) }.is_err() {
            return false;
        }
        self.staged += 1;
        qp.send.complete(requester, &Work { sequence: self.staged, ..work }, Status::SUCCESS);
        true
    }

    /// Leaves a request to the backlog, which also finds out why it could not run.
    #[cold]
    unsafe fn hold(&mut self, work: Work, pieces: &[Sge]) {
        let mut backlog = lock(&self.qp.send.backlog);
        self.qp.send.lane.open_under(Door::NEVER);
        // A request that races with a reset goes with it, and never to the next connection.
        let door = self.qp.block.door();
        if door.has(Door::CLOSING) || door.state() < QpState::RTS {
            return;
        }
        self.room.notice_reset(&self.qp.send, self.staged);
        self.staged += 1;
        let plan = self.qp.host.quota.faults.as_ref().map(Faults::plan_request).unwrap_or_default();
        // SAFETY: the contract of `stage`, and `stage_list` has joined inline pieces.
        unsafe { backlog.held.push(work, pieces, plan) };
    }

    // The commonest requests get copies of `run` of their own, in which all else folds away. Their
    // arguments are scalars, also for the slow way, so that none is put on the stack.

    #[inline(never)]
    unsafe fn stage_send<const QUICK: bool, const INLINE: bool>(
        &mut self,
        id: u64,
        flags: SendFlags,
        address: u64,
        length: u32,
        key: LocalKey,
    ) {
        let header = SendHeader {
            id,
            flags: known(flags, INLINE),
            operation: SendOperation::Send { imm: None },
        };
        let pieces = [Sge { address, length, key }];
        // SAFETY: the contract of `stage`.
        unsafe {
            if !QUICK {
                self.stage_any(header, length, &pieces);
            } else if !self.run::<true>(header, length, &pieces) {
                self.stage_send::<false, INLINE>(id, flags, address, length, key);
            }
        }
    }

    /// `sizes` has the flags above the length, and `keys` the local key above the remote one.
    #[inline(never)]
    unsafe fn stage_write<const QUICK: bool, const INLINE: bool>(
        &mut self,
        id: u64,
        from: u64,
        to: u64,
        sizes: u64,
        keys: u64,
    ) {
        let (length, flags) = (sizes as u32, SendFlags::from_bits_retain((sizes >> 32) as u32));
        let target = RemoteAddress { address: to, key: RemoteKey(keys as u32) };
        let header = SendHeader {
            id,
            flags: known(flags, INLINE),
            operation: SendOperation::Write { to: target, imm: None },
        };
        let pieces = [Sge { address: from, length, key: LocalKey((keys >> 32) as u32) }];
        // SAFETY: the contract of `stage`.
        unsafe {
            if !QUICK {
                self.stage_any(header, length, &pieces);
            } else if !self.run::<true>(header, length, &pieces) {
                self.stage_write::<false, INLINE>(id, from, to, sizes, keys);
            }
        }
    }

    #[inline(never)]
    unsafe fn stage_any(&mut self, header: SendHeader, length: u32, pieces: &[Sge]) {
        // SAFETY: the contract of `stage`.
        unsafe {
            if !self.run::<false>(header, length, pieces) {
                self.hold(Work { header, length, sequence: self.staged + 1 }, pieces);
            }
        }
    }

    #[inline(always)]
    unsafe fn stage_one<const INLINE: bool>(&mut self, header: SendHeader, piece: Sge) {
        let (SendHeader { id, flags, operation }, Sge { address, length, key }) = (header, piece);
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        // SAFETY: the contract of `stage`.
        unsafe {
            match operation {
                SendOperation::Send { imm: None } => {
                    self.stage_send::<true, INLINE>(id, flags, address, length, key)
                }
                SendOperation::Write { to, imm: None } => self.stage_write::<true, INLINE>(
                    id,
                    address,
                    to.address,
                    join(flags.bits(), length),
                    join(key.0, to.key.0),
                ),
                _ => self.stage_any(header, length, &[piece]),
            }
        }
    }

    #[inline(never)]
    unsafe fn stage_list(
        &mut self,
        header: SendHeader,
        length: u32,
        pieces: impl Iterator<Item = Sge>,
    ) {
        let mut list = std::mem::take(&mut self.scratch.pieces);
        list.clear();
        if header.flags.contains(SendFlags::INLINE) {
            let start = self.scratch.inline.as_mut_ptr();
            pieces.fold(start, |end, piece| {
                // SAFETY: the pieces are readable, and add up to no more than the inline limit.
                unsafe { copy(at(piece.address), end, piece.length as usize) };
                end.wrapping_add(piece.length as usize)
            });
            list.push(Sge::new(start, length, LocalKey::default()));
        } else {
            list.extend(pieces);
        }
        // SAFETY: the contract of `stage`.
        unsafe { self.stage_any(header, length, &list) };
        self.scratch.pieces = list;
    }

    #[inline(always)]
    fn ring(&mut self) {
        let qp = &*self.qp;
        if qp.send.lane.door() == Door::NEVER {
            qp.submit_backlog();
        } else {
            // SAFETY: only we open the lane and submit to the backlog, so the requester is ours.
            qp.send.publish(unsafe { &mut *qp.send.requester.get() }, false);
        }
    }
}

/// The same flags, with the compiler told what `INLINE` is.
#[inline(always)]
fn known(mut flags: SendFlags, inline: bool) -> SendFlags {
    flags.set(SendFlags::INLINE, inline);
    flags
}

impl SendRing for SendQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.staged < self.room.full_at || self.find_room()
    }

    #[inline]
    fn has_room_for(&mut self, count: usize) -> bool {
        let end = self.staged.saturating_add(count as u64);
        if end > self.room.full_at {
            self.find_room();
        }
        end <= self.room.full_at
    }

    #[inline(always)]
    unsafe fn stage(
        &mut self,
        header: SendHeader,
        length: u32,
        mut pieces: impl Iterator<Item = Sge>,
    ) {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match (pieces.next(), pieces.next()) {
                (None, _) => self.stage_any(header, length, &[]),
                (Some(piece), None) if header.flags.contains(SendFlags::INLINE) => {
                    self.stage_one::<true>(header, piece)
                }
                (Some(piece), None) => self.stage_one::<false>(header, piece),
                (Some(first), Some(second)) => {
                    self.stage_list(header, length, [first, second].into_iter().chain(pieces))
                }
            }
        }
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        self.ring();
        Ok(())
    }
}
