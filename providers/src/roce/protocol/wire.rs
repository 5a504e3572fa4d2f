//! The transport headers of InfiniBand, as RoCEv2 carries them in a UDP datagram.

use crate::contract::{QpType, RemoteAddress, RemoteKey};

/// The UDP port that every packet goes to.
pub const UDP_PORT: u16 = 4791;
/// Sequence numbers and queue pair numbers have 24 bits.
pub const MASK_24: u32 = (1 << 24) - 1;
/// The longest payload.
pub const MAX_PAYLOAD: usize = 4096;
/// The length of the checksum that ends a packet.
pub const ICRC_BYTES: usize = 4;
pub(super) const BASE_BYTES: usize = 12;
/// No packet is longer. The longest headers are those of an atomic.
pub const MAX_PACKET: usize = BASE_BYTES + 28 + MAX_PAYLOAD + ICRC_BYTES;
/// The only partition, with full membership.
pub const DEFAULT_PKEY: u16 = 0xffff;

/// The low five bits of an opcode. The others name the service.
#[allow(missing_docs)]
pub mod opcode {
    pub const SEND_FIRST: u8 = 0x00;
    pub const SEND_ONLY: u8 = 0x04;
    pub const WRITE_FIRST: u8 = 0x06;
    pub const READ: u8 = 0x0c;
    pub const RESPONSE_FIRST: u8 = 0x0d;
    pub const RESPONSE_MIDDLE: u8 = 0x0e;
    pub const RESPONSE_LAST: u8 = 0x0f;
    pub const RESPONSE_ONLY: u8 = 0x10;
    pub const ACKNOWLEDGE: u8 = 0x11;
    pub const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
    pub const COMPARE_SWAP: u8 = 0x13;
    pub const FETCH_ADD: u8 = 0x14;
    pub const SEND_LAST_INVALIDATE: u8 = 0x16;
    pub const SEND_ONLY_INVALIDATE: u8 = 0x17;
    pub const FLUSH: u8 = 0x1c;
    pub const ATOMIC_WRITE: u8 = 0x1d;

    /// A packet of a send or a write, whose opcodes count from `first` in the same order.
    pub const fn of_part(first: u8, is_first: bool, is_last: bool, has_imm: bool) -> u8 {
        match (is_first, is_last) {
            (true, false) => first,
            (false, false) => first + 1,
            (false, true) => first + 2 + has_imm as u8,
            (true, true) => first + 4 + has_imm as u8,
        }
    }
}

/// What an acknowledgement says.
#[allow(missing_docs)]
pub mod syndrome {
    /// The bits that tell the three kinds apart.
    pub const KIND: u8 = 0xe0;
    /// Success. The low bits say that no credits are counted.
    pub const ACK: u8 = 0x1f;
    /// No receive is posted. The low bits are the code of the delay.
    pub const NOT_READY: u8 = 0x20;
    pub const OUT_OF_SEQUENCE: u8 = 0x60;
    pub const INVALID_REQUEST: u8 = 0x61;
    pub const REMOTE_ACCESS: u8 = 0x62;
    pub const REMOTE_OPERATION: u8 = 0x63;
}

bitflags::bitflags! {
    /// What an opcode implies: the packet's role, and the headers that follow the base header.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Traits: u16 {
        const FIRST = 1 << 0;
        const LAST = 1 << 1;
        const PAYLOAD = 1 << 2;
        const SEND = 1 << 3;
        const WRITE = 1 << 4;
        const ANSWER = 1 << 5;
        const DETH = 1 << 6;
        const FETH = 1 << 7;
        const RETH = 1 << 8;
        const ATOMIC_ETH = 1 << 9;
        const AETH = 1 << 10;
        const ATOMIC_AETH = 1 << 11;
        const IMM = 1 << 12;
        const IETH = 1 << 13;
    }
}

const UC: u8 = 0x20;
const UD: u8 = 0x60;

/// The traits of each opcode, and the length of its headers. An unknown one has no traits.
static LAYOUTS: [(Traits, u8); 256] = {
    let mut table = [(Traits::empty(), 0); 256];
    let mut code = 0;
    while code < table.len() {
        let traits = traits_of(code as u8);
        table[code] = (traits, header_bytes(traits));
        code += 1;
    }
    table
};

