//! A queue pair's gate: one bit for each kind of request that it takes now.
//!
//! The state, the device's features and the read depth are folded in when the state changes, so a
//! post tests a single bit. The other bits only serve to explain a refusal.

use crate::gate::{FORKED, Gate};
use crate::raw::SendOperation;
use crate::{Features, PostError, QpState};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Permit {
    Recv = 1 << 0,
    Send = 1 << 1,
    Immediate = 1 << 2,
    Read = 1 << 3,
    Atomic = 1 << 4,
}

/// Keeps the word apart from [`FORKED`].
const PRESENT: u32 = 1 << 7;
const STATE_SHIFT: u32 = 8;

/// The gate of a queue pair that takes nothing.
pub(super) fn closed(state: QpState) -> u32 {
    PRESENT | u32::from(state.0) << STATE_SHIFT
}

/// The gate of a queue pair that takes all that its state and its device allow.
pub(super) fn open(state: QpState, features: Features, initiator_depth: u8) -> u32 {
    let sends = state >= QpState::RTS;
    let reads = sends && (initiator_depth > 0 || state == QpState::ERR);
    [
        (Permit::Recv, state >= QpState::INIT),
        (Permit::Send, sends),
        (Permit::Immediate, sends && features.contains(Features::IMMEDIATE_DATA)),
        (Permit::Read, reads),
        (Permit::Atomic, reads && features.contains(Features::ATOMICS)),
    ]
    .into_iter()
    .filter(|(_, allowed)| *allowed)
    .fold(closed(state), |word, (permit, _)| word | permit as u32)
}

impl Permit {
    #[inline(always)]
    pub(crate) fn of(operation: &SendOperation) -> Self {
        match operation {
            SendOperation::Send { imm: None } | SendOperation::Write { imm: None, .. } => {
                Self::Send
            }
            SendOperation::Send { .. } | SendOperation::Write { .. } => Self::Immediate,
            SendOperation::Read { .. } => Self::Read,
            _ => Self::Atomic,
        }
    }

    #[inline(always)]
    pub(crate) fn check(self, gate: &Gate) -> Result<(), PostError> {
        let word = gate.get();
        if self.is_in(word) {
            return Ok(());
        }
        std::hint::cold_path();
        Err(self.refusal(word))
    }

    #[inline(always)]
    fn is_in(self, word: u32) -> bool {
        word & self as u32 != 0
    }

    #[inline(always)]
    fn refusal(self, word: u32) -> PostError {
        if word == FORKED {
            PostError::Forked
        } else if !Self::Send.is_in(word) {
            PostError::WrongState { state: QpState((word >> STATE_SHIFT) as u8) }
        } else if self == Self::Immediate {
            PostError::NoImmediateData
        } else if !Self::Read.is_in(word) {
            PostError::NoReadDepth
        } else {
            PostError::NoAtomics
        }
    }
}
