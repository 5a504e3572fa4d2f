//! A queue pair: its states, and which of its two halves a packet goes to.

use super::engine::Resources;
use super::outbox::Route;
use super::placement::Placer;
use super::requester::Requester;
use super::responder::Responder;
use super::traffic::Arrival;
use super::wire::{Header, MASK_24, Traits, service_bits};
use super::{NEVER, Nanos, Notify};
use crate::contract::{Access, EventKind, Mtu, QpAttributes, QpState, QpType, QueueLimits, Status};
use crate::soft::{Violation, accepts_packets};
use std::net::Ipv6Addr;

/// A peer made of software cannot be held to a shorter time.
const SHORTEST_TIMEOUT: Nanos = 4_000_000;

/// What a new queue pair is to be.
pub struct QpPlan {
    /// Its service.
    pub service: QpType,
    /// Its protection domain.
    pub domain: u32,
    /// The sizes of its send queue.
    pub limits: QueueLimits,
    /// Where its sends complete.
    pub send_cq: u32,
    /// Where its receives complete.
    pub recv_cq: u32,
    /// Its receive queue.
    pub receives: u32,
    /// The longest datagram.
    pub port_mtu: Mtu,
    /// Takes its events.
    pub notify: Notify,
}

/// A queue pair's plan and attributes, in the form that packets need.
pub(super) struct Terms {
    pub(super) number: u32,
    service: QpType,
    pub(super) domain: u32,
    pub(super) send_cq: u32,
    pub(super) recv_cq: u32,
    pub(super) receives: u32,
    pub(super) route: Route,
    peer_qp: u32,
    pub(super) mtu_shift: u32,
    pub(super) access: Access,
    pub(super) qkey: u32,
    pub(super) initiator_depth: u8,
    pub(super) responder_depth: u8,
    pub(super) ack_timeout: Nanos,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    pub(super) rnr_timer: u8,
}

impl Terms {
    fn new(number: u32, plan: &QpPlan, set: &QpAttributes) -> Self {
        let nowhere = Route::to(Ipv6Addr::UNSPECIFIED.into());
        let timeout = set.ack_timeout.and_then(|timeout| timeout.duration());
        Self {
            number,
            service: plan.service,
            domain: plan.domain,
            send_cq: plan.send_cq,
            recv_cq: plan.recv_cq,
            receives: plan.receives,
            route: set.path.and_then(|path| path.route).map_or(nowhere, Route::from),
            peer_qp: set.dest_qp_number.unwrap_or(0),
            mtu_shift: set.path_mtu.unwrap_or(plan.port_mtu).bytes().map_or(8, u32::ilog2),
            access: set.access.unwrap_or_default(),
            qkey: set.qkey.unwrap_or(0),
            initiator_depth: set.initiator_depth.unwrap_or(0),
            responder_depth: set.responder_depth.unwrap_or(0),
            ack_timeout: timeout.map_or(NEVER, |wait| SHORTEST_TIMEOUT.max(wait.as_nanos() as u64)),
            retries: set.retries.unwrap_or(0),
            rnr_retries: set.rnr_retries.unwrap_or(0),
            rnr_timer: set.rnr_timer.map_or(0, |timer| timer.code()),
        }
    }

    #[inline]
    pub(super) fn is_reliable(&self) -> bool {
        self.service == QpType::RC
    }

    #[inline]
    pub(super) fn mtu(&self) -> u32 {
        1 << self.mtu_shift
    }

    /// How many packets carry a message. An empty one takes one too.
    #[inline]
    pub(super) fn packets(&self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.mtu_shift) + 1
    }

    /// The header of a packet to the peer, without its operation.
    #[inline]
    pub(super) fn header(&self, psn: u32, wants_ack: bool) -> Header {
        let (opcode, qp_number) = (service_bits(self.service), self.peer_qp);
        Header { opcode, qp_number, psn, wants_ack, ..Header::default() }
    }
}

pub(super) struct Qp {
    pub(super) terms: Terms,
    pub(super) state: QpState,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    placer: Placer,
    /// The program has posted since the last acknowledgement that went alone.
    pub(super) is_talking: bool,
    /// The turn of the engine in which a post last went out at once.
    pub(super) posted_in: u64,
    /// It is on the engine's list of those with something to send.
    pub(super) is_ready: bool,
    /// It is on the engine's list of those with a deadline.
    pub(super) is_timed: bool,
    has_heard: bool,
    attributes: QpAttributes,
    plan: QpPlan,
}

impl Qp {
    pub(super) fn new(
        number: u32,
        plan: QpPlan,
        resources: &mut Resources,
    ) -> std::io::Result<Self> {
        let attributes = QpAttributes::default();
        let terms = Terms::new(number, &plan, &attributes);
        Ok(Self {
            state: QpState::RESET,
            requester: Requester::new(plan.limits, plan.domain, resources.buffer)?,
            responder: Responder::default(),
            placer: Placer::new(&terms, resources.receives(plan.receives)),
            is_talking: false,
            posted_in: 0,
            is_ready: false,
            is_timed: false,
            has_heard: false,
            terms,
            attributes,
            plan,
        })
    }

