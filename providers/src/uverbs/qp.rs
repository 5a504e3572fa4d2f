//! Queue pairs.

use super::doorbell::Doorbell;
use super::driver::Driver;
use super::file::DriverReply;
use super::handle::Handle;
use super::pd::ProtectionDomain;
use crate::contract::{
    self, Access, AckTimeout, AddressVector, Gid, GlobalRoute, Mtu, QpAttributes, QpRequest,
    QpState, QueueLimits, Result, RnrTimer, downcast,
};
use rdma_verbs_sys::uverbs::{
    AttachMcast, CreateQp, DestroyQp, DetachMcast, ModifyQp, QpDest, QueryQp, QueryQpResp,
    qp_attr_mask as mask,
};

/// The control end of a queue pair.
pub(crate) struct QueuePair {
    handle: Handle,
    number: u32,
    limits: QueueLimits,
}

impl QueuePair {
    pub(crate) fn new<D: Driver, Out: DriverReply>(
        pd: &ProtectionDomain,
        request: &QpRequest<'_>,
    ) -> Result<(Self, Out)> {
        const VERB: &str = "create_qp";
        let cq_handle = |cq: &dyn contract::CompletionQueue| {
            downcast::<D::CompletionQueue>(VERB, cq).map(|cq| cq.as_ref().handle.id)
        };
        let srq = request.srq.map(|srq| downcast::<D::SharedRecvQueue>(VERB, srq)).transpose()?;
        let limits = request.limits;
        let request = CreateQp {
            user_handle: request.token,
            qp_type: request.qp_type.0,
            pd_handle: pd.handle.id,
            send_cq_handle: cq_handle(request.send_cq)?,
            recv_cq_handle: cq_handle(request.recv_cq)?,
            is_srq: srq.is_some().into(),
            srq_handle: srq.map_or(0, |srq| srq.as_ref().handle.id),
            max_send_wr: limits.send_depth,
            max_recv_wr: limits.recv_depth,
            max_send_sge: limits.send_pieces,
            max_recv_sge: limits.recv_pieces,
            max_inline_data: limits.inline_bytes,
            ..Default::default()
        };
        let (reply, driver) = pd.file().call_driver(VERB, &request)?;
        let qp = Self {
            handle: Handle::new(pd.file(), reply.qp_handle, |file, qp_handle| {
                file.call("destroy_qp", &DestroyQp { qp_handle, ..Default::default() }).map(drop)
            }),
            number: reply.qpn,
            limits: QueueLimits {
                send_depth: reply.max_send_wr,
                recv_depth: reply.max_recv_wr,
                send_pieces: reply.max_send_sge,
                recv_pieces: reply.max_recv_sge,
                inline_bytes: reply.max_inline_data,
            },
        };
        Ok((qp, driver))
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    /// The limits that the kernel replied with.
    pub(crate) fn limits(&self) -> QueueLimits {
        self.limits
    }

    pub(crate) fn doorbell(&self) -> Doorbell {
        Doorbell::new(&self.handle.file, self.handle.id)
    }

    pub(crate) fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.handle.file.call("modify_qp", &encode(self.handle.id, attributes))
    }

    pub(crate) fn query(&self) -> Result<QpAttributes> {
        let request =
            QueryQp { qp_handle: self.handle.id, attr_mask: QUERIED, ..Default::default() };
        self.handle.file.call("query_qp", &request).map(|reply| decode(&reply))
    }

    pub(crate) fn attach(&self, Gid(gid): Gid, mlid: u16) -> Result<()> {
        let request = AttachMcast { gid, qp_handle: self.handle.id, mlid, reserved: 0 };
        self.handle.file.call("attach_mcast", &request)
    }

    pub(crate) fn detach(&self, Gid(gid): Gid, mlid: u16) -> Result<()> {
        let request = DetachMcast { gid, qp_handle: self.handle.id, mlid, reserved: 0 };
        self.handle.file.call("detach_mcast", &request)
    }

    pub(crate) fn destroy(self) -> Result<()> {
        self.handle.destroy()
    }
}

/// The bits of every field of [`QpAttributes`].
const QUERIED: u32 = mask::STATE
    | mask::PORT
    | mask::PKEY_INDEX
    | mask::ACCESS_FLAGS
    | mask::AV
    | mask::PATH_MTU
    | mask::DEST_QPN
    | mask::RQ_PSN
    | mask::SQ_PSN
    | mask::MAX_QP_RD_ATOMIC
    | mask::MAX_DEST_RD_ATOMIC
    | mask::TIMEOUT
    | mask::RETRY_CNT
    | mask::MIN_RNR_TIMER
    | mask::RNR_RETRY
    | mask::QKEY
    | mask::EN_SQD_ASYNC_NOTIFY;

