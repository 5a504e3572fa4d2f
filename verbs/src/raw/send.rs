#![allow(unsafe_code)]

use super::queue_pair::{Shortfall, post_batch};
use super::{
    BatchError, DatagramTarget, RemoteAddress, SendFlags, SendOperation, Sge, check_piece_count,
    refuse_if, total_length,
};
use crate::contract::{SendHeader, SendRing};
use crate::control::{Cause, Permit};
use crate::gate::{FORKED, Gate};
use crate::{Opcode, PostError, QueuePairHandle};
use rdma_verbs_providers::queues::AnySendRing;
use rdma_verbs_providers::with_ring;
use std::fmt;

/// A request for a send queue. The constructors make signalled requests.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_send_wr")]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    #[doc(alias = "wr_id")]
    pub id: u64,
    /// What to do.
    pub operation: SendOperation,
    /// How to do it.
    pub flags: SendFlags,
    /// The local memory. The list itself is not needed after the post.
    pub pieces: &'a [Sge],
}

impl<'a> SendRequest<'a> {
    /// Any operation.
    #[inline(always)]
    pub fn new(id: u64, operation: SendOperation, pieces: &'a [Sge]) -> Self {
        Self { id, operation, flags: SendFlags::SIGNALED, pieces }
    }

    /// A send.
    #[inline(always)]
    pub fn send(id: u64, pieces: &'a [Sge]) -> Self {
        Self::new(id, SendOperation::Send { imm: None }, pieces)
    }

    /// A datagram.
    #[inline(always)]
    pub fn send_to(id: u64, pieces: &'a [Sge], to: DatagramTarget) -> Self {
        Self::new(id, SendOperation::SendTo { to, imm: None }, pieces)
    }

    /// A write to the peer's memory.
    #[inline(always)]
    pub fn write(id: u64, pieces: &'a [Sge], to: RemoteAddress) -> Self {
        Self::new(id, SendOperation::Write { to, imm: None }, pieces)
    }

    /// A read from the peer's memory.
    #[inline(always)]
    pub fn read(id: u64, pieces: &'a [Sge], from: RemoteAddress) -> Self {
        Self::new(id, SendOperation::Read { from }, pieces)
    }

    /// Replaces the flags, [`SendFlags::SIGNALED`] included.
    #[inline(always)]
    #[must_use]
    pub fn with_flags(self, flags: SendFlags) -> Self {
        Self { flags, ..self }
    }
}

/// A queue pair's send queue.
pub struct SendQueue {
    pub(crate) ring: AnySendRing,
    pub(crate) rules: SendRules,
}

/// What a send queue checks, whichever provider's ring it has.
pub(crate) struct SendRules {
    gate: Gate,
    depth: u32,
    max_pieces: u32,
    max_read_pieces: u32,
    max_inline: u32,
    max_message: u32,
    handle: QueuePairHandle,
}

impl SendQueue {
    pub(super) fn new(ring: AnySendRing, handle: QueuePairHandle, max_message: u32) -> Self {
        let limits = handle.limits();
        Self {
            ring,
            rules: SendRules {
                gate: handle.gate(),
                depth: limits.send_depth,
                max_pieces: limits.send_pieces,
                max_read_pieces: limits
                    .send_pieces
                    .min(handle.pd().context().attributes().max_sge_rd),
                max_inline: limits.inline_bytes.min(max_message),
                max_message,
                handle,
            },
        }
    }

    /// Its queue pair.
    pub fn handle(&self) -> &QueuePairHandle {
        &self.rules.handle
    }

    /// Posts a request. One that is refused is never sent.
    ///
    /// # Safety
    ///
    /// - Inline pieces are readable during the call. Other pieces are the device's until the request
    ///   has completed, or the queue pair has closed: until then nothing frees or writes them, and
    ///   nothing reads those of a read or an atomic.
    /// - A later request's completion stands for an unsignalled one only on a device with
    ///   [ordered completions](crate::Features::ORDERED_COMPLETIONS). siw may send the bytes of an
    ///   unsignalled request long after that.
    /// - A datagram's address handle lives until the request has completed.
    /// - The window and the registration of a binding live during the call.
    /// - A key that is invalidated is that of a bound window. rxe does not survive any other.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub unsafe fn post(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        with_ring!(AnySendRing, &mut self.ring, ring => {
            let (header, length) = self.rules.check_raw(request)?;
            // SAFETY: the limits were just checked, and the caller vouches for the memory.
            let posted = match unsafe { ring.post_alone(header, request.pieces) } {
                Some(posted) => posted,
                None => {
                    // SAFETY: as above.
                    unsafe { self.rules.stage(ring, header, length, request.pieces) }?;
                    ring.submit()
                }
            };
            posted.map_err(|errno| self.rules.explain(ring, errno).error)
        })
    }

    /// Says whether [`post`](Self::post) would take a request now, if the queue had room.
    #[inline(always)]
    pub fn check(&self, request: SendRequest<'_>) -> Result<(), PostError> {
        self.rules.check_raw(request).map(drop)
    }

    /// Says whether `count` more requests fit, for a batch that must go whole or not at all. Through
    /// libibverbs a full queue shows only when a post is refused.
    #[inline]
    pub fn check_room(&mut self, count: usize) -> Result<(), PostError> {
        refuse_if(self.rules.is_inherited(), PostError::Forked)?;
        let fits = with_ring!(AnySendRing, &mut self.ring, ring => ring.has_room_for(count));
        refuse_if(!fits, self.rules.full())
    }

    /// Posts requests until one is refused, with one doorbell for them all.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub unsafe fn post_batch<'a>(
        &mut self,
        requests: impl IntoIterator<Item = SendRequest<'a>>,
    ) -> Result<(), BatchError> {
        with_ring!(AnySendRing, &mut self.ring, ring => post_batch(
            ring,
            requests,
            |ring, request| {
                let (header, length) = self.rules.check_raw(request)?;
                // SAFETY: the limits were just checked, and the caller vouches for the memory.
                unsafe { self.rules.stage(ring, header, length, request.pieces) }
            },
            |ring| ring.submit().map_err(|errno| self.rules.explain(ring, errno)),
        ))
    }
}

