//! Who owns posted memory: a table of slots for each work queue, shared with its poller.
//!
//! A request's id is the address of its slot. The poster fills a free slot and then stores its
//! state with release; the poller loads that state with acquire, empties the slot, and stores
//! `FREE` with release. So exactly one of them owns a slot's contents at any time.
//!
//! A queue pair's slots form a fixed ring. Shared receives complete in any order, so their slots
//! form a free list instead: the poster takes from its head, and the poller adds at its tail.
#![allow(unsafe_code)]

mod cursor;
mod finished;
mod leftovers;
mod members;

pub(super) use cursor::Cursor;
pub(super) use finished::Finished;
pub(super) use leftovers::Leftovers;
pub(super) use members::{Connection, Members, Membership};

use super::ledger::Room;
use crate::{AddressHandle, Opcode, Payload, QueuePairId, Region};
use rdma_verbs_providers::heap;
use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Ordering};

/// A slot's state is [`FREE`], or else one of the roles below, the opcode in the second byte, and
/// in the first byte [`PLAIN_RECEIVE`] or [`ANYTHING_ELSE`].
const FREE: u32 = 0;
/// It equals the opcode in a completion of the usual receive, so one comparison finds those.
const PLAIN_RECEIVE: u32 = Opcode::RECV.0 as u32;
/// It equals no opcode.
const ANYTHING_ELSE: u32 = 0xff;
const OPCODE_SHIFT: u32 = 8;

/// A send, a write, or a request with no memory.
const SENDS: u32 = 1 << 16;
/// A segment that is not the last of its operation. It holds no memory, and its success is implied.
const MEMBER: u32 = 1 << 17;
/// The last segment, which holds the memory for all of them.
const LAST: u32 = 1 << 18;
/// A receive of a connected queue pair's own.
const RECEIVES: u32 = 1 << 19;
/// A read or an atomic.
const FETCHES: u32 = 1 << 20;
/// A shared receive, or one of a datagram.
const RECEIVES_FROM_ANY: u32 = 1 << 21;

/// The roles whose buffers the device writes.
const FILLS: u32 = RECEIVES | FETCHES | RECEIVES_FROM_ANY;
/// The roles that hold a payload, and have a completion for the program.
const ENDS_OPERATION: u32 = SENDS | FILLS | LAST;

#[repr(C, align(64))]
pub(super) struct Slot {
    state: AtomicU32,
    /// The bytes of a send request.
    length: Cell<u32>,
    /// The caller's tag. A member keeps its failure here, as a status.
    tag: Cell<u64>,
    payload: UnsafeCell<MaybeUninit<Payload>>,
    next: AtomicPtr<Slot>,
    table: *const Table,
}

/// Names a work queue within this process, for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct QueueId(u64);

/// Whose requests a table holds.
pub(super) enum Owner {
    QueuePair(Arc<Connection>),
    Shared(Arc<Members>),
}

/// What a table keeps beside its slots.
#[derive(Default)]
pub(super) enum Extra {
    #[default]
    None,
    /// Where the route headers of datagrams land, a slot's length apart.
    Headers(Region),
    /// Each datagram's path. Only the poster touches them, and they stay until they are replaced.
    Paths(Box<[UnsafeCell<Option<AddressHandle>>]>),
    /// A queue pair's place at its shared receive queue, kept until its completions are drained.
    Membership { _kept: Membership },
}

impl Extra {
    pub(super) fn headers(pd: &crate::ProtectionDomain, depth: u32) -> crate::Result<Self> {
        // One more, for the slot that ends a free list.
        let length = (depth as usize + 1) * size_of::<Slot>();
        Ok(Self::Headers(pd.region(length, crate::Access::empty())?))
    }

    pub(super) fn paths(depth: u32) -> std::io::Result<Self> {
        heap::defaults(depth as usize).map(Self::Paths)
    }
}

/// One work queue's slots.
pub(super) struct Table {
    queue_pair: QueuePairId,
    pub(super) queue: QueueId,
    owner: Owner,
    extra: Extra,
    slots: Vec<Slot>,
    /// Where the poster stopped, which is where the oldest request is.
    oldest: AtomicUsize,
    /// The end of the free list. Only the poller touches it.
    last_free: Cell<*const Slot>,
    /// The poller may need it even when no slot is occupied.
    outlives_its_slots: AtomicBool,
    pub(super) _room: Room,
}

// SAFETY: each slot's contents have one owner at a time, as above, and payloads are `Send`. The
// other cells each belong to the one poster or to the one poller.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Table {
    /// One slot for each unit of `room`. An empty queue has one that is never free, and a free list
    /// one more, as its last slot cannot be taken.
    fn new(owner: Owner, extra: Extra, room: Room) -> std::io::Result<Arc<Self>> {
        let (queue_pair, is_shared) = match &owner {
            Owner::QueuePair(connection) => (connection.id(), false),
            Owner::Shared(_) => (QueuePairId::NONE, true),
        };
        let state = if room.entries() == 0 { MEMBER } else { FREE };
        let count = (room.entries() + u32::from(is_shared)).max(1);
        let mut slots = heap::with_capacity(count as usize)?;
        let table = Arc::new_cyclic(|table| {
            slots.resize_with(count as usize, || Slot {
                state: AtomicU32::new(state),
                length: Cell::new(0),
                tag: Cell::new(0),
                payload: UnsafeCell::new(MaybeUninit::uninit()),
                next: AtomicPtr::default(),
                table: table.as_ptr(),
            });
            Self {
                queue_pair,
                queue: QueueId(crate::control::fresh_id()),
                outlives_its_slots: (is_shared || matches!(extra, Extra::Membership { .. })).into(),
                owner,
                extra,
                slots,
                oldest: AtomicUsize::new(0),
                last_free: Cell::new(ptr::null()),
                _room: room,
            }
        });
        let following = table.slots[1..].iter().chain((!is_shared).then(|| &table.slots[0]));
        for (slot, next) in table.slots.iter().zip(following) {
            slot.next.store(ptr::from_ref(next).cast_mut(), Ordering::Relaxed);
        }
        table.last_free.set(&table.slots[table.slots.len() - 1]);
        Ok(table)
    }

    /// Whether the poller can have no further use for it, once its queue is gone.
    pub(super) fn is_spent(&self) -> bool {
        // In this order, as the poller sets the flag before it frees a slot.
        self.outstanding() == 0 && !self.outlives_its_slots.load(Ordering::Acquire)
    }

    /// The operations in flight. A member never outlives its last segment.
    pub(super) fn outstanding(&self) -> usize {
        self.slots.iter().filter(|slot| slot.state() & ENDS_OPERATION != 0).count()
    }

    /// A driver that has given up on requests might yet report them, into slots that are free by then.
    pub(super) fn expect_late_completions(&self) {
        self.outlives_its_slots.store(true, Ordering::Release);
    }

    #[inline(always)]
    fn offset_of(&self, slot: *const Slot) -> usize {
        slot.addr() - self.slots.as_ptr().addr()
    }

    #[inline(always)]
    fn index_of(&self, slot: *const Slot) -> usize {
        self.offset_of(slot) / size_of::<Slot>()
    }
}

impl Slot {
    #[inline(always)]
    fn state(&self) -> u32 {
        self.state.load(Ordering::Acquire)
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        for slot in &mut self.slots {
            if *slot.state.get_mut() & ENDS_OPERATION != 0 {
                // SAFETY: the slot holds a payload, and a table is dropped only after its queue.
                unsafe { slot.payload.get_mut().assume_init_drop() };
            }
        }
    }
}
