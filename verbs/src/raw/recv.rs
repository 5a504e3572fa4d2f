#![allow(unsafe_code)]

use super::queue_pair::{Shortfall, post_batch};
use super::{BatchError, Sge, check_piece_count, refuse_if, total_length};
use crate::contract::RecvRing;
use crate::control::{Cause, Permit};
use crate::gate::Gate;
use crate::{PostError, QueuePairHandle};
use rdma_verbs_providers::queues::AnyRecvRing;
use rdma_verbs_providers::with_ring;
use std::fmt;

/// No transport carries a longer message.
const MAX_RECEIVE: u32 = 1 << 31;

/// A queue pair's receive queue.
pub struct RecvQueue(pub(crate) Receiver);

/// The posting end of a receive queue, shared or not.
pub(crate) struct Receiver {
    pub(crate) ring: AnyRecvRing,
    pub(crate) rules: RecvRules,
}

/// What a receive queue checks, whichever provider's ring it has.
pub(crate) struct RecvRules {
    gate: Gate,
    pub(super) depth: u32,
    max_pieces: u32,
    /// The queue pair takes its receives from a shared queue, so this one is always full.
    is_absent: bool,
    owner: Option<QueuePairHandle>,
}

/// Stands for the queue of a queue pair that has a shared one.
struct Absent;

impl RecvRing for Absent {
    fn has_room(&mut self) -> bool {
        false
    }

    unsafe fn stage(&mut self, _: u64, _: u32, _: impl Iterator<Item = Sge>) {}

    fn submit(&mut self) -> Result<(), i32> {
        Ok(())
    }
}

impl RecvQueue {
    pub(super) fn new(ring: Option<AnyRecvRing>, handle: QueuePairHandle) -> Self {
        let ring = ring.unwrap_or_else(|| AnyRecvRing::Boxed(Box::new(Absent)));
        let limits = handle.limits();
        Self(Receiver::new(
            ring,
            handle.gate(),
            limits.recv_depth,
            limits.recv_pieces,
            Some(handle),
        ))
    }

    /// Its queue pair.
    pub fn handle(&self) -> &QueuePairHandle {
        self.0.queue_pair()
    }

    /// Posts a receive. One with no pieces takes an empty send or a write with immediate data. On a
    /// UD queue pair the first [`HEADER_LEN`](super::HEADER_LEN) bytes are the route header's.
    ///
    /// # Safety
    ///
    /// The device may write the pieces, so nothing else uses or frees them until the receive has
    /// completed, or the queue pair has closed. A reset is no barrier on every device.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub unsafe fn post(&mut self, id: u64, pieces: &[Sge]) -> Result<(), PostError> {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { self.0.post(id, pieces) }
    }

    /// Posts receives, each an id and its pieces, until one is refused.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub unsafe fn post_batch<'a>(
        &mut self,
        receives: impl IntoIterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), BatchError> {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { self.0.post_batch(receives) }
    }
}

impl Receiver {
    pub(super) fn new(
        ring: AnyRecvRing,
        gate: Gate,
        depth: u32,
        max_pieces: u32,
        owner: Option<QueuePairHandle>,
    ) -> Self {
        let is_absent = owner.as_ref().is_some_and(QueuePairHandle::has_shared_recv_queue);
        Self { ring, rules: RecvRules { gate, depth, max_pieces, is_absent, owner } }
    }

    pub(crate) fn queue_pair(&self) -> &QueuePairHandle {
        self.rules.owner.as_ref().expect("only a shared queue has none")
    }

    /// # Safety
    ///
    /// As for [`RecvQueue::post`].
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, id: u64, pieces: &[Sge]) -> Result<(), PostError> {
        with_ring!(AnyRecvRing, &mut self.ring, ring => {
            let length = self.rules.check(pieces.len(), total_length(pieces))?;
            // SAFETY: the limits were just checked, and the caller vouches for the memory.
            let posted = match unsafe { ring.post_alone(id, pieces) } {
                Some(posted) => posted,
                None => {
                    // SAFETY: as above.
                    unsafe { self.rules.stage(ring, id, length, pieces) }?;
                    ring.submit()
                }
            };
            posted.map_err(|errno| self.rules.explain(ring, errno).error)
        })
    }

    /// # Safety
    ///
    /// As for [`RecvQueue::post`].
    #[inline(always)]
    pub(super) unsafe fn post_batch<'a>(
        &mut self,
        receives: impl IntoIterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), BatchError> {
        with_ring!(AnyRecvRing, &mut self.ring, ring => post_batch(
            ring,
            receives,
            |ring, (id, pieces)| {
                let length = self.rules.check(pieces.len(), total_length(pieces))?;
                // SAFETY: the limits were just checked, and the caller vouches for the memory.
                unsafe { self.rules.stage(ring, id, length, pieces) }
            },
            |ring| ring.submit().map_err(|errno| self.rules.explain(ring, errno)),
        ))
    }
}

impl RecvRules {
    /// # Safety
    ///
    /// The receive has been checked, and the device may use its memory.
    #[inline(always)]
    unsafe fn stage(
        &self,
        ring: &mut impl RecvRing,
        id: u64,
        length: u32,
        pieces: &[Sge],
    ) -> Result<(), PostError> {
        if !ring.has_room() {
            std::hint::cold_path();
            return Err(self.full());
        }
        // SAFETY: the room was just checked, and the caller vouches for the rest.
        unsafe { ring.stage(id, length, pieces.iter().copied()) };
        Ok(())
    }

    /// Checks everything but the room, and returns the length.
    #[inline(always)]
    pub(crate) fn check(&self, pieces: usize, length: u64) -> Result<u32, PostError> {
        Permit::Recv.check(&self.gate)?;
        check_piece_count(pieces, self.max_pieces)?;
        refuse_if(
            length > MAX_RECEIVE.into(),
            PostError::MessageTooLong { length, limit: MAX_RECEIVE },
        )?;
        Ok(length as u32)
    }

    #[inline(always)]
    pub(crate) fn full(&self) -> PostError {
        if self.is_absent {
            PostError::SharedReceives
        } else {
            PostError::QueueFull { depth: self.depth }
        }
    }

    #[inline(always)]
    pub(crate) fn submit(&self, ring: &mut impl RecvRing) -> Result<(), PostError> {
        ring.submit().map_err(|errno| self.doorbell_failed(errno))
    }

    #[inline(always)]
    fn doorbell_failed(&self, errno: i32) -> PostError {
        self.fail(Some(errno));
        PostError::Doorbell { errno }
    }

    #[inline(always)]
    fn explain(&self, ring: &mut impl RecvRing, errno: i32) -> Shortfall {
        Shortfall::new(ring.withdraw_refused(), errno, self.full(), || self.doorbell_failed(errno))
    }

    /// Flushes a receive that went in while its queue pair was failing, if the device would not.
    #[inline(always)]
    pub(crate) fn rescue(&self, ring: &impl RecvRing) {
        if ring.strands_work() && Permit::Recv.check(&self.gate).is_err() {
            self.fail(None);
        }
    }

    #[cold]
    fn fail(&self, errno: Option<i32>) {
        match (&self.owner, errno) {
            (Some(owner), Some(errno)) => owner.fail_because(Cause::Doorbell { errno }),
            (Some(owner), None) => owner.fail(),
            (None, _) => {}
        }
    }
}

impl fmt::Debug for RecvQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvQueue").field(self.handle()).finish()
    }
}
