//! The reliable responder: it runs each request once and in order, and answers.

use super::engine::Resources;
use super::placement::{MALFORMED, Placer, Refusal};
use super::queue_pair::Terms;
use super::requests::FLUSH_WHOLE_REGISTRATION;
use super::wire::{Header, MASK_24, Traits, opcode, syndrome};
use crate::contract::{Access, Placement, RemoteAddress, Status};
use crate::soft::{Rights, Violation};
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

/// Half of all sequence numbers lie ahead, and the others are duplicates.
const HALF: u32 = 1 << 23;
const MAX_READ: u32 = 1 << 31;
/// The packets of responses that go before the port's other work gets a turn.
const TURN: usize = 64;

fn distance(from: u32, to: u32) -> u32 {
    to.wrapping_sub(from) & MASK_24
}

/// The packets of responses that may go between two turns, as all others wait meanwhile.
const AT_ONCE: usize = 512;

/// What is left of the response to a read or an atomic.
#[derive(Clone, Copy, Default)]
struct Response {
    psn: u32,
    from: RemoteAddress,
    left: u32,
    has_begun: bool,
    /// A request that comes again may have lost its rights since, which is no fault.
    is_repeat: bool,
    old_value: Option<u64>,
}

#[derive(Default)]
pub(super) struct Responder {
    pub(super) expected: u32,
    messages: u32,
    /// The last packet of a send or a write that was taken. Only such a packet is acknowledged, as
    /// rxe would take an acknowledgement of a read for its data.
    last_pushed: Option<u32>,
    /// The syndrome that it has yet to send.
    owed: Option<u8>,
    /// It has asked for the expected packet, and says nothing more until that comes.
    has_asked: bool,
    responses: VecDeque<Response>,
    /// Their packets since its last turn.
    responded: usize,
    /// The latest atomics and their results, for when one comes again.
    atomics: VecDeque<(u32, u64)>,
}

impl Responder {
    /// Makes room for this many reads and atomics.
    pub(super) fn reserve(&mut self, depth: u8) {
        self.responses.reserve(usize::from(depth).saturating_sub(self.responses.len()));
        self.atomics.reserve(usize::from(depth).saturating_sub(self.atomics.len()));
    }

    #[inline]
    pub(super) fn owes_anything(&self) -> bool {
        self.owed.is_some() || !self.responses.is_empty()
    }

    #[inline]
    pub(super) fn owes_only_an_ack(&self) -> bool {
        self.owed == Some(syndrome::ACK) && self.responses.is_empty()
    }

