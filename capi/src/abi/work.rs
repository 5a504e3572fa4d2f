//! Work requests and completions.

use crate::object::Handle;
use crate::verbs;
use rdma_verbs::raw::Sge;

super::declare! {
    work_conditions;

    constants {
        IBV_WR_RDMA_WRITE = 0, IBV_WR_RDMA_WRITE_WITH_IMM = 1, IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4, IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6, IBV_WR_LOCAL_INV = 7, IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WC_GRH = 1,
    }

    Wc = "struct ibv_wc" {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8,
        dlid_path_bits: u8,
    }

    RecvWr = "struct ibv_recv_wr" {
        wr_id: u64, next: *const RecvWr, sg_list: *const Sge, num_sge: u32,
    }

    SendWr = "struct ibv_send_wr" {
        wr_id: u64, next: *const SendWr, sg_list: *const Sge, num_sge: u32, opcode: u32,
        send_flags: u32, imm_data: u32, wr: Operands, qp_type: u32, bind_mw: Bind,
    }

    BindInfo = "struct ibv_mw_bind_info" {
        mr: Option<Handle<verbs::Mr>>, addr: u64, length: u64, mw_access_flags: u32,
    }

    MwBind = "struct ibv_mw_bind" {
        wr_id: u64, send_flags: u32, bind_info: BindInfo,
    }

    DataBuf = "struct ibv_data_buf" {
        addr: *const u8, length: usize,
    }

    Rdma = "typeof(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64, rkey: u32,
    }

    Atomic = "typeof(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64, compare_add: u64, swap: u64, rkey: u32,
    }

    Ud = "typeof(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: Option<Handle<verbs::Ah>>, remote_qpn: u32, remote_qkey: u32,
    }

    Bind = "typeof(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: Option<Handle<verbs::Mw>>, rkey: u32, bind_info: BindInfo,
    }
}

/// The part of a send request that its opcode and its queue pair's type give a meaning.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Operands {
    pub rdma: Rdma,
    pub atomic: Atomic,
    pub ud: Ud,
}
