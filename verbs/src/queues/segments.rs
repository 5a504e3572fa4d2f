//! Many writes or reads as one operation.
#![allow(unsafe_code)]

use super::send::check_reach;
use super::service::Service;
use crate::contract::{SendHeader, SendRing};
use crate::memory::{Role, Span};
use crate::raw::{LocalKey, RemoteAddress, SendFlags, SendOperation, Sge, refuse_if};
use crate::{PostError, Rejected, RemoteRegion, SendQueue, Shared, Sink, kind};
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

const NOTICE: SendHeader = SendHeader {
    id: 0,
    operation: SendOperation::Send { imm: None },
    flags: SendFlags::SIGNALED.union(SendFlags::INLINE).union(SendFlags::SOLICITED),
};

#[inline(always)]
fn write(to: RemoteAddress) -> SendOperation {
    SendOperation::Write { to, imm: None }
}

impl<T: Service> SendQueue<T>
where
    kind::Write: kind::CarriedBy<T>,
{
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
        self.post_segments(source, to, segments, None, tag, write)
    }

    /// Like [`post_write_segments`](Self::post_write_segments), and then tells the peer.
    ///
    /// The call that posts the last segment also sends `notice`, inline and as part of the same
    /// operation. When the peer receives it, every segment has landed. It takes one more slot, and
    /// a receive of the peer's.
    #[inline]
    pub fn post_write_segments_and_notify<S: Shared>(
        &mut self,
        source: S,
        to: RemoteRegion,
        segments: &[Segment],
        notice: &[u8],
        tag: u64,
    ) -> Result<usize, Rejected<S>>
    where
        kind::Reliable: kind::CarriedBy<T>,
    {
        self.post_segments(source, to, segments, Some(notice), tag, write)
    }

    /// Reads many segments into `sink`, as [`post_write_segments`](Self::post_write_segments) writes them.
    #[inline]
    pub fn post_read_segments<S: Shared + Sink>(
        &mut self,
        sink: S,
        from: RemoteRegion,
        segments: &[Segment],
        tag: u64,
    ) -> Result<usize, Rejected<S>>
    where
        kind::Reliable: kind::CarriedBy<T>,
    {
        self.post_segments(sink, from, segments, None, tag, |from| SendOperation::Read { from })
    }

    #[inline(always)]
    fn post_segments<M: Shared>(
        &mut self,
        memory: M,
        remote: RemoteRegion,
        segments: &[Segment],
        notice: Option<&[u8]>,
        tag: u64,
        operation: impl Fn(RemoteAddress) -> SendOperation,
    ) -> Result<usize, Rejected<M>> {
        let local = memory.spans(Role::Source).next().expect("shared memory is one span");
        let checked = self.share_out(segments, notice).and_then(|(accepted, notice)| {
            self.check_segments(local, remote, accepted, operation(remote.start()))?;
            Ok((accepted, notice))
        });
        let (accepted, notice) = match checked {
            Ok(share) => share,
            Err(error) => return Err(Rejected { error, memory }),
        };
        if !self.member_flags.is_empty() {
            // Here the last segment can fail, and free them all, before the others are flushed.
            self.slots.table().expect_late_completions();
        }
        let opcode = operation(remote.start()).opcode();
        let stretch = |segment: &Segment| {
            let target = RemoteAddress {
                address: remote.start().address + segment.remote_offset,
                ..remote.start()
            };
            let address = local.address + segment.local_offset as u64;
            (operation(target), Sge { address, length: segment.length, key: local.key })
        };
        let members = &accepted[..accepted.len() - usize::from(notice.is_none())];
        with_ring!(AnySendRing, &mut self.raw.ring, ring => {
            for segment in members {
                let vacancy = self.slots.vacancy::<false>().expect("the slots were counted");
                let (operation, piece) = stretch(segment);
                let header = SendHeader { id: vacancy.id(), operation, flags: self.member_flags };
                // SAFETY: each segment has a free slot, and lies within the memory and the limits.
                // The last slot owns the memory, from before the doorbell until all are done.
                unsafe { ring.stage(header, piece.length, iter::once(piece)) };
                vacancy.fill_member(opcode, piece.length);
            }
            let vacancy = self.slots.vacancy::<false>().expect("the slots were counted");
            let id = vacancy.id();
            let length = if let Some(notice) = notice {
                let piece = Sge::new(notice.as_ptr(), notice.len() as u32, LocalKey(0));
                // SAFETY: it has a free slot, keeps to the inline limit, and is borrowed for this call.
                unsafe { ring.stage(SendHeader { id, ..NOTICE }, piece.length, iter::once(piece)) };
                0
            } else {
                let (operation, piece) = stretch(&accepted[members.len()]);
                let header = SendHeader { id, operation, flags: SendFlags::SIGNALED };
                // SAFETY: as for the members.
                unsafe { ring.stage(header, piece.length, iter::once(piece)) };
                piece.length
            };
            vacancy.fill_last(opcode, length, tag, memory.into_payload());
        });
        self.submit();
        Ok(accepted.len())
    }

    /// What fits now. The last segment waits for room for the notice, so that a caller who posts
    /// until no segment is left has posted the notice too.
    #[inline(always)]
    fn share_out<'a>(
        &self,
        segments: &'a [Segment],
        notice: Option<&'a [u8]>,
    ) -> Result<(&'a [Segment], Option<&'a [u8]>), PostError> {
        refuse_if(segments.is_empty(), PostError::NoSegments)?;
        if let Some(notice) = notice {
            self.raw.rules.check(&NOTICE, 1, notice.len() as u64)?;
            refuse_if(self.handle().limits().send_depth < 2, PostError::NoRoomForNotice)?;
        }
        let wanted = segments.len() + usize::from(notice.is_some());
        let free = self.slots.vacancies(wanted);
        if free == wanted {
            return Ok((segments, notice));
        }
        let accepted = &segments[..free.min(segments.len() - 1)];
        refuse_if(accepted.is_empty(), self.raw.rules.full())?;
        Ok((accepted, None))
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
        self.read_sinks.check(operation.opcode(), iter::once(local))?;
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
