//! The kernel's soft-iWARP driver.
//!
//! Its rings share no indices. Each side counts for itself, and a flag in each entry says whose it is.

mod control;
mod poller;
mod producer;
mod recv;
mod send;
mod sigpipe;
mod srq;

pub(crate) use control::{FEATURES, Siw, reported};
pub(crate) use poller::Poller;
pub use recv::RecvQueue;
pub use send::SendQueue;
pub(crate) use sigpipe::{
    expecting as expecting_sigpipe, take_over as take_over_sigpipe, without_sigpipe,
};
pub(crate) use srq::{forget_limit, track_limit, tracked_limit};
