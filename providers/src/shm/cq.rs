//! A completion queue: the set of work queues that its poller draws from.
//!
//! Each work queue keeps its own completions, so no two producers share a ring. The poller watches
//! the few that are busy, and hears from the rest through their flags. A queue that may sleep
//! watches none.
#![allow(unsafe_code)]

use super::channel::Bell;
use super::dial::UNRELIABLE_TIMEOUT;
use super::fences::Fences;
use super::lock;
use super::protocol::{Mark, Watch};
use super::qp::Qp;
use crate::completions::Outlet;
use crate::contract::{QpType, WorkCompletion};
use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// The most queues that are looked at on every poll.
const MAX_WATCHED: usize = 16;
/// A queue is watched after it has raised its flag this often with no arming in between.
const STREAK: u32 = 8;
/// Polls between two searches for watched queues that have gone idle.
const SWEEP_POLLS: u32 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Send,
    Recv,
    /// Receives from a pool. They are never watched, as their senders raise the flag in any case.
    Pooled,
}

#[derive(Clone)]
pub(super) struct Member {
    pub(super) qp: Arc<Qp>,
    pub(super) side: Side,
}

impl Member {
    /// Moves completions to `out` while it has room.
    #[inline(always)]
    fn pull(&self, out: &mut impl Outlet) {
        if self.side == Side::Pooled { self.qp.pull_pooled(out) } else { self.pull_watchable(out) }
    }

    #[inline(always)]
    fn pull_watchable(&self, out: &mut impl Outlet) {
        // SAFETY: every caller holds the roster of the member's completion queue.
        unsafe {
            match self.side {
                Side::Send => self.qp.send.pull(self.qp.number, out),
                _ => self.qp.pull_receives(out),
            }
        }
    }

    fn watch(&self) -> &Watch {
        match self.side {
            Side::Send => &self.qp.send.watch,
            _ => &self.qp.block.watch,
        }
    }
}

struct Entry {
    member: Member,
    streak: u32,
    /// The count of armings when the streak began.
    armings: u64,
}

struct Watched {
    member: Member,
    number: u32,
    active: bool,
}

/// The members. The poller holds it under its mark, and anyone else under the lock and the door.
#[derive(Default)]
pub(super) struct Roster {
    entries: Vec<Option<Entry>>,
    vacant: Vec<u32>,
    watched: Vec<Watched>,
    /// What queue pairs had completed when they were reset or destroyed.
    orphans: VecDeque<WorkCompletion>,
    polls: u32,
}

#[derive(Default)]
struct Arming {
    count: u64,
    any_watched: bool,
}

pub(super) struct Cq {
    pub(super) bell: Arc<Bell>,
    pub(super) board_offset: u64,
    fences: Fences,
    mark: Mark,
    closed: AtomicBool,
    lock: Mutex<Arming>,
    roster: UnsafeCell<Roster>,
}

// SAFETY: the roster has one holder at a time. See `poll` and `exclusive`.
unsafe impl Sync for Cq {}

impl Cq {
    pub(super) fn new(bell: Arc<Bell>, board_offset: u64, fences: Fences) -> Self {
        let roster = Roster { watched: Vec::with_capacity(MAX_WATCHED), ..Roster::default() };
        Self {
            bell,
            board_offset,
            fences,
            mark: Mark::default(),
            closed: AtomicBool::new(false),
            lock: Mutex::default(),
            roster: roster.into(),
        }
    }

    /// Moves the members' completions to `out`, while it has room.
    ///
    /// # Safety
    ///
    /// One thread at a time calls this.
    #[inline(always)]
    pub(super) unsafe fn poll(&self, out: &mut impl Outlet) {
        loop {
            let busy = self.mark.enter(self.fences);
            if !self.closed.load(Ordering::Acquire) {
                // SAFETY: the mark is set and the door is open, so `exclusive` waits for us.
                return self.gather(unsafe { &mut *self.roster.get() }, out);
            }
            drop(busy);
            self.await_reopening();
        }
    }

    #[cold]
    fn await_reopening(&self) {
        drop(lock(&self.lock));
    }

    #[inline(always)]
    fn gather(&self, roster: &mut Roster, out: &mut impl Outlet) {
        if self.bell.board.is_raised() {
            self.gather_flagged(roster, out);
        }
        for watched in &mut roster.watched {
            let before = out.room();
            watched.member.pull_watchable(out);
            watched.active |= out.room() != before;
        }
        roster.polls += 1;
        if roster.polls == SWEEP_POLLS {
            self.sweep(roster);
        }
    }

    #[inline(never)]
    fn gather_flagged(&self, roster: &mut Roster, out: &mut impl Outlet) {
        let Roster { entries, watched, orphans, .. } = roster;
        out.fill(|| orphans.pop_front());
        if out.room() == 0 {
            return;
        }
        let board = &self.bell.board;
        board.lower_all(entries.len(), |number| {
            let Some(Some(entry)) = entries.get_mut(number) else { return };
            let member = &entry.member;
            // A poll drives the backlog of its send queues, and comes back while that lasts.
            let stalled = member.side == Side::Send && member.qp.try_progress();
            member.pull(out);
            if stalled || out.room() == 0 {
                board.raise(number as u32);
            }
            entry.streak += 1;
            if entry.streak >= STREAK {
                self.consider_watching(entry, number as u32, watched);
            }
        });
    }

