#![allow(unsafe_code)]

use super::cq::Cq;
use crate::contract::{CompletionRing, WorkCompletion};
use std::sync::Arc;

/// The polling end of a completion queue.
pub struct Poller {
    /// Completions, of which those before `next` have been taken. They are never the larger part at
    /// a refresh, so twice the queue's capacity holds all that it may have.
    gathered: Vec<WorkCompletion>,
    next: usize,
    cq: Arc<Cq>,
}

impl Poller {
    pub(super) fn new(cq: Arc<Cq>, capacity: u32) -> Self {
        Self { gathered: Vec::with_capacity(2 * capacity as usize), next: 0, cq }
    }

    #[inline(never)]
    fn gather(&mut self) {
        let left = self.gathered.len() - self.next;
        // Not before the taken part is the longer one, so that taking one at a time stays linear.
        if self.next >= left {
            if left > 0 {
                self.gathered.copy_within(self.next.., 0);
            }
            self.gathered.truncate(left);
            self.next = 0;
        }
        // SAFETY: a completion queue has one poller, and this is it.
        unsafe { self.cq.poll(&mut self.gathered) };
    }
}

// SAFETY: ids come from this process's own memory, and each work queue's are read once, in order.
// A receive completes only after its sender has published its cell, or has been shut out.
unsafe impl CompletionRing for Poller {
    #[inline(always)]
    fn refresh(&mut self) {
        self.gather();
    }

    #[inline(always)]
    fn peek(&mut self) -> Option<WorkCompletion> {
        self.gathered.get(self.next).copied()
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.next += 1;
    }
}
