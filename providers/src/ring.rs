//! A ring in rxe's format: a header with two indices, then a power of two of slots.
//!
//! The kernel stores its index with `smp_store_release` after it is done with a slot, and loads
//! ours with `smp_load_acquire` before it touches one (`rxe_queue.h`). An acquire load of its index
//! and a release store of ours therefore hand each slot back and forth.
#![allow(unsafe_code)]

use crate::contract::{Error, ErrorKind, Result};
use memmap2::{MmapMut, MmapRaw};
use rdma_verbs_sys::rxe::QueueHeader;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

/// A private ring up to this size comes from the heap. A larger one is mapped, so that only the
/// pages that it uses are touched.
const HEAP_BYTES: usize = 32 << 10;

enum Memory {
    Mapped(Arc<MmapRaw>),
    Heap(#[expect(dead_code, reason = "it is reached through the ring's header")] Vec<u64>),
}

pub(crate) struct Ring {
    header: *mut QueueHeader,
    mask: usize,
    slot_size: usize,
    memory: Memory,
}

// SAFETY: the ring owns its memory, which belongs to no thread.
unsafe impl Send for Ring {}
// SAFETY: `&Ring` gives only atomics and raw pointers.
unsafe impl Sync for Ring {}

impl Ring {
    /// Checks that the header describes slots that lie within the mapping and hold any request's head.
    ///
    /// # Safety
    ///
    /// `mapping` is a new rxe ring, whose other end only the kernel drives.
    pub(crate) unsafe fn new(mapping: MmapRaw) -> Result<Self> {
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
        Ok(Self { header, mask: mask as usize, slot_size, memory: Memory::Mapped(mapping.into()) })
    }

    /// A ring of this process's own, with both ends here.
    pub(crate) fn private<T>(capacity: u32) -> std::io::Result<Self> {
        let (slots, slot_size) = ((capacity as usize + 1).next_power_of_two(), size_of::<T>());
        const { assert!(align_of::<T>() <= align_of::<u64>()) };
        let bytes = size_of::<QueueHeader>() + slots * slot_size;
        let (header, memory) = if bytes <= HEAP_BYTES {
            let mut words = vec![0u64; bytes.div_ceil(size_of::<u64>())];
            (words.as_mut_ptr().cast(), Memory::Heap(words))
        } else {
            let mapping = MmapRaw::from(MmapMut::map_anon(bytes)?);
            (mapping.as_mut_ptr().cast(), Memory::Mapped(mapping.into()))
        };
        Ok(Self { header, mask: slots - 1, slot_size, memory })
    }

    /// Another view of a mapped ring, which keeps the mapping too.
    pub(crate) fn share(&self) -> Option<Self> {
        let Memory::Mapped(mapping) = &self.memory else { return None };
        Some(Self { memory: Memory::Mapped(Arc::clone(mapping)), ..*self })
    }

    /// The entries that it holds at once. One slot always stays empty.
    pub(crate) fn capacity(&self) -> u32 {
        self.mask as u32
    }

    /// The highest index.
    #[inline(always)]
    pub(crate) fn last(&self) -> usize {
        self.mask
    }

    /// The bytes of a slot that follow a head of type `Head`.
    pub(crate) fn room_after<Head>(&self) -> u32 {
        u32::try_from(self.slot_size.saturating_sub(size_of::<Head>())).unwrap_or(u32::MAX)
    }

    /// The index after `index`. The kernel compares indices unmasked, so they are kept masked.
    #[inline(always)]
    pub(crate) fn after(&self, index: usize) -> usize {
        index.wrapping_add(1) & self.mask
    }

    /// The slot at an index that is 0 or came from [`Self::after`].
    #[inline(always)]
    pub(crate) fn slot<T>(&self, index: usize) -> *mut T {
        self.header.wrapping_add(1).wrapping_byte_add(index * self.slot_size).cast()
    }

    #[inline(always)]
    pub(crate) fn producer(&self) -> &AtomicU32 {
        // SAFETY: the word is mapped and aligned, and both sides access it atomically.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.header).producer_index) }
    }

    #[inline(always)]
    pub(crate) fn consumer(&self) -> &AtomicU32 {
        // SAFETY: as for the producer.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.header).consumer_index) }
    }
}
