//! The soft-iWARP driver: its mapped rings, and the replies that locate them.

use crate::declare::abi;

abi! {
    /// One piece of a scatter list.
    struct Sge = "struct siw_sge" {
        laddr: u64,
        length: u32,
        lkey: u32,
    }

    /// An entry of a send ring. Inline data lies over every piece but the first, which has its length.
    struct Sqe = "struct siw_sqe" {
        id: u64,
        flags: u16,
        num_sge: u8,
        opcode: u8,
        /// The target's key, or the key to invalidate.
        rkey: u32,
        raddr: u64,
        sge: [Sge; limit::MAX_SGE as usize],
    }

    /// An entry of a receive ring.
    struct Rqe = "struct siw_rqe" {
        id: u64,
        flags: u16,
        num_sge: u8,
        opcode: u8,
        unused: u32,
        sge: [Sge; limit::MAX_SGE as usize],
    }

    /// An entry of a completion ring.
    struct Cqe = "struct siw_cqe" {
        id: u64,
        flags: u8,
        opcode: u8,
        status: u16,
        bytes: u32,
        imm_data: u64,
        qp_id: u64,
    }

    /// Arms a completion queue. It follows the ring's last entry.
    struct CqCtrl = "struct siw_cq_ctrl" {
        flags: u32,
        pad: u32,
    }

    /// Driver data in the reply to `GetContext`.
    struct AllocContextResp = "struct siw_uresp_alloc_ctx" {
        dev_id: u32,
        pad: u32,
    }

    /// Driver data for `RegMr`.
    struct RegMr = "struct siw_ureq_reg_mr" {
        /// The low 8 bits of both keys.
        stag_key: u8,
        reserved: [u8; 3],
        pad: u32,
    }

    /// Driver data in the reply to `RegMr`.
    struct RegMrResp = "struct siw_uresp_reg_mr" {
        stag: u32,
        pad: u32,
    }

    /// Driver data in the reply to `CreateCq`. A key is an offset to map on the command descriptor.
    struct CreateCqResp = "struct siw_uresp_create_cq" {
        cq_id: u32,
        num_cqe: u32,
        cq_key: u64,
    }

    /// Driver data in the reply to `CreateQp`.
    struct CreateQpResp = "struct siw_uresp_create_qp" {
        qp_id: u32,
        num_sqe: u32,
        num_rqe: u32,
        pad: u32,
        sq_key: u64,
        rq_key: u64,
    }

    /// Driver data in the reply to `CreateSrq`.
    struct CreateSrqResp = "struct siw_uresp_create_srq" {
        num_rqe: u32,
        pad: u32,
        srq_key: u64,
    }

    /// What one entry holds.
    constants limit: u32 = "SIW_" {
        MAX_SGE = 6,
        MAX_INLINE = 80,
    }

    /// The operation of a request or a completion.
    constants opcode: u8 = "SIW_OP_" {
        WRITE = 0,
        READ = 1,
        SEND = 3,
        SEND_REMOTE_INV = 5,
        RECEIVE = 8,
    }

    /// The flags of an entry.
    constants flags: u16 = "SIW_WQE_" {
        /// The entry is its reader's, who clears the flags to give it back.
        VALID = 1,
        INLINE = 1 << 1,
        SIGNALLED = 1 << 2,
        SOLICITED = 1 << 3,
        READ_FENCE = 1 << 4,
    }

    /// Values of [`CqCtrl::flags`].
    constants notify: u32 = "SIW_NOTIFY_" {
        ALL = 7,
    }

    /// How a request ended.
    constants status: u16 = "SIW_WC_" {
        SUCCESS = 0,
        LOC_LEN_ERR = 1,
        LOC_PROT_ERR = 2,
        LOC_QP_OP_ERR = 3,
        WR_FLUSH_ERR = 4,
        BAD_RESP_ERR = 5,
        LOC_ACCESS_ERR = 6,
        REM_ACCESS_ERR = 7,
        REM_INV_REQ_ERR = 8,
    }
}

/// The id that nldev reports for the driver, and that its ioctls carry.
pub const DRIVER_ID: u32 = crate::uverbs::driver_id::SIW;

/// The version of the layouts above.
pub const ABI_VERSION: u64 = 1;
