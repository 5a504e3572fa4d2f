use super::{HEADER_LEN, Origin};
use crate::{Error, ErrorKind, Opcode, RemoteKey, Sender, Status, contract};

/// The end of a request.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_wc")]
pub struct WorkCompletion(pub(super) contract::WorkCompletion);

/// What a request that succeeded reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Success {
    /// What was done.
    pub opcode: Opcode,
    /// The bytes that were received or read. A datagram counts its header.
    pub byte_len: u32,
    /// The immediate data that came with a receive, in host order.
    pub imm: Option<u32>,
    /// The key that the peer's send invalidated.
    pub invalidated: Option<RemoteKey>,
    /// Where a datagram came from. For another receive it is the default, or what an adapter tells
    /// of the connected peer.
    pub origin: Origin,
}

impl Success {
    /// The sender of a datagram, given the first bytes of its receive.
    pub fn sender(&self, header: &[u8; HEADER_LEN]) -> Sender {
        Sender::parse(self.origin, header)
    }
}

/// What a request that failed reports. Devices leave the other fields undefined.
///
/// [`explain`](crate::QueuePairHandle::explain) adds the peer, the path and the likely cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{status}")]
#[non_exhaustive]
pub struct Failure {
    /// What went wrong.
    pub status: Status,
    /// The device's own code for it.
    pub vendor_error: u32,
}

impl Failure {
    /// The failure that a completion with these fields reports.
    #[doc(hidden)]
    pub fn new(status: Status, vendor_error: u32) -> Self {
        Self { status, vendor_error }
    }
}

impl WorkCompletion {
    /// The id that the request was posted with.
    #[inline(always)]
    #[doc(alias = "wr_id")]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The number of its queue pair.
    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.0.qp_number
    }

    /// How it ended.
    #[inline(always)]
    pub fn status(&self) -> Status {
        self.0.status
    }

    /// The fields that are valid for how it ended.
    #[inline(always)]
    pub fn result(&self) -> Result<Success, Failure> {
        let contract::WorkCompletion {
            status,
            opcode,
            byte_len,
            vendor_error,
            invalidated,
            origin,
            ..
        } = self.0;
        if status != Status::SUCCESS {
            std::hint::cold_path();
            return Err(Failure { status, vendor_error });
        }
        // rxe flags the sender's completion too, but leaves the value out.
        let has_imm = self.0.has_imm && opcode >= Opcode::RECV;
        // Entries are reused, and a device fills in these fields only where there is a sender.
        let has_origin = origin.qp_number != 0 && opcode >= Opcode::RECV;
        let origin = if has_origin { origin } else { Origin::default() };
        Ok(Success { opcode, byte_len, imm: has_imm.then_some(self.0.imm), invalidated, origin })
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(ErrorKind::WorkFailed, "poll_cq", failure)
    }
}
