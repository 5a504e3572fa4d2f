//! The engine at work: packets in, packets out, and deadlines.

use super::engine::Engine;
use super::icrc::Envelope;
use super::outbox::Route;
use super::queue_pair::Qp;
use super::wire::{self, Header, Traits, opcode, service_bits};
use super::{NEVER, Nanos};
use crate::contract::{QpState, QpType, Status};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

/// This many requests fill a burst, so holding more back gains nothing.
const BATCH: usize = 64;
const MANAGEMENT_QP: u32 = 1;
const MANAGEMENT_QKEY: u32 = 0x8001_0000;
/// Further management datagrams are dropped until these have been taken.
const MAX_MADS: usize = 1024;

/// A management datagram.
pub type Mad = [u8; 256];

/// What a socket tells of a packet.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Where it came from.
    pub source: SocketAddr,
    /// Its IP traffic class.
    pub traffic_class: u8,
    /// What was left of its hop limit.
    pub hop_limit: u8,
}

/// The queue pairs that need attention.
pub(super) struct Agenda {
    ready: VecDeque<u32>,
    timed: Vec<u32>,
    /// No deadline of theirs is earlier.
    deadline: Nanos,
    /// Counts the times that the port has been attended to.
    turn: u64,
    /// The turn and the peer of the last reliable post.
    last_post: Option<(u64, IpAddr)>,
}

impl Default for Agenda {
    fn default() -> Self {
        Self {
            ready: VecDeque::new(),
            timed: Vec::new(),
            deadline: NEVER,
            turn: 1,
            last_post: None,
        }
    }
}

impl Agenda {
    pub(super) fn reserve(&mut self, qps: usize) {
        self.ready.reserve(qps - self.ready.len());
        self.timed.reserve(qps - self.timed.len());
    }

    #[inline]
    pub(super) fn enlist(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.is_ready, true) {
            self.ready.push_back(qp.terms.number);
        }
    }

    #[inline]
    fn watch(&mut self, qp: &mut Qp) {
        let deadline = qp.requester.deadline(&qp.terms);
        self.deadline = self.deadline.min(deadline);
        if deadline != NEVER && !std::mem::replace(&mut qp.is_timed, true) {
            self.timed.push(qp.terms.number);
        }
    }

    pub(super) fn forget(&mut self, qp: &Qp) {
        if qp.is_ready {
            self.ready.retain(|number| *number != qp.terms.number);
        }
        if qp.is_timed {
            self.timed.retain(|number| *number != qp.terms.number);
        }
    }
}

impl Engine {
    /// Tells it the time, which never goes back.
    #[inline]
    pub fn set_time(&mut self, now: Nanos) {
        self.resources.now = now;
    }

