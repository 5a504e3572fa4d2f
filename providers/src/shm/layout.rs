//! What a device shares with its peers. Every field is atomic, and all zeros is closed and empty.
//!
//! Any change here is a new [`VERSION`](super::message::VERSION).
#![allow(unsafe_code)]

use super::claims::Tray;
use super::mailbox::Mailbox;
use super::offer::Offer;
use super::protocol::{self, Arrival, CELL_WORDS, Cell, Credit, Mark, Watch};
use crate::contract::{LocalKey, Mapping, QpState, Sge, Status};
use crate::soft::{KeyTable, Limits, Rights};
use memmap2::MmapRaw;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The longest message that travels in its cell.
pub(super) const CELL_BYTES: u32 = (CELL_WORDS * size_of::<u64>()) as u32;
/// The bytes that one mailbox request moves.
pub(super) const BOUNCE_BYTES: u32 = 256 << 10;
/// A power of two. See `spool`.
pub(super) const SPOOL_BYTES: u32 = 128 << 10;
/// The parts in which two cores copy a message. See `tandem`.
pub(super) const CHUNK_BYTES: u32 = 64 << 10;
/// The `place` of a registration that is not in the arena.
pub(super) const FOREIGN: u64 = u64::MAX;

/// Two queues for each queue pair.
pub(super) type Board = protocol::Board<{ 2 * Limits::HIGHEST.max_qp as usize / 64 }>;

/// A type of atomics only, for which any bytes are a value.
///
/// # Safety
///
/// That is so.
pub(super) unsafe trait Atomics: Sync {}

// SAFETY: it holds atomics only.
unsafe impl Atomics for Board {}
// SAFETY: it holds atomics only.
unsafe impl Atomics for DeviceBlock {}

/// A `T` at the start of a mapping.
pub(super) struct Shared<T> {
    value: NonNull<T>,
    _mapping: Mapping,
}

// SAFETY: it gives only `&T`.
unsafe impl<T: Sync> Send for Shared<T> {}
// SAFETY: it gives only `&T`.
unsafe impl<T: Sync> Sync for Shared<T> {}

impl<T: Atomics> Shared<T> {
    pub(super) fn new(mapping: Mapping) -> Option<Self> {
        Some(Self { value: start_of(&mapping, size_of::<T>())?, _mapping: mapping })
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is long enough, aligned and kept, and any bytes are a `T`.
        unsafe { self.value.as_ref() }
    }
}

pub(super) fn start_of<T>(mapping: &MmapRaw, needed: usize) -> Option<NonNull<T>> {
    NonNull::new(mapping.as_mut_ptr().cast::<T>())
        .filter(|start| start.is_aligned() && mapping.len() >= needed)
}

/// One for each context.
#[repr(C)]
pub(super) struct DeviceBlock {
    /// A robust futex that the agent holds, so the kernel marks it when the process dies.
    pub(super) pulse: AtomicU32,
    /// Set by a sender that has left an event, or a receive, for the owner to deal with.
    pub(super) attention: Apart<AtomicU32>,
    pub(super) keys: KeyTable,
}

/// Keeps a value clear of its neighbours' cache lines, and of their prefetched twins.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Apart<T>(T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// What a queue pair tells its peer in one word, so that one comparison finds any change.
///
/// It is wide enough never to come back to a value that the sender of an old connection remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Door(pub(super) u64);

impl Door {
    /// No door ever has this value.
    pub(super) const NEVER: Self = Self(u64::MAX);
    /// A registration that a receive named has ended, so senders check every descriptor.
    pub(super) const STRICT: u64 = 1 << 8;
    /// In ERR, and no sender is at work: the receives that are left may be flushed.
    pub(super) const FLUSH: u64 = 1 << 9;
    /// Being reset or destroyed.
    pub(super) const CLOSING: u64 = 1 << 10;
    /// Set for as long as the queue pair exists.
    pub(super) const PRESENT: u64 = 1 << 11;
    const RIGHTS: u64 = 0xf;
    const STATE_SHIFT: u32 = 4;
    const STATE: u64 = 0xf << Self::STATE_SHIFT;
    const EPOCH_SHIFT: u32 = 16;

    /// A door in RESET. The epoch counts the resets.
    pub(super) fn reset(epoch: u64) -> Self {
        Self(epoch << Self::EPOCH_SHIFT | Self::PRESENT)
    }

    #[inline(always)]
    pub(super) fn state(self) -> QpState {
        QpState(((self.0 & Self::STATE) >> Self::STATE_SHIFT) as u8)
    }

    pub(super) fn epoch(self) -> u64 {
        self.0 >> Self::EPOCH_SHIFT
    }

