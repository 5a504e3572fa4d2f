//! `roce_<interface>`: RoCEv2 on a plain UDP socket.
//!
//! [`protocol`] is the transport, with no I/O. A [`Port`] joins it to a socket under one lock. Polls
//! drive it, and a background thread does when the program is not polling. `docs/roce.md` has the
//! design.

mod context;
mod cq;
mod device;
mod domain;
mod driver;
mod port;
pub mod protocol;
mod queue_pair;
mod rings;
mod socket;

pub(crate) use cq::Poller;
pub use device::{Device, VARIABLE, listed, named};
pub use port::{Manager, Port};
