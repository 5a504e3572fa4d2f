//! How a sender takes the peer's receives and uses them up: in turn from a queue that is the
//! connection's own, or by claiming them from a pool.

use super::claims::Claims;
use super::copy::prefetch_to_write;
use super::fences::Fences;
use super::layout::{CELL_BYTES, Door, Piece, failed_kind};
use super::peer::{Peer, SILENCE, Stop, slowly};
use super::protocol::{Arrival, Cell};
use crate::contract::{QpState, RnrTimer, Status};
use crate::soft::{Obstacle, Violation};
use std::hint;
use std::sync::atomic::Ordering;

/// How often a sender that has just run out of receives looks again before it gives the request to
/// the backlog, and the pause before each look. Looking slows the receiver down.
const CREDIT_LOOKS: u32 = 8;
const CREDIT_PAUSES: u32 = 16;

/// How far ahead a sender claims the cache lines of cells.
const CELLS_AHEAD: u32 = 40;

impl Peer {
    /// Makes sure that there is a receive for the next message, and says whether it is a pool's.
    ///
    /// With a pool `next` stays at `posted`, so the quick way needs no test for one.
    #[inline(always)]
    pub(super) fn await_receive<const QUICK: bool>(&mut self) -> Result<bool, Stop> {
        if self.next == self.posted {
            slowly::<QUICK>()?;
            if self.pool.is_some() {
                return self.claim().map(|_| true).ok_or_else(|| self.not_ready());
            }
            self.read_credit()?;
        }
        Ok(false)
    }

    #[inline(never)]
    fn read_credit(&mut self) -> Result<(), Stop> {
        for _ in 0..CREDIT_LOOKS {
            let (posted, shortest) = self.block.credit.read();
            if posted != self.next {
                let shortest =
                    if self.door.has(Door::STRICT) { 0 } else { shortest.min(CELL_BYTES) };
                (self.posted, self.shortest, self.starved) = (posted, shortest, false);
                return Ok(());
            }
            if self.starved {
                break;
            }
            (0..CREDIT_PAUSES).for_each(|_| hint::spin_loop());
        }
        self.starved = true;
        Err(self.not_ready())
    }

    fn not_ready(&self) -> Stop {
        let timer = RnrTimer::from_code(self.block.rnr_timer.load(Ordering::Relaxed) as u8);
        timer.map_or(SILENCE, |timer| Stop::Blocked(Obstacle::NotReady(timer)))
    }

    /// The slot of the pool that this sender has, which it takes now unless an earlier try did.
    #[inline(never)]
    pub(super) fn claim(&mut self) -> Option<u32> {
        if self.claimed.is_none() {
            let pool = self.pool.as_ref()?;
            let (slot, left) = pool.claim(self.claimant)?;
            self.claimed = Some(slot);
            if pool.limit().trip(left) {
                self.link.alert();
            }
        }
        self.claimed
    }

    /// The descriptor and the cell of the receive that the next message meets.
    #[inline(always)]
    pub(super) fn receive<const POOLED: bool>(&self) -> (&[Piece], &Cell) {
        match (&self.pool, self.claimed) {
            (Some(pool), Some(slot)) if POOLED => (pool.descriptor(slot), &pool.slot(slot).cell),
            _ => (self.block.descriptor(self.next), self.block.cell(self.next)),
        }
    }

    /// Uses up the receive at `next`.
    #[inline(always)]
    pub(super) fn arrive<const QUICK: bool>(&mut self, arrival: Arrival, solicited: bool) {
        let (index, watch) = (self.next, &self.block.watch);
        self.block.cell(index).publish(index, arrival);
        prefetch_to_write(self.block.cell(index.wrapping_add(CELLS_AHEAD)));
        self.next = index.wrapping_add(1);
        if !watch.is_watched(self.fences::<QUICK>()) {
            self.bell.announce(self.member, solicited);
        }
    }

    /// Uses up the receive that was claimed.
    #[inline(never)]
    pub(super) fn hand_in(&mut self, arrival: Arrival, solicited: bool) {
        if let Some((pool, slot)) = self.pool.as_ref().zip(self.claimed.take()) {
            pool.slot(slot).cell.publish(slot, arrival);
            pool.hand_in(slot, &self.block.tray);
            self.bell.announce(self.member, solicited);
        }
    }

    fn fail_receive(&mut self, status: Status) {
        let failure = Arrival { length: 0, imm: 0, kind: failed_kind(status) };
        if self.pool.is_some() {
            self.hand_in(failure, true);
        } else {
            self.arrive::<false>(failure, true);
            // A change of door may have made us forget the credit that covered it.
            self.posted = self.next;
        }
    }

    /// Fails the peer's queue pair, as a responder does that has seen a request break its rules.
    pub(super) fn reject(&mut self, violation: Violation) {
        let Ok(_busy) = self.enter::<false>() else { return };
        let failed =
            self.block.change_door(|door| door.is_open().then(|| door.with_state(QpState::ERR)));
        violation.at_receive().inspect(|status| self.fail_receive(*status));
        if let Some(event) = violation.event().filter(|_| failed.is_some()) {
            self.block.alert.store(event.0, Ordering::Relaxed);
        }
        // We are its only sender, so nobody is at work and its receives may be flushed at once.
        self.block.change_door(|door| failed.map(|_| door.with(Door::FLUSH)));
        Fences::heavy();
        self.bell.announce(self.member, true);
        self.link.alert();
    }

    /// Gives up an unreliable request. Only a receive that it was unfit for hears of it.
    pub(super) fn lose(&mut self, stop: Stop) {
        if let Stop::Broke(violation) = stop
            && let Some(status) = violation.at_receive()
            && let Ok(_busy) = self.enter::<false>()
        {
            self.fail_receive(status);
        }
        self.abandon();
    }
}