    fn consider_watching(&self, entry: &mut Entry, number: u32, watched: &mut Vec<Watched>) {
        entry.streak = 0;
        // Without `membarrier`, a producer that always raises its flag needs no fence.
        if !self.fences.asymmetric
            || entry.member.side == Side::Pooled
            || watched.len() == MAX_WATCHED
            || watched.iter().any(|watched| watched.number == number)
        {
            return;
        }
        let Ok(mut arming) = self.lock.try_lock() else { return };
        if std::mem::replace(&mut entry.armings, arming.count) == arming.count
            && !self.bell.board.is_armed()
        {
            arming.any_watched = true;
            entry.member.watch().start();
            watched.push(Watched { member: entry.member.clone(), number, active: true });
        }
    }

    #[cold]
    fn sweep(&self, roster: &mut Roster) {
        roster.polls = 0;
        // A connection's two queues cost next to nothing, and its next message is then fast.
        if roster.watched.len() > 2 {
            self.stop_watching(roster, |watched| !std::mem::take(&mut watched.active));
        }
    }

    fn stop_watching(&self, roster: &mut Roster, mut chosen: impl FnMut(&mut Watched) -> bool) {
        let (mut stopped, mut count) = ([0; MAX_WATCHED], 0);
        for watched in roster.watched.extract_if(.., |watched| chosen(watched)) {
            watched.member.watch().stop();
            stopped[count] = watched.number;
            count += 1;
        }
        if count > 0 {
            Fences::heavy();
            stopped[..count].iter().for_each(|number| self.bell.board.raise(*number));
        }
    }

    pub(super) fn arm(&self, solicited_only: bool) {
        let mut arming = lock(&self.lock);
        arming.count += 1;
        if std::mem::take(&mut arming.any_watched) {
            self.exclusive(&arming, |roster| self.stop_watching(roster, |_| true));
        }
        self.bell.board.arm(solicited_only);
    }

    /// Waits for datagrams that have yet to find their receiver. An adapter would have completed them.
    pub(super) fn await_datagrams(&self) {
        let senders: Vec<_> = self.edit(|roster| {
            let members = roster.entries.iter().flatten().map(|entry| &entry.member);
            let sends_datagrams =
                |member: &&Member| member.side == Side::Send && member.qp.qp_type == QpType::UD;
            members.filter(sends_datagrams).map(|member| member.qp.clone()).collect()
        });
        let start = Instant::now();
        while senders.iter().any(|qp| qp.try_progress()) && start.elapsed() < UNRELIABLE_TIMEOUT {
            std::thread::yield_now();
        }
    }

    /// Sets a number aside for a member.
    pub(super) fn reserve(&self) -> u32 {
        self.edit(|roster| {
            roster.vacant.pop().unwrap_or_else(|| {
                roster.entries.push(None);
                roster.entries.len() as u32 - 1
            })
        })
    }

    pub(super) fn seat(&self, number: u32, member: Member) {
        self.edit(|roster| {
            roster.entries[number as usize] = Some(Entry { member, streak: 0, armings: 0 })
        });
    }

    /// Takes in all that a member has completed, so that no later poll touches its memory, and
    /// then runs `then` with the poller still shut out.
    pub(super) fn drain(&self, number: u32, remove: bool, then: impl FnOnce()) {
        self.edit(|roster| {
            let Some(entry) = &roster.entries[number as usize] else { return };
            entry.member.pull(&mut roster.orphans);
            then();
            if !roster.orphans.is_empty() {
                self.bell.board.raise(number);
            }
            if remove {
                roster.entries[number as usize] = None;
                roster.watched.retain(|watched| watched.number != number);
                roster.vacant.push(number);
            }
        });
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Roster) -> T) -> T {
        self.exclusive(&lock(&self.lock), change)
    }

    fn exclusive<T>(&self, _locked: &Arming, change: impl FnOnce(&mut Roster) -> T) -> T {
        self.closed.store(true, Ordering::Relaxed);
        Fences::heavy();
        let has_left = self.mark.departure();
        while !has_left() {
            std::thread::yield_now();
        }
        // SAFETY: the poller is outside and finds the door closed, and the lock keeps others out.
        let outcome = change(unsafe { &mut *self.roster.get() });
        self.closed.store(false, Ordering::Release);
        outcome
    }
}

/// A work queue's place on its completion queue.
pub(super) struct Seat {
    pub(super) cq: Arc<Cq>,
    pub(super) number: u32,
}

impl Seat {
    pub(super) fn announce(&self, solicited: bool) {
        self.cq.bell.announce(self.number, solicited);
    }
}
