//! siw's control path: the shared uverbs objects, with the driver's rings mapped.
#![allow(unsafe_code)]

use super::poller::{CqMemory, Poller};
use super::producer::Producer;
use super::sigpipe::{self, without_sigpipe};
use super::srq::{SharedRecvQueue, forget_limit};
use super::{RecvQueue, SendQueue};
use crate::completions::{CompletionRing, Source};
use crate::contract::{
    self, Access, CqRequest, DeviceAttributes, DeviceEvent, Error, EventKind, Features,
    NewCompletionQueue, NewQueuePair, NewSharedRecvQueue, QpAttributes, QpRequest, QpState,
    QueueLimits, Result, SrqRequest,
};
use crate::queues::{AnyRecvRing, AnySendRing};
use crate::uverbs::{self, CommandFile};
use rdma_verbs_sys::siw::{
    ABI_VERSION, AllocContextResp, CreateCqResp, CreateQpResp, CreateSrqResp, RegMr, RegMrResp,
    limit,
};
use std::sync::Arc;

pub(crate) const FEATURES: Features = Features::SHARED_RECV_QUEUES
    .union(Features::SEND_WITH_INVALIDATE)
    .union(Features::ERROR_IS_FINAL)
    .union(Features::PRIVATE_READ_SINKS);

/// The siw driver.
pub(crate) struct Siw;

impl uverbs::Driver for Siw {
    const ABI_VERSION: u64 = ABI_VERSION;
    const MAX_INLINE_DATA: u32 = limit::MAX_INLINE;
    type ContextReply = AllocContextResp;
    type CompletionQueue = CompletionQueue;
    type SharedRecvQueue = SharedRecvQueue;

    fn features(_file: &CommandFile, _device: &DeviceAttributes) -> Features {
        FEATURES
    }

    fn note_event(event: &DeviceEvent) {
        if event.kind == EventKind::SRQ_LIMIT_REACHED {
            forget_limit(event.element);
        }
    }

    fn adopt_pd(pd: uverbs::ProtectionDomain) -> Box<dyn contract::ProtectionDomain> {
        Box::new(ProtectionDomain(pd))
    }

    fn create_cq(file: &Arc<CommandFile>, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        const VERB: &str = "create_cq";
        let (queue, CreateCqResp { num_cqe, cq_key, .. }) =
            uverbs::CompletionQueue::new(file, request)?;
        let mapping = file.map(VERB, cq_key, CqMemory::length(num_cqe))?;
        // SAFETY: this is the whole ring that the driver has just announced.
        let memory = unsafe { CqMemory::new(mapping) };
        let source = Source::Siw(Poller::new(Arc::clone(&memory)));
        Ok(NewCompletionQueue {
            ring: CompletionRing::filled_by(source, num_cqe)
                .map_err(|cause| Error::os(VERB, cause))?,
            control: Box::new(CompletionQueue { memory, queue, file: Arc::clone(file) }),
            capacity: num_cqe,
        })
    }
}

pub(crate) struct CompletionQueue {
    memory: Arc<CqMemory>,
    queue: uverbs::CompletionQueue,
    file: Arc<CommandFile>,
}

impl AsRef<uverbs::CompletionQueue> for CompletionQueue {
    fn as_ref(&self) -> &uverbs::CompletionQueue {
        &self.queue
    }
}

impl contract::CompletionQueue for CompletionQueue {
    /// The driver takes no receive for solicited, so every completion must wake the program.
    fn arm(&self, _solicited_only: bool) -> Result<()> {
        self.file.check_process("req_notify_cq")?;
        self.memory.arm();
        Ok(())
    }
}

struct ProtectionDomain(uverbs::ProtectionDomain);

impl ProtectionDomain {
    /// Maps the work ring that a create command has just announced.
    fn map_ring<T>(&self, verb: &'static str, key: u64, entries: u32) -> Result<Producer<T>> {
        let mapping = self.0.file().map(verb, key, entries as usize * size_of::<T>())?;
        // SAFETY: the driver maps only a whole ring, and this is the one place that asks.
        Ok(unsafe { Producer::new(mapping) })
    }
}

