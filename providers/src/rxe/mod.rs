//! The kernel's soft-RoCE driver.
//!
//! The control path builds the rings with:
//!
//! - `unsafe Ring::new(mapping: memmap2::MmapRaw) -> Result<Ring>`, `ring.capacity() -> u32`
//! - `SendQueue::new(ring, uverbs::Doorbell)`, `.max_pieces()` and `.max_inline()` (what a slot holds)
//! - `RecvQueue::new(ring)`, `.max_pieces()`
//! - `Poller::new(ring)`
//!
//! `NewQueuePair::limits` is the smaller of what the kernel accepts and what the slots hold.

mod poll;
mod recv;
mod ring;
mod send;

pub use poll::Poller;
pub use recv::RecvQueue;
pub use send::SendQueue;
