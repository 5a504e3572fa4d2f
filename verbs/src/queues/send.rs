#![allow(unsafe_code)]

use super::measure::{leading, measure, whole};
use super::service::{Rc, Service};
use super::slots::Cursor;
use crate::contract::{SendHeader, SendRing};
use crate::domain::DomainId;
use crate::memory::{Postable, Role, Span};
use crate::raw::{self, SendFlags, refuse_if};
use crate::{Features, Opcode, PostError, QueuePairHandle, Rejected, Request, kind};
use rdma_verbs_providers::queues::AnySendRing;
use rdma_verbs_providers::with_ring;
use std::fmt;
use std::marker::PhantomData;

/// The commonest requests, for whatever has a `post` method and a service `T`.
macro_rules! post_shorthands {
    () => {
        /// Posts a [send](crate::Request::send).
        #[inline(always)]
        pub fn post_send<S: crate::Source>(
            &mut self,
            source: S,
            tag: u64,
        ) -> Result<(), Rejected<S::Returned>>
        where
            kind::Send: kind::CarriedBy<T>,
        {
            self.post(Request::send(source), tag)
        }

        /// Posts a [datagram](crate::Request::to).
        #[inline(always)]
        pub fn post_send_to<'d, S: crate::Source>(
            &mut self,
            source: S,
            destination: &'d crate::Destination,
            tag: u64,
        ) -> Result<(), Rejected<S::Returned>>
        where
            kind::Datagram<'d>: kind::CarriedBy<T>,
        {
            self.post(Request::send(source).to(destination), tag)
        }

        /// Posts a [write](crate::Request::write).
        #[inline(always)]
        pub fn post_write<S: crate::Source>(
            &mut self,
            source: S,
            to: crate::RemoteRegion,
            tag: u64,
        ) -> Result<(), Rejected<S::Returned>>
        where
            kind::Write: kind::CarriedBy<T>,
        {
            self.post(Request::write(source, to), tag)
        }

        /// Posts a [read](crate::Request::read).
        #[inline(always)]
        pub fn post_read<S: crate::Sink>(
            &mut self,
            sink: S,
            from: crate::RemoteRegion,
            tag: u64,
        ) -> Result<(), Rejected<S>>
        where
            kind::Reliable: kind::CarriedBy<T>,
        {
            self.post(Request::read(sink, from), tag)
        }
    };
}

pub(super) use post_shorthands;

/// A queue pair's send queue.
pub struct SendQueue<T = Rc> {
    // Before `raw`, whose handle may be the one that closes the queue pair.
    pub(super) slots: Cursor,
    pub(super) domain: DomainId,
    /// For segments before the last: they need signalling only where completions come out of order.
    pub(super) member_flags: SendFlags,
    pub(super) read_sinks: ReadSinks,
    pub(super) raw: raw::SendQueue,
    service: PhantomData<T>,
}

impl<T: Service> SendQueue<T> {
    pub(super) fn new(raw: raw::SendQueue, slots: Cursor) -> Self {
        let pd = raw.handle().pd();
        let ordered = pd.context().has(Features::ORDERED_COMPLETIONS);
        let member_flags = if ordered { SendFlags::empty() } else { SendFlags::SIGNALED };
        let read_sinks =
            ReadSinks { may_be_private: pd.context().has(Features::PRIVATE_READ_SINKS) };
        Self { slots, domain: pd.id(), member_flags, read_sinks, raw, service: PhantomData }
    }

    /// Its queue pair.
    pub fn handle(&self) -> &QueuePairHandle {
        self.raw.handle()
    }

    /// Posts a request. Its memory comes back in a completion that carries `tag`, or in the refusal.
    #[inline(always)]
    pub fn post<K: kind::CarriedBy<T>, M: Postable>(
        &mut self,
        request: Request<K, M>,
        tag: u64,
    ) -> Result<(), Rejected<M::Returned>> {
        self.stage::<true, K, M>(request, tag)
    }

    post_shorthands!();

