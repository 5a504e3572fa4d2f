//! The lock-free protocols between processes. Each type is valid when all zeros.
//!
//! This file uses nothing but `super::sync`, so that `tests/loom.rs` checks this very code.

use super::sync::{AtomicU32, AtomicU64, Fences, Ordering, fence};

/// The words of a message that fit in its cell.
pub(super) const CELL_WORDS: usize = 6;

/// Announces the message that met one receive. The sender writes it and the receiver's poller reads it.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Cell {
    pub(super) payload: [AtomicU64; CELL_WORDS],
    /// The immediate data above the length.
    detail: AtomicU64,
    /// The kind, above one more than the receive's index, so that no earlier lap matches.
    stamp: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Arrival {
    pub(super) length: u32,
    pub(super) imm: u32,
    pub(super) kind: u32,
}

impl Cell {
    /// Releases the payload, wherever it was put, to the poller.
    #[inline(always)]
    pub(super) fn publish(&self, index: u32, arrival: Arrival) {
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        self.detail.store(join(arrival.imm, arrival.length), Ordering::Relaxed);
        self.stamp.store(join(arrival.kind, index.wrapping_add(1)), Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn arrival(&self, index: u32) -> Option<Arrival> {
        let stamp = self.stamp.load(Ordering::Acquire);
        (stamp as u32 == index.wrapping_add(1)).then(|| {
            let detail = self.detail.load(Ordering::Relaxed);
            Arrival {
                length: detail as u32,
                imm: (detail >> 32) as u32,
                kind: (stamp >> 32) as u32,
            }
        })
    }
}

/// How many receives have been posted. It releases their descriptors, and their cells for reuse.
#[derive(Default)]
pub(super) struct Credit(AtomicU64);

impl Credit {
    /// Every receive so far takes `shortest` bytes in its first piece, so the sender of a message
    /// that is no longer need not read a descriptor.
    #[inline(always)]
    pub(super) fn grant(&self, posted: u32, shortest: u32) {
        self.0.store(u64::from(shortest) << 32 | u64::from(posted), Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn read(&self) -> (u32, u32) {
        let word = self.0.load(Ordering::Acquire);
        (word as u32, (word >> 32) as u32)
    }
}

/// One worker's sign that it is using what a door guards. The count is odd while it is.
///
/// The worker marks itself busy and then reads the door. The closer changes the door and then reads
/// the mark. With a fence between the two steps on each side, at least one sees the other.
#[derive(Default)]
pub(super) struct Mark(AtomicU32);

/// Clears the mark when dropped.
pub(super) struct Busy<'a> {
    mark: &'a Mark,
    idle: u32,
}

impl Mark {
    /// Read the door after this.
    #[inline(always)]
    pub(super) fn enter(&self, fences: Fences) -> Busy<'_> {
        let busy = self.0.load(Ordering::Relaxed) | 1;
        // Release, so that a closer that sees only this later visit still sees the last one's work.
        self.0.store(busy, Ordering::Release);
        fences.light();
        Busy { mark: self, idle: busy.wrapping_add(1) }
    }

    /// A test for whether the worker has left whatever it was doing. Call it after changing the
    /// door and a heavy fence; any later visit finds the door changed.
    pub(super) fn departure(&self) -> impl Fn() -> bool + '_ {
        let seen = self.0.load(Ordering::Acquire);
        move || seen & 1 == 0 || self.0.load(Ordering::Acquire) != seen
    }

    /// Tells one visit from the next.
    pub(super) fn visit(&self) -> u32 {
        self.0.load(Ordering::Relaxed) | 1
    }

    /// Forgets a worker that has died or been shut out.
    pub(super) fn clear(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

impl Drop for Busy<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mark.0.store(self.idle, Ordering::Release);
    }
}

/// Like a [`Mark`] in two plain stores, for a closer that can wait until it sees the worker outside.
#[derive(Default)]
pub(super) struct Presence(AtomicU32);

/// Ends the presence when dropped.
pub(super) struct Present<'a>(&'a Presence);

