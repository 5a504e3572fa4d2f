//! What the connection managers in this process have in common: an id's stages, and its terms.

use super::Parameters;
use crate::contract::{
    Access, AckTimeout, AddressVector, Error, ErrorKind, Mtu, QpAttributes, QpState, Result,
    RnrTimer,
};

/// The code of the wait for an acknowledgement that the kernel gives on RoCE.
pub(super) const ACK_TIMEOUT: u8 = 17;
/// Linux's usual range of ports that it hands out by itself.
const FREE_PORTS: std::ops::Range<u16> = 32768..61000;

/// Every free port once, from a start that `random` picks.
pub(super) fn free_ports(random: u64) -> impl Iterator<Item = u16> {
    let start = FREE_PORTS.start + (random % FREE_PORTS.len() as u64) as u16;
    (start..FREE_PORTS.end).chain(FREE_PORTS.start..start)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    New,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// The client's stages.
    RequestSent,
    ResponseReceived,
    /// The server's stages.
    RequestReceived,
    ResponseSent,
    Established,
    /// Only where the message that ends a connection may be lost.
    Disconnecting,
    Ended,
}

/// What the two ends have settled on.
pub(super) struct Terms {
    pub(super) path: AddressVector,
    pub(super) mtu: Mtu,
    pub(super) send_psn: u32,
    pub(super) recv_psn: u32,
    pub(super) ack_timeout: Option<AckTimeout>,
    pub(super) retries: u8,
    /// As an event has them.
    pub(super) peer: Parameters,
}

impl Stage {
    /// Refuses a verb unless this is one of the stages that allow it.
    pub(super) fn check(self, verb: &'static str, allowed: &[Self]) -> Result<()> {
        if allowed.contains(&self) { Ok(()) } else { Err(self.out_of_turn(verb)) }
    }

    fn out_of_turn(self, verb: &'static str) -> Error {
        let message = format_args!("the id is at the stage {self:?}, which does not allow this");
        Error::new(ErrorKind::InvalidState, verb, message)
    }

    /// The values are those that the kernel gives on RoCE.
    pub(super) fn qp_attributes(
        self,
        state: QpState,
        terms: Option<Terms>,
    ) -> Result<QpAttributes> {
        let base = QpAttributes { state: Some(state), ..QpAttributes::default() };
        match (state, terms) {
            (QpState::INIT, _) => Ok(QpAttributes {
                port: Some(1),
                pkey_index: Some(0),
                access: Some(Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC),
                ..base
            }),
            (QpState::RTR, Some(terms)) => Ok(QpAttributes {
                path: Some(terms.path),
                path_mtu: Some(terms.mtu),
                dest_qp_number: Some(terms.peer.qp_number),
                recv_psn: Some(terms.recv_psn),
                responder_depth: Some(terms.peer.responder_depth),
                rnr_timer: RnrTimer::from_code(0),
                ..base
            }),
            (QpState::RTS, Some(terms)) => Ok(QpAttributes {
                send_psn: Some(terms.send_psn),
                initiator_depth: Some(terms.peer.initiator_depth),
                ack_timeout: terms.ack_timeout.or(AckTimeout::from_code(ACK_TIMEOUT)),
                retries: Some(terms.retries),
                rnr_retries: Some(terms.peer.rnr_retries),
                ..base
            }),
            _ => Err(self.out_of_turn("init_qp_attr")),
        }
    }
}
