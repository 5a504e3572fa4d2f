//! RoCEv2's transport, with no I/O and no clock.
//!
//! An [`Engine`] is told the time and given packets, and hands its own to a [`Link`].

mod answers;
mod completions;
mod engine;
mod icrc;
mod memory;
mod outbox;
mod placement;
mod queue_pair;
mod receives;
mod requester;
mod requests;
mod responder;
mod traffic;
mod window;
pub mod wire;

pub use completions::CqPlan;
pub use engine::Engine;
pub use icrc::Envelope;
pub use outbox::{Burst, Link, Route};
pub use queue_pair::QpPlan;
pub use traffic::{Arrival, Mad};

use crate::contract::EventKind;

/// A time in nanoseconds from any start, or a duration.
pub type Nanos = u64;
/// The time of what is not due at all.
pub const NEVER: Nanos = Nanos::MAX;

/// Takes the events of one object.
pub type Notify = Box<dyn Fn(EventKind) + Send>;
