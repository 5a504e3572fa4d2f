//! Copies between the kernel's structs and the header's, which rdma-core's own librdmacm calls.

use crate::abi::{self, copy_fields};
use rdma_verbs_sys::ucma;

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_ah_attr_from_kern(to: &mut abi::AhAttr, from: &ucma::PathAttr) {
    to.grh.dgid = abi::Gid(from.grh.dgid);
    copy_fields!(to.grh, from.grh; flow_label sgid_index hop_limit traffic_class);
    copy_fields!(to, from; dlid sl src_path_bits static_rate is_global port_num);
}

/// The caller has set `qp_state`.
#[unsafe(no_mangle)]
extern "C" fn ibv_copy_qp_attr_from_kern(to: &mut abi::QpAttr, from: &ucma::QpAttr) {
    ibv_copy_ah_attr_from_kern(&mut to.ah_attr, &from.ah_attr);
    ibv_copy_ah_attr_from_kern(&mut to.alt_ah_attr, &from.alt_ah_attr);
    copy_fields!(to.cap, from; max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data);
    copy_fields! { to, from;
        cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags
        pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic
        min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout
    }
}

macro_rules! copy_path_record {
    ($to:expr, $from:expr) => {
        copy_fields! { $to, $from;
            dlid slid raw_traffic flow_label reversible mtu pkey hop_limit traffic_class numb_path
            sl mtu_selector rate_selector rate packet_life_time_selector packet_life_time preference
        }
    };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_path_rec_from_kern(to: &mut abi::PathRecord, from: &abi::KernelPathRecord) {
    (to.dgid.0, to.sgid.0) = (from.dgid, from.sgid);
    copy_path_record!(to, from);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_path_rec_to_kern(to: &mut abi::KernelPathRecord, from: &abi::PathRecord) {
    (to.dgid, to.sgid) = (from.dgid.0, from.sgid.0);
    copy_path_record!(to, from);
}
