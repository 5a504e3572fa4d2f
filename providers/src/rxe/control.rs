//! rxe's control path: the shared uverbs objects, with the driver's rings mapped.
#![allow(unsafe_code)]

use super::{RecvQueue, SendQueue};
use crate::completions::CompletionRing;
use crate::contract::{
    self, Access, CqRequest, DeviceAttributes, Features, NewCompletionQueue, NewQueuePair,
    NewSharedRecvQueue, QpAttributes, QpRequest, QpState, QueueLimits, Result, SrqRequest,
};
use crate::queues::{AnyRecvRing, AnySendRing};
use crate::ring::Ring;
use crate::uverbs::{self, CommandFile};
use rdma_verbs_sys::rxe::{ABI_VERSION, CreateCqResp, CreateQpResp, CreateSrqResp, MmapInfo};
use std::sync::Arc;

/// Maps the ring that a create command on `file` has just announced.
fn map_ring(verb: &'static str, file: &CommandFile, place: MmapInfo) -> Result<Ring> {
    let mapping = file.map(verb, place.offset, place.size as usize)?;
    // SAFETY: this is a whole rxe ring, and the driver lets each one be mapped only once.
    unsafe { Ring::new(mapping) }
}

/// The rxe driver.
pub(crate) struct Rxe;

impl uverbs::Driver for Rxe {
    const ABI_VERSION: u64 = ABI_VERSION;
    const MAX_INLINE_DATA: u32 = 512;
    type ContextReply = ();
    type CompletionQueue = uverbs::CompletionQueue;
    type SharedRecvQueue = uverbs::SharedRecvQueue;

    fn features(_device: &DeviceAttributes) -> Features {
        Features::IMMEDIATE_DATA
            | Features::ATOMICS
            | Features::ENDPOINT_CONNECT
            | Features::ORDERED_COMPLETIONS
            | Features::RESET
            | Features::DRAIN
            | Features::FENCED_READS
            | Features::RNR_RETRY
            | Features::DEREGISTER_IS_BARRIER
            | Features::SHARED_RECV_QUEUES
    }

    fn adopt_pd(pd: uverbs::ProtectionDomain) -> Box<dyn contract::ProtectionDomain> {
        Box::new(ProtectionDomain(pd))
    }

    fn create_cq(file: &Arc<CommandFile>, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        let (control, CreateCqResp { mi }) = uverbs::CompletionQueue::new(file, request)?;
        let ring = map_ring("create_cq", file, mi)?;
        Ok(NewCompletionQueue {
            control: Box::new(control),
            capacity: ring.capacity(),
            // SAFETY: rxe queues a request's one entry as it takes the request off its ring, from
            // the task that writes its pieces.
            ring: unsafe { CompletionRing::filled_by_kernel(ring) },
        })
    }
}

struct ProtectionDomain(uverbs::ProtectionDomain);

impl contract::ProtectionDomain for ProtectionDomain {
    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        // SAFETY: the caller's contract is passed on, and rxe takes no driver data.
        let (region, ()) =
            unsafe { uverbs::MemoryRegion::new(&self.0, start, length, access, &()) }?;
        Ok(Box::new(region))
    }

    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair> {
        const VERB: &str = "create_qp";
        let (qp, CreateQpResp { rq_mi, sq_mi }) =
            uverbs::QueuePair::new::<Rxe, _>(&self.0, request)?;
        let map = |place| map_ring(VERB, self.0.file(), place);
        let send = SendQueue::new(map(sq_mi)?, qp.doorbell());
        let recv = request.srq.is_none().then(|| map(rq_mi).map(RecvQueue::new)).transpose()?;

        let accepted = qp.limits();
        Ok(NewQueuePair {
            number: qp.number(),
            // Depths come from the rings, as Linux 6.1 replies with them before they are rounded up.
            limits: QueueLimits {
                send_depth: send.depth(),
                recv_depth: recv.as_ref().map_or(0, RecvQueue::depth),
                send_pieces: accepted.send_pieces.min(send.max_pieces()),
                recv_pieces: accepted
                    .recv_pieces
                    .min(recv.as_ref().map_or(0, RecvQueue::max_pieces)),
                inline_bytes: accepted.inline_bytes.min(send.max_inline()),
            },
            control: Box::new(QueuePair(qp)),
            send: AnySendRing::Rxe(send),
            recv: recv.map(AnyRecvRing::Rxe),
        })
    }

    fn create_srq(&self, request: &SrqRequest) -> Result<NewSharedRecvQueue> {
        let (srq, CreateSrqResp { mi, .. }) = uverbs::SharedRecvQueue::new(&self.0, request)?;
        let queue = RecvQueue::new(map_ring("create_srq", srq.file(), mi)?);
        Ok(NewSharedRecvQueue {
            depth: queue.depth(),
            pieces: srq.pieces().min(queue.max_pieces()),
            control: Box::new(srq),
            ring: AnyRecvRing::Rxe(queue),
        })
    }
}

struct QueuePair(uverbs::QueuePair);

impl contract::QueuePair for QueuePair {
    fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.0.modify(attributes)?;
        if attributes.state == Some(QpState::RESET) {
            // On Linux 6.12 a reset with sends still queued leaves the driver's cursor behind the
            // ring's consumer, and the dropped slots go out after the next connect. A second
            // reset, of the ring that is now empty, brings the cursor level.
            self.0.modify(attributes)?;
        }
        Ok(())
    }

    fn query(&self) -> Result<QpAttributes> {
        self.0.query()
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        self.0.destroy()
    }
}
