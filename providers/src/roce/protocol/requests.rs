//! The packets of one send request.
#![allow(unsafe_code)]

use super::engine::Resources;
use super::memory::Local;
use super::queue_pair::Terms;
use super::wire::{Header, opcode};
use crate::contract::{
    FlushExtent, RemoteAddress, SendFlags, SendOperation as Op, Sge, Status, copy_shared,
};
use crate::soft::{Rights, Violation, Work, effective_qkey};
use std::ptr;

/// A read is asked for in parts of this many packets, as its answers come with no flow control.
/// The parts are the same in every try, since a responder repeats only what it was once asked for.
const READ_PART: u64 = 32;
pub(super) const FLUSH_WHOLE_REGISTRATION: u32 = 1 << 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// A send or a write. Any later answer acknowledges it.
    Push,
    /// It needs an answer of its own, and counts against the read depth.
    Fetch,
    /// It sends nothing.
    Local,
}

#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) work: &'a Work,
    pub(super) pieces: &'a [Sge],
}

impl Request<'_> {
    #[inline]
    pub(super) fn class(&self) -> Class {
        match self.work.header.operation {
            Op::Send { .. } | Op::Write { .. } | Op::SendTo { .. } | Op::SendInvalidate { .. } => {
                Class::Push
            }
            Op::Bind(_) | Op::Invalidate { .. } => Class::Local,
            _ => Class::Fetch,
        }
    }

    /// The sequence numbers that it takes, unless it is local.
    #[inline]
    pub(super) fn packets(&self, terms: &Terms) -> u64 {
        terms.packets(self.work.length).into()
    }

    /// The packets that go, or are asked for, together with this one: from the first to the end.
    #[inline]
    pub(super) fn part(&self, terms: &Terms, packet: u64) -> (u64, u64) {
        if self.class() == Class::Push {
            return (packet, packet + 1);
        }
        let start = packet - packet % READ_PART;
        (start, self.packets(terms).min(start + READ_PART))
    }

    /// Sends its packet with this index. `header` brings the sequence number and the wish for an answer.
    #[inline]
    pub(super) fn emit(
        &self,
        packet: u64,
        mut header: Header,
        (terms, local): (&Terms, &mut Local),
        Resources { keys, outbox, routes, .. }: &mut Resources,
    ) -> Result<(), Status> {
        let Self { work, pieces } = *self;
        let offset = (packet << terms.mtu_shift) as u32;
        let (rest, is_inline) = (work.length - offset, work.has(SendFlags::INLINE));
        let (is_first, is_last, is_push) =
            (packet == 0, rest <= terms.mtu(), self.class() == Class::Push);
        // Nothing moves for a request with a bad key. A lone packet's copy makes that check itself.
        if is_first && !is_inline && !(is_push && is_last) {
            let needed = if is_push { Rights::LOCAL_READ } else { Rights::LOCAL_WRITE };
            if !pieces.iter().all(|piece| local.allows(keys, needed, *piece)) {
                return Err(Violation::LocalKey.at_requester());
            }
        }
        let mut route = &terms.route;
        let mut part = |first, imm: Option<u32>| {
            header.word = imm.unwrap_or(0);
            header.is_solicited = is_last
                && work.has(SendFlags::SOLICITED)
                && (first == opcode::SEND_FIRST || imm.is_some());
            opcode::of_part(first, is_first, is_last, imm.is_some())
        };
        header.opcode |= match work.header.operation {
            Op::Send { imm } => part(opcode::SEND_FIRST, imm),
            Op::Write { to, imm } => {
                (header.remote, header.length) = (to, work.length);
                part(opcode::WRITE_FIRST, imm)
            }
            Op::SendTo { .. } if !is_last => return Err(Violation::DatagramTooLong.at_requester()),
            Op::SendTo { to, imm } => {
                route = routes.get(to.handle as usize).ok_or(Status::LOCAL_OPERATION)?;
                (header.qp_number, header.source_qp) = (to.qp_number, terms.number);
                header.qkey = effective_qkey(to.qkey, terms.qkey);
                part(opcode::SEND_FIRST, imm)
            }
            Op::SendInvalidate { key } => {
                let plain = part(opcode::SEND_FIRST, None);
                header.word = key.0;
                match (is_first, is_last) {
                    (true, true) => opcode::SEND_ONLY_INVALIDATE,
                    (false, true) => opcode::SEND_LAST_INVALIDATE,
                    _ => plain,
                }
            }
            Op::Read { from } => {
                let address = from.address.wrapping_add(offset.into());
                let asked = (self.part(terms, packet).1 - packet) << terms.mtu_shift;
                header.remote = RemoteAddress { address, ..from };
                header.length = rest.min(asked as u32);
                opcode::READ
            }
            Op::FetchAdd { word, add } => {
                (header.remote, header.operand) = (word, add);
                opcode::FETCH_ADD
            }
            Op::CompareSwap { word, expected, new } => {
                (header.remote, header.operand, header.compare) = (word, new, expected);
                opcode::COMPARE_SWAP
            }
            Op::Flush { at, extent, placement } => {
                (header.remote, header.flush) = (at, placement as u32);
                match extent {
                    FlushExtent::Bytes(length) => header.length = length,
                    FlushExtent::Registration => header.flush |= FLUSH_WHOLE_REGISTRATION,
                }
                opcode::FLUSH
            }
            Op::AtomicWrite { word, value } => {
                (header.opcode, header.remote, header.length) = (opcode::ATOMIC_WRITE, word, 8);
                outbox.push_with(route, &header, 8, |payload| {
                    payload.copy_from_slice(&value.to_ne_bytes());
                    true
                });
                return Ok(());
            }
            Op::Bind(_) | Op::Invalidate { .. } => return Err(Status::LOCAL_OPERATION),
        };
        let length = if is_push { rest.min(terms.mtu()) } else { 0 };
        let is_sent = outbox.push_with(route, &header, length as usize, |payload| match pieces {
            [piece] if is_inline => {
                let from = ptr::with_exposed_provenance::<u8>(piece.address as usize);
                // SAFETY: the piece is the queue's own copy, and has the request's length.
                unsafe {
                    copy_shared(from.add(offset as usize), payload.as_mut_ptr(), payload.len())
                };
                true
            }
            _ => local.gather(keys, pieces, offset, payload),
        });
        if is_sent { Ok(()) } else { Err(Violation::LocalKey.at_requester()) }
    }
}
