//! Packets on their way out, laid end to end so that one system call takes many.
//!
//! A payload is copied here before its checksum is taken. Registered memory may change at any
//! time, and the checksum must be that of the bytes that leave.

use super::icrc::Envelope;
use super::wire::{Header, UDP_PORT};
use std::net::IpAddr;
use std::ops::Range;

/// What the kernel cuts into packets in one go.
const MAX_SEGMENTS: u16 = 64;
const MAX_BURST_BYTES: usize = 65_535 - 40 - 8;
/// Small enough to stay in a core's cache until the kernel has copied it.
const BYTES: usize = 2 * MAX_BURST_BYTES;

/// The way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its address.
    pub peer: IpAddr,
    /// The IP traffic class.
    pub traffic_class: u8,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
}

impl Route {
    /// The hop limit of [`Self::to`].
    pub const HOP_LIMIT: u8 = 64;

    /// The plain one.
    pub const fn to(peer: IpAddr) -> Self {
        Self { peer, traffic_class: 0, hop_limit: Self::HOP_LIMIT }
    }
}

/// Packets of one length on one route, of which the last may be shorter. Their checksums count on
/// the IPv4 ids 0, 1, 2 and so on.
#[derive(Clone, Debug)]
pub struct Burst {
    /// Where they go.
    pub route: Route,
    /// Where they lie.
    pub range: Range<usize>,
    /// The length of each.
    pub segment: usize,
    count: u16,
}

impl Burst {
    /// The most that a [`Link`] is given at once.
    pub const AT_ONCE: usize = 32;

    #[inline]
    fn takes(&self, route: &Route, length: usize) -> bool {
        let bytes = self.range.end - self.range.start;
        length <= self.segment
            && bytes == usize::from(self.count) * self.segment
            && self.count < MAX_SEGMENTS
            && bytes + length <= MAX_BURST_BYTES
            && self.route == *route
    }
}

/// What carries packets. It may lose them.
pub trait Link: Send {
    /// Sends the bursts, which lie in `bytes`.
    fn send(&mut self, bursts: &[Burst], bytes: &[u8]);
}

pub(super) struct Outbox {
    pub(super) address: IpAddr,
    link: Box<dyn Link>,
    bytes: Box<[u8]>,
    bursts: Vec<Burst>,
}

impl Outbox {
    pub(super) fn new(address: IpAddr, link: Box<dyn Link>) -> std::io::Result<Self> {
        let bursts = Vec::with_capacity(Burst::AT_ONCE);
        Ok(Self { address, link, bytes: crate::heap::zeros(BYTES)?.into(), bursts })
    }

    /// Adds a packet with no payload.
    pub(super) fn push(&mut self, route: &Route, header: &Header) {
        self.push_with(route, header, 0, |_| true);
    }

    /// Adds a packet, unless `fill` fails to write its payload.
    #[inline]
    pub(super) fn push_with(
        &mut self,
        route: &Route,
        header: &Header,
        payload: usize,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        let length = header.packet_bytes(payload);
        let (mut start, joins) = self
            .bursts
            .last()
            .map_or((0, false), |last| (last.range.end, last.takes(route, length)));
        // A burst begins only where it can grow to its full size.
        if !joins && (start + MAX_BURST_BYTES > BYTES || self.bursts.len() == Burst::AT_ONCE) {
            self.flush();
            start = 0;
        }
        let packet = &mut self.bytes[start..start + length];
        if !fill(header.write(packet, payload)) {
            return false;
        }
        let burst = match self.bursts.last_mut() {
            Some(last) if joins => last,
            _ => self.bursts.push_mut(Burst {
                route: *route,
                range: start..start,
                segment: length,
                count: 0,
            }),
        };
        let envelope =
            Envelope { source: self.address, source_port: UDP_PORT, destination: route.peer };
        envelope.seal(packet, burst.count);
        burst.count += 1;
        burst.range.end += length;
        true
    }

    pub(super) fn flush(&mut self) {
        if !self.bursts.is_empty() {
            self.link.send(&self.bursts, &self.bytes);
            self.bursts.clear();
        }
    }
}
