//! A pair of fences of which one costs nothing.
//!
//! The data path stores and then loads, and must not have the two reordered. A full fence there
//! would halve the message rate. So the rare side calls `membarrier`, which runs a full fence on
//! every CPU of every process that has registered, and the busy side only restrains the compiler.

use rustix::thread::{MembarrierCommand, membarrier};
use std::sync::atomic::{Ordering, compiler_fence, fence};
use std::time::Duration;

#[derive(Clone, Copy)]
pub(super) struct Fences {
    /// Both sides have `membarrier`. Without it, both use a full fence.
    pub(super) asymmetric: bool,
}

impl Fences {
    pub(super) const ASYMMETRIC: Self = Self { asymmetric: true };

    pub(super) fn of_this_process() -> Self {
        Self { asymmetric: membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok() }
    }

    #[inline(always)]
    pub(super) fn light(self) {
        compiler_fence(Ordering::SeqCst);
        if !self.asymmetric {
            std::hint::cold_path();
            fence(Ordering::SeqCst);
        }
    }

    /// Orders the caller's accesses against every light fence, in any process.
    pub(super) fn heavy() {
        fence(Ordering::SeqCst);
        if membarrier(MembarrierCommand::GlobalExpedited).is_err() {
            // A filter that came after registration may hide light fences that still count on this.
            // A store leaves its CPU's buffer in far less time.
            std::thread::sleep(Duration::from_micros(100));
        }
        fence(Ordering::SeqCst);
    }
}
