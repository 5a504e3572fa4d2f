//! Many writes or reads as one operation.
#![allow(unsafe_code)]

use super::send::check_reach;
use crate::contract::{SendHeader, SendRing};
use crate::memory::{Role, Span};
use crate::raw::{RemoteAddress, SendFlags, SendOperation, Sge, refuse_if};
use crate::{Opcode, PostError, Region, Rejected, RemoteRegion, SendQueue, Shared};
use rdma_verbs_providers::queues::AnySendRing;
use rdma_verbs_providers::with_ring;
use std::iter;

/// One of the copies that [`SendQueue::post_write_segments`] makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it starts in the local memory.
    pub local_offset: usize,
    /// Where it starts in the remote range.
    pub remote_offset: u64,
    /// The number of bytes.
    pub length: u32,
}

impl SendQueue {
    /// Writes many segments of `source` as one operation, with one doorbell and one completion.
    ///
    /// Each segment takes a slot of the queue. It posts as many as fit, from the first, and returns
    /// that number; post the rest after a completion. If the operation fails, its error says how
    /// many were [confirmed](crate::CompletionError::confirmed).
    ///
    /// ```no_run
    /// # use rdma_verbs::*;
    /// # fn run(mut qp: QueuePair, mut cq: CompletionQueue, pages: Frozen, to: RemoteRegion, plan: &[Segment]) -> Result<()> {
    /// let mut rest = plan;
    /// while !rest.is_empty() {
    ///     rest = &rest[qp.send.post_write_segments(pages.clone(), to, rest, 0)?..];
    ///     cq.wait_one(None)?.result()?;
    /// }
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn post_write_segments<S: Shared>(
        &mut self,
        source: S,
        to: RemoteRegion,
        segments: &[Segment],
        tag: u64,
    ) -> Result<usize, Rejected<S>> {
        self.post_segments(source, to, segments, tag, Opcode::WRITE, |to| SendOperation::Write {
            to,
            imm: None,
        })
    }

    /// Reads many segments into `sink`, as [`post_write_segments`](Self::post_write_segments) writes them.
    #[inline]
    pub fn post_read_segments(
        &mut self,
        sink: Region,
        from: RemoteRegion,
        segments: &[Segment],
        tag: u64,
    ) -> Result<usize, Rejected<Region>> {
        self.post_segments(sink, from, segments, tag, Opcode::READ, |from| SendOperation::Read {
            from,
        })
    }

    #[inline(always)]
    fn post_segments<M: Shared>(
        &mut self,
        memory: M,
        remote: RemoteRegion,
        segments: &[Segment],
        tag: u64,
        opcode: Opcode,
        operation: impl Fn(RemoteAddress) -> SendOperation,
    ) -> Result<usize, Rejected<M>> {
        let local = memory.spans(Role::Source).next().expect("shared memory is one span");
        let accepted = &segments[..self.slots.vacancies(segments.len())];
        if accepted.is_empty() {
            let error =
                if segments.is_empty() { PostError::NoSegments } else { self.raw.rules.full() };
            return Err(Rejected { error, memory });
        }
        if let Err(error) = self.check_segments(local, remote, accepted, operation(remote.start()))
        {
            return Err(Rejected { error, memory });
        }
        let stretch = |segment: &Segment| {
            let target = RemoteAddress {
                address: remote.start().address + segment.remote_offset,
                ..remote.start()
            };
            let address = local.address + segment.local_offset as u64;
            (operation(target), iter::once(Sge { address, length: segment.length, key: local.key }))
        };
        with_ring!(AnySendRing, &mut self.raw.ring, ring => {
            for (index, segment) in accepted.iter().enumerate() {
                let vacancy = self.slots.vacancy().expect("the slots were counted");
                let is_last = index + 1 == accepted.len();
                let flags = if is_last { SendFlags::SIGNALED } else { self.member_flags };
                let (operation, piece) = stretch(segment);
                // SAFETY: each segment has a free slot, and lies within the memory and the limits.
                // The last slot owns the memory, from before the doorbell until all are done.
                unsafe { ring.stage(SendHeader { id: vacancy.id(), operation, flags }, segment.length, piece) };
                if is_last {
                    vacancy.fill_last(opcode, segment.length, tag, memory.into_payload());
                    break;
                }
                vacancy.fill_member(opcode, segment.length);
            }
        });
        self.submit();
        Ok(accepted.len())
    }

    #[inline(always)]
    fn check_segments(
        &self,
        local: Span,
        remote: RemoteRegion,
        segments: &[Segment],
        operation: SendOperation,
    ) -> Result<(), PostError> {
        refuse_if(local.domain != self.domain, PostError::ForeignMemory)?;
        let mut longest = 0;
        for segment in segments {
            let length = u64::from(segment.length);
            let local_end = (segment.local_offset as u64).saturating_add(length);
            let remote_end = segment.remote_offset.saturating_add(length);
            check_reach((local_end, local.length as u64), (remote_end, remote.len()))?;
            longest = longest.max(length);
        }
        self.raw
            .rules
            .check(&SendHeader { id: 0, operation, flags: SendFlags::empty() }, 1, longest)
            .map(drop)
    }
}
