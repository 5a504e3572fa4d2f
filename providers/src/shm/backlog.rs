//! Requests that could not run when they were posted, and all behind them.
//!
//! The poster, a poll of the send queue's completions and the agent all drive it, under its lock.
#![allow(unsafe_code)]

use super::foreign::Errand;
use super::layout::Door;
use super::link::LEASE;
use super::lock;
use super::peer::{Peer, SILENCE, Stop};
use super::qp::Qp;
use super::requester::check_local;
use super::send::Requester;
use crate::contract::{QpAttributes, QpState, QueueLimits, Sge, Status};
use crate::soft::{Faults, Held, HeldWork, Obstacle, Patience, Verdict};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub(super) struct Backlog {
    pub(super) held: HeldWork,
    /// How many of those, from the first, have had their doorbell.
    submitted: usize,
    patience: Patience,
    /// The head's progress when it last stopped.
    moved: u32,
    pub(super) attributes: QpAttributes,
    /// A change of connection, which the requester's next owner applies.
    pub(super) next_peer: Option<Option<Peer>>,
}

impl Backlog {
    pub(super) fn new(limits: QueueLimits) -> Self {
        let (patience, attributes) = Default::default();
        Self {
            held: HeldWork::new(limits),
            submitted: 0,
            patience,
            moved: 0,
            attributes,
            next_peer: None,
        }
    }

    /// Forgets every request and the connection.
    pub(super) fn discard(&mut self) {
        self.held.clear();
        self.patience.reset();
        (self.submitted, self.next_peer) = (0, Some(None));
    }
}

impl Qp {
    /// Runs the poster's new requests. It returns the door under which the poster may run later
    /// ones itself, or `NEVER`.
    #[cold]
    pub(super) fn submit_backlog(&self) -> Door {
        let door = self.block.door();
        let mut backlog = lock(&self.send.backlog);
        backlog.submitted = backlog.held.len();
        let stalled = self.run_backlog(&mut backlog);
        // A test device keeps every request here, where its faults are.
        let is_plain = door.state() == QpState::RTS
            && backlog.next_peer.is_none()
            && self.host.quota.faults.is_none();
        if is_plain && !stalled { door } else { Door::NEVER }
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
            // SAFETY: with work submitted, the requester belongs to the holder of the lock.
            let requester = unsafe { &mut *self.send.requester.get() };
            if let Some(peer) = backlog.next_peer.take() {
                requester.peer = peer;
            }
            let mut failed = false;
            while backlog.submitted > 0 {
                let Some(status) = self.attempt_head(backlog, requester) else {
                    break;
                };
                let (head, _) = backlog.held.front().expect("a request was submitted");
                self.send.complete(requester, &head.work, status);
                backlog.held.pop();
                backlog.patience.reset();
                backlog.submitted -= 1;
                if status != Status::SUCCESS {
                    failed = true;
                    self.fail();
                }
            }
            self.send.publish(requester, failed);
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
    fn attempt_head(&self, backlog: &mut Backlog, requester: &mut Requester) -> Option<Status> {
        match self.block.door().state() {
            QpState::RTS => {}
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
        let Err(stop) = self.attempt(head, pieces, requester) else {
            return Some(Status::SUCCESS);
        };
        let peer = requester.peer.as_mut();
        let obstacle = match stop {
            Stop::Broke(violation) => {
                if let Some(peer) = peer.filter(|_| violation.fails_responder()) {
                    peer.reject(violation);
                }
                return Some(violation.at_requester());
            }
            Stop::Blocked(obstacle) => obstacle,
            Stop::Delegated | Stop::Detour => Obstacle::Silence,
        };
        let moved = peer.as_ref().map_or(0, |peer| peer.moved);
        if std::mem::replace(&mut backlog.moved, moved) != moved {
            backlog.patience.reset();
        }
        let now = Instant::now();
        let Verdict::Fail(status) = backlog.patience.judge(obstacle, &backlog.attributes, now)
        else {
            return None;
        };
        let since = backlog.patience.since()?;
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

    fn attempt(&self, head: &Held, pieces: &[Sge], requester: &mut Requester) -> Result<(), Stop> {
        check_local::<false>(self, &mut requester.recent, &head.work, pieces)?;
        let peer = requester.peer.as_mut().ok_or(SILENCE)?;
        if [&self.host.quota.faults, &peer.faults].into_iter().flatten().any(Faults::is_port_down) {
            return Err(SILENCE);
        }
        if peer.errand != Errand::None {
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
