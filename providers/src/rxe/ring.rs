//! A ring shared with the kernel: a header with two indices, then a power of two of slots.
//!
//! The kernel stores its index with `smp_store_release` after it is done with a slot, and loads
//! ours with `smp_load_acquire` before it touches one (`rxe_queue.h`). An acquire load of its index
//! and a release store of ours therefore hand each slot back and forth.
#![allow(unsafe_code)]

use crate::contract::{Error, ErrorKind, Result, Sge};
use memmap2::MmapRaw;
use rdma_verbs_sys::rxe::{self as abi, DmaInfo, QueueHeader};
use std::sync::atomic::{AtomicU32, Ordering};

pub(super) struct Ring {
    header: *mut QueueHeader,
    mask: usize,
    slot_size: usize,
    _mapping: MmapRaw,
}

// SAFETY: the ring owns its mapping, which belongs to no thread.
unsafe impl Send for Ring {}
// SAFETY: `&Ring` gives only atomics and raw pointers.
unsafe impl Sync for Ring {}

impl Ring {
    /// Checks that the header describes slots that lie within the mapping and hold any request's head.
    ///
    /// # Safety
    ///
    /// `mapping` is a new rxe ring, whose other end only the kernel drives.
    pub(super) unsafe fn new(mapping: MmapRaw) -> Result<Self> {
        let malformed =
            || Error::new(ErrorKind::Other, "map_ring", "rxe's ring does not fit its mapping");
        let room = mapping.len().checked_sub(size_of::<QueueHeader>()).ok_or_else(malformed)?;
        let header = mapping.as_mut_ptr().cast::<QueueHeader>();
        // SAFETY: the header is mapped, and the kernel never changes these two fields.
        let (shift, mask) = unsafe { ((*header).log2_elem_size, (*header).index_mask) };
        let slot_size = 1usize.checked_shl(shift).ok_or_else(malformed)?;
        let slots = u64::from(mask) + 1;
        if slot_size < 64 || !slots.is_power_of_two() || slots > (room / slot_size) as u64 {
            return Err(malformed());
        }
        Ok(Self { header, mask: mask as usize, slot_size, _mapping: mapping })
    }

    /// The entries that it holds at once. One slot always stays empty.
    pub(super) fn capacity(&self) -> u32 {
        self.mask as u32
    }

    /// The bytes of a slot that follow a head of type `Head`.
    pub(super) fn room_after<Head>(&self) -> u32 {
        u32::try_from(self.slot_size.saturating_sub(size_of::<Head>())).unwrap_or(u32::MAX)
    }

    /// The index after `index`. The kernel compares indices unmasked, so they are kept masked.
    #[inline(always)]
    pub(super) fn after(&self, index: usize) -> usize {
        index.wrapping_add(1) & self.mask
    }

    /// The slot at an index that is 0 or came from [`Self::after`].
    #[inline(always)]
    pub(super) fn slot<T>(&self, index: usize) -> *mut T {
        self.header.wrapping_add(1).wrapping_byte_add(index * self.slot_size).cast()
    }

    #[inline(always)]
    pub(super) fn producer(&self) -> &AtomicU32 {
        // SAFETY: the word is mapped and aligned, and both sides access it atomically.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.header).producer_index) }
    }

    #[inline(always)]
    pub(super) fn consumer(&self) -> &AtomicU32 {
        // SAFETY: as for the producer.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.header).consumer_index) }
    }
}

/// The end of a ring that fills slots for the kernel.
pub(super) struct Producer {
    pub(super) ring: Ring,
    next: usize,
    /// The kernel's index when last read. It is read again only when the ring looks full.
    consumed: usize,
}

impl Producer {
    pub(super) fn new(ring: Ring) -> Self {
        Self { ring, next: 0, consumed: 0 }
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
    pieces: impl Iterator<Item = Sge>,
) {
    let list = dma.wrapping_add(1).cast::<abi::Sge>();
    let mut count = 0;
    for piece in pieces {
        let piece = abi::Sge { addr: piece.address, length: piece.length, lkey: piece.key.0 };
        // SAFETY: the caller vouches for the room.
        unsafe { list.add(count as usize).write(piece) };
        count += 1;
    }
    // SAFETY: the caller owns the slot.
    unsafe { start_payload(dma, length, count) }
}
