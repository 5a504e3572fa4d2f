//! How a sender has the target's agent touch memory that the sender cannot reach.

use super::copy::Action;
use super::layout::Door;
use crate::contract::{LocalKey, Sge};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

const ASKED: u32 = 1;
const DONE: u32 = 2;
const REFUSED: u32 = 3;

/// One request at a time. Its data goes through the block's bounce buffer.
#[repr(C)]
pub(super) struct Mailbox {
    epoch: AtomicU64,
    stage: AtomicU32,
    action: AtomicU32,
    key: AtomicU32,
    length: AtomicU32,
    address: AtomicU64,
    operands: [AtomicU64; 2],
}

impl Mailbox {
    pub(super) fn ask(&self, door: Door, action: Action, target: Sge) {
        let (code, operands) = match action {
            Action::Deliver => (0, [0, 0]),
            Action::Write => (1, [0, 0]),
            Action::Read => (2, [0, 0]),
            Action::FetchAdd { add } => (3, [add, 0]),
            Action::CompareSwap { expected, new } => (4, [expected, new]),
            Action::Store => (5, [0, 0]),
        };
        self.epoch.store(door.epoch(), Ordering::Relaxed);
        self.action.store(code, Ordering::Relaxed);
        self.key.store(target.key.0, Ordering::Relaxed);
        self.length.store(target.length, Ordering::Relaxed);
        self.address.store(target.address, Ordering::Relaxed);
        for (word, operand) in self.operands.iter().zip(operands) {
            word.store(operand, Ordering::Relaxed);
        }
        self.stage.store(ASKED, Ordering::Release);
    }

    /// The request that waits, if it was made of this door. Nothing in it has been checked.
    pub(super) fn request(&self, door: Door) -> Option<(Action, Sge)> {
        if self.stage.load(Ordering::Acquire) != ASKED
            || self.epoch.load(Ordering::Relaxed) != door.epoch()
        {
            return None;
        }
        let [first, second] = self.operands.each_ref().map(|word| word.load(Ordering::Relaxed));
        let action = match self.action.load(Ordering::Relaxed) {
            0 => Action::Deliver,
            1 => Action::Write,
            2 => Action::Read,
            3 => Action::FetchAdd { add: first },
            4 => Action::CompareSwap { expected: first, new: second },
            5 => Action::Store,
            _ => return None,
        };
        let (address, length) =
            (self.address.load(Ordering::Relaxed), self.length.load(Ordering::Relaxed));
        Some((action, Sge { address, length, key: LocalKey(self.key.load(Ordering::Relaxed)) }))
    }

    pub(super) fn answer(&self, done: bool) {
        self.stage.store(if done { DONE } else { REFUSED }, Ordering::Release);
    }

    /// Whether the request was carried out, once it has been answered.
    pub(super) fn outcome(&self) -> Option<bool> {
        let stage = self.stage.load(Ordering::Acquire);
        (stage != ASKED).then_some(stage == DONE)
    }
}
