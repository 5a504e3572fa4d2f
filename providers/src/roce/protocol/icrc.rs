//! The invariant CRC, which also covers the IP and UDP fields that no router changes.
//!
//! One of those is the IPv4 id, which a UDP socket neither sets nor sees. A sender knows what the
//! kernel will put there. A receiver accepts a packet if any id explains its checksum.

use super::wire::{BASE_BYTES, ICRC_BYTES, MAX_PACKET, UDP_PORT};
use crc32fast::Hasher;
use std::net::IpAddr;

const UDP: u8 = 17;
const UDP_BYTES: usize = 8;
const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;
/// The ones that stand for InfiniBand's local route header.
const LEAD_BYTES: usize = 8;
const ID_OFFSET: usize = 4;
const DONT_FRAGMENT: u8 = 0x40;
/// CRC-32's, with x⁰ in the top bit.
const POLYNOMIAL: u32 = 0xedb8_8320;

/// The addresses around a packet. Both are of one IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Where it comes from.
    pub source: IpAddr,
    /// The UDP port there.
    pub source_port: u16,
    /// Where it goes.
    pub destination: IpAddr,
}

impl Envelope {
    /// Writes the IP header of a packet of `length` bytes, and gives its size. IPv4's has no checksum.
    #[inline]
    fn write_ip(&self, out: &mut [u8], length: usize, id: u16, [class, hops]: [u8; 2]) -> usize {
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            let [high, low] = ((IPV4_BYTES + UDP_BYTES + length) as u16).to_be_bytes();
            let [id_high, id_low] = id.to_be_bytes();
            let fields = [0x45, class, high, low, id_high, id_low, DONT_FRAGMENT, 0, hops, UDP];
            out[..10].copy_from_slice(&fields);
            out[12..16].copy_from_slice(&source.octets());
            out[16..20].copy_from_slice(&destination.octets());
            return IPV4_BYTES;
        }
        let [high, low] = ((UDP_BYTES + length) as u16).to_be_bytes();
        (out[0], out[1]) = (0x60 | class >> 4, class << 4 | out[1] & 0xf);
        out[4..8].copy_from_slice(&[high, low, UDP, hops]);
        out[8..24].copy_from_slice(&crate::contract::Gid::from(self.source).0);
        out[24..40].copy_from_slice(&crate::contract::Gid::from(self.destination).0);
        IPV6_BYTES
    }

    /// What a datagram's receive starts with: the IP header, which for IPv4 fills the second half.
    pub(super) fn route_header(&self, length: usize, class_and_hops: [u8; 2]) -> [u8; IPV6_BYTES] {
        let mut header = [0; IPV6_BYTES];
        if self.source.is_ipv6() {
            self.write_ip(&mut header, length, 0, class_and_hops);
            return header;
        }
        let ip = &mut header[IPV6_BYTES - IPV4_BYTES..];
        self.write_ip(ip, length, 0, class_and_hops);
        let sum: u32 = ip.as_chunks().0.iter().map(|two| u32::from(u16::from_be_bytes(*two))).sum();
        let checksum = (0xffff - sum % 0xffff) as u16;
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
        header
    }

    #[inline]
    fn checksum(&self, packet: &[u8], id: u16) -> u32 {
        // Whatever is not written stays all ones, as the fields that may change count.
        let mut head = [0xff; LEAD_BYTES + IPV6_BYTES + UDP_BYTES + BASE_BYTES];
        let udp = LEAD_BYTES + self.write_ip(&mut head[LEAD_BYTES..], packet.len(), id, [0xff; 2]);
        let words = [self.source_port, UDP_PORT, (UDP_BYTES + packet.len()) as u16];
        head[udp..udp + 6].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
        let base = udp + UDP_BYTES;
        head[base..base + BASE_BYTES].copy_from_slice(&packet[..BASE_BYTES]);
        // The congestion marks.
        head[base + 4] = 0xff;
        let mut hasher = Hasher::new();
        hasher.update(&head[..base + BASE_BYTES]);
        hasher.update(&packet[BASE_BYTES..packet.len() - ICRC_BYTES]);
        hasher.finalize()
    }

    /// Fills in the checksum of a packet that will leave with this IPv4 id.
    #[inline]
    pub fn seal(&self, packet: &mut [u8], id: u16) {
        let (checksum, end) = (self.checksum(packet, id), packet.len() - ICRC_BYTES);
        packet[end..].copy_from_slice(&checksum.to_le_bytes());
    }

    /// Whether a packet's checksum is right. A right guess of its IPv4 id only saves time.
    #[inline]
    pub fn verify(&self, packet: &[u8], likely_id: u16) -> bool {
        let length = packet.len();
        let (BASE_BYTES.., Some(stated)) = (length.saturating_sub(ICRC_BYTES), packet.last_chunk())
        else {
            return false;
        };
        let difference = self.checksum(packet, likely_id) ^ u32::from_le_bytes(*stated);
        difference == 0 || self.source.is_ipv4() && is_due_to_id(difference, length)
    }
}

