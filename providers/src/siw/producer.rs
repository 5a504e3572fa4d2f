//! What siw's send and receive queues share.
//!
//! The driver takes an entry as soon as it has any flag, with or without a doorbell. It copies the
//! entry, and then clears the flags. So a release store of the flags hands an entry over, and an
//! acquire load that finds none takes it back.
#![allow(unsafe_code)]

use crate::contract::Sge;
use memmap2::MmapRaw;
use rdma_verbs_sys::siw::{self as abi, Rqe, Sqe};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

/// An entry's flags, number of pieces and opcode, which one store writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp(u32);

const STAMP_OFFSET: usize = offset_of!(Sqe, flags);
const _: () = assert!(STAMP_OFFSET == offset_of!(Rqe, flags));

impl Stamp {
    const NONE: Self = Self(0);

    #[inline(always)]
    pub(super) const fn new(flags: u16, pieces: u8, opcode: u8) -> Self {
        let [low, high] = flags.to_ne_bytes();
        Self(u32::from_ne_bytes([low, high, pieces, opcode]))
    }
}

/// The end of a ring of [`Sqe`] or [`Rqe`] that fills entries for the driver.
pub(super) struct Producer<T> {
    next: *mut T,
    start: *mut T,
    end: *mut T,
    /// The first entry of the open batch, and its stamp. The driver goes in order, so keeping that
    /// one stamp back hides the whole batch.
    first: *mut T,
    withheld: Stamp,
    _mapping: MmapRaw,
}

// SAFETY: the producer owns its mapping, which belongs to no thread.
unsafe impl<T> Send for Producer<T> {}
// SAFETY: `&Producer` only loads atomically.
unsafe impl<T> Sync for Producer<T> {}

impl<T> Producer<T> {
    /// # Safety
    ///
    /// `mapping` is a new ring of exactly one or more entries, whose other end only siw drives.
    pub(super) unsafe fn new(mapping: MmapRaw) -> Self {
        let start = mapping.as_mut_ptr().cast::<T>();
        let end = start.wrapping_byte_add(mapping.len());
        Self { next: start, start, end, first: start, withheld: Stamp::NONE, _mapping: mapping }
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        if self.withheld != Stamp::NONE && self.next == self.first {
            return false;
        }
        // SAFETY: `next` is an entry.
        unsafe { !is_drivers(self.next) }
    }

    /// With no batch open. The driver takes entries in order, so the last stands for them all.
    #[inline]
    pub(super) fn has_room_for(&self, count: usize) -> bool {
        let index = |entry: *mut T| (entry.addr() - self.start.addr()) / size_of::<T>();
        let (Some(others), entries) = (count.checked_sub(1), index(self.end)) else { return true };
        // SAFETY: the index is below the number of entries.
        count <= entries
            && unsafe { !is_drivers(self.start.add((index(self.next) + others) % entries)) }
    }

    /// Claims the next entry for `write`, which gives its stamp. It is ours if the ring has room.
    #[inline(always)]
    pub(super) fn claim(&mut self, write: impl FnOnce(*mut T) -> Stamp) -> *mut T {
        let (entry, opens_batch) = (self.next, self.withheld == Stamp::NONE);
        let after = entry.wrapping_add(1);
        self.next = if after == self.end { self.start } else { after };
        let stamp = write(entry);
        if opens_batch {
            (self.first, self.withheld) = (entry, stamp);
        } else {
            // SAFETY: it is an entry.
            unsafe { stamp_of(entry) }.store(stamp.0, Ordering::Release);
        }
        entry
    }

    /// Shows the open batch to the driver, if there is one.
    #[inline(always)]
    pub(super) fn publish(&mut self) {
        let (first, stamp) = (self.first, std::mem::replace(&mut self.withheld, Stamp::NONE));
        if stamp != Stamp::NONE {
            // SAFETY: `first` is an entry.
            unsafe { stamp_of(first) }.store(stamp.0, Ordering::Release);
        }
    }
}

