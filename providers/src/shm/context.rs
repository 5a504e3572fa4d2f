//! The contract's context, protection domain and completion queue.
#![allow(unsafe_code)]

use super::channel::{Bell, Channel};
use super::control::QueuePair;
use super::cq::Cq;
use super::device::Identity;
use super::handle::AddressHandle;
use super::host::Host;
use super::layout::{Board, Shared};
use super::qp::{Blueprint, Qp};
use super::registration::Registration;
use super::srq::{PoolRing, SharedRecvQueue};
use super::window::Window;
use super::{Poller, RecvQueue, SendQueue, arena};
use crate::completions::{CompletionRing, Source};
use crate::contract::{
    self, Access, AddressVector, Capabilities, CqRequest, DeviceAttributes, DeviceEvent, Error,
    Gid, GidEntry, GidType, LinkLayer, Mapping, NewCompletionQueue, NewQueuePair,
    NewSharedRecvQueue, PortAttributes, QpRequest, Result, SrqRequest, WindowType, downcast,
};
use crate::queues::{AnyRecvRing, AnySendRing};
use crate::soft::{Faults, Object, Ticket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// The only partition, with full membership.
const DEFAULT_PKEY: u16 = 0xffff;

pub(super) struct Context {
    host: Arc<Host>,
    last_domain: AtomicU32,
}

impl Context {
    pub(super) fn open(identity: Identity) -> Result<Self> {
        let host = Host::new(identity).map_err(|cause| Error::os("open_device", cause))?;
        host.quota.allocate("open_device")?;
        Ok(Self { host: Arc::new(host), last_domain: AtomicU32::new(0) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.host.check_process("close_device").is_ok() {
            self.host.close();
        }
    }
}

impl contract::Context for Context {
    fn capabilities(&self) -> Capabilities {
        self.host.quota.limits.capabilities()
    }

    fn query_device(&self) -> Result<DeviceAttributes> {
        let guid = self.host.identity.guid("query_device", self.host.address.user)?;
        Ok(self.host.quota.limits.device_attributes(guid))
    }

    fn query_port(&self, _: u8) -> Result<PortAttributes> {
        self.host.check_process("query_port")?;
        let down = self.host.quota.faults.as_ref().is_some_and(Faults::is_port_down);
        // As InfiniBand, so that programs which know no GIDs connect by LID.
        let (link_layer, lid) = (LinkLayer::INFINIBAND, self.host.lid);
        Ok(PortAttributes { link_layer, lid, ..self.host.quota.limits.port_attributes(!down) })
    }

    fn query_gids(&self, _: u8) -> Result<Vec<GidEntry>> {
        Ok(vec![GidEntry {
            gid: self.host.gid,
            gid_type: GidType::INFINIBAND,
            index: 0,
            interface_index: None,
        }])
    }

    fn query_pkey(&self, _: u8, _: u16) -> Result<u16> {
        Ok(DEFAULT_PKEY)
    }

    fn check_reach(&self, verb: &'static str, peer: Gid) -> Result<()> {
        self.host.address.check_reach(verb, peer, self.host.identity.has_kernel_device)
    }

    fn alloc_pd(&self) -> Result<Box<dyn contract::ProtectionDomain>> {
        self.host.check_process("alloc_pd")?;
        let _ticket = self.host.quota.take("alloc_pd", Object::Domain)?;
        let id = self.last_domain.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        Ok(Box::new(ProtectionDomain { host: self.host.clone(), id, _ticket }))
    }

    fn create_channel(&self) -> Result<Box<dyn contract::CompletionChannel>> {
        self.host.check_process("create_comp_channel")?;
        self.host.quota.allocate("create_comp_channel")?;
        Ok(Box::new(Channel::new()?))
    }

    fn create_cq(&self, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        const VERB: &str = "create_cq";
        self.host.check_process(VERB)?;
        let _ticket = self.host.quota.take(VERB, Object::CompletionQueue)?;
        let channel =
            request.channel.map(|channel| downcast::<Channel>(VERB, channel)).transpose()?.cloned();
        let part = arena::allocate(size_of::<Board>()).map_err(|cause| Error::os(VERB, cause))?;
        let board = Shared::new(part.mapping).expect("the part was made for a board");
        let bell = Arc::new(Bell {
            board,
            channel: channel.as_ref().map(|channel| channel.eventfd.clone()),
        });

        let cq = Arc::new(Cq::new(bell, part.offset, self.host.fences));
        let ring = CompletionRing::filled_by(Source::Shm(Poller(cq.clone())), request.capacity)
            .map_err(|cause| Error::os(VERB, cause))?;
        channel.iter().for_each(|channel| channel.attach(cq.bell.clone(), request.token));
        Ok(NewCompletionQueue {
            ring,
            control: Box::new(CompletionQueue { host: self.host.clone(), cq, channel, _ticket }),
            capacity: request.capacity,
        })
    }

    fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.host.events.as_fd())
    }

    fn take_event(&self) -> Result<Option<DeviceEvent>> {
        self.host.check_process("get_async_event")?;
        self.host.attend_alerts();
        Ok(self.host.events.take())
    }
}

struct CompletionQueue {
    host: Arc<Host>,
    cq: Arc<Cq>,
    channel: Option<Channel>,
    _ticket: Ticket,
}

impl contract::CompletionQueue for CompletionQueue {
    fn arm(&self, solicited_only: bool) -> Result<()> {
        self.host.check_process("req_notify_cq")?;
        self.cq.arm(solicited_only);
        Ok(())
    }

    fn resize(&self, ring: &mut CompletionRing, capacity: u32) -> Result<u32> {
        self.host.check_process("resize_cq")?;
        self.cq.await_datagrams();
        ring.resize_private(capacity).map(|()| capacity)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if let (Some(channel), Ok(())) = (&self.channel, self.host.check_process("destroy_cq")) {
            channel.detach(&self.cq.bell);
        }
    }
}

pub(super) struct ProtectionDomain {
    host: Arc<Host>,
    pub(super) id: u32,
    _ticket: Ticket,
}

impl contract::ProtectionDomain for ProtectionDomain {
    fn allocate(&self, length: usize) -> Result<Mapping> {
        self.host.check_process("alloc_memory")?;
        self.host.quota.allocate("alloc_memory")?;
        arena::allocate(length)
            .map(|part| part.mapping)
            .map_err(|cause| Error::os("alloc_memory", cause))
    }

    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        Ok(Box::new(Registration::new(&self.host, self.id, start, length, access)?))
    }

    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair> {
        const VERB: &str = "create_qp";
        let (host, limits) = (&self.host, request.limits);
        host.check_process(VERB)?;
        let ticket = host.quota.take(VERB, Object::QueuePair)?;
        let cq = |cq| downcast::<CompletionQueue>(VERB, cq).map(|cq| &cq.cq);
        let cqs = [cq(request.send_cq)?, cq(request.recv_cq)?];
        let srq = request.srq.map(|srq| downcast::<SharedRecvQueue>(VERB, srq)).transpose()?;
        let (qp_type, token, srq) = (request.qp_type, request.token, srq.map(|srq| &srq.pool));
        let blueprint = Blueprint { qp_type, token, domain: self.id, cqs, srq, limits };
        let has_own_pool = qp_type == contract::QpType::UD && srq.is_none();
        let staged = if has_own_pool { limits.recv_depth as usize } else { 0 };
        let staged = crate::heap::with_capacity(staged).map_err(|cause| Error::os(VERB, cause))?;
        let made = host
            .agent
            .start(host)
            .and_then(|()| host.add_qp(|number| Qp::new(host, number, blueprint)));
        let qp = made.map_err(|cause| Error::os(VERB, cause))?;
        let recv = srq.is_none().then(|| match qp.recv.pool() {
            Some(pool) => PoolRing::boxed(pool.clone(), Some(qp.clone()), staged),
            None => AnyRecvRing::Shm(RecvQueue::new(qp.clone(), limits.recv_depth)),
        });
        Ok(NewQueuePair {
            number: qp.number,
            limits,
            send: AnySendRing::Shm(SendQueue::new(qp.clone(), limits)),
            recv,
            control: Box::new(QueuePair::new(qp, ticket)),
        })
    }

    fn create_srq(&self, request: &SrqRequest) -> Result<NewSharedRecvQueue> {
        SharedRecvQueue::create(&self.host, self.id, request)
    }

    fn create_ah(&self, path: &AddressVector) -> Result<Box<dyn contract::AddressHandle>> {
        Ok(Box::new(AddressHandle::new(&self.host, path)?))
    }

    fn alloc_window(&self, kind: WindowType) -> Result<Box<dyn contract::Window>> {
        Ok(Box::new(Window::new(&self.host, self.id, kind)?))
    }
}