impl Presence {
    /// Read the door after this.
    #[inline(always)]
    pub(super) fn enter(&self, fences: Fences) -> Present<'_> {
        self.0.store(1, Ordering::Relaxed);
        fences.light();
        Present(self)
    }

    /// Ask it after changing the door and a heavy fence.
    pub(super) fn is_outside(&self) -> bool {
        self.0.load(Ordering::Acquire) == 0
    }
}

impl Drop for Present<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.store(0, Ordering::Release);
    }
}

/// Whether the poller looks at a queue on every poll, so that its producer need not tell it.
#[derive(Default)]
pub(super) struct Watch(AtomicU32);

impl Watch {
    /// The producer asks this after it has published, and raises the queue's flag if not.
    #[inline(always)]
    pub(super) fn is_watched(&self, fences: Fences) -> bool {
        fences.light();
        self.0.load(Ordering::Relaxed) != 0
    }

    pub(super) fn start(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    /// Follow this with a heavy fence and one more look at the queue.
    pub(super) fn stop(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

const SOLICITED: u32 = 1;
const ANY: u32 = 2;
/// The maker of the last event has not woken the sleeper yet, and may have been stopped.
const OWED: u32 = 4;
const ONE_EVENT: u32 = 8;

/// A completion queue's flags, one for each work queue that has something for it, and its alarm.
#[repr(C)]
pub(super) struct Board<const WORDS: usize> {
    /// Bit `n` covers every word whose index is `n` modulo 64.
    pub(super) summary: AtomicU64,
    /// What it is armed for in the low bits, and the count of events not yet taken above them.
    pub(super) alarm: AtomicU32,
    pub(super) words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Board<WORDS> {
    pub(super) fn raise(&self, member: u32) {
        let word = member as usize / 64 % WORDS;
        self.words[word].fetch_or(1 << (member % 64), Ordering::Release);
        self.summary.fetch_or(1 << (word % 64), Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn is_raised(&self) -> bool {
        self.summary.load(Ordering::Relaxed) != 0
    }

    /// Lowers every flag, and visits its member. No member is numbered `members` or higher.
    pub(super) fn lower_all(&self, members: usize, mut visit: impl FnMut(usize)) {
        for group in ones(self.summary.swap(0, Ordering::Acquire)) {
            for word in (group..members.div_ceil(64).min(WORDS)).step_by(64) {
                ones(self.words[word].swap(0, Ordering::Acquire))
                    .for_each(|bit| visit(word * 64 + bit));
            }
        }
    }

    /// The poller looks at the flags after this. With the fence in [`Self::trip`], either it sees
    /// a producer's flag, or that producer sees the alarm.
    pub(super) fn arm(&self, solicited_only: bool) {
        self.alarm.fetch_or(if solicited_only { SOLICITED } else { ANY }, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub(super) fn is_armed(&self) -> bool {
        self.alarm.load(Ordering::Relaxed) & (SOLICITED | ANY) != 0
    }

    /// After raising a flag: turns the armed alarm into an event, and says whether it did.
    pub(super) fn trip(&self, solicited: bool) -> bool {
        fence(Ordering::SeqCst);
        let wanted = if solicited { SOLICITED | ANY } else { ANY };
        let tripped = |alarm: u32| {
            (alarm & wanted != 0)
                .then(|| (alarm & !(SOLICITED | ANY) | OWED).wrapping_add(ONE_EVENT))
        };
        self.alarm.fetch_update(Ordering::Release, Ordering::Relaxed, tripped).is_ok()
    }

    /// Wakes the sleeper for the caller's own event, or for one whose maker has not done so yet.
    pub(super) fn wake(&self, tripped: bool, wake: impl FnOnce()) {
        if tripped || self.alarm.load(Ordering::Acquire) & OWED != 0 {
            wake();
            self.alarm.fetch_and(!OWED, Ordering::Relaxed);
        }
    }

    pub(super) fn take_event(&self) -> bool {
        self.alarm
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, |alarm| {
                alarm.checked_sub(ONE_EVENT)
            })
            .is_ok()
    }
}

/// The positions of the set bits.
fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        position
    })
}
