//! Completion queues and shared receive queues, whose rings the driver can replace.
//!
//! A resize moves the entries to the start of a new ring, and the driver forgets the old one.
#![allow(unsafe_code)]

use super::RecvQueue;
use super::control::map_ring;
use crate::completions::CompletionRing;
use crate::contract::{
    self, CqRequest, Error, ErrorKind, NewCompletionQueue, NewSharedRecvQueue, Result, SrqRequest,
};
use crate::queues::AnyRecvRing;
use crate::ring::Ring;
use crate::uverbs::{self, CommandFile};
use rdma_verbs_sys::rxe::{CreateCqResp, CreateSrqResp, MmapInfo, ResizeCqResp};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const OUT_OF_REACH: &str =
    "the resized ring could not be mapped; close this queue and make another";

/// Maps the ring that a resize has just announced.
fn map_successor(verb: &'static str, file: &CommandFile, place: MmapInfo) -> Result<Ring> {
    map_ring(verb, file, place).map_err(|error| error.context(OUT_OF_REACH))
}

/// The driver's one answer to a size that is too small for the queue's entries.
fn explain(error: Error, size: u32, cause: &str) -> Error {
    match error.errno() {
        libc::EINVAL => error.explain(ErrorKind::InvalidArgument, format!("{size} is {cause}")),
        _ => error,
    }
}

/// The flag is set once completions go to a ring that is not mapped. They must stay unseen, as the
/// safe level goes on to cancel their requests.
pub(crate) fn explain_srq_resize(error: Error, depth: u32) -> Error {
    explain(error, depth, "fewer than the receives that are posted, or below the limit")
}

pub(crate) struct CompletionQueue(uverbs::CompletionQueue, AtomicBool);

impl CompletionQueue {
    pub(super) fn create(
        file: &Arc<CommandFile>,
        request: &CqRequest<'_>,
    ) -> Result<NewCompletionQueue> {
        let (control, CreateCqResp { mi }) = uverbs::CompletionQueue::new(file, request)?;
        let ring = map_ring("create_cq", file, mi)?;
        Ok(NewCompletionQueue {
            control: Box::new(Self(control, AtomicBool::new(false))),
            capacity: ring.capacity(),
            ring: completions_in(ring),
        })
    }
}

fn completions_in(ring: Ring) -> CompletionRing {
    // SAFETY: rxe queues a request's one entry as it takes the request off its ring, from the task
    // that writes its pieces. A resize moves only the entries that were not consumed.
    unsafe { CompletionRing::filled_by_kernel(ring) }
}

impl AsRef<uverbs::CompletionQueue> for CompletionQueue {
    fn as_ref(&self) -> &uverbs::CompletionQueue {
        &self.0
    }
}

impl contract::CompletionQueue for CompletionQueue {
    fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.arm(solicited_only)
    }

    fn resize(&self, ring: &mut CompletionRing, capacity: u32) -> Result<u32> {
        if self.1.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::InvalidState, "resize_cq", OUT_OF_REACH));
        }
        let ResizeCqResp { mi } = (self.0.replace_ring(capacity)).map_err(|error| {
            explain(error, capacity, "fewer than the completions that are queued")
        })?;
        // These are in the new ring now. Were that not mapped, they would be seen twice.
        ring.refresh();
        while let Some(oldest) = ring.oldest() {
            oldest.take();
        }
        let successor = map_successor("resize_cq", self.0.file(), mi)
            .inspect_err(|_| self.1.store(true, Ordering::Relaxed))?;
        let capacity = successor.capacity();
        *ring = completions_in(successor);
        Ok(capacity)
    }
}

pub(crate) struct SharedRecvQueue(uverbs::SharedRecvQueue);

impl SharedRecvQueue {
    pub(super) fn create(
        pd: &uverbs::ProtectionDomain,
        request: &SrqRequest,
    ) -> Result<NewSharedRecvQueue> {
        let (srq, CreateSrqResp { mi, .. }) = uverbs::SharedRecvQueue::new(pd, request)?;
        let queue = RecvQueue::new(map_ring("create_srq", srq.file(), mi)?);
        Ok(NewSharedRecvQueue {
            depth: queue.depth(),
            pieces: srq.pieces().min(queue.max_pieces()),
            control: Box::new(Self(srq)),
            ring: AnyRecvRing::Rxe(queue),
        })
    }
}

impl AsRef<uverbs::SharedRecvQueue> for SharedRecvQueue {
    fn as_ref(&self) -> &uverbs::SharedRecvQueue {
        &self.0
    }
}

impl contract::SharedRecvQueue for SharedRecvQueue {
    fn set_limit(&self, limit: u32) -> Result<()> {
        self.0.set_limit(limit)
    }

    fn limit(&self) -> Result<u32> {
        self.0.limit()
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        Box::new(self.0).destroy()
    }

    fn resize(&self, ring: &mut AnyRecvRing, depth: u32) -> Result<u32> {
        let place = self.0.replace_ring(depth).map_err(|error| explain_srq_resize(error, depth))?;
        let queue = RecvQueue::new(map_successor("modify_srq", self.0.file(), place)?);
        let depth = queue.depth();
        *ring = AnyRecvRing::Rxe(queue);
        Ok(depth)
    }
}
