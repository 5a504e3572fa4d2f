//! Who owns posted memory: a ring of slots for each work queue, shared with its poller.
//!
//! A request's id is the address of its slot. The poster fills a free slot and then stores its
//! state with release; the poller loads that state with acquire, empties the slot, and stores
//! `FREE` with release. So exactly one of them owns a slot's contents at any time.
#![allow(unsafe_code)]

use super::completion::{Cause, Outcome};
use super::held::Held;
use super::ledger::Room;
use crate::contract::WorkCompletion;
use crate::control::WeakHandle;
use crate::{Completion, Opcode, Payload, PostError, QueuePairHandle, QueuePairId, Status};
use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

/// A slot's state: [`FREE`], or a request's opcode in the low byte and one of these roles.
const FREE: u32 = 0;
/// A send or a write.
const SENDS: u32 = 1 << 8;
/// A segment that is not the last of its operation. It holds no memory, and its success is implied.
const MEMBER: u32 = 1 << 9;
/// The last segment, which holds the memory for all of them.
const LAST: u32 = 1 << 10;
/// A receive.
const RECEIVES: u32 = 1 << 11;
/// A read or an atomic.
const FETCHES: u32 = 1 << 12;

/// The roles whose buffers the device writes.
const FILLS: u32 = RECEIVES | FETCHES;
/// The roles of a request that is an operation by itself.
const SINGLE: u32 = SENDS | FILLS;

#[repr(C, align(64))]
pub(super) struct Slot {
    state: AtomicU32,
    /// The bytes of a send request.
    length: Cell<u32>,
    /// The caller's tag. A member keeps its failure here, as a status.
    tag: Cell<u64>,
    payload: UnsafeCell<MaybeUninit<Payload>>,
    next: Cell<*const Slot>,
    table: *const Table,
}

/// One work queue's slots.
pub(super) struct Table {
    id: QueuePairId,
    connection: Arc<Connection>,
    slots: Vec<Slot>,
    /// Where the poster stopped, which is where the oldest request is.
    oldest: AtomicUsize,
    _room: Room,
}

// SAFETY: each slot's contents have one owner at a time, as above, and payloads are `Send`.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

/// What a queue pair's two tables share.
pub(super) struct Connection {
    handle: WeakHandle,
    failed: AtomicBool,
    first_failure: OnceLock<Cause>,
}

impl Connection {
    pub(super) fn new(handle: &QueuePairHandle) -> Arc<Self> {
        Arc::new(Self {
            handle: handle.downgrade(),
            failed: AtomicBool::new(false),
            first_failure: OnceLock::new(),
        })
    }

    fn note_failure(&self, opcode: Opcode, status: Status) {
        if status != Status::FLUSHED {
            self.first_failure.get_or_init(|| Cause::Request { opcode, status });
        }
        if !self.failed.load(Ordering::Acquire) {
            if let Some(handle) = self.handle.upgrade() {
                handle.fail();
            }
            self.failed.store(true, Ordering::Release);
        }
    }
}

/// The poster's end of a table.
pub(super) struct Cursor {
    next: NonNull<Slot>,
    table: Arc<Table>,
}

// SAFETY: the pointer is into the table, which the cursor keeps.
unsafe impl Send for Cursor {}
// SAFETY: `&Cursor` only loads states.
unsafe impl Sync for Cursor {}

impl Cursor {
    /// A table with one slot for each unit of `room`. An empty queue has one that is never free.
    pub(super) fn new(id: QueuePairId, connection: Arc<Connection>, room: Room) -> Self {
        let state = if room.entries() == 0 { MEMBER } else { FREE };
        let table = Arc::new_cyclic(|table| {
            let slots = (0..room.entries().max(1)).map(|_| Slot {
                state: AtomicU32::new(state),
                length: Cell::new(0),
                tag: Cell::new(0),
                payload: UnsafeCell::new(MaybeUninit::uninit()),
                next: Cell::new(ptr::null()),
                table: table.as_ptr(),
            });
            Table {
                id,
                connection,
                slots: slots.collect(),
                oldest: AtomicUsize::new(0),
                _room: room,
            }
        });
        for (slot, next) in table.slots.iter().zip(table.slots.iter().cycle().skip(1)) {
            slot.next.set(next);
        }
        Self { next: NonNull::from(&table.slots[0]), table }
    }

    pub(super) fn table(&self) -> Arc<Table> {
        self.table.clone()
    }

