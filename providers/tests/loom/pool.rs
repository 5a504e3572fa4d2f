//! A pool: senders claim receives, hand them in, and may be killed or stopped on the way.

use crate::claims::{Claimant, Claims, Holder, Tag, Tray};
use crate::sync::{AtomicU32, AtomicU64, Fences, Ordering::*, Weakness};
use crate::{DATA_RACE, Plain, check, refute, spawn, wait_for};
use loom::sync::atomic::AtomicBool;
use std::sync::Arc;

const SLOTS: usize = 2;

#[derive(Default)]
struct Pool {
    offered: AtomicU64,
    claimed: AtomicU64,
    row: [AtomicU32; SLOTS],
    tags: [Tag; SLOTS],
    /// The owner writes a descriptor here, and a sender its message.
    contents: [Plain; SLOTS],
    tray: Tray,
    closed: AtomicBool,
}

impl Claims for Pool {
    fn offered(&self) -> &AtomicU64 {
        &self.offered
    }

    fn claimed(&self) -> &AtomicU64 {
        &self.claimed
    }

    fn row(&self, position: u64) -> &AtomicU32 {
        &self.row[position as usize % SLOTS]
    }

    fn tag(&self, slot: u32) -> &Tag {
        &self.tags[slot as usize]
    }
}

fn claimant(caller: u32) -> Claimant {
    Claimant { qp_number: 0xff_ffff, caller }
}

impl Pool {
    fn with(receives: u32) -> Arc<Self> {
        let pool = Self::default();
        (0..receives).for_each(|slot| pool.post(slot));
        Arc::new(pool)
    }

    fn post(&self, slot: u32) {
        self.contents[slot as usize].set(0);
        self.offer(slot);
    }

    /// Says whether the message, which is the caller's name, was delivered.
    fn send(&self, caller: u32) -> bool {
        let Some((slot, _)) = self.claim(claimant(caller)) else { return false };
        if self.closed.load(Acquire) {
            self.tag(slot).give_back();
            return false;
        }
        assert_eq!(self.contents[slot as usize].get(), 0, "the receive was used twice");
        self.contents[slot as usize].set(caller);
        self.hand_in(slot, &self.tray);
        true
    }

    /// The slots that have arrived with their messages, the last first.
    fn poll(&self) -> Vec<(u32, u32)> {
        let mut arrived = Vec::new();
        if !self.tray.is_empty() {
            self.collect(&self.tray, |slot| {
                arrived.push((slot, self.contents[slot as usize].get()))
            });
        }
        arrived
    }

    fn holders(&self) -> [Option<Holder>; SLOTS] {
        self.tags.each_ref().map(Tag::holder)
    }
}

fn two_senders_race(receives: u32) {
    let pool = Pool::with(receives);
    let senders = [1, 2].map(|caller| spawn(&pool, move |pool| pool.send(caller)));
    let mut arrived = pool.poll();
    let sent = senders.map(|sender| u32::from(sender.join().unwrap()));
    arrived.extend(pool.poll());
    assert_eq!((sent[0] + sent[1], arrived.len() as u32), (receives, receives));
    assert!(arrived.iter().all(|(_, caller)| sent[*caller as usize - 1] == 1));
    assert_eq!(pool.holders(), [None; SLOTS]);
}

/// One slot goes round the row while a second sender is anywhere in its own claim.
fn a_slow_sender_is_lapped() {
    const LAPS: usize = 3;
    let pool = Pool::with(2);
    let slow = spawn(&pool, |pool| pool.send(1));
    let mut messages = Vec::new();
    for _ in 0..LAPS {
        assert!(pool.send(2), "the slow sender holds up the pool");
        for (slot, caller) in pool.poll() {
            messages.push(caller);
            pool.post(slot);
        }
    }
    let was_sent = slow.join().unwrap();
    messages.extend(pool.poll().into_iter().map(|(_, caller)| caller));
    let count = |wanted| messages.iter().filter(|caller| **caller == wanted).count();
    assert_eq!((count(1), count(2)), (was_sent.into(), LAPS));
}

fn closing_races_a_claim() {
    let pool = Pool::with(1);
    let sender = spawn(&pool, |pool| pool.send(1));
    pool.closed.store(true, Relaxed);
    Fences::heavy();
    let mut arrived = 0;
    wait_for(|| {
        arrived += pool.poll().len();
        (!matches!(pool.tag(0).holder(), Some(Holder::Claimant(_)))).then_some(())
    });
    assert_eq!(usize::from(sender.join().unwrap()), arrived, "it arrived after the close");
}

#[test]
fn each_receive_goes_to_one_sender() {
    check(Some(3), || two_senders_race(1));
    check(Some(3), || two_senders_race(2));
}

#[test]
fn a_slow_sender_neither_blocks_the_row_nor_is_overwritten() {
    check(Some(2), a_slow_sender_is_lapped);
}

#[test]
fn one_senders_messages_keep_their_order() {
    check(None, || {
        let pool = Pool::with(2);
        let sender = spawn(&pool, |pool| assert!(pool.send(1) && pool.send(2)));
        let early = pool.poll();
        sender.join().unwrap();
        assert_eq!([pool.poll(), early].concat(), [(1, 2), (0, 1)]);
    });
}

#[test]
fn a_sender_that_dies_with_its_claim_is_named_and_passed() {
    check(None, || {
        let pool = Pool::with(2);
        assert_eq!(pool.claim(claimant(7)), Some((0, 1)));
        // It died before it moved the count on.
        pool.claimed.store(0, Relaxed);
        assert!(pool.send(1));
        assert_eq!(pool.poll(), [(1, 1)]);
        assert_eq!(pool.holders(), [Some(Holder::Claimant(claimant(7))), None]);
        pool.tag(0).repossess();
        pool.post(0);
        assert!(pool.send(2) && !pool.send(3));
        assert_eq!(pool.poll(), [(0, 2)]);
    });
}

#[test]
fn nothing_arrives_once_a_closer_has_seen_no_claim() {
    check(None, closing_races_a_claim);
}

#[test]
fn a_pool_without_either_fence_or_its_release_is_caught() {
    for weakness in [Weakness::FullFence, Weakness::HeavyFence] {
        refute(weakness, "it arrived after the close", closing_races_a_claim);
    }
    refute(Weakness::WideRelease, DATA_RACE, || {
        let pool = Pool::with(0);
        let sender = spawn(&pool, |pool| pool.send(1));
        pool.post(0);
        sender.join().unwrap();
    });
}
