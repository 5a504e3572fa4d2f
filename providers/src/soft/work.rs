//! Send requests, and a queue for those that must wait.
#![allow(unsafe_code)]

use super::Plan;
use crate::contract::{Opcode, QueueLimits, SendFlags, SendHeader, Sge, copy_shared};
use crate::heap;
use std::collections::VecDeque;
use std::ptr;

/// A send request without its pieces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) header: SendHeader,
    pub(crate) length: u32,
    /// How many requests its queue has taken, this one included.
    pub(crate) sequence: u64,
}

impl Work {
    #[inline(always)]
    pub(crate) fn opcode(&self) -> Opcode {
        self.header.operation.opcode()
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: SendFlags) -> bool {
        self.header.flags.contains(flag)
    }
}

/// A request that waits.
pub(crate) struct Held {
    pub(crate) work: Work,
    pub(crate) plan: Plan,
    slot: usize,
    pieces: usize,
}

/// Waiting requests, in order, with copies of their lists and inline data. It allocates only when made.
pub(crate) struct HeldWork {
    queue: VecDeque<Held>,
    slots: usize,
    limits: QueueLimits,
    pieces: Vec<Sge>,
    inline: Vec<u8>,
}

impl HeldWork {
    pub(crate) fn new(limits: QueueLimits) -> std::io::Result<Self> {
        let slots = limits.send_depth as usize;
        Ok(Self {
            queue: heap::with_capacity(slots)?.into(),
            slots,
            limits,
            pieces: heap::with_capacity(slots * limits.send_pieces as usize)?,
            inline: heap::zeros(slots * limits.inline_bytes as usize)?,
        })
    }

    /// # Safety
    ///
    /// The request keeps to the queue's limits. If it is inline, it has at most one piece, which is readable.
    pub(crate) unsafe fn push(&mut self, work: Work, pieces: &[Sge], plan: Plan) {
        let slot = self.queue.back().map_or(0, |last| (last.slot + 1) % self.slots);
        let first = slot * self.limits.send_pieces as usize;
        let end = first + pieces.len();
        // The list grows into its capacity as it is used, so unused depth touches no memory.
        self.pieces.resize(self.pieces.len().max(end), Sge::default());
        let kept = &mut self.pieces[first..end];
        kept.copy_from_slice(pieces);
        if let (true, [piece]) = (work.has(SendFlags::INLINE), kept) {
            let copy =
                self.inline.as_mut_ptr().wrapping_add(slot * self.limits.inline_bytes as usize);
            // SAFETY: the piece is readable, and no longer than a slot's inline bytes.
            unsafe {
                copy_shared(
                    ptr::with_exposed_provenance(piece.address as usize),
                    copy,
                    piece.length as usize,
                )
            };
            piece.address = copy.expose_provenance() as u64;
        }
        self.queue.push_back(Held { work, plan, slot, pieces: pieces.len() });
    }

    pub(crate) fn front(&self) -> Option<(&Held, &[Sge])> {
        self.get(0)
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<(&Held, &[Sge])> {
        let held = self.queue.get(index)?;
        Some((held, &self.pieces[held.slot * self.limits.send_pieces as usize..][..held.pieces]))
    }

    pub(crate) fn pop(&mut self) {
        self.queue.pop_front();
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn clear(&mut self) {
        self.queue.clear();
    }
}
