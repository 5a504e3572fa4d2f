//! Two cores on one message: every chunk arrives as it was sent, however slow the poller is.

use crate::offer::{Offer, Source};
use crate::sync::{Ordering::*, Weakness};
use crate::{Plain, check, refute, spawn};
use loom::sync::atomic::AtomicBool;
use std::sync::Arc;

const CHUNKS: u16 = 2;
const RECEIVE: u32 = 7;
const GARBAGE: u32 = u32::MAX;
const STALE_SOURCE: &str = "the poller took a chunk with another message's source";

#[derive(Default)]
struct Connection {
    offer: Offer,
    /// Stands for the source's bytes, which a late poller may read while they change.
    is_reused: AtomicBool,
    spare: Plain,
    sink: [Plain; CHUNKS as usize],
    /// Stands for the cell, and is never weakened.
    has_arrived: AtomicBool,
}

fn contents(chunk: u16) -> u32 {
    100 + u32::from(chunk)
}

impl Connection {
    fn place(&self, chunk: u16, value: u32) {
        self.sink[usize::from(chunk)].set(value);
    }

    fn send(&self) {
        let (deliver, mut moved) = (|chunk| self.place(chunk, contents(chunk)), 0);
        assert!(self.offer.open(RECEIVE, Source { address: 1, length: 2, key: 3 }, CHUNKS));
        while let Some((first, count)) = self.offer.take_front() {
            moved = first + count;
            (first..moved).for_each(deliver);
        }
        if !self.offer.withdraw(|| false, |chunk| self.spare.set(contents(chunk))) {
            (moved..CHUNKS).for_each(deliver);
        }
        self.is_reused.store(true, Relaxed);
        self.has_arrived.store(true, Release);
        // The next message may then need the spare.
        if !self.offer.stands() {
            self.spare.set(GARBAGE);
        }
    }

    fn help(&self, can_copy: bool) {
        let Some(Source { address, length, key }) = self.offer.source_for(RECEIVE) else { return };
        let Some(chunk) = self.offer.take_back(RECEIVE) else { return };
        assert_eq!((address, length, key), (1, 2, 3), "{STALE_SOURCE}");
        let is_intact = can_copy && !self.is_reused.load(Relaxed);
        self.place(chunk, if is_intact { contents(chunk) } else { GARBAGE });
        self.offer.finish(can_copy, || self.place(chunk, self.spare.get()));
    }

    fn assert_whole(&self) {
        (0..).zip(&self.sink).for_each(|(chunk, bytes)| assert_eq!(bytes.get(), contents(chunk)));
    }
}

fn a_poller_helps(turns: u16, can_copy: bool) {
    let connection = Arc::new(Connection::default());
    let poller = spawn(&connection, move |connection| {
        (0..turns).for_each(|_| connection.help(can_copy));
        if connection.has_arrived.load(Acquire) {
            connection.assert_whole();
        }
    });
    connection.send();
    poller.join().unwrap();
    connection.assert_whole();
    assert!(!connection.offer.stands(), "no later message could be offered");
}

#[test]
fn every_chunk_arrives_though_its_source_is_reused_at_once() {
    check(Some(3), || a_poller_helps(CHUNKS, true));
}

#[test]
fn a_chunk_that_the_poller_cannot_copy_arrives_too() {
    check(Some(3), || a_poller_helps(1, false));
}

#[test]
fn an_offer_needs_its_release() {
    refute(Weakness::WideRelease, STALE_SOURCE, || a_poller_helps(1, true));
}