    /// When [`Self::expire`] may next have something to do.
    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.agenda.deadline
    }

    /// Whether [`Self::transmit`] may have something to send.
    #[inline]
    pub fn is_ready(&self) -> bool {
        !self.agenda.ready.is_empty()
    }

    /// How many packets of writes, reads and atomics it has served with no completion.
    pub(crate) fn one_sided(&self) -> u64 {
        self.resources.one_sided
    }

    /// Lets the staged send requests start, and says whether to transmit now. If not, earlier ones
    /// are still under way, and these may wait a moment for more to go with them.
    #[inline]
    pub fn submit(&mut self, number: u32) -> bool {
        let Some(qp) = self.qps.get_mut(&number) else { return false };
        qp.requester.submit();
        if qp.state == QpState::ERR {
            qp.fail(Status::FLUSHED, &mut self.resources);
            return false;
        }
        qp.is_talking = true;
        self.agenda.enlist(qp);
        let is_alone = match qp.terms.is_reliable() {
            true => {
                // Packets for one peer share a burst, whichever queue pairs they belong to.
                let post = Some((self.agenda.turn, qp.terms.route.peer));
                std::mem::replace(&mut self.agenda.last_post, post) != post
                    && qp.requester.acked == qp.requester.sent
            }
            false => std::mem::replace(&mut qp.posted_in, self.agenda.turn) != self.agenda.turn,
        };
        is_alone || qp.requester.unsent().is_multiple_of(BATCH) || self.agenda.ready.len() >= BATCH
    }

    /// Takes a UDP payload from anyone. `likely_id` is a guess at its IPv4 id.
    #[inline]
    pub fn receive(&mut self, arrival: &Arrival, packet: &[u8], likely_id: u16) {
        let Some((header, payload)) = wire::parse(packet) else { return };
        let envelope = Envelope {
            source: arrival.source.ip(),
            source_port: arrival.source.port(),
            destination: self.resources.outbox.address,
        };
        let Some(qp) = self.qps.get_mut(&header.qp_number) else {
            if let (Some(mads), Ok(mad)) = (&mut self.mads, Mad::try_from(payload))
                && (header.qp_number, header.qkey) == (MANAGEMENT_QP, MANAGEMENT_QKEY)
                && mads.len() < MAX_MADS
                && envelope.verify(packet, likely_id)
            {
                mads.push_back((envelope.source, mad));
            }
            return;
        };
        if !qp.accepts(&header, arrival) || !envelope.verify(packet, likely_id) {
            return;
        }
        if header.has(Traits::DETH) {
            let ip =
                envelope.route_header(packet.len(), [arrival.traffic_class, arrival.hop_limit]);
            qp.receive_datagram(&header, [&ip, payload], &mut self.resources);
        } else {
            qp.receive(&header, payload, &mut self.resources);
            self.agenda.enlist(qp);
        }
    }

    /// Acts on the deadlines that have passed. Give it the packets that have arrived first.
    #[inline]
    pub fn expire(&mut self) {
        self.agenda.turn += 1;
        if self.resources.now >= self.agenda.deadline {
            self.expire_due();
        }
    }

    fn expire_due(&mut self) {
        let Self { qps, resources, agenda, .. } = self;
        let mut timed = std::mem::take(&mut agenda.timed);
        agenda.deadline = NEVER;
        timed.retain(|number| {
            let Some(qp) = qps.get_mut(number) else { return false };
            if qp.requester.deadline(&qp.terms) <= resources.now {
                if let Err(status) = qp.requester.expire(&qp.terms, resources) {
                    qp.fail(status, resources);
                }
                agenda.enlist(qp);
            }
            let deadline = qp.requester.deadline(&qp.terms);
            agenda.deadline = agenda.deadline.min(deadline);
            qp.is_timed = deadline != NEVER;
            qp.is_timed
        });
        agenda.timed = timed;
    }

    /// Gives each queue pair a turn at sending.
    ///
    /// With `awaits_replies`, one whose program tends to reply keeps a lone acknowledgement until the
    /// next call, so that the reply can carry it.
    #[inline]
    pub fn transmit(&mut self, awaits_replies: bool) {
        for _ in 0..self.agenda.ready.len() {
            let number = self.agenda.ready.pop_front();
            let Some(qp) = number.and_then(|number| self.qps.get_mut(&number)) else { continue };
            let is_lone_ack = qp.responder.owes_only_an_ack() && qp.requester.unsent() == 0;
            let keeps_ack = is_lone_ack && awaits_replies && qp.is_talking;
            qp.is_talking &= keeps_ack || !is_lone_ack;
            qp.is_ready = false;
            if keeps_ack || qp.transmit(&mut self.resources) {
                self.agenda.enlist(qp);
            }
            self.agenda.watch(qp);
        }
        self.resources.outbox.flush();
    }

    /// Keeps the datagrams for queue pair 1 from now on.
    pub fn listen_for_mads(&mut self) {
        self.mads.get_or_insert_with(|| VecDeque::with_capacity(MAX_MADS));
    }

    /// Whether [`Self::take_mad`] has one.
    #[inline]
    pub fn has_mads(&self) -> bool {
        self.mads.as_ref().is_some_and(|mads| !mads.is_empty())
    }

    /// The oldest datagram for queue pair 1, and its source.
    pub fn take_mad(&mut self) -> Option<(IpAddr, Mad)> {
        self.mads.as_mut()?.pop_front()
    }

    /// Sends a datagram from queue pair 1 to the peer's.
    pub fn send_mad(&mut self, route: &Route, mad: &Mad) {
        let header = Header {
            opcode: service_bits(QpType::UD) | opcode::SEND_ONLY,
            qp_number: MANAGEMENT_QP,
            source_qp: MANAGEMENT_QP,
            qkey: MANAGEMENT_QKEY,
            ..Header::default()
        };
        self.resources.outbox.push_with(route, &header, mad.len(), |payload| {
            payload.copy_from_slice(mad);
            true
        });
    }
}
