use crate::connect::Findings;
use crate::control::WeakHandle;
use crate::gate::{Gate, Gates};
use crate::limits::{at_most, invalid};
use crate::lock;
use crate::{
    Capabilities, CompletionQueue, Device, DeviceAttributes, Error, ErrorKind, Features, Gid,
    GidEntry, PortAttributes, ProtectionDomain, QueuePairId, Result, connect, contract,
};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

/// An open device. Clones share it, and everything made from it keeps it open.
///
/// ```
/// let context = rdma_verbs::Context::open_default()?;
/// println!("{:?}", context.query_port(1)?.state);
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Context(Arc<Inner>);

struct Inner {
    provider: Box<dyn contract::Context>,
    device: Device,
    attributes: DeviceAttributes,
    max_message: OnceLock<u32>,
    /// By port.
    findings: Box<[Mutex<Findings>]>,
    gates: Gates,
    queue_pairs: Mutex<BTreeMap<QueuePairId, WeakHandle>>,
}

impl Context {
    pub(crate) fn new(device: Device, provider: Box<dyn contract::Context>) -> Result<Self> {
        let attributes = provider.query_device()?;
        let (max_message, gates, queue_pairs) = Default::default();
        let findings = (0..attributes.phys_port_cnt).map(|_| Mutex::default()).collect();
        let inner =
            Inner { provider, device, attributes, max_message, findings, gates, queue_pairs };
        Ok(Self(Arc::new(inner)))
    }

    /// Opens the device with this name.
    pub fn open(name: &str) -> Result<Self> {
        Device::find(name)?.open()
    }

    /// Opens [the default device](Device::find_default).
    pub fn open_default() -> Result<Self> {
        Device::find_default()?.open()
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The device's identity and limits, as they were when it was opened.
    #[doc(alias = "ibv_query_device")]
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    /// The optional operations that the device has, and further limits.
    pub fn capabilities(&self) -> Capabilities {
        self.provider().capabilities()
    }

    /// A port's present state and limits. Ports count from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn query_port(&self, port: u8) -> Result<PortAttributes> {
        self.check_port("query_port", port)?;
        let attributes = self.provider().query_port(port)?;
        self.findings(port).attributes = Some(attributes.clone());
        Ok(attributes)
    }

