//! The order in which tasks get a queue's room.

use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::sync::{Mutex, MutexGuard};

/// While nobody waits, a task may go ahead without a turn. The count only keeps that fair.
#[derive(Default)]
pub(super) struct Turns {
    waiting: AtomicUsize,
    order: Mutex<()>,
}

pub(super) struct Turn<'a> {
    _held: MutexGuard<'a, ()>,
    _counted: Counted<'a>,
}

struct Counted<'a>(&'a AtomicUsize);

impl Turns {
    #[inline]
    pub(super) fn nobody_waits(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) == 0
    }

    pub(super) async fn take(&self) -> Turn<'_> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _counted = Counted(&self.waiting);
        Turn { _held: self.order.lock().await, _counted }
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
