//! The poller's end of a table.
#![allow(unsafe_code)]

use super::{
    ENDS_OPERATION, Extra, FETCHES, FILLS, FREE, LAST, MEMBER, OPCODE_SHIFT, Owner, RECEIVES,
    RECEIVES_FROM_ANY, SENDS, Slot, Table,
};
use crate::contract::WorkCompletion;
use crate::control::Failures;
use crate::queues::completion::Outcome;
use crate::queues::held::Held;
use crate::raw::HEADER_LEN;
use crate::{Completion, Opcode, QueuePairId, Status};
use rdma_verbs_providers::completions::Oldest;
use std::ptr;
use std::sync::atomic::Ordering;

/// The tag of a member whose read has reported its success. As a status, it is that too.
const ARRIVED: u64 = 1 << 32;

/// A slot whose request the device has finished with, which is the poller's to empty.
///
/// It holds a pointer and no reference, as the table may be freed the moment that the slot is.
pub(in crate::queues) struct Finished {
    pub(super) slot: *const Slot,
    pub(super) state: u32,
}

impl Finished {
    /// # Safety
    ///
    /// `id` came from a vacancy, and its completion is the oldest on the
    /// caller's ring.
    #[inline(always)]
    pub(in crate::queues) unsafe fn new(id: u64) -> Self {
        let slot = ptr::with_exposed_provenance::<Slot>(id as usize);
        // SAFETY: a table lives until all of its slots are free, or its poller has drained the ring.
        Self { slot, state: unsafe { (*slot).state() } }
    }

    /// Whether it ends an operation, and so has a completion for the program.
    pub(in crate::queues) fn ends_operation(&self) -> bool {
        self.state & ENDS_OPERATION != 0
    }

    /// Empties the slot of a single request that succeeded. A segment comes back untouched.
    ///
    /// Each branch takes the entry by itself, so that it loads only the fields that it needs.
    #[inline(always)]
    pub(in crate::queues) fn succeed(self, oldest: Oldest<'_>) -> Result<Completion, Self> {
        // After a success the entry's opcode is right.
        let (opcode, outcome) = if oldest.get().opcode.0 == self.state as u8 {
            let entry = oldest.take();
            self.set_filled(entry.byte_len as usize);
            (Opcode::RECV, Outcome::received(&entry, entry.byte_len))
        } else if self.state & SENDS != 0 {
            oldest.take();
            (self.opcode(), Outcome::done(self.slot().length.get() as usize))
        } else if self.state & RECEIVES_FROM_ANY != 0 {
            return Ok(self.receive_from_any(&oldest.take()));
        } else {
            let (entry, length) = (oldest.take(), self.slot().length.get() as usize);
            if self.state & FETCHES != 0 {
                self.set_filled(length);
                (self.opcode(), Outcome::done(length))
            } else if self.state & RECEIVES != 0 {
                self.set_filled(0);
                (entry.opcode, Outcome::received(&entry, entry.byte_len))
            } else {
                return Err(self);
            }
        };
        let queue_pair = self.table().queue_pair;
        Ok(self.vacate(queue_pair, opcode, outcome))
    }

    #[inline(always)]
    fn receive_from_any(self, entry: &WorkCompletion) -> Completion {
        let table = self.table();
        let mut outcome = Outcome::received(entry, entry.byte_len);
        if let Extra::Headers(headers) = &table.extra {
            let header = headers.as_ptr().wrapping_add(table.offset_of(self.slot));
            // SAFETY: the region has an aligned slot's length for each slot, and the device is done with this one.
            let header = unsafe { header.cast::<[u64; HEADER_LEN / 8]>().read() };
            let length = entry.byte_len.saturating_sub(HEADER_LEN as u32);
            outcome = Outcome::received(entry, length).with_header(entry.origin, header);
        }
        self.set_filled(if entry.opcode == Opcode::RECV { outcome.length() } else { 0 });
        match &table.owner {
            Owner::Shared(members) => {
                let queue_pair = members.id_of(entry.qp_number);
                self.vacate_shared(queue_pair, entry.opcode, outcome)
            }
            Owner::QueuePair(_) => {
                let queue_pair = table.queue_pair;
                self.vacate(queue_pair, entry.opcode, outcome)
            }
        }
    }

    /// Takes in any completion.
    pub(in crate::queues) fn finish(self, oldest: Oldest<'_>) -> Option<Completion> {
        if oldest.get().status == Status::SUCCESS {
            return self.succeed(oldest).map_or_else(|segment| segment.end_segment(), Some);
        }
        let entry = oldest.take();
        let connection = match &self.table().owner {
            Owner::QueuePair(connection) => {
                // Before the slot is free, so that the poster cannot fill it while rxe still flushes.
                connection.note_failure(self.opcode(), entry.status);
                if !connection.is_ordered {
                    // siw flushes a read twice if that was about to leave.
                    self.table().expect_late_completions();
                }
                Some(connection.clone())
            }
            Owner::Shared(members) => (members.find(entry.qp_number))
                .inspect(|connection| connection.note_shared_failure(entry.status)),
        };
        if self.state & MEMBER != 0 {
            self.slot().tag.set(entry.status.0.into());
        }
        self.ends_operation().then(|| self.conclude(entry.status, connection.as_deref()))
    }

    /// Takes in a segment that succeeded. Only the last has a completion.
    pub(in crate::queues) fn end_segment(self) -> Option<Completion> {
        if self.state & MEMBER != 0 && self.opcode() == Opcode::READ {
            self.slot().tag.set(ARRIVED);
        }
        self.ends_operation().then(|| self.conclude_own(Status::SUCCESS, true))
    }

