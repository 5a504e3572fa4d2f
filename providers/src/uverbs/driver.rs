//! What sets one kernel driver apart, and the context that every driver gets from that.

use super::channel::CompletionChannel;
use super::context::Context;
use super::file::{CommandFile, DriverReply};
use super::{CompletionQueue, Device, ProtectionDomain, SharedRecvQueue};
use crate::contract::{
    self, Capabilities, CqRequest, DeviceAttributes, DeviceEvent, EventKind, Features, GidEntry,
    NewCompletionQueue, OpenOptions, PortAttributes, Result,
};
use rdma_verbs_sys::uverbs::AsyncEventDesc;
use std::any::Any;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// A kernel driver.
pub(crate) trait Driver: Send + Sync + 'static {
    /// The version of its layouts.
    const ABI_VERSION: u64;
    /// The most inline bytes that it takes, which no query reports.
    const MAX_INLINE_DATA: u32;
    /// Its part of the reply that opens a device.
    type ContextReply: DriverReply;
    /// The control end that [`create_cq`](Self::create_cq) makes.
    type CompletionQueue: AsRef<CompletionQueue> + Any;
    /// The control end that its protection domains make.
    type SharedRecvQueue: AsRef<SharedRecvQueue> + Any;

    /// What a device with these attributes can do.
    fn features(file: &CommandFile, device: &DeviceAttributes) -> Features;
    /// Sees each event as it is taken.
    fn note_event(_event: &DeviceEvent) {}
    /// Gives a new protection domain the driver's own verbs.
    fn adopt_pd(pd: ProtectionDomain) -> Box<dyn contract::ProtectionDomain>;
    /// Makes a completion queue, and maps its ring.
    fn create_cq(file: &Arc<CommandFile>, request: &CqRequest<'_>) -> Result<NewCompletionQueue>;
}

/// Opens a device that `D` serves.
pub(crate) fn open<D: Driver>(
    device: &Device,
    options: &OpenOptions,
) -> Result<Box<dyn contract::Context>> {
    let (context, attributes) = Context::open::<D::ContextReply>(device, D::ABI_VERSION, options)?;
    let features = D::features(context.file(), &attributes);
    let context = Arc::new(context);
    Ok(Box::new(Driven::<D> { context, attributes, features, driver: PhantomData }))
}

struct Driven<D> {
    context: Arc<Context>,
    attributes: DeviceAttributes,
    features: Features,
    driver: PhantomData<D>,
}

impl<D: Driver> contract::Context for Driven<D> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            features: self.features,
            max_inline_data: D::MAX_INLINE_DATA,
            completion_vectors: self.context.completion_vectors,
        }
    }

    fn query_device(&self) -> Result<DeviceAttributes> {
        Ok(self.attributes.clone())
    }

    fn query_port(&self, port: u8) -> Result<PortAttributes> {
        self.context.query_port(port)
    }

    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.context.query_gids(port)
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.context.query_gid(port, index)
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.context.query_pkey(port, index)
    }

    fn alloc_pd(&self) -> Result<Box<dyn contract::ProtectionDomain>> {
        ProtectionDomain::new(&self.context).map(D::adopt_pd)
    }

    fn create_channel(&self) -> Result<Box<dyn contract::CompletionChannel>> {
        Ok(Box::new(CompletionChannel::new(self.context.file())?))
    }

    fn create_cq(&self, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        D::create_cq(self.context.file(), request)
    }

    fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.context.file().check_process("event_fd")?;
        Ok(self.context.events.as_fd())
    }

    fn take_event(&self) -> Result<Option<DeviceEvent>> {
        let event: Option<AsyncEventDesc> = self.context.events.take("get_async_event")?;
        Ok(event
            .map(|event| DeviceEvent { kind: EventKind(event.event_type), element: event.element })
            .inspect(D::note_event))
    }
}
