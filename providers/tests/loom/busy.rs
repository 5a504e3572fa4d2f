//! The busy mark: a closer shuts out a worker that takes no lock.

use crate::protocol::{Mark, Presence};
use crate::sync::{Fences, Ordering::*, Weakness};
use crate::{DATA_RACE, Plain, check, refute, spawn, wait_for};
use loom::sync::Mutex;
use loom::sync::atomic::AtomicBool;
use std::sync::Arc;

/// A receive buffer behind a queue pair's door, or a roster behind a completion queue's.
#[derive(Default)]
struct Guarded {
    mark: Mark,
    closed: AtomicBool,
    lock: Mutex<()>,
    uses: Plain,
}

impl Guarded {
    fn touch(&self) {
        self.uses.set(self.uses.get() + 1);
    }

    /// Says whether the door was open.
    fn visit(&self) -> bool {
        let _busy = self.mark.enter(Fences);
        let is_open = !self.closed.load(Acquire);
        if is_open {
            self.touch();
        }
        is_open
    }

    fn shut_out(&self) {
        self.closed.store(true, Relaxed);
        Fences::heavy();
        let has_left = self.mark.departure();
        wait_for(|| has_left().then_some(()));
    }

    fn poll(&self) {
        while !self.visit() {
            drop(self.lock.lock().unwrap());
            loom::thread::yield_now();
        }
    }

    fn edit(&self) {
        let _locked = self.lock.lock().unwrap();
        self.shut_out();
        self.touch();
        self.closed.store(false, Release);
    }
}

fn closing_races_a_sender(visits: u32) {
    let buffer = Arc::new(Guarded::default());
    let sender =
        spawn(&buffer, move |buffer| (0..visits).map(|_| u32::from(buffer.visit())).sum::<u32>());
    buffer.shut_out();
    let handed_back = buffer.uses.get();
    assert_eq!(sender.join().unwrap(), handed_back, "the sender wrote after the close");
}

fn edits_race_a_poller() {
    let roster = Arc::new(Guarded::default());
    let poller = spawn(&roster, |roster| (0..2).for_each(|_| roster.poll()));
    (0..2).for_each(|_| roster.edit());
    poller.join().unwrap();
    assert_eq!(roster.uses.get(), 4);
}

/// The buffer stands for the peer's mappings, which a reset drops under the poster.
fn a_reset_races_a_poster() {
    let lane = Arc::new((Guarded::default(), Presence::default()));
    let poster = spawn(&lane, |(peer, presence)| {
        for _ in 0..2 {
            let _present = presence.enter(Fences);
            if !peer.closed.load(Relaxed) {
                peer.touch();
            }
        }
    });
    let (peer, presence) = &*lane;
    peer.closed.store(true, Relaxed);
    Fences::heavy();
    wait_for(|| presence.is_outside().then_some(()));
    peer.touch();
    poster.join().unwrap();
}

#[test]
fn a_reset_never_takes_the_peer_from_under_a_poster() {
    check(None, a_reset_races_a_poster);
}

#[test]
fn a_sender_never_touches_a_buffer_that_was_handed_back() {
    check(None, || closing_races_a_sender(1));
}

#[test]
fn nor_does_a_sender_that_enters_again_at_once() {
    check(None, || closing_races_a_sender(3));
}

#[test]
fn a_closer_waits_for_one_visit_only() {
    check(None, || {
        let mark = Mark::default();
        let first = mark.enter(Fences);
        let has_left = mark.departure();
        assert!(!has_left());
        drop(first);
        let _second = mark.enter(Fences);
        assert!(has_left());
    });
}

#[test]
fn clearing_forgets_a_worker_that_died() {
    check(None, || {
        let mark = Mark::default();
        std::mem::forget(mark.enter(Fences));
        assert!(!mark.departure()());
        mark.clear();
        assert!(mark.departure()());
    });
}

#[test]
fn the_roster_has_one_holder_at_a_time() {
    check(Some(3), edits_race_a_poller);
}

#[test]
fn a_mark_without_either_fence_or_its_release_is_caught() {
    for weakness in [Weakness::LightFence, Weakness::HeavyFence, Weakness::NarrowRelease] {
        refute(weakness, DATA_RACE, || closing_races_a_sender(1));
        refute(weakness, DATA_RACE, edits_race_a_poller);
        refute(weakness, DATA_RACE, a_reset_races_a_poster);
    }
}

#[test]
fn each_visit_has_a_name_of_its_own() {
    check(None, || {
        let mark = Mark::default();
        let [first, second] = [(); 2].map(|()| {
            let _busy = mark.enter(Fences);
            mark.visit()
        });
        assert!(first != 0 && second != 0 && first != second);
    });
}