    #[inline(always)]
    pub(super) fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub(super) fn allows(self, needed: Rights) -> bool {
        self.has(u64::from(needed.bits()) & Self::RIGHTS)
    }

    pub(super) fn is_open(self) -> bool {
        crate::soft::accepts_packets(self.state()) && !self.has(Self::CLOSING)
    }

    pub(super) fn with(self, flag: u64) -> Self {
        Self(self.0 | flag)
    }

    pub(super) fn with_state(self, state: QpState) -> Self {
        Self(self.0 & !Self::STATE | u64::from(state.0) << Self::STATE_SHIFT)
    }

    pub(super) fn with_rights(self, rights: u32) -> Self {
        Self(self.0 & !Self::RIGHTS | u64::from(rights) & Self::RIGHTS)
    }
}

/// What a cell's `kind` holds: these bits, and a status above them.
pub(super) mod kind {
    /// A datagram has a route header.
    pub(crate) const ROUTED: u32 = 1 << 4;
    /// A key has been invalidated. It takes the place of immediate data.
    pub(crate) const INVALIDATED: u32 = 1 << 3;
    /// The poller places it: from its cell, or from the spool if it is too long for that.
    pub(crate) const IN_CELL: u32 = 1 << 2;
    pub(crate) const IMM: u32 = 1 << 1;
    pub(crate) const WRITE: u32 = 1 << 0;
    pub(super) const STATUS_SHIFT: u32 = 8;
}

pub(super) const fn failed_kind(status: Status) -> u32 {
    status.0 << kind::STATUS_SHIFT
}

#[inline(always)]
pub(super) fn status_of(kind: u32) -> Status {
    Status(kind >> kind::STATUS_SHIFT)
}

/// The start of a queue pair's block.
#[repr(C)]
pub(super) struct Header {
    door: AtomicU64,
    pub(super) watch: Watch,
    /// The one sender that may attach, which swaps it for 0. See [`invitation`].
    pub(super) invitation: AtomicU64,
    /// The index of this connection's first receive.
    pub(super) first_receive: AtomicU32,
    pub(super) rnr_timer: AtomicU32,
    pub(super) qkey: AtomicU32,
    /// The event that a sender's bad request has caused, or 0.
    pub(super) alert: AtomicU32,
    pub(super) tray: Apart<Tray>,
    /// By epoch, as a sender from before a reset may still set and clear its own.
    marks: Apart<[Mark; 32]>,
    pub(super) credit: Apart<Credit>,
    pub(super) mailbox: Apart<Mailbox>,
    /// The position up to which the poller has emptied the spool.
    pub(super) spool_freed: Apart<AtomicU32>,
    pub(super) offer: Apart<Offer>,
}

/// What a sender must know in order to attach: the same facts that a wire would check.
pub(super) fn invitation(epoch: u64, sender: u32, psn: u32) -> u64 {
    epoch << 48 | u64::from(sender) << 24 | u64::from(psn)
}

impl Header {
    #[inline(always)]
    pub(super) fn door(&self) -> Door {
        Door(self.door.load(Ordering::Acquire))
    }

    /// Changes the door unless `change` declines, and returns what it was if it did.
    pub(super) fn change_door(&self, change: impl Fn(Door) -> Option<Door>) -> Option<Door> {
        let changed = self.door.fetch_update(Ordering::AcqRel, Ordering::Acquire, |door| {
            change(Door(door)).map(|door| door.0)
        });
        changed.ok().map(Door)
    }

    pub(super) fn mark(&self, epoch: u64) -> &Mark {
        &self.marks[epoch as usize % self.marks.len()]
    }
}

/// One piece of a posted receive.
#[repr(C)]
pub(super) struct Piece {
    address: AtomicU64,
    length: AtomicU32,
    key: AtomicU32,
}

impl Piece {
    #[inline(always)]
    pub(super) fn get(&self) -> Sge {
        let (address, length) =
            (self.address.load(Ordering::Relaxed), self.length.load(Ordering::Relaxed));
        Sge { address, length, key: LocalKey(self.key.load(Ordering::Relaxed)) }
    }

    #[inline(always)]
    pub(super) fn clear(&self) {
        self.length.store(0, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn set(&self, piece: Sge) {
        self.address.store(piece.address, Ordering::Relaxed);
        self.length.store(piece.length, Ordering::Relaxed);
        self.key.store(piece.key.0, Ordering::Relaxed);
    }
}

/// The sizes of a queue pair's block: a header, then cells, descriptors, the bounce buffer, the spool
/// and a spare chunk.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) slots: u32,
    pub(super) pieces: u32,
}

impl Shape {
    pub(super) fn checked(self) -> Option<Self> {
        let limits = Limits::HIGHEST;
        let is_valid = self.slots.is_power_of_two()
            && self.slots <= limits.max_qp_wr.max(limits.max_srq_wr)
            && (1..=limits.max_sge).contains(&self.pieces);
        is_valid.then_some(self)
    }