    /// After an error, which the peer has been told of, the queue pair must fail.
    #[inline]
    pub(super) fn take_request(
        &mut self,
        (header, payload): (&Header, &[u8]),
        placer: &mut Placer,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Violation> {
        let is_push = header.has(Traits::SEND | Traits::WRITE);
        let outcome = match distance(self.expected, header.psn) {
            0 if is_push => placer.place(header, payload, terms, resources).map(|()| {
                self.last_pushed = Some(header.psn);
                self.advance(1, header.has(Traits::LAST));
                if header.wants_ack {
                    self.owed.get_or_insert(syndrome::ACK);
                }
            }),
            0 => self.run_fetch(header, payload, placer, terms, resources),
            1..HALF => {
                if !std::mem::replace(&mut self.has_asked, true) {
                    self.owed = Some(syndrome::OUT_OF_SEQUENCE);
                }
                Ok(())
            }
            _ if is_push => {
                self.owed.get_or_insert(syndrome::ACK);
                Ok(())
            }
            _ => {
                self.repeat_fetch(header, terms);
                Ok(())
            }
        };
        match outcome {
            // At once, so that a read of a usual size does not see the writes behind it.
            Ok(()) if !is_push && self.responded < AT_ONCE => {
                return self.respond(placer, terms, resources);
            }
            Ok(()) => {}
            Err(Refusal::NotReady) => {
                (self.owed, self.has_asked) = (Some(syndrome::NOT_READY | terms.rnr_timer), true);
            }
            Err(Refusal::Broke(violation)) => {
                return Err(self.refuse(header.psn, violation, terms, resources));
            }
        }
        Ok(())
    }

    #[inline]
    fn advance(&mut self, packets: u32, ends_message: bool) {
        self.expected = self.expected.wrapping_add(packets) & MASK_24;
        self.messages = self.messages.wrapping_add(ends_message.into());
        self.has_asked = false;
        // A report of a gap still goes out, as the packets behind the gap were dropped.
        self.owed.take_if(|owed| *owed & syndrome::KIND == syndrome::NOT_READY);
    }

    fn run_fetch(
        &mut self,
        header: &Header,
        payload: &[u8],
        placer: &mut Placer,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Refusal> {
        let Header { psn, remote: place, length, operand, .. } = *header;
        let depth = usize::from(terms.responder_depth);
        if placer.is_mid_message() || depth == 0 {
            return Err(MALFORMED);
        } else if self.responses.len() >= depth {
            // Repeated responses may fill the queue, so this is treated as a loss.
            return Ok(());
        }
        let (keys, remote) = (&resources.keys, &mut placer.remote);
        let require = |access, is_valid: bool| {
            (is_valid && terms.access.contains(access)).then_some(()).ok_or(MALFORMED)
        };
        let (mut response, denied) =
            (Response { psn, ..Response::default() }, Violation::RemoteKey);
        match header.opcode {
            opcode::READ => {
                require(Access::REMOTE_READ, length <= MAX_READ)?;
                if length > 0 {
                    remote.locate(keys, Rights::REMOTE_READ, place, length).ok_or(denied)?;
                }
                (response.from, response.left) = (place, length);
            }
            opcode::FLUSH => {
                let placement = header.flush & 0xf;
                require(Access::FLUSH_GLOBAL, placement == Placement::Global as u32)?;
                let length = if header.flush & FLUSH_WHOLE_REGISTRATION == 0 { length } else { 0 };
                remote
                    .locate(keys, Rights::to_flush(Placement::Global), place, length)
                    .ok_or(denied)?;
                fence(Ordering::SeqCst);
            }
            opcode::ATOMIC_WRITE => {
                require(Access::REMOTE_WRITE, length == 8 && place.address.is_multiple_of(8))?;
                let value = u64::from_ne_bytes(payload.try_into().map_err(|_| MALFORMED)?);
                let word = remote.word(keys, Rights::REMOTE_WRITE, place).ok_or(denied)?;
                word.store(value, Ordering::Release);
            }
            atomic => {
                require(Access::REMOTE_ATOMIC, place.address.is_multiple_of(8))?;
                let word = remote.word(keys, Rights::REMOTE_ATOMIC, place).ok_or(denied)?;
                let order = Ordering::SeqCst;
                let (Ok(old) | Err(old)) = match atomic {
                    opcode::FETCH_ADD => Ok(word.fetch_add(operand, order)),
                    _ => word.compare_exchange(header.compare, operand, order, order),
                };
                if self.atomics.len() >= depth {
                    self.atomics.pop_front();
                }
                self.atomics.push_back((psn, old));
                response.old_value = Some(old);
            }
        }
        resources.one_sided += 1;
        self.advance(terms.packets(response.left), true);
        // The response acknowledges all before it.
        self.owed.take_if(|owed| *owed == syndrome::ACK);
        self.responses.push_back(response);
        Ok(())
    }

    /// Answers again without running again. Only a read goes back to memory.
    fn repeat_fetch(&mut self, header: &Header, terms: &Terms) {
        let (psn, expected) = (header.psn, self.expected);
        let mut response = Response { psn, is_repeat: true, ..Response::default() };
        if header.opcode == opcode::READ {
            let is_past = terms.packets(header.length) <= distance(psn, expected);
            if !is_past || !terms.access.contains(Access::REMOTE_READ) {
                return;
            }
            (response.from, response.left) = (header.remote, header.length);
        } else if header.has(Traits::ATOMIC_ETH) {
            let Some((_, old)) = self.atomics.iter().rfind(|(done, _)| *done == psn) else {
                return;
            };
            response.old_value = Some(*old);
        }
        // The requester has gone back, and will ask for the later ones again.
        self.responses.retain(|queued| distance(queued.psn, expected) > distance(psn, expected));
        if self.responses.len() < terms.responder_depth.into() {
            self.responses.push_back(response);
        }
    }

    /// Sends one turn of responses. An error is as for [`Self::take_request`].
    pub(super) fn respond(
        &mut self,
        placer: &mut Placer,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Violation> {
        for _ in 0..TURN {
            let Some(&response) = self.responses.front() else { break };
            self.responded += 1;
            let Response { psn, from, left, .. } = response;
            let length = left.min(terms.mtu());
            let opcode = match (response.has_begun, length == left) {
                _ if response.old_value.is_some() => opcode::ATOMIC_ACKNOWLEDGE,
                (false, false) => opcode::RESPONSE_FIRST,
                (true, false) => opcode::RESPONSE_MIDDLE,
                (true, true) => opcode::RESPONSE_LAST,
                (false, true) => opcode::RESPONSE_ONLY,
            };
            let operand = response.old_value.unwrap_or(0);
            let header = Header { opcode, operand, ..self.answer(psn, syndrome::ACK, terms) };
            let Resources { outbox, keys, .. } = resources;
            let read = |to: &mut [u8]| placer.remote.read(keys, from, to);
            let is_sent = outbox.push_with(&terms.route, &header, length as usize, read);
            if !is_sent && !response.is_repeat {
                return Err(self.refuse(psn, Violation::RemoteKey, terms, resources));
            } else if !is_sent || length == left {
                self.responses.pop_front();
            } else {
                self.responses[0] = Response {
                    psn: (psn + 1) & MASK_24,
                    from: RemoteAddress { address: from.address + u64::from(length), ..from },
                    left: left - length,
                    has_begun: true,
                    ..response
                };
            }
        }
        Ok(())
    }

    /// Sends the acknowledgement that it owes, unless responses have to go first.
    #[inline]
    pub(super) fn acknowledge(&mut self, terms: &Terms, resources: &mut Resources) {
        self.responded = 0;
        let Some(owed) = self.owed.take_if(|_| self.responses.is_empty()) else { return };
        let psn = if owed == syndrome::ACK { self.last_pushed } else { Some(self.expected) };
        psn.inspect(|psn| resources.outbox.push(&terms.route, &self.answer(*psn, owed, terms)));
    }

    #[inline]
    fn answer(&self, psn: u32, syndrome: u8, terms: &Terms) -> Header {
        let (opcode, msn) = (opcode::ACKNOWLEDGE, self.messages);
        Header { opcode, syndrome, msn, ..terms.header(psn, false) }
    }

    #[cold]
    fn refuse(
        &mut self,
        psn: u32,
        violation: Violation,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Violation {
        let syndrome = match violation.at_requester() {
            Status::REMOTE_INVALID_REQUEST => syndrome::INVALID_REQUEST,
            Status::REMOTE_ACCESS => syndrome::REMOTE_ACCESS,
            _ => syndrome::REMOTE_OPERATION,
        };
        self.owed = None;
        resources.outbox.push(&terms.route, &self.answer(psn, syndrome, terms));
        violation
    }

    /// Says what it owes, and then falls silent.
    pub(super) fn close(&mut self, terms: &Terms, resources: &mut Resources) {
        self.acknowledge(terms, resources);
        self.owed = None;
        self.responses.clear();
    }
}
