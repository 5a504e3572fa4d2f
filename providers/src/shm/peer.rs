//! The far end of a connection, as its one sender sees it.
#![allow(unsafe_code)]

use super::arena;
use super::channel::Bell;
use super::claims::Claimant;
use super::copy::{Action, at};
use super::fences::Fences;
use super::foreign::Errand;
use super::layout::{Door, FOREIGN, QpBlock, Shape, invitation};
use super::link::{Link, Paging};
use super::message::Description;
use super::pool_block::PoolBlock;
use super::protocol::{Busy, Mark};
use super::spool::Spooler;
use crate::contract::{LocalKey, Sge};
use crate::process::Process;
use crate::soft::{Faults, Grant, KeyTable, Obstacle, Recent, Stretch, Violation, Visitor};
use memmap2::MmapRaw;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{hint, io};

/// Keys whose registrations are remembered. Others cost a lock.
const ROUTES: usize = 8;

/// Why a request did not finish. It can be run again, and goes on from where it stopped.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stop {
    Blocked(Obstacle),
    /// The peer's agent is working on it.
    Delegated,
    Broke(Violation),
    /// The quick way does not serve, and has changed nothing.
    Detour,
}

pub(super) const SILENCE: Stop = Stop::Blocked(Obstacle::Silence);

/// Goes before each step that a request takes only now and then.
///
/// Each request is first tried with `QUICK` set, in a copy of the code that has none of those steps
/// and so keeps everything in registers.
#[inline(always)]
pub(super) fn slowly<const QUICK: bool>() -> Result<(), Stop> {
    hint::cold_path();
    if QUICK { Err(Stop::Detour) } else { Ok(()) }
}

/// The way to one of the peer's registrations.
#[derive(Default)]
struct Route {
    recent: Recent,
    /// What turns the peer's addresses into ours, unless the memory is foreign.
    shift: Option<u64>,
    /// What turns them into those of its own process.
    bias: u64,
    _window: Option<Arc<MmapRaw>>,
}

pub(super) struct Peer {
    pub(super) block: QpBlock,
    /// The door as last seen open, or `NEVER`.
    pub(super) door: Door,
    /// The same, or `NEVER` if this sender needs real fences.
    quick_door: Door,
    mark: *const Mark,
    fences: Fences,
    /// The index of the next receive.
    pub(super) next: u32,
    pub(super) posted: u32,
    /// A message up to this length fits any receive that is known to be posted, from its cell.
    pub(super) shortest: u32,
    pub(super) starved: bool,
    /// Where its receives come from, if they are not the connection's own.
    pub(super) pool: Option<Arc<PoolBlock>>,
    pub(super) claimant: Claimant,
    /// The slot of the pool that the next message goes to.
    pub(super) claimed: Option<u32>,
    /// The bytes of the present request that have been moved.
    pub(super) moved: u32,
    pub(super) errand: Errand,
    /// What it moves, which may be less than the stretch that takes its answer.
    pub(super) errand_bytes: u32,
    pub(super) spooler: Spooler,
    /// The key of the last long message.
    pub(super) long_source: LocalKey,
    pub(super) link: Arc<Link>,
    pub(super) bell: Arc<Bell>,
    pub(super) member: u32,
    pub(super) visitor: Visitor,
    /// Our own queue pair number and first PSN, and then the epoch that accepted them.
    pub(super) introduction: (u32, u32),
    epoch: Option<u64>,
    pub(super) faults: Option<Faults>,
    block_offset: u64,
    owner: Process,
    route: Route,
    other_routes: [Route; ROUTES],
}

// SAFETY: `mark` points into `block`, at an atomic.
unsafe impl Send for Peer {}

