//! The objects that are made from a context, and their attributes.

use super::{Gid, Opaque};
use libc::{pthread_cond_t, pthread_mutex_t};

crate::c_declarations! {
    constants {
        IBV_ACCESS_HUGETLB = 1 << 7, IBV_ACCESS_OPTIONAL_RANGE = 0x3ff0_0000,
        IBV_REREG_MR_CHANGE_TRANSLATION = 1, IBV_REREG_MR_CHANGE_PD = 2,
        IBV_REREG_MR_CHANGE_ACCESS = 4,
        IBV_MW_TYPE_1 = 1, IBV_MW_TYPE_2 = 2,
        IBV_WC_STANDARD_FLAGS = 0x7f, IBV_CQ_INIT_ATTR_MASK_FLAGS = 1,
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1,
        IBV_SRQ_MAX_WR = 1, IBV_SRQ_LIMIT = 2, IBV_SRQ_INIT_ATTR_TYPE = 1, IBV_SRQ_INIT_ATTR_PD = 2,
        IBV_SRQT_BASIC = 0,
        IBV_QP_INIT_ATTR_PD = 1, IBV_QP_INIT_ATTR_CREATE_FLAGS = 1 << 2,
        IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
        IBV_QP_EX_WITH_RDMA_WRITE = 1 << 0, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
        IBV_QP_EX_WITH_SEND = 1 << 2, IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
        IBV_QP_EX_WITH_RDMA_READ = 1 << 4, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
        IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6, IBV_QP_EX_WITH_LOCAL_INV = 1 << 7,
        IBV_QP_EX_WITH_BIND_MW = 1 << 8, IBV_QP_EX_WITH_SEND_WITH_INV = 1 << 9,
        IBV_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
        IBV_QP_STATE = 1 << 0, IBV_QP_CUR_STATE = 1 << 1, IBV_QP_EN_SQD_ASYNC_NOTIFY = 1 << 2,
        IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20,
    }

    Pd = "struct ibv_pd" {
        context: Opaque, handle: u32,
    }

    Mr<P> = "struct ibv_mr" {
        context: Opaque, pd: P::Pd, addr: *mut u8, length: usize, handle: u32,
        lkey: u32, rkey: u32,
    }

    Mw<P> = "struct ibv_mw" {
        context: Opaque, pd: P::Pd, rkey: u32, handle: u32, kind as "type": u32,
    }

    Ah<P> = "struct ibv_ah" {
        context: Opaque, pd: P::Pd, handle: u32,
    }

    GlobalRoute = "struct ibv_global_route" {
        dgid: Gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }

    AhAttr = "struct ibv_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8,
    }

    Channel = "struct ibv_comp_channel" {
        context: Opaque, fd: i32, refcnt: i32,
    }

    Cq<P> = "struct ibv_cq_ex" {
        context: Opaque, channel: P::Channel, cq_context: Opaque, handle: u32,
        cqe: u32, mutex: pthread_mutex_t, cond: pthread_cond_t, comp_events_completed: u32,
        async_events_completed: u32, comp_mask: u32, status: u32, wr_id: u64, start_poll: Opaque,
        next_poll: Opaque, end_poll: Opaque, read_opcode: Opaque, read_vendor_err: Opaque,
        read_byte_len: Opaque, read_imm_data: Opaque, read_qp_num: Opaque, read_src_qp: Opaque,
        read_wc_flags: Opaque, read_slid: Opaque, read_sl: Opaque, read_dlid_path_bits: Opaque,
        read_completion_ts: Opaque, read_cvlan: Opaque, read_flow_tag: Opaque, read_tm_info: Opaque,
        read_completion_wallclock_ns: Opaque,
    }

    CqInitAttr<P> = "struct ibv_cq_init_attr_ex" {
        cqe: u32, cq_context: Opaque, channel: P::Channel, comp_vector: u32,
        wc_flags: u64, comp_mask: u32, flags: u32, parent_domain: Opaque,
    }

    Srq<P> = "struct ibv_srq" {
        context: Opaque, srq_context: Opaque, pd: P::Pd, handle: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }

    SrqAttr = "struct ibv_srq_attr" {
        max_wr: u32, max_sge: u32, srq_limit: u32,
    }

    SrqInitAttr = "struct ibv_srq_init_attr" {
        srq_context: Opaque, attr: SrqAttr,
    }

    SrqInitAttrEx<P> = "struct ibv_srq_init_attr_ex" {
        srq_context: Opaque, attr: SrqAttr, comp_mask: u32, srq_type: u32,
        pd: P::Pd, xrcd: Opaque, cq: Opaque, tm_cap: [u32; 2],
    }

    QpBase<P> = "struct ibv_qp" {
        context: Opaque, qp_context: Opaque, pd: P::Pd,
        send_cq: P::Cq, recv_cq: P::Cq,
        srq: P::Srq, handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }

    Qp<P> = "struct ibv_qp_ex" {
        qp_base: QpBase<P>, comp_mask: u64, wr_id: u64, wr_flags: u32, wr_atomic_cmp_swp: Opaque,
        wr_atomic_fetch_add: Opaque, wr_bind_mw: Opaque, wr_local_inv: Opaque, wr_rdma_read: Opaque,
        wr_rdma_write: Opaque, wr_rdma_write_imm: Opaque, wr_send: Opaque, wr_send_imm: Opaque,
        wr_send_inv: Opaque, wr_send_tso: Opaque, wr_set_ud_addr: Opaque, wr_set_xrc_srqn: Opaque,
        wr_set_inline_data: Opaque, wr_set_inline_data_list: Opaque, wr_set_sge: Opaque,
        wr_set_sge_list: Opaque, wr_start: Opaque, wr_complete: Opaque, wr_abort: Opaque,
        wr_atomic_write: Opaque,
    }

    QpCap = "struct ibv_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }

    QpInitAttr<P> = "struct ibv_qp_init_attr" {
        qp_context: Opaque, send_cq: P::Cq, recv_cq: P::Cq,
        srq: P::Srq, cap: QpCap, qp_type: u32, sq_sig_all: u32,
    }

    QpInitAttrEx<P> = "struct ibv_qp_init_attr_ex" {
        qp_context: Opaque, send_cq: P::Cq, recv_cq: P::Cq,
        srq: P::Srq, cap: QpCap, qp_type: u32, sq_sig_all: u32, comp_mask: u32,
        pd: P::Pd, xrcd: Opaque, create_flags: u32, max_tso_header: u16,
        rwq_ind_tbl: Opaque, rx_hash_conf: [u64; 3], source_qpn: u32, send_ops_flags: u64,
    }

    QpAttr = "struct ibv_qp_attr" {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: QpCap,
        ah_attr: AhAttr, alt_ah_attr: AhAttr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
}
