//! `ibv_qp_attr` and its mask, to and from the raw level's attributes.

use super::address::{decode_path, encode_path};
use crate::abi::{self, *};
use crate::boundary::{invalid, narrow, only_bits};
use rdma_verbs::{Access, AckTimeout, Mtu, QpAttributes, QpState, Result, RnrTimer};

const VERB: &str = "modify_qp";

/// Programs draw 32 random bits, and the kernel keeps 24.
const PSN_BITS: u32 = 0xff_ffff;

fn timer<T>(name: &str, code: u8, from_code: fn(u8) -> Option<T>) -> Result<T> {
    from_code(code).ok_or_else(|| invalid(VERB, format_args!("{name} is {code}, but at most 31")))
}

/// Each line has a bit, its field at both ends, and how the value goes in and out.
macro_rules! attributes {
    ($($bit:ident: $c:ident, $raw:ident, |$value:ident| $decode:expr, $encode:expr;)*) => {
        pub fn decode(attr: &abi::QpAttr, mask: u32) -> Result<QpAttributes> {
            // The current state is only a hint.
            only_bits(VERB, "attr_mask", mask.into(), IBV_QP_CUR_STATE $(| $bit)*)?;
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
    IBV_QP_STATE: qp_state, state, |v| QpState(narrow(VERB, "qp_state", v)?), v.0.into();
    IBV_QP_EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify, awaits_drain, |v| v != 0, v.into();
    IBV_QP_ACCESS_FLAGS: qp_access_flags, access, |v| Access::from_bits_truncate(v), v.bits();
    IBV_QP_PKEY_INDEX: pkey_index, pkey_index, |v| v, v;
    IBV_QP_PORT: port_num, port, |v| v, v;
    IBV_QP_QKEY: qkey, qkey, |v| v, v;
    IBV_QP_AV: ah_attr, path, |v| decode_path(&v), encode_path(v);
    IBV_QP_PATH_MTU: path_mtu, path_mtu, |v| Mtu(narrow(VERB, "path_mtu", v)?), v.0.into();
    IBV_QP_TIMEOUT: timeout, ack_timeout, |v| timer("timeout", v, AckTimeout::from_code)?, v.code();
    IBV_QP_RETRY_CNT: retry_cnt, retries, |v| v, v;
    IBV_QP_RNR_RETRY: rnr_retry, rnr_retries, |v| v, v;
    IBV_QP_RQ_PSN: rq_psn, recv_psn, |v| v & PSN_BITS, v;
    IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic, initiator_depth, |v| v, v;
    IBV_QP_MIN_RNR_TIMER: min_rnr_timer, rnr_timer,
        |v| timer("min_rnr_timer", v, RnrTimer::from_code)?, v.code();
    IBV_QP_SQ_PSN: sq_psn, send_psn, |v| v & PSN_BITS, v;
    IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic, responder_depth, |v| v, v;
    IBV_QP_DEST_QPN: dest_qp_num, dest_qp_number, |v| v, v;
}
