//! Every provider's work queues as enums, so that posting makes no indirect call.
//!
//! Each has a plain tag, which is cheaper to test than one folded into a field.

use crate::{rxe, shm};

/// Runs `$body` on whichever provider's ring an enum of this module holds.
///
/// Put a whole post in one body: after a write to a ring, the compiler would test the tag again.
#[macro_export]
macro_rules! with_ring {
    ($any:ident, $value:expr, $ring:ident => $body:expr) => {
        match $value {
            $any::Rxe($ring) => $body,
            $any::Shm($ring) => {
                // This arm makes calls. The hint keeps their spills out of the other one.
                ::std::hint::cold_path();
                $body
            }
        }
    };
}

/// Any provider's send queue.
#[repr(u8)]
pub enum AnySendRing {
    /// The kernel's soft-RoCE.
    Rxe(rxe::SendQueue),
    /// Shared memory.
    Shm(shm::SendQueue),
}

/// Any provider's receive queue.
#[repr(u8)]
pub enum AnyRecvRing {
    /// The kernel's soft-RoCE.
    Rxe(rxe::RecvQueue),
    /// Shared memory.
    Shm(shm::RecvQueue),
}