    /// Starts posting several requests with one doorbell. Each still has its own completion.
    #[inline(always)]
    pub fn batch(&mut self) -> SendBatch<'_, T> {
        SendBatch { queue: self, is_empty: true }
    }

    /// The operations whose completions have not been polled yet. It looks at every slot.
    pub fn outstanding(&self) -> usize {
        self.slots.table().outstanding()
    }

    #[inline(always)]
    fn stage<const SUBMIT: bool, K: kind::CarriedBy<T>, M: Postable>(
        &mut self,
        request: Request<K, M>,
        tag: u64,
    ) -> Result<(), Rejected<M::Returned>> {
        let Some(vacancy) = self.slots.vacancy::<false>() else {
            std::hint::cold_path();
            return Err(Rejected {
                error: self.raw.rules.full(),
                memory: request.memory.hand_back(),
            });
        };
        let flags = if M::INLINE { request.flags | SendFlags::INLINE } else { request.flags };
        let header = SendHeader { id: vacancy.id(), operation: request.operation, flags };
        let checked = self
            .read_sinks
            .check(request.opcode(), request.memory.spans(Role::Sink))
            .and_then(|()| extent(&request, self.domain))
            .and_then(|(pieces, length)| self.raw.rules.check(&header, pieces, length));
        let opcode = request.opcode();
        let Request { memory, kind, .. } = request;
        let length = match checked {
            Ok(length) => length,
            Err(error) => return Err(Rejected { error, memory: memory.hand_back() }),
        };
        if let Some(destination) = kind.destination() {
            vacancy.keep(destination.address_handle());
        }
        with_ring!(AnySendRing, &mut self.raw.ring, ring => {
            // SAFETY: a free slot means room in the ring, and the limits were checked. Inline bytes
            // are borrowed for this call. The slot owns any other memory from before the device
            // sees the request until the device is done with it.
            unsafe {
                match Role::in_request(opcode) {
                    Role::Source => ring.stage(header, length, whole(&memory, Role::Source)),
                    Role::Sink => ring.stage(header, length, leading(&memory, length)),
                }
            }
            vacancy.fill_send(opcode, length, tag, memory.into_payload());
            if SUBMIT {
                ring_doorbell(&self.raw.rules, ring);
            }
        });
        Ok(())
    }

    #[inline(always)]
    pub(super) fn submit(&mut self) {
        with_ring!(AnySendRing, &mut self.raw.ring, ring => ring_doorbell(&self.raw.rules, ring));
    }
}

#[inline(always)]
fn ring_doorbell(rules: &raw::SendRules, ring: &mut impl SendRing) {
    // A doorbell that fails cannot hand memory back, so its requests complete as flushed instead.
    if rules.submit(ring).is_err() {
        // SAFETY: that was the last post.
        unsafe { ring.flush_refused() };
    }
    rules.rescue(ring);
}

/// An iWARP adapter places a read's answer as it would a peer's write.
pub(super) struct ReadSinks {
    may_be_private: bool,
}

impl ReadSinks {
    #[inline(always)]
    pub(super) fn check(
        &self,
        opcode: Opcode,
        mut sink: impl Iterator<Item = Span>,
    ) -> Result<(), PostError> {
        let needs_rights = opcode == Opcode::READ && !self.may_be_private;
        refuse_if(
            needs_rights && !sink.all(|span| span.peers_may_write),
            PostError::PrivateReadSink,
        )
    }
}

/// The pieces of a request, and the bytes that it moves.
#[inline(always)]
fn extent<K: kind::sealed::Sealed, M: Postable>(
    request: &Request<K, M>,
    domain: DomainId,
) -> Result<(usize, u64), PostError> {
    let (opcode, remote) = (request.opcode(), request.remote_length);
    let (pieces, local) = measure(&request.memory, Role::in_request(opcode), domain)?;
    if let Some(destination) = request.kind.destination() {
        refuse_if(destination.address_handle().pd().id() != domain, PostError::ForeignDestination)?;
    }
    let (moved, reach) = match opcode {
        Opcode::READ => (remote, remote),
        Opcode::FETCH_ADD | Opcode::COMPARE_SWAP => (8, 8),
        Opcode::ATOMIC_WRITE => (0, 8),
        _ => (local, local),
    };
    check_reach((moved, local), (reach, remote))?;
    Ok((pieces, moved))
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
pub struct SendBatch<'a, T: Service = Rc> {
    queue: &'a mut SendQueue<T>,
    is_empty: bool,
}

impl<T: Service> SendBatch<'_, T> {
    /// Adds a request, as [`SendQueue::post`] does. A refusal leaves the earlier ones in the batch.
    #[inline(always)]
    pub fn post<K: kind::CarriedBy<T>, M: Postable>(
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

impl<T: Service> Drop for SendBatch<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // A batch that was open during a fork is the parent's to submit.
        if !self.is_empty && !self.queue.raw.rules.is_inherited() {
            self.queue.submit();
        }
    }
}

impl<T> fmt::Debug for SendQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
