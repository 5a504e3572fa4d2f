//! What the owner of a pool of receives shares with its senders.
//!
//! Any change here is a new [`VERSION`](super::message::VERSION).
#![allow(unsafe_code)]

use super::claims::{Claims, Tag};
use super::layout::{Apart, Piece, Shape, start_of};
use super::protocol::Cell;
use crate::contract::Mapping;
use crate::soft::HEADER_BYTES;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The longest datagram, with its header.
pub(super) const PARCEL_BYTES: u32 = HEADER_BYTES + 4096;
const PARCEL_STRIDE: usize = (PARCEL_BYTES as usize).next_multiple_of(64);

#[repr(C)]
struct Header {
    offered: Apart<AtomicU64>,
    claimed: Apart<AtomicU64>,
    limit: Apart<Limit>,
}

/// The limit of a shared receive queue, below the count of its events that the owner has yet to raise.
pub(super) struct Limit(AtomicU64);

impl Limit {
    pub(super) fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed) as u32
    }

    pub(super) fn set(&self, limit: u32) {
        self.change(|_, events| Some((limit, events)));
    }

    /// Turns the limit into an event if fewer receives than that are left, and says whether it did.
    pub(super) fn trip(&self, left: u64) -> bool {
        self.change(|limit, events| (left < limit.into()).then(|| (0, events.wrapping_add(1))))
    }

    pub(super) fn take_event(&self) -> bool {
        self.change(|limit, events| Some((limit, events.checked_sub(1)?)))
    }

    fn change(&self, change: impl Fn(u32, u32) -> Option<(u32, u32)>) -> bool {
        let change = |word: u64| {
            let (limit, events) = change(word as u32, (word >> 32) as u32)?;
            Some(u64::from(events) << 32 | u64::from(limit))
        };
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change).is_ok()
    }
}

/// One receive's claim, and the message that met it.
#[repr(C, align(128))]
pub(super) struct Slot {
    tag: Tag,
    /// Of a datagram: the service level above the sender's queue pair number.
    pub(super) source: AtomicU32,
    pub(super) cell: Cell,
}

/// A header, the slots, their descriptors, the row, and a parcel for each slot. Each side keeps
/// its own copy of the shape, so no index leaves the block.
pub(super) struct PoolBlock {
    header: NonNull<Header>,
    pub(super) shape: Shape,
    _mapping: Mapping,
}

// SAFETY: it gives only atomics and raw pointers, into a mapping that it keeps.
unsafe impl Send for PoolBlock {}
// SAFETY: as above.
unsafe impl Sync for PoolBlock {}

/// Where the descriptors, the row and the parcels start, and where the block ends.
fn offsets(shape: Shape) -> [usize; 4] {
    let slots = shape.slots as usize;
    let descriptors = size_of::<Header>() + slots * size_of::<Slot>();
    let row = descriptors + slots * shape.pieces as usize * size_of::<Piece>();
    let parcels = (row + slots * size_of::<AtomicU32>()).next_multiple_of(64);
    [descriptors, row, parcels, parcels + slots * PARCEL_STRIDE]
}

impl PoolBlock {
    pub(super) fn bytes(shape: Shape) -> usize {
        offsets(shape)[3]
    }

    pub(super) fn new(mapping: Mapping, shape: Shape) -> Option<Self> {
        let header = start_of(&mapping, Self::bytes(shape.checked()?))?;
        Some(Self { header, shape, _mapping: mapping })
    }

    /// A slot's own number, whatever a peer has called it.
    pub(super) fn index(&self, slot: u32) -> usize {
        (slot & (self.shape.slots - 1)) as usize
    }

    fn at<T>(&self, offset: usize, index: usize) -> *mut T {
        self.header.as_ptr().wrapping_byte_add(offset).cast::<T>().wrapping_add(index)
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is long enough, aligned and kept, and any bytes are a header.
        unsafe { self.header.as_ref() }
    }

    pub(super) fn limit(&self) -> &Limit {
        &self.header().limit
    }

    pub(super) fn slot(&self, slot: u32) -> &Slot {
        // SAFETY: the slots follow the header, the index is masked, and any bytes are a slot.
        unsafe { &*self.at(size_of::<Header>(), self.index(slot)) }
    }

    /// Room for a receive's pieces. Its list ends at the first empty one.
    pub(super) fn descriptor(&self, slot: u32) -> &[Piece] {
        let pieces = self.shape.pieces as usize;
        // SAFETY: each slot has that many pieces, and any bytes are a piece.
        unsafe {
            slice::from_raw_parts(
                self.at(offsets(self.shape)[0], self.index(slot) * pieces),
                pieces,
            )
        }
    }

    /// [`PARCEL_BYTES`] for a datagram, which belong to whoever has the slot.
    pub(super) fn parcel(&self, slot: u32) -> *mut u8 {
        self.at(offsets(self.shape)[2], self.index(slot) * PARCEL_STRIDE)
    }
}

impl Claims for PoolBlock {
    fn offered(&self) -> &AtomicU64 {
        &self.header().offered
    }

    fn claimed(&self) -> &AtomicU64 {
        &self.header().claimed
    }

    fn row(&self, position: u64) -> &AtomicU32 {
        // SAFETY: the row has a place for each slot, and the index is masked.
        unsafe { &*self.at(offsets(self.shape)[1], self.index(position as u32)) }
    }

    fn tag(&self, slot: u32) -> &Tag {
        &self.slot(slot).tag
    }
}
