//! What a requester makes of acknowledgements and responses.

use super::engine::Resources;
use super::queue_pair::Terms;
use super::requester::{Requester, Wait};
use super::requests::Class;
use super::wire::{Header, MASK_24, Traits, opcode, syndrome};
use crate::contract::{RnrTimer, SendOperation as Op, Status};
use crate::soft::Violation;

/// Seven RNR retries mean for ever.
const ENDLESS: u8 = 7;

impl Requester {
    /// An error is the oldest request's.
    #[inline]
    pub(super) fn take_answer(
        &mut self,
        header: &Header,
        payload: &[u8],
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Status> {
        let before = self.acked;
        let psn = before + u64::from(header.psn.wrapping_sub(before as u32) & MASK_24);
        let is_bare = header.opcode == opcode::ACKNOWLEDGE;
        let is_gap = is_bare && header.syndrome == syndrome::OUT_OF_SEQUENCE;
        // A gap may have closed before it was reported, and then lies just past the flight.
        if psn >= self.sent + u64::from(is_gap) {
            return Ok(());
        }
        let is_positive = !header.has(Traits::AETH) || header.syndrome & syndrome::KIND == 0;
        let is_in_order =
            self.acknowledge(psn + u64::from(is_bare && is_positive), terms, resources);
        if is_in_order && is_positive && !is_bare {
            self.take_response(header, payload, terms, resources)?;
        }
        if self.acked != before {
            self.note_progress(self.acked - before, resources);
        }
        let is_not_ready = header.syndrome & syndrome::KIND == syndrome::NOT_READY;
        match header.syndrome {
            _ if is_positive && is_in_order => {}
            _ if is_positive || is_gap || is_not_ready && !is_in_order => self.recover(),
            code if is_not_ready => self.pause(code & !syndrome::KIND, terms, resources)?,
            fatal => return Err(self.take_refusal(psn, fatal, terms, resources)),
        }
        Ok(())
    }

    /// Makes the request that the peer refused the oldest, and gives its status. Any before it wait
    /// behind a lost response, which a failed peer does not repeat, so they are flushed.
    #[cold]
    fn take_refusal(
        &mut self,
        psn: u64,
        syndrome: u8,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Status {
        while let Some(packets) = self.oldest().map(|(oldest, _)| oldest.packets(terms))
            && self.head + packets <= psn
        {
            self.acked = self.head + packets;
            self.complete(Status::FLUSHED, terms, resources);
        }
        match syndrome {
            syndrome::INVALID_REQUEST => Status::REMOTE_INVALID_REQUEST,
            syndrome::REMOTE_ACCESS => Status::REMOTE_ACCESS,
            syndrome::REMOTE_OPERATION => Status::REMOTE_OPERATION,
            _ => Status::BAD_RESPONSE,
        }
    }

    /// Takes the packets before `end` as delivered. It fails at a fetch, whose own answer is lost.
    #[inline]
    fn acknowledge(&mut self, end: u64, terms: &Terms, resources: &mut Resources) -> bool {
        while self.acked < end {
            let head = self.head;
            let after = match self.oldest() {
                Some((oldest, _)) if oldest.class() == Class::Push => head + oldest.packets(terms),
                _ => return false,
            };
            self.acked = end.min(after);
            if self.acked == after {
                self.complete(Status::SUCCESS, terms, resources);
            }
        }
        true
    }

    /// Takes the response to the oldest packet, which must bring exactly what was asked for.
    #[inline]
    fn take_response(
        &mut self,
        header: &Header,
        payload: &[u8],
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Status> {
        let packet = self.acked - self.head;
        let (oldest, local) = self.oldest().ok_or(Status::BAD_RESPONSE)?;
        let offset = (packet << terms.mtu_shift) as u32;
        let old_value = header.operand.to_ne_bytes();
        let bytes = match (oldest.work.header.operation, header.has(Traits::ATOMIC_AETH)) {
            (Op::FetchAdd { .. } | Op::CompareSwap { .. }, true) => &old_value,
            (Op::Read { .. } | Op::Flush { .. } | Op::AtomicWrite { .. }, false) => payload,
            _ => return Err(Status::BAD_RESPONSE),
        };
        if bytes.len() != (oldest.work.length - offset).min(terms.mtu()) as usize {
            return Err(Status::BAD_RESPONSE);
        } else if !local.scatter(&resources.keys, oldest.pieces, offset, bytes) {
            return Err(Violation::LocalKey.at_requester());
        }
        let is_last = packet + 1 == oldest.packets(terms);
        self.acked += 1;
        if is_last {
            self.complete(Status::SUCCESS, terms, resources);
        }
        Ok(())
    }

    #[inline]
    fn note_progress(&mut self, packets: u64, resources: &Resources) {
        self.window.advance(self.acked, packets, resources.now);
        let since = (self.acked < self.sent).then_some(resources.now);
        self.wait = Wait { since, ..Wait::default() };
        while self.fetches.pop_front_if(|end| *end <= self.acked).is_some() {}
        // An earlier try has got further than this one.
        if self.next.psn < self.acked {
            self.rewind();
        }
    }

    /// Goes back after a sign of loss.
    fn recover(&mut self) {
        if self.acked < self.sent && !std::mem::replace(&mut self.wait.has_rewound, true) {
            self.window.back_off(self.acked, self.sent);
            self.rewind();
        }
    }

    /// Waits for the peer to post a receive.
    fn pause(&mut self, timer: u8, terms: &Terms, resources: &Resources) -> Result<(), Status> {
        if self.wait.paused_until.is_some() {
            return Ok(());
        } else if terms.rnr_retries != ENDLESS && self.wait.rnr_retries >= terms.rnr_retries {
            return Err(Status::RNR_RETRY_EXCEEDED);
        }
        let delay = RnrTimer::from_code(timer).ok_or(Status::BAD_RESPONSE)?.duration();
        self.wait = Wait {
            paused_until: Some(resources.now + delay.as_nanos() as u64),
            rnr_retries: self.wait.rnr_retries.saturating_add(1),
            // rxe goes on to report the packets behind that one as out of sequence.
            has_rewound: true,
            ..Wait::default()
        };
        self.window.back_off(self.acked, self.sent);
        self.rewind();
        Ok(())
    }
}