/// The CRC is linear: a change of the id changes it by that change, times x for each bit from the
/// id to the end. So dividing by that power must leave nothing outside the id's 16 bits.
fn is_due_to_id(difference: u32, length: usize) -> bool {
    let inverse = INVERSES.get(length / 4).filter(|_| length.is_multiple_of(4));
    inverse.is_some_and(|inverse| multiply(difference, *inverse) >> 16 == 0)
}

/// For each length of a packet in words, the inverse of that power.
static INVERSES: [u32; MAX_PACKET / 4 + 1] = {
    let mut table = [0; MAX_PACKET / 4 + 1];
    let mut inverse = divide(1 << 31, 8 * (IPV4_BYTES - ID_OFFSET + UDP_BYTES - ICRC_BYTES));
    let mut words = 0;
    while words < table.len() {
        table[words] = inverse;
        inverse = divide(inverse, 32);
        words += 1;
    }
    table
};

/// Divides by x, so many times.
const fn divide(mut value: u32, mut times: usize) -> u32 {
    while times > 0 {
        value = if value >> 31 == 0 { value << 1 } else { (value ^ POLYNOMIAL) << 1 | 1 };
        times -= 1;
    }
    value
}

fn multiply(mut a: u32, b: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= a & (b >> bit & 1).wrapping_neg();
        a = a >> 1 ^ POLYNOMIAL & (a & 1).wrapping_neg();
    }
    product
}

#[cfg(test)]
mod tests {
    use super::*;

    fn envelope(source: &str, destination: &str) -> Envelope {
        let [source, destination] = [source, destination].map(|ip| ip.parse().unwrap());
        Envelope { source, source_port: 0xc001, destination }
    }

    #[test]
    fn any_ipv4_id_is_accepted_at_any_length() {
        let envelope = envelope("192.0.2.1", "192.0.2.2");
        for length in (BASE_BYTES + ICRC_BYTES..=MAX_PACKET).step_by(4) {
            let mut packet = vec![length as u8; length];
            envelope.seal(&mut packet, (length * 7919) as u16);
            assert!(envelope.verify(&packet, 0), "{length}");
            assert!(!Envelope { source_port: 1, ..envelope }.verify(&packet, 0), "{length}");
        }
    }

    /// Whether a flipped bit passes depends only on its distance from the id.
    #[test]
    fn every_flipped_bit_is_caught_but_the_congestion_marks() {
        for envelope in [envelope("192.0.2.1", "192.0.2.2"), envelope("2001:db8::1", "::1")] {
            let mut packet = vec![0x5a; MAX_PACKET];
            envelope.seal(&mut packet, 77);
            let passes = |bit: &usize| {
                packet[bit / 8] ^= 1 << (bit % 8);
                let passes = envelope.verify(&packet, 0);
                packet[bit / 8] ^= 1 << (bit % 8);
                passes
            };
            let passed: Vec<_> = (0..8 * MAX_PACKET).filter(passes).collect();
            assert_eq!(passed, Vec::from_iter(32..40));
        }
    }
}
