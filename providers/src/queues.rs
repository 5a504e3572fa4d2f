//! Every provider's work queues as enums, so that posting makes no indirect call.
//!
//! Each has a plain tag, which is cheaper to test than one folded into a field.

#![allow(unsafe_code)]

use crate::contract::{RecvRing, SendHeader, SendRing, Sge};
use crate::{rxe, shm, siw, system};
use std::ptr;

/// Runs `$body` on whichever provider's ring an enum of this module holds.
///
/// Put a whole post in one body: after a write to a ring, the compiler would test the tag again.
#[macro_export]
macro_rules! with_ring {
    ($any:ident, $value:expr, $ring:ident => $body:expr) => {
        match $value {
            $any::Rxe($ring) => $body,
            other => {
                // With these two, the first arm costs one test and has no other arm's spills.
                ::std::hint::cold_path();
                ::std::sync::atomic::compiler_fence(::std::sync::atomic::Ordering::SeqCst);
                if let $any::Siw($ring) = other {
                    $body
                } else {
                    // And siw costs one more test, and no jump table.
                    ::std::sync::atomic::compiler_fence(::std::sync::atomic::Ordering::SeqCst);
                    match other {
                        $any::Shm($ring) => $body,
                        $any::System($ring) => $body,
                        $any::Boxed($ring) => $body,
                        $any::Rxe(_) | $any::Siw(_) => unreachable!(),
                    }
                }
            }
        }
    };
}

/// Any provider's send queue.
#[repr(u8)]
pub enum AnySendRing {
    /// The kernel's soft-RoCE.
    Rxe(rxe::SendQueue),
    /// The kernel's soft-iWARP.
    Siw(siw::SendQueue),
    /// Shared memory.
    Shm(shm::SendQueue),
    /// libibverbs.
    System(system::SendQueue),
    /// A queue that is not worth its code in every caller.
    Boxed(Box<dyn DynSendRing>),
}

/// Any provider's receive queue.
#[repr(u8)]
pub enum AnyRecvRing {
    /// The kernel's soft-RoCE.
    Rxe(rxe::RecvQueue),
    /// The kernel's soft-iWARP.
    Siw(siw::RecvQueue),
    /// Shared memory.
    Shm(shm::RecvQueue),
    /// libibverbs.
    System(system::RecvQueue),
    /// A queue that is not worth its code in every caller.
    Boxed(Box<dyn DynRecvRing>),
}

/// Declares the form of a ring trait that can be a trait object, and joins the two both ways.
macro_rules! boxed {
    ($boxed:ident: $ring:ident($head:ty) $(, $room_for:ident as $dyn_room_for:ident)?) => {
        #[doc = concat!("A [`", stringify!($ring), "`] behind a pointer.")]
        #[allow(missing_docs, clippy::missing_safety_doc)]
        pub trait $boxed: std::any::Any + Send + Sync {
            fn dyn_has_room(&mut self) -> bool;
            $(fn $dyn_room_for(&mut self, count: usize) -> bool;)?
            unsafe fn dyn_stage(
                &mut self,
                head: $head,
                length: u32,
                pieces: &mut dyn Iterator<Item = Sge>,
            );
            fn dyn_submit(&mut self) -> Result<(), i32>;
        }

        impl<T: $ring + Send + Sync + 'static> $boxed for T {
            fn dyn_has_room(&mut self) -> bool {
                self.has_room()
            }

            $(fn $dyn_room_for(&mut self, count: usize) -> bool {
                self.$room_for(count)
            })?

            unsafe fn dyn_stage(
                &mut self,
                head: $head,
                length: u32,
                pieces: &mut dyn Iterator<Item = Sge>,
            ) {
                // SAFETY: the contract is that of `stage`.
                unsafe { self.stage(head, length, pieces) }
            }

            fn dyn_submit(&mut self) -> Result<(), i32> {
                self.submit()
            }
        }

        impl $ring for Box<dyn $boxed> {
            #[inline(always)]
            fn has_room(&mut self) -> bool {
                (**self).dyn_has_room()
            }

            $(fn $room_for(&mut self, count: usize) -> bool {
                (**self).$dyn_room_for(count)
            })?

            #[inline(always)]
            unsafe fn stage(
                &mut self,
                head: $head,
                length: u32,
                mut pieces: impl Iterator<Item = Sge>,
            ) {
                // SAFETY: the caller's contract is passed on unchanged.
                unsafe { (**self).dyn_stage(head, length, &mut pieces) }
            }

            #[inline(always)]
            fn submit(&mut self) -> Result<(), i32> {
                (**self).dyn_submit()
            }
        }
    };
}

boxed!(DynSendRing: SendRing(SendHeader), has_room_for as dyn_has_room_for);
boxed!(DynRecvRing: RecvRing(u64));

/// Copies the pieces of an inline request into its entry, one after another.
///
/// # Safety
///
/// The pieces are readable, and there is room for them all at `to`.
#[inline(always)]
pub(crate) unsafe fn gather(pieces: impl Iterator<Item = Sge>, mut to: *mut u8) {
    for piece in pieces {
        let source = ptr::with_exposed_provenance::<u8>(piece.address as usize);
        // SAFETY: the caller vouches for the source and for the room.
        unsafe {
            ptr::copy_nonoverlapping(source, to, piece.length as usize);
            to = to.add(piece.length as usize);
        }
    }
}
