//! Carries a message of middling length to foreign memory with two copies instead of a system call.
//!
//! The spool is a ring of bytes in the receiver's block. A position counts bytes for ever, and a
//! message never wraps. Its cell says where it starts, and publishing the cell releases it.
#![allow(unsafe_code)]

use super::copy::{at, copy};
use super::layout::{QpBlock, SPOOL_BYTES};
use super::peer::Peer;
use super::protocol::Cell;
use crate::contract::Sge;
use std::sync::atomic::Ordering;

/// Beyond this, the kernel's one copy is faster.
const LONGEST: u32 = 16 << 10;
const LINE: u32 = 64;
const PAGE: u32 = 4096;

/// The sender's place in the spool.
#[derive(Default)]
pub(super) struct Spooler {
    head: u32,
    /// Nothing before this is unread.
    freed: u32,
}

impl Spooler {
    /// Goes on from where the last connection's messages ended.
    pub(super) fn attach(block: &QpBlock) -> Self {
        let freed = block.spool_freed.load(Ordering::Acquire);
        Self { head: freed, freed }
    }

    /// Takes room for a message, and gives its position.
    fn reserve(&mut self, length: u32, read_freed: impl FnOnce() -> u32) -> Option<u32> {
        let (length, offset) = (length.next_multiple_of(LINE), self.head % SPOOL_BYTES);
        let next_lap = self.head.wrapping_add(SPOOL_BYTES - offset);
        let mut start = if offset + length > SPOOL_BYTES { next_lap } else { self.head };
        let fits =
            |start: u32, freed| start.wrapping_add(length).wrapping_sub(freed) <= SPOOL_BYTES;
        if offset % PAGE + length >= PAGE || !fits(start, self.freed) {
            let freed = read_freed();
            if freed == self.head && offset > 0 {
                // An empty spool starts over, so that a quiet connection keeps few pages.
                (start, self.freed) = (next_lap, next_lap);
            } else if freed.wrapping_sub(self.freed).cast_signed() > 0 {
                self.freed = freed;
            }
        }
        fits(start, self.freed).then(|| {
            self.head = start.wrapping_add(length);
            start
        })
    }
}

impl Peer {
    /// Puts the message for the next receive in the spool, unless it is too long or there is no room.
    ///
    /// # Safety
    ///
    /// The mark is set, and the pieces are the device's and add up to `length`.
    #[inline(never)]
    pub(super) unsafe fn spool(&mut self, length: u32, pieces: &[Sge]) -> bool {
        let block = &self.block;
        let read_freed = || block.spool_freed.load(Ordering::Acquire);
        let reserved = (length <= LONGEST).then(|| self.spooler.reserve(length, read_freed));
        let Some(position) = reserved.flatten() else { return false };
        pieces.iter().fold(block.spool(position), |end, piece| {
            // SAFETY: the reserved range lies in the spool, and the poller has left it.
            unsafe { copy(at(piece.address), end, piece.length as usize) };
            end.wrapping_add(piece.length as usize)
        });
        block.cell(self.next).payload[0].store(position.into(), Ordering::Relaxed);
        true
    }
}

/// Copies the message that `cell` announces, and frees its room.
///
/// # Safety
///
/// `to` is writable for `length` bytes.
#[inline(never)]
pub(super) unsafe fn unspool(block: &QpBlock, cell: &Cell, to: *mut u8, length: u32) {
    let position = cell.payload[0].load(Ordering::Relaxed) as u32;
    let length = length.min(SPOOL_BYTES - position % SPOOL_BYTES);
    // SAFETY: the length is within both ranges, whatever the sender has claimed.
    unsafe { copy(block.spool(position), to, length as usize) };
    let end = position.wrapping_add(length.next_multiple_of(LINE));
    block.spool_freed.store(end, Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::VecDeque;

    #[test]
    fn unread_messages_never_share_a_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        let first = 0u32.wrapping_sub(3 * SPOOL_BYTES + LINE);
        let (mut spooler, mut freed) = (Spooler { head: first, freed: first }, first);
        let (mut unread, mut refusals) = (VecDeque::<(u32, u32)>::new(), 0);
        for _ in 0..50_000 {
            let length = random.u32(49..=LONGEST >> random.clone().u32(0..8));
            if let Some(start) = spooler.reserve(length, || freed) {
                let range = |start: u32, length| start % SPOOL_BYTES..start % SPOOL_BYTES + length;
                let new = range(start, length);
                assert!(new.end <= SPOOL_BYTES);
                let mut old = unread.iter().map(|(start, length)| range(*start, *length));
                assert!(old.all(|old| old.end <= new.start || new.end <= old.start));
                unread.push_back((start, length));
            } else {
                assert!(!unread.is_empty(), "an empty spool takes any message");
                refusals += 1;
            }
            if random.bool()
                && let Some((start, length)) = unread.drain(..unread.len().min(2)).next_back()
            {
                freed = start.wrapping_add(length.next_multiple_of(LINE));
            }
        }
        assert!(refusals > 0);
    }

    #[test]
    fn a_pingpong_keeps_to_the_first_pages() {
        let mut spooler = Spooler::default();
        for _ in 0..1000 {
            let freed = spooler.head;
            assert!(spooler.reserve(1000, || freed).unwrap() % SPOOL_BYTES < 2 * PAGE);
        }
    }
}
