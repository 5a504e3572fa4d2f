//! A queue pair's state. Which changes are legal is checked above the provider.

use crate::contract::QpState;

/// Whether a queue pair in this state answers its peer.
pub(crate) fn accepts_packets(state: QpState) -> bool {
    (QpState::RTR..QpState::ERR).contains(&state)
}