impl Peer {
    pub(super) fn new(
        link: Arc<Link>,
        description: &Description,
        channel: Option<OwnedFd>,
        fences: Fences,
    ) -> io::Result<Self> {
        let Description { qp_number, domain, recv_domain, caller, .. } = *description;
        let pool = Shape { slots: description.pool_slots, pieces: description.pool_pieces };
        let pool =
            (pool.slots > 0).then(|| link.pool(description.pool_offset, pool)).transpose()?;
        let shape = Shape { slots: description.slots, pieces: description.pieces }.checked();
        let shape = shape.ok_or(io::ErrorKind::InvalidData)?;
        let window =
            arena::map_window(&link.arena, description.block_offset, shape.bytes(), false)?;
        let block = QpBlock::new(window.into(), shape).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self {
            mark: block.mark(0),
            block,
            door: Door::NEVER,
            quick_door: Door::NEVER,
            fences: Fences { asymmetric: fences.asymmetric && description.asymmetric_fences != 0 },
            next: 0,
            posted: 0,
            shortest: 0,
            starved: false,
            pool,
            claimant: Claimant { qp_number, caller },
            claimed: None,
            moved: 0,
            errand: Errand::None,
            errand_bytes: 0,
            spooler: Spooler::default(),
            long_source: LocalKey::default(),
            bell: link.bell(description.board_offset, channel)?,
            link,
            member: description.member,
            visitor: Visitor { qp_number, domain, recv_domain },
            introduction: (0, 0),
            epoch: None,
            faults: None,
            block_offset: description.block_offset,
            owner: Process::current(),
            route: Route::default(),
            other_routes: Default::default(),
        })
    }

    /// Marks this sender busy, if the peer takes requests. Its memory and its receives are ours to
    /// use until the mark is dropped, which must be before this peer is.
    #[inline(always)]
    pub(super) fn enter<const QUICK: bool>(&mut self) -> Result<Busy<'static>, Stop> {
        loop {
            let door = if QUICK { self.quick_door } else { self.door };
            // Looking first keeps a sender from before a reset away from the marks.
            let header = &*self.block;
            if header.door() == door {
                // SAFETY: `mark` points into the block, which outlives the guard.
                let busy = unsafe { &*self.mark }.enter(self.fences::<QUICK>());
                if header.door() == door {
                    let answers = self.link.is_fresh() || !QUICK && self.link.renew();
                    return if answers { Ok(busy) } else { Err(SILENCE) };
                }
            }
            slowly::<QUICK>()?;
            self.look_again()?;
        }
    }

    #[inline(always)]
    pub(super) fn fences<const QUICK: bool>(&self) -> Fences {
        if QUICK { Fences::ASYMMETRIC } else { self.fences }
    }

    #[cold]
    fn look_again(&mut self) -> Result<(), Stop> {
        let door = self.block.door();
        (self.door, self.quick_door) = (Door::NEVER, Door::NEVER);
        if !door.is_open() {
            return Err(SILENCE);
        }
        if self.errand == Errand::Abandoned {
            self.await_errand().map_err(|_| SILENCE)?;
            self.errand = Errand::None;
        }
        if self.epoch.is_none() {
            let (sender, psn) = self.introduction;
            let invited = invitation(door.epoch(), sender, psn);
            self.block
                .invitation
                .compare_exchange(invited, 0, Ordering::AcqRel, Ordering::Relaxed)
                .map_err(|_| SILENCE)?;
            self.epoch = Some(door.epoch());
            self.mark = self.block.mark(door.epoch());
            self.next = self.block.first_receive.load(Ordering::Relaxed);
            self.spooler = Spooler::attach(&self.block);
            self.block.offer.end();
        }
        // After a reset it is another connection's.
        if self.epoch != Some(door.epoch()) {
            return Err(SILENCE);
        }
        (self.door, self.posted) = (door, self.next);
        self.quick_door = if self.fences.asymmetric { door } else { Door::NEVER };
        Ok(())
    }

    /// Forgets the request that was under way.
    pub(super) fn abandon(&mut self) {
        self.moved = 0;
        if self.errand != Errand::None {
            self.errand = Errand::Abandoned;
            (self.door, self.quick_door) = (Door::NEVER, Door::NEVER);
        }
    }

    /// Whether the queue pair no longer exists.
    pub(super) fn is_gone(&self) -> bool {
        self.link.is_gone() || !self.block.door().has(Door::PRESENT)
    }

    /// What a key gives now. It becomes the key that [`Self::owners_address`] speaks of.
    #[inline(always)]
    pub(super) fn grant<const QUICK: bool>(&mut self, key: u32) -> Result<&Grant, Stop> {
        if !self.route.recent.is_for(&self.link.device.keys, key) {
            slowly::<QUICK>()?;
            self.find_route(key);
        }
        Ok(&self.route.recent.grant)
    }

    /// Where an address under the last key lies in the peer's own process.
    pub(super) fn owners_address(&self, address: u64) -> u64 {
        address.wrapping_add(self.route.bias)
    }

    /// Checks an access to the peer's memory, and returns the shift to our addresses if there is one.
    #[inline(always)]
    pub(super) fn admit<const QUICK: bool>(
        &mut self,
        action: Action,
        target: Sge,
    ) -> Result<Option<u64>, Stop> {
        if self.grant::<QUICK>(target.key.0)?.allows(action.needs(), target.address, target.length)
        {
            return Ok(self.route.shift);
        }
        hint::cold_path();
        Err(Stop::Broke(action.violation()))
    }

    /// Makes the key's route the present one, and sets that one aside.
    #[inline(never)]
    fn find_route(&mut self, key: u32) {
        let found = std::mem::take(&mut self.other_routes[KeyTable::slot(key) % ROUTES]);
        let last = std::mem::replace(&mut self.route, found);
        let place = KeyTable::slot(last.recent.key) % ROUTES;
        self.other_routes[place] = last;
        if self.route.recent.is_for(&self.link.device.keys, key) {
            return;
        }
        let entry = self.link.device.keys.entry(key);
        let (grant, bias) = entry.lend(key, self.visitor).unwrap_or_default();
        let mappable = !self.link.is_local && grant.place != FOREIGN && grant.length > 0;
        // Memory that cannot be mapped after all is reached as foreign memory is.
        let map = || self.link.window(KeyTable::slot(key), &grant, Paging::Ahead).ok();
        let window = mappable.then(map).flatten();
        let mapped = window
            .as_ref()
            .map(|window| (window.as_ptr().expose_provenance() as u64).wrapping_sub(grant.start));
        self.route = Route {
            recent: Recent { key, grant },
            shift: mapped.or(self.link.is_local.then_some(bias)),
            bias,
            _window: window,
        };
    }

    /// Carries out one stretch of a request, unless an earlier run did.
    ///
    /// # Safety
    ///
    /// The mark is set, and the stretch's local memory is the device's. An atomic is 8 aligned bytes.
    #[inline(always)]
    pub(super) unsafe fn transfer<const QUICK: bool>(
        &mut self,
        action: Action,
        stretch: Stretch,
    ) -> Result<(), Stop> {
        let Stretch { offset, local, far } = stretch;
        if far.length == 0 || !QUICK && self.moved >= offset + far.length {
            return Ok(());
        }
        match self.admit::<QUICK>(action, far)? {
            // SAFETY: the range lies in a registration, which cannot end while the mark is set.
            Some(shift) => unsafe {
                action.perform(at(local), at(far.address.wrapping_add(shift)), far.length as usize)
            },
            None => {
                slowly::<QUICK>()?;
                // SAFETY: the caller's contract is passed on, and the range was admitted.
                unsafe { self.transfer_foreign(action, stretch) }?;
            }
        }
        if !QUICK {
            self.moved = offset + far.length;
        }
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Looking at a block that its owner has discarded brings pages back, and only we know.
        if self.owner.is_current() && self.block.door() == Door(0) {
            arena::discard(&self.link.arena, self.block_offset, self.block.shape.bytes());
        }
    }
}
