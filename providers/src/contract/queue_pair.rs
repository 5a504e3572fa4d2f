use super::open_enum::open_enum;
use super::{Access, AckTimeout, AddressVector, Mtu, RnrTimer};
use rdma_verbs_sys::uverbs::{qp_state, qp_type};

open_enum! {
    /// Where a queue pair is in its life.
    #[doc(alias = "ibv_qp_state")]
    QpState(u8) {
        /// New. It takes no work.
        RESET = qp_state::RESET,
        /// Bound to a port. It takes receives.
        INIT = qp_state::INIT,
        /// Ready to receive.
        RTR = qp_state::RTR,
        /// Ready to send.
        RTS = qp_state::RTS,
        /// The send queue drains, and starts nothing new.
        SQD = qp_state::SQD,
        /// The send queue has failed.
        SQE = qp_state::SQE,
        /// Failed. All work is flushed.
        ERR = qp_state::ERR,
    }
}

open_enum! {
    /// A queue pair's service.
    #[doc(alias = "ibv_qp_type")]
    QpType(u8) {
        /// Reliable connected: every operation, in order, or an error.
        RC = qp_type::RC,
        /// Unreliable connected: sends and writes, which may be lost without a word.
        UC = qp_type::UC,
        /// Unreliable datagram: sends of one packet to any peer, which may be lost without a word.
        UD = qp_type::UD,
    }
}

/// The sizes of a queue pair's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_qp_cap")]
pub struct QueueLimits {
    /// Send requests outstanding at once.
    #[doc(alias = "max_send_wr")]
    pub send_depth: u32,
    /// Receives outstanding at once.
    #[doc(alias = "max_recv_wr")]
    pub recv_depth: u32,
    /// Pieces in one send request.
    #[doc(alias = "max_send_sge")]
    pub send_pieces: u32,
    /// Pieces in one receive.
    #[doc(alias = "max_recv_sge")]
    pub recv_pieces: u32,
    /// Bytes in one inline request.
    #[doc(alias = "max_inline_data")]
    pub inline_bytes: u32,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self { send_depth: 64, recv_depth: 64, send_pieces: 2, recv_pieces: 2, inline_bytes: 32 }
    }
}

/// A queue pair's attributes. A change sets only the ones that are `Some`; a query fills in all
/// that the device reports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_qp_attr", alias = "ibv_qp_attr_mask")]
pub struct QpAttributes {
    /// The state to move to.
    pub state: Option<QpState>,
    /// The local port, from 1.
    pub port: Option<u8>,
    /// The slot of the partition key.
    pub pkey_index: Option<u16>,
    /// What the peer may do through this queue pair.
    pub access: Option<Access>,
    /// The path to the peer.
    pub path: Option<AddressVector>,
    /// The packet size on that path.
    pub path_mtu: Option<Mtu>,
    /// The peer's queue pair number, 24 bits.
    pub dest_qp_number: Option<u32>,
    /// The first packet sequence number to expect, 24 bits.
    pub recv_psn: Option<u32>,
    /// The first packet sequence number to send, 24 bits.
    pub send_psn: Option<u32>,
    /// How many reads and atomics this side has outstanding at once.
    #[doc(alias = "max_rd_atomic")]
    pub initiator_depth: Option<u8>,
    /// How many of the peer's reads and atomics this side serves at once.
    #[doc(alias = "max_dest_rd_atomic")]
    pub responder_depth: Option<u8>,
    /// The wait for an acknowledgement.
    pub ack_timeout: Option<AckTimeout>,
    /// Retransmissions after a timeout, up to 7. On rxe, 7 means for ever.
    pub retries: Option<u8>,
    /// How long the peer is told to wait when no receive is posted here.
    #[doc(alias = "min_rnr_timer")]
    pub rnr_timer: Option<RnrTimer>,
    /// Retransmissions when the peer has no receive posted, up to 7, which means for ever.
    pub rnr_retries: Option<u8>,
    /// The key that a datagram must carry in order to be received.
    pub qkey: Option<u32>,
    /// Whether a move to SQD ends in an event. A query says instead whether the drain is under way.
    #[doc(alias = "en_sqd_async_notify", alias = "sq_draining")]
    pub awaits_drain: Option<bool>,
}

impl QpAttributes {
    /// Takes over the attributes that `change` sets. RESET forgets the others.
    #[doc(hidden)]
    pub fn merge(&mut self, change: &Self) {
        if change.state == Some(QpState::RESET) {
            *self = Self::default();
        }
        macro_rules! overwrite {
            ($($field:ident),*) => {
                // No `..`, so that a new attribute cannot be forgotten here.
                let Self { $($field),* } = change;
                $(self.$field = $field.or(self.$field);)*
            };
        }
        overwrite!(
            state,
            port,
            pkey_index,
            access,
            path,
            path_mtu,
            dest_qp_number,
            recv_psn,
            send_psn,
            initiator_depth,
            responder_depth,
            ack_timeout,
            retries,
            rnr_timer,
            rnr_retries,
            qkey,
            awaits_drain
        );
    }
}