    /// The next slot, if it is free.
    #[inline(always)]
    pub(super) fn vacancy(&mut self) -> Option<Vacancy<'_>> {
        // SAFETY: the cursor keeps the table.
        let slot = unsafe { self.next.as_ref() };
        (slot.state.load(Ordering::Acquire) == FREE)
            .then_some(Vacancy { slot, next: &mut self.next })
    }

    /// How many slots in a row are free, counting up to `wanted`. Only the poster can lower it.
    #[inline]
    pub(super) fn vacancies(&self, wanted: usize) -> usize {
        let (before, from_here) = self.table.slots.split_at(self.position());
        let slots = from_here.iter().chain(before).take(wanted);
        slots.take_while(|slot| slot.state.load(Ordering::Acquire) == FREE).count()
    }

    /// A doorbell that fails cannot hand memory back, so its requests complete as flushed instead.
    #[inline(always)]
    pub(super) fn note_submission(&self, submitted: Result<(), PostError>) {
        if let Err(PostError::Doorbell { errno }) = submitted {
            self.note_doorbell_failure(errno);
        }
    }

    #[cold]
    fn note_doorbell_failure(&self, errno: i32) {
        self.table.connection.first_failure.get_or_init(|| Cause::Doorbell { errno });
    }

    #[inline]
    fn position(&self) -> usize {
        self.table.index_of(self.next.as_ptr())
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // Dropping the queue pair's handle, which follows, orders this before the table retires.
        self.table.oldest.store(self.position(), Ordering::Relaxed);
    }
}

/// A free slot, which is the poster's to fill.
pub(super) struct Vacancy<'a> {
    slot: &'a Slot,
    next: &'a mut NonNull<Slot>,
}

impl Vacancy<'_> {
    /// The id to post the request with.
    #[inline(always)]
    pub(super) fn id(&self) -> u64 {
        ptr::from_ref(self.slot).expose_provenance() as u64
    }

    #[inline(always)]
    pub(super) fn fill_recv(self, tag: u64, payload: Payload) {
        self.occupy(RECEIVES | u32::from(Opcode::RECV.0), tag, payload);
    }

    #[inline(always)]
    pub(super) fn fill_send(self, opcode: Opcode, length: u32, tag: u64, payload: Payload) {
        let role = if matches!(opcode, Opcode::SEND | Opcode::WRITE) { SENDS } else { FETCHES };
        self.slot.length.set(length);
        self.occupy(role | u32::from(opcode.0), tag, payload);
    }

    /// A segment with more to follow, in the slots after this one and before the same doorbell.
    #[inline(always)]
    pub(super) fn fill_member(self, opcode: Opcode, length: u32) {
        self.slot.length.set(length);
        self.slot.tag.set(Status::SUCCESS.0.into());
        self.publish(MEMBER | u32::from(opcode.0));
    }

    #[inline(always)]
    pub(super) fn fill_last(self, opcode: Opcode, length: u32, tag: u64, payload: Payload) {
        self.slot.length.set(length);
        self.occupy(LAST | u32::from(opcode.0), tag, payload);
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
        // SAFETY: `Cursor::new` linked every slot to another.
        *self.next = unsafe { NonNull::new_unchecked(self.slot.next.get().cast_mut()) };
        self.slot.state.store(state, Ordering::Release);
    }
}

/// A slot whose request the device has finished with, which is the poller's to empty.
///
/// It holds a pointer and no reference, as the table may be freed the moment that the slot is.
pub(super) struct Finished {
    slot: *const Slot,
    state: u32,
}

impl Finished {
    /// # Safety
    ///
    /// `id` came from [`Vacancy::id`], and its completion is the oldest on the caller's ring, or
    /// has just been taken off it.
    #[inline(always)]
    pub(super) unsafe fn new(id: u64) -> Self {
        let slot = ptr::with_exposed_provenance::<Slot>(id as usize);
        // SAFETY: a table lives until all of its slots are free, or its poller has drained the ring.
        Self { slot, state: unsafe { (*slot).state.load(Ordering::Acquire) } }
    }

    /// Whether it ends an operation, and so has a completion for the program.
    pub(super) fn ends_operation(&self) -> bool {
        self.state & (SINGLE | LAST) != 0
    }

    /// Empties the slot of a single request that succeeded. A segment comes back untouched.
    #[inline(always)]
    pub(super) fn succeed(self, entry: &WorkCompletion) -> Result<Completion, Self> {
        let received =
            || Outcome::done(entry.byte_len as usize, entry.has_imm.then_some(entry.imm));
        // After a success the entry's opcode is right, and this one test finds the usual receive.
        let (opcode, outcome) = if entry.opcode == Opcode::RECV {
            self.set_filled(entry.byte_len as usize);
            (Opcode::RECV, received())
        } else {
            let length = self.slot().length.get() as usize;
            if self.state & SENDS != 0 {
                (self.opcode(), Outcome::done(length, None))
            } else if self.state & FETCHES != 0 {
                self.set_filled(length);
                (self.opcode(), Outcome::done(length, None))
            } else if self.state & RECEIVES != 0 {
                self.set_filled(0);
                (entry.opcode, received())
            } else {
                return Err(self);
            }
        };
        Ok(self.vacate(opcode, outcome))
    }

    /// Takes in any completion.
    pub(super) fn finish(self, entry: &WorkCompletion) -> Option<Completion> {
        if entry.status != Status::SUCCESS {
            // Before the slot is free, so that the poster cannot fill it while rxe still flushes.
            self.table().connection.note_failure(self.opcode(), entry.status);
            return self.end_with(entry.status);
        }
        self.succeed(entry).map_or_else(|segment| segment.end_with(Status::SUCCESS), Some)
    }

