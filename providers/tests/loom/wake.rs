//! Waking a poller: watches, flags and the alarm.

use crate::protocol::{Arrival, Board, Cell, Watch};
use crate::sync::{Fences, Weakness};
use crate::{check, refute, spawn};
use loom::thread::JoinHandle;
use std::sync::Arc;

const LOST_WAKE_UP: &str = "the poller sleeps on a completion";
const LOST_COMPLETION: &str = "no poll finds the completion";

const WORDS: usize = 2;
const NEIGHBOURS: [u32; 2] = [0, 1];
const IN_TWO_WORDS: [u32; 2] = [0, 64];

/// A completion queue of two members, each of which gets at most one message.
struct Cq {
    board: Board<WORDS>,
    numbers: [u32; 2],
    members: [(Cell, Watch); 2],
}

impl Cq {
    fn new(numbers: [u32; 2]) -> Arc<Self> {
        let (summary, alarm, words, members) = Default::default();
        Arc::new(Self { board: Board { summary, alarm, words }, numbers, members })
    }

    /// Starts a sender, which says whether it rang the channel.
    fn produce(self: &Arc<Self>, member: usize, solicited: bool) -> JoinHandle<bool> {
        spawn(self, move |cq| {
            let (cell, watch) = &cq.members[member];
            cell.publish(0, Arrival { length: 0, imm: 0, kind: 0 });
            !watch.is_watched(Fences) && {
                cq.board.raise(cq.numbers[member]);
                cq.board.trip(solicited)
            }
        })
    }

    fn has_message(&self, member: usize) -> bool {
        self.members[member].0.arrival(0).is_some()
    }

    /// Notes the messages of the members whose flags are raised.
    fn poll(&self, found: &mut [bool; 2]) {
        if self.board.is_raised() {
            self.board.lower_all(WORDS * 64, |number| {
                let member = self.numbers.iter().position(|known| *known as usize == number);
                let member = member.expect("nobody raised this flag");
                found[member] |= self.has_message(member);
            });
        }
    }

    fn stop_watching(&self, member: usize) {
        self.members[member].1.stop();
        Fences::heavy();
        self.board.raise(self.numbers[member]);
    }

    /// What a program does before it sleeps.
    fn arm_and_poll(&self, solicited_only: bool) -> [bool; 2] {
        let mut found = [false; 2];
        self.board.arm(solicited_only);
        self.poll(&mut found);
        found
    }

    /// After one arming: it has become one event with one ring, or it still stands.
    fn count_events(&self, senders: impl IntoIterator<Item = JoinHandle<bool>>) -> usize {
        let rings = senders.into_iter().map(|sender| usize::from(sender.join().unwrap())).sum();
        assert!(rings <= 1, "one arming rang twice");
        assert_eq!(self.board.is_armed(), rings == 0);

        assert_eq!(std::iter::from_fn(|| self.board.take_event().then_some(())).count(), rings);
        rings
    }
}

fn arming_races_a_sender() {
    let cq = Cq::new(NEIGHBOURS);
    let sender = cq.produce(0, false);
    let found = cq.arm_and_poll(false);
    assert!(cq.count_events([sender]) == 1 || found[0], "{LOST_WAKE_UP}");
}

fn arming_ends_a_watch() {
    let cq = Cq::new(NEIGHBOURS);
    let sender = cq.produce(0, false);
    cq.members[0].1.start();
    cq.stop_watching(0);
    let found = cq.arm_and_poll(false);
    assert!(cq.count_events([sender]) == 1 || found[0], "{LOST_WAKE_UP}");
}

fn a_sweep_ends_a_watch() {
    let (cq, mut found) = (Cq::new(NEIGHBOURS), [false; 2]);
    cq.members[0].1.start();
    let sender = cq.produce(0, false);
    cq.stop_watching(0);
    cq.poll(&mut found);
    assert!(!sender.join().unwrap(), "an event came with no arming");
    cq.poll(&mut found);
    assert!(found[0], "{LOST_COMPLETION}");
}

fn arming_races_two_senders(numbers: [u32; 2]) {
    let cq = Cq::new(numbers);
    let senders = [0, 1].map(|member| cq.produce(member, false));
    let mut found = cq.arm_and_poll(false);
    assert!(cq.count_events(senders) == 1 || found == [true; 2], "{LOST_WAKE_UP}");
    cq.poll(&mut found);
    assert!(found == [true; 2], "{LOST_COMPLETION}");
}

fn only_the_solicited_sender_rings() {
    let cq = Cq::new(NEIGHBOURS);
    let (plain, solicited) = (cq.produce(0, false), cq.produce(1, true));
    let found = cq.arm_and_poll(true);
    assert!(!plain.join().unwrap(), "a message that was not solicited rang");
    assert!(cq.count_events([solicited]) == 1 || found[1], "{LOST_WAKE_UP}");
}

/// One sender may take the alarm just before the other looks at it.
fn rearming_races_a_second_sender() {
    let cq = Cq::new(NEIGHBOURS);
    cq.board.arm(false);
    let senders = [0, 1].map(|member| cq.produce(member, false));
    let woken = cq.board.take_event();
    let found = if woken { cq.arm_and_poll(false) } else { [false; 2] };
    let rings: usize = senders.into_iter().map(|sender| usize::from(sender.join().unwrap())).sum();
    let waiting = cq.board.take_event();
    assert_eq!(rings, usize::from(woken) + usize::from(waiting), "rings and events differ");
    assert!(waiting || found == [true; 2], "{LOST_WAKE_UP}");
}

/// Both senders get as far as the event, and only one of them goes on.
fn a_stopped_sender_leaves_its_ring_to_the_next() {
    let cq = Cq::new(NEIGHBOURS);
    cq.board.arm(false);
    let stopped = cq.produce(0, false);
    let mut rang = false;
    cq.board.wake(cq.produce(1, false).join().unwrap(), || rang = true);
    stopped.join().unwrap();
    assert!(rang, "{LOST_WAKE_UP}");
    cq.board.wake(false, || panic!("a ring is owed twice"));
}

#[test]
fn a_stopped_sender_silences_nobody() {
    check(Some(3), a_stopped_sender_leaves_its_ring_to_the_next);
}

#[test]
fn a_sleeper_sees_the_message_or_is_woken() {
    check(None, arming_races_a_sender);
}

#[test]
fn a_watch_that_ends_loses_nothing() {
    check(None, arming_ends_a_watch);
    check(None, a_sweep_ends_a_watch);
}

#[test]
fn two_senders_make_one_event_and_keep_both_flags() {
    check(Some(3), || arming_races_two_senders(NEIGHBOURS));
    check(Some(3), || arming_races_two_senders(IN_TWO_WORDS));
}

#[test]
fn a_solicited_only_sleeper_wakes_for_just_those() {
    check(Some(3), only_the_solicited_sender_rings);
}

#[test]
fn each_arming_has_its_own_event() {
    check(Some(3), rearming_races_a_second_sender);
}

#[test]
fn an_alarm_without_fences_is_caught() {
    refute(Weakness::FullFence, LOST_WAKE_UP, arming_races_a_sender);
    refute(Weakness::FullFence, LOST_WAKE_UP, only_the_solicited_sender_rings);
}

#[test]
fn a_watch_without_either_fence_is_caught() {
    for weakness in [Weakness::LightFence, Weakness::HeavyFence] {
        refute(weakness, LOST_COMPLETION, a_sweep_ends_a_watch);
    }
}
