//! The kernel's connection manager, which serves every kernel device: InfiniBand, RoCE and iWARP.

use super::{Addresses, Event, EventKind, IdOption, Key, Parameters};
use crate::contract::{
    Access, AckTimeout, AddressVector, Device, Error, ErrorKind, Gid, GlobalRoute, Mtu,
    QpAttributes, QpState, Result, RnrTimer,
};
use crate::soft::lock;
use crate::uninherited::Uninherited;
use rdma_verbs_sys::Errno;
use rdma_verbs_sys::ucma::{self, Command, ConnParam, option};
use rdma_verbs_sys::uverbs::qp_attr_mask as mask;
use rustix::fs::{Mode, OFlags};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use zerocopy::IntoBytes;

const NODE: &str = "/dev/infiniband/rdma_cm";

/// Opens a channel, or says how to get the node.
pub fn open(verb: &'static str) -> Result<Arc<dyn super::Channel>> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let file = Uninherited::open(|| rustix::fs::open(NODE, flags, Mode::empty()));
    let file = file.map_err(|errno| crate::uverbs::explain_cm_node(verb, errno.into()))?;
    Ok(Arc::new(Channel(Arc::new(file))))
}

fn failure(verb: &'static str, errno: Errno) -> Error {
    match errno {
        Errno::ACCESS => Error::os(verb, errno).context(
            "a port below 1024 needs CAP_NET_BIND_SERVICE, and the kernel serves a process only with the credentials that it had at its first connection, so give up privileges before starting any thread",
        ),
        _ => Error::os(verb, errno),
    }
}

struct Channel(Arc<Uninherited>);

impl Channel {
    fn adopt(&self, handle: u32, key: Key) -> Box<dyn super::Id> {
        let owner = self.0.owner;
        Box::new(Id { file: Mutex::new(self.0.clone()), handle, key, owner })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl super::Channel for Channel {
    fn create_id(&self, key: Key) -> Result<Box<dyn super::Id>> {
        let request = ucma::CreateId { uid: key.0, ps: ucma::port_space::TCP, ..<_>::default() };
        let handle = request.call(self.as_fd()).map_err(|errno| failure("create_id", errno))?;
        Ok(self.adopt(handle, key))
    }

    fn take_event(&self) -> Result<Option<Event<Box<dyn super::Id>>>> {
        let event = match ucma::GetEvent::default().call(self.as_fd()) {
            Err(Errno::AGAIN) => return Ok(None),
            taken => taken.map_err(|errno| failure("get_cm_event", errno))?,
        };
        let kind = EventKind(event.event);
        Ok(Some(Event {
            key: Key(event.uid),
            kind,
            status: event.status,
            parameters: decode(&event.conn()),
            request: (kind == EventKind::CONNECT_REQUEST)
                .then(|| self.adopt(event.id, Key::unused())),
        }))
    }
}

struct Id {
    file: Mutex<Arc<Uninherited>>,
    handle: u32,
    key: Key,
    owner: crate::process::Process,
}

impl Id {
    /// The lock is not held meanwhile, as a connect on iWARP blocks.
    fn call<C: Command>(&self, verb: &'static str, request: C) -> Result<C::Reply> {
        let file = lock(&self.file).clone();
        request.call(file.as_fd()).map_err(|errno| failure(verb, errno))
    }

    /// A call in which siw may write to its peer.
    fn tell<C: Command>(&self, verb: &'static str, request: C) -> Result<C::Reply> {
        crate::siw::without_sigpipe(|| self.call(verb, request))
    }

    fn query(&self) -> Result<ucma::QueryRouteResp> {
        self.call("query_route", ucma::QueryRoute { id: self.handle, ..<_>::default() })
    }
}

impl super::Id for Id {
    fn key(&self) -> Key {
        self.key
    }

    fn set_option(&self, setting: IdOption) -> Result<()> {
        let file = lock(&self.file);
        let set = |name, value: &[u8]| ucma::set_option(file.as_fd(), self.handle, name, value);
        match setting {
            IdOption::TypeOfService(tos) => set(option::ID_TOS, &[tos]),
            IdOption::ReuseAddress(on) => set(option::ID_REUSEADDR, i32::from(on).as_bytes()),
            IdOption::FamilyOnly(on) => set(option::ID_AFONLY, i32::from(on).as_bytes()),
            IdOption::AckTimeout(timeout) => set(option::ID_ACK_TIMEOUT, &[timeout.code()]),
        }
        .map_err(|errno| failure("set_option", errno))
    }

    fn bind(&self, address: SocketAddr) -> Result<()> {
        self.call("bind", ucma::BindIp { response: 0, addr: address.into(), id: self.handle })
    }

    fn listen(&self, backlog: u32) -> Result<()> {
        self.call("listen", ucma::Listen { id: self.handle, backlog })
    }

    fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let request = ucma::ResolveIp {
            src_addr: source.map(Into::into).unwrap_or_default(),
            dst_addr: peer.into(),
            id: self.handle,
            timeout_ms: milliseconds(timeout),
        };
        self.call("resolve_addr", request)
    }

    fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let timeout_ms = milliseconds(timeout);
        self.call("resolve_route", ucma::ResolveRoute { id: self.handle, timeout_ms })
    }

