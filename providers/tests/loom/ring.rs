//! The receive ring: credit goes to the sender, and cells come back.

use crate::protocol::{Arrival, Cell, Credit};
use crate::sync::{Ordering::*, Weakness};
use crate::{DATA_RACE, Plain, check, refute, spawn, wait_for};
use loom::sync::atomic::AtomicU32;
use std::sync::Arc;

/// The second message has the last index, whose stamp is zero.
const FIRST: u32 = u32::MAX - 1;
const SHORTEST: u32 = 48;

#[derive(Default)]
struct Slot {
    cell: Cell,
    descriptor: Plain,
    buffer: Plain,
}

struct Ring {
    credit: Credit,
    slots: Vec<Slot>,
    retired: AtomicU32,
}

/// Every field differs from one message to the next.
fn arrival(index: u32) -> Arrival {
    Arrival { length: index ^ 0x10, imm: index ^ 0x20, kind: index ^ 0x40 }
}

fn indices(messages: u32) -> impl Iterator<Item = u32> {
    (0..messages).map(|count| FIRST.wrapping_add(count))
}

impl Ring {
    /// A ring that has carried every message before `FIRST`.
    fn new(depth: u32) -> Arc<Self> {
        let slots = (0..depth).map(|_| Slot::default()).collect();
        let ring = Self { credit: Credit::default(), slots, retired: AtomicU32::new(FIRST) };
        (FIRST - depth..FIRST).for_each(|old| ring.slot(old).cell.publish(old, arrival(old)));
        ring.credit.grant(FIRST, SHORTEST);
        Arc::new(ring)
    }

    fn slot(&self, index: u32) -> &Slot {
        &self.slots[index as usize % self.slots.len()]
    }

    fn has_room_for(&self, index: u32) -> bool {
        (index.wrapping_sub(self.retired.load(Acquire)) as usize) < self.slots.len()
    }

    fn post(&self, index: u32) {
        self.slot(index).descriptor.set(index);
        self.credit.grant(index.wrapping_add(1), SHORTEST);
    }

    /// It reads the credit only when it has used up what it knows of.
    fn send(&self, messages: u32) {
        let mut posted = FIRST;
        for index in indices(messages) {
            if posted == index {
                posted = wait_for(|| self.credit_beyond(index));
            }
            self.deliver(index);
        }
    }

    fn credit_beyond(&self, index: u32) -> Option<u32> {
        let (posted, shortest) = self.credit.read();
        assert_eq!(shortest, SHORTEST);
        (posted != index).then_some(posted)
    }

    fn deliver(&self, index: u32) {
        let slot = self.slot(index);
        assert_eq!(slot.descriptor.get(), index, "stale descriptor");
        slot.buffer.set(!index);
        slot.cell.payload[0].store(index.into(), Relaxed);
        slot.cell.publish(index, arrival(index));
    }

    fn take(&self, index: u32) {
        let slot = self.slot(index);
        let found = wait_for(|| slot.cell.arrival(index));
        assert_eq!(slot.buffer.get(), !index, "stale buffer");
        assert_eq!(slot.cell.payload[0].load(Relaxed), index.into(), "stale payload");
        assert_eq!(found, arrival(index));
        self.retired.store(index.wrapping_add(1), Release);
    }

    fn assert_empty(&self) {
        let next = self.retired.load(Relaxed);
        assert_eq!(self.slot(next).cell.arrival(next), None, "a message came twice");
    }
}

fn one_thread_posts_and_polls() {
    let ring = Ring::new(2);
    let sender = spawn(&ring, |ring| ring.send(3));
    indices(2).for_each(|index| ring.post(index));
    ring.take(FIRST);
    ring.post(FIRST.wrapping_add(2));
    indices(3).skip(1).for_each(|index| ring.take(index));
    sender.join().unwrap();
    ring.assert_empty();
}

/// The cell's reuse is then ordered only through the poster. Each thread tries once, as two that
/// spin would give loom no end of orders.
fn poster_and_poller_are_apart() {
    const SECOND: u32 = FIRST + 1;
    let ring = Ring::new(1);
    ring.post(FIRST);
    ring.send(1);
    let poller = spawn(&ring, |ring| ring.take(FIRST));
    let poster = spawn(&ring, |ring| ring.has_room_for(SECOND).then(|| ring.post(SECOND)));
    let sender = spawn(&ring, |ring| ring.credit_beyond(SECOND).map(|_| ring.deliver(SECOND)));
    poller.join().unwrap();
    poster.join().unwrap();
    if sender.join().unwrap().is_some() {
        ring.take(SECOND);
    }
    ring.assert_empty();
}

#[test]
fn messages_arrive_whole_and_once_across_the_wrap() {
    check(Some(3), one_thread_posts_and_polls);
}

#[test]
fn a_cell_is_reused_only_after_the_poller_has_read_it() {
    check(None, poster_and_poller_are_apart);
}

#[test]
fn a_relaxed_stamp_is_caught() {
    // The receive is posted before the sender starts, so that only the stamp orders anything.
    let model = || {
        let ring = Ring::new(1);
        ring.post(FIRST);
        let sender = spawn(&ring, |ring| ring.send(1));
        ring.take(FIRST);
        sender.join().unwrap();
    };
    check(None, model);
    refute(Weakness::WideRelease, DATA_RACE, model);
}

#[test]
fn a_relaxed_credit_is_caught() {
    refute(Weakness::WideRelease, DATA_RACE, one_thread_posts_and_polls);
    refute(Weakness::WideRelease, DATA_RACE, poster_and_poller_are_apart);
}
