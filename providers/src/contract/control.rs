//! The control path. Dropping an object destroys it, except in a forked child.
#![allow(unsafe_code)]

use super::{
    Access, Capabilities, DeviceAttributes, DeviceInfo, Error, ErrorKind, Gid, GidEntry, LocalKey,
    Mapping, OpenOptions, PortAttributes, QpAttributes, QueueLimits, RemoteKey, Result,
};
use crate::completions::CompletionRing;
use crate::queues::{AnyRecvRing, AnySendRing};
use std::any::Any;
use std::os::fd::AsFd;

/// A device that can be opened.
pub trait Device: Send + Sync {
    /// Its name and kind.
    fn info(&self) -> &DeviceInfo;
    /// Whether any port is active. It needs no permission to open the device.
    fn is_active(&self) -> bool;
    /// Opens it, or says why not.
    fn open(&self, options: &OpenOptions) -> Result<Box<dyn Context>>;
}

/// An open device.
pub trait Context: Send + Sync {
    /// What it can do.
    fn capabilities(&self) -> Capabilities;
    /// Its identity and limits.
    fn query_device(&self) -> Result<DeviceAttributes>;
    /// A port's state and limits.
    fn query_port(&self, port: u8) -> Result<PortAttributes>;
    /// The live slots of a port's GID table, in order.
    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>>;
    /// A partition key, in host order.
    fn query_pkey(&self, port: u8, index: u16) -> Result<u16>;
    /// Refuses a peer's GID that this device can never reach, and says why.
    fn check_reach(&self, _verb: &'static str, _peer: Gid) -> Result<()> {
        Ok(())
    }
    /// Makes a protection domain.
    fn alloc_pd(&self) -> Result<Box<dyn ProtectionDomain>>;
    /// Makes a completion channel.
    fn create_channel(&self) -> Result<Box<dyn CompletionChannel>>;
    /// Makes a completion queue.
    fn create_cq(&self, request: &CqRequest<'_>) -> Result<NewCompletionQueue>;
}

/// A protection domain.
pub trait ProtectionDomain: Send + Sync {
    /// Maps zeroed memory of the kind that this device moves fastest.
    fn allocate(&self, length: usize) -> Result<Mapping> {
        Mapping::anonymous(length).map_err(|cause| Error::os("alloc_memory", cause))
    }

    /// Registers memory, which work requests then address by its own addresses.
    ///
    /// # Safety
    ///
    /// Until it is deregistered, the device and its peers may use the memory as `access` allows.
    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>>;

    /// Makes a reliable connected queue pair, in the RESET state.
    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair>;
}

/// Registered memory.
pub trait Registration: Send + Sync {
    /// The key for local requests.
    fn local_key(&self) -> LocalKey;
    /// The key for peers.
    fn remote_key(&self) -> RemoteKey;
    /// Ends the registration. Success means that no peer reads or writes the memory any more.
    fn deregister(self: Box<Self>) -> Result<()>;
}

/// Where armed completion queues announce work. Its descriptor is readable while an event waits.
pub trait CompletionChannel: Any + AsFd + Send + Sync {
    /// Takes one event without blocking, and gives the token of its queue.
    fn take_event(&self) -> Result<Option<u64>>;
}

/// The control end of a completion queue.
pub trait CompletionQueue: Any + Send + Sync {
    /// Asks for one event on the channel at the next completion, or the next solicited one.
    fn arm(&self, solicited_only: bool) -> Result<()>;
}

/// The control end of a queue pair.
pub trait QueuePair: Send + Sync {
    /// Sets the attributes that are `Some`.
    fn modify(&self, attributes: &QpAttributes) -> Result<()>;
    /// Reads the attributes.
    fn query(&self) -> Result<QpAttributes>;
    /// Destroys it. Success means that the device has let go of the memory of every request, and
    /// that it queues no further completion for them.
    fn destroy(self: Box<Self>) -> Result<()>;
}

/// The arguments of [`Context::create_cq`].
pub struct CqRequest<'a> {
    /// The fewest entries that it must hold.
    pub capacity: u32,
    /// Where it announces work, from the same context.
    pub channel: Option<&'a dyn CompletionChannel>,
    /// Names this queue in the channel's events.
    pub token: u64,
    /// The completion vector.
    pub vector: u32,
}

/// The parts of a new completion queue.
pub struct NewCompletionQueue {
    /// The control end. It outlives the ring.
    pub control: Box<dyn CompletionQueue>,
    /// The polling end.
    pub ring: CompletionRing,
    /// The entries that it really holds.
    pub capacity: u32,
}

/// The arguments of [`ProtectionDomain::create_qp`].
pub struct QpRequest<'a> {
    /// Where send requests complete, from the same context.
    pub send_cq: &'a dyn CompletionQueue,
    /// Where receives complete, from the same context.
    pub recv_cq: &'a dyn CompletionQueue,
    /// The least that the queues must take. Both piece limits are at least 1.
    pub limits: QueueLimits,
}

/// The parts of a new queue pair.
pub struct NewQueuePair {
    /// The control end. It outlives both rings.
    pub control: Box<dyn QueuePair>,
    /// The queue pair number.
    pub number: u32,
    /// What the queues really take: no less than was asked, and no more than the rings hold.
    pub limits: QueueLimits,
    /// The send queue.
    pub send: AnySendRing,
    /// The receive queue.
    pub recv: AnyRecvRing,
}

/// Recovers a provider's own type from an object that it handed out.
pub fn downcast<'a, T: Any>(verb: &'static str, object: &'a dyn Any) -> Result<&'a T> {
    object.downcast_ref().ok_or_else(|| {
        Error::new(ErrorKind::InvalidArgument, verb, "an argument belongs to another provider")
    })
}
