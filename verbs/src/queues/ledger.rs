//! What a completion queue shares with its queue pairs: its room, and word of those that closed.
#![allow(unsafe_code)]

use super::slots::{Leftovers, Table};
use crate::gate::{FORKED, Gate};
use crate::raw::QUIET;
use crate::{Error, ErrorKind, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::mem;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// The completion queue's gate while closed queue pairs wait for its poller.
const NOTICES: u32 = QUIET + 1;

pub(super) struct Ledger {
    capacity: u32,
    reserved: Arc<AtomicU32>,
    gate: Gate,
    /// `None` once the poller has gone.
    closed: Mutex<Option<Vec<Leftovers>>>,
    /// Wakes a sleeping poller. Made when it first sleeps.
    alarm: OnceLock<EventFd>,
}

/// Entries of a completion queue, set aside for one work queue.
pub(super) struct Room {
    entries: u32,
    reserved: Arc<AtomicU32>,
}

impl Room {
    pub(super) fn entries(&self) -> u32 {
        self.entries
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.reserved.fetch_sub(self.entries, Ordering::Release);
    }
}

impl Ledger {
    pub(super) fn new(capacity: u32, gate: Gate) -> Self {
        Self {
            capacity,
            reserved: Arc::default(),
            gate,
            closed: Mutex::new(Some(Vec::new())),
            alarm: OnceLock::new(),
        }
    }

    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(super) fn available(&self) -> u32 {
        self.capacity - self.reserved.load(Ordering::Acquire)
    }

    /// `attribute` names the depth that needs the room.
    pub(super) fn reserve(&self, attribute: &str, entries: u32) -> Result<Room> {
        let grown =
            |reserved: u32| reserved.checked_add(entries).filter(|total| *total <= self.capacity);
        match self.reserved.fetch_update(Ordering::Acquire, Ordering::Acquire, grown) {
            Ok(_) => Ok(Room { entries, reserved: self.reserved.clone() }),
            Err(reserved) => {
                let (capacity, left) = (self.capacity, self.capacity - reserved);
                let message = format_args!(
                    "{attribute} is {entries}, but only {left} of the completion queue's capacity of {capacity} is left. \
                     Each queue pair takes send_depth + recv_depth until it is closed and its last completions are \
                     polled; make a larger completion queue, or lower the depths"
                );
                Err(Error::new(ErrorKind::LimitExceeded, "create_qp", message))
            }
        }
    }

    /// Moves word of closed queue pairs into `into`, which is empty.
    #[cold]
    pub(super) fn collect_closed(&self, into: &mut Vec<Leftovers>) {
        if let Some(closed) = self.closed().as_mut() {
            mem::swap(closed, into);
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
        self.closed.lock().unwrap_or_else(PoisonError::into_inner)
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
    /// This is dropped only after the table's queue pair has been destroyed.
    pub(super) unsafe fn new(table: Arc<Table>, ledger: Arc<Ledger>) -> Self {
        Self { table, ledger }
    }
}

impl Drop for Retirement {
    fn drop(&mut self) {
        // With no request in flight, the ring holds nothing of this table's either.
        if self.table.is_idle() {
            return;
        }
        if let Some(closed) = self.ledger.closed().as_mut() {
            // SAFETY: the queue pair is gone, by the contract of `new`.
            closed.push(unsafe { Leftovers::new(self.table.clone()) });
            self.ledger.gate.set(NOTICES);
            if let Some(alarm) = self.ledger.alarm.get() {
                // It fails only when the count is full, and then the alarm is ringing already.
                let _ = alarm.write(1);
            }
        }
    }
}
