//! Work requests and completions.

use super::Operands;

crate::c_declarations! {
    constants {
        IBV_WR_RDMA_WRITE = 0, IBV_WR_RDMA_WRITE_WITH_IMM = 1, IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4, IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6, IBV_WR_LOCAL_INV = 7, IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WC_GRH = 1, IBV_WC_WITH_INV = 1 << 3,
    }

    Wc = "struct ibv_wc" {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8,
        dlid_path_bits: u8,
    }

    RecvWr<P> = "struct ibv_recv_wr" {
        wr_id: u64, next: *const RecvWr<P>, sg_list: *const P::Piece, num_sge: u32,
    }

    SendWr<P> = "struct ibv_send_wr" {
        wr_id: u64, next: *const SendWr<P>, sg_list: *const P::Piece, num_sge: u32, opcode: u32,
        send_flags: u32, imm_data: u32, wr: Operands<P>, qp_type: u32, bind_mw: Bind<P>,
    }

    BindInfo<P> = "struct ibv_mw_bind_info" {
        mr: P::Mr, addr: u64, length: u64, mw_access_flags: u32,
    }

    MwBind<P> = "struct ibv_mw_bind" {
        wr_id: u64, send_flags: u32, bind_info: BindInfo<P>,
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

    Ud<P> = "typeof(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: P::Ah, remote_qpn: u32, remote_qkey: u32,
    }

    Bind<P> = "typeof(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: P::Mw, rkey: u32, bind_info: BindInfo<P>,
    }
}
