use super::RemoteKey;
use super::open_enum::open_enum;
use rdma_verbs_sys::uverbs::{wc_opcode, wc_status};
use std::fmt;

open_enum! {
    /// How a work request ended. It displays as a cause and a remedy.
    #[doc(alias = "ibv_wc_status", alias = "ibv_wc_status_str")]
    Status(u32) {
        /// It is done.
        SUCCESS = wc_status::SUCCESS,
        /// The message does not fit the local memory.
        LOCAL_LENGTH = wc_status::LOC_LEN_ERR,
        /// The device cannot carry out the request.
        LOCAL_OPERATION = wc_status::LOC_QP_OP_ERR,
        /// A piece is not covered by its key.
        LOCAL_PROTECTION = wc_status::LOC_PROT_ERR,
        /// The queue pair had failed before this request finished.
        FLUSHED = wc_status::WR_FLUSH_ERR,
        /// A memory window could not be bound.
        WINDOW_BIND = wc_status::MW_BIND_ERR,
        /// The peer's answer makes no sense.
        BAD_RESPONSE = wc_status::BAD_RESP_ERR,
        /// An incoming write with immediate data hit protected memory.
        LOCAL_ACCESS = wc_status::LOC_ACCESS_ERR,
        /// The peer rejected the request as malformed.
        REMOTE_INVALID_REQUEST = wc_status::REM_INV_REQ_ERR,
        /// The peer's key, range or rights do not allow it.
        REMOTE_ACCESS = wc_status::REM_ACCESS_ERR,
        /// The peer could not carry it out.
        REMOTE_OPERATION = wc_status::REM_OP_ERR,
        /// The peer never acknowledged it.
        RETRY_EXCEEDED = wc_status::RETRY_EXC_ERR,
        /// The peer never had a receive posted.
        RNR_RETRY_EXCEEDED = wc_status::RNR_RETRY_EXC_ERR,
        /// The peer aborted the operation.
        REMOTE_ABORT = wc_status::REM_ABORT_ERR,
        /// The device has failed.
        FATAL = wc_status::FATAL_ERR,
        /// The peer's response timed out.
        RESPONSE_TIMEOUT = wc_status::RESP_TIMEOUT_ERR,
        /// Any other failure.
        GENERAL = wc_status::GENERAL_ERR,
        /// Its queue pair was closed first. Only the safe level reports this.
        CANCELLED = 0x1_0000,
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::SUCCESS => "success",
            Self::LOCAL_LENGTH => "local length error: the message is longer than the memory posted for it",
            Self::LOCAL_OPERATION => "local operation error: the device could not carry out the request; check its keys and lengths, and the route to the peer",
            Self::LOCAL_PROTECTION => "local protection error: a piece lies outside its registration, belongs to another protection domain, or lacks local write access",
            Self::FLUSHED => "flushed: the queue pair is in the error state",
            Self::WINDOW_BIND => "the memory window could not be bound",
            Self::BAD_RESPONSE => "bad response: the peer's answer does not match the request",
            Self::LOCAL_ACCESS => "local access error: the peer's write with immediate data hit memory that it may not write",
            Self::REMOTE_INVALID_REQUEST => "the peer found the request invalid: its receive is too short, its queue pair does not allow the operation, or the two path MTUs differ",
            Self::REMOTE_ACCESS => "remote access error: the key is wrong or revoked, the range lies outside the peer's registration, or the right was not granted",
            Self::REMOTE_OPERATION => "remote operation error: the peer could not place the message; check the length and the key of its receive",
            Self::RETRY_EXCEEDED => "retries exceeded: the peer did not answer; check that it is alive and connected, and that the GIDs and the MTU suit the network",
            Self::RNR_RETRY_EXCEEDED => "receiver not ready: the peer had no receive posted; post receives earlier, or raise its rnr_timer or this side's rnr_retries",
            Self::REMOTE_ABORT => "the peer aborted the operation",
            Self::FATAL => "the device has failed",
            Self::RESPONSE_TIMEOUT => "the peer's response timed out",
            Self::GENERAL => "general transport error",
            Self::CANCELLED => "cancelled: the queue pair was closed",
            Self(code) => return write!(f, "unknown completion status {code}"),
        })
    }
}

open_enum! {
    /// The kind of work that completed.
    #[doc(alias = "ibv_wc_opcode")]
    Opcode(u8) {
        /// A send.
        SEND = wc_opcode::SEND,
        /// A write.
        WRITE = wc_opcode::RDMA_WRITE,
        /// A read.
        READ = wc_opcode::RDMA_READ,
        /// A compare-and-swap.
        COMPARE_SWAP = wc_opcode::COMP_SWAP,
        /// A fetch-and-add.
        FETCH_ADD = wc_opcode::FETCH_ADD,
        /// The binding of a memory window.
        BIND = wc_opcode::BIND_MW,
        /// The invalidation of a local key.
        INVALIDATE = wc_opcode::LOCAL_INV,
        /// A flush of earlier writes.
        FLUSH = 8,
        /// An atomic write.
        ATOMIC_WRITE = wc_opcode::ATOMIC_WRITE,
        /// A receive.
        RECV = wc_opcode::RECV,
        /// A receive that the peer's write with immediate data used up. Its memory is untouched.
        RECV_WRITE_IMM = wc_opcode::RECV_RDMA_WITH_IMM,
    }
}

/// A completion as the device reports it. After a failure only `id`, `status`, `qp_number` and
/// `vendor_error` mean anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkCompletion {
    /// The request's id.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    /// What it did.
    pub opcode: Opcode,
    /// The bytes received or read.
    pub byte_len: u32,
    /// The immediate data of a receive, in host order, if `has_imm`.
    pub imm: u32,
    /// Whether immediate data came with it.
    pub has_imm: bool,
    /// The local queue pair.
    pub qp_number: u32,
    /// The device's own code for a failure.
    pub vendor_error: u32,
    /// The key that the peer's send invalidated.
    pub invalidated: Option<RemoteKey>,
    /// Where a datagram came from. It means nothing for other receives.
    pub origin: Origin,
}

/// What a completion says of the sender of a datagram. The rest is in the datagram's header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The sender's queue pair.
    #[doc(alias = "src_qp")]
    pub qp_number: u32,
    /// The sender's LID, on InfiniBand.
    #[doc(alias = "slid")]
    pub lid: u16,
    /// The slot of the partition key.
    pub pkey_index: u16,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u8,
    /// Whether the first 40 bytes of the receive hold a route header. They are set aside either way.
    pub has_header: bool,
}