const fn traits_of(code: u8) -> Traits {
    macro_rules! all {
        ($($name:ident)*) => { Traits::empty()$(.union(Traits::$name))* };
    }
    let operation = code & 0x1f;
    let reliable = match operation {
        0x00 => all!(SEND PAYLOAD FIRST),
        0x01 => all!(SEND PAYLOAD),
        0x02 => all!(SEND PAYLOAD LAST),
        0x03 => all!(SEND PAYLOAD LAST IMM),
        0x04 => all!(SEND PAYLOAD FIRST LAST),
        0x05 => all!(SEND PAYLOAD FIRST LAST IMM),
        0x06 => all!(WRITE PAYLOAD FIRST RETH),
        0x07 => all!(WRITE PAYLOAD),
        0x08 => all!(WRITE PAYLOAD LAST),
        0x09 => all!(WRITE PAYLOAD LAST IMM),
        0x0a => all!(WRITE PAYLOAD FIRST LAST RETH),
        0x0b => all!(WRITE PAYLOAD FIRST LAST RETH IMM),
        opcode::READ => all!(FIRST LAST RETH),
        opcode::RESPONSE_FIRST => all!(ANSWER PAYLOAD FIRST AETH),
        opcode::RESPONSE_MIDDLE => all!(ANSWER PAYLOAD),
        opcode::RESPONSE_LAST => all!(ANSWER PAYLOAD LAST AETH),
        opcode::RESPONSE_ONLY => all!(ANSWER PAYLOAD FIRST LAST AETH),
        opcode::ACKNOWLEDGE => all!(ANSWER AETH),
        opcode::ATOMIC_ACKNOWLEDGE => all!(ANSWER AETH ATOMIC_AETH),
        opcode::COMPARE_SWAP | opcode::FETCH_ADD => all!(FIRST LAST ATOMIC_ETH),
        opcode::SEND_LAST_INVALIDATE => all!(SEND PAYLOAD LAST IETH),
        opcode::SEND_ONLY_INVALIDATE => all!(SEND PAYLOAD FIRST LAST IETH),
        opcode::FLUSH => all!(FIRST LAST FETH RETH),
        opcode::ATOMIC_WRITE => all!(PAYLOAD FIRST LAST RETH),
        _ => all!(),
    };
    match (code - operation, operation) {
        (0, _) | (UC, ..opcode::READ) => reliable,
        (UD, 0x04 | 0x05) => reliable.union(Traits::DETH),
        _ => all!(),
    }
}

const fn header_bytes(traits: Traits) -> u8 {
    macro_rules! sum {
        ($($name:ident $bytes:literal)*) => { 0 $(+ $bytes * traits.contains(Traits::$name) as u8)* };
    }
    BASE_BYTES as u8 + sum!(DETH 8 FETH 4 RETH 16 ATOMIC_ETH 28 AETH 4 ATOMIC_AETH 8 IMM 4 IETH 4)
}

/// The bits of an opcode that name a service.
pub fn service_bits(service: QpType) -> u8 {
    match service {
        QpType::UC => UC,
        QpType::UD => UD,
        _ => 0,
    }
}

/// All headers of a packet. The opcode says which fields it carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The service and the operation.
    pub opcode: u8,
    /// It is to wake a receiver that waits for solicited completions.
    pub is_solicited: bool,
    /// It asks for an acknowledgement.
    pub wants_ack: bool,
    /// The queue pair that it goes to.
    pub qp_number: u32,
    /// Its sequence number.
    pub psn: u32,
    /// Of a datagram: its key.
    pub qkey: u32,
    /// Of a datagram: the sender's queue pair.
    pub source_qp: u32,
    /// Of a flush: the selectivity in bits 4 and 5, and the placement below them.
    pub flush: u32,
    /// The memory that it names.
    pub remote: RemoteAddress,
    /// The length of that memory.
    pub length: u32,
    /// Of an atomic: the amount, or the new value. Of its answer: the old value.
    pub operand: u64,
    /// Of a compare-and-swap: the expected value.
    pub compare: u64,
    /// Of an answer: see [`syndrome`].
    pub syndrome: u8,
    /// Of an answer: how many messages the responder has finished.
    pub msn: u32,
    /// The immediate data, or the key to invalidate.
    pub word: u32,
}

impl Header {
    #[inline]
    pub(super) fn has(&self, traits: Traits) -> bool {
        LAYOUTS[usize::from(self.opcode)].0.intersects(traits)
    }

    /// The length of the whole packet with this much payload.
    #[inline]
    pub fn packet_bytes(&self, payload: usize) -> usize {
        usize::from(LAYOUTS[usize::from(self.opcode)].1) + payload.next_multiple_of(4) + ICRC_BYTES
    }

