//! A queue pair's life: its states, and shutting its sender out.

use super::arena;
use super::cq::{Cq, Member, Seat, Side};
use super::fences::Fences;
use super::host::Host;
use super::layout::{Door, QpBlock, Shape, invitation};
use super::link::Link;
use super::lock;
use super::peer::Peer;
use super::recv::RecvSide;
use super::send::SendSide;
use crate::contract::{self, Access, Error, ErrorKind, QpAttributes, QpState, QueueLimits, Result};
use crate::soft::{self, KeyTable, Ticket};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

/// How long closing waits for a sender that is in the middle of a copy. It takes that long only if
/// the sender has been stopped there.
pub(super) const SENDER_TIMEOUT: Duration = Duration::from_secs(5);
/// The agent looks at waiting work this often at first, and less often as it waits longer.
const SHORTEST_TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(16);

pub(super) struct Qp {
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
        domain: u32,
        [send_cq, recv_cq]: [&Arc<Cq>; 2],
        limits: QueueLimits,
    ) -> io::Result<Arc<Self>> {
        let shape =
            Shape { slots: limits.recv_depth.next_power_of_two(), pieces: limits.recv_pieces };
        let part = arena::allocate(shape.bytes())?;
        let block = QpBlock::new(part.mapping, shape).ok_or(io::ErrorKind::InvalidInput)?;
        block.change_door(|_| Some(Door::reset(0)));
        let seat = |cq: &Arc<Cq>| Seat { cq: cq.clone(), number: cq.reserve() };
        let qp = Arc::new_cyclic(|this| Self {
            block,
            number,
            domain,
            fences: host.fences,
            send: SendSide::new(limits, seat(send_cq)),
            recv: RecvSide::new(shape.slots, seat(recv_cq)),
            host: host.clone(),
            block_offset: part.offset,
            link: Mutex::default(),
            ticking: AtomicBool::new(false),
            restless: AtomicBool::new(false),
            stuck_visit: AtomicU32::new(0),
            this: this.clone(),
        });
        for (seat, side) in [(&qp.send.seat, Side::Send), (&qp.recv.seat, Side::Recv)] {
            seat.cq.seat(seat.number, Member { qp: qp.clone(), side });
        }
        Ok(qp)
    }

    #[inline(always)]
    pub(super) fn keys(&self) -> &KeyTable {
        &self.host.device.keys
    }

    /// Moves to ERR. Receives are flushed as soon as the sender is known to be out.
    pub(super) fn fail(&self) {
        let failed =
            |door: Door| (door.state() != QpState::ERR).then(|| door.with_state(QpState::ERR));
        if self.block.change_door(failed).is_some() && !self.start_flush() {
            self.ask_for_ticks();
        }
    }

    /// Lets the poller flush the receives of a failed queue pair. It returns `false` if it cannot yet.
    fn start_flush(&self) -> bool {
        let door = self.block.door();
        if door.state() != QpState::ERR || door.has(Door::FLUSH) {
            return true;
        }
        Fences::heavy();
        if !self.await_sender(Instant::now()) {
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
        true
    }

    /// Waits until the sender, and the agent on its behalf, have left what they began before the
    /// last heavy fence. It returns `false` if the deadline comes first.
    pub(super) fn await_sender(&self, deadline: Instant) -> bool {
        let mark = self.block.mark(self.block.door().epoch());
        let (has_left, visit) = (mark.departure(), mark.visit());
        for tries in 0.. {
            if has_left() || lock(&self.link).as_ref().is_some_and(|link| link.is_dead()) {
                break;
            } else if Instant::now() >= deadline
                || visit == self.stuck_visit.load(Ordering::Relaxed)
            {
                if tries > 0 {
                    self.stuck_visit.store(visit, Ordering::Relaxed);
                }
                return false;
            } else if tries < 100 {
                thread::yield_now();
            } else {
                thread::sleep(Duration::from_micros(200));
            }
        }

        drop(lock(&self.host.serving));
        true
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
        let waited =
            self.tick_backlog().or((!self.start_flush()).then_some(Duration::MAX)).or(restless);
        waited.map(|waited| (waited / 4).clamp(SHORTEST_TICK, LONGEST_TICK))
    }

    /// Shuts the sender out for good. On failure it may still write to memory that it was let at.
    fn close(&self, verb: &'static str) -> Result<()> {
        self.block.change_door(|door| Some(door.with(Door::CLOSING)));
        self.block.invitation.store(0, Ordering::Release);
        lock(&self.send.backlog).discard();
        self.send.stalled.store(false, Ordering::Relaxed);
        Fences::heavy();
        if self.await_sender(Instant::now() + SENDER_TIMEOUT) {
            Ok(())
        } else {
            Err(stuck_sender(verb))
        }
    }

    fn reset(&self) -> Result<()> {
        self.close("modify_qp").inspect_err(|_| {
            self.fail();
            self.block.change_door(|door| Some(Door(door.0 & !Door::CLOSING)));
        })?;
        self.block.mailbox.answer(false);
        self.send.seat.cq.drain(self.send.seat.number, false, || {
            _ = self.send.resets.fetch_add(1, Ordering::Release)
        });
        self.recv.seat.cq.drain(self.recv.seat.number, false, || {
            self.block.first_receive.store(self.recv.discard(), Ordering::Relaxed);
            let epoch = self.block.door().epoch().wrapping_add(1);
            self.block.mark(epoch).clear();
            self.stuck_visit.store(0, Ordering::Relaxed);
            self.block.change_door(|_| Some(Door::reset(epoch)));
        });
        lock(&self.link).take();
        Ok(())
    }
}

