//! Values that cross the ABI but are in no uapi header.

use crate::declare::abi;

abi! {
    /// Bits of `attr_mask`.
    constants qp_attr_mask: u32 = "IBV_QP_" {
        STATE = 1 << 0,
        CUR_STATE = 1 << 1,
        EN_SQD_ASYNC_NOTIFY = 1 << 2,
        ACCESS_FLAGS = 1 << 3,
        PKEY_INDEX = 1 << 4,
        PORT = 1 << 5,
        QKEY = 1 << 6,
        AV = 1 << 7,
        PATH_MTU = 1 << 8,
        TIMEOUT = 1 << 9,
        RETRY_CNT = 1 << 10,
        RNR_RETRY = 1 << 11,
        RQ_PSN = 1 << 12,
        MAX_QP_RD_ATOMIC = 1 << 13,
        ALT_PATH = 1 << 14,
        MIN_RNR_TIMER = 1 << 15,
        SQ_PSN = 1 << 16,
        MAX_DEST_RD_ATOMIC = 1 << 17,
        PATH_MIG_STATE = 1 << 18,
        CAP = 1 << 19,
        DEST_QPN = 1 << 20,
    }

    /// Bits of a shared receive queue's `attr_mask`.
    constants srq_attr_mask: u32 = "IBV_SRQ_" {
        MAX_WR = 1 << 0,
        LIMIT = 1 << 1,
    }

    /// What a re-registration changes.
    constants rereg_flags: u32 = "IBV_REREG_MR_CHANGE_" {
        PD = 1 << 1,
        ACCESS = 1 << 2,
    }

    /// States of a queue pair.
    constants qp_state: u8 = "IBV_QPS_" {
        RESET = 0,
        INIT = 1,
        RTR = 2,
        RTS = 3,
        SQD = 4,
        SQE = 5,
        ERR = 6,
    }

    /// Flags of a send request.
    constants send_flags: u32 = "IBV_SEND_" {
        FENCE = 1 << 0,
        SIGNALED = 1 << 1,
        SOLICITED = 1 << 2,
        INLINE = 1 << 3,
    }

    /// Outcomes of a work request.
    constants wc_status: u32 = "IBV_WC_" {
        SUCCESS = 0,
        LOC_LEN_ERR = 1,
        LOC_QP_OP_ERR = 2,
        LOC_EEC_OP_ERR = 3,
        LOC_PROT_ERR = 4,
        WR_FLUSH_ERR = 5,
        MW_BIND_ERR = 6,
        BAD_RESP_ERR = 7,
        LOC_ACCESS_ERR = 8,
        REM_INV_REQ_ERR = 9,
        REM_ACCESS_ERR = 10,
        REM_OP_ERR = 11,
        RETRY_EXC_ERR = 12,
        RNR_RETRY_EXC_ERR = 13,
        LOC_RDD_VIOL_ERR = 14,
        REM_INV_RD_REQ_ERR = 15,
        REM_ABORT_ERR = 16,
        INV_EECN_ERR = 17,
        INV_EEC_STATE_ERR = 18,
        FATAL_ERR = 19,
        RESP_TIMEOUT_ERR = 20,
        GENERAL_ERR = 21,
    }

    /// Opcodes of completions.
    constants wc_opcode: u32 = "IBV_WC_" {
        SEND = 0,
        RDMA_WRITE = 1,
        RDMA_READ = 2,
        COMP_SWAP = 3,
        FETCH_ADD = 4,
        BIND_MW = 5,
        LOCAL_INV = 6,
        RECV = 128,
        RECV_RDMA_WITH_IMM = 129,
    }

    /// Flags of a completion.
    constants wc_flags: u32 = "IBV_WC_" {
        GRH = 1 << 0,
        WITH_IMM = 1 << 1,
    }
}
