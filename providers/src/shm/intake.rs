//! A queue pair whose receives come from a pool: completing them, and getting back those that its
//! senders leave unfinished.
#![allow(unsafe_code)]

use super::copy::{at, copy};
use super::layout::{CELL_BYTES, Door, kind};
use super::lock;
use super::pool::{Book, Inbox, Pool};
use super::pool_block::PARCEL_BYTES;
use super::qp::Qp;
use super::recv::{FLUSHED, completion};
use crate::completions::Outlet;
use crate::contract::{LocalKey, Origin, QpType, Sge, Status, WorkCompletion};
use crate::soft::{HEADER_BYTES, Recent, Rights, stretches};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

pub(super) struct Intake {
    pub(super) pool: Arc<Pool>,
    /// Locked after the pool.
    inbox: Mutex<Inbox>,
}

impl Intake {
    pub(super) fn new(pool: Arc<Pool>) -> Self {
        Self { pool, inbox: Mutex::default() }
    }
}

impl Qp {
    /// Locks the pool, if there is one, and takes in what senders have finished.
    pub(super) fn collect(&self) -> Option<(Book<'_>, MutexGuard<'_, Inbox>)> {
        let intake = self.recv.intake.as_ref()?;
        let (mut book, mut inbox) = (intake.pool.book(), lock(&intake.inbox));
        if !self.block.tray.is_empty() {
            book.collect(&self.block.tray, &mut inbox);
        }
        Some((book, inbox))
    }

    /// Moves completions to `out` while it has room.
    #[inline(never)]
    pub(super) fn pull_pooled(&self, out: &mut impl Outlet) {
        // Before the tray: once it says FLUSH, nothing more is handed in.
        let flush = self.block.door().has(Door::FLUSH) && self.recv.own_pool().is_some();
        let (Some(pool), Some((mut book, mut inbox))) = (self.recv.pool(), self.collect()) else {
            return;
        };
        let mut recent = Recent::default();
        out.fill(|| {
            let arrived = book.pop(&mut inbox);
            let slot = arrived.or_else(|| flush.then(|| book.recall())?)?;
            let (id, pieces) = book.retire(slot);
            Some(match arrived {
                Some(_) => self.land(pool, slot, (id, pieces), &mut recent),
                None => completion(id, FLUSHED, self.number),
            })
        });
    }

    /// Completes a receive, and places its message unless the sender has.
    fn land(
        &self,
        pool: &Pool,
        slot: u32,
        (id, pieces): (u64, &[Sge]),
        recent: &mut Recent,
    ) -> WorkCompletion {
        let shared = pool.block.slot(slot);
        let arrival = shared.cell.arrival(slot).unwrap_or(FLUSHED);
        let mut completion = completion(id, arrival, self.number);
        let (from, most, skipped) = if self.qp_type == QpType::UD {
            let source = shared.source.load(Ordering::Relaxed);
            let has_header = arrival.kind & kind::ROUTED != 0;
            completion.origin = Origin {
                qp_number: source & 0xff_ffff,
                lid: self.host.lid,
                service_level: (source >> 24) as u8,
                has_header,
                ..Origin::default()
            };
            (
                pool.block.parcel(slot).cast_const(),
                PARCEL_BYTES,
                if has_header { 0 } else { HEADER_BYTES },
            )
        } else if arrival.kind & kind::IN_CELL != 0 {
            (shared.cell.payload.as_ptr().cast(), CELL_BYTES, 0)
        } else {
            return completion;
        };
        let message = Sge::new(from, arrival.length.min(most), LocalKey::default());
        let stretches = || stretches([message], pieces.iter().copied());
        let mut is_writable = |piece| {
            recent.covers(self.keys(), Rights::LOCAL_WRITE, piece)
                || recent.look_up(self.keys(), pool.domain, Rights::LOCAL_WRITE, piece)
        };
        if stretches().map(|stretch| stretch.far.length).sum::<u32>() < message.length {
            completion.status = Status::LOCAL_LENGTH;
        } else if !stretches().all(|stretch| is_writable(stretch.far)) {
            completion.status = Status::LOCAL_PROTECTION;
        } else {
            for stretch in stretches() {
                let skip = skipped.saturating_sub(stretch.offset).min(stretch.far.length);
                let [from, to] =
                    [stretch.local, stretch.far.address].map(|start| at(start + u64::from(skip)));
                // SAFETY: the receive has not completed yet, so its pieces are ours to write, and the message
                // lies within its cell or its parcel.
                unsafe { copy(from, to, (stretch.far.length - skip) as usize) };
            }
        }
        completion
    }

    /// Gets back what this queue pair's senders have taken and will not finish, and says whether
    /// that is all. Its door has been shut before a heavy fence, and a connection's sender has left.
    ///
    /// It does nothing if it has been reset since `epoch`, as the claims may then be new ones.
    pub(super) fn settle_claims(&self, epoch: u64) -> bool {
        let Some((mut book, _inbox)) = self.collect() else { return true };
        let is_connected = self.qp_type != QpType::UD;
        self.block.door().epoch() == epoch
            && !book.reclaim(
                |claimant| claimant.qp_number == self.number && is_connected,
                |claimant| claimant.qp_number == self.number,
            )
    }

    /// Offers again what reached this queue pair after it had left its completion queue.
    pub(super) fn disown_arrivals(&self) {
        let Some((mut book, mut inbox)) = self.collect() else { return };
        while let Some(slot) = book.pop(&mut inbox) {
            book.offer(slot);
        }
    }
}
