//! The poster's end of a table.
#![allow(unsafe_code)]

use super::{
    ANYTHING_ELSE, Extra, FETCHES, FREE, LAST, MEMBER, OPCODE_SHIFT, Owner, PLAIN_RECEIVE,
    RECEIVES, RECEIVES_FROM_ANY, SENDS, Slot, Table,
};
use crate::memory::Role;
use crate::queues::ledger::Room;
use crate::raw::{HEADER_LEN, Sge};
use crate::{AddressHandle, Opcode, Payload, Status};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(in crate::queues) struct Cursor {
    next: NonNull<Slot>,
    table: Arc<Table>,
}

// SAFETY: the pointer is into the table, which the cursor keeps.
unsafe impl Send for Cursor {}
// SAFETY: `&Cursor` only loads states.
unsafe impl Sync for Cursor {}

impl Cursor {
    pub(in crate::queues) fn new(owner: Owner, extra: Extra, room: Room) -> std::io::Result<Self> {
        let table = Table::new(owner, extra, room)?;
        Ok(Self { next: NonNull::from(&table.slots[0]), table })
    }

    pub(in crate::queues) fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// The next slot, if it is free. `SHARED` says whether the table is a shared receive queue's.
    #[inline(always)]
    pub(in crate::queues) fn vacancy<const SHARED: bool>(&mut self) -> Option<Vacancy<'_>> {
        // SAFETY: the cursor keeps the table.
        let slot = unsafe { self.next.as_ref() };
        let is_free = if SHARED {
            !slot.next.load(Ordering::Acquire).is_null()
        } else {
            slot.state() == FREE
        };
        is_free.then_some(Vacancy { slot, next: &mut self.next })
    }

    /// How many slots of a ring are free in a row, up to `wanted`. Only the poster can lower it.
    #[inline]
    pub(in crate::queues) fn vacancies(&self, wanted: usize) -> usize {
        let (before, from_here) = self.table.slots.split_at(self.position());
        let slots = from_here.iter().chain(before).take(wanted);
        slots.take_while(|slot| slot.state() == FREE).count()
    }

    #[inline]
    fn position(&self) -> usize {
        self.table.index_of(self.next.as_ptr())
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // Dropping the queue's handle, which follows, orders this before the table retires.
        self.table.oldest.store(self.position(), Ordering::Relaxed);
    }
}

/// A free slot, which is the poster's to fill.
pub(in crate::queues) struct Vacancy<'a> {
    slot: &'a Slot,
    next: &'a mut NonNull<Slot>,
}

#[inline(always)]
fn state_of(role: u32, opcode: Opcode) -> u32 {
    let first = if role == RECEIVES { PLAIN_RECEIVE } else { ANYTHING_ELSE };
    role | u32::from(opcode.0) << OPCODE_SHIFT | first
}

impl Vacancy<'_> {
    /// The id to post the request with.
    #[inline(always)]
    pub(in crate::queues) fn id(&self) -> u64 {
        ptr::from_ref(self.slot).expose_provenance() as u64
    }

    /// Where this slot's route header lands, in a table of datagram receives.
    #[inline(always)]
    pub(in crate::queues) fn header(&self) -> Sge {
        let Extra::Headers(headers) = &self.table().extra else { unreachable!() };
        let span = headers.span();
        let address = span.address + self.table().offset_of(self.slot) as u64;
        Sge { address, length: HEADER_LEN as u32, key: span.key }
    }

    /// Keeps `path` for this slot's datagram. Sending to one peer again and again costs nothing.
    #[inline(always)]
    pub(in crate::queues) fn keep(&self, path: &AddressHandle) {
        let Extra::Paths(paths) = &self.table().extra else { unreachable!() };
        // SAFETY: only the poster touches these, and the slot's last datagram has completed.
        let kept = unsafe { &mut *paths[self.table().index_of(self.slot)].get() };
        if !kept.as_ref().is_some_and(|kept| kept.is(path)) {
            std::hint::cold_path();
            *kept = Some(path.clone());
        }
    }

    #[inline(always)]
    pub(in crate::queues) fn fill_recv(self, from_any: bool, tag: u64, payload: Payload) {
        let role = if from_any { RECEIVES_FROM_ANY } else { RECEIVES };
        self.occupy(state_of(role, Opcode::RECV), tag, payload);
    }

    #[inline(always)]
    pub(in crate::queues) fn fill_send(
        self,
        opcode: Opcode,
        length: u32,
        tag: u64,
        payload: Payload,
    ) {
        let role = if Role::in_request(opcode) == Role::Source { SENDS } else { FETCHES };
        self.slot.length.set(length);
        self.occupy(state_of(role, opcode), tag, payload);
    }

    /// A segment with more to follow, in the slots after this one and before the same doorbell.
    #[inline(always)]
    pub(in crate::queues) fn fill_member(self, opcode: Opcode, length: u32) {
        self.slot.length.set(length);
        self.slot.tag.set(Status::SUCCESS.0.into());
        self.publish(state_of(MEMBER, opcode));
    }

    #[inline(always)]
    pub(in crate::queues) fn fill_last(
        self,
        opcode: Opcode,
        length: u32,
        tag: u64,
        payload: Payload,
    ) {
        self.slot.length.set(length);
        self.occupy(state_of(LAST, opcode), tag, payload);
    }

    #[inline(always)]
    fn occupy(self, state: u32, tag: u64, payload: Payload) {
        self.slot.tag.set(tag);
        // SAFETY: a free slot is the poster's.
        unsafe { (*self.slot.payload.get()).write(payload) };
        self.publish(state);
    }

    #[inline(always)]
    fn publish(self, state: u32) {
        // SAFETY: every slot of a ring has a next, and a free list's is taken only if it has one.
        *self.next = unsafe { NonNull::new_unchecked(self.slot.next.load(Ordering::Relaxed)) };
        self.slot.state.store(state, Ordering::Release);
    }

    #[inline(always)]
    fn table(&self) -> &Table {
        // SAFETY: the cursor that this borrows keeps the table.
        unsafe { &*self.slot.table }
    }
}
