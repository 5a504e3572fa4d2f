//! rxe's control path: the shared uverbs objects, with the driver's rings mapped.
#![allow(unsafe_code)]

use super::{RecvQueue, SendQueue};
use crate::completions::CompletionRing;
use crate::contract::{
    self, Access, Capabilities, CqRequest, DeviceAttributes, Features, GidEntry,
    NewCompletionQueue, NewQueuePair, OpenOptions, PortAttributes, QpAttributes, QpRequest,
    QpState, QueueLimits, Result, downcast,
};
use crate::queues::{AnyRecvRing, AnySendRing};
use crate::ring::Ring;
use crate::uverbs::{self, CommandFile};
use rdma_verbs_sys::rxe::{ABI_VERSION, CreateCqResp, CreateQpResp, MmapInfo};

/// The driver's `RXE_MAX_INLINE_DATA`, which no query reports.
const MAX_INLINE_DATA: u32 = 512;

/// Opens a device that the rxe driver serves.
pub(crate) fn open(
    device: &uverbs::Device,
    options: &OpenOptions,
) -> Result<Box<dyn contract::Context>> {
    let (context, ()) = uverbs::Context::open(device, ABI_VERSION, options)?;
    Ok(Box::new(Context(context)))
}

/// Maps the ring that a create command on `file` has just announced.
fn map_ring(verb: &'static str, file: &CommandFile, place: MmapInfo) -> Result<Ring> {
    let mapping = file.map(verb, place.offset, place.size as usize)?;
    // SAFETY: this is a whole rxe ring, and the driver lets each one be mapped only once.
    unsafe { Ring::new(mapping) }
}

struct Context(uverbs::Context);

impl contract::Context for Context {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            features: Features::IMMEDIATE_DATA
                | Features::ATOMICS
                | Features::ENDPOINT_CONNECT
                | Features::ORDERED_COMPLETIONS
                | Features::RESET
                | Features::DRAIN
                | Features::FENCED_READS
                | Features::RNR_RETRY
                | Features::DEREGISTER_IS_BARRIER,
            max_inline_data: MAX_INLINE_DATA,
            completion_vectors: self.0.completion_vectors(),
        }
    }

    fn query_device(&self) -> Result<DeviceAttributes> {
        self.0.query_device()
    }

    fn query_port(&self, port: u8) -> Result<PortAttributes> {
        self.0.query_port(port)
    }

    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.0.query_gids(port)
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.0.query_pkey(port, index)
    }

    fn alloc_pd(&self) -> Result<Box<dyn contract::ProtectionDomain>> {
        Ok(Box::new(ProtectionDomain(uverbs::ProtectionDomain::new(self.0.file())?)))
    }

    fn create_channel(&self) -> Result<Box<dyn contract::CompletionChannel>> {
        Ok(Box::new(uverbs::CompletionChannel::new(self.0.file())?))
    }

    fn create_cq(&self, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        let (control, CreateCqResp { mi }) = uverbs::CompletionQueue::new(self.0.file(), request)?;
        let ring = map_ring("create_cq", self.0.file(), mi)?;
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
        let send_cq = downcast(VERB, request.send_cq)?;
        let recv_cq = downcast(VERB, request.recv_cq)?;
        let (qp, CreateQpResp { rq_mi, sq_mi }) =
            uverbs::QueuePair::new(&self.0, send_cq, recv_cq, request.limits)?;
        let send_ring = map_ring(VERB, self.0.file(), sq_mi)?;
        let recv_ring = map_ring(VERB, self.0.file(), rq_mi)?;

        // Depths come from the rings, as Linux 6.1 replies with them before they are rounded up.
        let (send_depth, recv_depth) = (send_ring.capacity(), recv_ring.capacity());
        let send = SendQueue::new(send_ring, qp.doorbell());
        let recv = RecvQueue::new(recv_ring);
        let accepted = qp.limits();
        Ok(NewQueuePair {
            number: qp.number(),
            limits: QueueLimits {
                send_depth,
                recv_depth,
                send_pieces: accepted.send_pieces.min(send.max_pieces()),
                recv_pieces: accepted.recv_pieces.min(recv.max_pieces()),
                inline_bytes: accepted.inline_bytes.min(send.max_inline()),
            },
            control: Box::new(QueuePair(qp)),
            send: AnySendRing::Rxe(send),
            recv: Some(AnyRecvRing::Rxe(recv)),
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
