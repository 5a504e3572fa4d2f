//! Requests that could not run when they were posted, and all behind them.
//!
//! The poster, a poll of the send queue's completions and the agent all drive it, under its lock.
#![allow(unsafe_code)]

use super::datagram::Destinations;
use super::dial::UNRELIABLE_TIMEOUT;
use super::foreign::Errand;
use super::link::LEASE;
use super::lock;
use super::peer::{Peer, SILENCE, Stop};
use super::qp::Qp;
use super::requester::check_local;
use super::send_side::Requester;
use crate::contract::{
    EventKind, QpAttributes, QpState, QpType, QueueLimits, SendOperation, Sge, Status,
};
use crate::soft::{Faults, Held, HeldWork, Obstacle, Patience, Verdict};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub(super) struct Backlog {
    pub(super) held: HeldWork,
    /// How many of those, from the first, have had their doorbell.
    submitted: usize,
    /// How many of them must end before the send queue has drained, while it drains.
    pub(super) draining: Option<usize>,
    patience: Patience,
    /// The head's progress when it last stopped.
    moved: u32,
    pub(super) attributes: QpAttributes,
    /// A change of connection, which the requester's next owner applies.
    pub(super) next_peer: Option<Option<Peer>>,
    pub(super) destinations: Destinations,
}

impl Backlog {
    pub(super) fn new(limits: QueueLimits) -> std::io::Result<Self> {
        let (patience, attributes) = Default::default();
        Ok(Self {
            held: HeldWork::new(limits)?,
            submitted: 0,
            draining: None,
            destinations: Destinations::default(),
            patience,
            moved: 0,
            attributes,
            next_peer: None,
        })
    }

    /// Forgets every request and the connection.
    pub(super) fn discard(&mut self) {
        self.held.clear();
        self.patience.reset();
        (self.submitted, self.draining, self.next_peer) = (0, None, Some(None));
        self.destinations = Destinations::default();
    }

    /// From now on only what has been submitted already runs.
    pub(super) fn start_drain(&mut self) {
        self.draining = Some(self.submitted);
    }
}

impl Qp {
    /// Runs the poster's new requests, and opens its lane if it may run later ones itself.
    #[cold]
    pub(super) fn submit_backlog(&self) {
        let mut backlog = lock(&self.send.backlog);
        let door = self.block.door();
        backlog.submitted = backlog.held.len();
        if self.run_backlog(&mut backlog) {
            return;
        }
        // SAFETY: this is the poster, and it holds the lock.
        let (requester, peer) =
            unsafe { (&mut *self.send.requester.get(), &*self.send.peer.get()) };
        // What it ran before a reset closed its lane.
        self.send.publish(requester, false);
        // A test device keeps every request here, where its faults are.
        if door.state() == QpState::RTS
            && backlog.next_peer.is_none()
            && peer.is_some()
            && self.host.quota.faults.is_none()
        {
            self.send.lane.open_under(door);
        }
    }

    /// Goes on with the backlog unless another thread is, and says whether work still waits.
    #[inline]
    pub(super) fn try_progress(&self) -> bool {
        self.send.stalled.load(Ordering::Relaxed)
            && self
                .send
                .backlog
                .try_lock()
                .map_or(true, |mut backlog| self.run_backlog(&mut backlog))
    }

    pub(super) fn run_backlog(&self, backlog: &mut Backlog) -> bool {
        if backlog.submitted > 0 {
            // SAFETY: with work submitted, the lane is closed and both belong to the holder of the lock.
            let (requester, peer) =
                unsafe { (&mut *self.send.requester.get(), &mut *self.send.peer.get()) };
            if let Some(next) = backlog.next_peer.take() {
                *peer = next;
            }
            while backlog.submitted > 0 {
                let Some(status) = self.attempt_head(backlog, requester, peer) else {
                    break;
                };
                let (head, _) = backlog.held.front().expect("a request was submitted");
                self.send.complete(requester, &head.work, status);
                backlog.held.pop();
                backlog.patience.reset();
                backlog.submitted -= 1;
                backlog.draining = backlog.draining.map(|left| left.saturating_sub(1));
                if status != Status::SUCCESS {
                    self.fail_after(|| self.send.publish(requester, true));
                }
            }
            self.send.publish(requester, false);
        }
        if backlog.draining.take_if(|left| *left == 0).is_some()
            && backlog.attributes.awaits_drain == Some(true)
            && self.block.door().state() == QpState::SQD
        {
            self.raise(EventKind::SQ_DRAINED);
        }
        let stalled = backlog.submitted > 0;
        if stalled != self.send.stalled.load(Ordering::Relaxed) {
            self.send.stalled.store(stalled, Ordering::Relaxed);
            if stalled {
                self.send.seat.cq.bell.board.raise(self.send.seat.number);
                self.ask_for_ticks();
            }
        }
        stalled
    }

