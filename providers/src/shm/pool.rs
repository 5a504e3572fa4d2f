//! The owner's side of a pool: receives that more than one sender may take. A shared receive
//! queue is one, and so is the receive queue of a UD queue pair.

use super::claims::{Claimant, Claims, Holder, Tray};
use super::layout::Shape;
use super::pool_block::PoolBlock;
use super::{arena, lock};
use crate::contract::Sge;
use crate::heap::make_room;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};

/// The owner itself, when it takes back what is on offer.
const OWNER: Claimant = Claimant { qp_number: 0, caller: 0 };

pub(super) struct Pool {
    pub(super) block: PoolBlock,
    pub(super) offset: u64,
    /// The protection domain of its receives.
    pub(super) domain: u32,
    /// Names a shared receive queue in events. A queue pair's own pool has none.
    pub(super) token: Option<u64>,
    records: Mutex<Records>,
}

/// What is known of the slots and the receives. It is private, so no peer can change an id or an address.
struct Records {
    /// For each slot that has ever been used, the next one in its [`Inbox`].
    links: Vec<Option<u32>>,
    ids: Vec<u64>,
    /// The same number for each id.
    pieces: Vec<Sge>,
    /// In a shared queue each slot has the receive of its own number. A queue pair's own receives
    /// must complete in order, and its senders use only parcels. So there the receives are a ring,
    /// of which this is the start, and any slot stands for the oldest.
    oldest: Option<usize>,
    /// The last one freed is used first, so that a shallow queue touches little of the block.
    free: Vec<u32>,
    depth: u32,
    /// Receives that come back unused are dropped, and not offered again.
    is_withdrawn: bool,
}

/// The first and the last of the slots that wait for one queue pair's poller.
#[derive(Default)]
pub(super) struct Inbox(Option<(u32, u32)>);

/// A pool, locked.
pub(super) struct Book<'a> {
    block: &'a PoolBlock,
    records: MutexGuard<'a, Records>,
}

impl Pool {
    /// Its depth can be changed to anything up to `shape.slots`.
    pub(super) fn new(
        shape: Shape,
        depth: u32,
        domain: u32,
        token: Option<u64>,
    ) -> io::Result<Self> {
        let part = arena::allocate(PoolBlock::bytes(shape))?;
        let block = PoolBlock::new(part.mapping, shape).ok_or(io::ErrorKind::InvalidInput)?;
        // Any traffic goes round the whole row, which would otherwise fault in page by page.
        for position in (0..shape.slots.into()).step_by(1024) {
            block.row(position).store(0, Ordering::Relaxed);
        }
        let ((links, ids, pieces, free), oldest) =
            (Default::default(), token.is_none().then_some(0));
        let records =
            Mutex::new(Records { links, ids, pieces, oldest, free, depth: 0, is_withdrawn: false });
        let pool = Self { block, offset: part.offset, domain, token, records };
        pool.book().set_depth(depth)?;
        Ok(pool)
    }

    pub(super) fn book(&self) -> Book<'_> {
        Book { block: &self.block, records: lock(&self.records) }
    }
}

