//! Connecting two queue pairs that have exchanged endpoints.

mod endpoint;
mod gids;
mod options;

pub use endpoint::Endpoint;
pub(crate) use gids::{list_entries, select_gid};
pub use options::ConnectOptions;

use crate::control::Tracked;
use crate::{
    Access, AddressVector, Error, ErrorKind, Features, GlobalRoute, LinkLayer, QpAttributes,
    QpState, QueuePairHandle, Result,
};
use std::hash::{BuildHasher, RandomState};

/// A queue pair's side of a connection to come.
pub(crate) struct Offer {
    options: ConnectOptions,
    /// Kept once made, as both ends must choose their GIDs from the same two lists.
    endpoint: Option<Endpoint>,
}

impl QueuePairHandle {
    /// Moves a raw queue pair from RESET to INIT, where it takes receives, and keeps `options` for
    /// [`endpoint`](Self::endpoint) and [`connect`](Self::connect).
    ///
    /// A safe one is built in INIT. There this replaces the options, and with them the endpoint.
    pub fn init(&self, options: &ConnectOptions) -> Result<()> {
        self.init_locked(&mut *self.lock("init")?, options)
    }

    /// What the peer needs in order to connect to this queue pair.
    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(self.offer(&mut *self.lock("endpoint")?)?.1)
    }

    /// Connects to the queue pair that made `peer`, which must connect to this one too.
    ///
    /// Both ends work out the same pair of GIDs, the smaller MTU and matching read depths.
    /// [`query`](Self::query) shows the outcome. Nothing is sent, so success does not prove that
    /// the peer is alive.
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        let mut tracked = self.lock("connect")?;
        if tracked.state > QpState::INIT {
            let message = format_args!(
                "state is {:?}, but a queue pair connects only once, from INIT",
                tracked.state
            );
            return Err(Error::new(ErrorKind::InvalidState, "connect", message));
        }
        let (options, local) = self.offer(&mut tracked)?;
        let ready_to_receive = QpAttributes {
            state: Some(QpState::RTR),
            path: Some(self.path(tracked.port, &options, &local, peer)?),
            path_mtu: Some(local.mtu.min(peer.mtu)),
            dest_qp_number: Some(peer.qp_number),
            recv_psn: Some(peer.psn),
            responder_depth: Some(local.responder_depth.min(peer.initiator_depth)),
            rnr_timer: Some(options.rnr_timer),
            ..QpAttributes::default()
        };
        self.apply(&mut tracked, &ready_to_receive)?;
        let ready_to_send = QpAttributes {
            state: Some(QpState::RTS),
            send_psn: Some(local.psn),
            initiator_depth: Some(local.initiator_depth.min(peer.responder_depth)),
            ack_timeout: Some(options.ack_timeout),
            retries: Some(options.retries),
            rnr_retries: Some(options.rnr_retries),
            ..QpAttributes::default()
        };
        self.apply(&mut tracked, &ready_to_send)
    }

    fn init_locked(&self, tracked: &mut Tracked, options: &ConnectOptions) -> Result<()> {
        let context = self.pd().context();
        options.check(context)?;
        let mut access = options.access;
        if !context.capabilities().features.contains(Features::ATOMICS) {
            access -= Access::REMOTE_ATOMIC;
        }
        let attributes = QpAttributes {
            state: Some(QpState::INIT),
            port: Some(options.port),
            pkey_index: Some(options.pkey_index),
            access: Some(access),
            ..QpAttributes::default()
        };
        self.apply(tracked, &attributes)?;
        tracked.offer = Some(Offer { options: options.clone(), endpoint: None });
        Ok(())
    }

    fn offer(&self, tracked: &mut Tracked) -> Result<(ConnectOptions, Endpoint)> {
        if tracked.state == QpState::RESET {
            self.init_locked(tracked, &ConnectOptions::default())?;
        }
        let offer = tracked
            .offer
            .get_or_insert_with(|| Offer { options: ConnectOptions::default(), endpoint: None });
        let endpoint = match offer.endpoint {
            Some(endpoint) => endpoint,
            None => *offer.endpoint.insert(self.describe(tracked.port, &offer.options)?),
        };
        Ok((offer.options.clone(), endpoint))
    }

    fn describe(&self, port: u8, options: &ConnectOptions) -> Result<Endpoint> {
        let context = self.pd().context();
        if !context.capabilities().features.contains(Features::ENDPOINT_CONNECT) {
            let message = "this device connects only through a connection manager";
            return Err(Error::new(ErrorKind::Unsupported, "endpoint", message));
        }
        let (device, link) = (context.attributes(), context.query_port(port)?);
        let depth = |most: u32| options.read_depth.unwrap_or(most.min(options::READ_DEPTH) as u8);
        // A random start keeps packets of an earlier connection out of this one.
        let psn = RandomState::new().hash_one(self.id()) as u32 >> 8;
        let gids = gids::offered(context, port, options.gid)?;
        let mut endpoint = Endpoint::new(self.number(), psn, gids);
        endpoint.lid = link.lid;
        endpoint.mtu = options.mtu.unwrap_or(link.active_mtu);
        endpoint.initiator_depth = depth(device.max_qp_init_rd_atom);
        endpoint.responder_depth = depth(device.max_qp_rd_atom);

        Ok(endpoint)
    }

    fn path(
        &self,
        port: u8,
        options: &ConnectOptions,
        local: &Endpoint,
        peer: &Endpoint,
    ) -> Result<AddressVector> {
        let context = self.pd().context();
        let reach = peer
            .gids()
            .iter()
            .filter(|(gid, _)| !gid.is_zero())
            .map(|(gid, _)| context.provider().check_reach("connect", *gid));
        reach.reduce(Result::or).unwrap_or(Ok(()))?;
        let mut path = AddressVector {
            port,
            dest_lid: peer.lid,
            service_level: options.service_level,
            ..AddressVector::default()
        };
        if peer.lid != 0 {
            let link = context.query_port(port)?;
            if link.link_layer == LinkLayer::INFINIBAND && !link.grh_required {
                return Ok(path);
            }
        }
        let (source, dest_gid) = gids::pair(local.gids(), peer.gids())?;
        path.route = Some(GlobalRoute {
            dest_gid,
            source_gid_index: gids::index_of(context, port, source)?,
            hop_limit: options.hop_limit,
            traffic_class: options.traffic_class,
            flow_label: 0,
        });
        Ok(path)
    }
}
