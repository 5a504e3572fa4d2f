//! What every device that is made of software needs, whatever carries its bytes: keys and rights,
//! windows, receive matching, datagram headers, queue pair state, retry budgets, error completions,
//! events, limits and faults.

mod datagram;
mod events;
mod faults;
mod keys;
mod limits;
mod matching;
mod registering;
mod retry;
mod state;
mod violation;
mod windows;
mod work;

pub(crate) use datagram::{HEADER_BYTES, effective_qkey, is_multicast, route_header};
pub(crate) use events::{Events, Subject};
pub use faults::Faults;
pub(crate) use faults::Plan;
pub(crate) use keys::{Grant, KeyAllocator, KeyTable, Recent, Rights, Use, Visitor};
pub use limits::Limits;
pub(crate) use limits::{GROUP_MEMBERS, Object, Quota, Ticket, check_srq_depth};
pub(crate) use matching::{Stretch, stretches};
pub(crate) use registering::{Admission, window_is_bound};
pub(crate) use retry::{Obstacle, Patience, Verdict};
pub(crate) use state::accepts_packets;
pub(crate) use violation::Violation;
pub(crate) use windows::{Refused, Revoked, Windows};
pub(crate) use work::{Held, HeldWork, Work};

use crate::contract::{Error, ErrorKind};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

/// Locks a mutex, even one that a panic has poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that the program's signals never go to.
pub fn spawn_unsignalled(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    // It inherits the mask.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    mask.thread_set_mask()?;
    spawned.map_err(|cause| {
        let explanation = "cannot start a thread; raise `ulimit -u` or the cgroup's pids.max, or \
                           free some memory";
        Error::os("spawn", cause).explain(ErrorKind::Exhausted, explanation).into()
    })
}
