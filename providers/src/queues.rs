//! Every provider's rings as enums, so that posting and polling make no indirect call.
//!
//! Each has a plain tag, which is cheaper to test than one folded into a field.
#![allow(unsafe_code)]

use crate::contract::{CompletionRing, RecvRing, SendHeader, SendRing, Sge, WorkCompletion};
use crate::{rxe, shm};

/// Runs `$body` on whichever provider's ring `$any` holds.
macro_rules! dispatch {
    ($any:expr, $ring:ident => $body:expr) => {
        match $any {
            Self::Rxe($ring) => $body,
            Self::Shm($ring) => $body,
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

/// Any provider's completion queue.
#[repr(u8)]
pub enum AnyCompletionRing {
    /// The kernel's soft-RoCE.
    Rxe(rxe::Poller),
    /// Shared memory.
    Shm(shm::Poller),
}

impl SendRing for AnySendRing {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        dispatch!(self, ring => ring.has_room())
    }

    #[inline(always)]
    unsafe fn stage(&mut self, header: SendHeader, length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { dispatch!(self, ring => ring.stage(header, length, pieces)) }
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        dispatch!(self, ring => ring.submit())
    }
}

impl RecvRing for AnyRecvRing {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        dispatch!(self, ring => ring.has_room())
    }

    #[inline(always)]
    unsafe fn stage(&mut self, id: u64, length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { dispatch!(self, ring => ring.stage(id, length, pieces)) }
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        dispatch!(self, ring => ring.submit())
    }
}

// SAFETY: every variant keeps the contract, and this only forwards to it.
unsafe impl CompletionRing for AnyCompletionRing {
    #[inline(always)]
    fn refresh(&mut self) {
        dispatch!(self, ring => ring.refresh())
    }

    #[inline(always)]
    fn peek(&mut self) -> Option<WorkCompletion> {
        dispatch!(self, ring => ring.peek())
    }

    #[inline(always)]
    fn advance(&mut self) {
        dispatch!(self, ring => ring.advance())
    }
}
