//! `ibv_qp_attr` and `ibv_ah_attr`, to and from the contract's types. The `system` provider and the
//! C library each need both directions.

use crate::contract::{
    Access, AckTimeout, AddressVector, Error, ErrorKind, Gid, GlobalRoute, Mtu, QpAttributes,
    QpState, Result, RnrTimer,
};
use rdma_verbs_sys::libibverbs::{self as abi, *};

/// Programs draw 32 random bits, and the kernel keeps 24.
const PSN_BITS: u32 = 0xff_ffff;

fn narrow(verb: &'static str, name: &str, value: u32) -> Result<u8> {
    value.try_into().map_err(|_| {
        Error::new(ErrorKind::InvalidArgument, verb, format_args!("{name} cannot be {value}"))
    })
}

fn timer<T>(verb: &'static str, name: &str, code: u8, from_code: fn(u8) -> Option<T>) -> Result<T> {
    from_code(code).ok_or_else(|| {
        let message = format_args!("{name} is {code}, but at most 31");
        Error::new(ErrorKind::InvalidArgument, verb, message)
    })
}

/// Each line has a bit, its field at both ends, and how the value goes in and out.
macro_rules! attributes {
    ($verb:ident; $($bit:ident: $c:ident, $raw:ident, |$value:ident| $decode:expr, $encode:expr;)*) => {
        /// The bits of all that [`QpAttributes`] has.
        pub const EVERY_ATTRIBUTE: u32 = 0 $(| $bit)*;

        /// The attributes that `mask` names.
        pub fn decode($verb: &'static str, attr: &abi::QpAttr, mask: u32) -> Result<QpAttributes> {
            let mut attributes = QpAttributes::default();
            $(if mask & $bit != 0 {
                let $value = attr.$c;
                attributes.$raw = Some($decode);
            })*
            Ok(attributes)
        }

        /// With the mask of those that are set.
        pub fn encode(attributes: &QpAttributes) -> (abi::QpAttr, u32) {
            let (mut attr, mut mask) = (abi::QpAttr::default(), 0);
            $(if let Some($value) = attributes.$raw {
                attr.$c = $encode;
                mask |= $bit;
            })*
            (attr, mask)
        }
    };
}

attributes! {
    verb;
    IBV_QP_STATE: qp_state, state, |v| QpState(narrow(verb, "qp_state", v)?), v.0.into();
    IBV_QP_EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify, awaits_drain, |v| v != 0, v.into();
    IBV_QP_ACCESS_FLAGS: qp_access_flags, access, |v| Access::from_bits_truncate(v), v.bits();
    IBV_QP_PKEY_INDEX: pkey_index, pkey_index, |v| v, v;
    IBV_QP_PORT: port_num, port, |v| v, v;
    IBV_QP_QKEY: qkey, qkey, |v| v, v;
    IBV_QP_AV: ah_attr, path, |v| decode_path(&v), encode_path(v);
    IBV_QP_PATH_MTU: path_mtu, path_mtu, |v| Mtu(narrow(verb, "path_mtu", v)?), v.0.into();
    IBV_QP_TIMEOUT: timeout, ack_timeout, |v| timer(verb, "timeout", v, AckTimeout::from_code)?, v.code();
    IBV_QP_RETRY_CNT: retry_cnt, retries, |v| v, v;
    IBV_QP_RNR_RETRY: rnr_retry, rnr_retries, |v| v, v;
    IBV_QP_RQ_PSN: rq_psn, recv_psn, |v| v & PSN_BITS, v;
    IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic, initiator_depth, |v| v, v;
    IBV_QP_MIN_RNR_TIMER: min_rnr_timer, rnr_timer,
        |v| timer(verb, "min_rnr_timer", v, RnrTimer::from_code)?, v.code();
    IBV_QP_SQ_PSN: sq_psn, send_psn, |v| v & PSN_BITS, v;
    IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic, responder_depth, |v| v, v;
    IBV_QP_DEST_QPN: dest_qp_num, dest_qp_number, |v| v, v;
}

/// The path that a C struct describes.
pub fn decode_path(attr: &abi::AhAttr) -> AddressVector {
    let abi::GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
    AddressVector {
        port: attr.port_num,
        route: (attr.is_global != 0).then_some(GlobalRoute {
            dest_gid: Gid(dgid.0),
            source_gid_index: sgid_index,
            hop_limit,
            traffic_class,
            flow_label,
        }),
        dest_lid: attr.dlid,
        service_level: attr.sl,
        source_path_bits: attr.src_path_bits,
        static_rate: attr.static_rate,
    }
}

/// A path as its C struct.
pub fn encode_path(path: AddressVector) -> abi::AhAttr {
    let route = |route: GlobalRoute| abi::GlobalRoute {
        dgid: abi::Gid(route.dest_gid.0),
        flow_label: route.flow_label,
        sgid_index: route.source_gid_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
    };
    abi::AhAttr {
        grh: path.route.map(route).unwrap_or_default(),
        dlid: path.dest_lid,
        sl: path.service_level,
        src_path_bits: path.source_path_bits,
        static_rate: path.static_rate,
        is_global: path.route.is_some().into(),
        port_num: path.port,
    }
}
