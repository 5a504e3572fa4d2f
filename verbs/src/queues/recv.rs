#![allow(unsafe_code)]

use super::measure::{measure, whole};
use super::service::{Rc, Service};
use super::slots::Cursor;
use crate::contract::RecvRing;
use crate::domain::DomainId;
use crate::memory::Role;
use crate::raw::{self, HEADER_LEN};
use crate::{BufferPool, PostError, QpType, QueuePairHandle, Rejected, Sink};
use rdma_verbs_providers::queues::AnyRecvRing;
use rdma_verbs_providers::with_ring;
use std::marker::PhantomData;
use std::{fmt, iter};

/// The posting end of a receive queue, shared or not.
pub(super) struct Receiver<T, const SHARED: bool> {
    // Before `raw`, whose handle may be the one that closes the queue pair.
    pub(super) slots: Cursor,
    domain: DomainId,
    pub(super) raw: raw::Receiver,
    service: PhantomData<T>,
}

impl<T: Service, const SHARED: bool> Receiver<T, SHARED> {
    /// `slots` has a free list if `SHARED`, and headers if the service is UD and it has any room.
    pub(super) fn new(raw: raw::Receiver, domain: DomainId, slots: Cursor) -> Self {
        Self { slots, domain, raw, service: PhantomData }
    }

    #[inline(always)]
    pub(super) fn post<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Rejected<S>> {
        let Some(vacancy) = self.slots.vacancy::<SHARED>() else {
            std::hint::cold_path();
            return Err(Rejected { error: self.raw.rules.full(), memory: sink });
        };
        // mlx5's plug-in copies a short message with the CPU, to an address that here is none of ours.
        let checked = raw::refuse_if(sink.has_dma_buf(), PostError::DmaBufReceive)
            .and_then(|()| measure(&sink, Role::Sink, self.domain))
            .and_then(|(pieces, length)| self.raw.rules.check(pieces, length));
        let length = match checked {
            Ok(length) => length,
            Err(error) => {
                return Err(Rejected { error, memory: sink });
            }
        };
        let is_datagram = T::TYPE == QpType::UD;
        with_ring!(AnyRecvRing, &mut self.raw.ring, ring => {
            let (id, pieces) = (vacancy.id(), whole(&sink, Role::Sink));
            // SAFETY: a free slot means room in the ring, and the limits were checked, with one piece
            // kept back for a header. The slot owns the memory from before the device sees the
            // request until the device is done with it.
            unsafe {
                if is_datagram {
                    let pieces = iter::once(vacancy.header()).chain(pieces);
                    ring.stage(id, length + HEADER_LEN as u32, pieces);
                } else {
                    ring.stage(id, length, pieces);
                }
            }
            vacancy.fill_recv(SHARED || is_datagram, tag, sink.into_payload());
            // A doorbell that fails cannot hand memory back, so the receive completes as flushed.
            if self.raw.rules.submit(ring).is_err() {
                // SAFETY: that was the last post.
                unsafe { ring.flush_refused() };
            }
            if !SHARED {
                self.raw.rules.rescue(ring);
            }
        });
        Ok(())
    }

    #[inline]
    pub(super) fn has_room(&mut self) -> bool {
        self.slots.vacancy::<SHARED>().is_some()
    }

    #[inline]
    pub(super) fn replenish(
        &mut self,
        pool: &mut BufferPool,
        tag: u64,
    ) -> Result<usize, PostError> {
        let mut posted = 0;
        while self.has_room()
            && let Ok(buffer) = pool.take()
        {
            self.post(buffer, tag).map_err(|rejected| rejected.error)?;
            posted += 1;
        }
        Ok(posted)
    }
}

/// The methods of a type whose `receiver` field is a [`Receiver`].
macro_rules! receive_methods {
    () => {
        /// Posts memory for the next message. The completion carries `tag`.
        ///
        /// For a datagram the memory takes the payload alone, and the completion has the
        /// [sender](crate::Completion::sender).
        #[inline(always)]
        pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Rejected<S>> {
            self.receiver.post(sink, tag)
        }

        /// Posts buffers from `pool` until the queue is full or the pool is empty, and says how many.
        #[inline]
        pub fn replenish(&mut self, pool: &mut BufferPool, tag: u64) -> Result<usize, PostError> {
            self.receiver.replenish(pool, tag)
        }

        /// The receives whose completions have not been polled yet. It looks at every slot.
        pub fn outstanding(&self) -> usize {
            self.receiver.slots.table().outstanding()
        }
    };
}

pub(super) use receive_methods;

/// A queue pair's receive queue.
pub struct RecvQueue<T = Rc> {
    pub(super) receiver: Receiver<T, false>,
}

impl<T: Service> RecvQueue<T> {
    pub(super) fn new(raw: raw::RecvQueue, slots: Cursor) -> Self {
        let domain = raw.handle().pd().id();
        Self { receiver: Receiver::new(raw.0, domain, slots) }
    }

    /// Its queue pair.
    pub fn handle(&self) -> &QueuePairHandle {
        self.receiver.raw.queue_pair()
    }

    receive_methods!();
}

impl<T: Service> fmt::Debug for RecvQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvQueue").field(self.handle()).finish()
    }
}
