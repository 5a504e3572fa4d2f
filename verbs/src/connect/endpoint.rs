use crate::limits::at_most;
use crate::wire::{Label, serde_as_bytes};
use crate::{Gid, GidType, Mtu, QpType, Result};
use std::fmt;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const LABEL: Label = Label { magic: *b"RE", version: 1 };

/// What a peer needs in order to connect to a queue pair.
///
/// Send it over any channel, as [bytes](Self::to_bytes) or with the `serde` feature.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Endpoint {
    /// The queue pair number.
    pub qp_number: u32,
    /// The first packet sequence number that it sends.
    pub psn: u32,
    /// The port's LID, or 0 on Ethernet.
    pub lid: u16,
    /// The largest path MTU that it takes.
    pub mtu: Mtu,
    /// The reads and atomics that it wants to have in flight.
    pub initiator_depth: u8,
    /// The reads and atomics that it can serve at once.
    pub responder_depth: u8,
    /// Its service, if that is known.
    pub qp_type: Option<QpType>,
    /// The key that datagrams for it must carry.
    pub qkey: u32,
    gids: [(Gid, GidType); Self::MAX_GIDS],
    gid_count: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    label: Label,
    gid_count: u8,
    qp_number: U32,
    psn: U32,
    lid: U16,
    mtu: u8,
    initiator_depth: u8,
    responder_depth: u8,
    gid_types: [u8; Endpoint::MAX_GIDS],
    gids: [[u8; 16]; Endpoint::MAX_GIDS],
    qp_type: u8,
    qkey: U32,
}

impl Endpoint {
    /// The length of the byte form.
    pub const LEN: usize = size_of::<Wire>();

    /// The most GIDs that an endpoint offers.
    pub const MAX_GIDS: usize = 8;

    /// Describes a peer that does not use this library, by its first [`MAX_GIDS`](Self::MAX_GIDS) GIDs.
    ///
    /// The MTU starts at 1024 and both read depths at 1. Set them to what the peer uses.
    pub fn new(qp_number: u32, psn: u32, gids: impl IntoIterator<Item = (Gid, GidType)>) -> Self {
        let mut endpoint = Self {
            qp_number,
            psn,
            lid: 0,
            mtu: Mtu::BYTES_1024,
            initiator_depth: 1,
            responder_depth: 1,
            qp_type: None,
            qkey: super::options::QKEY,
            gids: Default::default(),
            gid_count: 0,
        };
        for (place, gid) in endpoint.gids.iter_mut().zip(gids) {
            *place = gid;
            endpoint.gid_count += 1;
        }
        endpoint
    }

    /// The addresses at which it can be reached, the best first.
    pub fn gids(&self) -> &[(Gid, GidType)] {
        &self.gids[..self.gid_count.into()]
    }

    /// The versioned byte form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Wire {
            label: LABEL,
            gid_count: self.gid_count,
            qp_number: self.qp_number.into(),
            psn: self.psn.into(),
            lid: self.lid.into(),
            mtu: self.mtu.0,
            initiator_depth: self.initiator_depth,
            responder_depth: self.responder_depth,
            gid_types: self.gids.map(|(_, gid_type)| gid_type.0),
            gids: self.gids.map(|(gid, _)| gid.0),
            qp_type: self.qp_type.unwrap_or_default().0,
            qkey: self.qkey.into(),
        })
    }

    /// Reads the byte form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        const VERB: &str = "parse_endpoint";
        let wire: Wire = LABEL.parse(VERB, bytes)?;
        let count = usize::from(wire.gid_count);
        at_most(VERB, ("the number of GIDs", count), ("the limit", Self::MAX_GIDS))?;
        let gids = wire.gids.map(Gid).into_iter().zip(wire.gid_types.map(GidType)).take(count);
        Ok(Self {
            lid: wire.lid.get(),
            mtu: Mtu(wire.mtu),
            initiator_depth: wire.initiator_depth,
            responder_depth: wire.responder_depth,
            qp_type: (wire.qp_type != 0).then_some(QpType(wire.qp_type)),
            qkey: wire.qkey.get(),
            ..Self::new(wire.qp_number.get(), wire.psn.get(), gids)
        })
    }
}

serde_as_bytes!(Endpoint);

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("qp_number", &self.qp_number)
            .field("psn", &self.psn)
            .field("lid", &self.lid)
            .field("mtu", &self.mtu)
            .field("initiator_depth", &self.initiator_depth)
            .field("responder_depth", &self.responder_depth)
            .field("qp_type", &self.qp_type)
            .field("qkey", &self.qkey)
            .field("gids", &self.gids())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Endpoint {
        let mut endpoint = Endpoint::new(0x01_0203, 0x04_0506, [(Gid([9; 16]), GidType::ROCE_V2)]);
        (endpoint.lid, endpoint.initiator_depth, endpoint.responder_depth) = (0x0708, 4, 128);
        endpoint
    }

    #[test]
    fn version_one_keeps_its_layout() {
        let bytes = sample().to_bytes();
        assert_eq!(bytes.len(), 158);
        assert_eq!(bytes[153..], *b"\0\x11\x11\x11\x11");
        assert_eq!(bytes[..18], *b"RE\x01\x01\0\x01\x02\x03\0\x04\x05\x06\x07\x08\x03\x04\x80\x02");
        assert_eq!(bytes[25..41], [9; 16]);
        assert_eq!(Endpoint::from_bytes(&bytes).unwrap(), sample());
    }

    #[test]
    fn damage_is_named() {
        let damaged = |at: usize, value| {
            let mut bytes = sample().to_bytes();
            bytes[at] = value;
            Endpoint::from_bytes(&bytes).unwrap_err().to_string()
        };
        assert!(damaged(0, 0x1b).contains(r"\x1bE"));
        assert!(damaged(2, 7).contains("version is 7"));
        assert!(damaged(3, 9).contains("GIDs is 9"));
        for length in 0..Endpoint::LEN {
            let error = Endpoint::from_bytes(&sample().to_bytes()[..length]).unwrap_err();
            assert!(error.to_string().contains("must be 158"));
        }
    }

    #[cfg(feature = "serde")]
    #[test]
    fn serde_round_trips() {
        let json = serde_json::to_string(&sample()).unwrap();
        assert_eq!(serde_json::from_str::<Endpoint>(&json).unwrap(), sample());
    }
}
