//! The control path. Dropping an object destroys it, except in a forked child.
//!
//! A verb that needs one of the [`Features`] is called only on a device that has it.

#![allow(unsafe_code)]

use super::{
    Access, AddressVector, Capabilities, DeviceAttributes, DeviceEvent, DeviceInfo, Error,
    ErrorKind, Features, Gid, GidEntry, LocalKey, Mapping, OpenOptions, PciLocation,
    PortAttributes, QpAttributes, QpType, QueueLimits, RemoteKey, Result, WindowType,
};
use crate::completions::CompletionRing;
use crate::queues::{AnyRecvRing, AnySendRing};
use std::any::Any;
use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;

/// A pointer to an object of libibverbs, where the `system` provider drives the device.
pub type Native = Option<NonNull<c_void>>;

/// A device that can be opened.
pub trait Device: Any + Send + Sync {
    /// Its name and kind.
    fn info(&self) -> &DeviceInfo;
    /// Whether any port is active. It needs no permission to open the device.
    fn is_active(&self) -> bool;
    /// The network interface beneath a port.
    fn interface(&self, _port: u8) -> Option<String> {
        None
    }
    /// Its PCI function, or that of the network card beneath it.
    fn pci(&self) -> Option<PciLocation> {
        None
    }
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
    /// One slot of that table, if it is live.
    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        Ok(self.query_gids(port)?.into_iter().find(|entry| entry.index == index))
    }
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
    /// A descriptor that is readable while an event waits. It is the same one each time.
    fn event_fd(&self) -> Result<BorrowedFd<'_>>;
    /// Takes one event without blocking. It may name an object that has been destroyed since.
    fn take_event(&self) -> Result<Option<DeviceEvent>>;

    /// The object of libibverbs beneath it.
    fn native(&self) -> Native {
        None
    }
}

/// A protection domain.
pub trait ProtectionDomain: Any + Send + Sync {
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

    /// Like [`register`](Self::register), but work requests address the first byte as `address`.
    ///
    /// # Safety
    ///
    /// As there.
    unsafe fn register_at(
        &self,
        _start: *mut u8,
        _length: usize,
        _address: u64,
        _access: Access,
    ) -> Result<Box<dyn Registration>> {
        let message = "the device addresses memory by its own addresses only";
        Err(Error::new(ErrorKind::Unsupported, "reg_mr", message))
    }

    /// Registers part of a dma-buf. The registration keeps the buffer, and needs no descriptor.
    fn register_dma_buf(
        &self,
        _range: DmaBufRange<'_>,
        _access: Access,
    ) -> Result<Box<dyn Registration>> {
        Err(Features::DMA_BUF.missing("reg_dmabuf_mr"))
    }

    /// Makes a queue pair, in the RESET state.
    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair>;

    /// Makes a shared receive queue.
    fn create_srq(&self, _request: &SrqRequest) -> Result<NewSharedRecvQueue> {
        Err(Features::SHARED_RECV_QUEUES.missing("create_srq"))
    }

    /// Makes an address handle.
    fn create_ah(&self, _path: &AddressVector) -> Result<Box<dyn AddressHandle>> {
        Err(Features::DATAGRAMS.missing("create_ah"))
    }

    /// Makes a memory window that is not bound.
    fn alloc_window(&self, _kind: WindowType) -> Result<Box<dyn Window>> {
        Err(Features::MEMORY_WINDOWS.missing("alloc_mw"))
    }

    /// The object of libibverbs beneath it.
    fn native(&self) -> Native {
        None
    }
}

/// Registered memory.
pub trait Registration: Send + Sync {
    /// The key for local requests.
    fn local_key(&self) -> LocalKey;
    /// The key for peers.
    fn remote_key(&self) -> RemoteKey;
    /// Ends the registration. With [`Features::DEREGISTER_IS_BARRIER`], success means that no peer
    /// reads or writes the memory any more. It fails while a window is bound to it.
    fn deregister(self: Box<Self>) -> Result<()>;

    /// Gives it other rights, in a protection domain of the same context. The keys may change.
    ///
    /// # Safety
    ///
    /// As for [`ProtectionDomain::register`].
    unsafe fn reregister(&mut self, _pd: &dyn ProtectionDomain, _access: Access) -> Result<()> {
        Err(Features::REREGISTER.missing("rereg_mr"))
    }