    fn addresses(&self) -> Result<Addresses> {
        let route = self.query()?;
        // Binding sets the family of the peer's address too.
        let peer = route.dst_addr.to_ip().filter(|peer| !peer.ip().is_unspecified());
        Ok(Addresses { local: route.src_addr.to_ip(), peer })
    }

    fn device(&self) -> Result<Option<(Arc<dyn Device>, u8)>> {
        let route = self.query()?;
        if route.node_guid == 0 && route.port_num == 0 {
            return Ok(None);
        }
        // rxe and siw on one interface have the same GUID, so the index decides where netlink answers.
        let mut listed = crate::kernel::devices()?.into_iter();
        let found = listed.find(|device| match device.info().kernel_index {
            Some(index) => index == route.ibdev_index,
            None => device.info().guid == u64::from_be(route.node_guid),
        });
        let gone = || Error::new(ErrorKind::NoDevice, "query_route", "the device has been removed");
        Ok(Some((found.ok_or_else(gone)?, route.port_num)))
    }

    fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        let request = ucma::InitQpAttr { response: 0, id: self.handle, qp_state: state.0.into() };
        self.call("init_qp_attr", request).map(|reply| decode_attributes(&reply))
    }

    fn connect(&self, parameters: &Parameters) -> Result<()> {
        let conn_param = encode(parameters);
        self.tell("connect", ucma::Connect { conn_param, id: self.handle, ..<_>::default() })
    }

    fn accept(&self, parameters: &Parameters) -> Result<()> {
        let (uid, conn_param) = (self.key.0, encode(parameters));
        self.tell("accept", ucma::Accept { uid, conn_param, id: self.handle, ..<_>::default() })
    }

    fn reject(&self, bytes: &[u8]) -> Result<()> {
        let (private_data, private_data_len) = pad(bytes);
        let id = self.handle;
        self.tell("reject", ucma::Reject { id, private_data, private_data_len, ..<_>::default() })
    }

    fn establish(&self) -> Result<()> {
        self.call("establish", ucma::Accept { id: self.handle, ..<_>::default() })
    }

    fn disconnect(&self) -> Result<()> {
        self.tell("disconnect", ucma::Disconnect { id: self.handle })
    }

    fn migrate(&self, channel: &dyn super::Channel) -> Result<()> {
        let (Channel(new), mut file) = (super::own(channel), lock(&self.file));
        let fd = file.as_fd().as_raw_fd() as u32;
        let request = ucma::MigrateId { response: 0, id: self.handle, fd };
        request.call(new.as_fd()).map_err(|errno| failure("migrate_id", errno))?;
        *file = new.clone();
        Ok(())
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // What cannot be destroyed now goes when the file closes.
            let _ = self.tell("destroy_id", ucma::DestroyId { id: self.handle, ..<_>::default() });
        }
    }
}

