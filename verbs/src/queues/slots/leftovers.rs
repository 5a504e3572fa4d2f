//! Requests that the device will never complete.
#![allow(unsafe_code)]

use super::{FREE, Finished, Table};
use crate::{Completion, Status};
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// A table on its way through those requests.
pub(in crate::queues) struct Leftovers {
    table: Arc<Table>,
    status: Status,
    first: usize,
    passed: usize,
}

impl Leftovers {
    /// # Safety
    ///
    /// The device has let go of the memory of every request of the table, now and to come.
    pub(in crate::queues) unsafe fn new(table: Arc<Table>, status: Status) -> Self {
        // A poster that is still there has not said where it is, but the oldest follows a free slot.
        let free = || table.slots.iter().rposition(|slot| slot.state() == FREE);
        let stopped_at = table.oldest.load(Ordering::Relaxed);
        let first = if status == Status::FLUSHED { free().unwrap_or(0) } else { stopped_at };
        Self { first, table, status, passed: 0 }
    }

    /// Whether any operation is left.
    pub(in crate::queues) fn any(&mut self) -> bool {
        self.oldest().is_some()
    }

    /// Ends the oldest operation.
    ///
    /// # Safety
    ///
    /// The caller is the table's poller, and has drained what its ring held when this was made.
    pub(in crate::queues) unsafe fn end_next(&mut self) -> Option<Completion> {
        self.oldest().map(|operation| operation.abandon(self.status))
    }

    fn oldest(&mut self) -> Option<Finished> {
        let slots = &self.table.slots;
        while self.passed < slots.len() {
            let slot = &slots[(self.first + self.passed) % slots.len()];
            let operation = Finished { slot, state: slot.state() };
            if operation.ends_operation() {
                return Some(operation);
            }
            self.passed += 1;
        }
        None
    }
}