impl Book<'_> {
    /// The receives that have been written and not yet retired.
    pub(super) fn outstanding(&self) -> u32 {
        (self.records.links.len() - self.records.free.len()) as u32
    }

    pub(super) fn has_room(&self) -> bool {
        self.outstanding() < self.records.depth
    }

    /// Sizes the records too, so that posting never allocates.
    pub(super) fn set_depth(&mut self, depth: u32) -> io::Result<()> {
        let records = &mut *self.records;
        let count = records.ids.len().max(depth as usize);
        let pieces = count * self.block.shape.pieces as usize;
        make_room(&mut records.ids, count)?;
        make_room(&mut records.pieces, pieces)?;
        make_room(&mut records.links, count)?;
        make_room(&mut records.free, count)?;
        records.ids.resize(count, 0);
        records.pieces.resize(pieces, Sge::default());
        records.depth = depth;
        Ok(())
    }

    /// Puts a receive in a free slot, of which there must be one.
    pub(super) fn write(&mut self, id: u64, pieces: impl Iterator<Item = Sge>) -> u32 {
        let ahead = self.outstanding() as usize;
        let (records, width) = (&mut *self.records, self.block.shape.pieces as usize);
        let slot = records.free.pop().unwrap_or_else(|| {
            records.links.push(None);
            records.links.len() as u32 - 1
        });
        let receive =
            records.oldest.map_or(slot as usize, |oldest| (oldest + ahead) % records.ids.len());
        records.ids[receive] = id;
        let mut pieces = pieces.filter(|piece| piece.length > 0).fuse();
        let kept = &mut records.pieces[receive * width..][..width];
        for (kept, shared) in kept.iter_mut().zip(self.block.descriptor(slot)) {
            *kept = pieces.next().unwrap_or_default();
            shared.set(*kept);
        }
        slot
    }

    pub(super) fn offer(&mut self, slot: u32) {
        if self.records.is_withdrawn {
            self.records.free.push(slot);
        } else {
            self.block.offer(slot);
        }
    }

    /// Frees a slot whose message is being taken, and gives the id and the pieces of its receive.
    /// The last pieces may be empty.
    pub(super) fn retire(&mut self, slot: u32) -> (u64, &[Sge]) {
        let (records, width) = (&mut *self.records, self.block.shape.pieces as usize);
        let receive = records.oldest.unwrap_or(slot as usize);
        records.oldest = records.oldest.map(|oldest| (oldest + 1) % records.ids.len());
        records.free.push(slot);
        (records.ids[receive], &records.pieces[receive * width..][..width])
    }

    /// Moves what senders have handed in to the end of the inbox, in the order that they did.
    pub(super) fn collect(&mut self, tray: &Tray, inbox: &mut Inbox) {
        let (links, mut chain) = (&mut self.records.links, None);
        self.block.collect(tray, |slot| {
            if let Some(link) = links.get_mut(slot as usize) {
                *link = chain.map(|(first, _)| first);
                chain = Some((slot, chain.map_or(slot, |(_, last)| last)));
            }
        });
        inbox.0 = match (inbox.0, chain) {
            (Some((first, joint)), Some((next, last))) => {
                links[joint as usize] = Some(next);
                Some((first, last))
            }
            (earlier, later) => earlier.or(later),
        };
    }

    pub(super) fn pop(&mut self, inbox: &mut Inbox) -> Option<u32> {
        let (first, last) = inbox.0?;
        inbox.0 = self.records.links[first as usize].map(|next| (next, last));
        Some(first)
    }

    /// Takes back the first receive that is on offer.
    pub(super) fn recall(&mut self) -> Option<u32> {
        let (slot, _) = self.block.claim(OWNER)?;
        self.block.tag(slot).repossess();
        Some(slot).filter(|slot| (*slot as usize) < self.records.links.len())
    }

    /// Drops every receive that is on offer, now or later, or stops doing so.
    pub(super) fn set_withdrawn(&mut self, is_withdrawn: bool) {
        self.records.is_withdrawn = is_withdrawn;
        while is_withdrawn && let Some(slot) = self.recall() {
            self.records.free.push(slot);
        }
    }

    /// Offers again the receives that were given back, and those of the claimants that `is_gone`
    /// picks, whose trays have been collected since. It returns whether `is_awaited` picks any other.
    pub(super) fn reclaim(
        &mut self,
        is_gone: impl Fn(Claimant) -> bool,
        is_awaited: impl Fn(Claimant) -> bool,
    ) -> bool {
        let mut awaits = false;
        for slot in 0..self.records.links.len() as u32 {
            match self.block.tag(slot).holder() {
                None => {}
                Some(Holder::Claimant(claimant)) if !is_gone(claimant) => {
                    awaits |= is_awaited(claimant)
                }
                Some(_) => {
                    self.block.tag(slot).repossess();
                    self.offer(slot);
                }
            }
        }
        awaits
    }
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}
