//! What a context does about the events that senders cause in its memory, and about senders that
//! have gone.

use super::host::Host;
use super::layout::Door;
use super::link::Link;
use super::lock;
use super::qp::Qp;
use crate::contract::{EventKind, QpState, QpType};
use crate::soft::Subject;
use std::sync::Arc;
use std::sync::atomic::Ordering;

impl Qp {
    pub(super) fn raise(&self, kind: EventKind) {
        self.host.events.raise(kind, Subject::QueuePair(self.token));
    }

    /// Raises the event of a sender that has failed this queue pair.
    pub(super) fn raise_alert(&self) {
        if let kind @ 1.. = self.block.alert.swap(0, Ordering::Relaxed) {
            self.raise(EventKind(kind));
        }
    }

    /// Raises the events of a failure, once the flush has begun and however often it is called.
    pub(super) fn report_failure(&self, door: Door) {
        if door.has(Door::CLOSING) {
            return;
        }
        self.raise_alert();
        if self.reported_epoch.swap(door.epoch(), Ordering::Relaxed) != door.epoch()
            && self.recv.pool().is_some_and(|pool| pool.token.is_some())
        {
            self.settle_claims(door.epoch());
            self.raise(EventKind::QP_LAST_WQE_REACHED);
        }
    }

    fn has_news(&self) -> bool {
        let door = self.block.door();
        door.state() == QpState::ERR && self.reported_epoch.load(Ordering::Relaxed) != door.epoch()
    }

    /// A sender that was killed may have stopped halfway through announcing a message.
    fn repeat_announcement(&self) {
        if self.has_arrival() {
            self.recv.seat.announce(true);
        }
        let bell = &self.recv.seat.cq.bell;
        bell.board.wake(false, || bell.ring());
    }
}

impl Host {
    /// Raises the events that senders have left, if one has said so.
    pub(super) fn attend_alerts(&self) {
        // So that one who finds the flag lowered also finds the events.
        let _attending = lock(&self.attending);
        if self.device.attention.swap(0, Ordering::Acquire) == 0 {
            return;
        }
        self.qps(Qp::has_news).iter().for_each(|qp| qp.pursue_flush());
        self.reclaim(None);
        for pool in lock(&self.shared_pools).iter() {
            while let Some(token) = pool.token.filter(|_| pool.block.limit().take_event()) {
                self.events.raise(EventKind::SRQ_LIMIT_REACHED, Subject::SharedRecvQueue(token));
            }
        }
    }

    /// Offers again the receives that were given back, and those that a caller has left unfinished.
    fn reclaim(&self, gone: Option<u32>) {
        let qps = self.qps(|qp| qp.qp_type == QpType::UD);
        qps.iter().for_each(|qp| drop(qp.collect()));
        let mut pools = lock(&self.shared_pools).clone();
        // A stuck queue pair may have outlived its shared queue.
        pools.extend(qps.iter().filter_map(|qp| qp.recv.pool().cloned()));
        pools.sort_unstable_by_key(Arc::as_ptr);
        pools.dedup_by_key(|pool| Arc::as_ptr(pool));
        for pool in pools {
            pool.book().reclaim(|claimant| Some(claimant.caller) == gone, |_| false);
        }
        for qp in qps {
            if qp.block.door().has(Door::FLUSH) && qp.recv.has_outstanding() {
                qp.recv.seat.announce(true);
            }
            if gone.is_some() {
                qp.repeat_announcement();
            }
        }
    }

    /// Run by the agent when a context that may have sent datagrams can send no more.
    pub(super) fn mend_after_caller(&self, caller: u32) {
        self.reclaim(Some(caller));
        self.mend_alerts();
    }

    /// Run by the agent when a context that this one sends to has gone.
    pub(super) fn mend_after(&self, link: &Arc<Link>) {
        let is_affected = |qp: &Qp| {
            qp.qp_type == QpType::UD
                || lock(&qp.link).as_ref().is_some_and(|own| Arc::ptr_eq(own, link))
        };
        for qp in self.qps(is_affected) {
            if qp.qp_type == QpType::UD {
                lock(&qp.send.backlog).destinations.sweep();
            } else {
                qp.repeat_announcement();
            }
        }
        self.mend_alerts();
    }

    /// A sender may have been killed between causing an event and saying so.
    fn mend_alerts(&self) {
        self.device.attention.swap(1, Ordering::Relaxed);
        self.attend_alerts();
    }
}