impl contract::ProtectionDomain for ProtectionDomain {
    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        // SAFETY: the caller's contract is passed on.
        unsafe { self.register_at(start, length, start.addr() as u64, access) }
    }

    unsafe fn register_at(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        // SAFETY: the caller's contract is passed on, and the driver's data holds no address.
        let (region, RegMrResp { .. }) = unsafe {
            uverbs::MemoryRegion::new(&self.0, start, length, address, access, &RegMr::default())
        }?;
        Ok(Box::new(region))
    }

    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair> {
        const VERB: &str = "create_qp";
        sigpipe::take_over();
        // The driver makes no ring of no entries.
        let limits = QueueLimits {
            send_depth: request.limits.send_depth.max(1),
            recv_depth: if request.srq.is_some() { 0 } else { request.limits.recv_depth.max(1) },
            ..request.limits
        };
        let (qp, CreateQpResp { num_sqe, num_rqe, sq_key, rq_key, .. }) =
            uverbs::QueuePair::new::<Siw, _>(&self.0, &QpRequest { limits, ..*request })?;
        let send = SendQueue::new(self.map_ring(VERB, sq_key, num_sqe)?, qp.doorbell());
        let recv =
            request.srq.is_none().then(|| self.map_ring(VERB, rq_key, num_rqe)).transpose()?;
        Ok(NewQueuePair {
            number: qp.number(),
            limits: QueueLimits {
                send_depth: num_sqe,
                recv_depth: num_rqe,
                send_pieces: limit::MAX_SGE,
                recv_pieces: if recv.is_some() { limit::MAX_SGE } else { 0 },
                inline_bytes: limit::MAX_INLINE,
            },
            control: Box::new(QueuePair(qp)),
            send: AnySendRing::Siw(send),
            recv: recv.map(|ring| AnyRecvRing::Siw(RecvQueue::new(ring))),
        })
    }

    fn create_srq(&self, request: &SrqRequest) -> Result<NewSharedRecvQueue> {
        let (queue, CreateSrqResp { num_rqe, srq_key, .. }) =
            uverbs::SharedRecvQueue::new(&self.0, request)?;
        let ring = RecvQueue::new(self.map_ring("create_srq", srq_key, num_rqe)?);
        Ok(NewSharedRecvQueue {
            control: Box::new(SharedRecvQueue { queue, token: request.token }),
            depth: num_rqe,
            pieces: limit::MAX_SGE,
            ring: AnyRecvRing::Siw(ring),
        })
    }
}

/// Ending a connection, by either verb, may send the peer a last message.
struct QueuePair(uverbs::QueuePair);

impl contract::QueuePair for QueuePair {
    fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        match attributes.state {
            Some(QpState::INIT | QpState::RTR) => self.0.modify(attributes),
            _ => without_sigpipe(|| self.0.modify(attributes)),
        }
    }

    fn query(&self) -> Result<QpAttributes> {
        self.0.query().map(|reply| reported(&reply))
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        without_sigpipe(|| self.0.destroy())
    }
}

/// The few attributes that `siw_query_qp` fills in.
pub(crate) fn reported(reply: &QpAttributes) -> QpAttributes {
    QpAttributes {
        state: match reply.state {
            Some(QpState::RTS) => Some(QpState::RTS),
            // The first two stand for a connection that is closing, which takes no work again.
            Some(QpState::SQD | QpState::SQE | QpState::ERR) => Some(QpState::ERR),
            // Linux 6.1 always says RESET, and later ones say INIT until there is a connection.
            _ => None,
        },
        access: reply.access,
        path_mtu: reply.path_mtu,
        // The driver swaps these two.
        initiator_depth: reply.responder_depth,
        responder_depth: reply.initiator_depth,
        ..QpAttributes::default()
    }
}