pub(super) fn stuck_sender(verb: &'static str) -> Error {
    let message = format_args!(
        "a peer has been in the middle of a copy for {SENDER_TIMEOUT:?}, so its process is probably stopped; continue or end it"
    );
    Error::new(ErrorKind::TimedOut, verb, message)
}

/// The control end of a queue pair.
pub(super) struct QueuePair {
    qp: Arc<Qp>,
    /// The peer, between RTR and RTS.
    found: Mutex<Option<Peer>>,
    destroyed: bool,
    _ticket: Ticket,
}

impl QueuePair {
    pub(super) fn new(qp: Arc<Qp>, ticket: Ticket) -> Self {
        Self { qp, found: Mutex::default(), destroyed: false, _ticket: ticket }
    }

    /// Finds the peer and lets it in. A peer that does not exist is silent, as on a wire.
    fn connect(&self, change: &QpAttributes) -> Result<()> {
        let (Some(path), Some(sender), Some(psn)) =
            (change.path, change.dest_qp_number, change.recv_psn)
        else {
            return Ok(());
        };
        let peer = self.qp.host.find_peer(&path, sender)?;
        if let Some(peer) = &peer {
            *lock(&self.qp.link) = Some(peer.link.clone());
            self.qp
                .block
                .invitation
                .store(invitation(self.qp.block.door().epoch(), sender, psn), Ordering::Release);
        }
        *lock(&self.found) = peer;
        Ok(())
    }

    fn remove(&mut self) -> Result<()> {
        let qp = &self.qp;
        qp.host.check_process("destroy_qp")?;
        if std::mem::replace(&mut self.destroyed, true) {
            return Ok(());
        }
        let closed = qp.close("destroy_qp");
        for seat in [&qp.send.seat, &qp.recv.seat] {
            seat.cq.drain(seat.number, true, || {});
        }
        qp.host.forget_qp(qp, closed.is_err());
        closed
    }
}

impl contract::QueuePair for QueuePair {
    fn modify(&self, change: &QpAttributes) -> Result<()> {
        let qp = &*self.qp;
        qp.host.check_process("modify_qp")?;
        let from = qp.block.door().state();
        let to = change.state.unwrap_or(from);
        // The layer above may not know of a failure, and so pass on attributes that ERR does not take.
        let is_bare = *change == QpAttributes { state: change.state, ..QpAttributes::default() };
        match to {
            QpState::RESET => qp.reset().map(|()| drop(lock(&self.found).take()))?,
            QpState::ERR if is_bare => qp.fail(),
            _ if from == QpState::ERR => {
                return Err(Error::new(
                    ErrorKind::InvalidState,
                    "modify_qp",
                    "the queue pair has failed",
                ));
            }
            QpState::RTR => self.connect(change)?,
            _ => {}
        }
        let mut backlog = lock(&qp.send.backlog);
        soft::merge(&mut backlog.attributes, change);
        if let Some(psn) = change.send_psn {
            let mut peer = lock(&self.found).take();
            peer.iter_mut().for_each(|peer| peer.introduction = (qp.number, psn));
            backlog.next_peer = Some(peer);
        }
        let attributes = &backlog.attributes;
        let mut rights = attributes.access.unwrap_or_default();
        if attributes.responder_depth == Some(0) {
            rights -= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        }
        qp.block
            .rnr_timer
            .store(attributes.rnr_timer.map_or(0, |timer| timer.code().into()), Ordering::Relaxed);
        qp.block.change_door(|door| {
            (door.state() != QpState::ERR).then(|| door.with_state(to).with_rights(rights.bits()))
        });
        qp.run_backlog(&mut backlog);
        Ok(())
    }

    fn query(&self) -> Result<QpAttributes> {
        self.qp.host.check_process("query_qp")?;
        Ok(QpAttributes {
            state: Some(self.qp.block.door().state()),
            ..lock(&self.qp.send.backlog).attributes.clone()
        })
    }

    fn destroy(mut self: Box<Self>) -> Result<()> {
        self.remove()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _ = self.remove();
    }
}
