//! Puts the packets of sends and writes into memory, and completes receives.

use super::engine::Resources;
use super::memory::{Local, Remote};
use super::queue_pair::Terms;
use super::receives::{Receive, Receives};
use super::wire::{Header, Traits};
use crate::contract::{
    Access, Opcode, Origin, RemoteAddress, RemoteKey, Sge, Status, WorkCompletion,
};
use crate::soft::{HEADER_BYTES, Rights, Violation};

/// Why a packet was not taken.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    NotReady,
    Broke(Violation),
}

impl From<Violation> for Refusal {
    fn from(violation: Violation) -> Self {
        Self::Broke(violation)
    }
}

/// A packet that breaks the rules of the transport is an invalid request too.
pub(super) const MALFORMED: Refusal = Refusal::Broke(Violation::OperationForbidden);

/// A message whose last packet is still to come.
#[derive(Clone, Copy)]
struct Message {
    /// Of a write: where it starts, and its length.
    target: Option<(RemoteAddress, u32)>,
    placed: u32,
}

pub(super) struct Placer {
    message: Option<Message>,
    /// The receive in use. If its message is lost, it serves the next.
    receive: Option<Receive>,
    pieces: Vec<Sge>,
    local: Local,
    pub(super) remote: Remote,
}

impl Placer {
    pub(super) fn new(terms: &Terms, receives: &Receives) -> Self {
        Self {
            message: None,
            receive: None,
            pieces: Vec::with_capacity(receives.max_pieces as usize),
            local: Local::new(receives.domain),
            remote: Remote::new(terms.number, terms.domain),
        }
    }

    pub(super) fn is_mid_message(&self) -> bool {
        self.message.is_some()
    }

    pub(super) fn abandon_message(&mut self) {
        self.message = None;
    }

    /// Takes the next packet of a send or a write. A refused one leaves the message where it was.
    #[inline]
    pub(super) fn place(
        &mut self,
        header: &Header,
        payload: &[u8],
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Refusal> {
        let (is_write, is_last) = (header.has(Traits::WRITE), header.has(Traits::LAST));
        let length = payload.len() as u32;
        let Message { target, placed } = match (self.message, header.has(Traits::FIRST)) {
            (None, true) => {
                Message { target: is_write.then_some((header.remote, header.length)), placed: 0 }
            }
            (Some(message), false) if message.target.is_some() == is_write => message,
            _ => return Err(MALFORMED),
        };
        let end = placed.checked_add(length).ok_or(MALFORMED)?;
        if length > terms.mtu() || !is_last && length < terms.mtu() {
            return Err(MALFORMED);
        }
        if let Some((start, total)) = target {
            let fits = if is_last { end == total } else { end < total };
            if !fits || !terms.access.contains(Access::REMOTE_WRITE) {
                return Err(MALFORMED);
            }
            // No byte moves for a write that would run out of its rights.
            if placed == 0 && !is_last {
                let whole = self.remote.locate(&resources.keys, Rights::REMOTE_WRITE, start, total);
                whole.ok_or(Violation::RemoteKey)?;
            }
            if header.has(Traits::IMM) {
                self.claim(terms, resources)?;
            } else {
                resources.one_sided += 1;
            }
            let to = RemoteAddress { address: start.address.wrapping_add(placed.into()), ..start };
            if !self.remote.write(&resources.keys, to, payload) {
                return Err(Violation::RemoteKey.into());
            }
        } else {
            self.fill(placed, payload, terms, resources)?;
            if header.has(Traits::IETH) && !self.remote.invalidate(&resources.keys, header.word) {
                return Err(Violation::RemoteKey.into());
            }
        }
        self.message = (!is_last).then_some(Message { target, placed: end });
        if is_last && (!is_write || header.has(Traits::IMM)) {
            self.complete(header, end, terms, resources);
        }
        Ok(())
    }

    pub(super) fn place_datagram(
        &mut self,
        header: &Header,
        [route_header, payload]: [&[u8]; 2],
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Refusal> {
        self.fill(HEADER_BYTES, payload, terms, resources)?;
        self.fill(0, route_header, terms, resources)?;
        self.complete(header, HEADER_BYTES + payload.len() as u32, terms, resources);
        Ok(())
    }

    #[inline]
    fn claim(&mut self, terms: &Terms, resources: &mut Resources) -> Result<Receive, Refusal> {
        if self.receive.is_none() {
            self.receive = resources.receives(terms.receives).take(&mut self.pieces);
        }
        self.receive.ok_or(Refusal::NotReady)
    }

    #[inline]
    fn fill(
        &mut self,
        offset: u32,
        bytes: &[u8],
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Refusal> {
        let room = self.claim(terms, resources)?.length;
        let violation = if u64::from(offset) + bytes.len() as u64 > room.into() {
            Violation::ReceiveTooShort
        } else if !self.local.scatter(&resources.keys, &self.pieces, offset, bytes) {
            Violation::ReceiveKey
        } else {
            return Ok(());
        };
        violation.at_receive().inspect(|status| self.fail_receive(*status, terms, resources));
        Err(violation.into())
    }

    #[inline]
    fn complete(&mut self, header: &Header, length: u32, terms: &Terms, resources: &mut Resources) {
        let Some(receive) = self.receive.take() else { return };
        let has_imm = header.has(Traits::IMM);
        let completion = WorkCompletion {
            id: receive.id,
            opcode: if header.has(Traits::WRITE) { Opcode::RECV_WRITE_IMM } else { Opcode::RECV },
            byte_len: length,
            imm: if has_imm { header.word } else { 0 },
            has_imm,
            qp_number: terms.number,
            invalidated: header.has(Traits::IETH).then_some(RemoteKey(header.word)),
            origin: Origin {
                qp_number: header.source_qp,
                has_header: header.has(Traits::DETH),
                ..Origin::default()
            },
            ..WorkCompletion::default()
        };
        resources.cq(terms.recv_cq).push(completion, header.is_solicited);
    }

    fn fail_receive(&mut self, status: Status, terms: &Terms, resources: &mut Resources) {
        let Some(Receive { id, .. }) = self.receive.take() else { return };
        let (opcode, qp_number) = (Opcode::RECV, terms.number);
        let completion = WorkCompletion { id, status, opcode, qp_number, ..Default::default() };
        resources.cq(terms.recv_cq).push(completion, true);
    }

    /// Flushes the receive in use, and all those of a queue that is not shared.
    pub(super) fn flush(&mut self, terms: &Terms, resources: &mut Resources) {
        self.fail_receive(Status::FLUSHED, terms, resources);
        while !resources.receives(terms.receives).is_shared()
            && self.claim(terms, resources).is_ok()
        {
            self.fail_receive(Status::FLUSHED, terms, resources);
        }
    }

    /// Drops the receives of its own queue, or returns the one that it took from a shared one.
    pub(super) fn release(&mut self, receives: &mut Receives) {
        match (self.receive.take(), receives.is_shared()) {
            (Some(receive), true) => receives.put_back(receive, &self.pieces),
            (None, true) => {}
            (_, false) => receives.clear(),
        }
        self.message = None;
    }
}
