//! A queue pair's gate: one bit for each kind of request that it takes now.
//!
//! The state, the service, the device's features and the read depth are folded in when the state
//! changes, so a post tests a single bit. The other bits only serve to explain a refusal.

use crate::contract::SendHeader;
use crate::gate::{FORKED, Gate};
use crate::raw::{SendFlags, SendOperation};
use crate::{Features, PostError, QpState, QpType};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Permit {
    Recv = 1 << 0,
    Send = 1 << 1,
    Immediate = 1 << 2,
    Read = 1 << 3,
    Atomic = 1 << 4,
    FencedRead = 1 << 5,
    Datagram = 1 << 6,
    DatagramImmediate = 1 << 7,
    SendInvalidate = 1 << 8,
    Window = 1 << 9,
    Flush = 1 << 10,
    AtomicWrite = 1 << 11,
    InlineInvalidate = 1 << 12,
}

/// The state allows send requests.
const SENDS: u32 = 1 << 13;
const HAS_READ_DEPTH: u32 = 1 << 14;
/// Keeps the word apart from [`FORKED`].
const PRESENT: u32 = 1 << 15;
const STATE_SHIFT: u32 = 16;
const TYPE_SHIFT: u32 = 24;

/// The gate of a shared receive queue, which has no states.
pub(crate) const RECEIVES_ONLY: u32 = PRESENT | Permit::Recv as u32;

/// The gate of a queue pair that takes nothing.
pub(super) fn closed(state: QpState) -> u32 {
    PRESENT | u32::from(state.0) << STATE_SHIFT
}

/// The gate of a queue pair that takes all that its state, its service and its device allow.
pub(super) fn open(state: QpState, qp_type: QpType, features: Features, read_depth: u8) -> u32 {
    let mut word = closed(state) | u32::from(qp_type.0) << TYPE_SHIFT;
    if state >= QpState::INIT {
        word |= Permit::Recv as u32;
    }
    if state < QpState::RTS {
        return word;
    }
    let has_depth = read_depth > 0 || state == QpState::ERR;
    word |= if has_depth { SENDS | HAS_READ_DEPTH } else { SENDS };
    let is_allowed = |permit: &Permit| {
        permit.suits(qp_type)
            && features.contains(permit.needs())
            && (has_depth || !permit.takes_read_depth())
    };
    Permit::OF_SENDS.into_iter().filter(is_allowed).fold(word, |word, permit| word | permit as u32)
}

impl Permit {
    const OF_SENDS: [Self; 12] = [
        Self::Send,
        Self::Immediate,
        Self::Read,
        Self::Atomic,
        Self::FencedRead,
        Self::Datagram,
        Self::DatagramImmediate,
        Self::SendInvalidate,
        Self::Window,
        Self::Flush,
        Self::AtomicWrite,
        Self::InlineInvalidate,
    ];

    #[inline(always)]
    pub(crate) fn of(header: &SendHeader) -> Self {
        use SendOperation as Op;
        match header.operation {
            Op::Send { imm: None } | Op::Write { imm: None, .. } => Self::Send,
            Op::Send { .. } | Op::Write { .. } => Self::Immediate,
            Op::Read { .. } if header.flags.contains(SendFlags::FENCE) => Self::FencedRead,
            Op::Read { .. } => Self::Read,
            Op::SendTo { imm: None, .. } => Self::Datagram,
            Op::SendTo { .. } => Self::DatagramImmediate,
            Op::SendInvalidate { .. } if header.flags.contains(SendFlags::INLINE) => {
                Self::InlineInvalidate
            }
            Op::SendInvalidate { .. } => Self::SendInvalidate,
            Op::Invalidate { .. } | Op::Bind(_) => Self::Window,
            Op::Flush { .. } => Self::Flush,
            Op::AtomicWrite { .. } => Self::AtomicWrite,
            _ => Self::Atomic,
        }
    }

    #[inline(always)]
    fn suits(self, qp_type: QpType) -> bool {
        match self {
            Self::Recv => true,
            Self::Datagram | Self::DatagramImmediate => qp_type == QpType::UD,
            Self::Send | Self::Immediate | Self::Window => qp_type != QpType::UD,
            _ => qp_type == QpType::RC,
        }
    }

    #[inline(always)]
    fn needs(self) -> Features {
        match self {
            Self::Recv | Self::Send | Self::Read | Self::Datagram => Features::empty(),
            Self::Immediate | Self::DatagramImmediate => Features::IMMEDIATE_DATA,
            Self::Atomic => Features::ATOMICS,
            Self::FencedRead => Features::FENCED_READS,
            Self::SendInvalidate => Features::SEND_WITH_INVALIDATE,
            Self::InlineInvalidate => Features::INLINE_INVALIDATE,
            Self::Window => Features::MEMORY_WINDOWS,
            Self::Flush => Features::FLUSH,
            Self::AtomicWrite => Features::ATOMIC_WRITE,
        }
    }

    #[inline(always)]
    fn takes_read_depth(self) -> bool {
        use Permit::*;
        matches!(self, Read | FencedRead | Atomic | Flush | AtomicWrite)
    }

    #[inline(always)]
    pub(crate) fn check(self, gate: &Gate) -> Result<(), PostError> {
        let word = gate.get();
        if word & self as u32 != 0 {
            return Ok(());
        }
        std::hint::cold_path();
        Err(self.refusal(word))
    }

    #[inline(always)]
    fn refusal(self, word: u32) -> PostError {
        let qp_type = QpType((word >> TYPE_SHIFT) as u8);
        if word == FORKED {
            PostError::Forked
        } else if self == Self::Recv || word & SENDS == 0 {
            PostError::WrongState { state: QpState((word >> STATE_SHIFT) as u8) }
        } else if !self.suits(qp_type) {
            PostError::WrongService { qp_type }
        } else if self.takes_read_depth() && word & HAS_READ_DEPTH == 0 {
            PostError::NoReadDepth
        } else {
            PostError::Unsupported { feature: self.needs() }
        }
    }
}