    pub(super) fn query(&self) -> QpAttributes {
        QpAttributes {
            state: Some(self.state),
            awaits_drain: Some(self.requester.draining.is_some_and(|left| left > 0)),
            qkey: Some(self.terms.qkey),
            ..self.attributes.clone()
        }
    }

    /// It fails if the queue pair has, and the change is for one that works.
    pub(super) fn modify(&mut self, change: &QpAttributes, resources: &mut Resources) -> bool {
        let (from, to) = (self.state, change.state.unwrap_or(self.state));
        let is_bare = *change == QpAttributes { state: change.state, ..QpAttributes::default() };
        match to {
            QpState::RESET => self.reset(resources),
            QpState::ERR if is_bare => self.fail(Status::FLUSHED, resources),
            _ if from == QpState::ERR => return false,
            _ => {}
        }
        self.state = to;
        self.attributes.merge(change);
        self.terms = Terms::new(self.terms.number, &self.plan, &self.attributes);
        change.send_psn.inspect(|psn| self.requester.restart(*psn, resources.buffer));
        self.responder.expected = change.recv_psn.unwrap_or(self.responder.expected);
        self.responder.reserve(self.terms.responder_depth);
        change.initiator_depth.inspect(|depth| self.requester.fetches.reserve((*depth).into()));
        if to != QpState::SQD {
            self.requester.draining = None;
        } else if from != QpState::SQD {
            self.attributes.awaits_drain = change.awaits_drain;
            self.requester.start_drain();
        }
        true
    }

    /// Lets go of all work, with no completions.
    pub(super) fn reset(&mut self, resources: &mut Resources) {
        self.responder.close(&self.terms, resources);
        self.responder = Responder::default();
        self.requester.restart(0, resources.buffer);
        self.placer.release(resources.receives(self.terms.receives));
        self.has_heard = false;
    }

    /// Moves to ERR, or flushes what has been posted there. `status` is the oldest send request's.
    #[cold]
    pub(super) fn fail(&mut self, status: Status, resources: &mut Resources) {
        let was = std::mem::replace(&mut self.state, QpState::ERR);
        self.responder.close(&self.terms, resources);
        self.requester.flush(status, &self.terms, resources);
        self.placer.flush(&self.terms, resources);
        if was != QpState::ERR && resources.receives(self.terms.receives).is_shared() {
            (self.plan.notify)(EventKind::QP_LAST_WQE_REACHED);
        }
    }

    #[cold]
    fn fail_by_peer(&mut self, violation: Violation, resources: &mut Resources) {
        violation.event().inspect(|kind| (self.plan.notify)(*kind));
        self.fail(Status::FLUSHED, resources);
    }

    /// Whether a packet is of its service, and comes from its peer or has its key.
    #[inline]
    pub(super) fn accepts(&self, header: &Header, arrival: &Arrival) -> bool {
        accepts_packets(self.state)
            && header.opcode & !0x1f == service_bits(self.terms.service)
            && match self.terms.service {
                QpType::UD => header.qkey == self.terms.qkey,
                _ => arrival.source.ip() == self.terms.route.peer,
            }
    }

    /// Takes a packet of a connection.
    #[inline]
    pub(super) fn receive(&mut self, header: &Header, payload: &[u8], resources: &mut Resources) {
        let Self { terms, requester, responder, placer, .. } = self;
        if self.state == QpState::RTR && !std::mem::replace(&mut self.has_heard, true) {
            (self.plan.notify)(EventKind::COMM_EST);
        }
        if header.has(Traits::ANSWER) {
            if let Err(status) = requester.take_answer(header, payload, terms, resources) {
                self.fail(status, resources);
            }
        } else if terms.is_reliable() {
            if let Err(broken) = responder.take_request((header, payload), placer, terms, resources)
            {
                self.fail_by_peer(broken, resources);
            }
        } else {
            // An unreliable connection drops a broken message, and falls in with the next one.
            if header.psn != responder.expected || header.has(Traits::FIRST) {
                placer.abandon_message();
            }
            responder.expected = (header.psn + 1) & MASK_24;
            if placer.place(header, payload, terms, resources).is_err() {
                placer.abandon_message();
            }
        }
    }

    /// Takes a datagram's route header and payload, or drops them.
    pub(super) fn receive_datagram(
        &mut self,
        header: &Header,
        parts: [&[u8]; 2],
        resources: &mut Resources,
    ) {
        let _ = self.placer.place_datagram(header, parts, &self.terms, resources);
    }

    /// Sends one turn of what it has, and says whether there is more.
    #[inline]
    pub(super) fn transmit(&mut self, resources: &mut Resources) -> bool {
        if !accepts_packets(self.state) {
            return false;
        }
        if let Err(broken) = self.responder.respond(&mut self.placer, &self.terms, resources) {
            self.fail_by_peer(broken, resources);
        }
        let has_more = self.requester.transmit(&self.terms, resources).unwrap_or_else(|status| {
            self.fail(status, resources);
            false
        });
        // Last, as a burst may end in a shorter packet.
        self.responder.acknowledge(&self.terms, resources);
        if self.requester.draining == Some(0) && self.attributes.awaits_drain.take() == Some(true) {
            (self.plan.notify)(EventKind::SQ_DRAINED);
        }
        has_more || self.responder.owes_anything()
    }
}
