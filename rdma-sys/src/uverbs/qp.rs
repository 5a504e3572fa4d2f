//! Queue pairs.

use super::command::{commands, number};
use crate::declare::abi;

abi! {
    /// Makes a queue pair.
    struct CreateQp = "struct ib_uverbs_create_qp" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        sq_sig_all: u8,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
    }

    /// The reply to [`CreateQp`].
    struct CreateQpResp = "struct ib_uverbs_create_qp_resp" {
        qp_handle: u32,
        qpn: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        reserved: u32,
    }

    /// The path to a peer.
    struct QpDest = "struct ib_uverbs_qp_dest" {
        dgid: [u8; 16],
        flow_label: u32,
        dlid: u16,
        reserved: u16,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    /// Sets the attributes that `attr_mask` names.
    struct ModifyQp = "struct ib_uverbs_modify_qp" {
        dest: QpDest,
        alt_dest: QpDest,
        qp_handle: u32,
        attr_mask: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        en_sqd_async_notify: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 2],
    }

    /// Asks for a queue pair's attributes.
    struct QueryQp = "struct ib_uverbs_query_qp" {
        response: u64,
        qp_handle: u32,
        attr_mask: u32,
    }

    /// The reply to [`QueryQp`].
    struct QueryQpResp = "struct ib_uverbs_query_qp_resp" {
        dest: QpDest,
        alt_dest: QpDest,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        sq_sig_all: u8,
        reserved: [u8; 5],
    }

    /// Destroys a queue pair.
    struct DestroyQp = "struct ib_uverbs_destroy_qp" {
        response: u64,
        qp_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroyQp`].
    struct DestroyQpResp = "struct ib_uverbs_destroy_qp_resp" {
        events_reported: u32,
    }

    /// Transports.
    constants qp_type: u8 = "IB_UVERBS_QPT_" {
        RC = 2,
        UC = 3,
        UD = 4,
    }

    /// Opcodes of send requests.
    constants wr_opcode: u32 = "IB_UVERBS_WR_" {
        RDMA_WRITE = 0,
        RDMA_WRITE_WITH_IMM = 1,
        SEND = 2,
        SEND_WITH_IMM = 3,
        RDMA_READ = 4,
        ATOMIC_CMP_AND_SWP = 5,
        ATOMIC_FETCH_AND_ADD = 6,
        LOCAL_INV = 7,
        BIND_MW = 8,
        SEND_WITH_INV = 9,
    }
}

commands! {
    CreateQp => CreateQpResp = number::CREATE_QP;
    ModifyQp => () = number::MODIFY_QP;
    QueryQp => QueryQpResp = number::QUERY_QP;
    DestroyQp => DestroyQpResp = number::DESTROY_QP;
}
