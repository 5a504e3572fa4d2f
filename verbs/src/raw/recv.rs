#![allow(unsafe_code)]

use super::queue_pair::post_batch;
use super::{BatchError, Sge, check_piece_count, refuse_if, total_length};
use crate::contract::RecvRing;
use crate::control::Permit;
use crate::gate::Gate;
use crate::{PostError, QueuePairHandle};
use rdma_verbs_providers::queues::AnyRecvRing;
use rdma_verbs_providers::with_ring;
use std::fmt;

/// No transport carries a longer message.
const MAX_RECEIVE: u32 = 1 << 31;

/// A queue pair's receive queue.
pub struct RecvQueue {
    pub(crate) ring: AnyRecvRing,
    pub(crate) rules: RecvRules,
}

/// What a receive queue checks, whichever provider's ring it has.
pub(crate) struct RecvRules {
    gate: Gate,
    depth: u32,
    max_pieces: u32,
    handle: QueuePairHandle,
}

impl RecvQueue {
    pub(super) fn new(ring: AnyRecvRing, handle: QueuePairHandle) -> Self {
        let limits = handle.limits();
        Self {
            ring,
            rules: RecvRules {
                gate: handle.gate(),
                depth: limits.recv_depth,
                max_pieces: limits.recv_pieces,
                handle,
            },
        }
    }

    /// Its queue pair.
    pub fn handle(&self) -> &QueuePairHandle {
        &self.rules.handle
    }

    /// Posts a receive. One with no pieces takes an empty send or a write with immediate data.
    ///
    /// # Safety
    ///
    /// The device may write the pieces, so nothing else uses or frees them until the receive has
    /// completed, or the queue pair has closed. A reset is no barrier on every device.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub unsafe fn post(&mut self, id: u64, pieces: &[Sge]) -> Result<(), PostError> {
        with_ring!(AnyRecvRing, &mut self.ring, ring => {
            // SAFETY: the caller's contract is passed on unchanged.
            unsafe { self.rules.stage(ring, id, pieces) }?;
            self.rules.submit(ring)
        })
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
        with_ring!(AnyRecvRing, &mut self.ring, ring => post_batch(
            ring,
            receives,
            // SAFETY: the caller's contract is passed on unchanged.
            |ring, (id, pieces)| unsafe { self.rules.stage(ring, id, pieces) },
            |ring| self.rules.submit(ring),
        ))
    }
}

impl RecvRules {
    #[inline(always)]
    unsafe fn stage(
        &self,
        ring: &mut impl RecvRing,
        id: u64,
        pieces: &[Sge],
    ) -> Result<(), PostError> {
        let length = self.check(pieces.len(), total_length(pieces))?;
        refuse_if(!ring.has_room(), self.full())?;
        // SAFETY: the room and the limits were just checked, and the caller vouches for the memory.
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
        PostError::QueueFull { depth: self.depth }
    }

    #[inline(always)]
    pub(crate) fn submit(&self, ring: &mut impl RecvRing) -> Result<(), PostError> {
        ring.submit().map_err(|errno| {
            self.handle.fail();
            PostError::Doorbell { errno }
        })
    }
}

impl fmt::Debug for RecvQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvQueue").field(self.handle()).finish()
    }
}
