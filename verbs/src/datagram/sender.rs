use super::HEADER_LEN;
use crate::contract::Origin;
use crate::{AddressVector, ConnectOptions, Context, Gid, GlobalRoute, Result};
use std::net::IpAddr;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Where a datagram came from. [`reply_to`](crate::QueuePairHandle::reply_to) leads back there.
///
/// Anyone on the network can forge it. Two are equal if the same queue pair sent them the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sender {
    /// The sender's queue pair.
    #[doc(alias = "src_qp")]
    pub qp_number: u32,
    /// The sender's GID, unless the datagram came by LID alone.
    pub gid: Option<Gid>,
    /// The GID that it was sent to: a local one, or a multicast group's.
    pub sent_to: Option<Gid>,
    /// The sender's LID, on InfiniBand.
    pub lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u8,
    /// The IP traffic class.
    pub traffic_class: u8,
    /// The flow label.
    pub flow_label: u32,
}

/// An IPv6 header, which InfiniBand's global route header copies.
#[derive(FromBytes)]
#[repr(C)]
struct Ipv6Header {
    version_class_flow: U32,
    _length_next_hops: [u8; 4],
    source: [u8; 16],
    destination: [u8; 16],
}

/// An IPv4 header fills the second half, and the first may hold anything.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ipv4Header {
    version_length: u8,
    traffic_class: u8,
    _others: [u8; 10],
    source: [u8; 4],
    destination: [u8; 4],
}

impl Ipv4Header {
    /// Version 4, with no options.
    const FIRST_BYTE: u8 = 0x45;

    fn has_right_checksum(self) -> bool {
        let words: [U16; 10] = zerocopy::transmute!(self);
        words.iter().map(|word| u32::from(word.get())).sum::<u32>() % 0xffff == 0
    }
}

impl Sender {
    /// From what a completion says of it, and the first bytes of its receive.
    pub fn parse(origin: Origin, header: &[u8; HEADER_LEN]) -> Self {
        let by_lid = Self {
            qp_number: origin.qp_number,
            gid: None,
            sent_to: None,
            lid: origin.lid,
            service_level: origin.service_level,
            path_bits: origin.path_bits,
            traffic_class: 0,
            flow_label: 0,
        };
        if !origin.has_header {
            return by_lid;
        }
        let v6: Ipv6Header = zerocopy::transmute!(*header);
        let [_, v4]: [Ipv4Header; 2] = zerocopy::transmute!(*header);
        let first_word = v6.version_class_flow.get();
        if v4.version_length == Ipv4Header::FIRST_BYTE
            && (first_word >> 28 != 6 || v4.has_right_checksum())
        {
            let [gid, sent_to] =
                [v4.source, v4.destination].map(|ip| Some(IpAddr::from(ip).into()));
            return Self { gid, sent_to, traffic_class: v4.traffic_class, ..by_lid };
        }
        Self {
            gid: Some(Gid(v6.source)),
            sent_to: Some(Gid(v6.destination)),
            traffic_class: (first_word >> 20) as u8,
            flow_label: first_word & 0xf_ffff,
            ..by_lid
        }
    }

    /// The path back to it, from the port that received its datagram.
    #[doc(alias = "ibv_init_ah_from_wc")]
    pub fn return_path(&self, context: &Context, port: u8) -> Result<AddressVector> {
        let route = |dest_gid| {
            // A group is no source, and the address that it was sent to may have gone.
            let table = context.query_gids(port)?;
            let source = match table.iter().rfind(|entry| Some(entry.gid) == self.sent_to) {
                Some(entry) => *entry,
                None => context.select_gid(port, Some(dest_gid))?,
            };
            Ok(GlobalRoute {
                dest_gid,
                source_gid_index: crate::connect::short_index(&source)?,
                hop_limit: ConnectOptions::default().hop_limit,
                traffic_class: self.traffic_class,
                flow_label: self.flow_label,
            }) as Result<_>
        };
        Ok(AddressVector {
            port,
            route: self.gid.map(route).transpose()?,
            dest_lid: self.lid,
            service_level: self.service_level,
            source_path_bits: self.path_bits,
            static_rate: 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(header: [u8; HEADER_LEN]) -> (String, u8) {
        let sender = Sender::parse(Origin { has_header: true, ..Origin::default() }, &header);
        (sender.gid.unwrap().to_ip().to_string(), sender.traffic_class)
    }

    #[test]
    fn an_ipv4_header_is_found_behind_stale_ipv6_bytes() {
        let mut header = [0x66; HEADER_LEN];
        header[20..].copy_from_slice(&[
            0x45, 0x68, 0, 60, 0, 0, 0x40, 0, 64, 17, 0xb6, 0x45, 192, 0, 2, 1, 192, 0, 2, 2,
        ]);
        assert_eq!(parse(header), ("192.0.2.1".into(), 0x68));
    }

    #[test]
    fn an_ipv6_address_that_looks_like_an_ipv4_header_stays_ipv6() {
        let mut header = [0; HEADER_LEN];
        header[..2].copy_from_slice(&[0x61, 0x20]);
        (header[8], header[20]) = (0x20, 0x45);
        assert_eq!(parse(header), ("2000::4500:0".into(), 0x12));
    }
}