/// # Safety
///
/// `entry` is an entry of a ring that stays mapped for `'a`.
#[inline(always)]
unsafe fn stamp_of<'a, T>(entry: *mut T) -> &'a AtomicU32 {
    // SAFETY: the word is mapped and aligned, and the driver changes it with single stores.
    unsafe { AtomicU32::from_ptr(entry.byte_add(STAMP_OFFSET).cast()) }
}

/// Whether the driver has yet to take the entry.
///
/// # Safety
///
/// `entry` is an entry of a mapped ring.
#[inline(always)]
pub(super) unsafe fn is_drivers<T>(entry: *mut T) -> bool {
    const VALID: Stamp = Stamp::new(abi::flags::VALID, 0, 0);
    // SAFETY: the caller's contract is passed on.
    unsafe { stamp_of(entry) }.load(Ordering::Acquire) & VALID.0 != 0
}

/// Writes a scatter list, and returns its length.
///
/// The driver cannot step over an empty piece as it transmits, and reads the first piece even of a
/// list that has none. So the list gets no empty piece, unless that is its only one.
///
/// # Safety
///
/// `list` lies in a claimed entry, and has room for the pieces.
#[inline(always)]
pub(super) unsafe fn write_pieces(
    list: *mut abi::Sge,
    mut pieces: impl Iterator<Item = Sge>,
) -> u8 {
    let mut count = 0;
    let mut add = |piece: Sge| {
        let entry = abi::Sge { laddr: piece.address, length: piece.length, lkey: piece.key.0 };
        // SAFETY: the caller vouches for the room, and every list has room for one.
        unsafe { list.add(count as usize).write(entry) };
        count += u8::from(piece.length != 0);
    };
    add(pieces.next().unwrap_or_default());
    for piece in pieces {
        add(piece);
    }
    count.max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contract::LocalKey;
    use memmap2::MmapMut;

    #[test]
    fn a_batch_is_hidden_until_it_is_published_and_cannot_lap_itself() {
        let mapping = MmapMut::map_anon(2 * size_of::<Rqe>()).unwrap();
        // SAFETY: it is a new ring, and nothing drives its other end.
        let mut producer = unsafe { Producer::<Rqe>::new(mapping.into()) };
        let stamp = |_| Stamp::new(abi::flags::VALID, 1, 0);
        assert!(producer.has_room_for(2) && !producer.has_room_for(3));
        let first = producer.claim(stamp);
        assert!(producer.has_room());
        producer.claim(stamp);
        // SAFETY: it is an entry.
        let is_shown = move || unsafe { is_drivers(first) };
        assert_eq!((is_shown(), producer.has_room()), (false, false));
        producer.publish();
        assert_eq!((is_shown(), producer.has_room()), (true, false));
        // SAFETY: it is an entry.
        unsafe { (*first).flags = 0 };
        producer.publish();
        assert_eq!((is_shown(), producer.has_room()), (false, true));
        assert!(producer.has_room_for(1) && !producer.has_room_for(2));
    }

    #[test]
    fn a_list_has_an_empty_piece_only_if_it_has_no_other() {
        let written = |lengths: &[u32]| {
            let mut list = [abi::Sge { laddr: 9, length: 9, lkey: 9 }; 6];
            let pieces = lengths.iter().map(|&length| Sge { address: 0, length, key: LocalKey(0) });
            // SAFETY: the list has room for six.
            let count = unsafe { write_pieces(list.as_mut_ptr(), pieces) };
            list[..count.into()].iter().map(|piece| piece.length).collect::<Vec<_>>()
        };
        assert_eq!(written(&[]), [0]);
        assert_eq!(written(&[0, 0]), [0]);
        assert_eq!(written(&[0, 1, 0, 0, 2, 0]), [1, 2]);
        assert_eq!(written(&[1, 2, 3, 4, 5, 6]), [1, 2, 3, 4, 5, 6]);
    }
}
