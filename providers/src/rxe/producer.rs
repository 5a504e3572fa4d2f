//! What rxe's send and receive queues share.
#![allow(unsafe_code)]

use crate::contract::Sge;
use crate::ring::Ring;
use rdma_verbs_sys::rxe::{self as abi, DmaInfo};
use std::sync::atomic::Ordering;

/// The end of a ring that fills slots for the kernel.
pub(super) struct Producer {
    pub(super) ring: Ring,
    next: usize,
    /// The kernel's index when last read. It is read again only when the ring looks full.
    consumed: usize,
}

impl Producer {
    pub(super) fn new(ring: Ring) -> Self {
        // A ring that a resize made starts with its predecessor's entries.
        let next = (ring.producer().load(Ordering::Relaxed) & ring.capacity()) as usize;
        Self { ring, next, consumed: 0 }
    }

    #[inline(always)]
    pub(super) fn has_room(&mut self) -> bool {
        let after = self.ring.after(self.next);
        if after == self.consumed {
            std::hint::cold_path();
            self.consumed = self.ring.consumer().load(Ordering::Acquire) as usize;
            return after != self.consumed;
        }
        true
    }

    #[inline]
    pub(super) fn has_room_for(&self, count: usize) -> bool {
        let consumed = self.ring.consumer().load(Ordering::Acquire) as usize;
        count <= consumed.wrapping_sub(self.next + 1) & self.ring.capacity() as usize
    }

    /// Claims the next slot for `write`. It is ours to write if the ring has room.
    #[inline(always)]
    pub(super) fn claim<T>(&mut self, write: impl FnOnce(*mut T)) {
        let after = self.ring.after(self.next);
        write(self.ring.slot(self.next));
        // Stored last, as the compiler would load it again after any write to the ring.
        self.next = after;
    }

    #[inline(always)]
    pub(super) fn publish(&self) {
        self.ring.producer().store(self.next as u32, Ordering::Release);
    }
}

/// Writes the kernel's starting position in a payload of `length` bytes in `pieces` pieces.
///
/// # Safety
///
/// `dma` lies in a claimed slot.
#[inline(always)]
pub(super) unsafe fn start_payload(dma: *mut DmaInfo, length: u32, pieces: u32) {
    let info =
        DmaInfo { length, resid: length, cur_sge: 0, num_sge: pieces, sge_offset: 0, reserved: 0 };
    // SAFETY: the caller owns the slot.
    unsafe { dma.write(info) }
}

/// Writes a scatter list and its head.
///
/// # Safety
///
/// `dma` lies in a claimed slot that has room after it for all the pieces.
#[inline(always)]
pub(super) unsafe fn write_pieces(
    dma: *mut DmaInfo,
    length: u32,
    mut pieces: impl Iterator<Item = Sge>,
) {
    let list = dma.wrapping_add(1).cast::<abi::Sge>();
    let mut count = 0;
    let mut add = |piece: Sge| {
        let piece = abi::Sge { addr: piece.address, length: piece.length, lkey: piece.key.0 };
        // SAFETY: the caller vouches for the room.
        unsafe { list.add(count as usize).write(piece) };
        count += 1;
    };
    // With the first apart, a datagram's header and payload need no loop.
    if let Some(first) = pieces.next() {
        add(first);
        for piece in pieces {
            add(piece);
        }
    }
    // SAFETY: the caller owns the slot.
    unsafe { start_payload(dma, length, count) }
}
