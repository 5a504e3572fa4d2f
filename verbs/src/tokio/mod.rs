//! Futures for tokio: completions, connections and events. It needs the `tokio` feature.
//!
//! A [`CompletionQueue`] takes over a plain one, and runs a task that sleeps until the device has
//! news. Queue pairs are built as usual and then handed to it. Any number of tasks may share each of
//! these types through clones.
//!
//! ```
//! use rdma_verbs::{Context, tokio as rdma};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> rdma_verbs::Result<()> {
//! let context = Context::open("shm0")?;
//! let pd = context.alloc_pd()?;
//! let cq = rdma::CompletionQueue::new(context.create_cq(256)?)?;
//! let pool = rdma::BufferPool::from(pd.buffer_pool(128, 4096)?);
//!
//! let builder = pd.rc_queue_pair(&cq);
//! let (alice, bob) = (cq.queue_pair(builder.build()?)?, cq.queue_pair(builder.build()?)?);
//! bob.recv.supply(&pool)?; // from now on it posts its own receives
//! alice.connect(&bob.endpoint()?)?;
//! bob.connect(&alice.endpoint()?)?;
//!
//! let mut greeting = pool.take().await;
//! greeting.extend_from_slice(b"hello")?;
//! alice.send(greeting).await?;
//! assert_eq!(bob.recv().await?.bytes(), b"hello");
//! # Ok(()) }
//! ```
//!
//! # Cancellation
//!
//! Every future may be dropped at any point.
//!
//! | dropped while it waits for | what happens |
//! |---|---|
//! | a buffer, a message, an event or a connection request | Nothing. The next call gets it. |
//! | room in a queue | The request is not posted, and its memory is dropped. |
//! | a posted request's completion | The request goes on. Its completion is [abandoned](CompletionQueue::abandoned), and its buffer returns to the pool. To keep it instead, hold the [`Operation`]. |
//!
//! So no dropped future loses a message. Only dropping the last clone of a [`RecvQueue`] discards its
//! unread ones, as closing a socket does.

pub mod cm;
mod completion_queue;
mod events;
mod hub;
mod linger;
mod pool;
mod queue_pair;
mod recv;
mod send;
mod turns;

pub use completion_queue::CompletionQueue;
pub use events::Events;
pub use pool::BufferPool;
pub use queue_pair::QueuePair;
pub use recv::RecvQueue;
pub use send::{Operation, SendQueue};

use crate::{Error, ErrorKind, Result};
use std::os::fd::{BorrowedFd, OwnedFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

/// Has the current runtime watch a copy of `fd`, as it takes each descriptor only once.
#[allow(unsafe_code)]
fn watch(verb: &'static str, fd: BorrowedFd<'_>) -> Result<AsyncFd<OwnedFd>> {
    if Handle::try_current().is_err() {
        let message =
            "there is no tokio runtime here; call this from within one that has I/O enabled";
        return Err(Error::new(ErrorKind::InvalidState, verb, message));
    }
    let copy = fd.try_clone_to_owned().map_err(|cause| Error::os(verb, cause))?;
    // SAFETY: it owns the descriptor, and nothing replaces it.
    let watched = unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) };
    watched.map_err(|refusal| Error::os(verb, refusal))
}
