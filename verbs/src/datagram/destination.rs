use crate::control::{check_path, explain_path};
use crate::limits::{MAX_24_BITS, at_most};
use crate::raw::DatagramTarget;
use crate::{
    AddressVector, Endpoint, Features, Gid, GlobalRoute, ProtectionDomain, QpType, QueuePairHandle,
    Result, Sender, connect, contract,
};
use std::fmt;
use std::sync::Arc;

/// The queue pair number that stands for every member of a group.
const MULTICAST_QP: u32 = 0xff_ffff;

/// A path for datagrams, made known to the device. Clones share it.
#[derive(Clone)]
#[doc(alias = "ibv_ah")]
pub struct AddressHandle(Arc<Inner>);

struct Inner {
    provider: Box<dyn contract::AddressHandle>,
    path: AddressVector,
    pd: ProtectionDomain,
}

impl AddressHandle {
    /// Makes one for the queue pairs of `pd`.
    #[doc(alias = "ibv_create_ah", alias = "ibv_create_ah_from_wc")]
    pub fn create(pd: &ProtectionDomain, path: &AddressVector) -> Result<Self> {
        const VERB: &str = "create_ah";
        let context = pd.context();
        context.require(VERB, Features::DATAGRAMS)?;
        context.check_port(VERB, path.port)?;
        check_path(VERB, context, path, &context.query_port(path.port)?)?;
        let provider = pd.provider().create_ah(path);
        let provider = provider.map_err(|error| explain_path(context, Some(*path), error))?;
        Ok(Self(Arc::new(Inner { provider, path: *path, pd: pd.clone() })))
    }

    /// The path that it was made with.
    pub fn path(&self) -> &AddressVector {
        &self.0.path
    }

    /// Its protection domain.
    #[inline]
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// One queue pair at the end of the path, and the key that it expects.
    pub fn destination(&self, qp_number: u32, qkey: u32) -> Result<Destination> {
        at_most("destination", ("qp_number", qp_number), MAX_24_BITS)?;
        let target = DatagramTarget { handle: self.0.provider.id(), qp_number, qkey };
        Ok(Destination { target, handle: self.clone() })
    }

    #[inline(always)]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Where datagrams can be sent: a path, a queue pair and its key.
///
/// Making one takes system calls, so keep it for as long as you talk to that peer. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Destination {
    target: DatagramTarget,
    handle: AddressHandle,
}

impl Destination {
    /// Its form in a [raw](crate::raw) request, which the destination must outlive.
    #[inline(always)]
    pub fn target(&self) -> DatagramTarget {
        self.target
    }

    /// The path.
    #[inline(always)]
    pub fn address_handle(&self) -> &AddressHandle {
        &self.handle
    }
}

impl QueuePairHandle {
    /// The way from this UD queue pair to the one that made `peer`.
    pub fn destination(&self, peer: &Endpoint) -> Result<Destination> {
        self.require_type("destination", QpType::UD)?;
        self.check_peer_type("destination", peer)?;
        let (options, local) = (self.connect_options()?, self.endpoint()?);
        let path = self.path(options.port, &options, &local, peer)?;
        AddressHandle::create(self.pd(), &path)?.destination(peer.qp_number, peer.qkey)
    }

    /// The way back to the sender of a datagram, which must have this queue pair's key.
    pub fn reply_to(&self, sender: &Sender) -> Result<Destination> {
        let (port, qkey) = self.port_and_qkey("reply_to")?;
        let path = sender.return_path(self.pd().context(), port)?;
        AddressHandle::create(self.pd(), &path)?.destination(sender.qp_number, qkey)
    }

    /// The way to every [member](Self::attach_multicast) of a group that has this queue pair's key.
    pub fn multicast_destination(&self, group: Gid, lid: u16) -> Result<Destination> {
        let (port, qkey) = self.port_and_qkey("multicast_destination")?;
        let (context, options) = (self.pd().context(), self.connect_options()?);
        context.require("multicast_destination", Features::MULTICAST)?;
        let source = connect::short_index(&context.select_gid(port, Some(group))?)?;
        let route = GlobalRoute {
            hop_limit: options.hop_limit,
            traffic_class: options.traffic_class,
            ..GlobalRoute::new(source, group)
        };
        let path = AddressVector {
            port,
            route: Some(route),
            dest_lid: lid,
            service_level: options.service_level,
            ..AddressVector::default()
        };
        AddressHandle::create(self.pd(), &path)?.destination(MULTICAST_QP, qkey)
    }

    fn port_and_qkey(&self, verb: &'static str) -> Result<(u8, u32)> {
        self.require_type(verb, QpType::UD)?;
        let options = self.connect_options()?;
        let tracked = self.lock(verb)?;
        Ok((tracked.port, tracked.attributes.qkey.unwrap_or(options.qkey)))
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AddressHandle").field(self.path()).finish()
    }
}
