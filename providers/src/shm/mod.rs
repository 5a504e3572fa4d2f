//! `shm0`: verbs between one user's processes on one machine, through shared memory.
//!
//! The thread that posts a request carries it out, straight in the peer's memory. What cannot be
//! done at once waits in a backlog, which polls and a background agent retry. `docs/shm.md` has the
//! design, and `protocol`, `claims` and `offer` the lock-free parts.

mod address;
mod agent;
mod alerts;
mod arena;
mod backlog;
mod callers;
mod channel;
mod claims;
mod context;
mod control;
mod copy;
mod cq;
mod datagram;
mod device;
mod dial;
mod fences;
mod foreign;
mod handle;
mod host;
mod intake;
mod layout;
mod link;
mod listener;
mod mailbox;
pub(crate) mod message;
mod multicast;
mod offer;
mod peer;
mod poll;
mod pool;
mod pool_block;
mod protocol;
mod qp;
mod receives;
mod recv;
mod registration;
mod requester;
mod send;
mod send_side;
mod server;
mod spool;
mod srq;
mod tandem;
mod weak_map;
mod window;

pub(crate) use address::Address;
pub use device::TestNetwork;
pub(crate) use device::built_in;
pub(crate) use poll::Poller;
pub use recv::RecvQueue;
pub use send::SendQueue;

use crate::os::random;
use crate::soft::lock;

/// What [`protocol`], [`claims`] and [`offer`] are built from. Their model checks bring their own.
mod sync {
    pub(super) use super::fences::Fences;
    pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}