    /// Ends an operation that the device will never report.
    pub(super) fn abandon(self, status: Status) -> Completion {
        self.conclude_own(status, false)
    }

    fn conclude_own(self, status: Status, is_reported: bool) -> Completion {
        let (status, length, confirmed) = self.free_members(status, is_reported);
        if status == Status::SUCCESS {
            let (queue_pair, opcode) = (self.table().queue_pair, self.opcode());
            return self.vacate(queue_pair, opcode, Outcome::done(length));
        }
        let connection = match &self.table().owner {
            Owner::QueuePair(connection) => Some(connection.clone()),
            Owner::Shared(_) => None,
        };
        self.fail(status, confirmed, connection.as_deref())
    }

    fn conclude(self, status: Status, connection: Option<&super::Connection>) -> Completion {
        let (status, _, confirmed) = self.free_members(status, true);
        self.fail(status, confirmed, connection)
    }

    /// Frees the segments before this one, and gives the status and the length of the whole
    /// operation, and how many segments are known to be done.
    fn free_members(&self, last_status: Status, is_reported: bool) -> (Status, usize, u32) {
        let (mut status, mut length, mut confirmed) =
            (last_status, self.slot().length.get() as usize, 0);
        if self.state & LAST == 0 {
            return (status, length, confirmed);
        }
        // From the newest member back. A member that reported nothing succeeded if any later
        // segment reported, where they complete in order. Elsewhere a read can fail ahead of
        // earlier ones, and a write's success says only that it has left.
        let is_ordered = matches!(&self.table().owner, Owner::QueuePair(own) if own.is_ordered);
        let mut implied = is_reported && is_ordered;
        // Counted first: once the oldest member is free, the poster may put new ones before it.
        let members = self.members().count();
        for member in self.members().take(members) {
            match Status(member.tag.get() as u32) {
                Status::SUCCESS => confirmed += u32::from(implied || member.tag.get() == ARRIVED),
                failure => (status, confirmed, implied) = (failure, 0, is_ordered),
            }
            length = length.saturating_add(member.length.get() as usize);
            member.state.store(FREE, Ordering::Release);
        }
        (status, length, confirmed)
    }

    /// The members of the operation that ends here, newest first. While they are all occupied the
    /// slot before them is no member, as the poster starts an operation only if all of it fits.
    fn members(&self) -> impl Iterator<Item = &Slot> {
        let (before, from_last) = self.table().slots.split_at(self.table().index_of(self.slot));
        let backwards = before.iter().rev().chain(from_last.iter().rev());
        backwards.take_while(|slot| slot.state() & MEMBER != 0)
    }

    fn fail(
        self,
        status: Status,
        confirmed: u32,
        connection: Option<&super::Connection>,
    ) -> Completion {
        if self.state & FILLS != 0 {
            self.set_filled(0);
        }
        let (queue_pair, diagnosis) = match connection {
            Some(connection) => (connection.id(), connection.failures().diagnose(status)),
            None => (QueuePairId::NONE, Failures::default().diagnose(status)),
        };
        let (opcode, outcome) = (self.opcode(), Outcome::failed(diagnosis, confirmed));
        match self.table().owner {
            Owner::QueuePair(_) => self.vacate(queue_pair, opcode, outcome),
            Owner::Shared(_) => self.vacate_shared(queue_pair, opcode, outcome),
        }
    }

    #[inline(always)]
    fn set_filled(&self, length: usize) {
        // SAFETY: the slot is the poller's, and one that ends an operation holds a payload.
        unsafe { (*self.slot().payload.get()).assume_init_mut() }.set_filled(length);
    }

    #[inline(always)]
    fn vacate(self, queue_pair: QueuePairId, opcode: Opcode, outcome: Outcome) -> Completion {
        let (tag, queue) = (self.slot().tag.get(), self.table().queue);
        // SAFETY: as in `set_filled`. The store gives the slot up, and nothing touches it afterwards.
        let payload = unsafe {
            let payload = (*self.slot().payload.get()).assume_init_read();
            (*self.slot).state.store(FREE, Ordering::Release);
            payload
        };
        Completion { tag, queue_pair, queue, opcode, outcome, payload: Held::new(payload) }
    }

    /// Also puts the slot at the end of the free list, which lets the poster take the one before it.
    #[inline(always)]
    fn vacate_shared(
        self,
        queue_pair: QueuePairId,
        opcode: Opcode,
        outcome: Outcome,
    ) -> Completion {
        let (slot, table) = (self.slot, self.slot().table);
        let completion = self.vacate(queue_pair, opcode, outcome);
        // SAFETY: a shared queue's table lives until its poller drops it, and the list's end is the poller's.
        unsafe {
            (*slot).next.store(ptr::null_mut(), Ordering::Relaxed);
            (*(*table).last_free.replace(slot)).next.store(slot.cast_mut(), Ordering::Release);
        }
        completion
    }

    #[inline(always)]
    fn opcode(&self) -> Opcode {
        Opcode((self.state >> OPCODE_SHIFT) as u8)
    }

    #[inline(always)]
    fn slot(&self) -> &Slot {
        // SAFETY: the table lives while this slot is occupied.
        unsafe { &*self.slot }
    }

    #[inline(always)]
    fn table(&self) -> &Table {
        // SAFETY: as for `slot`.
        unsafe { &*self.slot().table }
    }
}
