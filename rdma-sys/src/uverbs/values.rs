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

    /// Kinds of GID.
    constants gid_type: u8 = "IBV_GID_TYPE_" {
        IB = 0,
        ROCE_V1 = 1,
        ROCE_V2 = 2,
    }

    /// How a request ended.
    constants wc_status: u32 = "IBV_WC_" {
        SUCCESS = 0,
        LOC_LEN_ERR = 1,
        LOC_QP_OP_ERR = 2,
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
        REM_ABORT_ERR = 16,
        FATAL_ERR = 19,
        RESP_TIMEOUT_ERR = 20,
        GENERAL_ERR = 21,
    }

    /// What a completion reports.
    constants wc_opcode: u8 = "IBV_WC_" {
        SEND = 0,
        RDMA_WRITE = 1,
        RDMA_READ = 2,
        COMP_SWAP = 3,
        FETCH_ADD = 4,
        BIND_MW = 5,
        LOCAL_INV = 6,
        ATOMIC_WRITE = 9,
        RECV = 128,
        RECV_RDMA_WITH_IMM = 129,
    }

    /// Kinds of device.
    constants node_type: u8 = "IBV_NODE_" {
        CA = 1,
        SWITCH = 2,
        ROUTER = 3,
        RNIC = 4,
        USNIC = 5,
        USNIC_UDP = 6,
        UNSPECIFIED = 7,
    }

    /// A device's family of protocols.
    constants transport: i8 = "IBV_TRANSPORT_" {
        UNKNOWN = -1,
        IB = 0,
        IWARP = 1,
        USNIC = 2,
        USNIC_UDP = 3,
        UNSPECIFIED = 4,
    }

    /// How far a device's atomics are atomic.
    constants atomic_cap: u32 = "IBV_ATOMIC_" {
        NONE = 0,
        HCA = 1,
        GLOB = 2,
    }

    /// States of a port.
    constants port_state: u8 = "IBV_PORT_" {
        DOWN = 1,
        INIT = 2,
        ARMED = 3,
        ACTIVE = 4,
        ACTIVE_DEFER = 5,
    }

    /// What a port is plugged into.
    constants link_layer: u8 = "IBV_LINK_LAYER_" {
        UNSPECIFIED = 0,
        INFINIBAND = 1,
        ETHERNET = 2,
    }

    /// Codes of packet sizes.
    constants mtu: u8 = "IBV_" {
        MTU_256 = 1,
        MTU_512 = 2,
        MTU_1024 = 3,
        MTU_2048 = 4,
        MTU_4096 = 5,
    }

    /// A device's asynchronous events.
    constants event_type: u32 = "IBV_EVENT_" {
        CQ_ERR = 0,
        QP_FATAL = 1,
        QP_REQ_ERR = 2,
        QP_ACCESS_ERR = 3,
        COMM_EST = 4,
        SQ_DRAINED = 5,
        PATH_MIG = 6,
        PATH_MIG_ERR = 7,
        DEVICE_FATAL = 8,
        PORT_ACTIVE = 9,
        PORT_ERR = 10,
        LID_CHANGE = 11,
        PKEY_CHANGE = 12,
        SM_CHANGE = 13,
        SRQ_ERR = 14,
        SRQ_LIMIT_REACHED = 15,
        QP_LAST_WQE_REACHED = 16,
        CLIENT_REREGISTER = 17,
        GID_CHANGE = 18,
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

    /// Rights to memory.
    constants access_flags: u32 = "IBV_ACCESS_" {
        LOCAL_WRITE = 1 << 0,
        REMOTE_WRITE = 1 << 1,
        REMOTE_READ = 1 << 2,
        REMOTE_ATOMIC = 1 << 3,
        MW_BIND = 1 << 4,
        ZERO_BASED = 1 << 5,
        ON_DEMAND = 1 << 6,
        RELAXED_ORDERING = 1 << 20,
    }
}