    /// The status with which the first request ends, unless it has to wait.
    fn attempt_head(
        &self,
        backlog: &mut Backlog,
        requester: &mut Requester,
        peer: &mut Option<Peer>,
    ) -> Option<Status> {
        match self.block.door().state() {
            QpState::RTS => {}
            QpState::SQD if backlog.draining > Some(0) => {}
            QpState::ERR => return Some(Status::FLUSHED),
            _ => return None,
        }
        let (head, pieces) = backlog.held.front()?;
        if self.host.quota.faults.as_ref().is_some_and(|faults| faults.holds(&head.plan)) {
            return None;
        }
        if head.plan.failure.is_some() {
            return head.plan.failure;
        }
        let mut peer = peer.as_mut();
        let outcome = check_local::<false>(self, &mut requester.recent, &head.work, pieces)
            .and_then(|()| {
                self.attempt(head, pieces, peer.as_deref_mut(), &mut backlog.destinations)
            });
        let Err(stop) = outcome else { return Some(Status::SUCCESS) };
        let is_reliable = self.qp_type == QpType::RC;
        let obstacle = match stop {
            Stop::Broke(violation) if !violation.reaches_responder() => {
                return Some(violation.at_requester());
            }
            Stop::Delegated | Stop::Detour => Obstacle::Silence,
            _ if !is_reliable => return lose(peer, stop),
            Stop::Broke(violation) => {
                peer.into_iter().for_each(|peer| peer.reject(violation));
                return Some(violation.at_requester());
            }
            Stop::Blocked(obstacle) => obstacle,
        };
        let moved = peer.as_ref().map_or(0, |peer| peer.moved);
        if std::mem::replace(&mut backlog.moved, moved) != moved {
            backlog.patience.reset();
        }
        let now = Instant::now();
        let verdict = backlog.patience.judge(obstacle, &backlog.attributes, now);
        let since = backlog.patience.since()?;
        if self.qp_type == QpType::UC && now - since >= UNRELIABLE_TIMEOUT {
            return lose(peer, stop);
        }
        let Verdict::Fail(status) = verdict else { return None };
        let is_final = match stop {
            // A thread takes far longer to wake than an adapter does to answer.
            Stop::Delegated => now - since >= LEASE,
            // A stopped peer posts no receives either, and its error is the other one.
            Stop::Blocked(Obstacle::NotReady(_)) => {
                peer.is_some_and(|peer| peer.link.confirm_alive(since))
            }
            _ => true,
        };
        is_final.then_some(status)
    }

    fn attempt(
        &self,
        head: &Held,
        pieces: &[Sge],
        peer: Option<&mut Peer>,
        destinations: &mut Destinations,
    ) -> Result<(), Stop> {
        let peer = match head.work.header.operation {
            SendOperation::Bind(binding) => return self.bind(&binding),
            SendOperation::Invalidate { key } => return self.invalidate(key),
            SendOperation::SendTo { to, imm } => {
                // SAFETY: the request was staged under the contract of `stage`, and has not completed.
                return unsafe { destinations.send(self, (to, imm), &head.work, pieces) };
            }
            _ => peer.ok_or(SILENCE)?,
        };
        if [&self.host.quota.faults, &peer.faults].into_iter().flatten().any(Faults::is_port_down) {
            return Err(SILENCE);
        }
        if matches!(peer.errand, Errand::Written | Errand::Sent) {
            peer.await_errand()?;
        }
        // SAFETY: the request was staged under the contract of `stage`, and has not completed.
        unsafe { peer.execute::<false>(&head.work, pieces) }
    }

    /// How long the first request has waited, if any does.
    pub(super) fn tick_backlog(&self) -> Option<Duration> {
        let mut backlog = lock(&self.send.backlog);
        self.run_backlog(&mut backlog)
            .then(|| backlog.patience.since().map_or(Duration::MAX, |since| since.elapsed()))
    }
}

/// An unreliable request that cannot be carried out is lost, and its sender is none the wiser.
fn lose(peer: Option<&mut Peer>, stop: Stop) -> Option<Status> {
    peer.into_iter().for_each(|peer| peer.lose(stop));
    Some(Status::SUCCESS)
}
