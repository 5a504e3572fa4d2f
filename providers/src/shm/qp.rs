//! A queue pair's life: its states, and shutting its sender out.
#![allow(unsafe_code)]

use super::arena;
use super::cq::{Cq, Member, Seat, Side};
use super::fences::Fences;
use super::host::Host;
use super::layout::{Door, QpBlock, Shape};
use super::link::Link;
use super::lock;
use super::pool::Pool;
use super::recv::{FLUSHED, RecvSide};
use super::send_side::SendSide;
use crate::contract::{Error, ErrorKind, QpState, QpType, QueueLimits, Result};
use crate::soft::{KeyTable, Visitor};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

/// How long closing waits for a sender that is in the middle of a copy. It takes that long only if
/// the sender has been stopped there.
pub(super) const SENDER_TIMEOUT: Duration = Duration::from_secs(5);
/// The agent looks at waiting work this often at first, and less often as it waits longer.
const SHORTEST_TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(16);

/// What a new queue pair is to be.
pub(super) struct Blueprint<'a> {
    pub(super) qp_type: QpType,
    pub(super) token: u64,
    pub(super) domain: u32,
    /// For sends and for receives.
    pub(super) cqs: [&'a Arc<Cq>; 2],
    pub(super) srq: Option<&'a Arc<Pool>>,
    pub(super) limits: QueueLimits,
}

pub(super) struct Qp {
    pub(super) qp_type: QpType,
    pub(super) token: u64,
    /// The epoch of the last failure whose events have been raised.
    pub(super) reported_epoch: AtomicU64,
    pub(super) block: QpBlock,
    pub(super) number: u32,
    pub(super) domain: u32,
    pub(super) fences: Fences,
    pub(super) send: SendSide,
    pub(super) recv: RecvSide,
    pub(super) host: Arc<Host>,
    pub(super) block_offset: u64,
    /// The sender's context, while there is a connection.
    pub(super) link: Mutex<Option<Arc<Link>>>,
    /// The agent has it on its list.
    pub(super) ticking: AtomicBool,
    /// It has asked for ticks since the last one.
    restless: AtomicBool,
    /// The visit of its sender that a wait has timed out on. Later waits do not add to that.
    stuck_visit: AtomicU32,
    this: Weak<Self>,
}

impl Qp {
    pub(super) fn new(
        host: &Arc<Host>,
        number: u32,
        blueprint: Blueprint<'_>,
    ) -> io::Result<Arc<Self>> {
        let Blueprint { qp_type, token, domain, cqs: [send_cq, recv_cq], srq, limits } = blueprint;
        let own =
            Shape { slots: limits.recv_depth.next_power_of_two(), pieces: limits.recv_pieces };
        let pool = match srq {
            None if qp_type == QpType::UD => {
                Some(Arc::new(Pool::new(own, limits.recv_depth, domain, None)?))
            }
            srq => srq.cloned(),
        };
        let (shape, recv_side) = match pool {
            Some(_) => (Shape { slots: 1, pieces: 1 }, Side::Pooled),
            None => (own, Side::Recv),
        };
        let part = arena::allocate(shape.bytes())?;
        let block = QpBlock::new(part.mapping, shape).ok_or(io::ErrorKind::InvalidInput)?;
        block.change_door(|_| Some(Door::reset(0)));
        let seat = |cq: &Arc<Cq>| Seat { cq: cq.clone(), number: cq.reserve() };
        let receives = crate::heap::defaults(shape.slots as usize)?;
        let send = SendSide::new(limits, || seat(send_cq))?;
        let qp = Arc::new_cyclic(|this| Self {
            qp_type,
            token,
            reported_epoch: AtomicU64::new(u64::MAX),
            block,
            number,
            domain,
            fences: host.fences,
            send,
            recv: RecvSide::new(receives, pool, seat(recv_cq)),
            host: host.clone(),
            block_offset: part.offset,
            link: Mutex::default(),
            ticking: AtomicBool::new(false),
            restless: AtomicBool::new(false),
            stuck_visit: AtomicU32::new(0),
            this: this.clone(),
        });
        for (seat, side) in [(&qp.send.seat, Side::Send), (&qp.recv.seat, recv_side)] {
            seat.cq.seat(seat.number, Member { qp: qp.clone(), side });
        }
        Ok(qp)
    }

    #[inline(always)]
    pub(super) fn keys(&self) -> &KeyTable {
        &self.host.device.keys
    }

    pub(super) fn visitor(&self) -> Visitor {
        let recv_domain = self.recv.pool().map_or(self.domain, |pool| pool.domain);
        Visitor { qp_number: self.number, domain: self.domain, recv_domain }
    }

    /// Moves to ERR. Receives are flushed as soon as the sender is known to be out.
    pub(super) fn fail(&self) {
        self.fail_after(|| {});
    }

    /// `report` runs in the error state, before this call flushes any receive.
    pub(super) fn fail_after(&self, report: impl FnOnce()) {
        let failed =
            |door: Door| (door.state() != QpState::ERR).then(|| door.with_state(QpState::ERR));
        let is_first = self.block.change_door(failed).is_some();
        report();
        if is_first {
            self.pursue_flush();
        }
    }

    pub(super) fn pursue_flush(&self) {
        if !self.start_flush() {
            self.ask_for_ticks();
        }
    }