    /// The object of libibverbs beneath it.
    fn native(&self) -> Native {
        None
    }
}

/// The path to the receivers of datagrams.
pub trait AddressHandle: Send + Sync {
    /// What requests carry as [`DatagramTarget::handle`](super::DatagramTarget::handle).
    fn id(&self) -> u64;
}

/// A memory window. Dropping it revokes it.
pub trait Window: Send + Sync {
    /// The key that it was made with. Bindings change only the low 8 bits.
    fn first_key(&self) -> RemoteKey;
}

/// The control end of a shared receive queue.
pub trait SharedRecvQueue: Any + Send + Sync {
    /// Asks for one event when fewer than `limit` receives are left. 0 asks for none.
    fn set_limit(&self, limit: u32) -> Result<()>;
    /// The limit, which is 0 again after its event.
    fn limit(&self) -> Result<u32>;
    /// Destroys it. Its queue pairs are gone, so no receive is in use.
    fn destroy(self: Box<Self>) -> Result<()>;

    /// Makes its own `ring` take at least `depth` receives, and returns the real depth. Those that
    /// are posted stay, and it fails if they do not fit.
    fn resize(&self, _ring: &mut AnyRecvRing, _depth: u32) -> Result<u32> {
        Err(Features::SRQ_RESIZE.missing("modify_srq"))
    }

    /// The object of libibverbs beneath it.
    fn native(&self) -> Native {
        None
    }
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

    /// Makes its own `ring` hold at least `capacity` entries, and returns the real capacity. Those
    /// that are queued stay, and it fails if they do not fit.
    fn resize(&self, _ring: &mut CompletionRing, _capacity: u32) -> Result<u32> {
        Err(Features::CQ_RESIZE.missing("resize_cq"))
    }

    /// The object of libibverbs beneath it.
    fn native(&self) -> Native {
        None
    }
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

    /// Makes a UD queue pair receive a group's datagrams, or stop. It is in no group when destroyed.
    fn set_membership(&self, _group: Gid, _lid: u16, _is_member: bool) -> Result<()> {
        Err(Features::MULTICAST.missing("attach_mcast"))
    }

    /// The object of libibverbs beneath it.
    fn native(&self) -> Native {
        None
    }
}

/// The memory of [`ProtectionDomain::register_dma_buf`].
pub struct DmaBufRange<'a> {
    /// The dma-buf.
    pub fd: BorrowedFd<'a>,
    /// Where the range starts in it.
    pub offset: u64,
    /// The number of bytes.
    pub length: usize,
    /// What requests address the first byte as.
    pub address: u64,
}

/// The arguments of [`Context::create_cq`].
pub struct CqRequest<'a> {
    /// The fewest entries that it must hold.
    pub capacity: u32,
    /// Where it announces work, from the same context.
    pub channel: Option<&'a dyn CompletionChannel>,
    /// Names this queue in the channel's events, and in the device's.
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
    /// The service.
    pub qp_type: QpType,
    /// Names it in the device's events.
    pub token: u64,
    /// Where it takes its receives from, instead of a queue of its own. From the same context.
    pub srq: Option<&'a dyn SharedRecvQueue>,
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
    /// The receive queue, unless it has a shared one.
    pub recv: Option<AnyRecvRing>,
}

/// The arguments of [`ProtectionDomain::create_srq`].
pub struct SrqRequest {
    /// The fewest receives that it must hold, at least 1.
    pub depth: u32,
    /// The fewest pieces that a receive must take, at least 1.
    pub pieces: u32,
    /// Names it in the device's events.
    pub token: u64,
}

/// The parts of a new shared receive queue.
pub struct NewSharedRecvQueue {
    /// The control end. It outlives the ring.
    pub control: Box<dyn SharedRecvQueue>,
    /// The receives that it really holds.
    pub depth: u32,
    /// The pieces that a receive really takes.
    pub pieces: u32,
    /// The posting end. A receive completes on the queue of whichever queue pair took it.
    pub ring: AnyRecvRing,
}

/// Recovers a provider's own type from an object that it handed out.
pub fn downcast<'a, T: Any>(verb: &'static str, object: &'a dyn Any) -> Result<&'a T> {
    object.downcast_ref().ok_or_else(|| {
        Error::new(ErrorKind::InvalidArgument, verb, "an argument belongs to another provider")
    })
}
