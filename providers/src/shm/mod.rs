//! `shm0`: verbs between one user's processes on one machine, through shared memory.
//!
//! The thread that posts a request carries it out, straight in the peer's memory. What cannot be
//! done at once waits in a backlog, which polls and a background agent retry. `docs/shm.md` has the
//! design, and `protocol` the lock-free parts.

mod address;
mod agent;
mod arena;
mod backlog;
mod channel;
mod context;
mod copy;
mod cq;
mod device;
mod fences;
mod foreign;
mod host;
mod layout;
mod link;
mod mailbox;
mod message;
mod peer;
mod poll;
mod protocol;
mod qp;
mod recv;
mod registration;
mod requester;
mod send;
mod server;

pub use device::TestNetwork;
pub(crate) use device::built_in;
pub(crate) use poll::Poller;
pub use recv::RecvQueue;
pub use send::SendQueue;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// What [`protocol`] is built from. Its model checks bring their own.
mod sync {
    pub(super) use super::fences::Fences;
    pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A forked child inherits the standard library's seed, so the process and the time are mixed in.
fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}