/// The kernel refuses 0, and reads the value as a signed one.
fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_millis().clamp(1, i32::MAX as u128) as u32
}

fn pad(bytes: &[u8]) -> ([[u8; 32]; 8], u8) {
    let mut padded = [[0; 32]; 8];
    padded.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
    (padded, bytes.len() as u8)
}

/// The kernel's form of parameters whose private data has at most 255 bytes.
pub fn encode(parameters: &Parameters) -> ConnParam {
    let (private_data, private_data_len) = pad(&parameters.private_data);
    ConnParam {
        qp_num: parameters.qp_number,
        qkey: 0,
        private_data,
        private_data_len,
        srq: parameters.shared_receives.into(),
        responder_resources: parameters.responder_depth,
        initiator_depth: parameters.initiator_depth,
        flow_control: parameters.flow_control.into(),
        retry_count: parameters.retries,
        rnr_retry_count: parameters.rnr_retries,
        valid: 1,
    }
}

/// The parameters of an event.
pub fn decode(conn: &ConnParam) -> Parameters {
    Parameters {
        private_data: conn.private_data.as_flattened()[..conn.private_data_len.into()].to_vec(),
        qp_number: conn.qp_num,
        initiator_depth: conn.initiator_depth,
        responder_depth: conn.responder_resources,
        retries: conn.retry_count,
        rnr_retries: conn.rnr_retry_count,
        flow_control: conn.flow_control != 0,
        shared_receives: conn.srq != 0,
    }
}

/// The attributes that the reply's mask names.
pub fn decode_attributes(reply: &ucma::QpAttr) -> QpAttributes {
    let has = |bit: u32| reply.qp_attr_mask & bit != 0;
    QpAttributes {
        state: has(mask::STATE).then_some(QpState(reply.qp_state as u8)),
        port: has(mask::PORT).then_some(reply.port_num),
        pkey_index: has(mask::PKEY_INDEX).then_some(reply.pkey_index),
        access: has(mask::ACCESS_FLAGS).then(|| Access::from_bits_truncate(reply.qp_access_flags)),
        path: has(mask::AV).then(|| decode_path(&reply.ah_attr)),
        path_mtu: has(mask::PATH_MTU).then_some(Mtu(reply.path_mtu as u8)),
        dest_qp_number: has(mask::DEST_QPN).then_some(reply.dest_qp_num),
        // The kernel draws 32 random bits, of which 24 go on the wire.
        recv_psn: has(mask::RQ_PSN).then_some(reply.rq_psn & 0xff_ffff),
        send_psn: has(mask::SQ_PSN).then_some(reply.sq_psn & 0xff_ffff),
        initiator_depth: has(mask::MAX_QP_RD_ATOMIC).then_some(reply.max_rd_atomic),
        responder_depth: has(mask::MAX_DEST_RD_ATOMIC).then_some(reply.max_dest_rd_atomic),
        ack_timeout: AckTimeout::from_code(reply.timeout).filter(|_| has(mask::TIMEOUT)),
        retries: has(mask::RETRY_CNT).then_some(reply.retry_cnt),
        rnr_timer: RnrTimer::from_code(reply.min_rnr_timer).filter(|_| has(mask::MIN_RNR_TIMER)),
        rnr_retries: has(mask::RNR_RETRY).then_some(reply.rnr_retry),
        ..QpAttributes::default()
    }
}

fn decode_path(path: &ucma::PathAttr) -> AddressVector {
    AddressVector {
        port: path.port_num,
        dest_lid: path.dlid,
        service_level: path.sl,
        source_path_bits: path.src_path_bits,
        static_rate: path.static_rate,
        route: (path.is_global != 0).then_some(GlobalRoute {
            dest_gid: Gid(path.grh.dgid),
            source_gid_index: path.grh.sgid_index,
            hop_limit: path.grh.hop_limit,
            traffic_class: path.grh.traffic_class,
            flow_label: path.grh.flow_label,
        }),
    }
}
