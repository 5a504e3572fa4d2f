//! What a completion queue shares with its queue pairs: its room, and word of those that closed.
#![allow(unsafe_code)]

use super::slots::{Leftovers, Table};
use crate::gate::{FORKED, Gate};
use crate::lock;
use crate::raw::QUIET;
use crate::{Error, ErrorKind, Result, Status};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::mem;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

/// The completion queue's gate while closed queue pairs wait for its poller.
const NOTICES: u32 = QUIET + 1;

pub(super) struct Ledger {
    budget: Arc<Mutex<Budget>>,
    gate: Gate,
    /// `None` once the poller has gone.
    closed: Mutex<Option<Vec<Leftovers>>>,
    /// Wakes a sleeping poller. Made when it first sleeps.
    alarm: OnceLock<EventFd>,
}

struct Budget {
    capacity: u32,
    reserved: u32,
}

/// Entries of a completion queue, set aside for one work queue.
pub(super) struct Room {
    entries: u32,
    budget: Arc<Mutex<Budget>>,
}

impl Room {
    pub(super) fn entries(&self) -> u32 {
        self.entries
    }

    #[cfg(feature = "tokio")]
    pub(super) fn is_from(&self, ledger: &Ledger) -> bool {
        Arc::ptr_eq(&self.budget, &ledger.budget)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        lock(&self.budget).reserved -= self.entries;
    }
}

impl Ledger {
    pub(super) fn new(capacity: u32, gate: Gate) -> Self {
        Self {
            budget: Arc::new(Mutex::new(Budget { capacity, reserved: 0 })),
            gate,
            closed: Mutex::new(Some(Vec::new())),
            alarm: OnceLock::new(),
        }
    }

    pub(super) fn capacity(&self) -> u32 {
        lock(&self.budget).capacity
    }

    pub(super) fn available(&self) -> u32 {
        let budget = lock(&self.budget);
        budget.capacity - budget.reserved
    }

    /// `attribute` names the depth that needs the room.
    pub(super) fn reserve(
        &self,
        verb: &'static str,
        attribute: &str,
        entries: u32,
    ) -> Result<Room> {
        let mut budget = lock(&self.budget);
        let (capacity, left) = (budget.capacity, budget.capacity - budget.reserved);
        if entries > left {
            let message = format_args!(
                "{attribute} is {entries}, but only {left} of the completion queue's capacity of {capacity} is left. \
                 Each queue pair takes send_depth + recv_depth until it is closed and its last completions are \
                 polled; make a larger completion queue, or lower the depths"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, verb, message));
        }
        budget.reserved += entries;
        Ok(Room { entries, budget: self.budget.clone() })
    }

    /// Changes the capacity, if what is reserved fits and `resize_ring` succeeds.
    pub(super) fn resize(
        &self,
        capacity: u32,
        resize_ring: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.gate.check_process("resize_cq")?;
        let mut budget = lock(&self.budget);
        if capacity < budget.reserved {
            let message = format_args!(
                "capacity is {capacity}, but the queues that complete here take {}",
                budget.reserved
            );
            return Err(Error::new(ErrorKind::InvalidArgument, "resize_cq", message));
        }
        resize_ring()?;
        budget.capacity = capacity;
        Ok(())
    }

    /// Hands leftovers to the poller, and wakes it.
    fn notify(&self, leftovers: Leftovers) {
        if let Some(closed) = self.closed().as_mut() {
            closed.push(leftovers);
            self.gate.set(NOTICES);
            if let Some(alarm) = self.alarm.get() {
                // It fails only when the count is full, and then the alarm is ringing already.
                let _ = alarm.write(1);
            }
        }
    }

    /// Moves word of closed queue pairs into `into`, which is empty.
    #[cold]
    pub(super) fn collect_closed(&self, into: &mut Vec<Leftovers>) {
        if let Some(closed) = self.closed().as_mut() {
            mem::swap(closed, into);
            // The poller takes from the end, and a queue must be flushed before it is closed.
            into.reverse();
            self.gate.set(QUIET);
        }
    }

    /// From now on nobody polls, so what a closed queue pair leaves is simply dropped.
    pub(super) fn poller_gone(&self) {
        if self.gate.get() != FORKED {
            let leftovers = self.closed().take();
            drop(leftovers);
        }
    }

    pub(super) fn alarm(&self) -> Result<&EventFd> {
        if let Some(alarm) = self.alarm.get() {
            return Ok(alarm);
        }
        let alarm = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| Error::os("eventfd", errno))?;
        // Under the lock, a queue pair that closes either finds the alarm or has set the gate.
        let _closed = self.closed();
        Ok(self.alarm.get_or_init(|| alarm))
    }

    fn closed(&self) -> MutexGuard<'_, Option<Vec<Leftovers>>> {
        lock(&self.closed)
    }
}

/// Hands a table to its poller when dropped.
pub(super) struct Retirement {
    table: Arc<Table>,
    ledger: Arc<Ledger>,
}

impl Retirement {
    /// # Safety
    ///
    /// This is dropped only after the table's queue has been destroyed.
    pub(super) unsafe fn new(table: Arc<Table>, ledger: Arc<Ledger>) -> Self {
        Self { table, ledger }
    }

    /// # Safety
    ///
    /// As for [`InFlight::flush_stranded`](crate::control::InFlight::flush_stranded).
    pub(super) unsafe fn flush_stranded(&self) {
        if self.table.outstanding() > 0 {
            self.table.expect_late_completions();
            // SAFETY: the caller's contract is passed on unchanged.
            self.ledger.notify(unsafe { Leftovers::new(self.table.clone(), Status::FLUSHED) });
        }
    }
}

impl Drop for Retirement {
    fn drop(&mut self) {
        // With no request in flight, the ring holds nothing of this table's either.
        if !self.table.is_spent() {
            // SAFETY: the queue is gone, by the contract of `new`.
            self.ledger.notify(unsafe { Leftovers::new(self.table.clone(), Status::CANCELLED) });
        }
    }
}
