//! libibverbs in Rust: any memory, caller-chosen ids, `unsafe` posting, and no accounting.
//!
//! The caller keeps posted memory alive and untouched, and sizes completion queues so that they
//! cannot overrun. States, sizes and limits are still checked, and refusals explained.
//!
//! ```
//! use rdma_verbs::{Access, Context, QueueLimits, raw};
//!
//! let context = Context::open_default()?;
//! let pd = context.alloc_pd()?;
//! let mut bytes = *b"ping....";
//! // SAFETY: `bytes` outlives the registration, and no peer has rights to it.
//! let mr = unsafe { raw::MemoryRegion::register(&pd, bytes.as_mut_ptr(), 8, Access::LOCAL_WRITE)? };
//! let mut cq = raw::CompletionQueue::create(&context, 128)?;
//! let mut qp = raw::QueuePair::create_rc(&pd, &cq, &cq, QueueLimits::default())?;
//! qp.connect(&qp.endpoint()?)?;
//!
//! // SAFETY: nothing touches `bytes` until both requests have completed.
//! unsafe {
//!     qp.post_recv(1, &[mr.sge(4..8)?])?;
//!     qp.post_send(raw::SendRequest::send(2, &[mr.sge(0..4)?]))?;
//! }
//! let mut completed = 0;
//! while completed < 2 {
//!     for completion in cq.poll() {
//!         completion.result()?;
//!         completed += 1;
//!     }
//! }
//! assert_eq!(&bytes, b"pingping");
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod channel;
pub mod cm;
mod completion;
mod completion_queue;
mod queue_pair;
mod recv;
mod registration;
mod send;
mod shared_recv;
mod window;

pub use crate::contract::{
    Binding, DatagramTarget, FlushExtent, LocalKey, Origin, RemoteAddress, SendFlags,
    SendOperation, Sge, WindowType,
};
pub use crate::datagram::HEADER_LEN;
pub use channel::CompletionChannel;
pub use completion::{Failure, Success, WorkCompletion};
pub(crate) use completion_queue::QUIET;
pub use completion_queue::{CompletionQueue, CompletionQueueHandle, Completions, CqOptions};
pub use queue_pair::{BatchError, QpOptions, QueuePair};
pub(crate) use recv::Receiver;
pub use recv::RecvQueue;
pub use registration::MemoryRegion;
pub(crate) use send::SendRules;
pub use send::{SendQueue, SendRequest};
pub use shared_recv::{SharedRecvQueue, SharedRecvQueueHandle};

pub use window::MemoryWindow;

use crate::PostError;

/// The sum of the pieces' lengths. A list long enough to saturate it is refused anyway.
#[inline(always)]
fn total_length(pieces: &[Sge]) -> u64 {
    pieces.iter().fold(0, |sum: u64, piece| sum.saturating_add(piece.length.into()))
}

#[inline(always)]
fn check_piece_count(pieces: usize, limit: u32) -> Result<(), PostError> {
    // Every queue takes one piece, so the test folds away for the usual request.
    refuse_if(pieces > 1 && pieces > limit as usize, PostError::TooManyPieces { pieces, limit })
}

#[inline(always)]
pub(crate) fn refuse_if(refused: bool, error: PostError) -> Result<(), PostError> {
    if refused {
        std::hint::cold_path();
        return Err(error);
    }
    Ok(())
}
