//! rxe's devices and protection domains: the shared uverbs objects, with the driver's rings mapped.
#![allow(unsafe_code)]

use super::qp;
use super::resizable::{CompletionQueue, SharedRecvQueue};
use crate::contract::{
    self, Access, AddressVector, CqRequest, DeviceAttributes, Features, LocalKey,
    NewCompletionQueue, NewQueuePair, NewSharedRecvQueue, QpRequest, RemoteKey, Result, SrqRequest,
    WindowType, downcast,
};
use crate::ring::Ring;
use crate::uverbs::{self, CommandFile, MemoryRegion};
use rdma_verbs_sys::rxe::{ABI_VERSION, CreateAhResp, MmapInfo};
use rdma_verbs_sys::uverbs::{device_cap, placement_cap};
use std::sync::Arc;

/// What rxe has on every kernel.
const ALWAYS: Features = Features::IMMEDIATE_DATA
    .union(Features::ATOMICS)
    .union(Features::ENDPOINT_CONNECT)
    .union(Features::ORDERED_COMPLETIONS)
    .union(Features::UNRELIABLE_CONNECTED)
    .union(Features::DATAGRAMS)
    .union(Features::MULTICAST)
    .union(Features::SHARED_RECV_QUEUES)
    .union(Features::CQ_RESIZE)
    .union(Features::DRAIN)
    .union(Features::RESET)
    .union(Features::FENCED_READS)
    .union(Features::RNR_RETRY)
    .union(Features::DEREGISTER_IS_BARRIER)
    .union(Features::PRIVATE_READ_SINKS);

/// What it has if the device's capability flags say so.
const FLAGGED: [(u64, Features); 5] = [
    (device_cap::SRQ_RESIZE, Features::SRQ_RESIZE),
    (device_cap::MEM_WINDOW_TYPE_2B, Features::MEMORY_WINDOWS),
    (
        device_cap::MEM_MGT_EXTENSIONS,
        Features::SEND_WITH_INVALIDATE.union(Features::INLINE_INVALIDATE),
    ),
    (placement_cap::FLUSH_GLOBAL, Features::FLUSH),
    (placement_cap::ATOMIC_WRITE, Features::ATOMIC_WRITE),
];

/// The features that the attributes alone tell.
pub(crate) fn announced_features(device: &DeviceAttributes) -> Features {
    let flagged = FLAGGED.into_iter().filter(|(flag, _)| device.device_cap_flags & flag != 0);
    flagged.fold(ALWAYS, |features, (_, feature)| features | feature)
}

/// Maps the ring that a command on `file` has just announced.
pub(super) fn map_ring(verb: &'static str, file: &CommandFile, place: MmapInfo) -> Result<Ring> {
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
    type CompletionQueue = CompletionQueue;
    type SharedRecvQueue = SharedRecvQueue;

    fn features(file: &CommandFile, device: &DeviceAttributes) -> Features {
        let mut features = announced_features(device);
        features.set(Features::REREGISTER, MemoryRegion::can_reregister(file));
        features
    }

    fn adopt_pd(pd: uverbs::ProtectionDomain) -> Box<dyn contract::ProtectionDomain> {
        Box::new(ProtectionDomain(pd))
    }

    fn create_cq(file: &Arc<CommandFile>, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        CompletionQueue::create(file, request)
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
        // SAFETY: the caller's contract is passed on, and rxe takes no driver data.
        let (region, ()) =
            unsafe { MemoryRegion::new(&self.0, start, length, address, access, &()) }?;
        Ok(Box::new(Registration(region)))
    }

    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair> {
        qp::create(&self.0, request)
    }

    fn create_srq(&self, request: &SrqRequest) -> Result<NewSharedRecvQueue> {
        SharedRecvQueue::create(&self.0, request)
    }

    fn create_ah(&self, path: &AddressVector) -> Result<Box<dyn contract::AddressHandle>> {
        let (handle, CreateAhResp { ah_num, .. }) = uverbs::AddressHandle::new(&self.0, path)?;
        Ok(Box::new(AddressHandle { _handle: handle, number: ah_num }))
    }

    fn alloc_window(&self, kind: WindowType) -> Result<Box<dyn contract::Window>> {
        Ok(Box::new(uverbs::Window::new(&self.0, kind)?))
    }
}

struct Registration(MemoryRegion);

impl contract::Registration for Registration {
    fn local_key(&self) -> LocalKey {
        self.0.local_key()
    }

    fn remote_key(&self) -> RemoteKey {
        self.0.remote_key()
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        Box::new(self.0).deregister()
    }

    unsafe fn reregister(
        &mut self,
        pd: &dyn contract::ProtectionDomain,
        access: Access,
    ) -> Result<()> {
        let ProtectionDomain(pd) = downcast("rereg_mr", pd)?;
        // SAFETY: the caller's contract is passed on.
        unsafe { self.0.change(pd, access) }
    }
}

struct AddressHandle {
    _handle: uverbs::AddressHandle,
    /// What the driver looks it up by, each time that it transmits.
    number: u32,
}

impl contract::AddressHandle for AddressHandle {
    fn id(&self) -> u64 {
        self.number.into()
    }
}