    fn descriptors(self) -> usize {
        size_of::<Header>() + self.slots as usize * size_of::<Cell>()
    }

    fn bounce(self) -> usize {
        (self.descriptors() + (self.slots * self.pieces) as usize * size_of::<Piece>())
            .next_multiple_of(4096)
    }

    pub(super) fn bytes(self) -> usize {
        self.bounce() + (BOUNCE_BYTES + SPOOL_BYTES + CHUNK_BYTES) as usize
    }
}

/// A queue pair's block. Each side keeps its own copy of the shape, so no index leaves the block.
pub(super) struct QpBlock {
    header: NonNull<Header>,
    descriptors: NonNull<Piece>,
    mask: u32,
    pub(super) shape: Shape,
    _mapping: Mapping,
}

// SAFETY: it gives only atomics and raw pointers, into a mapping that it keeps.
unsafe impl Send for QpBlock {}
// SAFETY: as above.
unsafe impl Sync for QpBlock {}

impl QpBlock {
    pub(super) fn new(mapping: Mapping, shape: Shape) -> Option<Self> {
        let header = start_of::<Header>(&mapping, shape.checked()?.bytes())?;
        // SAFETY: the mapping holds the whole shape.
        let descriptors = unsafe { header.byte_add(shape.descriptors()).cast() };
        Some(Self { header, descriptors, mask: shape.slots - 1, shape, _mapping: mapping })
    }

    #[inline(always)]
    pub(super) fn slot(&self, index: u32) -> usize {
        (index & self.mask) as usize
    }

    #[inline(always)]
    pub(super) fn cells(&self) -> &[Cell] {
        // SAFETY: the cells follow the header, one for each slot, and any bytes are a cell.
        unsafe {
            std::slice::from_raw_parts(self.header.add(1).cast().as_ptr(), self.mask as usize + 1)
        }
    }

    #[inline(always)]
    pub(super) fn cell(&self, index: u32) -> &Cell {
        &self.cells()[self.slot(index)]
    }

    /// Stamps the cells of a connection that has ended, whose receives ran from `first` to `end`.
    /// One that no message met would keep an older stamp, which matches again once the indices wrap.
    pub(super) fn restamp(&self, first: u32, end: u32, arrival: Arrival) {
        for back in 1..=end.wrapping_sub(first).min(self.shape.slots) {
            let index = end.wrapping_sub(back);
            self.cell(index).publish(index, arrival);
        }
    }

    /// Room for a receive's pieces. Its list ends at the first empty one.
    #[inline(always)]
    pub(super) fn descriptor(&self, index: u32) -> &[Piece] {
        let pieces = self.shape.pieces as usize;
        // SAFETY: each slot has that many pieces, at least one, and any bytes are a piece.
        unsafe {
            std::hint::assert_unchecked(pieces > 0);
            std::slice::from_raw_parts(
                self.descriptors.add(self.slot(index) * pieces).as_ptr(),
                pieces,
            )
        }
    }

    /// [`BOUNCE_BYTES`] that belong to whichever side the mailbox waits for.
    pub(super) fn bounce(&self) -> *mut u8 {
        self.header.as_ptr().cast::<u8>().wrapping_add(self.shape.bounce())
    }

    /// Room for [`CHUNK_BYTES`].
    pub(super) fn spare(&self) -> *mut u8 {
        self.spool(0).wrapping_add(SPOOL_BYTES as usize)
    }

    /// The byte of the spool at a position.
    pub(super) fn spool(&self, position: u32) -> *mut u8 {
        self.bounce().wrapping_add((BOUNCE_BYTES + position % SPOOL_BYTES) as usize)
    }
}

impl Deref for QpBlock {
    type Target = Header;

    #[inline(always)]
    fn deref(&self) -> &Header {
        // SAFETY: the mapping is long enough, aligned and kept, and any bytes are a header.
        unsafe { self.header.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::recv::FLUSHED;

    #[test]
    fn no_cell_announces_a_message_after_a_lap_of_flushed_receives() {
        let shape = Shape { slots: 4, pieces: 1 };
        let block = QpBlock::new(Mapping::anonymous(shape.bytes()).unwrap(), shape).unwrap();
        block.cell(0).publish(0, Arrival { length: 8, imm: 0, kind: 0 });
        let next_lap = [u32::MAX, 0];
        // The first matches a cell that was never written, and the second the old message.
        assert!(next_lap.iter().all(|index| block.cell(*index).arrival(*index).is_some()));
        block.restamp(0, u32::MAX, FLUSHED);
        assert_eq!(next_lap.map(|index| block.cell(index).arrival(index)), [None, None]);
    }
}
