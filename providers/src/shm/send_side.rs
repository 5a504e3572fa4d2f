//! What a send queue's poster shares with other threads: the right to run requests, and the ring
//! that takes their completions to the poller.
#![allow(unsafe_code)]

use super::backlog::Backlog;
use super::cq::Seat;
use super::fences::Fences;
use super::layout::{Apart, Door};
use super::peer::Peer;
use super::protocol::{Presence, Watch};
use crate::completions::Outlet;
use crate::contract::{Opcode, QueueLimits, SendFlags, Status, WorkCompletion};
use crate::soft::{Recent, Work};
use std::cell::UnsafeCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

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

/// A power of two of them, and one less than that number.
#[derive(Clone, Copy)]
struct DoneRing<'a>(&'a [Done], u32);

impl<'a> DoneRing<'a> {
    #[inline(always)]
    fn entry(self, index: u32) -> &'a Done {
        // SAFETY: the mask is below the length.
        unsafe { self.0.get_unchecked((index & self.1) as usize) }
    }
}

/// What runs requests. It is the poster's while the backlog has nothing submitted, and otherwise
/// belongs to whoever holds the backlog's lock.
#[derive(Default)]
pub(super) struct Requester {
    completed: u32,
    announced: u32,
    pub(super) recent: Recent,
}

/// The poster's leave to run requests itself.
#[derive(Default)]
pub(super) struct Lane {
    /// While the queue pair's door is this, the backlog is empty and there is a peer. It changes
    /// only under the backlog's lock.
    door: AtomicU64,
    /// The poster may be using the peer.
    pub(super) presence: Presence,
}

impl Lane {
    #[inline(always)]
    pub(super) fn door(&self) -> Door {
        Door(self.door.load(Ordering::Relaxed))
    }

    /// `NEVER` closes it.
    pub(super) fn open_under(&self, door: Door) {
        self.door.store(door.0, Ordering::Relaxed);
    }

    /// Waits for the request that the poster is running, if any. Call it after changing the lane
    /// or the door, and a heavy fence.
    pub(super) fn await_poster(&self) {
        while !self.presence.is_outside() {
            std::thread::yield_now();
        }
    }
}

pub(super) struct SendSide {
    pub(super) lane: Apart<Lane>,
    /// The poster's while it is present in an open lane, and otherwise the backlog's.
    pub(super) peer: UnsafeCell<Option<Peer>>,
    pub(super) requester: UnsafeCell<Requester>,
    pub(super) backlog: Mutex<Backlog>,
    /// The backlog has submitted work.
    pub(super) stalled: AtomicBool,
    /// Counts resets, each of which frees every slot.
    pub(super) resets: AtomicU32,
    pub(super) watch: Watch,
    pub(super) seat: Seat,
    done: Box<[Done]>,
    mask: u32,
    published: Apart<AtomicU32>,
    /// The completions that the poller has taken, and the sequence of the last.
    pub(super) taken: Apart<(AtomicU32, AtomicU64)>,
}

// SAFETY: the requester and the peer have one owner at a time, and everything else is `Sync`.
unsafe impl Sync for SendSide {}

impl SendSide {
    /// It takes its seat last, as nothing gives that back.
    pub(super) fn new(limits: QueueLimits, seat: impl FnOnce() -> Seat) -> std::io::Result<Self> {
        // Twice the depth, as a post may race with a reset.
        let slots = (2 * limits.send_depth).next_power_of_two();
        let lane = Apart::<Lane>::default();
        lane.open_under(Door::NEVER);
        Ok(Self {
            lane,
            peer: UnsafeCell::new(None),
            requester: UnsafeCell::default(),
            backlog: Mutex::new(Backlog::new(limits)?),
            stalled: AtomicBool::new(false),
            resets: AtomicU32::new(0),
            watch: Watch::default(),
            done: crate::heap::defaults(slots as usize)?,
            seat: seat(),
            mask: slots - 1,
            published: Apart::default(),
            taken: Apart::default(),
        })
    }

    #[inline(always)]
    pub(super) fn complete(&self, requester: &mut Requester, work: &Work, status: Status) {
        if status == Status::SUCCESS && !work.has(SendFlags::SIGNALED) {
            return;
        }
        let index = requester.completed;
        let done = DoneRing(&self.done, self.mask).entry(index);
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
        let ring = DoneRing(&self.done, self.mask);
        out.fill(|| {
            let done = (index != end).then(|| ring.entry(index))?;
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
            ring.entry(index.wrapping_sub(1)).sequence.load(Ordering::Relaxed),
            Ordering::Release,
        );
    }
}
