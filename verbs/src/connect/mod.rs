//! Connecting two queue pairs that have exchanged endpoints.

mod endpoint;
mod findings;
mod gids;
mod options;

pub use endpoint::Endpoint;
pub(crate) use findings::Findings;
pub(crate) use gids::{list_entries, select_gid};
pub use options::ConnectOptions;

use crate::control::{Tracked, to_state};
use crate::limits::invalid;
use crate::{
    Access, AddressVector, Error, ErrorKind, Features, GidEntry, GlobalRoute, LinkLayer,
    QpAttributes, QpState, QpType, QueuePairHandle, Result,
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
    /// A UD queue pair has no one peer, and goes on to RTS.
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
        if self.qp_type() == QpType::UD {
            let message = "a UD queue pair has no one peer; make a `destination` for each";
            return Err(invalid("connect", message));
        }
        self.check_peer_type("connect", peer)?;
        let is_reliable = self.qp_type() == QpType::RC;
        let mut tracked = self.lock("connect")?;
        if tracked.state > QpState::INIT {
            let message = format_args!(
                "state is {:?}, but a queue pair connects only from INIT; reset it first",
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
            responder_depth: is_reliable.then_some(local.responder_depth.min(peer.initiator_depth)),
            rnr_timer: is_reliable.then_some(options.rnr_timer),
            ..QpAttributes::default()
        };
        self.apply(&mut tracked, &ready_to_receive)?;
        let ready_to_send = QpAttributes {
            state: Some(QpState::RTS),
            send_psn: Some(local.psn),
            initiator_depth: is_reliable.then_some(local.initiator_depth.min(peer.responder_depth)),
            ack_timeout: is_reliable.then_some(options.ack_timeout),
            retries: is_reliable.then_some(options.retries),
            rnr_retries: is_reliable.then_some(options.rnr_retries),
            ..QpAttributes::default()
        };
        self.apply(&mut tracked, &ready_to_send)
    }

    /// The options that it was given. One in RESET is first moved to INIT with the defaults.
    pub(crate) fn connect_options(&self) -> Result<ConnectOptions> {
        Ok(self.offer_options(&mut *self.lock("connect")?)?.options.clone())
    }

    pub(crate) fn check_peer_type(&self, verb: &'static str, peer: &Endpoint) -> Result<()> {
        match (self.qp_type(), peer.qp_type) {
            (ours, Some(theirs)) if ours != theirs => Err(invalid(
                verb,
                format_args!("this queue pair is {ours:?}, but the peer's is {theirs:?}"),
            )),
            _ => Ok(()),
        }
    }

    /// Those of `wanted` that this service and this device have.
    pub(crate) fn usable_access(&self, wanted: Access) -> Access {
        let context = self.pd().context();
        let mut usable = Access::all() - Access::TUNING;
        usable.set(Access::REMOTE_ATOMIC, context.has(Features::ATOMICS));
        usable.set(Access::FLUSH_ALL, context.has(Features::FLUSH));
        if self.qp_type() == QpType::UC {
            usable = Access::REMOTE_WRITE;
        }
        wanted - (Access::all() - usable)
    }

    pub(crate) fn init_locked(
        &self,
        tracked: &mut Tracked,
        options: &ConnectOptions,
    ) -> Result<()> {
        options.check(self.pd().context())?;
        let is_datagram = self.qp_type() == QpType::UD;
        let attributes = QpAttributes {
            port: Some(options.port),
            pkey_index: Some(options.pkey_index),
            access: (!is_datagram).then(|| self.usable_access(options.access)),
            qkey: is_datagram.then_some(options.qkey),
            ..to_state(QpState::INIT)
        };
        self.apply(tracked, &attributes)?;
        tracked.offer = Some(Offer { options: options.clone(), endpoint: None });
        if is_datagram {
            self.apply(tracked, &to_state(QpState::RTR))?;
            self.apply(tracked, &QpAttributes { send_psn: Some(0), ..to_state(QpState::RTS) })?;
        }
        Ok(())
    }

    fn offer_options<'a>(&self, tracked: &'a mut Tracked) -> Result<&'a mut Offer> {
        if tracked.state == QpState::RESET {
            self.init_locked(tracked, &ConnectOptions::default())?;
        }
        // It was moved to INIT by hand.
        let options = ConnectOptions { port: tracked.port, ..ConnectOptions::default() };
        Ok(tracked.offer.get_or_insert(Offer { options, endpoint: None }))
    }

    fn offer(&self, tracked: &mut Tracked) -> Result<(ConnectOptions, Endpoint)> {
        self.offer_options(tracked)?;
        let (port, qkey) = (tracked.port, tracked.attributes.qkey);
        let offer = self.offer_options(tracked)?;
        let mut endpoint = match offer.endpoint {
            Some(endpoint) => endpoint,
            None => *offer.endpoint.insert(self.describe(port, &offer.options)?),
        };
        endpoint.qkey = qkey.unwrap_or(endpoint.qkey);
        Ok((offer.options.clone(), endpoint))
    }

    fn describe(&self, port: u8, options: &ConnectOptions) -> Result<Endpoint> {
        let context = self.pd().context();
        context.require("endpoint", Features::ENDPOINT_CONNECT)?;
        // A random start keeps packets of an earlier connection out of this one.
        let psn = RandomState::new().hash_one(self.id()) as u32 >> 8;
        let gids = gids::offered(context, port, options.gid)?;
        // That has just queried the port.
        let (device, link) = (context.attributes(), context.last_port(port)?);
        let mut endpoint = Endpoint::new(self.number(), psn, gids);
        endpoint.qp_type = Some(self.qp_type());
        endpoint.lid = link.lid;
        endpoint.mtu = options.mtu.unwrap_or(link.active_mtu);
        endpoint.initiator_depth = options.read_depth_within(device.max_qp_init_rd_atom);
        endpoint.responder_depth = options.read_depth_within(device.max_qp_rd_atom);

        Ok(endpoint)
    }

    pub(crate) fn path(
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
            let link = context.last_port(port)?;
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

/// A GID's slot as a path holds it.
pub(crate) fn short_index(entry: &GidEntry) -> Result<u8> {
    u8::try_from(entry.index).map_err(|_| {
        let message = format_args!(
            "the local GID {} is in slot {}, but a path can name only the first 256",
            entry.gid, entry.index
        );
        Error::new(ErrorKind::Unreachable, "select_gid", message)
    })
}
