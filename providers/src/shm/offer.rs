//! How a sender and a poller share out the chunks of one message. It is valid when all zeros.
//!
//! The sender takes chunks from the front, and the poller from the back. The sender never depends on
//! the poller. If that is slow over a chunk, the sender leaves a spare copy of the chunk and goes on.
//! The poller, whose own copy may then be of changed bytes, mends it from the spare.
//!
//! This file uses nothing but `super::sync`, so that `tests/loom` checks this very code.

use super::sync::{AtomicU32, AtomicU64, Ordering};

/// The poller is copying the chunk at `back`.
const TAKEN: u8 = 1;
/// The poller could not copy that chunk, and takes no more.
const FAILED: u8 = 2;
/// The sender has gone on. The spare and the offer are the poller's until it ends the offer.
const LEFT: u8 = 4;

/// An offer's one changing word. All zeros is no offer.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// The chunks from `front` up to `back` are nobody's yet.
    front: u16,
    back: u16,
    flags: u8,
    /// The low 24 bits of the receive's index. A sender is never that far ahead of the poller.
    receive: u32,
}

impl Progress {
    fn of(word: u64) -> Self {
        let (front, back) = (word as u16, (word >> 16) as u16);
        Self { front, back, flags: (word >> 32) as u8, receive: (word >> 40) as u32 }
    }

    fn word(self) -> u64 {
        let Self { front, back, flags, receive } = self;
        u64::from(front) | u64::from(back) << 16 | u64::from(flags) << 32 | u64::from(receive) << 40
    }

    fn is_open_to(self, receive: u32) -> bool {
        self.flags == 0 && self.front < self.back && self.receive == receive & 0xff_ffff
    }
}

/// Where a message lies in its sender's memory.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub(super) address: u64,
    pub(super) length: u32,
    pub(super) key: u32,
}

/// A message that a poller may help with. The source changes only while there is no offer.
#[derive(Default)]
#[repr(C)]
pub(super) struct Offer {
    progress: AtomicU64,
    address: AtomicU64,
    length: AtomicU32,
    key: AtomicU32,
}

impl Offer {
    #[inline(always)]
    pub(super) fn stands(&self) -> bool {
        self.progress.load(Ordering::Acquire) != 0
    }

    /// Also for a new connection, whose last sender may have died over an offer.
    pub(super) fn end(&self) {
        self.progress.store(0, Ordering::Release);
    }

    /// Offers the message for a receive, unless the poller is still busy with an earlier one.
    pub(super) fn open(&self, receive: u32, source: Source, chunks: u16) -> bool {
        if self.stands() {
            return false;
        }
        self.address.store(source.address, Ordering::Relaxed);
        self.length.store(source.length, Ordering::Relaxed);
        self.key.store(source.key, Ordering::Relaxed);
        let first = Progress { front: 0, back: chunks, flags: 0, receive };
        self.progress.store(first.word(), Ordering::Release);
        true
    }

    /// The sender takes half of what is left: the first chunk, and how many.
    pub(super) fn take_front(&self) -> Option<(u16, u16)> {
        let half = |left: Progress| left.back.saturating_sub(left.front).div_ceil(2);
        let take =
            |left| (half(left) > 0).then(|| Progress { front: left.front + half(left), ..left });
        self.update(take).ok().map(|left| (left.front, half(left)))
    }

    /// After this the source may change. It says whether the poller places all that it has taken.
    pub(super) fn withdraw(
        &self,
        mut is_patient: impl FnMut() -> bool,
        mut fill_spare: impl FnMut(u16),
    ) -> bool {
        loop {
            let busy = match self.update(|now| (now.flags & TAKEN == 0).then(Progress::default)) {
                Ok(last) => return last.flags & FAILED == 0,
                Err(busy) => busy,
            };
            if is_patient() {
                continue;
            }
            fill_spare(busy.back);
            let leave = |now: Progress| {
                (now.word() == busy.word()).then_some(Progress { flags: TAKEN | LEFT, ..now })
            };
            if self.update(leave).is_ok() {
                return true;
            }
        }
    }

    /// The source of the message for a receive, if any of it is left to take. It may be a later
    /// message's already, but then [`Self::take_back`] fails.
    pub(super) fn source_for(&self, receive: u32) -> Option<Source> {
        Progress::of(self.progress.load(Ordering::Acquire)).is_open_to(receive).then(|| Source {
            address: self.address.load(Ordering::Relaxed),
            length: self.length.load(Ordering::Relaxed),
            key: self.key.load(Ordering::Relaxed),
        })
    }

    /// The poller takes the last chunk. It must [finish](Self::finish) before it looks for the message.
    pub(super) fn take_back(&self, receive: u32) -> Option<u16> {
        let take = |now: Progress| {
            now.is_open_to(receive).then(|| Progress { back: now.back - 1, flags: TAKEN, ..now })
        };
        self.update(take).ok().map(|before| before.back - 1)
    }

    /// Ends the poller's turn. `mend` copies the chunk again, from the spare.
    pub(super) fn finish(&self, is_copied: bool, mend: impl FnOnce()) {
        let flags = if is_copied { 0 } else { FAILED };
        if self.update(|now| (now.flags & LEFT == 0).then_some(Progress { flags, ..now })).is_err()
        {
            mend();
            self.end();
        }
    }

    /// Gives what it was before, whether or not `change` declines.
    fn update(
        &self,
        mut change: impl FnMut(Progress) -> Option<Progress>,
    ) -> Result<Progress, Progress> {
        let change = |word| change(Progress::of(word)).map(Progress::word);
        let before = self.progress.fetch_update(Ordering::AcqRel, Ordering::Acquire, change);
        before.map(Progress::of).map_err(Progress::of)
    }
}
