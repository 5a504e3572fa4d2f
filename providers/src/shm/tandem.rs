//! Copying a long message on two cores: the sender's, and that of a poller that waits for it.
//! [`offer`](super::offer) says who copies what.
#![allow(unsafe_code)]

use super::copy::{Action, at, copy};
use super::layout::{CHUNK_BYTES, FOREIGN};
use super::link::Paging;
use super::lock;
use super::offer::Source;
use super::peer::{Peer, Stop};
use super::qp::Qp;
use crate::contract::{QpType, Sge};
use crate::soft::{KeyTable, Rights, Stretch};
use std::hint;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// The shortest message that is offered.
pub(super) const LONG: u32 = 2 * CHUNK_BYTES;
/// How long the sender waits for the poller's last chunk.
const GRACE: Duration = Duration::from_micros(100);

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
        let source = Source { address: source.address, length: source.length, key: source.key.0 };
        let chunks = source.length.div_ceil(CHUNK_BYTES) as u16;
        if !is_reused || !self.block.offer.open(self.next, source, chunks) {
            return deliver(self, (0, source.length));
        }
        let mut outcome = Ok(());
        while outcome.is_ok()
            && let Some((first, count)) = self.block.offer.take_front()
        {
            outcome = deliver(self, extent(first, count, source.length));
        }

        let mut since = None;
        let is_patient = || {
            hint::spin_loop();
            since.get_or_insert_with(Instant::now).elapsed() < GRACE
        };
        let is_whole = self.block.offer.withdraw(is_patient, |chunk| {
            let (offset, length) = extent(chunk, 1, source.length);
            // SAFETY: the chunk lies in the source and fits the spare, which is ours during this call.
            unsafe {
                copy(at(source.address + u64::from(offset)), self.block.spare(), length as usize)
            };
        });
        // A transfer goes on from where the last one ended.
        outcome.and_then(|()| match is_whole {
            true => Ok(()),
            false => deliver(self, (self.moved, source.length - self.moved)),
        })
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
        // An unreliable sender may give a message up, and put its next in the same receive.
        let Some(source) = offer.source_for(index).filter(|_| self.qp_type == QpType::RC) else {
            return;
        };
        // Deregistration waits for a sender that lives, and then for this poll.
        let Some(link) = lock(&self.link).clone().filter(|link| !link.is_gone()) else { return };
        let grant = link.device.keys.entry(source.key).lend_source(source.key);
        let Some(grant) = grant.filter(|grant| {
            source.length <= room && grant.allows(Rights::LOCAL_READ, source.address, source.length)
        }) else {
            return;
        };
        let map = || link.window(KeyTable::slot(source.key), &grant, Paging::OnUse).ok();
        let window = (grant.place != FOREIGN).then(map).flatten();
        if window.is_none() && (link.is_local || link.copy_forbidden.load(Ordering::Relaxed)) {
            return;
        }
        let Some(chunk) = offer.take_back(index) else { return };

        let (offset, length) = extent(chunk, 1, source.length);
        let (from, to) = (source.address + u64::from(offset), at(sink + u64::from(offset)));
        // SAFETY: the chunk lies in the receive and in the grant, all of which the window maps. The
        // spare holds a chunk, and is ours while we mend.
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
            offer.finish(is_copied, || copy(self.block.spare(), to, length as usize));
        }
    }
}
