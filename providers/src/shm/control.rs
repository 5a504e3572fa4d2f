//! The control end of a queue pair.

use super::fences::Fences;
use super::layout::invitation;
use super::lock;
use super::multicast::{Membership, tell_senders};
use super::peer::Peer;
use super::qp::Qp;
use crate::contract::{self, Access, Error, ErrorKind, Gid, QpAttributes, QpState, QpType, Result};
use crate::soft::{Subject, Ticket};
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

pub(super) struct QueuePair {
    qp: Arc<Qp>,
    /// The peer, between RTR and RTS.
    found: Mutex<Option<Peer>>,
    /// A group is known by its GID alone, whichever LIDs it was joined with.
    groups: Mutex<HashMap<Gid, (Membership, HashSet<u16>)>>,
    destroyed: bool,
    _ticket: Ticket,
}

impl QueuePair {
    pub(super) fn new(qp: Arc<Qp>, ticket: Ticket) -> Self {
        Self {
            qp,
            found: Mutex::default(),
            groups: Mutex::default(),
            destroyed: false,
            _ticket: ticket,
        }
    }

    /// Finds the peer and lets it in. A peer that does not exist is silent, as on a wire.
    fn connect(&self, change: &QpAttributes) -> Result<()> {
        let (Some(path), Some(sender), Some(psn)) =
            (change.path, change.dest_qp_number, change.recv_psn)
        else {
            return Ok(());
        };
        let peer = self.qp.host.find_peer(&path, sender, self.qp.qp_type)?;
        let psn = self.checked_psn(psn);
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

    /// An unreliable receiver falls in with any sequence number.
    fn checked_psn(&self, psn: u32) -> u32 {
        if self.qp.qp_type == QpType::RC { psn } else { 0 }
    }

    fn remove(&mut self) -> Result<()> {
        let qp = &self.qp;
        qp.host.check_process("destroy_qp")?;
        if std::mem::replace(&mut self.destroyed, true) {
            return Ok(());
        }
        let closed = qp.close("destroy_qp");
        lock(&qp.host.keys).1.leave(qp.keys(), qp.number);
        for seat in [&qp.send.seat, &qp.recv.seat] {
            seat.cq.drain(seat.number, true, || {});
        }
        qp.host.forget_qp(qp, closed.is_err());
        qp.host.events.forget(Subject::QueuePair(qp.token));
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
        backlog.attributes.merge(change);
        if let Some(psn) = change.send_psn {
            let mut peer = lock(&self.found).take();
            peer.iter_mut().for_each(|peer| peer.introduction = (qp.number, self.checked_psn(psn)));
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
        qp.block.qkey.store(attributes.qkey.unwrap_or(0), Ordering::Relaxed);
        qp.block.change_door(|door| {
            (door.state() != QpState::ERR).then(|| door.with_state(to).with_rights(rights.bits()))
        });
        if to != QpState::SQD {
            backlog.draining = None;
        } else if from != QpState::SQD {
            backlog.attributes.awaits_drain = change.awaits_drain;
            backlog.start_drain();
            Fences::heavy();
            qp.send.lane.await_poster();
        }
        qp.run_backlog(&mut backlog);
        Ok(())
    }

    fn query(&self) -> Result<QpAttributes> {
        self.qp.host.check_process("query_qp")?;
        let backlog = lock(&self.qp.send.backlog);
        Ok(QpAttributes {
            state: Some(self.qp.block.door().state()),
            awaits_drain: Some(backlog.draining.is_some()),
            qkey: Some(self.qp.block.qkey.load(Ordering::Relaxed)),
            ..backlog.attributes.clone()
        })
    }

    fn destroy(mut self: Box<Self>) -> Result<()> {
        self.remove()
    }

    fn set_membership(&self, group: Gid, lid: u16, is_member: bool) -> Result<()> {
        let (host, verb) = (&self.qp.host, if is_member { "attach_mcast" } else { "detach_mcast" });
        host.check_process(verb)?;
        let mut groups = lock(&self.groups);
        let is_new = !groups.contains_key(&group);
        match (groups.entry(group), is_member) {
            (Entry::Vacant(place), true) => {
                place.insert((Membership::new(host, group, self.qp.number)?, HashSet::from([lid])));
            }
            (Entry::Vacant(_), false) => {}
            (Entry::Occupied(mut joined), true) => drop(joined.get_mut().1.insert(lid)),
            (Entry::Occupied(mut joined), false) => {
                joined.get_mut().1.remove(&lid);
                if joined.get().1.is_empty() {
                    joined.remove();
                }
            }
        }
        // After a failed detach the caller still counts it as a member, and so can detach again.
        tell_senders(verb, host, group).inspect_err(|_| {
            if is_new {
                groups.remove(&group);
            } else if is_member && let Some((_, lids)) = groups.get_mut(&group) {
                lids.remove(&lid);
            }
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _ = self.remove();
    }
}
