//! What the objects of one open device share.

use super::address::{Address, BLOCK, BLOCKS};
use super::agent::Agent;
use super::arena::{self, Arena};
use super::callers::Callers;
use super::device::Identity;
use super::fences::Fences;
use super::handle::GroupTable;
use super::layout::{DeviceBlock, Door, Shared};
use super::link::Link;
use super::listener::{Listener, Role};
use super::pool::Pool;
use super::qp::{Qp, SENDER_TIMEOUT};
use super::weak_map::WeakMap;
use super::{lock, random};
use crate::contract::{Gid, Result};
use crate::process::Process;
use crate::soft::{Events, KeyAllocator, Quota, Windows};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub(super) struct Host {
    pub(super) device: Shared<DeviceBlock>,
    pub(super) device_offset: u64,
    pub(super) arena: Arc<Arena>,
    pub(super) id: u64,
    pub(super) address: Address,
    pub(super) gid: Gid,
    pub(super) lid: u16,
    pub(super) identity: Identity,
    pub(super) fences: Fences,
    pub(super) quota: Quota,
    pub(super) keys: Mutex<(KeyAllocator, Windows)>,
    pub(super) events: Arc<Events>,
    /// Held while the alerts of senders are turned into events.
    pub(super) attending: Mutex<()>,
    pub(super) shared_pools: Mutex<Vec<Arc<Pool>>>,
    pub(super) callers: Mutex<Callers>,
    pub(super) group_table: Mutex<GroupTable>,
    /// Held by the agent while it touches memory for a peer.
    pub(super) serving: Mutex<()>,
    pub(super) agent: Arc<Agent>,
    qps: Mutex<QpTable>,
    pub(super) links: WeakMap<Link>,
    owner: Process,
}

#[derive(Default)]
struct QpTable {
    live: HashMap<u32, Arc<Qp>>,
    /// Destroyed with their senders still at work, which deregistration must know of.
    stuck: Vec<Arc<Qp>>,
    /// Numbers to hand out, the longest unused first.
    free: VecDeque<u32>,
    listeners: Vec<Listener>,
}

impl Host {
    pub(super) fn new(identity: Identity) -> io::Result<Self> {
        let part = arena::allocate(size_of::<DeviceBlock>())?;
        let (id, address, faults) = (random(), identity.address("open_device")?, identity.faults());
        let events = Arc::new(Events::new()?);
        faults.iter().for_each(|faults| faults.report_to(&events));
        Ok(Self {
            device: Shared::new(part.mapping).ok_or(io::ErrorKind::InvalidInput)?,
            device_offset: part.offset,
            arena: part.arena,
            id,
            address,
            gid: address.gid(),
            lid: address.lid(),
            fences: Fences::of_this_process(),
            quota: Quota::new(identity.limits.clone(), faults),
            identity,
            keys: Mutex::new((KeyAllocator::new(id as u32), Windows::default())),
            events,
            attending: Mutex::default(),
            shared_pools: Mutex::default(),
            callers: Mutex::default(),
            group_table: Mutex::default(),
            serving: Mutex::default(),
            agent: Arc::new(Agent::new()?),
            qps: Mutex::default(),
            links: WeakMap::default(),
            owner: Process::current(),
        })
    }

    pub(super) fn check_process(&self, verb: &'static str) -> Result<()> {
        self.owner.check(verb)
    }

    /// Makes a queue pair with a number that no other process of this user has.
    pub(super) fn add_qp(
        &self,
        make: impl FnOnce(u32) -> io::Result<Arc<Qp>>,
    ) -> io::Result<Arc<Qp>> {
        let number = self.take_number()?;
        let made = make(number);
        let mut table = lock(&self.qps);
        match &made {
            Ok(qp) => drop(table.live.insert(number, qp.clone())),
            Err(_) => table.free.push_front(number),
        }
        self.agent.make_room(table.live.len());
        made
    }

