#![allow(unsafe_code)]

use super::cq::Cq;
use crate::completions::Outlet;
use std::sync::Arc;

/// The one poller of a completion queue.
///
/// Ids come from this process's own memory, and each work queue's are read once, in order. A
/// receive completes only after its sender has published its cell, or has been shut out.
pub(crate) struct Poller(pub(super) Arc<Cq>);

impl Poller {
    #[inline(always)]
    pub(crate) fn gather(&mut self, out: &mut impl Outlet) {
        // SAFETY: a completion queue has one poller, and this is it.
        unsafe { self.0.poll(out) }
    }
}