    /// Takes in a segment or a failure. A member only leaves its status for the last segment.
    pub(super) fn end_with(self, status: Status) -> Option<Completion> {
        if !self.ends_operation() {
            self.slot().tag.set(status.0.into());
            return None;
        }
        Some(self.conclude(status))
    }

    /// Empties the slots of an operation that failed, was cancelled, or has segments.
    fn conclude(self, last_status: Status) -> Completion {
        let table = self.table();
        let (mut status, mut length, mut confirmed) =
            (last_status, self.slot().length.get() as usize, 0);
        if self.state & LAST != 0 {
            // From the newest member back. A member that reported nothing succeeded if any later
            // segment reported, as segments complete in order.
            let mut implied = last_status != Status::CANCELLED;
            // Counted first: once the oldest member is free, the poster may put new ones before it.
            let members = table.members_before(self.slot).count();
            for member in table.members_before(self.slot).take(members) {
                match Status(member.tag.get() as u32) {
                    Status::SUCCESS => confirmed += u32::from(implied),
                    failure => (status, confirmed, implied) = (failure, 0, true),
                }
                length = length.saturating_add(member.length.get() as usize);
                member.state.store(FREE, Ordering::Release);
            }
        }
        if self.state & FILLS != 0 {
            self.set_filled(0);
        }
        let outcome = match status {
            Status::SUCCESS => Outcome::done(length, None),
            _ => Outcome::failed(status, confirmed, table.connection.first_failure.get().copied()),
        };
        let opcode = self.opcode();
        self.vacate(opcode, outcome)
    }

    #[inline(always)]
    fn set_filled(&self, length: usize) {
        // SAFETY: the slot is the poller's, and one that ends an operation holds a payload.
        unsafe { (*self.slot().payload.get()).assume_init_mut() }.set_filled(length);
    }

    #[inline(always)]
    fn vacate(self, opcode: Opcode, outcome: Outcome) -> Completion {
        let (tag, queue_pair) = (self.slot().tag.get(), self.table().id);
        // SAFETY: as in `set_filled`. The store gives the slot up, and nothing touches it afterwards.
        let payload = unsafe {
            let payload = (*self.slot().payload.get()).assume_init_read();
            (*self.slot).state.store(FREE, Ordering::Release);
            payload
        };
        Completion { tag, queue_pair, opcode, outcome, payload: Held::new(payload) }
    }

    #[inline(always)]
    fn opcode(&self) -> Opcode {
        Opcode(self.state as u8)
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

impl Table {
    /// Whether no request is in flight. A member never outlives its last segment.
    pub(super) fn is_idle(&self) -> bool {
        self.slots.iter().all(|slot| slot.state.load(Ordering::Acquire) & (SINGLE | LAST) == 0)
    }

    fn index_of(&self, slot: *const Slot) -> usize {
        (slot.addr() - self.slots.as_ptr().addr()) / size_of::<Slot>()
    }

    /// The members of the operation that ends at `last`, newest first. While they are all occupied the
    /// slot before them is no member, as the poster starts an operation only if all of it fits.
    fn members_before(&self, last: *const Slot) -> impl Iterator<Item = &Slot> {
        let (before, from_last) = self.slots.split_at(self.index_of(last));
        let backwards = before.iter().rev().chain(from_last.iter().rev());
        backwards.take_while(|slot| slot.state.load(Ordering::Acquire) & MEMBER != 0)
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        for slot in &mut self.slots {
            if *slot.state.get_mut() & (SINGLE | LAST) != 0 {
                // SAFETY: the slot holds a payload, and a table is dropped only after its queue pair.
                unsafe { slot.payload.get_mut().assume_init_drop() };
            }
        }
    }
}

/// A closed queue pair's table, on its way through the requests that never completed.
pub(super) struct Leftovers {
    table: Arc<Table>,
    passed: usize,
}

impl Leftovers {
    /// # Safety
    ///
    /// The table's queue pair has been destroyed.
    pub(super) unsafe fn new(table: Arc<Table>) -> Self {
        Self { table, passed: 0 }
    }

    /// Whether any operation is left.
    pub(super) fn any(&mut self) -> bool {
        self.oldest().is_some()
    }

    /// Cancels the oldest operation.
    ///
    /// # Safety
    ///
    /// The caller is the table's poller, and its ring holds no completion of this table.
    pub(super) unsafe fn cancel_next(&mut self) -> Option<Completion> {
        self.oldest().map(|operation| operation.conclude(Status::CANCELLED))
    }

    fn oldest(&mut self) -> Option<Finished> {
        let (slots, oldest) = (&self.table.slots, self.table.oldest.load(Ordering::Relaxed));
        while self.passed < slots.len() {
            let slot = &slots[(oldest + self.passed) % slots.len()];
            let operation = Finished { slot, state: slot.state.load(Ordering::Acquire) };
            if operation.ends_operation() {
                return Some(operation);
            }
            self.passed += 1;
        }
        None
    }
}
