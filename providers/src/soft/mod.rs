//! What every device that is made of software needs, whatever carries its bytes: keys and rights,
//! receive matching, queue pair state, retry budgets, error completions, limits and faults.

mod faults;
mod keys;
mod limits;
mod matching;
mod retry;
mod state;
mod violation;
mod work;

pub use faults::Faults;
pub(crate) use faults::Plan;
pub(crate) use keys::{Grant, KeyAllocator, KeyTable, Recent, Rights, Use};
pub use limits::Limits;
pub(crate) use limits::{Object, Quota, Ticket};
pub(crate) use matching::{Stretch, stretches};
pub(crate) use retry::{Obstacle, Patience, Verdict};
pub(crate) use state::{accepts_packets, merge};
pub(crate) use violation::Violation;
pub(crate) use work::{Held, HeldWork, Work};
