//! The contract's context.

use super::cq::{Channel, CompletionQueue};
use super::device::Device;
use super::domain::ProtectionDomain;
use super::port::{LIMITS, Port};
use super::protocol::Notify;
use super::protocol::wire::DEFAULT_PKEY;
use crate::contract::{
    self, Capabilities, CqRequest, DeviceAttributes, DeviceEvent, Error, GidEntry, GidType,
    LinkLayer, NewCompletionQueue, PortAttributes, Result,
};
use crate::soft::{Events, Subject};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// What every object of a context holds.
pub(super) struct Home {
    pub(super) device: Device,
    pub(super) port: Arc<Port>,
    pub(super) events: Arc<Events>,
}

impl Home {
    /// The port, unless this is a forked child.
    pub(super) fn enter(&self, verb: &'static str) -> Result<&Port> {
        self.port.process.check(verb).map(|()| &*self.port)
    }

    pub(super) fn notifier(&self, subject: Subject) -> Notify {
        let events = self.events.clone();
        Box::new(move |kind| events.raise(kind, subject))
    }
}

pub(super) struct Context(Arc<Home>);

impl Context {
    pub(super) fn open(device: Device) -> Result<Self> {
        const VERB: &str = "open_device";
        let events = Arc::new(Events::new().map_err(|cause| Error::os(VERB, cause))?);
        Ok(Self(Arc::new(Home { port: device.port(VERB)?, device, events })))
    }
}

impl contract::Context for Context {
    fn capabilities(&self) -> Capabilities {
        LIMITS.capabilities()
    }

    fn query_device(&self) -> Result<DeviceAttributes> {
        let mut attributes = LIMITS.device_attributes(self.0.device.info.guid);
        attributes.device_cap_flags &= !PORT_ACTIVE_EVENT;
        Ok(attributes)
    }

    fn query_port(&self, _: u8) -> Result<PortAttributes> {
        self.0.enter("query_port")?;
        Ok(PortAttributes {
            link_layer: LinkLayer::ETHERNET,
            active_mtu: self.0.device.mtu("query_port")?,
            ..LIMITS.port_attributes(self.0.device.interface.is_running("query_port")?)
        })
    }

    fn query_gids(&self, _: u8) -> Result<Vec<GidEntry>> {
        Ok(vec![GidEntry {
            gid: self.0.port.address().into(),
            gid_type: GidType::ROCE_V2,
            index: 0,
            interface_index: Some(self.0.device.interface.index),
        }])
    }

    fn query_pkey(&self, _: u8, _: u16) -> Result<u16> {
        Ok(DEFAULT_PKEY)
    }

    fn alloc_pd(&self) -> Result<Box<dyn contract::ProtectionDomain>> {
        Ok(Box::new(ProtectionDomain::new(&self.0)?))
    }

    fn create_channel(&self) -> Result<Box<dyn contract::CompletionChannel>> {
        Ok(Box::new(Channel::new(&self.0)?))
    }

    fn create_cq(&self, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        CompletionQueue::create(&self.0, request)
    }

    fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.0.events.as_fd())
    }

    fn take_event(&self) -> Result<Option<DeviceEvent>> {
        self.0.enter("get_async_event")?;
        Ok(self.0.events.take())
    }
}

/// The capability bit of an event that this device does not raise.
const PORT_ACTIVE_EVENT: u64 = 1 << 10;