/// Collects the bits of the attributes that are given.
struct Given(u32);

impl Given {
    fn take<T: Default>(&mut self, bit: u32, value: Option<T>) -> T {
        value.inspect(|_| self.0 |= bit).unwrap_or_default()
    }
}

fn encode(qp_handle: u32, change: &QpAttributes) -> ModifyQp {
    let mut given = Given(0);
    ModifyQp {
        qp_handle,
        qp_state: given.take(mask::STATE, change.state).0,
        port_num: given.take(mask::PORT, change.port),
        pkey_index: given.take(mask::PKEY_INDEX, change.pkey_index),
        qp_access_flags: given.take(mask::ACCESS_FLAGS, change.access).bits(),
        dest: given.take(mask::AV, change.path.map(encode_path)),
        path_mtu: given.take(mask::PATH_MTU, change.path_mtu).0,
        dest_qp_num: given.take(mask::DEST_QPN, change.dest_qp_number),
        rq_psn: given.take(mask::RQ_PSN, change.recv_psn),
        sq_psn: given.take(mask::SQ_PSN, change.send_psn),
        max_rd_atomic: given.take(mask::MAX_QP_RD_ATOMIC, change.initiator_depth),
        max_dest_rd_atomic: given.take(mask::MAX_DEST_RD_ATOMIC, change.responder_depth),
        timeout: given.take(mask::TIMEOUT, change.ack_timeout.map(AckTimeout::code)),
        retry_cnt: given.take(mask::RETRY_CNT, change.retries),
        min_rnr_timer: given.take(mask::MIN_RNR_TIMER, change.rnr_timer.map(RnrTimer::code)),
        rnr_retry: given.take(mask::RNR_RETRY, change.rnr_retries),
        qkey: given.take(mask::QKEY, change.qkey),
        en_sqd_async_notify: given.take(mask::EN_SQD_ASYNC_NOTIFY, change.awaits_drain).into(),
        attr_mask: given.0,
        ..Default::default()
    }
}

fn decode(reply: &QueryQpResp) -> QpAttributes {
    QpAttributes {
        state: Some(QpState(reply.qp_state)),
        port: Some(reply.port_num),
        pkey_index: Some(reply.pkey_index),
        access: Some(Access::from_bits_retain(reply.qp_access_flags)),
        path: Some(decode_path(&reply.dest)),
        path_mtu: Some(Mtu(reply.path_mtu)),
        dest_qp_number: Some(reply.dest_qp_num),
        recv_psn: Some(reply.rq_psn),
        send_psn: Some(reply.sq_psn),
        initiator_depth: Some(reply.max_rd_atomic),
        responder_depth: Some(reply.max_dest_rd_atomic),
        ack_timeout: AckTimeout::from_code(reply.timeout),
        retries: Some(reply.retry_cnt),
        rnr_timer: RnrTimer::from_code(reply.min_rnr_timer),
        rnr_retries: Some(reply.rnr_retry),
        qkey: Some(reply.qkey),
        awaits_drain: Some(reply.sq_draining != 0),
    }
}

pub(super) fn encode_path(path: AddressVector) -> QpDest {
    let local = QpDest {
        port_num: path.port,
        dlid: path.dest_lid,
        sl: path.service_level,
        src_path_bits: path.source_path_bits,
        static_rate: path.static_rate,
        ..Default::default()
    };
    path.route.map_or(local, |route| QpDest {
        is_global: 1,
        dgid: route.dest_gid.0,
        sgid_index: route.source_gid_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        flow_label: route.flow_label,
        ..local
    })
}

fn decode_path(dest: &QpDest) -> AddressVector {
    AddressVector {
        port: dest.port_num,
        dest_lid: dest.dlid,
        service_level: dest.sl,
        source_path_bits: dest.src_path_bits,
        static_rate: dest.static_rate,
        route: (dest.is_global != 0).then_some(GlobalRoute {
            dest_gid: Gid(dest.dgid),
            source_gid_index: dest.sgid_index,
            hop_limit: dest.hop_limit,
            traffic_class: dest.traffic_class,
            flow_label: dest.flow_label,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mask_names_exactly_the_attributes_given() {
        let change =
            QpAttributes { state: Some(QpState::RESET), retries: Some(0), ..Default::default() };
        assert_eq!(encode(1, &change).attr_mask, mask::STATE | mask::RETRY_CNT);
        assert_eq!(encode(1, &decode(&QueryQpResp::default())).attr_mask, QUERIED);
    }
}
