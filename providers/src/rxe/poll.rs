#![allow(unsafe_code)]

use super::ring::Ring;
use crate::contract::{CompletionRing, Opcode, Status, WorkCompletion};
use rdma_verbs_sys::uverbs::{Wc, wc_flags};
use std::sync::atomic::Ordering;

/// rxe's completion queue.
pub struct Poller {
    ring: Ring,
    next: usize,
    /// The kernel's index at the last refresh.
    produced: usize,
}

impl Poller {
    pub(super) fn new(ring: Ring) -> Self {
        Self { ring, next: 0, produced: 0 }
    }
}

// SAFETY: rxe queues a request's one entry as it takes the request off its ring, from the task
// that writes its pieces, and each entry is read once.
unsafe impl CompletionRing for Poller {
    #[inline(always)]
    fn refresh(&mut self) {
        self.produced = self.ring.producer().load(Ordering::Acquire) as usize;
    }

    #[inline(always)]
    fn peek(&mut self) -> Option<WorkCompletion> {
        if self.next == self.produced {
            return None;
        }
        // SAFETY: `refresh` acquired the slot, and the kernel leaves it alone until `advance`.
        let entry = unsafe { self.ring.slot::<Wc>(self.next).read() };
        Some(WorkCompletion {
            id: entry.wr_id,
            status: Status(entry.status),
            opcode: Opcode(entry.opcode as u8),
            byte_len: entry.byte_len,
            imm: u32::from_be(entry.ex),
            has_imm: entry.wc_flags & wc_flags::WITH_IMM != 0,
            qp_number: entry.qp_num,
            vendor_error: entry.vendor_err,
        })
    }

    // Published for each entry: a program may repost before it takes the next one.
    #[inline(always)]
    fn advance(&mut self) {
        let after = self.ring.after(self.next);
        self.ring.consumer().store(after as u32, Ordering::Release);
        // Stored last, as the compiler would load it again after any write to the ring.
        self.next = after;
    }
}
