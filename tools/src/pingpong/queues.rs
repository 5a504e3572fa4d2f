//! The queues of each transport, behind one way of posting.

use super::options::Transport;
use super::plan::Plan;
use super::wire::Address;
use anyhow::{Context, Result};
use rdma_verbs::service::{Service, Uc, Ud};
use rdma_verbs::{
    AddressHandle, AddressVector, CompletionQueue, ConnectOptions, Destination, Endpoint, GidEntry,
    GlobalRoute, ProtectionDomain, QueuePair, QueuePairBuilder, QueuePairHandle, Region,
    SharedRecvQueue, Source,
};

pub struct Queues {
    kind: Kind,
    /// Each lane's queue pair.
    pub handles: Vec<QueuePairHandle>,
    path: ConnectOptions,
}

enum Kind {
    Rc(QueuePair),
    Uc(QueuePair<Uc>),
    Ud(QueuePair<Ud>, Option<Destination>),
    Srq(Vec<QueuePair>, SharedRecvQueue),
}

impl Queues {
    pub fn new(
        pd: &ProtectionDomain,
        cq: &CompletionQueue,
        plan: &Plan,
        path: ConnectOptions,
        inline_bytes: u32,
    ) -> Result<Self> {
        let shape = Shape { rx_depth: plan.rx_depth, inline_bytes, path: &path };
        let kind = match plan.transport {
            Transport::Rc => Kind::Rc(shape.build(pd.rc_queue_pair(cq))?),
            Transport::Uc => Kind::Uc(shape.build(pd.uc_queue_pair(cq))?),
            Transport::Ud => Kind::Ud(shape.build(pd.ud_queue_pair(cq))?, None),
            Transport::Srq => {
                let srq = SharedRecvQueue::new(pd, cq, plan.rx_depth, 1)?;
                let lane = |_| shape.build(pd.rc_queue_pair(cq).shared_recv_queue(&srq));
                Kind::Srq((0..plan.lanes).map(lane).collect::<Result<_>>()?, srq)
            }
        };
        let handles = match &kind {
            Kind::Rc(qp) => vec![qp.handle()],
            Kind::Uc(qp) => vec![qp.handle()],
            Kind::Ud(qp, _) => vec![qp.handle()],
            Kind::Srq(lanes, _) => lanes.iter().map(QueuePair::handle).collect(),
        };
        Ok(Self { kind, handles, path })
    }

    /// Settles on one local GID, as the handshake has room for no more.
    pub fn addresses(&self, local: &GidEntry) -> Result<Vec<Address>> {
        let mut path = self.path.clone();
        path.gid = Some(local.gid);
        let address = |qp: &QueuePairHandle| {
            // A datagram's GID belongs to its destination.
            if !matches!(self.kind, Kind::Ud(..)) {
                qp.init(&path)?;
            }
            let Endpoint { lid, qp_number, psn, .. } = qp.endpoint()?;
            Ok(Address { lid, qp_number, psn, gid: local.gid })
        };
        self.handles.iter().map(address).collect()
    }

    /// Aims each lane at its address.
    pub fn connect(&mut self, local: &GidEntry, remote: &[Address]) -> Result<()> {
        for (qp, &Address { lid, qp_number, psn, gid }) in self.handles.iter().zip(remote) {
            if let Kind::Ud(_, destination) = &mut self.kind {
                let index = u8::try_from(local.index).context("a GID's index must be below 256")?;
                let path = AddressVector {
                    port: self.path.port,
                    route: (!gid.is_zero()).then(|| GlobalRoute::new(index, gid)),
                    dest_lid: lid,
                    service_level: self.path.service_level,
                    ..AddressVector::default()
                };
                let handle = AddressHandle::create(qp.pd(), &path)?;
                *destination = Some(handle.destination(qp_number, self.path.qkey)?);
            } else {
                // The handshake does not carry the GID's type, and only equal types can talk.
                let mut peer = Endpoint::new(qp_number, psn, [(gid, local.gid_type)]);
                (peer.lid, peer.mtu) = (lid, qp.endpoint()?.mtu);
                qp.connect(&peer)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn post_send(&mut self, lane: usize, message: impl Source) -> Result<()> {
        let posted = match &mut self.kind {
            Kind::Rc(qp) => qp.post_send(message, 0),
            Kind::Uc(qp) => qp.post_send(message, 0),
            Kind::Ud(qp, to) => qp.post_send_to(message, to.as_ref().expect("it is connected"), 0),
            Kind::Srq(lanes, _) => lanes[lane].post_send(message, 0),
        };
        Ok(posted.map_err(|rejected| rejected.error)?)
    }

    #[inline]
    pub fn post_recv(&mut self, place: Region) -> Result<()> {
        let posted = match &mut self.kind {
            Kind::Rc(qp) => qp.post_recv(place, 0),
            Kind::Uc(qp) => qp.post_recv(place, 0),
            Kind::Ud(qp, _) => qp.post_recv(place, 0),
            Kind::Srq(_, srq) => srq.post_recv(place, 0),
        };
        Ok(posted.map_err(|rejected| rejected.error)?)
    }
}

/// What the queue pairs of all transports have in common.
struct Shape<'a> {
    rx_depth: u32,
    inline_bytes: u32,
    path: &'a ConnectOptions,
}

impl Shape<'_> {
    fn build<T: Service>(&self, builder: QueuePairBuilder<T>) -> Result<QueuePair<T>> {
        let builder = builder.send_depth(1).recv_depth(self.rx_depth).send_pieces(1).recv_pieces(1);
        Ok(builder.inline_bytes(self.inline_bytes).options(self.path.clone()).build()?)
    }
}
