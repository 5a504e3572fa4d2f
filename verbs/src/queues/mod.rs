//! The safe level's queues: the raw ones, plus ownership of what is in flight.

#[cfg(feature = "tokio")]
mod bridge;
mod builder;
mod completion;
mod completion_queue;
mod details;
mod held;
mod ledger;
mod measure;
mod queue_pair;
mod recv;
mod request;
mod segments;
mod send;
pub mod service;
mod shared_recv;
mod slots;

pub use builder::QueuePairBuilder;
pub use completion::{Completion, CompletionError};
pub use completion_queue::{CompletionQueue, CompletionQueueHandle, Completions};
pub use queue_pair::QueuePair;
pub use recv::RecvQueue;
pub use request::{Request, kind};
pub use segments::Segment;
pub use send::{SendBatch, SendQueue};
pub use shared_recv::{SharedRecvQueue, SharedRecvQueueHandle};
#[cfg(feature = "tokio")]
pub(crate) use slots::QueueId;
