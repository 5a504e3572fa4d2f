//! How many senders take receives from one pool, without a lock. Each type is valid when all zeros.
//!
//! The owner offers slots in a row. A sender claims the first in one step, which also records who
//! it is, fills it, and hands it in to its queue pair in one more. So wherever a sender is stopped
//! it holds up nobody, and wherever it is killed the owner can tell what it left.
//!
//! This file uses nothing but `super::sync`, so that `tests/loom` checks this very code.

use super::sync::{AtomicU32, AtomicU64, Ordering, fence};

const OWNED: u64 = 0;
const RETURNED: u64 = 1;
/// Below it are the queue pair and the caller.
const CLAIMED: u64 = 1 << 62;
/// Below it is the place in the row, so that no claim from an earlier lap succeeds.
const OFFERED: u64 = 1 << 63;

/// Who takes a receive, and for which queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Claimant {
    pub(super) qp_number: u32,
    /// The owner's name for a sender of datagrams. A connection has one sender, and needs none.
    pub(super) caller: u32,
}

/// Who has a slot that is neither on offer nor the owner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// It is being filled, or has been handed in and not yet collected.
    Claimant(Claimant),
    /// Its claimant had no use for it.
    Nobody,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Tag {
    state: AtomicU64,
    /// One more than the slot that was handed in before this one, or 0.
    below: AtomicU32,
}

impl Tag {
    /// To find every claimant that saw a door open, change the door and run a full fence first.
    pub(super) fn holder(&self) -> Option<Holder> {
        let state = self.state.load(Ordering::Acquire);
        let claimant =
            Claimant { qp_number: (state >> 32) as u32 & 0xff_ffff, caller: state as u32 };
        match state {
            RETURNED => Some(Holder::Nobody),
            _ => (state & (OFFERED | CLAIMED) == CLAIMED).then_some(Holder::Claimant(claimant)),
        }
    }

    /// Ends a claim with the receive unused. The owner must be told.
    pub(super) fn give_back(&self) {
        self.state.store(RETURNED, Ordering::Release);
    }

    /// The owner takes a slot from a holder that has finished with it.
    pub(super) fn repossess(&self) {
        self.state.store(OWNED, Ordering::Relaxed);
    }
}

/// The slots that have been handed in to one queue pair: one more than the last, or 0.
#[derive(Default)]
pub(super) struct Tray(AtomicU32);

impl Tray {
    pub(super) fn is_empty(&self) -> bool {
        self.0.load(Ordering::Relaxed) == 0
    }
}

/// A pool's shared words. The row has at least as many places as the pool has slots.
pub(super) trait Claims {
    /// How many slots have been offered.
    fn offered(&self) -> &AtomicU64;
    /// How many of those have been claimed. It may lag by one, and then any sender moves it on.
    fn claimed(&self) -> &AtomicU64;
    /// The slot that was offered at a position.
    fn row(&self, position: u64) -> &AtomicU32;
    fn tag(&self, slot: u32) -> &Tag;

    /// Releases a slot, and its descriptor, to the senders. One thread at a time calls it.
    ///
    /// It never overwrites an offer that stands, as that would take more offers than there are slots.
    fn offer(&self, slot: u32) {
        let position = self.offered().load(Ordering::Relaxed);
        self.row(position).store(slot, Ordering::Relaxed);
        self.tag(slot).state.store(OFFERED | position, Ordering::Release);
        self.offered().store(position + 1, Ordering::Release);
    }

    /// Takes the first slot on offer, and says how many were behind it. A door that is read
    /// afterwards is either found changed, or its closer finds this claim.
    fn claim(&self, claimant: Claimant) -> Option<(u32, u64)> {
        let claim = CLAIMED | u64::from(claimant.qp_number) << 32 | u64::from(claimant.caller);
        loop {
            let position = self.claimed().load(Ordering::Acquire);
            let behind = self.offered().load(Ordering::Acquire).checked_sub(position + 1)?;
            let slot = self.row(position).load(Ordering::Relaxed);
            let state = &self.tag(slot).state;
            let won = state.compare_exchange(
                OFFERED | position,
                claim,
                Ordering::Acquire,
                Ordering::Relaxed,
            );
            // If we lost, the winner may never get this far.
            let _ = self.claimed().compare_exchange(
                position,
                position + 1,
                Ordering::Release,
                Ordering::Relaxed,
            );
            if won.is_ok() {
                fence(Ordering::SeqCst);
                return Some((slot, behind));
            }
        }
    }

    /// Releases a claimed slot, and its message, to the owner.
    fn hand_in(&self, slot: u32, tray: &Tray) {
        let _ = tray.0.fetch_update(Ordering::Release, Ordering::Relaxed, |top| {
            self.tag(slot).below.store(top, Ordering::Relaxed);
            Some(slot + 1)
        });
    }

    /// Makes all that a tray holds the owner's, and visits it from the last to the first.
    fn collect(&self, tray: &Tray, mut visit: impl FnMut(u32)) {
        let mut top = tray.0.swap(0, Ordering::Acquire);
        // Checking each tag ends the walk whatever the links say.
        while let Some(slot) = top.checked_sub(1)
            && matches!(self.tag(slot).holder(), Some(Holder::Claimant(_)))
        {
            top = self.tag(slot).below.load(Ordering::Relaxed);
            self.tag(slot).repossess();
            visit(slot);
        }
    }
}
