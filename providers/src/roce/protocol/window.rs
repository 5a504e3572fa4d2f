//! How many packets a sender keeps in flight, and how long it waits for word of them.
//!
//! Sequence numbers here have 64 bits, and never wrap.

use super::{NEVER, Nanos};

const SMALLEST: u64 = 4;
const FIRST: u64 = 64;
const LARGEST: u64 = 256;
/// The packets that it gains in a round trip, once it has met loss.
const GROWTH: u64 = 4;
/// What the kernel charges a socket for a packet, beyond twice its payload.
const PACKET_OVERHEAD: u64 = 1024;
const SHORTEST_PROBE: Nanos = 1_000_000;
/// The round trip that is assumed until one has been measured.
const FIRST_ROUND_TRIP: Nanos = 3_000_000;

pub(super) struct Window {
    size: u64,
    /// Below this size it doubles in each round trip.
    threshold: u64,
    /// Acknowledged packets that have not yet made it grow, times [`GROWTH`].
    credit: u64,
    /// Losses before this packet are part of one that it has shrunk for.
    recovered_at: u64,
    /// The path still holds packets that the peer will drop, so only a few follow them.
    is_clearing: bool,
    /// The size of the peer's socket buffer, which is taken to be that of this side's.
    buffer: u64,
    round_trip: Option<Nanos>,
    /// The packet that is being timed, and when it left.
    timed: Option<(u64, Nanos)>,
}

impl Window {
    pub(super) fn new(buffer: usize) -> Self {
        Self {
            size: FIRST,
            threshold: LARGEST,
            credit: 0,
            recovered_at: 0,
            is_clearing: false,
            buffer: buffer as u64,
            round_trip: None,
            timed: None,
        }
    }

    /// Whether a packet with this payload may follow those in flight.
    #[inline]
    pub(super) fn admits(&self, in_flight: u64, payload: u32) -> bool {
        let charge = 2 * u64::from(payload) + PACKET_OVERHEAD;
        in_flight < if self.is_clearing { SMALLEST } else { self.size }
            && in_flight * charge < self.buffer
    }

    /// Notes a packet that leaves for the first time, and will be answered.
    #[inline]
    pub(super) fn time(&mut self, psn: u64, now: Nanos) {
        self.timed.get_or_insert((psn, now));
    }

    /// Notes that `count` more packets have arrived, which are all before `acked`.
    #[inline]
    pub(super) fn advance(&mut self, acked: u64, count: u64, now: Nanos) {
        if let Some((_, sent)) = self.timed.take_if(|(psn, _)| *psn < acked) {
            let sample = now.saturating_sub(sent);
            self.round_trip = Some(self.round_trip.map_or(sample, |mean| (7 * mean + sample) / 8));
        }
        self.is_clearing = false;
        if self.size < self.threshold {
            self.size = (self.size + count).min(self.threshold);
        } else if self.size < LARGEST {
            self.credit += GROWTH * count;
            let gain = self.credit / self.size;
            self.credit %= self.size;
            self.size = (self.size + gain).min(LARGEST);
        }
    }

    /// Notes that everything from `lost` up to `sent` must go again.
    pub(super) fn back_off(&mut self, lost: u64, sent: u64) {
        (self.timed, self.is_clearing) = (None, true);
        if lost >= self.recovered_at {
            // The buffer may have kept the flight far below the size.
            let used = self.size.min((sent - lost).max(self.size / 2));
            self.size = (used / 2).max(SMALLEST);
            (self.threshold, self.recovered_at) = (self.size, sent);
        }
    }

    /// Like [`Self::back_off`], after a silence.
    pub(super) fn collapse(&mut self, lost: u64, sent: u64) {
        self.back_off(lost, sent);
        self.size = SMALLEST;
    }

    /// The silence after which the next probe goes, when so many have gone.
    #[inline]
    pub(super) fn probe_delay(&self, probes: u32) -> Nanos {
        let first = (3 * self.round_trip.unwrap_or(FIRST_ROUND_TRIP)).max(SHORTEST_PROBE);
        first.saturating_mul(1u64.checked_shl(probes).unwrap_or(NEVER))
    }
}
