#![allow(unsafe_code)]

use super::measure::{measure, whole};
use super::slots::Cursor;
use crate::contract::RecvRing;
use crate::domain::DomainId;
use crate::memory::Role;
use crate::{BufferPool, PostError, QueuePairHandle, Rejected, Sink, raw};
use rdma_verbs_providers::queues::AnyRecvRing;
use rdma_verbs_providers::with_ring;
use std::fmt;

/// A queue pair's receive queue.
pub struct RecvQueue {
    // Before `raw`, whose handle may be the one that closes the queue pair.
    slots: Cursor,
    domain: DomainId,
    raw: raw::RecvQueue,
}

impl RecvQueue {
    pub(super) fn new(raw: raw::RecvQueue, slots: Cursor) -> Self {
        Self { slots, domain: raw.handle().pd().id(), raw }
    }

    /// Its queue pair.
    pub fn handle(&self) -> &QueuePairHandle {
        self.raw.handle()
    }

    /// Posts memory for the peer's next message. The completion carries `tag`.
    #[inline(always)]
    pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Rejected<S>> {
        let Some(vacancy) = self.slots.vacancy() else {
            std::hint::cold_path();
            return Err(Rejected { error: self.raw.rules.full(), memory: sink });
        };
        let checked = measure(&sink, Role::Sink, self.domain)
            .and_then(|(pieces, length)| self.raw.rules.check(pieces, length));
        let length = match checked {
            Ok(length) => length,
            Err(error) => {
                return Err(Rejected { error, memory: sink });
            }
        };
        let submitted = with_ring!(AnyRecvRing, &mut self.raw.ring, ring => {
            // SAFETY: a free slot means room in the ring, the limits were checked, and the slot owns
            // the memory from before the device sees the request until the device is done with it.
            unsafe { ring.stage(vacancy.id(), length, whole(&sink, Role::Sink)) };
            vacancy.fill_recv(tag, sink.into_payload());
            self.raw.rules.submit(ring)
        });
        self.slots.note_submission(submitted);
        Ok(())
    }

    /// Posts buffers from `pool` until the queue is full or the pool is empty, and says how many.
    #[inline]
    pub fn replenish(&mut self, pool: &mut BufferPool, tag: u64) -> Result<usize, PostError> {
        let mut posted = 0;
        while self.slots.vacancy().is_some()
            && let Ok(buffer) = pool.take()
        {
            self.post_recv(buffer, tag).map_err(|rejected| rejected.error)?;
            posted += 1;
        }
        Ok(posted)
    }
}

impl fmt::Debug for RecvQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