    /// The live slots of a port's GID table.
    #[doc(alias = "ibv_query_gid_table")]
    pub fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.check_port("query_gids", port)?;
        self.provider().query_gids(port)
    }

    /// One slot of a port's GID table. The error for an empty slot lists the live ones.
    #[doc(alias = "ibv_query_gid", alias = "ibv_query_gid_ex")]
    pub fn query_gid(&self, port: u8, index: u32) -> Result<GidEntry> {
        if let Ok(Some(entry)) = self.query_gid_slot(port, index) {
            return Ok(entry);
        }
        let table = self.query_gids(port)?;
        table.iter().find(|entry| entry.index == index).copied().ok_or_else(|| {
            let (name, live) = (self.device().name(), connect::list_entries(&table));
            invalid(
                "query_gid",
                format_args!(
                    "GID index {index} is not in use on {name} port {port}, which has {live}"
                ),
            )
        })
    }

    /// Like [`query_gid`](Self::query_gid), but an empty slot within the table is `None`.
    pub fn query_gid_slot(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.check_port("query_gid", port)?;
        let live = self.provider().query_gid(port, index)?;
        if live.is_none() && index >= self.last_port(port)?.gid_tbl_len {
            return Err(invalid("query_gid", format_args!("port {port} has no GID slot {index}")));
        }
        Ok(live)
    }

    /// The port's GID that is most likely to reach `peer`, or any peer.
    pub fn select_gid(&self, port: u8, peer: Option<Gid>) -> Result<GidEntry> {
        connect::select_gid(self, port, peer)
    }

    /// A partition key, in host order.
    #[doc(alias = "ibv_query_pkey")]
    pub fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        let attributes = self.query_port(port)?;
        if attributes.pkey_tbl_len == 0 {
            let message = "the port has no partition keys";
            return Err(Error::new(ErrorKind::Unsupported, "query_pkey", message));
        }
        check_pkey_index("query_pkey", index, &attributes)?;
        self.provider().query_pkey(port, index)
    }

    /// Makes a protection domain: the memory and the queue pairs that may work together.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        Ok(ProtectionDomain::new(self.clone(), self.provider().alloc_pd()?))
    }

    /// Makes a completion queue for queue pairs whose depths add up to at most `capacity`.
    pub fn create_cq(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, 0)
    }

    /// Its `ibv_context`, for a vendor's own calls, if libibverbs drives the device. It stays this
    /// library's to change and to destroy.
    pub fn native_handle(&self) -> crate::NativeHandle {
        self.provider().native()
    }

    pub(crate) fn downgrade(&self) -> WeakContext {
        WeakContext(Arc::downgrade(&self.0))
    }

    pub(crate) fn provider(&self) -> &dyn contract::Context {
        &*self.0.provider
    }

    pub(crate) fn has(&self, features: Features) -> bool {
        self.capabilities().features.contains(features)
    }

    /// Refuses `verb` by the name of what the device lacks.
    pub(crate) fn require(&self, verb: &'static str, features: Features) -> Result<()> {
        if self.has(features) { Ok(()) } else { Err(features.missing(verb)) }
    }

    /// The queue pairs that the device has not destroyed yet.
    pub(crate) fn queue_pairs(&self) -> MutexGuard<'_, BTreeMap<QueuePairId, WeakHandle>> {
        lock(&self.0.queue_pairs)
    }

    /// Only after a query of that port, which a forked child does not get past.
    pub(crate) fn findings(&self, port: u8) -> MutexGuard<'_, Findings> {
        lock(&self.0.findings[usize::from(port) - 1])
    }

    /// A port as its latest query gave it: for what never changes, or straight after a query.
    pub(crate) fn last_port(&self, port: u8) -> Result<PortAttributes> {
        let findings = self.0.findings.get(usize::from(port).wrapping_sub(1));
        let known = findings.and_then(|findings| findings.try_lock().ok()?.attributes.clone());
        known.map_or_else(|| self.query_port(port), Ok)
    }

    pub(crate) fn gate(&self, value: u32) -> Result<Gate> {
        self.0.gates.take(value)
    }

    /// The longest message that every port takes.
    pub(crate) fn max_message(&self) -> Result<u32> {
        if let Some(known) = self.0.max_message.get() {
            return Ok(*known);
        }
        let longest = self.least_of_ports(|port| port.max_msg_sz)?;
        Ok(*self.0.max_message.get_or_init(|| longest))
    }

    /// The longest datagram that every port takes now. rxe drops a longer one and reports success.
    pub(crate) fn max_datagram(&self) -> Result<u32> {
        self.least_of_ports(|port| port.active_mtu.bytes().unwrap_or(u32::MAX))
    }

    fn least_of_ports(&self, limit: impl Fn(&PortAttributes) -> u32) -> Result<u32> {
        (1..=self.attributes().phys_port_cnt)
            .try_fold(u32::MAX, |least, port| Ok(least.min(limit(&self.query_port(port)?))))
    }

    pub(crate) fn check_port(&self, verb: &'static str, port: u8) -> Result<()> {
        if port == 0 {
            return Err(invalid(verb, "port is 0, but ports count from 1"));
        }
        at_most(verb, ("port", port), ("the device's last port", self.attributes().phys_port_cnt))
    }

    /// Refuses an argument that was made from another context.
    pub(crate) fn check_owns(&self, verb: &'static str, what: &str, owner: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0, &owner.0) {
            return Ok(());
        }
        Err(invalid(
            verb,
            format_args!(
                "the {what} belongs to another context; open the device once and clone the context"
            ),
        ))
    }
}

/// A context that may have been closed.
pub(crate) struct WeakContext(Weak<Inner>);

impl WeakContext {
    pub(crate) fn upgrade(&self) -> Option<Context> {
        self.0.upgrade().map(Context)
    }
}

pub(crate) fn check_pkey_index(
    verb: &'static str,
    index: u16,
    port: &PortAttributes,
) -> Result<()> {
    let last = port.pkey_tbl_len.saturating_sub(1);
    at_most(verb, ("pkey_index", index), ("the port's last P_Key slot", last))
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.device().name()).finish()
    }
}
