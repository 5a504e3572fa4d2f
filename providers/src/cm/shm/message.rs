//! What the two ends of a connection say to each other.

use crate::cm::Parameters;
use rdma_verbs_sys::ucma::SockAddr;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Every message starts with it.
pub(super) const VERSION: u32 = 1;

/// From the client: it wants a connection.
pub(super) const REQUEST: u32 = 1;
/// From the server: it accepts, and its queue pair is ready.
pub(super) const RESPONSE: u32 = 2;
/// From the client: its queue pair is ready too.
pub(super) const READY: u32 = 3;
/// From either end, at any stage: the connection is over, for the reason in `status`.
pub(super) const END: u32 = 4;

/// Integers are in host order, as both ends are on one machine.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Message {
    pub(super) version: u32,
    pub(super) kind: u32,
    /// The client's name for the connection, among those that share the socket.
    pub(super) connection: u64,
    pub(super) client: SockAddr,
    pub(super) server: SockAddr,
    pub(super) status: i32,
    pub(super) psn: u32,
    qp_number: u32,
    initiator_depth: u8,
    responder_depth: u8,
    retries: u8,
    rnr_retries: u8,
    flow_control: u8,
    shared_receives: u8,
    length: u8,
    private_data: [u8; 197],
}

impl Message {
    pub(super) fn new(kind: u32, parameters: &Parameters) -> Self {
        let mut message = Self {
            version: VERSION,
            kind,
            qp_number: parameters.qp_number,
            initiator_depth: parameters.initiator_depth,
            responder_depth: parameters.responder_depth,
            retries: parameters.retries,
            rnr_retries: parameters.rnr_retries,
            flow_control: parameters.flow_control.into(),
            shared_receives: parameters.shared_receives.into(),
            length: parameters.private_data.len() as u8,
            ..Self::new_zeroed()
        };
        message.private_data[..parameters.private_data.len()]
            .copy_from_slice(&parameters.private_data);
        message
    }

    pub(super) fn end(status: i32, private_data: &[u8]) -> Self {
        let parameters = Parameters { private_data: private_data.into(), ..Parameters::default() };
        Self { status, ..Self::new(END, &parameters) }
    }

    pub(super) fn about(self, connection: u64) -> Self {
        Self { connection, ..self }
    }

    /// As its reader sees them: it may start as many reads as the sender serves.
    pub(super) fn parameters(&self) -> Parameters {
        Parameters {
            private_data: self.private_data.iter().copied().take(self.length.into()).collect(),
            qp_number: self.qp_number,
            initiator_depth: self.responder_depth,
            responder_depth: self.initiator_depth,
            retries: self.retries.min(7),
            rnr_retries: self.rnr_retries.min(7),
            flow_control: self.flow_control != 0,
            shared_receives: self.shared_receives != 0,
        }
    }
}
