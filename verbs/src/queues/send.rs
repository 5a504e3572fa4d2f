#![allow(unsafe_code)]

use super::measure::{leading, measure, whole};
use super::slots::Cursor;
use crate::contract::{SendHeader, SendRing};
use crate::domain::DomainId;
use crate::memory::{Postable, Role};
use crate::raw::{self, SendFlags, refuse_if};
use crate::{Features, Opcode, PostError, QueuePairHandle, Rejected, Request};
use rdma_verbs_providers::queues::AnySendRing;
use rdma_verbs_providers::with_ring;
use std::fmt;

/// The three commonest requests, for whatever has a `post` method.
macro_rules! post_shorthands {
    () => {
        /// Posts a [send](crate::Request::send).
        #[inline(always)]
        pub fn post_send<S: crate::Source>(
            &mut self,
            source: S,
            tag: u64,
        ) -> Result<(), Rejected<S::Returned>> {
            self.post(Request::send(source), tag)
        }

        /// Posts a [write](crate::Request::write).
        #[inline(always)]
        pub fn post_write<S: crate::Source>(
            &mut self,
            source: S,
            to: crate::RemoteRegion,
            tag: u64,
        ) -> Result<(), Rejected<S::Returned>> {
            self.post(Request::write(source, to), tag)
        }

        /// Posts a [read](crate::Request::read).
        #[inline(always)]
        pub fn post_read<S: crate::Sink>(
            &mut self,
            sink: S,
            from: crate::RemoteRegion,
            tag: u64,
        ) -> Result<(), Rejected<S>> {
            self.post(Request::read(sink, from), tag)
        }
    };
}

pub(super) use post_shorthands;

/// A queue pair's send queue.
pub struct SendQueue {
    // Before `raw`, whose handle may be the one that closes the queue pair.
    pub(super) slots: Cursor,
    pub(super) domain: DomainId,
    /// For segments before the last: they need signalling only where completions come out of order.
    pub(super) member_flags: SendFlags,
    pub(super) raw: raw::SendQueue,
}

impl SendQueue {
    pub(super) fn new(raw: raw::SendQueue, slots: Cursor) -> Self {
        let pd = raw.handle().pd();
        let ordered = pd.context().capabilities().features.contains(Features::ORDERED_COMPLETIONS);
        let member_flags = if ordered { SendFlags::empty() } else { SendFlags::SIGNALED };
        Self { slots, domain: pd.id(), member_flags, raw }
    }

    /// Its queue pair.
    pub fn handle(&self) -> &QueuePairHandle {
        self.raw.handle()
    }

    /// Posts a request. Its memory comes back in a completion that carries `tag`, or in the refusal.
    #[inline(always)]
    pub fn post<K, M: Postable>(
        &mut self,
        request: Request<K, M>,
        tag: u64,
    ) -> Result<(), Rejected<M::Returned>> {
        self.stage::<true, K, M>(request, tag)
    }

    post_shorthands!();

    /// Starts posting several requests with one doorbell. Each still has its own completion.
    #[inline(always)]
    pub fn batch(&mut self) -> SendBatch<'_> {
        SendBatch { queue: self, is_empty: true }
    }

    #[inline(always)]
    fn stage<const SUBMIT: bool, K, M: Postable>(
        &mut self,
        request: Request<K, M>,
        tag: u64,
    ) -> Result<(), Rejected<M::Returned>> {
        let Some(vacancy) = self.slots.vacancy() else {
            std::hint::cold_path();
            return Err(Rejected {
                error: self.raw.rules.full(),
                memory: request.memory.hand_back(),
            });
        };
        let flags = if M::INLINE { request.flags | SendFlags::INLINE } else { request.flags };
        let header = SendHeader { id: vacancy.id(), operation: request.operation, flags };
        let checked = extent(&request, self.domain)
            .and_then(|(pieces, length)| self.raw.rules.check(&header, pieces, length));
        let Request { memory, opcode, .. } = request;
        let length = match checked {
            Ok(length) => length,
            Err(error) => return Err(Rejected { error, memory: memory.hand_back() }),
        };
        let submitted = with_ring!(AnySendRing, &mut self.raw.ring, ring => {
            // SAFETY: a free slot means room in the ring, and the limits were checked. Inline bytes
            // are borrowed for this call. The slot owns any other memory from before the device
            // sees the request until the device is done with it.
            unsafe {
                match role(opcode) {
                    Role::Source => ring.stage(header, length, whole(&memory, Role::Source)),
                    Role::Sink => ring.stage(header, length, leading(&memory, length)),
                }
            }
            vacancy.fill_send(opcode, length, tag, memory.into_payload());
            if SUBMIT { self.raw.rules.submit(ring) } else { Ok(()) }
        });
        self.slots.note_submission(submitted);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn submit(&mut self) {
        let submitted =
            with_ring!(AnySendRing, &mut self.raw.ring, ring => self.raw.rules.submit(ring));
        self.slots.note_submission(submitted);
    }
}

#[inline(always)]
pub(super) fn role(opcode: Opcode) -> Role {
    if matches!(opcode, Opcode::SEND | Opcode::WRITE) { Role::Source } else { Role::Sink }
}

/// The pieces of a request, and the bytes that it moves.
#[inline(always)]
fn extent<K, M: Postable>(
    request: &Request<K, M>,
    domain: DomainId,
) -> Result<(usize, u64), PostError> {
    let (pieces, local) = measure(&request.memory, role(request.opcode), domain)?;
    let remote = request.remote_length;
    let needed = match request.opcode {
        Opcode::SEND | Opcode::WRITE => local,
        Opcode::READ => remote,
        _ => 8,
    };
    check_reach((needed, local), (needed, remote))?;
    Ok((pieces, needed))
}

/// Each argument is how far the request reaches on one side, and how far that side's memory does.
#[inline(always)]
pub(super) fn check_reach(local: (u64, u64), remote: (u64, u64)) -> Result<(), PostError> {
    refuse_if(local.0 > local.1, PostError::LocalTooShort { needed: local.0, available: local.1 })?;
    refuse_if(
        remote.0 > remote.1,
        PostError::RemoteTooShort { needed: remote.0, available: remote.1 },
    )
}

/// Requests that share one doorbell, which rings when the batch is dropped.
///
/// ```no_run
/// # use rdma_verbs::*;
/// # fn run(mut qp: QueuePair, messages: Vec<Buffer>) -> Result<()> {
/// let mut batch = qp.batch();
/// for message in messages {
///     batch.post_send(message, 0)?;
/// }
/// batch.submit();
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct SendBatch<'a> {
    queue: &'a mut SendQueue,
    is_empty: bool,
}

impl SendBatch<'_> {
    /// Adds a request, as [`SendQueue::post`] does. A refusal leaves the earlier ones in the batch.
    #[inline(always)]
    pub fn post<K, M: Postable>(
        &mut self,
        request: Request<K, M>,
        tag: u64,
    ) -> Result<(), Rejected<M::Returned>> {
        self.queue.stage::<false, K, M>(request, tag)?;
        self.is_empty = false;
        Ok(())
    }

    post_shorthands!();

    /// Rings the doorbell now.
    #[inline(always)]
    pub fn submit(self) {}
}

impl Drop for SendBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // A batch that was open during a fork is the parent's to submit.
        if !self.is_empty && !self.queue.raw.rules.is_inherited() {
            self.queue.submit();
        }
    }
}

impl fmt::Debug for SendQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
