//! Values that cross the ABI but are in no uapi header.

use crate::declare::abi;

abi! {
    /// Bits of `attr_mask`.
    constants qp_attr_mask: u32 = "IBV_QP_" {
        STATE = 1 << 0,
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
        MIN_RNR_TIMER = 1 << 15,
        SQ_PSN = 1 << 16,
        MAX_DEST_RD_ATOMIC = 1 << 17,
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

    /// Flags of a send request.
    constants send_flags: u32 = "IBV_SEND_" {
        FENCE = 1 << 0,
        SIGNALED = 1 << 1,
        SOLICITED = 1 << 2,
        INLINE = 1 << 3,
    }

    /// Flags of a completion.
    constants wc_flags: u32 = "IBV_WC_" {
        GRH = 1 << 0,
        WITH_IMM = 1 << 1,
    }
}