    fn take_number(&self) -> io::Result<u32> {
        let mut table = lock(&self.qps);
        if let Some(number) = table.free.pop_front() {
            return Ok(number);
        }
        // Block 0 is left out, as numbers 0 and 1 are special, and so is the last, for multicast.
        let start = random() as u32 % BLOCKS;
        let blocks =
            (start..BLOCKS).chain(0..start).filter(|block| (1..BLOCKS - 1).contains(block));
        let bound = Listener::bind_any(&self.agent, Role::Numbers, blocks, |block| {
            self.address.socket(block)
        })?;
        let (listener, block) = bound.ok_or_else(|| {
            io::Error::other("this user's processes have taken every queue pair number")
        })?;
        table.listeners.push(listener);
        table.free.extend(block * BLOCK + 1..(block + 1) * BLOCK);
        Ok(block * BLOCK)
    }

    /// A stuck queue pair keeps its number, by which its claims are known.
    pub(super) fn forget_qp(&self, qp: &Arc<Qp>, is_stuck: bool) {
        let mut table = lock(&self.qps);
        table.live.remove(&qp.number);
        if is_stuck {
            table.stuck.push(qp.clone());
            qp.ask_for_ticks();
        } else {
            table.free.push_back(qp.number);
        }
    }

    /// Lets go of the stuck queue pairs whose senders have left.
    pub(super) fn release_stuck(&self) {
        let QpTable { stuck, free, .. } = &mut *lock(&self.qps);
        for qp in stuck.extract_if(.., |qp| qp.await_quiet(qp.block.door(), Instant::now())) {
            qp.disown_arrivals();
            free.push_back(qp.number);
        }
    }

    pub(super) fn is_stuck(&self, qp: &Qp) -> bool {
        lock(&self.qps).stuck.iter().any(|stuck| std::ptr::eq(&**stuck, qp))
    }

    /// Gives up its numbers, and breaks the cycle between this and its queue pairs.
    pub(super) fn close(&self) {
        self.agent.stop();
        let table = std::mem::take(&mut *lock(&self.qps));
        drop(table);
    }

    /// Waits until no sender acts on what it read of a domain's keys before now. With
    /// `for_receives`, senders stop trusting what was checked when receives were posted, too.
    /// `only` names the one queue pair that is concerned, if that is known.
    pub(super) fn await_senders(&self, domain: u32, only: Option<u32>, for_receives: bool) -> bool {
        let qps = match only {
            Some(number) => Vec::from_iter(self.qp(number).or_else(|| self.stuck_qp(number))),
            None => self.qps(|qp| qp.domain == domain || qp.visitor().recv_domain == domain),
        };
        // A pool's receives are checked again as they complete.
        let receives = |qp: &&Arc<Qp>| qp.recv.pool().is_none() && qp.recv.has_outstanding();
        let receivers = || qps.iter().filter(|qp| for_receives && receives(qp));
        for qp in receivers() {
            qp.block.change_door(|door| Some(door.with(Door::STRICT)));
        }
        Fences::heavy();
        let deadline = Instant::now() + SENDER_TIMEOUT;
        let have_left = qps.iter().all(|qp| qp.await_sender(deadline));
        // A message that waits for the poller to place it must land while the memory is registered.
        for qp in receivers().filter(|qp| qp.block.offer.stands() || qp.has_arrival()) {
            qp.recv.seat.cq.drain(qp.recv.seat.number, false, || {});
        }
        have_left
    }

    pub(super) fn qp(&self, number: u32) -> Option<Arc<Qp>> {
        lock(&self.qps).live.get(&number).cloned()
    }

    fn stuck_qp(&self, number: u32) -> Option<Arc<Qp>> {
        lock(&self.qps).stuck.iter().find(|qp| qp.number == number).cloned()
    }

    /// Every queue pair that `wanted` picks, stuck ones included.
    pub(super) fn qps(&self, wanted: impl Fn(&Qp) -> bool) -> Vec<Arc<Qp>> {
        let table = lock(&self.qps);
        table.live.values().chain(&table.stuck).filter(|qp| wanted(qp)).cloned().collect()
    }
}
