//! Copying a long message on two cores. The sender takes chunks from its front, and a poller that
//! waits for it takes them from its back.
//!
//! The sender never depends on the poller. If that is slow over a chunk, the sender leaves a spare
//! copy of the chunk and completes. The poller, whose own copy may then be of changed bytes, mends it
//! from the spare before it can see the message.
#![allow(unsafe_code)]

use super::copy::{Action, at, copy};
use super::layout::{CHUNK_BYTES, FOREIGN};
use super::lock;
use super::peer::{Peer, Stop};
use super::qp::Qp;
use crate::contract::{LocalKey, QpType, Sge};
use crate::soft::{KeyTable, Rights, Stretch};
use std::hint;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// The shortest message that is offered.
pub(super) const LONG: u32 = 2 * CHUNK_BYTES;
/// How long the sender waits for the poller's last chunk.
const GRACE: Duration = Duration::from_micros(100);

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
}

/// A message that a poller may help with. The source changes only while there is no offer.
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

/// The offset and the length of some chunks of a message.
fn extent(first: u16, count: u16, length: u32) -> (u32, u32) {
    let offset = (u32::from(first) * CHUNK_BYTES).min(length);
    (offset, (u32::from(count) * CHUNK_BYTES).min(length - offset))
}

impl Peer {
    /// Delivers a [`LONG`] message to the next receive, with whatever help its poller gives.
    ///
    /// # Safety
    ///
    /// As for [`Peer::transfer`]. Nothing of the message has moved yet, and `far` has been admitted.
    #[inline(never)]
    pub(super) unsafe fn deliver_in_tandem(&mut self, source: Sge, far: Sge) -> Result<(), Stop> {
        let deliver = |peer: &mut Self, (offset, length): (u32, u32)| {
            let far = Sge { address: far.address + u64::from(offset), length, ..far };
            let stretch = Stretch { offset, local: source.address + u64::from(offset), far };
            // SAFETY: the caller vouches for the whole, of which this is a part.
            unsafe { peer.transfer::<false>(Action::Deliver, stretch) }
        };
        // The poller has to map the source, which pays only for memory that is used again.
        let is_reused = std::mem::replace(&mut self.long_source, source.key) == source.key;
        let (offer, chunks) = (&self.block.offer, source.length.div_ceil(CHUNK_BYTES) as u16);
        if !is_reused || offer.stands() {
            return deliver(self, (0, source.length));
        }
        offer.address.store(source.address, Ordering::Relaxed);
        offer.length.store(source.length, Ordering::Relaxed);
        offer.key.store(source.key.0, Ordering::Relaxed);
        let first = Progress { front: 0, back: chunks, flags: 0, receive: self.next };
        offer.progress.store(first.word(), Ordering::Release);

        let half = |left: Progress| left.back.saturating_sub(left.front).div_ceil(2);
        let take =
            |left| (half(left) > 0).then(|| Progress { front: left.front + half(left), ..left });
        let mut outcome = Ok(());
        while outcome.is_ok()
            && let Ok(left) = self.block.offer.update(take)
        {
            outcome = deliver(self, extent(left.front, half(left), source.length));
        }
        // SAFETY: the source is the device's.
        let is_whole = unsafe { self.withdraw_offer(source) };
        // A transfer goes on from where the last one ended.
        outcome.and_then(|()| match is_whole {
            true => Ok(()),
            false => deliver(self, (self.moved, source.length - self.moved)),
        })
    }

    /// After this the source may change. It says whether the poller places all that it has taken.
    unsafe fn withdraw_offer(&self, source: Sge) -> bool {
        let (offer, mut since) = (&self.block.offer, None);
        loop {
            let busy = match offer.update(|now| (now.flags & TAKEN == 0).then(Progress::default)) {
                Ok(last) => return last.flags & FAILED == 0,
                Err(busy) => busy,
            };
            if since.get_or_insert_with(Instant::now).elapsed() < GRACE {
                hint::spin_loop();
                continue;
            }
            let (offset, length) = extent(busy.back, 1, source.length);
            // SAFETY: the chunk lies in the source and fits the spare, which is ours until LEFT is set.
            unsafe {
                copy(at(source.address + u64::from(offset)), self.block.spare(), length as usize)
            };
            let leave = |now: Progress| {
                (now.word() == busy.word()).then_some(Progress { flags: TAKEN | LEFT, ..now })
            };
            if offer.update(leave).is_ok() {
                return true;
            }
        }
    }
}

impl Qp {
    /// Copies one chunk of the message that is on offer, if it is for the receive at `index`.
    ///
    /// # Safety
    ///
    /// The caller holds the roster. That receive is outstanding, and `sink` is its first piece.
    #[inline(never)]
    pub(super) unsafe fn help(&self, index: u32, (sink, room): (u64, u32)) {
        let offer = &self.block.offer;
        let is_open = |now: Progress| {
            now.flags == 0 && now.front < now.back && now.receive == index & 0xff_ffff
        };
        // An unreliable sender may give a message up, and put its next in the same receive.
        if self.qp_type != QpType::RC
            || !is_open(Progress::of(offer.progress.load(Ordering::Acquire)))
        {
            return;
        }
        // These may be a later offer's already, but then no chunk of this one is left to take.
        let source = Sge {
            address: offer.address.load(Ordering::Relaxed),
            length: offer.length.load(Ordering::Relaxed),
            key: LocalKey(offer.key.load(Ordering::Relaxed)),
        };
        // Deregistration waits for a sender that lives, and then for this poll.
        let Some(link) = lock(&self.link).clone().filter(|link| !link.is_gone()) else { return };
        let grant = link.device.keys.entry(source.key.0).lend_source(source.key.0);
        let Some(grant) = grant.filter(|grant| {
            source.length <= room && grant.allows(Rights::LOCAL_READ, source.address, source.length)
        }) else {
            return;
        };
        let slot = KeyTable::slot(source.key.0);
        let window = (grant.place != FOREIGN).then(|| link.window(slot, &grant).ok()).flatten();
        if window.is_none() && (link.is_local || link.copy_forbidden.load(Ordering::Relaxed)) {
            return;
        }
        let take = |now| is_open(now).then(|| Progress { back: now.back - 1, flags: TAKEN, ..now });
        let Ok(before) = offer.update(take) else { return };

        let (offset, length) = extent(before.back - 1, 1, source.length);
        let (from, to) = (source.address + u64::from(offset), at(sink + u64::from(offset)));
        // SAFETY: the chunk lies in the receive and in the grant, all of which the window maps. The
        // spare holds a chunk, and LEFT has handed it to us.
        unsafe {
            let is_copied = match &window {
                Some(window) => {
                    copy(window.as_ptr().add((from - grant.start) as usize), to, length as usize);
                    true
                }
                None => link
                    .copy_by_kernel(Action::Read, to, from, length)
                    .is_ok_and(|copied| copied == length),
            };
            let flags = if is_copied { 0 } else { FAILED };
            if offer
                .update(|now| (now.flags & LEFT == 0).then_some(Progress { flags, ..now }))
                .is_err()
            {
                copy(self.block.spare(), to, length as usize);
                offer.end();
            }
        }
    }
}