    /// Lets the poller flush the receives of a failed queue pair. It returns `false` if it cannot yet.
    fn start_flush(&self) -> bool {
        let door = self.block.door();
        if door.state() != QpState::ERR {
            return true;
        } else if door.has(Door::FLUSH) {
            self.report_failure(door);
            return true;
        }
        Fences::heavy();
        if !self.await_quiet(door, Instant::now()) {
            return false;
        }
        self.block.change_door(|now| {
            (now.epoch() == door.epoch() && now.state() == QpState::ERR)
                .then(|| now.with(Door::FLUSH))
        });
        // A receive that this misses is announced by its poster, after FLUSH can be seen.
        fence(Ordering::SeqCst);
        if self.recv.has_outstanding() {
            self.recv.seat.announce(true);
        }
        self.report_failure(door.with(Door::FLUSH));
        true
    }

    /// Waits until the sender, and the agent on its behalf, have left what they began before the
    /// last heavy fence. It returns `false` if the deadline comes first.
    pub(super) fn await_sender(&self, deadline: Instant) -> bool {
        let mark = self.block.mark(self.block.door().epoch());
        let (has_left, visit) = (mark.departure(), mark.visit());
        let is_out = || has_left() || lock(&self.link).as_ref().is_some_and(|link| link.is_dead());
        if !is_out() {
            if Instant::now() >= deadline || visit == self.stuck_visit.load(Ordering::Relaxed) {
                return false;
            } else if !wait_until(deadline, is_out) {
                self.stuck_visit.store(visit, Ordering::Relaxed);
                return false;
            }
        }
        drop(lock(&self.host.serving));
        true
    }

    /// Like [`Self::await_sender`] behind a door that is shut, and then no sender holds a receive either.
    pub(super) fn await_quiet(&self, shut: Door, deadline: Instant) -> bool {
        self.await_sender(deadline) && wait_until(deadline, || self.settle_claims(shut.epoch()))
    }

    pub(super) fn ask_for_ticks(&self) {
        self.restless.store(true, Ordering::Relaxed);
        if !self.ticking.swap(true, Ordering::AcqRel) {
            self.host.agent.enlist(self.this.clone());
        }
    }

    /// Run by the agent. It returns when to come again, if at all.
    pub(super) fn tick(&self) -> Option<Duration> {
        // A stream that stalls again and again then wakes the agent once a tick, not once a stall.
        let restless = self.restless.swap(false, Ordering::Relaxed).then_some(Duration::ZERO);
        let awaits_sender = if self.block.door().has(Door::CLOSING) {
            self.host.release_stuck();
            self.host.is_stuck(self)
        } else {
            !self.start_flush()
        };
        let waited = self.tick_backlog().or(awaits_sender.then_some(Duration::MAX)).or(restless);
        waited.map(|waited| (waited / 4).clamp(SHORTEST_TICK, LONGEST_TICK))
    }

    /// Shuts the senders out for good. On failure one may still write to memory that it was let at.
    pub(super) fn close(&self, verb: &'static str) -> Result<()> {
        self.block.change_door(|door| Some(door.with(Door::CLOSING)));
        self.block.invitation.store(0, Ordering::Release);
        self.recv.own_pool().inspect(|pool| pool.book().set_withdrawn(true));
        let mut backlog = lock(&self.send.backlog);
        backlog.discard();
        self.send.stalled.store(false, Ordering::Relaxed);
        self.send.lane.open_under(Door::NEVER);
        Fences::heavy();
        // Without `membarrier` the poster's presence proves nothing, and the next post drops the peer.
        if self.fences.asymmetric {
            self.send.lane.await_poster();
            // SAFETY: the poster is outside its closed lane, and we hold the lock.
            unsafe { *self.send.peer.get() = None };
        }
        drop(backlog);
        if self.await_quiet(self.block.door(), Instant::now() + SENDER_TIMEOUT) {
            Ok(())
        } else {
            Err(stuck_sender(verb))
        }
    }

    pub(super) fn reset(&self) -> Result<()> {
        let closed = self.close("modify_qp");
        self.raise_alert();
        let reopen_pool = || self.recv.own_pool().inspect(|pool| pool.book().set_withdrawn(false));
        closed.inspect_err(|_| {
            reopen_pool();
            self.block
                .change_door(|door| Some(Door(door.with_state(QpState::ERR).0 & !Door::CLOSING)));
            self.pursue_flush();
        })?;
        self.block.mailbox.answer(false);
        self.send.seat.cq.drain(self.send.seat.number, false, || {
            _ = self.send.resets.fetch_add(1, Ordering::Release)
        });
        self.recv.seat.cq.drain(self.recv.seat.number, false, || {
            let end = self.recv.discard();
            self.block.restamp(self.block.first_receive.swap(end, Ordering::Relaxed), end, FLUSHED);
            let epoch = self.block.door().epoch() + 1;
            self.block.mark(epoch).clear();
            self.stuck_visit.store(0, Ordering::Relaxed);
            self.reported_epoch.store(u64::MAX, Ordering::Relaxed);
            reopen_pool();
            // Under the pool's lock, so that nobody is still settling the last connection's claims.
            let _book = self.recv.pool().map(|pool| pool.book());
            self.block.change_door(|_| Some(Door::reset(epoch)));
        });
        lock(&self.link).take();
        Ok(())
    }
}

/// Returns `false` if the deadline comes first. It asks at least once.
fn wait_until(deadline: Instant, is_done: impl Fn() -> bool) -> bool {
    let mut tries = 0u64;
    while !is_done() {
        if Instant::now() >= deadline {
            return false;
        } else if tries < 100 {
            thread::yield_now();
        } else {
            thread::sleep(Duration::from_micros(200));
        }
        tries += 1;
    }
    true
}

pub(super) fn stuck_sender(verb: &'static str) -> Error {
    let message = format_args!(
        "a peer has been in the middle of a copy for {SENDER_TIMEOUT:?}, so its process is probably stopped; continue or end it"
    );
    Error::new(ErrorKind::TimedOut, verb, message)
}
