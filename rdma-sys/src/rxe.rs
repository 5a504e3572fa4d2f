//! The soft-RoCE driver: its mapped rings, and the replies that locate them.

use crate::declare::abi;

abi! {
    /// The start of every ring. Slots follow it directly.
    struct QueueHeader = "struct rxe_queue_buf" {
        log2_elem_size: u32,
        index_mask: u32,
        pad_1: [u32; 30],
        producer_index: u32,
        pad_2: [u32; 31],
        consumer_index: u32,
        pad_3: [u32; 31],
    }

    /// One piece of a scatter list.
    struct Sge = "struct rxe_sge" {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    /// Progress through a payload. The scatter list or inline data follows it directly.
    struct DmaInfo = "struct rxe_dma_info" {
        length: u32,
        resid: u32,
        cur_sge: u32,
        num_sge: u32,
        sge_offset: u32,
        reserved: u32,
    }

    /// The target of an RDMA read or write.
    struct Rdma = "__typeof__(((struct rxe_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
        reserved: u32,
    }

    /// The target and operands of an atomic.
    struct Atomic = "__typeof__(((struct rxe_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
        reserved: u32,
    }

    /// The receiver of a datagram.
    struct Datagram = "__typeof__(((struct rxe_send_wr *)0)->wr.ud)" {
        remote_qpn: u32,
        remote_qkey: u32,
        pkey_index: u16,
        reserved: u16,
        ah_num: u32,
        pad: [u32; 4],
        /// Opaque, and used only if `ah_num` is 0.
        av: [u32; 22],
    }

    /// The binding of a memory window. `rkey` is its next key.
    struct Bind = "__typeof__(((struct rxe_send_wr *)0)->wr.mw)" {
        addr: u64,
        length: u64,
        mr_lkey: u32,
        mw_rkey: u32,
        rkey: u32,
        access: u32,
    }

    /// The part of a send request that depends on its opcode.
    union SendOperands = "__typeof__(((struct rxe_send_wr *)0)->wr)" {
        rdma: Rdma,
        atomic: Atomic,
        ud: Datagram,
        mw: Bind,
    }

    /// A send request.
    slot SendWr = "struct rxe_send_wr" {
        wr_id: u64,
        reserved: u32,
        opcode: u32,
        send_flags: u32,
        /// Big-endian immediate data, or the key to invalidate.
        ex: u32,
        wr: SendOperands,
    }

    /// The head of a send ring slot.
    slot SendWqe = "struct rxe_send_wqe" {
        wr: SendWr,
        status: u32,
        state: u32,
        iova: u64,
        mask: u32,
        first_psn: u32,
        last_psn: u32,
        ack_length: u32,
        ssn: u32,
        has_rd_atomic: u32,
        dma: DmaInfo,
    }

    /// The head of a receive ring slot.
    struct RecvWqe = "struct rxe_recv_wqe" {
        wr_id: u64,
        reserved: u32,
        padding: u32,
        dma: DmaInfo,
    }

    /// Where to map a ring on the command descriptor.
    struct MmapInfo = "struct mminfo" {
        offset: u64,
        size: u32,
        pad: u32,
    }

    /// Driver data in the reply to `CreateCq`.
    struct CreateCqResp = "struct rxe_create_cq_resp" {
        mi: MmapInfo,
    }

    /// Driver data in the reply to `ResizeCq`.
    struct ResizeCqResp = "struct rxe_resize_cq_resp" {
        mi: MmapInfo,
    }

    /// Driver data in the reply to `CreateAh`.
    struct CreateAhResp = "struct rxe_create_ah_resp" {
        ah_num: u32,
        reserved: u32,
    }

    /// Driver data in the reply to `CreateQp`.
    struct CreateQpResp = "struct rxe_create_qp_resp" {
        rq_mi: MmapInfo,
        sq_mi: MmapInfo,
    }

    /// Driver data in the reply to `CreateSrq`.
    struct CreateSrqResp = "struct rxe_create_srq_resp" {
        mi: MmapInfo,
        srq_num: u32,
        reserved: u32,
    }
}

/// The id that nldev reports for the driver, and that its ioctls carry.
pub const DRIVER_ID: u32 = crate::uverbs::driver_id::RXE;

/// The version of the layouts above. No public header has it; each device reports its own.
pub const ABI_VERSION: u64 = 2;