impl SendRules {
    #[inline(always)]
    fn check_raw(&self, request: SendRequest<'_>) -> Result<(SendHeader, u32), PostError> {
        let SendRequest { id, operation, flags, pieces } = request;
        let header = SendHeader { id, operation, flags };
        Ok((header, self.check(&header, pieces.len(), total_length(pieces))?))
    }

    /// # Safety
    ///
    /// The request has been checked, and the device may use its memory.
    #[inline(always)]
    unsafe fn stage(
        &self,
        ring: &mut impl SendRing,
        header: SendHeader,
        length: u32,
        pieces: &[Sge],
    ) -> Result<(), PostError> {
        refuse_if(!ring.has_room(), self.full())?;
        // SAFETY: the room was just checked, and the caller vouches for the rest.
        unsafe { ring.stage(header, length, pieces.iter().copied()) };
        Ok(())
    }

    /// Checks everything but the room, and returns the length. Drivers check almost none of this.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        header: &SendHeader,
        pieces: usize,
        length: u64,
    ) -> Result<u32, PostError> {
        Permit::of(header).check(&self.gate)?;
        let opcode = header.operation.opcode();
        if header.flags.contains(SendFlags::INLINE) {
            refuse_if(!matches!(opcode, Opcode::SEND | Opcode::WRITE), PostError::ReadOnlySink)?;
            let limit = self.max_inline;
            refuse_if(length > limit.into(), PostError::InlineTooLong { length, limit })?;
        } else {
            let is_read = opcode == Opcode::READ;
            check_piece_count(
                pieces,
                if is_read { self.max_read_pieces } else { self.max_pieces },
            )?;
            let limit = self.max_message;
            refuse_if(length > limit.into(), PostError::MessageTooLong { length, limit })?;
        }
        match opcode {
            Opcode::SEND | Opcode::WRITE | Opcode::READ => {}
            Opcode::FETCH_ADD | Opcode::COMPARE_SWAP => {
                refuse_if(pieces != 1 || length != 8, PostError::AtomicSink)?;
            }
            _ => refuse_if(pieces != 0, PostError::TakesNoMemory)?,
        }
        if let SendOperation::FetchAdd { word, .. }
        | SendOperation::CompareSwap { word, .. }
        | SendOperation::AtomicWrite { word, .. } = header.operation
        {
            refuse_if(word.address % 8 != 0, PostError::Misaligned { address: word.address })?;
        }
        Ok(length as u32)
    }

    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.gate.get() == FORKED
    }

    #[inline(always)]
    pub(crate) fn full(&self) -> PostError {
        PostError::QueueFull { depth: self.depth }
    }

    #[inline(always)]
    pub(crate) fn submit(&self, ring: &mut impl SendRing) -> Result<(), PostError> {
        ring.submit().map_err(|errno| self.doorbell_failed(errno))
    }

    #[inline(always)]
    fn doorbell_failed(&self, errno: i32) -> PostError {
        self.handle.fail_because(Cause::Doorbell { errno });
        PostError::Doorbell { errno }
    }

    #[inline(always)]
    fn explain(&self, ring: &mut impl SendRing, errno: i32) -> Shortfall {
        Shortfall::new(ring.withdraw_refused(), errno, self.full(), || self.doorbell_failed(errno))
    }

    /// Flushes a request that went in while its queue pair was failing, if the device would not.
    #[inline(always)]
    pub(crate) fn rescue(&self, ring: &impl SendRing) {
        if ring.strands_work() && Permit::Send.check(&self.gate).is_err() {
            self.handle.fail();
        }
    }
}

impl fmt::Debug for SendQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendQueue").field(self.handle()).finish()
    }
}
