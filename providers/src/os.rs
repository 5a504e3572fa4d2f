//! Small things that any provider asks of the operating system.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};

/// Not rustix's `page_size`: on Linux 6.1 it panics once the process has changed user.
pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A forked child inherits the standard library's seed, so the process and the time are mixed in.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}
