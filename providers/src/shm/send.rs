//! The posting end of a send queue, and the ring that takes its completions to the poller.
#![allow(unsafe_code)]

use super::backlog::Backlog;
use super::copy::{at, copy};
use super::cq::Seat;
use super::fences::Fences;
use super::layout::{Apart, Door};
use super::lock;
use super::peer::Peer;
use super::protocol::Watch;
use super::qp::Qp;
use super::requester::check_local;
use crate::completions::Outlet;
use crate::contract::{
    LocalKey, Opcode, QpState, QueueLimits, RemoteAddress, RemoteKey, SendFlags, SendHeader,
    SendOperation, SendRing, Sge, Status, WorkCompletion,
};
use crate::soft::{Faults, Recent, Work};
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

const OPCODE_SHIFT: u32 = 24;
const STATUS_BITS: u32 = (1 << OPCODE_SHIFT) - 1;

/// A send request's completion, on its way to the poller.
#[derive(Default)]
struct Done {
    id: AtomicU64,
    sequence: AtomicU64,
    /// The opcode in the top byte, the status below it, and the length in the low half.
    detail: AtomicU64,
}

#[inline(always)]
fn entry(ring: &[Done], index: u32) -> &Done {
    // SAFETY: the length is a power of two.
    unsafe { ring.get_unchecked(index as usize & (ring.len() - 1)) }
}

/// What runs requests. It is the poster's while the backlog has nothing submitted, and otherwise
/// belongs to whoever holds the backlog's lock.
#[derive(Default)]
pub(super) struct Requester {
    pub(super) peer: Option<Peer>,
    completed: u32,
    announced: u32,
    pub(super) recent: Recent,
}

pub(super) struct SendSide {
    pub(super) requester: UnsafeCell<Requester>,
    pub(super) backlog: Mutex<Backlog>,
    /// The backlog has submitted work.
    pub(super) stalled: AtomicBool,
    /// Counts resets, each of which frees every slot.
    pub(super) resets: AtomicU32,
    pub(super) watch: Watch,
    pub(super) seat: Seat,
    done: Box<[Done]>,
    published: Apart<AtomicU32>,
    /// The completions that the poller has taken, and the sequence of the last.
    taken: Apart<(AtomicU32, AtomicU64)>,
}

// SAFETY: the requester has one owner at a time, and everything else is `Sync`.
unsafe impl Sync for SendSide {}

impl SendSide {
    pub(super) fn new(limits: QueueLimits, seat: Seat) -> Self {
        // Twice the depth, as a post may race with a reset.
        let slots = (2 * limits.send_depth).next_power_of_two();
        Self {
            requester: UnsafeCell::default(),
            backlog: Mutex::new(Backlog::new(limits)),
            stalled: AtomicBool::new(false),
            resets: AtomicU32::new(0),
            watch: Watch::default(),
            seat,
            done: (0..slots).map(|_| Done::default()).collect(),
            published: Apart::default(),
            taken: Apart::default(),
        }
    }

    #[inline(always)]
    pub(super) fn complete(&self, requester: &mut Requester, work: &Work, status: Status) {
        if status == Status::SUCCESS && !work.has(SendFlags::SIGNALED) {
            return;
        }
        let index = requester.completed;
        let done = entry(&self.done, index);
        done.id.store(work.header.id, Ordering::Relaxed);
        done.sequence.store(work.sequence, Ordering::Relaxed);
        let kind = u32::from(work.opcode().0) << OPCODE_SHIFT | status.0 & STATUS_BITS;
        done.detail.store(u64::from(kind) << 32 | u64::from(work.length), Ordering::Relaxed);
        requester.completed = index.wrapping_add(1);
    }

    #[inline(always)]
    pub(super) fn publish(&self, requester: &mut Requester, failed: bool) {
        if requester.completed != requester.announced {
            requester.announced = requester.completed;
            self.published.store(requester.completed, Ordering::Release);
            // With real fences it is never watched.
            if !self.watch.is_watched(Fences::ASYMMETRIC) {
                self.seat.announce(failed);
            }
        }
    }

    /// Moves completions to `out` while it has room.
    ///
    /// # Safety
    ///
    /// The caller holds the roster of the send queue's completion queue.
    #[inline(always)]
    pub(super) unsafe fn pull(&self, qp_number: u32, out: &mut impl Outlet) {
        let (taken, retired) = &*self.taken;
        let (mut index, end) =
            (taken.load(Ordering::Relaxed), self.published.load(Ordering::Acquire));
        if index == end || out.room() == 0 {
            return;
        }
        let ring = &*self.done;
        out.fill(|| {
            let done = (index != end).then(|| entry(ring, index))?;
            index = index.wrapping_add(1);
            let detail = done.detail.load(Ordering::Relaxed);
            Some(WorkCompletion {
                id: done.id.load(Ordering::Relaxed),
                status: Status((detail >> 32) as u32 & STATUS_BITS),
                opcode: Opcode((detail >> (32 + OPCODE_SHIFT)) as u8),
                byte_len: detail as u32,
                qp_number,
                ..WorkCompletion::default()
            })
        });
        taken.store(index, Ordering::Relaxed);
        retired.store(
            entry(ring, index.wrapping_sub(1)).sequence.load(Ordering::Relaxed),
            Ordering::Release,
        );
    }
}

/// The posting end of a send queue. A request runs as it is staged, unless it has to wait.
pub struct SendQueue {
    qp: Arc<Qp>,
    /// While the queue pair's door is this, the backlog is empty and the requester is ours.
    direct: Door,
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
            direct: Door::NEVER,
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
        if qp.block.door() != self.direct {
            return false;
        }
        let work = Work { header, length, sequence: 0 };
        // SAFETY: the requester is ours while `direct` holds.
        let requester = unsafe { &mut *qp.send.requester.get() };
        let Some(peer) = &mut requester.peer else { return false };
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
        self.direct = Door::NEVER;
        let mut backlog = lock(&self.qp.send.backlog);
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
        if self.direct == Door::NEVER {
            self.direct = qp.submit_backlog();
        } else {
            // SAFETY: the requester is ours while `direct` holds.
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
