//! What ids report, and what the two ends tell each other.

use crate::contract::open_enum::open_enum;
use std::sync::atomic::{AtomicU64, Ordering};

/// Names an id in its events. It is never used again in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(super) u64);

impl Key {
    /// A key that no id has had.
    #[doc(hidden)]
    pub fn unused() -> Self {
        // Not 0, for which the kernel reports nothing.
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

open_enum! {
    /// What happened to an id.
    #[doc(alias = "rdma_cm_event_type", alias = "rdma_event_str")]
    EventKind(u32) {
        /// It has a device that reaches the peer.
        ADDR_RESOLVED = 0,
        /// No device reaches the peer.
        ADDR_ERROR = 1,
        /// It has a path, and may connect.
        ROUTE_RESOLVED = 2,
        /// There is no path.
        ROUTE_ERROR = 3,
        /// A listener has a request, which comes with an id of its own.
        CONNECT_REQUEST = 4,
        /// The peer has accepted. Take the queue pair to RTS, and then establish. iWARP skips this.
        CONNECT_RESPONSE = 5,
        /// The handshake failed.
        CONNECT_ERROR = 6,
        /// The peer does not answer.
        UNREACHABLE = 7,
        /// The peer has refused, or nobody listens.
        REJECTED = 8,
        /// Both ends are ready. An id that calls `establish` does not get it.
        ESTABLISHED = 9,
        /// The connection has ended. Fail the queue pair, and answer by disconnecting.
        DISCONNECTED = 10,
        /// Its device is going away. Drop everything that was made from it.
        DEVICE_REMOVAL = 11,
        /// Its network interface has moved to other hardware.
        ADDR_CHANGE = 14,
        /// The last packets of its connection have left the network.
        TIMEWAIT_EXIT = 15,
    }
}

/// The status of a rejection, as InfiniBand numbers them. iWARP gives a negative errno instead.
pub mod reason {
    /// The peer has stopped waiting, and withdraws its request.
    pub const TIMEOUT: i32 = 4;
    /// The peer knows no such request.
    pub const UNKNOWN_ID: i32 = 6;
    /// Nobody listens on the port.
    pub const NO_LISTENER: i32 = 8;
    /// The peer still has a connection with this queue pair number.
    pub const STALE_CONNECTION: i32 = 10;
    /// The request names other addresses than its packet had.
    pub const WRONG_ADDRESS: i32 = 12;
    /// The peer's interface does not carry packets of the path's MTU.
    pub const WRONG_MTU: i32 = 26;
    /// The peer's program has refused.
    pub const REFUSED: i32 = 28;
}

/// What one end tells the other. In an event, the two depths are the most that its reader may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias = "rdma_conn_param")]
pub struct Parameters {
    /// Bytes for the peer's program. InfiniBand and RoCE pad them with zeros.
    pub private_data: Vec<u8>,
    /// The sender's queue pair number.
    pub qp_number: u32,
    /// How many reads and atomics this side has outstanding at once.
    pub initiator_depth: u8,
    /// How many of the peer's reads and atomics this side serves at once.
    #[doc(alias = "responder_resources")]
    pub responder_depth: u8,
    /// Retransmissions after a timeout, for both ends. Only a request sets it.
    pub retries: u8,
    /// How often the other end should wait for the sender to post a receive.
    pub rnr_retries: u8,
    /// Whether the sender's adapter has end-to-end flow control.
    pub flow_control: bool,
    /// Whether the sender's queue pair has a shared receive queue.
    pub shared_receives: bool,
}

/// Something that happened to an id. It needs no acknowledgement.
#[derive(Debug)]
#[doc(alias = "rdma_cm_event", alias = "rdma_ack_cm_event")]
pub struct Event<Id> {
    /// The id that it happened to. For a request, that is the listener.
    pub key: Key,
    /// What happened.
    pub kind: EventKind,
    /// 0, a negative errno, or the [`reason`] for a rejection.
    pub status: i32,
    /// What the peer sent with a request, a response or a rejection.
    pub parameters: Parameters,
    /// The new id of a request. Dropping it refuses the request.
    pub request: Option<Id>,
}