    /// Writes all but the payload and the checksum, and gives the place of the payload.
    ///
    /// `packet` has the length that [`Self::packet_bytes`] gives, and the opcode is a known one.
    #[inline]
    pub fn write<'a>(&self, packet: &'a mut [u8], payload: usize) -> &'a mut [u8] {
        let (traits, pad) = (LAYOUTS[usize::from(self.opcode)].0, payload.wrapping_neg() % 4);
        let mut out = Writer(packet);
        out.put([self.opcode, u8::from(self.is_solicited) << 7 | (pad as u8) << 4]);
        out.put(DEFAULT_PKEY.to_be_bytes());
        out.put((self.qp_number & MASK_24).to_be_bytes());
        out.put((u32::from(self.wants_ack) << 31 | self.psn & MASK_24).to_be_bytes());
        if traits.contains(Traits::DETH) {
            out.put(self.qkey.to_be_bytes());
            out.put((self.source_qp & MASK_24).to_be_bytes());
        }
        if traits.contains(Traits::FETH) {
            out.put(self.flush.to_be_bytes());
        }
        if traits.intersects(Traits::RETH | Traits::ATOMIC_ETH) {
            out.put(self.remote.address.to_be_bytes());
            out.put(self.remote.key.0.to_be_bytes());
            if traits.contains(Traits::RETH) {
                out.put(self.length.to_be_bytes());
            } else {
                out.put(self.operand.to_be_bytes());
                out.put(self.compare.to_be_bytes());
            }
        }
        if traits.contains(Traits::AETH) {
            out.put((u32::from(self.syndrome) << 24 | self.msn & MASK_24).to_be_bytes());
        }
        if traits.contains(Traits::ATOMIC_AETH) {
            out.put(self.operand.to_be_bytes());
        }
        if traits.intersects(Traits::IMM | Traits::IETH) {
            out.put(self.word.to_be_bytes());
        }
        let (place, rest) = out.0.split_at_mut(payload);
        // The padding, and then part of the checksum's place.
        Writer(rest).put([0; 3]);
        place
    }
}

/// The headers and the payload of a packet, if it is well formed. The checksum is not looked at.
#[inline]
pub fn parse(packet: &[u8]) -> Option<(Header, &[u8])> {
    if !packet.len().is_multiple_of(4) {
        return None;
    }
    let mut from = Reader(packet.split_last_chunk::<ICRC_BYTES>()?.0);
    let [opcode, flags, pkey @ ..] = from.take::<4>()?;
    let traits = LAYOUTS[usize::from(opcode)].0;
    let (version, pad) = (flags & 0xf, usize::from(flags >> 4 & 3));
    // The top bit of a partition key tells only the kind of membership.
    if traits.is_empty() || version != 0 || u16::from_be_bytes(pkey) | 1 << 15 != DEFAULT_PKEY {
        return None;
    }
    let (qp_number, sequence) = (from.word()? & MASK_24, from.word()?);
    let mut header = Header {
        opcode,
        is_solicited: flags >> 7 != 0,
        wants_ack: sequence >> 31 != 0,
        qp_number,
        psn: sequence & MASK_24,
        ..Header::default()
    };
    if traits.contains(Traits::DETH) {
        (header.qkey, header.source_qp) = (from.word()?, from.word()? & MASK_24);
    }
    if traits.contains(Traits::FETH) {
        header.flush = from.word()?;
    }
    if traits.intersects(Traits::RETH | Traits::ATOMIC_ETH) {
        header.remote = RemoteAddress { address: from.long()?, key: RemoteKey(from.word()?) };
        if traits.contains(Traits::RETH) {
            header.length = from.word()?;
        } else {
            (header.operand, header.compare) = (from.long()?, from.long()?);
        }
    }
    if traits.contains(Traits::AETH) {
        let word = from.word()?;
        (header.syndrome, header.msn) = ((word >> 24) as u8, word & MASK_24);
    }
    if traits.contains(Traits::ATOMIC_AETH) {
        header.operand = from.long()?;
    }
    if traits.intersects(Traits::IMM | Traits::IETH) {
        header.word = from.word()?;
    }
    let most = if traits.contains(Traits::PAYLOAD) { MAX_PAYLOAD } else { 0 };
    let length = from.0.len().checked_sub(pad).filter(|_| from.0.len() <= most)?;
    Some((header, &from.0[..length]))
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*taken)
    }

    #[inline]
    fn word(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline]
    fn long(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    #[inline]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        let (place, rest) = std::mem::take(&mut self.0).split_at_mut(N);
        place.copy_from_slice(&bytes);
        self.0 = rest;
    }
}
